"""Keep users' text from running as a formula when a spreadsheet opens our CSV."""

import re
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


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
