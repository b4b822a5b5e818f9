"""The Mahalanobis MMD: several kernels' MMDs, weighed by the inverse of their null covariance."""

import numpy as np
from jax import Array

from c2st_jax import kit
from c2st_jax.kit import Batch, Outcome, matmul, xp

# These are the rates of the Gaussian kernels and of the Laplace kernels, for distances in medians.
_RATES = {
    "gaussian": ((0.25, 0.5, 1, 2, 4), ()),
    "laplace": ((), (0.5, 0.5**0.5, 1, 2**0.5, 2)),
    "mixed": ((0.5, 1, 2), (0.5**0.5, 1, 2**0.5)),
}
_RIDGE = 1e-5


@kit.pytree
class MahalanobisMMD(kit.DistanceMethod):
    """The Mahalanobis MMD, `mmd_mahalanobis`: it sees changes of scale in many features that one kernel misses.

    With v the squared MMDs of five or six kernels around the median distance, times n + m, and S their covariance
    under the null, the statistic is v' S^-1 v.

    Attributes:
        kernel: "gaussian", "laplace", or "mixed" for three of each. All take the Euclidean distance.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that needed
            encoding, and in `independence_test`.
        max_rows: the most pooled rows to accept, as the time is quadratic. None lifts the limit.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal(size=(2, 100, 50))
        >>> cj.two_sample_test(x, 1.3 * y, cj.methods.MahalanobisMMD(), rng=0).pvalue
        0.001

    References:
        Chatterjee and Bhattacharya, Boosting the Power of Kernel Two-Sample Tests, 2025.
    """

    title = "the Mahalanobis MMD"
    schemes = kit.ALL_SCHEMES
    kernel_count = 6
    compile_seconds = 3.0

    kernel: str = kit.static(default="gaussian", rule=kit.one_of(*_RATES))
    max_rows: int | None = kit.static(default=100_000, rule=kit.MAX_ROWS, kw_only=True)

    def test(self, key: Array, batch: Batch) -> Outcome:
        pooled = self.pool(key, batch)
        median, (gaussian, laplace) = pooled.median_distance(), _RATES[self.kernel]

        def kernels(a: Array, b: Array) -> Array:
            squares = kit.squared_distances(a, b) / median**2
            exponents = [rate * squares for rate in gaussian] + [rate * xp.sqrt(squares + 1e-30) for rate in laplace]
            return xp.exp(-xp.stack(exponents))

        mmds, (n, m) = pooled.mmds(kernels), pooled.sizes
        total = n + m
        # The authors centre the matrices of x alone, with their diagonals. This is what that estimates from all rows.
        diagonals = kit.zero_padding(1 - 2 * mmds.effects.T, batch.total // batch.group)
        moments = mmds.products / (total * (total - 1)) + matmul(diagonals.T, diagonals) / (total * n)
        variances, identity = xp.diagonal(moments), np.eye(len(moments), dtype=np.float32)
        ridges = _RIDGE * variances.min() + 1e-6 * variances, 1e-3 * variances
        root, safer = (kit.whitener(moments + identity * (ridge + 1e-12)[None]) for ridge in ridges)
        # Data with few distinct distances make S singular, and its rounding may then outweigh the authors' ridge.
        white = matmul(xp.where(xp.isfinite(root).all(), root, safer), mmds.values) * (n * m / total)
        statistics = (white**2).sum(0) / 2
        pvalue = pooled.pvalue(statistics, 2e-4 * statistics[0] + 1e-7)
        details = {"bandwidth": median / self.gain(pooled), "mmds": mmds.values[:, 0]}
        return pooled.report(statistics[0], pvalue, details, median)
