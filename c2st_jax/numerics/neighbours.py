"""Exact k-nearest-neighbour votes between two classes.

Every kernel returns, for each query, how many of its k nearest training rows are rows of y. Rows tied at
the k-th distance share the votes that are left, so ties favour no class and no row position.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core import loops as control
from c2st_jax.core.loops import ceil_div, map_blocks, pad_rows
from c2st_jax.numerics.distances import squared_distances
from c2st_jax.numerics.sorting import at, count_leading

CPU_QUERIES = 64
ACCELERATOR_CELLS = 2**22
# XLA's CPU reductions are slow, so slices are first combined elementwise, this many at a time.
FOLD = 16
FAR = 0x7F800000  # the bits of infinity


class Ball(NamedTuple):
    """The rows of each class within a radius of each query."""

    radius: Array
    x_rows: Array
    y_rows: Array

    @property
    def rows(self) -> Array:
        return self.x_rows + self.y_rows


def _share_ties(inner: Ball, outer: Ball, k: int) -> Array:
    """Votes for y, from a ball with fewer than k rows and the next one with at least k."""
    shared = ((k - inner.rows) * (outer.y_rows - inner.y_rows)).astype(jnp.float32)
    return inner.y_rows.astype(jnp.float32) + shared / jnp.maximum(outer.rows - inner.rows, 1).astype(jnp.float32)


def neighbour_votes(x: Array, y: Array, queries: Array, k: int) -> Array:
    if x.shape[1] == 1:
        return votes_on_a_line(x, y, queries, k)
    return control.by_platform(
        cpu=lambda: votes_by_search(x, y, queries, k), accelerator=lambda: votes_by_top_k(x, y, queries, k)
    )


def votes_by_top_k(x: Array, y: Array, queries: Array, k: int) -> Array:
    rows = jnp.concatenate([x, y])

    def vote(block: Array) -> Array:
        squared = squared_distances(block, rows)
        radius = -lax.top_k(-squared, k)[0][:, -1:]

        def ball(inside: Array) -> Ball:
            counts = (part.sum(1, dtype=jnp.int32) for part in (inside[:, : len(x)], inside[:, len(x) :]))
            return Ball(radius, *counts)

        return _share_ties(ball(squared < radius), ball(squared <= radius), k)

    return map_blocks(vote, queries, max(ACCELERATOR_CELLS // len(rows), 64))


def votes_by_search(x: Array, y: Array, queries: Array, k: int) -> Array:
    """Narrow a radius until it holds exactly k rows, or one tie. Counting is cheaper than sorting."""

    def padded(rows: Array) -> tuple[Array, Array]:
        """The rows, and a floor on their distances that keeps the padding out of reach."""
        size = ceil_div(len(rows), FOLD) * FOLD
        return pad_rows(rows, size), pad_rows(jnp.zeros((len(rows), 1), jnp.int32), size, FAR + 1)

    # Without the barriers XLA fuses the padding into the distances, and those into every count.
    classes = lax.optimization_barrier((padded(x), padded(y)))

    def vote(block: Array) -> Array:
        def distance_bits(rows: Array, floor: Array) -> Array:
            bits = lax.bitcast_convert_type(squared_distances(rows, block), jnp.int32)
            return jnp.maximum(jnp.minimum(bits, FAR), floor)  # NaN would stall the search

        x_bits, y_bits = lax.optimization_barrier([distance_bits(*rows) for rows in classes])

        def count(bits: Array, radius: Array) -> Array:
            inside = ((part <= radius[None]).astype(jnp.int32) for part in _slices(bits))
            return functools.reduce(jnp.add, inside).sum(0, dtype=jnp.int32)

        def ball(radius: Array) -> Ball:
            return Ball(radius, count(x_bits, radius), count(y_bits, radius))

        low, high = _bracket(x_bits, y_bits, k)
        empty = jnp.zeros_like(low)
        return _share_ties(*_narrow(ball, Ball(low, empty, empty), ball(high), k), k)

    return map_blocks(vote, queries, CPU_QUERIES)


def _slices(bits: Array) -> list[Array]:
    return list(bits.reshape(FOLD, -1, bits.shape[1]))


def _bracket(x_bits: Array, y_bits: Array, k: int) -> tuple[Array, Array]:
    """A radius that holds no row, and one that holds at least k: the largest of k disjoint minima."""
    minima = jnp.concatenate([functools.reduce(jnp.minimum, _slices(bits)) for bits in (x_bits, y_bits)])
    low = minima.min(0) - 1
    if len(minima) < k:
        return low, jnp.full_like(low, FAR)
    return low, jnp.minimum(minima[: len(minima) // k * k].reshape(-1, k, len(low)).min(0).max(0), FAR)


def _narrow(ball: Callable[[Array], Ball], inner: Ball, outer: Ball, k: int) -> tuple[Ball, Ball]:
    def is_open(inner: Ball, outer: Ball) -> Array:
        return (outer.rows > k) & (outer.radius - inner.radius > 1)

    def step(state: tuple[Array, Ball, Ball]) -> tuple[Array, Ball, Ball]:
        rounds, inner, outer = state
        gap = outer.radius - inner.radius
        # Counts grow like a power of the radius, and a float's bits like its logarithm, so interpolate
        # log counts. Ties defeat that, and later rounds halve instead.
        low, high = (jnp.log(b.rows.astype(jnp.float32) + 0.5) for b in (inner, outer))
        share = jnp.where(rounds < 16, (jnp.log(jnp.float32(k + 0.5)) - low) / (high - low), 0.5)
        advance = (gap.astype(jnp.float32) * jnp.clip(share, 0.1, 0.9)).astype(jnp.int32)
        trial = ball(inner.radius + jnp.clip(advance, 1, jnp.maximum(gap - 1, 1)))
        active, enough = is_open(inner, outer), trial.rows >= k

        def update(where: Array, old: Ball) -> Ball:
            return jax.tree.map(lambda new, kept: jnp.where(where, new, kept), trial, old)

        return rounds + 1, update(active & ~enough, inner), update(active & enough, outer)

    return lax.while_loop(lambda state: is_open(*state[1:]).any(), step, (jnp.int32(0), inner, outer))[1:]


def votes_on_a_line(x: Array, y: Array, queries: Array, k: int) -> Array:
    """With one feature, the neighbours are a window of the sorted rows."""
    total, query = len(x) + len(y), queries[:, 0]
    is_y = (jnp.arange(total) >= len(x)).astype(jnp.int32)
    line, is_y = lax.sort((jnp.concatenate([x, y])[:, 0], is_y), num_keys=1, is_stable=False)
    y_before = jnp.pad(jnp.cumsum(is_y, dtype=jnp.int32), (1, 0))

    first = count_leading(lambda i: query - at(line, i) > at(line, i + k) - query, total - k, query.shape)
    radius = jnp.maximum(query - at(line, first), at(line, first + k - 1) - query)

    def before_edge(index: Array) -> Array:
        offset = at(line, index) - query[None]
        return jnp.stack([offset[0] <= -radius, offset[1] < radius, offset[2] < -radius, offset[3] <= radius])

    edges = count_leading(before_edge, total, (4, len(query)))

    def ball(start: Array, end: Array) -> Ball:
        end = jnp.maximum(start, end)
        y_rows = at(y_before, end) - at(y_before, start)
        return Ball(radius, end - start - y_rows, y_rows)

    return _share_ties(ball(edges[0], edges[1]), ball(edges[2], edges[3]), k)
