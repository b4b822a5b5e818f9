import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from c2st_jax.data.encoder import FEW_LEVELS, MOST_GROUPS, Encoder
from c2st_jax.data.prepared import prepare
from c2st_jax.data.samples import as_samples, as_variables
from c2st_jax.data.tables import select_columns

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("notes")]


def encode(in_x, in_y, name="a"):
    return as_samples(pd.DataFrame({name: in_x}), pd.DataFrame({name: in_y}), independent=True)


def pooled(encoded):
    return np.vstack([encoded.x, encoded.y])


def frame_with(*names):
    return pd.DataFrame([range(len(names))], columns=list(names))


def test_columns_align_by_name():
    x, y = select_columns({"x": frame_with("a", "b"), "y": frame_with("b", "a")}).values()
    assert list(x) == list(y) == ["a", "b"]
    assert y.iloc[0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"columns": "bb"}, ["bb"]),
        ({"columns": ("bb", 0)}, ["bb", 0]),
        ({"exclude": "extra"}, [0, "bb"]),
        ({"columns": [0, "bb"], "exclude": 0}, ["bb"]),
    ],
)
def test_choosing_columns(choice, expected):
    x, y = select_columns({"x": frame_with(0, "bb", "extra"), "y": frame_with("bb", 0)}, **choice).values()
    assert list(x) == list(y) == expected


@pytest.mark.parametrize(
    ("in_y", "choice", "message"),
    [
        ("abc", {}, "only y has 'c'"),
        ("a", {"columns": "b"}, "only x has 'b'"),
        ("ab", {"exclude": "z"}, "exclude= names 'z'.*'a', 'b'"),
        ("ab", {"columns": ["a", "a"]}, "'a' more than once"),
        ("abb", {}, "y has duplicate columns named 'b'"),
        ("ab", {"exclude": ["a", "b"]}, "no columns"),
    ],
)
def test_bad_choices(in_y, choice, message):
    with pytest.raises(ValueError, match=message):
        select_columns({"x": frame_with("a", "b"), "y": frame_with(*in_y)}, **choice)


@pytest.mark.parametrize("dtype", [int, "float32", object, bool, "Int64", "boolean", "double[pyarrow]"])
def test_plain_numbers_are_unchanged(dtype):
    encoded = encode(pd.Series([1, 0]).astype(dtype), [Decimal("2.5"), 3])
    assert pooled(encoded).tolist() == [[1], [0], [2.5], [3]]
    assert (encoded.features, encoded.sources, encoded.mixed) == (["a"], ["a"], False)


@pytest.mark.parametrize("dtype", [float, object, "Int64", "Float64", "int64[pyarrow]"])
def test_missingness_is_a_feature_and_an_empty_column_is_not(dtype):
    x = pd.DataFrame({"age": [1, 2, 9], "empty": np.nan})
    y = pd.DataFrame({"age": pd.Series([None, 7, 8], dtype=dtype), "empty": None})
    encoded = as_samples(x, y)
    assert (encoded.features, encoded.sources) == (["age", "age is missing"], ["age", "age"])
    assert pooled(encoded).T.tolist() == [[1, 2, 9, 7, 7, 8], [0, 0, 0, 1, 0, 0]]
    assert encoded.mixed


@pytest.mark.parametrize("values", [["u", "u"], [2.0, 2.0], pd.to_datetime(["2024-01-01"] * 2, utc=True)])
@pytest.mark.parametrize("empty", [np.nan, None, pd.NaT])
def test_a_column_empty_on_one_side(values, empty):
    assert pooled(encode([empty] * 2, values))[:, -1].tolist() == [1, 1, 0, 0]


def test_frames_with_nothing_but_holes():
    assert pooled(encode([np.nan], [None])).tolist() == [[1], [1]]


@pytest.mark.parametrize(
    "dtype",
    [
        object,
        "string",
        "category",
        pd.ArrowDtype(pa.string()),
        pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string())),
    ],
)
def test_levels_are_pooled(dtype):
    encoded = encode(pd.Series(["b", "a"], dtype=dtype), ["b", "c", None], name="city")
    assert encoded.features == ["city=a", "city=b", "city=c", "city is missing"]
    assert_array_equal(pooled(encoded), np.eye(4)[[1, 0, 1, 2, 3]])


def test_numeric_categories_match_numbers():
    assert encode(pd.Categorical([1, 2], categories=[9, 2, 1]), [2.0, 1.0]).features == ["a=1", "a=2"]


