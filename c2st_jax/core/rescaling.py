"""Takes a user's data to float32, on the host, so that the cast loses nothing that a test needs.

`to_float32` first makes whatever change the method is invariant to: it ranks the values, or shifts and scales them, and
returns that rescaling. Samples that were stored differently are made alike beforehand, since a test would otherwise
find the difference in storage: `rounded_to` gives them one precision, and `in_order_of` one order of columns.
"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from c2st_jax.core.errors import warn

Table = TypeVar("Table")

# These changes of the data leave a method's result alone, and so may be made before the cast. "monotone" is any
# increasing map, "affine" a shift and a scale for each feature, and "similarity" a shift and one common scale.
Invariance = Literal["monotone", "affine", "similarity"] | None

# These are the names that NumPy, JAX, torch, pandas and Arrow give to floats, the coarsest first.
_FLOATS = {
    "bfloat16": jnp.bfloat16,
    "float16|halffloat": np.float16,
    r"float32|^float\[": np.float32,
    "float64|double": np.float64,
}
# The bounds that follow are heuristics. A column whose extent lies between 2**-20 and 2**20 is not scaled.
_SAFE_EXPONENT = 20
# Scaling for a wild value may not push the ordinary ones below `_SMALLEST`. It is itself clipped to `_LARGEST`.
_SMALLEST = 2.0**-20
_LARGEST = 2.0**100
# Steps of the golden ratio give places in a sample that follow no period.
_SCATTERED = np.arange(64) * 0.6180339887 % 1
_FEWEST_WIDE = 32  # features


class Rescaling(NamedTuple):
    """A rescaling: the device sees (data - origin) / scale. The scale is a power of two, and 1 for ordinary data."""

    origin: np.ndarray
    scale: np.ndarray

    def to_device(self, rows: ArrayLike) -> np.ndarray:
        return ((np.asarray(rows, np.float64) - self.origin) / self.scale).astype(np.float32)

    def to_user(self, rows: ArrayLike) -> np.ndarray:
        return np.asarray(rows, np.float64) * self.scale + self.origin


def to_float32(x: np.ndarray, y: np.ndarray, invariance: Invariance) -> tuple[np.ndarray, Rescaling]:
    """Return (..., n, d) and (..., m, d) arrays pooled and cast, and a rescaling for each leading index."""
    precision = coarsest_float([x.dtype, y.dtype])
    x, y = rounded_to(x, precision), rounded_to(y, precision)
    pooled = np.concatenate([x, y], axis=-2, dtype=_common_dtype(x, y))
    if invariance not in (None, "monotone"):
        return _centred_cast(pooled, per_feature=invariance == "affine")
    cast = _plain_cast(pooled) if invariance is None else _order_preserving_cast(pooled)
    origin = np.zeros((*x.shape[:-2], x.shape[-1]))
    return cast, Rescaling(origin, np.ones_like(origin))


def coarsest_float(dtypes: Iterable[object]) -> type | None:
    """Return the float of fewest digits among dtypes that differ, or None if they are equal or none is a float."""
    dtypes = list(dtypes)
    if all(dtype is dtypes[0] for dtype in dtypes):  # This is the usual case, and naming a dtype is slow.
        return None
    names = {str(dtype).lower() for dtype in dtypes}
    present = [kind for pattern, kind in _FLOATS.items() if any(re.search(pattern, name) for name in names)]
    return present[0] if present and len(names) > 1 else None


def rounded_to(values: np.ndarray, kind: type | None) -> np.ndarray:
    """Keep only that float's digits, since 0.1 in float32 is not 0.1 in float64. A value too large for it stays."""
    if kind is None:
        return values
    wide = np.result_type(values.dtype, np.float64 if kind is np.float64 else np.float32)
    with np.errstate(over="ignore"):
        rounded = values.astype(kind).astype(wide, copy=False)
    return np.where(np.isinf(rounded), values, rounded)


def in_order_of(model: object, table: Table, name: str) -> Table:
    """Return the table with its columns in the model's order, if both have column names."""
    wanted, given = _column_names(model), _column_names(table)
    if not wanted or not given or wanted == given:
        return table
    if len(set(given)) < len(given) or set(given) != set(wanted) or len(given) != len(wanted):
        raise ValueError(f"{name} has the columns {given[:20]}, and the first sample {wanted[:20]}. Give all the same.")
    return table.select(wanted) if hasattr(table, "column_names") else table[wanted]  # type: ignore[attr-defined,index]


def _column_names(table: object) -> list[object]:
    return list(getattr(table, "column_names", getattr(table, "columns", ())))


def _common_dtype(x: np.ndarray, y: np.ndarray) -> np.dtype:
    if {x.dtype.kind, y.dtype.kind} == {"i", "u"} and max(x.max(initial=0), y.max(initial=0)) < 2**63:
        return np.dtype(np.int64)  # NumPy would choose float64, and round.
    common = np.result_type(x, y)
    return np.promote_types(common, np.float32) if common.itemsize < 4 else common


