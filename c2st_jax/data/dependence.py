"""Warns of signs that rows are not independent draws: shared rows, hidden pairs, repeats and serial correlation.

Discrete data repeat rows by chance, so no check counts duplicates alone. Each one looks for a pattern that is
improbable under any i.i.d. law. The thresholds are heuristics, which are set to make false alarms rare.
"""

import itertools
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import scipy

from c2st_jax.core.errors import Argument, Message
from c2st_jax.data.samples import Samples
from c2st_jax.numerics.contingency import log_choose

_CHANCE = 1e-6  # A pattern is reported when independent rows would show it less often than this.
_HASHED_ROWS = 50_000
_NEIGHBOUR_ROWS = 1_000
_SERIAL_ROWS = 2_000
_MAX_COLUMNS = 32
_BLOCK_CELLS = 2**15  # Temporaries of this size stay in the cache.
_HARM = "The test assumes independent rows, so its p-value may be far too small."
_USE_GROUPS = Message(_HARM, " Pass ", Argument("groups"), " to label the rows that belong together")
_USE_PAIRS = Message("If row i of both describes one unit, pass ", Argument("paired", True))
_SHARED_ROWS = (
    "have shared rows: many rows of one are copies or near copies of rows of the other. The test assumes independent "
    "samples, so it may miss a difference or, as ME and SCF do, find a false one. Accuracy may fall below 0.5. "
)
_LOOK_PAIRED = (
    "look paired: each row of one is correlated with the same row of the other. The test assumes independent samples, "
    "so its p-value may be far off. "
)


def dependence_warnings(samples: Samples, takes_design: bool = True) -> list[str]:
    """Return a message for each sign that the rows are not independent.

    Without `takes_design`, the caller has no arguments for groups or pairs, so the messages offer none.
    """
    if samples.grouped or not samples.is_finite:
        return []
    rows = np.concatenate([samples.x, samples.y], dtype=np.float64)
    n, m = len(samples.x), len(samples.y)
    if samples.design.second_variable is not None:
        return _between_variables(*np.split(rows, [samples.design.second_variable], axis=1))
    parts = [rows[places] for places in samples.design.independent_parts(n, m)]
    if not parts:
        return _between_pairs(rows[:n], rows[n:])

    # Each sample is set against the next, and what is first found of it stands.
    use_pairs = Message(_USE_PAIRS, "." if len(parts) == 2 else " to a test of those two.")
    between: list[str] = []
    repeated: dict[str, bool] = {}
    serial: dict[str, bool] = {}
    for names, (x, y) in zip(itertools.pairwise(samples.names), itertools.pairwise(parts), strict=True):
        if min(len(x), len(y)) < 2 or x.shape[1] == 0:
            continue
        distinct = _DistinctRows.of(x, y)
        for name, sample, has_repeats in zip(names, (x, y), _have_repeats(x, y, distinct), strict=True):
            if name not in repeated:
                repeated[name] = has_repeats
                serial[name] = not has_repeats and _has_serial_correlation(sample)
        both = "{} and {} ".format(*names)
        if _have_shared_rows(distinct, len(x)) or _have_near_copies(x, y, distinct.hashes):
            fix = Message(use_pairs, " Otherwise remove the overlap.") if takes_design else "Remove the overlap."
            between.append(Message(both + _SHARED_ROWS, fix))
        elif takes_design and _look_paired(x, y):
            between.append(Message(both + _LOOK_PAIRED, use_pairs))
    if sum(len(part) for part in parts) < len(rows):  # Repeats can be sought among all the rows.
        x, y = rows[:n], rows[n:]
        repeated = dict(zip(samples.names, _have_repeats(x, y, _DistinctRows.of(x, y)), strict=True))
    return between[:1] + _within_samples(repeated, serial, takes_design)


def _within_samples(repeated: dict[str, bool], serial: dict[str, bool], takes_groups: bool) -> list[str]:
    messages: list[str] = []
    if names := " and ".join(name for name in repeated if repeated[name]):
        fix = Message(_USE_GROUPS, ", or drop") if takes_groups else f"{_HARM} Drop"
        messages.append(Message(f"Rows are repeated in {names} more than chance explains. ", fix, " the duplicates."))
    if names := " and ".join(name for name in serial if serial[name]):
        sign = f"Consecutive rows of {names} are serially correlated, as in a chain or a time series. "
        fix = Message(_USE_GROUPS, ", or thin") if takes_groups else f"{_HARM} Thin"
        messages.append(Message(sign, fix, " the rows."))
    return messages