def test_codes_ignore_sample_and_order():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "tied": [f"level {i % 40}" for i in range(120)],
            "holes": np.where(rng.random(120) < 0.3, np.nan, rng.normal(size=120)),
            "big": 2**62 + rng.integers(10**6, size=120),
            "when": pd.to_datetime(rng.integers(10**18, size=120)),
            "objects": [1, 1.0, True, "one"] * 30,
        }
    )
    order = rng.permutation(120)
    first = as_samples(frame[:60], frame[60:], independent=True)
    second = as_samples(frame.iloc[order[:25]], frame.iloc[order[25:]])
    assert first.features == second.features
    assert_array_equal(pooled(first)[order], pooled(second))
    thirds = prepare({"a": frame[:50], "b": frame[50:60], "c": frame[60:]})
    assert_array_equal(np.vstack([part.rows for part in thirds]), pooled(first))
    encoder = Encoder.fit({"all": frame})
    assert_array_equal(np.vstack([encoder.transform(frame[i : i + 1]) for i in range(120)]), pooled(first))


def test_values_that_the_encoder_never_saw():
    encoder = Encoder.fit({"old": pd.DataFrame({"city": ["a", "b"], "age": [1, 2]})})
    rows = encoder.transform(pd.DataFrame({"age": [5, None], "city": ["c", "b"]}))
    assert_array_equal(rows, [[0, 0, 5], [0, 1, np.nan]])


def test_equal_levels_that_print_differently_are_one():
    instants = pd.to_datetime(["2024-01-01", "2024-01-02"], utc=True)
    encoded = encode(pd.Categorical(instants), pd.Categorical(instants.tz_convert("Asia/Tokyo")))
    assert encoded.x.tolist() == encoded.y.tolist() == [[1, 0], [0, 1]]


def test_the_first_row_of_one_table_is_like_any_other():
    assert as_variables([1, "a", "b"], [1, 2, 3], "raise")[0][0].features == ["x=1", "x=a", "x=b"]


def test_an_error_names_the_sample_and_leaves_the_columns_name_alone():
    frames = {"real": [1, 2], "fair": [3, 4], "odd": ["u", "v"]}
    with pytest.raises(ValueError, match="column 'shift in x' holds numbers in real but text in odd"):
        prepare({name: pd.DataFrame({"shift in x": values}) for name, values in frames.items()})


def test_many_levels_are_capped():
    levels = [f"user {i}" for i in range(5000)] + ["common"] * 10
    encoded = encode(levels * 2, levels * 2)
    assert encoded.x.shape[1] == FEW_LEVELS + MOST_GROUPS
    assert "a=common" in encoded.features
    assert (encoded.x.sum(axis=1) == 1).all()


@pytest.mark.parametrize(("base", "dtype"), [(2**62, "int64"), (2**63, "uint64"), (-(2**60), "Int64"), (2**80, object)])
def test_large_integers_keep_their_differences(base, dtype):
    encoded = encode(pd.Series([base, base + 1], dtype=dtype), pd.Series([base + 3], dtype=dtype))
    assert np.diff(pooled(encoded)[:, 0]).tolist() == [1, 2]
    assert encoded.mixed


def test_dates_keep_nanoseconds_across_zones():
    instants = pd.to_datetime([1_700_000_000 * 10**9 + tick for tick in (0, 1, 3)], utc=True)
    encoded = encode(instants, instants.tz_convert("Asia/Tokyo"))
    assert_allclose(encoded.x[:, 0], [0, 1e-9, 3e-9])
    assert_array_equal(encoded.x, encoded.y)


DAYS = [datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)]


@pytest.mark.parametrize(
    "days",
    [
        DAYS,
        np.array(DAYS, "datetime64[s]"),
        pd.Series(DAYS, dtype="date32[pyarrow]"),
        pd.period_range("2024-01-01", periods=2, freq="D"),
    ],
)
def test_date_types_agree(days):
    encoded = encode(days, np.array(DAYS, "datetime64[ns]"))
    assert pooled(encoded)[:, 0].tolist() == [0, 86400, 0, 86400]


def test_durations_are_seconds():
    encoded = encode(pd.to_timedelta(["-1.5s", "1min"]), [datetime.time(1, 0, 1)])
    assert pooled(encoded)[:, 0].tolist() == [-1.5, 60, 3601]


@pytest.mark.parametrize(
    ("in_x", "in_y", "message"),
    [
        ([1, 2], ["u", "v"], "'a' holds numbers in x but text in y"),
        (pd.Categorical(["u"]), [1], "'a' holds text in x but numbers in y"),
        (DAYS, pd.to_datetime(DAYS, utc=True), "'a' has dates with a time zone"),
        ([[1], [2]], [[1], [2]], "'a' holds lists"),
        ([1j], [2j], "complex"),
    ],
)
def test_bad_columns(in_x, in_y, message):
    with pytest.raises(ValueError, match=message):
        encode(in_x, in_y)
