"""The tables have four features, and nearly all pairs one capacity, so that these tests share their programs."""

import json
import pickle
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from support import most_rejections

import c2st_jax as cj
from c2st_jax.cli import main

NAME = "<script>alert('$_{$')</script>"


def table(rng, rows=150, shift=0.0):
    age = np.where(np.arange(rows) % 9 == 5, np.nan, rng.normal(40 + 10 * shift, 10, rows))
    return pd.DataFrame({"age": rng.permutation(age), "paid": rng.random(rows) < 0.4, NAME: rng.normal(size=rows)})


def report(reference, batches, **options):
    return cj.drift_report(reference, batches, rng=0, progress=False, **options)


@pytest.fixture
def c2st(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda command: (main(command.split()), *capsys.readouterr())


def test_verdicts_sizes_and_columns(rng):
    batches = {"jan": table(rng, 90), "feb": table(rng, 300, 1), "mar": table(rng, 200, 10)}
    found = report(table(rng), batches, alpha=0.01)
    assert found.table.batch.tolist() == list(batches)
    assert found.table.drifted.tolist() == [False, True, True]
    assert found.table.adjusted_pvalue[1:].tolist() == pytest.approx([0.003, 0.003])
    assert found.table.lower_bound[0] == 0 < found.table.estimate[1] < 0.6 < found.table.lower_bound[2] < 8 / 9
    assert found.columns.shape == (3, 3)
    assert found.columns.idxmax(axis=1)[1:].tolist() == ["age", "age"]
    assert found.changes.groupby("batch").change.first().str.startswith("median rose").all()
    assert "2 of 3 batches drifted" in repr(pickle.loads(pickle.dumps(found)))


@pytest.mark.costly
def test_only_a_batch_near_the_floor_gets_more_permutations(rng):
    reference = table(rng)
    batches = [table(rng), table(rng, shift=10), table(rng, 0)]
    with pytest.warns(UserWarning, match="got no p-value") as caught:
        usual, strict = (report(reference, batches, alpha=alpha).table for alpha in (0.05, 0.003))
    assert len(caught) == 2
    assert strict.pvalue[0] == usual.pvalue[0]
    assert (usual.pvalue[1], strict.pvalue[1]) == (1 / 1000, 1 / 5000)
    assert strict.adjusted_pvalue[1] == 2 / 5000  # The empty batch does not count as a test.


@pytest.mark.slow
def test_the_correction_holds_over_batches(rng):
    alarms = sum(report(table(rng), [table(rng, 40) for _ in range(6)], alpha=0.1).drifted for _ in range(40))
    # Without it there would be about 19.
    assert alarms <= most_rejections(40, 0.1)


def test_a_tolerance_passes_a_small_real_change(rng):
    reference, batches = table(rng, 250), [table(rng, 250, 0.8), table(rng, 250, 10)]
    assert report(reference, batches).table.drifted.tolist() == [True, True]
    assert report(reference, batches, tolerance=0.4).table.drifted.tolist() == [False, True]


def test_other_columns_are_findings(rng):
    batches = {
        "lost": table(rng).drop(columns="age"),
        "gained": table(rng, shift=3).assign(extra=1),
        "retyped": table(rng).assign(age="old"),
        "reordered": table(rng).iloc[:, ::-1],
        "empty": table(rng, 0),
    }
    with pytest.warns(UserWarning, match="'empty' could not be tested"):
        found = report(table(rng), batches, alpha=0.01)
    assert found.table.changed.tolist() == [("age",), ("extra", "age"), ("age",), (), ()]
    assert found.table.drifted.tolist() == [True, True, True, False, pd.NA]
    assert found.table.pvalue.isna().tolist() == [False] * 4 + [True]
    assert (found.table.adjusted_pvalue[[0, 2]] > 0.01).all()
    assert found.changes.change[[0, 1, 3]].tolist() == [
        "the column is gone",
        "new column",
        "held numbers, and now holds text",
    ]
    assert found.columns["extra"].notna().tolist() == [False, True, False, False, False]
    assert not report(table(rng), {"gained": table(rng).assign(extra=1)}, exclude="extra", alpha=0.01).drifted


@pytest.mark.slow
def test_twelve_batches_compile_two_programs_for_each_capacity(rng, compiled):
    batches = [table(rng, rows) for rows in range(50, 650, 50)]
    batches[3] = batches[3].drop(columns="age")
    report(table(rng), batches)
    assert len(compiled) == 2 * len({cj.Shape(150, len(batch), 4).capacity() for batch in batches}) == 4


@pytest.mark.parametrize("key", [lambda f: "day", lambda f: f.day, lambda f: pd.Grouper(key="day", freq="D")])
def test_a_groupby_loses_its_key(key, rng):
    whole = table(rng, 300).assign(day=pd.date_range("2026-01-01", periods=3).repeat(100))
    found = report(whole[:100], whole[100:].groupby(key(whole[100:])), alpha=0.01)
    assert found.table.batch.dt.day.tolist() == [2, 3]
    assert found.columns.columns.tolist() == ["age", "paid", NAME]
    assert not found.drifted


@pytest.mark.costly
def test_one_bad_batch_spoils_no_other(rng):
    def batch(days, **columns):
        times = pd.Timestamp("2026-01-01") + pd.to_timedelta(days + 30 * rng.random(100), "D")
        return pd.DataFrame(
            {"at": times.strftime("%Y-%m-%d %H:%M"), "late": np.nan, "z": rng.normal(size=100)} | columns
        )

    bad = batch(0)
    bad.loc[5, ["at", "z"]] = "unknown", np.inf
    batches = {"moved": batch(20), "bad": bad, "filled": batch(0, late=1.0), "odd": batch(0, late="a", z=[[1]] * 100)}
    words = report(batch(0), batches).changes.set_index(["batch", "column"]).change
    assert words["moved", "at"].startswith("median rose from 2026-01")
    assert "bad" not in words  # One odd cell in a column is data, and too little to be drift.
    assert words["filled", "late"] == words["odd", "late"] == "missing values fell from 100% to 0%"
    assert words["odd", "z"] == "holds lists, arrays or complex numbers"


def test_the_page_stands_alone_and_keeps_text_as_text(rng, tmp_path):
    class Page(HTMLParser):
        def __init__(self):
            super().__init__()
            self.tags, self.links, self.texts = set(), [], []

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)
            self.links += [value for name, value in attributes if name in ("src", "href")]

        def handle_data(self, text):
            self.texts.append(text)

    changed = table(rng)
    changed[NAME] += 3
    found, page = report(table(rng), {"<b>März</b>": changed}), Page()
    assert found.to_html(tmp_path / "drift.html") == (tmp_path / "drift.html").read_text("utf-8")
    page.feed(found.to_html())
    assert not page.tags & {"script", "b", "link"}
    assert {NAME, "<b>März</b>"} <= set(page.texts)
    assert [link[:15] for link in page.links] == ["data:image/png;"]
    assert "<script>" not in found._repr_html_()
    assert found.plot_heatmap().axes[0].images[0].get_array()[0, 0] == found.columns[NAME].item()


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        (lambda frame: frame, {}, "must be a dict, a list or a pandas groupby.*Write"),
        (lambda frame: {}, {}, "batches is empty"),
        (lambda frame: [frame], {"alpha": 1e-7}, "permutations each. Raise alpha"),
        (lambda frame: [frame], {"tolerance": 10}, "share of rows"),
        (lambda frame: [frame], {"columns": ["gone"]}, "'gone', which no frame has"),
        (lambda frame: {"may": np.ones((20, 2))}, {}, "has 3 columns and batch 'may' has 2"),
    ],
)
def test_bad_input(given, options, words, rng):
    with pytest.raises((TypeError, ValueError), match=words):
        report(table(rng), given(table(rng)), **options)


