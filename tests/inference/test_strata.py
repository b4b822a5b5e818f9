import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import FOR_EVERY_DESIGN, fewest_rejections, holds_level, quick_only, study

import c2st_jax as cj

REGIONS = ["north", "south", "east"]


def customers(rng, shares, rows=400, shift=0.0, spread=1.0):
    """Every column depends on the region."""
    region = rng.choice(3, rows, p=shares)
    return pd.DataFrame(
        {
            "region": np.array(REGIONS)[region],
            "spend": 100 + 80 * region + shift + rng.normal(0, 10 * spread, rows),
            "income": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(10 + region, 1)),
            "plan": np.where(rng.random(rows) < 0.2 + 0.3 * region, "plus", "basic"),
        }
    )


def two_mixes(rng, rows=400, **change):
    return customers(rng, [0.6, 0.3, 0.1], rows), customers(rng, [0.1, 0.3, 0.6], rows, **change)


def within(x, y, method="hotelling", **options):
    return cj.two_sample_test(x, y, method, **{"strata": "region", "rng": 0} | options)


def test_hotelling_on_one_feature_is_the_t_test_of_a_regression_on_the_strata(rng):
    x, y = two_mixes(rng, 60, shift=4)
    both = pd.concat([x, y])
    design = np.c_[np.repeat([0, 1], 60), pd.get_dummies(both.region)].astype(float)
    slopes, residual, *_ = np.linalg.lstsq(design, both.spend)
    squared = slopes[0] ** 2 / (residual[0] / 116 * np.linalg.inv(design.T @ design)[0, 0])
    result = within(x, y, columns="spend", permutations=19_999)
    assert result.statistic == pytest.approx(squared, rel=1e-3)
    assert result.pvalue == pytest.approx(stats.f.sf(squared, 1, 116), abs=0.02)


