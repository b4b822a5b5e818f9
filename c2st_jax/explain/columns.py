"""Looks for the ways in which one column, seen alone, differs between two samples or within pairs of rows.

The scan describes, and is no test. It scores each kind of change by its *evidence*: roughly -log p, less the log of the
number of places searched. The small constants that are taken off some kinds are heuristics.
Throughout, x has n rows and y has m.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from c2st_jax.core.column import Column
from c2st_jax.numerics.ranks import FEWEST_TIED, signed_ranks

_BINS = 32
_FEWEST_IN_A_BIN = 8


def normal_evidence(z: np.ndarray) -> np.ndarray:
    """Returns -log of the two-sided p-value of a standard normal deviate."""
    return -scipy.special.log_ndtr(-np.abs(z)) - np.log(2)


def chi_square_evidence(statistic: np.ndarray, freedom: np.ndarray | float) -> np.ndarray:
    """Returns -log of Chernoff's (1952) bound on the upper tail of a chi-square."""
    ratio = np.maximum(statistic / freedom, 1)
    return freedom * (ratio - 1 - np.log(ratio)) / 2


def share_evidence(counts: np.ndarray, n: int, m: int) -> np.ndarray:
    """Compares each set's shares of x and of y, given the (2, sets) counts of its rows.

    This is half the G statistic of the 2 x 2 table, the exponent of Chernoff's bound, so rare sets cannot fool it.
    """
    in_x, in_y = counts
    return _log_likelihood_ratio(in_x, in_y, n, m) + _log_likelihood_ratio(n - in_x, m - in_y, n, m)


def _table_evidence(counts: np.ndarray, design_effect: float) -> float:
    """Applies the G-test to a (2, cells) table. What chance alone gives grows with the design effect."""
    in_x, in_y = counts
    freedom = design_effect * (np.count_nonzero(in_x + in_y) - 1)
    statistic = 2 * _log_likelihood_ratio(in_x, in_y, in_x.sum(), in_y.sum()).sum()
    return float(chi_square_evidence(statistic, float(freedom))) if freedom > 0 else 0


def _log_likelihood_ratio(in_x: np.ndarray, in_y: np.ndarray, n: int, m: int) -> np.ndarray:
    """Returns each cell's term in the log likelihood ratio of two multinomial laws against one."""
    both = in_x + in_y
    return (
        scipy.special.xlogy(in_x, in_x / n)
        + scipy.special.xlogy(in_y, in_y / m)
        - scipy.special.xlogy(both, both / (n + m))
    )


class Clue(NamedTuple):
    """One kind of change. If a set's share changed, it holds `counts` rows of x and y, valued from `low` to `high`."""

    kind: str
    evidence: float
    counts: tuple[int, int] = (0, 0)
    low: float = -math.inf
    high: float = math.inf


class Marginal(NamedTuple):
    """One column seen alone. `x` and `y` are its values that are present, sorted."""

    column: Column
    x: np.ndarray
    y: np.ndarray
    clues: list[Clue]

    @property
    def evidence(self) -> float:
        return max((clue.evidence for clue in self.clues), default=-math.inf)

    def level_counts(self) -> np.ndarray:
        """Returns the (2, levels) counts of x and y."""
        return np.stack([np.bincount(side.astype(int), minlength=len(self.column.levels)) for side in (self.x, self.y)])


def scan_marginal(column: Column, design_effect: float = 1) -> Marginal:
    """Gathers every clue to a change of the column's law. `design_effect` rows are worth one independent row."""
    n, m = map(len, column.sides)
    x, y = (side[: side.searchsorted(np.nan)] for side in map(np.sort, column.sides))  # NaN sorts last.
    marginal = Marginal(column, x, y, [])
    clues = []
    if n and m and len(x) + len(y) < n + m:
        clues.append(_strongest_set("missing", np.array([[n - len(x)], [m - len(y)]]), n, m, searched=1))
    if len(x) and len(y) and column.texts is not None and (counts := column.word_counts[1]).size:
        clues.append(_strongest_set("words", counts, len(x), len(y), searched=counts.shape[1]))
    if len(x) and len(y) and min(x[0], y[0]) < max(x[-1], y[-1]):
        if column.is_unordered:
            clues += _level_clues(marginal.level_counts(), design_effect)
        else:
            clues += _value_clues(x, y, design_effect)
    return marginal._replace(clues=[clue._replace(evidence=clue.evidence / design_effect) for clue in clues])


