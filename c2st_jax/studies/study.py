"""`Study`, the result of a power study. It holds the trials, and `summaries`, `plots` and `storage` work on them."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from c2st_jax.core.archives import as_path
from c2st_jax.core.arguments import DaskClient
from c2st_jax.core.errors import warn
from c2st_jax.core.fields import LEVEL
from c2st_jax.core.method import Method
from c2st_jax.core.random import Seed, Stream, as_seed
from c2st_jax.core.text import as_html, as_texts
from c2st_jax.core.values import Value, read_only_records, snapshot
from c2st_jax.inference.choice import method_of
from c2st_jax.numerics.proportions import clopper_pearson
from c2st_jax.studies import stopping, summaries
from c2st_jax.studies.pivot import Axis, pivot
from c2st_jax.studies.running import Experiment, warn_of_unreachable_level
from c2st_jax.studies.storage.archive import ARRAY_FIELDS, load_study, save_study
from c2st_jax.studies.typeset import Typeset

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Study(Value):
    """The results of `power`: every p-value, and ways to count, compare and draw them.

    Row i of `settings`, `table`, `pvalues`, `statistics` and `details` is one method at one setting. All the rows
    share each trial's draws.

    Attributes:
        settings: a line for each row: `method`, `n`, `m` and the swept fields.
        pvalues: (rows, trials), with NaN for a trial that failed.
        statistics: (rows, trials), likewise.
        details: `details[i][name]` holds what `keep=` asked for, with the trials on its first axis.
        alpha: the level at which rejections are counted.
        seed: passing it as `rng` repeats the run.
        finished: (rows, trials) booleans. They are false past a row's stop under `precision`, and in a checkpoint
            loaded part-way. Such trials are NaN, and are not counted.
        precision: the one that `power` was given, or None.

    Examples:
        >>> import c2st_jax as cj
        >>> problem, sweep = cj.problems.MeanShift(), {"shift": [0.3, 0.6]}
        >>> study = cj.power(problem, ["ks", "hotelling"], n=[50, 100], sweep=sweep, rng=0, progress=False)
        >>> study.table.shape[0], study.timing.shape[0], study.pivot().shape
        (8, 8, (4, 2))

        Which method is better, and by how much?

        >>> study.summary().method.tolist(), type(study.best_method()).__name__
        (['hotelling', 'ks'], 'Hotelling')
        >>> bool((study.compare("hotelling", "ks").difference > 0).all())
        True
        >>> set(study.best().table.method), study.confirm().seed == study.seed
        ({'hotelling'}, False)

        Part of it, at another level, and pictures:

        >>> strict = study.select(study.table.n == 100).at_alpha(0.01)
        >>> figures = study.plot(), study.plot_time(), study.plot_heatmap("n", "shift"), strict.plot_calibration()

        To a file and back:

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     study.save(f"{folder}/study.npz")
        ...     cj.Study.load(f"{folder}/study.npz").table.equals(study.table)
        True
    """

    settings: pd.DataFrame
    pvalues: np.ndarray
    statistics: np.ndarray
    details: list[dict[str, np.ndarray]]
    alpha: float
    seed: int
    finished: np.ndarray = None  # type: ignore[assignment]
    precision: float | None = None
    _resamples: np.ndarray = None  # type: ignore[assignment]
    _problem_keys: tuple[str, ...] = ()
    _experiment: Experiment | None = None
    _seconds_per_trial: np.ndarray = None  # type: ignore[assignment]
    _compile_seconds: np.ndarray = None  # type: ignore[assignment]
    _colour_order: tuple[str, ...] = ()
    _nulls: np.ndarray = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        rows = len(self.pvalues)
        defaults = {
            "finished": np.ones(self.pvalues.shape, bool),
            "_resamples": np.zeros(rows, np.int64),
            "_seconds_per_trial": np.full(rows, np.nan),
            "_compile_seconds": np.full(rows, np.nan),
            "_nulls": np.zeros(rows, bool),
        }
        fields = vars(self)  # the class is frozen
        fields.update({name: value for name, value in defaults.items() if fields[name] is None})
        fields["details"] = read_only_records(self.details)
        fields["_colour_order"] = self._colour_order or tuple(self.settings.method.unique())

    def __reduce__(self) -> tuple[Callable[[], Study], tuple[()]]:
        """A pickle leaves out the methods and problems, since a user's lambda among them could not be pickled."""
        fields = {field.name: vars(self)[field.name] for field in dataclasses.fields(self)}
        fields["_experiment"] = None
        return functools.partial(type(self), **fields), ()

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """The settings, with `trials`, `failed`, `rejections`, `power`, and its 95% interval `ci_low` to `ci_high`.

        The power is rejections / (trials - failed), and the interval is Clopper and Pearson's. Under
        `precision` it is widened a little, so that it still covers 95% of the time.
        """
        trials = self.finished.sum(1)
        failed = (np.isnan(self.pvalues) & self.finished).sum(1)
        rejections = (self.pvalues <= self.alpha).sum(1)
        counted = np.where(failed < trials, trials - failed, np.nan)
        confidence = 0.95 if self.precision is None else stopping.CONFIDENCE
        low, high = np.where(failed < trials, clopper_pearson(rejections, trials - failed, confidence), np.nan)
        counts = {"trials": trials, "failed": failed, "rejections": rejections}
        return self.settings.assign(**counts, power=rejections / counted, ci_low=low, ci_high=high)

    @property
    def timing(self) -> pd.DataFrame:
        """The settings, with `seconds_per_trial` on one core or device, and `compile_seconds`.

        The first leaves out compiling and drawing the data. A program that many settings share counts for those
        that first needed it, so the second column adds up to the study's total.
        """
        compiling = np.where(np.isnan(self._seconds_per_trial), np.nan, self._compile_seconds)
        return self.settings.assign(seconds_per_trial=self._seconds_per_trial, compile_seconds=compiling)

    @property
    def _timed_table(self) -> pd.DataFrame:
        return self.table.assign(**self.timing[["seconds_per_trial", "compile_seconds"]])

    @property
    def _judged_table(self) -> pd.DataFrame:
        return summaries.with_levels(self._timed_table, self._nulls, self.alpha, self._method_keys)

    def _best_rows(self, method: str | None) -> np.ndarray:
        return summaries.best_rows(self._judged_table, self.pvalues, self._case_keys, self._method_keys, method)

    @property
    def _case_keys(self) -> list[str]:
        """These columns set the data, and the rest set a method."""
        return [column for column in self.settings.columns if column in ("n", "m", *self._problem_keys)]

    @property
    def _method_keys(self) -> list[str]:
        return [column for column in self.settings.columns if column not in ("method", *self._case_keys)]

    @property
    def _verdicts(self) -> summaries.Verdicts:
        return list(np.where(self.finished, self.pvalues <= self.alpha, np.nan))

    def summary(self) -> pd.DataFrame:
        """Rank the methods by their mean power over all the sizes and problems that are not null.

        A failed trial counts as a miss. A method with swept fields stands at its best values, which flatters it, since
        luck helped them to win. Null problems give the level, and a method that rejects too often there goes last.

        Returns:
            A DataFrame with a line for each method, best first. `mean_power` has the 95% interval `ci_low` to
            `ci_high`. `mean_rank` is 1 for a method that is always best, `worst_gap` is its largest shortfall from the
            best, and `fields` names its best swept values. Null problems add `worst_level`, the highest rejection rate
            on one, and `breaks_level`. A study of nulls alone has no columns of power.
        """
        return Typeset(summaries.leaderboard(self._judged_table, self._verdicts, self._case_keys, self._method_keys))

    def pivot(self, values: str = "power", *, index: Axis = None, columns: Axis = None) -> pd.DataFrame:
        """Lay one column out as a paper's table, by default with sizes and problems down and methods across.

        Args:
            values: a column of `table` or `timing`.
            index: the setting, or the list of them, that goes down, such as "method".
            columns: what goes across. Settings that vary and are not named go down, unless only `index` is given.

        Returns:
            A DataFrame. A method's swept values are part of its name, unless they are named. Its `to_latex()` and
            `to_markdown()` need no options, and in LaTeX each rate has its interval and the best is bold.
        """
        return pivot(self._judged_table, self._case_keys, self._method_keys, values, index, columns)

    def best_method(self, method: str | None = None) -> Method:
        """Pick the method and swept values with the highest mean power over the sizes and problems.

        Null problems do not count as power, and whatever rejects too often on them is passed over.

        Args:
            method: a label, to choose among that method's swept values alone.

        Returns:
            A method object, ready for `sample_size` or `two_sample_test`.
        """
        candidates = self if method is None else self.select(summaries.rows_of(self.settings, method))
        table = candidates._judged_table
        powered = summaries.powers_only(table, "choose a method by")
        row = powered.index[summaries.best_variant(powered, self._method_keys)[0]]
        variant = summaries.variants(table, self._method_keys)[row]
        name = f"{table.method[row]}, {variant}" if variant else table.method[row]
        if table._breaks_level[row]:
            warn(f"Every candidate rejects too often on a null problem. The most powerful of them is {name}.")
        if candidates._experiment is None:
            raise ValueError(
                f"A loaded study holds results, but not the methods. The best is {name}. Build it, or repeat the "
                "call of power with its checkpoint, which runs nothing again."
            )
        return cast(Method, snapshot(method_of(candidates._experiment.settings[row].method)))

    def at_alpha(self, alpha: float) -> Study:
        """Count the same trials at another level.

        Args:
            alpha: the new level.

        Returns:
            A new `Study`. Nothing is run again.
        """
        LEVEL.check("alpha", alpha)
        warn_of_unreachable_level(self.settings, self._resamples, alpha)
        return dataclasses.replace(self, alpha=float(alpha))

    def select(self, rows: ArrayLike) -> Study:
        """Keep some rows of the table.

        Args:
            rows: their positions, or a mask such as `study.table.n == 100`.

        Returns:
            A new `Study` of those rows.
        """
        if isinstance(getattr(rows, "dtype", None), pd.BooleanDtype):  # a field that some methods lack gives these
            rows = pd.Series(rows).to_numpy(bool, na_value=False)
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
            _experiment=self._experiment and self._experiment.select(chosen),
            **{name: getattr(self, name)[chosen] for name in (*ARRAY_FIELDS, "_nulls")},
        )

    def compare(self, a: str, b: str, *, best: bool = False) -> pd.DataFrame:
        """Compare the power of two methods on the same draws, at each setting that they share.

        Args:
            a: the label of one method.
            b: the label of the other.
            best: take only each method's best row for each size and problem. That flatters both.

        Returns:
            A DataFrame of the settings, `pairs` (the trials in which neither failed), `power_a`, `power_b`, their
            `difference`, its 95% interval `ci_low` to `ci_high`, and the `pvalue` of McNemar's exact test.
        """
        if not best:
            return summaries.compare(self.settings, self.pvalues, self.alpha, a, b)
        winners = self.select(np.concatenate([self._best_rows(a), self._best_rows(b)]))
        return summaries.compare(winners.settings, winners.pvalues, self.alpha, a, b, self._case_keys)

    def best(self, method: str | None = None) -> Study:
        """Keep, for each size and problem, the row that rejects most often.

        That row's power flatters it, since luck helped it to win. `confirm` measures it afresh. Whatever rejects too
        often on a null is passed over. Beside other problems, a null keeps the row of the method that is best on those.

        Args:
            method: a label, to choose among that method's rows alone.

        Returns:
            A new `Study` of the winning rows.
        """
        return self.select(self._best_rows(method))

    def confirm(
        self,
        method: str | None = None,
        *,
        trials: int | None = None,
        rng: Seed = None,
        checkpoint: str | os.PathLike[str] | None = None,
        executor: DaskClient | None = None,
        progress: bool | None = None,
    ) -> Study:
        """Run the rows of `best(method)` on fresh trials, which had no part in choosing them.

        A loaded study holds no code, and cannot be confirmed.

        Args:
            method: as in `best`.
            trials: by default as many as the study has, or as its precision needs.
            rng: by default a new seed that follows from the study's.
            checkpoint: as in `power`. It needs a folder of its own.
            executor: as in `power`.
            progress: whether to show a progress bar; by default as the study did.

        Returns:
            A new `Study`, whose powers are fair to report.
        """
        design = self.best(method)._experiment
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
        design = dataclasses.replace(design, execution=execution)
        precision = self.precision if trials is None else None
        if trials is None:
            trials = self.pvalues.shape[1] if precision is None else stopping.most_trials(precision)
        fields = design.run(trials, self.alpha, seed, checkpoint, executor, precision)
        return Study(**fields, _colour_order=self._colour_order)

    def plot(
        self,
        x: str | None = None,
        *,
        ax: Axes | None = None,
        bands: bool | Literal["auto", "bars"] = "auto",
        legend: bool = True,
        panels: str | Sequence[str] | None = None,
    ) -> Figure:
        """Draw each method's rejection rate, with its 95% interval.

        Args:
            x: a column of `settings`; by default, for each problem, the one with the most values. Fields that
                change together, as in a random search, get a panel each.
            ax: matplotlib Axes on which to draw everything.
            bands: True for bands, "bars" for error bars set side by side, or False. By default bars are for
                type-I errors of three or more methods, and for settings that have no order. Over six curves
                get no bands.
            legend: whether to draw the legend, which lies outside the panels.
            panels: the columns, "method" among them, whose values get a panel each. Other columns that vary get
                a line for each value. `[]` gives one panel. By default, the problem and the settings that all
                methods have, and as many fields as leave a method six lines, up to 24 panels.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.studies import plot_study  # matplotlib is slow to import

        settings = list(self.settings.columns[1:])
        return plot_study(self.table, settings, self.alpha, self._colour_order, x, ax, bands, legend, panels)

    def plot_time(self, *, ax: Axes | None = None, legend: bool = True) -> Figure:
        """Draw power against the seconds of a trial. A method has a point for each size, averaged over the problems.

        Null problems are left out, and a method that rejects too often on them is marked.

        Args:
            ax: the matplotlib Axes to draw on; by default those of a new figure.
            legend: whether to draw the legend.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.studies import plot_time

        table = summaries.flagged(summaries.powers_only(self._judged_table, "draw against time"))
        # A method keeps its colour under its marked label, unless some of its swept values are unmarked.
        marked = dict(zip(self.settings.method[table.index], table.method, strict=True))
        order = [name if name in set(table.method) else marked.get(name, name) for name in self._colour_order]
        order = list(dict.fromkeys([*order, *table.method]))
        return plot_time(table, self._method_keys, [size for size in ("n", "m") if size in table], order, ax, legend)

    def plot_heatmap(self, x: str, y: str, *, ax: Axes | None = None) -> Figure:
        """Draw the rejection rate over two settings.

        Each method that has both gets a panel for each value of the other settings.

        Args:
            x: the column of `settings` that runs across.
            y: the column that runs up.
            ax: the matplotlib Axes to draw on; by default those of a new figure.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.studies import plot_heatmap

        return plot_heatmap(self.table, list(self.settings.columns[1:]), x, y, ax)

    def plot_calibration(self, *, ax: Axes | None = None, legend: bool = True) -> Figure:
        """Draw each row's rejection rate at every level.

        On a null problem a valid test stays in or below the band, which holds 95% of uniform p-values' rates.

        Args:
            ax: the matplotlib Axes to draw on; by default those of a new figure.
            legend: whether to draw the legend.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.studies import plot_calibration

        settings = list(self.settings.columns[1:])
        return plot_calibration(self.table, settings, self.pvalues, self.alpha, self._colour_order, ax, legend)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole study to one file, which every later release can read.

        Args:
            path: the file. One that is there already is replaced only once the new one is complete.
        """
        save_study(vars(self), as_path("path", path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Study:
        """Read a study back.

        Args:
            path: a file that `save` wrote, or a checkpoint folder, which gives its latest study, finished or not.

        Returns:
            The `Study`. It holds results but no code, so `confirm` and `best_method` raise.
        """
        return cls(**load_study(as_path("path", path)))

    def _heading(self) -> str:
        if self.precision is not None:
            table = self.table
            heading = f"Rejection rates at alpha = {self.alpha:g}, to within {self.precision:g} (seed {self.seed})"
            precise = stopping.is_precise(table.rejections, table.trials - table.failed, self.precision)
            return heading if precise.all() else f"{heading}, except for {(~precise).sum():,} with too few trials"
        heading = f"Rejection rates at alpha = {self.alpha:g} over {self.pvalues.shape[1]:,} trials (seed {self.seed})"
        done, planned = self.finished.sum(), self.finished.size
        return heading if done == planned else f"{heading}, unfinished: {done:,} of {planned:,} tests have run"

    @property
    def _shown_table(self) -> pd.DataFrame:
        """A column that mixes types is shown as text, since the format of floats would print 1.0 as 1."""
        table = self.table
        mixed = [name for name in self.settings if table[name].dtype == object and float in set(map(type, table[name]))]
        return table.assign(**{name: as_texts(table[name]) for name in mixed})

    def __repr__(self) -> str:
        lines = self._shown_table.to_string(index=False, max_rows=60, float_format="{:.4g}".format)
        return f"{self._heading()}\n{lines}"

    def _repr_html_(self) -> str:
        return as_html(self._heading(), self._shown_table, max_rows=60, float_format="{:.4g}".format)
