"""Evidence: an approximate -log p, for statistics with their resamples on the last axis.

It only puts statistics on one scale, so that they can be fused. The p-value of the fused statistic comes from
the resamples, and is exact however rough the approximation is.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def _of_deviate(t: Array) -> Array:
    """Close to -log P(Z > t), and smooth."""
    t = jnp.maximum(t + 0.8, 0)
    return 0.5 * jnp.maximum(t - 0.8, 0) ** 2 + jnp.log1p(1.25 * t + 0.35 * t**2 / (1 + 0.3 * t))


def of_single(z: Array) -> Array:
    """For standard normal values of either sign."""
    return 0.5 * z**2 + jnp.log1p(0.8 * jnp.abs(z) + 0.3 * z**2 / (1 + 0.65 * jnp.abs(z)))


def of_sum(total: Array, terms: ArrayLike) -> Array:
    """For sums of squares with about `terms` equal terms, by Wilson and Hilferty's cube root."""
    mean, variance = (lax.stop_gradient(f(total, axis=-1, keepdims=True)) for f in (jnp.mean, jnp.var))
    dof = jnp.clip(jnp.minimum(2 * mean**2 / (variance + 1e-6), terms), 1, None)
    relative = jnp.maximum(1 + (total - mean) * lax.rsqrt(variance + 1e-6) * jnp.sqrt(2 / dof), 1e-6)
    return _of_deviate((jnp.exp(jnp.log(relative) / 3) - 1 + 2 / (9 * dof)) * jnp.sqrt(4.5 * dof))
