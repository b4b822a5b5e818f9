"""An explanation of how two samples differ: in which features, and where.

`draw_change`, `draw_single` and `draw_pair` show one or two of the user's columns, from the data alone. `draw_map`
shows a fitted function, such as the witness, over one or two features. x is always blue, and y red.
"""

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter
from scipy.ndimage import gaussian_filter

from c2st_jax.core.column import Column
from c2st_jax.plots.canvas import BLUE, GREY, PALE_BLUE, RED, REFERENCE_LINE, axes_or_new, figure_of, literal

RowFunction: TypeAlias = Callable[[np.ndarray], np.ndarray]

_COLOURS = {"x": BLUE, "y": RED}
_SHIFTS = (-0.2, 0.2)  # A bar or a box stands left of its tick for x, and right of it for y.
_STAR: dict[str, Any] = {"color": "gold", "markeredgecolor": "black", "markersize": 13}
_MOST_CATEGORIES = 12
_FEW_VALUES = 8
_MOST_BINS = 48
_MOST_POINTS = 400
_LINE_CELLS = 200
_PLANE_CELLS = 70


class View(NamedTuple):
    """A map sees the pooled rows, of which the first n are x, along `axes`. Other features are held at `anchor`."""

    rows: np.ndarray
    n: int
    axes: list[int]
    names: list[str]
    anchor: np.ndarray


class _Scale(NamedTuple):
    """The part of a numeric column that is drawn. Rows beyond it are put at its ends."""

    low: float
    high: float
    is_log: bool

    @classmethod
    def of(cls, column: Column) -> Self:
        """The scale covers the central 90% of each sample, and as much again on either side if rows lie there."""
        sides = [side[~np.isnan(side)] for side in column.sides if not np.isnan(side).all()]
        pooled = np.concatenate(sides)
        low, high = np.quantile(pooled, [0.005, 0.995])
        is_log = bool(pooled.min() > 0 and high > 200 * low and column.kind == "numbers" and not column.origin)
        if is_log:
            sides = [np.log10(side) for side in sides]
        least, lower, upper, most = np.transpose([np.quantile(side, [0, 0.05, 0.95, 1]) for side in sides])
        low = np.maximum(least, 2 * lower - upper).min()
        high = np.minimum(most, 2 * upper - lower).max()
        if low == high:  # Nearly all rows are equal, so the few others are what there is to see.
            low, high = least.min(), most.max()
        if low == high:
            low, high = low - 1, high + 1
        return cls(10**low, 10**high, True) if is_log else cls(low, high, False)

    def edges(self, bins: int) -> np.ndarray:
        return (np.geomspace if self.is_log else np.linspace)(self.low, self.high, bins + 1)

    def label(self, axis: Axis, column: Column) -> None:
        has_far_values = ((column.values < self.low) | (column.values > self.high)).any()
        note = " (far values are drawn at the ends)" if has_far_values else ""
        axis.set_label_text(literal(column.name, 60) + note)
        if self.is_log:
            axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
        elif column.kind != "numbers" or column.origin:
            axis.set_major_locator(MaxNLocator(3))
            axis.set_major_formatter(FuncFormatter(lambda value, _: column.show(value, (self.high - self.low) / 4)))


def draw_importance(features: pd.DataFrame, ax: Axes | None) -> Figure:
    ax = axes_or_new(ax)
    places = -np.arange(len(features))
    ax.barh(places, features.importance, color=np.where(features.changed, PALE_BLUE, GREY))
    ax.set_yticks(places, [literal(name, 40) for name in features.feature])
    ax.set_xlabel("importance (grey: no clear change)")
    return figure_of(ax)


def draw_image(values: np.ndarray, shape: tuple[int, ...], title: str, ax: Axes | None) -> Figure:
    if len(shape) not in (2, 3) or math.prod(shape) != values.size:
        raise ValueError(f"shape must be (height, width[, channels]) with {values.size} cells in all; got {shape}.")
    ax = axes_or_new(ax)
    image = values.reshape(*shape[:2], -1).mean(2)
    figure_of(ax).colorbar(ax.imshow(image, cmap="RdBu_r", norm=CenteredNorm(0)), ax=ax)
    ax.set(title=title, xticks=[], yticks=[])
    return figure_of(ax)


