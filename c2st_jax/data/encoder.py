"""The columns of data frames as numbers.

Every code is a function of the pooled values alone. One that depended on a row's sample or position would
create a difference between the samples.
"""

import contextlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message
from c2st_jax.core.limits import check_room
from c2st_jax.data.codes import Code, fit_numbers, is_number, pooled_median, present
from c2st_jax.data.levels import FEW_LEVELS, fit_levels, fit_order
from c2st_jax.data.times import fit_times, is_iso_text

# Columns of many levels share this room for their indicators.
_ROOM_IN_FEATURES, _ROOM_IN_CELLS = 1024, 2**24
_KIND_OF_INFERRED = {
    **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal", "boolean"], "numbers"),
    **dict.fromkeys(["datetime", "datetime64", "date", "period"], "dates"),
    **dict.fromkeys(["timedelta", "timedelta64", "time"], "durations"),
}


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
        codes, named, first = {}, [], next(iter(frames.values()))
        room = min(_ROOM_IN_FEATURES, _ROOM_IN_CELLS // max(sum(map(len, frames.values())), 1))
        room //= max(sum(dtype.kind not in "biufmM" for dtype in first.dtypes), 1)
        for columns in zip(*(frame.items() for frame in frames.values()), strict=True):
            label = columns[0][0]
            by_sample = {name: column for name, (_, column) in zip(frames, columns, strict=True)}
            if code := _fit_column(label, by_sample, room):
                codes[label] = code
                named += [(label, name) for name in code.features + [f"{label} is missing"] * (code.fill is not None)]
        labels = first.columns
        sources, features = zip(*named or [(labels[0], f"{labels[0]} is missing")], strict=True)
        mixed = len(codes) < len(labels) or any(not c.unchanged or c.fill is not None for c in codes.values())
        return cls(codes, list(features), list(sources), mixed)

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        """Float64 rows. A level that `fit` never saw sets no indicator, and a hole where it saw none is NaN."""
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


def _fit_column(label: Hashable, columns: dict[str, pd.Series], room: int) -> Code | None:
    parts = {name: part for name, column in columns.items() if len(part := present(column))}
    if not parts:
        return None
    cells = list(parts.values())
    kinds = {name: _kind(label, part) for name, part in parts.items()}
    code = None
    if {"text", "categories"} & {*kinds.values()}:
        code = fit_order(label, cells) or _fit_dates_in_disguise(label, cells)
    if code is None:
        kind = _common_kind(label, parts, kinds)
        if kind in ("text", "categories"):
            code = fit_levels(label, cells, kind, room)
        else:
            code = fit_numbers(label, cells) if kind == "numbers" else fit_times(label, cells, kind)
    if sum(map(len, cells)) == sum(map(len, columns.values())):
        return code
    return code._replace(fill=0.0 if code.has_levels else pooled_median([code.values(part) for part in cells]).item())


def _fit_dates_in_disguise(label: Hashable, parts: list[pd.Series]) -> Code | None:
    """ISO dates held as text, and dates held as too many categories."""
    if any(_is_declared(part) for part in parts):
        if pd.concat([part.drop_duplicates().astype(object) for part in parts]).nunique() <= FEW_LEVELS:
            return None
        parts = [part.astype(object) for part in parts]
    if all(is_iso_text(part) or _kind(label, part) == "dates" for part in parts):
        with contextlib.suppress(ValueError):  # what is no real date stays text
            return fit_times(label, parts, "dates")
    return None


def _is_declared(cells: pd.Series) -> bool:
    return isinstance(cells.dtype, pd.CategoricalDtype) or str(cells.dtype).startswith("dictionary")


def _kind(label: Hashable, cells: pd.Series) -> str:
    if _is_declared(cells):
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
    return _KIND_OF_INFERRED.get(inferred, "numbers" if all(map(is_number, values)) else "text")


def _common_kind(label: Hashable, parts: dict[str, pd.Series], kinds: dict[str, str]) -> str:
    declared = "categories" in kinds.values()
    if declared and len(set(kinds.values())) > 1:
        kinds = {name: _kind(label, part.astype(object)) for name, part in parts.items()}
    (first, kind), *others = kinds.items()
    for name, other in others:
        if other != kind:
            fault = f"column {label!r} holds {kind} in {first} but {other} in {name}"
            raise ValueError(Message(fault, "; give it one type in both frames or pass ", Argument("exclude", label)))
    return "categories" if declared else kind
