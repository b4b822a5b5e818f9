"""Arithmetic on counts of rows, and masks for the padding that follows those rows.

Counts are traced in the engine, so that one program serves many sizes. Under a user's own `jit` they are Python
integers, and these functions keep them so. Every loop then has a known length, and can be differentiated.
"""

from typing import TypeVar, cast

import numpy as np
from jax import Array

from c2st_jax.core.padded import Count as Count
from c2st_jax.core.padded import Fraction, Share, ratio_of
from c2st_jax.core.runners import lax, xp

C = TypeVar("C", int, Count)
Positions = TypeVar("Positions", Array, np.ndarray)


def quotient(a: C, b: C) -> C:
    """Return a // b. Knowing that neither is negative spares XLA several operations to compile."""
    if isinstance(b, int) and not isinstance(a, Array):
        return a // b
    if isinstance(b, int) and b.bit_count() == 1:
        return a >> (b.bit_length() - 1)
    return lax.div(*xp.broadcast_arrays(xp.int32(a), xp.int32(b)))  # type: ignore[return-value]


def remainder(a: C, b: C) -> C:
    if isinstance(b, int) and not isinstance(a, Array):
        return a % b
    if isinstance(b, int) and b.bit_count() == 1:
        return a & (b - 1)
    return lax.rem(*xp.broadcast_arrays(xp.int32(a), xp.int32(b)))  # type: ignore[return-value]


def ceil_div(a: C, b: C) -> C:
    return quotient(a + b - 1, b)


def round_up(value: C, step: int) -> C:
    return ceil_div(value, step) * step


def least(a: C, b: C) -> C:
    """Return the smaller count, which is a Python integer if both are."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else xp.minimum(a, b)  # type: ignore[return-value]


def most(a: C, b: C) -> C:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else xp.maximum(a, b)  # type: ignore[return-value]


def either(condition: bool | Array, a: C, b: C) -> C:
    if isinstance(condition, bool):
        return a if condition else b
    return xp.where(condition, a, b)  # type: ignore[return-value]


def bit_length(count: Count) -> Count:
    return count.bit_length() if isinstance(count, int) else 32 - lax.clz(count.astype(xp.int32))


def as_float(count: Count) -> Array:
    """Products of counts overflow int32, so they are taken in floats."""
    return xp.asarray(count, xp.float32)


def indices(size: int) -> Array:
    """Return 0, 1, ... below the size, as int32 on both runners."""
    return lax.iota(xp.int32, size)


def train_rows(rows: C, fraction: Fraction, group: int = 1) -> C:
    """Return how many of a sample's rows train, in whole groups."""
    numerator, denominator = cast(tuple[C, C], ratio_of(fraction))
    units = quotient(rows, group)
    whole = quotient(units, denominator) * numerator
    return (whole + quotient(remainder(units, denominator) * numerator, denominator)) * group


def rooms_of_split(capacity: int, fraction: Fraction, group: int) -> tuple[int, int]:
    """Return bounds on the rows that train, and on the rest, when the `capacity` is cut once."""
    like = fraction.like if isinstance(fraction, Share) else fraction
    if like is None:
        return capacity, capacity
    training = train_rows(capacity, like, group)
    return training, capacity - training


def zero_padding(values: Array, count: Count) -> Array:
    """Return the values with zeros from row `count` on."""
    real = indices(len(values)) < count
    return xp.where(real.reshape(-1, *[1] * (values.ndim - 1)), values, xp.zeros((), values.dtype))


def mean_of(values: Array, count: Count) -> Array:
    """Return the mean of the first `count` rows."""
    return zero_padding(values, count).sum(0) / as_float(count)


def rows_of_units(units: Positions, group: int) -> Positions:
    """Return the positions of the rows that make up these groups."""
    return units if group == 1 else (units[:, None] * group + np.arange(group, dtype=np.int32)[None]).ravel()
