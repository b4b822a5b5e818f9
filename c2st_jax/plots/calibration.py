"""The distribution of a study's p-values, against the uniform one."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from c2st_jax.plots.canvas import literal, new_panels
from c2st_jax.plots.settings import captions, varying, with_text_settings

_MOST_NAMED_LINES = 10
_LEVELS = 400


def plot_calibration(table: pd.DataFrame, settings: list[str], pvalues: np.ndarray, alpha: float, ax: Any) -> Any:
    table = with_text_settings(table, settings).reset_index(drop=True)
    table = table.assign(_count=(~np.isnan(pvalues)).sum(1)).query("_count > 0")
    if table.empty:
        raise ValueError("The study has no p-values to plot: its trials have failed or are unfinished.")
    others = varying(table, settings)
    panels = [rows for _, rows in table.groupby("method", sort=False)] if ax is None else [table]
    figure, axes = new_panels(len(panels), sharey=True) if ax is None else (ax.figure, [ax])
    lowest = min(1 / table._count.max(), alpha / 5)
    levels = np.union1d(np.geomspace(lowest, 1, _LEVELS), [alpha])
    for panel, rows in zip(axes, panels, strict=True):
        count = rows._count.min()
        low, high = (end / count for end in stats.binom.interval(0.95, count, levels))
        panel.fill_between(levels, low, high, color="grey", alpha=0.2, linewidth=0, label="uniform, 95% at each level")
        panel.plot(levels, levels, color="grey", linewidth=0.8)
        for index, row in rows.iterrows():
            rates = np.searchsorted(np.sort(pvalues[index]), levels, side="right") / row._count
            name = ", ".join(([] if ax is None else [row.method]) + captions(row, others))
            panel.plot(levels, rates, linewidth=1.2, label=literal(name) if len(rows) <= _MOST_NAMED_LINES else "")
        panel.axvline(alpha, color="grey", linestyle="--", linewidth=0.8)
        panel.set(xscale="log", yscale="log", xlim=(lowest, 1), ylim=(lowest, 1.05))
        panel.set(xlabel="level", ylabel="rejection rate", title=literal(rows.method.iloc[0]) if ax is None else "")
        panel.legend(fontsize=8, frameon=False, loc="lower right")
    return figure
