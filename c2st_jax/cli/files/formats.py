"""Recognise a file by its content, unpack it, and read it as far as its format allows.

NumPy and Parquet files record their own types. Text files and the sheets of workbooks give rows of strings, in which
`layout` finds the table.
"""

import bz2
import datetime
import gzip
import io
import lzma
import math
import re
import tokenize
import warnings
import zipfile
import zlib
from itertools import islice
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd

from c2st_jax.cli.files.layout import HEAD_ROWS, NoRows, RawTable, Row, find_layout, read_delimited, trim
from c2st_jax.cli.files.options import ReadOptions, matching_labels, position_names
from c2st_jax.core.errors import import_extra
from c2st_jax.data.cells import Cell, classify
from c2st_jax.data.tables import listing

# These two tables are keyed by a pattern for the first bytes of a file.
_DECOMPRESSORS = {
    rb"\x1f\x8b": gzip.decompress,
    rb"BZh[1-9](1AY|\x17rE)": bz2.decompress,
    rb"\xfd7zXZ": lzma.decompress,
}
_FORMATS = {
    rb"\x93NUMPY": "npy",
    rb"PAR1[\x00-\x08\x15]": "parquet",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded because it can run code",
    rb"\xd0\xcf\x11\xe0": "an old .xls or a password-protected workbook",
    rb"\x89HDF|%PDF|ARROW1|\x28\xb5\x2f\xfd": "HDF5, PDF, Feather or Zstandard",
    rb"(?s).{257}ustar[\0 ]": "a tar archive",
    rb"(?i)\s*<(!doctype|html|\?xml)": "HTML or XML",
    rb'\s*(\{\s*"|\[\s*[\[{])': "JSON",
}
_UNPACKING_ERRORS = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_SAVE_AS = "save the table as CSV, Parquet, xlsx or .npy"

# The first that fits is taken. The library's own ranking mistakes short texts, even valid UTF-8, for other code pages.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_CONTROL_CHARACTERS = "[\x02-\x08\x0e-\x19].{0,50}[\x02-\x08\x0e-\x19]"
_OTHER_SCRIPT = "[\xb0-\xff]{5}"  # Cyrillic or Greek that is read as Windows-1252 becomes runs of accented letters.


def read_raw(path: str, options: ReadOptions) -> RawTable | np.ndarray:
    """Return a plain array of numbers as it is, and anything else as a table whose text is still to be typed."""
    try:
        kind, data = _load(Path(path))
        if kind == "text":
            return read_delimited(path, decode(data, options.encoding), options)
        if kind == "npy":
            return _read_numpy(path, data, options)
        if kind == "parquet":
            return _read_parquet(path, data)
        if kind == "xlsx":
            return _read_workbook(path, data, options)
        raise ValueError(f"this is {kind}; {_SAVE_AS}")
    except ValueError as error:
        cause = " ".join(str(error).splitlines()).removeprefix(f"{path}: ")
        raise (NoRows if isinstance(error, NoRows) else ValueError)(f"{path}: {cause}") from None


def _load(path: Path) -> tuple[str, bytes]:
    """Return the format, or words for one that cannot be read, and the unpacked bytes."""
    if not path.exists() or path.is_dir():
        raise ValueError(f"{'this is a directory' if path.exists() else 'no such file'}; check the path")
    data = path.read_bytes()
    members = []
    try:
        data = next((unpack(data) for start, unpack in _DECOMPRESSORS.items() if re.match(start, data)), data)
        if data.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(io.BytesIO(data))
            members = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX|\.DS_Store", name)]
            if "xl/workbook.xml" in members:
                if b"purl.oclc.org/ooxml" in archive.read("xl/workbook.xml"):
                    raise ValueError("this is a Strict Open XML workbook; save it as an ordinary Excel Workbook")
                return "xlsx", data
            if all(name.endswith(".npy") for name in members):
                return "npy", data
            data = archive.read(members[0])
    except (*_UNPACKING_ERRORS, RuntimeError) as error:  # An archive with a password raises RuntimeError.
        raise _damaged("archive", error) from None
    if len(members) > 1:
        raise ValueError(f"the archive holds {listing(members, 5)}; give a single table")
    if not data or data.isspace():
        raise ValueError("the file is empty; export it again")
    kind = next((kind for start, kind in _FORMATS.items() if re.match(start, data)), "text")
    if kind == "text" and path.suffix.lower() in (".npy", ".npz", ".parquet", ".xlsx"):
        raise ValueError(f"this is not a {path.suffix} file; correct its name or save it again")
    return kind, data


