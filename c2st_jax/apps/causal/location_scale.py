"""Scores both directions of each pair by the model effect = centre(cause) + scale(cause) * noise.

The centre and the log scale are penalised splines, and each row gets the curves that the other rows give. So the
likelihood is a held-out one, with no split. The constants are heuristics.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from c2st_jax.apps.causal import scoring
from c2st_jax.apps.causal.scoring import JUDGES, SHOWN_ROWS, PairScores, StandardisedPair, untied, with_effects
from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import PAIRED
from c2st_jax.core.fields import pytree
from c2st_jax.core.method import Task
from c2st_jax.core.primitives import at, matmul
from c2st_jax.core.random import Stream
from c2st_jax.core.sizes import Count, as_float, indices, mean_of, zero_padding
from c2st_jax.engine.execution import Execution
from c2st_jax.methods import QuadraticMMD
from c2st_jax.numerics.linear import diagonal_mask, whitener

_MOST_ROWS = 4096
_JUDGED_ROWS = 2048
_FEWEST_DRAWS = 8
_SPENT_ROWS = 8  # The curves cost about this many degrees of freedom, which matters with a few dozen rows.
_REAL_SHARE = 0.2  # The real rows bring about this share of one draw's variance, which averaging does not remove.
# The paper's linear-time MMD is too noisy to tell two good generators apart.
_JUDGES = JUDGES | {"mmd": QuadraticMMD(bandwidth=0.5, permutations=1)}
_ROUNDS = 5
_DEGREES = 5.0  # The curves are fitted to Student's t noise, so that wild rows pull little. The score assumes no shape.
_RANK_SHARE = 0.2  # The knots follow the cause's ranks by this share, and its values by the rest.
_LEAST_SCALE = 1e-3  # Below this, in standard deviations, float32's rounding would pass for noise.


def score_pairs(
    pairs: Sequence[np.ndarray], judge: str, ensemble: int, seed: int, execution: Execution
) -> list[PairScores]:
    """Score the pairs side by side. A pair with ties is fitted in two untied copies, and its interval covers both."""
    tame = [scoring.without_wild_rows(rows) for rows in pairs]
    chosen = [scoring.subsample(rows, _MOST_ROWS, Stream.CAUSAL_ROWS.generator(seed)) for rows in tame]
    copies_by_pair = [
        [StandardisedPair.by_quantiles(copy) for copy in untied(rows, Stream.CAUSAL_TIES.generator(seed))]
        for rows in chosen
    ]
    fits = iter(execution.map(LocationScale(), [copy.rows for copies in copies_by_pair for copy in copies]))
    models_by_pair = [[_PairModel(copy, next(fits)) for copy in copies] for copies in copies_by_pair]
    # The last copy is the smoother, so rounding does not count as a misfit.
    ranks = [models[-1].ranks() for models in models_by_pair]
    cases = [(real, with_effects(real, np.roll(real[..., 1], 1, axis=1))) for real in ranks]
    pvalues = scoring.check_fit(cases, seed, execution)
    scores = []
    for i, (rows, models) in enumerate(zip(chosen, models_by_pair, strict=True)):
        if judge == "likelihood":
            judged = [model.by_likelihood() for model in models]
        else:
            judged = [model.by_test(judge, ensemble, seed, execution) for model in models]
        distances, margins = (np.array(values) for values in zip(*judged, strict=True))
        gaps = distances[:, 1] - distances[:, 0]
        of_pair = PairScores(
            distances=distances.mean(0),
            interval=(float((gaps - margins).min()), float((gaps + margins).max())),
            fit_pvalues=pvalues[i],
            rows=rows[:SHOWN_ROWS],
            generated=models[0].generated()[:, :SHOWN_ROWS],
            used=len(rows),
            outliers=len(pairs[i]) - len(tame[i]),
            seems_independent=not any(model.depends for model in models),
        )
        scores.append(of_pair)
    return scores


class LocationScaleFit(NamedTuple):
    """Each row's held-out centre, scale and negative log likelihood, and whether the cause helped to predict them."""

    centre: Array
    scale: Array
    surprise: Array
    depends: Array


