"""The statistics of one model's samples."""

from typing import NamedTuple

import numpy as np

from c2st_jax.apps.ranking.classifiers import Classifier, Judge
from c2st_jax.apps.ranking.mmd import Discrepancy, Reference
from c2st_jax.apps.ranking.scaling import Scaling
from c2st_jax.core.alignment import coarsest_float, rounded_to
from c2st_jax.engine.execution import run_one
from c2st_jax.methods import QuadraticMMD

STATISTICS = "mmd", "knn", "nn", "trees"
TITLES = {"mmd": "MMD", "knn": "C2ST-KNN", "nn": "C2ST-NN", "trees": "C2ST-trees", "classifier": "own classifier"}


class Scores(NamedTuple):
    mmd: Discrepancy
    judges: dict[str, Judge]
    pvalue: float

    @property
    def statistics(self) -> dict[str, Discrepancy | Judge]:
        return {"mmd": self.mmd, **self.judges}

    @property
    def best_judge(self) -> str | None:
        """The most accurate classifier of those that could be trained."""
        trained = (name for name, judge in self.judges.items() if judge.ok)
        return max(trained, key=lambda name: self.judges[name].estimate, default=None)

    def as_row(self) -> dict[str, float]:
        row: dict[str, float] = {}
        for name, found in self.statistics.items():
            row |= {name: found.estimate, f"{name}_low": found.interval[0], f"{name}_high": found.interval[1]}
        return row | {"pvalue": self.pvalue}


class Scorer:
    """Scores samples against the same real rows, with the same kernel, split and starting weights."""

    def __init__(
        self, real: np.ndarray, scaling: Scaling, bandwidth: float, classifiers: dict[str, Classifier], seed: int
    ) -> None:
        self._real, self._scaling, self._classifiers, self._seed = real, scaling, classifiers, seed
        self._reference = Reference(scaling(real), bandwidth)
        self._kernel_test = QuadraticMMD(bandwidth=bandwidth, max_rows=None)

    def pair(self, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The real rows and these, scaled. Trees would tell 0.1 in float32 from 0.1 in float64."""
        kind = coarsest_float([self._real.dtype, sample.dtype])
        return self._scaling(rounded_to(self._real, kind)), self._scaling(rounded_to(sample, kind))

    def __call__(self, sample: np.ndarray) -> Scores:
        real, sample = self.pair(sample)
        judges = {name: Judge(method, real, sample, self._seed) for name, method in self._classifiers.items()}
        pvalues = [float(run_one(self._kernel_test, real, sample, self._seed).pvalue)]
        pvalues += [judge.pvalue for judge in judges.values()]
        return Scores(self._reference.discrepancy(sample), judges, min(len(pvalues) * float(np.nanmin(pvalues)), 1.0))
