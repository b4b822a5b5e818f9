import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import FOR_EVERY_DESIGN, fewest_rejections, holds_level, quick_only, study

import c2st_jax as cj


@pytest.fixture
def visits(rng):
    """Weight fell by a twentieth of its spread, and nothing else changed."""
    before = pd.DataFrame(
        {
            "id": [f"p{i}" for i in range(120)],
            "weight": rng.normal(80, 15, 120),
            "income": np.where(rng.random(120) < 0.1, np.nan, rng.lognormal(10, 1, 120)),
            "plan": rng.choice(["basic", "plus"], 120),
        }
    )
    noise = rng.normal(0, 0.3, 120)
    return before, before.assign(
        weight=before.weight - 0.75 + noise, income=before.income * rng.lognormal(0, 0.05, 120)
    )


def paired(x, y, method="hotelling", **options):
    return cj.two_sample_test(x, y, method, **{"paired": True, "rng": 0} | options)


def test_hotelling_on_one_feature_is_the_paired_t_test(rng):
    x = rng.normal(0, 30, 40)
    y = x + rng.normal(0.4, 1, 40)
    result, expected = paired(x, y, null="asymptotic"), stats.ttest_rel(x, y)
    assert (result.statistic, result.pvalue) == pytest.approx((expected.statistic**2, expected.pvalue), rel=1e-3)


def test_the_pvalue_is_that_of_all_sign_flips(rng):
    x, y = rng.normal([[0], [0.6]], size=(2, 10))
    exact = stats.permutation_test((x, y), lambda a, b: np.mean(a - b), permutation_type="samples").pvalue
    assert paired(x, y, permutations=99_999).pvalue == pytest.approx(exact, abs=4 * np.sqrt(exact / 99_999))


@pytest.mark.parametrize("method", quick_only(FOR_EVERY_DESIGN, ["hotelling"], ["auto", "c2st_score"]))
def test_a_shift_that_only_pairs_show_is_found_and_explained(method, visits):
    before, after = visits
    if method in ("c2st_nn", "c2st_knn", "c2st_trees"):  # an accuracy learns only from pairs that it tells apart
        after = after.assign(weight=after.weight - 20)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = paired(before, after, method, exclude="id")
    assert result.pvalue <= 0.01
    assert "in pairs" in repr(result)
    explanation = result.explain(progress=False)
    assert explanation.features.query("changed").feature.tolist() == ["weight"]
    assert explanation.features.change[0].startswith("fell in ")
    assert len(explanation.rows) == 240


@pytest.mark.costly
def test_a_scikit_learn_classifier_takes_pairs(rng):
    linear = pytest.importorskip("sklearn.linear_model")
    x = rng.normal(size=(200, 2))
    y = x + rng.normal([0.2, 0], 0.1, size=(200, 2))
    assert paired(x, y, linear.LogisticRegression(), statistic="score").pvalue == 0.001


@pytest.mark.parametrize("noise", [1e-3, 0.7])
def test_data_that_look_paired_name_the_argument(noise, rng):
    x = rng.normal(size=(100, 2))
    with pytest.warns(UserWarning, match="pass paired=True"):
        cj.two_sample_test(x, x + noise * rng.normal(size=x.shape), "hotelling", rng=0)


@pytest.mark.costly
def test_identical_pairs_have_a_pvalue_of_one(visits):
    for method in ("auto", "hotelling"):
        assert paired(visits[0], visits[0], method, exclude="id").pvalue == 1


def test_ids_pair_rows_in_any_order_and_report_the_unmatched(visits):
    before, after = visits
    expected = paired(before[5:], after[5:], exclude="id")
    result = paired(before, after[5:].sample(frac=1, random_state=0), paired="id")
    assert result.notes == ("5 rows of x have no partner, and were left out.",)
    assert result.statistic == pytest.approx(expected.statistic, rel=1e-3)
    assert (result.n, result.m, result.details["rows_unused"]) == (120, 115, (5, 0))


def test_missing_and_long_ids(rng):
    ids, (x, y) = 2**60 + np.arange(40), rng.normal(size=(2, 40))
    before, after = pd.DataFrame({"id": ids, "v": x}), pd.DataFrame({"id": ids.astype(np.uint64), "v": y})
    assert paired(before, after[::-1], paired="id").statistic == pytest.approx(paired(x, y).statistic)
    before, after = (frame.assign(id=[None, None, *range(38)]) for frame in (before, after))
    with pytest.raises(ValueError, match="missing labels for x"):
        paired(before, after, paired="id")
    assert paired(before, after, paired="id", nan_policy="omit").statistic == paired(x[2:], y[2:]).statistic


