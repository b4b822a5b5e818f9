"""The data beside what each causal direction generates."""

import numpy as np
from matplotlib.figure import Figure

from c2st_jax.plots.canvas import literal, new_panels


def plot_directions(
    rows: np.ndarray,
    generated: np.ndarray,
    names: tuple[str, str],
    measure: str,
    scores: tuple[float, float],
    pvalues: tuple[float, float],
) -> Figure:
    figure, axes = new_panels(2, sharex=True, sharey=True)
    x, y = map(literal, names)
    sides = ((f"{x} → {y}", rows[:, 0], generated[0]), (f"{y} → {x}", generated[1], rows[:, 1]))
    for ax, (title, across, up), score, pvalue in zip(axes, sides, scores, pvalues, strict=True):
        ax.scatter(*rows.T, s=8, color="#2166ac", alpha=0.5, linewidth=0, label="data")
        ax.scatter(across, up, s=8, color="#e08214", alpha=0.5, linewidth=0, label="generated")
        ax.set(xlabel=x, title=f"{title}, check of fit: p = {pvalue:.2g}\n{measure} = {score:.3g}")
        ax.title.set_fontsize("medium")
    axes[0].set_ylabel(y)
    axes[0].legend(markerscale=2, frameon=False)
    return figure
