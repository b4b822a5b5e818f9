"""Writes tables, so that a spreadsheet opens them right and runs no user's text as a formula."""

import re
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def check_writable(out: Path) -> None:
    existing = next(folder for folder in (out, *out.parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(
            f"Cannot write into {out}: {error.strerror}. Give --out a folder that you can write."
        ) from None


def write_csv(table: pd.DataFrame, path: Path) -> None:
    # Excel needs the mark to read labels as UTF-8, and other readers may not expect it.
    text = spreadsheet_safe(table).to_csv(index=False, lineterminator="\n")
    path.write_text(text, encoding="ascii" if text.isascii() else "utf-8-sig")


def spreadsheet_safe(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a copy with an apostrophe before each text cell or label that could start a formula."""
    safe = frame.copy()
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype.kind not in "biufcmM":
            cells = [_as_text(cell) for cell in column]
            safe.isetitem(position, pd.Series(cells, index=frame.index, dtype=object))
    safe = safe.rename(index=_as_text, columns=_as_text)
    safe.index = safe.index.set_names([_as_text(name) for name in safe.index.names])
    safe.columns = safe.columns.set_names([_as_text(name) for name in safe.columns.names])
    return safe


def _as_text(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
