"""Finds the rows that are copies of others, within a sample or between samples, so that each counts once.

Discrete data repeat rows by chance, so no check counts duplicates alone. Each looks for a pattern of repeats that is
improbable for independent rows, whatever their law.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from c2st_jax.numerics.contingency import log_choose

CHANCE = 1e-6  # A pattern counts when independent rows would show it less often than this.
BLOCK_CELLS = 2**15  # Temporaries of this size stay in the cache.
_JUDGED_ROWS = 1000
_FEWEST_DISTINCT = 8


class Copies(NamedTuple):
    """For each sample, these mark the rows that repeat one of its own, and those that another sample keeps."""

    repeated: list[np.ndarray]
    shared: list[np.ndarray]


def find_copies(samples: Sequence[np.ndarray], rng: np.random.Generator) -> Copies | None:
    """Return the copies among independent samples, or None if no row occurs twice.

    The larger sample gives up a shared row. If that would leave it next to nothing, the shared rows are dealt out.
    """
    hashes = [row_hashes(rows) for rows in samples]
    codes, distinct = pd.factorize(np.concatenate(hashes))
    if len(distinct) == len(codes):
        return None
    numbers = np.split(codes, np.cumsum([len(rows) for rows in samples])[:-1])
    pooled = np.bincount(codes)
    repeated = []
    for rows, own in zip(samples, numbers, strict=True):
        counts = np.bincount(own, minlength=len(pooled))
        repeated.append(_repeats(rows, own, counts, pooled - counts))

    shared = [np.zeros(len(rows), bool) for rows in samples]
    by_size = sorted(range(len(samples)), key=lambda i: -len(samples[i]))
    for place, i in enumerate(by_size[:-1]):
        kept = [np.flatnonzero(~repeated[j] & ~shared[j]) for j in range(len(samples))]
        own, others = numbers[i][kept[i]], np.concatenate([numbers[j][kept[j]] for j in by_size[place + 1 :]])
        here, there = (np.bincount(part, minlength=len(pooled)) for part in (own, others))
        if np.array_equal(here, there) or not _too_often_split(here, there):
            continue
        # A sample that lies within the other is taken from it whole, ties included.
        common = there if (there <= here).all() else (here == 1) & (there == 1)
        is_common = _occurrence(own) < common[own]
        if 4 * (len(own) - is_common.sum()) < min(len(samples[j]) for j in by_size):
            is_dealt = (rng.random(len(pooled)) < 0.5) & (common > 0)
            is_common &= ~is_dealt[own]
            for j in by_size[place + 1 :]:
                shared[j] |= is_dealt[numbers[j]]
        shared[i][kept[i][is_common]] = True
    return Copies(repeated, shared)


def copied_units(sides: Sequence[np.ndarray]) -> np.ndarray:
    """Mark the units, such as pairs, that repeat an earlier one. Row i of each side belongs to unit i."""
    rows = np.concatenate(sides, axis=1, dtype=np.float64)
    numbers, distinct = pd.factorize(row_hashes(rows))
    counts = np.bincount(numbers)
    if len(distinct) == len(rows):
        return np.zeros(len(rows), bool)
    # Discrete values tie on one side more often than on all.
    ties_whole = all(len(np.unique(row_hashes(side))) >= 0.98 * len(distinct) for side in sides)
    if ties_whole and _are_resampled(rows, numbers, counts > 1):
        return _occurrence(numbers) > 0
    return _repeats(rows, numbers, counts, counts)


def rows_in_both(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Mark the distinct rows that each of two samples holds once, unless chance would give as many.

    The arguments have the number of each row among the distinct ones.
    """
    distinct = max(first.max(), second.max()) + 1
    here, there = (np.bincount(numbers, minlength=distinct) for numbers in (first, second))
    return (here == 1) & (there == 1) & _too_often_split(here, there)


def are_the_same_rows(x: np.ndarray, y: np.ndarray) -> bool:
    """Return whether y is a copy of x in some order, and is no sample that merely has the same counts."""
    if len(x) != len(y) or not len(x) or not (x == y[0]).all(1).any():
        return False
    hashes = row_hashes(x), row_hashes(y)
    if not np.array_equal(np.sort(hashes[0]), np.sort(hashes[1])):
        return False
    # This is the chance of equal counts, and then of an equal order too.
    counts = np.unique(hashes[0], return_counts=True)[1]
    log_chance = log_choose(2 * counts, counts).sum() - log_choose(2 * len(x), len(x))
    if np.array_equal(*hashes):
        log_chance += scipy.special.gammaln(counts + 1).sum() - scipy.special.gammaln(len(x) + 1)
    return bool(log_chance < np.log(CHANCE))


@lru_cache(maxsize=8)
def _hash_multipliers(columns: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=columns, dtype=np.uint64) | np.uint64(1)


