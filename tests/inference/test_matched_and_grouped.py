"""Pairs, repeated measures and unequal groups, in every entry point that takes them."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import FOR_EVERY_DESIGN, fewest_rejections, holds_level, quick_only

import c2st_jax as cj

pytestmark = pytest.mark.filterwarnings("error")


def measures(rng, step, subjects=25):
    """Three measures of each subject, who differ far more than their measures do."""
    return list(rng.normal(0, 5, subjects) + rng.normal(step * np.arange(3)[:, None], 1, (3, subjects)))


@pytest.mark.parametrize("name", quick_only(FOR_EVERY_DESIGN, ["hotelling", "c2st_knn"], costly=["auto", "energy"]))
@pytest.mark.chooses_runner
def test_repeated_measures_hold_the_level_and_find_a_trend(name, rng):
    def pvalue(step):
        return cj.k_sample_test(measures(rng, step), name, paired=True, permutations=99, rng=rng).pvalue

    assert holds_level([pvalue(0) for _ in range(200)], len(FOR_EVERY_DESIGN))
    assert np.median([pvalue(2) for _ in range(5)]) == 0.01


def test_repeated_measures_in_one_table(rng):
    wide = pd.DataFrame(dict(zip(["Jan", "Feb", "Mar"], measures(rng, 1.5), strict=True)))
    table = wide.reset_index(names="subject").melt("subject", var_name="month").sample(frac=1, random_state=0)[1:]
    result = cj.k_sample_test(table, "hotelling", by="month", paired="subject", rng=0)
    assert (list(result.sizes), result.pvalue, result.details["rows_unused"]) == (["Jan", "Feb", "Mar"], 0.001, 2)
    assert result.pairwise.adjusted_pvalue.max() < 0.01
    assert "of pairs" in result.explain().features.change[0]


@pytest.mark.parametrize("name", ["auto", "hotelling", "energy"])
def test_four_triplicates_are_enough(name, rng):
    assert cj.k_sample_test([rng.normal(8 * i, 1, 3) for i in range(4)], name, rng=0).pvalue < 0.02


def test_feature_tests_of_pairs_are_wilcoxons(rng):
    x = pd.DataFrame({"v": rng.normal(50, 10, 40), "w": rng.normal(size=40), "plan": rng.choice(list("abc"), 40)})
    y = x.assign(v=x.v + rng.normal(0.3, 1, 40), w=x.w + rng.normal(2, 1, 40), plan=x.plan.replace("a", "b"))
    x.loc[3, "v"] = y.loc[7, "v"] = np.nan
    table = cj.feature_tests(x, y, paired=True, nan_policy="omit", permutations=19_999, rng=0).set_index("feature")
    expected = stats.wilcoxon(x.v, y.v, nan_policy="omit").pvalue
    assert table.pvalue["v"] == pytest.approx(expected, abs=4 * np.sqrt(expected / 19_999))
    assert table.loc["v", ["test", "n", "m"]].tolist() == ["wilcoxon", 38, 38]
    assert table.reject[["w", "plan", "plan=a", "plan=c"]].tolist() == [True, True, True, False]


def test_a_paired_test_in_plain_python_loses_whole_pairs(rng):
    x = rng.normal(50, 10, 60)
    y = x + rng.normal(1, 1, 60)
    x[2] = y[57] = np.nan
    result = cj.two_sample_test(x, y, cj.methods.NumpyMethod(stats.ttest_rel), paired=True, nan_policy="omit")
    assert result.pvalue == pytest.approx(stats.ttest_rel(x, y, nan_policy="omit").pvalue)


@pytest.mark.parametrize("differing", [0, 1, 3])
def test_equal_pairs_are_no_evidence(differing, rng):
    x = rng.normal(50, 10, (60, 2))
    y = x + (np.arange(60) < differing)[:, None]
    assert min(cj.two_sample_test(x, y, paired=True, rng=seed).pvalue for seed in range(8)) >= 0.5**differing
    assert cj.batch_test([x] * 8, [y] * 8, "hotelling", paired=True, rng=0).pvalue.min() >= 0.5**differing


@pytest.mark.parametrize("name", ["auto", "hotelling"])
def test_five_milliseconds_in_a_year(name, rng):
    first = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.uniform(0, 365, 60), "D"))
    second = first + pd.to_timedelta(rng.normal(5, 1, 60), "ms")
    result = cj.two_sample_test(first, second, name, paired=True, rng=0)
    assert result.pvalue == 0.001
    assert result.explain().features.change[0].startswith("rose in 100% of pairs")


SIZES = {
    "6 against 7": lambda rng: (np.full(10, 6), np.full(10, 7)),
    "2 to 20": lambda rng: rng.integers(2, 21, (2, 15)),
    "small against large": lambda rng: (rng.integers(1, 10, 30), rng.integers(5, 30, 10)),
}


def in_groups(rng, kind, spread):
    labels = [
        np.arange(len(sizes)).repeat(sizes) + first for sizes, first in zip(SIZES[kind](rng), (0, 50), strict=True)
    ]
    effects = rng.normal(0, spread, 100)
    return [rng.normal(effects[own]) for own in labels], labels


@pytest.mark.parametrize("kind", SIZES)
@pytest.mark.parametrize("name", ["hotelling", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.chooses_runner
def test_unequal_groups_hold_the_level(kind, name, rng):
    draws = (in_groups(rng, kind, 0.7) for _ in range(300))
    pvalues = [
        cj.two_sample_test(*rows, name, groups=labels, permutations=99, rng=rng).pvalue for rows, labels in draws
    ]
    assert holds_level(pvalues, len(SIZES))


@pytest.mark.parametrize("kind", ["6 against 7", "2 to 20"])
@pytest.mark.chooses_runner
def test_unequal_groups_have_nearly_the_power_of_a_t_test_of_their_means(kind, rng):
    ours = theirs = 0
    for _ in range(200):
        (x, y), labels = in_groups(rng, kind, 0)
        ours += cj.two_sample_test(x, y + 0.65, "hotelling", groups=labels, rng=rng).pvalue <= 0.05
        means = (pd.Series(rows).groupby(own).mean() for rows, own in zip((x, y + 0.65), labels, strict=True))
        theirs += stats.ttest_ind(*means).pvalue <= 0.05
    assert ours >= fewest_rejections(200, theirs / 200 - 0.05, 2)


def test_total_variation_counts_groups_and_not_their_rows(rng):
    labels = np.arange(600) // 10, 60 + np.arange(600) // 10
    x, y = rng.normal(size=(2, 60, 3)).repeat(10, 1) + rng.normal(0, 0.05, (2, 600, 3))
    assert cj.total_variation(x, y, groups=labels, confidence=0.999, rng=0).lower_bound == 0
    # Thirty groups a side are counted, and even if all are told apart they prove no more than 0.77.
    assert 0.6 < cj.total_variation(x, y + 20, groups=labels, rng=0).lower_bound < 0.77
