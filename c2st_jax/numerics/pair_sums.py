"""Sums of a symmetric matrix over the pairs of rows within each sample, under every relabelling at once.

The unbiased MMD is a multiple of c'Wc, where c holds the centred labels and W is the U-centred kernel matrix, whose
diagonal and row sums are zero (Székely and Rizzo, 2014). Edge counts are the same sums of a sparse matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from c2st_jax.core.designs import Strata
from c2st_jax.core.loops import block_rows, fold_blocks, in_blocks
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.primitives import add_at, at, matmul
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import Count, as_float, indices, zero_padding
from c2st_jax.numerics.distances import fold_upper_tiles
from c2st_jax.numerics.permutations import EPS

# This gives tile (i, j) of each of several matrices, as (matrices, size, size).
Tiles = Callable[[Array, Array], Array]


class Matrices(NamedTuple):
    """Several symmetric matrices between so many `units`, which are visited a tile at a time and never stored.

    Entry (a, b) less `effects[a]` and `effects[b]` is U-centred. `squares` adds up the squares off each diagonal.
    """

    tile: Tiles
    units: Count
    effects: Array  # (tiles, matrices, size)
    squares: Array

    @classmethod
    def of(cls, tile: Tiles, matrices: int, count: Count, tiles: int, size: int) -> "Matrices":
        def add(i: Array, j: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            k = xp.where(_is_upper(i, j, size, count), tile(i, j), 0)
            ones = xp.ones(size, xp.float32)
            row_sums = add_at(add_at(sums[0], i, matmul(k, ones)), j, matmul(ones, k))
            return row_sums, sums[1] + 2 * (k * k).sum(2).sum(1)

        start = xp.zeros((tiles, matrices, size), xp.float32), xp.zeros(matrices, xp.float32)
        row_sums, squares = fold_upper_tiles(add, start, count, size, tiles * size)
        total = as_float(count)
        effects = (row_sums - row_sums.sum((0, 2), keepdims=True) / (2 * (total - 1))) / (total - 2)
        return cls(tile, count, xp.where(indices(tiles * size).reshape(tiles, 1, size) < count, effects, 0), squares)

    def forms(self, labels: Array, strata: Callable[[Array], Strata], stratified: bool) -> tuple[Array, Array, Array]:
        """Return c'Wc less its null mean as (matrices, draws), its rounding, and the inner products of the Ws.

        `labels` is (tiles, size, draws), and `strata(i)` describes the units of tile i.
        """
        tiles, matrices, size = self.effects.shape

        def add(i: Array, j: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            centred = self.tile(i, j) - self.effects[i][:, :, None] - self.effects[j][:, None]
            w = xp.where(_is_upper(i, j, size, self.units), centred, 0)
            rows, columns = strata(i), strata(j)
            left, right, ones = rows.contrast(labels[i]), columns.contrast(labels[j]), xp.ones(size, xp.float32)
            forms = lax.map(lambda one: matmul(ones, left * matmul(one, right)), w)
            if stratified:  # Two labels of one stratum have this covariance under the null.
                covariances = -rows.x_shares * rows.y_shares / xp.maximum(rows.sizes - 1, 1)
                expected = xp.where(rows.numbers[:, None] == columns.numbers[None], covariances[:, None], 0)
                forms = forms - _inner_products(w, expected[None])
            return sums[0] + 2 * forms, sums[1] + 2 * _inner_products(w, w)

        start = xp.zeros((matrices, labels.shape[2]), xp.float32), xp.zeros((matrices, matrices), xp.float32)
        forms, products = fold_upper_tiles(add, start, self.units, size, tiles * size)
        # This heuristic has a term for the sums, and one for the entries, which were rounded before their centring.
        rounding = 4 * EPS * (xp.sqrt(xp.diagonal(products) * as_float(self.units)) + xp.sqrt(self.squares))
        return forms, rounding, products


def _inner_products(a: Array, b: Array) -> Array:
    """Return the sum of the products of the entries of each matrix of one stack and each matrix of another."""
    if on_cpu():
        return matmul(a.reshape(len(a), -1), b.reshape(len(b), -1).T)
    # A GPU would give the whole of that long, narrow product to one block of threads. Row by row, it has many.
    return matmul(a.swapaxes(0, 1), b.transpose(1, 2, 0)).sum(0)


def _is_upper(i: Array, j: Array, size: int, count: Count) -> Array:
    row, column = (i * size + indices(size))[:, None], (j * size + indices(size))[None]
    return ((row < column) & (column < count))[None]


class EdgeCounts(NamedTuple):
    """For each relabelling, the edges within x and the ends of edges in x. Each row's `degrees` count its edges."""

    within_x: Array
    ends_in_x: Array
    degrees: Array

    @property
    def edges(self) -> Array:
        return self.degrees.sum() / 2

    @property
    def within(self) -> Array:
        """The edges within either sample."""
        return self.edges - self.ends_in_x + 2 * self.within_x


def count_edges(graph: Array, labels: Array, count: Count) -> EdgeCounts:
    """Count the edges of one of the `graphs` under (rows, draws) labels, which are true for x."""
    place = indices(graph.shape[1])
    is_edge = graph != place[None]
    degrees = add_at(as_float(is_edge).sum(0), graph.ravel(), as_float(is_edge).ravel())
    size = block_rows(len(place), cpu=128, accelerator=4096)
    ends, are_edges, own = in_blocks(graph.T, size), in_blocks(is_edge.T, size), in_blocks(labels, size)
    weights = in_blocks(zero_padding(degrees, count), size)

    def add(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        def of_edge(j: Array, partners: Array) -> Array:
            return partners + (at(labels, ends[i][:, j]) & are_edges[i][:, j, None])

        is_x = as_float(own[i])
        partners = lax.fori_loop(0, len(graph), of_edge, xp.zeros_like(is_x), unroll=min(len(graph), 8))
        return sums[0] + matmul(xp.ones(size, xp.float32), is_x * partners), sums[1] + matmul(weights[i], is_x)

    zeros = xp.zeros(labels.shape[1], xp.float32)
    return EdgeCounts(*fold_blocks(add, (zeros, zeros), count, size, len(place)), degrees)
