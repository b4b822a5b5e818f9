"""Schilling and Henze's test, which counts the nearest neighbours that share a row's sample."""

from jax import Array

from c2st_jax import kit
from c2st_jax.kit import Batch, Outcome, Shape, xp


@kit.pytree
class Neighbours(kit.GraphMethod):
    """The nearest-neighbour test, `neighbours`. Unlike `c2st_knn`, it does not split the rows.

    The statistic is the share, among each pooled row's k nearest, of those that are in the row's own sample.

    Attributes:
        k: the number of neighbours.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that needed
            encoding, and in `independence_test`.
        max_rows: the most pooled rows to accept, as the time and the memory are quadratic. None lifts the limit.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 100], size=(20, 2)).T
        >>> cj.two_sample_test(x, y, cj.methods.Neighbours(), rng=0).statistic
        1.0

    References:
        Schilling, Multivariate Two-Sample Tests Based on Nearest Neighbors, 1986. Henze, 1988.
    """

    title = "the nearest-neighbour test"
    schemes = kit.ALL_SCHEMES

    k: int = kit.static(default=5, rule=kit.at_least(1, 1000))

    def numpy_seconds(self, shape: Shape) -> float:
        rows = shape.n + shape.m
        return super().numpy_seconds(shape) + self.k * rows * (5e-10 * rows + 2e-9 * self.permutations)

    def test(self, key: Array, batch: Batch) -> Outcome:
        pooled = self.pool(key, batch)
        graph = self.nearest_neighbours(pooled, self.k)

        def shares(two: kit.PooledRows) -> Array:
            counts = kit.count_edges(graph, two.labels(), batch.total)
            return xp.stack([counts.within / counts.edges, xp.ones_like(counts.within)])

        within, weight = pooled.between_samples(shares)
        return pooled.report(within[0] / weight[0], pooled.pvalue(within, 0 if batch.design.one_contrast else 1e-7))
