"""The model effect = centre(cause) + scale(cause) noise, and its held-out likelihood."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.apps.causal.splines import Curve, Spline
from c2st_jax.core import Batch, Count, Shape, Task, pytree
from c2st_jax.core.loops import at
from c2st_jax.core.sizes import as_float, indices, mean_of, zero_padding

_CENTRE, _LOG_SCALE = Spline(24, 2, np.geomspace(1e-3, 1e4, 8)), Spline(20, 1, np.geomspace(0.1, 1e5, 6))
# The curves are fitted as if the noise were Student's t, so that wild rows pull little. The score assumes no shape.
_ROUNDS, _DEGREES = 5, 5.0
# Knots follow the cause's ranks by this share, and stop short of its wildest values.
_RANK_SHARE, _WILD_SHARE = 0.2, 0.02
# Below this, in standard deviations, float32's rounding would pass for noise.
_LEAST_SCALE = 1e-3


class Fitted(NamedTuple):
    """For each row, from the other rows: the effect's centre and scale, and the row's negative log likelihood.

    `depends` is false where the cause did not help, so that the centre is 0 and the scale 1.
    """

    centre: Array
    scale: Array
    surprise: Array
    depends: Array


@pytree
class LocationScale(Task[Fitted]):
    """Fits the second column from the first, and the first from the second. They are of unit size, with no ties."""

    def memory(self, shape: Shape) -> int:
        return 2**12 * (shape.n + shape.m)

    def run(self, key: Array, batch: Batch) -> Fitted:
        count, columns = batch.total, batch.rows.T
        ordered, ranks = jax.vmap(partial(_sorted, count=count))(columns)
        alone = jax.vmap(partial(_surprise, count=count))(ordered, ranks)

        def direction(places: Array, effect: Array, of_cause: Array, of_effect: Array) -> Fitted:
            centre, log_scale = _curves(places, effect, count)
            scale = jnp.exp(log_scale)
            given_cause = _surprise(*_sorted((effect - centre) / scale, count), count) + log_scale
            # Curves fitted to nothing would blur the sharp edges of an effect's own density.
            depends = ~(mean_of(given_cause - of_effect, count) >= 0)
            surprise = of_cause + jnp.where(depends, given_cause, of_effect)
            return Fitted(jnp.where(depends, centre, 0), jnp.where(depends, scale, 1), surprise, depends)

        places = jax.vmap(partial(_places, count=count))(columns, ordered, ranks)
        return jax.vmap(direction)(places, columns[::-1], alone, alone[::-1])


def _sorted(values: Array, count: Count) -> tuple[Array, Array]:
    """And each row's rank. The padding comes last."""
    place = indices(len(values))
    ordered, order = lax.sort_key_val(jnp.where(place < count, values, jnp.inf), place)
    return ordered, jnp.zeros_like(place).at[order].set(place, unique_indices=True, mode="promise_in_bounds")


def _surprise(ordered: Array, ranks: Array, count: Count) -> Array:
    """Minus the log density at each row, from the spacing of its neighbours. Its mean is the entropy."""
    reach, ranks = jnp.rint(jnp.sqrt(as_float(count)) / 2).astype(jnp.int32), jnp.minimum(ranks, count - 1)
    low, high = jnp.maximum(ranks - reach, 0), jnp.minimum(ranks + reach, count - 1)
    spacing = (at(ordered, high) - at(ordered, low)) * as_float(count + 1) / as_float(high - low)
    return jnp.log(jnp.maximum(spacing, _LEAST_SCALE))


def _places(cause: Array, ordered: Array, ranks: Array, count: Count) -> Array:
    """The cause on [0, 1], where the knots are evenly spaced."""
    wild = (_WILD_SHARE * as_float(count) + 0.5).astype(jnp.int32)
    low, high = at(ordered, wild), at(ordered, count - 1 - wild)
    first = jnp.maximum(ordered[0], low - (high - low) / 2)
    last = jnp.minimum(at(ordered, count - 1), high + (high - low) / 2)
    by_value, by_rank = (cause - first) / (last - first), as_float(ranks) / as_float(count - 1)
    return (1 - _RANK_SHARE) * jnp.clip(by_value, 0, 1) + _RANK_SHARE * jnp.minimum(by_rank, 1)


def _curves(places: Array, effect: Array, count: Count) -> tuple[Array, Array]:
    """The held-out centre and log scale. Each round takes a step of Fisher scoring for one and then the other."""
    for_centre, for_scale = _CENTRE.basis(places), _LOG_SCALE.basis(places)
    real, least = zero_padding(jnp.ones_like(effect), count), math.log(_LEAST_SCALE)

    def loss(residuals: Array, log_scale: Array) -> Array:
        squares = (residuals * jnp.exp(-log_scale)) ** 2
        return zero_padding((_DEGREES + 1) / 2 * jnp.log1p(squares / _DEGREES) + log_scale, count).sum()

    def one_round(number: Array, curves: tuple[Curve, Curve]) -> tuple[Curve, Curve]:
        centre, log_scale = curves
        weights = real / (_DEGREES * jnp.exp(2 * log_scale.held_out) + (effect - centre.fitted) ** 2)
        weights /= mean_of(weights, count)
        centre = _CENTRE.fit(for_centre, effect, weights, lambda curve: loss(effect - curve, log_scale.held_out))
        residuals = effect - centre.held_out
        typical = mean_of(jnp.log(jnp.abs(residuals) + _LEAST_SCALE), count) + 0.6  # E log |t| is about -0.6
        start = jnp.where(number == 0, typical, log_scale.fitted)
        squares = (residuals * jnp.exp(-start)) ** 2
        slope = (_DEGREES + 1) * squares / (_DEGREES + squares) - 1
        targets = start + slope * (_DEGREES + 3) / (2 * _DEGREES)
        log_scale = _LOG_SCALE.fit(for_scale, targets, real, lambda curve: loss(residuals, jnp.maximum(curve, least)))
        return centre, Curve(*(jnp.maximum(curve, least) for curve in log_scale))

    flat = Curve(jnp.zeros_like(effect), jnp.zeros_like(effect))
    centre, log_scale = lax.fori_loop(0, _ROUNDS, one_round, (flat, flat))
    return centre.held_out, log_scale.held_out
