"""Split CSV and other delimited text into columns."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from c2st_jax.data.files.cells import MISSING, PLAIN_NUMBER, Cell, classify
from c2st_jax.data.files.layout import Layout, Row, find_layout, is_blank, sample_size, usual_width
from c2st_jax.data.files.names import fold, position_names
from c2st_jax.data.files.options import WHITESPACE, ReadOptions
from c2st_jax.data.files.source import to_utf8
from c2st_jax.data.files.table import RawTable, blank_cells, trim, warn

_ONE_COLUMN = "\x1f"  # a delimiter that text does not contain
_DELIMITERS = ("\t", ";", "|", ",", WHITESPACE)  # in order of preference
_HEAD_LINES = 250
_COMMENT = re.compile(r"#+( |$)|```")
_PLAIN = re.compile(PLAIN_NUMBER)
_ZERO_PADDED = re.compile(r"0[0-9]")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
_COMMON_MISSING = ["", "NA", "NaN", "nan"]
# Before pandas 3.1, the default parser may be wrong in the last digit.
_EXACT_FLOATS = {"float_precision": "round_trip"} if pd.__version__.split(".")[:2] < ["3", "1"] else {}


def read_delimited(path: str, data: bytes, options: ReadOptions) -> RawTable:
    stream = io.BytesIO(to_utf8(data, options.encoding))
    skipped = sum(1 for _ in islice(stream, options.skip_rows or 0))
    start = stream.tell()
    lines = [line.decode() for line in islice(stream, _HEAD_LINES)]
    try:
        delimiter, layout, sample, lines_above = _inspect(lines, options)
        offset = start + sum(len(line.encode()) for line in lines[:lines_above])
        body = _blank_comments(stream.getvalue()[offset:], delimiter, layout.width)
        frame, decimal_seen = _split(body, delimiter, layout, sample, options, skipped + lines_above)
    except csv.Error as error:
        raise ValueError(f"the text is not a table ({error}); check its quotes and --delimiter") from None
    if layout.width == 1 and body.strip().count(b"\n\n") > 1:
        warn(path, "skipped the blank lines; write NA in them if they are missing values")
    # Semicolons are the delimiter of the countries that write 1.234 for a thousand.
    return RawTable(path, trim(path, frame, layout), decimal_seen, None if delimiter == ";" else ".")


def _records(lines: Any, delimiter: str) -> Iterator[tuple[int, Row]]:
    """Each row, after the number of lines above it."""
    if delimiter == WHITESPACE:
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    above = 0
    for row in reader:
        yield above, row
        above = reader.line_num


def _inspect(lines: list[str], options: ReadOptions) -> tuple[str, Layout, list[Row], int]:
    """Return the delimiter, the layout, the first data rows and the number of lines above them."""
    delimiter = options.delimiter
    if lines and (hint := re.fullmatch(r'"?sep=([ -~\t])"?\s*', lines[0], re.IGNORECASE)):
        delimiter, lines = delimiter or hint[1], ["\n", *lines[1:]]
    delimiter = delimiter or _detect_delimiter([line for line in lines if not _COMMENT.match(line)], options)
    uncommented = ["\n" if _COMMENT.match(line) else line for line in lines]
    records = list(_records(uncommented, delimiter))
    rows = [row for _, row in records]
    layout = find_layout(rows, options)
    lines_above = [*(count for count, _ in records), len(lines)]
    top = next(number for number, row in enumerate(rows) if not is_blank(row))
    starts_with_data = any(classify(cell, options.na_values) is Cell.VALUE for cell in rows[top])
    if top and starts_with_data and options.header is not False:
        names = _commented_header(lines[lines_above[top] - 1], delimiter, layout.width)
        layout = Layout(layout.width, top, names) if names else layout
    above = lines_above[layout.first_data_row]
    sample = [row for row in rows[layout.first_data_row :] if len(row) == layout.width]
    return delimiter, layout, sample[: sample_size(layout.width)], above


def _commented_header(line: str, delimiter: str, width: int) -> Row | None:
    """The names that numpy.savetxt writes in a comment."""
    if not line.startswith("#") or re.search("[:=]", line):
        return None
    names = next(_records([line.lstrip("# ")], delimiter), (0, []))[1]
    if len(names) != width or any(classify(name, None) is Cell.VALUE for name in names):
        return None
    return [name.strip() for name in names]


def _blank_comments(body: bytes, delimiter: str, width: int) -> bytes:
    if b"#" not in body and b"`" not in body:
        return body

    def blank(line: re.Match[bytes]) -> bytes:
        is_data = delimiter != WHITESPACE and 0 < line[0].count(delimiter.encode()) == width - 1
        return line[0] if is_data else b""

    return re.sub(rb'(?m)^(#+( [^"\n]*)?|```)$', blank, body)


def _detect_delimiter(lines: list[str], options: ReadOptions) -> str:
    """The delimiter that gives rows of one length and cells that read as numbers or dates."""
    lines = [line for line in lines if line.strip()]
    lines = lines[: max(40, sample_size(len(lines[-1]) // 4))] if lines else []
    scores, splits_a_header = {}, False
    for delimiter in (*_DELIMITERS, _ONE_COLUMN):
        try:
            rows = [row for _, row in _records(lines, delimiter) if not is_blank(row)]
        except csv.Error:  # under the wrong delimiter, a whole line or more is one overlong field
            continue
        if not rows or ((width := usual_width(rows)) == 1) != (delimiter == _ONE_COLUMN):
            continue
        regular = [row for row in rows if len(row) == width]
        kinds = [classify(cell, options.na_values) for row in (regular[1:] or regular)[-30:] for cell in row[:50]]
        values = kinds.count(Cell.VALUE) / max(1, len(kinds) - kinds.count(Cell.MISSING))
        regularity = len(regular) / len(rows)
        if delimiter == _ONE_COLUMN and (values < 0.5 or splits_a_header):
            continue
        if delimiter == WHITESPACE and regularity < 1 and values < 0.1:
            continue
        if delimiter == "," and width == 2 and _has_decimal_commas(lines, options):
            continue
        scores[delimiter] = regularity + values
        splits_a_header |= any(all(classify(cell, None) is Cell.WORD for cell in row) for row in regular[:3])
    return max(scores, key=scores.__getitem__, default=",")


def _has_decimal_commas(lines: list[str], options: ReadOptions) -> bool:
    """Whether lines such as 3,05 are one number each and not two integers."""
    if not all(re.fullmatch(r"-?[0-9.]+(,[0-9]+)?\s*", line) for line in lines):
        return False
    return options.decimal_mark == "," or any(re.match(r"-0,|-?[0-9]+,0[0-9]", line) for line in lines)


def _split(
    body: bytes, delimiter: str, layout: Layout, sample: list[Row], options: ReadOptions, lines_above: int
) -> tuple[pd.DataFrame, str | None]:
    """Let pandas parse the columns that can only be plain numbers, and keep the rest as text."""
    columns = range(layout.width)
    names = layout.header or position_names(layout.width)
    forced = {fold(name) for name in options.text_columns or ()}
    cells = [[row[column].strip() for row in sample] for column in columns]
    numeric = {column for column in columns if fold(names[column]) not in forced and _is_plain(cells[column])}
    pointed = {column for column in numeric if any(map(_proves_decimal_point, cells[column]))}
    points_are_decimal = options.decimal_mark == "." or (delimiter == "," and b'"' not in body)
    # pandas would take the surplus fields of a long first row for an index.
    first_row = next((row for _, row in _records(_lines(body), delimiter) if row), [])
    checked = len(first_row) != layout.width

    if not body or body.isspace():
        return pd.DataFrame(columns=columns), None
    if checked:
        _check_row_lengths(body, delimiter, layout.width, lines_above)
    try:
        frame = _parse(body, delimiter, columns, numeric, ignore_surplus=checked)
    except (pd.errors.ParserError, OverflowError) as error:
        if "EOF inside string" in str(error):
            raise ValueError("a quote is never closed; mend it, or copy the file again if it is cut") from None
        _check_row_lengths(body, delimiter, layout.width, lines_above)
        checked, numeric = True, set()
        frame = _parse(body, delimiter, columns, numeric, ignore_surplus=checked)
    # pandas pads short rows, which leaves their last cell blank.
    if not checked and blank_cells(frame[columns[-1]]).any():
        complete = body.count(delimiter.encode()) == len(frame) * (layout.width - 1)
        if delimiter == WHITESPACE or b'"' in body or not complete:
            _check_row_lengths(body, delimiter, layout.width, lines_above)

    def is_settled(column: int) -> bool:
        values = frame[column].to_numpy()
        if values.dtype.kind != "f":
            return values.dtype.kind in "iu"
        if options.decimal_mark == ",":
            return False
        return column in pointed or (points_are_decimal and not (np.abs(values) >= 2**53).any())

    settled = {column for column in numeric if is_settled(column)}
    # Only the text shows whether a row without numbers is empty or says NA.
    if settled and frame[list(settled)].isna().all(axis=1).any():
        settled = set()
    if settled != numeric:
        numeric = settled
        frame = _parse(body, delimiter, columns, numeric, ignore_surplus=checked)
    return frame, "." if pointed else None


def _parse(body: bytes, delimiter: str, columns: range, numeric: set[int], ignore_surplus: bool) -> pd.DataFrame:
    # The caller reads a column of mixed types again, as text.
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        return pd.read_csv(
            io.BytesIO(body),
            sep=r"\s+" if delimiter == WHITESPACE else delimiter,
            names=columns,
            usecols=columns if ignore_surplus else None,
            dtype={column: "string" for column in columns if column not in numeric},
            na_values=dict.fromkeys(numeric, _COMMON_MISSING),
            keep_default_na=False,
            skipinitialspace=True,
            **_EXACT_FLOATS,
        )


def _is_plain(cells: list[str]) -> bool:
    return all(cell in _COMMON_MISSING or (_PLAIN.fullmatch(cell) and not _ZERO_PADDED.match(cell)) for cell in cells)


def _proves_decimal_point(cell: str) -> bool:
    return "." in cell and cell not in MISSING and not _MAYBE_THOUSANDS.fullmatch(cell)


def _lines(body: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(body), encoding="utf-8", newline="")


def _check_row_lengths(body: bytes, delimiter: str, width: int, lines_above: int) -> None:
    for above, row in _records(_lines(body), delimiter):
        if len(row) != width and not is_blank(row[width:] if len(row) > width else row):
            raise ValueError(
                f"line {lines_above + above + 1} has {len(row)} field{'s' * (len(row) != 1)} but the table "
                f"has {width}; mend the line if it is cut or lacks quotes, or set --delimiter or --skip-rows"
            )