def _strongest_set(
    kind: str, counts: np.ndarray, n: int, m: int, searched: float, ends: tuple[np.ndarray, np.ndarray] | None = None
) -> Clue:
    """Picks the set whose share changed most, from (2, sets) counts. `ends` has each set's least and greatest value."""
    evidence = share_evidence(counts, n, m)
    best = evidence.argmax()
    clue = Clue(kind, evidence[best] - math.log(searched), (counts[0, best], counts[1, best]))
    return clue if ends is None else clue._replace(low=ends[0][best], high=ends[1][best])


def _level_clues(counts: np.ndarray, design_effect: float) -> list[Clue]:
    """Looks at each level alone, and at the whole table with its rare levels merged."""
    n, m = counts.sum(1)
    single = _strongest_set("levels", counts, n, m, searched=int(np.count_nonzero(counts.sum(0))))
    common = counts.sum(0) >= _FEWEST_IN_A_BIN
    merged = np.column_stack([counts[:, common], counts[:, ~common].sum(1)])
    return [single, Clue("levels", _table_evidence(merged, design_effect))]


def _value_clues(x: np.ndarray, y: np.ndarray, design_effect: float) -> list[Clue]:
    n, m = len(x), len(y)
    pooled = np.sort(np.concatenate([x, y]), kind="stable")
    edges = pooled[_bin_ends(n, m)]
    up_to = _counts_up_to(x, y, edges)
    # The tail is the best cut, as in Berk and Jones (1979), and is reported from its smaller side.
    tail = _strongest_set("tail", up_to, n, m, math.log(n + m), (np.full(len(edges), -np.inf), edges))
    in_x, in_y = tail.counts
    if 2 * (in_x + in_y) > n + m:
        tail = Clue("tail", tail.evidence, (n - in_x, m - in_y), low=pooled[min(in_x + in_y, n + m - 1)])
    location, spread = _normal_score_clues(np.diff(up_to, prepend=0), n, m)
    return [location, spread, tail, *_shape_clues(x, y, pooled, design_effect), *_tie_clues(x, y, pooled)]


