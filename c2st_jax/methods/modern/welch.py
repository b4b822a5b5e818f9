"""Welch's t test, with a p-value that holds for equal laws and also for normal samples with equal means."""

from jax import Array

from c2st_jax import kit
from c2st_jax.kit import Batch, Outcome, Shape, xp


@kit.pytree
class Welch(kit.DistanceMethod):
    """Welch's test of one feature, `welch`: are the means equal, whatever the spreads?

    The statistic is t = (mean x - mean y) / sqrt(var x / n + var y / m), and the test is two-sided. Permuting it is
    exact for equal laws, but rejects too often if a small sample has the larger spread. Welch's formula allows for
    that, but not for skew. So the p-value is the larger of the two. Groups are averaged first.

    Attributes:
        null: "auto" is that larger p-value. "permutation" and "asymptotic" are each of the two alone.
        standardize: this has no effect on one feature, except to draw in wild values.
        max_rows: the most pooled rows to accept. By default only the memory limits them.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> from scipy.stats import ttest_ind
        >>> x, y = np.random.default_rng(0).normal([0, 1], [1, 3], size=(100, 2)).T
        >>> result = cj.two_sample_test(x, y, cj.methods.Welch(), rng=0)
        >>> bool(np.isclose(result.statistic, ttest_ind(x, y, equal_var=False).statistic, rtol=1e-4))
        True

    References:
        Welch, 1947. Janssen, Studentized Permutation Tests for Non-i.i.d. Hypotheses, 1997.
    """

    title = "Welch's test"
    schemes = ("independent", "groups")
    kernel_count = 0

    null: str = kit.static(default="auto", rule=kit.one_of("auto", "permutation", "asymptotic"))
    standardize: bool | None = kit.static(default=False, rule=kit.BOOLEAN | kit.NONE, kw_only=True)
    max_rows: int | None = kit.static(default=None, rule=kit.MAX_ROWS, kw_only=True)

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        kit.check_one_feature(self.title, shape, "chen_qin")

    def test(self, key: Array, batch: Batch) -> Outcome:
        pooled = self.pool(key, batch)
        if self.null == "asymptotic":
            pooled = pooled.observed_only()
        ratios = kit.studentised_gaps(pooled, pooled.rows[:, 0], ddof=1)
        # The observed t is worked out again about each sample's own mean, which loses no digits to a large shift.
        units = batch.with_rows(pooled.scaler(batch.rows)).units()
        means, sizes = units.means(units.rows[:, 0]), xp.stack(pooled.sizes)
        errors = units.means((units.rows[:, 0] - xp.where(units.is_x, means[0], means[1])) ** 2) / (sizes - 1) + 1e-18
        t = (means[0] - means[1]) / xp.sqrt(errors.sum())
        freedom = 1 / ((errors / errors.sum()) ** 2 / (sizes - 1)).sum()
        by_formula = kit.PValue.from_formula(kit.log_f_tail(t * t / freedom, xp.float32(1), freedom))
        pvalue = kit.chosen_pvalue(self.null, pooled.pvalue(xp.abs(ratios.values), ratios.rounding), by_formula)
        return pooled.report(t, pvalue, {"degrees_of_freedom": freedom})
