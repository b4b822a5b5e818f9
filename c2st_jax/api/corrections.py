"""Corrections for making many tests."""

import math

import numpy as np

# The most that are run without being asked for.
MOST_ADDED_PERMUTATIONS = 199_999


def adjust(pvalues: np.ndarray, correction: str) -> np.ndarray:
    """By "holm" or "bh"."""
    if correction == "bh":
        from scipy.stats import false_discovery_control  # slow to import

        return false_discovery_control(pvalues)
    order, adjusted = np.argsort(pvalues), np.empty_like(pvalues)
    adjusted[order] = np.maximum.accumulate(pvalues[order] * np.arange(len(pvalues), 0, -1))
    return np.minimum(adjusted, 1)


def permutations_for(level: float) -> int:
    """999, or as many more thousands as put the smallest p-value at half the level."""
    return 1000 * math.ceil(0.002 / level - 1e-9) - 1
