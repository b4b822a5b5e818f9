"""One column of one file: what it holds, and its values once the conventions are chosen."""

from functools import cached_property

import numpy as np
import pandas as pd

from c2st_jax.data.files import dates
from c2st_jax.data.files.cells import BOOLEANS, DATE, DURATION, MISSING, MISSING_UNLESS_TEXT, NUMBER, tidy
from c2st_jax.data.files.names import argument, listing
from c2st_jax.data.files.numerals import Numerals, matching, split_numerals
from c2st_jax.data.files.options import ReadOptions

_PATTERNS = {"numbers": NUMBER, "dates": DATE, "durations": DURATION, "booleans": "(?i:true|false)"}
_MEASUREMENT = r"[^0-9]{0,12}[0-9]+[.,][0-9]+[^0-9]{0,12}"
_MANY_LEVELS = 10
_KIND_OF_DTYPE = {
    "b": "booleans",
    "i": "numbers",
    "u": "numbers",
    "f": "numbers",
    "M": "dates",
    "m": "durations",
}


class TypedColumn:
    """A column that its file, or the fast parser, has already typed."""

    def __init__(self, path: str, values: pd.Series, options: ReadOptions) -> None:
        self.path, self.name = path, str(values.name)
        markers = options.na_numbers
        if markers and values.dtype.kind in "iuf" and (marked := values.isin(markers)).any():
            values = (values if values.dtype.kind == "f" else values.convert_dtypes()).mask(marked)
        self.values = values

    @property
    def kind(self) -> str | None:
        return None if self.values.isna().all() else _KIND_OF_DTYPE.get(self.values.dtype.kind)

    @property
    def example(self) -> str:
        return str(self.values.dropna().iloc[0])


class TextColumn:
    """A column of cells. All work is done on its distinct cells, the levels."""

    def __init__(self, path: str, cells: pd.Series, options: ReadOptions) -> None:
        self.path, self.name, self._index, self._options = path, str(cells.name), cells.index, options
        self._codes, distinct = pd.factorize(cells.fillna(""))
        levels = pd.Series(distinct, dtype="string").str.strip()
        if not matching(levels, "[ -~]*").all():
            levels = pd.Series([tidy(level) for level in levels.tolist()], dtype="string")
        lower = levels.str.lower()
        present = ~(lower.isin(MISSING) | levels.isin(["None", *(options.na_values or ())]))
        self._level_count = len(levels)
        self._words = levels[present]
        self.levels = levels[present & ~lower.isin(MISSING_UNLESS_TEXT)]

    def problem(self, cause: str, fix: str) -> ValueError:
        return ValueError(f"{self.path}: column {self.name!r} {cause}; {fix}")

    @property
    def text_flag(self) -> str:
        return f"--text {argument(self.name)} to read the column as categories"

    @property
    def example(self) -> str:
        return self.levels.iloc[0]

    def _locate(self, levels: pd.Series) -> str:
        row = int(np.argmax(self._codes == levels.index[0])) + 1
        return f"{levels.iloc[0][:40]!r} in data row {row}"

    @cached_property
    def kind(self) -> str | None:
        """What most cells hold. A column of numbers or dates with some other text is refused."""
        if self.levels.empty:
            return None
        counts = np.bincount(self._codes)[self.levels.index]
        for kind, pattern in _PATTERNS.items():
            fits = matching(self.levels, pattern)
            if fits.all():
                return kind
            most_rows = 2 * counts[fits].sum() >= counts.sum()
            if kind != "booleans" and (most_rows or fits.mean() > 0.5):
                raise self.problem(
                    f"holds mostly {kind} but has {self._locate(self.levels[~fits])}",
                    f"correct it, pass --na {argument(self.levels[~fits].iloc[0])} if it marks a "
                    f"missing value, or pass {self.text_flag}",
                )
        if len(self.levels) > _MANY_LEVELS and matching(self.levels, _MEASUREMENT).mean() > 0.5:
            raise self.problem(
                f"mixes numbers with text, as {self._locate(self.levels)}",
                f"remove the text, or pass {self.text_flag}",
            )
        return "text"

    @cached_property
    def numerals(self) -> Numerals:
        return split_numerals(self.levels)

    def _spread(self, values: pd.Series) -> pd.Series:
        """From one value for each level to one for each row."""
        by_level = values.reindex(range(self._level_count))
        return by_level.take(self._codes).set_axis(self._index).rename(self.name)

    def as_text(self) -> pd.Series:
        return self._spread(self._words)

    def as_missing(self) -> pd.Series:
        return pd.Series(np.nan, index=self._index, name=self.name)

    def as_booleans(self) -> pd.Series:
        values = self._spread(self.levels.str.lower().map(BOOLEANS).astype("boolean"))
        return values if values.hasnans else values.astype(bool)

    def as_numbers(self, mark: str) -> pd.Series:
        if len(units := self.numerals.units) > 1:
            raise self.problem(f"mixes the units {listing(sorted(units))}", f"use one, or pass {self.text_flag}")
        if not (fits := self.numerals.fits[mark]).all():
            raise self.problem(
                f"has {self._locate(self.levels[~fits])}, which is no number with the decimal mark {mark!r}",
                "write its numbers in one way, or set --decimal and --thousands",
            )
        parsed = self.numerals.parse(mark)
        values = pd.Series(parsed, index=self.levels.index, dtype=parsed.dtype)
        has_holes = len(values) < self._level_count
        if has_holes and parsed.dtype.kind in "iu" and np.abs(parsed.astype(float)).max() >= 2**53:
            values = values.convert_dtypes()
        return TypedColumn(self.path, self._spread(values), self._options).values

    def as_dates(self, dayfirst: bool) -> pd.Series:
        zoned = dates.has_zone(self.levels)
        if zoned.any() and not zoned.all():
            cause = f"has times with a zone, but {self._locate(self.levels[~zoned])} has none"
            raise self.problem(cause, "write them all in one way")
        return self._checked(dates.parse_dates(self.levels, dayfirst), "date", "--day-first or --month-first, or ")

    def as_durations(self) -> pd.Series:
        return self._checked(dates.parse_durations(self.levels), "duration", "")

    def _checked(self, values: pd.Series, what: str, flags: str) -> pd.Series:
        if values.hasnans:
            cause = f"has {self._locate(self.levels[values.isna()])}, which is no valid {what}"
            raise self.problem(cause, f"correct it, or pass {flags}{self.text_flag}")
        return self._spread(values)
