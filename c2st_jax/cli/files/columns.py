"""Turn the cells of one or two files into numbers, dates, durations, booleans and categories.

A cell such as 1,234 or 01/02/2024 has two readings, and a convention chooses between them: the decimal mark, or whether
the day comes first. Two files are typed together, because two readings of one column would fake a difference.
"""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd

from c2st_jax.cli.files.layout import RawTable
from c2st_jax.cli.files.options import ColumnChooser, ReadOptions, find_column, quoted, used_columns
from c2st_jax.core.notes import note
from c2st_jax.data.cells import (
    CURRENCY,
    FEW_LEVELS,
    MISSING,
    MISSING_UNLESS_TEXT,
    PATTERNS,
    YEAR_LAST_DATE,
    ZONED_TIME,
    digits_of,
    digits_pattern,
    matching,
    odd_cells,
    parse_dates,
    parse_durations,
    parse_numbers,
    proven_dayfirst,
    proven_mark,
    tidy,
    units_of,
)
from c2st_jax.data.tables import listing

Convention: TypeAlias = str | bool | None
FileColumn: TypeAlias = "TypedColumn | TextColumn"

_KIND_OF_DTYPE = {"b": "booleans", "i": "numbers", "u": "numbers", "f": "numbers", "M": "dates", "m": "durations"}

_SURE_DECIMAL_POINT = re.compile(r"(?m)^[+-]?(?![1-9][0-9]{0,2}\.[0-9]{3} *$)[0-9]*\.")
_GRADE = "[0-9]{1,2}(?:[.,][0-9])?-?"
_NUMBER_AMID_TEXT = r"[^0-9]{0,12}[0-9]+[.,][0-9]+[^0-9]{0,12}"

_MANY_LEVELS = 10
_MOST_HEADER_ROWS = 5
_MOST_STRAYS = 0.1  # of the rows


def type_tables(
    tables: list[RawTable], options: ReadOptions, choose: ColumnChooser, labels: Sequence[str] = ()
) -> list[pd.DataFrame]:
    """Return a frame for each of one or two tables. Columns that are not chosen stay as they were written.

    So do those that hold `labels`, since version 1.10 is not version 1.1.
    """
    names = list(dict.fromkeys(name for table in tables for name in table.columns))
    labelling = used_columns(list(labels), None)(names)
    used = set(choose(names)) - set(labelling)
    try:
        categorical = {find_column(names, name) for name in options.text_columns or ()}
    except ValueError as error:
        raise ValueError(f"{tables[0].path}: --text: {error}") from None
    # What only one file declares as categories is read so in both. Where both do, the categories keep their order.
    declared = [{name for name, cells in table.columns.items() if str(cells.dtype) == "category"} for table in tables]
    categorical |= declared[0] ^ declared[-1]
    files = [{name: _column(table, name, options, name in categorical) for name in table.columns} for table in tables]

    @functools.cache
    def proven_in(file: int, kind: str, among_used: bool) -> set[Convention]:
        columns = [column for name, column in files[file].items() if (name in used) == among_used]
        return {column.proven_convention for column in columns if column.kind == kind}

    def clues(column: TextColumn, file: int, twin: FileColumn, other_file: int) -> Iterator[set[Convention]]:
        """Yield the conventions that each source of evidence proves, the strongest source first."""
        yield {options.decimal_mark if column.kind == "numbers" else options.dayfirst}
        yield {column.proven_convention}
        yield proven_in(file, column.kind, among_used=True)
        yield {twin.proven_convention}
        yield proven_in(other_file, column.kind, among_used=True)
        yield proven_in(file, column.kind, among_used=False)
        yield proven_in(other_file, column.kind, among_used=False)

    def read(file: int, name: str) -> pd.Series:
        if name in labelling:
            return _as_typed(tables[file], name, options, drops_point=len(tables) > 1)
        if name not in used:
            return pd.Series(tables[file].columns[name])
        other_file = len(files) - 1 - file  # A lone file is its own other.
        column = files[file][name]
        twin = files[other_file].get(name, column)
        _check_pair(column, twin)
        if isinstance(column, TypedColumn):
            return _without_markers(column.values, options)
        candidates = (clue - {None} for clue in clues(column, file, twin, other_file))
        convention = next((proven.pop() for proven in candidates if len(proven) == 1), None)
        return column.parse(convention, beside_text=twin.kind == "text")

    return [
        pd.DataFrame({name: read(file, name).array for name in table.columns}, index=table.row_labels)
        for file, table in enumerate(tables)
    ]


