"""The power of one method along one quantity, simulated on demand for `sample_size` and `detectable_effect`."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import numpy as np
import pandas as pd
import scipy

from c2st_jax.core.fields import FRACTION, LEVEL, at_least
from c2st_jax.core.limits import MOST_CELLS, check_room
from c2st_jax.core.method import Method
from c2st_jax.core.problem import Problem
from c2st_jax.core.random import Stream
from c2st_jax.inference.run import too_few_permutations
from c2st_jax.studies.study import Study

Point = TypeVar("Point", int, float)

_BOOTSTRAPS = 1000
_SCOUTING_TRIALS = 48


def check_target(power: float, alpha: float, trials: int) -> None:
    """Raise ValueError unless so many trials can measure this power at this level."""
    FRACTION.check("power", power)
    LEVEL.check("alpha", alpha)
    at_least(20, MOST_CELLS).check("trials", trials)
    check_room("Resampling these trials", 32 * _BOOTSTRAPS * trials, "Use fewer trials.")
    if power <= alpha:
        raise ValueError(f"power must be above alpha, which a test reaches by chance; got {power} and {alpha}.")
    rarer = min(power, 1 - power)
    if trials * rarer < 4 - 1e-9:
        raise ValueError(f"{trials} trials cannot measure a power of {power}. Use trials={round(10 / rarer)}.")


@dataclasses.dataclass
class PowerCurve(abc.ABC, Generic[Point]):
    """The power of one labelled method at the points tried so far. `simulate` is `power`, with the search's options."""

    problem: Problem
    method: Mapping[str, Method]
    target: float
    alpha: float
    trials: int
    seed: int
    simulate: Callable[..., Study]
    quantity: str  # This is the name of what varies.
    studies: dict[Point, Study] = dataclasses.field(default_factory=dict, init=False)

    @abc.abstractmethod
    def study(self, point: Point, trials: int) -> Study:
        """Return a new study of one setting."""

    def pvalues(self, point: Point, trials: int | None = None) -> np.ndarray:
        """Return the p-values of at least that many trials at a point, or by default of all the search's trials."""
        trials = min(trials or self.trials, self.trials)
        if point not in self.studies or self.studies[point].pvalues.shape[1] < trials:
            self.studies[point] = self.study(point, trials)
        study = self.studies[point]
        if advice := too_few_permutations(next(iter(self.method)), int(study._resamples[0]), self.alpha):
            raise ValueError(advice)
        if np.isnan(study.pvalues).mean() > 0.5:
            raise ValueError(
                f"Most trials failed at {self.quantity} = {point}, so there is no power to plan for. See the warning."
            )
        return study.pvalues[0]

    def row(self, point: Point) -> pd.Series:
        return self.studies[point].table.iloc[0]

    @property
    def table(self) -> pd.DataFrame:
        return pd.concat([self.studies[point].table for point in sorted(self.studies)], ignore_index=True)

    def reaches_target(self, point: Point) -> bool:
        """Simulate the power at a point. A few trials settle most points."""
        self.pvalues(point, _SCOUTING_TRIALS)
        if self.row(point).ci_low <= self.target <= self.row(point).ci_high:
            self.pvalues(point)
        return bool(self.row(point).power >= self.target)

    def bootstrapped(self, point: Point) -> np.ndarray:
        """Return (resamples, trials) p-values, the observed first. All points share keys, and so resample alike."""
        drawn = Stream.BOOTSTRAP.generator(self.seed).integers(self.trials, size=(_BOOTSTRAPS, self.trials))
        return self.pvalues(point)[np.vstack([np.arange(self.trials), drawn])]

    def probit(self, point: Point) -> float:
        """Return the probit of the power at a point that has been simulated."""
        row = self.row(point)
        return float(_probits(row.rejections, row.trials - row.failed))

    def expected_crossing(self, weak: Point, strong: Point) -> float:
        """Return how far the target lies along the way between two points, by the trials that they have so far."""
        return float(self._share(np.array(self.probit(weak)), np.array(self.probit(strong))))

    def crossings(self, weak: Point, strong: Point) -> np.ndarray:
        """Return the same from all the search's trials, and then from each bootstrap of them."""
        resampled = self.bootstrapped(weak), self.bootstrapped(strong)
        return self._share(*(_probits((p <= self.alpha).sum(1), (~np.isnan(p)).sum(1)) for p in resampled))

    def _share(self, weak: np.ndarray, strong: np.ndarray) -> np.ndarray:
        """Interpolate between probits. If they do not rise, the target is infinitely far."""
        rise = strong - weak
        return np.where(rise > 0, (scipy.special.ndtri(self.target) - weak) / np.where(rise > 0, rise, 1), np.inf)


def _probits(rejections: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """The added quarter of a trial each way keeps a rate of 0 or 1 finite."""
    return scipy.special.ndtri((rejections + 0.25) / (trials + 0.5))
