"""Two-sample tests of real rows against generated ones."""

from collections.abc import Sequence

import numpy as np

from c2st_jax.core import AbstractMethod
from c2st_jax.core.schemes import PAIRS
from c2st_jax.engine.execution import Execution, Pairs
from c2st_jax.methods import Fused, KnnC2ST, LinearMMD, NeuralC2ST

# Only their statistics are used. The rows are of unit size, and both directions are judged on that one scale.
JUDGES: dict[str, AbstractMethod] = {
    "knn": KnnC2ST(standardize=False),
    "nn": NeuralC2ST(standardize=False),
    "mmd": LinearMMD(train_fraction=0.5, null="asymptotic"),
}
_CHECK, _CHECKED_ROWS = Fused(permutations=199), 1000


def fit_pvalues(cases: Sequence[tuple[np.ndarray, np.ndarray]], seed: int, execution: Execution) -> list[np.ndarray]:
    """Each case has stacks of real and of generated rows. Row i of both has one cause, so the test is paired."""
    stacks = [Pairs(_CHECK, real[:, :_CHECKED_ROWS], fake[:, :_CHECKED_ROWS], scheme=PAIRS) for real, fake in cases]
    return [results.pvalue for results in execution.test_pairs(stacks, seed)]


def with_effects(real: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """(..., n, 2) rows of a cause and its effect, with other effects."""
    return np.stack([real[..., 0], effects], axis=-1)
