"""Choose columns of two data frames and encode them as finite arrays.

Every code is a function of the pooled values alone. One that depended on a row's sample or position would
create a difference between the samples.
"""

import datetime
import numbers
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

MAX_LEVELS = 24
HASH_BUCKETS = 8

_EXACT_INTEGERS = 2**53
_MIN_ROWS_TO_JUDGE = 8
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|idx|index|key|row)$)|[a-z](Id|ID)$")
_TIME_NAME = re.compile(r"(^|[\W_])(t|ts|time|timestamp|date|epoch)([\W_]|$)", re.IGNORECASE)
_KIND_OF_INFERRED = {
    **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal", "boolean"], "numbers"),
    **dict.fromkeys(["datetime", "datetime64", "date", "period"], "dates"),
    **dict.fromkeys(["timedelta", "timedelta64", "time"], "durations"),
}


@dataclass(frozen=True)
class EncodedFrames:
    """Two frames as finite float64 arrays with the same columns."""

    x: np.ndarray
    y: np.ndarray
    features: list[str]  # a readable name for each encoded column
    sources: list[Hashable]  # the frame's column that each encoded column came from
    mixed: bool  # False when the arrays are the frames' numbers, unchanged and one column each


@dataclass(frozen=True)
class _Block:
    """The encoding of one column, over the rows of x and then those of y."""

    features: dict[str, np.ndarray]
    unchanged: bool = False
    warning: str | None = None