def row_hashes(sample: np.ndarray) -> np.ndarray:
    multipliers = _hash_multipliers(sample.shape[1])
    step = max(1, BLOCK_CELLS // sample.shape[1])
    hashes = np.empty(len(sample), np.uint64)
    for start in range(0, len(sample), step):
        # Adding 0.0 turns -0.0 into 0.0.
        bits = np.add(sample[start : start + step], 0.0, dtype=np.float64).view(np.uint64)
        # Round numbers have no low bits, and a change of two signs would cancel in a plain sum.
        bits ^= bits >> np.uint64(32)
        bits *= multipliers
        bits ^= bits >> np.uint64(29)
        hashes[start : start + step] = bits @ multipliers
    return hashes


def too_many(successes: int | np.integer, trials: int | np.integer, probability: float) -> bool:
    """Return whether a binomial count reaches so many successes less often than `CHANCE`."""
    # A count within three standard deviations is not so rare, which spares most calls the import of SciPy's law.
    mean = trials * probability
    return bool(
        successes > mean + 3 * np.sqrt(mean * max(1 - probability, 0))
        and scipy.special.bdtrc(successes - 1, trials, probability) < CHANCE
    )


def distinct_per_column(rows: np.ndarray) -> np.ndarray:
    ordered = np.sort(rows, axis=0)
    return 1 + np.count_nonzero(ordered[1:] != ordered[:-1], axis=0)


def _occurrence(numbers: np.ndarray) -> np.ndarray:
    """Return how often each number has occurred before."""
    order = np.argsort(numbers, kind="stable")
    earlier = np.empty(len(numbers), np.intp)
    earlier[order] = np.arange(len(numbers)) - np.searchsorted(numbers[order], numbers[order])
    return earlier


def _too_often_split(here: np.ndarray, there: np.ndarray) -> bool:
    """Whatever the two laws, a row that occurs twice is split between the samples at most half the time."""
    twice = here + there == 2
    return too_many(np.count_nonzero(here[twice] == 1), np.count_nonzero(twice), 0.5)


def _repeats(rows: np.ndarray, numbers: np.ndarray, here: np.ndarray, there: np.ndarray) -> np.ndarray:
    """Mark the copies in a sample, given how often it and the others hold each distinct row."""
    if (times := _times_copied(here)) > 1:
        earlier = _occurrence(numbers)
        distinct = rows[earlier == 0][:_JUDGED_ROWS]
        # A grid of a designed experiment also repeats evenly, but it fills the combinations of its columns' values.
        if _chance_of_a_tie(distinct) < 0.4 or np.log(distinct_per_column(distinct)).sum() > np.log(4 * len(distinct)):
            return earlier % times > 0
    # Rows that repeat in this sample alone, as after a bootstrap or a join, are copies if their values are continuous.
    is_private, share = (here > 1) & (there == 0), min(len(rows) / (here + there).sum(), 0.9)
    is_own = not (here * there).any() or too_many(is_private.sum(), np.count_nonzero(here + there > 1), share**2)
    if is_own and _are_resampled(rows, numbers, is_private):
        return (_occurrence(numbers) > 0) & is_private[numbers]
    return np.zeros(len(rows), bool)


def _times_copied(counts: np.ndarray) -> int:
    """Return the count that too many rows share, or 1 if there is none. Chance repeats vary like Poisson counts."""
    repeats, frequencies = np.unique(counts[counts > 1], return_counts=True)
    if not len(repeats):
        return 1
    usual = int(repeats[frequencies.argmax()])
    poisson_peak = np.exp(usual * np.log(usual) - usual - scipy.special.gammaln(usual + 1)) / -np.expm1(-usual)
    # The margin covers the peak's offset once zero counts are hidden, and the fixed total.
    return usual if too_many(int(frequencies.max()), np.count_nonzero(counts), 1.25 * poisson_peak) else 1


def _are_resampled(rows: np.ndarray, numbers: np.ndarray, is_repeated: np.ndarray) -> bool:
    """Return whether the distinct rows that are marked repeat more often than the rounding of their values explains."""
    if is_repeated.sum() < _FEWEST_DISTINCT:
        return False
    is_first = _occurrence(numbers) == 0
    distinct, repeated = rows[is_first], rows[is_first & is_repeated[numbers]]
    copies = np.count_nonzero(~is_first & is_repeated[numbers])
    # A chain that stays where it is repeats its rows in runs, and those repeats count.
    if copies < 0.05 * len(rows) or 2 * np.count_nonzero(numbers[1:] == numbers[:-1]) >= copies:
        return False
    # Only some of the values may have been rounded.
    return _chance_of_a_tie(repeated) < 0.5 and too_many(len(repeated), len(distinct), _chance_of_a_tie(distinct))


def _chance_of_a_tie(distinct: np.ndarray) -> float:
    """Bound the share of these distinct rows that rounding would repeat, by the columns in which nearly all differ.

    A column is rounded no more coarsely than its least gap, so a value is tied with about that chance over its own gap.
    """
    head = distinct[:_JUDGED_ROWS]
    if len(head) < _FEWEST_DISTINCT:
        return 1.0
    chances = [1.0]
    for column in np.flatnonzero(distinct_per_column(head) >= 0.9 * len(head))[:8]:
        gaps = np.diff(np.unique(distinct[:, column].astype(np.float64)) / 2)
        # The least gap nearby serves a grid that is not even, such as the logarithms of counts.
        least = np.lib.stride_tricks.sliding_window_view(np.pad(gaps, 12, "edge"), 25).min(1)
        chances.append(float(np.mean(least / np.maximum(gaps, 1e-300))))
    # Rows that tie must tie in each half of their columns, as distinct rows seldom do if the values are many.
    varying = distinct[:, distinct_per_column(head) > 1]
    if varying.shape[1] >= 4 and len(distinct) >= 20:
        halves = varying[:, ::2], varying[:, 1::2]
        tied = [pd.Series(row_hashes(half)).duplicated(keep=False).mean() for half in halves]
        chances.append(float(max(tied[0] * tied[1], 1 / len(distinct))))
    return min(chances)
