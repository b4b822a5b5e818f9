"""What tests of a mean share when the spreads may differ: a studentised gap, and the choice of its p-value."""

from typing import NamedTuple

from jax import Array

from c2st_jax.core.batch import Shape
from c2st_jax.core.errors import Field, Message
from c2st_jax.core.runners import xp
from c2st_jax.core.sizes import mean_of, zero_padding
from c2st_jax.kit.pooled import PooledRows
from c2st_jax.numerics.permutations import PValue, group_means


class Ratios(NamedTuple):
    """A statistic under each relabelling, and how far rounding can move it."""

    values: Array
    rounding: Array


def studentised_gaps(pooled: PooledRows, values: Array, ddof: int, least_spread: float = 0) -> Ratios:
    """Work out (mean x - mean y) / sqrt(var x / n + var y / m) under each relabelling. Groups are averaged first.

    Args:
        pooled: two samples, without strata.
        values: one for each of `pooled.rows`.
        ddof: a variance divides by the size less this.
        least_spread: values whose standard deviation is at most this differ only by rounding, and give zeros.

    Returns:
        The (1 + permutations,) ratios as `values`, and their `rounding`.
    """
    group, (n, m) = pooled.batch.group, pooled.sizes
    count, units = pooled.total // group, group_means(values, group)
    units = units - units[0]
    units = zero_padding(units - mean_of(units, count), count)
    variance = mean_of(units**2, count)
    units = units * xp.where(variance > least_spread**2, 1 / xp.sqrt(variance + 1e-36), 0)
    # The pooled mean is now 0 and the mean square 1, so the gaps between the samples give each one's moments.
    gap, of_squares = pooled.mean_gaps(xp.repeat(xp.stack([units, units**2 - 1], axis=1), group, axis=0))
    shares = xp.stack([m, -n])[:, None] / (n + m)
    variances = xp.maximum(1 + shares * of_squares[None] - (shares * gap[None]) ** 2, 1e-5)
    ratios = gap / xp.sqrt(variances[0] / (n - ddof) + variances[1] / (m - ddof))
    ratios = xp.where(variance > least_spread**2, ratios, 0)
    return Ratios(ratios, 1e-4 * (1 + xp.abs(ratios[0])))


def chosen_pvalue(null: str, permuted: PValue, by_formula: PValue) -> PValue:
    """Choose between two p-values.

    Args:
        null: "permutation" takes the first and "asymptotic" the second. Any other takes the larger, which is valid
            wherever either is.
        permuted: the resampled one.
        by_formula: the other.

    Returns:
        The chosen `PValue`.
    """
    takes_formula = null == "asymptotic" if null in ("permutation", "asymptotic") else by_formula.log > permuted.log
    return PValue(*(xp.where(takes_formula, a, b) for a, b in zip(by_formula, permuted, strict=True)))


def check_unpaired_formula(null: str, shape: Shape) -> None:
    """Raise ValueError if `null` is "asymptotic" and the rows are in pairs."""
    if null == "asymptotic" and shape.design.stratified:
        raise ValueError(Message("The normal law is for independent samples. Use ", Field("null", "permutation"), "."))
