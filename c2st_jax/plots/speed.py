"""Power against the time that a test takes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from c2st_jax.core.captions import captions
from c2st_jax.plots.canvas import figure_of, new_panels
from c2st_jax.plots.legends import add_legend
from c2st_jax.plots.settings import with_text_settings
from c2st_jax.plots.styles import line_styles


def plot_time(
    table: pd.DataFrame,
    method_keys: Sequence[str],
    point_keys: Sequence[str],
    colour_order: Sequence[str],
    ax: Axes | None,
    legend: bool,
) -> Figure:
    """Each line has a point for each value of `point_keys`, at the means of its rows."""
    table = with_text_settings(table, method_keys).dropna(subset=["seconds_per_trial", "power"])
    if table.empty:
        raise ValueError(
            "The study has no timed trials: they have failed, or were stored without times. Run it afresh."
        )
    table = table.assign(_line=[", ".join(captions(row, ["method", *method_keys])) for _, row in table.iterrows()])
    styles = line_styles(dict(zip(table._line, table.method, strict=True)), colour_order)
    figure, (panel,) = new_panels(1) if ax is None else (figure_of(ax), [ax])
    for line, rows in table.groupby("_line", sort=False):
        points = rows.groupby(["_line", *point_keys])[["seconds_per_trial", "power"]].mean()
        panel.plot(points.seconds_per_trial, points.power, **styles[str(line)]._replace(size=6).keywords)
    panel.set(xscale="log", xlabel="seconds a trial", ylabel="mean power", ylim=(-0.02, 1.02))
    decades = np.log10(table.seconds_per_trial)
    panel.set_xlim(10 ** np.floor(decades.min() - 0.05), 10 ** np.ceil(decades.max() + 0.05))
    panel.grid(alpha=0.25)
    if legend:
        add_legend(figure, ax, styles)
    return figure
