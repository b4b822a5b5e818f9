"""The smooth characteristic function (SCF) test."""

import jax.numpy as jnp
from jax import Array

from c2st_jax.core import Batch, pytree, static
from c2st_jax.core.loops import matmul
from c2st_jax.core.rules import one_of
from c2st_jax.core.sizes import as_float
from c2st_jax.core.words import random_normal
from c2st_jax.methods.kernel.base import Coordinates, bandwidth_grid, rough_neighbour_distance
from c2st_jax.methods.kernel.locations import LocationTest, Parameters
from c2st_jax.numerics.waves import sin_cos

# What the statistic of a narrow bandwidth must lead by.
_LEAD = 20.0


@pytree
class SmoothCF(LocationTest):
    """Compares smoothed characteristic functions at J learned frequencies (Jitkrittum et al., 2016).

    With u the centred row over the bandwidth, the features are exp(-|u|^2 / 2) sin(u.v) and the cosine.
    The "locations" v are frequencies and have no units. `steps=0` is the grid variant.
    `per_feature` learns a bandwidth for each feature, and `full_matrix` the A of an envelope exp(-u' A u).
    The larger sample is cut to the size of the smaller.

    >>> SmoothCF(n_locations=3, steps=0).bandwidth
    'power'
    """

    title = "SCF"
    revision = 2
    features_per_location = 2
    grid = bandwidth_grid(1 / 30, 30, 40)

    kernel: str = static(default="gaussian", rule=one_of("gaussian"), kw_only=True)

    def _start(self, key: Array, batch: Batch, coordinates: Coordinates) -> Array:
        if self.init_locations is not None:
            return self._given_locations()
        return random_normal(key, self.n_locations, batch.d)

    def _features(self, parameters: Parameters, lifted: Array) -> Array:
        inverse, d = jnp.exp(-parameters.log_bandwidth), parameters.locations.shape[1]
        frequencies, lifted = self._transformed(parameters, lifted)
        waves = sin_cos(matmul(frequencies * inverse[None], lifted[:d]))
        return jnp.concatenate(waves) * jnp.exp(-0.5 * matmul(inverse**2, lifted[d:-1]))[None]

    def _handicaps(self, batch: Batch, median: Array) -> Array:
        # In many dimensions even neighbours are far apart, and narrow waves see only noise. Each is a fresh chance for
        # that to win, and the steps seldom recover. The cube spares the plane, where fine structure does show.
        is_narrow = self.grid < 3 * (rough_neighbour_distance(batch, median) / median) ** 3
        return jnp.where(is_narrow, _LEAD / as_float(batch.n), 0)

    def _moved(self, locations: Array, matrix: Array) -> Array:
        return locations

    def _locations(self, parameters: Parameters, coordinates: Coordinates) -> Array:
        if parameters.transform is None:
            return parameters.locations
        # So that they apply to each feature over its own bandwidth, as the others do.
        return matmul(parameters.locations, parameters.transform) / jnp.linalg.norm(parameters.transform, axis=0)[None]
