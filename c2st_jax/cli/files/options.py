"""What a user says about a file: how to read it, and which of its columns to use.

A column may be named without regard to letter case, spaces and underscores, so long as only one column matches.
"""

import argparse
import dataclasses
import re
import shlex
import sys
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from c2st_jax.data.cells import PLAIN_NUMBER
from c2st_jax.data.tables import listing

# A chooser takes the names of all the columns and returns those that will be used. Only those are checked for faults.
ColumnChooser: TypeAlias = Callable[[Sequence[str]], Collection[Hashable]]

WHITESPACE = " "  # As a delimiter, it stands for any run of spaces and tabs.
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": WHITESPACE, "comma": ",", "semicolon": ";"}


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How to read a file. A field left at None is detected."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    dayfirst: bool | None = None
    sheet: str | int | None = None
    key: str | None = None
    text_columns: tuple[str, ...] | None = None
    na_values: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.delimiter is not None:
            delimiter = _DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)
            if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
                raise ValueError(f"--delimiter takes one ASCII character, tab or space, not {delimiter!r}")
            object.__setattr__(self, "delimiter", delimiter)
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal takes '.' or ',', not {self.decimal!r}")
        if self.thousands not in (None, ".", ",", " ", "'"):
            raise ValueError(f"--thousands takes '.', ',', a space or an apostrophe, not {self.thousands!r}")
        if self.decimal is not None and self.decimal == self.thousands:
            raise ValueError("--decimal and --thousands must differ")
        if self.skip_rows is not None and self.skip_rows < 0:
            raise ValueError(f"--skip-rows takes 0 or more, not {self.skip_rows}")
        for name in ("text_columns", "na_values"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(map(str, as_list(given))))

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        """Pick the options out of a command's flags or a study file's keys."""
        return cls(**{field.name: values.get(field.name) for field in dataclasses.fields(cls)})

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark that either number option implies."""
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")

    @property
    def na_numbers(self) -> list[float]:
        """The markers of missing values that are numbers, such as -999."""
        return [float(marker) for marker in self.na_values or () if re.fullmatch(PLAIN_NUMBER, marker)]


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
    add("--text", dest="text_columns", action="append", metavar="COLUMN", help="read this column as categories")
    add("--na", dest="na_values", action="append", metavar="TEXT", help="another spelling of a missing value")


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def quoted(text: str) -> str:
    """Return the text as it is typed after a flag, or a placeholder if it does not fit in a one-line message."""
    if not text.isprintable() or len(text) > 60:
        return "..."
    # The command prompt of Windows takes single quotes for part of the text.
    if sys.platform == "win32" and shlex.quote(text) != text:
        return '"' + text.replace('"', '""') + '"'
    return shlex.quote(text)


def position_names(count: int) -> list[str]:
    return [str(position) for position in range(count)]


def fold(name: Hashable) -> str:
    """Return the name without the differences that do not count."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def matching_labels(labels: Sequence[Hashable], name: str) -> list[Hashable]:
    """An exact match rules out the inexact ones."""
    exact = [label for label in labels if str(label) == str(name)]
    return exact or [label for label in labels if fold(label) == fold(name)]


def find_column(columns: Iterable[Hashable], name: str) -> Hashable:
    """Return the one label that matches the name, from a frame or a list of labels."""
    labels = list(columns)
    matches = matching_labels(labels, name)
    if not matches:
        raise ValueError(f"there is no column {name!r}; the columns are {listing(labels)}")
    if len(matches) > 1:
        raise ValueError(f"{name!r} matches the columns {listing(matches)}; give one exact name")
    return matches[0]


def named_columns(tables: Sequence[object], texts: list[str] | None) -> list[Hashable] | None:
    """Return the labels that these comma-separated texts name in any frame, or the positions if all are arrays."""
    if texts is None:
        return None
    labels = list(dict.fromkeys(label for table in tables if isinstance(table, pd.DataFrame) for label in table))
    if not labels:
        if not isinstance(tables[0], np.ndarray) or tables[0].ndim != 2:
            raise ValueError("--columns and --exclude choose from a table, and these data have no columns.")
        labels = list(range(tables[0].shape[1]))
    return [find_column(labels, name) for name in _split_names(labels, texts)]


def used_columns(columns: list[str] | None, exclude: list[str] | None, *also: str | None) -> ColumnChooser:
    """The chooser passes over a name that matches nothing, which is reported later with the table at hand."""

    def choose(labels: Sequence[str]) -> set[Hashable]:
        def named(names: Iterable[str]) -> set[Hashable]:
            return {label for name in names for label in matching_labels(labels, name)}

        chosen = set(labels) if columns is None else named(_split_names(labels, columns))
        excluded = named(_split_names(labels, exclude or []))
        return (chosen - excluded) | named(filter(None, also))

    return choose


def _split_names(labels: Sequence[Hashable], texts: list[str]) -> list[str]:
    """Split each text at its commas, unless the whole of it is a column's name."""
    return [name for text in texts for name in ([text] if text in labels else text.split(","))]
