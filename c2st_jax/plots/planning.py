"""The power curve behind a sample size."""

import math
from typing import Any

import pandas as pd

from c2st_jax.plots.canvas import axes_or_new
from c2st_jax.plots.curves import draw_curve, finish_axes


def plot_plan(
    table: pd.DataFrame,
    target: float,
    alpha: float,
    n: int | None,
    interval: tuple[float, float],
    extrapolated: bool,
    ax: Any,
) -> Any:
    ax = axes_or_new(ax)
    draw_curve(ax, table.n, table, color="C0", marker="o", label="simulated")
    ax.axhline(target, color="black", linestyle=":", linewidth=1, label=f"target {target:g}")
    if n is not None:
        ax.axvline(n, color="C3", label=f"n = {n:,}{', extrapolated' if extrapolated else ''}")
        ax.axvspan(interval[0], interval[1] if math.isfinite(interval[1]) else 2 * n, color="C3", alpha=0.13, lw=0)
    finish_axes(ax, "n", table.n, alpha)
    ax.tick_params(axis="x", labelrotation=45)
    ax.legend(frameon=False)
    return ax.figure