def _column(table: RawTable, name: str, options: ReadOptions, as_categories: bool) -> FileColumn:
    cells = table.columns[name]
    if as_categories:
        # Whole numbers gain ".0" beside missing values, so one file may have it and the other not.
        text = pd.Series(cells).astype("string").str.replace(r"^(-?[0-9]+)\.0\s*$", r"\1", regex=True)
        return TextColumn(table, name, text.fillna("").to_numpy(object), options, as_categories=True)
    if isinstance(cells, pd.Series):
        return TypedColumn(table.path, name, cells.reset_index(drop=True))
    if options.decimal_mark != "," and (numbers := _plain_numbers(cells)) is not None:
        return TypedColumn(table.path, name, pd.Series(numbers), "." if numbers.dtype.kind == "f" else None)
    return TextColumn(table, name, cells, options, as_categories=False)


def _as_typed(table: RawTable, name: str, options: ReadOptions, drops_point: bool) -> pd.Series:
    """Return labels as text. To match those of another file, whole numbers lose ".0", and typed ones become text."""
    cells = table.columns[name]
    if isinstance(cells, pd.Series) and not drops_point:
        return cells
    column = (
        _column(table, name, options, as_categories=True)
        if drops_point
        else TextColumn(table, name, cells, options, True)
    )
    assert isinstance(column, TextColumn)
    return column.parse(None, beside_text=True).astype("string")


def _check_pair(a: FileColumn, b: FileColumn) -> None:
    """Refuse a column that is faulty in either file, or whose kind or unit differs between them."""
    text_columns = [column for column in (a, b) if isinstance(column, TextColumn)]
    for column in text_columns:
        column.check()
    kinds = {a.kind, b.kind}
    are_compatible = kinds == {"booleans", "numbers"} or (kinds == {"booleans", "text"} and len(text_columns) == 2)
    # A column of codes such as 1, 2 and 3+ may hold only digits in one of the files.
    are_compatible |= kinds == {"numbers", "text"} and any(column.are_codes for column in text_columns)
    if len(kinds - {None}) > 1 and not are_compatible:
        raise ValueError(
            f"column {a.name!r} holds {a.kind} in {a.path} ({_example(a)!r}) but {b.kind} in {b.path} "
            f"({_example(b)!r}); write it in one way, or pass --na or --text {quoted(a.name)}"
        )
    # A spreadsheet adds a currency sign without changing the number, which is not so for a percentage.
    only_currency = not (a.units and b.units) and all(re.fullmatch(CURRENCY, unit) for unit in a.units | b.units)
    if kinds == {"numbers"} and a.units != b.units and not only_currency:
        raise ValueError(
            f"column {a.name!r} has the unit {listing(sorted(a.units)) or 'none'} in {a.path} but "
            f"{listing(sorted(b.units)) or 'none'} in {b.path}; write it in one way"
        )


def _example(column: FileColumn) -> str:
    cells = column.levels if isinstance(column, TextColumn) else column.values.dropna()
    return str(cells.iloc[0])[:40]


class TypedColumn:
    """A column whose values are known, because its file records types or because it holds only plain numbers."""

    def __init__(self, path: str, name: str, values: pd.Series, proven_convention: Convention = None) -> None:
        self.path = path
        self.name = name
        self.values = values
        self.proven_convention = proven_convention
        self.kind = None if values.isna().all() else _KIND_OF_DTYPE.get(values.dtype.kind)
        self.units: set[str] = set()


