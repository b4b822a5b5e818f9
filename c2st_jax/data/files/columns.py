"""One column of one file: what it holds, and its values once the conventions are chosen."""

from functools import cached_property

import numpy as np
import pandas as pd

from c2st_jax.data import cells as patterns
from c2st_jax.data.cells import MISSING, MISSING_UNLESS_TEXT, digits_pattern, matching, tidy
from c2st_jax.data.files import spellings
from c2st_jax.data.files.names import argument
from c2st_jax.data.files.options import ReadOptions
from c2st_jax.data.files.table import RawTable
from c2st_jax.data.tables import listing

Convention = str | bool | None  # a decimal mark, or whether the day comes first

_PATTERNS = {"numbers": patterns.NUMBER, "dates": patterns.DATE, "durations": patterns.DURATION}
_KIND_OF_DTYPE = {"b": "booleans", **dict.fromkeys("iuf", "numbers"), "M": "dates", "m": "durations"}
_MEASUREMENT, _MANY_LEVELS = r"[^0-9]{0,12}[0-9]+[.,][0-9]+[^0-9]{0,12}", 10
_MOST_HEADER_ROWS, _GRADE = 5, "[0-9]{1,2}(?:[.,][0-9])?-?"


class Column:
    """Unless it is `typed` already, all work is done on its distinct cells, the levels."""

    def __init__(self, table: RawTable, name: str, options: ReadOptions, as_categories: bool) -> None:
        self.path, self.name, self._table, self._options = table.path, name, table, options
        cells, self.as_categories = table.columns[name], as_categories
        if as_categories:  # whole numbers gain ".0" beside holes, so one file may have it and the other not
            cells = pd.Series(cells).astype("string").str.replace(r"^(-?[0-9]+)\.0\s*$", r"\1", regex=True)
            cells = cells.fillna("").to_numpy(object)
        self.typed = cells.reset_index(drop=True) if isinstance(cells, pd.Series) else None
        quick = self.typed is None and not as_categories and options.decimal_mark != ","
        if quick and (plain := spellings.plain_numbers(cells)) is not None:
            self.typed, self.shows = pd.Series(plain), "." if plain.dtype.kind == "f" else None
        if self.typed is None:
            self._codes, distinct = pd.factorize(cells)
            self._count, levels = len(distinct), pd.Series([*map(tidy, distinct)], dtype="string")
            self._words = levels[
                ~(levels.str.lower().isin(MISSING) | levels.isin(["None", *(options.na_values or ())]))
            ]
            self.levels = self._words[~self._words.str.lower().isin(MISSING_UNLESS_TEXT)]

    @cached_property
    def kind(self) -> str | None:
        """What most cells hold, or None if that is nothing that needs reading."""
        if self.typed is not None:
            return None if self.typed.isna().all() else _KIND_OF_DTYPE.get(self.typed.dtype.kind)
        if self.as_categories or self.levels.empty:
            return None
        counts = np.bincount(self._codes)[self.levels.index]
        for kind, pattern in _PATTERNS.items():
            if (fits := matching(self.levels, pattern)).mean() > 0.5 or 2 * counts[fits].sum() >= counts.sum():
                self._strays = self.levels[~fits]
                return kind
        return "booleans" if matching(self.levels, "(?i:true|false)").all() else "text"

    @cached_property
    def shows(self) -> Convention:
        """The convention that the cells themselves prove."""
        if self.typed is not None or self.kind not in ("numbers", "dates") or len(self._strays):
            return None
        return spellings.proven_mark(self._digits) if self.kind == "numbers" else spellings.proven_dayfirst(self.levels)

    @cached_property
    def units(self) -> set[str]:
        return spellings.units_of(self.levels) if self.typed is None and self.kind == "numbers" else set()

    @cached_property
    def _digits(self) -> pd.Series:
        return spellings.digits_of(self.levels)

    @property
    def example(self) -> str:
        return str((self.levels if self.typed is None else self.typed.dropna()).iloc[0])[:40]

    def _refuse(self, levels: pd.Series, cause: str, fix: str) -> None:
        """If there are any such levels. `cause` has {} for the first."""
        if len(levels):
            row = int(np.argmax(self._codes == levels.index[0])) + 1
            cause = cause.replace("{}", f"{levels.iloc[0][:40]!r} in data row {row}")
            text = f"--text {argument(self.name)} to read the column as categories"
            raise ValueError(f"{self.path}: column {self.name!r} {cause}; {fix}, or pass {text}")

    def check(self) -> None:
        """Numbers or dates among other text would be lost as categories."""
        if self.typed is None and self.kind in _PATTERNS and len(strays := self._strays):
            fix = f"correct it, pass --na {argument(strays.iloc[0])} if it marks a missing value"
            if np.argmax(self._codes == strays.index[0]) < _MOST_HEADER_ROWS:
                fix += " or --skip-rows if the table has several rows of names"
            self._refuse(strays, f"holds mostly {self.kind} but has {{}}", fix)
        if (
            self.typed is None
            and not self._options.decimal_mark
            and self.kind == "numbers"
            and matching(self.levels, _GRADE).all()
        ):
            cause = "has {}, which may be a grade or a ledger's negative number"
            self._refuse(self.levels[matching(self.levels, ".*-")], cause, "pass --decimal . if it is a number")
        if self.kind == "text" and len(self.levels) > _MANY_LEVELS and matching(self.levels, _MEASUREMENT).mean() > 0.5:
            self._refuse(self.levels, "mixes numbers with text, as {}", "remove the text")

    def _spread(self, values: pd.Series) -> pd.Series:
        """From one value for each level to one for each row."""
        return values.reindex(range(self._count)).take(self._codes)

    def values(self, convention: Convention, beside_text: bool) -> pd.Series:
        if self.typed is not None or self.kind == "numbers":
            values = self._numbers(convention) if self.typed is None else self.typed
            if values.dtype.kind in "iuf" and (marked := values.isin(self._options.na_numbers)).any():
                return (values if values.dtype.kind == "f" else values.convert_dtypes()).mask(marked)
            return values
        if self.as_categories or beside_text or self.kind == "text":
            return self._spread(self._words).astype("category" if self.as_categories else "string")
        if self.kind == "booleans":
            values = self._spread((self.levels.str.lower() == "true").astype("boolean"))
            return values if values.hasnans else values.astype(bool)
        if self.kind is None:
            return pd.Series(np.full(len(self._codes), np.nan))
        times = self._dates(convention) if self.kind == "dates" else spellings.parse_durations(self.levels)
        flags = ", pass --day-first or --month-first" * (self.kind == "dates")
        self._refuse(self.levels[times.isna()], f"has {{}}, which is no valid {self.kind[:-1]}", f"correct it{flags}")
        return self._spread(times)

    def _numbers(self, mark: Convention) -> pd.Series:
        levels, digits = self.levels, self._digits
        if len(self.units) > 1:
            self._refuse(levels, f"mixes the units {listing(sorted(self.units))}", "use one")
        if mark is None:
            doubtful, mark = levels[matching(digits, ".*[.,].*" if self._table.points_may_group else ".*,.*")], "."
            cause = "has {}, which may hold a decimal mark or a thousands separator"
            self._refuse(doubtful, cause, "pass --decimal . or --decimal ,")
        cause = f"has {{}}, which is no number with the decimal mark {mark!r}"
        self._refuse(levels[~matching(digits, digits_pattern(str(mark)))], cause, "correct it, set --decimal")
        parsed = spellings.parse_numbers(levels, digits, str(mark))
        values = pd.Series(parsed, levels.index, parsed.dtype)
        is_wide = parsed.dtype.kind in "iu" and np.abs(parsed.astype(float)).max() >= 2**53
        return self._spread(values.convert_dtypes() if is_wide and len(values) < self._count else values)

    def _dates(self, dayfirst: Convention) -> pd.Series:
        if (zoned := spellings.has_zone(self.levels)).any():
            self._refuse(self.levels[~zoned], "has times with a zone, but {} has none", "write them all in one way")
        dates = spellings.parse_dates(self.levels, bool(dayfirst))
        if dayfirst is None:
            doubtful = dates.notna() & matching(self.levels, patterns.YEAR_LAST_DATE) & (dates.dt.day != dates.dt.month)
            cause = "has {}, which may start with the day or the month"
            self._refuse(self.levels[doubtful], cause, "pass --day-first or --month-first")
        return dates
