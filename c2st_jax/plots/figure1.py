"""Figure 1: our rejection rates as lines, and the paper's as open markers."""

from typing import Any

import pandas as pd
from matplotlib.lines import Line2D

from c2st_jax.plots.canvas import new_panels
from c2st_jax.plots.curves import draw_curve, finish_axes
from c2st_jax.plots.legends import legend_below

_TESTS = {
    "c2st_nn": ("C2ST-NN", "C3", "o"),
    "c2st_knn": ("C2ST-KNN", "C1", "s"),
    "me": ("ME", "C0", "D"),
    "mmd_linear": ("linear MMD", "C2", "^"),
    "ks": ("Kolmogorov-Smirnov", "C4", "v"),
    "kuiper": ("Kuiper", "C9", "P"),
    "mann_whitney": ("Mann-Whitney", "C5", "X"),
}
_PROBLEMS = {
    "gaussian_null": "Two equal Gaussians",
    "student_t": "Gaussian against Student",
    "sinusoid": "Sinusoid",
}
_SETTINGS = {
    "n": "rows in each sample",
    "df": "degrees of freedom",
    "noise": "noise",
    "frequency": "frequency",
}


def plot_figure1(table: pd.DataFrame, alpha: float) -> Any:
    figure, axes = new_panels(6)
    for ax, (panel, cells) in zip(axes, table.groupby("panel"), strict=True):
        problem, varied = cells.problem.iloc[0], cells.varied.iloc[0]
        for test, rows in cells.groupby("test"):
            _, colour, marker = _TESTS[str(test)]
            draw_curve(ax, rows[varied], rows.assign(power=rows.rejection_rate), color=colour, marker=".")
            ax.plot(rows[varied], rows.paper_rejection_rate, marker, color=colour, fillstyle="none", markersize=6)
        finish_axes(ax, _SETTINGS[varied], cells[varied], alpha)
        ax.set(title=f"({panel}) {_PROBLEMS[problem]}", ylabel="type-I error" if panel == "a" else "power")
    axes[0].set_ylim(-0.005, max(0.2, 1.2 * table.rejection_rate[table.panel == "a"].max()))
    handles = [Line2D([], [], color=c, marker=m, fillstyle="none", label=name) for name, c, m in _TESTS.values()]
    legend_below(figure, handles)
    figure.suptitle(
        f"Lines: c2st_jax, {table.trials.iloc[0]} trials, with 95% intervals.  "
        "Open markers: Lopez-Paz and Oquab (2017), 100 trials."
    )
    return figure
