import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import FOR_EVERY_DESIGN, fewest_rejections, holds_level, most_rejections, quick_only, study

import c2st_jax as cj


def site(rng, rows, age=50, basic=0.3):
    return pd.DataFrame(
        {
            "age": rng.normal(age, 10, rows).round(),
            "income": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(10, 1, rows)),
            "plan": rng.choice(["basic", "plus", "pro"], rows, p=[basic, 0.9 - basic, 0.1]),
        }
    )


@pytest.fixture
def sites(rng):
    return {
        "Lyon": site(rng, 200),
        "Oslo": site(rng, 120, age=65),
        "Pune": site(rng, 60),
        "Quito": site(rng, 100, basic=0.85),
    }


def test_hotelling_on_one_feature_is_the_analysis_of_variance(rng):
    samples = [rng.normal(shift, size=rows) for shift, rows in [(0, 150), (0.3, 30), (0, 80)]]
    result, expected = cj.k_sample_test(samples, "hotelling", permutations=19_999, rng=0), stats.f_oneway(*samples)
    assert result.statistic == pytest.approx(2 * expected.statistic / (2 * expected.statistic + 257), rel=1e-3)
    assert result.pvalue == pytest.approx(expected.pvalue, abs=0.02)


@pytest.mark.parametrize("method", quick_only(FOR_EVERY_DESIGN, ["hotelling"], ["auto"]))
def test_the_sites_that_differ_are_found_with_their_columns(method, sites):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = cj.k_sample_test(sites, method, rng=0)
        pairs = result.pairwise.set_index(["x", "y"]).adjusted_pvalue
    assert result.pvalue == 0.001
    assert result.sizes == {"Lyon": 200, "Oslo": 120, "Pune": 60, "Quito": 100}
    assert max(pairs["Lyon", "Oslo"], pairs["Lyon", "Quito"]) <= 0.05
    assert pairs.index[-1] == ("Lyon", "Pune")
    explanation = result.explain(progress=False)
    changed = explanation.features.query("changed")
    assert dict(zip(changed.feature, changed["sample"], strict=True)) == {"age": "Oslo", "plan": "Quito"}
    assert explanation.rows["sample"].value_counts().to_dict() == result.sizes
    assert len(explanation.plot().axes) >= 3


def test_one_sample_can_be_explained(sites):
    result = cj.k_sample_test(sites, "hotelling", rng=0)
    assert result.explain(sample="Oslo", progress=False).features.change[0].startswith("median rose")
    with pytest.raises(ValueError, match="sample must be one of 'Lyon'"):
        result.explain(sample="Rome")


def test_a_dict_a_list_and_a_table_agree(sites):
    table = pd.concat(sites, names=["site"]).reset_index("site").reset_index(drop=True)
    results = [cj.k_sample_test(each, "hotelling", rng=0) for each in (sites, list(sites.values()))]
    results.append(cj.k_sample_test(table, "hotelling", by="site", rng=0))
    assert len({result.statistic for result in results}) == 1
    assert [list(result.sizes) for result in results] == [list(sites), [0, 1, 2, 3], list(sites)]


def test_two_samples_give_the_two_sample_test(sites):
    x, y = sites["Lyon"], sites["Pune"]
    several, two = cj.k_sample_test([x, y], "hotelling", rng=0), cj.two_sample_test(x, y, "hotelling", rng=0)
    assert (several.statistic, several.pvalue) == (two.statistic, two.pvalue)


@pytest.mark.costly
def test_a_scikit_learn_classifier_takes_several_samples(sites):
    linear = pytest.importorskip("sklearn.linear_model")
    result = cj.k_sample_test(sites, linear.LogisticRegression(), rng=0)
    assert result.pvalue == 0.001
    assert result.pairwise.loc[5, ["x", "y"]].tolist() == ["Lyon", "Pune"]


@pytest.mark.parametrize("method", quick_only(FOR_EVERY_DESIGN, [], ["hotelling"]))
def test_pairwise_controls_the_family_wise_error_beside_a_real_difference(method, rng):
    """Five samples are alike, and a sixth is far from them and far wider."""
    trials, adjusted, raw = 300, [], []
    for _ in range(trials):
        samples = [*(rng.lognormal(size=(rows, 2)) for rows in (24, 24, 24, 40, 40)), rng.normal(50, 9, (24, 2))]
        alike = cj.k_sample_test(samples, method, rng=rng).pairwise.query("y != 5")
        adjusted.append(alike.adjusted_pvalue.min())
        raw.append(alike.pvalue.min())
    assert holds_level(adjusted, len(FOR_EVERY_DESIGN))
    assert np.less_equal(raw, 0.05).sum() > most_rejections(trials, 0.05)


