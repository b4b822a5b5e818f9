"""Chen and Qin's test of equal means, for any number of features and unequal covariances."""

from typing import NamedTuple

from jax import Array

from c2st_jax import kit
from c2st_jax.kit import Batch, Outcome, Shape, matmul, xp

_BLOCK_ROWS = 256


@kit.pytree
class ChenQin(kit.DistanceMethod):
    """Chen and Qin's test, `chen_qin`: are the means equal, whatever the covariances?

    There may be more features than rows. With T the unbiased estimate of |mean x - mean y|^2, and A and B
    the covariances, the statistic is

        T / sqrt(2 tr(A^2) / (n (n - 1)) + 2 tr(B^2) / (m (m - 1)) + 4 tr(A B) / (n m)),

    where each trace is estimated without bias. Permuting it is exact for equal laws, and an F approximation serves
    normal samples with equal means. The p-value is the larger of the two. Groups are averaged first.

    Attributes:
        null: "auto" is that larger p-value. "permutation" only permutes, and "asymptotic" is the authors' normal law,
            which needs many features.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that needed
            encoding, and in `independence_test`.
        max_rows: the most pooled rows to accept, as the time is quadratic. None lifts the limit.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal(size=(2, 30, 500))
        >>> cj.two_sample_test(x, y + 0.2, cj.methods.ChenQin(), rng=0).pvalue
        0.001

    References:
        Chen and Qin, A Two-Sample Test for High-Dimensional Data, 2010. Li and Chen, 2012, for the traces. Zhu, Wang
        and Zhang, 2023, for the F approximation.
    """

    title = "Chen and Qin's test"
    schemes = ("independent", "groups")
    compile_seconds = 2.0

    null: str = kit.static(default="auto", rule=kit.one_of("auto", "permutation", "asymptotic"))

    def memory(self, shape: Shape) -> int:
        return super().memory(shape) + 8 * (shape.n + shape.m + 2 * shape.d) * (self.permutations + 1)

    def numpy_seconds(self, shape: Shape) -> float:
        return super().numpy_seconds(shape) + (2e-8 + 6e-11 * shape.d) * (shape.n + shape.m) * self.permutations

    def test(self, key: Array, batch: Batch) -> Outcome:
        pooled = self.pool(key, batch)
        if self.null == "asymptotic":
            pooled = pooled.observed_only()
        (n, m), count, is_x = pooled.sizes, batch.total // batch.group, pooled.labels()[:: batch.group]
        rows = kit.group_means(pooled.rows, batch.group)
        rows = kit.zero_padding(rows - kit.mean_of(rows, count)[None], count)
        # The traces ignore a shift of either sample. So the observed ones come from rows less their own sample's mean,
        # and lose no digits to a large shift.
        in_x = matmul(kit.as_float(is_x[:, 0]), rows)
        residuals = kit.zero_padding(rows - xp.where(is_x[:, :1], in_x[None] / n, -in_x[None] / m), count)
        drawn, observed = _moments(rows, is_x, count, n, m), _moments(residuals, is_x[:, :1], count, n, m)
        ratios = (drawn.gap - drawn.bias) / xp.sqrt(drawn.variance(n, m) + 1e-5 * drawn.bias**2 + 1e-30)
        gap, bias, variance = drawn.gap[0], observed.bias[0] + 1e-15, observed.variance(n, m)[0] + 1e-30
        statistic = (gap - observed.bias[0]) / xp.sqrt(variance)
        # These degrees of freedom match two moments of the gap and of its bias, as Satterthwaite's do for one feature.
        freedom = xp.clip(2 * bias**2 / variance, 1, 1e6)
        noise = observed.of_x[0] / (n * n * (n - 1)) + observed.of_y[0] / (m * m * (m - 1))
        residual_freedom = xp.clip(bias**2 / (noise + 1e-30), xp.minimum(n, m) - 1, 1e6)
        log = kit.log_f_tail(gap / bias * freedom / residual_freedom, freedom, residual_freedom)
        by_formula = kit.PValue.from_formula(kit.log_normal_tail(statistic) if self.null == "asymptotic" else log)
        permuted = pooled.pvalue(ratios, 3e-4 * (1 + xp.abs(ratios[0])))
        return pooled.report(statistic, kit.chosen_pvalue(self.null, permuted, by_formula))


