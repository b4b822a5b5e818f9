"""Columns that look like row ids or timestamps, or like numbers read as text."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message
from c2st_jax.data.encoder import MAX_LEVELS, TICKS_PER_SECOND, Code, Encoder, present

_MIN_ROWS_TO_JUDGE = 8
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|idx|index|key|row)$)|[a-z](Id|ID)$")
_TIME_NAME = re.compile(r"(^|[\W_])(t|ts|time|timestamp|date|epoch)([\W_]|$)", re.IGNORECASE)


def lookalike_warnings(encoder: Encoder, x: pd.DataFrame, y: pd.DataFrame) -> Iterator[Message]:
    frames = dict(x.items()), dict(y.items())
    for label, code in encoder.codes.items():
        sides, exclude = [present(frame[label]) for frame in frames], Argument("exclude", label)
        if code.kind == "text" and _are_mostly_numbers(sides):
            yield Message(
                f"column {label!r} holds mostly numbers but is read as categories, because some or all are text; ",
                "convert it with pandas.to_numeric, confirm with astype('category'), or pass ",
                exclude,
            )
        elif min(map(len, sides)) >= _MIN_ROWS_TO_JUDGE and (like := _resemblance(str(label), code, sides)):
            harm = f"column {label!r} looks like {like}, which can tell the samples apart even when the data agree"
            yield Message(harm, "; pass ", exclude, " to leave it out")


def _are_mostly_numbers(sides: list[pd.Series]) -> bool:
    levels = pd.Series(pd.unique(np.concatenate([side.to_numpy(dtype=object) for side in sides])))
    return len(levels) > MAX_LEVELS and pd.to_numeric(levels.astype(str), errors="coerce").notna().mean() > 0.5


def _resemblance(name: str, code: Code, cells: list[pd.Series]) -> str | None:
    if code.kind in ("text", "categories"):
        distinct = all(len(pd.unique(side.to_numpy(dtype=object))) >= 0.95 * len(side) for side in cells)
        return "a row id, with a different value in each row" if distinct else None
    sides = [code.values(side)[:, 0] for side in cells]
    if code.kind == "numbers":
        ends = [float(side.iloc[end]) for side in cells for end in (0, -1)]
        return "a timestamp" if _are_epoch_times(name, sides, ends) else "a row id" if _are_ids(name, sides) else None
    ordered = all((np.diff(side) >= 0).all() or (np.diff(side) <= 0).all() for side in sides)
    varies = code.kind == "dates" and np.ptp(np.concatenate(sides)) > 0
    return "a timestamp" if varies and (ordered or _disjoint(*sides)) else None


def _are_epoch_times(name: str, sides: list[np.ndarray], ends: list[float]) -> bool:
    named = _TIME_NAME.search(name) is not None
    # Seconds to nanoseconds since 1970, from 2001 to 2039.
    epoch = any(min(ends) / t >= 1e9 and max(ends) / t < 2.2e9 for t in TICKS_PER_SECOND.values())
    rising = all((side[1:] > side[:-1]).all() for side in sides)
    return rising and ((named and epoch) or ((named or epoch) and _disjoint(*sides)))


def _are_ids(name: str, sides: list[np.ndarray]) -> bool:
    if not all((side == np.rint(side)).all() and len(np.unique(side)) == len(side) for side in sides):
        return False
    pooled = np.unique(np.concatenate(sides))
    return bool(_ID_NAME.search(name)) or all(map(_nearly_consecutive, sides)) or _nearly_consecutive(pooled)


def _nearly_consecutive(distinct: np.ndarray) -> bool:
    # Random integers this dense would repeat; a short column needs to be denser to show it.
    return bool(distinct.max() < distinct.min() + len(distinct) * (2 if len(distinct) >= 40 else 1))


def _disjoint(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(first.max() <= second.min() or second.max() <= first.min())
