"""A study's table as pictures: power curves, calibration, heat maps, times, a planned size or effect, and Figure 1.

The settings that vary go along an axis, across panels, or into the names of the lines. Those names are kept in a
column "_line" of the table.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import scipy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.transforms import ScaledTranslation
from numpy.typing import ArrayLike

from c2st_jax.core.fields import BOOLEAN, one_of, suggest
from c2st_jax.core.text import as_text, as_texts, captions
from c2st_jax.plots import canvas
from c2st_jax.plots.canvas import REFERENCE_LINE, Style, axes_or_new, figure_of, literal, new_panels, variant_style

Names: TypeAlias = Sequence[str]

_MOST_PANELS = 24
_MOST_PANELS_ASKED = 100
_MOST_NAMED_LINES = 24
_MOST_VARIANTS = 6  # More lines of one colour cannot be told apart, so they go to further panels.
_MOST_HEATMAP_TICKS = 24
_INCHES_A_CELL = 0.42, 0.22
_MOST_BANDS = 6
# Curves that are within this share of the axis hide each other, and are set this many points apart.
_HIDDEN = 0.015
_DODGE_POINTS = 3.5
_TYPE_I_RANGE = 0.25  # Rates that all lie below it could not be read on an axis up to 1.
_MOST_BANDS_AROUND_ALPHA = 2
_BAND_OPACITY = 0.13

# Each test of Figure 1 has a name, a colour and a marker.
_PAPER_TESTS = {
    "c2st_nn": ("C2ST-NN", "C3", "o"),
    "c2st_knn": ("C2ST-KNN", "C1", "s"),
    "me": ("ME", "C0", "D"),
    "mmd_linear": ("linear MMD", "C2", "^"),
    "ks": ("Kolmogorov-Smirnov", "C4", "v"),
    "kuiper": ("Kuiper", "C9", "P"),
    "mann_whitney": ("Mann-Whitney", "C5", "X"),
}
_TITLE_OF = {"gaussian_null": "Two equal Gaussians", "student_t": "Gaussian against Student", "sinusoid": "Sinusoid"}
_PAPER_SETTINGS = {"n": "rows in each sample", "df": "degrees of freedom", "noise": "noise", "frequency": "frequency"}


class _Panel(NamedTuple):
    rows: pd.DataFrame
    x: str
    title: str
    joined: bool  # Points that differ in other settings too are not joined by a line.


def plot_study(
    table: pd.DataFrame,
    settings: Names,
    alpha: float,
    colour_order: Names,
    x: str | None,
    ax: Axes | None,
    bands: bool | str,
    legend: bool,
    by_panel: str | Names | None,
    muted: Names = (),
) -> Figure:
    """Draw rejection rates against a setting. The `muted` methods are drawn faintly, for reference."""
    (BOOLEAN | one_of("auto", "bars")).check("bands", bands)
    table = with_text_settings(table, settings)
    if by_panel is not None:
        by_panel = [by_panel] if isinstance(by_panel, str) else list(by_panel or ())
    if ax is not None and by_panel:
        raise ValueError("One ax cannot hold several panels. Leave out ax or panels.")
    panels, columns = _lay_out(table, settings, x, by_panel if ax is None else [])
    lines = pd.concat([panel.rows for panel in panels]).sort_index().drop_duplicates("_line")
    styles = canvas.line_styles(lines, colour_order, muted)
    figure, axes = new_panels(len(panels), columns, ax, sharey=True)
    if ax is None and len(panels) == 1 and not _is_numeric(table[panels[0].x]):
        figure.set_figwidth(np.clip(len(table) / 9, figure.get_figwidth(), 16))  # Each bar needs its own room.
    highest = max(alpha, table.ci_high.max())
    for place, (panel_ax, panel) in enumerate(zip(axes, panels, strict=True)):
        is_crowded = highest < _TYPE_I_RANGE and panel.rows._line.nunique() > _MOST_BANDS_AROUND_ALPHA
        reach = 1.1 * highest if highest < _TYPE_I_RANGE else 1
        _draw_panel(panel_ax, panel, styles, alpha, "bars" if bands == "auto" and is_crowded else bands, reach)
        if highest < _TYPE_I_RANGE:
            panel_ax.set_ylim(-0.01 * highest, max(1.1 * highest, 2 * alpha))
        panel_ax.set(title=literal(panel.title), ylabel="" if place % columns else panel_ax.get_ylabel())
    if legend:
        dashed = Line2D([], [], color="0.2", linestyle="--", linewidth=1, label="dashed: as published")
        canvas.add_legend(figure, ax, styles, [dashed] if muted else [])
    return figure


def _lay_out(table: pd.DataFrame, settings: Names, x: str | None, by_panel: Names | None) -> tuple[list[_Panel], int]:
    """Return the panels, and how many stand in a row. Each problem has its own settings, and so its own axis."""
    for column in by_panel or ():
        _check_setting("panels", column, ["method", *settings])
    problems = [rows for _, rows in table.groupby("problem", sort=False)] if "problem" in settings else [table]
    if x is None and len(problems) > 1 and not any(varying(rows, settings) for rows in problems):
        x = "problem"
    if x is not None:
        _check_setting("x", x, settings)
        if x in (by_panel or ()):
            raise ValueError(f"{x!r} is both x and among the panels. Keep one.")
    if x == "problem" or (by_panel is not None and "problem" not in by_panel):
        problems = [table]
    named = ["problem"] if len(problems) > 1 else []
    panels = []
    widths = set()
    for rows in problems:
        free = [column for column in settings if column not in ("problem", *(by_panel or ()))] or ["n"]
        along = x or _best_axis(rows, free)
        others = varying(rows, settings, besides=[along])
        if along == "problem":  # A column with one value for each problem only describes that problem.
            others = [column for column in others if rows.groupby("problem")[column].nunique().max() > 1]
        scattered = [column for column in others if column not in (by_panel or ()) and _scatters(rows, along, column)]
        others = [column for column in others if column not in scattered]
        split = [column for column in by_panel or () if column not in named]
        if by_panel is None:
            split = [column for column in others if rows[column].notna().all()]
            while split and len(problems) * rows.groupby(split).ngroups > _MOST_PANELS:
                split.pop()
            if not scattered:
                split += _crowding(rows, split, [c for c in others if c not in split], _MOST_PANELS // len(problems))
        rows = _with_line_names(rows, ["method", *(column for column in others if column not in split)])
        parts = _parts(rows, split, shares_blanks=by_panel is None)
        axes = [along, *scattered] if x is None and by_panel is None else [along]
        for part, axis in itertools.product(parts, axes):
            panels.append(_Panel(part, axis, ", ".join(captions(part.iloc[0], named + split)), not scattered))
        a_row = rows[split[-1]].nunique(dropna=by_panel is None) if len(split) > 1 else len(parts)
        widths.add(len(axes) if len(axes) > 1 else a_row)
    if len(panels) > _MOST_PANELS_ASKED:
        raise ValueError(f"That makes {len(panels)} panels. Give other panels, or choose rows with study.select.")
    return panels, _panels_in_a_row(len(panels), widths.pop() if len(widths) == 1 else 1)


def _crowding(rows: pd.DataFrame, split: Names, fields: Names, most_panels: int) -> list[str]:
    """Return the fields to spread over panels as well, so that no method has too many lines in one."""
    taken: list[str] = []
    left = sorted(fields, key=lambda name: rows[name].nunique())
    while len(left) > 1 and rows.drop_duplicates(["method", *left]).method.value_counts().max() > _MOST_VARIANTS:
        if not 0 < rows.groupby([*split, *taken, left[0]]).ngroups <= most_panels:
            break
        taken.append(left.pop(0))
    return taken


def _parts(rows: pd.DataFrame, split: Names, shares_blanks: bool) -> list[pd.DataFrame]:
    """Return the rows of each panel. A method without one of these fields may stand in every panel."""
    if not split:
        return [rows]
    if not shares_blanks:
        return [part for _, part in rows.groupby(list(split), sort=False, dropna=False)]
    blanks, parts = rows[rows[list(split)].isna().any(axis=1)], []
    for values, part in rows.groupby(list(split), sort=False):
        fits = (blanks[list(split)].isna() | (blanks[list(split)] == list(values))).all(axis=1)
        parts.append(pd.concat([part, blanks[fits]]) if len(blanks) else part)
    return parts


def _scatters(rows: pd.DataFrame, along: str, column: str) -> bool:
    """Say whether two settings change together, as in a random search, so that a line for each value would be a dot."""
    pairs = rows[[along, column]].dropna().drop_duplicates()
    are_fields = {along, column}.isdisjoint({"n", "m", "problem"})
    return are_fields and pairs[along].nunique() > 1 and len(pairs) < 2 * pairs[column].nunique()


def _best_axis(rows: pd.DataFrame, settings: Names) -> str:
    """Prefer a setting that varies, then one that every method has, and then the one with most values."""
    return max(settings, key=lambda name: (rows[name].nunique() > 1, rows[name].notna().all(), rows[name].nunique()))


def _panels_in_a_row(count: int, natural: int) -> int:
    """The `natural` number gives each problem, or each value of the first of two crossed settings, a row of its own."""
    if natural == 2 and count > 12:
        return 4
    if 2 <= natural <= 4:
        return natural
    if count == 4:
        return 2
    return 4 if count == 8 or count >= 10 else 3


def _draw_panel(
    ax: Axes, panel: _Panel, styles: Mapping[str, Style], alpha: float, bands: bool | str, reach: float
) -> None:
    """`reach` is the highest rate on the axis."""
    table, x = panel.rows, panel.x
    levels = table[x].dropna().unique()
    ordered = _is_numeric(table[x]) and len(levels) > 1
    # Bars stand side by side, so their levels are evenly spaced.
    spaced = bands == "bars" or not ordered
    levels = np.sort(levels) if ordered else levels
    lines = list(table.groupby("_line", sort=False))
    curves: list[Line2D] = []
    for number, (line, rows) in enumerate(lines):
        style = styles[str(line)]
        if rows[x].isna().all():  # A method without this field is the same throughout.
            # Its marker and interval have a place of their own along it, so that equal baselines all show.
            first, place = rows.iloc[0], (number + 0.5) / len(lines)
            baseline = ax.axhline(first.power, **style.keywords | {"linewidth": 0.8}, markevery=[1])
            baseline.set_data([0, place, 1], [first.power] * 3)
            if bands:
                ends = [first.ci_low, first.ci_high]
                ax.add_line(
                    Line2D([place] * 2, ends, color=style.colour, linewidth=0.8, transform=baseline.get_transform())
                )
            continue
        rows = rows.dropna(subset=x).sort_values(x) if ordered else rows.dropna(subset=x)
        places = rows[x].to_numpy()
        if spaced:
            places = pd.Index(levels).get_indexer(places) + 0.7 * ((number + 0.5) / len(lines) - 0.5)
        curves += ax.plot(
            places, rows.power, **(style._replace(dashes="") if spaced or not panel.joined else style).keywords
        )
        if bands and (spaced or not panel.joined or len(rows) == 1):
            ax.vlines(places, rows.ci_low, rows.ci_high, color=style.colour, linewidth=1)
        elif bands and not style.muted and (bands is True or len(lines) <= _MOST_BANDS):
            opacity = min(_BAND_OPACITY, 0.8 / len(lines))
            ax.fill_between(places, rows.ci_low, rows.ci_high, color=style.colour, alpha=opacity, linewidth=0)
    _finish_axes(ax, x, [] if spaced else levels, alpha)
    if not spaced:
        _uncover(ax, curves, _HIDDEN * reach)
    if spaced and len(levels):
        _space_evenly(ax, [literal(as_text(level)) for level in levels])


def _uncover(ax: Axes, curves: Sequence[Line2D], near: float) -> None:
    """Move curves that coincide a little apart along x, and widen those below, so that each can be seen."""
    groups: list[list[Line2D]] = []
    for curve in curves:
        rates = pd.Series(np.asarray(curve.get_ydata(), float), np.asarray(curve.get_xdata())).groupby(level=0).first()
        for group in groups:
            others = (np.interp(rates.index, *np.asarray(other.get_xydata()).T) for other in group)
            if any((np.abs(rates - other) <= near).all() for other in others):
                group.append(curve)
                break
        else:
            groups.append([curve])
    for group in groups:
        step = min(_DODGE_POINTS, 24 / len(group)) / 72
        for number, curve in enumerate(group if len(group) > 1 else ()):
            shift = ScaledTranslation((number - (len(group) - 1) / 2) * step, 0, figure_of(ax).dpi_scale_trans)
            extra = min(1.6, 5 / len(group)) * (len(group) - 1 - number)
            curve.set(transform=ax.transData + shift, linewidth=curve.get_linewidth() + extra)
            curve.set(markersize=curve.get_markersize() + extra, zorder=curve.get_zorder() - extra / 100)


def _space_evenly(ax: Axes, names: list[str]) -> None:
    ax.set_xticks(range(len(names)), names)
    if sum(map(len, names)) > 40:
        ax.set_xticklabels(names, rotation=45, ha="right", size=8)
    ax.set_xticks(np.arange(len(names) - 1) + 0.5, minor=True)
    ax.set_xlim(-0.5, len(names) - 0.5)
    ax.tick_params(axis="x", which="minor", length=0)
    ax.grid(False, axis="x")
    ax.grid(True, axis="x", which="minor", alpha=0.25)


def plot_calibration(
    table: pd.DataFrame,
    settings: Names,
    pvalues: np.ndarray,
    alpha: float,
    colour_order: Names,
    ax: Axes | None,
    legend: bool,
) -> Figure:
    """Draw the distribution function of each setting's p-values, against the band of a uniform one."""
    table = with_text_settings(table, settings).reset_index(drop=True)
    table = table.assign(_count=(~np.isnan(pvalues)).sum(1)).query("_count > 0")
    if table.empty:
        raise ValueError("The study has no p-values to plot: its trials have failed or are unfinished.")
    varied = varying(table, settings)
    split = [] if ax else _crowding(table, ["method"], varied, _MOST_PANELS)
    table = _with_line_names(
        table, [name for name in varied if name not in split] if ax is None else ["method", *varied]
    )
    names = list(table._line.unique())
    if ax is None:  # Each method has a panel, so the legend is in grey, and tells only the settings apart.
        panels = [rows for _, rows in table.groupby(["method", *split], sort=False, dropna=False)]
        styles = {name: variant_style("0.35", number, len(names)) for number, name in enumerate(names)}
    else:
        panels = [table]
        styles = canvas.line_styles(table, colour_order)
    figure, axes = new_panels(len(panels), 4 if len(panels) > 6 else 3, ax, sharey=True)
    lowest = min(1 / table._count.max(), alpha / 5)
    levels = np.union1d(np.geomspace(lowest, 1, 400), [alpha])
    for panel, rows in zip(axes, panels, strict=True):
        count = rows._count.min()
        low, high = (end / count for end in scipy.stats.binom.interval(0.95, count, levels))
        panel.fill_between(levels, low, high, color="grey", alpha=0.2, linewidth=0)
        panel.plot(levels, levels, color="grey", linewidth=0.8)
        for index, row in rows.iterrows():
            rates = np.searchsorted(np.sort(pvalues[index]), levels, side="right") / row._count
            colour = canvas.method_colour(row.method, colour_order)
            style = variant_style(colour, names.index(row._line), len(names)) if ax is None else styles[row._line]
            panel.plot(levels, rates, **style.keywords, markevery=0.15, label=literal(row._line))
        title = ", ".join([rows.method.iloc[0], *captions(rows.iloc[0], split)])
        panel.axvline(alpha, **REFERENCE_LINE)
        panel.set(xscale="log", yscale="log", xlim=(lowest, 1), ylim=(lowest, 1.05))
        panel.set(xlabel="level", ylabel="rejection rate", title=literal(title) if ax is None else "")
    if legend:
        named = {name: style for name, style in styles.items() if name and len(names) <= _MOST_NAMED_LINES}
        canvas.add_legend(figure, ax, named, [Patch(color="grey", alpha=0.2, label="uniform, 95% at each level")])
    return figure