class _PairModel:
    """Both directions' fits to one copy of a pair, on the host. The arrays are (2, n)."""

    def __init__(self, data: StandardisedPair, fit: LocationScaleFit) -> None:
        self.data = data
        by_row = np.array([fit.centre, fit.scale, fit.surprise], np.float64)
        self.centre, self.scale, self.surprise = by_row[..., : len(data.rows)]
        self.noise = (data.rows.T[::-1] - self.centre) / self.scale
        self.depends = bool(fit.depends.any())

    def generated(self) -> np.ndarray:
        """Return new effects. Each row takes the noise of the row before, since they are in random order."""
        return self.data.restored(self.centre + self.scale * np.roll(self.noise, 1, axis=1))

    def ranks(self) -> np.ndarray:
        """Return the (2, n, 2) ranks of cause and noise, at unit variance. They show misfits that thin curves hide."""
        ranks = np.stack([self.data.rows.T, self.noise], axis=-1).argsort(1).argsort(1)
        return ranks / ranks.shape[1] * 12**0.5

    def by_likelihood(self) -> tuple[np.ndarray, float]:
        """Return each direction's distance from the data, and the 95% margin of their difference."""
        error = np.std(self.surprise[1] - self.surprise[0]) / (len(self.data.rows) - _SPENT_ROWS) ** 0.5
        return self.surprise.mean(1), scipy.special.ndtri(0.975) * error

    def by_test(self, judge: str, ensemble: int, seed: int, execution: Execution) -> tuple[np.ndarray, float]:
        """Return the same from a two-sample statistic, averaged over shuffles of the noise."""
        draws = max(ensemble, _FEWEST_DRAWS)
        real = self.ranks()[:, :_JUDGED_ROWS].repeat(draws, axis=0)
        generated = with_effects(real, Stream.CAUSAL_CONTEST.generator(seed).permuted(real[..., 1], axis=1))
        # As pairs, rows that share a cause stay on one side of a classifier's split.
        (results,) = scoring.compare(_JUDGES[judge], [(real, generated)], PAIRED, seed, execution)
        statistics = results.statistic.reshape(2, draws)
        variance = statistics.var(1, ddof=1).sum() * (_REAL_SHARE + 1 / draws)
        return statistics.mean(1), scipy.special.stdtrit(2 * draws - 2, 0.975) * variance**0.5


@pytree
class LocationScale(Task[LocationScaleFit]):
    """The fit of the second column from the first, and of the first from the second. Both are standard and untied."""

    def memory(self, shape: Shape) -> int:
        return 2**12 * (shape.n + shape.m)

    def run(self, key: Array, batch: Batch) -> LocationScaleFit:
        count, columns = batch.total, batch.rows.T
        ordered, ranks = jax.vmap(partial(_sorted_and_ranks, count=count))(columns)
        marginal = jax.vmap(partial(_surprise, count=count))(ordered, ranks)

        def direction(places: Array, effect: Array, of_cause: Array, of_effect: Array) -> LocationScaleFit:
            centre, log_scale = _curves(places, effect, count)
            scale = jnp.exp(log_scale)
            given_cause = _surprise(*_sorted_and_ranks((effect - centre) / scale, count), count) + log_scale
            # Curves fitted to nothing would blur the sharp edges of an effect's own density. A NaN must get through.
            depends = ~(mean_of(given_cause - of_effect, count) >= 0)
            surprise = of_cause + jnp.where(depends, given_cause, of_effect)
            return LocationScaleFit(jnp.where(depends, centre, 0), jnp.where(depends, scale, 1), surprise, depends)

        places = jax.vmap(partial(_places, count=count))(columns, ordered, ranks)
        return jax.vmap(direction)(places, columns[::-1], marginal, marginal[::-1])


def _sorted_and_ranks(values: Array, count: Count) -> tuple[Array, Array]:
    place = indices(len(values))
    ordered, order = lax.sort_key_val(jnp.where(place < count, values, jnp.inf), place)
    return ordered, jnp.zeros_like(place).at[order].set(place, unique_indices=True, mode="promise_in_bounds")


def _surprise(ordered: Array, ranks: Array, count: Count) -> Array:
    """Return minus the log density at each row, from spacings as in Vasicek (1976). Its mean is the entropy."""
    reach = jnp.rint(jnp.sqrt(as_float(count)) / 2).astype(jnp.int32)
    ranks = jnp.minimum(ranks, count - 1)
    low, high = jnp.maximum(ranks - reach, 0), jnp.minimum(ranks + reach, count - 1)
    spacing = (at(ordered, high) - at(ordered, low)) * as_float(count + 1) / as_float(high - low)
    return jnp.log(jnp.maximum(spacing, _LEAST_SCALE))


