"""Two variables measured on the same rows, to two checked matrices."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.data.arrays import as_matrix
from c2st_jax.data.frames import encode_frames
from c2st_jax.data.samples import check_nan_policy, complete_rows, is_table


class Variable(NamedTuple):
    """`features` names the columns of `rows`."""

    rows: np.ndarray
    features: list[str]


class Paired(NamedTuple):
    x: Variable
    y: Variable
    omitted: int


def as_paired(x: Any, y: Any, nan_policy: str) -> Paired:
    """As with two samples, missingness in a frame is a feature unless `nan_policy` is "omit"."""
    check_nan_policy(nan_policy)
    tables = {name: _as_table(values, name) for name, values in (("x", x), ("y", y))}
    if len(tables["x"]) != len(tables["y"]):
        raise ValueError(
            f"x has {len(tables['x'])} rows and y has {len(tables['y'])}. Row i of each must describe the same unit."
        )
    if all(isinstance(v, pd.Series | pd.DataFrame) for v in (x, y)) and not x.index.equals(y.index):
        raise ValueError(
            "x and y have different indexes, so it is unclear which rows belong together. Pair them by label with "
            "y.loc[x.index], or by position with y.set_axis(x.index)."
        )
    kept = np.ones(len(tables["x"]), bool)
    for name, table in tables.items():
        complete = complete_rows(table) if isinstance(table, pd.DataFrame) else np.isfinite(table).all(1)
        if nan_policy == "omit":
            kept &= complete
        elif nan_policy == "raise" and not isinstance(table, pd.DataFrame) and not complete.all():
            row, column = np.argwhere(~np.isfinite(table))[0]
            raise ValueError(
                f"{name} has {'NaN' if np.isnan(table[row, column]) else 'infinity'} in column {column} (first at row "
                f"{row}). Use nan_policy='omit' to drop such rows."
            )
    if kept.sum() < 2:
        raise ValueError(f"x and y have {kept.sum()} complete rows, which is too few.")
    variables = (_as_variable(tables[name][kept], values, name) for name, values in (("x", x), ("y", y)))
    return Paired(next(variables), next(variables), int((~kept).sum()))


def _as_table(values: Any, name: str) -> Any:
    if is_table(values):
        return pd.DataFrame(values.to_pandas() if hasattr(values, "to_pandas") else values)
    if _holds_labels(values):
        return pd.DataFrame({name: values})
    if isinstance(values, pd.Series) and values.hasnans:
        values = values.to_numpy(float, na_value=np.nan)
    return as_matrix(values, name)


def _holds_labels(values: Any) -> bool:
    may_hold_text = isinstance(values, list | tuple | pd.api.extensions.ExtensionArray) or (
        isinstance(values, np.ndarray) and values.dtype.kind in "UO"
    )
    return may_hold_text and any(isinstance(value, str) for value in values)


def _as_variable(table: Any, given: Any, name: str) -> Variable:
    if isinstance(table, pd.DataFrame):
        encoded = encode_frames(table.iloc[:1], table.iloc[1:], warns=False)
        return Variable(np.concatenate([encoded.x, encoded.y]), list(map(str, encoded.features)))
    if table.shape[1] == 1:
        label = getattr(given, "name", None)
        return Variable(table, [name if label is None else str(label)])
    return Variable(table, [f"{name}[{column}]" for column in range(table.shape[1])])


def from_origin(rows: np.ndarray) -> np.ndarray:
    """In float64. Integers too wide for that are first measured from their smallest value."""
    if rows.dtype.kind in "iu" and max(int(rows.max()), -int(rows.min())) > 2**53:
        rows = rows.astype(np.uint64) - rows.min(0).astype(np.uint64)
    return rows.astype(np.float64)
