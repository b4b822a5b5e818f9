"""Rejection rates over two settings."""

import math
from typing import Any

import numpy as np
import pandas as pd

from c2st_jax.core.captions import as_text, captions
from c2st_jax.plots.canvas import literal, new_panels
from c2st_jax.plots.settings import check_setting, is_numeric, varying, with_text_settings

_MOST_PANELS, _MOST_TICKS, _MOST_NUMBERED_CELLS = 24, 10, 10


def plot_heatmap(table: pd.DataFrame, settings: list[str], x: str, y: str, ax: Any) -> Any:
    check_setting("x", x, settings)
    check_setting("y", y, settings)
    if x == y:
        raise ValueError(f"x and y are both {x!r}. Name two different settings.")
    table = with_text_settings(table, settings).dropna(subset=[x, y])
    if table.empty:
        raise ValueError(f"No method has both {x!r} and {y!r}. Name two settings of one method or of the problem.")
    others = varying(table, settings, besides=[x, y])
    panels = [rows for _, rows in table.groupby(["method", *others], sort=False, dropna=False)]
    if len(panels) > (_MOST_PANELS if ax is None else 1):
        raise ValueError(
            f"The heat map needs {len(panels)} panels, one for each {' and '.join(['method', *others])}. "
            "Choose fewer rows first, as in study.select(study.table.method == ...)."
        )
    figure, axes = new_panels(len(panels)) if ax is None else (ax.figure, [ax])
    levels = [np.unique(table[c]) if is_numeric(table[c]) else table[c].unique() for c in (x, y)]
    for panel, rows in zip(axes, panels, strict=True):
        grid = rows.groupby([y, x]).power.first().unstack().reindex(index=levels[1], columns=levels[0])
        image = _draw_grid(panel, grid)
        title = ", ".join([rows.method.iloc[0], *captions(rows.iloc[0], others)])
        panel.set(xlabel=literal(x), ylabel=literal(y), title=literal(title))
    figure.colorbar(image, ax=axes, label="rejection rate")
    return figure


def _draw_grid(ax: Any, grid: pd.DataFrame) -> Any:
    image = ax.imshow(grid.to_numpy(float), origin="lower", aspect="auto", vmin=0, vmax=1, cmap="viridis")
    for axis, levels in ((ax.xaxis, grid.columns), (ax.yaxis, grid.index)):
        shown = range(0, len(levels), math.ceil(len(levels) / _MOST_TICKS))
        axis.set_ticks(shown, [literal(as_text(levels[i])) for i in shown])
    if sum(len(label.get_text()) for label in ax.get_xticklabels()) > 36:
        ax.tick_params(axis="x", labelrotation=60)
    if max(grid.shape) <= _MOST_NUMBERED_CELLS:
        for (row, column), rate in np.ndenumerate(grid.to_numpy(float)):
            if not np.isnan(rate):
                colour = "black" if rate > 0.6 else "white"
                ax.text(column, row, f"{rate:.2f}", ha="center", va="center", color=colour, fontsize=8)
    return image
