"""Encoding loses no difference in silence, and invents none."""

import dask.dataframe as dd
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from c2st_jax.core.rescaling import to_float32
from c2st_jax.data.encoder import MOST_GROUPS, MOST_LEVELS
from c2st_jax.data.samples import as_samples, as_variables
from c2st_jax.inference.batch import _as_stacks, _each_pair
from c2st_jax.problems import NumpySampler

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("notes")]

FRAME = pd.DataFrame({"a": [1.0, 2, 3, 4], "b": [50.0, 60, 70, 80]})
FORMS = {
    "dask": lambda frame: dd.from_pandas(frame, npartitions=2),
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.Table.from_pandas,
    "records": lambda frame: frame.to_records(index=False),
    "dict": lambda frame: frame.to_dict("list"),
}


def column(values, **options):
    return pd.DataFrame({"a": pd.Series(values, **options)})


def assert_alike(x, y, **options):
    samples = as_samples(x, y, **options)
    assert_array_equal(samples.x, samples.y)
    return samples


def as_batches(xs, ys):
    _, pairs = _each_pair(xs, ys, None, {"nan_policy": "raise"})
    return np.array([(pair.x, pair.y) for pair in pairs.values()]).swapaxes(0, 1)


@pytest.mark.parametrize("form", FORMS)
def test_whatever_has_column_names_aligns_by_them(form):
    x, y = FORMS[form](FRAME), FORMS[form](FRAME[["b", "a"]])
    assert assert_alike(x, y).features == assert_alike(FRAME, y).features == ["a", "b"]
    assert_array_equal(*as_batches([x, y], [y, x]))
    assert as_variables(y, np.arange(4), "raise")[0][0].features == ["b", "a"]


def test_a_sampler_of_frames_aligns_them_and_unknown_tables_are_refused(rng):
    assert_array_equal(*NumpySampler(lambda *_: (FRAME, FRAME[["b", "a"]])).sample_on_host(rng, 4, 4))
    with pytest.raises(ValueError, match=r"In pair 0: .*'c'"):
        as_batches([FRAME], [FRAME.rename(columns={"b": "c"})])
    with pytest.raises(TypeError, match="Sheet has column names"):
        as_samples(FRAME, type("Sheet", (), {"columns": ["b", "a"]})())


@pytest.mark.parametrize("narrow", [np.float32, np.float16, jnp.bfloat16])
def test_samples_are_compared_at_the_coarser_precision(narrow):
    wide = np.array([0.1, 0.2, 0.3, 0.3])
    assert_alike(wide.astype(narrow), wide)
    assert_alike(wide.tolist(), wide.astype(narrow))
    assert_array_equal(*_as_stacks(wide.astype(narrow)[None], wide[None], "raise"))


def test_so_are_frames_categories_and_a_samplers_draws():
    wide = np.array([0.1, 0.2, 0.3, 0.3])
    for dtype in ("float32", "Float32", "float[pyarrow]"):
        assert_alike(column(wide.astype(np.float32), dtype=dtype), column(wide))
    assert_alike(column(wide.astype(np.float32)).astype("category"), column(wide).astype("category"))
    assert_alike(column([2**60 + 1] * 4), column([float(2**60 + 1)] * 4))
    assert_array_equal(*np.split(to_float32(wide[:, None].astype(np.float32), wide[:, None], "monotone")[0], 2))
    assert as_samples(np.float32([1, 2]), [1, 1e300]).y.max() == 1e300


@pytest.mark.parametrize("other", [[b"UP", "é".encode()], ["UP", "e\u0301"], ["UP ", " é"]])
def test_one_text_is_one_level(other):
    assert assert_alike(column(["UP", "é"]), column(other)).features == ["a=UP", "a=é"]


@pytest.mark.parametrize("other", ["ZÜRICH", "ZÃ¼rich"])
def test_levels_spelt_another_way_warn(other):
    with pytest.warns(UserWarning, match="'Zürich' in one sample"):
        as_samples(column(["Zürich", "Rome"]), column([other, "Rome"]))


