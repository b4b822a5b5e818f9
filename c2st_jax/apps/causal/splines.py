"""Penalised splines of one variable, with each row's prediction from the other rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core.loops import at, matmul
from c2st_jax.numerics.linear import diagonal_mask, whitener

_MOST_LEVERAGE = 0.99


class Curve(NamedTuple):
    """At each row: the fit to all rows, and the fit to the others."""

    fitted: Array
    held_out: Array


class Spline(NamedTuple):
    """`size` cubic B-splines on [0, 1], with a penalty on the differences of this `order` (Eilers and Marx, 1996)."""

    size: int
    order: int
    penalties: np.ndarray

    def basis(self, places: Array) -> Array:
        """(size, rows)."""
        away = jnp.abs(places[None] * (self.size - 3) - np.arange(-1, self.size - 1, dtype=np.float32)[:, None])
        return (jnp.maximum(2 - away, 0) ** 3 - 4 * jnp.maximum(1 - away, 0) ** 3) / 6

    def fit(self, basis: Array, targets: Array, weights: Array, loss: Callable[[Array], Array]) -> Curve:
        """Weighted least squares, at the penalty whose held-out curve has the least `loss`. Weights average 1."""
        differences = np.diff(np.eye(self.size, dtype=np.float32), self.order, axis=0)
        squares = matmul(basis * weights[None], basis.T)

        def at_penalty(penalty: Array) -> tuple[Curve, Array]:
            matrix = squares + penalty * (differences.T @ differences)
            white = matmul(whitener(jnp.where(diagonal_mask(self.size), matrix * (1 + 1e-6), matrix)), basis)
            fitted = matmul(matmul(white, weights * targets), white)
            leverage = jnp.minimum(weights * (white**2).sum(0), _MOST_LEVERAGE)
            held_out = targets - (targets - fitted) / (1 - leverage)
            return Curve(fitted, held_out), loss(held_out)

        curves, losses = lax.map(at_penalty, self.penalties.astype(np.float32))
        best = jnp.argmin(jnp.where(jnp.isfinite(losses), losses, jnp.inf))
        return Curve(at(curves.fitted, best), at(curves.held_out, best))
