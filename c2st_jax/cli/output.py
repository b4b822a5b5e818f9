"""What the commands print and write: messages in terms of flags, JSON, tables and plots."""

import dataclasses
import json
import math
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pandas as pd

from c2st_jax.cli.files.options import quoted
from c2st_jax.core.errors import Argument, Field, Message, message_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Noted = TypeVar("Noted")

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def in_flags(message: str | BaseException) -> str:
    """Return the message with each argument that it advises, such as nan_policy='omit', written as a flag."""
    text = message if isinstance(message, str) else message_of(message)
    return "".join(map(_as_flag, text.parts)) if isinstance(text, Message) else text


def with_flags(result: Noted) -> Noted:
    """Return the result with the advice of its notes written as flags."""
    return dataclasses.replace(result, notes=tuple(map(in_flags, result.notes)))  # type: ignore[attr-defined,type-var]


def _as_flag(part: str | Argument) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Field):
        return f"--set {part}"
    flag = f"--{part.name.replace('_', '-')}"
    if part.value is ... or part.value is True:
        return flag
    return f"{'--pair-by' if part.name == 'paired' else flag} {quoted(str(part.value))}"


def print_json(report: Mapping[str, object]) -> None:
    """A frame becomes a list of records. Missing and infinite numbers become null, since JSON has neither."""
    print(json.dumps(_jsonable(report), default=str))


def _jsonable(value: object) -> object:
    if isinstance(value, pd.DataFrame):
        value = value.astype(object).where(value.notna(), None).to_dict("records")
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _jsonable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def check_writable(out: Path) -> None:
    """Call it before the work, so that a folder that cannot be written costs no run. It leaves nothing behind."""
    existing = next(filter(os.path.exists, (out, *out.parents)), out)  # On Windows even the drive may be missing.
    # On Windows `tempfile` takes a refusal for a name in use, and tries billions of others.
    trial = existing / f".c2st-{uuid.uuid4().hex[:8]}"
    try:
        trial.open("xb").close()
        trial.unlink()
    except OSError as error:
        raise ValueError(
            f"Cannot write into {out}: {error.strerror}. Give --out a folder that you can write."
        ) from None


def make_folder(out: Path) -> None:
    check_writable(out)
    out.mkdir(parents=True, exist_ok=True)


def write_csv(table: pd.DataFrame, path: Path) -> Path:
    """Write the table, without its index, so that a spreadsheet opens it right and runs no text as a formula."""
    safe = table.rename(columns=_escape_formula)
    for position, (_, column) in enumerate(table.items()):
        if column.dtype.kind not in "biufcmM":
            safe.isetitem(position, pd.Series(map(_escape_formula, column), index=table.index, dtype=object))
    text = safe.to_csv(index=False, lineterminator="\n")
    # Excel needs the byte-order mark to read UTF-8, and other readers may not expect it.
    path.write_text(text, encoding="ascii" if text.isascii() else "utf-8-sig", newline="")
    return path


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def joined(lists: pd.Series) -> list[str]:
    """Return a column of lists as text for a CSV file."""
    return ["; ".join(map(str, items)) for items in lists]


def write_png(figure: "Figure", path: Path) -> Path:
    import matplotlib.pyplot as plt  # It is slow to import.

    figure.savefig(path, dpi=110)
    plt.close(figure)
    return path