def test_a_missing_value_omits_its_whole_pair(rng):
    x, y = rng.normal(size=(2, 40))
    x[3], y[7] = np.nan, np.nan
    result = paired(x, y, nan_policy="omit", null="asymptotic")
    assert result.pvalue == pytest.approx(stats.ttest_rel(x, y, nan_policy="omit").pvalue, rel=1e-3)
    assert result.details["rows_omitted"] == (2, 2)


def test_rows_that_cannot_be_paired_are_refused(visits):
    before, after = visits
    for y, options, message in [
        (after[1:].drop(columns="id"), {}, "as many rows of y as of x; got 120 and 119.*paired='id'"),
        (after.set_axis(after.index + 1).drop(columns="id"), {}, r"different indexes.*y.loc\[x.index\]"),
        (after.assign(id="p1"), {"paired": "id"}, "y has several rows for the units 'p1'"),
        (after.assign(id=range(120)), {"paired": "id"}, "No unit is in both samples"),
        (after, {"paired": "unit"}, "paired='unit' is not a column"),
        (after, {"strata": "plan"}, "Drop strata"),
    ]:
        with pytest.raises(ValueError, match=message):
            paired(before, y, **{"columns": "weight"} | options)


TAKE_PAIRS = [name for name in cj.methods.NAMES if "pairs" in cj.methods.by_name(name).schemes]


@pytest.mark.parametrize("method", sorted(set(cj.methods.NAMES) - set(TAKE_PAIRS)))
def test_a_method_that_takes_no_pairs_names_those_that_do(method, rng):
    advice = f"cannot test pairs. Use one of {', '.join(TAKE_PAIRS)}"
    with pytest.raises(ValueError, match=advice):
        paired(*rng.normal(size=(2, 40)), method)
    with pytest.raises(ValueError, match=advice):
        study(cj.problems.PairedShift(), method, n=40)


def test_too_few_pairs_to_reject_are_said_to_be(rng):
    with pytest.warns(UserWarning, match="only 5 pairs"):
        assert paired(np.arange(5.0), np.arange(5.0) + 9 + rng.random(5)).pvalue > 0.05


def test_a_batch_of_paired_samples(rng):
    xs = rng.normal(0, 10, size=(6, 30))
    ys = xs + rng.normal(0.3, size=(6, 30))
    found = cj.batch_test(xs, ys, "hotelling", paired=True, null="asymptotic").pvalue
    np.testing.assert_allclose(found, stats.ttest_rel(xs, ys, axis=1).pvalue, rtol=2e-3)


def t_power(n, shift, correlation):
    effect, critical = shift * np.sqrt(n / (2 - 2 * correlation)), stats.t.isf(0.025, n - 1)
    return stats.nct.sf(critical, n - 1, effect) + stats.nct.sf(critical, n - 1, -effect)


@pytest.mark.parametrize(
    ("n", "shift", "correlation"),
    [
        pytest.param(20, 0.2, 0.9, marks=pytest.mark.costly),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(40, 0.2, 0.9), (50, 0.3, 0.5), (200, 0.02, 0.99)]),
    ],
)
def test_auto_is_within_015_of_the_paired_t_test(n, shift, correlation):
    found = study(cj.problems.PairedShift(shift=shift, correlation=correlation), "auto", n=n, trials=2000)
    assert found.table.rejections.item() >= fewest_rejections(2000, t_power(n, shift, correlation) - 0.15, 4)


@pytest.mark.costly
def test_a_plan_agrees_with_the_t_tests_formula():
    plan = cj.sample_size(cj.problems.PairedShift(), "hotelling", rng=1, progress=False)
    assert t_power(plan.n, 0.2, 0.9) == pytest.approx(0.8, abs=0.07)


def in_jax(key, n, m):
    unit, noise = jax.random.normal(key, (2, n, 1))
    return 10 * unit, 10 * unit + 1 + noise


def in_numpy(rng, n, m):
    unit, noise = rng.normal(size=(2, n, 1))
    return 10 * unit, 10 * unit + 1 + noise


@pytest.mark.parametrize(
    "problem",
    [
        cj.problems.PairedShift(shift=1),
        cj.problems.JaxSampler(in_jax, paired=True),
        cj.problems.NumpySampler(in_numpy, paired=True),
        cj.problems.Resample(*in_numpy(np.random.default_rng(0), 500, 500), paired=True),
    ],
    ids=lambda problem: type(problem).__name__,
)
def test_paired_problems_keep_their_pairs_and_have_a_null(problem):
    changed, null = (study(each, "hotelling", n=30, trials=1000).pvalues[0] for each in (problem, problem.null()))
    assert (changed <= 0.05).sum() >= fewest_rejections(1000, 0.98, 4)
    assert holds_level(null, 4)
    assert (null <= 0.05).sum() >= fewest_rejections(1000, 0.04, 4)
    with pytest.raises(ValueError, match="as many rows of y as of x"):
        study(problem, "hotelling", n=30, m=40)
