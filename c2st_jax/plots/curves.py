"""Rejection rates against a setting."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from c2st_jax.core.captions import as_text, captions
from c2st_jax.core.rules import BOOLEAN, one_of
from c2st_jax.plots.canvas import figure_of, literal, new_panels
from c2st_jax.plots.legends import add_legend
from c2st_jax.plots.settings import check_setting, is_numeric, varying, with_text_settings
from c2st_jax.plots.styles import Style, line_styles

_MOST_PANELS, _MOST_PANELS_ASKED = 24, 100
_TYPE_I_RANGE = 0.25  # rates that all lie below it could not be read on an axis up to 1
_MOST_BANDS_AROUND_ALPHA = 2


class _Panel(NamedTuple):
    """`rows` have the name of their line under "_line"."""

    rows: pd.DataFrame
    x: str
    title: str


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
        ticks = _far_enough_apart(values, np.log(values) if ax.get_xscale() == "log" else values)
        ax.set_xticks(ticks, [*map(as_text, ticks)])
        ax.minorticks_off()
    ax.axhline(alpha, color="grey", linestyle="--", linewidth=0.8)
    ax.set(xlabel=literal(name), ylabel="rejection rate", ylim=(-0.02, 1.02))
    ax.grid(alpha=0.25)


def _far_enough_apart(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Those whose labels do not touch, from the last one down."""
    kept = [len(values) - 1]
    for i in reversed(range(len(values) - 1)):
        kept += [i] if places[kept[-1]] - places[i] >= 0.09 * np.ptp(places) else []
    return values[kept[::-1]]


def plot_study(
    table: pd.DataFrame,
    settings: list[str],
    alpha: float,
    colour_order: Sequence[str],
    x: str | None,
    ax: Axes | None,
    bands: bool | str,
    legend: bool,
    by_panel: str | Sequence[str] | None,
    muted: Sequence[str] = (),
) -> Figure:
    """The `muted` methods are drawn faintly, for reference."""
    (BOOLEAN | one_of("auto", "bars")).check("bands", bands)
    table = with_text_settings(table, settings)
    by_panel = [by_panel] if isinstance(by_panel, str) else None if by_panel is None else list(by_panel or ())
    if ax is not None and by_panel:
        raise ValueError("One ax cannot hold several panels. Leave out ax or panels.")
    panels, columns = _lay_out(table, settings, x, by_panel if ax is None else [])
    lines = pd.concat([panel.rows for panel in panels]).sort_index().drop_duplicates("_line")
    styles = line_styles(dict(zip(lines._line, lines.method, strict=True)), colour_order, muted)
    figure, axes = new_panels(len(panels), columns, sharey=True) if ax is None else (figure_of(ax), [ax])
    if ax is None and len(panels) == 1 and not is_numeric(table[panels[0].x]):
        figure.set_figwidth(np.clip(len(table) / 9, figure.get_figwidth(), 16))  # each bar needs its own room
    highest = max(alpha, table.ci_high.max())
    for place, (each, panel) in enumerate(zip(axes, panels, strict=True)):
        crowded = highest < _TYPE_I_RANGE and panel.rows._line.nunique() > _MOST_BANDS_AROUND_ALPHA
        _draw_panel(each, panel, styles, alpha, ("bars" if crowded else True) if bands == "auto" else bands)
        if highest < _TYPE_I_RANGE:
            each.set_ylim(-0.01 * highest, max(1.1 * highest, 2 * alpha))
        each.set(title=literal(panel.title), ylabel="" if place % columns else each.get_ylabel())
    if legend:
        add_legend(figure, ax, styles)
    return figure


