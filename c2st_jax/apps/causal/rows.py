"""The rows of one pair, as each generator takes them."""

from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.distance import cdist

_OUTLIER_SHARE, _ANCHORS = 0.05, 20
_NORMAL_MIDDLE_80 = 2.563
_WILDEST = 1e6


class Standardised(NamedTuple):
    """(n, 2) rows, and each column's origin and unit."""

    rows: np.ndarray
    origin: np.ndarray
    unit: np.ndarray

    @classmethod
    def by_moments(cls, rows: np.ndarray) -> Self:
        size = np.abs(rows).max(0)  # dividing by it first keeps the squares in range
        scaled = rows / size
        return cls((scaled - scaled.mean(0)) / scaled.std(0), scaled.mean(0) * size, scaled.std(0) * size)

    @classmethod
    def by_quantiles(cls, rows: np.ndarray) -> Self:
        low, middle, high = np.quantile(rows, [0.1, 0.5, 0.9], axis=0)
        unit = (high - low) / _NORMAL_MIDDLE_80
        return cls(np.clip((rows - middle) / unit, -_WILDEST, _WILDEST), middle, unit)

    def restored(self, effects: np.ndarray) -> np.ndarray:
        """Values of the second column and of the first, (2, n), in their own units."""
        return effects * self.unit[::-1, None] + self.origin[::-1, None]


def is_in_order(rows: np.ndarray) -> bool:
    """Puts two columns in an order that ignores their units. Working in it makes a swap of x and y exact."""
    ranks = (np.unique(column, return_inverse=True)[1].tolist() for column in rows.T)
    first, second = zip(ranks, Standardised.by_moments(rows).rows.T.tolist(), strict=True)
    return first <= second


def subsample(rows: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """In random order. A variable that nearly always has one value keeps a row with another."""
    rows = rng.permutation(rows)
    differing = (rows != rows[0]).argmax(0)
    return rows[np.union1d(np.arange(min(len(rows), most)), differing)[-most:]]


def without_outliers(rows: np.ndarray) -> np.ndarray:
    """Drops the shuffled rows that are furthest from the first few, as the authors do."""
    standard = Standardised.by_moments(rows).rows
    nearest_first = np.argsort(cdist(standard, standard[:_ANCHORS]).min(1).round(9), kind="stable")
    return _unless_constant(rows[np.sort(nearest_first[: len(rows) - int(_OUTLIER_SHARE * len(rows))])], rows)


def without_wild_rows(rows: np.ndarray) -> np.ndarray:
    """Drops values far beyond the rest, such as codes for missing. Each would widen the interval as if it were many."""
    low, high = np.quantile(rows / 4, [0.02, 0.98], axis=0)
    is_tame = (np.abs(rows / 4 - (low + high) / 2) <= 2 * (high - low)) | (low == high)
    return _unless_constant(rows[is_tame.all(1)], rows)


def _unless_constant(kept: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return kept if (kept != kept[0]).any(0).all() else rows
