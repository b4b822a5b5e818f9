"""Warns of samples that look paired, or like near copies of each other.

Only the user knows whether rows belong together, and a paired test has another null, so the call goes on as it was
made. The thresholds are heuristics, which are set to make false alarms rare.
"""

import itertools

import numpy as np

from c2st_jax.core.errors import Argument, Message
from c2st_jax.data.copies import BLOCK_CELLS, CHANCE, distinct_per_column, row_hashes, too_many
from c2st_jax.data.samples import Samples
from c2st_jax.numerics.contingency import log_choose

_NEIGHBOUR_ROWS = 1_000
_PAIRED_ROWS = 2_000
_MAX_COLUMNS = 32
_USE_PAIRS = Message("If row i of both describes one unit, pass ", Argument("paired", True), ".")
_NEAR_COPIES = (
    "have shared rows: many rows of one are near copies of rows of the other. The test assumes independent "
    "samples, so it may miss a difference or, as ME and SCF do, find a false one. Accuracy may fall below 0.5. "
)
_LOOK_PAIRED = (
    "look paired: each row of one is correlated with the same row of the other. The test assumes independent samples, "
    "so its p-value may be far off. "
)


def pairing_warning(samples: Samples, takes_pairs: bool = True) -> str | None:
    """Return a message about the first sample that is not independent of the next, if there is one."""
    if samples.grouped or samples.least_pvalue == 1 or not samples.is_finite:
        return None
    rows = np.concatenate([samples.x, samples.y], dtype=np.float64)
    parts = [rows[places] for places in samples.design.independent_parts(len(samples.x), len(samples.y))]
    for names, (x, y) in zip(itertools.pairwise(samples.names), itertools.pairwise(parts), strict=False):
        if min(len(x), len(y)) < 2 or x.shape[1] == 0:
            continue
        both = "{} and {} ".format(*names)
        if _have_near_copies(x, y, np.concatenate([row_hashes(x), row_hashes(y)])):
            fix = Message(_USE_PAIRS, " Otherwise remove the overlap.") if takes_pairs else "Remove the overlap."
            return Message(both + _NEAR_COPIES, fix)
        if takes_pairs and _look_paired(x, y):
            return Message(both + _LOOK_PAIRED, _USE_PAIRS)
    return None


def _look_paired(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether row i of x tells more of row i of y than of a neighbouring row, as a shared trend would not."""
    if len(x) != len(y):
        return False
    columns = _richest_columns(x, y)
    x_marks, y_marks = (_one_side_of_median(sample[:_PAIRED_ROWS, columns]) for sample in (x, y))
    n, d = x_marks.shape
    in_x, in_y, in_both = x_marks.sum(0), y_marks.sum(0), (x_marks & y_marks).sum(0)
    expected = in_x * in_y / n
    lagged = (x_marks & np.roll(y_marks, 1, axis=0)).sum(0)
    # This is the hypergeometric chance of each column's two-by-two table.
    log_chance = log_choose(in_x, in_both) + log_choose(n - in_x, in_y - in_both) - log_choose(n, in_y)
    return bool(((np.exp(log_chance) * d < CHANCE) & (abs(in_both - expected) > 2 * abs(lagged - expected))).any())


def _have_near_copies(x: np.ndarray, y: np.ndarray, hashes: np.ndarray) -> bool:
    """Return whether mutual nearest neighbours lie in different samples more than half the time."""
    columns = _richest_columns(x, y)
    x, y = x[:, columns], y[:, columns]
    with np.errstate(all="ignore"):  # Values near the limits of float64 only cost power.
        probe = np.concatenate([_spread_rows(x), _spread_rows(y)])
        centre = probe[len(probe) // 4]
        spread = np.abs(probe - centre).mean(axis=0)
        scale = np.where(spread > 0, 1 / spread, 0.0)
        rows = _rows_around(x, y, centre, scale)
        # Hash order breaks ties in distance without regard to the sample.
        _, first, counts = np.unique(hashes[rows], return_index=True, return_counts=True)
        rows = rows[first[counts == 1]]
        if len(rows) < 2:
            return False
        from_x = rows < len(x)
        points = np.empty((len(rows), x.shape[1]))
        points[from_x], points[~from_x] = x[rows[from_x]], y[rows[~from_x] - len(x)]
        left, right = _mutual_neighbours((points - centre) * scale)
    crossings = np.cumsum(from_x[left] != from_x[right])
    # When only some rows are shared, they are the closest pairs.
    sizes = [size for size in (24, 48, 96, 192) if size < len(left)] + [len(left)]
    return any(too_many(int(crossings[size - 1]), size, 0.5) for size in sizes if size)


def _spread_rows(sample: np.ndarray) -> np.ndarray:
    return sample[:: max(1, len(sample) // 128)]


def _richest_columns(*samples: np.ndarray) -> np.ndarray | slice:
    """Return the columns with the most distinct values, if there are too many to inspect them all."""
    if samples[0].shape[1] <= _MAX_COLUMNS:
        return slice(None)
    distinct = distinct_per_column(np.concatenate([_spread_rows(sample) for sample in samples]))
    return np.argsort(-distinct, kind="stable")[:_MAX_COLUMNS]


def _rows_around(x: np.ndarray, y: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the pooled positions of the rows in a ball, which unlike a random subset keeps near copies together."""
    if len(x) + len(y) <= _NEIGHBOUR_ROWS:
        return np.arange(len(x) + len(y))
    step = BLOCK_CELLS // x.shape[1]
    blocks = (sample[start : start + step] for sample in (x, y) for start in range(0, len(sample), step))
    distances = np.concatenate([np.abs(block - centre) @ scale for block in blocks])
    return np.flatnonzero(distances < np.partition(distances, _NEIGHBOUR_ROWS)[_NEIGHBOUR_ROWS])


def _mutual_neighbours(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of points that are each other's nearest neighbour, closest pair first."""
    queries = np.column_stack([points, np.ones(len(points))])
    targets = np.vstack([-2 * points.T, np.square(points).sum(axis=1)])
    nearest = np.empty(len(points), np.intp)
    step = BLOCK_CELLS // len(points)
    for start in range(0, len(points), step):
        scores = queries[start : start + step] @ targets  # This is the squared distance, less a constant per query.
        np.fill_diagonal(scores[:, start:], np.inf)
        nearest[start : start + step] = scores.argmin(axis=1)
    places = np.arange(len(points))
    left = places[(nearest[nearest] == places) & (places < nearest)]
    left = left[np.argsort(np.square(points[left] - points[nearest[left]]).sum(axis=1), kind="stable")]
    return left, nearest[left]


def _one_side_of_median(rows: np.ndarray) -> np.ndarray:
    """Mark in each column the rows above the median, or those below it if they are more."""
    median = np.partition(rows, len(rows) // 2, axis=0)[len(rows) // 2]
    above, below = rows > median, rows < median
    return np.where(above.sum(axis=0) >= below.sum(axis=0), above, below)
