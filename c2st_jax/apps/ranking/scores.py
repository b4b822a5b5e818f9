"""The three statistics of a sample, and which of two samples they favour."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.apps.ranking import classifiers, mmd
from c2st_jax.engine.execution import run_one
from c2st_jax.methods import KnnC2ST, NeuralC2ST, QuadraticMMD

STATISTICS = "mmd", "knn", "nn"
COLUMNS = [*(f"{name}{end}" for name in STATISTICS for end in ("", "_low", "_high")), "pvalue"]


class Scores(NamedTuple):
    mmd: mmd.Discrepancy
    knn: classifiers.Judge
    nn: classifiers.Judge
    pvalue: float

    def as_row(self) -> dict[str, float]:
        values = [value for found in (self.mmd, self.knn, self.nn) for value in (found.estimate, *found.interval)]
        return dict(zip(COLUMNS, [*values, self.pvalue], strict=True))


class Scorer:
    """Scores samples against the same real rows, with the same kernel, split and starting weights."""

    def __init__(self, real: np.ndarray, bandwidth: float, seed: int) -> None:
        self._real, self._seed = real, seed
        self._reference = mmd.Reference(real, bandwidth)
        self._kernel_test = QuadraticMMD(bandwidth=bandwidth, max_rows=None)

    def __call__(self, sample: np.ndarray) -> Scores:
        knn, nn = (classifiers.Judge(method, self._real, sample, self._seed) for method in (KnnC2ST(), NeuralC2ST()))
        by_kernel = float(run_one(self._kernel_test, self._real, sample, self._seed).pvalue)
        pvalue = min(len(STATISTICS) * float(np.nanmin([by_kernel, knn.pvalue, nn.pvalue])), 1.0)
        return Scores(self._reference.discrepancy(sample), knn, nn, pvalue)


def compare(scores: dict[Any, Scores], by: tuple[str, ...], alpha: float) -> pd.DataFrame:
    """The pairs that can be told apart, each by the first statistic of `by` that does so.

    Bonferroni's correction runs over all pairs and all of `by`.
    """
    pairs = list(itertools.combinations(scores, 2))
    tests, decided = len(pairs) * len(by), []
    for pair in pairs:
        for statistic in by:
            a, b = (getattr(scores[model], statistic) for model in pair)
            if np.isnan(a.estimate - b.estimate):
                continue
            if statistic == "mmd":
                pvalue = tests * mmd.difference_pvalue(a, b)
            else:
                pvalue = tests * classifiers.difference_pvalue(a, b, alpha / tests)
            if pvalue <= alpha:
                better, worse = pair if a.estimate < b.estimate else pair[::-1]
                decided.append((better, worse, statistic, abs(a.estimate - b.estimate), pvalue))
                break
    return pd.DataFrame(decided, columns=["better", "worse", "statistic", "difference", "pvalue"])
