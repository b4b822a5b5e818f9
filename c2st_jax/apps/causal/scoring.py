"""What both generators share: how a pair's rows are prepared, the tests of generated rows, and the scores.

A pair is an (n, 2) array. No smooth generator produces tied values, so ties make their variable look like the cause,
and much of the preparing deals with them. The thresholds are heuristics, unless a source is named.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy

from c2st_jax.core.designs import PAIRED, Design
from c2st_jax.core.method import AbstractMethod
from c2st_jax.engine.execution import Execution, Stack
from c2st_jax.engine.reports import Results
from c2st_jax.inference.run import set_up
from c2st_jax.methods import Fused, KnnC2ST, LinearMMD, NeuralC2ST

FIT_LEVEL = 0.01
SHOWN_ROWS = 2048
FEWEST_LEVELS = 6
# Only their statistics are used. The rows are of unit size, and both directions are judged on that one scale.
JUDGES: dict[str, AbstractMethod] = {
    "knn": KnnC2ST(standardize=False),
    "nn": NeuralC2ST(standardize=False),
    "mmd": LinearMMD(train_fraction=0.5, null="asymptotic"),
}
_CHECKED_ROWS = 1000

# These are the real rows and the generated rows of some trials, and each is (trials, n, 2).
RealAndGenerated = tuple[np.ndarray, np.ndarray]


class PairScores(NamedTuple):
    """What a generator reports of one pair. An axis of length two holds x->y, and then y->x.

    `generated` has an effect for each of `rows`, which are some of those `used`. `members` has the distance of each
    GAN, if there are any. With `favours_lumps`, the direction is undecided only because the seeming cause is lumpy.
    """

    distances: np.ndarray
    interval: tuple[float, float]
    fit_pvalues: np.ndarray
    rows: np.ndarray
    generated: np.ndarray
    used: int
    outliers: int
    seems_independent: bool
    members: np.ndarray = np.empty((2, 0))
    favours_lumps: bool = False

    def undecided(self) -> Self:
        return self._replace(interval=(min(self.interval[0], 0.0), max(self.interval[1], 0.0)))

    def swapped(self) -> Self:
        return self._replace(
            distances=self.distances[::-1],
            interval=(0 - self.interval[1], 0 - self.interval[0]),  # A plain minus would print zero as -0.
            fit_pvalues=self.fit_pvalues[::-1],
            rows=self.rows[:, ::-1],
            generated=self.generated[::-1],
            members=self.members[::-1],
        )


def compare(
    method: AbstractMethod, cases: Sequence[RealAndGenerated], design: Design, seed: int, execution: Execution
) -> list[Results]:
    """Test all the cases side by side, with no warnings. Each numbers its trials from 0, so none affects another."""
    stacks = [Stack(method, real, generated, design) for real, generated in cases]
    return execution.test([stack._replace(method=set_up(method, stack.shape)) for stack in stacks], seed)


def check_fit(cases: Sequence[RealAndGenerated], seed: int, execution: Execution) -> list[np.ndarray]:
    """Return the p-values of each case's trials. A generated row shares a real row's cause, so the test is paired."""
    cases = [(real[:, :_CHECKED_ROWS], generated[:, :_CHECKED_ROWS]) for real, generated in cases]
    return [results.pvalue for results in compare(Fused(permutations=199), cases, PAIRED, seed, execution)]


def with_effects(real: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """Return (..., n, 2) rows of a cause and its effect, with the effects replaced."""
    return np.stack([real[..., 0], effects], axis=-1)


class StandardisedPair(NamedTuple):
    """A pair's rows in standard units, with each column's origin and unit."""

    rows: np.ndarray
    origin: np.ndarray
    unit: np.ndarray

    @classmethod
    def by_moments(cls, rows: np.ndarray) -> Self:
        size = np.abs(rows).max(0)  # Dividing by this first keeps the squares in range.
        scaled = rows / size
        return cls((scaled - scaled.mean(0)) / scaled.std(0), scaled.mean(0) * size, scaled.std(0) * size)

    @classmethod
    def by_quantiles(cls, rows: np.ndarray) -> Self:
        low, middle, high = np.quantile(rows, [0.1, 0.5, 0.9], axis=0)
        unit = (high - low) / 2.563  # A standard normal's first and ninth deciles are this far apart.
        return cls(np.clip((rows - middle) / unit, -1e6, 1e6), middle, unit)

    def restored(self, effects: np.ndarray) -> np.ndarray:
        """Return the (2, n) effects of both directions in the user's units."""
        return effects * self.unit[::-1, None] + self.origin[::-1, None]


