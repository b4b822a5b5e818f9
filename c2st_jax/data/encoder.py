"""The columns of data frames as numbers.

Every code is a function of the pooled values alone. One that depended on a row's sample or position would
create a difference between the samples.
"""

import datetime
import numbers
import zlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import NamedTuple, Self, TypeGuard

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message

MAX_LEVELS = 24
HASH_BUCKETS = 8
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_EXACT_INTEGERS = 2**53
_KIND_OF_INFERRED = {
    **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal", "boolean"], "numbers"),
    **dict.fromkeys(["datetime", "datetime64", "date", "period"], "dates"),
    **dict.fromkeys(["timedelta", "timedelta64", "time"], "durations"),
}


class Code(NamedTuple):
    """How one column is encoded. `values` takes its present cells, and gives a column for each of `features`.

    Holes take `fill`. It is None if the column had none when fitted, and then no feature marks them.
    """

    kind: str
    features: list[str]
    values: Callable[[pd.Series], np.ndarray]
    unchanged: bool = False
    fill: float | None = None


@dataclass(frozen=True)
class Encoder:
    """`features` names each encoded column, and `sources` the frame's column that it came from.

    `mixed` is False when the rows are the frame's numbers, unchanged and one column each.
    """

    codes: dict[Hashable, Code]
    features: list[Hashable]
    sources: list[Hashable]
    mixed: bool

    @classmethod
    def fit(cls, frames: Mapping[str, pd.DataFrame]) -> Self:
        """Pool any number of frames with the same columns in the same order. Only errors use their names."""
        codes, named = {}, []
        for columns in zip(*(frame.items() for frame in frames.values()), strict=True):
            label = columns[0][0]
            if code := _fit_column(label, {name: column for name, (_, column) in zip(frames, columns, strict=True)}):
                codes[label] = code
                named += [(label, name) for name in code.features + [f"{label} is missing"] * (code.fill is not None)]
        labels = next(iter(frames.values())).columns
        sources, features = zip(*named or [(labels[0], f"{labels[0]} is missing")], strict=True)
        mixed = len(codes) < len(labels) or any(not c.unchanged or c.fill is not None for c in codes.values())
        return cls(codes, list(features), list(sources), mixed)

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        """Float64 rows. A level that `fit` never saw sets no indicator, and a hole where it saw none is NaN."""
        blocks: list[np.ndarray] = []
        columns = dict(frame.items())
        for label, code in self.codes.items():
            holes = np.asarray(columns[label].isna(), dtype=bool)
            block = np.full((len(frame), len(code.features)), np.nan if code.fill is None else code.fill)
            if not holes.all():
                block[~holes] = code.values(present(columns[label]))
            blocks += [block] if code.fill is None else [block, holes[:, None]]
        return np.hstack(blocks) if blocks else np.ones((len(frame), 1))


def present(column: pd.Series) -> pd.Series:
    return column.dropna() if column.hasnans else column


def _fit_column(label: Hashable, columns: dict[str, pd.Series]) -> Code | None:
    parts = {name: part for name, column in columns.items() if len(part := present(column))}
    if not parts:
        return None
    kind, cells = _common_kind(label, parts), list(parts.values())
    has_levels = kind in ("text", "categories")
    code = (_fit_levels if has_levels else _fit_numbers if kind == "numbers" else _fit_times)(label, cells, kind)
    if sum(map(len, cells)) == sum(map(len, columns.values())):
        return code
    return code._replace(fill=0.0 if has_levels else _median([code.values(part) for part in cells]).item())


def _median(parts: list[np.ndarray]) -> np.generic:
    pooled = np.concatenate(parts).ravel()
    return np.partition(pooled, middle := (len(pooled) - 1) // 2)[middle]


def _kind(label: Hashable, cells: pd.Series) -> str:
    if isinstance(cells.dtype, pd.CategoricalDtype) or str(cells.dtype).startswith("dictionary"):
        return "categories"
    if cells.dtype.kind in "biuf":
        return "numbers"
    if cells.dtype.kind in "Mm":
        return "dates" if cells.dtype.kind == "M" else "durations"
    values = cells.to_numpy(dtype=object)
    inferred = pd.api.types.infer_dtype(values)
    if inferred == "complex" or (inferred != "string" and not all(map(pd.api.types.is_hashable, values))):
        fault = f"column {label!r} holds lists, arrays or complex numbers"
        raise ValueError(Message(fault, "; split it into plain columns or pass ", Argument("exclude", label)))
    return _KIND_OF_INFERRED.get(inferred, "numbers" if all(map(_is_number, values)) else "text")


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real | Decimal | np.bool_)


