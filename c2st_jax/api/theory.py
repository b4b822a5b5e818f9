"""The power of a classifier test in closed form."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri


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
        power = ndtr((effect * np.sqrt(n_test) + ndtri(alpha) / 2) / np.sqrt(0.25 - effect**2))
    return power if power.ndim else float(power)
