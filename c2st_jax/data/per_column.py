"""Each column of two samples on its own, with only the values that it has."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.data.encoder import Encoder
from c2st_jax.data.levels import commonest, pool_levels
from c2st_jax.data.missing import infinite
from c2st_jax.data.prepare import Prepared, prepare
from c2st_jax.data.tables import Columns, as_frames, is_table, select_columns

Pair = tuple[np.ndarray, np.ndarray]


class Feature(NamedTuple):
    """The `values` of each sample at the rows marked `present`, or at all of them.

    A whole column of categories has its `indicators`, and its values are then the numbers of its levels.
    """

    name: Hashable
    column: Hashable
    values: Pair
    present: Pair | None = None
    indicators: Pair | None = None


def as_features(
    x: object, y: object, nan_policy: str, columns: Columns, exclude: Columns
) -> tuple[list[Feature], Prepared, Prepared]:
    """And the samples with all their rows."""
    given, omits = {"x": x, "y": y}, nan_policy == "omit"
    if omits and (is_table(x) or is_table(y)):
        frames = select_columns(as_frames(given), columns, exclude)
        given, columns, exclude = {name: _without_infinity(frame) for name, frame in frames.items()}, None, None
    a, b = prepare(given, "propagate" if omits else nan_policy, columns, exclude)
    return list(_of_arrays(a, b, omits) if a.encoder is None else _of_frames(a, b, a.encoder, omits)), a, b


def _without_infinity(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.mask(cells) if (cells := infinite(frame)).any() else frame


def _feature(name: Hashable, column: Hashable, values: Pair, present: Pair | None) -> Feature:
    if present is None or (present[0].all() and present[1].all()):
        return Feature(name, column, values)
    return Feature(name, column, (values[0][present[0]], values[1][present[1]]), present)


def _of_arrays(a: Prepared, b: Prepared, omits: bool) -> Iterator[Feature]:
    for name, x, y in zip(a.features, a.rows.T, b.rows.T, strict=True):
        yield _feature(name, name, (x, y), (np.isfinite(x), np.isfinite(y)) if omits else None)


def _of_frames(a: Prepared, b: Prepared, encoder: Encoder, omits: bool) -> Iterator[Feature]:
    first = 0
    for (label, x), (_, y) in zip(a.frame.items(), b.frame.items(), strict=True):
        present = x.notna().to_numpy(bool), y.notna().to_numpy(bool)
        if (code := encoder.codes.get(label)) is None:
            yield _feature(str(label), label, (np.zeros(len(x)), np.zeros(len(y))), present)
            continue
        own = slice(first, first + len(code.features))
        first = own.stop + (code.fill is not None)
        for name, *values in zip(code.features, a.rows[:, own].T, b.rows[:, own].T, strict=True):
            yield _feature(name, label, tuple(values), present)
        if code.has_levels or code.kind == "ordered levels":
            names, numbers, _ = pool_levels([x[present[0]], y[present[1]]])
            whole = _feature(str(label), label, (a.rows[:, own], b.rows[:, own]), present)
            levels = numbers[: len(whole.values[0])], numbers[len(whole.values[0]) :]
            if not code.has_levels:
                for level in commonest(np.bincount(numbers)):
                    yield whole._replace(
                        name=f"{label}={names[level]}", values=(levels[0] == level, levels[1] == level)
                    )
            elif len(names) > 2:
                yield whole._replace(values=levels, indicators=whole.values)
        if code.fill is not None and not omits:
            yield Feature(f"{label} is missing", label, (~present[0], ~present[1]))