def decode(data: bytes, encoding: str | None = None) -> str:
    """Return the text without a byte-order mark, null characters or the end-of-file mark of DOS."""
    if encoding is None:
        readings = charset_normalizer.from_bytes(
            data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        )
        best = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
        text = str(best)
        is_binary = re.search(_CONTROL_CHARACTERS, text[: 2**16])
        if best is None or is_binary or (best.encoding == "cp1252" and re.search(_OTHER_SCRIPT, text)):
            raise ValueError(f"this is binary, or neither Unicode nor Windows-1252; set --encoding, or {_SAVE_AS}")
    else:
        try:
            text = data.decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise ValueError(f"--encoding {encoding!r} does not read this file ({error}); name another") from None
    return text.removeprefix("\ufeff").replace("\0", "").removesuffix("\x1a")


def _read_numpy(path: str, data: bytes, options: ReadOptions) -> RawTable | np.ndarray:
    keys: list[str] = []
    try:
        array = np.load(io.BytesIO(data), allow_pickle=False)
        if not isinstance(array, np.ndarray):
            keys = array.files
            key = keys[0] if options.key is None and len(keys) == 1 else options.key
            array = np.asarray(array[key]) if key in keys else None
    except (*_UNPACKING_ERRORS, SyntaxError, tokenize.TokenError, MemoryError) as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                "the array holds pickled objects, which are never loaded because they can run code; "
                "save it with a numeric dtype, or as Parquet"
            ) from None
        raise _damaged("array", error) from None
    if array is None:
        cause = "there are several arrays" if options.key is None else f"there is no array {options.key!r}"
        raise ValueError(f"{cause}; set --key to one of {listing(keys)}")
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"the array of shape {array.shape} has no data; save one row per observation")
    if array.dtype.kind not in "biuf" or options.text_columns:
        return array_table(path, array)
    is_missing = np.isin(array, options.na_numbers)
    return np.where(is_missing, np.nan, array) if is_missing.any() else array


def array_table(path: str, array: np.ndarray) -> RawTable:
    if array.dtype.names:
        fields = {name: array[name] for name in array.dtype.names}
    elif array.ndim <= 2:
        columns = array.reshape(len(array), -1).T
        fields = dict(zip(position_names(len(columns)), columns, strict=True))
    else:
        raise ValueError(f"{path}: an array of shape {array.shape} is not a table; save it as rows by columns")
    for name, values in fields.items():
        if values.ndim != 1 or values.dtype.kind in "cV":
            raise ValueError(f"column {name!r} is nested or complex; save one real value per row and column")
        if values.dtype.kind == "S":
            values = np.char.decode(values, "utf-8", "replace")
        fields[name] = values.astype(values.dtype.newbyteorder("="), copy=False)
    return _frame_table(path, pd.DataFrame(fields))


