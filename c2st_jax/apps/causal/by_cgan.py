"""Scores both directions of one pair with an ensemble of conditional GANs, as Lopez-Paz and Oquab do."""

import contextlib
import dataclasses
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

from c2st_jax.apps.causal import judges
from c2st_jax.apps.causal.cgan import CPU_WIDTH, ConditionalGAN
from c2st_jax.apps.causal.checkpoint import StoredDraws
from c2st_jax.apps.causal.rows import Standardised, subsample, without_outliers
from c2st_jax.apps.causal.scores import FIT_LEVEL, SHOWN_ROWS, Scores
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.seeds import Stream
from c2st_jax.engine.execution import Execution, Pairs
from c2st_jax.engine.reports import Report

_ROWS_BEFORE_OUTLIERS = 5263  # leaves the authors' 5,000
# The spread of this many of the best GANs sets the interval. A smaller ensemble trains spares for it.
_FINALISTS = 4


def score_pair(
    rows: np.ndarray, judge: str, ensemble: int, seed: int, execution: Execution, checkpoint: Path | None
) -> Scores:
    """`rows` is (n, 2)."""
    chosen = subsample(rows, _ROWS_BEFORE_OUTLIERS, Stream.CAUSAL_ROWS.generator(seed))
    rows = without_outliers(chosen)
    data, members = Standardised.by_moments(rows), max(ensemble, _FINALISTS)
    # Trial 2i is member i of x->y and trial 2i + 1 that of y->x, so a larger ensemble extends a smaller one.
    real = np.tile(np.array([data.rows, data.rows[:, ::-1]], np.float32), (members, 1, 1))
    generated = judges.with_effects(real, _draws(real, seed, execution, checkpoint))
    found = execution.test_pairs([Pairs(judges.JUDGES[judge], real, generated)], seed)[0].statistic
    # Rounded, so that equal counts of right answers tie.
    distances = (np.abs(found) if judge == "mmd" else np.abs(found - 0.5).round(6)).reshape(members, 2).T
    winners = distances[:, :ensemble].argsort(1, kind="stable")[:, 0]
    best, trials = distances[[0, 1], winners], 2 * winners + [0, 1]
    margin = stdtrit(2 * _FINALISTS - 2, 0.975) * np.sort(distances)[:, :_FINALISTS].var(1, ddof=1).sum() ** 0.5
    unrelated = judges.with_effects(real[:1], np.roll(real[:1, :, 1], 1, axis=1))
    (pvalues,) = judges.fit_pvalues([(real[[0, 1, 0]], np.r_[generated[trials], unrelated])], seed, execution)
    scores = Scores(
        best,
        interval=(float(best[1] - best[0] - margin), float(best[1] - best[0] + margin)),
        fit_pvalues=pvalues[:2],
        rows=rows[:SHOWN_ROWS],
        generated=data.restored(generated[trials, :SHOWN_ROWS, 1]),
        used=len(rows),
        outliers=len(chosen) - len(rows),
        seems_independent=bool(pvalues[2] > FIT_LEVEL),
        members=distances[:, :ensemble],
    )
    # Without dependence, the distances differ only in how well each variable's own shape is generated.
    return scores.undecided() if scores.seems_independent else scores


def _draws(real: np.ndarray, seed: int, execution: Execution, checkpoint: Path | None) -> np.ndarray:
    """(trials, n): the effects that a GAN generates after training on each real[i]."""
    gan, effects = ConditionalGAN(), np.empty(real.shape[:2], np.float32)
    # Small chunks keep every core busy on one pair, and lose little to an interruption.
    execution = dataclasses.replace(execution, chunk_size=CPU_WIDTH if on_cpu() else None)
    job = execution.pairs_job([gan], real, real[:, :0], seed, 1, Report())
    job.first_lanes = np.zeros(1, int)  # so that a resumed run repeats exactly
    stored = checkpoint and StoredDraws(checkpoint, real[0], seed, gan.revision)
    for trials, draws in stored.read() if stored else ():
        wanted = trials < len(real)
        effects[trials[wanted]], job.todo[trials[wanted]] = draws[wanted], False
    with contextlib.closing(execution.run([job] if job.todo.any() else [])) as chunks:
        for _, cells, draws in chunks:
            effects[cells.trials] = draws[:, : real.shape[1]]
            if stored:
                stored.add(cells.trials, effects[cells.trials])
    return effects
