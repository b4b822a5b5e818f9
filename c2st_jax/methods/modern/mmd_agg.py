"""MMDAgg: the least of the p-values of twenty MMD tests, calibrated on the same permutations."""

import dataclasses
from typing import Self

from jax import Array

from c2st_jax import kit
from c2st_jax.kit import Batch, Outcome, Shape, xp


@kit.pytree
class MMDAgg(kit.DistanceMethod):
    """MMDAgg, `mmd_agg`: it rejects if any of many MMD tests does, at a level that is corrected by resampling.

    The kernels are exp(-L1 / h) and exp(-L2^2 / h^2). For each norm, h runs geometrically from half the least pooled
    distance to twice the greatest. The statistic is minus the logarithm of the least of the kernels' p-values. It is
    ranked among its values under the same permutations, which gives the authors' decision a p-value.

    Attributes:
        n_bandwidths: how many each norm has. `details["bandwidths"]` has those of L1, and then those of L2.
        floor: a length in the data's units. If the least distance is below it, the larger of it and the 5% point of
            the distances takes its place. It is lowered to a tenth of the greatest distance, if that is less.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that needed
            encoding, and in `independence_test`.
        max_rows: the most pooled rows to accept, as the time is quadratic. None lifts the limit.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal(0, [1, 3], size=(100, 2)).T
        >>> cj.two_sample_test(x, y, cj.methods.MMDAgg(), rng=0).pvalue
        0.0005

    References:
        Schrab, Kim, Albert, Laurent, Guedj and Gretton, MMD Aggregated Two-Sample Test, 2023.
    """

    title = "MMDAgg"
    schemes = kit.ALL_SCHEMES
    compile_seconds = 4.0

    n_bandwidths: int = kit.static(default=10, rule=kit.at_least(2, 100))
    floor: float = kit.traced(default=0.1, rule=kit.POSITIVE)
    max_rows: int | None = kit.static(default=50_000, rule=kit.MAX_ROWS, kw_only=True)
    permutations: int = kit.static(default=1999, rule=kit.PERMUTATIONS, kw_only=True)

    @property
    def kernel_count(self) -> int:  # type: ignore[override]
        return 2 * self.n_bandwidths

    def numpy_seconds(self, shape: Shape) -> float:
        return super().numpy_seconds(shape) + 1e-9 * shape.d * (shape.n + shape.m) ** 2

    def in_units(self, units: kit.Rescaling) -> Self:
        return self if self.standardize else dataclasses.replace(self, floor=kit.length_in(units, self.floor))

    def test(self, key: Array, batch: Batch) -> Outcome:
        pooled = self.pool(key, batch)
        of_l1, of_l2 = (self._bandwidths(pooled, distance) for distance in (kit.manhattan_distances, None))
        mmds = pooled.mmds(kit.laplace_and_gaussian(of_l1, of_l2))
        fewest = kit.as_float(kit.reaching_counts(mmds.values, mmds.rounding, self.permutations).min(0))
        # Every kernel has a draw that nothing else reaches, so ties are broken by the largest standardised MMD.
        n, m = pooled.sizes
        excess = xp.maximum(mmds.values - mmds.rounding[:, None], 0)
        deviates = excess * (n * m / xp.sqrt(2 * xp.diagonal(mmds.products) + 1e-12))[:, None]
        largest = deviates.max(0)
        pvalue = pooled.pvalue(largest / (2 + 2 * largest) - fewest, 5e-4)
        details = {"bandwidths": xp.concatenate([of_l1, of_l2]) / self.gain(pooled), "mmds": mmds.values[:, 0]}
        best = kit.at(of_l2, deviates[self.n_bandwidths :, 0].argmax()) / 2**0.5
        return pooled.report(xp.log(kit.as_float(pvalue.resamples + 1) / fewest[0]), pvalue, details, best)

    def _bandwidths(self, pooled: kit.PooledRows, distance: kit.Between | None) -> Array:
        def places(rows: Array, _: Array) -> Array:
            return xp.stack([rows, rows + rows * (rows - 1) // 20, rows * rows - 1])

        least, low, greatest = pooled.ordered_distances(places, distance)
        floor = xp.minimum(self.floor * self.gain(pooled), greatest / 10)
        first = xp.where(least < floor, xp.maximum(low, floor), least) / 2
        first = xp.maximum(first, 1e-12 * greatest)  # Its square must stay within float32.
        steps = kit.as_float(kit.indices(self.n_bandwidths)) / (self.n_bandwidths - 1)
        return first * xp.exp(steps * xp.log(2 * greatest / first))
