"""Encodes the columns of data frames as numbers, and reads the columns back from the encoded rows.

Numbers stay numbers, dates and durations become seconds, ordered levels become their place in the order, and other
levels become indicators. Free text is left to `texts`. A column with missing values gains one more indicator, which
marks them.

Every code is a function of the pooled values alone, since one that depended on a row's sample or position would create
a difference between the samples. Below, `parts` are a column's values in each sample, without the missing ones.
"""

import contextlib
import datetime
import hashlib
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import NamedTuple, Self, TypeGuard

import numpy as np
import pandas as pd

from c2st_jax.core.column import FREE_TEXT, UNORDERED_KINDS, Column
from c2st_jax.core.errors import Argument, Message, warn
from c2st_jax.core.limits import check_room
from c2st_jax.core.rescaling import coarsest_float, rounded_to
from c2st_jax.data.cells import FEW_LEVELS
from c2st_jax.data.texts import TextCode, as_text, is_free_text

# These heuristics bound a column's features. Its commonest levels have an indicator each, and the others share hashed
# groups. Any column may have the few, and it gets up to the most if there is room.
MOST_LEVELS = 100
_FEW_GROUPS = 8
MOST_GROUPS = 32
_FEWEST_TELLING_ROWS = 5  # for an indicator beyond the first FEW_LEVELS
# All the columns of levels share this room for their indicators.
_ROOM_IN_FEATURES = 1024
_ROOM_IN_CELLS = 2**24

_MOST_SPELLINGS = 2000  # that are compared
_EXACT_INTEGERS = 2**53  # in float64
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_ISO_DATE = re.compile(
    r"((19|20)\d\d-\d\d$|\d{4}-\d\d(?=-))(-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(?P<zone> ?(Z|[+-]\d\d(:?\d\d)?))?)?)?"
)
_MIXED_ZONES = "column {!r} has dates with a time zone and dates without; give them all one with tz_localize"
_KIND_OF_INFERRED = {
    **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal", "boolean"], "numbers"),
    **dict.fromkeys(["datetime", "datetime64", "date", "period"], "dates"),
    **dict.fromkeys(["timedelta", "timedelta64", "time"], "durations"),
}


class Misfit(ValueError):
    """The column `label` holds kinds of value in two samples that cannot be compared, as `words` say."""

    def __init__(self, message: str, label: Hashable = None, words: str = "") -> None:
        super().__init__(message)
        self.label, self.words = label, words


class Code(NamedTuple):
    """How one column is encoded. `values` takes its present cells, and returns a column for each of `features`.

    Missing cells take `fill`. It is None if the column had none when fitted, and then no feature marks them.
    The last four fields are those of `Column`, which puts the values back into words.
    """

    kind: str
    features: list[str]
    values: Callable[[pd.Series], np.ndarray]
    unchanged: bool = False
    fill: float | None = None
    levels: tuple[str, ...] = ()
    origin: int = 0
    rare: int = 0
    zone: datetime.tzinfo | None = None

    @property
    def has_levels(self) -> bool:
        return self.kind in UNORDERED_KINDS  # Ordered levels are one number, and have no indicators.


