"""Reads cells of text as the numbers, dates and durations that they hold, for frames and for files alike.

The patterns suit both Python's and Arrow's regular expressions. A column is read as a kind of value if most of its
cells hold one, and its other cells then count as missing.
"""

import re
import unicodedata
from collections.abc import Callable, Hashable, Mapping
from enum import Enum
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.core.notes import note
from c2st_jax.data.tables import listing

# So many levels are a category, even if most are numbers, as in "1", "2" and "3+".
FEW_LEVELS = 24

MISSING = {"", "na", "n/a", "n.a.", "nan", "-nan", "nat", "null", "<na>", "\\n"}
MISSING |= {"?", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}
MISSING |= {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # a spreadsheet's errors
MISSING_UNLESS_TEXT = {"none", "missing", "nil"}  # ordinary levels in a column of words

CURRENCY = "(?:[A-Z]{0,2}[$€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY)"
UNIT = f"(?: ?(?:{CURRENCY}|%|°[CF]?|[kmμ]?g|[kcmμ]?m|m?s|min)| [A-Za-zμ][A-Za-z/]{{0,7}})"
PLAIN_NUMBER = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|(?i:inf|infinity))"
INTEGER = r"[+-]?[0-9]+"


def digits_pattern(decimal: str) -> str:
    """Returns the pattern of an unsigned number with this decimal mark, and perhaps thousands separators."""
    separators = (" ", "'", "," if decimal == "." else r"\.")
    grouped = "|".join(f"[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+" for separator in separators)
    if decimal == ".":
        grouped += "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # lakhs and crores
    mark = re.escape(decimal)
    mantissa = f"(?:(?:{grouped}|[0-9]+)(?:{mark}[0-9]*)?|{mark}[0-9]+)"
    return f"(?:{mantissa}(?:[eE][+-]?[0-9]+|[dD][+-][0-9]+)?|(?i:inf|infinity))"  # Fortran writes 1D+03


_DIGITS = f"(?:{digits_pattern('.')}|{digits_pattern(',')})"
_AMOUNT = f"(?:{CURRENCY} ?)?[+-]?{_DIGITS}{UNIT}?"
NUMBER = rf"(?:[+-]?{_AMOUNT}|\({_AMOUNT}\)|{_DIGITS}-)"  # Accountants write -5 as (5) or 5-.

