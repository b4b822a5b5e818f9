"""Zhang's likelihood-ratio tests of two samples."""

from jax import Array

from c2st_jax import kit
from c2st_jax.kit import xp


@kit.pytree
class Zhang(kit.EcdfSumMethod):
    """Zhang's tests of one feature, `zhang`. They are the strongest of the rank tests on a change in the tails.

    Let F and G be the samples' distribution functions at the j-th of the N pooled rows, less half of any step there,
    and h(F) = F log F + (1 - F) log(1 - F). Let the i-th row of a sample of size k have the pooled rank R. Then

        ZA = sum over j of (n h(F) + m h(G)) / ((j - 1/2) (N - j + 1/2)),
        ZC = -1 / N sum over the rows of log(k / (i - 1/2) - 1) log(N / (R - 1/2) - 1).

    Both are negative, and larger means more different. Tied rows take the middle of their tie.

    Attributes:
        statistic: "za" or "zc".
        max_rows: the most pooled rows to accept, as every permutation's labels are stored. None lifts the limit.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal(0, [1, 3], size=(100, 2)).T
        >>> cj.two_sample_test(x, y, cj.methods.Zhang(), rng=0).pvalue
        0.001

    References:
        Zhang, Powerful Two-Sample Tests Based on the Likelihood Ratio, 2006.
    """

    title = "Zhang's test"

    statistic: str = kit.static(default="za", rule=kit.one_of("za", "zc"))

    def terms(self, x: kit.Tie, y: kit.Tie) -> Array:
        below, above = x.below + y.below, x.above + y.above
        if self.statistic == "zc":
            of_rows = x.tied * _log(x.above, x.below) + y.tied * _log(y.above, y.below)
            return -of_rows * _log(above, below) / (x.size + y.size)
        of_x, of_y = (own.below * _log(own.below, own.size) + own.above * _log(own.above, own.size) for own in (x, y))
        return (x.tied + y.tied) * (of_x + of_y) / xp.maximum(below * above, 0.25)


def _log(a: Array, b: Array) -> Array:
    """Return log(a / b). Where a count is zero, so is the factor on this."""
    return xp.log(xp.maximum(a, 0.5) / xp.maximum(b, 0.5))