def is_categorical(column: Column) -> bool:
    """Numbers that take only a few values are drawn as categories too."""
    return bool(column.levels) or len(np.unique(column.values)) <= _FEW_VALUES


def draw_change(columns: Sequence[Column], title: str, ax: Axes) -> None:
    """Draw one or two columns, under the words that describe their change."""
    if len(columns) == 2:
        draw_pair(columns[0], columns[1], ax)
    elif columns[0].texts is not None:
        _draw_words(columns[0], ax)
    elif is_categorical(columns[0]):
        _draw_bars(columns[0], ax)
    else:
        _draw_histograms(columns[0], ax)
    ax.set_title(literal("\n".join(textwrap.wrap(title, 58, max_lines=3))), fontsize="small", loc="left")


def draw_single(column: Column, ax: Axes, as_chance: bool) -> None:
    """Draw both samples' histograms, and over them which sample each value favours."""
    if column.texts is not None or is_categorical(column):
        (_draw_bars if column.texts is None else _draw_words)(column, ax)
        return
    scale = _Scale.of(column)
    values, label, centre = _balance([column], [scale], _LINE_CELLS, as_chance)
    behind = ax.twinx()
    _draw_histograms(column, behind)
    scale.label(ax.xaxis, column)
    ax.set(zorder=behind.get_zorder() + 1, facecolor="none", ylabel=label, ylim=(2 * centre - 1.03, 1.03))
    midpoints = scale.edges(2 * _LINE_CELLS)[1::2]
    ax.plot(midpoints, values, color="black")
    ax.axhline(centre, **REFERENCE_LINE)


def draw_pair(first: Column, second: Column, ax: Axes, as_chance: bool = True) -> None:
    if is_categorical(first) and is_categorical(second):
        _draw_table(first, second, ax)
    elif is_categorical(first):
        _draw_boxes(first, second, ax)
    elif is_categorical(second):
        _draw_boxes(second, first, ax)
    else:
        _draw_plane(first, second, ax, as_chance)


def _draw_bars(column: Column, ax: Axes) -> None:
    names, codes = _categories(column)
    shares = _shares(codes, column.n, len(names))
    for side, (sample, colour) in enumerate(_COLOURS.items()):
        ax.bar(np.arange(len(names)) + _SHIFTS[side], shares[side], 0.4, color=colour, label=sample)
    _name_ticks(ax.xaxis, names, column)
    _label_shares(ax)


def _draw_words(column: Column, ax: Axes) -> None:
    words, counts = column.moved_words(_MOST_CATEGORIES)
    if not words:  # Only the lengths are left to show.
        _draw_histograms(column, ax)
        return
    for side, (sample, colour) in enumerate(_COLOURS.items()):
        shares = counts[side] / max(np.count_nonzero(~np.isnan(column.sides[side])), 1)
        ax.bar(np.arange(len(words)) + _SHIFTS[side], shares, 0.4, color=colour, label=sample)
    _name_ticks(ax.xaxis, words, column)
    _label_shares(ax)


def _draw_histograms(column: Column, ax: Axes) -> None:
    scale = _Scale.of(column)
    missing = np.isnan(column.values)
    edges = scale.edges(int(np.clip(2 * np.sqrt(min(map(len, column.sides))), 10, _MOST_BINS)))
    if not scale.is_log and scale.high - scale.low <= 2 * _MOST_BINS and (column.values[~missing] % 1 == 0).all():
        edges = np.arange(np.floor(scale.low) - 0.5, scale.high + 1)  # Other bins would make a comb of whole numbers.
    for (sample, colour), side in zip(_COLOURS.items(), column.sides, strict=True):
        counts, _ = np.histogram(np.clip(side[~np.isnan(side)], edges[0], edges[-1]), edges)
        label = f"{sample}, {np.isnan(side).mean():.1%} missing" if missing.any() else sample
        ax.stairs(counts / len(side), edges, fill=True, color=colour, alpha=0.45, label=label)
    scale.label(ax.xaxis, column)
    _label_shares(ax)


