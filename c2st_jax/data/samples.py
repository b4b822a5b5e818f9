"""Two samples as users pass them, to two checked numeric matrices with their names."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from c2st_jax.data.arrays import as_matrix
from c2st_jax.data.frames import encode_frames, select_columns
from c2st_jax.data.groups import as_blocks, check_labels


@dataclasses.dataclass(frozen=True)
class Samples:
    """`features` names each column of x and y, and `sources` the user's column that it encodes.

    `mixed` says that columns were encoded, so that their units cannot be compared. Each `group`
    consecutive rows are one group. `given` counts the rows passed, and `omitted` those with missing values.
    """

    x: np.ndarray
    y: np.ndarray
    x_index: pd.Index
    y_index: pd.Index
    features: list[Any]
    sources: list[Any]
    mixed: bool = False
    given: tuple[int, int] = (0, 0)
    omitted: tuple[int, int] = (0, 0)
    group: int = 1

    def take(self, x_rows: np.ndarray, y_rows: np.ndarray, **changes: Any) -> "Samples":
        rows = {"x": self.x[x_rows], "y": self.y[y_rows]}
        return dataclasses.replace(self, x_index=self.x_index[x_rows], y_index=self.y_index[y_rows], **rows, **changes)


def as_samples(
    x: Any,
    y: Any,
    *,
    nan_policy: str = "raise",
    columns: Any = None,
    exclude: Any = None,
    groups: Any = None,
    seed: int = 0,
) -> Samples:
    check_nan_policy(nan_policy)
    if is_table(x) or is_table(y):
        x, y = _as_frames(x, y)
        if groups is not None and not isinstance(groups, tuple | list):
            x, y, groups = _pop_column(x, y, groups)
        x, y = select_columns(x, y, columns=columns, exclude=exclude)
        kept = [complete_rows(frame) if nan_policy == "omit" else np.ones(len(frame), bool) for frame in (x, y)]
        _check_rows_left(kept)
        samples = _from_frames(x[kept[0]], y[kept[1]])
    else:
        samples = _from_arrays(x, y, columns, exclude)
        kept = [_finite_rows(samples, name, nan_policy) for name in "xy"]
        _check_rows_left(kept)
        if not all(rows.all() for rows in kept):
            samples = samples.take(*kept)
    n, m = map(len, kept)
    samples = dataclasses.replace(samples, given=(n, m), omitted=(n - len(samples.x), m - len(samples.y)))
    if groups is None:
        return samples
    x_labels, y_labels = check_labels(groups, n, m)
    blocks = as_blocks(x_labels[kept[0]], y_labels[kept[1]], np.random.default_rng([seed, 1]))
    return samples.take(blocks.x_rows, blocks.y_rows, group=blocks.size)


def check_nan_policy(nan_policy: str) -> None:
    if nan_policy not in ("raise", "omit", "propagate"):
        raise ValueError(f"nan_policy must be 'raise', 'omit' or 'propagate'; got {nan_policy!r}.")


def is_table(values: Any) -> bool:
    """A numeric Series is an array with an index: NaN in it is an error, not a feature."""
    if isinstance(values, pd.Series):
        return not pd.api.types.is_numeric_dtype(values)
    return isinstance(values, pd.DataFrame | pd.Categorical) or hasattr(values, "to_pandas")


def _as_frames(x: Any, y: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Columns without names of their own are matched to the other sample's by position."""
    x, y = (values.to_pandas() if hasattr(values, "to_pandas") else values for values in (x, y))
    if isinstance(x, pd.DataFrame) and isinstance(y, pd.DataFrame):
        return x, y
    a, b = (
        pd.DataFrame(v if is_table(v) or isinstance(v, pd.Series) else as_matrix(v, name))
        for v, name in ((x, "x"), (y, "y"))
    )
    _check_same_width(a.shape[1], b.shape[1])
    names = (b if isinstance(y, pd.DataFrame) else a).columns
    return a.set_axis(names, axis=1), b.set_axis(names, axis=1)


def _pop_column(x: pd.DataFrame, y: pd.DataFrame, name: Any) -> tuple[pd.DataFrame, pd.DataFrame, Any]:
    if name not in x.columns or name not in y.columns:
        raise ValueError(f"groups={name!r} is not a column of both frames. Name one, or give (x's labels, y's labels).")
    return x.drop(columns=name), y.drop(columns=name), (x[name], y[name])


def complete_rows(frame: pd.DataFrame) -> np.ndarray:
    return ~(frame.isna() | frame.isin([np.inf, -np.inf])).any(axis=1).to_numpy()


def _check_rows_left(kept: list[np.ndarray]) -> None:
    for name, rows in zip("xy", kept, strict=True):
        if not rows.any():
            cause = "Every row has a missing value; exclude the empty columns." if len(rows) else "It needs at least 4."
            raise ValueError(f"{name} has no rows to test. {cause}")


def _check_same_width(x_width: int, y_width: int) -> None:
    if x_width != y_width:
        raise ValueError(
            f"x has {x_width} columns and y has {y_width}. Both need the same features, with one row an observation."
        )


def _from_frames(x: pd.DataFrame, y: pd.DataFrame) -> Samples:
    encoded = encode_frames(x, y)
    return Samples(encoded.x, encoded.y, x.index, y.index, encoded.features, encoded.sources, encoded.mixed)


def _from_arrays(x: Any, y: Any, columns: Any, exclude: Any) -> Samples:
    a, b = as_matrix(x, "x"), as_matrix(y, "y")
    _check_same_width(a.shape[1], b.shape[1])
    names: list[Any] = list(range(a.shape[1]))
    if columns is not None or exclude is not None:
        positions = pd.DataFrame(columns=names)
        names = list(select_columns(positions, positions, columns=columns, exclude=exclude)[0].columns)
        a, b = a[:, names], b[:, names]
    if isinstance(x, pd.Series) and x.name is not None:
        names = [x.name]
    x_index, y_index = (
        v.index if isinstance(v, pd.Series) else pd.RangeIndex(len(rows)) for v, rows in ((x, a), (y, b))
    )
    return Samples(a, b, x_index, y_index, names, names)


def _finite_rows(samples: Samples, name: str, nan_policy: str) -> np.ndarray:
    values = getattr(samples, name)
    finite = np.isfinite(values)
    if nan_policy == "propagate" or finite.all():
        return np.ones(len(values), bool)
    if nan_policy == "raise":
        row, column = np.argwhere(~finite)[0]
        kind = "NaN" if np.isnan(values[row, column]) else "infinity"
        raise ValueError(
            f"{name} has {kind} in column {samples.features[column]!r} (first at row {row}). "
            "Use nan_policy='omit' to drop such rows."
        )
    return finite.all(1)
