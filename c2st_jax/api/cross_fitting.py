"""Scores every row, and weighs every feature, with witnesses that never saw the rows they judge."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.api.notices import FAILURE_CAUSES
from c2st_jax.api.runners import Runner, Witness
from c2st_jax.core import Shape
from c2st_jax.core.errors import Message, message_of
from c2st_jax.core.seeds import Stream
from c2st_jax.core.sizes import ceil_div
from c2st_jax.data.samples import Samples

# Shuffling one feature at a time scores about this many rows a fold, but at least this many a feature.
_SHUFFLED_ROWS, _FEWEST_ROWS = 40_000, 200


class CrossFit(NamedTuple):
    """A score for each pooled row, an importance for each of the user's columns, and each fold's witness."""

    scores: np.ndarray
    importances: pd.Series
    witnesses: list[tuple[Witness, float]]

    def witness(self, rows: np.ndarray) -> np.ndarray:
        return np.mean([witness(rows) / scale for witness, scale in self.witnesses], axis=0)


def cross_fit(runner: Runner, samples: Samples, folds: int, seed: int) -> CrossFit:
    rng, group = Stream.FOLDS.generator(seed), samples.group
    rows, n = np.concatenate([samples.x, samples.y]), len(samples.x)
    is_y = np.arange(len(rows)) >= n
    units = [len(side) // group for side in (samples.x, samples.y)]
    folds = min(folds, *units)
    fold_of = np.repeat(np.concatenate([rng.permutation(count) % folds for count in units]), group)
    # Every fold trains on as many rows as the largest leaves, so that all share one compilation.
    sizes = [(count - ceil_div(count, folds)) * group for count in units]
    runner = runner.for_explaining(Shape(sizes[0], sizes[1], rows.shape[1], group))
    columns, names = pd.factorize(pd.Index(samples.sources, dtype=object, tupleize_cols=False))
    scores, importances, witnesses = np.empty(len(rows)), np.zeros(len(names)), []
    judged = min(max(_SHUFFLED_ROWS // len(names), _FEWEST_ROWS), 4000)
    for fold in range(folds):
        x, y = (rows[(fold_of != fold) & (is_y == side)][:size] for side, size in enumerate(sizes))
        try:
            fit = runner.run(x, y, group, int(rng.integers(2**53)))
        except ValueError as error:
            raise ValueError(
                Message(f"Too few rows are left to fit one of {folds} folds: ", message_of(error))
            ) from error
        if fit.witness is None or np.isnan(fit.results.pvalue):
            raise RuntimeError(f"{runner.label} failed on one of the folds. {FAILURE_CAUSES}")
        everywhere = fit.witness(rows)
        # Log odds have a scale of their own; other witnesses are put in standard deviations.
        scale = 1.0 if runner.gives_log_odds else float(everywhere.std()) or 1.0
        witnesses.append((fit.witness, scale))
        scores[fold_of == fold] = everywhere[fold_of == fold] / scale
        held_out = [
            rng.permutation(np.flatnonzero((fold_of == fold) & (is_y == side)))[
                : min(count // folds * group, judged // 2)
            ]
            for side, count in enumerate(units)
        ]
        importances += _auc_drops(fit.witness, rows[np.concatenate(held_out)], len(held_out[0]), columns, rng) / folds
    return CrossFit(scores, pd.Series(importances, names), witnesses)


def _auc_drops(witness: Witness, rows: np.ndarray, n: int, columns: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """How much worse the witness separates these rows when one of the user's columns is shuffled among them."""
    count = columns.max() + 1
    repeats = int(np.clip(_SHUFFLED_ROWS // (count * len(rows)), 1, 8))
    intact, shuffled, drops = _auc(witness(rows), n), rows.copy(), np.zeros(count)
    for _ in range(repeats):
        donors = rows[rng.permutation(len(rows))]
        for column in range(count):
            encoded = columns == column
            shuffled[:, encoded] = donors[:, encoded]
            drops[column] += intact - _auc(witness(shuffled), n)
            shuffled[:, encoded] = rows[:, encoded]
    return drops / repeats


def _auc(scores: np.ndarray, n: int) -> float:
    """The chance that a row of y scores above a row of x, with ties counted half."""
    x_scores, y_scores = np.sort(scores[:n]), scores[n:]
    below = x_scores.searchsorted(y_scores, "left") + x_scores.searchsorted(y_scores, "right")
    return float(below.mean() / (2 * n))
