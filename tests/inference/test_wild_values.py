"""A few wild values, or heavy tails, blind no learned test."""

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier
from support import MODERN, MULTIVARIATE, fewest_rejections, holds_level, quick_only

import c2st_jax as cj
from c2st_jax.core.rescaling import to_float32
from c2st_jax.numerics.scaling import PROBE_ROWS, fit_on_host, fit_resistant_scaler

LEARNED = [name for name in MULTIVARIATE if name not in ("hotelling", "energy", "mmd_linear", *MODERN)]
# (rows of each sample, their value, its column). The samples differ in column 0.
WILD = [(4, 999_999, 0), (4, 999_999, 1), (20, -3.4e38, 0), (1, 1e300, 0), (50, -999, 0)]


def wild_pairs(rng, rows, value, column, shift=2.0, pairs=20):
    xs, ys = rng.normal(size=(2, pairs, 200, 2))
    ys[..., 0] += shift
    xs[:, :rows, column] = ys[:, :rows, column] = value
    return xs, ys


@pytest.mark.parametrize("name", quick_only(LEARNED, ["c2st_nn", "me"]))
def test_a_blatant_shift_is_found(name, rng):
    cases = [wild_pairs(rng, *case) for case in WILD]
    cases += [rng.standard_cauchy((2, 20, 200, 2)) + np.array([0, 4])[:, None, None, None]]
    cases += [np.exp(3 * np.array(wild_pairs(rng, 0, 0, 0)))]
    cases += [np.where(rng.random((2, 20, 200, 2)) < 0.6, 1e-17, 1) * (np.array(wild_pairs(rng, 0, 0, 0, 4)) + 5)]
    for xs, ys in cases:
        assert (cj.batch_test(xs, ys, name, rng=0).pvalue <= 0.05).sum() >= fewest_rejections(20, 0.98, len(cases))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*LEARNED, "mmd_linear"])
def test_the_level_holds(name, rng):
    xs, ys = np.where(rng.random((2, 1000, 200, 2)) < 0.03, 999_999, rng.standard_cauchy((2, 1000, 200, 2)))
    fields = {"standardize": True, "bandwidth": "median"} if name.startswith("mmd") else {}
    assert holds_level(cj.batch_test(xs, ys, name, rng=0, permutations=199, **fields).pvalue, len(LEARNED) + 1)


@pytest.mark.parametrize("coded", [np.arange(120) % 30 == 0, np.arange(120) % 5 < 3], ids=["periodic", "most rows"])
@pytest.mark.parametrize(("code", "level"), [(1e12, 0.0), (-1e8, 0.0), (0.0, 1.7e12), (10**15, 0)])
def test_a_code_for_missing_does_not_round_the_other_values_away(rng, coded, code, level):
    rows = np.where(coded[:, None], code, level + rng.integers(100, size=(2, 120, 2)))
    cast, _ = to_float32(*rows, "affine")
    real, tested = rows[:, ~coded].reshape(-1, 2), cast[np.tile(~coded, 2)]
    np.testing.assert_array_equal(np.sign(np.diff(tested, axis=0)), np.sign(np.diff(real, axis=0)))


def test_the_warning_of_lost_detail_points_at_the_caller(rng):
    x, y = 1e9 + rng.normal(size=(2, 30))
    with pytest.warns(UserWarning, match="loses detail in float32") as caught:
        cj.two_sample_test(x, y, lambda key, x, y: cj.Outcome(statistic=x.mean(), log_pvalue=0.0), rng=0)
    assert {warning.filename for warning in caught} == {__file__}


def test_a_shift_is_found_beside_a_periodic_code(rng):
    (x,), (y,) = wild_pairs(rng, 0, 0, 0, pairs=1)
    x[::25, 1] = y[::25, 1] = 1e12
    assert cj.two_sample_test(x, y, "me", rng=0).pvalue <= 0.001


def test_an_estimator_sees_past_them(rng):
    (x,), (y,) = wild_pairs(rng, *WILD[0], pairs=1)
    assert cj.c2st(x, y, KNeighborsClassifier(), rng=0).pvalue < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auto", "c2st_nn", "me", "mmd_quadratic"])
def test_dependence_is_found_past_them(name, rng):
    x, noise = rng.normal(size=(2, 400))
    y = x + 0.3 * noise
    x[:8] = y[-8:] = 999_999
    assert cj.independence_test(x, y, name, rng=0).pvalue <= 0.01


@pytest.mark.slow
def test_models_are_ranked_past_them(rng):
    real, good, bad = (rng.normal(shift, size=(rows, 2)) for shift, rows in ((0, 800), (0, 400), (2, 400)))
    real[::50] = good[::50] = bad[::50] = 999_999
    table = cj.rank_models(real, {"bad": bad, "good": good}, rng=0).table.set_index("model")
    assert table["rank"].to_dict() == {"good": 1, "bad": 2}
    assert table.nn["bad"] > 0.8


def test_ordinary_columns_get_their_mean_and_deviation(rng):
    rows = np.c_[rng.normal(5, 3, 500), rng.random(500) < 0.01, rng.poisson(0.1, 500), rng.exponential(size=500)]
    expected = (rows - rows.mean(0)) / rows.std(0)
    narrow = rows.astype(np.float32)
    np.testing.assert_allclose(fit_on_host(rows).on_host(rows), expected, atol=1e-9)
    scaler = fit_resistant_scaler(narrow, 500, narrow[:PROBE_ROWS], per_feature=True)
    np.testing.assert_allclose(scaler(narrow), expected, atol=1e-4)
    far = np.float32([[1e4, -50, 900, 3]])
    np.testing.assert_allclose(scaler.inverse(scaler(far)), far, rtol=1e-4)
