import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from scipy.spatial.distance import pdist, squareform
from support import MULTIVARIATE, fewest_rejections, holds_level, quick_only

import c2st_jax as cj
from c2st_jax.core.platform import tracing_for
from c2st_jax.core.random import subkeys
from c2st_jax.engine.chunks import to_capacity
from c2st_jax.methods.independence import for_independence
from c2st_jax.numerics.permutations import draw_pairings

ROWS = 60
# One method of each construction always runs.
METHODS = quick_only(MULTIVARIATE, ["auto", "hotelling"], costly=["mmd_quadratic", "c2st_knn"])
OWN_METHOD = cj.methods.PermutationTest(lambda x, y: abs(x.prod(1).mean() - y.prod(1).mean()))
LAWS = {"gaussian": lambda z: z, "lognormal": np.exp, "binary": lambda z: z > 1}


def pvalues(method, pairs, **fields):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return np.array([cj.independence_test(x, y, method, rng=i, **fields).pvalue for i, (x, y) in enumerate(pairs)])


@pytest.mark.parametrize("method", METHODS)
def test_level_and_power(method, rng):
    """x is sorted, which must not matter."""
    for name, law in LAWS.items():
        pairs = [(law(np.sort(x)), law(y)) for x, y in rng.normal(size=(200, 2, ROWS))]
        found = pvalues(method, pairs, permutations=199)
        assert holds_level(found, len(METHODS) * len(LAWS)), name
    related = [(x, x + 0.3 * noise) for x, noise in rng.normal(size=(30, 2, ROWS))]
    assert (pvalues(method, related, permutations=199) <= 0.05).sum() >= fewest_rejections(30, 0.8, len(METHODS))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "mmd_quadratic", "energy", "hotelling", "c2st_score", "me"])
@pytest.mark.parametrize(("n", "p", "q"), [(12, 1, 2), (301, 3, 12), (300, 150, 110)])
def test_level_in_several_dimensions(method, n, p, q, rng):
    for law in ("lognormal", "binary"):
        rows = LAWS[law](rng.normal(size=(1000 if p < 100 else 150, n, p + q)))
        assert holds_level(pvalues(method, [(z[:, :p], z[:, p:]) for z in rows], permutations=199), 36), law


@pytest.mark.slow
def test_wide_variables_do_not_share_their_landmarks(rng):
    """With the same landmark rows for both, nearly every one of these was rejected."""
    assert holds_level(pvalues("auto", rng.normal(size=(8, 2, 600, 768)), permutations=99))


@pytest.mark.costly
@pytest.mark.parametrize("standardize", [None, False])
def test_energy_gives_distance_covariance_in_any_units(standardize, rng):
    x = rng.normal(size=(ROWS, 2))
    y = x[:, :1] ** 2 + 0.3 * rng.normal(size=(ROWS, 1))
    a, b = (squareform(pdist(rows)) for rows in (x if standardize is False else x / x.std(0), y))
    centring = np.eye(ROWS) - 1 / ROWS
    expected = (centring @ a @ centring * b).mean() / (a.mean() * b.mean())
    for x_unit, y_unit in ((1, 1), (1e-4, 1e5)):
        result = cj.independence_test(x_unit * x, y_unit * y + 1e9, "energy", standardize=standardize, rng=0)
        assert result.statistic == pytest.approx(expected, rel=1e-3)
        assert result.pvalue <= 0.01


def test_hsic_survives_a_huge_outlier(rng):
    x = rng.normal(size=ROWS)
    assert cj.independence_test(np.r_[1e12, x[1:]], x, "mmd_quadratic", permutations=199, rng=0).pvalue == 0.005


@pytest.mark.parametrize("labels", [tuple, np.array, pd.array, pd.Series, pd.Categorical])
def test_labels_in_any_container(labels, rng):
    x = rng.normal(size=ROWS)
    kinds = labels(np.where(x > 0, "up", "down").tolist())
    assert cj.independence_test(x, kinds, "hotelling", permutations=199, rng=0).pvalue == 0.005


@pytest.mark.slow
def test_more_features_than_rows(rng):
    x, noise = rng.normal(size=(2, 80, 150))
    assert cj.independence_test(x, x + noise, rng=0).pvalue <= 0.01


