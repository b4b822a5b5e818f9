import json

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier
from support import fewest_rejections, holds_level, most_rejections, study

import c2st_jax as cj
from bench.support import weighted
from c2st_jax.cli import main

CASES = {
    "survey": (weighted.survey, 200, 200, 4),
    "importance": (weighted.importance, 1500, 300, 0.8),
    "the same rows": (weighted.same_rows, 600, 600),
    "negative": (weighted.signed, 400, 400, 0.2),
    "negative in the larger": (weighted.signed, 1000, 100, 0.2),
    "negative in the smaller": (weighted.signed, 150, 600, 0.3),
    "negative and far away": (weighted.signed, 300, 2000, 0.3, 6),
    "negative in both": (weighted.both_signed, 600, 600, 0.25, 6),
}


def pvalue(case, method, rng, **more):
    draw, *sizes = CASES[case]
    x, y, weights = draw(rng, *sizes, **more)
    return cj.two_sample_test(x, y, method, weights=weights, permutations=99, rng=rng).pvalue


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("method", "trials"), [("hotelling", 200), pytest.param("auto", 2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_the_level_holds(case, method, trials, rng):
    assert holds_level([pvalue(case, method, rng) for _ in range(trials)], len(CASES))


@pytest.mark.parametrize("case", CASES)
def test_a_blatant_shift_is_found(case, rng):
    assert pvalue(case, "auto", rng, shift=0.6 if case == "the same rows" else 3) <= 0.05


def test_the_notes_count_the_rows_and_the_scale_does_not_matter(rng):
    x, y, (weights, _) = weighted.survey(rng, 1000, 300, 4)
    result = cj.two_sample_test(x, y, weights=(weights, None), rng=0)
    kept = result.details["rows_used"][0]
    assert result.notes == (f"Thinning by weight kept {kept} of the 1,000 rows of x.",)
    assert (result.n, result.details["rows_unused"], result.details["rows_omitted"]) == (1000, (1000 - kept, 0), (0, 0))
    assert cj.two_sample_test(x, y, weights=(1e300 * weights, None), rng=0).statistic == result.statistic
    assert "kept 500 of the 1,000" in cj.two_sample_test(x, y, weights=(np.arange(1000) % 2, None)).notes[0]
    plain = cj.two_sample_test(x, y, rng=0)
    assert cj.two_sample_test(x, y, weights=(np.full(1000, 0.3), None), rng=0).statistic == plain.statistic


def test_an_explanation_is_of_the_weighted_rows(rng):
    x, y, weights = weighted.survey(rng, 3000, 1000, 9)
    found = cj.two_sample_test(x, y + np.array([0, 1]), weights=weights, rng=0).explain(progress=False).features
    assert found.query("changed").feature.tolist() == [1]
    assert found.median_x.abs().max() < 0.25


def test_a_column_or_an_index_finds_the_weights(rng):
    x, y, (weights, _) = weighted.survey(rng, 300, 200, 4)
    x, y = (pd.DataFrame(rows, columns=["a", "b"]) for rows in (x, y))
    expected = cj.two_sample_test(x, y, weights=(weights, None), rng=0).statistic
    for frame, given in (
        (x.assign(w=weights), "w"),
        (x.assign(w=weights), ("w", None)),
        (x, (pd.Series(weights)[::-1], None)),
    ):
        assert cj.two_sample_test(frame, y, weights=given, rng=0).statistic == expected
    holed = cj.two_sample_test(x.assign(w=np.r_[np.nan, weights[1:]]), y, weights="w", nan_policy="omit")
    assert holed.details["rows_omitted"] == (1, 0)


def test_counts_repeat_their_rows(rng):
    x, y = rng.poisson(3, 500), rng.poisson(3.2, 400)
    tables = [pd.Series(own, name="visits").value_counts().reset_index() for own in (x, y)]
    result = cj.two_sample_test(*tables, "mann_whitney", weights="count", weight_type="counts", rng=0)
    assert (result.n, result.m) == (500, 400)
    assert result.statistic == pytest.approx(cj.two_sample_test(x, y, "mann_whitney").statistic)
    values, twice = rng.normal(size=(2, 50)), (np.full(50, 2), None)
    assert cj.two_sample_test(*values, weights=twice, weight_type="counts", rng=0).details["rows_used"] == (100, 50)
    assert "weight_type='counts'" in cj.two_sample_test(*values, weights=twice).notes[0]


def test_counts_of_pairs_give_mcnemars_test():
    options = {"paired": True, "weights": ([50, 5, 15, 30], None), "weight_type": "counts", "permutations": 9999}
    result = cj.two_sample_test([0, 1, 0, 1], [0, 0, 1, 1], "hotelling", rng=0, **options)
    assert result.pvalue == pytest.approx(0.0414, abs=4 * (0.04 / 9999) ** 0.5)


@pytest.mark.parametrize("design", ["pairs", "strata", "whole groups", "parts of groups", "several"])
def test_every_design_tests_the_weighted_law(design, rng):
    """Only the rows of weight zero differ."""
    x, y, z = rng.normal(size=(3, 600, 1))
    labels = np.arange(600) // 3
    is_off = np.arange(600) % 3 == 0 if design == "parts of groups" else labels % 2 == 0
    x[is_off] += 3
    options = {
        "pairs": {"paired": True},
        "strata": {"strata": (labels % 5, labels % 5)},
        "several": {},
    }.get(design, {"groups": (labels, -1 - labels)})

    def test(weights):
        if design == "several":
            return cj.k_sample_test({"x": x, "y": y, "z": z}, weights={"z": None, "y": None, "x": weights}, rng=0)
        return cj.two_sample_test(x, y, weights=(weights, None), rng=0, **options)

    assert test(np.ones(600)).pvalue == 0.001 < test(0.5 * ~is_off).pvalue


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": np.ones(100)}, "weights must be a pair"),
        ({"weights": "w"}, "is not a column of x"),
        ({"weights": (np.ones(99), None)}, "one number for each of its 100 rows"),
        ({"weights": (np.r_[np.nan, np.ones(99)], None)}, "missing in 1 rows"),
        ({"weights": (np.r_[np.inf, np.ones(99)], None)}, "must be finite"),
        ({"weights": (None, -np.ones(100))}, "weights of y must have a positive sum"),
        ({"weights": (np.r_[1000.5, np.ones(99)], None)}, "keep only about 1 of the 100 rows of x"),
        ({"weights": (np.r_[np.ones(52), -np.ones(48)], None)}, "so nearly cancel"),
        ({"weights": (np.r_[-1, np.ones(99)], None), "paired": True}, "cannot be used with pairs"),
        ({"weights": (np.ones(100), np.linspace(1, 2, 100)), "paired": True}, "must have one weight"),
        ({"weights": (np.full(100, 1.5), None), "weight_type": "counts"}, "are no counts"),
        ({"weights": (np.full(100, 10**12), None), "weight_type": "counts"}, "100,000,000"),
        ({"weight_type": "frequency"}, "one of 'sampling', 'counts'"),
    ],
)
def test_bad_weights_are_refused(options, message, rng):
    with pytest.raises(ValueError, match=message):
        cj.two_sample_test(*rng.normal(size=(2, 100)), **options)


