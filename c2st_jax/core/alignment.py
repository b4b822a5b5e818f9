"""Samples stored at different precisions, or with their columns in different orders."""

import re
from collections.abc import Iterable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np

Table = TypeVar("Table")

# By the names that NumPy, JAX, torch, pandas and Arrow give them, the coarsest first.
_NARROW_FLOATS = {"bfloat16": jnp.bfloat16, "float16|halffloat": np.float16, r"float32|^float\[": np.float32}


def coarsest_float(dtypes: Iterable[object]) -> type | None:
    """None if the dtypes are equal, or if none is a float. 0.1 in float32 is not 0.1 in float64."""
    dtypes = list(dtypes)
    if all(dtype is dtypes[0] for dtype in dtypes):
        return None
    names = {str(dtype).lower() for dtype in dtypes}
    known = _NARROW_FLOATS | {"float64|double": np.float64}
    found = (kind for pattern, kind in known.items() if any(re.search(pattern, name) for name in names))
    return next(found, None) if len(names) > 1 else None


def rounded_to(values: np.ndarray, kind: type | None) -> np.ndarray:
    """Floats with only the digits of that type. A value too large for it stays as it is."""
    if kind is None:
        return values
    wide = np.result_type(values.dtype, np.float32, np.float64 if kind is np.float64 else np.float32)
    with np.errstate(over="ignore"):
        rounded = values.astype(kind).astype(wide, copy=False)
    return np.where(np.isinf(rounded), values, rounded)


def in_order_of(model: object, table: Table, name: str) -> Table:
    """The table with its columns in the model's order, if both have column names."""
    wanted, own = (list(getattr(each, "column_names", getattr(each, "columns", ()))) for each in (model, table))
    if not wanted or not own or wanted == own:
        return table
    if len(set(own)) < len(own) or set(own) != set(wanted) or len(own) != len(wanted):
        raise ValueError(f"{name} has the columns {own[:20]}, and the first sample {wanted[:20]}. Give all the same.")
    return table.select(wanted) if hasattr(table, "column_names") else table[wanted]  # type: ignore[attr-defined,index]