def plot_heatmap(table: pd.DataFrame, settings: Names, x: str, y: str, ax: Axes | None) -> Figure:
    _check_setting("x", x, settings)
    _check_setting("y", y, settings)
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
    across, up = (np.unique(values) if _is_numeric(values) else values.unique() for values in (table[x], table[y]))
    columns = min(len(panels), 1 if len(across) > 12 else _panels_in_a_row(len(panels), 1))
    figure, axes = new_panels(len(panels), columns, ax)
    if ax is None:  # Each cell needs room for its number.
        cells = np.minimum([len(across), len(up)], _MOST_HEATMAP_TICKS)
        needed = (cells * _INCHES_A_CELL + (1.4, 1.0)) * (columns, math.ceil(len(panels) / columns))
        figure.set_size_inches(np.maximum(figure.get_size_inches() * (1, 0.7 if len(panels) > 6 else 1), needed))
    for panel, rows in zip(axes, panels, strict=True):
        grid = rows.groupby([y, x]).power.first().unstack().reindex(index=up, columns=across)
        image = _draw_grid(panel, grid, _MOST_HEATMAP_TICKS if ax is None else 10)
        title = ", ".join([rows.method.iloc[0], *captions(rows.iloc[0], others)])
        panel.set(xlabel=literal(x), ylabel=literal(y), title=literal(title))
    figure.colorbar(image, ax=axes, label="rejection rate", shrink=min(1, 2 * columns / len(panels)))
    return figure