def _plain_cast(pooled: np.ndarray) -> np.ndarray:
    """Cast the data as they are, and warn if that moves a value by a thousandth of its column's standard deviation."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = pooled.astype(np.float32)
        loses_detail = np.abs(cast - pooled).max(-2) > 1e-3 * pooled.std(-2)
        varies = np.ptp(pooled, axis=-2) > 0
    if (loses_detail & varies).any():
        warn(
            "A column loses detail in float32, because its values are large for their spread. This method "
            "sees the data as given, so subtract a common offset from both samples, or rescale them."
        )
    return cast


def _order_preserving_cast(pooled: np.ndarray) -> np.ndarray:
    """Cast each column as it is, unless that would merge or overflow its values. It is then replaced by its ranks."""
    if pooled.dtype == np.float32:
        return pooled
    columns = np.swapaxes(pooled, -1, -2)
    ordered = np.sort(columns, axis=-1)
    with np.errstate(over="ignore"):
        cast = columns.astype(np.float32)
        rounded = ordered.astype(np.float32)
    rises = ordered[..., 1:] != ordered[..., :-1]
    merges = (rises & (rounded[..., 1:] == rounded[..., :-1])).any(-1)
    overflows = np.isinf(rounded[..., [0, -1]]).any(-1)
    is_finite = np.isfinite(ordered[..., [0, -1]]).all(-1)
    for column in map(tuple, np.argwhere((merges | overflows) & is_finite)):
        # Consecutive bit patterns from 1.0 up are distinct floats, far beyond the 2**24 whole numbers.
        ranks = np.cumsum(np.r_[np.float32(1).view(np.int32), rises[column]], dtype=np.int32)
        cast[column][np.argsort(columns[column])] = ranks.view(np.float32)
    return np.swapaxes(cast, -1, -2)


def _centred_cast(pooled: np.ndarray, per_feature: bool) -> tuple[np.ndarray, Rescaling]:
    """Subtract each column's origin, scale the data if their size is extreme, and cast. This overwrites `pooled`."""
    origin = _origin(pooled)
    with np.errstate(invalid="ignore", over="ignore"):
        if pooled.dtype.kind in "iu":
            # The distance between two 64-bit integers always fits an unsigned one, so it is exact.
            distances = np.maximum(pooled, origin).astype(np.uint64) - np.minimum(pooled, origin).astype(np.uint64)
            offsets = np.where(pooled < origin, -1.0, 1.0) * distances
        else:
            offsets = np.subtract(pooled, origin, out=pooled)
        if offsets.shape[-1] < _FEWEST_WIDE:  # NumPy is slow to reduce across short rows.
            extent = np.abs(np.ascontiguousarray(np.swapaxes(offsets, -1, -2))).max(-1)
        else:
            extent = np.maximum(offsets.max(-2), -offsets.min(-2))
        scale = np.ones(extent.shape)
        if (np.abs(_exponent(extent)) > _SAFE_EXPONENT).any():
            scale = _scale(extent, offsets, per_feature)
            offsets = np.where(np.isinf(offsets), offsets, np.clip(offsets / scale[..., None, :], -_LARGEST, _LARGEST))
        return offsets.astype(np.float32, copy=False), Rescaling(origin[..., 0, :].astype(np.float64), scale)


def _origin(pooled: np.ndarray) -> np.ndarray:
    """Return a central value of each column, as (..., 1, d). It is one of the data, so that integers stay exact."""
    rows = pooled.shape[-2]
    evenly_spaced = np.sort(pooled[..., :: max(rows // 16, 1), :], axis=-2)
    origin = evenly_spaced[..., evenly_spaced.shape[-2] // 2, None, :]
    # A frequent or periodic code for missing can win that median, and the cast would then merge the real values.
    # Where other rows show this, the median of the column's distinct values is taken instead.
    scattered = np.sort(pooled[..., (_SCATTERED * rows).astype(int), :], axis=-2)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.diff(scattered, axis=-2)
        distances = np.abs(scattered[..., 1:, :] - origin.astype(np.float64))
        merges = ((gaps > 0) & (gaps < np.finfo(np.float32).eps * distances)).any(-2)
    for *pair, column in np.argwhere(merges):
        distinct = np.unique(pooled[*pair, :, column])
        distinct = distinct[np.isfinite(distinct)]
        origin[*pair, 0, column] = distinct[len(distinct) // 2]
    return origin


def _scale(extent: np.ndarray, offsets: np.ndarray, per_feature: bool) -> np.ndarray:
    """Return the power of two that brings each extreme column's extent near 1, as far as its ordinary values allow."""
    # The ordinary size is about the geometric mean of the offsets that are not zero.
    ordinary_exponent = _exponent(offsets).sum(-2) // np.maximum((offsets != 0).sum(-2), 1)
    size = np.minimum(extent, np.ldexp(1 / _SMALLEST, ordinary_exponent))
    if not per_feature:
        size = np.broadcast_to(size.max(-1, keepdims=True), size.shape)
    exponent = _exponent(size)
    return np.ldexp(1.0, np.where(np.abs(exponent) > _SAFE_EXPONENT, exponent - 1, 0))


def _exponent(values: np.ndarray) -> np.ndarray:
    """Return the e for which 2**(e - 1) <= |value| < 2**e. It is 0 for zero and for what is not finite."""
    return np.frexp(values)[1]
