"""Lays out clustered rows as blocks of one size, which a test can then split and permute whole."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message
from c2st_jax.data.row_labels import RowLabels, examples, numbered

MIN_GROUPS = 5
LABEL_EACH = "Give each such row a label of its own."


class Blocks(NamedTuple):
    """Positions of each sample's rows, in which each `size` consecutive ones are one group."""

    rows: list[np.ndarray]
    size: int


def separate_groups(groups: RowLabels, sizes: list[int]) -> list[np.ndarray]:
    """The labels of samples that share no group."""
    labels = groups.complete(sizes, LABEL_EACH)
    numbers = numbered(labels)
    shared = np.bincount(np.concatenate([np.unique(own) for own in numbers])) > 1
    if shared.any():
        example = examples(np.concatenate(labels, dtype=object)[shared[np.concatenate(numbers)]][:1])
        where = "both samples" if len(labels) == 2 else "several samples"
        fault = f"groups has {shared.sum()} labels in {where}, such as {example}. The samples must be independent. "
        fix = Message(" If the rows are in pairs, pass ", Argument("paired", True), ".") if len(labels) == 2 else ""
        raise ValueError(Message(fault, "If these are different groups, give them different labels.", fix))
    return labels


def as_blocks(labels: Mapping[str, np.ndarray], rng: np.random.Generator) -> Blocks:
    """Take equally many consecutive rows from each group, so that groups count equally.

    Groups whose sizes differ between the samples are not exchangeable, and give one row each.
    """
    codes = [pd.factorize(own)[0] for own in labels.values()]
    sizes = [np.bincount(code) for code in codes]
    for name, counts in zip(labels, sizes, strict=True):
        if len(counts) < MIN_GROUPS:
            raise ValueError(
                f"{name} has only {len(counts)} groups, and a test needs at least {MIN_GROUPS} in each sample: "
                "groups are its independent observations, however many rows they hold."
            )
    size = _block_size(sizes) if _alike(sizes) else 1

    def windows(code: np.ndarray, counts: np.ndarray) -> np.ndarray:
        large = counts >= size
        starts = (np.cumsum(counts) - counts)[large] + rng.integers(counts[large] - size + 1)
        return np.argsort(code, kind="stable")[(starts[:, None] + np.arange(size)).ravel()]

    return Blocks([*map(windows, codes, sizes)], size)


def _block_size(sizes: list[np.ndarray]) -> int:
    """The size that keeps the most rows. Smaller groups are dropped, but never more than a tenth."""
    pooled = np.sort(np.concatenate(sizes))
    candidates = pooled[: len(pooled) // 10 + 1]
    candidates = candidates[candidates <= min(np.sort(counts)[-MIN_GROUPS] for counts in sizes)]
    return int(candidates[np.argmax(candidates * (len(pooled) - np.arange(len(candidates))))])


def _alike(sizes: list[np.ndarray]) -> bool:
    from scipy.stats import ks_2samp  # slow to import

    contrasts = range(len(sizes) if len(sizes) > 2 else len(sizes) - 1)
    rests = (np.concatenate(sizes[:i] + sizes[i + 1 :]) for i in contrasts)
    level = 0.05 / max(len(contrasts), 1)
    return all(ks_2samp(own, rest, method="asymp").pvalue > level for own, rest in zip(sizes, rests, strict=False))
