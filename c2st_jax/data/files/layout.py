"""Find the header and the first data row among the first rows of a text file or a sheet."""

import re
import unicodedata
from collections import Counter
from typing import NamedTuple

from c2st_jax.data.cells import CURRENCY, INTEGER, Cell, classify
from c2st_jax.data.files.options import ReadOptions

Row = list[str]

HEAD_ROWS, _MAX_TITLE_ROWS = 250, 30
_SAMPLE_CELLS = 20_000
_MARKER = f"(?!(?:{CURRENCY}|min|sec|deg|ppm|rpm|mol|bar|days|years|hours)$)(?:[A-Za-z][a-z]{{2,}}|[A-Z]{{3,}})"
_SAY_WHICH = "pass --header or --no-header, or --skip-rows if the table starts lower"


class Layout(NamedTuple):
    width: int
    first_data_row: int
    header: Row | None
    has_units_row: bool = False


def is_blank(row: Row) -> bool:
    return not any(cell.strip() for cell in row)


def sample_size(width: int) -> int:
    """How many rows are worth looking at, cell by cell, in a table of this width."""
    return min(200, max(8, _SAMPLE_CELLS // max(width, 1)))


def usual_width(rows: list[Row]) -> int:
    # The later rows break ties, as titles come first.
    return Counter(len(row) for row in reversed(rows)).most_common(1)[0][0]


def find_layout(rows: list[Row], options: ReadOptions) -> Layout:
    """Row numbers count from the start of `rows`, from which --skip-rows has already been taken."""
    filled = [number for number, row in enumerate(rows) if not is_blank(row)]
    if not filled:
        raise ValueError("there are no data rows; check the export and --skip-rows")
    width = usual_width([rows[number] for number in filled])
    filled = filled[: sample_size(width)]
    kinds = {number: [classify(cell, options.na_values) for cell in rows[number]] for number in filled}
    typed = _typed_columns([kinds[number] for number in filled[len(filled) // 2 :]], width)
    if options.skip_rows is None:
        filled = filled[_count_titles(rows, filled, kinds, typed, width) :]

    first, body = rows[filled[0]], [rows[number] for number in filled[1:] if len(rows[number]) == width]
    # R leaves out the name of the index column; some programs end only their data rows with a delimiter.
    if len(first) == width - 1 and body and Cell.VALUE not in kinds[filled[0]]:
        if not any(row[-1].strip() for row in body):
            first = [*first, ""]
        elif len({row[0] for row in body}) == len(body) and not any("." in row[0] for row in body):
            first = ["", *first]
    if is_blank(first[width:]):
        first = first[:width]
    has_header = options.header
    if has_header is None:
        has_header = len(first) == width and _is_header(first, body, typed, options)
    if not has_header or len(first) != width:  # a ragged first row is reported like any other
        return Layout(width, filled[0], None)
    header = [unicodedata.normalize("NFC", cell).strip() for cell in first]
    if len(filled) > 2 and _is_units_row(rows[filled[1]], kinds[filled[1]], typed):
        return Layout(width, filled[1] + 1, header, has_units_row=True)
    return Layout(width, filled[0] + 1, header)


def _typed_columns(kinds: list[list[Cell]], width: int) -> list[int]:
    """The columns that hold more numbers or dates than words."""
    columns = zip(*(row for row in kinds if len(row) == width), strict=True)
    return [i for i, column in enumerate(columns) if column.count(Cell.VALUE) > column.count(Cell.WORD)]


def _count_titles(
    rows: list[Row], filled: list[int], kinds: dict[int, list[Cell]], typed: list[int], width: int
) -> int:
    def names_typed_columns(number: int) -> bool:
        if len(rows[number]) != width or Cell.VALUE in kinds[number]:
            return False
        return 2 * sum(kinds[number][column] is Cell.WORD for column in typed) > len(typed)

    def count_cells(number: int) -> int:
        return sum(bool(cell.strip()) for cell in rows[number])

    candidates = range(min(len(filled) - 1, _MAX_TITLE_ROWS))
    # Whatever stands above an empty row and a header is a title, even if it has the table's shape.
    for place in candidates[1:]:
        above = filled[place - 1]
        if Cell.WORD not in kinds[above] or (names_typed_columns(above) and count_cells(above) > 1):
            break
        if filled[place] > above + 1 and names_typed_columns(filled[place]):
            return place

    widest = max(map(count_cells, filled))
    for place in candidates:
        number, following = filled[place], filled[place + 1]
        cells, above_data = count_cells(number), following == number + 1 and Cell.VALUE in kinds[following]
        if Cell.WORD not in kinds[number]:
            return place
        if len(rows[number]) != width:
            is_title = not above_data or (cells == 1 and width > 2)
            is_title = is_title and (cells == 1 or bool(typed))
        elif above_data:
            is_title = cells == 1 and widest > 2 and kinds[number][0] is Cell.WORD and 0 in typed
        else:
            lone = cells == 1 < widest and bool(rows[number][0].strip())
            is_title = cells < count_cells(following) and names_typed_columns(following)
            is_title = is_title or (lone and not names_typed_columns(number))
            is_title = is_title or (lone and following > number + 1)
        if not is_title:
            return place
    return len(candidates)


def _is_header(first: Row, body: list[Row], typed: list[int], options: ReadOptions) -> bool:
    kinds = [classify(cell, options.na_values) for cell in first]
    words = [column for column in typed if kinds[column] is Cell.WORD]
    values = [column for column in typed if kinds[column] is Cell.VALUE]
    if not typed:
        recurring = sum(any(row[column] == cell for row in body) for column, cell in enumerate(first))
        return recurring == 0 or 2 * recurring < len(first)
    if not values:
        return bool(words)
    if _are_numbered_names(first, body, values, bool(words)):
        return True
    if len(words) > len(values):
        return True
    if words:
        raise ValueError(
            f"the first row has both text ({first[words[0]]!r}) and data ({first[values[0]]!r}) above "
            f"columns of numbers or dates; {_SAY_WHICH}"
        )
    return False


def _are_numbered_names(first: Row, body: list[Row], columns: list[int], beside_words: bool) -> bool:
    """Whether numbers in the first row are names: years, or the 0, 1, 2 that pandas writes."""
    if not body or not all(re.fullmatch("0|[1-9][0-9]{0,5}", first[column].strip()) for column in columns):
        return False
    labels = [int(first[column]) for column in columns]
    has_integers = any(re.fullmatch(INTEGER, row[column].strip()) for row in body for column in columns)
    if labels == list(range(len(first))) or (labels == columns and len(labels) > 1):
        if not has_integers or len(labels) > 3:
            return True
        raise ValueError(f"the first row ({', '.join(first)}) may be column names or data; {_SAY_WHICH}")
    if labels == list(range(len(labels))) and (beside_words or not first[0].strip()):
        return True
    if len(labels) < 2 or labels != sorted(set(labels)):
        return False
    if labels[0] >= 1900 and labels[-1] <= 2100:
        return not any(re.fullmatch(r"(19|20)\d\d", row[column].strip()) for row in body for column in columns)
    return not has_integers and labels[-1] - labels[0] == len(labels) - 1


def _is_units_row(row: Row, kinds: list[Cell], typed: list[int]) -> bool:
    cells = [cell.strip() for cell in row]
    if len(row) > 1 and {*cells} - {""} == {"-"}:
        return True
    if len(typed) < 2 or len(row) <= typed[-1] or Cell.VALUE in kinds:
        return False
    words = {cells[column] for column in typed if kinds[column] is Cell.WORD}
    # Beside a label, one word in every column is more likely a marker of missing values, as in bob,tbd,tbd.
    is_labelled = any(kind is Cell.WORD for column, kind in enumerate(kinds) if column not in typed)
    return len(words) > 1 or any(not is_labelled or not re.fullmatch(_MARKER, word) for word in words)
