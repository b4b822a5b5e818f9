"""What ME and SCF share (Chwialkowski et al., 2015; Jitkrittum et al., 2016).

Each compares the means of a few features, whose locations and bandwidth are tuned on training rows. A full matrix A, of
the kernel exp(-(a - b)' A (a - b)), is learned as a linear map of the rows, so that it stays positive.
"""

import abc
import dataclasses
from typing import ClassVar, NamedTuple, Self

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import ROWS_OR_GROUPS
from c2st_jax.core.fields import BOOLEAN, NON_NEGATIVE, NONE, POSITIVE, Rule, at_least, one_of, pytree, static, traced
from c2st_jax.core.limits import MOST_LOCATIONS, MOST_MATRIX_FEATURES, MOST_STEPS, check_limit
from c2st_jax.core.loops import at_width, half_and_full_width
from c2st_jax.core.method import AbstractLearner, Details, Fit, Outcome
from c2st_jax.core.padded import Padded, value_of
from c2st_jax.core.primitives import matmul
from c2st_jax.core.random import subkeys
from c2st_jax.core.rescaling import Rescaling
from c2st_jax.core.runners import lax, training_loop, xp
from c2st_jax.core.sizes import Count, as_float, indices, mean_of
from c2st_jax.kit.base import check_split, feature_room, held_fixed, report, row_counts, witness_fraction
from c2st_jax.methods.kernel.base import Coordinates, KernelMethod, leading_median
from c2st_jax.numerics.linear import combine_rows, diagonal_mask, solve, whitener
from c2st_jax.numerics.permutations import PValue, flipped_sums, group_means, sign_flip_pvalue, swap_at_random
from c2st_jax.numerics.scaling import Scaler
from c2st_jax.numerics.tails import log_chi2_tail
from c2st_jax.numerics.training import minimise

# This heuristic penalty keeps the d * d entries of a full matrix from fitting the noise of the training rows.
_PENALTY = 64.0
# In float32, collinear features need this much shrinkage, and a feature with less variance than this is constant.
_LEAST_SHRINKAGE = 1e-5
_LEAST_VARIANCE = 1e-20
# A self-normalised sum of randomly signed vectors has at most 4.47 times the chi-square tail (Pinelis, 1994).
_LOG_TAIL_FACTOR = 1.5
# Locations are in standard deviations, and no sound run moves one this far.
_DIVERGED = 1e3
# A named kernel is zero long before this, and gradients stay finite up to it.
_FARTHEST = 1e9
_LOCATION_ROOMS = (1, 5, 10, 20, 40)
_LOCATIONS = Rule(
    lambda v: np.ndim(v) in (1, 2) and np.asarray(v).dtype.kind in "iuf" and bool(np.isfinite(v).all()),
    "a finite (n_locations, d) array",
)


class Parameters(NamedTuple):
    locations: Array  # (J, d)
    log_bandwidth: Array  # (1,) or (d,)
    transform: Array | None = None  # (d, d): the linear map of a full matrix
    heights: Array | None = None  # (J,): factors on ME's features


class Discriminant(NamedTuple):
    """The witness is Fisher's discriminant of the features, less its mean over the training rows."""

    scaler: Scaler
    parameters: Parameters
    direction: Array
    middle: Array