@dataclass(frozen=True)
class Encoder:
    """The code of every column that has values. `features` names each encoded column, and `sources` its origin.

    `mixed` is False when the rows are the frame's numbers, unchanged and one column each.
    """

    codes: dict[Hashable, Code]
    features: list[Hashable]
    sources: list[Hashable]
    mixed: bool

    @classmethod
    def fit(cls, frames: Mapping[str, pd.DataFrame]) -> Self:
        """Pools any number of frames with the same columns in the same order. Only errors use their names."""
        first = next(iter(frames.values()))
        rows = sum(len(frame) for frame in frames.values())
        level_columns = sum(dtype.kind not in "biufmM" for dtype in first.dtypes)
        room = min(_ROOM_IN_FEATURES, _ROOM_IN_CELLS // max(rows, 1)) // max(level_columns, 1)
        codes = {}
        features: list[Hashable] = []
        sources: list[Hashable] = []
        for items in zip(*(frame.items() for frame in frames.values()), strict=True):
            label = items[0][0]
            columns = {name: column for name, (_, column) in zip(frames, items, strict=True)}
            if code := _fit_column(label, columns, room):
                codes[label] = code
                names = code.features if code.fill is None else [*code.features, f"{label} is missing"]
                features += names
                sources += [label] * len(names)
        if not codes:
            return cls({}, [f"{first.columns[0]} is missing"], [first.columns[0]], mixed=True)
        unchanged = all(code.unchanged and code.fill is None for code in codes.values())
        return cls(codes, features, sources, mixed=len(codes) < first.shape[1] or not unchanged)

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        """Returns float64 rows. A level that `fit` never saw sets no indicator, and a hole where it saw none is NaN."""
        shape = f"{len(frame):,} rows of {len(self.features):,} features"
        check_room(f"Encoding {shape}", 16 * len(frame) * len(self.features), "Use fewer rows or columns.")
        blocks: list[np.ndarray] = []
        columns = dict(frame.items())
        for label, code in self.codes.items():
            holes = np.asarray(columns[label].isna(), dtype=bool)
            block = np.full((len(frame), len(code.features)), np.nan if code.fill is None else code.fill)
            if not holes.all():
                block[~holes] = code.values(present(columns[label]))
            blocks += [block] if code.fill is None else [block, holes[:, None]]
        return np.hstack(blocks) if blocks else np.ones((len(frame), 1))


def columns_of(
    rows: np.ndarray,
    n: int,
    sources: Sequence[Hashable],
    encoder: Encoder | None,
    texts: Mapping[Hashable, np.ndarray] | None = None,
) -> list[Column]:
    """Reads the user's columns back from pooled encoded rows, of which the first n are x."""
    features = np.array(rows.T, np.float64, order="C")
    if encoder is None or not encoder.codes:
        return [Column(name, values, n) for name, values in zip(sources, features, strict=True)]
    columns = []
    for label, code in encoder.codes.items():
        block, features = np.split(features, [len(code.features)])
        values = block.argmax(0).astype(np.float64) if code.has_levels else block[0]
        if code.fill is not None:
            values[features[0] > 0] = np.nan
            features = features[1:]
        columns.append(
            Column(
                label, values, n, code.kind, code.levels, code.origin, code.rare, code.zone, (texts or {}).get(label)
            )
        )
    return columns


def present(column: pd.Series) -> pd.Series:
    return column.dropna() if column.hasnans else column


def _fit_column(label: Hashable, columns: dict[str, pd.Series], room: int) -> Code | None:
    """Returns None if the column has no values. Holes take the pooled median, or among levels set no indicator."""
    parts = {name: present(column) for name, column in columns.items()}
    has_holes = any(len(parts[name]) < len(columns[name]) for name in columns)
    parts = {name: part for name, part in parts.items() if len(part)}
    if not parts:
        return None
    code = _fit_values(label, parts, room)
    if not has_holes:
        return code
    fill = (
        0.0
        if code.has_levels or code.kind == FREE_TEXT
        else _pooled_median([code.values(part) for part in parts.values()])
    )
    return code._replace(fill=fill)


def _fit_values(label: Hashable, by_sample: dict[str, pd.Series], room: int) -> Code:
    parts = list(by_sample.values())
    kinds = {name: kind_of(label, part) for name, part in by_sample.items()}
    has_levels = any(kind in UNORDERED_KINDS for kind in kinds.values())
    if has_levels and (code := _fit_order(label, parts) or _fit_dates_in_disguise(label, parts)):
        return code
    kind = _common_kind(label, by_sample, kinds)
    if kind in UNORDERED_KINDS:
        return _fit_levels(label, parts, kind, room)
    return _fit_numbers(label, parts) if kind == "numbers" else _fit_times(label, parts, kind)


def kind_of(label: Hashable, cells: pd.Series) -> str:
    """Returns "numbers", "dates", "durations", "text" or "categories"."""
    if _is_categorical(cells):
        return "categories"
    if cells.dtype.kind in "biuf":
        return "numbers"
    if cells.dtype.kind in "Mm":
        return "dates" if cells.dtype.kind == "M" else "durations"
    values = cells.to_numpy(dtype=object)
    inferred = pd.api.types.infer_dtype(values)
    if inferred == "complex" or (inferred != "string" and not all(map(pd.api.types.is_hashable, values))):
        fault = f"column {label!r} holds lists, arrays or complex numbers"
        fix = Message("; split it into plain columns or pass ", Argument("exclude", label))
        raise Misfit(Message(fault, fix), label, "holds lists, arrays or complex numbers")
    return _KIND_OF_INFERRED.get(inferred, "numbers" if all(map(_is_number, values)) else "text")


def _common_kind(label: Hashable, by_sample: dict[str, pd.Series], kinds: dict[str, str]) -> str:
    """Categories in one sample go with plain values in another, provided that they hold the same kind of value."""
    has_categories = "categories" in kinds.values()
    if has_categories and len(set(kinds.values())) > 1:
        kinds = {name: kind_of(label, part.astype(object)) for name, part in by_sample.items()}
    first, *others = kinds
    for name in others:
        if kinds[name] != kinds[first]:
            fault = f"column {label!r} holds {kinds[first]} in {first} but {kinds[name]} in {name}"
            fix = Message("; give it one type in both frames or pass ", Argument("exclude", label))
            raise Misfit(Message(fault, fix), label, f"held {kinds[first]}, and now holds {kinds[name]}")
    return "categories" if has_categories else kinds[first]


def _is_categorical(cells: pd.Series) -> bool:
    return isinstance(cells.dtype, pd.CategoricalDtype) or str(cells.dtype).startswith("dictionary")  # Arrow's name


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, Real | Decimal | np.bool_)


