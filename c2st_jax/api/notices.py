"""Warnings that more than one function gives."""

import sys
import warnings
from types import FrameType

import numpy as np

from c2st_jax.data.dependence import dependence_warnings

FAILURE_CAUSES = "Training may have diverged (lower learning_rate), or the data may hold NaN or overflow float32."


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first line outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("c2st_jax."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_of_few_permutations(label: str, permutations: int, alpha: float = 0.05) -> None:
    if permutations and 1 / (permutations + 1) > alpha:
        warn(
            f"With {permutations} permutations the smallest p-value of {label} is 1/{permutations + 1}, so it can "
            f"never reject at {alpha}. Use permutations={max(999, round(10 / alpha) - 1)} or more."
        )


def warn_of_dependence(x: np.ndarray, y: np.ndarray) -> None:
    if np.isfinite(x).all() and np.isfinite(y).all():
        for message in dependence_warnings(np.asarray(x, np.float64), np.asarray(y, np.float64)):
            warn(message)
