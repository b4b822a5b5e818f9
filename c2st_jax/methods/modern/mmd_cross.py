"""The cross-MMD: a t test of the witness of one half of the rows, on the other half."""

from jax import Array

from c2st_jax import kit
from c2st_jax.kit import Batch, Outcome, Shape, matmul, xp

_BLOCK_ROWS = 256


@kit.pytree
class CrossMMD(kit.DistanceMethod):
    """The cross-MMD, `mmd_cross`: a kernel test whose statistic is normal under the null in any dimension.

    Each sample is halved. Let w(z) be the mean kernel from z to one half of x, less that to one half of y. The kernel
    is Gaussian at the median distance. The statistic is the mean of w on the rest of x, less that on the rest of y,
    over its standard error.

    Attributes:
        null: "permutation" redraws the labels of the second halves, and "asymptotic" is the authors' normal law.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that needed
            encoding, and in `independence_test`.
        max_rows: the most pooled rows to accept, as the time is quadratic. None lifts the limit.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1.5], size=(100, 2)).T
        >>> cj.two_sample_test(x, y, cj.methods.CrossMMD(), rng=0).pvalue
        0.001

    References:
        Shekhar, Kim and Ramdas, A Permutation-Free Kernel Two-Sample Test, 2022.
    """

    title = "the cross-MMD"
    schemes = ("independent", "groups", "pairs")
    kernel_count = 0

    null: str = kit.static(default="permutation", rule=kit.one_of("permutation", "asymptotic"))

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        kit.check_unpaired_formula(self.null, shape)

    def numpy_seconds(self, shape: Shape) -> float:
        return super().numpy_seconds(shape) + (1e-9 + 1e-11 * shape.d) * (shape.n + shape.m) ** 2

    def test(self, key: Array, batch: Batch) -> Outcome:
        shuffle_key, first_key, second_key = kit.subkeys(key, 3)
        first, second = batch.shuffled(shuffle_key).split(0.5)
        fitted = self.pool(first_key, first)
        tested, bandwidth = self.pool(second_key, second, fitted.scaler), fitted.median_distance()
        weights = kit.as_float(first.is_x) / kit.as_float(first.n) - kit.as_float(first.is_y) / kit.as_float(first.m)
        size = min(_BLOCK_ROWS, first.capacity)
        centres, weights = (kit.in_blocks(a, size) for a in (first.with_rows(fitted.scaler(first.rows)).rows, weights))

        def witness(rows: Array) -> Array:
            def add(i: Array, sums: Array) -> Array:
                kernel = xp.exp(kit.squared_distances(rows, centres[i]) * (-0.5 / bandwidth**2))
                return sums + matmul(kernel, weights[i])

            return kit.fold_blocks(add, xp.zeros(len(rows), xp.float32), first.total, size, first.capacity)

        values = kit.map_blocks(witness, tested.rows, _BLOCK_ROWS, second.total)
        if self.null == "asymptotic":
            tested = tested.observed_only()
        ratios = kit.studentised_gaps(tested, values, ddof=0, least_spread=1e-6)
        if self.null == "asymptotic":
            pvalue = kit.PValue.from_formula(kit.log_normal_tail(ratios.values[0]))
        else:
            pvalue = tested.pvalue(ratios.values, ratios.rounding)
        details = {"bandwidth": bandwidth / self.gain(fitted), "rows_used": kit.row_counts(*batch.counts)}
        return fitted.report(
            ratios.values[0], pvalue, details | {"rows_tested": kit.row_counts(*second.counts)}, bandwidth
        )
