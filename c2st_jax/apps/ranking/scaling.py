"""The one scaling and the one bandwidth that every model is scored with."""

from typing import NamedTuple

import numpy as np
import scipy

from c2st_jax.methods.kernel.base import MEDIAN_ROWS
from c2st_jax.numerics.host_scaling import HostScaler

_NEVER_WILD = 8  # standard deviations


class Scaling(NamedTuple):
    """`reach` is the distance from the centre at which a value is wild."""

    centre: np.ndarray
    spread: np.ndarray
    reach: np.ndarray

    def exact(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.clip((rows - self.centre) / self.spread, -1e100, 1e100)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """For the classifiers, with wild values drawn in."""
        return HostScaler(self.centre, self.spread, np.maximum(self.reach, _NEVER_WILD * self.spread))(rows).astype(
            np.float32
        )


def fit_scaling(real: np.ndarray, per_feature: bool) -> Scaling:
    """Unit variance for each real feature, or on average. Pooled with a wild model, all others would look alike."""
    centre, spread, reach = HostScaler.fit(real)
    varies = spread > 0
    if per_feature:
        # A feature that is constant here still counts when a model moves it. Rare categories are such features.
        return Scaling(centre, np.where(varies, spread, np.median(spread[varies]) if varies.any() else 1.0), reach)
    largest = spread.max() or 1.0
    return Scaling(centre, np.full_like(spread, np.sqrt(np.mean((spread / largest) ** 2)) * largest or 1.0), reach)


def with_indicators(scaling: Scaling, sets: list[np.ndarray]) -> Scaling:
    """Features that are 0 or 1 in every set share one scale, or a rare category would outweigh all else."""
    binary = np.all([((rows == 0) | (rows == 1)).all(0) for rows in sets], axis=0)
    return scaling._replace(spread=np.where(binary, 0.5, scaling.spread))


def median_bandwidth(rows: np.ndarray) -> float:
    distances = scipy.spatial.distance.pdist(rows[:MEDIAN_ROWS])
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0
