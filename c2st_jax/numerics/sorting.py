"""Sorting and searching that gain from vmap on a CPU, where XLA sorts one trial after another."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core.loops import at, pad_rows
from c2st_jax.core.platform import on_cpu

# One 512-bit vector of int32, and the longest columns that stay in the cache.
LANES, MOST_NETWORK_ROWS = 16, 2**13


@jax.custom_batching.custom_vmap
def sort_integers(values: Array) -> Array:
    return lax.sort(values, is_stable=False)


@sort_integers.def_vmap
def _sort_batch(count: int, batched: Sequence[bool], values: Array) -> tuple[Array, bool]:
    if batched[0] and count == LANES and values.shape[1] <= MOST_NETWORK_ROWS and on_cpu():
        return _bitonic(values.T).T, True
    return lax.sort(values, is_stable=False), batched[0]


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


def count_leading(holds: Callable[[Array], Array], size: int, shape: tuple[int, ...]) -> Array:
    """How many of the indices below `size` satisfy a condition that is true first and false after."""

    def settle_bit(i: Array, found: Array) -> Array:
        trial = found + (jnp.int32(1 << (size.bit_length() - 1)) >> jnp.int32(i))
        return jnp.where((trial <= size) & holds(jnp.minimum(trial, size) - 1), trial, found)

    start = jnp.zeros(shape, jnp.int32)
    return lax.fori_loop(0, size.bit_length(), settle_bit, start) if size else start