@pytest.mark.costly
@pytest.mark.filterwarnings("ignore:Thinning by weight")
def test_a_study_of_weighted_rows(rng):
    x, y, weights = weighted.survey(rng, 100_000, 50_000, 9)
    problems = {"plain": cj.problems.Resample(x, y), "weighted": cj.problems.Resample(x, y, weights=weights)}
    plain, thinned = 400 * study(problems, "hotelling", n=100, trials=400).table.power
    assert plain >= fewest_rejections(400, 0.95)
    assert thinned <= most_rejections(400, 0.05)
    with pytest.raises(ValueError, match="A study applies"):
        problems["weighted"].sample(None, 10, 10)


def test_the_command_line_takes_a_column_of_weights(rng, tmp_path, capsys):
    x, y, (weights, _) = weighted.survey(rng, 300, 200, 4)
    frames = pd.DataFrame(x, columns=["a", "b"]).assign(w=weights), pd.DataFrame(y, columns=["a", "b"])
    for name, frame in zip("xy", frames, strict=True):
        frame.to_parquet(tmp_path / f"{name}.parquet")
    main(["test", str(tmp_path / "x.parquet"), str(tmp_path / "y.parquet"), "--weights", "w", "--json"])
    assert json.loads(capsys.readouterr().out)["pvalue"] == cj.two_sample_test(*frames, weights="w", rng=0).pvalue


@pytest.mark.parametrize("case", ["two samples", "three samples", "pairs"])
def test_copies_do_not_distort_the_weighted_law(case, rng):
    """Dropping the copies that thinning had kept would give the least p-value in each case."""
    x = rng.normal(size=3000)
    twice, above = rng.permutation(x.repeat(2)), rng.normal(size=6000)
    weights = np.where(twice > 0, 0.1, 1)
    if case == "two samples":
        y = above[rng.random(6000) < np.where(above > 0, 0.1, 1)]
        result = cj.two_sample_test(twice, y, "hotelling", weights=(weights, None), rng=0)
    elif case == "three samples":
        result = cj.k_sample_test([x] * 3, "hotelling", weights=[np.where(x > 0, 0.2, 1)] * 3, rng=0)
    else:  # A tenth of the weight is on differences that are ten times as large, so their weighted mean is zero.
        after = twice + np.where(twice > 0, 10, -1) * np.abs(np.sin(1e4 * twice))
        result = cj.two_sample_test(twice, after, "hotelling", paired=True, weights=(weights, None), rng=0)
    assert result.pvalue > 0.001


def test_an_array_may_stand_beside_a_frame_with_a_column_of_weights(rng):
    x, y, (weights, _) = weighted.survey(rng, 300, 200, 4)
    expected = cj.two_sample_test(x, y, weights=(weights, None), rng=0).pvalue
    assert cj.two_sample_test(pd.DataFrame(x).assign(w=weights), y, weights="w", rng=0).pvalue == expected


def test_other_names_and_calls_point_to_the_right_one(rng):
    x, y = rng.normal(size=(2, 40))
    for call, name in (cj.independence_test, "weights"), (cj.two_sample_test, "sample_weight"):
        with pytest.raises(TypeError, match="Rows are weighted by the argument weights"):
            call(x, y, **{name: (x**2, y**2)})


def test_an_estimators_own_weights_are_still_a_field(rng):
    x, y = rng.normal(size=(2, 200, 2))
    by_field = cj.c2st(x, y, KNeighborsClassifier(), weights="distance", rng=0)
    assert by_field.accuracy == cj.c2st(x, y, KNeighborsClassifier(weights="distance"), rng=0).accuracy
    assert by_field.accuracy != cj.c2st(x, y, KNeighborsClassifier(), rng=0).accuracy
