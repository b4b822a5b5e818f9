"""The distribution of a study's p-values, against the uniform one."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scipy import stats

from c2st_jax.core.captions import captions
from c2st_jax.plots.canvas import figure_of, literal, new_panels
from c2st_jax.plots.legends import add_legend
from c2st_jax.plots.settings import varying, with_text_settings
from c2st_jax.plots.styles import line_styles, method_colour, variant_style

_MOST_NAMED_LINES = 24
_LEVELS = 400


def plot_calibration(
    table: pd.DataFrame,
    settings: list[str],
    pvalues: np.ndarray,
    alpha: float,
    colour_order: Sequence[str],
    ax: Axes | None,
    legend: bool,
) -> Figure:
    table = with_text_settings(table, settings).reset_index(drop=True)
    table = table.assign(_count=(~np.isnan(pvalues)).sum(1)).query("_count > 0")
    if table.empty:
        raise ValueError("The study has no p-values to plot: its trials have failed or are unfinished.")
    by_line = ([] if ax is None else ["method"]) + varying(table, settings)
    table = table.assign(_line=[", ".join(captions(row, by_line)) for _, row in table.iterrows()])
    names = list(table._line.unique())
    # With a panel for each method, the legend is in grey, and tells only the settings apart.
    styles = {name: variant_style("0.35", number, len(names)) for number, name in enumerate(names)}
    if ax is not None:
        styles = line_styles(dict(zip(table._line, table.method, strict=True)), colour_order)
    panels = [rows for _, rows in table.groupby("method", sort=False)] if ax is None else [table]
    columns = 4 if len(panels) > 6 else 3
    figure, axes = new_panels(len(panels), columns, sharey=True) if ax is None else (figure_of(ax), [ax])
    lowest = min(1 / table._count.max(), alpha / 5)
    levels = np.union1d(np.geomspace(lowest, 1, _LEVELS), [alpha])
    for panel, rows in zip(axes, panels, strict=True):
        count = rows._count.min()
        low, high = (end / count for end in stats.binom.interval(0.95, count, levels))
        panel.fill_between(levels, low, high, color="grey", alpha=0.2, linewidth=0)
        panel.plot(levels, levels, color="grey", linewidth=0.8)
        for index, row in rows.iterrows():
            rates = np.searchsorted(np.sort(pvalues[index]), levels, side="right") / row._count
            own = variant_style(method_colour(row.method, colour_order), names.index(row._line), len(names))
            style = own if ax is None else styles[row._line]
            panel.plot(levels, rates, **style.keywords, markevery=0.15, label=literal(row._line))
        panel.axvline(alpha, color="grey", linestyle="--", linewidth=0.8)
        panel.set(xscale="log", yscale="log", xlim=(lowest, 1), ylim=(lowest, 1.05))
        panel.set(xlabel="level", ylabel="rejection rate", title=literal(rows.method.iloc[0]) if ax is None else "")
    if legend:
        named = {name: style for name, style in styles.items() if name and len(names) <= _MOST_NAMED_LINES}
        add_legend(figure, ax, named, [Patch(color="grey", alpha=0.2, label="uniform, 95% at each level")])
    return figure