@pytree
class LocationTest(KernelMethod, AbstractLearner[Discriminant]):
    """With z = f(x) - f(y) over n pairs, mean m and covariance S, the statistic is n m' (S + ridge)^-1 m."""

    schemes = ROWS_OR_GROUPS

    features_per_location: ClassVar[int]
    grid: ClassVar[np.ndarray]  # The search tries these multiples of the median distance.

    n_locations: int = static(default=5, rule=at_least(1, MOST_LOCATIONS))
    init_locations: ArrayLike | None = traced(default=None, rule=NONE | _LOCATIONS)
    steps: int = static(default=200, rule=at_least(0, MOST_STEPS))
    learning_rate: float = traced(default=0.05, rule=POSITIVE)
    ridge: float = traced(default=1e-5, rule=NON_NEGATIVE)
    per_feature: bool = static(default=False, rule=BOOLEAN)
    null: str = static(default="auto", rule=one_of("auto", "permutation", "asymptotic"), kw_only=True)
    full_matrix: bool = static(default=False, rule=BOOLEAN, kw_only=True)

    @abc.abstractmethod
    def _first_locations(self, key: Array, batch: Batch, coordinates: Coordinates) -> Array:
        """Return the (J, d) locations from which tuning starts."""

    @abc.abstractmethod
    def _features(self, parameters: Parameters, lifted: Array) -> Array:
        """Return the (features, rows) features of rows from `_lift`. Those of a padded location are zero."""

    @abc.abstractmethod
    def _reported_locations(self, parameters: Parameters, coordinates: Coordinates) -> Array:
        """Return the locations as the details report them."""

    def _mapped(self, locations: Array, matrix: Array) -> Array:
        """Return the locations that suit rows which have been mapped by `matrix`. Frequencies stay as they are."""
        return locations

    @property
    def _location_count(self) -> int:
        return self.n_locations if self.init_locations is None else np.shape(self.init_locations)[0]

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        needed = self._location_count * self.features_per_location + 1 if self.null == "asymptotic" else 2
        check_split(shape, self.train_fraction, train=2, test=needed)
        if self.init_locations is not None:
            given = np.shape(self.init_locations)
            check_limit("init_locations", given[0], "rows", MOST_LOCATIONS, "Give fewer.")
            if not given[0] or (given[1:] or (1,)) != (shape.d,):
                raise ValueError(f"init_locations must have shape (locations, {shape.d}); got {given}.")
        if self.per_feature and self.full_matrix:
            raise ValueError("A full matrix has a bandwidth for each feature. Set per_feature or full_matrix alone.")
        if self.full_matrix:
            check_limit("A full matrix", shape.d, "features", MOST_MATRIX_FEATURES, "Use per_feature=True instead.")
        if self.per_feature or self.full_matrix:
            option = "per_feature" if self.per_feature else "full_matrix"
            if not isinstance(self.kernel, str):
                raise ValueError(f"{option}=True needs a named kernel. Use kernel='gaussian' or 'laplace'.")
            if not (self.steps and self._tunes_bandwidth):
                raise ValueError(f"{option}=True learns its bandwidths, so it needs steps > 0 and bandwidth='power'.")

    def restore(self, details: Details, units: Rescaling) -> Details:
        details = super().restore(details, units)
        if self.standardize or "metric" not in details:
            return details
        return details | {"metric": np.float64(details["metric"]) / units.scale[0] / units.scale[0]}

    def smallest_pvalue(self, n: int, m: int) -> float:
        return 0.5 ** (n - 1)

    def memory(self, shape: Shape) -> int:
        features = self._location_count * self.features_per_location
        learned = features + (shape.d if self.full_matrix else 0)
        return super().memory(shape) + 24 * (shape.n + shape.m + shape.d + features) * learned

    def numpy_seconds(self, shape: Shape) -> float:
        features = self._location_count * self.features_per_location
        a_bandwidth = features * (
            3e-5 + (shape.n + shape.m) * (2e-9 + 2e-11 * (shape.d + features)) + 1e-9 * features**2
        )
        return super().numpy_seconds(shape) + len(self.grid) * a_bandwidth + self.full_matrix * 3e-9 * shape.d**3

    @property
    def trains(self) -> bool:
        return self.steps > 0

    def cpu_width(self, shape: Shape) -> int:
        floats_a_step = 2 * min(shape.n, shape.m) * (self._location_count * self.features_per_location + shape.d)
        return max(2**14 // floats_a_step, 1)

    def padded_fields(self, shape: Shape, capacity: int) -> dict[str, object]:
        fields = super().padded_fields(shape, capacity) | {"steps": Padded.turns(self.steps)}
        if self.init_locations is None:
            fields["n_locations"] = Padded.within(self.n_locations, _LOCATION_ROOMS)
        return fields

    def feature_room(self, d: int) -> int:
        has_fields_of_d = self.init_locations is not None or self.full_matrix or self.per_feature
        return feature_room(d) if isinstance(self.kernel, str) and not has_fields_of_d else d

    def trimmed(self, details: Details, d: int) -> Details:
        count = self._location_count
        return {name: values[:, :count, :d] if name == "locations" else values for name, values in details.items()}

    def for_witness(self, shape: Shape) -> Self:
        return dataclasses.replace(super().for_witness(shape), train_fraction=witness_fraction(shape))

    def score(self, model: Discriminant, rows: Array, count: Count | None = None) -> Array:
        return model.middle - matmul(model.direction, self._features(model.parameters, self._lift(model.scaler(rows))))

    def fit(self, key: Array, batch: Batch) -> Fit[Discriminant]:
        """Tune the features and fit the witness, on two samples of one size."""
        coordinates = self.coordinates(key, batch)
        batch = coordinates(batch)
        parameters, converged = self._tune(key, batch, coordinates)
        training = self._features(parameters, self._lift(xp.concatenate(paired_rows(batch))))
        direction, _ = self._discriminant(differences(training), batch.n)
        middle = mean_of(matmul(direction, training).reshape(2, -1).mean(0), batch.n)
        details = self._kernel_details(parameters, coordinates)
        details["locations"] = self._reported_locations(parameters, coordinates)
        return Fit(Discriminant(coordinates.scaler, parameters, direction, middle), converged, details)

    def _kernel_details(self, parameters: Parameters, coordinates: Coordinates) -> dict[str, Array]:
        bandwidth = xp.exp(parameters.log_bandwidth if self.per_feature else parameters.log_bandwidth[0])
        if parameters.transform is None:
            return self.bandwidth_details(bandwidth, coordinates)
        root = parameters.transform * (coordinates.gain / bandwidth)
        metric = matmul(root.T, root) / 2
        return {"metric": metric, "bandwidth": lax.rsqrt(2 * xp.diagonal(metric))}

    def test(self, key: Array, batch: Batch) -> Outcome:
        shuffle_key, start_key, swap_key, null_key = subkeys(key, 4)
        training, held_out = batch.shuffled(shuffle_key).split_evenly(self.train_fraction)
        model, converged, details = self.fit(start_key, held_fixed(training))
        x, y = paired_rows(held_out)
        first, second, signs = swap_at_random(swap_key, model.scaler(x), model.scaler(y), batch.group)
        z = differences(self._features(model.parameters, self._lift(xp.concatenate([first, second]))))
        # Equal rows must differ by exactly zero, however their features were rounded.
        z = group_means(z.T * xp.where((first == second).all(1), 0, signs)[:, None], batch.group).T
        pairs, used = held_out.n // batch.group, training.n + held_out.n
        statistic = self._statistic(z, pairs)
        details |= {"model": model, "rows_used": row_counts(used, used), "rows_tested": row_counts(*held_out.counts)}
        return report(statistic, self._pvalue(null_key, z, pairs, statistic), details, converged)

    def _pvalue(self, key: Array, z: Array, pairs: Count, statistic: Array) -> PValue:
        freedom = value_of(self._location_count) * self.features_per_location
        if self.null == "asymptotic":
            return PValue.from_formula(log_chi2_tail(statistic, freedom))
        # Flipping signs leaves z z' alone, and the statistic grows with the length of the whitened sum.
        squares = matmul(z, z.T)
        white = matmul(whitener(self._regularised(squares, squares, pairs)), z).T * lax.rsqrt(as_float(pairs - 1))
        lengths = xp.linalg.norm(flipped_sums(key, white, pairs, self.permutations), axis=0)
        log_bound = _LOG_TAIL_FACTOR + log_chi2_tail(lengths[0] ** 2, freedom)
        return sign_flip_pvalue(lengths, white, self.permutations, log_bound if self.null == "auto" else None)

    def _lift(self, rows: Array) -> Array:
        """Return each row u as a column (u, its squares or their sum, 1). A CPU vectorises over the last axis."""
        rows = xp.clip(rows, -_FARTHEST, _FARTHEST) if isinstance(self.kernel, str) else rows
        squares = rows**2 if self.per_feature else (rows**2).sum(1, keepdims=True)
        return xp.concatenate([rows, squares, xp.ones_like(rows[:, :1])], axis=1).T

    def _transformed(self, parameters: Parameters, lifted: Array) -> tuple[Array, Array]:
        """Return the locations and the lifted rows after the map of a full matrix, where the kernel is round."""
        if parameters.transform is None:
            return parameters.locations, lifted
        columns = xp.clip(matmul(parameters.transform, lifted[:-2]), -_FARTHEST, _FARTHEST)
        lifted = xp.concatenate([columns, (columns**2).sum(0, keepdims=True), lifted[-1:]])
        return self._mapped(parameters.locations, parameters.transform), lifted

    def _regularised(self, scatter: Array, rounded: Array, pairs: Count) -> Array:
        """Return scatter / (pairs - 1) + ridge, for a scatter matrix that has the rounding errors of `rounded`."""
        # The floor lets float32 factorise a singular matrix, as when there are fewer pairs than features.
        floor = 2e-6 * rounded / as_float(pairs - 1) + 1e-20
        ridge = xp.where(diagonal_mask(len(scatter)), xp.float32(self.ridge) + floor, 0)
        return scatter / as_float(pairs - 1) + ridge

    def _statistic(self, z: Array, pairs: Count) -> Array:
        mean = z.sum(1) / as_float(pairs)
        centred = xp.where((indices(z.shape[1]) < pairs)[None], z - mean[:, None], 0)
        scatter = matmul(centred, centred.T)
        return as_float(pairs) * (mean * solve(self._regularised(scatter, scatter, pairs), mean)).sum()

    def _discriminant(self, z: Array, pairs: Count) -> tuple[Array, Array]:
        """Return (S + ridge)^-1 m and m' (S + ridge)^-1 m. One pass loses digits only where the latter is huge."""
        squares, sums = matmul(z, z.T), z.sum(1)
        mean = sums / as_float(pairs)
        direction = solve(self._regularised(squares - sums[:, None] * mean[None], squares, pairs), mean)
        return direction, (mean * direction).sum()

    def _surrogate_loss(self, parameters: Parameters, lifted: Array, pairs: Count) -> Array:
        """Return a value with the gradient of -log m' (S + ridge)^-1 m, at a third of the cost."""
        # That objective is the maximum of 2 a'm - a'(S + ridge)a, so the best a can be held still.
        features = self._features(parameters, lifted)
        z = differences(lax.stop_gradient(features))
        direction, objective = self._discriminant(z, pairs)
        # The derivative of the log objective in each pair's z is the direction times this slope.
        slope = 1 / as_float(pairs) - (combine_rows(direction[None], z) - objective) / as_float(pairs - 1)
        slope = 2 * slope / (objective + 1e-12)
        slopes = lax.optimization_barrier(xp.concatenate([-slope, slope], axis=1))
        return (features * (direction[:, None] * slopes)).sum()

    def _tune(self, key: Array, batch: Batch, coordinates: Coordinates) -> tuple[Parameters, Array | bool]:
        locations = self._first_locations(key, batch, coordinates)
        if not self.full_matrix:
            return self._tune_from(locations, batch, coordinates)
        # Gradient steps find a thin direction slowly, so they start from the Mahalanobis distance.
        white, inverse = _shrunk_whitener(batch, coordinates.bounds)
        rows = xp.clip(matmul(batch.rows, white.T), -_FARTHEST, _FARTHEST)
        tuned, converged = self._tune_from(self._mapped(locations, white), batch.with_rows(rows), coordinates)
        assert tuned.transform is not None
        transform = matmul(tuned.transform, white)
        return Parameters(self._mapped(tuned.locations, inverse), tuned.log_bandwidth, transform), converged

    def _search(self, locations: Array, batch: Batch) -> Parameters:
        """Return the parameters with the best bandwidth of the grid."""
        lifted = self._lift(xp.concatenate(paired_rows(batch)))
        median = leading_median(batch)

        def candidate(log_bandwidth: Array) -> Parameters:
            log_bandwidths = xp.full(batch.d if self.per_feature else 1, log_bandwidth)
            return self._with_heights(Parameters(locations, log_bandwidths), lifted)

        def objective(log_bandwidth: Array) -> Array:
            return self._discriminant(differences(self._features(candidate(log_bandwidth), lifted)), batch.n)[1]

        grid = xp.log(median * self.grid)
        return candidate(grid[xp.argmax(xp.nan_to_num(lax.map(objective, grid)) - self._handicaps(batch, median))])

    def _with_heights(self, parameters: Parameters, lifted: Array) -> Parameters:
        return parameters  # Only ME rescales its features.

    def _handicaps(self, batch: Batch, median: Array) -> Array | float:
        """Return how much each bandwidth of the grid must win by."""
        return 0.0

    def _tune_from(self, locations: Array, batch: Batch, coordinates: Coordinates) -> tuple[Parameters, Array | bool]:
        x, y = paired_rows(batch)
        if self._tunes_bandwidth:
            start = self._search(locations, batch)
        else:
            start = Parameters(locations, xp.log(self.untuned_bandwidth(batch, coordinates))[None])
        if not self.steps:
            return start, True
        if self.full_matrix:
            start = start._replace(transform=xp.zeros((batch.d, batch.d), xp.float32))

        def climb(width: int) -> Parameters:
            return self._climb(start, self._lift(xp.concatenate([x[:width], y[:width]])), batch.n)

        # A step needs all its rows twice, so blocks would double its work.
        tuned = at_width(batch.n, half_and_full_width(len(x)), climb)
        return _from_identity(tuned), xp.abs(tuned.locations - start.locations).max() < _DIVERGED

    @training_loop("permutations", "null", "train_fraction", "standardize")
    def _climb(self, start: Parameters, lifted: Array, pairs: Count) -> Parameters:
        def loss(parameters: Parameters, step: Array) -> Array:
            if not self._tunes_bandwidth:
                parameters = parameters._replace(log_bandwidth=start.log_bandwidth)
            surrogate = self._surrogate_loss(_from_identity(parameters), lifted, pairs)
            if parameters.transform is None:
                return surrogate
            return surrogate + _PENALTY * (parameters.transform**2).sum() / as_float(pairs)

        return minimise(loss, start, value_of(self.steps), self.learning_rate)

    def _given_locations(self) -> Array:
        return xp.asarray(self.init_locations, xp.float32).reshape(self._location_count, -1)


def _shrunk_whitener(centred: Batch, bounds: Array) -> tuple[Array, Array]:
    """Return a whitening map and its inverse. With few rows for the features, it does little but standardise them."""
    rows, total = xp.clip(centred.rows, *bounds[:, None]), as_float(centred.total)
    covariance = matmul(rows.T, rows) / total
    inflated = covariance * (1 + xp.maximum(centred.d / total, _LEAST_SHRINKAGE * centred.d))
    covariance = xp.where(diagonal_mask(centred.d), xp.where(covariance > _LEAST_VARIANCE, inflated, 1), covariance)
    white = whitener(covariance)
    return white, matmul(covariance, white.T)


def _from_identity(stepped: Parameters) -> Parameters:
    """Return the map whose change from the identity Adam holds. It moves d entries a row, hence the 1 / sqrt(d)."""
    change = stepped.transform
    if change is None:
        return stepped
    return stepped._replace(transform=change * len(change) ** -0.5 + diagonal_mask(len(change)).astype(change.dtype))


def paired_rows(batch: Batch) -> tuple[Array, Array]:
    """Return two samples of one size. The padding pairs a real row with itself, so its differences are zero."""
    real = (indices(batch.capacity // 2) < batch.n)[:, None]
    x, y = (xp.where(real, rows, batch.rows[:1]) for rows in batch.side_by_side())
    return x, y


def differences(features: Array) -> Array:
    """Return f(x) - f(y), from the features of x and y side by side."""
    pairs = features.shape[1] // 2
    return features[:, :pairs] - features[:, pairs:]
