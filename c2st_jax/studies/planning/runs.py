"""The simulations behind one plan."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.core.seeds import Stream
from c2st_jax.studies.grid import expand
from c2st_jax.studies.power import power
from c2st_jax.studies.study import Study

BOOTSTRAPS = 1000


class Answer(NamedTuple):
    """`n` is None when the target is out of reach, and `reason` then says why."""

    n: int | None
    interval: tuple[float, float]
    extrapolated: bool = False
    reason: str = ""


def out_of_reach(reason: str, above: float) -> Answer:
    return Answer(None, (above, math.inf), reason=reason)


def with_interval(n: float, bootstrapped: np.ndarray, least: int, extrapolated: bool = False) -> Answer:
    low, high = np.quantile(bootstrapped, [0.025, 0.975], method="nearest")
    size = max(math.ceil(n), least)
    ends = min(max(np.floor(low), least), size), max(np.ceil(high), size)
    return Answer(size, (int(ends[0]), int(ends[1]) if np.isfinite(ends[1]) else math.inf), extrapolated)


@dataclasses.dataclass
class Runs:
    """One method on one problem, at the sizes asked for so far. `options` go to `power`."""

    problem: Any
    method: dict[str, Any]
    target: float
    alpha: float
    ratio: float
    trials: int
    seed: int
    options: dict[str, Any]
    studies: dict[int, Study] = dataclasses.field(default_factory=dict)

    def m(self, n: int) -> int:
        return max(math.ceil(n * self.ratio - 1e-9), 1)

    def study(self, problem: Any, n: int, trials: int, **options: Any) -> Study:
        shared: dict[str, Any] = {"alpha": self.alpha, "rng": self.seed, "progress": False} | self.options
        return power(problem, self.method, n=n, m=self.m(n), trials=trials, **shared, **options)

    def pvalues(self, n: int, trials: int | None = None) -> np.ndarray:
        """At least that many trials at n, or all of them."""
        trials = min(trials or self.trials, self.trials)
        if n not in self.studies or self.studies[n].pvalues.shape[1] < trials:
            self.studies[n] = self.study(self.problem, n, trials)
        pvalues = self.studies[n].pvalues[0]
        if self.floor(n) > self.alpha:
            raise ValueError(
                f"The method's smallest p-value is {self.floor(n):.3g}, so no size reaches alpha = {self.alpha:g}. "
                f"Give it permutations={round(10 / self.alpha) - 1} or more."
            )
        if np.isnan(pvalues).mean() > 0.5:
            raise ValueError(f"Most trials failed at n = {n}, so there is no power to plan for. See the warning.")
        return pvalues

    def floor(self, n: int) -> float:
        """The smallest p-value that the permutations allow at a size that has run, or 0 without them."""
        resamples = int(self.studies[n]._resamples[0])
        return 1 / (resamples + 1) if resamples else 0

    def row(self, n: int, trials: int | None = None) -> Any:
        self.pvalues(n, trials)
        return self.studies[n].table.iloc[0]

    def fewest_rows(self, most: int) -> int:
        """The smallest n that the method accepts. If it accepts none up to `most`, its own error is raised."""
        n = min(4, most)
        while True:
            try:
                expand(self.problem, self.method, [(n, self.m(n))], {})
                return n
            except ValueError:
                if n == most:
                    raise
                n = min(math.ceil(1.1 * n), most)

    def bootstrap_trials(self) -> np.ndarray:
        """(resamples, trials), the observed trials first. Whole trials are drawn, as the sizes share their keys."""
        drawn = Stream.BOOTSTRAP.generator(self.seed).integers(self.trials, size=(BOOTSTRAPS, self.trials))
        return np.concatenate([np.arange(self.trials)[None], drawn])

    def table(self) -> pd.DataFrame:
        return pd.concat([self.studies[n].table for n in sorted(self.studies)], ignore_index=True)
