"""Find the table in a text file or a sheet, among its titles, comments, units and totals.

`read_delimited` splits text into rows of cells. `find_layout` locates the header and the first data row among the first
rows, and `trim` drops what surrounds the data. The rules are heuristics, which the flags override. They rest on
`classify`, by which a cell is missing, a value (a number, date, duration or boolean) or a word.
"""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd

from c2st_jax.cli.files.options import WHITESPACE, ReadOptions, position_names
from c2st_jax.core.notes import note
from c2st_jax.data.cells import CURRENCY, INTEGER, Cell, classify
from c2st_jax.data.tables import listing, repeated

Row: TypeAlias = list[str]

HEAD_ROWS = 250  # The layout is decided from this many rows.
_MOST_TITLE_ROWS = 30
_SAMPLE_CELLS = 20_000

_ONE_COLUMN = "\x1f"  # Text does not contain this delimiter, so it leaves each line whole.
_DELIMITERS = ("\t", ";", "|", ",", WHITESPACE, _ONE_COLUMN)  # An earlier one wins a tie.
_COMMENT = re.compile(r"#+( |$)|```")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)
_PLAIN_WORD = f"(?!(?:{CURRENCY}|min|sec|deg|ppm|rpm|mol|bar|days|years|hours)$)(?:[A-Za-z][a-z]{{2,}}|[A-Z]{{3,}})"
_SAY_WHICH = "pass --header or --no-header, or --skip-rows if the table starts lower"


class RawTable(NamedTuple):
    """A column is an array of strings that is still to be typed, or a Series that its file has typed."""

    path: str
    columns: dict[str, np.ndarray | pd.Series]
    row_labels: pd.Index
    points_may_group: bool = False  # If so, 1.234 may mean 1234.

    def renamed(self, names: list[str]) -> Self:
        return self._replace(columns=dict(zip(names, self.columns.values(), strict=True)))


class NoRows(ValueError):
    """The file is sound, and holds no observation."""


class Layout(NamedTuple):
    width: int
    first_data_row: int
    header: Row | None
    has_units_row: bool = False


def read_delimited(path: str, text: str, options: ReadOptions) -> RawTable:
    skipped = options.skip_rows or 0
    lines = io.StringIO(text, newline=None).readlines()[skipped:]
    head = lines[:HEAD_ROWS]
    delimiter = options.delimiter
    if head and (excel_hint := re.fullmatch(r'"?sep=([ -~\t])"?\s*', head[0], re.IGNORECASE)):
        delimiter = delimiter or excel_hint[1]
        head[0] = "\n"
    try:
        delimiter = delimiter or _detect_delimiter(head, options)
        # The empty row at the end is where the data start if there is nothing below the header.
        starts, rows = zip(*_records(head, delimiter), (len(head), []), strict=True)
        layout = find_layout(list(rows), options)
        top = next(number for number, row in enumerate(rows) if not _is_blank(row))
        if top > 0 and options.header is not False and Cell.VALUE in map(classify, rows[top]):
            names = _commented_header(lines[starts[top] - 1], delimiter)
            if len(names) == layout.width:
                layout = Layout(layout.width, top, names)
        start = starts[layout.first_data_row]
        cells = _split_cells(lines[start:], delimiter, layout.width, skipped + start)
    except csv.Error as error:
        raise ValueError(f"the text is not a table ({error}); check its quotes and --delimiter") from None
    if layout.width == 1 and "\n\n" in "".join(lines[start:]).strip():
        note(f"The blank lines of {path} were skipped; write NA in them if they are missing values.")
    # Semicolons are the delimiter of the countries that write 1.234 for a thousand.
    return trim(path, cells, layout)._replace(points_may_group=delimiter == ";")


