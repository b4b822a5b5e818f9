"""Confidence intervals for proportions."""

import numpy as np
from scipy.special import betaincinv, ndtri


def clopper_pearson(
    successes: np.ndarray, trials: np.ndarray, confidence: float = 0.95
) -> tuple[np.ndarray, np.ndarray]:
    tail, failures = (1 - confidence) / 2, trials - successes
    low = np.where(successes > 0, betaincinv(np.maximum(successes, 1), failures + 1, tail), 0.0)
    high = np.where(failures > 0, betaincinv(successes + 1, np.maximum(failures, 1), 1 - tail), 1.0)
    return low, high


def paired_difference_interval(
    only_first: np.ndarray, only_second: np.ndarray, pairs: np.ndarray, confidence: float = 0.95
) -> tuple[np.ndarray, np.ndarray]:
    """Bonett and Price's interval for a difference of paired proportions, from the pairs that disagree.

    It is Wald's with one more pair of each disagreeing kind, so it keeps its width when none disagree.
    """
    first, second = (only_first + 1) / (pairs + 2), (only_second + 1) / (pairs + 2)
    half = ndtri((1 + confidence) / 2) * np.sqrt((first + second - (first - second) ** 2) / (pairs + 2))
    return np.maximum(first - second - half, -1), np.minimum(first - second + half, 1)


def balanced_accuracy_interval(
    recalls: np.ndarray, counts: np.ndarray, confidence: float = 0.95
) -> tuple[float, float]:
    """Newcombe's interval: each class's Wilson interval, with the distances added in quadrature."""
    z = ndtri((1 + confidence) / 2)
    centre = (recalls + z**2 / (2 * counts)) / (1 + z**2 / counts)
    half = z * np.sqrt(recalls * (1 - recalls) / counts + z**2 / (4 * counts**2)) / (1 + z**2 / counts)
    below, above = (np.linalg.norm(gap) / 2 for gap in (recalls - centre + half, centre + half - recalls))
    return float(max(recalls.mean() - below, 0)), float(min(recalls.mean() + above, 1))
