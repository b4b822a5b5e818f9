"""Hotelling's test of equal means."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from c2st_jax.core import Outcome, Shape, pytree, static
from c2st_jax.core.loops import matmul
from c2st_jax.core.rules import one_of
from c2st_jax.methods.base import BaseMethod, report, row_counts
from c2st_jax.numerics.distances import Scaler, fit_scaler
from c2st_jax.numerics.linear import principal_axes
from c2st_jax.numerics.permutations import EPS, PValue, permuted_sums, resampled_pvalue, sum_tolerance
from c2st_jax.numerics.shuffles import group_means
from c2st_jax.numerics.tails import log_f_tail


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

    def witness(self, details: dict[str, Any], z: Array) -> Array:
        """Fisher's linear discriminant; positive is like y."""
        scaler, direction, middle = details["model"]
        return matmul(scaler(z), direction) - middle

    def _test(self, key: Array, x: Array, y: Array, group: int) -> Outcome:
        rows = group_means(jnp.concatenate([x, y]), group)
        n, total = len(x) // group, len(rows)
        # Whitening by the total scatter ignores the labels, so one factorisation serves every permutation.
        white, scaler, whitener, kept = whitening(rows)
        x_mean, y_mean = white[:n].mean(0), white[n:].mean(0)
        shift = y_mean - x_mean
        along = matmul(white, shift)
        between = n * (total - n) / total * (along[n:].mean() - along[:n].mean()) ** 2
        within = n * along[:n].var() + (total - n) * along[n:].var()
        ratio = jnp.where(between == 0, 0, between / jnp.maximum(within, EPS**2 * between))
        rank = kept.sum(dtype=jnp.float32)
        if self.null == "asymptotic":
            pvalue = PValue.from_formula(jnp.where(rank > 0, log_f_tail(ratio, rank, total - rank - 1), 0))
        else:
            lengths = jnp.linalg.norm(permuted_sums(key, white, n, self.permutations), axis=0)
            pvalue = resampled_pvalue(lengths, sum_tolerance(white))
        model = scaler, matmul(whitener, shift), matmul(shift, x_mean + y_mean) / 2
        details = {"model": model, "rank": rank.astype(jnp.int32), "rows_used": row_counts(x, y)}
        return report((total - 2) * ratio, pvalue, details)


class Whitening(NamedTuple):
    """`rows` have orthonormal columns where `kept`, and zeros elsewhere."""

    rows: Array
    scaler: Scaler
    matrix: Array
    kept: Array


def whitening(rows: Array) -> Whitening:
    scaler = fit_scaler(rows, per_feature=True)
    rows = scaler(rows)
    rows -= rows.mean(0, keepdims=True)
    # The first pass magnifies narrow directions, which a float32 scatter matrix cannot tell from none.
    variances, axes = principal_axes(rows)
    rough = axes * jnp.maximum(variances, 16 * EPS * variances[-1] + 1e-30)[None] ** -0.5
    variances, axes = principal_axes(matmul(rows, rough))
    kept = variances > 5e-4
    matrix = matmul(rough, axes * jnp.where(kept, variances**-0.5, 0)[None])
    return Whitening(matmul(rows, matrix), scaler, matrix, kept)
