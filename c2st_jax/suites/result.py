"""The result of a benchmark."""

import dataclasses
import functools
import html
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from c2st_jax.api.intervals import clopper_pearson
from c2st_jax.core.rules import at_least
from c2st_jax.studies import summaries
from c2st_jax.studies.study import Study
from c2st_jax.studies.typeset import Typeset
from c2st_jax.suites.suite import ALPHA, CASE_KEYS, Case

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

THIS_RUN = "this run"
# The chance that a valid test is flagged, however many null problems it meets.
_FALSE_FLAG = 0.005


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Benchmark:
    """Methods scored on a suite by `benchmark`, with the published tests beside them.

    Attributes:
        suite: its name.
        study: the `Study` of this run's methods, with every p-value.
        credit: where the published figures are from. Cite it with them.

    Examples:
        >>> import c2st_jax as cj
        >>> from scipy.stats import ttest_ind
        >>> t_test = cj.methods.NumpyMethod(lambda x, y: ttest_ind(x[:, 0], y[:, 0]))
        >>> options = {"trials": 20, "rng": 0, "check_level": False, "workers": 1, "progress": False}
        >>> result = cj.benchmark({"t test": t_test}, "blob", **options)
        >>> result.summary().method.iloc[0] == "t test", result.table.source.nunique(), len(result.pivot())
        (False, 2, 4)
        >>> figures = result.plot(), result.plot_time()
    """

    suite: str
    study: Study
    credit: str
    _source: str
    _cases: Sequence[Case]
    _numbers: Sequence[int]

    @property
    def _case_keys(self) -> list[str]:
        return [key for key in CASE_KEYS if key in self.study.settings]

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """The study's table and times, and then the published rates. `source` tells which, and `null` marks nulls."""
        ours = self.study._timed_table.assign(source=THIS_RUN, null=[self._cases[i].is_null for i in self._numbers])
        taken = set(ours.method)
        rows = [
            {"method": f"{test} (published)" if test in taken else test, "trials": trials, "power": rate}
            | case.described
            | {"null": case.is_null}
            for case in self._cases
            for test, (rate, trials) in case.published.items()
        ]
        if not rows:
            return ours
        theirs = pd.DataFrame(rows).assign(source=self._source, failed=0)
        # These are left unrounded, so that the rate stays the published one.
        theirs["rejections"] = theirs.power * theirs.trials
        theirs["ci_low"], theirs["ci_high"] = clopper_pearson(theirs.rejections.to_numpy(), theirs.trials.to_numpy())
        return pd.concat([ours, theirs[ours.columns.intersection(theirs.columns)]], ignore_index=True)

    @functools.cached_property
    def _levels(self) -> pd.DataFrame:
        nulls = self.table[self.table.null & self.table.power.notna()]
        counted = (nulls.trials - nulls.failed).to_numpy(int)
        tails = nulls.assign(tail=bdtrc(np.rint(nulls.rejections).to_numpy(int) - 1, counted, ALPHA)).groupby("method")
        broken = tails["tail"].min() * tails.size() <= _FALSE_FLAG
        return pd.DataFrame({"worst_level": tails.power.max(), "breaks_level": broken})

    def summary(self) -> pd.DataFrame:
        """The leaderboard of this run's methods and the published tests.

        A method that rejects too often on a null goes last, and has no part in the others' ranks and gaps.

        Returns:
            A DataFrame with a line for each, best first. The columns are those of `Study.summary` over the problems
            that are not null, with `source`, `worst_level` (the highest rejection rate on a null) and `breaks_level`.
        """
        table = self.table
        board = table[["method", "source"]].drop_duplicates("method").join(self._levels, on="method")
        board["breaks_level"] = board.breaks_level.eq(True)
        if table.null.all():
            counts = table.groupby("method").agg(
                settings=("n", "size"), failed=("failed", "sum"), seconds_per_trial=("seconds_per_trial", "mean")
            )
            board = board.join(counts, on="method").sort_values(["breaks_level", "worst_level"], kind="stable")
            return Typeset(board.reset_index(drop=True))
        rejected = [*self.study._rejected, *[None] * (len(table) - len(self._numbers))]
        powered = self._scored
        broken = board.method[board.breaks_level]
        scores = summaries.leaderboard(powered, [rejected[i] for i in powered.index], self._case_keys, (), set(broken))
        scores["failed"] = scores.method.map(table.groupby("method").failed.sum())  # on the nulls too
        return Typeset(scores.merge(board, on="method"))

    def pivot(self, values: str = "power", *, nulls: bool = False) -> pd.DataFrame:
        """Lay one column out as a paper's table, with the published tests after this run's.

        Args:
            values: a column of `table`.
            nulls: whether to add the null problems to the rest.

        Returns:
            A DataFrame, as from `Study.pivot`.
        """
        return summaries.pivot(self.table if nulls else self._scored, self._case_keys, (), values)

    @property
    def _scored(self) -> pd.DataFrame:
        return self.table if self.table.null.all() else self.table[~self.table.null]

    def plot(
        self,
        x: str | None = None,
        *,
        published: int = 3,
        ax: "Axes | None" = None,
        bands: bool | Literal["auto", "bars"] = "auto",
        legend: bool = True,
        panels: str | Sequence[str] | None = None,
    ) -> "Figure":
        """Draw the rejection rates, with the best published tests as dashed lines. A suite of powers omits its nulls.

        Args:
            x: as in `Study.plot`.
            published: how many of the published tests to draw.
            ax: as in `Study.plot`.
            bands: as in `Study.plot`.
            legend: as in `Study.plot`.
            panels: as in `Study.plot`.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.curves import plot_study  # matplotlib is slow to import

        at_least(0).check("published", published)
        board = self.summary()
        theirs = list(board.method[board.source != THIS_RUN][:published])
        table = self._flagged(self._scored[self._scored.method.isin([*self.study._colour_order, *theirs])])
        if self.table.null.all() and (x, ax, panels) == (None, None, None):
            x, panels = "problem", ["n", "m", "d"]
        order = [*self._flagged(self.study.settings).method.unique(), *theirs]
        return plot_study(table, self._case_keys, ALPHA, order, x, ax, bands, legend, panels, muted=theirs)

    def plot_time(self, *, ax: "Axes | None" = None, legend: bool = True) -> "Figure":
        """Draw each method's mean power against its mean seconds a trial.

        Args:
            ax: the matplotlib Axes to draw on; by default those of a new figure.
            legend: whether to draw the legend.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.speed import plot_time

        if self.table.null.all():
            raise ValueError(f"The suite {self.suite!r} has only null problems, so no power. See summary() for times.")
        ours = self._flagged(self.table[self.table.source == THIS_RUN])
        return plot_time(ours[~ours.null], (), (), list(ours.method.unique()), ax, legend)

    def _flagged(self, table: pd.DataFrame) -> pd.DataFrame:
        broken = table.method.isin(self._levels.index[self._levels.breaks_level]) & table.method.isin(
            self.study._colour_order
        )
        return table.assign(method=table.method.mask(broken, table.method + " (breaks its level)"))

    def _words(self) -> tuple[str, str]:
        heading = f"The {self.suite} suite, over {self.study.pvalues.shape[1]:,} trials (seed {self.study.seed})"
        return heading, f"Published figures: {self.credit}." if self.credit else ""

    def __repr__(self) -> str:
        heading, credit = self._words()
        lines = self.summary().to_string(index=False, float_format="{:.3g}".format, na_rep="")
        return f"{heading}\n{lines}\n{credit}".rstrip()

    def _repr_html_(self) -> str:
        heading, credit = map(html.escape, self._words())
        return f"<p>{heading}</p>{self.summary().to_html(float_format='{:.3g}'.format, na_rep='')}<p>{credit}</p>"
