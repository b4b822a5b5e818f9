"""The Anderson-Darling test of two samples."""

from jax import Array

from c2st_jax import kit
from c2st_jax.kit import xp


@kit.pytree
class AndersonDarling(kit.EcdfSumMethod):
    """The Anderson-Darling test of one feature, `anderson_darling`. It weighs the tails more than `ks` does.

    With F and G the samples' distribution functions at the j-th of the N pooled rows, the statistic is

        A^2 = n m sum over j < N of (F - G)^2 / (j (N - j)).

    Tied rows all take the last j of their tie. SciPy's `anderson_ksamp` reports A^2 - 1 over its standard deviation.

    Attributes:
        max_rows: the most pooled rows to accept, as every permutation's labels are stored. None lifts the limit.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal(0, [1, 4], size=(100, 2)).T
        >>> cj.two_sample_test(x, y, cj.methods.AndersonDarling(), rng=0).pvalue
        0.001

    References:
        Pettitt, 1976. Scholz and Stephens, K-Sample Anderson-Darling Tests, 1987.
    """

    title = "the Anderson-Darling test"

    def terms(self, x: kit.Tie, y: kit.Tie) -> Array:
        upto, total = x.upto + y.upto, x.size + y.size
        gaps = x.upto / x.size - y.upto / y.size
        return x.size * y.size * (x.tied + y.tied) * gaps**2 / xp.maximum(upto * (total - upto), 1)
