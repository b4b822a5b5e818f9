"""Dependent rows hold the level by default, and independent ones keep their rows, in whatever order they come."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from support import most_rejections

import c2st_jax as cj
from c2st_jax.data.serial import find_thinning, plainly_serial

# Thinning is approximate, and this is the level that it promises at 0.05.
LEVEL = 0.08


def arma(rng, n, ar, ma=0.0, d=2):
    return lfilter([1, ma], [1, -ar], rng.normal(size=(n + 500, d)), axis=0)[500:] * np.sqrt(1 - ar**2)


def garch(rng, n):
    rows, variance = rng.normal(size=n + 200).tolist(), 1.0
    for i, noise in enumerate(rows):
        rows[i] = noise * variance**0.5
        variance = 0.05 + 0.1 * rows[i] ** 2 + 0.85 * variance
    return np.array(rows[200:])[:, None]


def metropolis(rng, n):
    rows, here = [], rng.normal()
    for step, luck in zip(rng.normal(0, 5, n).tolist(), np.log(rng.random(n)).tolist(), strict=True):
        here += step * (luck < (here**2 - (here + step) ** 2) / 2)
        rows.append(here)
    return np.array(rows)[:, None]


def sticky(rng, n):
    return np.cumsum(rng.random((n, 1)) < 0.03, axis=0) % 2 ^ rng.integers(2)


DEPENDENT = {
    "AR(1), 0.3": lambda rng: (arma(rng, 300, 0.3), arma(rng, 300, 0.3)),
    "AR(1), 0.9": lambda rng: (arma(rng, 1000, 0.9), arma(rng, 1000, 0.9)),
    "AR(1), 0.98": lambda rng: (arma(rng, 3000, 0.98), arma(rng, 3000, 0.98)),
    "ARMA": lambda rng: (arma(rng, 1000, 0.95, -0.8), arma(rng, 1000, 0.95, -0.8)),
    "GARCH": lambda rng: (garch(rng, 1500), garch(rng, 1500)),
    "wide": lambda rng: (arma(rng, 400, 0.5, d=20), arma(rng, 400, 0.5, d=20)),
    "two sticky states": lambda rng: (sticky(rng, 1000), sticky(rng, 1000)),
    "interleaved": lambda rng: [arma(rng, 100, 0.9, d=20).reshape(-1, 2) for _ in "xy"],
    "a chain against exact draws": lambda rng: (rng.normal(size=(1500, 2)), arma(rng, 500, 0.9)),
    "Metropolis against exact draws": lambda rng: (rng.normal(size=(300, 1)), metropolis(rng, 1000)),
}


def sorted_by(rows, key):
    return rows[np.argsort(key(rows))]


def correlated(rng):
    return rng.normal(size=(200, 1)) + 0.5 * rng.normal(size=(200, 3))


INDEPENDENT = {
    "few": lambda rng: rng.normal(size=(20, 1)),
    "wide": lambda rng: rng.standard_cauchy((100, 40)),
    "rare flags": lambda rng: rng.random((200, 10)) < 0.02,
    "counts": lambda rng: rng.poisson(1, (200, 2)),
    "sorted": lambda rng: sorted_by(correlated(rng), lambda rows: rows[:, 0]),
    "sorted by a rounded column": lambda rng: sorted_by(correlated(rng).round(), lambda rows: -rows[:, 1]),
    "sorted by a hidden key": lambda rng: sorted_by(correlated(rng), lambda rows: rows.sum(1)),
    "two blocks": lambda rng: np.r_[rng.normal(size=(150, 2)), rng.normal(1, size=(50, 2))],
    "two sorted blocks": lambda rng: np.sort(rng.normal([[0], [2]], size=(2, 100))).reshape(-1, 1),
    "ten blocks": lambda rng: rng.normal(np.sin(np.arange(80) ** 2).reshape(10, 8).repeat(40, 0)),
    "two spreads": lambda rng: np.r_[rng.normal(size=(200, 1)), rng.normal(0, 3, (100, 1))],
    "taking turns": lambda rng: rng.normal(np.tile([[0], [2], [5]], (70, 2))),
}


def pvalue_or_nan(*samples, **options):
    try:
        return cj.two_sample_test(*samples, permutations=99, **options).pvalue
    except ValueError as error:
        if "serially dependent" not in str(error):
            raise
        return np.nan


@pytest.mark.parametrize("kind", DEPENDENT)
@pytest.mark.parametrize("name", ["hotelling", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.chooses_runner
def test_dependent_rows_hold_the_level(kind, name, rng):
    # Hotelling's test sees a spread only in the sizes of the values.
    seen = np.abs if (kind, name) == ("GARCH", "hotelling") else np.asarray
    pvalues = np.array([pvalue_or_nan(*map(seen, DEPENDENT[kind](rng)), name, rng=rng) for _ in range(200)])
    assert (pvalues <= 0.05).sum() <= most_rejections(200, LEVEL, len(DEPENDENT))
    assert np.isnan(pvalues).sum() <= most_rejections(200, 0.03, len(DEPENDENT))


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_rows_are_seldom_thinned(kind, rng):
    found = (find_thinning([INDEPENDENT[kind](rng), INDEPENDENT[kind](rng)]) for _ in range(300))
    assert sum(x.step * y.step > 1 for x, y in found) <= most_rejections(300, 0.01, len(INDEPENDENT))


def test_thinning_by_chance_leaves_enough_rows(rng):
    for n in (8, 16, 30):
        steps = [thinning.step for _ in range(700) for thinning in find_thinning(list(rng.normal(size=(2, n, 1))))]
        assert max(steps) <= max(n // 12, 1)


def test_a_shift_between_chains_is_found_and_the_thinning_is_told(rng):
    x, y = DEPENDENT["AR(1), 0.9"](rng)
    result = cj.two_sample_test(x, y + 2, rng=0)
    assert result.pvalue == 0.001
    assert [line[:37] for line in result.notes] == [f"The rows of {name} are serially dependent," for name in "xy"]
    assert result.notes[0] in str(result)
    assert 15 < result.details["rows_used"][0] == 1000 - result.details["rows_unused"][0] < 60
    assert len(result.explain().rows) == sum(result.details["rows_used"])
    vouched = cj.two_sample_test(x, y, "hotelling", independent=True, rng=0)
    assert (vouched.notes, vouched.details["rows_used"]) == ((), (1000, 1000))


def test_a_long_slow_chain_is_thinned_by_its_whole_length(rng):
    (thinning,) = find_thinning([arma(rng, 400_000, 0.999, d=1)])
    assert 2000 < thinning.step < 8000  # Rows 3,000 apart have a correlation of 0.05.


def test_a_column_of_chains_or_of_strata_hides_no_dependence(rng):
    chain = np.arange(1200) // 300
    x, y = (np.c_[chain, arma(rng, 1200, 0.9)] for _ in "xy")
    assert all(thinning.step > 15 for thinning in find_thinning([x, y]))
    assert len(cj.two_sample_test(x[:, 1:], y[:, 1:], "hotelling", strata=(chain, chain), rng=0).notes) == 2
    many = np.arange(1200) // 10
    levels = rng.normal(size=120)[many]
    assert not cj.two_sample_test(*rng.normal(levels, size=(2, 1200)), "hotelling", strata=(many, many), rng=0).notes


ENTRY_POINTS = {
    "c2st": lambda x, y, **options: cj.c2st(x, y, "knn", **options),
    "feature_tests": cj.feature_tests,
    "k_sample_test": lambda x, y, **options: cj.k_sample_test([x, y, y[::-1] * -1], "hotelling", **options),
    "pairs": lambda x, y, **options: cj.two_sample_test(x, y, "hotelling", paired=True, **options),
    "independence_test": lambda x, y, **options: cj.independence_test(x, y, "hotelling", **options),
    "total_variation": cj.total_variation,
    "batch_test": lambda x, y, **options: cj.batch_test(x[None], y[None], "hotelling", **options),
    "sbibm_c2st": pytest.param(cj.sbibm_c2st, marks=pytest.mark.costly),
}


@pytest.mark.parametrize("call", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_every_entry_point_thins_and_refuses_walks(call, rng):
    result = call(arma(rng, 600, 0.6), arma(rng, 600, 0.6), rng=0)
    assert "serially dependent" in result.notes[0]
    assert result.notes[0] in repr(result)
    with pytest.raises(ValueError, match=r"serially dependent.*independent=True"):
        call(*rng.normal(size=(2, 300, 2)).cumsum(1), rng=0)


def test_a_test_that_the_thinned_rows_leave_powerless_gives_no_verdict(rng):
    x, y = rng.normal(size=(2, 6, 2)).repeat(40, 1) + 0.01 * arma(rng, 240, 0.5) + arma(rng, 240, 0.95)
    with pytest.raises(ValueError, match="serially dependent"):
        cj.c2st(x, y + 0.1 * rng.normal(size=y.shape), "knn", rng=0)


def test_a_batch_thins_only_its_chains_and_skips_its_walks(rng):
    xs, ys = rng.normal(size=(2, 200, 300, 1))
    assert not plainly_serial(xs).any()
    xs[101], xs[102] = arma(rng, 300, 0.7, d=1), xs[102].cumsum(0)
    result = cj.batch_test(xs, ys, "hotelling", rng=0)
    assert np.flatnonzero(~result.ok).tolist() == [102]
    assert result.n[101] < 75
    assert (result.n == 300).sum() >= 198 - most_rejections(198, 0.01)
    assert any(line.startswith("In pair 102:") for line in result.notes)


@pytest.mark.chooses_runner
def test_unrelated_series_are_independent(rng):
    pairs = [(arma(rng, 600, 0.9, d=1), arma(rng, 600, 0.9, d=1)) for _ in range(200)]
    pvalues = [cj.independence_test(*pair, "hotelling", permutations=99, rng=rng).pvalue for pair in pairs]
    assert sum(pvalue <= 0.05 for pvalue in pvalues) <= most_rejections(200, LEVEL)
    # One variable of independent rows makes the test exact.
    assert not cj.independence_test(pairs[0][0], rng.normal(size=600), "hotelling", rng=0).notes


def test_interleaved_sensors_do_not_drift(rng):
    rows = pd.DataFrame(arma(rng, 120, 0.95, d=30).reshape(-1, 3)).assign(sensor=np.arange(1200) % 10)
    batches = [rows[400:600], rows[600:800], rows[1000:].add([5, 0, 0, 0])]
    for options in ({"exclude": "sensor"}, {"groups": "sensor"}):
        report = cj.drift_report(rows[:400], batches, alpha=0.01, rng=0, **options)
        assert report.table.drifted.tolist() == [False, False, True]
        assert report.notes


@pytest.mark.parametrize(("n", "length"), [(500, 50), (1500, 50), (1500, 10)])
@pytest.mark.parametrize("name", ["hotelling", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.chooses_runner
def test_pieces_of_a_chain_against_pieces_of_exact_draws(n, length, name, rng):
    groups = np.arange(n) // length, -1 - np.arange(500) // length
    pairs = ((rng.normal(size=(n, 2)), arma(rng, 500, 0.9)) for _ in range(200))
    pvalues = np.array([pvalue_or_nan(*pair, name, groups=groups, rng=rng) for pair in pairs])
    assert (pvalues <= 0.05).sum() <= most_rejections(200, LEVEL, 3)


@pytest.mark.costly
def test_unrelated_walks_have_no_direction(rng):
    results = cj.cause_effect(*rng.normal(size=(2, 8, 1000)).cumsum(2), rng=0, progress=False)
    assert set(results.direction) == {"undecided"}
    assert all("serially dependent" in str(result) for result in results)


@pytest.mark.costly
def test_a_chain_is_thinned_before_models_are_ranked(rng):
    with warnings.catch_warnings(action="ignore"):
        models = {"chain": arma(rng, 1000, 0.7), "walk": rng.normal(size=(1000, 2)).cumsum(0)}
        ranking = cj.rank_models(rng.normal(size=(2000, 2)), models, rng=0, progress=False)
    assert ranking.n < 200
    assert ranking.table.set_index("model")["rank"].isna().to_dict() == {"chain": False, "walk": True}


def test_feature_tests_thin_only_the_columns_that_need_it(rng):
    x, y = (pd.DataFrame(np.c_[arma(rng, 600, 0.8, d=1), rng.normal(size=(600, 2))]) for _ in "xy")
    for rows in (x, y):
        rows[2] = rows[2].cumsum()
    table = cj.feature_tests(x, y, rng=0).sort_values("feature")
    assert (table.n < 100).tolist() == [True, False, True]
    assert table.pvalue.isna().tolist() == [False, False, True]


@pytest.mark.parametrize("noise", [0, 0.2])
def test_a_curve_in_a_sorted_variable_is_dependence_and_no_series(noise, rng):
    x = np.linspace(0, 12, 200)
    assert cj.independence_test(x, np.sin(x) + noise * rng.normal(size=200), rng=0).pvalue == 0.001


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_two_classes_of_a_classic_table_differ(name):
    rows, labels = getattr(pytest.importorskip("sklearn.datasets"), f"load_{name}")(return_X_y=True)
    assert cj.two_sample_test(rows[labels == 0], rows[labels == 1], rng=0).pvalue < 0.01


def test_the_same_customers_in_a_batch_are_set_against_themselves(rng):
    customer = np.arange(120) // 4
    habits = rng.normal(0, 10, 30)[customer]
    reference, same, moved = (pd.DataFrame({"c": customer, "v": rng.normal(habits + shift)}) for shift in (0, 0, 2))
    report = cj.drift_report(reference, [same, moved], groups="c", alpha=0.01, rng=0)
    assert report.table.drifted.tolist() == [False, True]
