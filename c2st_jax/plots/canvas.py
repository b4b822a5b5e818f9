"""Figures and axes."""

import math
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def new_panels(count: int, columns: int = 3, **options: Any) -> tuple[Any, list[Any]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    size = 4.6 * columns + (count == 1), 3.6 * rows
    figure, grid = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False, **options)
    for spare in grid.flat[count:]:
        spare.remove()
    if "inline" in plt.get_backend():
        plt.close(figure)  # a notebook shows the figure returned, and would otherwise show it twice
    return figure, list(grid.flat[:count])


def figure_of(ax: Axes) -> Figure:
    assert ax.figure is not None
    return ax.figure.figure  # the top figure, if the axes are in a subfigure


def axes_or_new(ax: Any) -> Any:
    return new_panels(1)[1][0] if ax is None else ax


def literal(text: Any) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return str(text).replace("$", r"\$")