def _draw_grid(ax: Axes, grid: pd.DataFrame, most: int) -> AxesImage:
    """An axis has room for the labels and numbers of `most` cells."""
    image = ax.imshow(grid.to_numpy(float), origin="lower", aspect="auto", vmin=0, vmax=1, cmap="viridis")
    for axis, levels in ((ax.xaxis, grid.columns), (ax.yaxis, grid.index)):
        shown = range(0, len(levels), math.ceil(len(levels) / most))
        axis.set_ticks(shown, [literal(as_text(levels[i])) for i in shown])
    if sum(len(label.get_text()) for label in ax.get_xticklabels()) > 36:
        ax.tick_params(axis="x", labelrotation=60)
    if max(grid.shape) <= most:
        for (row, column), rate in np.ndenumerate(grid.to_numpy(float)):
            if not np.isnan(rate):
                colour = "black" if rate > 0.6 else "white"
                ax.text(column, row, f"{rate:.2f}", ha="center", va="center", color=colour, fontsize=8)
    return image


def plot_time(
    table: pd.DataFrame, method_keys: Names, point_keys: Names, colour_order: Names, ax: Axes | None, legend: bool
) -> Figure:
    """Draw power against time. Each line has a point for each value of `point_keys`, at the means of its rows."""
    table = with_text_settings(table, method_keys).dropna(subset=["seconds_per_trial", "power"])
    if table.empty:
        cause = "they have failed, or were stored without times"
        raise ValueError(f"The study has no timed trials: {cause}. Run it afresh.")
    table = _with_line_names(table, ["method", *method_keys])
    styles = canvas.line_styles(table, colour_order)
    figure, (panel,) = new_panels(1, ax=ax)
    for line, rows in table.groupby("_line", sort=False):
        points = rows.groupby(["_line", *point_keys])[["seconds_per_trial", "power"]].mean()
        panel.plot(points.seconds_per_trial, points.power, **styles[str(line)]._replace(size=6).keywords)
    panel.set(xscale="log", xlabel="seconds a trial", ylabel="mean power", ylim=(-0.02, 1.02))
    decades = np.log10(table.seconds_per_trial)
    panel.set_xlim(10 ** np.floor(decades.min() - 0.05), 10 ** np.ceil(decades.max() + 0.05))
    panel.grid(alpha=0.25)
    if legend:
        canvas.add_legend(figure, ax, styles)
    return figure


