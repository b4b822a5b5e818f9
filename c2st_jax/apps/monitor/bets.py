"""Bets on where each new score falls among the reference's, in such a way that the wealth is a martingale.

The n reference scores leave n + 1 gaps, which are gathered into cells. If nothing has changed, the next score falls in
a cell with a chance in proportion to its gaps plus the earlier scores that fell there. That is Pólya's urn, and it
holds for any law once ties are broken at random. A bet pays a fixed amount in each cell, and costs its mean payoff
under the urn, so it is fair.

A little new money is staked before every row, and the stakes of all time add up to 1. So the wealth ever reaches c with
a chance of at most 1 / c (Ville, 1939), and a late change need not make up for what was lost before it.
"""

from typing import NamedTuple, Self

import numpy as np
import scipy

# The cuts between cells are at these normal quantiles, and at the least and the greatest reference score.
_DEVIATES = np.linspace(-2.5, 2.5, 21)
# Bets on a number are likelihood ratios for these shifts and scales of its normal score.
_SHIFTS = np.array([0.1, 0.25, 0.6, 1.5])
_SCALES = np.array([0.4, 0.75, 0.9, 1.12, 1.35, 2])
# Others triple the share beyond this deviate, or put these shares beyond the whole reference.
_TAIL = 1.75
_STRAY_SHARES = np.array([0.01, 0.3])
# Bets on a flag are for these changes of its log odds, either way.
_LOG_ODDS = np.array([0.15, 0.3, 0.5, 0.8, 1.2, 1.8, 2.6, 3.6, 5, 7])
WORDS_OF_NUMBERS = (
    *["rose"] * 4,
    *["fell"] * 4,
    *["has a narrower spread"] * 3,
    *["has a wider spread"] * 3,
    *["has more high values"] * 3,
    *["has more low values"] * 3,
)
WORDS_OF_FLAGS = (*["more"] * 10, *["fewer"] * 10)
# This share is staked on the first row, as the urn soon absorbs a change that was there from the start. The stakes
# that are still to come after t rows are the rest over the root of 1 + t / `_ROWS_OF_STAKES`.
_FIRST_STAKE = 0.2
_ROWS_OF_STAKES = 1000
_MOST_WEALTH = 1e100


class Urns(NamedTuple):
    """The urn and the bets of each score, which is on the first axis."""

    cuts: np.ndarray  # (scores, cells - 1): reference scores
    ties: np.ndarray  # (scores, cells - 1): the random numbers that break ties with them
    gaps: np.ndarray  # (scores, cells)
    balls: np.ndarray  # (scores, cells): the gaps, and the scores that have fallen there
    payoffs: np.ndarray  # (scores, cells, bets)
    wealth: np.ndarray  # (scores, bets)

    @classmethod
    def of(cls, reference: np.ndarray, flag_shares: np.ndarray, rng: np.random.Generator) -> Self:
        """Rank (rows, scores) values, of which NaN is none. `flag_shares` has each flag's share of ones, or else NaN.

        The cells must not depend on these values, so the shares must come from other rows.
        """
        is_flag, gaps = ~np.isnan(flag_shares)[:, None], np.count_nonzero(~np.isnan(reference), axis=0)[:, None] + 1
        shares = np.where(is_flag, 1 - flag_shares[:, None], np.r_[0, scipy.special.ndtr(_DEVIATES), 1])
        ranks = np.rint(shares * gaps).astype(np.int64).clip(1, np.maximum(gaps - 1, 1))
        ties = rng.random(reference.shape)
        rows = np.take_along_axis(np.lexsort((ties.T, reference.T)), ranks - 1, axis=1)
        cuts, cut_ties = (np.take_along_axis(values.T, rows, axis=1) for values in (reference, ties))
        ends = np.c_[0 * gaps, ranks, gaps]
        widths = np.diff(ends).astype(np.float64)
        deviates = scipy.special.ndtri(((ends[:, 1:] + ends[:, :-1]) / (2 * gaps)).clip(1e-9, 1 - 1e-9))
        payoffs = np.where(is_flag[..., None], _payoffs_of_flags(widths.shape[1]), _payoffs_of_numbers(deviates, gaps))
        return cls(cuts, cut_ties, widths, widths, payoffs, np.zeros(payoffs.shape[::2]))

    def emptied(self) -> Self:
        """Return the urns as they were before any row. Giving up wealth cannot raise the chance of a false alarm."""
        return self._replace(balls=self.gaps, wealth=np.zeros_like(self.wealth))

    def replacing(self, place: int, other: Self) -> Self:
        """Return the urns with that of another single score at this place."""
        return type(self)(*(np.concatenate([a[:place], b, a[place + 1 :]]) for a, b in zip(self, other, strict=True)))

    def after(self, scores: np.ndarray, earlier_rows: int, rng: np.random.Generator) -> tuple[Self, np.ndarray]:
        """Bet on (rows, scores) values. Return the new urns, and the highest wealth of each score on the way."""
        values, is_present = scores[..., None], ~np.isnan(scores)
        wins_tie = rng.random(values.shape) > self.ties
        cells = np.count_nonzero((values > self.cuts) | ((values == self.cuts) & wins_tie), axis=2)
        numbers = np.arange(len(self.cuts))
        paid = self.payoffs[numbers, cells] * is_present[..., None]
        totals = np.einsum("sc,scb->sb", self.balls, self.payoffs) + (paid.cumsum(0) - paid)
        counts = self.balls.sum(1) + is_present.cumsum(0) - is_present
        history = paid * counts[..., None] / totals
        history[~is_present] = 1
        wealth = self.wealth
        with np.errstate(over="ignore"):
            for factors, stake in zip(history, _stakes(earlier_rows, len(scores)), strict=True):
                wealth = np.multiply(wealth + stake, factors, out=factors)
            peaks = history.mean(2).max(0)
        fallen = np.bincount((numbers * self.balls.shape[1] + cells)[is_present], minlength=self.balls.size)
        balls = self.balls + fallen.reshape(self.balls.shape)
        return self._replace(balls=balls, wealth=np.minimum(wealth, _MOST_WEALTH)), np.minimum(peaks, _MOST_WEALTH)


def _stakes(earlier_rows: int, rows: int) -> np.ndarray:
    times = earlier_rows + np.arange(rows + 1)
    return -np.diff(np.where(times > 0, (1 - _FIRST_STAKE) / np.sqrt(1 + times / _ROWS_OF_STAKES), 1))


def _payoffs_of_numbers(deviates: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Return (scores, cells, bets) payoffs, in the order of `WORDS_OF_NUMBERS`."""
    z, cell = deviates[..., None], np.arange(deviates.shape[1])[:, None]
    payoffs = [np.exp(np.r_[_SHIFTS, -_SHIFTS] * z), np.exp(z**2 * (1 - _SCALES**-2) / 2) + 1e-3]
    for sign, outermost in (1, cell.max()), (-1, 0):
        payoffs += [1 + 2.0 * (sign * z > _TAIL), 1 + _STRAY_SHARES * gaps[..., None] * (cell == outermost)]
    return np.concatenate(payoffs, axis=2)


def _payoffs_of_flags(cells: int) -> np.ndarray:
    """A flag's cuts are all alike, so only its first and last cells are used."""
    return np.exp(np.outer(np.arange(cells) > 0, np.r_[_LOG_ODDS, -_LOG_ODDS]))
