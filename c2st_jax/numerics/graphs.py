"""Similarity graphs on the rows: nearest neighbours and minimum spanning trees.

A graph is a (k, rows) array of positions. Row i is joined to each entry of column i, and an entry of i is no edge.
"""

from collections.abc import Callable

from jax import Array

from c2st_jax.core.loops import on_real_rows, repeat_small_steps
from c2st_jax.core.primitives import at, first_smallest, repeat, replace_row, set_at
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import Count, indices
from c2st_jax.numerics.distances import squared_distances

Builder = Callable[[Array, Count, int], Array]
# In Prim's algorithm, a row that no edge has reached yet is this far away. One that is in the tree is at infinity.
_UNREACHED = 3e38


def graph_of(build: Builder, rows: Array, count: Count, k: int, group: int, most_rows: int | None) -> Array:
    """Build a graph on the first `count` rows. Those of one group are never joined, as they share every label."""

    def of_width(width: int) -> Array:
        place = indices(width)
        unit, real = place // group, place < count
        may_join = real[:, None] & real[None] & (unit[:, None] != unit[None])
        ends = build(xp.where(may_join, squared_distances(rows[:width], rows[:width]), xp.inf), count, k)
        return xp.concatenate([ends, xp.broadcast_to(indices(len(rows))[width:], (k, len(rows) - width))], axis=1)

    return on_real_rows(of_width, count, len(rows), most_rows)


def nearest_neighbours(distances: Array, count: Count, k: int) -> Array:
    """Join each row to its k nearest. Of equally near rows, the earlier is taken."""
    place = indices(len(distances))

    def add(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        distances, ends = state
        nearest = first_smallest(distances)
        nearest = xp.where(at(distances, (place, nearest)) < xp.inf, nearest, place)
        return set_at(distances, (place, nearest), xp.inf, distinct=True), replace_row(ends, j, nearest)

    return repeat(k, add, (distances, xp.zeros((k, len(place)), xp.int32)))[1]


def spanning_trees(distances: Array, count: Count, k: int) -> Array:
    """Return k minimum spanning trees, each of the edges that the earlier ones left. If those fall apart, a forest."""
    place = indices(len(distances))

    def add(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        distances, ends = state

        def grow(_: Array, tree: tuple[Array, Array]) -> tuple[Array, Array]:
            """Take in the nearest row, as Prim (1957) does. Once all are in, this changes nothing."""
            gaps, parents = tree
            newest = first_smallest(gaps)
            gaps = xp.where(place == newest, xp.inf, gaps)
            offered = lax.dynamic_index_in_dim(distances, newest, keepdims=False, allow_negative_indices=False)
            is_nearer = (offered < gaps) & (gaps < xp.inf)
            return xp.where(is_nearer, offered, gaps), xp.where(is_nearer, newest, parents)

        unreached = xp.where(place < count, _UNREACHED, xp.inf).astype(xp.float32)
        parents = repeat_small_steps(count, grow, (unreached, place))[1]
        for edges in ((place, parents), (parents, place)):
            distances = set_at(distances, edges, xp.inf, distinct=True)
        return distances, replace_row(ends, j, parents)

    return repeat(k, add, (distances, xp.zeros((k, len(place)), xp.int32)))[1]
