"""Read one table, or two that are to be compared."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from c2st_jax.data.files.binary import array_table, read_numpy, read_parquet
from c2st_jax.data.files.conventions import type_tables
from c2st_jax.data.files.delimited import read_delimited
from c2st_jax.data.files.names import position_names, respell
from c2st_jax.data.files.options import ReadOptions
from c2st_jax.data.files.source import SAVE_AS, load
from c2st_jax.data.files.table import RawTable
from c2st_jax.data.files.workbook import read_workbook

Table: TypeAlias = pd.DataFrame | np.ndarray
FilePath = str | os.PathLike[str]
# From the names of all the columns to those that will be used. The others are not checked for faults.
Chooser = Callable[[Sequence[str]], Collection[object]]

_DETECT = ReadOptions()
_READERS = {"text": read_delimited, "xlsx": read_workbook, "parquet": read_parquet, "npy": read_numpy}


def read_table(path: FilePath, options: ReadOptions = _DETECT, used: Chooser = set) -> Table:
    """Read a file as a frame, or as an array if it holds a plain NumPy array of numbers."""
    raw = _read_raw(path, options)
    return raw if isinstance(raw, np.ndarray) else type_tables([raw], options, used(list(raw.columns)))[0]


def read_pair(a: FilePath, b: FilePath, options: ReadOptions = _DETECT, used: Chooser = set) -> tuple[Table, Table]:
    """Read two files in one way: as two arrays, or else as two frames whose column names are matched."""
    x, y = _read_raw(a, options), _read_raw(b, options)
    if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
        return x, y
    x, y = _match_names(*(array_table(str(p), t) if isinstance(t, np.ndarray) else t for p, t in ((a, x), (b, y))))
    first, second = type_tables([x, y], options, used(list(x.columns | y.columns)))
    return first, second


def _read_raw(path: FilePath, options: ReadOptions) -> RawTable | np.ndarray:
    try:
        kind, data = load(Path(path))
        if kind not in _READERS:
            raise ValueError(f"this is {kind}; {SAVE_AS}")
        return _READERS[kind](str(path), data, options)
    except ValueError as error:
        raise ValueError(f"{path}: {' '.join(str(error).splitlines()).removeprefix(f'{path}: ')}") from None


def _match_names(a: RawTable, b: RawTable) -> list[RawTable]:
    in_a, in_b = list(a.columns), list(b.columns)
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
    return [t._replace(columns=dict(zip(new, t.columns.values(), strict=True))) for t, new in ((a, in_a), (b, in_b))]