def select_columns(
    x: pd.DataFrame, y: pd.DataFrame, *, columns: Any = None, exclude: Any = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Keep `columns`, drop `exclude` (each a name or a list), and put y's columns in x's order."""
    known = dict.fromkeys([*x.columns, *y.columns])
    chosen = list(known) if columns is None else _known_names(columns, "columns", known)
    dropped = set() if exclude is None else set(_known_names(exclude, "exclude", known))
    if repeated := _repeated(chosen):
        raise ValueError(f"columns= names {_listing(repeated)} more than once")
    kept = [name for name in chosen if name not in dropped]
    if not kept:
        raise ValueError("no columns are left to compare; check the frames, columns= and exclude=")
    lonely = []
    for sample, frame, other in (("x", x, y), ("y", y, x)):
        if repeated := [name for name in _repeated(frame.columns) if name in kept]:
            raise ValueError(f"{sample} has duplicate columns named {_listing(repeated)}; rename or drop them")
        present = set(other.columns)
        if absent := [name for name in kept if name not in present]:
            lonely.append(f"only {sample} has {_listing(absent)}")
    if lonely:
        raise ValueError(f"the columns differ: {', and '.join(lonely)}; rename them or use exclude=")
    return _take(x, kept), _take(y, kept)


def _take(frame: pd.DataFrame, names: list[Hashable]) -> pd.DataFrame:
    positions = {name: position for position, name in enumerate(frame.columns)}
    return frame.iloc[:, [positions[name] for name in names]]  # frame[[True, False]] would pick rows


def _known_names(choice: Any, argument: str, known: dict[Hashable, None]) -> list[Hashable]:
    is_label = isinstance(choice, tuple) and choice in known
    names = list(choice) if pd.api.types.is_list_like(choice) and not is_label else [choice]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"{argument}= names {_listing(unknown)}, which neither frame has; the columns are {_listing(known)}"
        )
    return names


def _repeated(names: Iterable[Hashable]) -> list[Hashable]:
    return [name for name, count in Counter(names).items() if count > 1]


def _listing(names: Iterable[Hashable], limit: int = 20) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit} more" if len(shown) > limit else "")


def encode_frames(x: pd.DataFrame, y: pd.DataFrame, *, warns: bool = True) -> EncodedFrames:
    """Encode two frames with the same column names, and warn about row ids and timestamps."""
    x, y = select_columns(x, y)
    encoded: list[tuple[Hashable, str, np.ndarray]] = []
    mixed = False
    for (label, in_x), (_, in_y) in zip(x.items(), y.items(), strict=True):
        block = _encode_column(label, in_x, in_y)
        if block.warning and warns:
            warnings.warn(f"column {label!r} {block.warning}", UserWarning, stacklevel=2)
        encoded += [(label, name, values) for name, values in block.features.items()]
        mixed |= not block.unchanged
    if not encoded:
        encoded = [(x.columns[0], f"{x.columns[0]} is missing", np.ones(len(x) + len(y)))]
    sources, features, vectors = zip(*encoded, strict=True)
    pooled = np.stack(vectors, axis=1, dtype=np.float64)
    return EncodedFrames(pooled[: len(x)], pooled[len(x) :], list(features), list(sources), mixed)


def _encode_column(label: Hashable, in_x: pd.Series, in_y: pd.Series) -> _Block:
    holes = [np.asarray(column.isna(), dtype=bool) for column in (in_x, in_y)]
    sides = [column[~hole] if hole.any() else column for column, hole in zip((in_x, in_y), holes, strict=True)]
    kinds = [_kind(label, side) for side in sides]
    kind = _common_kind(label, sides, kinds)
    missing = np.concatenate(holes)
    if kind is None:
        return _Block({})
    if kind in ("text", "categories"):
        block = _encode_levels(label, sides, declared=kind == "categories")
    elif kind == "numbers":
        block = _encode_numbers(label, sides)
    else:
        block = _encode_times(label, sides, kind)
    if not missing.any():
        return block
    features = {}
    for name, values in block.features.items():
        fill = False if values.dtype == bool else np.quantile(values, 0.5, method="lower")
        features[name] = np.full(len(missing), fill)
        features[name][~missing] = values
    return _Block({**features, f"{label} is missing": missing}, warning=block.warning)


def _kind(label: Hashable, present: pd.Series) -> str | None:
    if present.empty:
        return None
    if isinstance(present.dtype, pd.CategoricalDtype) or str(present.dtype).startswith("dictionary"):
        return "categories"
    if present.dtype.kind in "biuf":
        return "numbers"
    if present.dtype.kind in "Mm":
        return "dates" if present.dtype.kind == "M" else "durations"
    values = present.to_numpy(dtype=object)
    inferred = pd.api.types.infer_dtype(values)
    if inferred == "complex" or (inferred != "string" and not all(map(pd.api.types.is_hashable, values))):
        raise ValueError(
            f"column {label!r} holds lists, arrays or complex numbers; "
            f"split it into plain columns or pass exclude={label!r}"
        )
    return _KIND_OF_INFERRED.get(inferred, "numbers" if all(map(_is_number, values)) else "text")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | Decimal | np.bool_)


def _common_kind(label: Hashable, sides: list[pd.Series], kinds: list[str | None]) -> str | None:
    if None in kinds or kinds[0] == kinds[1]:
        return kinds[0] or kinds[1]
    if "categories" in kinds:
        kinds = [_kind(label, side.astype(object)) for side in sides]
        if kinds[0] == kinds[1]:
            return "categories"
    raise ValueError(
        f"column {label!r} holds {kinds[0]} in x but {kinds[1]} in y; "
        f"give it one type in both frames or pass exclude={label!r}"
    )


def _advice(label: Hashable, resemblance: str) -> str:
    return (
        f"looks like {resemblance}, which can tell the samples apart even when the data agree; "
        f"pass exclude={label!r} to leave it out"
    )


def _encode_numbers(label: Hashable, sides: list[pd.Series]) -> _Block:
    floats = [side.to_numpy(dtype=np.float64) if len(side) else np.empty(0) for side in sides]
    for sample, values in zip("xy", floats, strict=True):
        if not np.isfinite(values).all():
            raise ValueError(
                f"{sample} has an infinite value in column {label!r}; "
                "replace it with a number, or with NaN to count it as missing"
            )
    centre = 0
    if any(_loses_digits(side, values) for side, values in zip(sides, floats, strict=True)):
        centre = int(np.quantile(np.concatenate(floats), 0.5, method="lower"))
        floats = [np.array([_minus(value, centre) for value in side.tolist()], float) for side in sides]
    resemblance = _numbers_resemble(str(label), floats, centre)
    warning = resemblance and _advice(label, resemblance)
    return _Block({str(label): np.concatenate(floats)}, unchanged=centre == 0, warning=warning)


def _loses_digits(side: pd.Series, floats: np.ndarray) -> bool:
    if side.dtype.kind == "f":
        return False
    large = np.abs(floats) >= _EXACT_INTEGERS
    return bool(large.any()) and any(
        not isinstance(value, float) and abs(int(value)) > _EXACT_INTEGERS for value in side[large].tolist()
    )


def _minus(value: Any, centre: int) -> float:
    return float((int(value) if isinstance(value, np.integer) else value) - centre)


def _numbers_resemble(name: str, sides: list[np.ndarray], centre: int) -> str | None:
    if min(map(len, sides)) < _MIN_ROWS_TO_JUDGE:
        return None
    if all((side[1:] > side[:-1]).all() for side in sides):
        ends = [side[end] + float(centre) for side in sides for end in (0, -1)]
        named = _TIME_NAME.search(name) is not None
        # Seconds to nanoseconds since 1970, from 2001 to 2039.
        epoch = any(min(ends) / t >= 1e9 and max(ends) / t < 2.2e9 for t in _TICKS_PER_SECOND.values())
        if (named and epoch) or ((named or epoch) and _disjoint(*sides)):
            return "a timestamp"
    if not all((side == np.rint(side)).all() and len(np.unique(side)) == len(side) for side in sides):
        return None
    pooled = np.unique(np.concatenate(sides))
    if _ID_NAME.search(name) or all(map(_nearly_consecutive, sides)) or _nearly_consecutive(pooled):
        return "a row id"
    return None


def _nearly_consecutive(distinct: np.ndarray) -> bool:
    # Random integers this dense would repeat; a short column needs to be denser to show it.
    return bool(distinct.max() < distinct.min() + len(distinct) * (2 if len(distinct) >= 40 else 1))


def _disjoint(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(first.max() <= second.min() or second.max() <= first.min())


def _encode_times(label: Hashable, sides: list[pd.Series], kind: str) -> _Block:
    """Seconds as floats; dates count from their pooled median, so that no precision is lost."""
    indexes = [_time_index(label, side, kind) for side in sides if len(side)]
    if len({getattr(index, "tz", None) is None for index in indexes}) > 1:
        raise _mixed_zones(label)
    # Two parts, as nanoseconds overflow outside the years 1678 to 2261.
    parts = [np.divmod(index.asi8, _TICKS_PER_SECOND[index.unit]) for index in indexes]
    whole = np.concatenate([part[0] for part in parts])
    fraction = np.concatenate(
        [part[1] / _TICKS_PER_SECOND[index.unit] for part, index in zip(parts, indexes, strict=True)]
    )
    if kind == "durations":
        return _Block({str(label): whole + fraction})
    seconds = (whole - np.sort(whole)[(len(whole) - 1) // 2]) + fraction
    dates = np.split(seconds, [len(sides[0])])
    warning = None
    if min(map(len, dates)) >= _MIN_ROWS_TO_JUDGE and np.ptp(seconds) > 0:
        ordered = all((np.diff(side) >= 0).all() or (np.diff(side) <= 0).all() for side in dates)
        if ordered or _disjoint(*dates):
            warning = _advice(label, "a timestamp")
    return _Block({str(label): seconds}, warning=warning)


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


def _encode_levels(label: Hashable, sides: list[pd.Series], declared: bool) -> _Block:
    codes, values = pd.factorize(np.concatenate([side.to_numpy(dtype=object) for side in sides]))
    # Sorted names, not first appearances, order the levels and break ties between their counts.
    name_codes, names = pd.factorize(np.array([_level_name(value) for value in values], object), sort=True)
    codes = name_codes[codes]
    counts = np.bincount(codes)
    own = np.arange(len(names))
    if len(names) > MAX_LEVELS:
        commonest = np.argsort(-counts, kind="stable")[:MAX_LEVELS]
        own = np.sort(commonest[counts[commonest] > 1])
    features = {f"{label}={names[level]}": codes == level for level in own}
    if len(own) < len(names):
        buckets = np.array([zlib.crc32(name.encode(errors="replace")) % HASH_BUCKETS for name in names])
        buckets[own] = -1
        row_buckets = buckets[codes]
        for bucket in np.unique(buckets[buckets >= 0]):
            features[f"{label} is rare (group {bucket + 1})"] = row_buckets == bucket

    warning = None if declared else _numbers_as_text(label, values)
    if warning is None and min(map(len, sides)) >= _MIN_ROWS_TO_JUDGE:
        halves = np.split(codes, [len(sides[0])])
        if all(np.count_nonzero(np.bincount(half)) >= 0.95 * len(half) for half in halves):
            warning = _advice(label, "a row id, with a different value in each row")
    return _Block(features, warning=warning)


def _level_name(value: Any) -> str:
    """One name for values that compare equal, such as 1, 1.0 and True."""
    if isinstance(value, str):
        return value
    if _is_number(value):
        return str(int(value)) if float(value).is_integer() else str(float(value))
    return str(value)


def _numbers_as_text(label: Hashable, levels: np.ndarray) -> str | None:
    if len(levels) <= MAX_LEVELS:
        return None
    parsed = pd.to_numeric(pd.Series(levels).astype(str), errors="coerce")
    if parsed.notna().mean() <= 0.5:
        return None
    return (
        "holds mostly numbers but is read as categories, because some or all are text; convert it with "
        f"pandas.to_numeric, confirm with astype('category'), or pass exclude={label!r}"
    )
