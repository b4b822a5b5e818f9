"""Read one sheet of an xlsx workbook."""

import datetime
import io
import warnings
from itertools import islice

import numpy as np
import pandas as pd

from c2st_jax.data.cells import Cell, classify
from c2st_jax.data.files.binary import import_extra
from c2st_jax.data.files.layout import HEAD_ROWS, Row, find_layout
from c2st_jax.data.files.names import matches
from c2st_jax.data.files.options import ReadOptions
from c2st_jax.data.files.source import damaged
from c2st_jax.data.files.table import RawTable, trim
from c2st_jax.data.tables import listing


def read_workbook(path: str, data: bytes, options: ReadOptions) -> RawTable:
    heads = _read_sheets(data, HEAD_ROWS)
    sheet = _choose_sheet(heads, options)
    formulas = _read_sheets(data, HEAD_ROWS, sheet, formulas=True)[sheet]
    rows = _read_sheets(data, None, sheet, options.decimal_mark or ".")[sheet][options.skip_rows or 0 :]
    layout = find_layout(rows[:HEAD_ROWS], options)
    cells = np.array(rows[layout.first_data_row :], object).reshape(-1, layout.width)
    # A workbook that a script wrote holds formulas without their results, which read as empty cells.
    for name, column, written in zip(layout.header or (), cells.T, zip(*formulas, strict=True), strict=False):
        if name and not any(column) and any(cell.startswith("=") for cell in written):
            raise ValueError(
                f"column {name!r} holds formulas without results; open and save it in a spreadsheet program"
            )
    return trim(path, cells, layout)


def _read_sheets(
    data: bytes, limit: int | None, only: str | None = None, mark: str = ".", *, formulas: bool = False
) -> dict[str, list[Row]]:
    openpyxl, sheets = import_extra("openpyxl", "xlsx"), {}
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which we do not read
            for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=not formulas).worksheets:
                if only in (None, sheet.title):
                    sheet.reset_dimensions()  # some programs record a wrong size
                    rows = [[_text(cell, mark) for cell in row] for row in islice(sheet.values, limit)]
                    width = max(map(len, rows), default=0)
                    sheets[sheet.title] = [row + [""] * (width - len(row)) for row in rows]
    except Exception as error:  # openpyxl passes on the errors of zip, XML and its own validation
        raise damaged("workbook", error) from None
    return sheets


def _text(cell: object, mark: str) -> str:
    if isinstance(cell, float):  # a stored 1.234 must not pass for a number with a thousands separator
        return (f"{cell}0" if f"{cell:.3f}" == repr(cell) else repr(cell)).replace(".", mark)
    return "" if cell is None else str(pd.Timedelta(cell) if isinstance(cell, datetime.timedelta) else cell).strip()


def _choose_sheet(heads: dict[str, list[Row]], options: ReadOptions) -> str:
    titles, wanted = list(heads), str(options.sheet)
    if options.sheet is not None:
        if found := matches(titles, wanted) or [t for number, t in enumerate(titles, 1) if str(number) == wanted]:
            return str(found[0])
        raise ValueError(f"there is no sheet {wanted!r}; set --sheet to one of {listing(titles)}")
    filled = [title for title in titles if any(map(any, heads[title]))]
    if len(tables := [title for title in filled if _holds_data(heads[title])] or filled) > 1:
        raise ValueError(f"several sheets hold tables: {listing(tables)}; choose one with --sheet")
    if not tables:
        raise ValueError("the workbook is empty; export it again")
    return tables[0]


def _holds_data(rows: list[Row]) -> bool:
    """A few lines of notes are no table."""
    with_values = sum(any(classify(cell) is Cell.VALUE for cell in row) for row in rows)
    return with_values >= 2 or sum(sum(map(bool, row)) > 1 for row in rows) >= 10