def _pooled_median(parts: list[np.ndarray]) -> float:
    """Returns the lower median, which is one of the values, so that an integer stays exact."""
    pooled = np.concatenate(parts).ravel()
    middle = (len(pooled) - 1) // 2
    return np.partition(pooled, middle)[middle].item()


def _fit_numbers(label: Hashable, parts: list[pd.Series]) -> Code:
    """Integers too wide for a float count from their pooled median, unless another sample has rounded them."""
    if precision := coarsest_float(part.dtype for part in parts):
        return Code("numbers", [str(label)], partial(_floats, precision), unchanged=True)
    floats = [part.to_numpy(dtype=np.float64) for part in parts]
    if all(np.isfinite(values).all() for values in floats) and any(map(_loses_digits, parts, floats)):
        origin = int(_pooled_median(floats))
        return Code("numbers", [str(label)], partial(_offsets, origin), origin=origin)
    are_flags = all(pd.api.types.infer_dtype(part) == "boolean" for part in parts)
    levels = ("False", "True") if are_flags else ()
    return Code("numbers", [str(label)], partial(_floats, None), unchanged=True, levels=levels)


def _loses_digits(cells: pd.Series, floats: np.ndarray) -> bool:
    large = np.abs(floats) >= _EXACT_INTEGERS
    if cells.dtype.kind == "f" or not large.any():
        return False
    return any(not isinstance(value, float) and abs(int(value)) > _EXACT_INTEGERS for value in cells[large].tolist())


def _floats(precision: type | None, cells: pd.Series) -> np.ndarray:
    return rounded_to(cells.to_numpy(dtype=np.float64), precision)[:, None]


def _offsets(origin: int, cells: pd.Series) -> np.ndarray:
    exact = (int(value) if isinstance(value, np.integer) else value for value in cells.tolist())
    return np.array([float(value - origin) for value in exact])[:, None]


class Levels(NamedTuple):
    """The sorted names of the pooled levels, each pooled row's number among them, and each distinct value's."""

    names: np.ndarray
    numbers: np.ndarray
    number_of: dict[Hashable, int]


def pool_levels(parts: list[pd.Series]) -> Levels:
    codes, values = pd.factorize(np.concatenate([part.to_numpy(dtype=object) for part in parts]))
    precision = coarsest_float(getattr(part.dtype, "categories", part).dtype for part in parts)
    # Sorted names, not first appearances, order the levels and break ties between their counts.
    numbers, names = pd.factorize(np.array([level_name(value, precision) for value in values], object), sort=True)
    return Levels(names, numbers[codes], dict(zip(values, numbers.tolist(), strict=True)))


def level_name(value: object, precision: type | None) -> str:
    """Gives one name to values that mean the same, such as 1, 1.0 and True, or b"UP" and "UP "."""
    if isinstance(value, str | bytes):
        return as_text(value)
    if not _is_number(value):
        return str(pd.Timestamp(value) if isinstance(value, datetime.date | np.datetime64) else value)
    number = value if precision is None else rounded_to(np.array(float(value)), precision).item()
    return str(int(number)) if float(number).is_integer() else str(float(number))


