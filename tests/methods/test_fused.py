"""What `auto` reports beyond its p-value. The shared suites cover its level and its contract."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import gammaincinv
from support import fewest_rejections, holds_level, null_laws, study

import c2st_jax as cj
from c2st_jax.methods.fused.features import _whitening_axes, category_numbers
from c2st_jax.methods.fused.weights import log_gamma_quantiles


def changed(rng, **columns):
    x, y = (pd.DataFrame(rng.normal(size=(600, 6)), columns=list("abcdef")) for _ in "xy")
    return x, y.assign(**columns)


@pytest.mark.parametrize(
    ("change", "kind", "where"),
    [
        ({"c": lambda y: y.c + 0.5}, "location", "c"),
        ({"e": lambda y: 1.5 * y.e}, "spread", "e"),
        ({"d": lambda y: 0.6 * y.b + 0.8 * y.d}, "correlation", "b with d"),
        ({"f": lambda y: np.sign(np.cos(4 * y.a)) * y.f.abs()}, "interaction", "a with f"),
        ({"f": lambda y: np.sign(y.a * y.c) * y.f.abs()}, "three-way", "a with c with f"),
        ({"b": lambda y: y.b.where(y.index >= 24, 0)}, "ties", "b"),
        ({"d": lambda y: (4 * y.d).round() / 4}, "ties", "d"),
    ],
)
def test_the_default_test_names_the_kind_of_difference_and_its_place(change, kind, where, rng):
    result = cj.two_sample_test(*changed(rng, **change), rng=0)
    assert (result.method, result.pvalue) == ("auto", 0.001)
    assert "the smallest that 999 permutations can give" in str(result)
    differences = result.explain().differences
    assert differences.share.sum() == pytest.approx(1, abs=1e-4)
    assert differences.set_index("kind")["where"].head(2)[kind] == where


@pytest.mark.parametrize(
    ("change", "kind"),
    [(lambda v: (4 * v).round() / 4, "ties"), (lambda v: np.where(np.arange(len(v)) < 25, 6, 0) + v, "outliers")],
)
def test_a_fault_in_one_of_many_columns_is_found_and_placed(change, kind, rng):
    """Only the least normal columns get these statistics."""
    x, y = rng.normal(size=(2, 300, 90))
    y[:, 77] = change(y[:, 77])
    result = cj.two_sample_test(x, y, rng=0)
    assert result.pvalue <= 0.005
    assert result.explain().differences.set_index("kind")["where"][kind] == "77"


def plain_shift(rng, n, d, signs, noncentrality):
    return rng.normal(size=(n, d)), rng.normal(size=(n, d)) + signs * (2 * noncentrality / n / d) ** 0.5


def in_clusters(rng, centres, n, scale):
    return [rng.choice(centres, n) + own * rng.normal(size=(n, centres.shape[1])) for own in (1, scale)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "rival", "allowed"),
    [
        pytest.param(lambda rng: plain_shift(rng, 200, 1, 1, 6.2), "hotelling", 0.09, id="one feature"),
        pytest.param(lambda rng: plain_shift(rng, 200, 10, (-1) ** np.arange(10), 13.4), "hotelling", 0.15, id="10"),
        pytest.param(lambda rng: plain_shift(rng, 100, 200, (-1) ** np.arange(200), 48), "chen_qin", 0.15, id="200"),
        pytest.param(
            lambda rng: in_clusters(rng, rng.normal(0, 2, (6, 200)), 50, 1.035), "edge_count", 0.15, id="scale"
        ),
    ],
)
def test_it_is_never_far_behind_the_test_that_suits(draw, rival, allowed, rng):
    xs, ys = np.stack([draw(rng) for _ in range(1000)], axis=1)
    ours, theirs = (cj.batch_test(xs, ys, name, permutations=199, rng=0).pvalue <= 0.05 for name in ("auto", rival))
    gaps = np.float64(theirs) - ours
    assert theirs.mean() > 0.4
    assert gaps.mean() <= allowed + 3 * gaps.std() / len(gaps) ** 0.5


@pytest.mark.chooses_runner
def test_a_blatant_shift_in_a_few_rows_outweighs_many_quiet_columns(rng):
    """The z-score of the pooled variance is at most 3.6 here, and so is matched by chance among 50 columns."""
    xs, ys = rng.normal(size=(2, 20, 10, 50))
    ys[..., 0] += 5
    assert np.median([cj.two_sample_test(x, y, rng=0).pvalue for x, y in zip(xs, ys, strict=True)]) <= 0.02


def test_the_axes_of_a_wide_table_whiten_its_rows(rng):
    points = rng.normal(size=(70, 100))
    points = np.float32(points - points.mean(0))
    along = points @ np.asarray(jax.jit(_whitening_axes)(points, 70))
    np.testing.assert_allclose(along.T @ along / 70, np.diag(np.arange(70) < 69), atol=1e-3)


@pytest.mark.costly
def test_the_effect_size_is_the_shift_in_standard_deviations(rng):
    """Two blocks of rows are summed here, and more rows than the features are fitted to."""
    x, y = rng.normal(size=(2, 10_000))
    for shift in (0, 0.5, 3):
        error = ((2 + shift**2 / 4) / 1e4) ** 0.5
        assert cj.two_sample_test(x, y + shift, rng=0).effect_size == pytest.approx(shift, abs=5 * error)


@pytest.mark.costly
@pytest.mark.parametrize("sizes", [(200, 200), (3000, 200), (200, 3000), (3000, 3000), (5000, 30)], ids=str)
def test_the_effect_size_of_a_blatant_shift_does_not_depend_on_the_sizes(sizes, rng):
    x, y = (rng.normal(size=rows) for rows in sizes)
    result, error = cj.two_sample_test(x, y + 100, rng=0), (sum(1 / size for size in sizes) / 8) ** 0.5
    assert result.effect_size == pytest.approx(100, rel=5 * error)
    assert f"effect size {result.effect_size:.2f} standard deviations" in str(result)


@pytest.mark.slow
def test_more_features_than_rows(rng):
    x, y = rng.normal(size=(2, 30, 200))
    y[:, 7] += 3
    assert cj.two_sample_test(x, y, rng=0).pvalue <= 0.005
    assert np.isfinite(cj.two_sample_test(x * 0, y * 0, rng=0).statistic)


def test_only_neighbouring_flags_that_exclude_each_other_are_one_category(rng):
    flags, level = rng.random((2, 100)) < 0.5, rng.integers(3, size=100)
    rows = np.float32(np.c_[flags[0], np.zeros(100), flags[1], np.eye(3)[level], level])
    numbers = category_numbers(rows, 100, rows.min(0), rows.max(0))[1]
    assert np.diff(numbers).tolist() == [1, 1, 1, 0, 0, 1]


def with_first(rows, values):
    return np.c_[values, rows[:, 1:]]


FAULTS = {
    "a mass point": (1000, 1000, 10, 0.9, lambda y: with_first(y, y[:, 0] * (np.arange(len(y)) >= 30))),
    "rounding": (1000, 1000, 10, 0.9, lambda y: with_first(y, np.round(4 * y[:, 0]) / 4)),
    "a three-way sign": (1000, 1000, 10, 0.9, lambda y: with_first(y, np.abs(y[:, 0]) * np.sign(y[:, 3] * y[:, 7]))),
    "8 sentinels": (3000, 600, 8, 0.9, lambda y: with_first(y, np.r_[[-999] * 8, y[8:, 0]])),
    "6 sentinels": (3000, 600, 8, 0.5, lambda y: with_first(y, np.r_[[-999] * 6, y[6:, 0]])),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_faults_of_real_tables_are_found(fault, rng):
    (n, m, d, least, change), trials = FAULTS[fault], 64
    xs, ys = rng.normal(size=(trials, n, d)), np.stack([*map(change, rng.normal(size=(trials, m, d)))])
    rejections = (cj.batch_test(xs, ys, "auto", permutations=199, rng=0).pvalue <= 0.05).sum()
    print(f"{fault}: {rejections} of {trials}")
    assert rejections >= fewest_rejections(trials, least, len(FAULTS))


def clump(rng, rows):
    return np.where(rng.uniform(size=(len(rows), 1)) < 0.12, 0.5 + 0.05 * rows, rows)


def chained(rows):
    """Each feature is nearly its neighbour."""
    return np.cumsum(rows * np.r_[1, np.full(rows.shape[1] - 1, 0.1)], axis=1)


@pytest.mark.costly
@pytest.mark.parametrize(
    "draw",
    [
        pytest.param(lambda rng, x, y: (x, clump(rng, y)), id="a tight clump"),
        pytest.param(lambda rng, x, y: (x, y * np.sqrt(28 / rng.chisquare(30, (len(y), 1)))), id="shared tails"),
        pytest.param(lambda rng, x, y: (chained(x), chained(y) + 0.2 * (np.arange(100) == 70)), id="a narrow axis"),
        pytest.param(lambda rng, x, y: (x, np.c_[y[:, :99], 0.9 * y[:, 7] + 0.436 * y[:, 99]]), id="one correlation"),
    ],
)
def test_differences_that_no_single_feature_shows(draw, rng):
    x, y = draw(rng, *rng.normal(size=(2, 200, 100)))
    assert cj.two_sample_test(x, y, rng=0).pvalue <= 0.01


@pytest.mark.slow
def test_rare_values_do_not_drown_a_shift_when_the_sizes_differ():
    def sample(key, n, m, rare):
        z = jax.random.normal(key, (n + m, 30))
        rows = jnp.where((jnp.arange(30) > 0)[None] & (rare > 0), z > 2.9, z)
        return rows[:n], rows[n:].at[:, 0].add(0.9)

    problem = cj.problems.JaxSampler(sample, {"rare": 0.0})
    method = cj.methods.Fused(permutations=199)
    gaussian, rare = study(problem, method, n=500, m=30, sweep={"rare": [0.0, 1.0]}, trials=200).table.rejections
    assert gaussian > 100
    assert rare >= fewest_rejections(200, gaussian / 200 - 0.15)


@pytest.mark.slow
@pytest.mark.parametrize(("d", "n", "m"), [(10, 100, 100), (100, 150, 30), (600, 30, 30)])
def test_level_with_many_features(d, n, m):
    """Other families are in use here than at the two features of the shared suite."""
    method = cj.methods.Fused(permutations=199)
    found = study(null_laws(d), method, n=n, m=m, sweep={"law": [1.0, 2.0]}, trials=500)
    print(found)
    assert all(holds_level(pvalues, 6) for pvalues in found.pvalues)


@pytest.mark.parametrize("d", [1, 2, 10, 1000, 10**6])
def test_the_gamma_quantiles_are_scipys(d):
    shares = np.array([0.006, 0.4])
    np.testing.assert_allclose(log_gamma_quantiles(d / 2, shares), np.log(gammaincinv(d / 2, shares)), atol=2e-6)


def test_detail_finer_than_the_landmarks_is_found_with_many_rows(rng):
    """Only the statistic of the neighbours sees this, and the power is about 1."""
    pvalues = []
    for _ in range(4):
        along = rng.normal(size=2000)
        wave = np.cos(50 * along) + 0.25 * rng.normal(size=2000)
        x, y = np.c_[along, wave], np.c_[rng.normal(size=2000), rng.permutation(wave)]
        pvalues.append(cj.two_sample_test(x, y, permutations=199, rng=rng).pvalue)
    assert np.median(pvalues) <= 0.05


def test_a_blatant_shift_is_explained_as_one_of_location(rng):
    x, y = rng.normal(size=(2, 500, 3))
    found = cj.two_sample_test(x, y + np.array([3, 0, 0]), rng=0).explain(progress=False).differences
    assert (found.kind[0], found["where"][0]) == ("location", "0")
