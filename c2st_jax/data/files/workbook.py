"""Read one sheet of an xlsx workbook."""

import datetime
import io
import warnings
from itertools import islice
from typing import Any

import pandas as pd

from c2st_jax.data.files.binary import import_extra
from c2st_jax.data.files.cells import Cell, classify
from c2st_jax.data.files.layout import Layout, find_layout
from c2st_jax.data.files.names import listing, matches
from c2st_jax.data.files.options import ReadOptions
from c2st_jax.data.files.source import damaged
from c2st_jax.data.files.table import RawTable, trim

_HEAD_ROWS = 250


def read_workbook(path: str, data: bytes, options: ReadOptions) -> RawTable:
    heads = _read_sheets(data, limit=_HEAD_ROWS)
    sheet = _choose_sheet(heads, options)
    rows = heads[sheet] if len(heads[sheet]) < _HEAD_ROWS else _read_sheets(data, only=sheet)[sheet]
    rows = rows[options.skip_rows or 0 :]
    layout = find_layout([[_text(cell) for cell in row] for row in rows[:_HEAD_ROWS]], options)
    body = rows[layout.first_data_row :]
    columns = [[row[position] for row in body] for position in range(layout.width)]
    _check_formulas(data, sheet, columns, layout)
    frame = pd.DataFrame({position: _column(cells) for position, cells in enumerate(columns)})
    return RawTable(path, trim(path, frame, layout))


def _read_sheets(
    data: bytes, *, only: str | None = None, limit: int | None = None, formulas: bool = False
) -> dict[str, list[tuple[Any, ...]]]:
    openpyxl = import_extra("openpyxl", "xlsx")
    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which we do not read
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=not formulas)
            for sheet in book.worksheets:
                if only in (None, sheet.title):
                    sheet.reset_dimensions()  # some programs record a wrong size
                    rows = list(islice(sheet.iter_rows(values_only=True), limit))
                    width = max(map(len, rows), default=0)
                    sheets[sheet.title] = [(*row, *[None] * (width - len(row))) for row in rows]
    except Exception as error:  # openpyxl passes on the errors of zip, XML and its own validation
        raise damaged("workbook", error) from None
    return sheets


def _choose_sheet(heads: dict[str, list[tuple[Any, ...]]], options: ReadOptions) -> str:
    titles = list(heads)
    if options.sheet is not None:
        wanted = str(options.sheet)
        if found := matches(titles, wanted):
            return str(found[0])
        if wanted.isdecimal() and 1 <= int(wanted) <= len(titles):
            return titles[int(wanted) - 1]
        raise ValueError(f"there is no sheet {wanted!r}; set --sheet to one of {listing(titles)}")
    used = [title for title in titles if any(cell is not None for row in heads[title] for cell in row)]
    if not used:
        raise ValueError("the workbook is empty; export it again")
    tables = [title for title in used if _holds_data(heads[title])] or used
    if len(tables) > 1:
        raise ValueError(f"several sheets hold tables: {listing(tables)}; choose one with --sheet")
    return tables[0]


def _holds_data(rows: list[tuple[Any, ...]]) -> bool:
    """A few lines of notes are no table."""
    filled = [[cell for cell in row if cell is not None] for row in rows]
    with_values = sum(any(classify(_text(cell), None) is Cell.VALUE for cell in row) for row in filled)
    return with_values >= 2 or sum(len(row) > 1 for row in filled) >= 10


def _check_formulas(data: bytes, sheet: str, columns: list[list[Any]], layout: Layout) -> None:
    """A workbook that a script wrote holds formulas without their results, which read as empty cells."""
    names = layout.header or []
    empty = [i for i, name in enumerate(names) if name and all(cell is None for cell in columns[i])]
    if not empty:
        return
    rows = _read_sheets(data, only=sheet, limit=_HEAD_ROWS, formulas=True)[sheet]
    for position in empty:
        if any(str(cell).startswith("=") for row in rows for cell in row[position : position + 1]):
            raise ValueError(
                f"column {names[position]!r} holds formulas without saved results; "
                "open the workbook in a spreadsheet program and save it"
            )


def _column(cells: list[Any]) -> pd.Series:
    if all(type(cell) is int and abs(cell) < 2**63 for cell in cells):
        return pd.Series(cells, dtype="int64")
    if all(cell is None or type(cell) is float or (type(cell) is int and abs(cell) < 2**53) for cell in cells):
        return pd.Series(cells, dtype="float64")
    return pd.Series([_text(cell) for cell in cells], dtype="string")


def _text(cell: Any) -> str:
    if cell is None:
        return ""
    if isinstance(cell, float) and f"{cell:.3f}" == repr(cell):
        return f"{cell}0"  # a stored 1.234 must not pass for a number with a thousands separator
    if isinstance(cell, datetime.timedelta):
        return str(pd.Timedelta(cell))
    return str(cell)
