"""Finds, for a block of queries, the balls that hold k rows. On a CPU, counting rows is cheaper than sorting them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core.loops import fold_rows, repeat
from c2st_jax.core.sizes import Count, as_float
from c2st_jax.numerics.distances import squared_distances

FAR = 0x7F800000  # the bits of infinity
_SLICES = 8

# Gives one slice of one tile of a (tiles, rows, queries) array.
Cut = Callable[[Array], Array]


def distance_bits(rows: Array, real: Array, queries: Array) -> Array:
    """(rows, queries) integers in the order of the distances. Padding is out of reach, and NaN cannot stall."""
    bits = lax.bitcast_convert_type(squared_distances(rows, queries), jnp.int32)
    return jnp.where(real[:, None], jnp.clip(bits, 0, FAR), FAR + 1)


class Ball(NamedTuple):
    """The rows within a radius of each query."""

    radius: Array
    rows: Array


class Tiles(NamedTuple):
    """`distance_bits` as (tiles, rows, queries), of which the first `used` tiles count."""

    bits: Array
    used: Count

    def _fold(self, of_slice: Callable[[Cut], Array], combine: Callable[..., Array], start: Array) -> Array:
        # Slicing comes first, or XLA would store the whole tile's comparison.
        def cut(tile: Array, first: int, tiles: Array) -> Array:
            corner, shape = (tile, jnp.int32(first), jnp.int32(0)), (1, len(start), tiles.shape[2])
            return lax.dynamic_slice(tiles, corner, shape, allow_negative_indices=False)[0]

        def add(tile: Array, found: Array) -> Array:
            firsts = range(0, self.bits.shape[1], len(start))
            return functools.reduce(combine, (of_slice(functools.partial(cut, tile, each)) for each in firsts), found)

        return repeat(self.used, add, start)

    def rows_within(self, radius: Array, marked: Array | None = None) -> Array:
        """`marked` is (tiles, rows, 1), and picks the rows that count."""

        def inside(cut: Cut) -> Array:
            near = cut(self.bits) <= radius[None]
            return (near if marked is None else near & cut(marked)).astype(jnp.int32)

        _, rows, queries = self.bits.shape
        return fold_rows(jnp.add, self._fold(inside, jnp.add, jnp.zeros((rows // _SLICES, queries), jnp.int32)))

    def bounds(self, k: Count, largest_k: int) -> tuple[Array, Array]:
        """A radius that holds no row, and one that holds at least k: the largest of that many disjoint minima."""
        _, rows, queries = self.bits.shape
        groups = min(max(1 << (largest_k - 1).bit_length(), rows // _SLICES), rows)
        minima = self._fold(lambda cut: cut(self.bits), jnp.minimum, jnp.full((groups, queries), FAR + 1, jnp.int32))
        high = fold_rows(jnp.maximum, jnp.where(minima > FAR, 0, minima))
        return fold_rows(jnp.minimum, minima) - 1, jnp.where(k <= groups, high, FAR)

    def narrow(self, low: Array, high: Array, k: Count, slack: Count = 0) -> tuple[Ball, Ball]:
        """From `bounds` to a ball with fewer than k rows, and one with k to k + slack, or with one more tie."""

        def is_open(inner: Ball, outer: Ball) -> Array:
            return (outer.rows > k + slack) & (outer.radius - inner.radius > 1)

        def step(state: tuple[Array, Ball, Ball]) -> tuple[Array, Ball, Ball]:
            rounds, inner, outer = state
            gap = outer.radius - inner.radius
            # Counts grow like a power of the radius, and a float's bits like its logarithm, so interpolate
            # log counts. Ties defeat that, and later rounds halve instead.
            low, high = (jnp.log(as_float(ball.rows) + 0.5) for ball in (inner, outer))
            share = jnp.where(rounds < 16, (jnp.log(as_float(2 * k + slack + 1) / 2) - low) / (high - low), 0.5)
            advance = (as_float(gap) * jnp.clip(share, 0.1, 0.9)).astype(jnp.int32)
            radius = inner.radius + jnp.clip(advance, 1, jnp.maximum(gap - 1, 1))
            trial = Ball(radius, self.rows_within(radius))
            active, enough = is_open(inner, outer), trial.rows >= k

            def update(where: Array, old: Ball) -> Ball:
                return jax.tree.map(lambda new, kept: jnp.where(where, new, kept), trial, old)

            return rounds + 1, update(active & ~enough, inner), update(active & enough, outer)

        start = jnp.int32(0), Ball(low, jnp.zeros_like(low)), Ball(high, self.rows_within(high))
        return lax.while_loop(lambda state: is_open(*state[1:]).any(), step, start)[1:]
