"""Exact k-nearest-neighbour votes between two classes.

Counting the rows within a radius is cheaper than sorting them by distance. So each search finds, for each query, an
inner ball with at most k training rows and an outer one with at least k, between which lies only one distance.
Rows tied at that distance share the votes that are left, so ties favour no class and no row position.

With one feature, the neighbours are a window of the sorted rows. Otherwise NumPy and an accelerator select the k-th
distance among all of them, and a CPU's program interpolates. With two or three features and many rows, that also packs
the rows into small boxes, and skips most of those.

Radii are the bits of squared distances in float32, read as integers, which keeps their order.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch
from c2st_jax.core.loops import fold_rows, in_blocks, map_blocks, pad_rows
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.primitives import at, count_leading, repeat, replace_row, smallest_with_rank
from c2st_jax.core.runners import lax, on_numpy, xp
from c2st_jax.core.sizes import Count, as_float, ceil_div, indices, most, round_up
from c2st_jax.numerics.distances import squared_distances

# A cut takes one slice of one tile from a (tiles, rows, queries) array.
_Cut = Callable[[Array], Array]
# A search gives its distances, the leaves in the order that it measured them, and the inner and the outer ball.
_Search = tuple["_DistanceTiles", Array, "_Ball", "_Ball"]

# A block of queries has this many on a CPU. On an accelerator it has about this many distances.
CPU_QUERIES = 64
ACCELERATOR_CELLS = 2**22
# A CPU measures a tile of training rows at a time, and adds up its counts in slices.
_FEWEST_TILE_ROWS = 128
_MOST_TILE_ROWS = 512
_SLICES = 8
# Packing pays only with few features, and with more rows than this. A box holds one leaf of rows.
_MOST_PACKED_FEATURES = 3
_MOST_UNPACKED_ROWS = 2048
_LEAF_ROWS = 32
# A sum of labels has the count of the rows in so many low bits, and that of y above them.
_COUNT_BITS = 15
_INFINITY = 0x7F800000  # These are its bits in float32.


def neighbour_votes(training: Batch, queries: Array, count: Count, k: Count, largest_k: int) -> Array:
    """Return, for each of the first `count` queries, how many of its k nearest training rows are rows of y."""
    training = training.with_rows(lax.stop_gradient(training.rows))
    queries = lax.stop_gradient(queries)
    if training.d == 1:
        return _votes_on_a_line(training, queries, k)
    if on_cpu() and not on_numpy():
        return _votes_by_search(training, queries, count, k, largest_k)
    return _votes_by_selection(training, queries, count, k)


def _share_ties(inner: Array, inner_y: Array, outer: Array, outer_y: Array, k: Count) -> Array:
    """Return the votes for y, from how many rows the two balls hold in all and of y."""
    votes = as_float(inner_y)
    return votes + as_float(k - inner) * as_float(outer_y - inner_y) / as_float(xp.maximum(outer - inner, 1))


def _distance_bits(rows: Array, real: Array, queries: Array, norms: Array | None = None) -> Array:
    """Return the (rows, queries) radii. Padding is out of any reach, and the clip stops NaN from stalling a search."""
    bits = lax.bitcast_convert_type(squared_distances(rows, queries, norms), xp.int32)
    return xp.where(real[:, None], xp.clip(bits, 0, _INFINITY), _INFINITY + 1)


def _votes_on_a_line(training: Batch, queries: Array, k: Count) -> Array:
    query = queries[:, 0]
    last = training.capacity - 1
    values = xp.where(training.is_x | training.is_y, training.rows[:, 0], xp.inf)
    line, is_y = lax.sort((values, training.is_y.astype(xp.int32)), num_keys=1, is_stable=False)
    y_before = xp.pad(xp.cumsum(is_y, dtype=xp.int32), (1, 0))

    def slides_on(i: Array) -> Array:
        """The window of k rows from row i moves on if the row after it is nearer than its first."""
        return (i + k <= last) & (query - at(line, i) > at(line, xp.minimum(i + k, last)) - query)

    first = count_leading(slides_on, last, query.shape)
    radius = xp.maximum(query - at(line, first), at(line, first + k - 1) - query)

    def before_edge(index: Array) -> Array:
        """The four edges are the start and the end of the open ball, and then those of the closed one."""
        offset = at(line, index) - query[None]
        return xp.stack([offset[0] <= -radius, offset[1] < radius, offset[2] < -radius, offset[3] <= radius])

    def rows_between(start: Array, end: Array) -> tuple[Array, Array]:
        end = xp.maximum(start, end)
        return end - start, at(y_before, end) - at(y_before, start)

    edges = count_leading(before_edge, training.capacity, (4, len(query)))
    return _share_ties(*rows_between(edges[0], edges[1]), *rows_between(edges[2], edges[3]), k)


def _votes_by_selection(training: Batch, queries: Array, count: Count, k: Count) -> Array:
    """Make a few wide passes, which suits NumPy and an accelerator. The latter's `top_k` would sort every row."""

    def rows_in(ball: Array) -> tuple[Array, Array]:
        return ball.sum(0, dtype=xp.int32), (ball & training.is_y[:, None]).sum(0, dtype=xp.int32)

    def vote(block: Array) -> Array:
        bits = _distance_bits(training.rows, training.is_x | training.is_y, block)
        ranks = xp.full(len(block), k, xp.int32)
        radius = smallest_with_rank(bits, ranks)[None]
        return _share_ties(*rows_in(bits < radius), *rows_in(bits <= radius), k)

    return map_blocks(vote, queries, max(ACCELERATOR_CELLS // training.capacity, CPU_QUERIES), count)


class _Voters(NamedTuple):
    rows: Array
    real: Array
    norms: Array  # squared


class _Ball(NamedTuple):
    radius: Array  # (queries,)
    rows: Array  # how many lie within each radius


class _DistanceTiles(NamedTuple):
    bits: Array  # (tiles, rows, queries): a block's `_distance_bits`
    used: Count  # how many of the first tiles count

    def measure(self, voters: _Voters, block: Array, tile: Callable[[Array, Array], Array]) -> Self:
        """Overwrite the tiles in use with the distances to a block. `tile(values, t)` picks the rows of tile t."""

        def fill(t: Array, bits: Array) -> Array:
            rows, real, norms = (tile(values, t) for values in voters)
            return replace_row(bits, t, _distance_bits(rows, real, block, norms))

        return self._replace(bits=repeat(self.used, fill, self.bits))

    def _fold(self, of_slice: Callable[[_Cut], Array], combine: Callable[..., Array], start: Array) -> Array:
        """Combine `of_slice` over the slices of every tile. A slice has as many rows as `start`."""

        # Slicing comes first, or XLA would store the whole tile's comparison.
        def cut(tile: Array, first: int, tiles: Array) -> Array:
            corner = tile, xp.int32(first), xp.int32(0)
            return lax.dynamic_slice(tiles, corner, (1, len(start), tiles.shape[2]), allow_negative_indices=False)[0]

        def add(tile: Array, combined: Array) -> Array:
            for first in range(0, self.bits.shape[1], len(start)):
                combined = combine(combined, of_slice(functools.partial(cut, tile, first)))
            return combined

        return repeat(self.used, add, start)

    def rows_within(self, radius: Array, weights: Array | None = None) -> Array:
        """Count the rows within each query's radius, or add up their (tiles, rows, 1) integer weights."""

        def inside(cut: _Cut) -> Array:
            near = cut(self.bits) <= radius[None]
            return near.astype(xp.int32) if weights is None else xp.where(near, cut(weights), 0)

        _, rows, queries = self.bits.shape
        return fold_rows(xp.add, self._fold(inside, xp.add, xp.zeros((rows // _SLICES, queries), xp.int32)))

    def edge(self, inner: _Ball, outer: _Ball, k: Count) -> Array:
        """Return, from two balls that have been narrowed, the k-th distance or the next.

        That is the nearest distance beyond an inner ball that is one row short, or else the farthest in the outer ball.
        """
        is_short = inner.rows == k - 1
        start, direction = (
            xp.where(is_short, inner.radius + 1, outer.radius),
            xp.where(is_short, 1, -1).astype(xp.int32),
        )

        def steps(cut: _Cut) -> Array:
            """As unsigned numbers, the steps to the rows that lie the other way wrap round to the largest."""
            return ((cut(self.bits) - start[None]) * direction[None]).astype(xp.uint32)

        _, rows, queries = self.bits.shape
        most_steps = xp.full((rows // _SLICES, queries), np.iinfo(np.uint32).max, xp.uint32)
        return start + direction * fold_rows(xp.minimum, self._fold(steps, xp.minimum, most_steps)).astype(xp.int32)

    def votes(self, edge: Array, labels: Array, k: Count) -> Array:
        """Return the votes for y, from the balls just inside the `edge` and up to it. `labels` is true for y."""
        radii, of_y = xp.stack([edge - 1, edge]), labels.astype(xp.int32)
        if labels.size < 2**_COUNT_BITS:  # One sum then holds both counts.
            sums = lax.map(functools.partial(self.rows_within, weights=(of_y << _COUNT_BITS) + 1), radii)
            rows, in_y = sums & (2**_COUNT_BITS - 1), sums >> _COUNT_BITS
        else:
            rows, in_y = lax.map(lambda radius: (self.rows_within(radius), self.rows_within(radius, of_y)), radii)
        return _share_ties(rows[0], in_y[0], rows[1], in_y[1], k)

    def bracket(self, k: Count, largest_k: int) -> tuple[Array, Array]:
        """Return a radius that holds no row, and one that reaches the nearest row of each of k or more groups."""
        _, rows, queries = self.bits.shape
        groups = min(max(1 << (largest_k - 1).bit_length(), rows // _SLICES), rows)
        out_of_reach = xp.full((groups, queries), _INFINITY + 1, xp.int32)
        minima = self._fold(lambda cut: cut(self.bits), xp.minimum, out_of_reach)
        high = fold_rows(xp.maximum, xp.where(minima > _INFINITY, 0, minima))
        return fold_rows(xp.minimum, minima) - 1, xp.where(k <= groups, high, _INFINITY)

    def narrow(self, low: Array, high: Array, k: Count, slack: Count = 1) -> tuple[_Ball, _Ball]:
        """Narrow a `bracket` until the outer ball has k to k + slack rows, or only one tie more than the inner.

        With the least slack it also stops at an inner ball of k - 1 rows. To part the k-th distance from its two
        neighbours would take as many rounds again, for the unluckiest query of a block.
        """

        def is_open(inner: _Ball, outer: _Ball) -> Array:
            is_short = (inner.rows == k - 1) & (slack == 1)
            return (outer.rows > k + slack) & (outer.radius - inner.radius > 1) & ~is_short

        def step(state: tuple[Array, _Ball, _Ball]) -> tuple[Array, _Ball, _Ball]:
            rounds, inner, outer = state
            gap = outer.radius - inner.radius
            # Counts grow like a power of the radius, and a float's bits like its logarithm, so log counts are
            # interpolated. Ties defeat that, so each step is kept off the ends, and late rounds halve instead.
            log_inner, log_outer = (xp.log(as_float(ball.rows) + 0.5) for ball in (inner, outer))
            log_wanted = xp.log(as_float(2 * k + slack) / 2)
            share = xp.where(rounds < 16, (log_wanted - log_inner) / (log_outer - log_inner), 0.5)
            advance = (as_float(gap) * xp.clip(share, 0.1, 0.9)).astype(xp.int32)
            radius = inner.radius + xp.clip(advance, 1, xp.maximum(gap - 1, 1))
            trial = _Ball(radius, self.rows_within(radius))
            active, enough = is_open(inner, outer), trial.rows >= k
            inner = jax.tree.map(functools.partial(xp.where, active & ~enough), trial, inner)
            outer = jax.tree.map(functools.partial(xp.where, active & enough), trial, outer)
            return rounds + 1, inner, outer

        start = xp.int32(0), _Ball(low, xp.zeros_like(low)), _Ball(high, self.rows_within(high))
        return lax.while_loop(lambda state: is_open(*state[1:]).any(), step, start)[1:]


class _LeafBoxes(NamedTuple):
    low: Array  # (d, leaves): a corner of the box around each leaf
    high: Array  # (d, leaves): the opposite corner
    used: Count  # how many of the first leaves hold rows

    @classmethod
    def around(cls, rows: Array, count: Count) -> Self:
        real = (indices(len(rows)) < count)[:, None]
        low, high = (in_blocks(xp.where(real, rows, far), _LEAF_ROWS) for far in (xp.inf, -xp.inf))
        return cls(low.min(1).T, high.max(1).T, ceil_div(count, _LEAF_ROWS))

    def nearest_first(self, queries: Array, radii: Array) -> tuple[Array, Array]:
        """Order the leaves by how far they lie outside the nearest of the queries' balls, and count those reached."""
        gaps = (
            xp.maximum(xp.maximum(low[None] - column[:, None], column[:, None] - high[None]), 0)
            for low, high, column in zip(self.low, self.high, queries.T, strict=True)
        )
        # The factor keeps rounding from putting a box farther away than its rows.
        bits = lax.bitcast_convert_type(0.9999 * functools.reduce(xp.add, (gap**2 for gap in gaps)), xp.int32)
        outside = fold_rows(xp.minimum, xp.maximum(xp.clip(bits, 0, _INFINITY) - radii[:, None], 0))
        # A leaf's number takes the place of its key's last bits, which only brings it nearer.
        number = indices(len(outside))
        mask = (1 << (len(number) - 1).bit_length()) - 1
        keys = (xp.where(number < self.used, outside, np.iinfo(np.int32).max) & ~mask) | number
        return lax.sort(keys, is_stable=False) & mask, xp.sum(keys <= mask, dtype=xp.int32)


def _packing_order(rows: Array, count: Count) -> Array:
    """Return the sort-tile-recursive order (Leutenegger, Lopez and Edgington, 1997), with the padding last."""
    d = rows.shape[1]
    order = place = indices(len(rows))
    cell = 2 * _LEAF_ROWS  # Slabs hold whole cells, so that no leaf or block of queries lies across two.
    slabs = xp.ceil(as_float(ceil_div(count, cell)) ** (1 / d)).astype(xp.int32)
    thinnest = round_up(ceil_div(count, slabs ** (d - 1)), cell)
    # The first feature cuts slabs, the next cuts each slab, and so on. The cuts go by rank, so any law suits them.
    for feature in range(d):
        values = xp.where(place < count, xp.nan_to_num(at(rows[:, feature], order)), xp.inf)
        keys = (place // (thinnest * slabs ** (d - 1 - feature)), values) if feature else (values,)
        order = lax.sort((*keys, order), num_keys=len(keys), is_stable=False)[-1]
    return order


def _search_near_leaves(
    whole: _DistanceTiles, boxes: _LeafBoxes, voters: _Voters, block: Array, k: Count, largest_k: int
) -> _Search:
    """Look twice. The nearest leaves bound each radius roughly, and the leaves within those bounds settle it."""
    tile_rows = whole.bits.shape[1]

    def look(number: Array, state: _Search) -> _Search:
        tiles, _, _, outer = state
        rough = number == 0
        nearest, reached = boxes.nearest_first(block, xp.where(rough, 0, outer.radius))
        # The rough look's rows and slack are heuristics, which change only the speed.
        wanted: Count = xp.where(rough, 2 * k + block.shape[1] * 2 * CPU_QUERIES, reached * _LEAF_ROWS)
        used = xp.minimum(ceil_div(most(wanted, k + _LEAF_ROWS), tile_rows), whole.used)

        def tile(values: Array, t: Array) -> Array:
            leaves = at(nearest.reshape(-1, tile_rows // _LEAF_ROWS), t)
            return at(in_blocks(values, _LEAF_ROWS), leaves).reshape(tile_rows, *values.shape[1:])

        tiles = _DistanceTiles(tiles.bits, used).measure(voters, block, tile)
        low, high = tiles.bracket(k, largest_k)
        high = xp.minimum(high, outer.radius)
        return tiles, nearest, *tiles.narrow(low, high, k, slack=xp.where(rough, k // 2 + 4, 1))

    everywhere = _Ball(*xp.full((2, CPU_QUERIES), _INFINITY, xp.int32))
    return repeat(2, look, (whole, indices(len(voters.rows) // _LEAF_ROWS), everywhere, everywhere))


def _votes_by_search(training: Batch, queries: Array, count: Count, k: Count, largest_k: int) -> Array:
    """Pad the training rows to whole tiles, and search them for one block of queries at a time, which suits a CPU."""
    packs = training.d <= _MOST_PACKED_FEATURES and training.capacity > _MOST_UNPACKED_ROWS
    power_of_two = 1 << (training.capacity.bit_length() - 1)
    tile_rows = min(max(power_of_two // 2, _FEWEST_TILE_ROWS), _MOST_TILE_ROWS)
    rows, is_y = training.rows, training.is_y
    # Copies of a real query fill the last block, so that it reaches no more leaves than it must.
    places = xp.minimum(indices(round_up(len(queries), CPU_QUERIES)), count - 1)
    if packs:  # The queries are packed too, so that near ones share a block.
        order = _packing_order(rows, training.total)
        places = at(_packing_order(queries, count), places)
        rows, is_y = at(rows, order), at(is_y, order)
    capacity = round_up(len(rows), tile_rows)
    padded = pad_rows(rows, capacity), indices(capacity) < training.total, pad_rows(is_y, capacity)
    # Without the barrier XLA fuses the padding into the distances.
    rows, real, is_y, blocks = lax.optimization_barrier((*padded, in_blocks(at(queries, places), CPU_QUERIES)))
    voters = _Voters(rows, real, (rows**2).sum(1))
    tile_count = xp.int32(ceil_div(training.total, tile_rows))
    boxes = _LeafBoxes.around(rows, training.total) if packs else None

    def vote(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        buffer, votes = state
        tiles, block = _DistanceTiles(buffer, tile_count), at(blocks, number)
        if boxes is None:
            tiles = tiles.measure(voters, block, lambda a, t: at(in_blocks(a, tile_rows), t))
            inner, outer = tiles.narrow(*tiles.bracket(k, largest_k), k)
            labels = is_y.reshape(-1, tile_rows, 1)
        else:
            tiles, nearest, inner, outer = _search_near_leaves(tiles, boxes, voters, block, k, largest_k)
            labels = at(in_blocks(is_y, _LEAF_ROWS), nearest).reshape(-1, tile_rows, 1)
        return tiles.bits, replace_row(votes, number, tiles.votes(tiles.edge(inner, outer, k), labels, k))

    buffer = xp.zeros((capacity // tile_rows, tile_rows, CPU_QUERIES), xp.int32)
    votes = repeat(ceil_div(count, CPU_QUERIES), vote, (buffer, xp.zeros(blocks.shape[:2], xp.float32)))[1].ravel()
    if packs:
        places = xp.where(indices(len(places)) < count, places, len(queries))
        return xp.zeros(len(queries), xp.float32).at[places].set(votes, mode="drop")
    return votes[: len(queries)]
