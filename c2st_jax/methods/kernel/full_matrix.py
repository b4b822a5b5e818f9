"""The kernel exp(-(a - b)' A (a - b)) of ME and SCF. A is learned as a map T of the rows, so that it stays positive."""

import jax.numpy as jnp
from jax import Array

from c2st_jax.core import Batch, Count
from c2st_jax.core.loops import matmul
from c2st_jax.core.sizes import as_float
from c2st_jax.numerics.linear import diagonal_mask, whitener

_PENALTY = 64.0
# What float32 needs to factorise the covariance of collinear features, and to tell a feature from a constant.
_LEAST_SHRINKAGE, _LEAST_VARIANCE = 1e-5, 1e-20


def whitening(centred: Batch, bounds: Array) -> tuple[Array, Array]:
    """The map at which T starts, and its inverse. With few rows for the features, it only standardises them."""
    rows, total = jnp.clip(centred.rows, *bounds[:, None]), as_float(centred.total)
    covariance = matmul(rows.T, rows) / total
    inflated = covariance * (1 + jnp.maximum(centred.d / total, _LEAST_SHRINKAGE * centred.d))
    covariance = jnp.where(diagonal_mask(centred.d), jnp.where(covariance > _LEAST_VARIANCE, inflated, 1), covariance)
    white = whitener(covariance)
    return white, matmul(covariance, white.T)


def from_identity(change: Array) -> Array:
    """Adam moves every entry at one pace, so the sum over d of them is scaled down."""
    return change * len(change) ** -0.5 + diagonal_mask(len(change)).astype(change.dtype)


def penalty(change: Array, pairs: Count) -> Array:
    """Unchecked, d * d entries fit the noise of the training rows."""
    return _PENALTY * (change**2).sum() / as_float(pairs)