_CLOCK = r"[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?"
_TIME = f"(?:(?:T|,? ){_CLOCK}(?: ?[AaPp][Mm])?(?: ?(?:Z|UTC|GMT|[+-][0-9]{{2}}(?::?[0-9]{{2}})?))?)?"
_MONTH = (
    "(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = "[0-9]{1,2}"
_YEAR = "(?:[0-9]{4}|[0-9]{2})"
YEAR_FIRST_DATE = f"[12][0-9]{{3}}[-/.]{_DAY}[-/.]{_DAY}{_TIME}|9999-12-31{_TIME}"
_DOTTED = rf"{_DAY}\.{_DAY}\.[0-9]{{4}}|[0-9]{{2}}\.[0-9]{{2}}\.[0-9]{{2}}"  # 1.2.10 is a version
YEAR_LAST_DATE = f"(?:{_DAY}[-/]{_DAY}[-/]{_YEAR}|{_DOTTED}){_TIME}"
_WEEKDAY = "(?:(?i:mon|tue|wed|thu|fri|sat|sun),? )?"
NAMED_MONTH_DATE = f"{_WEEKDAY}(?:{_DAY}[ -]?{_MONTH}[ -]?{_YEAR}|{_MONTH} {_DAY},? [0-9]{{4}}){_TIME}"
DATE = f"(?:{YEAR_FIRST_DATE}|{YEAR_LAST_DATE}|{NAMED_MONTH_DATE})"
DURATION = rf"(?:-?[0-9]+ days?,? \+?)?{_CLOCK}"

_DECIMAL = re.compile(r"-?[0-9]+\.[0-9]+(?:e[+-]?[0-9]+)?")
_VALUE = re.compile(f"{NUMBER}|{DATE}|{DURATION}|(?i:true|false)")
_PLAIN_SIGNS = str.maketrans({"\u2212": "-", "\u2019": "'", "\u200b": None, "\ufeff": None})

PATTERNS = {"numbers": NUMBER, "dates": DATE, "durations": DURATION}
_AFFIXES = f"^{CURRENCY} ?[+-]?|{UNIT}$"
ZONED_TIME = r".*:[0-9.,]+(?: ?[AaPp][Mm])? ?(?:Z|UTC|GMT|[+-][0-9:]+)"
_DATE_PARTS = r"^([0-9]{1,2})[-/.]([0-9]{1,2})[-/.]([0-9]+)"
_MOST_JUDGED = 2000  # levels of one column


class Cell(Enum):
    MISSING = "missing"
    VALUE = "a number, date, duration or boolean"
    WORD = "other text"


class CellReader(NamedTuple):
    """Reads the cells of one column. It is plain data, so that it can be stored.

    `kind` is one of `PATTERNS`, "decimals" for numbers in the plainest form, "text", or "values" of categories.
    """

    kind: str
    mark: str = "."
    dayfirst: bool = False
    zoned: bool = False

    def __call__(self, cells: pd.Series) -> pd.Series:
        parsers: dict[str, Callable[[pd.Series], pd.Series]] = {
            "numbers": partial(_numbers, self.mark),
            "dates": partial(_dates, self.dayfirst, self.zoned),
            "durations": parse_durations,
        }
        if self.kind in parsers:
            return _read(parsers[self.kind], cells)
        return {"decimals": _plain_decimals, "text": _as_text, "values": _without_categories}[self.kind](cells)


def matching(cells: pd.Series, pattern: str) -> np.ndarray:
    return np.asarray(cells.str.fullmatch(f"(?:{pattern})"), dtype=bool)


def tidy(cell: str) -> str:
    """Gives one spelling to text that looks the same, whatever its accents, widths, minus signs and outer spaces."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(_PLAIN_SIGNS)
    return cell.strip()


def classify(cell: str, na_values: tuple[str, ...] | None = None) -> Cell:
    cell = tidy(cell)
    if cell.lower() in MISSING or cell.lower() in MISSING_UNLESS_TEXT or cell in (na_values or ()):
        return Cell.MISSING
    return Cell.VALUE if _VALUE.fullmatch(cell) else Cell.WORD


def fit_readers(frames: Mapping[str, pd.DataFrame]) -> dict[Hashable, CellReader]:
    """Return a reader for each column whose cells, in all the frames together, mean other than their type says."""
    readers = {}
    read_as: dict[str, list[Hashable]] = {kind: [] for kind in PATTERNS}
    for items in zip(*(frame.items() for frame in frames.values()), strict=True):
        label, parts = items[0][0], [part for _, part in items]
        if any(part.dtype.kind not in "biufcmM" for part in parts) and (reader := _fit_reader(label, parts, read_as)):
            readers[label] = reader
    for kind, labels in read_as.items():
        if labels:
            note(f"The text in column{'s' * (len(labels) > 1)} {listing(labels, 8)} was read as {kind}.")
    return readers


def read_cells(frame: pd.DataFrame, readers: Mapping[Hashable, CellReader]) -> pd.DataFrame:
    if not readers:
        return frame
    frame = frame.copy(deep=False)
    for place, label in enumerate(frame.columns):
        if label in readers:
            frame.isetitem(place, readers[label](frame.iloc[:, place]).array)
    return frame


def _fit_reader(label: Hashable, parts: list[pd.Series], read_as: dict[str, list[Hashable]]) -> CellReader | None:
    """Return the column's reader, if it needs one. A column that is read whole is listed under its kind."""
    parts = [part for part in (part.dropna() for part in parts) if len(part)]
    if declared := [part for part in parts if isinstance(part.dtype, pd.CategoricalDtype)]:
        # Categories are what the user says, unless they are many numbers beside a sample of plain ones.
        are_numbers = all(part.cat.categories.dtype.kind in "iuf" and not part.cat.ordered for part in declared)
        if are_numbers and any(part.dtype.kind in "iuf" and part.nunique() > FEW_LEVELS for part in parts):
            return CellReader("values")
        return None
    if not any(map(_holds_strings, parts)):
        return None
    if all(_are_plain_decimals(part) for part in parts):
        read_as["numbers"].append(label)
        return CellReader("decimals")
    spelt = [_levels(part.iloc[:: len(part) // _MOST_JUDGED + 1]) for part in parts]
    cells = [levels.take(codes).pipe(lambda cells: cells[~is_marker(cells)]) for codes, levels in spelt]
    pooled = pd.concat(cells, ignore_index=True)
    levels = pooled.drop_duplicates()
    for kind, pattern in PATTERNS.items():
        fits = matching(levels, pattern)
        # One word, such as "unknown", may fill most rows, so the share of the levels counts too.
        fitting = [side.isin(levels[fits]) for side in cells if len(side)]
        shares = [
            max(own.mean(), own[~side.duplicated()].mean())
            for own, side in zip(fitting, filter(len, cells), strict=True)
        ]
        if not shares or max(shares) <= 0.5:
            continue
        is_few = len(levels) <= FEW_LEVELS and 2 * len(levels) <= len(pooled)
        reader = None if (is_few and not fits.all()) or min(shares) <= 0.5 else _reader_of(kind, levels[fits])
        if reader is not None:
            odd = pd.concat([part[reader(part).isna().to_numpy()].astype(object) for part in parts])
            if len(odd):
                note(f"The text in column {label!r} was read as {kind}, and {odd_cells(len(odd), odd.iloc[0])}.")
            else:
                read_as[kind].append(label)
            return reader
        if kind == "numbers" and min(shares) > 0 and len(levels) <= FEW_LEVELS:
            note(f"Column {label!r} mixes a few numbers with codes or units, and was read as categories.")
        # A file of digits alone reads as numbers, and one with a "3+" as text.
        return CellReader("text") if min(shares) > 0 and not all(map(_holds_strings, parts)) else None
    return None


def _reader_of(kind: str, levels: pd.Series) -> CellReader | None:
    """Return None for what only looks like this kind: codes, mixed units, and a few dates that have two readings."""
    if kind == "numbers":
        if len(units_of(levels)) > 1 or matching(levels, "0[0-9]+").any():
            return None
        return CellReader(kind, proven_mark(digits_of(levels)) or ".")
    if kind == "durations":
        return CellReader(kind)
    dayfirst, zoned = proven_dayfirst(levels), matching(levels, ZONED_TIME)
    if zoned.any() != zoned.all():
        return None
    if dayfirst is None and matching(levels, YEAR_LAST_DATE).any():
        if len(levels) <= FEW_LEVELS:
            return None
        # Many dates with no day above 12 are times within a few days, which the right reading keeps together.
        spans = [dates.max() - dates.min() for dates in (parse_dates(levels, first) for first in (False, True))]
        dayfirst = bool(spans[1] < spans[0])
    return CellReader(kind, dayfirst=bool(dayfirst), zoned=bool(zoned.any()))


def _are_plain_decimals(cells: pd.Series) -> bool:
    """This is the usual case, and is many times quicker to read."""
    return cells.dtype.kind == "f" or all(isinstance(cell, str) and _DECIMAL.fullmatch(cell) for cell in cells.tolist())


def _plain_decimals(cells: pd.Series) -> pd.Series:
    try:
        return (
            pd.Series(cells.to_numpy(object, na_value=np.nan).astype(np.float64)) if cells.dtype.kind != "f" else cells
        )
    except ValueError:  # These are new rows, which may hold anything.
        return _read(partial(_numbers, "."), cells)


def odd_cells(count: int, example: object) -> str:
    shown = repr(str(example)[:40])
    return f"its cell {shown} counts as missing" if count == 1 else f"{count:,} cells such as {shown} count as missing"


def _holds_strings(cells: pd.Series) -> bool:
    if cells.dtype.kind in "biufcmM" or str(cells.dtype).startswith("dictionary"):
        return False
    values = cells.to_numpy(dtype=object)
    inferred = pd.api.types.infer_dtype(values)
    if not inferred.startswith("mixed"):
        return inferred == "string"
    return any(isinstance(value, str) for value in values) and all(map(pd.api.types.is_hashable, values))


def _levels(cells: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return each cell's level, which is -1 if it is missing, and the levels as tidy text. 1.0 is written "1"."""
    codes, values = pd.factorize(cells.to_numpy(dtype=object))
    texts = [str(value).removesuffix(".0") if isinstance(value, float) else tidy(str(value)) for value in values]
    return codes, pd.Series(texts, dtype="string")


def _read(parse: Callable[[pd.Series], pd.Series], cells: pd.Series) -> pd.Series:
    """Parse each distinct cell once. A column that has no text is left as it is."""
    if cells.dtype.kind in "biufmM":
        return cells
    codes, levels = _levels(cells)
    return parse(levels).reindex(codes)


def _as_text(cells: pd.Series) -> pd.Series:
    codes, levels = _levels(cells)
    return levels.reindex(codes)


def _without_categories(cells: pd.Series) -> pd.Series:
    return pd.Series(np.asarray(cells)) if isinstance(cells.dtype, pd.CategoricalDtype) else cells


def _numbers(mark: str, levels: pd.Series) -> pd.Series:
    levels = levels.str.replace("^[<>≤≥]=? ?", "", regex=True)  # A censored value counts as its bound.
    levels = levels[matching(levels, NUMBER)]
    levels = levels[matching(digits_of(levels), digits_pattern(mark))]
    return pd.Series(parse_numbers(levels, digits_of(levels), mark), levels.index)


def _dates(dayfirst: bool, zoned: bool, levels: pd.Series) -> pd.Series:
    dates = parse_dates(levels[matching(levels, DATE)], dayfirst)
    return dates if zoned else dates.dt.tz_localize(None)


def is_marker(cells: pd.Series) -> np.ndarray:
    """Mark the cells that stand for a missing value among numbers or dates."""
    return np.asarray(cells.str.lower().isin(MISSING | MISSING_UNLESS_TEXT), dtype=bool)


def digits_of(numbers: pd.Series) -> pd.Series:
    """Return the cells without their signs and units."""
    return numbers.str.strip("+-()").str.replace(_AFFIXES, "", regex=True)


def units_of(numbers: pd.Series) -> set[str]:
    shapes = numbers.str.strip("+-()").str.replace("[0-9]+", "0", regex=True).unique()
    return {affix[0].strip(" +-") for shape in shapes if (affix := re.search(_AFFIXES, shape))}


def parse_durations(cells: pd.Series) -> pd.Series:
    """What is no duration becomes NaT."""
    cells = cells[matching(cells, DURATION)]
    text = cells.str.replace(r"^([0-9]+:[0-9]+)$", r"\1:00", regex=True)  # 1:30 is hours and minutes.
    text = text.str.replace(r",([0-9])", r".\1", regex=True)
    return pd.to_timedelta(text.to_numpy(dtype=object), errors="coerce").to_series(index=text.index)


def proven_mark(digits: pd.Series) -> str | None:
    """Return the decimal mark under which more of the cells are numbers, or None if all are under both."""
    with_point = matching(digits, digits_pattern(".")).sum()
    with_comma = matching(digits, digits_pattern(",")).sum()
    if with_point == with_comma == len(digits):
        return None
    return "." if with_point >= with_comma else ","


def parse_numbers(cells: pd.Series, digits: pd.Series, mark: str) -> np.ndarray:
    """Integers stay exact, as int64, as uint64, or beyond those as Python's own."""
    digits = digits.str.replace("[ ',]" if mark == "." else "[ '.]", "", regex=True).str.replace(",", ".")
    signs = np.where(matching(cells, r"[^0-9]*[-(].*|.*-"), -1, 1)  # Ledgers write (12) and 12- for -12.
    if not matching(digits, "[0-9]{1,40}").all():
        return digits.str.replace("[dD]", "e", regex=True).to_numpy(dtype=object).astype(np.float64) * signs
    return pd.Series([int(cell) * sign for cell, sign in zip(digits.tolist(), signs.tolist(), strict=True)]).to_numpy()


def proven_dayfirst(cells: pd.Series) -> bool | None:
    """A number above twelve must be the day. Failing that, dots decide, since no country writes month.day.year."""
    cells = cells[matching(cells, YEAR_LAST_DATE)]
    above_twelve = "(?:1[3-9]|[23][0-9])[-/.].*"
    day_first = matching(cells, above_twelve).sum()
    month_first = matching(cells, f"[0-9]+[-/.]{above_twelve}").sum()
    if day_first or month_first:
        return bool(day_first >= month_first)
    return True if matching(cells, r"[0-9]+\..*").any() else None


def parse_dates(cells: pd.Series, dayfirst: bool) -> pd.Series:
    """Return times in UTC, which is assumed for those without a zone. What is no real date becomes NaT."""
    text = cells.str.replace(_DATE_PARTS, r"\3-\2-\1" if dayfirst else r"\3-\1-\2", regex=True)
    has_short_year = matching(cells, YEAR_LAST_DATE) & matching(text, "[0-9]{2}-.*")
    text = text.mask(has_short_year, ("19" + text).where(text >= "69", "20" + text))  # POSIX has the same rule.
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    # The slow, lenient parser would swap day and month to rescue a date whose month is impossible.
    has_bad_month = matching(text, YEAR_FIRST_DATE) & ~matching(text, "[0-9]{4}.(?:0?[1-9]|1[0-2])[-/.].*")
    to_retry = dates.isna() & ~has_bad_month
    if to_retry.any():
        retried = pd.to_datetime(text[to_retry], format="mixed", errors="coerce", utc=True)
        dates = pd.concat([dates[~to_retry].dt.as_unit("us"), retried.dt.as_unit("us")]).reindex(cells.index)
    return dates
