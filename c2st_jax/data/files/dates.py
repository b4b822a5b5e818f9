"""Parse dates and durations. A cell that is no real date comes back as NaT."""

import pandas as pd

from c2st_jax.data.files.cells import YEAR_FIRST_DATE, YEAR_LAST_DATE
from c2st_jax.data.files.numerals import matching

_PARTS = r"^([0-9]{1,2})[-/.]([0-9]{1,2})[-/.]([0-9]+)"
_ZONE = r".*:[0-9.,]+(?: ?[AaPp][Mm])? ?(?:Z|UTC|GMT|[+-][0-9:]+)"


def proven_dayfirst(cells: pd.Series) -> bool | None:
    """The order of day and month that the cells themselves show."""
    cells = cells[matching(cells, YEAR_LAST_DATE)]
    above_twelve = "(?:1[3-9]|[23][0-9])"
    day_first = matching(cells, f"{above_twelve}[-/.].*").sum()
    month_first = matching(cells, f"[0-9]+[-/.]{above_twelve}[-/.].*").sum()
    if day_first or month_first:
        return bool(day_first >= month_first)
    return True if matching(cells, r"[0-9]+\..*").any() else None  # no country writes month.day.year


def first_ambiguous(cells: pd.Series) -> str | None:
    """A cell whose meaning depends on the order of day and month."""
    for cell in cells[matching(cells, YEAR_LAST_DATE)]:
        first, second = cell.replace("-", "/").replace(".", "/").split("/")[:2]
        if int(first) != int(second):
            return cell
    return None


def has_zone(cells: pd.Series) -> pd.Series:
    return pd.Series(matching(cells, _ZONE), index=cells.index)


def parse_dates(cells: pd.Series, dayfirst: bool) -> pd.Series:
    """Dates with a zone become UTC; the others stay as written."""
    text = cells.str.replace(_PARTS, r"\3-\2-\1" if dayfirst else r"\3-\1-\2", regex=True)
    short_year = matching(cells, YEAR_LAST_DATE) & matching(text, "[0-9]{2}-.*")
    if short_year.any():  # the POSIX rule: 69 to 99 are in the 1900s
        text = text.mask(short_year, text.where(text < "69", "19" + text).where(text >= "69", "20" + text))
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    # The slow, lenient parser would swap day and month to rescue an impossible date.
    others = dates.isna() & (~matching(text, YEAR_FIRST_DATE) | matching(text, "[0-9]{4}.(?:0?[1-9]|1[0-2])[-/.].*"))
    if others.any():
        rest = pd.to_datetime(text[others], format="mixed", errors="coerce", utc=True)
        dates = pd.concat([dates[~others], rest]).reindex(cells.index)
    return dates if has_zone(cells).any() else dates.dt.tz_localize(None)


def parse_durations(cells: pd.Series) -> pd.Series:
    text = cells.str.replace(r"^([0-9]+:[0-9]+)$", r"\1:00", regex=True)
    text = text.str.replace(r",([0-9])", r".\1", regex=True)
    return pd.to_timedelta(text.to_numpy(dtype=object), errors="coerce").to_series(index=cells.index)
