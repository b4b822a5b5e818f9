"""A drift report: the timeline of how far each batch drifted, and the heat map of the columns that did."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from c2st_jax.plots.canvas import GREY, PALE_BLUE, RED, axes_or_new, figure_of, literal, new_panels

_MOST_TICKS = 40
_MOST_COLUMNS = 25


def draw_report(table: pd.DataFrame, columns: pd.DataFrame, tolerance: float) -> Figure:
    height = 0.7 + 0.24 * min(columns.shape[1], _MOST_COLUMNS)
    figure, (above, below) = new_panels(2, 1, height_ratios=[2.6, height], sharex=True)
    figure.set_size_inches(min(6.5 + 0.25 * len(table), 13), 3.6 + height)
    draw_timeline(table, tolerance, above)
    return draw_columns(columns, _MOST_COLUMNS, below)


def draw_timeline(table: pd.DataFrame, tolerance: float, ax: Axes | None) -> Figure:
    ax = axes_or_new(ax)
    places = np.arange(len(table))
    drifted = table.drifted.to_numpy(bool, na_value=False)
    ax.plot(places, table.estimate, color=GREY, linewidth=1)
    for chosen, colour, label in ((drifted, RED, "drifted"), (~drifted, PALE_BLUE, "no drift found")):
        if chosen.any():
            batches = table[chosen]
            bars = [batches.estimate - batches.lower_bound, np.zeros(len(batches))]
            ax.errorbar(places[chosen], batches.estimate, bars, fmt="o", color=colour, label=label, clip_on=False)
    if tolerance:
        ax.axhline(tolerance, color="black", linestyle="--", linewidth=0.8, label="tolerance")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(ylabel="rows that would have to change", ylim=(0, max(ax.get_ylim()[1], 0.05)))
    ax.set_title("Estimate, with a line down to its lower bound", fontsize="medium", loc="left")
    ax.legend(fontsize="small")
    _name_batches(ax, list(table.batch))
    return figure_of(ax)


def draw_columns(columns: pd.DataFrame, top: int, ax: Axes | None) -> Figure:
    """Draw the `top` columns by their greatest importance in any batch."""
    ax = axes_or_new(ax)
    shown = columns.iloc[:, np.argsort(-columns.fillna(0).max().to_numpy(), kind="stable")[:top]]
    image = ax.imshow(shown.T, cmap="OrRd", norm=PowerNorm(0.7, 0, 1), aspect="auto", interpolation="nearest")
    figure_of(ax).colorbar(image, ax=ax, label="importance")
    ax.set_facecolor("#dddddd")
    ax.set_yticks(range(shown.shape[1]), [literal(name, 32) for name in shown.columns])
    _name_batches(ax, list(columns.index))
    return figure_of(ax)


def _name_batches(ax: Axes, names: list[object]) -> None:
    step = math.ceil(len(names) / _MOST_TICKS)
    labels = [literal(name, 24) for name in names[::step]]
    slant = {"rotation": 40, "ha": "right"} if len(labels) * max(map(len, labels)) > 60 else {}
    ax.set_xticks(range(0, len(names), step), labels, **slant)  # type: ignore[arg-type]
    ax.set_xlim(-0.5, len(names) - 0.5)
