"""The base of tests that count the edges of a graph on the pooled rows."""

from jax import Array

from c2st_jax.core.batch import Shape
from c2st_jax.core.fields import pytree, static
from c2st_jax.kit.base import MAX_ROWS
from c2st_jax.kit.pooled import DistanceMethod, PooledRows
from c2st_jax.numerics.graphs import graph_of, nearest_neighbours, spanning_trees


@pytree
class GraphMethod(DistanceMethod):
    """A `DistanceMethod` that holds all the distances at once, to build a graph for `count_edges`.

    A graph is a (k, capacity) array. Row i is joined to each entry of column i, and an entry of i is no edge. Rows of
    one group are never joined, and ties are broken at random.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> @cj.pytree
        ... class Runs(cj.kit.GraphMethod):
        ...     def test(self, key, batch):
        ...         pooled = self.pool(key, batch)
        ...         within = cj.kit.count_edges(self.spanning_trees(pooled, 1), pooled.labels(), batch.total).within
        ...         return pooled.report(within[0], pooled.pvalue(within, 0))
        >>> cj.two_sample_test([1, 2, 4, 8], [20, 23, 29, 30], Runs(), rng=0).statistic
        6.0
    """

    kernel_count = 0
    compile_seconds = 3.0

    max_rows: int | None = static(default=8192, rule=MAX_ROWS, kw_only=True)

    def memory(self, shape: Shape) -> int:
        rows = shape.n + shape.m
        return super().memory(shape) + 12 * min(rows, self.max_rows or rows) ** 2 + 16 * rows * (self.permutations + 1)

    def numpy_seconds(self, shape: Shape) -> float:
        return super().numpy_seconds(shape) + (1e-8 + 3e-11 * shape.d) * (shape.n + shape.m) ** 2

    def nearest_neighbours(self, pooled: PooledRows, k: int) -> Array:
        """Return the graph that joins each row to its k nearest."""
        return graph_of(nearest_neighbours, pooled.rows, pooled.total, k, pooled.batch.group, self.max_rows)

    def spanning_trees(self, pooled: PooledRows, k: int) -> Array:
        """Return the graph of k successive minimum spanning trees, which share no edge."""
        return graph_of(spanning_trees, pooled.rows, pooled.total, k, pooled.batch.group, self.max_rows)
