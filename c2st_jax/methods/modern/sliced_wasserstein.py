"""The sliced Wasserstein test: the mean Wasserstein distance between random projections of the samples."""

import numpy as np
from jax import Array

from c2st_jax import kit
from c2st_jax.kit import Batch, Outcome, Shape, matmul, xp


@kit.pytree
class SlicedWasserstein(kit.DistanceMethod):
    """The sliced Wasserstein test, `sliced_wasserstein`. For one feature, it is the Wasserstein test.

    With F and G the quantile functions of the samples along a random unit direction, the statistic is

        (mean over the directions of the integral of |F - G|^p)^(1 / p).

    It is a length in the data's units or, with `standardize=True`, in standard deviations.

    Attributes:
        directions: their number. `details["directions"]` has them as columns. One feature needs only one.
        p: 1 or 2.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that needed
            encoding, and in `independence_test`.
        max_rows: the most pooled rows to accept, up to 90,000. The memory is that of every permutation's rows.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x = np.random.default_rng(0).normal(size=100)
        >>> round(cj.two_sample_test(x, np.sort(x) + 3, cj.methods.SlicedWasserstein(), rng=0).statistic, 4)
        3.0

    References:
        Rabin, Peyré, Delon and Bernot, 2011. Bonneel, Rabin, Peyré and Pfister, 2015.
    """

    title = "the sliced Wasserstein test"
    schemes = ("independent", "groups", "pairs", "several")
    kernel_count = 0
    compile_seconds = 3.0

    directions: int = kit.static(default=50, rule=kit.at_least(1, 100_000))
    p: int = kit.static(default=2, rule=kit.at_least(1, 2))
    max_rows: int | None = kit.static(default=20_000, rule=kit.at_least(1, 90_000), kw_only=True)

    def _slices(self, d: int) -> int:
        return 1 if d == 1 else self.directions

    def memory(self, shape: Shape) -> int:
        return super().memory(shape) + (shape.n + shape.m) * (32 * (self.permutations + 1) + 8 * self.directions)

    def numpy_seconds(self, shape: Shape) -> float:
        cells = (shape.n + shape.m) * self.permutations * self._slices(shape.d) * int(shape.design.contrasts)
        return super().numpy_seconds(shape) + 1.5e-8 * cells

    def restore_statistics(self, statistics: np.ndarray, units: kit.Rescaling) -> np.ndarray:
        return statistics if self.standardize else statistics * units.scale[:, 0]

    def trimmed(self, details: kit.Details, d: int) -> kit.Details:
        return {name: values[:, :d] if name == "directions" else values for name, values in details.items()}

    def test(self, key: Array, batch: Batch) -> Outcome:
        pool_key, direction_key = kit.subkeys(key, 2)
        pooled, slices = self.pool(pool_key, batch), self._slices(batch.d)
        directions = kit.masked(kit.random_normal(direction_key, batch.features, slices), batch.features)
        directions = directions / xp.sqrt((directions**2).sum(0, keepdims=True))
        projections = matmul(directions.T, pooled.rows.T)

        def costs(two: kit.PooledRows) -> Array:
            labels, n = two.labels(), xp.int32(two.sizes[0]) * batch.group
            return kit.on_real_rows(
                lambda width: self._costs(projections[:, :width], labels[:width], n, batch.total - n),
                batch.total,
                batch.capacity,
            )

        means = pooled.between_samples(costs) / slices
        statistic = (means[0] if self.p == 1 else xp.sqrt(means[0] + 1e-30)) / self.gain(pooled)
        return pooled.report(statistic, pooled.pvalue(means, 1e-5 * means[0] + 1e-12), {"directions": directions})

    def _costs(self, projections: Array, labels: Array, n: Array, m: Array) -> Array:
        """Return for each labelling the sum over the directions of the integral."""
        width, draws = labels.shape
        place = kit.indices(width)
        # Each row ends one step of a quantile function, in units of 1 / (n m). Both are constant just before that end.
        end = xp.where(place < n, (place + 1) * m, (xp.minimum(place, n + m - 1) - n + 1) * n)
        of_x, of_y = (end - 1) // m, (end - 1) // n
        is_counted = (place < n) | ((place < n + m) & (end % m > 0))
        weights = xp.where(is_counted, kit.as_float(end - xp.maximum(of_x * m, of_y * n)) / kit.as_float(n * m), 0)

        def add(i: Array, sums: Array) -> Array:
            values = kit.at(projections, i)
            order = xp.argsort(kit.padded_keys(values, n + m), stable=True).astype(xp.int32)
            is_x = kit.at(labels, order)
            in_x = kit.running_counts(is_x)
            # Each labelling's rows go to the sorted x, and then the sorted y.
            targets = xp.where(is_x, in_x - 1, (n + place)[:, None] - in_x) * draws + kit.indices(draws)[None]
            moved = xp.broadcast_to(kit.at(values, order)[:, None], targets.shape)
            parted = kit.set_at(xp.zeros(targets.size, xp.float32), targets.ravel(), moved.ravel(), distinct=True)
            parted = parted.reshape(width, draws)
            gaps = kit.at(parted, of_x) - kit.at(parted, n + of_y)
            return sums + matmul(weights, xp.abs(gaps) if self.p == 1 else gaps**2)

        return kit.repeat(len(projections), add, xp.zeros(draws, xp.float32))
