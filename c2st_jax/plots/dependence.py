"""How one variable depends on another."""

from typing import Any

import numpy as np
from matplotlib.colors import CenteredNorm
from scipy.stats import rankdata

from c2st_jax.core import suggest
from c2st_jax.plots.canvas import literal, new_panels

_MOST_POINTS, _SEARCHED_CELLS = 2000, 2**20
Columns = tuple[np.ndarray, list[str]]


def _candidates(side: str, names: list[str], choice: str | int | None) -> list[int]:
    if choice is None:
        return list(range(len(names)))
    if choice in names:
        return [names.index(choice)]
    if isinstance(choice, int | np.integer) and 0 <= choice < len(names):
        return [choice]
    raise ValueError(f"{side} must name a feature, or give its position; got {choice!r}. {suggest(str(choice), names)}")


def _most_dependent(x: np.ndarray, y: np.ndarray) -> tuple[int, int]:
    """The two columns with the largest squared correlations between four cosines of their ranks."""

    def waves(columns: np.ndarray) -> np.ndarray:
        ranks = (rankdata(columns, axis=0) - 0.5) / len(columns)
        cosines = np.cos(np.pi * ranks[..., None] * np.arange(1, 5))
        cosines -= cosines.mean(0)
        return cosines.reshape(len(columns), -1) / np.linalg.norm(cosines, axis=0).clip(1e-6).ravel()

    step = -(-len(x) // max(_SEARCHED_CELLS // (x.shape[1] + y.shape[1]), 500))
    strength = ((waves(x[::step]).T @ waves(y[::step])) ** 2).reshape(x.shape[1], 4, -1, 4).sum((1, 3))
    return divmod(int(strength.argmax()), y.shape[1])


def _quantile_bins(values: np.ndarray, count: int) -> tuple[np.ndarray, list[str]]:
    """Each value's bin, and each bin's median as a label. Equal values share a bin."""
    bins = np.unique((rankdata(values) - 0.5) * count // len(values), return_inverse=True)[1]
    return bins, [f"{np.median(values[bins == i]):.3g}" for i in range(bins.max() + 1)]


def plot_dependence(x: Columns, y: Columns, x_choice: str | int | None, y_choice: str | int | None) -> Any:
    x_columns, y_columns = _candidates("x", x[1], x_choice), _candidates("y", y[1], y_choice)
    i, j = _most_dependent(x[0][:, x_columns], y[0][:, y_columns])
    a, b = (rows[:, column].astype(float) for rows, column in ((x[0], x_columns[i]), (y[0], y_columns[j])))
    figure, (points, excess) = new_panels(2)
    shown = np.random.default_rng(0).permutation(len(a))[:_MOST_POINTS]
    shuffled = np.random.default_rng(1).permutation(shown)
    points.scatter(a[shown], b[shuffled], s=8, color="#bbbbbb", linewidth=0, label="shuffled pairs")
    points.scatter(a[shown], b[shown], s=8, color="#b2182b", alpha=0.7, linewidth=0, label="true pairs")
    points.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, markerscale=2)

    count = int(np.clip((len(a) / 8) ** 0.5, 2, 12))
    (a_bins, a_labels), (b_bins, b_labels) = _quantile_bins(a, count), _quantile_bins(b, count)
    observed = np.zeros((len(b_labels), len(a_labels)))
    np.add.at(observed, (b_bins, a_bins), 1)
    expected = np.outer(observed.sum(1), observed.sum(0)) / len(a)
    residuals = (observed - expected) / expected**0.5
    # A floor on the range keeps chance departures pale.
    norm = CenteredNorm(halfrange=max(np.abs(residuals).max(), 5))
    image = excess.imshow(residuals, origin="lower", aspect="auto", cmap="RdBu_r", norm=norm)
    figure.colorbar(image, label="excess of pairs, in standard deviations")
    excess.set_xticks(range(len(a_labels)), a_labels, rotation=60)
    excess.set_yticks(range(len(b_labels)), b_labels)
    excess.set_title("by quantile", fontsize="medium")
    for ax in (points, excess):
        ax.set(xlabel=literal(x[1][x_columns[i]]), ylabel=literal(y[1][y_columns[j]]))
    return figure
