"""Gaps as normal deviates that are right far out, where a plain z-score of a rare or skewed feature is not.

A deviate that is too large under the null drowns the other features, and one that is too small hides its own.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Moments(NamedTuple):
    """Of each feature over the pooled units, as (features, 1)."""

    mean: Array
    variance: Array
    skewness: Array

    def of(self, rows: slice) -> "Moments":
        return Moments(*(values[rows] for values in self))


def gap_scale(n: Array, m: Array) -> Array:
    """What gives a sample's sum of centred features the null variance of one unit."""
    return jnp.sqrt((n + m - 1) / (n * m))


def _skewness_of_gap(moments: Moments, n: Array, m: Array) -> Array:
    return moments.skewness * (n - m) * lax.rsqrt(n * m * (n + m))


def _signed_root(z: Array, deviance: Array) -> Array:
    return z * jnp.sqrt((jnp.maximum(deviance, 0) + 0.01) / (z**2 + 0.01))


def of_any(gaps: Array, moments: Moments, n: Array, m: Array) -> Array:
    """By Bernstein's bound, which shortens the long tail that unequal sizes give to a skewed feature."""
    z = gaps * lax.rsqrt(moments.variance)
    return z * lax.rsqrt(1 + jnp.maximum(_skewness_of_gap(moments, n, m) * z, 0) / 3)


def of_marks(gaps: Array, moments: Moments, n: Array, m: Array) -> Array:
    """By the likelihood ratio of the 2 x 2 table, for features of 0 and 1."""
    excess, share = gaps / gap_scale(n, m), jnp.clip(moments.mean, 1e-7, 1 - 1e-7)
    cells = (m * share, excess), (n * share, -excess), (m * (1 - share), -excess), (n * (1 - share), excess)
    deviance = sum((usual + more) * jnp.log1p(jnp.maximum(more / usual, -0.9999)) for usual, more in cells)
    # Means of groups vary less than single rows do.
    return _signed_root(gaps * lax.rsqrt(moments.variance), 2 * deviance * share * (1 - share) / moments.variance)


def of_squares(gaps: Array, moments: Moments, n: Array, m: Array) -> Array:
    """By Bartlett's likelihood ratio, for a gamma law with the feature's skewness. A fall in spread gains most."""
    spread = jnp.sqrt(moments.variance)
    level = jnp.maximum(2 * spread / jnp.maximum(moments.skewness, 0.5), 1.05 * moments.mean)
    excess = gaps / (gap_scale(n, m) * level)
    deviance = -sum(size * jnp.log1p(jnp.maximum(more / size, -0.96)) for size, more in ((m, excess), (n, -excess)))
    bias = jnp.clip(_skewness_of_gap(moments, n, m), -1.5, 1.5) / 6
    return _signed_root(gaps / spread, 2 * deviance * (level / spread) ** 2) + bias
