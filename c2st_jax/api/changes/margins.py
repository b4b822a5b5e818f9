"""The ways in which one column, seen alone, differs between the samples."""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from c2st_jax.api.changes import evidence
from c2st_jax.core.column import Column
from c2st_jax.numerics.ranks import FEWEST_TIED

_BINS, _FEWEST_IN_A_BIN = 32, 8


class Sign(NamedTuple):
    """One kind of change. If it is a share, `counts` has its rows in each sample, with values from `low` to `high`."""

    kind: str
    evidence: float
    counts: tuple[int, int] = (0, 0)
    low: float = -math.inf
    high: float = math.inf


class Margin(NamedTuple):
    """`x` and `y` are the values that are present, sorted."""

    column: Column
    x: np.ndarray
    y: np.ndarray
    signs: list[Sign]

    @property
    def evidence(self) -> float:
        return max((sign.evidence for sign in self.signs), default=-math.inf)

    def level_counts(self) -> np.ndarray:
        """(2, levels)"""
        return np.stack([np.bincount(side.astype(int), minlength=len(self.column.levels)) for side in (self.x, self.y)])


def scan_margin(column: Column, repeats: float = 1) -> Margin:
    """So many rows are worth one independent row."""
    given = column.sides
    x, y = (side[: side.searchsorted(np.nan)] for side in map(np.sort, given))
    margin, (n, m) = Margin(column, x, y, []), map(len, given)
    if n and m and len(x) + len(y) < n + m:
        margin.signs.append(_strongest("missing", np.array([[n - len(x)], [m - len(y)]]), n, m, 1))
    if len(x) and len(y) and min(x[0], y[0]) < max(x[-1], y[-1]):
        margin.signs.extend(
            _of_levels(margin.level_counts(), repeats) if column.is_unordered else _of_values(x, y, repeats)
        )
    return margin._replace(signs=[sign._replace(evidence=sign.evidence / repeats) for sign in margin.signs])


def _strongest(
    kind: str, counts: np.ndarray, n: int, m: int, searched: float, ends: tuple[np.ndarray, np.ndarray] | None = None
) -> Sign:
    """Of the sets that hold (2, sets) rows."""
    each = evidence.of_shares(counts[0], counts[1], n, m)
    best = each.argmax()
    sign = Sign(kind, each[best] - math.log(searched), (counts[0, best], counts[1, best]))
    return sign if ends is None else sign._replace(low=ends[0][best], high=ends[1][best])


def _of_levels(counts: np.ndarray, repeats: float) -> list[Sign]:
    common = counts.sum(0) >= _FEWEST_IN_A_BIN
    merged = np.column_stack([counts[:, common], counts[:, ~common].sum(1)])
    single = _strongest("levels", counts, counts[0].sum(), counts[1].sum(), int(np.count_nonzero(counts.sum(0))))
    return [single, Sign("levels", evidence.of_cells(merged, repeats))]


def _of_values(x: np.ndarray, y: np.ndarray, repeats: float) -> list[Sign]:
    (n, m), pooled = (len(x), len(y)), np.sort(np.concatenate([x, y]), kind="stable")
    edges = pooled[_places(n, m)]
    up_to = np.stack([x.searchsorted(edges, "right"), y.searchsorted(edges, "right")])
    best = evidence.of_shares(up_to[0], up_to[1], n, m).argmax()
    tail = _strongest("tail", up_to[:, best, None], n, m, math.log(n + m))
    if 2 * up_to[:, best].sum() <= n + m:
        tail = tail._replace(high=edges[best])
    else:
        above = pooled[min(up_to[:, best].sum(), n + m - 1)]
        tail = tail._replace(counts=(n - up_to[0, best], m - up_to[1, best]), low=above)
    return [*_smooth(np.diff(up_to, prepend=0), n, m), tail, *_shapes(x, y, pooled, repeats), *_ties(x, y, pooled)]


@functools.lru_cache(16)
def _places(n: int, m: int) -> np.ndarray:
    """The last pooled row of each bin: evenly spaced, closer in the tails, and where separate samples would part."""
    total = n + m
    few = np.rint(1.3 ** np.arange(math.log(total) / math.log(1.3)))
    rows = np.r_[few, total - few, np.arange(1, _BINS + 1) * total // _BINS, n, m]
    return np.unique(np.clip(rows, 1, total)).astype(int) - 1


def _smooth(counts: np.ndarray, n: int, m: int) -> list[Sign]:
    """Van der Waerden's and Klotz's tests, on bins."""
    shares = counts.sum(0) / (n + m)
    normal = ndtri(np.clip(shares.cumsum() - shares / 2, 1e-12, 1 - 1e-12))
    scores = np.stack([normal, normal**2])
    variances = scores**2 @ shares - (scores @ shares) ** 2
    z = scores @ (counts[1] / m - counts[0] / n) / np.sqrt((variances + 1e-9) * (1 / n + 1 / m))
    # A skewed score has heavier tails than a normal law in a small sample.
    skew = np.abs((scores - (scores @ shares)[:, None]) ** 3 @ shares) / (variances + 1e-9) ** 1.5
    location, spread = evidence.of_deviate(z / np.sqrt(1 + skew * np.abs(z) / (3 * math.sqrt(min(n, m)))))
    return [Sign("location", location), Sign("spread", spread - 0.5)]


def _shapes(x: np.ndarray, y: np.ndarray, pooled: np.ndarray, repeats: float) -> list[Sign]:
    signs, (n, m) = [], (len(x), len(y))
    for bins in (_BINS // 4, _BINS):
        if min(n, m) >= bins * _FEWEST_IN_A_BIN // 2:
            edges = pooled[np.arange(1, bins + 1) * (n + m) // bins - 1]
            up_to = np.stack([x.searchsorted(edges, "right"), y.searchsorted(edges, "right")])
            counts = np.diff(up_to, prepend=0)
            lows = pooled[np.minimum((up_to - counts).sum(0), n + m - 1)]
            ends = np.where(lows > pooled[0], lows, -np.inf), np.where(edges < pooled[-1], edges, np.inf)
            sign = _strongest("shape", counts, n, m, bins, ends)
            signs.append(sign._replace(evidence=max(evidence.of_cells(counts, repeats), sign.evidence) - 0.5))
    return signs


def _ties(x: np.ndarray, y: np.ndarray, pooled: np.ndarray) -> list[Sign]:
    later = pooled[FEWEST_TIED - 1 :]
    repeated = later[later == pooled[: len(later)]]
    if not len(repeated):
        return []
    values = repeated[np.r_[True, repeated[1:] > repeated[:-1]]]
    counts = np.stack([side.searchsorted(values, "right") - side.searchsorted(values) for side in (x, y)])
    spike = _strongest("value", counts, len(x), len(y), len(values), (values, values))
    return [spike, _strongest("ties", counts.sum(1, keepdims=True), len(x), len(y), 1)]
