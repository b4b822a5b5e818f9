"""Rejection rates against a setting."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from c2st_jax.plots.canvas import literal, new_panels
from c2st_jax.plots.settings import captions, check_setting, is_numeric, varying, with_text_settings

_MOST_PANELS = 9
_TYPE_I_RANGE = 0.25  # rates that all lie below it could not be read on an axis up to 1
_MARKERS = "osD^vPX"


def draw_curve(ax: Any, places: Any, rows: pd.DataFrame, **style: Any) -> None:
    """`rows.power` with its interval: as a band, or as a bar when there is one point."""
    ax.plot(places, rows.power, markersize=4, **style)
    if len(rows) > 1:
        ax.fill_between(places, rows.ci_low, rows.ci_high, color=style["color"], alpha=0.13, linewidth=0)
    else:
        ax.vlines(places, rows.ci_low, rows.ci_high, color=style["color"])


def finish_axes(ax: Any, name: str, values: Any, alpha: float) -> None:
    values = np.unique(values)
    if len(values) > 2 and values[0] > 0 and values[-1] / values[0] >= 10:
        ax.set_xscale("log")
    if 0 < len(values) <= 8:
        ax.set_xticks(values, [f"{value:g}" for value in values])
        ax.minorticks_off()
    ax.axhline(alpha, color="grey", linestyle="--", linewidth=0.8)
    ax.set(xlabel=literal(name), ylabel="rejection rate", ylim=(-0.02, 1.02))
    ax.grid(alpha=0.25)


def plot_study(table: pd.DataFrame, settings: list[str], alpha: float, x: str | None, ax: Any) -> Any:
    table = with_text_settings(table, settings)
    counts = {column: table[column].nunique() for column in settings}
    if x is None:
        x = max(counts, key=lambda column: (counts[column] > 1, table[column].notna().all(), counts[column]))
    check_setting("x", x, settings)
    others = varying(table, settings, besides=[x])
    by_panel = [column for column in others if table[column].notna().all()] if ax is None else []
    if by_panel and table.groupby(by_panel).ngroups > _MOST_PANELS:
        by_panel = []
    by_line = [column for column in others if column not in by_panel]
    lines = [", ".join([row.method, *captions(row, by_line)]) for _, row in table.iterrows()]
    styles = {line: {"color": f"C{i % 10}", "marker": _MARKERS[i % 7]} for i, line in enumerate(dict.fromkeys(lines))}
    table = table.assign(_line=lines)
    panels = [rows for _, rows in table.groupby(by_panel, sort=False)] if by_panel else [table]
    figure, axes = new_panels(len(panels), sharey=True) if ax is None else (ax.figure, [ax])
    for panel, rows in zip(axes, panels, strict=True):
        _draw_panel(panel, rows, x, styles, alpha)
        if (highest := max(table.ci_high.max(), alpha)) < _TYPE_I_RANGE:
            panel.set_ylim(0, max(1.1 * highest, 2 * alpha))
        panel.set_title(literal(", ".join(captions(rows.iloc[0], by_panel))))
    handles = [Line2D([], [], label=literal(line), **style) for line, style in styles.items()]  # type: ignore[arg-type]
    if ax is None:
        figure.legend(handles=handles, loc="outside lower center", ncols=min(2 * len(axes) + 1, 6), frameon=False)
    else:
        ax.legend(handles=handles)
    return figure


def _draw_panel(ax: Any, table: pd.DataFrame, x: str, styles: dict[str, Any], alpha: float) -> None:
    levels, numeric = table[x].dropna().unique(), is_numeric(table[x])
    if len(levels) == 1 and table[x].notna().all():
        for place, (line, rows) in enumerate(table.groupby("_line", sort=False)):
            draw_curve(ax, [place] * len(rows), rows, **styles[str(line)])
        finish_axes(ax, f"{x} = {levels[0]}", [], alpha)
        ax.set(xticks=[], xlim=(-1, table._line.nunique()))
        return
    for line, rows in table.groupby("_line", sort=False):
        style = styles[str(line)]
        if rows[x].isna().all():  # a method without this field is the same throughout
            ax.axhline(rows.power.iloc[0], color=style["color"])
            ax.axhspan(rows.ci_low.iloc[0], rows.ci_high.iloc[0], color=style["color"], alpha=0.13, linewidth=0)
        else:
            rows = rows.sort_values(x) if numeric else rows
            draw_curve(ax, rows[x], rows, **style)
    finish_axes(ax, x, levels if numeric else [], alpha)