def _draw_table(first: Column, second: Column, ax: Axes) -> None:
    across, across_codes = _categories(first)
    down, down_codes = _categories(second)
    in_x, in_y = _shares(down_codes * len(across) + across_codes, first.n, len(across) * len(down))
    image = ax.imshow((in_y - in_x).reshape(len(down), -1), cmap="RdBu_r", norm=CenteredNorm(0), aspect="auto")
    figure_of(ax).colorbar(image, ax=ax, label="share of y less share of x", format=PercentFormatter(1))
    _name_ticks(ax.xaxis, across, first)
    _name_ticks(ax.yaxis, down, second)


def _draw_boxes(category: Column, number: Column, ax: Axes) -> None:
    names, codes = _categories(category)
    is_y = np.arange(len(codes)) >= number.n
    missing = np.isnan(number.values)
    for side, (sample, colour) in enumerate(_COLOURS.items()):
        boxes = [(codes == code) & (is_y == side) for code in range(len(names))]
        places = np.arange(len(names)) + _SHIFTS[side]
        style = {"patch_artist": True, "boxprops": {"facecolor": colour, "alpha": 0.6}, "medianprops": {"color": "k"}}
        values = [number.values[rows & ~missing] for rows in boxes]
        ax.boxplot(values, positions=places, widths=0.34, showfliers=False, label=sample, **style)  # type: ignore[arg-type]
        for place, rows in zip(places, boxes, strict=True):
            if missing.any() and rows.any():
                note = ax.text(place, 0.01, f"{missing[rows].mean():.0%}", color=colour, size="xx-small", ha="center")
                note.set_transform(ax.get_xaxis_transform())
    _Scale.of(number).label(ax.yaxis, number)
    ax.set_ylabel(literal(number.name, 60) + (" (below: share missing)" if missing.any() else ""))
    ax.margins(y=0.1)
    _name_ticks(ax.xaxis, names, category)
    ax.legend(fontsize="small")


def _draw_plane(first: Column, second: Column, ax: Axes, as_chance: bool) -> None:
    across, up = _Scale.of(first), _Scale.of(second)
    values, label, centre = _balance([first, second], [across, up], _PLANE_CELLS, as_chance)
    edges = across.edges(_PLANE_CELLS), up.edges(_PLANE_CELLS)
    image = ax.pcolormesh(*edges, values.T, cmap="RdBu_r", norm=CenteredNorm(centre))
    figure_of(ax).colorbar(image, ax=ax, label=label)
    _scatter_samples(ax, _clipped_samples([first, second], [across, up]))
    across.label(ax.xaxis, first)
    up.label(ax.yaxis, second)
    ax.legend(loc="upper right", fontsize="small")


def _balance(columns: list[Column], scales: list[_Scale], cells: int, as_chance: bool) -> tuple[np.ndarray, str, float]:
    """Return P(y), or else P(y) - P(x), in each cell, with its label and its value where the samples agree.

    The samples weigh equally, and each has a Gaussian kernel density estimate. Its bandwidth shrinks at the rate of
    Scott's rule, from a heuristic constant. About a row of each sample is added, to fade the map where rows are few.
    """
    samples = [rows[~np.isnan(rows).any(1)] for rows in _clipped_samples(columns, scales)]
    fewest = max(min(map(len, samples)), 1)
    bandwidth = cells * 0.14 * fewest ** (-1 / (4 + len(columns)))
    edges = [scale.edges(cells) for scale in scales]
    x, y = (gaussian_filter(np.histogramdd(rows, edges)[0] / max(len(rows), 1), bandwidth) for rows in samples)
    one_row = 1 / (fewest * (2.5 * bandwidth) ** len(columns))  # This is the peak of its kernel.
    balance = (y - x) / (y + x + 2 * one_row)
    return ((1 + balance) / 2, "P(y)", 0.5) if as_chance else (balance, "P(y) - P(x)", 0.0)


def _clipped_samples(columns: list[Column], scales: list[_Scale]) -> list[np.ndarray]:
    clipped = [np.clip(column.values, scale.low, scale.high) for column, scale in zip(columns, scales, strict=True)]
    return np.split(np.column_stack(clipped), [columns[0].n])


def _scatter_samples(ax: Axes, samples: list[np.ndarray]) -> None:
    for (sample, colour), rows in zip(_COLOURS.items(), samples, strict=True):
        shown = rows[:: math.ceil(len(rows) / _MOST_POINTS)]
        ax.scatter(shown[:, 0], shown[:, 1], s=9, color=colour, edgecolors="white", linewidths=0.3, label=sample)