def centred_kernel(values):
    distances = pdist(values[:, None])
    kernel = np.exp(-0.5 * (squareform(distances) / np.quantile(distances, 0.5, method="lower")) ** 2)
    return kernel - kernel.mean(0) - kernel.mean(1, keepdims=True) + kernel.mean()


@pytest.mark.parametrize("n", quick_only([ROWS, 31], [31]))
def test_hsic_and_its_permutations_match_float64(n, rng):
    x, noise = rng.normal(size=(2, n))
    y, key = 0.3 * x + noise, jax.random.key(1)
    test = for_independence(cj.methods.QuadraticMMD(permutations=199), 1)
    outcome = jax.jit(test.test_pairs)(key, to_capacity(x[:, None]), to_capacity(y[:, None]), n)
    of_x, of_y = centred_kernel(x), centred_kernel(y)
    pairings = draw_pairings(subkeys(key, 3)[2], n, 64, 199)
    partners = np.asarray(pairings.partners(pairings.order[:, None], pairings.shift[:, None], np.arange(n)[None]))
    exact = np.array([(of_x * of_y[p][:, p]).mean() for p in partners])
    assert outcome.statistic == pytest.approx(exact[0], rel=1e-4)
    assert np.exp(outcome.log_pvalue) == pytest.approx((exact >= exact[0]).mean(), abs=1e-5)


def test_pillais_trace_of_two_variables_is_their_squared_correlation(rng):
    x, y = rng.normal(size=(2, ROWS))
    found = cj.independence_test(x, x + y, "hotelling", permutations=199, rng=0).statistic
    assert found == pytest.approx(np.corrcoef(x, x + y)[0, 1] ** 2, rel=1e-4)


@pytest.mark.parametrize("method", ["auto", "mmd_quadratic", "hotelling", "c2st_knn"])
def test_units_and_constants(method, rng):
    x, y = rng.normal(size=(2, ROWS))
    same = pvalues(method, [(x, y)], permutations=199)
    assert pvalues(method, [(1e9 * x, 1e-9 * y + 1e-5)], permutations=199) == pytest.approx(same, abs=0.011)
    assert pvalues(method, [(x, np.full(ROWS, 0.1))], permutations=199) == 1


def test_a_users_method_gets_disjoint_halves(rng):
    def product_test(key, x, y, *, groups=None):
        a, b = x.prod(1), y.prod(1)
        z = (a.mean() - b.mean()) / (a.var() / len(a) + b.var() / len(b)) ** 0.5
        return cj.Outcome(statistic=z, log_pvalue=norm.logsf(z))

    x, noise = rng.normal(size=(2, 400))
    result = cj.independence_test(x, x + 0.3 * noise, product_test, rng=0)
    assert (result.method, result.pvalue < 1e-3) == ("product_test", True)


def test_labels_frames_and_the_plot(rng):
    size = pd.Series(rng.normal(size=ROWS), name="$size$")
    kind = np.where(size + 0.3 * rng.normal(size=ROWS) > 0, "large", "small")
    result = cj.independence_test(size, list(kind), permutations=199, rng=0)
    assert "x and y are dependent" in str(result)
    assert result.plot().axes[0].get_xlabel() == r"\$size\$"
    with pytest.raises(ValueError, match="must name a feature"):
        result.plot("weight")


def test_the_plot_finds_the_dependent_features(rng):
    x, y = (pd.DataFrame(rng.normal(size=(300, 3)), columns=list(names)) for names in ("abc", "def"))
    y["f"] += 2 * x.b.abs()
    ax = cj.independence_test(x, y, "hotelling", rng=0).plot().axes[0]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("b", "f")


def test_missing_values(rng):
    x, y = rng.normal(size=(2, ROWS + 2))
    x[3], y[5] = np.nan, np.nan
    with pytest.raises(ValueError, match=r"x has NaN.*row 3"):
        cj.independence_test(x, y)
    options = {"method": "hotelling", "permutations": 199, "rng": 0}
    omitted = cj.independence_test(x, y, nan_policy="omit", **options)
    assert omitted.pvalue == cj.independence_test(np.delete(x, [3, 5]), np.delete(y, [3, 5]), **options).pvalue
    assert "2 rows with missing values" in str(omitted)
    assert not cj.independence_test(x[:ROWS], y[:ROWS], nan_policy="propagate", **options).ok


