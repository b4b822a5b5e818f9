"""Read tables as people save them. A file that is damaged or ambiguous raises a ValueError of one line.

`formats` recognises a file and opens it, `layout` finds the table among rows of text, and `columns` turns its cells
into numbers, dates and categories. `options` holds what the user says about the file, which overrides detection.
"""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from c2st_jax.cli.files.columns import type_tables
from c2st_jax.cli.files.formats import array_table, read_raw
from c2st_jax.cli.files.layout import RawTable
from c2st_jax.cli.files.options import ColumnChooser, ReadOptions, fold, position_names
from c2st_jax.data.tables import as_matrix

Table: TypeAlias = pd.DataFrame | np.ndarray
FilePath: TypeAlias = str | os.PathLike[str]

_DETECT = ReadOptions()


def read_table(
    path: FilePath, options: ReadOptions = _DETECT, used: ColumnChooser = set, labels: Sequence[str] = ()
) -> Table:
    """Read a file as a frame, or as an array if it holds a plain NumPy array of numbers."""
    raw = read_raw(str(path), options)
    return raw if isinstance(raw, np.ndarray) else type_tables([raw], options, used, labels)[0]


def read_pair(
    x_path: FilePath,
    y_path: FilePath,
    options: ReadOptions = _DETECT,
    used: ColumnChooser = set,
    labels: Sequence[str] = (),
) -> list[Table]:
    """Read two files in one way: as two arrays, or else as two frames whose column names are matched."""
    x, y = read_raw(str(x_path), options), read_raw(str(y_path), options)
    if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
        return [x, y]
    x = array_table(str(x_path), x) if isinstance(x, np.ndarray) else x
    y = array_table(str(y_path), y) if isinstance(y, np.ndarray) else y
    return type_tables(_with_matched_names(x, y), options, used, labels)


def as_frame(table: Table, path: Path) -> pd.DataFrame:
    """An array's columns are named by their positions, like those of a text file without a header."""
    return table if isinstance(table, pd.DataFrame) else pd.DataFrame(as_matrix(table, str(path))).rename(columns=str)


def _with_matched_names(x: RawTable, y: RawTable) -> list[RawTable]:
    """Columns are matched by name if both tables have names, and otherwise by position."""
    x_names, y_names = list(x.columns), list(y.columns)
    x_has_names = x_names != position_names(len(x_names))
    y_has_names = y_names != position_names(len(y_names))
    if x_has_names and y_has_names:
        return [x, y.renamed(respelled(y_names, like=x_names))]
    if len(x_names) != len(y_names):
        raise ValueError(
            f"{x.path} has {len(x_names)} columns and {y.path} has {len(y_names)}, and without names in both they "
            "match by position; give both the same columns or a header, or check --delimiter"
        )
    if set(x_names) == set(y_names):
        return [x, y]
    return [x, y.renamed(x_names)] if x_has_names else [x.renamed(y_names), y]


def respelled(names: list[str], like: list[str]) -> list[str]:
    """Give each name the spelling that it has in `like`, where only one pairing is possible."""
    shared = set(names) & set(like)
    spellings = [name for name in like if name not in shared]
    in_names = Counter(fold(name) for name in names if name not in shared)
    in_like = Counter(map(fold, spellings))
    spelling_of = {fold(name): name for name in spellings if in_names[fold(name)] == in_like[fold(name)] == 1}
    return [name if name in shared else spelling_of.get(fold(name), name) for name in names]
