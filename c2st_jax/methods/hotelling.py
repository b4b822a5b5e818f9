"""Hotelling's test of equal means."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from c2st_jax.core import Batch, Count, Outcome, Shape, pytree, static
from c2st_jax.core.loops import matmul
from c2st_jax.core.rules import one_of
from c2st_jax.core.sizes import as_float, mean_of, zero_padding
from c2st_jax.methods.base import BaseMethod, report, row_counts
from c2st_jax.numerics.linear import principal_axes
from c2st_jax.numerics.permutations import EPS, PValue, permuted_sums, resampled_pvalue, sum_tolerance
from c2st_jax.numerics.scaling import Scaler, fit_scaler
from c2st_jax.numerics.tails import log_f_tail


class LinearDiscriminant(NamedTuple):
    scaler: Scaler
    direction: Array
    middle: Array


@pytree
class Hotelling(BaseMethod):
    """T^2 = n m / (n + m) (mean x - mean y)' S^-1 (mean x - mean y), with S the pooled covariance.

    It sees differences of means only. Constant and collinear features are left out.
    `null="asymptotic"` is the F distribution, which is exact for Gaussian data.

    >>> Hotelling().null
    'permutation'
    """

    title = "Hotelling's test"

    null: str = static(default="permutation", rule=one_of("permutation", "asymptotic", "auto"))

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        units = (shape.n + shape.m) // shape.group
        if shape.d > units - 2:
            raise ValueError(
                f"{self.title} needs at least d + 2 = {shape.d + 2} independent rows in all, and x and y have "
                f"{units}. Use fewer features, or a method such as 'mmd_quadratic'."
            )

    def memory(self, shape: Shape) -> int:
        return super().memory(shape) + 24 * shape.d**2 + 2**25

    def score(self, model: LinearDiscriminant, rows: Array, count: Count | None = None) -> Array:
        """Fisher's linear discriminant."""
        return matmul(model.scaler(rows), model.direction) - model.middle

    def test(self, key: Array, batch: Batch) -> Outcome:
        units = batch.units()
        n, total = as_float(units.n), as_float(units.total)
        # Whitening by the total scatter ignores the labels, so one factorisation serves every permutation.
        white, scaler, whitener, kept = whitening(units.rows, units.total)
        x_mean, y_mean = units.means(white)
        shift = y_mean - x_mean
        along = matmul(white, shift)
        x_along, y_along = units.means(along)
        between = n * (total - n) / total * (y_along - x_along) ** 2
        within = (zero_padding(along - jnp.where(units.is_x, x_along, y_along), units.total) ** 2).sum()
        ratio = jnp.where(between == 0, 0, between / jnp.maximum(within, EPS**2 * between))
        rank = kept.sum(dtype=jnp.float32)
        if self.null == "asymptotic":
            pvalue = PValue.from_formula(jnp.where(rank > 0, log_f_tail(ratio, rank, total - rank - 1), 0))
        else:
            lengths = jnp.linalg.norm(permuted_sums(key, units.with_rows(white), self.permutations), axis=0)
            pvalue = resampled_pvalue(lengths, sum_tolerance(white))
        model = LinearDiscriminant(scaler, matmul(whitener, shift), matmul(shift, x_mean + y_mean) / 2)
        details = {"model": model, "rank": rank.astype(jnp.int32), "rows_used": row_counts(*batch.counts)}
        return report((total - 2) * ratio, pvalue, details)


class Whitening(NamedTuple):
    """`rows` have orthonormal columns where `kept`, and zeros elsewhere."""

    rows: Array
    scaler: Scaler
    matrix: Array
    kept: Array


def whitening(rows: Array, count: Count) -> Whitening:
    scaler = fit_scaler(rows, count)
    rows = scaler(rows)
    rows = zero_padding(rows - mean_of(rows, count)[None], count)
    # The first pass magnifies narrow directions, which a float32 scatter matrix cannot tell from none.
    variances, axes = principal_axes(rows)
    rough = axes * jnp.maximum(variances, 16 * EPS * variances[-1] + 1e-30)[None] ** -0.5
    variances, axes = principal_axes(matmul(rows, rough))
    kept = variances > 5e-4
    matrix = matmul(rough, axes * jnp.where(kept, variances**-0.5, 0)[None])
    return Whitening(matmul(rows, matrix), scaler, matrix, kept)
