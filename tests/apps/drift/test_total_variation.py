import numpy as np
import pytest
from scipy import stats
from support import RISK, most_rejections

import c2st_jax as cj
from c2st_jax.apps.drift.total_variation import Counts, count_above


def shifted(rng, n, m, distance, d=2):
    x, y = rng.normal(size=(n, d)), rng.normal(size=(m, d))
    return x, y + 2 * stats.norm.ppf((1 + distance) / 2) / np.sqrt(d)


def replaced(rng, n, m, distance):
    x, y = rng.normal(size=(n, 2)), rng.normal(size=(m, 2))
    return x, y + 1000 * (rng.random((m, 1)) < distance)


def flags(rng, n, m, distance):
    return (np.c_[rng.random(rows) < share, np.ones(rows)] for rows, share in ((n, 0.3), (m, 0.3 + distance)))


@pytest.mark.costly
@pytest.mark.parametrize(
    ("law", "n", "m", "distance"),
    [(shifted, 300, 200, 0.0), (shifted, 60, 440, 0.5), (replaced, 440, 60, 0.3), (flags, 250, 250, 0.4)],
)
def test_the_bound_covers_and_the_level_holds_at_the_tolerance(law, n, m, distance, rng):
    # At a confidence of 0.95 the bound is so seldom wrong that these trials would show nothing.
    found = [
        cj.total_variation(*law(rng, n, m, distance), tolerance=distance, confidence=0.7, rng=rng) for _ in range(150)
    ]
    wrong = [each.lower_bound > distance for each in found]
    assert sum(wrong) <= most_rejections(150, 0.3, 4)
    assert wrong == [each.pvalue <= 0.3 for each in found]
    assert sum(each.pvalue <= 0.05 for each in found) <= most_rejections(150, 0.05, 4)
    estimates = np.array([each.estimate for each in found])
    if distance:
        assert estimates.mean() <= distance + stats.norm.isf(RISK / 4) * stats.sem(estimates)
        assert np.mean([each.lower_bound for each in found]) > distance / 2


def test_choosing_among_noise_does_not_raise_the_bound(rng):
    found = [count_above(rng.normal(size=(200, 3)), rng.normal(size=(40, 3)), 0.5) for _ in range(1000)]
    gaps = [each.in_y / each.m - each.in_x / each.n for each in found]
    assert abs(np.mean(gaps)) < stats.norm.isf(RISK / 2) * stats.sem(gaps)


def test_the_bound_is_clopper_and_pearsons():
    high, low = stats.binomtest(30, 100).proportion_ci().high, stats.binomtest(150, 200).proportion_ci().low
    counts = Counts(30, 100, 150, 200, "linear")
    assert counts.lower_bound(0.05) == pytest.approx(low - high)
    assert counts.pvalue(low - high) == pytest.approx(0.05)
    assert counts.pvalue(0.5) == 1


@pytest.mark.slow
def test_the_bound_is_close_on_a_gaussian_shift(rng):
    bounds = [cj.total_variation(*shifted(rng, 5000, 5000, 0.2, d=10), rng=rng).lower_bound for _ in range(200)]
    print(f"mean bound {np.mean(bounds):.3f}, above the distance in {np.mean(np.greater(bounds, 0.2)):.3f}")
    assert np.mean(bounds) - stats.norm.isf(RISK) * stats.sem(bounds) > 0.13
    assert np.greater(bounds, 0.2).sum() <= most_rejections(200, 0.05)


def test_sorted_rows_and_a_blatant_difference(rng):
    x, y = (side[side[:, 0].argsort()] for side in shifted(rng, 250, 250, 0))
    same, apart = (cj.total_variation(x, y + shift, rng=0) for shift in (0, 100))
    assert same.lower_bound == 0
    assert "no share of rows could be shown to differ" in repr(same)
    assert apart.estimate == 1
    assert "at least 94.1% of rows would have to change" in repr(apart)


def test_a_walk_is_refused(rng):
    with pytest.raises(ValueError, match="serially dependent"):
        cj.total_variation(*rng.normal(size=(2, 250, 2)).cumsum(1))


def test_bad_input(rng):
    x, y = shifted(rng, 100, 100, 0.2)
    with pytest.raises(ValueError, match="tolerance must be a share of rows"):
        cj.total_variation(x, y, tolerance=5)
    with pytest.raises(ValueError, match="confidence must be"):
        cj.total_variation(x, y, confidence=95)
    with pytest.raises(ValueError, match="y has 9 rows, and total_variation needs at least 10"):
        cj.total_variation(x, y[:9])
    x[0] = np.nan
    assert np.isnan(cj.total_variation(x, y, nan_policy="propagate").lower_bound)


@pytest.mark.parametrize(("n", "m"), [(2000, 200), (200, 2000)])
def test_far_rows_give_nearly_the_bound_that_their_counts_can_prove(n, m, rng):
    far = rng.permutation(m) < 0.3 * m
    draws = ((rng.normal(size=(n, 3)), rng.normal(20 * far[:, None], size=(m, 3))) for _ in range(20))
    bounds = [cj.total_variation(*pair, independent=True, rng=rng).lower_bound for pair in draws]
    best = Counts(0, n // 2, round(0.15 * m), m // 2, "").lower_bound(0.05)
    assert np.mean(bounds) > best - 0.01 - 3.3 * np.std(bounds) / np.sqrt(20)