def _lay_out(
    table: pd.DataFrame, settings: list[str], x: str | None, by_panel: list[str] | None
) -> tuple[list[_Panel], int]:
    """The panels, and how many stand in a row. Each problem has its own settings, and so its own axis."""
    for column in by_panel or ():
        check_setting("panels", column, ["method", *settings])
    problems = [rows for _, rows in table.groupby("problem", sort=False)] if "problem" in settings else [table]
    if x is None and len(problems) > 1 and not any(varying(rows, settings) for rows in problems):
        x = "problem"
    if x is not None:
        check_setting("x", x, settings)
        if x in (by_panel or ()):
            raise ValueError(f"{x!r} is both x and among the panels. Keep one.")
    if x == "problem" or (by_panel is not None and "problem" not in by_panel):
        problems = [table]
    named = ["problem"] if len(problems) > 1 else []
    panels, widths = [], set()
    for rows in problems:
        free = [column for column in settings if column not in ("problem", *(by_panel or ()))] or ["n"]
        along = x or max(free, key=lambda c: (rows[c].nunique() > 1, rows[c].notna().all(), rows[c].nunique()))
        others = varying(rows, settings, besides=[along])
        if along == "problem":  # a column with one value for each problem only describes that problem
            others = [column for column in others if rows.groupby("problem")[column].nunique().max() > 1]
        split = [column for column in by_panel or () if column not in named]
        if by_panel is None:
            split = [column for column in others if rows[column].notna().all()]
            while split and len(problems) * rows.groupby(split).ngroups > _MOST_PANELS:
                split.pop()
        by_line = ["method", *(column for column in others if column not in split)]
        rows = rows.assign(_line=[", ".join(captions(row, by_line)) for _, row in rows.iterrows()])
        parts = [part for _, part in rows.groupby(split, sort=False, dropna=False)] if split else [rows]
        panels += [_Panel(part, along, ", ".join(captions(part.iloc[0], named + split))) for part in parts]
        widths.add(rows[split[-1]].nunique(dropna=False) if len(split) > 1 else len(parts))
    if len(panels) > _MOST_PANELS_ASKED:
        raise ValueError(f"That makes {len(panels)} panels. Give other panels, or choose rows with study.select.")
    # A design that crosses two settings gets a row for each value of the first.
    width = widths.pop() if len(widths) == 1 else 1
    width = 4 if width == 2 and len(panels) > 12 else width
    return panels, width if 1 < width <= 4 else {4: 2, 8: 4}.get(len(panels), 3 if len(panels) < 10 else 4)


def _draw_panel(ax: Axes, panel: _Panel, styles: Mapping[str, Style], alpha: float, bands: bool | str) -> None:
    table, x, _ = panel
    levels = table[x].dropna().unique()
    ordered = is_numeric(table[x]) and len(levels) > 1
    # Bars stand side by side, so their levels are evenly spaced.
    spaced = bands == "bars" or not ordered
    levels = np.sort(levels) if ordered else levels
    lines = list(table.groupby("_line", sort=False))
    for number, (line, rows) in enumerate(lines):
        style = styles[str(line)]
        if rows[x].isna().all():  # a method without this field is the same throughout
            ax.axhline(rows.power.iloc[0], color=style.colour, linestyle=style.dashes)
            if bands:
                ax.axhspan(rows.ci_low.iloc[0], rows.ci_high.iloc[0], color=style.colour, alpha=0.13, linewidth=0)
            continue
        rows = rows.dropna(subset=x).sort_values(x) if ordered else rows.dropna(subset=x)
        places = rows[x].to_numpy()
        if spaced:
            places = pd.Index(levels).get_indexer(places) + 0.7 * ((number + 0.5) / len(lines) - 0.5)
        ax.plot(places, rows.power, **(style._replace(dashes="") if spaced else style).keywords)
        if bands and (spaced or len(rows) == 1):
            ax.vlines(places, rows.ci_low, rows.ci_high, color=style.colour, linewidth=1)
        elif bands and not style.muted:
            shade = min(0.13, 0.8 / len(lines))
            ax.fill_between(places, rows.ci_low, rows.ci_high, color=style.colour, alpha=shade, linewidth=0)
    finish_axes(ax, x, [] if spaced else levels, alpha)
    if spaced and len(levels):
        _space_evenly(ax, [literal(as_text(level)) for level in levels])


def _space_evenly(ax: Axes, names: list[str]) -> None:
    ax.set_xticks(range(len(names)), names)
    if sum(map(len, names)) > 40:
        ax.set_xticklabels(names, rotation=45, ha="right", size=8)
    ax.set_xticks(np.arange(len(names) - 1) + 0.5, minor=True)
    ax.set_xlim(-0.5, len(names) - 0.5)
    ax.tick_params(axis="x", which="minor", length=0)
    ax.grid(False, axis="x")
    ax.grid(True, axis="x", which="minor", alpha=0.25)