def plot_plan(
    table: pd.DataFrame,
    x: str,
    target: float,
    alpha: float,
    answer: float | None,
    interval: tuple[float, float],
    ax: Axes | None,
    extrapolated: bool = False,
) -> Figure:
    """Draw the power curve behind an `answer` for the column x, whose uncertainty is the `interval`."""
    ax = axes_or_new(ax)
    _draw_curve(ax, table[x], table, "C0", "o", label="simulated")
    ax.axhline(target, color="black", linestyle=":", linewidth=1, label=f"target {target:g}")
    if answer is not None:
        value = f"{answer:,}" if isinstance(answer, int) else f"{answer:.4g}"
        ax.axvline(answer, color="C3", label=literal(f"{x} = {value}{', extrapolated' if extrapolated else ''}"))
        low, high = np.nan_to_num(interval, neginf=answer - abs(answer), posinf=answer + abs(answer))
        ax.axvspan(low, high, color="C3", alpha=_BAND_OPACITY, lw=0)
    _finish_axes(ax, x, table[x], alpha)
    ax.tick_params(axis="x", labelrotation=45)
    ax.legend(frameon=False)
    return figure_of(ax)


def plot_figure1(table: pd.DataFrame, alpha: float) -> Figure:
    """Draw our rejection rates as lines, and those of the paper's Figure 1 as open markers."""
    figure, axes = new_panels(6)
    for ax, (panel, cells) in zip(axes, table.groupby("panel"), strict=True):
        problem, varied = cells.problem.iloc[0], cells.varied.iloc[0]
        for test, rows in cells.groupby("test"):
            _, colour, marker = _PAPER_TESTS[str(test)]
            _draw_curve(ax, rows[varied], rows.assign(power=rows.rejection_rate), colour, ".")
            ax.plot(rows[varied], rows.paper_rejection_rate, marker, color=colour, fillstyle="none", markersize=6)
        _finish_axes(ax, _PAPER_SETTINGS[varied], cells[varied], alpha)
        ax.set(title=f"({panel}) {_TITLE_OF[problem]}", ylabel="type-I error" if panel == "a" else "power")
    axes[0].set_ylim(-0.005, max(0.2, 1.2 * table.rejection_rate[table.panel == "a"].max()))
    handles = [
        Line2D([], [], color=colour, marker=marker, fillstyle="none", label=name)
        for name, colour, marker in _PAPER_TESTS.values()
    ]
    canvas.legend_below(figure, handles)
    figure.suptitle(
        f"Lines: c2st_jax, {table.trials.iloc[0]} trials, with 95% intervals.  "
        "Open markers: Lopez-Paz and Oquab (2017), 100 trials."
    )
    return figure


