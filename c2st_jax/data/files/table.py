"""A table between splitting and typing, and the removal of rows and columns that are not data."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.data.files.layout import Layout
from c2st_jax.data.files.names import position_names
from c2st_jax.data.tables import listing, repeated

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)


class RawTable(NamedTuple):
    """A column is an array of strings that is still to be typed, or a Series that its file has typed."""

    path: str
    columns: dict[str, np.ndarray | pd.Series]
    labels: pd.Index
    points_may_group: bool = False


def warn(path: str, message: str) -> None:
    warnings.warn(f"{path}: {message}", UserWarning, stacklevel=2)


def trim(path: str, cells: np.ndarray, layout: Layout) -> RawTable:
    """Name the columns of (rows, columns) strings, and drop what a spreadsheet leaves around the data."""
    blank = cells == ""
    if not (used := ~blank.all(0)).any():
        raise ValueError("there are no data rows below the header; check the export, or pass --no-header")
    if layout.has_units_row:
        warn(path, "skipped the row of units below the header")
    cells = cells[_data_rows(path, blank[:, used])]
    lead = (cells[-1] != "").argmax()
    is_total = _TOTAL.fullmatch(cells[-1, lead].strip()) and (cells[:, lead] == cells[-1, lead]).sum() == 1
    if is_total and len(cells) > 2 and layout.width > 1:
        warn(path, "skipped the totals in the last row")
        cells = cells[:-1]
    names, labels = layout.header or [""] * layout.width, pd.RangeIndex(len(cells))
    places = [place for place, name in enumerate(names) if name or used[place]]
    if layout.header is None:
        places = list(range(places[0], places[-1] + 1))
    elif len(places) > 1 and names[places[0]] in ("", "Unnamed: 0") and not _holds_fractions(cells[:, places[0]]):
        labels = pd.Index(cells[:, places.pop(0)])
        labels = labels.astype("int64") if labels.str.fullmatch("0|[1-9][0-9]{0,17}").all() else labels
    names = [names[place] or number for place, number in zip(places, position_names(len(places)), strict=True)]
    if twice := repeated(names):
        raise ValueError(f"the header repeats {listing(twice)}; rename the columns, or pass --no-header or --skip-rows")
    return RawTable(path, dict(zip(names, (cells[:, place] for place in places), strict=True)), labels)


def _holds_fractions(column: np.ndarray) -> bool:
    """Under an empty name, those are more likely measurements than row labels."""
    return any(re.fullmatch(r"-?[0-9]*[.,]0*[1-9][0-9]*(e.*)?\s*", cell) for cell in column[:100])


def _data_rows(path: str, blank: np.ndarray) -> np.ndarray:
    """Rows of bare delimiters are spacers, unless every column has holes and they may be observations."""
    empty = np.asarray(blank.all(1))
    first, last = np.flatnonzero(~empty)[[0, -1]]
    inside = int(empty[first:last].sum())
    if inside and (blank.shape[1] == 1 or blank[~empty].any(0).all()):
        return np.ones_like(empty)
    if inside > 1:
        warn(path, f"skipped {inside} empty rows; write NA in their cells if they are observations")
    return ~empty