def _places(cause: Array, ordered: Array, ranks: Array, count: Count) -> Array:
    """Map the cause to [0, 1], where the knots are evenly spaced. They stop short of a wild 2% at either end."""
    wild = (0.02 * as_float(count) + 0.5).astype(jnp.int32)
    low, high = at(ordered, wild), at(ordered, count - 1 - wild)
    first = jnp.maximum(ordered[0], low - (high - low) / 2)
    last = jnp.minimum(at(ordered, count - 1), high + (high - low) / 2)
    by_value = jnp.clip((cause - first) / (last - first), 0, 1)
    return (1 - _RANK_SHARE) * by_value + _RANK_SHARE * jnp.minimum(as_float(ranks) / as_float(count - 1), 1)


class Curve(NamedTuple):
    """A curve's value at each row, when it is fitted to all the rows and when that row is held out."""

    fitted: Array
    held_out: Array


class Spline(NamedTuple):
    """`size` cubic B-splines on [0, 1], with a penalty on the differences of this `order` (Eilers and Marx, 1996)."""

    size: int
    order: int
    penalties: np.ndarray

    def basis(self, places: Array) -> Array:
        """Return the (size, rows) values of the B-splines."""
        away = jnp.abs(places[None] * (self.size - 3) - np.arange(-1, self.size - 1, dtype=np.float32)[:, None])
        return (jnp.maximum(2 - away, 0) ** 3 - 4 * jnp.maximum(1 - away, 0) ** 3) / 6

    def fit(self, basis: Array, targets: Array, weights: Array, loss: Callable[[Array], Array]) -> Curve:
        """Fit by least squares, with weights that average 1, at the penalty whose held-out curve has least `loss`."""
        differences = np.diff(np.eye(self.size, dtype=np.float32), self.order, axis=0)
        gram = matmul(basis * weights[None], basis.T)

        def at_penalty(penalty: Array) -> tuple[Curve, Array]:
            matrix = gram + penalty * (differences.T @ differences)
            white = matmul(whitener(jnp.where(diagonal_mask(self.size), matrix * (1 + 1e-6), matrix)), basis)
            fitted = matmul(matmul(white, weights * targets), white)
            leverage = jnp.minimum(weights * (white**2).sum(0), 0.99)
            held_out = targets - (targets - fitted) / (1 - leverage)
            return Curve(fitted, held_out), loss(held_out)

        curves, losses = lax.map(at_penalty, self.penalties.astype(np.float32))
        best = jnp.argmin(jnp.where(jnp.isfinite(losses), losses, jnp.inf))
        return Curve(at(curves.fitted, best), at(curves.held_out, best))


def _curves(places: Array, effect: Array, count: Count) -> tuple[Array, Array]:
    """Return the held-out centre and log scale. Each round takes a step of Fisher scoring for one, then the other."""
    for_centre = Spline(size=24, order=2, penalties=np.geomspace(1e-3, 1e4, 8))
    for_scale = Spline(size=20, order=1, penalties=np.geomspace(0.1, 1e5, 6))
    centre_basis, scale_basis = for_centre.basis(places), for_scale.basis(places)
    ones = zero_padding(jnp.ones_like(effect), count)
    floor = math.log(_LEAST_SCALE)

    def loss(residuals: Array, log_scale: Array) -> Array:
        squares = (residuals * jnp.exp(-log_scale)) ** 2
        return zero_padding((_DEGREES + 1) / 2 * jnp.log1p(squares / _DEGREES) + log_scale, count).sum()

    def one_round(number: Array, curves: tuple[Curve, Curve]) -> tuple[Curve, Curve]:
        centre, log_scale = curves
        weights = ones / (_DEGREES * jnp.exp(2 * log_scale.held_out) + (effect - centre.fitted) ** 2)
        weights /= mean_of(weights, count)
        centre = for_centre.fit(centre_basis, effect, weights, lambda curve: loss(effect - curve, log_scale.held_out))
        residuals = effect - centre.held_out
        typical = mean_of(jnp.log(jnp.abs(residuals) + _LEAST_SCALE), count) + 0.6  # E log |t| is about -0.6.
        start = jnp.where(number == 0, typical, log_scale.fitted)
        squares = (residuals * jnp.exp(-start)) ** 2
        slope = (_DEGREES + 1) * squares / (_DEGREES + squares) - 1
        targets = start + slope * (_DEGREES + 3) / (2 * _DEGREES)  # The slope is divided by Fisher's information.
        log_scale = for_scale.fit(scale_basis, targets, ones, lambda curve: loss(residuals, jnp.maximum(curve, floor)))
        return centre, Curve(jnp.maximum(log_scale.fitted, floor), jnp.maximum(log_scale.held_out, floor))

    flat = Curve(jnp.zeros_like(effect), jnp.zeros_like(effect))
    centre, log_scale = lax.fori_loop(0, _ROUNDS, one_round, (flat, flat))
    return centre.held_out, log_scale.held_out
