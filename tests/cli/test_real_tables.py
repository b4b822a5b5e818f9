"""The commands split, order and read tables as a person means them."""

import io
import json
import sys
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest

import c2st_jax as cj
from c2st_jax.cli import main
from c2st_jax.cli.files import read_table


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Save the tables, run the command on them, and return its status and its JSON or its error."""
    monkeypatch.chdir(tmp_path)

    def run(command, *tables):
        paths = [f"{name}.csv" for name, _ in zip("abc", tables, strict=False)]
        for path, table in zip(paths, tables, strict=True):
            table.to_csv(path, index=False)
        name, *flags = command.split()
        status = main([name, *paths, *flags, "--json"])
        out, error = capsys.readouterr()
        return status, json.loads(out) if out else error

    return run


def table(rng, rows=200, **columns):
    return pd.DataFrame(rng.normal(size=(rows, 2)), columns=["u", "v"]).assign(**columns)


def test_before_comes_first(run, rng):
    rows = table(rng, period=np.repeat(["before", "after"], 100))
    rows.loc[100:, "u"] += 3
    _, printed = run("test --by period --method hotelling --explain", rows)
    assert printed["x"] == "period = before"
    assert printed["features"][0]["change"].startswith("median rose")


@pytest.mark.parametrize("labels", [["Jan", "Feb", "Mar", "Apr"], ["1.1", "1.2", "1.9", "1.10"]])
def test_batches_keep_their_labels_and_their_order(labels, run, rng):
    rows = table(rng, 400, at=labels[::-1] * 100)
    rows.loc[::4, "u"] += 3
    _, printed = run("drift --by at --alpha 0.01", rows)
    assert printed["reference"] == f"at = {labels[0]}"
    found = [(line["batch"], line["drifted"]) for line in printed["table"]]
    assert found == list(zip(labels[1:], [False, False, True], strict=True))


def test_a_column_of_times_is_cut_into_periods(run, rng):
    rows = table(rng, 360, at=pd.date_range("2025-01-01", periods=360, freq="6h"), order=range(360))
    assert "--every month" in run("drift --by at", rows)[1]
    status, printed = run("drift --by at --every month --alpha 0.01 --fail-on-difference", rows)
    assert (status, printed["reference"]) == (0, "at = 2025-01")
    assert [(line["batch"], line["rows"]) for line in printed["table"]] == [("2025-02", 112), ("2025-03", 124)]
    assert printed["notes"] == ["Column 'order' was left out as a counter; name it in --columns to test it."]
    report = cj.drift_report(rows[:124], rows[124:].resample("MS", on="at"), alpha=0.01, rng=0)
    assert (report.table.rows.tolist(), report.drifted) == ([112, 124], False)


def test_a_month_starts_at_local_midnight(run, rng):
    at = [f"2025-{day}T{hour}:30:00+09:00" for day in ("01-31", "02-01") for hour in ("00", "23") for _ in range(10)]
    _, printed = run("drift --by at --every month", table(rng, 40, at=at))
    assert [(line["batch"], line["rows"]) for line in printed["table"]] == [("2025-02", 20)]


def test_a_small_first_day_and_an_empty_file_do_not_pass(run, rng):
    with pytest.warns(UserWarning, match="could not be tested"):
        assert cj.drift_report(table(rng), [table(rng, 3)], rng=0).drifted is None
    status, printed = run("drift", table(rng), table(rng, 0), table(rng, 4) + 100)
    assert (status, [line["drifted"] for line in printed["table"]]) == (1, [None, True])
    status, printed = run("drift --by day", table(rng, 206, day=[1] * 6 + [2] * 200).eval("u = u + 100 * day"))
    assert (status, printed["drifted"]) == (0, True)


def test_pairs_by_two_columns_with_ids_as_typed(run, rng):
    before = table(rng, 40, site=["007", "7"] * 20, patient=np.arange(40) // 2)
    after = before.assign(u=before.u + rng.normal(0.1, 0.05, 40)).sample(frac=1, random_state=0)
    assert run("test --pair-by site,patient --columns u --method hotelling", before, after)[1]["pvalue"] == 0.001


def test_codes_and_a_few_odd_cells_are_read_with_a_note(run, rng):
    years = ["< 1 year", "1 year", "2 years", "3 years", "10+ years"]
    x = table(rng, employed=rng.choice(years, 200), rooms=rng.choice(["1", "2", "3+"], 200))
    y = table(rng, employed=rng.choice(years, 200), rooms=rng.choice([1, 2], 200))
    x = x.assign(u=x.u.astype(object).mask(x.index == 50, "unknown"))
    status, printed = run("test --method hotelling", x, y)
    assert status == 0
    assert printed["notes"] == [
        "In a.csv, column 'u' holds numbers, and its cell 'unknown' counts as missing.",
        "Column 'employed' mixes a few numbers with codes or units, and was read as categories.",
        "Column 'rooms' mixes a few numbers with codes or units, and was read as categories.",
    ]


def test_a_cell_that_names_an_encoding_is_only_text(tmp_path):
    (tmp_path / "a.csv").write_text('name,page\nZoë,"<meta charset=windows-1252>"\nRené,x\nZoë,y\n', "utf-8")
    assert read_table(tmp_path / "a.csv").name.tolist() == ["Zoë", "René", "Zoë"]


def test_a_strict_workbook_is_named(tmp_path, rng):
    saved = io.BytesIO()
    table(rng).to_excel(saved, index=False)
    with zipfile.ZipFile(saved) as usual, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as strict:
        for name in usual.namelist():
            old, new = b"schemas.openxmlformats.org/spreadsheetml/2006", b"purl.oclc.org/ooxml/spreadsheetml"
            strict.writestr(name, usual.read(name).replace(old, new))
    with pytest.raises(ValueError, match="Strict Open XML"):
        read_table(tmp_path / "a.xlsx")


@pytest.mark.parametrize("form", [pl.DataFrame, pl.LazyFrame])
def test_polars_without_pyarrow_names_the_extra(form, monkeypatch):
    frame = form({"a": [1.0, 2, 3, 4]})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match=r"Polars.*pip install pyarrow"):
        cj.two_sample_test(frame, frame)
