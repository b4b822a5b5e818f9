"""The modern tests have their authors' statistics: those of other people's packages, or else of the plain formulas."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist, pdist
from support import RISK, features_for, holds_level, short, study

import c2st_jax as cj
from c2st_jax.methods.modern import mmd_deep

pytestmark = pytest.mark.chooses_runner  # Another suite checks that the runners agree.

# The second has more rows than a tile.
SHAPES = [(30, 45, 3), (170, 140, 11)]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def pair(rng, n, m, d):
    return rng.normal(5, 2, (n, d)), rng.normal(5.3, 2.3, (m, d))


def unbiased_mmd(kernel, n):
    x, y = kernel[:n, :n], kernel[n:, n:]
    return sum((k.sum() - k.trace()) / (len(k) * (len(k) - 1)) for k in (x, y)) - 2 * kernel[:n, n:].mean()


def assert_same_pvalue(ours, theirs, draws):
    assert abs(ours - theirs) <= stats.norm.isf(RISK / 20) * np.sqrt(2 * max(theirs, 0.01) / draws)


@each_shape
def test_mmd_fuse_is_that_of_kerneltests(shape, rng):
    x, y = pair(rng, *shape)
    theirs, ours = (
        pytest.importorskip("kt").two_sample(x, y, "mmdfuse").details,
        cj.two_sample_test(x, y, "mmd_fuse", rng=0),
    )
    assert_allclose(ours.details["bandwidths"], theirs["bandwidth"], rtol=1e-5)
    assert ours.statistic == pytest.approx(theirs["statistic"], rel=1e-3, abs=0.01)
    assert_same_pvalue(ours.pvalue, theirs["p_value"], 2000)


def test_a_small_multiplier_makes_mmd_fuse_the_mean_of_its_scores(rng):
    x, y = pair(rng, 30, 45, 3)
    ours, rows = cj.two_sample_test(x, y + 2, "mmd_fuse", lambda_multiplier=1e-5, rng=0), np.r_[x, y + 2]
    of_l1, of_l2 = ours.details["bandwidths"].reshape(2, -1)
    kernels = [np.exp(-np.sqrt(2) * cdist(rows, rows, "cityblock") / h) for h in of_l1]
    kernels += [np.exp(-cdist(rows, rows, "sqeuclidean") / (2 * h * h)) for h in of_l2]
    scores = [(30 * 29) ** 1.5 * unbiased_mmd(k, 30) / np.linalg.norm(k - np.eye(75)) for k in kernels]
    assert ours.statistic == pytest.approx(1e-5 * np.mean(scores), rel=0.01)


@each_shape
def test_mmd_agg_has_the_estimates_of_kerneltests_at_its_bandwidths(shape, rng):
    x, y = pair(rng, *shape)
    rows = np.r_[x, y]
    # With the nearest and farthest pairs between the samples, the authors' bandwidths are those of the pooled rows.
    x[0], y[0], x[1], y[1] = rows.max() + 1, rows.min() - 1, 5, 5.04 + 0.02 * (shape[2] == 3)
    theirs, ours = pytest.importorskip("kt").two_sample(x, y).details, cj.two_sample_test(x, y, "mmd_agg", rng=0)
    assert_allclose(ours.details["bandwidths"], theirs["bandwidth"], rtol=1e-3)
    assert_allclose(ours.details["mmds"], theirs["mmd"], rtol=5e-3, atol=2e-6)
    assert_same_pvalue(np.exp(-ours.statistic), theirs["p_value"].min(), 2000)


@each_shape
@pytest.mark.parametrize("trees", [1, 5])
def test_edge_counts_are_those_of_zidstats(shape, trees, rng):
    x, y = pair(rng, *shape)
    theirs = pytest.importorskip("zidstats").two_sample_test(x, y, "get", k=trees)
    ours = cj.two_sample_test(x, y, "edge_count", trees=trees, rng=0)
    z_w, z_d = theirs.extra["Z_W"], theirs.extra["Z_D"]
    assert_allclose([ours.statistic, ours.details["z_w"], ours.details["z_d"]], [theirs.statistic, z_w, z_d], atol=2e-3)
    largest = cj.two_sample_test(x, y, "edge_count", trees=trees, statistic="max", rng=0).statistic
    assert largest == pytest.approx(max(z_w, abs(z_d)), abs=2e-3)


def test_friedman_and_rafskys_count_is_standardised_over_every_labelling(rng):
    x, y = pair(rng, 4, 7, 2)
    a, b = minimum_spanning_tree(cdist(*[np.r_[x, y]] * 2)).nonzero()
    labellings = np.array([np.isin(np.arange(11), chosen) for chosen in itertools.combinations(range(11), 4)])
    within = (labellings[:, a] == labellings[:, b]).sum(1)
    ours = cj.two_sample_test(x, y, "edge_count", trees=1, statistic="original", permutations=9999, rng=0)
    assert ours.statistic == pytest.approx(stats.zscore(within)[0], abs=1e-4)
    assert_same_pvalue(ours.pvalue, (within >= within[0]).mean(), 9999)


@each_shape
def test_neighbours_are_those_of_a_k_d_tree(shape, rng):
    x, y = pair(rng, *shape)
    rows, is_x = np.r_[x, y], np.arange(len(x) + len(y)) < len(x)
    share = (is_x[cKDTree(rows).query(rows, 6)[1][:, 1:]] == is_x[:, None]).mean()
    assert cj.two_sample_test(x, y, "neighbours", rng=0).statistic == pytest.approx(share)


@pytest.mark.parametrize("shape", [*SHAPES, (40, 40, 2), (12, 36, 1)], ids=str)
@pytest.mark.parametrize("p", [1, 2])
def test_the_sliced_distance_is_that_of_pot(shape, p, rng):
    x, y = pair(rng, *shape)
    ours = cj.two_sample_test(x, y, "sliced_wasserstein", p=p, permutations=19, rng=0)
    directions = np.float64(ours.details["directions"])
    theirs = pytest.importorskip("ot").sliced_wasserstein_distance(x, y, p=p, projections=directions)
    assert ours.statistic == pytest.approx(theirs, rel=1e-4)
    assert_allclose(np.linalg.norm(directions, axis=0), 1, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("n", "m"), [(30, 45), (400, 300)])
def test_tests_of_one_feature_are_scipys(n, m, rng):
    x, y = (rows[:, 0] for rows in pair(rng, n, m, 1))
    theirs, ours = stats.cramervonmises_2samp(x, y), cj.two_sample_test(x, y, "cramer_von_mises", rng=0)
    assert ours.statistic == pytest.approx(theirs.statistic, rel=1e-4)
    assert_same_pvalue(ours.pvalue, theirs.pvalue, 999)
    theirs, ours = stats.ttest_ind(x, y, equal_var=False), cj.two_sample_test(x, y, "welch", null="asymptotic")
    assert_allclose([ours.statistic, ours.pvalue], [theirs.statistic, theirs.pvalue], rtol=1e-3)
    assert_same_pvalue(cj.two_sample_test(x, y, "welch", null="permutation", rng=0).pvalue, theirs.pvalue, 999)
    # SciPy divides A^2 - 1 by a number that depends on the sizes alone. Rounding makes ties that span several blocks.
    pairs = [(x, y), (x.round(), y.round()), (x > 5, y > 4), (x, y + 1)]
    theirs = [stats.anderson_ksamp(list(map(np.float64, a)), midrank=False).statistic for a in pairs]
    ratios = [
        (cj.two_sample_test(*a, "anderson_darling", rng=0).statistic - 1) / t
        for a, t in zip(pairs, theirs, strict=True)
    ]
    assert_allclose(ratios, ratios[-1], rtol=2e-3)
    assert ratios[-1] == pytest.approx(np.sqrt(2 * (np.pi**2 - 9) / 3), rel=0.03)


def test_zhangs_statistics(rng):
    x, y = (np.sort(rows[:, 0]) for rows in pair(rng, 170, 140, 1))
    pooled, total = np.sort(np.r_[x, y]), 310
    j, za, zc = np.arange(total) + 0.5, 0, 0
    for own in (x, y):
        shares = (own.searchsorted(pooled) + own.searchsorted(pooled, "right")) / (2 * len(own))
        za += (-len(own) * stats.entropy([shares, 1 - shares]) / (j * (total - j))).sum()
        ranks = pooled.searchsorted(own) + 0.5
        zc -= np.log(len(own) / (np.arange(len(own)) + 0.5) - 1) @ np.log(total / ranks - 1) / total
    assert_allclose([cj.two_sample_test(x, y, "zhang", statistic=s).statistic for s in ("za", "zc")], [za, zc], 1e-5)


@pytest.mark.parametrize("shape", [*SHAPES, (9, 6, 40)], ids=str)
@pytest.mark.parametrize("shift", [0, 1000])
def test_chen_and_qins_statistic(shape, shift, rng):
    x, y = pair(rng, *shape)
    y, (n, m, _) = y + shift, shape

    def trace_of_square(rows):  # This form of the U-statistic is from Himeno and Yamada (2014).
        k, s = len(rows), np.cov(rows.T)
        fourth = (((rows - rows.mean(0)) ** 2).sum(1) ** 2).sum() / (k - 1)
        return (k - 1) / (k * (k - 2) * (k - 3)) * ((k - 1) * (k - 2) * (s * s).sum() + s.trace() ** 2 - k * fourth)

    variance = 2 * trace_of_square(x) / (n * (n - 1)) + 2 * trace_of_square(y) / (m * (m - 1))
    variance += 4 * (np.cov(x.T) * np.cov(y.T)).sum() / (n * m)
    expected = unbiased_mmd(np.r_[x, y] @ np.r_[x, y].T, n) / np.sqrt(variance)
    assert cj.two_sample_test(x, y, "chen_qin", rng=0).statistic == pytest.approx(expected, rel=1e-3, abs=1e-3)


@each_shape
@pytest.mark.parametrize("kernel", ["gaussian", "laplace", "mixed"])
def test_the_mahalanobis_statistic(shape, kernel, rng):
    x, y = pair(rng, *shape)
    (n, m, _), rows = shape, np.r_[x, y]
    ours = cj.two_sample_test(x, y, "mmd_mahalanobis", kernel=kernel, rng=0)
    assert ours.details["bandwidth"] == pytest.approx(np.median(pdist(rows)), rel=1e-3)
    distances = cdist(rows, rows) / ours.details["bandwidth"]
    powers = range(-1, 2) if kernel == "mixed" else range(-2, 3)
    kernels = [np.exp(-(2.0**j) * distances**2) for j in powers if kernel != "laplace"]
    kernels += [np.exp(-(2 ** (j / 2)) * distances) for j in powers if kernel != "gaussian"]
    mmds = np.array([unbiased_mmd(k, n) for k in kernels])
    assert_allclose(ours.details["mmds"], mmds, rtol=2e-3, atol=1e-6)
    # This is the authors' covariance, averaged over random sets of n rows in place of x.
    centring, covariance = np.eye(n) - 1 / n, 0
    for chosen in (rng.permutation(n + m)[:n] for _ in range(100)):
        centred = np.array([(centring @ k[np.ix_(chosen, chosen)] @ centring).ravel() for k in kernels])
        covariance += 2 * centred @ centred.T / (n * m / (n + m) ** 2 * n) ** 2 / 100
    covariance += 1e-5 * covariance.diagonal().min() * np.eye(len(kernels))
    assert ours.statistic == pytest.approx((n + m) ** 2 * mmds @ np.linalg.solve(covariance, mmds), rel=0.2)


@each_shape
def test_the_mahalanobis_bootstrap_is_the_authors(shape, rng):
    x, y = pair(rng, *shape)
    (n, m, _), rows = shape, np.r_[x, y]
    ours = cj.two_sample_test(x, y, "mmd_mahalanobis", kernel="laplace", null="bootstrap", rng=0)
    kernels = [np.exp(-(2 ** (j / 2)) * cdist(rows, rows) / ours.details["bandwidth"]) for j in range(-2, 3)]
    centring, shares = np.eye(n) - 1 / n, n * m / (n + m) ** 2
    centred = np.array([centring @ k[:n, :n] @ centring for k in kernels]) / (shares * n)
    covariance = 2 * np.einsum("aij,bij->ab", centred, centred)
    # The second term of the ridge is ours, for float32.
    covariance += np.diag(1e-5 * covariance.diagonal().min() + 1e-6 * covariance.diagonal())
    normals = rng.normal(size=(n, 999))
    draws = (normals * (centred @ normals)).sum(1) - centred.trace(axis1=1, axis2=2)[:, None]
    mmds = np.c_[[(n + m) * unbiased_mmd(k, n) for k in kernels], draws]
    statistics = (mmds * np.linalg.solve(covariance, mmds)).sum(0)
    assert ours.statistic == pytest.approx(statistics[0], rel=0.05)
    assert_same_pvalue(ours.pvalue, (statistics >= statistics[0]).mean(), 999)


@pytest.mark.parametrize(("rows", "design"), [(40, {"paired": True}), (2100, {})], ids=["pairs", "large"])
def test_the_mahalanobis_bootstrap_refuses_what_it_is_not_for(rows, design, rng):
    with pytest.raises(ValueError, match="two independent samples of at most 4,096 rows"):
        cj.two_sample_test(*pair(rng, rows, rows, 2), "mmd_mahalanobis", null="bootstrap", **design)


def test_nystrom_with_every_row_as_a_landmark_is_the_biased_mmd(rng):
    x, y = pair(rng, 30, 45, 3)
    ours = cj.two_sample_test(x, y, "mmd_nystrom", landmarks=100, rng=0)
    kernel = np.exp(-cdist(*[np.r_[x, y]] * 2, "sqeuclidean") / (2 * ours.details["bandwidth"] ** 2))
    contrast = np.repeat([1 / 30, -1 / 45], [30, 45])
    assert ours.statistic == pytest.approx(contrast @ kernel @ contrast, rel=0.01)


def test_the_cross_statistic_is_that_of_some_halves(rng):
    x, y = pair(rng, 6, 8, 2)
    ours = cj.two_sample_test(x, y, "mmd_cross", null="asymptotic", rng=0)
    kernel = np.exp(-cdist(*[np.r_[x, y]] * 2, "sqeuclidean") / (2 * ours.details["bandwidth"] ** 2))
    found = []
    for of_x, of_y in itertools.product(itertools.combinations(range(6), 3), itertools.combinations(range(6, 14), 4)):
        witness = kernel[:, of_x].mean(1) - kernel[:, of_y].mean(1)
        a, b = witness[np.setdiff1d(range(6), of_x)], witness[np.setdiff1d(range(6, 14), of_y)]
        found.append((a.mean() - b.mean()) / np.sqrt(a.var() / 3 + b.var() / 4))
    assert np.abs(np.array(found) - ours.statistic).min() < 2e-5 * (1 + abs(ours.statistic))
    assert ours.pvalue == pytest.approx(stats.norm.sf(ours.statistic), rel=1e-4)


@pytest.mark.parametrize("group", [1, 3])
def test_the_deep_kernel_s_sums_and_their_gradient_are_those_of_the_formula(rng, group):
    points, weights = np.float32(rng.normal(0, 0.4, (2, 16, 6))), np.float32(rng.normal(size=(2, 12)))
    signs = np.float32(np.outer([1, -1], np.arange(16) < 12)).ravel()

    def plain(points):
        x, y = points[:, :12]
        xx, yy, xy = (jnp.exp(-((a[:, None] - b[None]) ** 2).sum(2)) for a, b in [(x, x), (y, y), (x, y)])
        terms, groups = xx + yy - xy - xy.T, np.arange(12) // group
        return (weights * jnp.stack([terms.sum(1), (terms * (groups[:, None] == groups[None])).sum(1)])).sum()

    def ours(points):
        return (weights * mmd_deep._sums_of_terms(points.reshape(32, 6), signs, group)[:, :12]).sum()

    for got, wanted in zip(*(jax.jit(jax.value_and_grad(f))(points) for f in (ours, plain)), strict=True):
        assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.costly
def test_training_a_deep_kernel_finds_the_one_feature_that_moved(rng):
    xs, ys = rng.normal(size=(2, 40, 120, 12))
    ys[..., 0] += 3
    xs[..., 1:], ys[..., 1:] = 8 * xs[..., 1:], 8 * ys[..., 1:]
    untrained, trained = (
        (cj.batch_test(xs, ys, "mmd_deep", steps=steps, learning_rate=0.01, unit=10.0, rng=0).pvalue <= 0.05).sum()
        for steps in (0, 100)
    )
    assert stats.fisher_exact([[trained, 40 - trained], [untrained, 40 - untrained]], "greater").pvalue < 0.01


@pytest.mark.costly
def test_a_deep_kernel_takes_a_module_on_images(rng):
    nn = pytest.importorskip("flax.linen")

    class Cnn(nn.Module):
        width: int = 4

        @nn.compact
        def __call__(self, images, train):
            hidden = nn.BatchNorm(use_running_average=not train)(nn.Conv(self.width, (2, 2))(images))
            return nn.Dropout(0.1, deterministic=not train)(nn.relu(hidden).mean((1, 2))) / 10

    xs, ys = rng.normal(size=(2, 300, 24, 3, 3, 1))
    ys[:10] += 2
    pvalues = cj.batch_test(xs, ys, cj.methods.DeepMMD(module=Cnn()), width=3, steps=5, rng=0).pvalue
    assert (pvalues[:10] <= 0.05).all()
    assert holds_level(pvalues[10:])


@pytest.mark.parametrize(
    ("name", "d"), [("welch", 1), ("chen_qin", 3), pytest.param("chen_qin", 40, marks=pytest.mark.slow)]
)
def test_equal_means_with_unequal_spreads_hold_the_level(name, d):
    problem = cj.problems.Elliptical(d, ratio=16.0)
    found = study(problem, cj.methods.by_name(name, permutations=199), n=[50, 10], m=[10, 50], trials=2000).pvalues
    assert all(holds_level(pvalues, 3 * len(found)) for pvalues in found)


@pytest.mark.parametrize("name", cj.methods.MODERN)
def test_a_blatant_shift_is_found_in_any_units_and_with_ties(name, rng):
    x, y = rng.normal([[[0]], [[3]]], size=(2, 60, features_for(name)))
    for change in (lambda a: 1e-9 * a, lambda a: 1e9 * a + 1e12, np.round, lambda a: a > 1.5):
        assert cj.two_sample_test(change(x), change(y), short(name), rng=0).pvalue <= 0.01


@pytest.mark.parametrize("name", [name for name in cj.methods.MODERN if cj.methods.by_name(name).max_rows])
def test_too_many_rows_are_refused_at_once(name):
    method = cj.methods.by_name(name)
    with pytest.raises(ValueError, match=f"at most {method.max_rows:,} rows"):
        method.validate(cj.Shape(method.max_rows, 10, 1))


@pytest.mark.parametrize("classifier", ["trees", "knn"])
def test_the_score_as_a_logit_grows_past_that_of_a_probability(classifier, rng):
    x, y = rng.normal([[[0]], [[5]]], size=(2, 200, 2))
    score, logit = (cj.c2st(x, y, classifier, statistic=name, rng=0) for name in ("score", "logit"))
    assert score.statistic < 1 < 4 < logit.statistic
    assert (logit.pvalue, logit.accuracy) == (0.001, score.accuracy)
