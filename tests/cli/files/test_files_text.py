"""Delimited text: encodings, layouts, and the spellings of numbers and dates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from c2st_jax.cli.files import read_table
from c2st_jax.cli.files.options import ReadOptions
from c2st_jax.data.cells import tidy

pytestmark = pytest.mark.filterwarnings("error")

NUMBERS = "".join(f"{i},2\n" for i in range(40))
CLEAN = """city,price,count,day
Zürich,1234.5,12000,2024-01-31
São Paulo,-0.25,3,2024-02-01
,,45,2024-03-15
Málaga,7.0,6,2024-12-05
"""
EXPECTED = pd.DataFrame(
    {
        "city": pd.array(["Zürich", "São Paulo", None, "Málaga"], dtype="string"),
        "price": [1234.5, -0.25, np.nan, 7.0],
        "count": [12000, 3, 45, 6],
        "day": pd.to_datetime(["2024-01-31", "2024-02-01", "2024-03-15", "2024-12-05"]),
    }
)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, ReadOptions(**options))

    return read


@pytest.fixture
def column(read):
    """Read cells as one column, beside another that settles nothing."""
    return lambda cells, **options: read("a\tb\n" + "".join(f"{cell}\tk\n" for cell in cells), **options)["a"]


SPELLINGS = {
    **{name: CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",,", "NA,NA,").replace("São Paulo", '"São Paulo"').replace(",", "   "),
    "stray spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "decimal commas": GERMAN,
    "thousands commas": CLEAN.replace("1234.5,12000", '"1,234.5","12,000"'),
    "thousands points": GERMAN.replace("1234,5;12000", "1.234,5;12.000"),
    "thousands spaces": GERMAN.replace("1234,5;12000", "1\u00a0234,5;12\u202f000"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n") + "  \n,,,\n",
    "spacer row": CLEAN.replace("Málaga", ",,,\nMálaga"),
    "title": "Sales report\n" + CLEAN,
    "padded title": "Sales report,,,\n,,,\n" + CLEAN,
    "export details": "Exported,2024-01-01\nRows,4\n\n" + CLEAN,
    "group names": "Place,Values,,\n" + CLEAN,
    "comments": "# Source: shop\n" + CLEAN.replace("Málaga", "# restarted\nMálaga") + "#\n",
    "sep line": "sep=;\n" + GERMAN,
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters in data": CLEAN.replace("\n", ",\n").replace("day,", "day"),
    "one trailing delimiter": CLEAN.replace("02-01", "02-01,"),
    "missing words": CLEAN.replace(",,", "NULL,n/a,"),
    "spreadsheet error": CLEAN.replace(",,", "NA,#DIV/0!,"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_table_in_many_spellings(read, spelling):
    assert_frame_equal(read(SPELLINGS[spelling]), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [(CLEAN + "Total,1241.25,12054,\n", "totals"), (CLEAN.replace("day\n", "day\n,EUR,-,\n"), "units")],
)
def test_totals_and_units_are_skipped_aloud(read, content, message):
    with pytest.warns(UserWarning, match=message):
        assert_frame_equal(read(content), EXPECTED)


def test_other_code_pages_are_named(read):
    cities = ["Москва столица", "Нижний Новгород", "Новосибирск", "Екатеринбург"]
    content = "город,n\n" + "".join(f"{city},1\n" for city in cities)
    with pytest.raises(ValueError, match="--encoding"):
        read(content.encode("cp1251"))
    assert read(content.encode("cp1251"), encoding="cp1251")["город"].tolist() == cities
    assert read("a,b\nŁódź,1\n".encode("cp1250"), encoding="cp1250")["a"][0] == "Łódź"


@pytest.mark.parametrize("word", ["é", "5 €/m²", "±°µ", "\u20ac", "O\u2019Brien \u2013 £", "Köln"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("rows_above", [0, 5000])
def test_a_little_western_text_is_read_right(read, word, encoding, rows_above):
    content = "a;b\n" + "u;1\n" * rows_above + f"x {word};2\n" * 3
    assert read(content.encode(encoding))["a"].iloc[-1] == tidy(f"x {word}")


@pytest.mark.parametrize("names", ["body,work\nage,pay\nyears,euros\n", "a,a\nage,pay\nyears,euros\n"])
def test_three_rows_of_names_are_told_of_skip_rows(read, names):
    with pytest.warns(UserWarning, match="units"), pytest.raises(ValueError, match="--skip-rows"):
        read(names + "1,2\n" * 9)
    assert read(names + "1,2\n" * 9, skip_rows=2).shape == (9, 2)


def test_dashes_beside_a_label_are_missing_and_alone_are_units(read):
    assert read("name,a,b\nbob,-,-\nann,1,2\njo,3,4\n").isna().sum().tolist() == [0, 1, 1]
    with pytest.warns(UserWarning, match="units"):
        assert read("arm,a,b,c\n,-,-,-\n0,1,2,3\n1,4,5,6\n").shape == (2, 4)
    with pytest.warns(UserWarning, match="units"):
        assert read("name,a,b\nunit,mV,mV\nu,1,2\nv,3,4\n").shape == (2, 3)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1.5,2\n3,4\n", {"0": [1.5, 3], "1": [2, 4]}),
        ("1,5;2,5\n3,5;4,5\n", {"0": [1.5, 3.5], "1": [2.5, 4.5]}),
        ("1,5 2,5\n3,5 4,5\n", {"0": [1.5, 3.5], "1": [2.5, 4.5]}),
        ("  1.5  -2\n -3.5\t 4 \n", {"0": [1.5, -3.5], "1": [-2, 4]}),
        ("100,200\n300,400\n", {"0": [100, 300], "1": [200, 400]}),
        ("u,1\nv,2\n", {"0": ["u", "v"], "1": [1, 2]}),
        ("u,v\nu,w\nt,v\n", {"0": ["u", "u", "t"], "1": ["v", "w", "v"]}),
        ("0,1\n0.5,1.5\n", {"0": [0.5], "1": [1.5]}),
        ("0\n0.5\n", {"0": [0.5]}),
        ("3,05\n1,5\n", {"0": [3.05, 1.5]}),
        ("a\n1,5\n2,5\n", {"a": [1.5, 2.5]}),
        ("my size\n1.5\n2\n", {"my size": [1.5, 2]}),
        ("Title\n\na\n1\n2\n", {"a": [1, 2]}),
        ("city\nNew York\nSan Jose\nRome\n", {"city": ["New York", "San Jose", "Rome"]}),
        ("home city\nNew York\nSan Jose\nSan Diego\n", {"home city": ["New York", "San Jose", "San Diego"]}),
        ('"a" "b"\n"u" "v"\n"w" "x"\n', {"a": ["u", "w"], "b": ["v", "x"]}),
        ("sex  smoker\nM    yes\nF    no\n", {"sex": ["M", "F"], "smoker": ["yes", "no"]}),
        ('a,b\n1,"u\n# v"\n2,"w\n```\n"\n3,"x"\n', {"a": [1, 2, 3], "b": ["u\n# v", "w\n```", "x"]}),
        ('a,b\nu,1\n# v,"2"\nw,3\n', {"a": ["u", "# v", "w"], "b": [1, 2, 3]}),
        ("a,b\n£££££,1\nééééé,2\n", {"a": ["£££££", "ééééé"], "b": [1, 2]}),
        ("a,b\n137-,1\n5-,2\n20,3\n", {"a": [-137, -5, 20], "b": [1, 2, 3]}),
        ("Title\na,b\nu,v\nw,x\n", {"a": ["u", "w"], "b": ["v", "x"]}),
        ('a,b\n"u\n\nv",1\n"w,x",2\n', {"a": ["u\n\nv", "w,x"], "b": [1, 2]}),
        ("# a b\n1.5 2\n3 4\n", {"a": [1.5, 3], "b": [2, 4]}),
        ("#,colour\n1,#f00\n2,#0f0\n", {"#": [1, 2], "colour": ["#f00", "#0f0"]}),
        ("land,2019,2020\nu,1,2\nv,3,4\n", {"land": ["u", "v"], "2019": [1, 3], "2020": [2, 4]}),
    ],
)
def test_headers_and_delimiters(read, content, expected):
    assert read(content).to_dict("list") == expected


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (",a\n5,1.5\n7,2.5\n", "a"),
        (",0\n5,1.5\n7,2.5\n", "0"),
        ("Unnamed: 0,a\n5,1.5\n7,2.5\n", "a"),
        ('"","a"\n"5",1.5\n"7",2.5\n', "a"),
        ('"a"\n"5" 1.5\n"7" 2.5\n', "a"),
    ],
)
def test_an_unnamed_first_column_is_the_index(read, content, name):
    assert read(content).to_dict() == {name: {5: 1.5, 7: 2.5}}


def test_options_settle_the_layout(read):
    assert read("0,1\n1,1\n", header=True).shape == (1, 2)
    assert read("0,1\n1,1\n", header=False).shape == (2, 2)
    assert read("# a b\n1 2\n", header=True).to_dict("list") == {"a": [1], "b": [2]}
    assert read("1,2\n3,4\na:b\n5:6\n", skip_rows=2, delimiter=":").to_dict("list") == {"a": [5], "b": [6]}
    assert read("1,5\n2,5\n", decimal=",")["0"].tolist() == [1.5, 2.5]


@pytest.mark.parametrize("columns", [["a"], ["a", "empty"], ["a", "b"]])
def test_rows_that_are_wholly_missing_are_kept(read, columns):
    frame = pd.DataFrame({"a": [np.nan, 1.5, np.nan, np.nan, 2.5], "b": [np.nan, np.nan, 1, np.nan, 2]})
    frame = frame.assign(empty=np.nan)[columns]
    for marker in ("", "NA"):
        assert_frame_equal(read(frame.to_csv(index=False, na_rep=marker)), frame)


@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}])
def test_floats_round_trip(read, style):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(500, 2)) * 10.0 ** rng.integers(-300, 300, (500, 2))
    assert_array_equal(read(pd.DataFrame(values).to_csv(index=False, **style)), values)


@pytest.mark.parametrize("large", [2**63 - 1, 1 - 2**63, 2**64 - 1, 10**25 + 1])
@pytest.mark.parametrize("hole", ["1", ""])
def test_large_integers_keep_their_digits(read, large, hole):
    assert str(read(f"a,b\n{large},1\n{hole},2\n")["a"][0]) == str(large)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["(1.5)", "2.5-", "\u22123", "+1e-3", "1D+02", "-inf"], {}, [-1.5, -2.5, -3, 0.001, 100, -np.inf]),
        (["$1,200.50", "-$3", "$-4"], {}, [1200.5, -3, -4]),
        (["12 kg", "3.5kg"], {}, [12, 3.5]),
        (["12%", "-3,5 %"], {}, [12, -3.5]),
        (["1'234.5", "12,34,567"], {}, [1234.5, 1234567]),
        (["1.234", "5"], {}, [1.234, 5]),
        (["1.234", "5"], {"thousands": "."}, [1234, 5]),
        (["1,234", "5"], {"decimal": ","}, [1.234, 5]),
        (["1,234", "5"], {"thousands": ","}, [1234, 5]),
        (["1", "-999.0", "gone", "none"], {"na_values": ("-999", "gone")}, [1, np.nan, np.nan, np.nan]),
        (["1", "-999"], {"na_values": ("-999",)}, [1, pd.NA]),
        (["TRUE", "false"], {}, [True, False]),
        (["none", "mild", "1st"], {}, ["none", "mild", "1st"]),
        (["1.2.10", "1.3.0"], {}, ["1.2.10", "1.3.0"]),
        (["007", "7.0", "3+"], {"text_columns": ("A",)}, ["007", "7", "3+"]),
        (["1:30", "0 days 00:00:01.5"], {}, pd.to_timedelta(["90min", "1.5s"]).tolist()),
    ],
)
def test_cell_spellings(column, cells, options, expected):
    assert list(map(repr, column(cells, **options).tolist())) in (
        list(map(repr, expected)),
        [repr(float(value) if type(value) is int else value) for value in expected],
    )


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["31/01/2024 00:00", "01/02/2024 15:30"], {}),
        (["1/31/24", "2/1/24 3:30 PM"], {}),
        (["31.01.2024", "01.02.2024 15:30:00"], {}),
        (["2024/01/31", "2024-02-01T15:30:00.000"], {}),
        (["31 Jan 2024", "February 1, 2024 15:30"], {}),
        (["31-Jan-24", "01/02/2024 15:30"], {"dayfirst": True}),
    ],
)
def test_date_spellings(column, cells, options):
    assert column(cells, **options).tolist() == [pd.Timestamp("2024-01-31"), pd.Timestamp("2024-02-01 15:30")]


def test_zones_become_utc(column):
    times = column(["2024-01-01T12:00:00Z", "2024-01-01 13:00:00+01:00"])
    assert times.tolist() == [pd.Timestamp("2024-01-01 12:00", tz="UTC")] * 2


def test_evidence_far_down_a_file_counts(read):
    assert read("a;b\n" + "1;2\n" * 400 + "1.234;2,5\n").iloc[-1].tolist() == [1234, 2.5]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\n" + NUMBERS + "oops,2\n" * 9, {}, "'a' .* 'oops' in data row 41.*--na oops.*--text a"),
        ("a\n" + "lost\n" * 2 + "1.5\n2.5\n3.5\nlost\n", {}, "mostly numbers .*'lost'"),
        ("a,b\n" + "".join(f"~{i}.5,1\n" for i in range(20)), {}, "mixes numbers with text"),
        ("a,b\n1 kg,1\n2 g,2\n", {}, "units 'g', 'kg'"),
        ('a,b\n"1,234",1\n5,2\n', {}, "'1,234'.*--decimal"),
        ("a;b\n1.234;1\n5;2\n", {}, "'1.234'.*--decimal"),
        ("a;b\n1.5;1\n2,5;2\n", {}, "'2,5' in data row 2"),
        ("a,b\n01/02/2024,1\n", {}, "'01/02/2024'.*--day-first or --month-first"),
        ("a,b\n13/02/2024,1\n02/13/2024,1\n", {}, "'02/13/2024' in data row 2"),
        ("a,b\n2024-02-30,1\n", {}, "no valid date"),
        ("a,b\n2024-02-03 10:00Z,1\n2024-02-03 10:00,1\n", {}, "zone"),
        ("0,1\n1,1\n", {}, "--header or --no-header"),
        ("oops,1.5\n2.5,3.5\n4.5,5.5\n", {}, "'oops'.*--header"),
        ("a,b\n1,2\n3\n4,5\n", {}, "line 3 has 1 field but"),
        ("a,b\n1,2,9\n3,4\n4,5\n", {}, "line 2 has 3 fields"),
        ("a,b\n" + "1,2\n" * 400 + "1,2,3\n", {}, "line 402 has 3 fields"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", {}, "line 4 has 2 fields"),
        ("a b c\n1 2 3\n4 5\n7 8 9\n", {}, "line 3 has 2 fields"),
        ("a,b\n1,2,3,4\n5,6,7,8\n", {}, "line 1 has 2 fields"),
        ('a,b\n1,u\n2,"v\n', {}, "quote"),
        ("grade\n1\n2-\n1-\n2\n", {}, "'2-'.*--text grade"),
        ("name,a,b\nbob,tbd,tbd\nann,1,2\njo,3,4\nal,5,6\n", {}, "'tbd'.*--na tbd"),
        ("a,a\n1,2\n", {}, "repeats 'a'"),
        ('a,b\n1,1\n2,1\n"u\nv",1\n', {}, "data row 3"),
        ("a,b\n", {}, "no data rows"),
        (CLEAN, {"skip_rows": 9}, "--skip-rows"),
        (CLEAN, {"encoding": "ascii"}, "--encoding"),
        (CLEAN, {"encoding": "klingon"}, "--encoding 'klingon'"),
        (CLEAN, {"text_columns": ("town",)}, "--text.*'town'.*'city'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_text_gets_one_line(read, content, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        read(content, **options)
    assert "table.csv: " in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "options", [{"delimiter": "ab"}, {"decimal": ";"}, {"decimal": ",", "thousands": ","}, {"skip_rows": -1}]
)
def test_bad_options_name_their_flag(options):
    with pytest.raises(ValueError, match=f"--{next(iter(options)).replace('_', '-')}"):
        ReadOptions(**options)
