"""Exact k-nearest-neighbour votes between two classes.

Every kernel returns, for each of the first `count` queries, how many of its k nearest training rows are rows of y.
Rows tied at the k-th distance share the votes that are left, so ties favour no class and no row position.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core import Batch, Count
from c2st_jax.core.loops import at, in_blocks, map_blocks, pad_rows, repeat
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.sizes import as_float, ceil_div, indices, round_up
from c2st_jax.numerics.distances import smallest_with_rank, squared_distances
from c2st_jax.numerics.packing import LEAF_ROWS, MOST_PACKED_FEATURES, Leaves, packing_order
from c2st_jax.numerics.sorting import count_leading

CPU_QUERIES, ACCELERATOR_CELLS = 64, 2**22
_FEWEST_TILE_ROWS, _MOST_TILE_ROWS = 128, 512
# Up to this many training rows, sorting them costs more than it saves.
_MOST_UNPACKED_ROWS = 2048
# XLA's CPU reductions are slow, so a tile's slices are first combined elementwise.
_COUNTED_SLICES, _MOST_SLICES = 4, 8
_FAR = 0x7F800000  # the bits of infinity


class Ball(NamedTuple):
    """The rows within a radius of each query."""

    radius: Array
    rows: Array


def _share_ties(inner: Array, inner_y: Array, outer: Array, outer_y: Array, k: Count) -> Array:
    """Votes for y, from the rows of a ball with fewer than k and those of the next one with at least k."""
    return as_float(inner_y) + as_float(k - inner) * as_float(outer_y - inner_y) / as_float(
        jnp.maximum(outer - inner, 1)
    )


def neighbour_votes(training: Batch, queries: Array, count: Count, k: Count, largest_k: int) -> Array:
    training, queries = training.with_rows(lax.stop_gradient(training.rows)), lax.stop_gradient(queries)
    if training.d == 1:
        return votes_on_a_line(training, queries, k)
    if on_cpu():
        return votes_by_search(training, queries, count, k, largest_k)
    return votes_by_bisection(training, queries, count, k)


def _distance_bits(rows: Array, real: Array, queries: Array) -> Array:
    """(rows, queries) integers in the order of the distances. Padding is out of reach, and NaN cannot stall."""
    bits = lax.bitcast_convert_type(squared_distances(rows, queries), jnp.int32)
    return jnp.where(real[:, None], jnp.clip(bits, 0, _FAR), _FAR + 1)


def votes_by_bisection(training: Batch, queries: Array, count: Count, k: Count) -> Array:
    """A fixed number of wide passes, which suits an accelerator. Its `top_k` would sort every row."""

    def vote(block: Array) -> Array:
        bits = _distance_bits(training.rows, training.is_x | training.is_y, block)
        ranks = jnp.full(len(block), k, jnp.int32)
        radius = smallest_with_rank(lambda trial: (bits < trial[None]).sum(0, dtype=jnp.int32), ranks)[None]
        balls = (rows for ball in (bits < radius, bits <= radius) for rows in (ball, ball & training.is_y[:, None]))
        inner, inner_y, outer, outer_y = (rows.sum(0, dtype=jnp.int32) for rows in balls)
        return _share_ties(inner, inner_y, outer, outer_y, k)

    return map_blocks(vote, queries, max(ACCELERATOR_CELLS // training.capacity, CPU_QUERIES), count)


Slicer = Callable[[Array, Array], Array]


def _cut(tiles: Array, tile: Array, first: int, rows: int) -> Array:
    corner = tile, jnp.int32(first), jnp.int32(0)
    return lax.dynamic_slice(tiles, corner, (1, rows, tiles.shape[2]), allow_negative_indices=False)[0]


class _Search(NamedTuple):
    """What one block of queries passes to the next: a buffer, and a guess at the tiles that it needs."""

    bits: Array
    tiles: Array
    votes: Array


def votes_by_search(training: Batch, queries: Array, count: Count, k: Count, largest_k: int) -> Array:
    """Narrow a radius until it holds exactly k rows, or one tie. Counting is cheaper than sorting.

    With few features, near queries share a block, which looks only at the leaves that its balls can reach.
    """
    packs = training.d <= MOST_PACKED_FEATURES and training.capacity > _MOST_UNPACKED_ROWS
    size = min(max(1 << (training.capacity // 2).bit_length() >> 1, _FEWEST_TILE_ROWS), _MOST_TILE_ROWS)
    rows, is_y, places = training.rows, training.is_y, indices(round_up(len(queries), CPU_QUERIES))
    places = jnp.minimum(places, count - 1)  # copies of a real query keep the last block's box small
    if packs:
        order, places = packing_order(rows, training.total), at(packing_order(queries, count), places)
        rows, is_y = at(rows, order), at(is_y, order)
    capacity = round_up(len(rows), size)
    columns = pad_rows(rows, capacity), indices(capacity) < training.total, pad_rows(is_y, capacity)
    # Without the barrier XLA fuses the padding into the distances.
    columns, blocks = lax.optimization_barrier((columns, in_blocks(at(queries, places), CPU_QUERIES)))
    leaves = Leaves.around(columns[0], training.total) if packs else None
    groups = min(max(1 << (largest_k - 1).bit_length(), size // _MOST_SLICES), size)
    fewest, all_tiles = ceil_div(k + LEAF_ROWS, size), jnp.int32(ceil_div(training.total, size))

    def vote(number: Array, search: _Search) -> _Search:
        block = blocks[number]
        nearest = None if leaves is None else leaves.nearest_first(block)

        def tile(column: Array, t: Array) -> Array:
            if nearest is None:
                return lax.dynamic_slice_in_dim(column, t * size, size)
            chosen = nearest.leaves.reshape(-1, size // LEAF_ROWS)[t]
            return at(in_blocks(column, LEAF_ROWS), chosen).reshape(size, *column.shape[1:])

        labels = columns[2] if nearest is None else at(in_blocks(columns[2], LEAF_ROWS), nearest.leaves)
        labels = labels.reshape(-1, size, 1)

        def within(bits: Array, tiles: Array) -> tuple[Array, Array, Array]:
            """The buffer, the votes among that many tiles, and the largest radius that they took."""

            def fill(t: Array, bits: Array) -> Array:
                rows, real = tile(columns[0], t), tile(columns[1], t)
                return lax.dynamic_update_index_in_dim(bits, _distance_bits(rows, real, block), t, 0)

            bits = repeat(tiles, fill, bits)

            def folded(
                of_slice: Callable[[Array, Slicer], Array], combine: Callable[..., Array], start: Array
            ) -> Array:
                def add(t: Array, found: Array) -> Array:
                    # Slicing comes first, or XLA would store the whole tile's comparison.
                    cuts = (
                        functools.partial(_cut, first=first, rows=len(start)) for first in range(0, size, len(start))
                    )
                    return functools.reduce(combine, (of_slice(t, cut) for cut in cuts), found)

                return repeat(tiles, add, start)

            def rows_where(inside: Callable[[Array, Slicer], Array]) -> Array:
                none = jnp.zeros((size // _COUNTED_SLICES, CPU_QUERIES), jnp.int32)
                return folded(lambda *part: inside(*part).astype(jnp.int32), jnp.add, none).sum(0, dtype=jnp.int32)

            # The largest of at least k disjoint minima has at least k rows within it.
            minima = folded(
                lambda t, cut: cut(bits, t), jnp.minimum, jnp.full((groups, CPU_QUERIES), _FAR + 1, jnp.int32)
            )
            high = jnp.where(k <= groups, jnp.where(minima > _FAR, 0, minima).max(0), _FAR)
            inner, outer = _narrow(
                lambda radius: rows_where(lambda t, cut: cut(bits, t) <= radius[None]), minima.min(0) - 1, high, k
            )
            inner_y, outer_y = lax.map(
                lambda radius: rows_where(lambda t, cut: (cut(bits, t) <= radius[None]) & cut(labels, t)),
                jnp.stack([inner.radius, outer.radius]),
            )
            return bits, _share_ties(inner.rows, inner_y, outer.rows, outer_y, k), outer.radius.max()

        if nearest is None:
            bits, votes, _ = within(search.bits, all_tiles)
            return _Search(bits, all_tiles, search.votes.at[number].set(votes))

        def attempt(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            bits, _, _, tiles = state
            bits, votes, radius = within(bits, tiles)
            reached: Count = nearest.count_within(radius) * LEAF_ROWS
            needed = jnp.clip(ceil_div(reached, size), fewest, all_tiles)
            return bits, votes, tiles, jnp.minimum(needed, 2 * tiles)  # too few tiles give far too large a radius

        start = search.bits, search.votes[0], jnp.int32(0), search.tiles
        bits, votes, _, needed = lax.while_loop(lambda state: state[3] > state[2], attempt, start)
        return _Search(bits, jnp.minimum(needed + (needed + 7) // 8, all_tiles), search.votes.at[number].set(votes))

    buffer = jnp.zeros((capacity // size, size, CPU_QUERIES), jnp.int32)
    start = _Search(buffer, jnp.minimum(4 * fewest, all_tiles), jnp.zeros(blocks.shape[:2], jnp.float32))
    votes = repeat(ceil_div(count, CPU_QUERIES), vote, start).votes.ravel()
    if packs:
        places = jnp.where(indices(len(places)) < count, places, len(queries))
        return jnp.zeros(len(queries), jnp.float32).at[places].set(votes, mode="drop")
    return votes[: len(queries)]


def _narrow(rows_within: Callable[[Array], Array], low: Array, high: Array, k: Count) -> tuple[Ball, Ball]:
    """From a radius that holds no row and one that holds at least k."""

    def is_open(inner: Ball, outer: Ball) -> Array:
        return (outer.rows > k) & (outer.radius - inner.radius > 1)

    def step(state: tuple[Array, Ball, Ball]) -> tuple[Array, Ball, Ball]:
        rounds, inner, outer = state
        gap = outer.radius - inner.radius
        # Counts grow like a power of the radius, and a float's bits like its logarithm, so interpolate
        # log counts. Ties defeat that, and later rounds halve instead.
        low, high = (jnp.log(as_float(ball.rows) + 0.5) for ball in (inner, outer))
        share = jnp.where(rounds < 16, (jnp.log(as_float(k) + 0.5) - low) / (high - low), 0.5)
        advance = (as_float(gap) * jnp.clip(share, 0.1, 0.9)).astype(jnp.int32)
        radius = inner.radius + jnp.clip(advance, 1, jnp.maximum(gap - 1, 1))
        trial = Ball(radius, rows_within(radius))
        active, enough = is_open(inner, outer), trial.rows >= k

        def update(where: Array, old: Ball) -> Ball:
            return jax.tree.map(lambda new, kept: jnp.where(where, new, kept), trial, old)

        return rounds + 1, update(active & ~enough, inner), update(active & enough, outer)

    start = jnp.int32(0), Ball(low, jnp.zeros_like(low)), Ball(high, rows_within(high))
    return lax.while_loop(lambda state: is_open(*state[1:]).any(), step, start)[1:]


def votes_on_a_line(training: Batch, queries: Array, k: Count) -> Array:
    """With one feature, the neighbours are a window of the sorted rows."""
    query, last = queries[:, 0], training.capacity - 1
    values = jnp.where(training.is_x | training.is_y, training.rows[:, 0], jnp.inf)
    line, is_y = lax.sort((values, training.is_y.astype(jnp.int32)), num_keys=1, is_stable=False)
    y_before = jnp.pad(jnp.cumsum(is_y, dtype=jnp.int32), (1, 0))

    def slides_on(i: Array) -> Array:
        return (i + k <= last) & (query - at(line, i) > at(line, jnp.minimum(i + k, last)) - query)

    first = count_leading(slides_on, last, query.shape)
    radius = jnp.maximum(query - at(line, first), at(line, first + k - 1) - query)

    def before_edge(index: Array) -> Array:
        offset = at(line, index) - query[None]
        return jnp.stack([offset[0] <= -radius, offset[1] < radius, offset[2] < -radius, offset[3] <= radius])

    edges = count_leading(before_edge, training.capacity, (4, len(query)))

    def window(start: Array, end: Array) -> tuple[Array, Array]:
        end = jnp.maximum(start, end)
        return end - start, at(y_before, end) - at(y_before, start)

    return _share_ties(*window(edges[0], edges[1]), *window(edges[2], edges[3]), k)
