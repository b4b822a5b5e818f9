"""The result of a power study."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd

from c2st_jax.api.intervals import clopper_pearson


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Study:
    """Row i of `settings`, `table`, `pvalues`, `statistics` and `details` is one method at one setting.

    `pvalues` and `statistics` are (rows, trials), with NaN for a failed trial. All rows share each trial's
    draws. `details[i][name]` holds what `keep=` asked for, with the trials on its first axis.
    """

    settings: pd.DataFrame
    pvalues: np.ndarray
    statistics: np.ndarray
    details: list[dict[str, np.ndarray]]
    alpha: float
    seed: int

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """The settings with their rejection rates, and 95% Clopper-Pearson intervals for them."""
        trials = self.pvalues.shape[1]
        failed, rejections = np.isnan(self.pvalues).sum(1), (self.pvalues <= self.alpha).sum(1)
        counted = np.where(failed < trials, trials - failed, np.nan)
        low, high = (np.where(failed < trials, end, np.nan) for end in clopper_pearson(rejections, trials - failed))
        return self.settings.assign(
            trials=trials,
            failed=failed,
            rejections=rejections,
            power=rejections / counted,
            ci_low=low,
            ci_high=high,
        )

    def plot(self, x: str | None = None, *, ax: Any = None) -> Any:
        """Draw each method's rejection rate, with its interval, against `x`, and return the Figure.

        `x` is a column of `settings`; by default the one with the most values. Other columns that vary
        get a panel for each value, or a line for each when `ax` is given or they are many.
        """
        from c2st_jax.plots.curves import plot_study  # matplotlib is slow to import

        return plot_study(self.table, list(self.settings.columns[1:]), self.alpha, x, ax)

    def _heading(self) -> str:
        return f"Rejection rates at alpha = {self.alpha:g} over {self.pvalues.shape[1]:,} trials (seed {self.seed})"

    def __repr__(self) -> str:
        return f"{self._heading()}\n{self.table.to_string(index=False, max_rows=60, float_format='{:.4g}'.format)}"

    def _repr_html_(self) -> str:
        return f"<p>{self._heading()}</p>{self.table.to_html(max_rows=60, float_format='{:.4g}'.format)}"