def _counts_up_to(x: np.ndarray, y: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.stack([x.searchsorted(edges, "right"), y.searchsorted(edges, "right")])


@functools.lru_cache(16)
def _bin_ends(n: int, m: int) -> np.ndarray:
    """Returns each bin's last pooled row: evenly spaced, closer in the tails, and where disjoint samples would part."""
    total = n + m
    geometric = np.rint(1.3 ** np.arange(math.log(total) / math.log(1.3)))
    rows = np.r_[geometric, total - geometric, np.arange(1, _BINS + 1) * total // _BINS, n, m]
    return np.unique(np.clip(rows, 1, total)).astype(int) - 1


def _normal_score_clues(counts: np.ndarray, n: int, m: int) -> tuple[Clue, Clue]:
    """Applies van der Waerden's (1952) test of location and Klotz's (1962) test of spread to (2, bins) counts."""
    shares = counts.sum(0) / (n + m)
    normal = scipy.special.ndtri(np.clip(shares.cumsum() - shares / 2, 1e-12, 1 - 1e-12))
    scores = np.stack([normal, normal**2])
    means = scores @ shares
    variances = scores**2 @ shares - means**2 + 1e-9
    z = scores @ (counts[1] / m - counts[0] / n) / np.sqrt(variances * (1 / n + 1 / m))
    # The mean of a few skewed scores has heavy tails, so z shrinks as in Bernstein's inequality.
    skew = np.abs((scores - means[:, None]) ** 3 @ shares) / variances**1.5
    location, spread = normal_evidence(z / np.sqrt(1 + skew * np.abs(z) / (3 * math.sqrt(min(n, m)))))
    return Clue("location", location), Clue("spread", spread - 0.5)


def _shape_clues(x: np.ndarray, y: np.ndarray, pooled: np.ndarray, design_effect: float) -> list[Clue]:
    """Compares a coarse and a fine histogram with bins of equal counts, both bin by bin and as a whole."""
    n, m = len(x), len(y)
    clues = []
    for bins in (_BINS // 4, _BINS):
        if min(n, m) >= bins * _FEWEST_IN_A_BIN // 2:
            highs = pooled[np.arange(1, bins + 1) * (n + m) // bins - 1]
            up_to = _counts_up_to(x, y, highs)
            counts = np.diff(up_to, prepend=0)
            lows = pooled[np.minimum((up_to - counts).sum(0), n + m - 1)]
            ends = np.where(lows > pooled[0], lows, -np.inf), np.where(highs < pooled[-1], highs, np.inf)
            clue = _strongest_set("shape", counts, n, m, bins, ends)
            clues.append(clue._replace(evidence=max(_table_evidence(counts, design_effect), clue.evidence) - 0.5))
    return clues


def _tie_clues(x: np.ndarray, y: np.ndarray, pooled: np.ndarray) -> list[Clue]:
    """Looks at each value that occurs at least FEWEST_TIED times, and at all such values together."""
    later = pooled[FEWEST_TIED - 1 :]
    repeated = later[later == pooled[: len(later)]]
    if not len(repeated):
        return []
    values = repeated[np.r_[True, repeated[1:] > repeated[:-1]]]
    counts = np.stack([side.searchsorted(values, "right") - side.searchsorted(values) for side in (x, y)])
    spike = _strongest_set("value", counts, len(x), len(y), len(values), (values, values))
    return [spike, _strongest_set("ties", counts.sum(1, keepdims=True), len(x), len(y), searched=1)]


class PairedClue(NamedTuple):
    """One kind of change within pairs. `level` is the one that moved, if the kind is "levels".

    Unless the kind is "levels" or "missing", `differences` has the change in each pair that has both values.
    """

    kind: str
    evidence: float
    rose: bool = False
    level: int = 0
    differences: np.ndarray = np.empty(0)


def scan_pairs(column: Column, group: int, strata: np.ndarray) -> PairedClue:
    """Finds the strongest change within pairs, which can be far too small to see across them.

    Row i of x goes with row i of y in stratum `strata[i]`, and `group` consecutive pairs are one unit.
    """
    x, y = column.sides
    clues = [_sign_flip_clue("missing", np.isnan(y).astype(float) - np.isnan(x), group)]
    complete = ~np.isnan(x + y)
    if complete.any() and column.is_unordered:
        levels = np.unique(np.r_[x[complete], y[complete]]).astype(int).tolist()
        for level in levels:
            clue = _sign_flip_clue("levels", complete * ((y == level).astype(float) - (x == level)), group)
            clues.append(clue._replace(evidence=clue.evidence - math.log(len(levels)), level=level))
    elif complete.any():
        median = _stratum_medians(np.where(complete, column.sides, np.nan), strata, group)
        differences = {"location": y - x, "spread": np.abs(y - median) - np.abs(x - median)}
        ranks = {}
        for kind, values in differences.items():
            ranks[kind] = signed_ranks(np.where(complete, values, 0))
            clues.append(_sign_flip_clue(kind, ranks[kind], group)._replace(differences=values[complete]))
        if strata.any():
            evidence = _uneven_shift_evidence(ranks["location"], strata, group)
            clues.append(PairedClue("uneven", evidence, differences=differences["location"][complete]))
    # A shift of skewed values also moves them out from the middle, so the plainer kind is named if it is near.
    strongest = max(clue.evidence for clue in clues)
    plainest = next(clue for clue in clues if clue.evidence >= min(0.7 * strongest, strongest))
    return plainest._replace(evidence=strongest)


def _sign_flip_clue(kind: str, differences: np.ndarray, group: int) -> PairedClue:
    """Swapping a unit's rows flips the sign of its sum, so the null variance of the total is the sum of squares.

    On indicators this is McNemar's (1947) test, and on signed ranks Wilcoxon's (1945).
    """
    sums = differences.reshape(-1, group).sum(1, dtype=np.float64)
    z = sums.sum() / (np.linalg.norm(sums) or 1)
    return PairedClue(kind, float(normal_evidence(z)) - 1, rose=z > 0)


def _uneven_shift_evidence(ranks: np.ndarray, strata: np.ndarray, group: int) -> float:
    """Sums the squares of the strata's own signed-rank deviates, so that opposite shifts do not cancel."""
    sums = ranks.reshape(-1, group).sum(1)
    totals = np.bincount(strata[::group], sums)
    squares = np.bincount(strata[::group], sums**2)
    z = totals[squares > 0] / np.sqrt(squares[squares > 0])
    return float(chi_square_evidence(z @ z, max(len(z), 1))) - 1


def _stratum_medians(sides: np.ndarray, strata: np.ndarray, group: int) -> np.ndarray:
    """Returns the median of each pair's stratum. A lone pair lies evenly around its own, so such pairs share one."""
    labels = np.tile(np.where(np.bincount(strata)[strata] > group, strata, -1), 2)
    return pd.Series(sides.ravel()).groupby(labels).transform("median").to_numpy()[: len(strata)]