def commonest(counts: np.ndarray, most: int = MOST_LEVELS) -> np.ndarray:
    """Returns the numbers of the levels that are worth an indicator each."""
    if len(counts) <= FEW_LEVELS:
        return np.arange(len(counts))
    order = np.argsort(-counts, kind="stable")[:most]
    fewest_rows = np.where(np.arange(len(order)) < FEW_LEVELS, 2, _FEWEST_TELLING_ROWS)
    return np.sort(order[counts[order] >= fewest_rows])


def _fit_levels(label: Hashable, parts: list[pd.Series], kind: str, room: int) -> Code:
    """Keeps within about `room` indicators by hashing the rare levels into groups (Weinberger et al., 2009).

    Rare levels that favour one sample still unbalance the random group that they share. Those seen once cannot,
    and would only blur it, so they have a feature apart.
    """
    names, numbers, number_of = pool_levels(parts)
    counts = np.bincount(numbers)
    if is_free_text(names, counts, kind == "categories"):
        text = TextCode.fit(f"Column {label!r}", names, counts)
        return Code(FREE_TEXT, text.features(str(label)), text.values)
    first, *others = np.split(numbers, np.cumsum([len(part) for part in parts])[:-1])
    if twins := next(filter(None, (_respelt(names, first, other) for other in others)), None):
        warn(
            f"column {label!r} has {twins[0][:40]!r} in one sample and {twins[1][:40]!r} in the other, which "
            "count as different levels; if they mean the same, spell them alike, or check the files' encoding"
        )
    groups = int(np.clip(room // 4, _FEW_GROUPS, MOST_GROUPS))
    common = commonest(counts, int(np.clip(room - groups, FEW_LEVELS, MOST_LEVELS)))
    # The slots are the common levels, then the groups, then the one for levels seen once. Empty slots are dropped.
    slot_names = [*names[common], *(f"rare (group {group + 1})" for group in range(groups)), "seen once"]
    slots = np.full(len(names), len(common) + groups)
    # A CRC would deal names such as a1, a2, a3 out evenly, and so cancel their differences.
    hashes = (hashlib.blake2b(name.encode(errors="replace"), digest_size=4).digest() for name in names[counts > 1])
    slots[counts > 1] = [len(common) + int.from_bytes(digest) % groups for digest in hashes]
    slots[common] = np.arange(len(common))
    used, slots = np.unique(slots, return_inverse=True)
    slot_of = dict(zip(number_of, slots[list(number_of.values())].tolist(), strict=True))
    levels = tuple(slot_names[slot] for slot in used)
    features = [f"{label}={name}" for name in levels[: len(common)]]
    features += [f"{label} is {name}" for name in levels[len(common) :]]
    return Code(kind, features, partial(_indicators, slot_of, len(used)), levels=levels, rare=len(used) - len(common))


def _respelt(names: np.ndarray, x: np.ndarray, y: np.ndarray) -> tuple[str, str] | None:
    """Finds a level of one sample alone, and one of the other that differs from it in case or accents."""
    counts = [np.bincount(side, minlength=len(names)) for side in (x, y)]
    for here, there in (counts, counts[::-1]):
        only_here = np.flatnonzero((here > 0) & (there == 0))
        if only_here.size:
            commonest_there = names[np.argsort(-there)[: min(np.count_nonzero(there), _MOST_SPELLINGS)]]
            spelling = {_skeleton(name): name for name in commonest_there}
            for level in only_here[np.argsort(-here[only_here])[:_MOST_SPELLINGS]]:
                if twin := spelling.get(_skeleton(names[level])):
                    return names[level], twin
    return None


def _skeleton(name: str) -> str:
    """Drops case, and if the name is mostly ASCII the other letters, which a wrong encoding mars."""
    plain = name.casefold().rstrip(".")
    plain = {"true": "1", "false": "0"}.get(plain, plain)  # The encoder names booleans 1 and 0.
    latin = re.sub(r"[^ -~]", "", plain)
    return latin if len(latin) > max(len(plain) / 2, 2) else plain


def _look_up(place_of: dict[Hashable, int], unknown: float, cells: pd.Series) -> np.ndarray:
    codes, values = pd.factorize(cells.to_numpy(dtype=object))
    return np.array([place_of.get(value, unknown) for value in values])[codes, None]


def _indicators(slot_of: dict[Hashable, int], width: int, cells: pd.Series) -> np.ndarray:
    return _look_up(slot_of, -1, cells) == np.arange(width)


def _fit_order(label: Hashable, parts: list[pd.Series]) -> Code | None:
    """Returns None unless one sample declares an order that holds every level, and no other contradicts it."""
    orders = [_declared_order(part) for part in parts]
    longest = max(orders, key=len)
    if not longest:
        return None
    place_of = {level: place for place, level in enumerate(longest)}
    values = partial(_look_up, place_of, np.nan)
    for part, order in zip(parts, orders, strict=True):
        places = [place_of[level] for level in order if level in place_of]
        if (np.diff(places) <= 0).any() or np.isnan(values(part)).any():
            return None
    return Code("ordered levels", [str(label)], values, levels=tuple(map(str, longest)))


def _declared_order(cells: pd.Series) -> list[Hashable]:
    if isinstance(cells.dtype, pd.ArrowDtype) and getattr(cells.dtype.pyarrow_dtype, "ordered", False):
        cells = cells.array.__arrow_array__().to_pandas()
    return list(cells.dtype.categories) if getattr(cells.dtype, "ordered", False) else []


def is_iso_text(cells: pd.Series) -> bool:
    return all(isinstance(cell, str) and _ISO_DATE.fullmatch(cell) for cell in cells)


def _fit_dates_in_disguise(label: Hashable, parts: list[pd.Series]) -> Code | None:
    """Reads ISO text as dates, and so too categories of dates that are too many for an indicator each."""
    if any(_is_categorical(part) for part in parts):
        if pd.concat([part.drop_duplicates().astype(object) for part in parts]).nunique() <= FEW_LEVELS:
            return None
        parts = [part.astype(object) for part in parts]
    if all(is_iso_text(part) or kind_of(label, part) == "dates" for part in parts):
        with contextlib.suppress(ValueError):  # What is no real date stays text.
            return _fit_times(label, parts, "dates")
    return None


def _fit_times(label: Hashable, parts: list[pd.Series], kind: str) -> Code:
    """Dates count from their pooled median, so that no precision is lost."""
    indexes = [_time_index(label, part, kind) for part in parts]
    zones = [getattr(index, "tz", None) for index in indexes]
    if len({zone is None for zone in zones}) > 1:
        raise Misfit(_MIXED_ZONES.format(label), label, "has dates with a time zone and dates without")
    seconds = [index.asi8 // TICKS_PER_SECOND[index.unit] for index in indexes]
    origin = int(_pooled_median(seconds)) if kind == "dates" else 0
    return Code(kind, [str(label)], partial(seconds_from, label, kind, origin), origin=origin, zone=zones[0])


def seconds_from(label: Hashable, kind: str, origin: int, cells: pd.Series) -> np.ndarray:
    index = _time_index(label, cells, kind)
    # Whole seconds are split off, because nanoseconds overflow outside the years 1678 to 2261.
    whole, ticks = np.divmod(index.asi8, TICKS_PER_SECOND[index.unit])
    return ((whole - origin) + ticks / TICKS_PER_SECOND[index.unit])[:, None]


def _time_index(label: Hashable, cells: pd.Series, kind: str) -> pd.DatetimeIndex | pd.TimedeltaIndex:
    if cells.dtype.kind in "Mm" and not isinstance(cells.dtype, pd.ArrowDtype):
        return pd.Index(cells)
    values = cells.tolist()
    if isinstance(values[0], datetime.time):
        return pd.to_timedelta([value.replace(tzinfo=None).isoformat() for value in values])
    if kind == "durations":
        return pd.to_timedelta(values)
    if isinstance(values[0], pd.Period):
        values = [value.start_time for value in values]
    has_zone = _has_zone(values[0])
    if any(_has_zone(value) != has_zone for value in values):
        raise Misfit(_MIXED_ZONES.format(label), label, "has dates with a time zone and dates without")
    return pd.to_datetime(values, utc=has_zone, format="ISO8601" if isinstance(values[0], str) else None)


def _has_zone(value: object) -> bool:
    if isinstance(value, str):
        match = _ISO_DATE.fullmatch(value)
        return bool(match and match["zone"])
    return getattr(value, "tzinfo", None) is not None