def _between_variables(x: np.ndarray, y: np.ndarray) -> list[str]:
    """Of two variables on one set of rows, dependent rows do harm only when both have them."""
    if _have_repeated_units(x, y):
        return [Message("Rows are repeated more than chance explains. ", _USE_GROUPS, ", or drop the duplicates.")]
    if _are_both_serial(x, y):
        sign = "Both x and y are serially correlated, as time series are. "
        return [Message(sign, _USE_GROUPS, ", or thin or difference the rows.")]
    return []


def _between_pairs(x: np.ndarray, y: np.ndarray) -> list[str]:
    """What both rows of a pair share does no harm, even if it runs on from pair to pair."""
    if _have_repeated_units(x, y):
        return [Message("Pairs are repeated more than chance explains. ", _USE_GROUPS, ", or drop the duplicates.")]
    if _has_serial_correlation(y / 2 - x / 2):  # Halves cannot overflow.
        sign = "The differences of consecutive pairs are serially correlated. "
        return [Message(sign, _USE_GROUPS, ", or thin them.")]
    return []


class _DistinctRows(NamedTuple):
    """The hash of every pooled row and, for each distinct row, its first position and how often x and y hold it."""

    hashes: np.ndarray
    firsts: np.ndarray
    in_x: np.ndarray
    in_y: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray) -> Self:
        hashes = np.concatenate([_row_hashes(x), _row_hashes(y)])
        rows = np.arange(len(hashes))
        if len(hashes) > _HASHED_ROWS:  # Thinning by hash keeps all the copies of a row together.
            rows = rows[hashes < np.uint64(2**64 * _HASHED_ROWS // len(hashes))]
        _, first, groups = np.unique(hashes[rows], return_index=True, return_inverse=True)
        in_x = np.bincount(groups[rows < len(x)], minlength=len(first))
        in_y = np.bincount(groups[rows >= len(x)], minlength=len(first))
        return cls(hashes, rows[first], in_x, in_y)


def _have_repeats(x: np.ndarray, y: np.ndarray, distinct: _DistinctRows) -> tuple[bool, bool]:
    """Return for x and for y whether it repeats its rows more than chance explains."""
    _, firsts, in_x, in_y = distinct
    total = len(x) + len(y)
    return (
        _has_equal_repeats(in_x) or _has_private_repeats(x, firsts, in_x, in_y, len(x) / total),
        _has_equal_repeats(in_y) or _has_private_repeats(y, firsts - len(x), in_y, in_x, len(y) / total),
    )


def _look_paired(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether row i of x tells more of row i of y than of a neighbouring row, as a shared trend would not."""
    if len(x) != len(y):
        return False
    columns = _richest_columns(x, y)
    x_marks, y_marks = (_one_side_of_median(sample[:_SERIAL_ROWS, columns]) for sample in (x, y))
    n, d = x_marks.shape
    in_x, in_y, in_both = x_marks.sum(0), y_marks.sum(0), (x_marks & y_marks).sum(0)
    expected = in_x * in_y / n
    lagged = (x_marks & np.roll(y_marks, 1, axis=0)).sum(0)
    # This is the hypergeometric chance of each column's two-by-two table.
    log_chance = log_choose(in_x, in_both) + log_choose(n - in_x, in_y - in_both) - log_choose(n, in_y)
    return bool(((np.exp(log_chance) * d < _CHANCE) & (abs(in_both - expected) > 2 * abs(lagged - expected))).any())


def _have_repeated_units(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether two variables on one set of rows repeat together more than chance explains."""
    _, counts = np.unique(_row_hashes(np.concatenate([x, y], axis=1)), return_counts=True)
    # Discrete variables tie in one of x and y more often than in both.
    only_whole_rows = all(len(np.unique(_row_hashes(side))) >= 0.98 * len(counts) for side in (x, y))
    return _has_equal_repeats(counts) or (only_whole_rows and 20 <= len(counts) <= 0.95 * counts.sum())


def _are_both_serial(x: np.ndarray, y: np.ndarray) -> bool:
    def wanders_along(variable: np.ndarray, key: np.ndarray) -> bool:
        # Sorting by a key also orders a variable that depends on it, but leaves that variable's noise white.
        is_ordered = _has_sorted_column(key) and (_has_serial_correlation(variable) or _has_sorted_column(variable))
        return is_ordered and _wanders(variable)

    return (_has_serial_correlation(x) and _has_serial_correlation(y)) or wanders_along(x, y) or wanders_along(y, x)


def _has_sorted_column(sample: np.ndarray) -> bool:
    steps = np.diff(sample[:_SERIAL_ROWS], axis=0)
    return len(steps) >= 20 and bool(((steps >= 0).all(axis=0) != (steps <= 0).all(axis=0)).any())


def _wanders(sample: np.ndarray) -> bool:
    """A step of white noise around a trend reverses the last two times in three. A walk's does half the time."""
    steps = np.sign(np.diff(sample[:_SERIAL_ROWS, _richest_columns(sample[:_SERIAL_ROWS])], axis=0))
    turns = steps[1:] * steps[:-1]
    return bool(((turns < 0).sum(axis=0) < 0.58 * (turns != 0).sum(axis=0)).any())


@lru_cache(maxsize=8)
def _hash_multipliers(columns: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=columns, dtype=np.uint64) | np.uint64(1)


def _row_hashes(sample: np.ndarray) -> np.ndarray:
    multipliers = _hash_multipliers(sample.shape[1])
    step = max(1, _BLOCK_CELLS // sample.shape[1])
    hashes = np.empty(len(sample), np.uint64)
    for start in range(0, len(sample), step):
        bits = (sample[start : start + step] + 0.0).view(np.uint64)  # Adding 0.0 turns -0.0 into 0.0.
        bits ^= bits >> np.uint64(32)  # Round numbers have no low bits for the product to spread.
        hashes[start : start + step] = bits @ multipliers
    return hashes


def _too_many(successes: int | np.integer, trials: int | np.integer, probability: float) -> bool:
    """Return whether a binomial count reaches so many successes less often than `_CHANCE`."""
    # A count within three standard deviations is not so rare, which spares most calls the import of SciPy's law.
    mean = trials * probability
    return bool(
        successes > mean + 3 * np.sqrt(mean * max(1 - probability, 0))
        and scipy.special.bdtrc(successes - 1, trials, probability) < _CHANCE
    )


def _have_shared_rows(distinct: _DistinctRows, n: int) -> bool:
    hashes, _, in_x, in_y = distinct
    # Whatever the two laws, a row that occurs twice is split between the samples at most half the time.
    twice = in_x + in_y == 2
    if _too_many(np.count_nonzero(in_x[twice] == 1), np.count_nonzero(twice), 0.5):
        return True
    if not np.array_equal(in_x, in_y):
        return False
    # One sample may be a copy of discrete data. This is the chance of equal counts, and then of an equal order too.
    total = int(in_x.sum())
    log_chance = log_choose(2 * in_x, in_x).sum() - log_choose(2 * total, total)
    if np.array_equal(hashes[:n], hashes[n:]):
        log_chance += scipy.special.gammaln(in_x + 1).sum() - scipy.special.gammaln(total + 1)
    return bool(log_chance < np.log(_CHANCE))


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
    return any(_too_many(int(crossings[size - 1]), size, 0.5) for size in sizes if size)


def _spread_rows(sample: np.ndarray) -> np.ndarray:
    return sample[:: max(1, len(sample) // 128)]


def _distinct_per_column(rows: np.ndarray) -> np.ndarray:
    ordered = np.sort(rows, axis=0)
    return 1 + np.count_nonzero(ordered[1:] != ordered[:-1], axis=0)


def _richest_columns(*samples: np.ndarray) -> np.ndarray | slice:
    """Return the columns with the most distinct values, if there are too many to inspect them all."""
    if samples[0].shape[1] <= _MAX_COLUMNS:
        return slice(None)
    distinct = _distinct_per_column(np.concatenate([_spread_rows(sample) for sample in samples]))
    return np.argsort(-distinct, kind="stable")[:_MAX_COLUMNS]


def _rows_around(x: np.ndarray, y: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the pooled positions of the rows in a ball, which unlike a random subset keeps near copies together."""
    if len(x) + len(y) <= _NEIGHBOUR_ROWS:
        return np.arange(len(x) + len(y))
    step = _BLOCK_CELLS // x.shape[1]
    blocks = (sample[start : start + step] for sample in (x, y) for start in range(0, len(sample), step))
    distances = np.concatenate([np.abs(block - centre) @ scale for block in blocks])
    return np.flatnonzero(distances < np.partition(distances, _NEIGHBOUR_ROWS)[_NEIGHBOUR_ROWS])


def _mutual_neighbours(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of points that are each other's nearest neighbour, closest pair first."""
    queries = np.column_stack([points, np.ones(len(points))])
    targets = np.vstack([-2 * points.T, np.square(points).sum(axis=1)])
    nearest = np.empty(len(points), np.intp)
    step = _BLOCK_CELLS // len(points)
    for start in range(0, len(points), step):
        scores = queries[start : start + step] @ targets  # This is the squared distance, less a constant per query.
        np.fill_diagonal(scores[:, start:], np.inf)
        nearest[start : start + step] = scores.argmin(axis=1)
    places = np.arange(len(points))
    left = places[(nearest[nearest] == places) & (places < nearest)]
    left = left[np.argsort(np.square(points[left] - points[nearest[left]]).sum(axis=1), kind="stable")]
    return left, nearest[left]


def _has_equal_repeats(counts: np.ndarray) -> bool:
    """Return whether too many rows occur the same number of times. Chance repeats vary like Poisson counts."""
    repeats, frequencies = np.unique(counts[counts > 1], return_counts=True)
    if not len(repeats):
        return False
    usual = int(repeats[frequencies.argmax()])
    poisson_peak = np.exp(usual * np.log(usual) - usual - scipy.special.gammaln(usual + 1)) / -np.expm1(-usual)
    # The margin covers the peak's offset once zero counts are hidden, and the fixed total.
    return _too_many(int(frequencies.max()), np.count_nonzero(counts), 1.25 * poisson_peak)


def _has_private_repeats(
    sample: np.ndarray, firsts: np.ndarray, in_sample: np.ndarray, in_other: np.ndarray, share: float
) -> bool:
    """Return whether continuous rows repeat in this sample alone, as after a bootstrap. It has `share` of the rows."""
    private = (in_sample > 1) & (in_other == 0)
    if (in_sample[private] - 1).sum() < 0.1 * in_sample.sum():
        return False
    if not _too_many(np.count_nonzero(private), np.count_nonzero(in_sample + in_other > 1), share**2):
        return False
    # Discrete rows that differ still agree in some columns; continuous ones agree in none.
    distinct_rows = sample[firsts[(in_sample > 0) & (in_other == 0)][:_NEIGHBOUR_ROWS]]
    continuous = _distinct_per_column(distinct_rows) >= 0.9 * len(distinct_rows)
    return len(distinct_rows) >= 20 and int(continuous.sum()) >= 2


def _has_serial_correlation(sample: np.ndarray) -> bool:
    """Count the runs about each column's median (Wald and Wolfowitz, 1940), so that tails and ties do not matter."""
    window = sample[:_SERIAL_ROWS]
    monotone = (window[1:] >= window[:-1]).all(axis=0) != (window[1:] <= window[:-1]).all(axis=0)
    if monotone.any():
        # Sorting by one column also orders those related to it. A row counter is no sign of sorting.
        keys = window[:, monotone] / 2
        if (np.diff(keys, axis=0) != keys[1] - keys[0]).any():
            return False
        window = window[:, ~monotone]
    window = window[:, _richest_columns(window)]
    n, columns = window.shape
    marked = _one_side_of_median(window)
    count = marked.sum(axis=0)
    runs = marked[0] + (marked[1:] & ~marked[:-1]).sum(axis=0)
    clustered = runs < 0.8 * count * (n - count + 1) / n  # Weaker correlation does little harm.
    if not clustered.any():
        return False
    count, runs = count[clustered], runs[clustered]
    log_chance = log_choose(count - 1, runs - 1) + log_choose(n - count + 1, runs) - log_choose(n, count)
    return bool((np.exp(log_chance) * columns < _CHANCE).any())


def _one_side_of_median(rows: np.ndarray) -> np.ndarray:
    """Mark in each column the rows above the median, or those below it if they are more."""
    median = np.partition(rows, len(rows) // 2, axis=0)[len(rows) // 2]
    above, below = rows > median, rows < median
    return np.where(above.sum(axis=0) >= below.sum(axis=0), above, below)
