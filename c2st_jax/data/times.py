"""Dates and durations as seconds."""

import datetime
import re
from collections.abc import Hashable
from functools import partial

import numpy as np
import pandas as pd

from c2st_jax.data.codes import Code, pooled_median

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_ISO_DATE = re.compile(
    r"((19|20)\d\d-\d\d$|\d{4}-\d\d(?=-))(-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(?P<zone> ?(Z|[+-]\d\d(:?\d\d)?))?)?)?"
)


def is_iso_text(cells: pd.Series) -> bool:
    return all(isinstance(cell, str) and _ISO_DATE.fullmatch(cell) for cell in cells)


def fit_times(label: Hashable, parts: list[pd.Series], kind: str) -> Code:
    """Dates count from their pooled median, so that no precision is lost."""
    indexes = [_time_index(label, part, kind) for part in parts]
    if len({getattr(index, "tz", None) is None for index in indexes}) > 1:
        raise _mixed_zones(label)
    seconds = [index.asi8 // TICKS_PER_SECOND[index.unit] for index in indexes]
    origin = pooled_median(seconds).item() if kind == "dates" else 0
    return Code(
        kind,
        [str(label)],
        partial(_seconds, label, kind, origin),
        origin=int(origin),
        zone=getattr(indexes[0], "tz", None),
    )


def _seconds(label: Hashable, kind: str, origin: int, cells: pd.Series) -> np.ndarray:
    index = _time_index(label, cells, kind)
    # Two parts, as nanoseconds overflow outside the years 1678 to 2261.
    whole, ticks = np.divmod(index.asi8, TICKS_PER_SECOND[index.unit])
    return ((whole - origin) + ticks / TICKS_PER_SECOND[index.unit])[:, None]


def _time_index(label: Hashable, side: pd.Series, kind: str) -> pd.DatetimeIndex | pd.TimedeltaIndex:
    if side.dtype.kind in "Mm" and not isinstance(side.dtype, pd.ArrowDtype):
        return pd.Index(side)
    values = side.tolist()
    if isinstance(values[0], datetime.time):
        return pd.to_timedelta([value.replace(tzinfo=None).isoformat() for value in values])
    if kind == "durations":
        return pd.to_timedelta(values)
    if isinstance(values[0], pd.Period):
        values = [value.start_time for value in values]
    aware = set(map(_has_zone, values))
    if len(aware) > 1:
        raise _mixed_zones(label)
    if isinstance(values[0], str):
        return pd.to_datetime(values, utc=aware.pop(), format="ISO8601")
    return pd.to_datetime(values, utc=aware.pop())


def _has_zone(value: object) -> bool:
    if isinstance(value, str):
        return bool((found := _ISO_DATE.fullmatch(value)) and found["zone"])
    return getattr(value, "tzinfo", None) is not None


def _mixed_zones(label: Hashable) -> ValueError:
    return ValueError(
        f"column {label!r} has dates with a time zone and dates without; give them all one with tz_localize"
    )
