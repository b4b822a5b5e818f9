"""The rule for NaN and infinity."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message

OMIT_THEM = Message("Use ", Argument("nan_policy", "omit"), " to drop such rows.")


def unusable(table: np.ndarray | pd.DataFrame) -> np.ndarray:
    """Which cells are missing or infinite."""
    if isinstance(table, np.ndarray):
        return ~np.isfinite(table)
    return table.isna().to_numpy(bool) | infinite(table)


def infinite(frame: pd.DataFrame) -> np.ndarray:
    """Only columns that can hold infinity are asked: Arrow would cast it to True."""
    found, asked = np.zeros(frame.shape, bool), [dtype.kind in "fO" for dtype in frame.dtypes]
    found[:, asked] = frame.iloc[:, asked].isin([np.inf, -np.inf]).to_numpy(bool)
    return found


def require_finite(values: np.ndarray, name: str, columns: Sequence[Hashable], advice: str = OMIT_THEM) -> None:
    """`values` is (rows, columns), or (pairs, rows, columns)."""
    if (bad := unusable(values)).any():
        *pair, row, column = first = np.argwhere(bad)[0]
        kind = "NaN" if np.isnan(values[tuple(first)]) else "infinity"
        place = f"pair {pair[0]}, row {row}" if pair else f"row {row}"
        raise ValueError(Message(f"{name} has {kind} in column {columns[column]!r} (first at {place}). ", advice))
