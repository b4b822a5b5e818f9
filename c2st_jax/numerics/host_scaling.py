"""The resistant scaling of `scaling`, on the host and in float64."""

from typing import NamedTuple, Self

import numpy as np

from c2st_jax.numerics.scaling import MOST_WILD, WILD


class HostScaler(NamedTuple):
    """Maps rows to (rows - centre) / spread. Farther than `reach` from the centre, only the logarithm grows."""

    centre: np.ndarray
    spread: np.ndarray
    reach: np.ndarray

    @classmethod
    def fit(cls, rows: np.ndarray) -> Self:
        """The moments of the values that are not wild. A constant feature has no spread and no reach."""
        middle = np.partition(rows, len(rows) // 2, axis=0)[len(rows) // 2].astype(np.float64)
        offsets = rows - middle
        sizes, moved = np.abs(offsets), offsets != 0
        logs = np.log(sizes, where=moved, out=np.zeros(offsets.shape))
        typical = np.exp(logs.sum(0) / np.maximum(moved.sum(0), 1))
        crowded = ((sizes / WILD > typical) & (sizes < sizes.max(0))).mean(0) > MOST_WILD
        typical = np.where(crowded, sizes.max(0), typical)
        tame = sizes / WILD <= typical
        units = np.where(tame, offsets, 0) / typical
        mean, spread, extent = units.mean(0, where=tame), units.std(0, where=tame), np.abs(units).max(0)
        return cls(middle + mean * typical, spread * typical, 2 * extent * typical)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        spread = np.where(self.spread > 0, self.spread, np.inf)
        with np.errstate(over="ignore"):
            scaled, limit = np.clip((rows - self.centre) / spread, -1e100, 1e100), self.reach / spread
        tame = np.clip(scaled, -limit, limit)
        return tame + np.sign(scaled) * np.log1p(np.abs(scaled - tame))
