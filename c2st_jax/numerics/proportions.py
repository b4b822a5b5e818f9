"""Confidence intervals for proportions such as rejection rates and accuracies, and the power of a test of one."""

from __future__ import annotations

from statistics import NormalDist

import numpy as np
import scipy
from numpy.typing import ArrayLike


def clopper_pearson(
    successes: np.ndarray, trials: np.ndarray, confidence: float = 0.95
) -> tuple[np.ndarray, np.ndarray]:
    """Return the exact binomial interval of Clopper and Pearson (1934), whose ends are quantiles of beta laws."""
    tail = (1 - confidence) / 2
    failures = trials - successes
    low = np.where(successes > 0, scipy.special.betaincinv(np.maximum(successes, 1), failures + 1, tail), 0.0)
    high = np.where(failures > 0, scipy.special.betaincinv(successes + 1, np.maximum(failures, 1), 1 - tail), 1.0)
    return low, high


def paired_difference_interval(
    only_first: np.ndarray, only_second: np.ndarray, pairs: np.ndarray, confidence: float = 0.95
) -> tuple[np.ndarray, np.ndarray]:
    """Return Bonett and Price's (2012) interval for a difference of paired proportions, from pairs that disagree."""
    # It is Wald's with one more pair of each disagreeing kind, so it keeps its width when none disagree.
    first, second = (only_first + 1) / (pairs + 2), (only_second + 1) / (pairs + 2)
    half_width = NormalDist().inv_cdf((1 + confidence) / 2) * np.sqrt(
        (first + second - (first - second) ** 2) / (pairs + 2)
    )
    return np.maximum(first - second - half_width, -1), np.minimum(first - second + half_width, 1)


def balanced_accuracy_interval(
    recalls: np.ndarray, counts: np.ndarray, confidence: float = 0.95
) -> tuple[float, float]:
    """Bound the mean of two recalls by adding their Wilson (1927) intervals in quadrature, as in Newcombe (1998)."""
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre = (recalls + z**2 / (2 * counts)) / (1 + z**2 / counts)
    half_width = z * np.sqrt(recalls * (1 - recalls) / counts + z**2 / (4 * counts**2)) / (1 + z**2 / counts)
    below = np.linalg.norm(recalls - centre + half_width) / 2
    above = np.linalg.norm(centre + half_width - recalls) / 2
    return float(max(recalls.mean() - below, 0)), float(min(recalls.mean() + above, 1))


def c2st_power(effect: ArrayLike, n_test: ArrayLike, alpha: ArrayLike = 0.05) -> float | np.ndarray:
    """The power of a classifier test whose classifier has accuracy 1/2 + `effect`, by the normal approximation.

    With Phi the standard normal distribution function, it is

        Phi((effect sqrt(n_test) - Phi^-1(1 - alpha) / 2) / sqrt(1/4 - effect^2)).

    Args:
        effect: the classifier's true accuracy less 1/2, from 0 to 0.5.
        n_test: the held-out rows of both samples together.
        alpha: the level.

    Returns:
        The chance of rejecting. Arrays broadcast, and scalars give a float.

    Examples:
        >>> import c2st_jax as cj
        >>> round(cj.c2st_power(effect=0.05, n_test=400), 3)
        0.639

    References:
        Lopez-Paz and Oquab, Revisiting Classifier Two-Sample Tests, 2017, Theorem 1.
    """
    effect, n_test, alpha = (np.asarray(value, np.float64) for value in (effect, n_test, alpha))
    if not ((effect >= 0) & (effect <= 0.5)).all():
        raise ValueError(f"effect is the accuracy minus 1/2, so it must be from 0 to 0.5; got {effect}.")
    if not (np.isfinite(n_test) & (n_test >= 1)).all():
        raise ValueError(f"n_test must be at least 1; got {n_test}.")
    if not ((alpha > 0) & (alpha < 1)).all():
        raise ValueError(f"alpha must be between 0 and 1; got {alpha}.")
    with np.errstate(divide="ignore"):
        power = scipy.special.ndtr(
            (effect * np.sqrt(n_test) + scipy.special.ndtri(alpha) / 2) / np.sqrt(0.25 - effect**2)
        )
    return power if power.ndim else float(power)
