"""Numbers and dates in their many spellings. Each function takes a Series of strings of its kind."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from c2st_jax.data.cells import CURRENCY, UNIT, YEAR_FIRST_DATE, YEAR_LAST_DATE, digits_pattern, matching

_AFFIXES = f"^{CURRENCY} ?[+-]?|{UNIT}$"
_ONLY_A_DECIMAL = re.compile(r"(?m)^[+-]?(?![1-9][0-9]{0,2}\.[0-9]{3} *$)[0-9]*\.")
_PARTS = r"^([0-9]{1,2})[-/.]([0-9]{1,2})[-/.]([0-9]+)"
_ZONE = r".*:[0-9.,]+(?: ?[AaPp][Mm])? ?(?:Z|UTC|GMT|[+-][0-9:]+)"


def plain_numbers(cells: np.ndarray) -> np.ndarray | None:
    """The quick way for most columns: integers, or floats whose point cannot be a thousands separator."""
    text = "\n".join(cells)
    if not text.encode(errors="replace").translate(None, b"0123456789+-.eE \n"):
        with suppress(ValueError, OverflowError):
            if "." not in text:
                return cells.astype(np.int64)
            if _ONLY_A_DECIMAL.search(text):
                return np.where(cells == "", np.nan, cells).astype(np.float64)
    return None


def digits_of(cells: pd.Series) -> pd.Series:
    return cells.str.strip("+-()").str.replace(_AFFIXES, "", regex=True)


def units_of(cells: pd.Series) -> set[str]:
    shapes = cells.str.strip("+-()").str.replace("[0-9]+", "0", regex=True).unique()
    return {found[0].strip(" +-") for shape in shapes if (found := re.search(_AFFIXES, shape))}


def proven_mark(digits: pd.Series) -> str | None:
    point, comma = (matching(digits, digits_pattern(mark)).sum() for mark in ".,")
    return None if point == comma == len(digits) else "." if point >= comma else ","


def parse_numbers(cells: pd.Series, digits: pd.Series, mark: str) -> np.ndarray:
    """Integers stay exact: int64, uint64, or Python's own beyond those."""
    digits = digits.str.replace("[ ',]" if mark == "." else "[ '.]", "", regex=True).str.replace(",", ".")
    signs = np.where(matching(cells, r"[^0-9]*[-(].*|.*-"), -1, 1)
    if not matching(digits, "[0-9]{1,40}").all():
        return digits.str.replace("[dD]", "e", regex=True).to_numpy(dtype=object).astype(np.float64) * signs
    return pd.Series([int(cell) * sign for cell, sign in zip(digits.tolist(), signs.tolist(), strict=True)]).to_numpy()


def proven_dayfirst(cells: pd.Series) -> bool | None:
    cells, above_twelve = cells[matching(cells, YEAR_LAST_DATE)], "(?:1[3-9]|[23][0-9])[-/.].*"
    day_first, month_first = (matching(cells, before + above_twelve).sum() for before in ("", "[0-9]+[-/.]"))
    if day_first or month_first:
        return bool(day_first >= month_first)
    return True if matching(cells, r"[0-9]+\..*").any() else None  # no country writes month.day.year


def has_zone(cells: pd.Series) -> np.ndarray:
    return matching(cells, _ZONE)


def parse_dates(cells: pd.Series, dayfirst: bool) -> pd.Series:
    """Dates with a zone become UTC, and the others stay as written. What is no real date becomes NaT."""
    text = cells.str.replace(_PARTS, r"\3-\2-\1" if dayfirst else r"\3-\1-\2", regex=True)
    short_year = matching(cells, YEAR_LAST_DATE) & matching(text, "[0-9]{2}-.*")
    text = text.mask(short_year, ("19" + text).where(text >= "69", "20" + text))  # as in POSIX
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    # The slow, lenient parser would swap day and month to rescue an impossible date.
    others = dates.isna() & (~matching(text, YEAR_FIRST_DATE) | matching(text, "[0-9]{4}.(?:0?[1-9]|1[0-2])[-/.].*"))
    if others.any():
        rest = pd.to_datetime(text[others], format="mixed", errors="coerce", utc=True)
        dates = pd.concat([dates[~others].dt.as_unit("us"), rest.dt.as_unit("us")]).reindex(cells.index)
    return dates if has_zone(cells).any() else dates.dt.tz_localize(None)


def parse_durations(cells: pd.Series) -> pd.Series:
    text = cells.str.replace(r"^([0-9]+:[0-9]+)$", r"\1:00", regex=True).str.replace(r",([0-9])", r".\1", regex=True)
    return pd.to_timedelta(text.to_numpy(dtype=object), errors="coerce").to_series(index=cells.index)
