"""The edge-count tests on minimum spanning trees: Friedman and Rafsky's, and its generalised and max-type forms."""

from jax import Array

from c2st_jax import kit
from c2st_jax.kit import Batch, Outcome, Shape, xp


@kit.pytree
class EdgeCount(kit.GraphMethod):
    """The edge-count test, `edge_count`: do the edges of minimum spanning trees stay within the samples?

    Let U and V count the edges within x and within y. Zw standardises (m - 1) U + (n - 1) V, and sees location. Zd
    standardises U - V, and sees scale in many features. They are uncorrelated, and `details` has both.

    Attributes:
        trees: the number of successive trees, which share no edge.
        statistic: "generalized" is Zw^2 + Zd^2, "max" is max(Zw, |Zd|), and "original" is U + V standardised.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that needed
            encoding, and in `independence_test`.
        max_rows: the most pooled rows to accept, as the time and the memory are quadratic. None lifts the limit.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal(size=(2, 50, 200))
        >>> cj.two_sample_test(x, 1.1 * y, cj.methods.EdgeCount(), rng=0).pvalue
        0.001

    References:
        Friedman and Rafsky, 1979. Chen and Friedman, A New Graph-Based Two-Sample Test, 2017. Zhang and Chen, 2022.
    """

    title = "the edge-count test"
    schemes = kit.ALL_SCHEMES

    trees: int = kit.static(default=5, rule=kit.at_least(1, 100))
    statistic: str = kit.static(default="generalized", rule=kit.one_of("generalized", "max", "original"))

    def numpy_seconds(self, shape: Shape) -> float:
        rows = shape.n + shape.m
        return super().numpy_seconds(shape) + self.trees * rows * (2e-5 + 5e-9 * rows + 2e-9 * self.permutations)

    def test(self, key: Array, batch: Batch) -> Outcome:
        pooled = self.pool(key, batch)
        graph = self.spanning_trees(pooled, self.trees)

        def of_two(two: kit.PooledRows) -> Array:
            z_w, z_d, original = self._deviates(two, kit.count_edges(graph, two.labels(), batch.total))
            forms = {"generalized": z_w**2 + z_d**2, "max": xp.maximum(z_w, xp.abs(z_d)), "original": original}
            return xp.stack([forms[self.statistic], z_w, z_d])

        statistics, z_w, z_d = pooled.between_samples(of_two)
        pvalue = pooled.pvalue(statistics, 1e-5 * (1 + xp.abs(statistics[0])))
        return pooled.report(statistics[0], pvalue, {"z_w": z_w[0], "z_d": z_d[0]} if batch.design.one_contrast else {})

    def _deviates(self, pooled: kit.PooledRows, counts: kit.EdgeCounts) -> tuple[Array, Array, Array]:
        """Return Zw, Zd and U + V standardised, under each relabelling."""
        batch = pooled.batch
        n, m = (size * batch.group for size in pooled.sizes)
        total, ends = n + m, 2 * counts.edges
        # These are linear in U and V, and have a null mean of zero.
        scale = counts.ends_in_x - ends * n / total
        location = 2 * counts.within_x - ends * n * (n - 1) / (total * (total - 1)) - 2 * (n - 1) / (total - 2) * scale
        sums = xp.stack([location, scale, location + scale * (n - m) / (total - 2)])
        if batch.design.exchangeable and batch.group == 1:  # These are the moments of Chen and Friedman's Lemma 2.1.
            spread = kit.zero_padding((counts.degrees - ends / total) ** 2, batch.total).sum()
            squares = ends - ends**2 / (total * (total - 1)) - 2 * spread / (total - 2)
            share = n * m / (total * (total - 1))
            of_location = 2 * squares * share * (n - 1) * (m - 1) / ((total - 2) * (total - 3))
            variances = xp.stack(
                [of_location, share * spread, of_location + share * spread * ((n - m) / (total - 2)) ** 2]
            )
            variances = variances[:, None]
        else:  # Other designs have no such formulas. The draws give the moments, and treat the observed one alike.
            sums = sums - kit.mean_along(sums, self.permutations + 1)
            variances = kit.mean_along(sums**2, self.permutations + 1)
        z_w, z_d, original = xp.where(variances > 1e-3, sums / xp.sqrt(xp.maximum(variances, 1e-3)), 0)
        return z_w, z_d, original