@pytest.mark.parametrize("written", ["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S.%f"])
@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_iso_dates_held_as_text_are_dates(written, dtype, rng):
    days = column(pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(90, size=200), "D"))
    days.loc[3, "a"] = pd.NaT
    text = column(days.a.dt.strftime(written)).astype(dtype)
    assert assert_alike(text, days).features == ["a", "a is missing"]
    assert_array_equal(as_samples(text, text).x, as_samples(days, days).x)


def test_the_year_9999_is_the_latest():
    days = np.array(["1500-01-01", "2024-01-01", "2024-01-02", "9999-12-31"], "datetime64[D]")
    samples = as_samples(days, days[1:3].astype("datetime64[ns]"))
    assert (np.diff(samples.x[:, 0]) > 0).all()
    assert_array_equal(samples.x[1:3], samples.y)
    assert as_samples(column(days), column(days)).x.argmax() == 3


@pytest.mark.parametrize("dtype", ["boolean", "Int64", "Float32", "bool[pyarrow]"])
@pytest.mark.parametrize("form", [pd.Series, lambda cells: cells.array, pd.Index, list])
def test_pandas_own_missing_value_is_omitted(dtype, form):
    cells = form(pd.Series([True, None, False], dtype="boolean").astype(dtype))
    assert assert_alike(cells, [1, 0], nan_policy="omit").omitted == (1, 0)
    assert assert_alike(column(cells), column([1, 0]), nan_policy="omit").omitted == (1, 0)


def test_a_hundred_thousand_levels_take_few_features(rng):
    x, y = (column(np.char.add("u", rng.integers(100_000, size=100_000).astype(str))) for _ in range(2))
    assert as_samples(x, y).x.shape[1] <= MOST_LEVELS + MOST_GROUPS + 1


def test_orders_that_disagree_leave_plain_levels():
    x, y = (column(pd.Categorical(["u", "v"], order, ordered=True)) for order in (["u", "v"], ["v", "u"]))
    assert assert_alike(x, y).features == ["a=u", "a=v"]


def test_each_pair_and_column_of_a_batch_has_its_own_precision():
    wide = np.array([0.1, 0.2, 0.3])
    assert_array_equal(*as_batches([np.float32(wide), wide], [wide, wide]))
    xs, ys = as_batches([pd.DataFrame({"a": np.float32(wide), "b": wide})], np.c_[wide, wide][None])
    assert_array_equal(xs, ys)
    assert_array_equal(ys[0, :, 1], wide)


def test_rows_with_their_names_in_another_order_are_refused():
    with pytest.raises(ValueError, match="different orders"):
        as_samples(list(FRAME.itertuples(index=False)), [row for _, row in FRAME[["b", "a"]].iterrows()])


def test_dates_and_booleans_in_two_forms():
    days = pd.to_datetime(["2024-01-01", "2024-01-02"])
    assert_alike(column(pd.Categorical(days.date)), column(days))
    assert_alike(days.to_numpy(), pd.Series(days))
    with pytest.warns(UserWarning, match="different levels"):
        as_samples(column([True, "unknown"]), column(["True", "unknown"]))


@pytest.mark.parametrize(
    ("cells", "omitted"),
    [
        (pa.array(["a", "b", None]).dictionary_encode(), 4),
        (pa.array([1.5, np.inf, None]).dictionary_encode(), 4),
        (pa.array([1, 2, None], pa.decimal128(5, 2)), 4),
        (pa.array([b"a", b"b", None]), 4),
        (pa.array([1, 2, None], pa.time32("s")), 4),
    ],
    ids=["text categories", "float categories", "decimals", "bytes", "times"],
)
def test_rows_can_be_omitted_from_any_arrow_column(cells, omitted):
    frame = pd.DataFrame({"c": pd.arrays.ArrowExtensionArray(cells.take([0, 1, 2] * 4))})
    assert as_samples(frame, frame, nan_policy="omit").omitted == (omitted, omitted)
