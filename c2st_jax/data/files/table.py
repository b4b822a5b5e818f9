"""A table between splitting and typing, and the removal of rows and columns that are not data."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from c2st_jax.data.files.layout import Layout
from c2st_jax.data.files.names import listing, position_names

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)


@dataclass(frozen=True)
class RawTable:
    """Columns of dtype "string" are still to be typed; the others are final."""

    path: str
    frame: pd.DataFrame
    decimal_seen: str | None = None  # the mark in columns that were parsed while reading
    decimal_default: str | None = "."  # for numbers such as 1.234, when nothing else settles them


def blank_cells(column: pd.Series) -> np.ndarray:
    if column.dtype == "string":
        return np.asarray(column.fillna("").str.strip() == "", dtype=bool)
    return np.asarray(column.isna())


def trim(path: str, frame: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """Name the columns of a frame of cells, and drop what a spreadsheet leaves around the data."""
    blank = np.array([blank_cells(column) for _, column in frame.items()])
    used = np.asarray(~blank.all(axis=1))
    if not used.any():
        raise ValueError("there are no data rows below the header; check the export, or pass --no-header")
    if layout.has_units_row:
        warn(path, "skipped the row of units below the header")
    keep = _data_rows(path, blank[used])
    if not keep.all():
        frame = frame[keep].reset_index(drop=True)
    if _ends_with_total(frame):
        warn(path, "skipped the totals in the last row")
        frame = frame.iloc[:-1]

    names = layout.header or [""] * layout.width
    if layout.header is None:
        first, last = np.flatnonzero(used)[[0, -1]]
        positions = list(range(first, last + 1))
    else:
        positions = [position for position, name in enumerate(names) if name or used[position]]
        lead = positions[0]
        if len(positions) > 1 and names[lead] in ("", "Unnamed: 0") and _is_index(frame.iloc[:, lead]):
            frame = frame.set_axis(_as_index(frame.iloc[:, positions.pop(0)]))
    fallbacks = position_names(len(positions))
    labels = [names[position] or fallback for position, fallback in zip(positions, fallbacks, strict=True)]
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise ValueError(f"the header repeats {listing(repeated)}; rename the columns, or pass --no-header")
    return frame.iloc[:, positions].set_axis(labels, axis=1)


def warn(path: str, message: str) -> None:
    warnings.warn(f"{path}: {message}", UserWarning, stacklevel=2)


def _data_rows(path: str, blank: np.ndarray) -> np.ndarray:
    """Rows of bare delimiters are spacers, unless every column has holes and they may be observations."""
    empty = np.asarray(blank.all(axis=0))
    if not empty.any():
        return ~empty
    first, last = np.flatnonzero(~empty)[[0, -1]]
    inside = int(empty[first:last].sum())
    if inside and (len(blank) == 1 or blank[:, ~empty].any(axis=1).all()):
        return np.ones_like(empty)
    if inside > 1:
        warn(path, f"skipped {inside} empty rows; write NA in their cells if they are observations")
    return ~empty


def _ends_with_total(frame: pd.DataFrame) -> bool:
    if len(frame) < 3 or frame.shape[1] < 2:
        return False
    for position, cell in enumerate(frame.iloc[-1]):
        if isinstance(cell, str) and cell.strip():
            return bool(_TOTAL.fullmatch(cell.strip()) and (frame.iloc[:, position] == cell).sum() == 1)
        if not isinstance(cell, str) and pd.notna(cell):
            break
    return False


def _is_index(column: pd.Series) -> bool:
    """Fractions under an empty name are more likely measurements than row labels."""
    if column.dtype == "string":
        return not column.head(100).str.fullmatch(r"\s*-?[0-9]*[.,][0-9]+\s*").any()
    return column.dtype.kind != "f" or bool((column.dropna() % 1 == 0).all())


def _as_index(column: pd.Series) -> pd.Index:
    if column.dtype == "string" and column.fillna("").str.fullmatch("0|[1-9][0-9]{0,17}").all():
        column = column.astype("int64")
    return pd.Index(column.to_numpy())
