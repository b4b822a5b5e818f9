"""The ways in which a column differs between the two rows of a pair, which can be far too small to see across pairs."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.api.changes import evidence
from c2st_jax.core.column import Column


class Step(NamedTuple):
    """The strongest kind of change within pairs. `level` is the one that moved, if the kind is "levels".

    Unless it is of levels or missing values, `moves` has the change in each pair that has both values.
    """

    kind: str
    evidence: float
    rose: bool = False
    level: int = 0
    moves: np.ndarray = np.empty(0)


def scan_pairs(column: Column, group: int, strata: np.ndarray) -> Step:
    """Row i of x goes with row i of y in stratum `strata[i]`, and `group` consecutive pairs are one unit."""
    x, y = column.sides
    steps = [_signed("missing", np.isnan(y) * 1.0 - np.isnan(x), group)]
    both = ~np.isnan(x + y)
    if both.any() and column.is_unordered:
        levels = np.unique(np.r_[x[both], y[both]]).astype(int).tolist()
        each = (_signed("levels", both * ((y == i) * 1.0 - (x == i)), group)._replace(level=i) for i in levels)
        steps += [step._replace(evidence=step.evidence - math.log(len(levels))) for step in each]
    elif both.any():
        middle = _middles(np.where(both, column.sides, np.nan), strata, group)
        gaps = {"location": y - x, "spread": np.abs(y - middle) - np.abs(x - middle)}
        ranks = {kind: _signed_ranks(np.where(both, own, 0)) for kind, own in gaps.items()}
        steps += [_signed(kind, ranks[kind], group)._replace(moves=own[both]) for kind, own in gaps.items()]
        if strata.any():
            steps.append(_uneven(ranks["location"], strata, group)._replace(moves=gaps["location"][both]))
    # A shift of skewed values also moves them out from the middle, so the plainer kind is named if it is near.
    strongest = max(step.evidence for step in steps)
    return next(step for step in steps if step.evidence >= min(0.7 * strongest, strongest))._replace(evidence=strongest)


def _uneven(ranks: np.ndarray, strata: np.ndarray, group: int) -> Step:
    """Each stratum has a shift of its own."""
    sums, numbers = ranks.reshape(-1, group).sum(1), strata[::group]
    totals, squares = (np.bincount(numbers, each) for each in (sums, sums**2))
    z = totals[squares > 0] / np.sqrt(squares[squares > 0])
    return Step("uneven", float(evidence.of_squares(z @ z, max(len(z), 1))) - 1)


def _middles(sides: np.ndarray, strata: np.ndarray, group: int) -> np.ndarray:
    """The median of each pair's stratum. A lone pair lies evenly around its own, so such pairs share one."""
    labels = np.tile(np.where(np.bincount(strata)[strata] > group, strata, -1), 2)
    return pd.Series(sides.ravel()).groupby(labels).transform("median").to_numpy()[: len(strata)]


def _signed_ranks(gaps: np.ndarray) -> np.ndarray:
    sizes = np.abs(gaps)
    ordered = np.sort(sizes[sizes > 0])
    return np.sign(gaps) * (ordered.searchsorted(sizes) + ordered.searchsorted(sizes, "right"))


def _signed(kind: str, gaps: np.ndarray, group: int) -> Step:
    """Swapping a unit's rows flips the sign of its sum."""
    sums = gaps.reshape(-1, group).sum(1, dtype=np.float64)
    z = sums.sum() / (np.linalg.norm(sums) or 1)
    return Step(kind, float(evidence.of_deviate(z)) - 1, z > 0)


def is_fixed(column: Column) -> bool:
    """Whether both rows of every pair have the same value."""
    return np.array_equal(*column.sides, equal_nan=True)


def opposition(column: Column) -> float:
    """By how much rows that move against their partners widen what chance gives two samples."""
    ranks = np.unique(column.values, return_inverse=True)[1].astype(np.float64)
    x, y = (side - side.mean() for side in np.split(ranks, 2))
    return max(1 - x @ y / (np.linalg.norm(x) * np.linalg.norm(y) or 1), 1)
