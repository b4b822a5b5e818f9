"""The flags that settle how a file is read."""

import argparse
import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from c2st_jax.data.arrays import as_matrix
from c2st_jax.data.files import ReadOptions
from c2st_jax.data.files.names import find_label, matches
from c2st_jax.data.files.reading import Chooser


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading", "Each is detected unless given.").add_argument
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
    add(
        "--text",
        dest="text_columns",
        action="append",
        metavar="COLUMN",
        help="read this column as categories",
    )
    add("--na", dest="na_values", action="append", metavar="TEXT", help="another spelling of a missing value")


def read_options(arguments: argparse.Namespace) -> ReadOptions:
    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(ReadOptions)}
    given = {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
    return ReadOptions(**{name: value for name, value in given.items() if value is not None})


def as_frame(table: pd.DataFrame | np.ndarray, path: Path) -> pd.DataFrame:
    return table if isinstance(table, pd.DataFrame) else pd.DataFrame(as_matrix(table, str(path))).rename(columns=str)


def named_columns(tables: Sequence[object], texts: list[str] | None) -> list[Hashable] | None:
    """The labels that these comma-separated texts name in any frame, or the positions if all are arrays."""
    if texts is None:
        return None
    labels = list(dict.fromkeys(label for table in tables if isinstance(table, pd.DataFrame) for label in table))
    if not labels:
        if not isinstance(tables[0], np.ndarray) or tables[0].ndim != 2:
            raise ValueError("--columns and --exclude choose from a table, and these data have no columns.")
        labels = list(range(tables[0].shape[1]))
    return [find_label(labels, name) for name in _names(labels, texts)]


def _names(labels: Sequence[Hashable], texts: list[str]) -> list[str]:
    """A name may itself hold a comma."""
    return [name for text in texts for name in ([text] if text in labels else text.split(","))]


def used_columns(columns: list[str] | None, exclude: list[str] | None, *also: str | None) -> Chooser:
    """For the readers. A name that matches nothing is reported later, with the table at hand."""

    def choose(labels: Sequence[str]) -> set[Hashable]:
        def named(names: Iterable[str]) -> set[Hashable]:
            return {label for name in names for label in matches(labels, name)}

        chosen = set(labels) if columns is None else named(_names(labels, columns))
        return chosen - named(_names(labels, exclude or [])) | named(filter(None, also))

    return choose
