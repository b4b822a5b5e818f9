"""Visits a symmetric matrix over a batch's rows in tiles, without storing it."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array

from c2st_jax.core import Batch, Count, Shape
from c2st_jax.core.loops import block_rows, repeat
from c2st_jax.core.sizes import ceil_div

T = TypeVar("T")

_CPU_TILE, _ACCELERATOR_TILE = 256, 1024


def tile_rows(batch: Batch) -> int:
    size = block_rows(2 * batch.capacity, cpu=_CPU_TILE, accelerator=_ACCELERATOR_TILE)
    return min(size // 8 * 8 or size, batch.capacity)


def tiled_memory(shape: Shape, permutations: int) -> int:
    """The bytes of the relabellings, and of a tile's work on them."""
    rows = shape.n + shape.m
    tile = min(rows, max(_ACCELERATOR_TILE, shape.group))
    return (2 * rows + 16 * tile) * (permutations + 1) + 16 * tile**2


def fold_upper_tiles(add: Callable[[Array, Array, T], T], state: T, count: Count, size: int, capacity: int) -> T:
    """`state = add(i, j, state)` for the tiles on and above the diagonal that hold real rows."""
    if capacity <= size:
        return add(jnp.int32(0), jnp.int32(0), state)

    def advance(_: Array, carried: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
        i, j, state = carried
        return jnp.where(i == j, 0, i + 1), j + (i == j), add(i, j, state)

    tiles = ceil_div(count, size)
    return repeat(tiles * (tiles + 1) // 2, advance, (jnp.int32(0), jnp.int32(0), state))[2]
