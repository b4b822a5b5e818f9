"""The one scaling and the one bandwidth that every model is scored with."""

from typing import NamedTuple

import numpy as np
import scipy

from c2st_jax.methods.kernel.base import MEDIAN_ROWS

_FARTHEST = 1e3  # in standard deviations; a stray value must not overflow float32 or stall the network


class Scaling(NamedTuple):
    centre: np.ndarray
    spread: np.ndarray

    def exact(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.clip((rows - self.centre) / self.spread, -1e100, 1e100)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return np.clip(self.exact(rows), -_FARTHEST, _FARTHEST).astype(np.float32)


def fit_scaling(real: np.ndarray, per_feature: bool) -> Scaling:
    """Unit variance for each real feature, or on average. Pooled with a wild model, all others would look alike."""
    offsets = real.astype(np.float64) - real[0]  # a constant feature becomes exactly zero
    extent = np.abs(offsets).max() or 1.0
    spread = (offsets / extent).std(0) * extent
    varies = spread > 0
    if per_feature:
        # A feature that is constant here still counts when a model moves it. Rare categories are such features.
        spread = np.where(varies, spread, np.median(spread[varies]) if varies.any() else 1.0)
    else:
        spread = np.full_like(spread, np.sqrt(np.mean((spread / extent) ** 2)) * extent or 1.0)
    return Scaling(real[0] + offsets.mean(0), spread)


def with_indicators(scaling: Scaling, sets: list[np.ndarray]) -> Scaling:
    """Features that are 0 or 1 in every set share one scale, or a rare category would outweigh all else."""
    binary = np.all([((rows == 0) | (rows == 1)).all(0) for rows in sets], axis=0)
    return Scaling(scaling.centre, np.where(binary, 0.5, scaling.spread))


def median_bandwidth(rows: np.ndarray) -> float:
    distances = scipy.spatial.distance.pdist(rows[:MEDIAN_ROWS])
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0