def _common_kind(label: Hashable, parts: dict[str, pd.Series]) -> str:
    kinds = {name: _kind(label, part) for name, part in parts.items()}
    declared = "categories" in kinds.values()
    if declared and len(set(kinds.values())) > 1:
        kinds = {name: _kind(label, part.astype(object)) for name, part in parts.items()}
    (first, kind), *others = kinds.items()
    for name, other in others:
        if other != kind:
            fault = f"column {label!r} holds {kind} in {first} but {other} in {name}"
            raise ValueError(Message(fault, "; give it one type in both frames or pass ", Argument("exclude", label)))
    return "categories" if declared else kind


def _fit_numbers(label: Hashable, parts: list[pd.Series], kind: str) -> Code:
    """Integers too wide for a float count from their pooled median."""
    floats = [part.to_numpy(dtype=np.float64) for part in parts]
    wide = all(np.isfinite(values).all() for values in floats) and any(map(_loses_digits, parts, floats))
    centre = int(_median(floats).item()) if wide else 0
    return Code(kind, [str(label)], partial(_numbers, centre), unchanged=centre == 0)


def _loses_digits(cells: pd.Series, floats: np.ndarray) -> bool:
    if cells.dtype.kind == "f":
        return False
    large = np.abs(floats) >= _EXACT_INTEGERS
    return bool(large.any()) and any(
        not isinstance(value, float) and abs(int(value)) > _EXACT_INTEGERS for value in cells[large].tolist()
    )


def _numbers(centre: int, cells: pd.Series) -> np.ndarray:
    if not centre:
        return cells.to_numpy(dtype=np.float64)[:, None]
    return np.array([float((int(v) if isinstance(v, np.integer) else v) - centre) for v in cells.tolist()])[:, None]


def _fit_times(label: Hashable, parts: list[pd.Series], kind: str) -> Code:
    """Seconds as floats; dates count from their pooled median, so that no precision is lost."""
    indexes = [_time_index(label, part, kind) for part in parts]
    if len({getattr(index, "tz", None) is None for index in indexes}) > 1:
        raise _mixed_zones(label)
    origin = _median([index.asi8 // TICKS_PER_SECOND[index.unit] for index in indexes]).item() if kind == "dates" else 0
    return Code(kind, [str(label)], partial(_seconds, label, kind, origin))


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
    aware = {getattr(value, "tzinfo", None) is not None for value in values}
    if len(aware) > 1:
        raise _mixed_zones(label)
    return pd.to_datetime(values, utc=aware.pop())


def _mixed_zones(label: Hashable) -> ValueError:
    return ValueError(
        f"column {label!r} has dates with a time zone and dates without; give them all one with tz_localize"
    )


def _fit_levels(label: Hashable, parts: list[pd.Series], kind: str) -> Code:
    codes, values = pd.factorize(np.concatenate([part.to_numpy(dtype=object) for part in parts]))
    # Sorted names, not first appearances, order the levels and break ties between their counts.
    name_codes, names = pd.factorize(np.array([_level_name(value) for value in values], object), sort=True)
    counts = np.bincount(name_codes[codes])
    own = np.arange(len(names))
    if len(names) > MAX_LEVELS:
        commonest = np.argsort(-counts, kind="stable")[:MAX_LEVELS]
        own = np.sort(commonest[counts[commonest] > 1])
    slots = np.array([len(own) + zlib.crc32(name.encode(errors="replace")) % HASH_BUCKETS for name in names])
    slots[own] = np.arange(len(own))
    used, slots = np.unique(slots, return_inverse=True)
    features = [f"{label}={names[level]}" for level in own]
    features += [f"{label} is rare (group {slot - len(own) + 1})" for slot in used[len(own) :]]
    slot_of = dict(zip(values, slots[name_codes].tolist(), strict=True))
    return Code(kind, features, partial(_indicators, slot_of, len(used)))


def _indicators(slot_of: dict[Hashable, int], width: int, cells: pd.Series) -> np.ndarray:
    codes, values = pd.factorize(cells.to_numpy(dtype=object))
    return np.array([slot_of.get(value, -1) for value in values])[codes, None] == np.arange(width)


def _level_name(value: object) -> str:
    """One name for values that compare equal, such as 1, 1.0 and True."""
    if isinstance(value, str):
        return value
    if _is_number(value):
        return str(int(value)) if float(value).is_integer() else str(float(value))
    return str(value)
