"""Each column is tested as what it is."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import holds_level, most_rejections

import c2st_jax as cj

pytestmark = pytest.mark.filterwarnings("error")

GRADES = pd.CategoricalDtype(["low", "middle", "high"], ordered=True)


def by_feature(*samples, **options):
    return cj.feature_tests(*samples, rng=0, **options).set_index("feature")


@pytest.mark.parametrize("form", [np.asarray, lambda rows: pd.DataFrame(rows, columns=["0", "1"])])
def test_each_column_drops_only_its_own_holes(form, rng):
    x, y = rng.normal(size=(2, 200, 2))
    x[x[:, 0] > 0, 1], y[0, 1] = np.nan, np.inf
    table = by_feature(form(x), form(y), nan_policy="omit").sort_index()
    kept = x[x[:, 0] <= 0, 1]
    expected = [stats.ks_2samp(x[:, 0], y[:, 0]).pvalue, stats.ks_2samp(kept, y[:, 1]).pvalue]
    np.testing.assert_allclose(table.pvalue, expected, rtol=1e-3)
    assert table[["n", "m"]].to_numpy().tolist() == [[200, 200], [len(kept), 200]]


def test_holes_move_only_the_missingness(rng):
    x, y = (pd.DataFrame(rows) for rows in rng.normal(size=(2, 200, 200)))
    table = by_feature(x, y.mask(rng.random(y.shape) < 0.4))
    of_holes = table.index.str.endswith("is missing")
    assert table.reject[of_holes].sum() == 200
    assert holds_level(table.pvalue[~of_holes])


def test_a_column_with_too_few_values_has_no_pvalue(rng):
    x, y = (pd.DataFrame(rows, columns=["full", "sparse"]) for rows in rng.normal(size=(2, 200, 2)))
    y.loc[2:, "sparse"] = np.nan
    assert by_feature(x, y).pvalue.isna().to_dict() == {"sparse is missing": False, "full": False, "sparse": True}
    with pytest.warns(UserWarning, match="'sparse' have too few values"):
        assert by_feature(x, y, nan_policy="omit").m["sparse"] == 2


@pytest.mark.parametrize("method", ["ks", "kuiper", "mann_whitney"])
def test_rare_events_in_many_rows(method, rng):
    x, y = (rng.permutation(60_000) < ones for ones in (30, 400))
    row = by_feature(x, y, method).iloc[0]
    assert row.pvalue == pytest.approx(stats.fisher_exact([[30, 59_970], [400, 59_600]]).pvalue, rel=1e-6, abs=0)
    expected = stats.mannwhitneyu(x, y).statistic if method == "mann_whitney" else 370 / 60_000
    assert (row.test, row.statistic) == ("fisher", pytest.approx(expected))


@pytest.mark.costly
@pytest.mark.parametrize(
    "method", ["ks", *(pytest.param(m, marks=pytest.mark.slow) for m in ("kuiper", "mann_whitney"))]
)
def test_rare_counts_in_many_rows_reach_a_far_tail_everywhere(method, rng):
    x, y = (rng.poisson(rate, 60_000) + (rng.random(60_000) < 1e-4) * 2 for rate in (5e-4, 7e-3))
    assert by_feature(x, y, method).pvalue.item() < 1e-60
    assert cj.two_sample_test(x, y, method, rng=0).pvalue < 1e-60
    assert cj.batch_test([x], [y], method, rng=0).pvalue.item() < 1e-60


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ks", "kuiper"])
def test_a_study_sees_rare_events_in_many_rows(method):
    problem = cj.problems.Resample(np.arange(60_000) < 30, np.arange(60_000) < 400)
    assert cj.power(problem, method, n=60_000, trials=2, rng=0, progress=False).table.power.item() == 1


def test_mann_whitneys_u_is_scipys_in_large_samples(rng):
    x, y = rng.normal(size=(2, 100_000)).astype(np.float32)
    assert cj.two_sample_test(x, y, "mann_whitney").statistic == stats.mannwhitneyu(np.float64(x), y).statistic


def letters(rng, rows, columns):
    return pd.DataFrame(rng.choice(list("abcdefghijkl"), (rows, columns))).add_prefix("c")


def test_one_level_that_takes_over_is_rejected_at_the_defaults(rng):
    table = by_feature(letters(rng, 6000, 5), letters(rng, 6000, 5).assign(c2="a"))
    assert set(table.column[table.reject]) == {"c2"}
    assert (table.pvalue[["c2", "c2=a"]] < 1e-300).all()


@pytest.mark.costly
def test_whole_columns_of_levels_hold_the_level(rng):
    x, y = (pd.DataFrame(np.minimum(rng.zipf(1.8, (rows, 300)), 9)).astype("category") for rows in (150, 50))
    table = by_feature(x, y)
    assert holds_level(table.pvalue[table.test == "freeman_halton"])
    assert (table.test == "freeman_halton").sum() == 300


def shops(rng, own, rare_levels, share):
    common, rare = (
        np.char.add(name, rng.integers(count, size=1000).astype(str)) for name, count in (("c", 24), (own, rare_levels))
    )
    return pd.DataFrame({"shop": np.where(rng.random(1000) < share, rare, common)})


@pytest.mark.parametrize(("rare_levels", "shares"), [(40, (0.3, 0.3)), (300, (0.3, 0.3)), (1, (0, 0.02))])
def test_levels_that_the_samples_do_not_share(rare_levels, shares, rng):
    x, y = (shops(rng, own, rare_levels, share) for own, share in zip("xy", shares, strict=True))
    assert by_feature(x, y).pvalue.min() < 1e-4
    assert cj.two_sample_test(x, y, "hotelling", rng=0).pvalue <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("rare_levels", "shares"), [(40, (0.3, 0.3)), (80, (0.3, 0.3)), (1, (0, 0.02))])
def test_the_default_test_sees_them_too(rare_levels, shares, rng):
    pairs = [[shops(rng, own, rare_levels, share) for own, share in zip("xy", shares, strict=True)] for _ in range(5)]
    assert max(cj.two_sample_test(*pair, rng=0).pvalue for pair in pairs) <= 0.05


def test_ordered_levels_are_tested_by_their_order(rng):
    codes = [rng.choice(3, 200, p=shares) for shares in ([0.45, 0.3, 0.25], [0.25, 0.3, 0.45])]
    x, y = (pd.DataFrame({"grade": pd.Categorical.from_codes(each, dtype=GRADES)}) for each in codes)
    expected = stats.mannwhitneyu(*codes).statistic
    assert cj.two_sample_test(x.grade, y.grade, "mann_whitney").statistic == expected
    assert cj.two_sample_test(x, y.astype(str), "mann_whitney").statistic == expected
    table = by_feature(x, y, "mann_whitney")
    assert (table.statistic["grade"], set(table.index)) == (
        expected,
        {"grade", "grade=low", "grade=middle", "grade=high"},
    )
    with pytest.raises(ValueError, match=r"no order.*ordered Categorical"):
        cj.two_sample_test(x.astype(str), y.astype(str), "mann_whitney")


def test_a_permutation_test_gets_the_permutations_that_the_correction_needs(rng):
    x, y = rng.normal(size=(2, 30, 100))
    y[:, 7] += 5
    table = by_feature(x, y, "hotelling")
    assert table.reject[7]
    assert table.reject.sum() <= 1 + most_rejections(1, 0.05)
    with pytest.warns(UserWarning, match="can never reject"):
        assert not by_feature(x, y, "hotelling", permutations=999).reject.any()


@pytest.mark.slow
def test_groups_with_holes_and_levels(rng):
    x, y = (
        letters(rng, 600, 1).assign(v=rng.normal(shift, size=600), who=np.arange(600) // 10 + 99 * shift)
        for shift in (0, 1)
    )
    y.loc[::7, "v"], y.loc[::2, "c0"] = np.nan, "a"
    table = by_feature(x, y, groups="who")
    assert table.reject[["v", "v is missing", "c0", "c0=a"]].all()
    assert by_feature(x, y, groups="who", permutations=4999).pvalue["c0"] == 1 / 5000
