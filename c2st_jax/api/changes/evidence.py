"""The evidence in counts and in normal deviates."""

import numpy as np
from scipy.special import log_ndtr, xlogy


def of_deviate(z: np.ndarray) -> np.ndarray:
    return -log_ndtr(-np.abs(z)) - np.log(2)


def of_shares(in_x: np.ndarray, in_y: np.ndarray, n: int, m: int) -> np.ndarray:
    """For sets that hold so many of the n and of the m rows. This is Chernoff's bound, which rare sets cannot fool."""
    return _log_ratio(in_x, in_y, n, m) + _log_ratio(n - in_x, m - in_y, n, m)


def of_cells(counts: np.ndarray, repeats: float) -> float:
    """For (2, cells) counts that part the rows. What chance gives grows with the rows that are worth one."""
    in_x, in_y = counts
    freedom = repeats * (np.count_nonzero(in_x + in_y) - 1)
    total = 2 * _log_ratio(in_x, in_y, in_x.sum(), in_y.sum()).sum()
    return float(of_squares(total, float(freedom))) if freedom > 0 else 0


def of_squares(total: np.ndarray, freedom: np.ndarray | float) -> np.ndarray:
    """Chernoff's bound for a chi-square."""
    ratio = np.maximum(total / freedom, 1)
    return freedom * (ratio - 1 - np.log(ratio)) / 2


def _log_ratio(in_x: np.ndarray, in_y: np.ndarray, n: int, m: int) -> np.ndarray:
    both = in_x + in_y
    return xlogy(in_x, in_x / n) + xlogy(in_y, in_y / m) - xlogy(both, both / (n + m))