class _Traces(NamedTuple):
    """For each labelling: |mean x - mean y|^2, its bias, and the estimates of tr(A^2), tr(B^2) and tr(A B)."""

    gap: Array
    bias: Array
    of_x: Array
    of_y: Array
    across: Array

    def variance(self, n: Array, m: Array) -> Array:
        return 2 * self.of_x / (n * (n - 1)) + 2 * self.of_y / (m * (m - 1)) + 4 * self.across / (n * m)


def _moments(rows: Array, is_x: Array, count: kit.Count, n: Array, m: Array) -> _Traces:
    """The rows must add up to zero, so that the sum over y is minus that over x. G is their matrix of products."""
    size, capacity, draws = min(_BLOCK_ROWS, len(rows)), len(rows), is_x.shape[1]
    blocks, labels = kit.in_blocks(rows, size), kit.in_blocks(is_x, size)
    ones, zeros = xp.ones(size, xp.float32), xp.zeros(draws, xp.float32)

    def add_rows(i: Array, sums: Array) -> Array:
        return sums + matmul(blocks[i].T, kit.as_float(labels[i]))

    in_x = kit.fold_blocks(add_rows, xp.zeros((rows.shape[1], draws), xp.float32), count, size, capacity)

    def add_products(i: Array, sums: Array) -> Array:
        x, norms, to_x = kit.as_float(labels[i]), (blocks[i] ** 2).sum(1), matmul(blocks[i], in_x)
        y = 1 - x
        terms = (x * (to_x - norms[:, None]) ** 2, y * (to_x + norms[:, None]) ** 2, x * to_x**2, y * to_x**2)
        return sums + xp.stack([*(matmul(ones, term) for term in terms), matmul(norms, x), matmul(norms, y)])

    sums = kit.fold_blocks(add_products, xp.stack([zeros] * 6), count, size, capacity)
    x_rows, y_rows, x_to_y, y_to_x, x_norms, y_norms = sums

    def add_tile(i: Array, j: Array, sums: Array) -> Array:
        is_upper = (i < j) | (kit.indices(size)[:, None] < kit.indices(size)[None])
        squares = xp.where(is_upper, matmul(blocks[i], blocks[j].T) ** 2, 0)
        left, right = kit.as_float(labels[i]), kit.as_float(labels[j])
        ends = matmul(matmul(squares, ones), left) + matmul(matmul(ones, squares), right)
        return sums + xp.stack([matmul(ones, left * matmul(squares, right)), ends, zeros + squares.sum(1).sum()])

    within_x, ends_in_x, whole = kit.fold_upper_tiles(add_tile, xp.stack([zeros] * 3), count, size, capacity)
    length = (in_x**2).sum(0)

    def trace(squares: Array, row_squares: Array, total: Array, k: Array) -> Array:
        """Return the sum of squares of a sample's U-centred G, over k (k - 3)."""
        return xp.maximum(2 * squares - 2 * row_squares / (k - 2) + total**2 / ((k - 1) * (k - 2)), 0) / (k * (k - 3))

    across = ends_in_x - 2 * within_x - x_to_y / m - y_to_x / n + length**2 / (n * m)
    return _Traces(
        gap=length * (1 / n + 1 / m) ** 2,
        bias=(x_norms - length / n) / (n * (n - 1)) + (y_norms - length / m) / (m * (m - 1)),
        of_x=trace(within_x, x_rows, length - x_norms, n),
        of_y=trace(whole - ends_in_x + within_x, y_rows, length - y_norms, m),
        across=xp.maximum(across, 0) / ((n - 1) * (m - 1)),
    )
