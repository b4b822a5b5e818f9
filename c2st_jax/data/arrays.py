"""Array-likes to numeric NumPy arrays, with their dtype kept."""

import numpy as np
import scipy.sparse

from c2st_jax.core.errors import Argument, Message
from c2st_jax.data.missing import require_finite

_MOST_DENSE_CELLS = 2**30


def as_numeric(values: object, name: str) -> np.ndarray:
    """Lists, NumPy, JAX and torch arrays, and sparse matrices. Missing values become NaN."""
    if isinstance(values, scipy.sparse.sparray | scipy.sparse.spmatrix):
        if np.prod(values.shape, dtype=float) > _MOST_DENSE_CELLS:
            raise ValueError(
                f"{name} is sparse with shape {values.shape}, too large to make dense. Keep fewer columns."
            )
        values = values.toarray()
    elif hasattr(values, "detach"):  # torch
        tensor = values.detach().cpu().to_dense()
        values = (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()
    elif isinstance(values, np.ma.MaskedArray) and values.mask.any():
        values = np.ma.filled(values.astype(np.float64), np.nan)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths. Give every row the same features.") from error
    kind = array.dtype.kind
    if kind in "fiub":
        return array
    if kind in "mM":
        missing, ticks = np.isnat(array), array.astype(f"{kind}8[ns]").view(np.int64)
        return np.where(missing, np.nan, ticks) if missing.any() else ticks
    if (kind == "V" and not array.dtype.names) or (kind == "O" and array.ndim and not _holds_text(array)):
        try:
            return array.astype(np.float64)  # bfloat16, Decimal, None
        except (TypeError, ValueError):
            pass
    advice = (
        "Pass the real and imaginary parts as columns" if kind == "c" else "Pass text and categories in a DataFrame"
    )
    raise TypeError(f"{name} must hold real numbers; got {type(values).__name__} of dtype {array.dtype}. {advice}.")


def _holds_text(array: np.ndarray) -> bool:
    return any(isinstance(value, str | bytes) for value in array.flat)


def as_matrix(values: object, name: str) -> np.ndarray:
    """(rows, features). A 1-D array is one feature."""
    array = as_numeric(values, name)
    if array.ndim not in (1, 2):
        advice = f" Flatten each row with {name}.reshape(len({name}), -1), or use batch_test." if array.ndim else ""
        raise ValueError(f"{name} must be 1-D or 2-D (rows, features); got shape {array.shape}.{advice}")
    if array.size == 0:
        raise ValueError(f"{name} is empty (shape {array.shape}). It needs at least 4 rows and 1 feature.")
    return array.reshape(len(array), -1)


def as_batches(xs: object, ys: object, nan_policy: str) -> tuple[np.ndarray, np.ndarray]:
    """(pairs, n, d) and (pairs, m, d). A 2-D array has one feature."""
    if nan_policy not in ("raise", "propagate"):
        raise ValueError(
            f"nan_policy must be 'raise' or 'propagate' in a batch, whose pairs have one size; got {nan_policy!r}."
        )
    batches = []
    for name, values in (("xs", xs), ("ys", ys)):
        array = as_numeric(values, name)
        if array.ndim not in (2, 3) or array.size == 0:
            raise ValueError(
                f"{name} must be (pairs, rows, features) or (pairs, rows), and not empty; got {array.shape}."
            )
        array = array.reshape(*array.shape[:2], -1)
        if nan_policy == "raise":
            advice = Message("With ", Argument("nan_policy", "propagate"), ", such pairs get a NaN p-value.")
            require_finite(array, name, range(array.shape[2]), advice)
        batches.append(array)
    x, y = batches
    if (len(x), x.shape[2]) != (len(y), y.shape[2]):
        raise ValueError(f"xs and ys must have the same pairs and features; got shapes {x.shape} and {y.shape}.")
    return x, y