def _is_numeric(values: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)


def with_text_settings(table: pd.DataFrame, settings: Names) -> pd.DataFrame:
    """Settings become floats, or else text. NaN marks a method or a problem without the field."""
    table = table.copy()
    for column in settings:
        values = table[column]
        table[column] = values.to_numpy(float, na_value=np.nan) if _is_numeric(values) else as_texts(values)
    return table


def _check_setting(argument: str, name: str, settings: Names) -> None:
    if name not in settings:
        raise ValueError(f"{argument} must be a setting of the study; got {name!r}. {suggest(str(name), settings)}")


def varying(table: pd.DataFrame, settings: Names, besides: Names = ()) -> list[str]:
    """Return the settings that have several values. A size that follows from the other is left out."""
    varied = [column for column in settings if column not in besides and table[column].nunique() > 1]
    leader, follower = ("m", "n") if "m" in besides else ("n", "m")
    if follower in varied and len(table[["n", "m"]].drop_duplicates()) == table[leader].nunique():
        varied.remove(follower)
    return varied


def _with_line_names(table: pd.DataFrame, columns: Names) -> pd.DataFrame:
    return table.assign(_line=[", ".join(captions(row, columns)) for _, row in table.iterrows()])


def _draw_curve(ax: Axes, places: pd.Series, rows: pd.DataFrame, colour: str, marker: str, label: str = "") -> None:
    """Draw `rows.power` with its interval: as a band, or as a bar when there is one point."""
    ax.plot(places, rows.power, markersize=4, color=colour, marker=marker, label=label)
    if len(rows) > 1:
        ax.fill_between(places, rows.ci_low, rows.ci_high, color=colour, alpha=_BAND_OPACITY, linewidth=0)
    else:
        ax.vlines(places, rows.ci_low, rows.ci_high, color=colour)


def _finish_axes(ax: Axes, name: str, settings: ArrayLike, alpha: float) -> None:
    """Label rates against a setting. A wide range of values gets a log scale, and a few values each get a tick."""
    values = np.unique(settings)
    if len(values) > 2 and values[0] > 0 and values[-1] / values[0] >= 10:
        ax.set_xscale("log")
    if 0 < len(values) <= 8:
        ticks = _far_enough_apart(values, np.log(values) if ax.get_xscale() == "log" else values)
        ax.set_xticks(ticks, [as_text(tick) for tick in ticks])
        ax.minorticks_off()
    ax.axhline(alpha, **REFERENCE_LINE)
    ax.set(xlabel=literal(name), ylabel="rejection rate", ylim=(-0.02, 1.02))
    ax.grid(alpha=0.25)


def _far_enough_apart(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return values whose labels do not touch, choosing from the last one down."""
    kept = [len(values) - 1]
    for i in reversed(range(len(values) - 1)):
        if places[kept[-1]] - places[i] >= 0.09 * np.ptp(places):
            kept.append(i)
    return values[kept[::-1]]
