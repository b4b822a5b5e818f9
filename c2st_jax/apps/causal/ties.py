"""Rows that share a value. No smooth generator produces them, so they make their variable look like the cause."""

import math

import numpy as np

FEWEST_LEVELS = 6
_NOISE_SHARE, _NOISE_JUMP = 1e-4, 100
# A GAN's judge sees the steps of a Gaussian variable that is rounded to about a tenth of its spread.
_COARSE_SHARE = 0.04


def without_float_noise(column: np.ndarray) -> np.ndarray:
    """Joins values that differ only by floating-point error, as differences of rounded readings do.

    Their gaps are tiny beside the spread, and far below every other gap, which no continuous variable's are.
    """
    levels, numbers = np.unique(column, return_inverse=True)
    gaps, (low, high) = np.diff(levels / 2), np.quantile(levels / 2, [0.1, 0.9])
    ordered = np.sort(gaps)[2:]  # the few smallest gaps can be far apart by chance
    is_noise = (ordered[:-1] <= _NOISE_SHARE * (high - low)) & (ordered[:-1] <= ordered[1:] / _NOISE_JUMP)
    starts = np.r_[True, gaps > ordered[:-1][is_noise].max(initial=-1)]
    return levels[starts][starts.cumsum() - 1][numbers]


def lump_advantage(column: np.ndarray) -> float:
    """At most how much log likelihood a row gains from lumps: floors, ceilings, imputed values and uneven rounding.

    A lump is a value with far more rows than the values beside it, for the room that it has.
    """
    levels, counts = np.unique(column, return_counts=True)
    if len(levels) < FEWEST_LEVELS or 2 * counts.max() >= len(column):
        return math.inf
    gaps = np.diff(levels / 2)
    room = np.minimum(np.r_[np.inf, gaps], np.r_[gaps, np.inf])
    beside = np.r_[0, counts[:-1] * (room[1:] / room[:-1])], np.r_[counts[1:] * (room[:-1] / room[1:]), 0]
    expected = np.maximum(np.maximum(*beside), 1)
    is_lump = counts >= 2 * expected + 3 * np.sqrt(expected)
    return float((counts * np.log(counts / expected))[is_lump].sum() / len(column))


def is_coarse(column: np.ndarray) -> bool:
    return bool(np.unique(column, return_counts=True)[1].max() >= max(_COARSE_SHARE * len(column), 3))


def distinct_if_repeated(rows: np.ndarray) -> int | None:
    """The count of distinct rows, if most rows are copies that rounding does not explain."""
    levels = max(len(np.unique(column)) for column in rows.T)
    if not FEWEST_LEVELS <= levels <= len(rows) / 2:
        return None
    distinct = len(np.unique(rows, axis=0))
    return distinct if distinct <= 1.02 * levels else None


def untied(rows: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Copies of the rows in which tied values are spread out, since a tie has an infinite density.

    Spread evenly, a rounded variable keeps steps in its density, and looks more like the cause. Spread in a
    triangle twice as wide it is blurred, and looks more like the effect. So with ties there is a copy of each kind.
    """
    widths = np.stack([_tie_widths(column) for column in rows.T], axis=1)
    if not widths.any():
        return [rows]
    first, second = rng.uniform(-0.5, 0.5, (2, *rows.shape))
    return [rows + widths * first, rows + widths * (first + second)]


def _tie_widths(column: np.ndarray) -> np.ndarray:
    """How far each value is from a third as many rows as share it, or 0 for a value that no other row has.

    That is the step of a rounded variable. A lump at a floor or a ceiling gets far more than the gap beside it.
    """
    levels, numbers, counts = np.unique(column, return_inverse=True, return_counts=True)
    ends, ordered = counts.cumsum(), np.r_[-np.inf, levels.repeat(counts), np.inf]
    below, above = ends - counts, len(column) - ends
    reach = -(-np.minimum(counts, np.maximum(below, above)) // 3)
    down, up = ordered[np.maximum(below + 1 - reach, 0)], ordered[np.minimum(ends + reach, len(column) + 1)]
    return np.where(counts > 1, np.minimum(levels - down, up - levels), 0)[numbers]
