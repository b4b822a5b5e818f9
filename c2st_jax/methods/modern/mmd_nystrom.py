"""The Nyström MMD: an MMD in linear time, from the kernel between each row and a few landmarks."""

import numpy as np
from jax import Array

from c2st_jax import kit
from c2st_jax.kit import Batch, Outcome, Shape, matmul, xp

_BLOCK_ROWS = 2048


@kit.pytree
class NystromMMD(kit.DistanceMethod):
    """The Nyström MMD, `mmd_nystrom`: a kernel test for millions of rows.

    The landmarks are drawn from the pooled rows, and the kernel is Gaussian at the median distance. With K the
    landmarks' own matrix, and g the mean kernel from them to x less that to y, the statistic is g' K^-1 g.

    Attributes:
        landmarks: their number. More find finer differences, and the root of n + m keeps the power of the full MMD.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that needed
            encoding, and in `independence_test`.
        max_rows: the most pooled rows to accept. By default only the memory limits them.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 0.2], size=(5000, 2)).T
        >>> cj.two_sample_test(x, y, cj.methods.NystromMMD(), rng=0).pvalue
        0.005

    References:
        Chatalic, Letizia, Schreuder and Rosasco, An Efficient Permutation-Based Kernel Two-Sample Test, 2025.
    """

    title = "the Nyström MMD"
    schemes = kit.ALL_SCHEMES
    kernel_count = 0

    landmarks: int = kit.static(default=20, rule=kit.at_least(1, 2000))
    max_rows: int | None = kit.static(default=None, rule=kit.MAX_ROWS, kw_only=True)
    permutations: int = kit.static(default=199, rule=kit.PERMUTATIONS, kw_only=True)

    def memory(self, shape: Shape) -> int:
        return super().memory(shape) + 16 * self.landmarks * (
            shape.n + shape.m + 2 * self.landmarks + self.permutations
        )

    def numpy_seconds(self, shape: Shape) -> float:
        a_cell = 1e-8 + 3e-11 * (shape.d + self.permutations * int(shape.design.contrasts))
        return super().numpy_seconds(shape) + self.landmarks * (a_cell * (shape.n + shape.m) + 3e-9 * self.landmarks**2)

    def test(self, key: Array, batch: Batch) -> Outcome:
        pool_key, landmark_key = kit.subkeys(key, 2)
        pooled = self.pool(pool_key, batch)
        bandwidth = pooled.median_distance()
        chosen, count = kit.draw_rows(landmark_key, batch.total, batch.capacity, self.landmarks)
        landmarks, real = kit.at(pooled.rows, chosen), kit.indices(len(chosen)) < count

        def to_landmarks(rows: Array) -> Array:
            return xp.where(real[None], xp.exp(kit.squared_distances(rows, landmarks) * (-0.5 / bandwidth**2)), 0)

        own = kit.zero_padding(to_landmarks(landmarks), count)
        # Near landmarks make the matrix singular in float32, so it gets a small ridge.
        root = kit.whitener(own + np.float32(1e-6 * self.landmarks) * np.eye(len(own), dtype=np.float32))
        values = kit.map_blocks(to_landmarks, pooled.rows, _BLOCK_ROWS, batch.total, (len(own),))
        values = values - kit.mean_of(own, count)[None]  # This spares digits.
        squares = pooled.between_samples(lambda two: (matmul(root, two.mean_gaps(values)) ** 2).sum(0))
        pvalue = pooled.pvalue(squares, 1e-4 * squares[0] + 1e-12)
        return pooled.report(squares[0], pvalue, {"bandwidth": bandwidth / self.gain(pooled)}, bandwidth)
