"""Hotelling's test of equal means. It uses nothing but the public kit, and so shows how a test is written."""

from typing import NamedTuple

from jax import Array

from c2st_jax import kit
from c2st_jax.kit import Batch, Outcome, PValue, Shape, matmul, xp

_EPS = float(xp.finfo(xp.float32).eps)


class LinearDiscriminant(NamedTuple):
    scaler: kit.Scaler
    direction: Array
    middle: Array


@kit.pytree
class Hotelling(kit.ResamplingMethod):
    """Hotelling's test, `hotelling`: the t test for many features. It sees differences of means only.

    With S the pooled covariance, the statistic is

        T^2 = n m / (n + m) (mean x - mean y)' S^-1 (mean x - mean y).

    Constant and collinear features are left out. Pairs and strata are first centred each on its own mean, which for one
    feature gives the paired t test. Several samples give Pillai's trace.

    Attributes:
        null: "permutation", or "asymptotic" for the F distribution, which is exact for Gaussian data.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> from scipy.stats import ttest_ind
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> result = cj.two_sample_test(x, y, cj.methods.Hotelling(), rng=0)
        >>> bool(np.isclose(result.statistic, ttest_ind(x, y).statistic ** 2, rtol=1e-3))
        True

    References:
        Hotelling, The Generalization of Student's Ratio, 1931. Pillai, 1955.
    """

    title = "Hotelling's test"
    schemes = kit.ALL_SCHEMES

    null: str = kit.static(default="permutation", rule=kit.one_of("permutation", "asymptotic"))

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        design, units = shape.design, (shape.n + shape.m) // shape.group
        means = design.stratum_count(shape.n, shape.m) + design.sample_count - 1
        if shape.d > units - means:
            raise ValueError(
                f"{self.title} needs at least d + {means} = {shape.d + means} independent rows in all, and x and y "
                f"have {units}. Use fewer features, or a method such as 'mmd_quadratic'."
            )
        if self.null == "asymptotic" and (design.large_strata or not design.one_contrast):
            fault = "rejects too often if the strata differ in spread" if design.large_strata else "is for two samples"
            raise ValueError(kit.Message(f"The F distribution {fault}. Use ", kit.Field("null", "permutation"), "."))

    def memory(self, shape: Shape) -> int:
        return super().memory(shape) + 24 * shape.d**2 + 2**25

    def numpy_seconds(self, shape: Shape) -> float:
        products = (shape.n + shape.m) * shape.d * (int(shape.design.contrasts) * self.permutations + 6 * shape.d)
        return super().numpy_seconds(shape) + 2e-11 * products + 3e-10 * shape.d**3

    def feature_room(self, d: int) -> int:
        return kit.feature_room(d)  # Whitening leaves out constant features.

    def score(self, model: LinearDiscriminant, rows: Array, count: kit.Count | None = None) -> Array:
        """Return Fisher's linear discriminant."""
        return matmul(model.scaler(rows), model.direction) - model.middle

    def test(self, key: Array, batch: Batch) -> Outcome:
        units, strata = batch.units(), batch.strata()
        # Whitening by the total scatter ignores the labels, so one factorisation serves every permutation.
        whitening = kit.whiten((kit.centred(units) if batch.design.stratified else units).rows, units.total)
        white = units.with_rows(whitening.rows)
        rank = whitening.kept.sum(dtype=xp.float32)
        tolerance = kit.sum_tolerance(whitening.rows)
        details = {"rank": rank.astype(xp.int32), "rows_used": xp.asarray(batch.counts, xp.int32)}
        if not batch.design.one_contrast:
            return kit.report(*self._pillai_trace(key, white, tolerance), details)

        # T^2 is the largest squared t statistic over all directions, and the whitened shift is the best of them.
        # Regressing the rows' projections on the labels splits their sum of squares without cancellation.
        towards_y = -strata.contrast(units.is_x[:, None])[:, 0]
        shift = matmul(towards_y, whitening.rows) / strata.information
        projections = matmul(whitening.rows, shift)
        slope = matmul(towards_y, projections) / strata.information
        between = strata.information * slope**2
        within = ((projections - slope * towards_y) ** 2).sum()
        ratio = xp.where(between == 0, 0, between / xp.maximum(within, _EPS**2 * between))
        freedom = xp.float32(units.total) - strata.number

        if self.null == "asymptotic":
            pvalue = PValue.from_formula(xp.where(rank > 0, kit.log_f_tail(ratio, rank, freedom - rank), 0))
        else:  # T^2 rises with the length of the whitened sum over x.
            lengths = xp.linalg.norm(kit.permuted_sums(key, white, self.permutations), axis=0)
            pvalue = kit.resampled_pvalue(lengths, tolerance, self.permutations)
        direction = matmul(whitening.matrix, shift)
        middle = units.means(matmul(whitening.scaler(units.rows), direction)).mean()
        model = LinearDiscriminant(whitening.scaler, direction, middle)
        return kit.report((freedom - 1) * ratio, pvalue, {**details, "model": model})

    def _pillai_trace(self, key: Array, white: Batch, tolerance: Array) -> tuple[Array, PValue]:
        """Return the sum of the whitened squares between the samples, and its p-value."""

        def squared_distances(chosen: Batch) -> tuple[Array, Array]:
            scale = chosen.strata().information ** -2
            return scale * (kit.permuted_sums(key, chosen, self.permutations) ** 2).sum(0), scale * tolerance**2

        squares, rounding = kit.between_samples(white, squared_distances)
        pvalue = kit.resampled_pvalue(xp.sqrt(squares), xp.sqrt(rounding), self.permutations)
        return xp.float32(white.total) * squares[0], pvalue
