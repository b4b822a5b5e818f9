"""Labels come in the order that a person means, and whatever has ids or an index is aligned by them."""

import numpy as np
import pandas as pd
import pytest

import c2st_jax as cj
from c2st_jax.data.ordering import in_order


@pytest.mark.parametrize(
    "meant",
    [
        ["before", "after"],
        ["Pre-test", "Post-test"],
        ["control", "treatment"],
        ["pretreatment", "posttreatment"],
        ["untreated", "treated"],
        ["very low", "low", "medium", "high", "very high"],
        ["0.5 mg", "2 mg", "10 mg"],
        ["9am", "12pm", "1pm"],
        ["Jan", "Feb", "Mar", "Apr"],
        ["November", "December", "January"],
        ["Dec 2023", "Jan 2024", "Dec 2024"],
        ["mon", "tue", "fri"],
        ["1.1", "1.2", "1.9", "1.10"],
        ["v1.2.9", "v1.10.0", "v2.0.0"],
        ["-1", "0.125", "0.5", "2", "10"],
        ["week 2", "week 10"],
        ["Q4 2023", "Q1 2024"],
        ["31/01/2024", "01/02/2024"],
        [2, 10],
    ],
    ids=str,
)
def test_labels_have_their_own_order_however_the_rows_lie(meant, rng):
    for rows in (np.repeat(meant[::-1], 5), rng.permutation(meant * 5)):
        codes, labels = in_order(pd.Series([*rows.tolist(), None], dtype=object))
        assert labels.tolist() == meant
        assert labels[codes[:-1]].tolist() == rows.tolist()
        assert codes[-1] == -1


def test_other_labels_keep_the_order_of_their_blocks_or_of_their_categories():
    assert in_order(pd.Series(["Oslo", "Oslo", "Lyon"]))[1].tolist() == ["Oslo", "Lyon"]
    assert in_order(pd.Series(["Oslo", "Lyon", "Oslo"]))[1].tolist() == ["Lyon", "Oslo"]
    assert list(in_order(pd.Series(pd.Categorical(["Jan", "Feb"], ["Feb", "Jan"], ordered=True)))[1]) == ["Feb", "Jan"]


@pytest.mark.parametrize("argument", ["strata", "groups"])
def test_labels_are_aligned_by_their_index(argument, rng):
    labels = pd.Series(np.arange(120) % 3 if argument == "strata" else np.arange(120) // 3)
    rows = pd.DataFrame({"v": rng.normal(5 * labels)})
    x, y = rows[:60].sample(frac=1, random_state=0), rows[60:].sample(frac=1, random_state=1)
    in_place, *others = (
        cj.two_sample_test(x, y, "hotelling", rng=0, **{argument: given})
        for given in ((labels[x.index], labels[y.index]), (labels[:60], labels[60:]), (labels, labels))
    )
    assert [other.statistic for other in others] == [in_place.statistic] * 2
    assert "by their index" in others[0].notes[0]


def test_pairs_and_variables_are_aligned_by_their_index(rng):
    x = pd.Series(rng.normal(80, 12, 60))
    y = x + rng.normal(1, 1, 60)
    for call, options in ((cj.two_sample_test, {"paired": True}), (cj.independence_test, {})):
        expected = call(x, y, "hotelling", rng=0, **options)
        assert call(x, y.sample(frac=1, random_state=0), "hotelling", rng=0, **options).statistic == expected.statistic


@pytest.mark.parametrize(("name", "ids"), [("patient_id", range(60)), ("patient", [f"p{i}" for i in range(60)])])
@pytest.mark.parametrize("excludes", [False, True])
def test_pairs_are_aligned_by_a_column_of_ids(name, ids, excludes, rng):
    before = pd.DataFrame({name: ids, "weight": rng.normal(80, 12, 60)})
    after = before.assign(weight=before.weight + rng.normal(1, 1, 60)).sample(frac=1, random_state=0, ignore_index=True)
    result = cj.two_sample_test(before, after, "hotelling", paired=True, exclude=name if excludes else None, rng=0)
    assert result.statistic == cj.two_sample_test(before, after, "hotelling", paired=name, rng=0).statistic
    assert f"paired by column {name!r}" in result.notes[0]


def test_numbers_that_may_be_ids_or_ranks_stop_the_call(rng):
    x, y = (pd.DataFrame({"place": rng.permutation(30), "v": rng.normal(size=30)}) for _ in "xy")
    with pytest.raises(ValueError, match=r"paired='place'.*columns="):
        cj.two_sample_test(x, y, "hotelling", paired=True)
    assert cj.two_sample_test(x, y, "hotelling", paired=True, columns=["place", "v"]).ok
