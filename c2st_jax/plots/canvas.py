"""What all plots share: panels, the escaping of users' text, the styles of lines, and legends outside the axes.

A method keeps its colour in every plot, and its variants differ in shade, dashes and marker.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from c2st_jax.core.text import as_latex, one_line

BLUE = "#2166ac"
RED = "#b2182b"
PALE_BLUE = "#4d7ea8"
GREY = "#bbbbbb"
REFERENCE_LINE: dict[str, Any] = {"color": "grey", "linestyle": "--", "linewidth": 0.8}

# The first twelve colours are the easiest to tell apart. Grey is kept for reference lines.
_COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b"),
    *("#e377c2", "#17becf", "#bcbd22", "#000000", "#1b1f8a", "#0b6b5d"),
    *("#f2c200", "#c2007a", "#6fdc6f", "#8fb8ff", "#5c0a14", "#ff9d8a"),
)
_MARKERS = "osD^vPX<>*h"
_DASHES = ("-", "--", "-.", ":")
_SHADE_RANGE = 0.4
_LEGEND_MARGIN_INCHES = 0.3
_LEGEND_LOOK = {"frameon": False, "handlelength": 2.6, "columnspacing": 1.4, "fontsize": 9}


def new_panels(count: int, columns: int = 3, ax: Axes | None = None, **options: Any) -> tuple[Figure, list[Axes]]:
    """Return a new figure and its panels. If the user gave an `ax`, that is the only panel."""
    if ax is not None:
        return figure_of(ax), [ax]
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    size = (5.6 if count == 1 else 4.6 * columns, 3.6 * rows)
    figure, grid = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False, **options)
    for spare in grid.flat[count:]:
        spare.remove()
    if "inline" in plt.get_backend():
        plt.close(figure)  # A notebook shows the figure returned, and would otherwise show it twice.
    return figure, list(grid.flat[:count])


def figure_of(ax: Axes) -> Figure:
    assert ax.figure is not None
    return ax.figure.figure  # This is the top figure, even if the axes are in a subfigure.


def axes_or_new(ax: Axes | None) -> Any:
    _, (panel,) = new_panels(1, ax=ax)
    return panel


def literal(text: object, most: int | None = None) -> str:
    """Return the first `most` characters of a user's text, escaped so that matplotlib draws them as typed."""
    lines = [one_line(line) for line in str(text)[:most].splitlines()]
    if plt.rcParams["text.usetex"]:
        return "\n".join(map(as_latex, lines))
    return "\n".join(lines).replace("$", r"\$" if plt.rcParams["text.parse_math"] else "$")


class Style(NamedTuple):
    colour: str
    dashes: str
    marker: str
    muted: bool = False
    size: float = 4

    @property
    def keywords(self) -> dict[str, Any]:
        """The style as keywords of `Axes.plot`."""
        faint = {"linewidth": 1, "fillstyle": "none", "zorder": 1.9} if self.muted else {}
        return {"color": self.colour, "linestyle": self.dashes, "marker": self.marker, "markersize": self.size} | faint


def method_colour(method: str, order: Sequence[str]) -> str:
    return _COLOURS[order.index(method) % len(_COLOURS)]


def variant_style(colour: str, number: int, count: int, first_marker: int = 0) -> Style:
    """Return the style of one of `count` lines that share a colour."""
    if count > len(_DASHES):  # Dashes alone no longer tell them apart, so they also go from dark to light.
        shade = _SHADE_RANGE * (2 * number / (count - 1) - 1)
        colour = to_hex(tuple(np.array(to_rgb(colour)) * (1 - abs(shade)) + max(shade, 0)))
    return Style(colour, _DASHES[number % len(_DASHES)], _MARKERS[(first_marker + number) % len(_MARKERS)])


def line_styles(table: pd.DataFrame, order: Sequence[str], muted: Sequence[str] = ()) -> dict[str, Style]:
    """Return the style of each "_line" of the table. Its method's place in `order` decides its colour."""
    method_of = dict(zip(table._line, table.method, strict=True))
    styles = {}
    for line, method in method_of.items():
        siblings = [other for other, owner in method_of.items() if owner == method]
        style = variant_style(method_colour(method, order), siblings.index(line), len(siblings), order.index(method))
        styles[line] = style._replace(dashes="--", muted=True) if method in muted else style
    return styles


def add_legend(figure: Figure, ax: Axes | None, styles: Mapping[str, Style], more: Sequence[Artist] = ()) -> None:
    """Put the legend below a figure of ours, or beside the user's `ax`."""
    handles = [*(Line2D([], [], label=literal(name), **style.keywords) for name, style in styles.items()), *more]
    if ax is None:
        legend_below(figure, handles)
    else:
        _legend_beside(figure, ax, handles)


def legend_below(figure: Figure, handles: Sequence[Artist]) -> None:
    """The legend takes as few rows as the width allows. The figure grows, so that the panels keep their height."""
    width, height = figure.get_size_inches()
    column_counts = sorted({math.ceil(len(handles) / rows) for rows in range(1, len(handles) + 1)})
    for columns in reversed(column_counts[:8]):
        legend = _legend(figure, handles, loc="outside lower center", ncols=columns)
        legend_width, legend_height = np.divide(legend.get_window_extent().size, figure.dpi)
        if legend_width + _LEGEND_MARGIN_INCHES <= width or columns == 1:
            figure.set_size_inches(max(width, legend_width + _LEGEND_MARGIN_INCHES), height + legend_height)
            return
        legend.remove()


def _legend(owner: Figure | Axes, handles: Sequence[Artist], **placement: object) -> Legend:
    """The labels are filled in afterwards, because matplotlib 3.9 drops those that start with an underscore."""
    legend = owner.legend(handles, [""] * len(handles), **placement, **_LEGEND_LOOK)  # type: ignore[call-overload]
    for text, handle in zip(legend.texts, handles, strict=True):
        text.set_text(handle.get_label())
    return legend


def _legend_beside(figure: Figure, ax: Axes, handles: Sequence[Artist]) -> None:
    """The axes narrow to make room. A layout engine does that itself."""
    room = ax.get_window_extent()
    for columns in range(1, len(handles) + 1):
        legend = _legend(ax, handles, loc="upper left", bbox_to_anchor=(1, 1), ncols=columns)
        if legend.get_window_extent().height < 0.95 * room.height:
            break
    needed = legend.get_window_extent().x1 - room.x1
    if needed > room.width / 2:  # The curves would be squeezed out, so the figure widens.
        figure.set_figwidth(figure.get_figwidth() * 2 * needed / room.width)
    if figure.get_layout_engine() is None:
        box = ax.get_position()
        ax.set_position((box.x0, box.y0, box.width * (1 - needed / ax.get_window_extent().width), box.height))
