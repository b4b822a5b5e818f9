"""The Mahalanobis MMD: several kernels' MMDs, weighed by the inverse of their null covariance."""

import numpy as np
from jax import Array

from c2st_jax import kit
from c2st_jax.kit import Batch, Outcome, Shape, matmul, xp

# These are the rates of the Gaussian kernels and of the Laplace kernels, for distances in medians.
_RATES = {
    "gaussian": ((0.25, 0.5, 1, 2, 4), ()),
    "laplace": ((), (0.5, 0.5**0.5, 1, 2**0.5, 2)),
    "mixed": ((0.5, 1, 2), (0.5**0.5, 1, 2**0.5)),
}
_RIDGE = 1e-5
_MOST_BOOTSTRAP_ROWS = 4096


@kit.pytree
class MahalanobisMMD(kit.DistanceMethod):
    """The Mahalanobis MMD, `mmd_mahalanobis`: it sees changes of scale in many features that one kernel misses.

    With v the squared MMDs of five or six kernels around the median distance, times n + m, and S their covariance
    under the null, the statistic is v' S^-1 v.

    Attributes:
        kernel: "gaussian", "laplace", or "mixed" for three of each. All take the Euclidean distance.
        null: "permutation" estimates S from the pooled rows, and is exact. "bootstrap" is the authors' way, which
            estimates S and the null from x alone. Its level is right only in the limit. It takes up to 4,096 rows.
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
    null: str = kit.static(default="permutation", rule=kit.one_of("permutation", "bootstrap"))
    max_rows: int | None = kit.static(default=100_000, rule=kit.MAX_ROWS, kw_only=True)

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        suits = shape.design.exchangeable and shape.group == 1 and shape.n + shape.m <= _MOST_BOOTSTRAP_ROWS
        if self.null == "bootstrap" and not suits:
            cause = f"The bootstrap is for two independent samples of at most {_MOST_BOOTSTRAP_ROWS:,} rows in all. "
            raise ValueError(kit.Message(cause, "Use ", kit.Field("null", "permutation"), "."))

    def memory(self, shape: Shape) -> int:
        whole = (shape.n + shape.m) * (shape.n + shape.m + self.permutations) if self.null == "bootstrap" else 0
        return super().memory(shape) + 16 * self.kernel_count * whole

    def test(self, key: Array, batch: Batch) -> Outcome:
        pooled = self.pool(key, batch)
        median, (gaussian, laplace) = pooled.median_distance(), _RATES[self.kernel]

        def kernels(a: Array, b: Array) -> Array:
            squares = kit.squared_distances(a, b) / median**2
            exponents = [rate * squares for rate in gaussian] + [rate * xp.sqrt(squares + 1e-30) for rate in laplace]
            return xp.exp(-xp.stack(exponents))

        relabelled = pooled.observed_only() if self.null == "bootstrap" else pooled
        mmds, (n, m) = relabelled.mmds(kernels), pooled.sizes
        total = n + m
        values = mmds.values * (n * m / total)
        if self.null == "bootstrap":
            moments, draws = _multiplier_bootstrap(pooled, kernels)
            values = xp.concatenate([values[:, :1], draws], axis=1)
        else:
            # The authors centre the matrices of x, with their diagonals. This is what that estimates, from all rows.
            diagonals = kit.zero_padding(1 - 2 * mmds.effects.T, batch.total // batch.group)
            moments = mmds.products / (total * (total - 1)) + matmul(diagonals.T, diagonals) / (total * n)
        variances, identity = xp.diagonal(moments), np.eye(len(moments), dtype=np.float32)
        ridges = _RIDGE * variances.min() + 1e-6 * variances, 1e-3 * variances
        root, safer = (kit.whitener(moments + identity * (ridge + 1e-12)[None]) for ridge in ridges)
        # Data with few distinct distances make S singular, and its rounding may then outweigh the authors' ridge.
        statistics = (matmul(xp.where(xp.isfinite(root).all(), root, safer), values) ** 2).sum(0) / 2
        pvalue = pooled.pvalue(statistics, 2e-4 * statistics[0] + 1e-7)
        details = {"bandwidth": median / self.gain(pooled), "mmds": mmds.values[:, 0]}
        return pooled.report(statistics[0], pvalue, details, median)


def _multiplier_bootstrap(pooled: kit.PooledRows, kernels: kit.Between) -> tuple[Array, Array]:
    """Return the mean products of x's doubly centred matrices C, and draws of (z'Cz - trace C) / n for normal z."""
    batch, n = pooled.batch, pooled.sizes[0]
    rows, is_pair = pooled.scaler(batch.rows), (batch.is_x[:, None] & batch.is_x[None])[None]
    matrices = xp.where(is_pair, kernels(rows, rows), 0)
    effects = matrices.sum(2) / n
    effects = effects - effects.sum(1, keepdims=True) / (2 * n)
    matrices = xp.where(is_pair, matrices - effects[:, :, None] - effects[:, None], 0)
    normals = kit.random_normal(pooled.key, len(rows), pooled.permutations)
    forms = xp.stack([(normals * matmul(matrix, normals)).sum(0) - xp.diagonal(matrix).sum() for matrix in matrices])
    flat = matrices.reshape(len(matrices), -1)
    return matmul(flat, flat.T) / n**2, forms / n
