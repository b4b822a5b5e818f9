"""The mean embedding (ME) test."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core import Batch, pytree
from c2st_jax.core.loops import matmul
from c2st_jax.core.sizes import as_float, least, mean_of, zero_padding
from c2st_jax.core.task import Details
from c2st_jax.core.units import Units
from c2st_jax.core.words import coin, random_normal
from c2st_jax.methods.kernel.base import Coordinates, bandwidth_grid
from c2st_jax.methods.kernel.locations import Discriminant, LocationTest, Parameters, differences, paired_rows
from c2st_jax.numerics.kernels import gram, radial
from c2st_jax.numerics.linear import combine_rows

_STARTING_ROWS = 256
_LEAST_PEAK = 0.02  # a kernel that peaks far below this sees a few rows only, and stays small


@pytree
class MeanEmbedding(LocationTest):
    """Compares the mean kernel values at J learned locations (Jitkrittum et al., 2016).

    The locations start from Gaussians fitted to each sample, and the bandwidth from a grid. Both then
    climb the statistic on the training rows for `steps` steps; `steps=0` is the grid variant.
    `per_feature` learns a bandwidth for each feature, and `full_matrix` the A of exp(-(a - b)' A (a - b)).
    The larger sample is cut to the size of the smaller.

    >>> MeanEmbedding(n_locations=1, per_feature=True).steps
    200
    """

    title = "ME"
    features_per_location = 1
    grid = bandwidth_grid(1 / 6, 6, 30)

    @property
    def _rescales(self) -> bool:
        return not self.steps and self._tunes_bandwidth and isinstance(self.kernel, str)

    @property
    def revision(self) -> int:  # type: ignore[override]
        return 2 if self._rescales else 1

    def in_units(self, units: Units) -> Self:
        converted = super().in_units(units)
        if self.init_locations is None:
            return converted
        given = np.reshape(self.init_locations, (self._count, -1))
        return dataclasses.replace(converted, init_locations=units.to_device(given))

    def restore(self, details: Details, units: Units) -> Details:
        details = super().restore(details, units)
        return details | {"locations": units.to_user(details["locations"])} if "locations" in details else details

    def objective(self, model: Discriminant, batch: Batch, moved: Array, places: Array) -> Array:
        """The statistic on samples of one size, with one fitted location moved to each of `places`."""
        fitted = model.parameters
        lifted = self._lift(model.scaler(jnp.concatenate(paired_rows(batch))))

        def statistic(place: Array) -> Array:
            features = self._features(fitted._replace(locations=fitted.locations.at[moved].set(place)), lifted)
            return self._statistic(differences(features), batch.n)

        return jax.lax.map(statistic, model.scaler(places))

    def _start(self, key: Array, batch: Batch, coordinates: Coordinates) -> Array:
        if self.init_locations is not None:
            return coordinates.scaler(self._given_locations())
        # A random combination of centred rows has the sample's covariance, with no matrix to factorise.
        samples = jnp.stack([rows[:_STARTING_ROWS] for rows in batch.side_by_side()], axis=1)
        samples = jnp.clip(samples, *coordinates.bounds[:, None, None])
        count = least(batch.n, _STARTING_ROWS)
        means = mean_of(samples, count)
        mix = zero_padding(random_normal(key, len(samples), 2, (self.n_locations + 1) // 2), count)
        spread = matmul(mix.transpose(1, 2, 0), (samples - means[None]).swapaxes(0, 1))
        drawn = means[:, None] + spread * jax.lax.rsqrt(as_float(count))
        # With an odd count, a coin decides which sample gives the extra location.
        drawn = jnp.where(coin(key), drawn, drawn[::-1])
        return drawn.swapaxes(0, 1).reshape(-1, batch.d)[: self.n_locations]

    def _features(self, parameters: Parameters, lifted: Array) -> Array:
        (locations, lifted), log_bandwidth = self._transformed(parameters, lifted), parameters.log_bandwidth
        if not isinstance(self.kernel, str):
            return gram(self.kernel, locations, lifted[: locations.shape[1]].T, jnp.exp(log_bandwidth[0]))
        precision = jnp.exp(-2 * log_bandwidth)[None]
        weighted = locations * precision
        terms = (
            -2 * weighted,
            jnp.tile(precision, (len(locations), 1)),
            (weighted * locations).sum(1, keepdims=True),
        )
        squared = combine_rows(jnp.concatenate(terms, axis=1), lifted)
        values = radial(self.kernel, squared if self.kernel == "gaussian" else jnp.maximum(squared, 1e-12))
        return values if parameters.heights is None else values * parameters.heights[:, None]

    def _candidate(self, parameters: Parameters, lifted: Array) -> Parameters:
        if not self._rescales:
            return parameters
        # With many features no row is near a random location, and the ridge would drown a narrow kernel's values.
        return parameters._replace(heights=1 / jnp.maximum(self._features(parameters, lifted).max(1), _LEAST_PEAK))

    def _moved(self, locations: Array, matrix: Array) -> Array:
        return matmul(locations, matrix.T)

    def _locations(self, parameters: Parameters, coordinates: Coordinates) -> Array:
        return coordinates.scaler.inverse(parameters.locations)
