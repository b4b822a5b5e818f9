"""The result of a power study."""

import dataclasses
import functools
import os
from typing import Any

import numpy as np
import pandas as pd

from c2st_jax.api.intervals import clopper_pearson
from c2st_jax.core.rules import FRACTION
from c2st_jax.core.seeds import Stream, as_seed
from c2st_jax.studies import selection
from c2st_jax.studies.design import Design, warn_of_unreachable_level
from c2st_jax.studies.storage.archive import as_path, load_study, save_study


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Study:
    """Row i of `settings`, `table`, `pvalues`, `statistics` and `details` is one method at one setting.

    `pvalues` and `statistics` are (rows, trials), with NaN for a failed trial. All rows share each trial's
    draws. `details[i][name]` holds what `keep=` asked for, with the trials on its first axis. `finished` is
    true throughout, except in a checkpoint loaded part-way, whose unfinished trials are NaN and are not counted.
    """

    settings: pd.DataFrame
    pvalues: np.ndarray
    statistics: np.ndarray
    details: list[dict[str, np.ndarray]]
    alpha: float
    seed: int
    finished: np.ndarray = None  # type: ignore[assignment]
    _resamples: np.ndarray = None  # type: ignore[assignment]
    _problem_keys: tuple[str, ...] = ()
    _design: Design | None = None

    def __post_init__(self) -> None:
        if self.finished is None:
            object.__setattr__(self, "finished", np.ones(self.pvalues.shape, bool))
        if self._resamples is None:
            object.__setattr__(self, "_resamples", np.zeros(len(self.pvalues), np.int64))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_design": None}  # a user's lambda would make the results unpicklable

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """The settings with their rejection rates, and 95% Clopper-Pearson intervals for them."""
        trials = self.finished.sum(1)
        failed, rejections = (np.isnan(self.pvalues) & self.finished).sum(1), (self.pvalues <= self.alpha).sum(1)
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

    def at_alpha(self, alpha: float) -> "Study":
        """The same trials, counted at another level."""
        FRACTION.check("alpha", alpha)
        warn_of_unreachable_level(self.settings, self._resamples, alpha)
        return dataclasses.replace(self, alpha=float(alpha))

    def select(self, rows: Any) -> "Study":
        """The study of some rows of the table, given as positions or as a mask such as `study.table.n == 100`."""
        try:
            chosen = np.arange(len(self.settings))[np.ravel(rows)] if np.size(rows) else np.array([], int)
        except IndexError as error:
            raise ValueError(
                f"rows must be positions in the table's {len(self.settings)} rows, or a mask over them: {error}."
            ) from None
        if not len(chosen):
            raise ValueError("The selection has no rows. Check it against study.table.")
        return dataclasses.replace(
            self,
            settings=self.settings.iloc[chosen].reset_index(drop=True),
            details=[self.details[i] for i in chosen],
            _design=self._design and self._design.select(chosen),
            **{name: getattr(self, name)[chosen] for name in ("pvalues", "statistics", "finished", "_resamples")},
        )

    def compare(self, a: str, b: str) -> pd.DataFrame:
        """The power of the method labelled `a` less that of `b`, from the same draws, at each shared setting.

        The columns are the settings, `pairs` (the trials in which neither failed), `power_a`, `power_b`,
        `difference`, its 95% interval `ci_low` to `ci_high`, and the `pvalue` of McNemar's exact test.
        """
        return selection.compare(self.settings, self.pvalues, self.alpha, a, b)

    def best(self, method: str | None = None) -> "Study":
        """For each size and problem, the row that rejects most often: of all rows, or of one method's.

        Its power flatters it, since luck helped it to win. `confirm` measures it afresh.
        """
        return self.select(selection.best_rows(self.table, self.pvalues, self._problem_keys, method))

    def confirm(
        self,
        method: str | None = None,
        *,
        trials: int | None = None,
        rng: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        executor: Any = None,
        progress: bool | None = None,
    ) -> "Study":
        """Run the rows of `best(method)` on fresh trials, which had no part in choosing them.

        `trials` and `progress` are by default the study's, and the new seed follows from the study's unless `rng`
        is given. The other arguments are those of `power`. A loaded study holds no code, and cannot be confirmed.
        """
        design = self.best(method)._design
        if design is None:
            raise ValueError(
                "A loaded study holds results, but not the problem and the methods. Repeat its call of power with "
                "the checkpoint, which runs nothing again, and confirm that; or run the settings of study.best() "
                "with another seed."
            )
        seed = as_seed([self.seed, Stream.CONFIRMATION.value] if rng is None else rng)
        if seed == self.seed:
            raise ValueError(f"Seed {seed} gives the draws that chose the setting. Give another rng, or none.")
        progress = design.execution.progress if progress is None else progress
        workers = design.execution.workers if executor is None else None
        execution = dataclasses.replace(design.execution, progress=progress, workers=workers)
        trials = self.pvalues.shape[1] if trials is None else trials
        design = dataclasses.replace(design, execution=execution)
        return Study(**design.run(trials, self.alpha, seed, checkpoint, executor))

    def plot(self, x: str | None = None, *, ax: Any = None) -> Any:
        """Draw each method's rejection rate, with its interval, against `x`, and return the Figure.

        `x` is a column of `settings`; by default the one with the most values. Other columns that vary
        get a panel for each value, or a line for each when `ax` is given or they are many.
        """
        from c2st_jax.plots.curves import plot_study  # matplotlib is slow to import

        return plot_study(self.table, list(self.settings.columns[1:]), self.alpha, x, ax)

    def plot_heatmap(self, x: str, y: str, *, ax: Any = None) -> Any:
        """Draw the rejection rate over two columns of `settings`, and return the Figure.

        Each method that has both gets a panel for each value of the other settings.
        """
        from c2st_jax.plots.heatmap import plot_heatmap

        return plot_heatmap(self.table, list(self.settings.columns[1:]), x, y, ax)

    def plot_calibration(self, *, ax: Any = None) -> Any:
        """Draw each row's rejection rate at every level, and return the Figure.

        On a null problem a valid test stays in or below the band, which holds 95% of uniform p-values' rates.
        """
        from c2st_jax.plots.calibration import plot_calibration

        return plot_calibration(self.table, list(self.settings.columns[1:]), self.pvalues, self.alpha, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole study to one file, which replaces any file there only once it is complete."""
        save_study(self, as_path("path", path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Study":
        """Read a file that `save` wrote, or the latest study in a checkpoint folder, finished or not."""
        return cls(**load_study(as_path("path", path)))

    def _heading(self) -> str:
        heading = f"Rejection rates at alpha = {self.alpha:g} over {self.pvalues.shape[1]:,} trials (seed {self.seed})"
        done, planned = self.finished.sum(), self.finished.size
        return heading if done == planned else f"{heading}, unfinished: {done:,} of {planned:,} tests have run"

    def __repr__(self) -> str:
        return f"{self._heading()}\n{self.table.to_string(index=False, max_rows=60, float_format='{:.4g}'.format)}"

    def _repr_html_(self) -> str:
        return f"<p>{self._heading()}</p>{self.table.to_html(max_rows=60, float_format='{:.4g}'.format)}"
