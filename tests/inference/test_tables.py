"""Frames and dependent rows, from the call to the p-value."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats
from support import DISTINCT, features_for, holds_level, quick_only, study

import c2st_jax as cj


def people(rng, levels="abc", missing=0.0):
    return pd.DataFrame(
        {
            "salary": rng.normal(5e4, 1e4, 200),
            "age": pd.array(np.where(rng.random(200) < missing, None, rng.integers(20, 70, 200)), dtype="Int64"),
            "team": rng.choice(list(levels), 200),
            "member": rng.random(200) < 0.5,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, 200), unit="D"),
            "notes": None,
        }
    )


def test_new_missing_values_are_detected_and_named(rng):
    result = cj.two_sample_test(people(rng), people(rng, missing=0.3), "c2st_score", rng=0)
    assert result.pvalue <= 0.01
    assert result.explain().features.feature[0] == "age"


@pytest.mark.costly
@pytest.mark.parametrize("name", ["auto", "mmd_quadratic"])
def test_changed_levels_are_detected_and_column_order_is_not(name, rng):
    x, y = people(rng, "ab"), people(rng, "bc")
    result = cj.two_sample_test(x, y, name, rng=0)
    assert result.pvalue <= 0.01
    assert cj.two_sample_test(x, y[y.columns[::-1]], name, rng=0).statistic == result.statistic


def test_a_column_in_only_one_frame_is_named(rng):
    with pytest.raises(ValueError, match="team"):
        cj.two_sample_test(people(rng), people(rng).drop(columns="team"))


def test_row_ids_are_left_out_as_if_excluded(rng, recwarn):
    x, y = (pd.DataFrame({"id": np.arange(start, start + 100), "v": rng.normal(size=100)}) for start in (0, 100))
    alone = cj.two_sample_test(x.v, y.v, "hotelling", rng=0).pvalue
    assert cj.two_sample_test(x, y, "hotelling", exclude="id", rng=0).pvalue == alone
    assert cj.two_sample_test(x.to_numpy(), y.to_numpy(), "hotelling", columns=[1], rng=0).pvalue == alone
    assert cj.two_sample_test(x, y, "hotelling", rng=0).pvalue == alone
    assert not recwarn


def test_a_rank_test_says_what_to_do_with_missing_values(rng):
    x, y = people(rng), people(rng, missing=0.3)
    with pytest.raises(ValueError, match="nan_policy='omit'"):
        cj.two_sample_test(x, y, "ks", columns="age")
    result = cj.two_sample_test(x, y, "ks", columns="age", nan_policy="omit")
    assert result.details["rows_omitted"] == (0, y.age.isna().sum())


def test_a_near_copy_warns_and_its_accuracy_is_not_clipped(rng):
    x = rng.normal(size=(400, 5))
    with pytest.warns(UserWarning, match="(?i)share|cop"):
        result = cj.c2st(x, x + 1e-6 * rng.normal(size=x.shape), "knn", k=1, rng=0)
    assert result.accuracy < 0.4  # a held-out row's nearest neighbour is its twin in the other sample


def test_resample_takes_frames(rng):
    problem = cj.problems.Resample(people(rng, "ab"), people(rng, "bc"))
    assert study(problem, "hotelling", n=100, trials=20).table.power.item() == 1


def chains(rng, d, length=25):
    noise = rng.normal(size=(20, 100 + length, d))
    return signal.lfilter([1], [1, -0.95], noise, axis=1)[:, 100:].reshape(-1, d)


CHAINS = np.repeat(np.arange(20), 25), np.repeat(np.arange(20, 40), 25)


@pytest.mark.parametrize("name", quick_only(DISTINCT, ["hotelling"], costly=["c2st_knn", "ks"]))
def test_groups_hold_the_level_on_chains_and_keep_power(name, rng):
    def pvalue(shift):
        x, y = (chains(rng, features_for(name)) for _ in "xy")
        return cj.two_sample_test(x, y + shift, name, groups=CHAINS, rng=rng).pvalue

    assert holds_level([pvalue(0) for _ in range(300)], len(DISTINCT))
    assert np.median([pvalue(12) for _ in range(9)]) <= 0.05


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_vouched_for_the_same_chains_fail_the_check(rng):
    pairs = [(chains(rng, 2), chains(rng, 2)) for _ in range(50)]
    assert not holds_level([cj.two_sample_test(*pair, "hotelling", independent=True).pvalue for pair in pairs])


def test_groups_of_different_sizes_give_one_row_each(rng):
    groups = np.repeat(np.arange(50), 10), np.arange(50, 550)
    results = [
        cj.c2st(np.repeat(rng.normal(size=50), 10), rng.normal(size=500), "knn", groups=groups, rng=rng)
        for _ in range(300)
    ]
    assert results[0].details["rows_used"] == (50, 500)
    assert holds_level([result.pvalue for result in results])


def test_groups_may_be_a_column_in_any_row_order(rng):
    x, y = (
        pd.DataFrame({"v": chains(rng, 1)[:, 0], "chain": labels}).sample(frac=1, random_state=0) for labels in CHAINS
    )
    means = [frame.groupby("chain").v.mean() for frame in (x, y)]
    result = cj.two_sample_test(x, y, "hotelling", groups="chain", rng=0)
    assert result.statistic == pytest.approx(stats.ttest_ind(*means).statistic ** 2, rel=1e-3)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ((np.arange(40) % 3, np.arange(40) + 9), "x has only 3 groups"),
        ((np.arange(40), np.arange(40) + 39), "in both samples, such as 39"),
        ((np.arange(40), np.arange(39)), "one label for each of the 40 rows of y"),
        (np.arange(80), "must be a pair"),
    ],
)
def test_bad_groups(groups, message, rng):
    with pytest.raises(ValueError, match=message):
        cj.two_sample_test(*rng.normal(size=(2, 40)), groups=groups)


def test_feature_tests_agree_with_scipy(rng):
    x, y = rng.normal(size=(2, 400, 12))
    y[:, :3] += [0.6, 0.35, 0.25]
    expected = stats.ks_2samp(x, y).pvalue
    holm, bh = (cj.feature_tests(x, y, correction=c).set_index("feature") for c in ("holm", "bh"))
    assert holm.index[0] == 0
    np.testing.assert_allclose(bh.adjusted_pvalue.sort_index(), stats.false_discovery_control(expected), rtol=1e-3)
    steps = np.sort(expected) * np.arange(12, 0, -1)
    np.testing.assert_allclose(holm.adjusted_pvalue, [min(steps[: i + 1].max(), 1) for i in range(12)], rtol=1e-3)
    assert holm.reject.equals(holm.adjusted_pvalue <= 0.05)


def test_feature_tests_name_levels_and_missingness(rng):
    table = cj.feature_tests(people(rng, "ab"), people(rng, "bc", missing=0.3), alpha=1e-6)
    assert {"team=a", "team=c", "age is missing"} <= set(table.feature[table.reject])
    assert set(table.column[table.reject]) == {"team", "age"}


def test_one_small_group_does_not_cost_the_others_their_rows(rng):
    labels = np.r_[np.repeat(np.arange(20), 25), 99]
    result = cj.two_sample_test(*rng.normal(size=(2, 501)), "hotelling", groups=(labels, labels + 100))
    assert result.details["rows_unused"] == (0, 0)
    assert result.explain().rows.shape[0] == 1002


def test_too_few_groups_to_ever_reject_warn(rng):
    labels = np.arange(40) // 4
    with pytest.warns(UserWarning, match="only 8 and 8 groups here, too few to reject"):
        cj.two_sample_test(
            rng.normal(size=40), rng.normal(99, size=40), "mmd_linear", groups=(labels, labels + 10), rng=0
        )


def test_a_missing_value_leaves_a_bandwidth_in_the_datas_units(rng):
    x, y = (pd.DataFrame({"v": np.r_[np.nan, rng.normal(0, spread, 99)]}) for spread in (1000, 3000))
    assert cj.two_sample_test(x, y, "mmd_quadratic", bandwidth=1000.0, rng=0).pvalue <= 0.01
