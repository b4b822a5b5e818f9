"""Sorting and searching that gain from vmap on a CPU, where XLA sorts one trial after another."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core import loops as control
from c2st_jax.core.loops import pad_rows

# One 512-bit vector of int32, and the longest columns that stay in the cache.
LANES, MOST_NETWORK_ROWS = 16, 2**13


@jax.custom_batching.custom_vmap
def sort_integers(values: Array) -> Array:
    return lax.sort(values, is_stable=False)


@sort_integers.def_vmap
def _sort_batch(count: int, batched: Any, values: Array) -> tuple[Array, bool]:
    def each(values: Array) -> Array:
        return lax.sort(values, is_stable=False)

    if not batched[0] or count != LANES or values.shape[1] > MOST_NETWORK_ROWS:
        return each(values), batched[0]
    return control.by_platform(values, cpu=lambda values: _bitonic(values.T).T, accelerator=each), True


def _bitonic(columns: Array) -> Array:
    """Batcher's network. It has no branches, so one vector instruction serves every column."""
    levels = (len(columns) - 1).bit_length()
    rows = jnp.arange(1 << levels, dtype=jnp.int32)

    def exchange(values: Array, stage: Array) -> tuple[Array, None]:
        run, gap = stage
        partners = at(values, rows ^ gap)
        takes_smaller = (rows & run == 0) == (rows & gap == 0)
        return jnp.where(takes_smaller[:, None], jnp.minimum(values, partners), jnp.maximum(values, partners)), None

    stages = [(2 << level, 1 << step) for level in range(levels) for step in range(level, -1, -1)]
    padded = pad_rows(columns, len(rows), np.iinfo(columns.dtype).max)
    return lax.scan(exchange, padded, jnp.array(stages, jnp.int32))[0][: len(columns)]


def at(values: Array, index: Array) -> Array:
    """`values[index]` without the bounds checks, which cost more than the look-up."""
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def count_leading(holds: Callable[[Array], Array], size: int, shape: tuple[int, ...]) -> Array:
    """How many of the indices below `size` satisfy a condition that is true first and false after."""

    def settle_bit(i: Array, found: Array) -> Array:
        trial = found + (jnp.int32(1 << (size.bit_length() - 1)) >> i.astype(jnp.int32))
        return jnp.where((trial <= size) & holds(jnp.minimum(trial, size) - 1), trial, found)

    start = jnp.zeros(shape, jnp.int32)
    return lax.fori_loop(0, size.bit_length(), settle_bit, start) if size else start
