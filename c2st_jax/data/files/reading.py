"""Read one table, or two that are to be compared."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from c2st_jax.data.files.binary import array_table, read_numpy, read_parquet
from c2st_jax.data.files.conventions import type_tables
from c2st_jax.data.files.delimited import read_delimited
from c2st_jax.data.files.names import position_names, respell
from c2st_jax.data.files.options import ReadOptions
from c2st_jax.data.files.source import load
from c2st_jax.data.files.table import RawTable
from c2st_jax.data.files.workbook import read_workbook

Table: TypeAlias = pd.DataFrame | np.ndarray
FilePath = str | os.PathLike[str]

_DETECT = ReadOptions()
_READERS = {
    "text": read_delimited,
    "xlsx": read_workbook,
    "parquet": read_parquet,
    "npy": read_numpy,
    "npz": read_numpy,
}


def read_table(path: FilePath, options: ReadOptions = _DETECT) -> Table:
    """Read a file as a frame, or as an array if it holds a plain NumPy array of numbers."""
    raw = _read_raw(path, options)
    return _mark_missing(raw, options) if isinstance(raw, np.ndarray) else type_tables([raw], options)[0]


def read_pair(path_a: FilePath, path_b: FilePath, options: ReadOptions = _DETECT) -> tuple[Table, Table]:
    """Read two files in one way: as two arrays, or else as two frames whose column names are matched."""
    raw_a, raw_b = _read_raw(path_a, options), _read_raw(path_b, options)
    if isinstance(raw_a, np.ndarray) and isinstance(raw_b, np.ndarray):
        return _mark_missing(raw_a, options), _mark_missing(raw_b, options)
    a, b = type_tables(_match_names(_as_table(path_a, raw_a), _as_table(path_b, raw_b)), options)
    return a, b


@contextmanager
def _naming(path: FilePath) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {' '.join(str(error).splitlines())}") from None


def _read_raw(path: FilePath, options: ReadOptions) -> RawTable | np.ndarray:
    with _naming(path):
        kind, data = load(Path(path))
        return _READERS[kind](str(path), data, options)


def _as_table(path: FilePath, raw: RawTable | np.ndarray) -> RawTable:
    with _naming(path):
        return array_table(str(path), raw) if isinstance(raw, np.ndarray) else raw


def _mark_missing(array: np.ndarray, options: ReadOptions) -> np.ndarray:
    marked = np.isin(array, options.na_numbers)
    return np.where(marked, np.nan, array) if marked.any() else array


def _match_names(a: RawTable, b: RawTable) -> list[RawTable]:
    in_a, in_b = list(a.frame.columns), list(b.frame.columns)
    nameless = [names == position_names(len(names)) for names in (in_a, in_b)]
    if not any(nameless):
        in_b = respell(in_b, like=in_a)
    elif len(in_a) != len(in_b):
        raise ValueError(
            f"{a.path} has {len(in_a)} columns and {b.path} has {len(in_b)}, and without names in both they "
            "match by position; give both the same columns or a header, or check --delimiter"
        )
    elif set(in_a) != set(in_b):
        in_a = in_b = in_b if nameless[0] else in_a
    return [replace(table, frame=table.frame.set_axis(names, axis=1)) for table, names in ((a, in_a), (b, in_b))]