def _records(lines: list[str], delimiter: str, width: int = 0) -> Iterator[tuple[int, Row]]:
    """Yield each row after the index of its first line. A comment is an empty row, unless it has `width` fields."""
    start = 0

    def fills_a_row(line: str) -> bool:
        return delimiter != WHITESPACE and 1 < len(next(csv.reader([line], delimiter=delimiter))) == width

    def uncommented() -> Iterator[str]:
        for number, line in enumerate(lines):
            # A line that does not start a row lies within quotes, and is no comment.
            if number == start and _COMMENT.match(line) and not fills_a_row(line):
                line = "\n"
            yield line.replace("\t", " ").strip() + "\n" if delimiter == WHITESPACE else line

    reader = csv.reader(uncommented(), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        yield start, row
        start = reader.line_num


def _split_cells(lines: list[str], delimiter: str, width: int, lines_above: int) -> np.ndarray:
    """Return the strings as (rows, width). pandas' parser would pad a row that is cut short, where this refuses it."""
    cells = []
    # The blank line at the end is a row of its own, unless an open quote swallows it.
    for start, row in _records([*lines, "\n"], delimiter, width):
        if len(row) != width and not _is_blank(row[width:] if len(row) > width else row):
            raise ValueError(
                f"line {lines_above + start + 1} has {len(row)} {'field' if len(row) == 1 else 'fields'} but the table "
                f"has {width}; mend the line if it is cut or lacks quotes, or set --delimiter or --skip-rows"
            )
        if len(row) >= width and (width > 1 or lines[start].strip()):
            cells += row[:width]
    if start < len(lines):
        raise ValueError(f"a quote in line {lines_above + start + 1} is never closed; mend it, or copy the file again")
    return np.array(cells, object).reshape(-1, width)


def _commented_header(line: str, delimiter: str) -> Row:
    """Return the names that numpy.savetxt writes in a comment, or none if the line is anything else."""
    names = [name.strip() for _, row in _records([line.lstrip("# ")], delimiter) for name in row]
    return names if re.fullmatch("#[^:=]*", line) and Cell.VALUE not in map(classify, names) else []


def _detect_delimiter(lines: list[str], options: ReadOptions) -> str:
    """Return the delimiter that best gives rows of one length, and cells that read as values."""
    lines = [line for line in lines if line.strip() and (not _COMMENT.match(line) or line.count('"') % 2)]
    if lines:
        lines = lines[: max(40, _sample_size(width=len(lines[-1]) // 4))]
    is_quoted_or_aligned = 2 * sum(bool(re.search(r'" "|\S  +\S', line)) for line in lines) > len(lines)
    scores = {}
    another_splits_a_header = another_splits_every_row = False
    for delimiter in _DELIMITERS:
        try:
            rows = [row for _, row in _records(lines, delimiter) if not _is_blank(row)]
        except csv.Error:  # Under the wrong delimiter, a whole line or more is one overlong field.
            continue
        if not rows:
            continue
        width = _usual_width(rows)
        if (width == 1) != (delimiter == _ONE_COLUMN):
            continue
        regular = [row for row in rows if len(row) == width]
        kinds = [classify(cell, options.na_values) for row in (regular[1:] or regular)[-30:] for cell in row[:50]]
        share_of_values = kinds.count(Cell.VALUE) / max(1, len(kinds) - kinds.count(Cell.MISSING))
        if delimiter == _ONE_COLUMN and (share_of_values < 0.5 or another_splits_a_header):
            continue
        may_be_prose = len(regular) < len(rows) or (width < 4 and not is_quoted_or_aligned)
        if delimiter == WHITESPACE and share_of_values < 0.1 and may_be_prose:
            continue
        if delimiter == "," and width == 2 and _has_decimal_commas(lines, options):
            continue
        if delimiter == "," and another_splits_every_row and not re.search(r"\D,|,\D", "".join(lines)):
            continue  # Every comma lies within a number.
        scores[delimiter] = len(regular) / len(rows) + share_of_values
        another_splits_every_row |= len(regular) == len(rows)
        another_splits_a_header |= any(all(classify(cell) is Cell.WORD for cell in row) for row in regular[:3])
    return max(scores, key=scores.__getitem__, default=",")


def _has_decimal_commas(lines: list[str], options: ReadOptions) -> bool:
    """Decide whether lines such as 3,05 are one number each, and not two integers."""
    is_proven = options.decimal_mark == "," or any(re.match(r"-0,|-?[0-9]+,0[0-9]", line) for line in lines)
    return is_proven and all(re.fullmatch(r"-?[0-9.]+(,[0-9]+)?\s*", line) for line in lines)


def find_layout(rows: list[Row], options: ReadOptions) -> Layout:
    """Row numbers count from the start of `rows`, from which --skip-rows has already been taken."""
    filled = [number for number, row in enumerate(rows) if not _is_blank(row)]
    if not filled:
        raise ValueError("there are no data rows; check the export and --skip-rows")
    width = _usual_width([rows[number] for number in filled])
    filled = filled[: _sample_size(width)]
    kinds = {number: [classify(cell, options.na_values) for cell in rows[number]] for number in filled}
    # The lower half of the rows, which is clear of titles, shows which columns hold more values than words.
    columns = zip(*(kinds[number] for number in filled[len(filled) // 2 :] if len(rows[number]) == width), strict=True)
    value_columns = [i for i, column in enumerate(columns) if column.count(Cell.VALUE) > column.count(Cell.WORD)]
    if options.skip_rows is None:
        filled = filled[_count_titles(rows, filled, kinds, value_columns, width) :]

    first = rows[filled[0]]
    body = [rows[number] for number in filled[1:] if len(rows[number]) == width]
    if len(first) == width - 1 and body and Cell.VALUE not in kinds[filled[0]]:
        if not any(row[-1].strip() for row in body):  # Some programs end only their data rows with a delimiter.
            first = [*first, ""]
        elif len({row[0] for row in body}) == len(body) and not any("." in row[0] for row in body):
            first = ["", *first]  # R leaves out the name of the column of row labels.
    if _is_blank(first[width:]):
        first = first[:width]
    # A ragged first row is reported later, like any other.
    if len(first) != width or not _is_header(first, body, value_columns, options):
        return Layout(width, filled[0], None)
    header = [unicodedata.normalize("NFC", cell).strip() for cell in first]
    if len(filled) > 2 and _is_units_row(rows[filled[1]], kinds[filled[1]], value_columns):
        return Layout(width, filled[1] + 1, header, has_units_row=True)
    return Layout(width, filled[0] + 1, header)


def _count_titles(
    rows: list[Row], filled: list[int], kinds: dict[int, list[Cell]], value_columns: list[int], width: int
) -> int:
    """Return how many of the `filled` rows stand above the table."""

    def could_be_header(number: int) -> bool:
        if len(rows[number]) != width or Cell.VALUE in kinds[number]:
            return False
        return 2 * sum(kinds[number][column] is Cell.WORD for column in value_columns) > len(value_columns)

    def count_cells(number: int) -> int:
        return sum(bool(cell.strip()) for cell in rows[number])

    candidates = range(min(len(filled) - 1, _MOST_TITLE_ROWS))
    # Whatever stands above an empty row and a header is a title, even if it has the table's shape.
    for place in candidates[1:]:
        above = filled[place - 1]
        if Cell.WORD not in kinds[above] or (could_be_header(above) and count_cells(above) > 1):
            break
        if filled[place] > above + 1 and could_be_header(filled[place]):
            return place

    widest = max(map(count_cells, filled))

    def is_title(number: int, following: int) -> bool:
        if Cell.WORD not in kinds[number]:
            return False
        has_one_cell = count_cells(number) == 1
        is_above_data = following == number + 1 and Cell.VALUE in kinds[following]
        if len(rows[number]) != width:
            if is_above_data:
                return has_one_cell and width > 2
            return has_one_cell or bool(value_columns)
        if is_above_data:
            return has_one_cell and widest > 2 and kinds[number][0] is Cell.WORD and 0 in value_columns
        if count_cells(number) < count_cells(following) and could_be_header(following):
            return True  # It names groups of columns.
        is_lone_first_cell = has_one_cell and widest > 1 and bool(rows[number][0].strip())
        return is_lone_first_cell and (following > number + 1 or not could_be_header(number))

    return next((place for place in candidates if not is_title(filled[place], filled[place + 1])), len(candidates))


def _is_header(first: Row, body: list[Row], value_columns: list[int], options: ReadOptions) -> bool:
    if options.header is not None:
        return options.header
    if not value_columns:  # In a table of words, a name is a word that does not recur below.
        recurring = sum(any(row[column] == cell for row in body) for column, cell in enumerate(first))
        return recurring == 0 or 2 * recurring < len(first)
    kinds = [classify(cell, options.na_values) for cell in first]
    words = [column for column in value_columns if kinds[column] is Cell.WORD]
    values = [column for column in value_columns if kinds[column] is Cell.VALUE]
    if not values:
        return bool(words)
    if _are_numbered_names(first, body, values, beside_words=bool(words)) or len(words) > len(values):
        return True
    if words:
        raise ValueError(
            f"the first row has both text ({first[words[0]]!r}) and data ({first[values[0]]!r}) above "
            f"columns of numbers or dates; {_SAY_WHICH}"
        )
    return False


def _are_numbered_names(first: Row, body: list[Row], columns: list[int], beside_words: bool) -> bool:
    """Decide whether the numbers in the first row are names, such as years or the 0, 1, 2 that pandas writes."""
    if not body or not all(re.fullmatch("0|[1-9][0-9]{0,5}", first[column].strip()) for column in columns):
        return False
    labels = [int(first[column]) for column in columns]
    below = [row[column].strip() for row in body for column in columns]
    has_integers = any(re.fullmatch(INTEGER, cell) for cell in below)
    if labels == list(range(len(first))) or (labels == columns and len(labels) > 1):
        if not has_integers or len(labels) > 3:
            return True
        raise ValueError(f"the first row ({', '.join(first)}) may be column names or data; {_SAY_WHICH}")
    if labels == list(range(len(labels))) and (beside_words or not first[0].strip()):
        return True
    if len(labels) < 2 or labels != sorted(set(labels)):
        return False
    if labels[0] >= 1900 and labels[-1] <= 2100:
        return not any(re.fullmatch(r"(19|20)\d\d", cell) for cell in below)
    return not has_integers and labels[-1] - labels[0] == len(labels) - 1


def _is_units_row(row: Row, kinds: list[Cell], value_columns: list[int]) -> bool:
    cells = [cell.strip() for cell in row]
    if len(row) > 1 and set(cells) - {""} == {"-"}:
        return True
    if len(value_columns) < 2 or len(row) <= value_columns[-1] or Cell.VALUE in kinds:
        return False
    words = {cells[column] for column in value_columns if kinds[column] is Cell.WORD}
    # Beside a label, one word in every column is more likely a marker of missing values, as in bob,tbd,tbd.
    is_labelled = any(kind is Cell.WORD for column, kind in enumerate(kinds) if column not in value_columns)
    if is_labelled and len(words) == 1:
        return not re.fullmatch(_PLAIN_WORD, words.pop())
    return bool(words)


def trim(path: str, cells: np.ndarray, layout: Layout) -> RawTable:
    """Name the columns of (rows, columns) strings, and drop what a spreadsheet leaves around the data."""
    blank = cells == ""
    has_data = ~blank.all(0)
    if not has_data.any():
        raise NoRows("there are no data rows below the header; check the export, or pass --no-header")
    if layout.has_units_row:
        note(f"The row of units below the header of {path} was skipped.")
    cells = cells[_data_rows(path, blank[:, has_data])]
    if _ends_in_totals(cells):
        note(f"The totals in the last row of {path} were skipped.")
        cells = cells[:-1]
    names = layout.header or [""] * layout.width
    kept = [place for place, name in enumerate(names) if name or has_data[place]]
    row_labels = pd.RangeIndex(len(cells))
    if layout.header is None:
        kept = list(range(kept[0], kept[-1] + 1))
    elif len(kept) > 1 and names[kept[0]] in ("", "Unnamed: 0") and not _holds_fractions(cells[:, kept[0]]):
        row_labels = pd.Index(cells[:, kept.pop(0)])
        if row_labels.str.fullmatch("0|[1-9][0-9]{0,17}").all():
            row_labels = row_labels.astype("int64")
    names = [names[place] or position for place, position in zip(kept, position_names(len(kept)), strict=True)]
    if twice := repeated(names):
        raise ValueError(f"the header repeats {listing(twice)}; rename the columns, or pass --no-header or --skip-rows")
    return RawTable(path, {name: cells[:, place] for name, place in zip(names, kept, strict=True)}, row_labels)


def _data_rows(path: str, blank: np.ndarray) -> np.ndarray:
    """Rows of bare delimiters are spacers, unless every column has holes and they may be observations."""
    empty = np.asarray(blank.all(1))
    first, last = np.flatnonzero(~empty)[[0, -1]]
    inside = int(empty[first:last].sum())
    if inside and (blank.shape[1] == 1 or blank[~empty].any(0).all()):
        return np.ones_like(empty)
    if inside > 1:
        note(f"{inside} empty rows of {path} were skipped; write NA in their cells if they are observations.")
    return ~empty


def _ends_in_totals(cells: np.ndarray) -> bool:
    """The last row must start with a word such as Total, which no other row has in that column."""
    column = cells[:, (cells[-1] != "").argmax()]
    is_total = _TOTAL.fullmatch(column[-1].strip()) is not None and column[-1] not in column[:-1]
    return is_total and len(cells) > 2 and cells.shape[1] > 1


def _holds_fractions(column: np.ndarray) -> bool:
    """Under an empty name, fractions are more likely measurements than row labels."""
    return any(re.fullmatch(r"-?[0-9]*[.,]0*[1-9][0-9]*(e.*)?\s*", cell) for cell in column[:100])


def _is_blank(row: Row) -> bool:
    return not any(cell.strip() for cell in row)


def _sample_size(width: int) -> int:
    """Return how many rows are worth looking at, cell by cell, in a table of this width."""
    return min(200, max(8, _SAMPLE_CELLS // max(width, 1)))


def _usual_width(rows: list[Row]) -> int:
    """The later rows break ties, because titles come first."""
    return Counter(len(row) for row in reversed(rows)).most_common(1)[0][0]
