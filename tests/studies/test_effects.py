import math

import jax
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import optimize, stats
from support import fewest_rejections, quick_only

import c2st_jax as cj
from c2st_jax.problems import JaxSampler, MeanShift, VarianceShift


@cj.pytree
class ZTest(cj.AbstractMethod):
    """One-sided, on the mean of all the features, for unit variances. Its power has a formula."""

    def test(self, key, batch):
        x_mean, y_mean = batch.means(batch.rows.sum(1)) / batch.d**0.5
        z = (y_mean - x_mean) / (1 / batch.n + 1 / batch.m) ** 0.5
        return cj.Outcome(statistic=z, log_pvalue=norm.logsf(z))


@cj.pytree
class SpreadTest(cj.AbstractMethod):
    """Two-sided, on the log ratio of the mean squares, by its normal limit."""

    def test(self, key, batch):
        x_square, y_square = batch.means(batch.rows[:, 0] ** 2)
        z = abs(jax.numpy.log(y_square / x_square)) / (2 / batch.n + 2 / batch.m) ** 0.5
        return cj.Outcome(statistic=z, log_pvalue=math.log(2) + norm.logsf(z))


def exact_shift(n, m, power=0.8, alpha=0.05):
    return (stats.norm.ppf(power) + stats.norm.isf(alpha)) * math.sqrt(1 / n + 1 / m)


def noisy(key, n, m, noise=1.0, d=1):
    x, y = (jax.random.normal(part, (rows, d)) for part, rows in zip(jax.random.split(key), (n, m), strict=True))
    return x, y + 1 / noise


@pytest.mark.parametrize("runs", quick_only([20, 400], [20]))
def test_the_interval_covers_the_exact_effect(runs):
    answers = [cj.detectable_effect(MeanShift(), ZTest(), "shift", n=30, rng=seed) for seed in range(runs)]
    covered = sum(found.interval[0] <= exact_shift(30, 30) <= found.interval[1] for found in answers)
    print(covered, "of", runs)
    assert covered >= fewest_rejections(runs, 0.95)
    assert np.median([found.interval[1] / found.interval[0] for found in answers]) < 1.15
    first = answers[0]
    assert f"With n = 30 rows a sample at alpha = 0.05, ZTest has power 0.8 at shift = {first.effect:.4g}" in str(first)
    assert first.plot().axes[0].get_xlabel() == "shift"


# 2,000 trials give the probit to 0.04, and so these effects to 2%.
@pytest.mark.parametrize("start", [0, 1e-3, 500.0])
def test_the_start_does_not_matter(start):
    options = {"n": 20, "m": 40, "power": 0.9, "alpha": 0.01, "trials": 2000, "rng": 0}
    found = cj.detectable_effect(MeanShift(shift=start), ZTest(), "shift", **options)
    assert found.effect == pytest.approx(exact_shift(20, 40, 0.9, 0.01), rel=0.07)


@pytest.mark.parametrize("start", [3.0, 1, 0.2])
def test_a_ratio_is_searched_on_its_own_side_of_one(start):
    quantile = math.exp(stats.norm.isf(0.025) * math.sqrt(4 / 250))
    exact = optimize.brentq(lambda ratio: stats.f.sf(quantile / ratio, 250, 250) - 0.8, 1, 2)
    found = cj.detectable_effect(VarianceShift(ratio=start), SpreadTest(), "ratio", n=250, trials=2000, rng=0)
    assert math.log(found.effect) == pytest.approx(math.copysign(math.log(exact), start - 1), rel=0.07)


@pytest.mark.parametrize("options", [{}, {"between": (0.5, 10)}])
def test_power_may_fall_with_a_parameter_of_a_sampler(options):
    problem = JaxSampler(noisy, params={"noise": 0.1})
    found = cj.detectable_effect(problem, ZTest(), "noise", n=30, trials=2000, rng=0, **options)
    assert found.effect == pytest.approx(1 / exact_shift(30, 30), rel=0.07)


@pytest.mark.costly
def test_a_count_gives_the_last_whole_number_that_reaches_the_target():
    shift = exact_shift(30, 30) * math.sqrt(2.5)  # The power is 0.87 with two features, and 0.73 with three.
    found = cj.detectable_effect(MeanShift(1, shift), ZTest(), "d", n=30, trials=2000, rng=0)
    assert (found.effect, found.interval) == (2, (2, 3))


def test_a_field_is_searched_up_to_its_limit():
    found = cj.detectable_effect(cj.problems.PerturbedUniform(amplitude=0.3), ZTest(), "amplitude", n=30, rng=0)
    assert (found.effect, found.reachable) == (None, False)
    assert "less power than 0.8 at each amplitude that was tried, from 0.3 to 1." in str(found)
    assert "more power than 0.8" in str(cj.detectable_effect(MeanShift(), ZTest(), "shift", n=30, between=(2, 3)))


@pytest.mark.parametrize(
    ("field", "options", "message"),
    [
        ("shfit", {}, "no numeric field of MeanShift. Did you mean 'shift'"),
        ("pooled", {}, "no numeric field"),
        ("shift", {"between": 1}, "between must be two different numbers"),
        ("shift", {"n": [10, 20]}, "n must be an integer"),
        ("shift", {"n": 2}, "needs at least 4"),
        ("shift", {"power": 0.01}, "power must be above alpha"),
        ("d", {"between": (0, 5)}, "d must be an integer >= 1"),
    ],
)
def test_mistakes_are_named(field, options, message):
    with pytest.raises(ValueError, match=message):
        cj.detectable_effect(MeanShift(), ZTest(), field, **{"n": 30} | options)
