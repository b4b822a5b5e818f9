"""`drift_report` returns this report, which can be printed, drawn, or written as one page of HTML."""

import base64
import dataclasses
import io
import math
import os
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from c2st_jax.core.notes import with_notes
from c2st_jax.core.text import as_html
from c2st_jax.core.values import Value

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_NAMED = 4
_MOST_PRINTED = 40


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class DriftReport(Value):
    """The result of `drift_report`: many batches against one reference.

    Attributes:
        table: a line for each batch: `batch`, `pvalue`, `adjusted_pvalue` (Holm), `drifted`, the `lower_bound` and
            `estimate` of its total variation distance, its `rows`, and the columns that `changed`. A batch has also
            drifted if a column appeared, vanished or changed its type. `drifted` is missing where a batch could not be
            tested, and so is the distance of a batch of under 10 rows.
        columns: each column's importance in each batch, as in an explanation. It is 1 for such a column.
        changes: a line for each changed column of each drifted batch: `batch`, `column`, `importance`, and in words
            the `change`, `before` and `after`.
        alpha: the chance that any batch is wrongly said to have drifted.
        tolerance: the share of rows that may change before it counts.
        n: the rows of the reference.
        seed: passing it as `rng` repeats the run.
        notes: what was done to the data, and in which batches.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> report = cj.drift_report(x, {"today": y}, rng=0, progress=False)
        >>> report.drifted, "today" in report.to_html()
        (True, True)
        >>> figures = report.plot(), report.plot_timeline(), report.plot_heatmap()
    """

    table: pd.DataFrame
    columns: pd.DataFrame
    changes: pd.DataFrame
    alpha: float
    tolerance: float
    n: int
    seed: int
    notes: tuple[str, ...] = ()

    @property
    def drifted(self) -> bool | None:
        """Whether any batch has drifted. It is None if none was found to, but some could not be tested."""
        return True if self.table.drifted.any() else None if self.table.drifted.hasnans else False

    def plot(self) -> "Figure":
        """Draw the timeline above the heat map.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.drift import draw_report  # Matplotlib is slow to import.

        return draw_report(self.table, self.columns, self.tolerance)

    def plot_timeline(self, *, ax: "Axes | None" = None) -> "Figure":
        """Draw each batch's distance from the reference.

        Args:
            ax: the matplotlib Axes to draw on; by default those of a new figure.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.drift import draw_timeline

        return draw_timeline(self.table, self.tolerance, ax)

    def plot_heatmap(self, top: int = 25, *, ax: "Axes | None" = None) -> "Figure":
        """Draw the importance of each column in each batch.

        Args:
            top: how many of the most changed columns to show.
            ax: the matplotlib Axes to draw on; by default those of a new figure.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.drift import draw_columns

        return draw_columns(self.columns, top, ax)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Make the report into one page, which needs no other file and runs no script.

        Args:
            path: a file to write it to, if any.

        Returns:
            The text of the page.
        """
        import jinja2
        import matplotlib.pyplot as plt

        figure = self.plot()
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=130)
        plt.close(figure)
        source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
        template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        encoded = base64.b64encode(picture.getvalue()).decode()
        page = template.render(report=self, headline=self._headline(), verdicts=self._verdicts(), picture=encoded)
        if path is not None:
            Path(path).write_text(page, "utf-8", errors="backslashreplace")
        return page

    def _headline(self) -> str:
        beyond = f" beyond a tolerance of {100 * self.tolerance:g}%" if self.tolerance else ""
        batches = f"{self.table.drifted.sum()} of {len(self.table)} batches"
        untested = f" {count} could not be tested." if (count := self.table.drifted.isna().sum()) else ""
        level = f"at the {100 * self.alpha:g}% level"
        return f"{batches} drifted{beyond} from the reference of {self.n:,} rows, {level}.{untested}"

    def _verdicts(self) -> pd.DataFrame:
        misfits = self.changes[self.changes.before == ""]
        notes = {(line.batch, line.column): f" ({line.change})" for line in misfits.itertuples()}

        def in_words(line: pd.Series) -> dict[str, str]:
            tested, measured = not math.isnan(line.pvalue), not math.isnan(line.estimate)
            drifted = line.drifted is not pd.NA and line.drifted
            undrifted = "no drift found" if tested else "not tested"
            names = _abridged([f"{name}{notes.get((line.batch, name), '')}" for name in line.changed], _MOST_NAMED)
            return {
                "batch": str(line.batch),
                "rows": f"{line.rows:,}",
                "verdict": "drifted" if drifted else undrifted,
                "adjusted p": f"{line.adjusted_pvalue:.2g}" if tested else "",
                "at least": f"{math.floor(1000 * line.lower_bound) / 1000:.1%}" if measured else "",
                "estimate": f"{line.estimate:.1%}" if measured else "",
                "columns": ", ".join(names) or ("none stands out" if drifted else ""),
            }

        return pd.DataFrame([in_words(line) for _, line in self.table.iterrows()])

    def __repr__(self) -> str:
        changes = [f"{line.batch}: {line.column}: {line.change}" for line in self.changes.itertuples()]
        listed = "\n".join(_abridged(changes, _MOST_PRINTED, "and "))
        key = "'at least' and 'estimate' are the share of rows that would have to change."
        headline = with_notes(self._headline(), self.notes)
        return "\n\n".join(filter(None, [headline, self._verdicts().to_string(index=False), key, listed]))

    def _repr_html_(self) -> str:
        tables = self._verdicts(), self.changes.head(_MOST_PRINTED)[["batch", "column", "change"]]
        return as_html(*with_notes(self._headline(), self.notes).split("\n"), *filter(len, tables), index=False)


def _abridged(items: list[str], most: int, prefix: str = "") -> list[str]:
    return items if len(items) <= most else [*items[:most], f"{prefix}{len(items) - most} more"]
