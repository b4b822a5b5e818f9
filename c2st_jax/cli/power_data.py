"""The problem of a study on data files."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from c2st_jax.cli.power_file import as_list
from c2st_jax.inputs.arrays import as_matrix
from c2st_jax.inputs.files import ReadOptions, find_column, read_pair, read_table
from c2st_jax.inputs.frames import select_columns
from c2st_jax.problems import Resample


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("your own data", "How a file is written is detected unless given.").add_argument
    add("--data", nargs="+", type=Path, metavar="FILE", help="draw x and y from two files, or both from one")
    add("--columns", action="append", metavar="NAMES", help="use only these columns, separated by commas")
    add("--exclude", action="append", metavar="NAMES", help="leave out these columns")
    add("--encoding")
    add("--delimiter", help="a character, 'tab' or 'space'")
    add("--decimal", help="the decimal mark")
    add("--thousands", help="the thousands separator")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row holds names")
    add("--skip-rows", type=int, metavar="N", help="rows above the table")
    add("--day-first", dest="dayfirst", action="store_const", const=True, help="01/02 is 1 February")
    add("--month-first", dest="dayfirst", action="store_const", const=False, help="01/02 is 2 January")
    add("--sheet", help="a sheet's name, or its position from 1")
    add("--key", help="an array's name in an .npz")
    add("--text", dest="text_columns", action="append", metavar="COLUMN", help="read this column as categories")
    add("--na", dest="na_values", action="append", metavar="TEXT", help="another spelling of a missing value")


def resample_files(keys: dict[str, Any]) -> Resample:
    files = keys["data"]
    if len(files) not in (1, 2):
        raise ValueError(f"The data must be two files, for x and y, or one to draw both from; got {len(files)}.")
    given = {field.name: keys[field.name] for field in dataclasses.fields(ReadOptions) if field.name in keys}
    given |= {name: tuple(as_list(given[name])) for name in ("text_columns", "na_values") if name in given}
    options = ReadOptions(**given)
    x, y = read_pair(files[0], files[1], options) if files[1:] else (read_table(files[0], options),) * 2
    if keys.keys() & {"columns", "exclude"}:
        x, y = _as_frame(x, files[0]), _as_frame(y, files[-1])
        both = pd.DataFrame(columns=x.columns.union(y.columns, sort=False))
        chosen = {option: _labels(both, keys[option]) if option in keys else None for option in ("columns", "exclude")}
        x, y = select_columns(x, y, **chosen)
    return Resample(x, y if files[1:] else None)


def _as_frame(table: pd.DataFrame | np.ndarray, path: Path) -> pd.DataFrame:
    return table if isinstance(table, pd.DataFrame) else pd.DataFrame(as_matrix(table, str(path))).rename(columns=str)


def _labels(frame: pd.DataFrame, given: Any) -> list[Any]:
    """A name may itself hold a comma."""
    texts = map(str, as_list(given))
    return [find_column(frame, name) for text in texts for name in ([text] if text in frame else text.split(","))]
