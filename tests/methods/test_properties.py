"""Rescaling, row order and swapped samples."""

import numpy as np
import pytest
from scipy import stats
from support import CLASSIC, DISTINCT, RANK_TESTS, RISK, features_for, holds_level, quick_only, shifted_pair

import c2st_jax as cj

NO_SPLIT = {name: {} for name in (*RANK_TESTS, "hotelling")} | {"mmd_quadratic": {"bandwidth": "median"}}
SPLITTING = ("c2st_nn", "c2st_knn", "mmd_linear", "mmd_quadratic", "me", "scf")
# Rounding differs between units, and training amplifies it into a slightly different classifier.
TRAINED = ("c2st_nn", "me", "scf")


# The authors of the other two fix a length in the data's units.
@pytest.mark.parametrize("name", quick_only(sorted(set(DISTINCT) - {"mmd_agg", "mmd_deep"}), CLASSIC))
def test_units_change_nothing(name, rng):
    x, y = shifted_pair(rng, name, shift=1.6)
    plain = cj.two_sample_test(x, y, name, rng=0)
    for scale, offset in ((1e-6, 0), (1e6, 0), (1, 10_000), (1e-70, 0), (1e70, 0), (1e-3, 1.7e9)):
        moved = cj.two_sample_test(x * scale + offset, y * scale + offset, name, rng=0)
        assert moved.log_pvalue == pytest.approx(plain.log_pvalue, rel=0.25 if name in TRAINED else 0.01)
        assert (moved.pvalue <= 0.05) == (plain.pvalue <= 0.05)
    for power_of_two in (2.0**-100, 2.0**10):
        assert cj.two_sample_test(x * power_of_two, y * power_of_two, name, rng=0).pvalue == plain.pvalue


@pytest.mark.parametrize("name", ["auto", "c2st_nn", "c2st_knn", "hotelling"])
def test_each_feature_may_have_its_own_units(name, rng):
    x, y = shifted_pair(rng, name, shift=0.7)
    units = [2.0**-90, 2.0**70]
    assert cj.two_sample_test(x * units, y * units, name, rng=0).pvalue == cj.two_sample_test(x, y, name, rng=0).pvalue


@pytest.mark.parametrize("name", NO_SPLIT)
def test_without_a_split_order_and_swapping_leave_the_statistic(name, rng):
    x, y = shifted_pair(rng, name, shift=0.3)
    plain, shuffled, swapped = (
        cj.two_sample_test(*pair, name, rng=0, **NO_SPLIT[name])
        for pair in ((x, y), (rng.permutation(x), rng.permutation(y)), (y, x))
    )
    mirrored = len(x) * len(y) - swapped.statistic if name == "mann_whitney" else swapped.statistic
    assert [shuffled.statistic, mirrored] == pytest.approx([plain.statistic] * 2, rel=1e-3, abs=1e-6)
    error = 4 * np.sqrt(0.5 / 999) if plain.permutations else 1e-4
    assert [shuffled.pvalue, swapped.pvalue] == pytest.approx([plain.pvalue] * 2, abs=error)


@pytest.mark.parametrize("name", quick_only([*SPLITTING, "auto"], set(SPLITTING) - {"scf"}))
def test_with_a_split_they_leave_its_distribution(name, rng):
    xs, ys = rng.normal(size=(2, 3, 300, 32, features_for(name)))
    ys *= 1.7
    by_size = np.take_along_axis(xs[1], np.abs(xs[1, ..., :1]).argsort(1), 1)
    plain, ordered, swapped = (
        cj.batch_test(*pair, name, rng=0).log_pvalue for pair in ((xs[0], ys[0]), (by_size, ys[1]), (ys[2], xs[2]))
    )
    assert min(stats.ks_2samp(plain, other).pvalue for other in (ordered, swapped)) > RISK / 14


@pytest.mark.parametrize("name", quick_only(DISTINCT, set(CLASSIC) - {"auto", "scf"}))
def test_two_sorted_null_samples_hold_the_level(name, rng):
    """Pairing or splitting sorted rows by position would make them look alike, or unlike."""
    xs, ys = rng.normal(size=(2, 600, 32, features_for(name)))
    xs, ys = (np.take_along_axis(rows, rows[..., :1].argsort(1), 1) for rows in (xs, ys))
    assert holds_level(cj.batch_test(xs, ys, name, rng=0).pvalue, len(DISTINCT))
