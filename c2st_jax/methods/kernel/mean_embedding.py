"""The mean embedding (ME) test."""

import dataclasses
from typing import Self

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch
from c2st_jax.core.fields import pytree
from c2st_jax.core.method import Details
from c2st_jax.core.padded import masked, room_of
from c2st_jax.core.primitives import matmul, set_at
from c2st_jax.core.protocols import HasLocations
from c2st_jax.core.random import coin, random_normal
from c2st_jax.core.rescaling import Rescaling
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import as_float, least, mean_of, zero_padding
from c2st_jax.methods.kernel.base import Coordinates
from c2st_jax.methods.kernel.locations import Discriminant, LocationTest, Parameters, differences, paired_rows
from c2st_jax.numerics.distances import gram, radial_kernel
from c2st_jax.numerics.linear import combine_rows

_STARTING_ROWS = 256  # This many rows of each sample give the Gaussians from which the locations start.
_LEAST_PEAK = 0.02  # A kernel that peaks below this heuristic sees only a few rows, and is not magnified further.


@pytree
class MeanEmbedding(LocationTest, HasLocations[Discriminant]):
    """The mean embedding (ME) test, `me`: it compares the mean kernel values at J learned locations v.

    Rows of x and y are paired at random, so the larger sample is cut to the size of the smaller. With
    z_i = [k(x_i, v_j) - k(y_i, v_j) for each j], of mean m and covariance S over n held-out pairs, the statistic is

        n m' (S + ridge)^-1 m.

    The locations start from Gaussians fitted to each sample, and the bandwidth from a grid. Both then climb that
    statistic on the training rows. They end where the samples differ, and are in `details["locations"]`.

    Attributes:
        bandwidth: a length in the data's units, "median" for the median distance between rows, or "power" to
            tune it on the training rows. With `standardize`, a length is in standard deviations.
        n_locations: J.
        init_locations: a (J, d) array of locations to start from, in the data's units.
        steps: Adam steps on the locations and the bandwidth. With 0, only a grid of bandwidths is searched.
        learning_rate: Adam's, which falls to zero over the last third of the steps.
        ridge: added to the diagonal of S.
        per_feature: learn a bandwidth for each feature.
        full_matrix: learn the matrix A of exp(-(a - b)' A (a - b)), which is `details["metric"]`. This suits
            correlated features.
        null: "permutation" flips the signs of the z. "auto" does too, but bounds a p-value far below what the
            flips can reach. "asymptotic" is the paper's chi-square law, which rejects too often on few rows.
        kernel: "gaussian" is exp(-|a - b|^2 / (2 bandwidth^2)), and "laplace" is exp(-|a - b| / bandwidth).
            Or a JAX function `k(a, b)` or `k(a, b, bandwidth)`, of two rows or two matrices.
        train_fraction: the share of each sample that trains. The rest is tested.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that
            needed encoding, and in `independence_test`, unless the bandwidth is a number.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> result = cj.two_sample_test(x, y + 2, cj.methods.MeanEmbedding(n_locations=2), rng=0)
        >>> result.pvalue <= 0.001, result.details["locations"].shape
        (True, (2, 1))

    References:
        Jitkrittum et al., Interpretable Distribution Features with Maximum Testing Power, 2016.
    """

    title = "ME"
    features_per_location = 1
    grid = np.geomspace(1 / 6, 6, 30, dtype=np.float32)

    @property
    def _scales_peaks(self) -> bool:
        return not self.steps and self._tunes_bandwidth and isinstance(self.kernel, str)

    @property
    def revision(self) -> int:  # type: ignore[override]
        return 2 if self._scales_peaks else 1

    def in_units(self, units: Rescaling) -> Self:
        converted = super().in_units(units)
        if self.init_locations is None:
            return converted
        given = np.reshape(self.init_locations, (self._location_count, -1))
        return dataclasses.replace(converted, init_locations=units.to_device(given))

    def restore(self, details: Details, units: Rescaling) -> Details:
        details = super().restore(details, units)
        return details | {"locations": units.to_user(details["locations"])} if "locations" in details else details

    def objective(self, model: Discriminant, batch: Batch, moved: Array, places: Array) -> Array:
        """Return the statistic of samples of one size, with one fitted location moved to each of `places`."""
        fitted = model.parameters
        lifted = self._lift(model.scaler(xp.concatenate(paired_rows(batch))))

        def statistic(place: Array) -> Array:
            features = self._features(fitted._replace(locations=set_at(fitted.locations.copy(), moved, place)), lifted)
            return self._statistic(differences(features), batch.n)

        return lax.map(statistic, model.scaler(places))

    def _first_locations(self, key: Array, batch: Batch, coordinates: Coordinates) -> Array:
        if self.init_locations is not None:
            return coordinates.scaler(self._given_locations())
        # A random combination of centred rows has the sample's covariance, with no matrix to factorise.
        samples = xp.stack([rows[:_STARTING_ROWS] for rows in batch.side_by_side()], axis=1)
        samples = xp.clip(samples, *coordinates.bounds[:, None, None])
        count = least(batch.n, _STARTING_ROWS)
        means = mean_of(samples, count)
        mix = zero_padding(random_normal(key, len(samples), 2, (self.n_locations + 1) // 2), count)
        spread = matmul(mix.transpose(1, 2, 0), (samples - means[None]).swapaxes(0, 1))
        drawn = means[:, None] + spread * lax.rsqrt(as_float(count))
        # With an odd count, a coin decides which sample gives the extra location.
        drawn = xp.where(coin(key), drawn, drawn[::-1])
        return drawn.swapaxes(0, 1).reshape(-1, batch.d)[: room_of(self.n_locations)]

    def _features(self, parameters: Parameters, lifted: Array) -> Array:
        locations, lifted = self._transformed(parameters, lifted)
        if not isinstance(self.kernel, str):
            values = gram(self.kernel, locations, lifted[: locations.shape[1]].T, xp.exp(parameters.log_bandwidth[0]))
            return masked(values, self._location_count)
        # In bandwidths, |u - v|^2 is -2 v.u + u.u + v.v, which is linear in the lifted row.
        precision = xp.exp(-2 * parameters.log_bandwidth)[None]
        weighted = locations * precision
        terms = -2 * weighted, xp.tile(precision, (len(locations), 1)), (weighted * locations).sum(1, keepdims=True)
        squared = combine_rows(xp.concatenate(terms, axis=1), lifted)
        values = radial_kernel(self.kernel, squared if self.kernel == "gaussian" else xp.maximum(squared, 1e-12))
        values = values if parameters.heights is None else values * parameters.heights[:, None]
        return masked(values, self._location_count)

    def _with_heights(self, parameters: Parameters, lifted: Array) -> Parameters:
        if not self._scales_peaks:
            return parameters
        # With many features no row is near a random location, and the ridge would drown a narrow kernel's values.
        return parameters._replace(heights=1 / xp.maximum(self._features(parameters, lifted).max(1), _LEAST_PEAK))

    def _mapped(self, locations: Array, matrix: Array) -> Array:
        return matmul(locations, matrix.T)

    def _reported_locations(self, parameters: Parameters, coordinates: Coordinates) -> Array:
        return coordinates.scaler.inverse(parameters.locations)