class TextColumn:
    """A column of strings. All work is done on its `levels`, which are the distinct cells that are not missing."""

    def __init__(self, table: RawTable, name: str, cells: np.ndarray, options: ReadOptions, as_categories: bool):
        self.path = table.path
        self.name = name
        self._points_may_group = table.points_may_group
        self._options = options
        self._as_categories = as_categories
        self.are_codes = False
        self._stray_count = 0
        self._codes, self._distinct = pd.factorize(cells)
        tidied = pd.Series([tidy(cell) for cell in self._distinct], dtype="string")
        is_missing = tidied.str.lower().isin(MISSING) | tidied.isin(["None", *(options.na_values or ())])
        self._levels_as_text = tidied[~is_missing]  # Among words, "none" and "missing" are ordinary levels.
        self.levels = self._levels_as_text[~self._levels_as_text.str.lower().isin(MISSING_UNLESS_TEXT)]

    @functools.cached_property
    def kind(self) -> str | None:
        """What most levels or most cells hold, or None if there is nothing to parse.

        A few `_strays` among such values leave the `levels`, and so count as missing.
        """
        if self._as_categories or self.levels.empty:
            return None
        counts = np.bincount(self._codes)[self.levels.index]
        for kind, pattern in PATTERNS.items():
            fits = matching(self.levels, pattern)
            if fits.mean() > 0.5 or 2 * counts[fits].sum() >= counts.sum():
                is_few = len(counts) <= FEW_LEVELS and 2 * len(counts) <= counts.sum()
                is_mixed = (
                    not (fits.all() or self._are_first(self.levels[~fits])) or len(units_of(self.levels[fits])) > 1
                )
                if kind == "numbers" and is_few and is_mixed:
                    self.are_codes = True
                    return "text"
                self._strays, self.levels = self.levels[~fits], self.levels[fits]
                self._stray_count = int(counts[~fits].sum())
                return kind
        return "booleans" if matching(self.levels, "(?i:true|false)").all() else "text"

    @functools.cached_property
    def proven_convention(self) -> Convention:
        if self.kind not in ("numbers", "dates"):
            return None
        return proven_mark(self._digits) if self.kind == "numbers" else proven_dayfirst(self.levels)

    @functools.cached_property
    def units(self) -> set[str]:
        return units_of(self.levels) if self.kind == "numbers" else set()

    @functools.cached_property
    def _digits(self) -> pd.Series:
        return digits_of(self.levels)

    def check(self) -> None:
        """Refuse numbers or dates that are mixed with much other text, or with what may be more rows of names."""
        if self.kind in PATTERNS and self._stray_count:
            may_be_names = self._are_first(self._strays)
            if may_be_names or self._stray_count > _MOST_STRAYS * len(self._codes):
                fix = f"correct it, pass --na {quoted(self._strays.iloc[0])} if it marks a missing value"
                fix += " or --skip-rows if the table has several rows of names" * may_be_names
                self._refuse_any(self._strays, f"holds mostly {self.kind} but has {{}}", fix)
            odd = odd_cells(self._stray_count, self._strays.iloc[0])
            note(f"In {self.path}, column {self.name!r} holds {self.kind}, and {odd}.")
        if self.are_codes:
            return
        levels = self.levels
        if self.kind == "numbers" and not self._options.decimal_mark and matching(levels, _GRADE).all():
            cause = "has {}, which may be a grade or a ledger's negative number"
            self._refuse_any(levels[matching(levels, ".*-")], cause, "pass --decimal . if it is a number")
        if self.kind == "text" and len(levels) > _MANY_LEVELS and matching(levels, _NUMBER_AMID_TEXT).mean() > 0.5:
            self._refuse_any(levels, "mixes numbers with text, as {}", "remove the text")

    def parse(self, convention: Convention, beside_text: bool) -> pd.Series:
        """Return a value for each row. `beside_text` says that the other file's column holds words."""
        if self.kind == "numbers":
            return _without_markers(self._numbers(convention), self._options)
        if self._as_categories or beside_text or self.kind == "text":
            return self._by_row(self._levels_as_text).astype("category" if self._as_categories else "string")
        if self.kind == "booleans":
            values = self._by_row((self.levels.str.lower() == "true").astype("boolean"))
            return values if values.hasnans else values.astype(bool)
        if self.kind == "dates":
            return self._dates(convention)
        if self.kind == "durations":
            return self._durations()
        return pd.Series(np.full(len(self._codes), np.nan))

    def _numbers(self, convention: Convention) -> pd.Series:
        levels = self.levels
        if len(self.units) > 1:
            self._refuse_any(levels, f"mixes the units {listing(sorted(self.units))}", "use one")
        if convention is None:
            doubtful = matching(self._digits, ".*[.,].*" if self._points_may_group else ".*,.*")
            cause = "has {}, which may hold a decimal mark or a thousands separator"
            self._refuse_any(levels[doubtful], cause, "pass --decimal . or --decimal ,")
        mark = str(convention or ".")
        cause = f"has {{}}, which is no number with the decimal mark {mark!r}"
        self._refuse_any(levels[~matching(self._digits, digits_pattern(mark))], cause, "correct it, set --decimal")
        numbers = parse_numbers(levels, self._digits, mark)
        values = pd.Series(numbers, levels.index, numbers.dtype)
        # Missing values turn plain integers into floats, which would round the wide ones.
        is_wide = numbers.dtype.kind in "iu" and np.abs(numbers.astype(float)).max() >= 2**53
        return self._by_row(values.convert_dtypes() if is_wide and len(levels) < len(self._distinct) else values)

    def _dates(self, dayfirst: Convention) -> pd.Series:
        levels = self.levels
        zoned = matching(levels, ZONED_TIME)
        if zoned.any():
            self._refuse_any(levels[~zoned], "has times with a zone, but {} has none", "write them all in one way")
        dates = parse_dates(levels, bool(dayfirst))
        fix = "pass --day-first or --month-first"
        if dayfirst is None:
            doubtful = dates.notna() & matching(levels, YEAR_LAST_DATE) & (dates.dt.day != dates.dt.month)
            self._refuse_any(levels[doubtful], "has {}, which may start with the day or the month", fix)
        self._refuse_any(levels[dates.isna()], "has {}, which is no valid date", f"correct it, {fix}")
        return self._by_row(dates if zoned.any() else dates.dt.tz_localize(None))

    def _durations(self) -> pd.Series:
        durations = parse_durations(self.levels)
        self._refuse_any(self.levels[durations.isna()], "has {}, which is no valid duration", "correct it")
        return self._by_row(durations)

    def _by_row(self, by_level: pd.Series) -> pd.Series:
        return by_level.reindex(range(len(self._distinct))).take(self._codes)

    def _are_first(self, levels: pd.Series) -> bool:
        """Return whether these levels are in the first few rows and nowhere else, as more rows of names would be."""
        rows = np.flatnonzero(np.isin(self._codes, levels.index))
        return bool(rows[-1] == len(rows) - 1 < _MOST_HEADER_ROWS)

    def _first_row(self, levels: pd.Series) -> int:
        """Return the number, from 1, of the first row that holds one of these levels."""
        return int(np.argmax(self._codes == levels.index[0])) + 1

    def _refuse_any(self, levels: pd.Series, cause: str, fix: str) -> None:
        """Raise if there are any such levels. The first takes the place of {} in `cause`."""
        if len(levels):
            cause = cause.replace("{}", f"{levels.iloc[0][:40]!r} in data row {self._first_row(levels)}")
            other_fix = f"pass --text {quoted(self.name)} to read the column as categories"
            raise ValueError(f"{self.path}: column {self.name!r} {cause}; {fix}, or {other_fix}")


def _without_markers(values: pd.Series, options: ReadOptions) -> pd.Series:
    """Turn markers such as -999 into missing values. Integers stay integers."""
    if values.dtype.kind in "iuf" and (is_marker := values.isin(options.na_numbers)).any():
        return (values if values.dtype.kind == "f" else values.convert_dtypes()).mask(is_marker)
    return values


def _plain_numbers(cells: np.ndarray) -> np.ndarray | None:
    """Read most columns quickly: those of integers, and those of floats whose point cannot be a thousands separator."""
    text = "\n".join(cells)
    other_characters = text.encode(errors="replace").translate(None, delete=b"0123456789+-.eE \n")
    if not other_characters:
        with contextlib.suppress(ValueError, OverflowError):
            if "." not in text:
                return cells.astype(np.int64)
            if _SURE_DECIMAL_POINT.search(text):
                return np.where(cells == "", np.nan, cells).astype(np.float64)
    return None