@pytest.mark.parametrize("method", quick_only(FOR_EVERY_DESIGN, [], ["hotelling"]))
def test_another_mix_of_regions_is_no_difference_and_no_column_is_blamed(method, rng):
    pairs = [two_mixes(rng) for _ in range(100)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = [within(x, y, method, rng=rng) for x, y in pairs]
    assert holds_level([result.pvalue for result in results], len(FOR_EVERY_DESIGN))
    assert sum(result.explain(progress=False).features.changed.any() for result in results[:10]) <= 3
    assert cj.two_sample_test(*pairs[0], method, exclude="region", rng=0).pvalue <= 0.001


@pytest.mark.parametrize("method", quick_only(FOR_EVERY_DESIGN, ["hotelling"], ["auto"]))
def test_a_fall_in_each_region_is_found_though_the_mean_rose(method, rng):
    x, y = two_mixes(rng, shift=-15)
    result = within(x, y, method)
    assert y.spend.mean() > x.spend.mean()
    assert result.pvalue <= 0.01
    assert "within 3 strata" in repr(result)
    explanation = result.explain(progress=False)
    assert explanation.features.query("changed").feature.tolist() == ["spend"]
    assert explanation.features.change[0].startswith("fell in ")
    assert len(explanation.rows) == 800


@pytest.mark.costly
def test_a_wider_spread_is_found_and_named_however_far_apart_the_strata_lie(rng):
    result = within(*two_mixes(rng, spread=2.0), "auto")
    explanation = result.explain(progress=False)
    assert result.pvalue == 0.001
    assert explanation.differences.loc[0, ["kind", "where"]].tolist() == ["spread", "spend"]
    # Of two Gaussians, the one that is twice as wide lies farther out with this chance.
    said = int(explanation.features.change[0].removeprefix("moved away from the median in ")[:2]) / 100
    assert said == pytest.approx(2 / np.pi * np.arctan(2), abs=0.11)


def test_every_way_to_give_the_strata_agrees(rng):
    x, y = (frame.assign(year=rng.integers(2, size=400)) for frame in two_mixes(rng, shift=1))
    expected = within(x, y, strata=["region", "year"], columns="spend").statistic
    joined = tuple(frame.region + frame.year.astype(str) for frame in (x, y))
    for strata in (joined, [*map(list, joined)], (x[["region", "year"]], y[["region", "year"]])):
        assert within(x.spend, y.spend, strata=strata).statistic == pytest.approx(expected, rel=1e-3)


def test_a_stratum_that_one_sample_lacks_is_reported_and_changes_nothing(rng):
    x, y = two_mixes(rng)
    more = pd.concat([x, x[:7].assign(region="west", spend=1e6)], ignore_index=True)
    result = within(more, y, columns="spend")
    assert "left out: 7 rows of x, in 'west'" in result.notes[0]
    assert result.statistic == pytest.approx(within(x, y, columns="spend").statistic, rel=1e-3)
    assert result.details["rows_unused"] == (7, 0)


@pytest.mark.parametrize("strata", ["region", ["region", "plan"]], ids=str)
def test_rows_with_no_label_are_refused_or_omitted(strata, rng):
    """As one stratum, they would keep the samples' different mixes."""
    blank = [frame.assign(region=frame.region.where(np.arange(400) % 5 > 0)) for frame in two_mixes(rng)]
    with pytest.raises(ValueError, match=r"strata has missing labels for x.*nan_policy='omit'"):
        within(*blank, strata=strata)
    result = within(*blank, strata=strata, columns="spend", nan_policy="omit")
    expected = within(*(frame.dropna(subset="region") for frame in blank), strata=strata, columns="spend")
    assert result.statistic == pytest.approx(expected.statistic, rel=1e-3)
    assert result.details["rows_omitted"] == (80, 80)


@pytest.mark.parametrize("method", quick_only(["auto", "energy", "mmd_quadratic"], [], ["auto"]))
def test_opposite_changes_do_not_cancel(method, rng):
    x, y = (customers(rng, [0.5, 0.5, 0]) for _ in "xy")
    result = within(x, y.assign(spend=y.spend + np.where(y.region == "north", 20, -20)), method)
    explanation = result.explain(progress=False)
    assert result.pvalue == 0.001
    assert explanation.features.loc[0, "feature"] == "spend"
    assert explanation.features.loc[0, "change"].startswith("shifted in some strata")
    if method == "auto":
        assert explanation.differences.loc[0, ["kind", "where"]].tolist() == ["stratum by stratum", "spend"]


def test_typical_rows_are_so_within_their_stratum_and_the_matching_is_stated(rng):
    x, y = (customers(rng, [1 / 3] * 3, shift=shift) for shift in (0, 10))
    explanation = within(x, y, columns="spend").explain(progress=False)
    assert set(x.region[explanation.rows.query("sample == 'x'").index[:40]]) == set(REGIONS)
    matched = np.minimum(x.region.value_counts().sort_index(), y.region.value_counts().sort_index()).sum()
    assert f"in {matched} pairs matched within the strata" in repr(explanation)


def test_repeated_rows_are_noticed_in_small_strata(rng):
    x, y = rng.normal(size=(2, 120)).repeat(3, axis=1)
    assert within(x, y, strata=[np.arange(360) // 9] * 2).details["rows_used"] == (120, 120)


def test_strata_with_too_few_labellings_are_said_to_have(rng):
    with pytest.warns(UserWarning, match="4 and 4 rows within their strata here, too few"):
        result = within(rng.normal(size=4), rng.normal(100, size=4), strata=[np.arange(4)] * 2)
    with pytest.raises(ValueError, match="gives 4 pairs"):
        result.explain()


def test_strata_that_cannot_work_are_refused(rng):
    x, y = two_mixes(rng)
    for options, message in [
        ({"strata": "spend"}, "No stratum is in both samples.*cut a continuous variable into bins"),
        ({"strata": "area"}, "strata='area' is not a column of both frames"),
        ({"strata": (x.region, y.region[1:])}, "one label for each of the 400 rows of y"),
        ({"groups": (np.arange(400) // 4, np.arange(400, 800) // 4)}, "have rows in several strata"),
        ({"null": "asymptotic"}, "rejects too often if the strata differ in spread"),
        ({"strata": list(x.region)}, "strata must be a pair"),
        ({"method": "me"}, "me cannot test strata. Use one of auto"),
        ({"method": "c2st_nn", "null": "binomial"}, "is for two independent samples"),
    ]:
        with pytest.raises(ValueError, match=message):
            within(x, y, **options)


@pytest.mark.slow
def test_thousands_of_small_matched_sets(rng):
    sets = rng.normal(0, 50, 5000)
    x, y = sets + rng.normal(0.15, size=5000), sets.repeat(3) + rng.normal(size=15_000)
    for method in ("auto", "hotelling"):
        assert within(x, y, method, strata=(np.arange(5000), np.arange(5000).repeat(3))).pvalue == 0.001


@pytest.mark.costly
def test_the_problem_has_power_and_a_null_and_resumes(tmp_path):
    problem = cj.problems.StratifiedShift(shift=2)
    problems, options = {"changed": problem, "null": problem.null()}, {"n": 20, "checkpoint": tmp_path / "run"}
    study(problems, "hotelling", trials=100, **options)
    resumed = study(problems, "hotelling", trials=1000, **options)
    changed, null = resumed.pvalues
    assert (changed <= 0.05).sum() >= fewest_rejections(1000, 0.95)
    assert holds_level(null)
    np.testing.assert_array_equal(resumed.pvalues, study(problems, "hotelling", n=20, trials=1000).pvalues)
    resumed.save(tmp_path / "study.npz")
    np.testing.assert_array_equal(cj.Study.load(tmp_path / "study.npz").pvalues, resumed.pvalues)
