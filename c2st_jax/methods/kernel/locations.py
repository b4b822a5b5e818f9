"""What ME and SCF share: J features, tuned on training rows and compared on the rest."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core import Outcome, Rule, Shape, pytree, static, traced
from c2st_jax.core.loops import matmul
from c2st_jax.core.rules import BOOLEAN, NON_NEGATIVE, NONE, POSITIVE, at_least, one_of
from c2st_jax.core.words import subkeys
from c2st_jax.methods.base import check_split, report
from c2st_jax.methods.kernel.base import MEDIAN_ROWS, ROUGH_MEDIAN_ROWS, Coordinates, KernelMethod, leading_rows
from c2st_jax.numerics.distances import median_distance
from c2st_jax.numerics.fitting import minimise
from c2st_jax.numerics.linear import whitener
from c2st_jax.numerics.permutations import (
    PValue,
    flipped_sums,
    past_the_floor,
    resampled_pvalue,
    sum_tolerance,
)
from c2st_jax.numerics.shuffles import group_means, shuffle_pair, split_pair, swap_at_random
from c2st_jax.numerics.tails import log_chi2_tail

# P(self-normalised sum of randomly signed vectors >= t) <= 4.47 P(chi-square >= t) (Pinelis, 1994).
_LOG_TAIL_FACTOR = 1.5
# Parameters are in standard deviations and log bandwidths; no sound run moves them this far.
_DIVERGED = 1e3
_LOCATIONS = Rule(
    lambda v: np.ndim(v) in (1, 2) and np.asarray(v).dtype.kind in "iuf" and bool(np.isfinite(v).all()),
    "a finite (n_locations, d) array",
)


class Parameters(NamedTuple):
    locations: Array  # (J, d)
    log_bandwidth: Array  # (1,) or (d,)


@pytree
class FeatureTest(KernelMethod):
    """With z = f(x) - f(y) over n pairs, mean m and covariance S, the statistic is n m' (S + ridge)^-1 m."""

    features_per_location: ClassVar[int]
    grid: ClassVar[np.ndarray]

    n_locations: int = static(default=5, rule=at_least(1))
    init_locations: Any = traced(default=None, rule=NONE | _LOCATIONS)
    steps: int = static(default=200, rule=at_least(0))
    learning_rate: float = traced(default=0.05, rule=POSITIVE)
    ridge: float = traced(default=1e-5, rule=NON_NEGATIVE)
    per_feature: bool = static(default=False, rule=BOOLEAN)
    null: str = static(default="auto", rule=one_of("auto", "permutation", "asymptotic"), kw_only=True)

    def _start(self, key: Array, x: Array, y: Array, coordinates: Coordinates) -> Array:
        """The first locations."""
        raise NotImplementedError

    def _lift(self, rows: Array) -> Array:
        """Each row u as a column (u, its squares or their sum, 1), in which a squared distance is linear.

        With the rows last, a CPU vectorises over them.
        """
        squares = rows**2 if self.per_feature else (rows**2).sum(1, keepdims=True)
        return jnp.concatenate([rows, squares, jnp.ones_like(rows[:, :1])], axis=1).T

    def _features(self, parameters: Parameters, lifted: Array) -> Array:
        """(features, rows)."""
        raise NotImplementedError

    def _locations(self, parameters: Parameters, coordinates: Coordinates) -> Array:
        """The locations as they are reported."""
        raise NotImplementedError

    @property
    def _count(self) -> int:
        return self.n_locations if self.init_locations is None else len(self.init_locations)

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        needed = self._count * self.features_per_location + 1 if self.null == "asymptotic" else 2
        check_split(shape, self.train_fraction, train=2, test=needed)
        if self.init_locations is not None:
            given = np.shape(self.init_locations)
            if not given[0] or (given[1:] or (1,)) != (shape.d,):
                raise ValueError(f"init_locations must have shape (locations, {shape.d}); got {given}.")
        if self.per_feature and not (self.steps and self._tunes_bandwidth):
            raise ValueError("per_feature=True learns its bandwidths, so it needs steps > 0 and bandwidth='power'.")

    def smallest_pvalue(self, n: int, m: int) -> float:
        return 0.5 ** (n - 1)

    def memory(self, shape: Shape) -> int:
        return super().memory(shape) + 24 * (shape.n + shape.m + shape.d) * self._count * self.features_per_location

    def cpu_width(self, shape: Shape) -> int:
        floats_a_step = 2 * min(shape.n, shape.m) * (self._count * self.features_per_location + shape.d)
        return max(2**14 // floats_a_step, 1)

    def for_witness(self, shape: Shape) -> Self:
        return dataclasses.replace(super().for_witness(shape), train_fraction=0.9)

    def witness(self, details: dict[str, Any], z: Array) -> Array:
        """The combination of the features that best separates the training rows; positive is like y."""
        scaler, parameters, direction, middle = details["model"]
        return middle - matmul(direction, self._features(parameters, self._lift(scaler(z))))

    def fit_witness(self, key: Array, x: Array, y: Array) -> tuple[dict[str, Any], Array | bool]:
        """The details behind a witness tuned on all these shuffled rows, and whether tuning succeeded."""
        coordinates = self._coordinates(x, y)
        x, y = coordinates.scaler(x), coordinates.scaler(y)
        parameters, converged = self._tune(key, x, y, coordinates)
        training = self._features(parameters, self._lift(jnp.concatenate([x, y])))
        direction = self._discriminant(differences(training))[0]
        bandwidth = jnp.exp(parameters.log_bandwidth if self.per_feature else parameters.log_bandwidth[0])
        details = self._bandwidth_details(bandwidth, coordinates) | {
            "model": (coordinates.scaler, parameters, direction, matmul(direction, training.mean(1))),
            "locations": self._locations(parameters, coordinates),
        }
        return details, converged

    def _test(self, key: Array, x: Array, y: Array, group: int) -> Outcome:
        shuffle_key, start_key, swap_key, null_key = subkeys(key, 4)
        size = min(len(x), len(y))
        x, y = (rows[:size] for rows in shuffle_pair(shuffle_key, x, y, group))
        split = split_pair(x, y, self.train_fraction, group)
        details, converged = self.fit_witness(start_key, split.x_train, split.y_train)
        scaler, parameters, *_ = details["model"]
        x_test, y_test = scaler(split.x_test), scaler(split.y_test)
        first, second, signs = swap_at_random(swap_key, x_test, y_test, group)
        z = differences(self._features(parameters, self._lift(jnp.concatenate([first, second]))))
        z = group_means(z.T * jnp.where((first == second).all(1), 0, signs)[:, None], group).T
        statistic = z.shape[1] * self._discriminant(z)[1]
        details |= {"rows_used": jnp.full(2, size, jnp.int32), "rows_tested": jnp.full(2, len(x_test), jnp.int32)}
        return report(statistic, self._pvalue(null_key, z, statistic), details, converged)

    def _whitener(self, z: Array) -> Array:
        """Of z z' / (n - 1) + ridge."""
        moment = matmul(z, z.T) / (z.shape[1] - 1)
        # What float32 needs to factorise a singular matrix, as when there are fewer pairs than features.
        floor = 2e-6 * jnp.diagonal(moment) + 1e-20
        return whitener(moment + jnp.diag(jnp.float32(self.ridge) + floor))

    def _discriminant(self, z: Array) -> tuple[Array, Array]:
        """(S + ridge)^-1 m, and m' (S + ridge)^-1 m."""
        mean = z.mean(1)
        white = self._whitener(z - mean[:, None])
        white_mean = matmul(white, mean)
        return matmul(white_mean, white), (white_mean**2).sum()

    def _descent(self, parameters: Parameters, lifted: Array) -> Array:
        """A function with the gradient of -log m' (S + ridge)^-1 m, at a third of the cost.

        That objective is the maximum of 2 a'm - a'(S + ridge)a, so the best a can be held still.
        """
        features = self._features(parameters, lifted)
        z = differences(lax.stop_gradient(features))
        (direction, objective), pairs = self._discriminant(z), z.shape[1]
        pull = 2 * (1 / pairs - (matmul(direction, z) - objective) / (pairs - 1)) / (objective + 1e-12)
        return (features * (direction[:, None] * jnp.concatenate([-pull, pull])[None])).sum()

    def _tune(self, key: Array, x: Array, y: Array, coordinates: Coordinates) -> tuple[Parameters, Array | bool]:
        lifted = self._lift(jnp.concatenate([x, y]))
        locations = self._start(key, x, y, coordinates)
        bandwidths = x.shape[1] if self.per_feature else 1

        def objective(log_bandwidth: Array) -> Array:
            parameters = Parameters(locations, jnp.full(bandwidths, log_bandwidth))
            return self._discriminant(differences(self._features(parameters, lifted)))[1]

        if self._tunes_bandwidth:
            grid = jnp.log(median_distance(leading_rows(x, y, ROUGH_MEDIAN_ROWS)) * self.grid)
            scores = lax.map(objective, grid)
            log_bandwidth = grid[jnp.argmax(jnp.nan_to_num(scores))]
        else:
            log_bandwidth = jnp.log(self._untuned_bandwidth(leading_rows(x, y, MEDIAN_ROWS), coordinates))
        start = Parameters(locations, jnp.full(bandwidths, log_bandwidth))
        if not self.steps:
            return start, True

        def loss(parameters: Parameters, step: Array) -> Array:
            if not self._tunes_bandwidth:
                parameters = parameters._replace(log_bandwidth=start.log_bandwidth)
            return self._descent(parameters, lifted)

        tuned = minimise(loss, start, self.steps, self.learning_rate)
        return tuned, jnp.abs(tuned.locations - start.locations).max() < _DIVERGED

    def _pvalue(self, key: Array, z: Array, statistic: Array) -> PValue:
        dof, pairs = z.shape
        if self.null == "asymptotic":
            return PValue.from_formula(log_chi2_tail(statistic, dof))
        # Flipping signs leaves z z' alone, and the statistic grows with the length of the whitened sum.
        white = matmul(self._whitener(z), z).T / (pairs - 1) ** 0.5
        lengths = jnp.linalg.norm(flipped_sums(key, white, self.permutations), axis=0)
        pvalue = resampled_pvalue(lengths, sum_tolerance(white))
        if self.null == "permutation":
            return pvalue
        return past_the_floor(pvalue, _LOG_TAIL_FACTOR + log_chi2_tail(lengths[0] ** 2, dof))

    def _given_locations(self) -> Array:
        return jnp.asarray(self.init_locations, jnp.float32).reshape(self._count, -1)


def differences(features: Array) -> Array:
    """f(x) - f(y), from the features of x and y side by side."""
    pairs = features.shape[1] // 2
    return features[:, :pairs] - features[:, pairs:]
