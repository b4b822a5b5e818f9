"""The smooth characteristic function (SCF) test."""

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch
from c2st_jax.core.fields import one_of, pytree, static
from c2st_jax.core.padded import masked
from c2st_jax.core.primitives import matmul, sin_cos
from c2st_jax.core.random import random_normal
from c2st_jax.core.runners import xp
from c2st_jax.core.sizes import as_float
from c2st_jax.methods.kernel.base import ROUGH_MEDIAN_ROWS, Coordinates
from c2st_jax.methods.kernel.locations import LocationTest, Parameters
from c2st_jax.numerics.distances import neighbour_distance

# A narrow bandwidth is chosen only if its statistic leads by this much, which is a heuristic.
_LEAD = 20.0


@pytree
class SmoothCF(LocationTest):
    """The smooth characteristic function (SCF) test, `scf`: it compares two samples at J learned frequencies v.

    With u the centred row over the bandwidth, a row's features are exp(-|u|^2 / 2) sin(u.v_j) and the same with the
    cosine. Rows of x and y are paired at random, so the larger sample is cut to the size of the smaller. With z_i the
    difference of a pair's features, of mean m and covariance S over n held-out pairs, the statistic is

        n m' (S + ridge)^-1 m.

    The frequencies start from N(0, I), and the bandwidth from a grid. Both then climb that statistic on the training
    rows. It is good at fine, repeating structure.

    Attributes:
        bandwidth: a length in the data's units, "median" for the median distance between rows, or "power" to
            tune it on the training rows. With `standardize`, a length is in standard deviations.
        n_locations: J. The "locations" of this test are its frequencies, and have no units.
        init_locations: a (J, d) array of frequencies to start from.
        steps: Adam steps on the locations and the bandwidth. With 0, only a grid of bandwidths is searched.
        learning_rate: Adam's, which falls to zero over the last third of the steps.
        ridge: added to the diagonal of S.
        per_feature: learn a bandwidth for each feature.
        full_matrix: learn the matrix A of an envelope exp(-c' A c), with c the centred row. It is
            `details["metric"]`, and suits correlated features.
        null: "permutation" flips the signs of the z. "auto" does too, but bounds a p-value far below what the
            flips can reach. "asymptotic" is the paper's chi-square law, which rejects too often on few rows.
        kernel: "gaussian" only.
        train_fraction: the share of each sample that trains. The rest is tested.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that
            needed encoding, and in `independence_test`, unless the bandwidth is a number.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> cj.two_sample_test(x, y + 2, cj.methods.SmoothCF(n_locations=2), rng=0).pvalue <= 0.001
        True

    References:
        Jitkrittum et al., Interpretable Distribution Features with Maximum Testing Power, 2016.
    """

    title = "SCF"
    revision = 2
    features_per_location = 2
    grid = np.geomspace(1 / 30, 30, 40, dtype=np.float32)

    kernel: str = static(default="gaussian", rule=one_of("gaussian"), kw_only=True)

    def _first_locations(self, key: Array, batch: Batch, coordinates: Coordinates) -> Array:
        if self.init_locations is not None:
            return self._given_locations()
        return masked(random_normal(key, self.n_locations, batch.features), batch.features, axis=1)

    def _features(self, parameters: Parameters, lifted: Array) -> Array:
        inverse, d = xp.exp(-parameters.log_bandwidth), parameters.locations.shape[1]
        frequencies, lifted = self._transformed(parameters, lifted)
        waves = [
            masked(wave, self._location_count) for wave in sin_cos(matmul(frequencies * inverse[None], lifted[:d]))
        ]
        return xp.concatenate(waves) * xp.exp(-0.5 * matmul(inverse**2, lifted[d:-1]))[None]

    def _handicaps(self, batch: Batch, median: Array) -> Array:
        # In many dimensions even neighbours are far apart, and narrow waves see only noise. Each is a fresh chance for
        # that to win, and the steps seldom recover. The cube spares the plane, where fine structure does show.
        leading = batch.leading(ROUGH_MEDIAN_ROWS)
        is_narrow = self.grid < 3 * (neighbour_distance(leading.rows, leading.total, median) / median) ** 3
        return xp.where(is_narrow, _LEAD / as_float(batch.n), 0)

    def _reported_locations(self, parameters: Parameters, coordinates: Coordinates) -> Array:
        if parameters.transform is None:
            return parameters.locations
        # Reported frequencies always apply to each feature over its own bandwidth.
        return matmul(parameters.locations, parameters.transform) / xp.linalg.norm(parameters.transform, axis=0)[None]