def test_the_command_on_files(rng, c2st, tmp_path):
    frames = {"ref": table(rng), "same": table(rng), "moved": table(rng, shift=2)}
    for name, frame in frames.items():
        frame.to_csv(f"{name}.csv", index=False, **({"sep": ";", "decimal": ","} if name == "moved" else {}))
    status, out, _ = c2st("drift ref.csv same.csv moved.csv --alpha 0.01 --json --out out")
    printed = json.loads(out)
    assert (status, printed["drifted"], printed["alpha"]) == (0, True, 0.01)
    expected = report(frames.pop("ref"), frames, alpha=0.01).table
    assert [line["pvalue"] for line in printed["table"]] == expected.pvalue.tolist()
    assert [(line["batch"], line["drifted"]) for line in printed["table"]] == [("same", False), ("moved", True)]
    assert pd.read_csv("out/changes.csv").column[0] == "age"
    assert {path.name for path in (tmp_path / "out").iterdir()} >= {"drift.html", "drift.png", "batches.csv"}
    assert c2st("drift ref.csv moved.csv --fail-on-difference")[0] == 3
    assert c2st("drift ref.csv moved.csv --fail-on-difference --tolerance 0.8")[0] == 0
    assert c2st("drift ref.csv same.csv --fail-on-difference --alpha 0.01")[0] == 0


