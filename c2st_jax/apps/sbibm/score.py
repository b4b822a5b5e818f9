"""The C2ST score of simulation-based inference."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from c2st_jax.api.notices import warn
from c2st_jax.apps.sbibm.folds import fold_accuracies
from c2st_jax.core.rules import NONE, at_least
from c2st_jax.core.seeds import as_seed, trial_keys
from c2st_jax.data.samples import as_samples
from c2st_jax.engine.programs import Program, as_key
from c2st_jax.engine.resources import core_count, local_devices


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CrossValidatedAccuracy:
    """The mean accuracy over folds, also as `float(result)`. The folds are dependent, so there is no p-value."""

    accuracy: float
    fold_accuracies: np.ndarray
    seed: int

    def __float__(self) -> float:
        return self.accuracy

    def __repr__(self) -> str:
        folds = self.fold_accuracies
        return (
            f"C2ST score {self.accuracy:.3f} over {len(folds)} folds ({folds.min():.3f} to {folds.max():.3f}). "
            "The folds share training rows, so this has no p-value; c2st() gives one."
        )


def sbibm_c2st(
    x: Any, y: Any, *, folds: int = 5, rng: Any = None, nan_policy: str = "raise", workers: int | None = None
) -> CrossValidatedAccuracy:
    """The C2ST score as sbibm computes it (Lueckmann et al., 2021), with x the reference sample.

    Both samples are standardised by x. A network of two ReLU layers of 10 d units is trained as
    scikit-learn's MLPClassifier would be, and the score is its mean accuracy over shuffled folds.
    """
    at_least(2).check("folds", folds)
    (at_least(1) | NONE).check("workers", workers)
    seed, samples = as_seed(rng), as_samples(x, y, nan_policy=nan_policy)
    n, m = len(samples.x), len(samples.y)
    if min(n, m) < folds:
        raise ValueError(f"x and y need at least {folds} rows each for {folds} folds; they have {n} and {m}.")
    if not math.isclose(n, m, rel_tol=0.05):
        chance = max(n, m) / (n + m)
        warn(f"With {n} and {m} rows, equal distributions score {chance:.2f}, not 0.5. Use equal sizes, or c2st().")
    rows = np.concatenate([samples.x, samples.y], dtype=np.float64)
    rows -= rows[0].copy()  # a constant column becomes exactly zero
    spread = rows[:n].std(0, ddof=1)
    rows = ((rows - rows[:n].mean(0)) / np.where(spread > 0, spread, 1)).astype(np.float32)
    accuracies = _run_folds(trial_keys(seed, np.zeros(1))[1][0], rows, n, folds, workers)
    return CrossValidatedAccuracy(accuracy=float(accuracies.mean()), fold_accuracies=accuracies, seed=seed)


def _run_folds(key: np.ndarray, rows: np.ndarray, n: int, folds: int, workers: int | None) -> np.ndarray:
    """An accelerator trains all the folds in one vmap. A CPU gives each a thread, as they stop at different times."""
    device = local_devices()[0]
    batches = np.arange(folds, dtype=np.int32).reshape((-1, 1) if device.platform == "cpu" else (1, -1))
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (key, rows, batches[0])]

    def run(key: Any, rows: Any, numbers: Any) -> Any:
        return fold_accuracies(as_key(key), rows, n, folds, numbers)

    program = Program(run, shapes, device, key=("sbibm", n, folds))
    with ThreadPoolExecutor(workers or core_count()) as pool:
        return np.concatenate(list(pool.map(lambda numbers: np.asarray(program(key, rows, numbers), float), batches)))