def _read_parquet(path: str, data: bytes) -> RawTable:
    arrow = import_extra("pyarrow", "reading Parquet", "files")
    parquet = import_extra("pyarrow.parquet", "reading Parquet", "files")
    try:
        table = parquet.ParquetFile(arrow.BufferReader(data)).read()
        frame = table.to_pandas(integer_object_nulls=True)  # Floats would round 64-bit integers.
    except (arrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise _damaged("Parquet file", error) from None
    return _frame_table(path, frame)


def _frame_table(path: str, frame: pd.DataFrame) -> RawTable:
    """Strings are typed like a CSV's cells, so that one table reads the same in every format."""
    if frame.empty:
        raise NoRows("the table has no data; export it again")
    frame = frame.set_axis([str(label).strip() for label in frame.columns], axis=1)
    if frame.columns.has_duplicates:
        raise ValueError(f"the table repeats {listing(frame.columns[frame.columns.duplicated()])}; rename them")
    columns = dict(frame.items())
    for name, column in frame.items():
        is_typed = column.dtype == "category" or column.dtype.kind in "iu"
        if not is_typed and pd.api.types.infer_dtype(column) in ("string", "bytes", "integer"):
            columns[name] = column.astype("string").fillna("").to_numpy(object)
    return RawTable(path, columns, frame.index)


def _read_workbook(path: str, data: bytes, options: ReadOptions) -> RawTable:
    sheet = _choose_sheet(_read_sheets(data, limit=HEAD_ROWS), options)
    formulas = _read_sheets(data, only=sheet, limit=HEAD_ROWS, formulas=True)[sheet]
    rows = _read_sheets(data, only=sheet, mark=options.decimal_mark or ".")[sheet][options.skip_rows :]
    layout = find_layout(rows[:HEAD_ROWS], options)
    cells = np.array(rows[layout.first_data_row :], object).reshape(-1, layout.width)
    # A workbook that a script wrote holds formulas without their results, which read as empty cells.
    for name, column, written in zip(layout.header or (), cells.T, zip(*formulas, strict=True), strict=False):
        if name and not any(column) and any(cell.startswith("=") for cell in written):
            fix = "open and save it in a spreadsheet program"
            raise ValueError(f"column {name!r} holds formulas without results; {fix}")
    return trim(path, cells, layout)


def _read_sheets(
    data: bytes, *, only: str | None = None, limit: int | None = None, mark: str = ".", formulas: bool = False
) -> dict[str, list[Row]]:
    """Return the first `limit` rows of each sheet as text, in which numbers have this decimal `mark`."""
    openpyxl = import_extra("openpyxl", "reading xlsx", "files")
    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # They concern styles and extensions, which are not read.
            for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=not formulas).worksheets:
                if only in (None, sheet.title):
                    sheet.reset_dimensions()  # Some programs record a wrong size.
                    rows = [[_cell_text(cell, mark) for cell in row] for row in islice(sheet.values, limit)]
                    width = max(map(len, rows), default=0)
                    sheets[sheet.title] = [row + [""] * (width - len(row)) for row in rows]
    except Exception as error:  # openpyxl passes on the errors of zip, XML and its own validation.
        raise _damaged("workbook", error) from None
    return sheets


def _cell_text(cell: object, mark: str) -> str:
    if isinstance(cell, float):
        # A stored 1.234 becomes 1.2340, so that it cannot pass for a number with a thousands separator.
        has_three_decimals = f"{cell:.3f}" == repr(cell)
        return (f"{cell}0" if has_three_decimals else repr(cell)).replace(".", mark)
    if isinstance(cell, datetime.timedelta):
        return str(pd.Timedelta(cell))
    return "" if cell is None else str(cell).strip()


def _choose_sheet(heads: dict[str, list[Row]], options: ReadOptions) -> str:
    """Return the title of the sheet that was asked for, or else of the only one that holds a table."""
    titles = list(heads)
    if options.sheet is not None:
        wanted = str(options.sheet)
        by_position = [title for position, title in enumerate(titles, 1) if str(position) == wanted]
        matches = matching_labels(titles, wanted) or by_position
        if not matches:
            raise ValueError(f"there is no sheet {wanted!r}; set --sheet to one of {listing(titles)}")
        return str(matches[0])
    filled = [title for title in titles if any(map(any, heads[title]))]
    tables = [title for title in filled if _holds_data(heads[title])] or filled
    if len(tables) > 1:
        raise ValueError(f"several sheets hold tables: {listing(tables)}; choose one with --sheet")
    if not tables:
        raise ValueError("the workbook is empty; export it again")
    return tables[0]


def _holds_data(rows: list[Row]) -> bool:
    """This heuristic tells a table from a few lines of notes."""
    rows_with_values = sum(any(classify(cell) is Cell.VALUE for cell in row) for row in rows)
    rows_with_several_cells = sum(sum(map(bool, row)) > 1 for row in rows)
    return rows_with_values >= 2 or rows_with_several_cells >= 10


def _damaged(what: str, error: Exception) -> ValueError:
    return ValueError(f"the {what} is truncated or damaged ({str(error)[:100]}); save or copy it again")