@pytest.mark.parametrize(
    ("x", "y", "method", "message"),
    [
        (np.arange(9), np.arange(8), "auto", "x has 9 rows and y has 8"),
        ([1, 2, 3], [3, 1, 2], "auto", "at least 4"),
        (np.arange(9), np.arange(9), "ks", "multivariate method"),
        (np.arange(5), np.arange(5), "c2st_nn", "needs no split"),
        (np.eye(9), np.arange(9), "hotelling", "more rows than"),
        (pd.Series(range(9)), pd.Series(range(9), range(1, 10)), "auto", "different indexes"),
    ],
)
def test_bad_input(x, y, method, message):
    with pytest.raises(ValueError, match=message):
        cj.independence_test(x, y, method)


def test_dependent_rows_are_refused_or_count_once(rng):
    walks, values = rng.normal(size=(2, 300, 3)).cumsum(1), rng.normal(size=(2, 100, 3))
    trend = np.arange(900.0).reshape(300, 3)
    for x, y in (walks, (trend, walks[0]), (walks[0], np.abs(walks[1]).cumsum(0))):
        with pytest.raises(ValueError, match="both x and y are serially dependent"):
            cj.independence_test(x, y, "hotelling")
    for rows in (np.arange(300) // 3, rng.integers(100, size=300)):
        assert cj.independence_test(*values[:, rows], "hotelling").details["rows_unused"] == 300 - len(set(rows))
    assert pvalues("hotelling", [(trend, trend + 100 * rng.normal(size=(300, 3)))]) == 0.001  # only sorted


@pytest.mark.parametrize("name", ["auto", "mmd_quadratic", "c2st_knn"])
def test_lowers_for_accelerators(name):
    test, rows = for_independence(cj.methods.by_name(name), 1), np.zeros((20, 3), np.float32)
    exported = jax.export.export(
        jax.jit(lambda key, x, y: test.run(key, cj.Batch.of(x, y)).log_pvalue), platforms=["cuda", "tpu"]
    )
    with tracing_for("gpu"):
        assert exported(jax.random.key(0), rows, rows).platforms == ("cuda", "tpu")


def clustered(rng, slope=0.0):
    """Two variables on 30 groups of unequal sizes, in which each nearly repeats. The rows are in no order."""
    labels = rng.permutation(np.arange(30).repeat(rng.integers(4, 9, 30)))
    x, y = rng.normal(size=(2, 30))[:, labels] + 0.3 * rng.normal(size=(2, len(labels)))
    return x, y + slope * x, labels


@pytest.mark.filterwarnings("ignore:.*repeated")
@pytest.mark.parametrize("method", quick_only([*MULTIVARIATE, OWN_METHOD], [], costly=["hotelling", "c2st_knn"]))
def test_groups_hold_the_level_that_rows_break(method, rng):
    def rejections(trials, slope, labelled):
        cases = (clustered(rng, slope) for _ in range(trials))
        return [cj.independence_test(x, y, method, groups=g if labelled else None, rng=rng).pvalue for x, y, g in cases]

    assert holds_level(rejections(300, 0, True), len(MULTIVARIATE))
    assert np.sum(np.less_equal(rejections(40, 5, True), 0.05)) >= fewest_rejections(40, 0.5, len(MULTIVARIATE))
    if method in ("hotelling", "auto", "mmd_quadratic"):
        assert not holds_level(rejections(100, 0, False))


def test_groups_may_be_a_column_which_is_then_no_feature(rng):
    x, y, labels = clustered(rng)
    by_name = cj.independence_test(pd.DataFrame({"x": x, "g": labels}), y, "hotelling", groups="g", rng=0)
    by_label = cj.independence_test(x, y, "hotelling", groups=labels, rng=0)
    assert (by_name.statistic, by_name.pvalue, by_name.n) == (by_label.statistic, by_label.pvalue, len(x))
    assert f"{by_name.details['rows_unused']} " in repr(by_name)
    with pytest.raises(ValueError, match="groups='h' is not a column of x or y"):
        cj.independence_test(pd.DataFrame({"x": x}), y, groups="h")
    with pytest.raises(ValueError, match="one label for each of the"):
        cj.independence_test(x, y, groups=labels[1:])
    with pytest.raises(ValueError, match="x and y differ in their column 'g'"):
        cj.independence_test(pd.DataFrame({"x": x, "g": labels}), pd.DataFrame({"y": y, "g": labels[::-1]}), groups="g")
    with pytest.raises(ValueError, match="only 3 groups"):
        cj.independence_test(x, y, groups=labels % 3)
