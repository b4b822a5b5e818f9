"""Fits a method's witness once for each fold, so that every row gets a score from a fit that never saw it."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.core.batch import Shape
from c2st_jax.core.errors import naming
from c2st_jax.core.method import AbstractMethod
from c2st_jax.core.protocols import Classifies, Finding, NamesDifferences, TunesWitness
from c2st_jax.core.sizes import ceil_div
from c2st_jax.data.samples import Samples
from c2st_jax.engine.progress import counting
from c2st_jax.engine.reports import Results
from c2st_jax.explain.columns import normal_evidence
from c2st_jax.inference.choice import label_of
from c2st_jax.inference.fitted import Fitted, Fold, KeptTest, cross_fit
from c2st_jax.inference.run import FAILURE_CAUSES, run_quietly
from c2st_jax.numerics.splits import shuffled_rows

_PROBE_ROWS = 256
_MOST_SHUFFLED_COLUMNS = 32
# The witnesses tell the samples apart if their AUC is this many standard errors above chance.
_CLEAR_DEVIATE = 3.0


class Witnesses(NamedTuple):
    """The witnesses of all the folds. Each is divided by its scale, which its scores of the `probe` rows set."""

    scores: np.ndarray  # Each pooled row's score is from the fold that held it out.
    fits: list[Fitted]
    scales: list[float]
    folds: list[Fold]
    probe: np.ndarray
    findings: list[list[Finding]]

    def score(self, rows: np.ndarray) -> np.ndarray:
        return np.mean([fitted.score(rows) / scale for fitted, scale in zip(self.fits, self.scales, strict=True)], 0)

    def shuffling_evidence(self, samples: Samples, rng: np.random.Generator) -> np.ndarray | None:
        """Return for each column the evidence that the witnesses need it: permutation importance (Breiman, 2001).

        That is None if they tell nothing apart, or if there are many columns.
        """
        rows = samples.pooled
        n, m = len(samples.x), len(samples.y)
        owners, names = pd.factorize(pd.Index(samples.sources, dtype=object, tupleize_cols=False))
        error = np.sqrt((1 / n + 1 / m) / 12)  # This is the standard error of an AUC under the null.
        intact = _auc(self.scores, n)
        if len(names) > _MOST_SHUFFLED_COLUMNS or intact - 0.5 < _CLEAR_DEVIATE * error:
            return None
        scores = np.empty((len(names), len(rows)))
        for fitted, scale, (_, held_out) in zip(self.fits, self.scales, self.folds, strict=True):
            donors = rows[rng.permutation(np.r_[held_out, self.probe])[: len(held_out)]]
            for column in range(len(names)):
                scores[column, held_out] = fitted.score(np.where(owners == column, donors, rows[held_out])) / scale
        falls = np.array([intact - _auc(shuffled, n) for shuffled in scores])
        return normal_evidence(np.maximum(falls, 0) / error)


def fit_witnesses(kept: KeptTest, samples: Samples, folds: int, rng: np.random.Generator, progress: bool) -> Witnesses:
    """Cross-fit the kept test on these samples. Groups and pairs stay whole within the folds."""
    rows, design = samples.pooled, samples.design
    n = len(samples.x)
    x_order, y_order = shuffled_rows(samples.shape, rng)
    orders = [order[:: design.group] // design.group for order in (x_order, y_order - n)]
    folds = min(folds, *(len(order) for order in orders))
    fold_of = np.repeat(np.concatenate(orders) % folds, design.group)
    # Every fold trains on as many rows as the largest leaves, so that all share one compilation.
    x_rows, y_rows = ((len(order) - ceil_div(len(order), folds)) * design.group for order in orders)
    splits = []
    for fold in range(folds):
        rest = np.flatnonzero(fold_of != fold)
        splits.append(Fold(np.r_[rest[rest < n][:x_rows], rest[rest >= n][:y_rows]], np.flatnonzero(fold_of == fold)))
    probe = rng.permutation(len(rows))[:_PROBE_ROWS]
    test = _for_witness(kept.test, Shape(x_rows, y_rows, rows.shape[1], design=design))
    findings: list[list[Finding]] = []

    def fit(training: np.ndarray) -> Fitted:
        part = Samples(rows[training[:x_rows]], rows[training[x_rows:]], design)
        with naming(f"Too few rows are left to fit one of {folds} folds: "):
            results = run_quietly(test, part, int(rng.integers(2**53)), kept.memory_limit)
        if np.isnan(results.pvalue):
            raise RuntimeError(f"{label_of(test)} failed on one of the folds. {FAILURE_CAUSES}")
        fitted = Fitted.of(test, results, part.shape)
        if fitted is None:
            raise ValueError(f'{label_of(test)} has a score, but no model for it. Report one as the detail "model".')
        findings.append(_findings(test, results, samples))
        return fitted

    with counting(splits, progress, desc="explaining", unit="fold") as counted:
        scores, fits = cross_fit(fit, rows, counted)
    witnesses = [fitted for fitted in fits if fitted is not None]
    # Log odds have a scale of their own, and other witnesses are put in standard deviations.
    spreads = [1.0 if isinstance(test, Classifies) else float(own.score(rows[probe]).std()) for own in witnesses]
    scales = [spread or 1.0 for spread in spreads]
    return Witnesses(scores / np.array(scales)[fold_of], witnesses, scales, splits, probe, findings)


def findings_on_all_rows(kept: KeptTest) -> list[Finding]:
    test = _for_witness(kept.test, kept.samples.shape)
    return _findings(kept.test, run_quietly(test, kept.samples, kept.seed, kept.memory_limit), kept.samples)


def _for_witness(test: AbstractMethod, shape: Shape) -> AbstractMethod:
    """Return the test as it is set to spend its rows on the witness, unless they are too few for that."""
    if isinstance(test, TunesWitness):
        with contextlib.suppress(ValueError):
            tuned = test.for_witness(shape)
            tuned.validate(shape)
            return tuned
    return test


def _findings(test: AbstractMethod, results: Results, samples: Samples) -> list[Finding]:
    if not isinstance(test, NamesDifferences):
        return []
    return test.findings(results.details | {"model": results.model}, samples.features)


def kinds_of_difference(findings: Sequence[list[Finding]]) -> pd.DataFrame | None:
    """Return each kind's mean share of the evidence over the fits, and the place that holds most of it."""
    table = pd.DataFrame([finding for of_fit in findings for finding in of_fit], columns=Finding._fields)
    if table.empty:
        return None
    shares = table.groupby(["kind", "where"], sort=False).share.sum().sort_values(ascending=False, kind="stable")
    kinds = shares.reset_index().groupby("kind", sort=False).agg(share=("share", "sum"), where=("where", "first"))
    kinds = kinds.assign(share=kinds.share / len(findings)).reset_index()
    return kinds.sort_values("share", ascending=False, kind="stable", ignore_index=True)


def _auc(scores: np.ndarray, n: int) -> float:
    """Return the chance that a row of y scores above a row of x, with ties counted half."""
    x_scores, y_scores = np.sort(scores[:n]), scores[n:]
    below = x_scores.searchsorted(y_scores, "left") + x_scores.searchsorted(y_scores, "right")
    return float(below.mean() / (2 * n))