def subsample(rows: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Return `most` rows or fewer, shuffled. A variable that nearly always has one value keeps a row with another."""
    rows = rng.permutation(rows)
    differing = (rows != rows[0]).argmax(0)
    return rows[np.union1d(np.arange(min(len(rows), most)), differing)[-most:]]


def without_outliers(rows: np.ndarray) -> np.ndarray:
    """Drop the 5% of shuffled rows that are furthest from the first 20, as the code of Lopez-Paz and Oquab does."""
    standard = StandardisedPair.by_moments(rows).rows
    nearest_first = np.argsort(scipy.spatial.distance.cdist(standard, standard[:20]).min(1).round(9), kind="stable")
    return _unless_constant(rows[np.sort(nearest_first[: len(rows) - int(0.05 * len(rows))])], rows)


def without_wild_rows(rows: np.ndarray) -> np.ndarray:
    """Drop values far beyond the rest, such as codes for missing. Each would widen the interval as if it were many."""
    low, high = np.quantile(rows / 4, [0.02, 0.98], axis=0)  # Quarters cannot overflow below.
    is_tame = (np.abs(rows / 4 - (low + high) / 2) <= 2 * (high - low)) | (low == high)
    return _unless_constant(rows[is_tame.all(1)], rows)


def _unless_constant(kept: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return kept if (kept != kept[0]).any(0).all() else rows


def without_float_noise(column: np.ndarray) -> np.ndarray:
    """Join values that differ only by floating-point error, as differences of rounded readings do.

    Their gaps are tiny beside the spread, and far below every other gap, which no continuous variable's are.
    """
    levels, level_of_row = np.unique(column, return_inverse=True)
    gaps = np.diff(levels / 2)
    low, high = np.quantile(levels / 2, [0.1, 0.9])
    ordered = np.sort(gaps)[2:]  # The few smallest gaps can be far apart by chance.
    is_noise = (ordered[:-1] <= 1e-4 * (high - low)) & (ordered[:-1] <= ordered[1:] / 100)
    starts = np.r_[True, gaps > ordered[:-1][is_noise].max(initial=-1)]
    return levels[starts][starts.cumsum() - 1][level_of_row]


def lump_advantage(column: np.ndarray) -> float:
    """Bound the log likelihood that a row gains from lumps: floors, ceilings, imputed values and uneven rounding.

    A lump is a value with far more rows than the values beside it, for the room that it has.
    """
    levels, counts = np.unique(column, return_counts=True)
    if len(levels) < FEWEST_LEVELS or 2 * counts.max() >= len(column):
        return math.inf
    gaps = np.diff(levels / 2)
    room = np.minimum(np.r_[np.inf, gaps], np.r_[gaps, np.inf])
    as_below = np.r_[0, counts[:-1] * (room[1:] / room[:-1])]
    as_above = np.r_[counts[1:] * (room[:-1] / room[1:]), 0]
    expected = np.maximum(as_below, as_above).clip(min=1)
    is_lump = counts >= 2 * expected + 3 * np.sqrt(expected)
    return float((counts * np.log(counts / expected))[is_lump].sum() / len(column))


def untied(rows: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return copies of the rows in which tied values are spread out, since a tie has an infinite density.

    Spread evenly, a rounded variable keeps steps in its density, and looks more like the cause. Spread in a
    triangle twice as wide it is blurred, and looks more like the effect. So with ties there is a copy of each kind.
    """
    widths = np.stack([_tie_widths(column) for column in rows.T], axis=1)
    if not widths.any():
        return [rows]
    first, second = rng.uniform(-0.5, 0.5, (2, *rows.shape))
    return [rows + widths * first, rows + widths * (first + second)]


def _tie_widths(column: np.ndarray) -> np.ndarray:
    """Return how far each value is from a third as many rows as share it, or 0 for a value that no other row has.

    That is the step of a rounded variable. A lump at a floor or a ceiling gets far more than the gap beside it.
    """
    levels, level_of_row, counts = np.unique(column, return_inverse=True, return_counts=True)
    ordered = np.r_[-np.inf, np.sort(column), np.inf]
    ends = counts.cumsum()
    below, above = ends - counts, len(column) - ends
    reach = (np.minimum(counts, np.maximum(below, above)) + 2) // 3
    down, up = ordered.take([below + 1 - reach, ends + reach], mode="clip")
    return np.where(counts > 1, np.minimum(levels - down, up - levels), 0)[level_of_row]
