import jax
import numpy as np
import pytest
from scipy import stats
from support import RISK, holds_level, study

from c2st_jax import problems

ROWS = 40_000


def draw(problem, n=ROWS, m=ROWS):
    x, y = jax.jit(lambda problem: problem.sample(jax.random.key(0), n, m))(problem)
    assert (len(x), len(y), x.ndim) == (n, m, 2)
    return np.float64(x), np.float64(y)


def follows(values, cdf):
    return stats.kstest(values, cdf).pvalue > RISK / 20


def test_gaussians():
    x, y = draw(problems.MeanShift(2, 0.5))
    assert all(follows(values, "norm") for values in (*x.T, y[:, 0] - 0.5, y[:, 1]))
    x, y = draw(problems.VarianceShift(2, 4))
    assert all(follows(values, "norm") for values in (x[:, 0], y[:, 0] / 2, y[:, 1]))


def test_student():
    x, y = draw(problems.StudentT(5, iid=True))
    assert follows(x[:, 0], "norm")
    assert follows(y[:, 0] * (5 / 3) ** 0.5, stats.t(5).cdf)
    for rows in draw(problems.StudentT(1), 500, 300):
        assert (rows.mean(), rows.std()) == pytest.approx((0, 1), abs=1e-4)
    with pytest.raises(ValueError, match="no variance at df=2"):
        study(problems.StudentT(2, iid=True), "ks", n=50)


@pytest.mark.parametrize("iid", [False, True])
def test_sinusoid(iid):
    x, y = draw(problems.Sinusoid(2, 0.5, iid=iid))
    variance, error = (1 - np.exp(-4)) ** 2 / 2, 5 / ROWS**0.5
    assert np.std([x, y], axis=1) == pytest.approx(np.ones((2, 2)), abs=error)
    for rows, expected in ((x, (variance / (variance + 0.25)) ** 0.5), (y, 0)):
        assert np.corrcoef(np.cos(2 * rows[:, 0]), rows[:, 1])[0, 1] == pytest.approx(expected, abs=error)
    assert np.array_equal(np.sort(x, 0), np.sort(y, 0)) != iid


def test_blobs():
    x, y = draw(problems.Blobs())
    for values, spread in ((x[:, 0], 1), (y[:, 0], 2**0.5), (y[:, 1], 1)):
        assert follows(values, lambda t, s=spread: stats.norm.cdf(t[:, None], [-7.5, -2.5, 2.5, 7.5], s).mean(1))


def test_mixture():
    _, y = draw(problems.Mixture(1.5))
    changed, noise = (y > 0).all(1), y - 20 * np.sign(y)
    assert stats.binomtest(changed.sum(), ROWS, 0.25).pvalue > RISK
    assert follows(noise[changed].ravel() / 1.5, "norm")
    assert follows(noise[~changed].ravel(), "norm")


@pytest.mark.parametrize("d", [1, 2])
def test_perturbed_uniform_has_the_stated_density(d):
    def bump(t):
        inside = np.clip(1 - np.where(t < -0.5, 4 * t + 3, 4 * t + 1) ** 2, 1e-9, None)
        return np.where(t < -0.5, 1, -1) * np.exp(-1 / inside)

    _, y = draw(problems.PerturbedUniform(d, 0.8), 4, 400_000)
    cell_means = np.e * bump((np.arange(8000) + 0.5) / 8000 - 1).reshape(8, -1).mean(1)
    shape = cell_means if d == 1 else np.outer(cell_means, cell_means)
    counts = np.histogramdd(y, [np.linspace(0, 1, 17)] * d)[0]
    cubes = counts.reshape(2, 8) if d == 1 else counts.reshape(2, 8, 2, 8).swapaxes(1, 2).reshape(4, 8, 8)
    expected = np.array([1 + 0.8 * np.sign((cube * shape).sum()) * shape for cube in cubes])
    assert stats.chisquare(cubes.ravel(), expected.ravel() * len(y) / expected.sum()).pvalue > RISK


def test_resample_draws_without_replacement():
    x, y = draw(problems.Resample(np.arange(100), np.arange(100, 150)), 100, 20)
    assert sorted(x[:, 0]) == list(range(100))
    assert len(set(y[:, 0]) & set(range(100, 150))) == 20
    assert len(np.unique(np.concatenate(draw(problems.Resample(np.arange(100)), 60, 40)))) == 100


def test_resample_refuses_more_than_it_holds(rng):
    problem = problems.Resample(rng.normal(size=100), rng.normal(size=50))
    with pytest.raises(ValueError, match="m = 60 is above the 50 rows"):
        study(problem, "ks", n=60)
    with pytest.raises(ValueError, match=r"n \+ m = 160 is above the 150 rows"):
        study(problem.null(), "ks", n=80)


def shifted_on_host(rng, n, m, shift):
    return rng.normal(size=n) + 1.7e9, rng.normal(shift, size=m) + 1.7e9


def shifted_on_device(key, n, m, shift):
    z = jax.random.normal(key, (n + m,))
    return z[:n], z[n:] + shift


@pytest.mark.parametrize(
    "problem",
    [
        problems.MeanShift(1, 2.0),
        problems.Resample(*shifted_on_host(np.random.default_rng(0), 400, 400, 2)),
        problems.NumpySampler(shifted_on_host, {"shift": 2}),
        problems.JaxSampler(shifted_on_device, {"shift": 2}),
    ],
    ids=lambda problem: type(problem).__name__,
)
def test_null_removes_a_difference_that_is_found(problem):
    assert study(problem, "hotelling", n=40, trials=50).table.power.item() == 1
    assert holds_level(study(problem.null(), "hotelling", n=40, trials=1000).pvalues[0], 4)


@pytest.mark.parametrize(
    "problem",
    [problems.NumpySampler(shifted_on_host, {"shift": 2}), problems.JaxSampler(shifted_on_device, {"shift": 2})],
)
def test_a_samplers_params_can_be_swept(problem):
    weak, strong = study(problem, "hotelling", n=40, sweep={"shift": [0, 2.5]}, trials=50).table.power
    assert weak < 0.3 < 0.99 < strong


def test_a_sampler_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"must return \(x, y\) with 30 and 20 rows"):
        study(problems.NumpySampler(lambda rng, n, m: rng.normal(size=(2, n))), "ks", n=30, m=20)
