"""Split CSV and other delimited text into cells."""

import csv
import io
import re
from collections.abc import Iterator

import numpy as np

from c2st_jax.data.cells import Cell, classify
from c2st_jax.data.files.layout import HEAD_ROWS, Layout, Row, find_layout, is_blank, sample_size, usual_width
from c2st_jax.data.files.options import WHITESPACE, ReadOptions
from c2st_jax.data.files.source import decode
from c2st_jax.data.files.table import RawTable, trim, warn

_ONE_COLUMN = "\x1f"  # a delimiter that text does not contain
_DELIMITERS = ("\t", ";", "|", ",", WHITESPACE, _ONE_COLUMN)  # in order of preference
_COMMENT = re.compile(r"#+( |$)|```")


def read_delimited(path: str, data: bytes, options: ReadOptions) -> RawTable:
    skipped = options.skip_rows or 0
    lines = io.StringIO(decode(data, options.encoding), newline=None).readlines()[skipped:]
    head = lines[:HEAD_ROWS]
    if hint := re.fullmatch(r'"?sep=([ -~\t])"?\s*', "".join(head[:1]), re.IGNORECASE):
        head[0] = "\n"
    try:
        delimiter = options.delimiter or (hint[1] if hint else _detect_delimiter(head, options))
        starts, rows = zip(*_records(head, delimiter), (len(head), []), strict=True)
        layout = find_layout(list(rows), options)
        top = next(number for number, row in enumerate(rows) if not is_blank(row))
        if top and options.header is not False and Cell.VALUE in map(classify, rows[top]):
            names = _commented_header(lines[starts[top] - 1], delimiter)
            layout = Layout(layout.width, top, names) if len(names) == layout.width else layout
        above = starts[layout.first_data_row]
        cells = _cells(lines[above:], delimiter, layout.width, skipped + above)
    except csv.Error as error:
        raise ValueError(f"the text is not a table ({error}); check its quotes and --delimiter") from None
    if layout.width == 1 and "\n\n" in "".join(lines[above:]).strip():
        warn(path, "skipped the blank lines; write NA in them if they are missing values")
    # Semicolons are the delimiter of the countries that write 1.234 for a thousand.
    return trim(path, cells, layout)._replace(points_may_group=delimiter == ";")


def _records(lines: list[str], delimiter: str, width: int = 0) -> Iterator[tuple[int, Row]]:
    """Each row, after the number of lines above it. A comment is an empty row, unless it has this `width` of fields."""

    def uncommented() -> Iterator[str]:
        for number, line in enumerate(lines):
            is_comment = number == above and _COMMENT.match(line)  # else it is within quotes
            if is_comment and (
                delimiter == WHITESPACE or not 1 < len(next(csv.reader([line], delimiter=delimiter))) == width
            ):
                line = "\n"
            yield line.replace("\t", " ").strip() + "\n" if delimiter == WHITESPACE else line

    reader, above = csv.reader(uncommented(), delimiter=delimiter, skipinitialspace=True), 0
    for row in reader:
        yield above, row
        above = reader.line_num


def _cells(lines: list[str], delimiter: str, width: int, lines_above: int) -> np.ndarray:
    cells, above = [], 0
    # The blank line at the end is a row of its own, unless an open quote swallows it.
    for above, row in _records([*lines, "\n"], delimiter, width):
        if len(row) != width and not is_blank(row[width:] if len(row) > width else row):
            raise ValueError(
                f"line {lines_above + above + 1} has {len(row)} field{'s' * (len(row) != 1)} but the table "
                f"has {width}; mend the line if it is cut or lacks quotes, or set --delimiter or --skip-rows"
            )
        if len(row) >= width and (width > 1 or lines[above].strip()):
            cells += row[:width]
    if above < len(lines):
        raise ValueError(f"a quote in line {lines_above + above + 1} is never closed; mend it, or copy the file again")
    return np.array(cells, object).reshape(-1, width)


def _commented_header(line: str, delimiter: str) -> Row:
    """The names that numpy.savetxt writes in a comment."""
    names = [name.strip() for _, row in _records([line.lstrip("# ")], delimiter) for name in row]
    return names if re.fullmatch("#[^:=]*", line) and Cell.VALUE not in map(classify, names) else []


def _detect_delimiter(lines: list[str], options: ReadOptions) -> str:
    """The delimiter that gives rows of one length, and cells that read as numbers or dates."""
    lines = [line for line in lines if line.strip() and (not _COMMENT.match(line) or line.count('"') % 2)]
    lines = lines[: max(40, sample_size(len(lines[-1]) // 4))] if lines else []
    set_apart = 2 * sum(bool(re.search(r'" "|\S  +\S', line)) for line in lines) > len(lines)
    scores, splits_a_header, splits_all = {}, False, False
    for delimiter in _DELIMITERS:
        try:
            rows = [row for _, row in _records(lines, delimiter) if not is_blank(row)]
        except csv.Error:  # under the wrong delimiter, a whole line or more is one overlong field
            continue
        if not rows or ((width := usual_width(rows)) == 1) != (delimiter == _ONE_COLUMN):
            continue
        regular = [row for row in rows if len(row) == width]
        kinds = [classify(cell, options.na_values) for row in (regular[1:] or regular)[-30:] for cell in row[:50]]
        values = kinds.count(Cell.VALUE) / max(1, len(kinds) - kinds.count(Cell.MISSING))
        if not {
            _ONE_COLUMN: values < 0.5 or splits_a_header,
            WHITESPACE: values < 0.1 and (len(regular) < len(rows) or (width < 4 and not set_apart)),  # prose
            ",": (width == 2 and _has_decimal_commas(lines, options))
            or (splits_all and not re.search(r"\D,|,\D", "".join(lines))),  # every comma is within a number
        }.get(delimiter):
            scores[delimiter] = len(regular) / len(rows) + values
            splits_all |= len(regular) == len(rows)
            splits_a_header |= any(all(classify(cell) is Cell.WORD for cell in row) for row in regular[:3])
    return max(scores, key=scores.__getitem__, default=",")


def _has_decimal_commas(lines: list[str], options: ReadOptions) -> bool:
    """Whether lines such as 3,05 are one number each and not two integers."""
    shown = options.decimal_mark == "," or any(re.match(r"-0,|-?[0-9]+,0[0-9]", line) for line in lines)
    return shown and all(re.fullmatch(r"-?[0-9.]+(,[0-9]+)?\s*", line) for line in lines)
