"""The Cramér-von Mises test of two samples."""

from jax import Array

from c2st_jax import kit


@kit.pytree
class CramerVonMises(kit.EcdfSumMethod):
    """The Cramér-von Mises test of one feature, `cramer_von_mises`. It is strongest on a change in the middle.

    With F and G the samples' distribution functions, the statistic is

        T = n m / (n + m)^2 sum over the pooled rows of (F - G)^2.

    Attributes:
        max_rows: the most pooled rows to accept, as every permutation's labels are stored. None lifts the limit.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import c2st_jax as cj
        >>> round(cj.two_sample_test([1, 2, 3, 4], [5, 6, 7, 8], cj.methods.CramerVonMises(), rng=0).statistic, 4)
        0.6875

    References:
        Anderson, On the Distribution of the Two-Sample Cramér-von Mises Criterion, 1962.
    """

    title = "the Cramér-von Mises test"

    def terms(self, x: kit.Tie, y: kit.Tie) -> Array:
        gaps = x.upto / x.size - y.upto / y.size
        return x.size * y.size / (x.size + y.size) ** 2 * (x.tied + y.tied) * gaps**2
