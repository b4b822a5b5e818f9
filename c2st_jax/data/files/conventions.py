"""Type the columns of one or two files together, as two readings of one column would fake a difference.

A cell such as 1,234 or 01/02/2024 is settled by the first of: an option, its own column, the rest of its
file, the same column of the other file, the rest of the other file.
"""

import re
import warnings
from collections.abc import Iterable
from typing import TypeVar

import pandas as pd

from c2st_jax.data.files import dates
from c2st_jax.data.files.cells import CURRENCY
from c2st_jax.data.files.columns import TextColumn, TypedColumn
from c2st_jax.data.files.names import argument, find_label, listing
from c2st_jax.data.files.options import ReadOptions
from c2st_jax.data.files.table import RawTable

Column = TextColumn | TypedColumn
Choice = TypeVar("Choice")


def type_tables(tables: list[RawTable], options: ReadOptions) -> list[pd.DataFrame]:
    labels = list(dict.fromkeys(label for table in tables for label in table.frame.columns))
    try:
        categorical = {find_label(labels, name) for name in options.text_columns or ()}
    except ValueError as error:
        raise ValueError(f"{tables[0].path}: --text: {error}") from None
    categorical |= {label for table in tables for label, dtype in table.frame.dtypes.items() if dtype == "category"}
    files = [
        {label: _column(table.path, cells, options) for label, cells in table.frame.items() if label not in categorical}
        for table in tables
    ]
    if len(files) == 2:
        for label in files[0]:
            if label in files[1]:
                _check_agreement(files[0][label], files[1][label])
    marks = [_marks(file.values()) | {table.decimal_seen} for file, table in zip(files, tables, strict=True)]
    orders = [_orders(file.values()) for file in files]

    frames = []
    for own, table in enumerate(tables):
        other = len(tables) - 1 - own
        typed = {}
        for label, cells in table.frame.items():
            column, twin = files[own].get(label), [files[other][label]] if label in files[other] else []
            if column is None:
                typed[label] = _as_categories(table.path, cells, options)
            elif isinstance(column, TypedColumn):
                typed[label] = column.values
            elif column.kind == "numbers":
                mark = _first_settled({options.decimal_mark}, _marks([column]), marks[own], _marks(twin), marks[other])
                typed[label] = column.as_numbers(mark or _default_mark(column, table))
            elif column.kind == "dates":
                order = _first_settled({options.dayfirst}, _orders([column]), orders[own], _orders(twin), orders[other])
                typed[label] = column.as_dates(_default_order(column) if order is None else order)
            else:
                typed[label] = _convert_plainly(column, twin)
        arrays = {label: values.array for label, values in typed.items()}
        frames.append(pd.DataFrame(arrays, index=table.frame.index, copy=False))
    return frames


def _column(path: str, cells: pd.Series, options: ReadOptions) -> Column:
    return (TextColumn if cells.dtype == "string" else TypedColumn)(path, cells, options)


def _holding(columns: Iterable[Column], kind: str) -> list[TextColumn]:
    return [column for column in columns if isinstance(column, TextColumn) and column.kind == kind]


def _marks(columns: Iterable[Column]) -> set[str | None]:
    return {column.numerals.proven_mark for column in _holding(columns, "numbers")}


def _orders(columns: Iterable[Column]) -> set[bool | None]:
    return {dates.proven_dayfirst(column.levels) for column in _holding(columns, "dates")}


def _first_settled(*evidence: set[Choice | None]) -> Choice | None:
    for choices in evidence:
        if len(shown := choices - {None}) == 1:
            return shown.pop()
    return None


def _default_mark(column: TextColumn, table: RawTable) -> str:
    if cell := column.numerals.first_with("," if table.decimal_default else ".,"):
        raise column.problem(
            f"has {cell!r}, which may hold a decimal mark or a thousands separator",
            "pass --decimal . or --decimal ,",
        )
    return "."


def _default_order(column: TextColumn) -> bool:
    if cell := dates.first_ambiguous(column.levels):
        raise column.problem(
            f"has {cell!r}, which may start with the day or the month", "pass --day-first or --month-first"
        )
    return False


def _convert_plainly(column: TextColumn, twin: list[Column]) -> pd.Series:
    if column.kind == "text" or _holding(twin, "text"):
        return column.as_text()
    if column.kind == "booleans":
        return column.as_booleans()
    return column.as_durations() if column.kind == "durations" else column.as_missing()


def _as_categories(path: str, cells: pd.Series, options: ReadOptions) -> pd.Series:
    # A column of whole numbers gains ".0" when it has holes, so one file may have it and the other not.
    text = cells.astype("string").str.replace(r"^(\s*-?[0-9]+)\.0\s*$", r"\1", regex=True)
    return TextColumn(path, text, options).as_text().astype("category")


def _check_agreement(a: Column, b: Column) -> None:
    kinds = {a.kind, b.kind}
    if kinds == {"booleans", "text"} and isinstance(a, TextColumn) and isinstance(b, TextColumn):
        return
    if None not in kinds and len(kinds) > 1 and kinds != {"booleans", "numbers"}:
        raise ValueError(
            f"column {a.name!r} holds {a.kind} in {a.path} ({a.example[:40]!r}) but {b.kind} in {b.path} "
            f"({b.example[:40]!r}); write it in one way, or pass --na or --text {argument(a.name)}"
        )
    if kinds == {"text"} and isinstance(a, TextColumn) and isinstance(b, TextColumn):
        _warn_about_case(a, b)
    if kinds == {"numbers"}:
        in_a, in_b = (column.numerals.units if isinstance(column, TextColumn) else set() for column in (a, b))
        # A spreadsheet adds a currency sign without changing the number, which is not so for a percentage.
        only_currency = not (in_a and in_b) and all(re.fullmatch(CURRENCY, unit) for unit in in_a | in_b)
        if in_a != in_b and not only_currency:
            raise ValueError(
                f"column {a.name!r} has the unit {listing(in_a) or 'none'} in {a.path} but "
                f"{listing(in_b) or 'none'} in {b.path}; write it in one way"
            )


def _warn_about_case(a: TextColumn, b: TextColumn) -> None:
    for own, other in ((a, b), (b, a)):
        private = own.levels[~own.levels.isin(other.levels)]
        twins = private[private.str.lower().str.rstrip(".").isin(other.levels.str.lower().str.rstrip("."))]
        if len(twins):
            warnings.warn(
                f"column {a.name!r} has {twins.iloc[0][:40]!r} in {own.path}, which {other.path} writes "
                "with another letter case or final period; they count as different levels",
                UserWarning,
                stacklevel=2,
            )
            return