def _categories(column: Column) -> tuple[list[str], np.ndarray]:
    """Return the categories' names, and each row's code among them. Of many, those that moved most are kept."""
    values, codes = np.unique(column.values, return_inverse=True)
    names = ["missing" if np.isnan(value) else literal(column.show(value), 24) for value in values]
    if len(names) <= _MOST_CATEGORIES:
        return names, codes
    in_x, in_y = _shares(codes, column.n, len(names))
    kept = np.sort(np.argsort(-np.abs(np.sqrt(in_y) - np.sqrt(in_x)))[: _MOST_CATEGORIES - 1])
    new_codes = np.full(len(names), len(kept))
    new_codes[kept] = np.arange(len(kept))
    return [*(names[code] for code in kept), "all others"], new_codes[codes]


def _shares(codes: np.ndarray, n: int, count: int) -> list[np.ndarray]:
    return [np.bincount(side, minlength=count) / max(len(side), 1) for side in np.split(codes, [n])]


def _name_ticks(axis: Axis, names: list[str], column: Column) -> None:
    is_crowded = axis.axis_name == "x" and sum(map(len, names)) > 40  # type: ignore[attr-defined]
    slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if is_crowded else {}
    axis.set_ticks(range(len(names)), names, **slant)
    axis.set_label_text(literal(column.name, 60))


def _label_shares(ax: Axes) -> None:
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_ylabel("share of the sample")
    ax.legend(fontsize="small")


def draw_map(
    view: View, function: RowFunction, label: str, centre: float | None, marks: np.ndarray | None, ax: Axes | None
) -> Figure:
    """Draw `function` over the view, with stars at `marks`. `centre` is its value where the samples agree, if any."""
    ax = axes_or_new(ax)
    is_line = len(view.axes) == 1
    grids = [_grid_along(view.rows[:, axis], 300 if is_line else _PLANE_CELLS) for axis in view.axes]
    mesh = np.meshgrid(*grids)
    places = np.tile(view.anchor, (mesh[0].size, 1))
    places[:, view.axes] = np.column_stack([coordinate.ravel() for coordinate in mesh])
    values = function(places).reshape(mesh[0].shape)
    samples = np.split(view.rows[:, view.axes], [view.n])
    marks = np.empty((0, len(view.axes))) if marks is None else marks[:, view.axes]
    if is_line:
        _draw_histograms_behind(ax, samples, grids[0][::7])
        ax.plot(grids[0], values, color="black")
        if centre is not None:
            ax.axhline(centre, **REFERENCE_LINE)
        ax.plot(marks[:, 0], np.interp(marks[:, 0], grids[0], values), "*", **_STAR)
        ax.set_ylabel(label)
    else:
        cmap, norm = ("YlGn", None) if centre is None else ("RdBu_r", CenteredNorm(centre))
        image = ax.pcolormesh(*grids, values, shading="gouraud", cmap=cmap, norm=norm)
        figure_of(ax).colorbar(image, ax=ax, label=label)
        _scatter_samples(ax, samples)
        if len(marks):
            ax.plot(*marks.T, "*", **_STAR, label="locations")
        ax.legend(loc="upper right", fontsize="small")
        ax.set(ylabel=literal(view.names[1]), ylim=grids[1][[0, -1]])
    ax.set(xlabel=literal(view.names[0]), xlim=grids[0][[0, -1]])
    return figure_of(ax)


def _grid_along(values: np.ndarray, count: int) -> np.ndarray:
    low, high = np.quantile(values, [0.002, 0.998])  # A few far rows must not squeeze the rest.
    margin = 0.08 * (high - low) or 1.0
    return np.linspace(low - margin, high + margin, count)


def _draw_histograms_behind(ax: Axes, samples: list[np.ndarray], edges: np.ndarray) -> None:
    behind = ax.twinx()
    for (sample, colour), rows in zip(_COLOURS.items(), samples, strict=True):
        shares = np.full(len(rows), 1 / len(rows))
        behind.hist(rows[:, 0], edges.tolist(), weights=shares, color=colour, alpha=0.3, label=sample)
    behind.set_yticks([])
    behind.legend(loc="upper right")
    ax.set(zorder=behind.get_zorder() + 1, facecolor="none")
