"""Makes groups of rows into blocks of one size, which a test can split and permute whole.

Permuting blocks is exact if they are exchangeable. So groups are cut where their sizes would tell the samples apart,
and `are_exchangeable` checks that their rows are as dependent in one sample as in another.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from c2st_jax.core.notes import note
from c2st_jax.core.random import Stream
from c2st_jax.data.dependence import TooFewEffectiveRows
from c2st_jax.data.serial import design_effects

_FEWEST_GROUPS = 5
# Cutting the larger groups may add this share to the variance of the groups' means.
_LOSS = 0.03
_MOST_FILLED = 4  # times the rows
_CHANCE = 0.03


class Blocks(NamedTuple):
    """The positions of the rows to use of each sample. Each `size` consecutive ones are one group."""

    rows: list[np.ndarray]
    size: int


def as_blocks(labels: Mapping[str, np.ndarray], seed: int, fills: bool = True) -> Blocks:
    """Take a random run of each large group's rows, so that groups count equally.

    A small group `fills` its block by repeating its rows. If it may not, as when blocks are re-paired row by row,
    it is dropped.
    """
    codes = [pd.factorize(groups)[0] for groups in labels.values()]
    sizes = [np.bincount(code) for code in codes]
    for name, counts in zip(labels, sizes, strict=True):
        if len(counts) < _FEWEST_GROUPS:
            raise TooFewEffectiveRows(
                f"{name} has only {len(counts)} groups, and a test needs at least {_FEWEST_GROUPS} in each sample: "
                "groups are its independent observations, however many rows they hold."
            )
    rng = Stream.GROUP_BLOCKS.generator(seed)
    usable = _matched(sizes) if fills and _may_differ(sizes) else sizes
    size = (_filled_size if fills else _cut_size)(np.sort(np.concatenate(usable)))
    rows = []
    for code, counts, most in zip(codes, sizes, usable, strict=True):
        used = fills | (counts >= size)
        taken = np.minimum(most, size)[used]
        starts = (np.cumsum(counts) - counts)[used] + rng.integers(counts[used] - taken + 1)
        rows.append(np.argsort(code, kind="stable")[(starts[:, None] + np.arange(size) % taken[:, None]).ravel()])
    if np.ptp(np.concatenate(sizes)):
        small = "smaller ones repeat their rows" if fills else "smaller ones were left out"
        small = f", and {small}" if min(map(min, usable)) < size else ""
        note(f"The groups differ in size, so each gives at most {size:,} of its rows{small}.")
    return Blocks(rows, size)


def _may_differ(sizes: list[np.ndarray]) -> bool:
    """Return whether some sample's groups are larger than the others', or more varied, by a standard error or more."""
    logs = np.log(np.concatenate(sizes))
    ends = np.cumsum([len(counts) for counts in sizes])
    for values in (logs, np.abs(logs - logs.mean())):
        for own in np.split(values - values.mean(), ends[:-1]):
            if own.sum() ** 2 > 1e-9 + values.var() * len(own) * (1 - len(own) / len(values)):
                return True
    return False


def _matched(sizes: list[np.ndarray]) -> list[np.ndarray]:
    """Cut each group to the least size that any sample has at its quantile, so that no size tells a group's sample."""
    ordered = [np.sort(counts) for counts in sizes]
    matched = []
    for counts in sizes:
        quantiles = (np.argsort(np.argsort(counts, kind="stable")) + 0.5) / len(counts)
        matched.append(np.min([others[(quantiles * len(others)).astype(int)] for others in ordered], axis=0))
    return matched


def _filled_size(ordered: np.ndarray) -> int:
    """Return the least of these sizes at which the means of the groups are nearly as precise as with all their rows."""
    variances = np.cumsum(1 / ordered) + np.arange(len(ordered))[::-1] / ordered
    return int(min(ordered[np.argmax(variances <= (1 + _LOSS) * variances[-1])], _MOST_FILLED * ordered.mean()))


def _cut_size(ordered: np.ndarray) -> int:
    """Return the size that keeps the most rows. Smaller groups are dropped, but never more than a tenth of them."""
    candidates = ordered[: len(ordered) // 10 + 1]
    candidates = candidates[candidates <= ordered[-_FEWEST_GROUPS]]
    return int(candidates[np.argmax(candidates * (len(ordered) - np.arange(len(candidates))))])


def are_exchangeable(samples: Sequence[np.ndarray], size: int) -> bool:
    """Return whether no sample's blocks have means that vary more than the others', for the spread of its rows."""
    counts = np.array([len(rows) // size for rows in samples])
    effects = np.array([design_effects(rows, size) for rows in samples])
    for i, own in enumerate(effects):
        rest = np.arange(len(counts)) != i
        others = np.average(effects[rest], 0, counts[rest])
        # These are F tests of the scores together, and of each alone.
        ratios = own.mean() / others.mean(), (own / others).max()
        together, alone = scipy.special.fdtrc(counts[i] - 1, counts[rest].sum() - 1, ratios)
        if min(together, alone * len(own)) < _CHANCE / len(counts):
            return False
    return True