@pytest.mark.costly
def test_many_pairs_get_the_permutations_that_holm_needs(rng):
    samples = [rng.normal(3 * (i == 0), size=20) for i in range(12)]
    found = cj.k_sample_test(samples, "hotelling", rng=0).pairwise
    assert (found.query("x == 0").adjusted_pvalue <= 0.05).all()
    with pytest.warns(UserWarning, match="can never reject"):
        assert (cj.k_sample_test(samples, "hotelling", rng=0, permutations=999).pairwise.adjusted_pvalue > 0.05).all()


def test_a_pair_that_is_too_small_alone_loses_no_other(rng):
    samples = {"a": rng.normal(3, size=(100, 10)), "b": rng.normal(size=(5, 10)), "c": rng.normal(size=(5, 10))}
    with pytest.warns(UserWarning, match="no p-value: 'b with c'"):
        found = cj.k_sample_test(samples, "hotelling", rng=0).pairwise
    np.testing.assert_allclose(found.adjusted_pvalue, [0.002, 0.002, np.nan])


def test_labels_of_one_table_in_another_order_or_missing(sites):
    table = pd.concat(sites, names=["site"]).reset_index("site").reset_index(drop=True)
    result = cj.k_sample_test(table[::-1], "hotelling", by="site", groups=pd.Series(range(480)), rng=0)
    assert "by their index" in result.notes[0]
    table.loc[:9, "site"] = None
    result = cj.k_sample_test(table, "hotelling", by="site", columns="age", nan_policy="omit", rng=0)
    assert result.n == 470
    assert "missing in 10 rows" in result.notes[0]


def test_bad_input_is_refused(sites):
    table = pd.concat(sites, names=["site"]).reset_index("site")
    for samples, options, message in [
        ({"Lyon": sites["Lyon"]}, {}, "from 2 to 256 samples"),
        (table, {}, "name the column that tells them apart with by"),
        (table, {"by": "city"}, "by='city' is not a column"),
        (table, {"by": "income"}, "'income' is missing in"),
        (sites | {"Rome": sites["Lyon"][:1]}, {}, "sample 'Rome' has only 1 rows"),
        (sites | {"Rome": sites["Lyon"].drop(columns="age")}, {}, "'age'"),
        (sites, {"method": "me"}, "me cannot test more than two samples. Use one of auto"),
        (sites, {"strata": "age"}, "strata= is not taken here"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            cj.k_sample_test(samples, **options)


@pytest.mark.slow
def test_auto_is_within_015_of_distance_correlations_published_power():
    published = {0.2: 0.225, 0.3: 0.464, 0.4: 0.751, 0.5: 0.925}  # hyppo's three Gaussians
    found = study(cj.problems.SeveralSamples(), "auto", n=100, sweep={"shift": list(published)}, trials=1000).table
    assert (found.rejections >= fewest_rejections(1000, np.array([*published.values()]) - 0.15, 4)).all()


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"ratio": 2.0}, {"correlation": 0.5}], ids=str)
def test_auto_is_far_ahead_of_distances_on_spread_and_dependence(change):
    auto, energy = study(cj.problems.SeveralSamples(shift=0, **change), ["auto", "energy"], n=100).table.rejections
    assert auto >= fewest_rejections(500, 0.65, 4)
    assert energy <= most_rejections(500, 0.3, 4)


@pytest.mark.costly
def test_a_plan_agrees_with_the_analysis_of_variance():
    plan = cj.sample_size(cj.problems.SeveralSamples(d=1), "hotelling", rng=1, progress=False)
    freedom = 2, 3 * plan.n - 3
    assert stats.ncf.sf(stats.f.isf(0.05, *freedom), *freedom, plan.n * 0.5**2 * 2 / 3) == pytest.approx(0.8, abs=0.07)


def test_the_column_that_names_the_samples_is_not_tested_when_its_name_is_a_tuple():
    frame = pd.DataFrame(
        {("value", "a"): np.random.default_rng(0).normal(size=90), ("site", "name"): np.arange(90) % 3}
    )
    assert cj.k_sample_test(frame, "hotelling", by=("site", "name"), rng=0).pvalue > 0.05
