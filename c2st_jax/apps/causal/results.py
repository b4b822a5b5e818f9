"""What `cause_effect` returns."""

import dataclasses
import html
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from c2st_jax.apps.causal.scoring import Scores

_MEASURES = {"knn": "C2ST-KNN accuracy", "nn": "C2ST-NN accuracy", "mmd": "squared MMD"}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CauseEffectResult:
    """`score_xy` is how far the best generator of y from x is from the data, and `score_yx` the reverse.

    `score` is `score_yx - score_xy`, so above 0 it favours x->y, and `interval` is its 95% interval.
    `rows_used` leaves out missing values and outliers. Passing `seed` as `rng` repeats the result.
    """

    score_xy: float
    score_yx: float
    interval: tuple[float, float]
    names: tuple[str, str]
    judge: str
    ensemble: int
    rows_used: int
    seed: int
    _scores: Scores

    @property
    def score(self) -> float:
        return self.score_yx - self.score_xy

    @property
    def direction(self) -> str:
        """One of "x->y", "y->x" and "undecided", which means that the interval covers zero."""
        return "x->y" if self.interval[0] > 0 else "y->x" if self.interval[1] < 0 else "undecided"

    @property
    def cause(self) -> str | None:
        """The name of the cause, or None when undecided."""
        return {"x->y": self.names[0], "y->x": self.names[1]}.get(self.direction)

    def plot(self) -> Any:
        """Draw the data beside the best generator's pairs in each direction, and return the Figure."""
        from c2st_jax.plots.causal import plot_directions  # matplotlib is slow to import

        scores = self.score_xy, self.score_yx
        return plot_directions(self._scores.rows, self._scores.generated, self.names, _MEASURES[self.judge], scores)

    def __repr__(self) -> str:
        x, y = self.names
        verdict = {"x->y": f"{x} causes {y}", "y->x": f"{y} causes {x}"}.get(self.direction, "Undecided")
        if self._scores.seems_independent:
            verdict = f"Undecided, as no dependence was found between {x} and {y}"
        return (
            f"{verdict}, on {self.rows_used:,} rows. "
            f"Against the data, generated pairs have a {_MEASURES[self.judge]} of "
            f"{self.score_xy:.3g} for {x} -> {y} and {self.score_yx:.3g} for {y} -> {x}, and lower fits better. "
            f"The difference is {self.score:.2g} (95% interval {self.interval[0]:.2g} to {self.interval[1]:.2g})."
        )

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(repr(self))}</p>"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CauseEffectBatch:
    """The results of many pairs. `batch[i]` is pair i's, and `direction` and `score` are arrays over them."""

    _results: tuple[CauseEffectResult, ...]

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: int) -> CauseEffectResult:
        return self._results[index]

    def __iter__(self) -> Iterator[CauseEffectResult]:
        return iter(self._results)

    @property
    def direction(self) -> np.ndarray:
        return np.array([result.direction for result in self])

    @property
    def score(self) -> np.ndarray:
        return np.array([result.score for result in self])

    @property
    def seed(self) -> int:
        return self[0].seed

    @property
    def table(self) -> pd.DataFrame:
        columns = ["x", "y", "rows_used", "direction", "score", "ci_low", "ci_high", "score_xy", "score_yx"]
        rows = [(*r.names, r.rows_used, r.direction, r.score, *r.interval, r.score_xy, r.score_yx) for r in self]
        return pd.DataFrame(rows, columns=columns)

    def __repr__(self) -> str:
        return self.table.to_string(max_rows=60, float_format="{:.3g}".format)

    def _repr_html_(self) -> str:
        return self.table.to_html(max_rows=60, float_format="{:.3g}".format)