@pytest.mark.parametrize(
    ("labels", "flags", "order"),
    [
        (["jan", "feb", "mar"], "", ["jan", "feb", "mar"]),
        (["jan", "feb", "mar"], "--reference mar", ["mar", "jan", "feb"]),
        ([10, 9, 11], "", ["9", "10", "11"]),
        (["2026-02-01", "2026-01-01", "2026-03-01"], "", ["2026-01-01", "2026-02-01", "2026-03-01"]),
    ],
)
def test_the_command_splits_one_file(labels, flags, order, rng, c2st):
    table(rng, 300).assign(month=np.repeat(labels, 100)).to_csv("all.csv", index=False)
    printed = json.loads(c2st(f"drift all.csv --by month --json {flags}")[1])
    assert printed["reference"] == f"month = {order[0]}"
    assert [line["batch"] for line in printed["table"]] == order[1:]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "Give a reference and its batches"),
        ("all.csv all.csv", "given twice"),
        ("--by paid --reference maybe", "must have the value 'maybe', and has 'False', 'True'"),
        ("--by age", "'age' is empty in 17 rows"),
        ("--by paid --tolerance 5", "share of rows"),
    ],
)
def test_the_command_refuses_with_a_cause(flags, words, rng, c2st):
    table(rng).to_csv("all.csv", index=False)
    status, _, error = c2st(f"drift all.csv {flags}")
    assert status == 2
    assert words in error


def test_a_verdict_rests_on_its_batch_and_the_reference(rng):
    reference, moved, other = (pd.DataFrame({"a": rng.normal(mean, size=200)}) for mean in (0, 0.8, 0.8))
    plain, typed = (report(reference, [moved, last]).table for last in (other, other.astype("category")))
    pd.testing.assert_frame_equal(plain, typed)
    assert plain.drifted.all()


def test_odd_cells_and_infinity_are_tested_like_any_data(rng):
    def rows(odd):
        days = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=300), "D")).astype(str)
        ratio = np.where(rng.random(300) < 0.02, np.inf, rng.gamma(2, size=300))
        return pd.DataFrame({"born": days.mask(days.index < odd, "unknown").sample(frac=1, random_state=0), "r": ratio})

    found = report(rows(0), [rows(2), rows(90)], alpha=0.01)
    assert found.table.drifted.tolist() == [False, True]
    assert not report(rows(0), [rows(30)], tolerance=0.3).drifted
