"""Arrays that break two-sample libraries. Those for one method only are with that method's tests."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from support import (
    CLASSIC,
    DISTINCT,
    MULTIVARIATE,
    UNIVARIATE,
    features_for,
    holds_level,
    quick_only,
    shifted_pair,
    study,
)

import c2st_jax as cj

# SCF shares all but its features with ME.
every_method = pytest.mark.parametrize("name", quick_only(DISTINCT, set(CLASSIC) - {"scf"}))


@pytest.mark.parametrize("name", ["c2st_knn", "mmd_quadratic", "hotelling", "ks", "mann_whitney"])
def test_ten_permutations(name, rng):
    x, y = rng.normal(size=(2, 20))
    null = {} if name == "mmd_quadratic" else {"null": "permutation"}
    with pytest.warns(UserWarning, match="never reject at 0.05"):
        result = cj.two_sample_test(x, y + 100, name, permutations=10, rng=0, **null)
    assert result.pvalue == 1 / 11
    assert "the smallest that 10 permutations can give" in str(result)


def test_a_pvalue_of_exactly_alpha_rejects():
    method = cj.methods.Hotelling(permutations=19)
    assert study(cj.problems.MeanShift(1, 50), method, n=20, trials=5, alpha=0.05).table.power.item() == 1


@every_method
def test_constant_and_nearly_constant_samples(name):
    xs, ys = np.full((2, 30, 5, features_for(name)), 0.1)
    xs[10:20, 2, 0], ys[20:, 4, 0] = 7.3, -2
    result = cj.batch_test(xs, ys, name, rng=0)
    assert np.isfinite(result.statistic).all()
    if name in ("edge_count", "neighbours"):  # Among equal rows, the graph is random.
        return
    assert (result.pvalue[:10] == 1).all()
    # `auto` centres its sums over columns on the relabellings, so it tells which sample holds the odd value.
    least = 0.5 - 4 * (0.25 / 999) ** 0.5 if name == "auto" else 1
    assert (result.pvalue[10:] >= least).all()


@pytest.mark.costly
@pytest.mark.parametrize(("n", "m"), [(900, 100), pytest.param(500, 30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", quick_only(["c2st_nn", "c2st_knn"], ["c2st_nn"]))
def test_unequal_sizes_hold_the_level_with_accuracy_near_half(name, n, m):
    result = study(cj.problems.GaussianNull(2), name, n=n, m=m, trials=600)
    assert holds_level(result.pvalues[0], 4)
    assert abs(result.statistics.mean() - 0.5) < 4 * result.statistics.std() / 600**0.5


@pytest.mark.parametrize(
    "name", ["mmd_linear", *(pytest.param(n, marks=pytest.mark.slow) for n in DISTINCT if n != "mmd_linear")]
)
def test_one_sorted_sample_of_201_against_350(name, rng):
    xs, ys = (rng.normal(size=(500, rows, features_for(name))) for rows in (201, 350))
    ys = np.take_along_axis(ys, ys[..., :1].argsort(1), 1)
    assert holds_level(cj.batch_test(xs, ys, name, rng=0).pvalue, len(DISTINCT))


@pytest.mark.parametrize(("name", "unused"), [("me", (10, 0)), ("mmd_linear", (10, 0)), ("c2st_nn", (0, 0))])
def test_unused_rows_are_reported(name, unused, rng):
    result = cj.two_sample_test(*shifted_pair(rng, name), name, rng=0)
    assert result.details["rows_unused"] == unused
    assert ("10 rows were not used" in str(result)) == any(unused)


@pytest.mark.parametrize("k", [2, 10])
def test_knn_ties_on_a_binary_feature_favour_no_label_or_position(k, rng):
    xs, ys = np.sort(rng.random((2, 400, 100)) < np.reshape([0.3, 0.7], (2, 1, 1)))
    for pair in ((xs, ys), (ys, xs), (xs[:, ::-1], ys)):
        recall = cj.batch_test(*pair, "c2st_knn", k=k, rng=0).details["recall"]
        assert recall.mean(0) == pytest.approx([0.7, 0.7], abs=4 * float(recall.std()) / 400**0.5)
    # A constant feature ties every vote, and the key alone decides.
    recall = cj.batch_test(xs * 0, ys * 0, "c2st_knn", k=k, rng=0).details["recall"]
    assert recall.mean(0) == pytest.approx([0.5, 0.5], abs=4 * 0.5 / 400**0.5)


@pytest.mark.parametrize(
    "name", quick_only([name for name in DISTINCT if name in MULTIVARIATE], ["c2st_knn", "me", "hotelling"])
)
def test_a_constant_column_has_no_effect_until_it_differs(name, rng):
    x, y = shifted_pair(rng, name, shift=0.5)
    x[:, 1] = y[:, 1] = 0
    plain = cj.two_sample_test(x, y, name, rng=0)
    x[:, 1] = y[:, 1] = 0.1
    assert cj.two_sample_test(x, y, name, rng=0).pvalue == plain.pvalue
    y[:, 1] = 3.1 if cj.methods.by_name(name).invariance == "similarity" else 0.2  # those measure in the data's units
    assert cj.two_sample_test(x, y, name, columns=[0, 1], rng=0).pvalue < 0.01


@pytest.mark.parametrize("d", [1, 2])
def test_mostly_zero_counts_give_a_positive_bandwidth(d, rng):
    x, y = 3 * np.tile(rng.random((2, 100, 1)) < 0.1, d)
    result = cj.two_sample_test(x, y, "mmd_quadratic", bandwidth="median", rng=0)
    assert result.details["bandwidth"] == pytest.approx(3 * d**0.5, rel=1e-5)


@every_method
def test_epoch_times_and_integer_dtypes(name, rng):
    x, y = (np.rint(8 * rows).astype(np.int64) + 60 for rows in shifted_pair(rng, name, shift=0.8))
    expected = cj.two_sample_test(x * 1.0, y * 1.0, name, rng=0).pvalue
    for convert in (
        lambda a: a + 1.7e9,
        lambda a: a + 1_700_000_000_000_000_000,
        lambda a: a.astype(np.uint8),
        lambda a: a.astype(np.uint64) + np.uint64(2**63),
    ):
        assert cj.two_sample_test(convert(x), convert(y), name, rng=0).pvalue == expected


@pytest.mark.parametrize("name", cj.methods.NAMES)
def test_too_few_rows(name, rng):
    for rows in range(2 if name == "kuiper" else 4):
        with pytest.raises(ValueError, match=r"^y .*at least"):
            cj.two_sample_test(rng.normal(size=30), rng.normal(size=rows), name)


@pytest.mark.parametrize(
    ("x", "y", "options", "error", "message"),
    [
        ((20,), (20,), {"method": "c2st_knn", "k": 21}, ValueError, "k=21 is above the 20 training rows"),
        ((20, 2), (20, 3), {}, ValueError, "x has 2 columns and y has 3"),
        ((20, 2), (20, 2, 2), {}, ValueError, r"y must be 1-D or 2-D .* y.reshape"),
        ((20, 2), (20, 2), {"method": "ks"}, ValueError, "compares one feature"),
        ((5, 9), (5, 9), {"method": "hotelling"}, ValueError, r"at least d \+ 2"),
        ((20,), (20,), {"method": "mmd"}, ValueError, "Unknown method 'mmd'.*mmd_linear"),
        ((20,), (20,), {"method": "me", "step": 3}, TypeError, "no field 'step'. Did you mean 'steps'"),
        ((20,), (20,), {"method": "me", "bandwidth": -1}, ValueError, "bandwidth must be a positive number or one of"),
        ((20,), (20,), {"method": "me", "init_locations": [[1, 2]]}, ValueError, r"shape \(locations, 1\)"),
        ((20,), (20,), {"method": "c2st_nn", "train_fraction": 0.01}, ValueError, "into 0 to train"),
        ((20,), (20,), {"method": cj.methods.Hotelling}, TypeError, r"Write Hotelling\(\)"),
        ((20,), (20,), {"rng": -1}, ValueError, "rng must be"),
        ((20,), (20,), {"nan_policy": "drop"}, ValueError, "nan_policy must be"),
    ],
)
def test_bad_arguments_are_named(x, y, options, error, message, rng):
    with pytest.raises(error, match=message):
        cj.two_sample_test(rng.normal(size=x), rng.normal(size=y), **options)


@pytest.mark.parametrize("values", [[["1", "2"]] * 5, np.arange(10) * 1j, None, {"a": 1}])
def test_values_that_are_not_real_numbers(values):
    with pytest.raises(TypeError, match="x must hold real numbers"):
        cj.two_sample_test(values, np.arange(10))


def test_nan(rng):
    x, y = shifted_pair(rng, "hotelling")
    holed = np.insert(y, [7, 9], [0, np.nan], axis=0)
    with pytest.raises(ValueError, match=r"y has NaN in column 1 .*row 7.*nan_policy='omit'"):
        cj.two_sample_test(x, holed, "hotelling")
    omitted = cj.two_sample_test(x, holed, "hotelling", nan_policy="omit", rng=0)
    assert omitted.pvalue == cj.two_sample_test(x, y, "hotelling", rng=0).pvalue
    assert omitted.details["rows_omitted"] == (0, 2)
    assert "2 rows with missing values were dropped" in str(omitted)
    for y[3, 0] in (np.nan, np.inf):
        assert np.isnan(cj.two_sample_test(x, y, "hotelling", nan_policy="propagate").pvalue)


@pytest.mark.parametrize("name", ["c2st_nn", "me", "scf"])
def test_a_learning_rate_that_diverges(name, rng):
    for rate in (1e6, 1e30):
        with pytest.warns(RuntimeWarning, match="lower learning_rate"):
            result = cj.two_sample_test(*shifted_pair(rng, name), name, learning_rate=rate, rng=0)
        assert not result.ok
        assert np.isnan([result.pvalue, result.statistic]).all()


def test_a_study_counts_a_diverged_trial_as_failed():
    with pytest.warns(RuntimeWarning, match="c2st_nn failed on 20 of 40 trials"):
        table = study(
            cj.problems.MeanShift(2), "c2st_nn", n=30, sweep={"learning_rate": [0.004, 1e30]}, trials=20
        ).table
    assert table.failed.tolist() == [0, 20]
    assert table.power.isna().tolist() == [False, True]


@every_method
def test_neighbours_in_a_batch_change_nothing(name, rng):
    xs, ys = rng.normal(size=(2, 3, 30, features_for(name)))
    xs[1], ys[1], ys[2, 5, 0] = xs[1] > 0, ys[1] > 0, np.nan
    # An accelerator has a narrower program for a single pair, which rounds differently.
    first = [0] if jax.default_backend() == "cpu" else [0, 0]
    alone = cj.batch_test(xs[first], ys[first], name, rng=0)
    together = cj.batch_test(xs, ys, name, rng=0, nan_policy="propagate")
    assert (together.statistic[0], together.pvalue[0]) == (alone.statistic[0], alone.pvalue[0])
    assert together.ok.tolist() == [True, True, False]
    with pytest.raises(ValueError, match=r"ys has NaN in column 0 \(first at pair 2, row 5"):
        cj.batch_test(xs, ys, name)


@every_method
def test_a_call_repeats_leaves_no_trace_and_returns_no_jax_type(name, rng):
    x, y = shifted_pair(rng, name)
    copies, states = (x.copy(), y.copy()), (repr(np.random.get_state()), random.getstate())  # noqa: NPY002
    first = cj.two_sample_test(x, y, name)
    assert cj.two_sample_test(x, y, name, rng=first.seed).pvalue == first.pvalue
    assert all(map(np.array_equal, copies, (x, y)))
    assert states == (repr(np.random.get_state()), random.getstate())  # noqa: NPY002
    assert {type(value) for value in (first.statistic, first.pvalue, first.log_pvalue)} == {float}
    assert {type(value) for value in first.details.values()} <= {float, int, tuple, np.ndarray}
    assert name in UNIVARIATE or "60 and 50 rows" in str(first)


def as_tensor(values):
    return pytest.importorskip("torch").tensor(values, requires_grad=True)


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, jnp.asarray, scipy.sparse.csr_matrix, scipy.sparse.coo_array, np.ma.array, as_tensor]
)
def test_array_likes(convert, rng):
    x, y = (rows.astype(np.float32) for rows in shifted_pair(rng, "hotelling"))
    expected = cj.two_sample_test(x, y, "hotelling", rng=0).statistic
    assert cj.two_sample_test(convert(x), convert(y), "hotelling", rng=0).statistic == pytest.approx(expected, 1e-5)


def test_masked_values_are_missing(rng):
    with pytest.raises(ValueError, match="x has NaN"):
        cj.two_sample_test(np.ma.masked_greater(rng.normal(size=50), 1), rng.normal(size=50))
