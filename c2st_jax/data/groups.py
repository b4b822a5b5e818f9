"""Lays out clustered rows as blocks of one size, which a test can then split and permute whole."""

from typing import NamedTuple

import numpy as np
import pandas as pd

MIN_GROUPS = 5


class Blocks(NamedTuple):
    """Positions of rows, in which each `size` consecutive ones are one group."""

    x_rows: np.ndarray
    y_rows: np.ndarray
    size: int


def check_labels(groups: object, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(groups, tuple | list) or len(groups) != 2:
        raise ValueError("groups must be a pair (labels of x's rows, labels of y's rows), or the name of a column.")
    labels = []
    for name, given, rows in zip("xy", groups, (n, m), strict=True):
        given = np.asarray(given)
        if given.shape != (rows,):
            raise ValueError(f"groups needs one label for each of the {rows} rows of {name}; got shape {given.shape}.")
        if pd.isna(given).any():
            raise ValueError(f"groups has missing labels for {name}. Give each such row a label of its own.")
        labels.append(given)
    shared = pd.Index(labels[0]).intersection(pd.Index(labels[1]))
    if len(shared):
        raise ValueError(
            f"groups has {len(shared)} labels in both samples, such as {shared.tolist()[0]!r}. The samples must be "
            "independent. If these are different groups, give them different labels; paired data need a paired test."
        )
    return labels[0], labels[1]


def as_blocks(x_labels: np.ndarray, y_labels: np.ndarray, rng: np.random.Generator) -> Blocks:
    """Take equally many consecutive rows from each group, so that groups count equally.

    Groups whose sizes differ between the samples are not exchangeable, and give one row each.
    """
    codes = [pd.factorize(labels)[0] for labels in (x_labels, y_labels)]
    sizes = [np.bincount(code) for code in codes]
    for name, counts in zip("xy", sizes, strict=True):
        if len(counts) < MIN_GROUPS:
            raise ValueError(
                f"{name} has only {len(counts)} groups, and a test needs at least {MIN_GROUPS} in each sample: "
                "groups are its independent observations, however many rows they hold."
            )
    size = _block_size(sizes) if _alike(*sizes) else 1

    def windows(code: np.ndarray, counts: np.ndarray) -> np.ndarray:
        large = counts >= size
        starts = (np.cumsum(counts) - counts)[large] + rng.integers(counts[large] - size + 1)
        return np.argsort(code, kind="stable")[(starts[:, None] + np.arange(size)).ravel()]

    return Blocks(windows(codes[0], sizes[0]), windows(codes[1], sizes[1]), size)


def _block_size(sizes: list[np.ndarray]) -> int:
    """The size that keeps the most rows. Smaller groups are dropped, but never more than a tenth."""
    pooled = np.sort(np.concatenate(sizes))
    candidates = pooled[: len(pooled) // 10 + 1]
    candidates = candidates[candidates <= min(np.sort(counts)[-MIN_GROUPS] for counts in sizes)]
    return int(candidates[np.argmax(candidates * (len(pooled) - np.arange(len(candidates))))])


def _alike(x_sizes: np.ndarray, y_sizes: np.ndarray) -> bool:
    from scipy.stats import ks_2samp  # slow to import

    return bool(ks_2samp(x_sizes, y_sizes, method="asymp").pvalue > 0.05)
