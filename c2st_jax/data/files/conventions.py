"""Type the columns of one or two files together, as two readings of one column would fake a difference."""

import functools
import re
from collections.abc import Collection, Iterator

import pandas as pd

from c2st_jax.data.cells import CURRENCY
from c2st_jax.data.files.columns import Column, Convention
from c2st_jax.data.files.names import argument, find_label
from c2st_jax.data.files.options import ReadOptions
from c2st_jax.data.files.table import RawTable
from c2st_jax.data.tables import listing


def type_tables(tables: list[RawTable], options: ReadOptions, used: Collection[object]) -> list[pd.DataFrame]:
    """Columns that are not `used` stay as they were written."""
    labels = list(dict.fromkeys(label for table in tables for label in table.columns))
    try:
        categorical = {find_label(labels, name) for name in options.text_columns or ()}
    except ValueError as error:
        raise ValueError(f"{tables[0].path}: --text: {error}") from None
    declared = [[label for label, cells in t.columns.items() if str(cells.dtype) == "category"] for t in tables]
    # Where every file has typed a column as categories, they keep their order.
    categorical |= set(declared[0]) ^ set(declared[-1])
    files = [{label: Column(t, label, options, label in categorical) for label in t.columns} for t in tables]

    @functools.cache
    def shown_in(file: int, kind: str, are_used: bool) -> set[Convention]:
        return {c.shows for label, c in files[file].items() if (label in used) == are_used and c.kind == kind}

    def evidence(own: int, column: Column, twin: Column) -> Iterator[set[Convention]]:
        """What settles a cell such as 1,234 or 01/02/2024, the strongest first."""
        yield from ({options.decimal_mark if column.kind == "numbers" else options.dayfirst}, {column.shows})
        yield from (shown_in(own, column.kind, True), {twin.shows}, shown_in(-1 - own, column.kind, True))
        yield from (shown_in(file, column.kind, False) for file in (own, -1 - own))

    def typed(own: int, column: Column) -> pd.Series:
        twin = files[-1 - own].get(column.name, column)
        for each in (column, twin):
            each.check()
        _check_agreement(column, twin)
        clues = (each - {None} for each in evidence(own, column, twin) if column.typed is None)
        return column.values(next((each.pop() for each in clues if len(each) == 1), None), twin.kind == "text")

    return [
        pd.DataFrame(
            {
                label: (typed(own, c) if label in used else pd.Series(table.columns[label])).array
                for label, c in file.items()
            },
            index=table.labels,
        )
        for own, (table, file) in enumerate(zip(tables, files, strict=True))
    ]


def _check_agreement(a: Column, b: Column) -> None:
    kinds, are_text = {a.kind, b.kind}, a.typed is None and b.typed is None
    if (
        len(kinds - {None}) > 1
        and kinds != {"booleans", "numbers"}
        and not (kinds == {"booleans", "text"} and are_text)
    ):
        raise ValueError(
            f"column {a.name!r} holds {a.kind} in {a.path} ({a.example!r}) but {b.kind} in {b.path} "
            f"({b.example!r}); write it in one way, or pass --na or --text {argument(a.name)}"
        )
    # A spreadsheet adds a currency sign without changing the number, which is not so for a percentage.
    only_currency = not (a.units and b.units) and all(re.fullmatch(CURRENCY, unit) for unit in a.units | b.units)
    if kinds == {"numbers"} and a.units != b.units and not only_currency:
        raise ValueError(
            f"column {a.name!r} has the unit {listing(a.units) or 'none'} in {a.path} but "
            f"{listing(b.units) or 'none'} in {b.path}; write it in one way"
        )
