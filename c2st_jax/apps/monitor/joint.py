"""Scores of whole rows, which see changes that no single column shows, such as those of dependence.

Some are fixed: the sum of the standardised features, the sum of their squares, the Mahalanobis distance, the distance
to the nearest of some reference rows, and a score for the correlation of each of the most correlated pairs. The others
are learned from the stream. Each is a linear discriminant between a past window and the rows before it, among the
features, their squares, the scores of more pairs, and some kernels.

None is fitted to the reference rows among which it is ranked, nor to the new rows on which it bets. The sizes here are
heuristics, and change only how soon a change is found.
"""

import math
from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np

from c2st_jax.apps.monitor.columns import DECIMALS

# A score is learned from each window of so many rows, and bets on the next one.
WINDOWS = (64, 256, 1024)
MOST_RANKED = 2000
_OF_ALL_FEATURES = 4  # fixed scores
_MOST_FEATURES = 512
_MOST_PAIRS = 512
_PAIRS_ALONE = 48  # These have a score of their own.
_LANDMARKS = 256
_KERNELS = 48
_FAR = 4.0  # standard deviations


class RowBasis(NamedTuple):
    """What the scores need of the reference rows that they are fitted to."""

    features: np.ndarray  # their places among the columns' scores
    centres: np.ndarray
    gains: np.ndarray
    whitener: np.ndarray
    landmarks: np.ndarray
    bandwidth: np.ndarray  # a squared distance
    pairs: np.ndarray  # (2, pairs)
    correlations: np.ndarray
    term_gains: np.ndarray

    @classmethod
    def fit(cls, scores: np.ndarray, owners: np.ndarray) -> Self:
        """Fit it to (rows, scores) values in random order. `owners` has the rising number of each score's column."""
        # Means and deviations are taken with each score clipped to its central 96%, unless that leaves it constant.
        values = np.where(np.abs(scores) < 1e150, scores, np.nan)
        places = (np.array([[0.02], [0.98]]) * np.count_nonzero(~np.isnan(values), axis=0)).astype(int)
        low, high = np.take_along_axis(np.sort(values, axis=0), places, axis=0)
        central = np.ma.masked_invalid(np.where(high > low, values.clip(low, high), values))
        centres, spreads = central.mean(0).filled(0), central.std(0).filled(0)
        varying = np.flatnonzero(spreads > 1e-12 * np.abs(centres))
        features = varying[:: math.ceil(len(varying) / _MOST_FEATURES)] if len(varying) else np.zeros(1, int)
        centres, gains = centres[features], 1 / np.where(spreads > 0, spreads, np.inf)[features]
        z = _standardised(scores[:, features], centres, gains)
        covariance = z.T @ z / len(z)
        variances, axes = np.linalg.eigh(covariance)
        # With few rows for the features, the small variances are mostly noise.
        whitener = axes / np.sqrt(variances.clip(0) + 0.01 + len(features) / len(z))
        # The flags of one column exclude each other, whatever happens.
        pairs = np.array(np.nonzero(owners[features, None] < owners[features]))
        pairs = pairs[:, np.argsort(-np.abs(covariance[*pairs]), kind="stable")[:_MOST_PAIRS]]
        correlations = (covariance[*pairs] / np.sqrt(np.diag(covariance)[pairs].prod(0))).clip(-0.99, 0.99)
        landmarks = z[:_LANDMARKS]
        bandwidth = np.array(np.median(_squared_distances(landmarks, landmarks)) / 4 + 1e-3)
        basis = cls(features, centres, gains, whitener, landmarks, bandwidth, pairs, correlations, np.ones(1))
        spreads = basis.terms(z).std(0)
        return basis._replace(term_gains=1 / np.maximum(spreads, 0.05))

    def standardised(self, scores: np.ndarray) -> np.ndarray:
        return _standardised(scores[:, self.features], self.centres, self.gains)

    def fixed_scores(self, z: np.ndarray) -> np.ndarray:
        nearest = _squared_distances(z, self.landmarks).min(1)
        lengths = (z**2).sum(1), ((z @ self.whitener) ** 2).sum(1), nearest
        return np.column_stack([z.sum(1), *lengths, self._of_pairs(z, _PAIRS_ALONE)]).round(DECIMALS)

    @property
    def shares(self) -> np.ndarray:
        """The fixed scores and then the learned ones divide their level so. All the pairs count as three scores."""
        pairs = min(len(self.correlations), _PAIRS_ALONE)
        weights = np.r_[np.ones(_OF_ALL_FEATURES), np.full(pairs, 3 / max(pairs, 1)), np.ones(len(WINDOWS))]
        return weights / weights.sum()

    def pairs_of(self, is_marked: np.ndarray) -> list[list[int]]:
        """Return the places among the columns' scores of each pair whose score is marked, as in `shares`."""
        return self.features[self.pairs[:, np.flatnonzero(is_marked[_OF_ALL_FEATURES : -len(WINDOWS)])]].T.tolist()

    def _of_pairs(self, z: np.ndarray, most: int = _MOST_PAIRS) -> np.ndarray:
        """Return the slope of each pair's normal log likelihood in its correlation r, up to terms in r alone."""
        a, b, r = z[:, self.pairs[0, :most]], z[:, self.pairs[1, :most]], self.correlations[:most]
        return ((1 + r**2) * a * b - r * (a**2 + b**2)) / (1 - r**2)

    def terms(self, z: np.ndarray) -> np.ndarray:
        """Return (rows, terms), each with a variance near 1."""
        kernels = np.exp(-_squared_distances(z, self.landmarks[:_KERNELS]) / self.bandwidth)
        return np.hstack([z, z**2, self._of_pairs(z), kernels]) * self.term_gains

    def moved(self, reference: np.ndarray, recent: np.ndarray, known: Collection[int]) -> list[tuple[float, int, int]]:
        """Return each feature and pair as a z-score for its change and two places among the scores.

        The rows are standardised. A feature is its own partner, and those at the `known` places are left out.
        """
        own = np.arange(len(self.features))
        first, second = np.c_[[own, own], [own, own], self.pairs, self.pairs, self.pairs]
        largest = np.zeros(len(first))
        before = self._moments(reference)
        usual, spreads = before.mean(0), np.maximum(before.var(0), 0.5)
        for rows in dict.fromkeys(min(rows, len(recent)) for rows in (16, *WINDOWS)):
            after = self._moments(recent[-rows:])
            # The second term is from Bernstein's bound, and allows for the long tail that a rare flag gives.
            gaps = np.abs(after.mean(0) - usual)
            variances = (spreads + _FAR * gaps / 3) * (1 / len(before) + 1 / rows)
            largest = np.maximum(largest, gaps / np.sqrt(variances))
        found = zip(largest.tolist(), self.features[first].tolist(), self.features[second].tolist(), strict=True)
        return [line for line in found if line[1] not in known and line[2] not in known]

    def _moments(self, z: np.ndarray) -> np.ndarray:
        """Pairs are centred, so that a shift of one feature does not implicate its partners. All are bounded."""
        centred = z - z.mean(0)
        (a, b), (far_a, far_b) = (
            values.T[self.pairs] for values in (centred, np.abs(centred) - np.abs(centred).mean(0))
        )
        return np.hstack([z, z**2 - 1, self._of_pairs(centred), (far_a * b).T, (a * far_b).T]).clip(-_FAR, _FAR)


class Learner(NamedTuple):
    """The sums of the terms in each current window and over all rows so far, and the weights that are in use."""

    sums: np.ndarray  # (windows, terms)
    total: np.ndarray
    rows: np.ndarray  # in the total
    weights: np.ndarray  # (windows, terms)

    @classmethod
    def of(cls, terms: np.ndarray) -> Self:
        zeros = np.zeros((len(WINDOWS), terms.shape[1]))
        return cls(zeros, terms.sum(0), np.array(len(terms)), zeros)

    def scores(self, terms: np.ndarray, windows: slice = np.s_[:]) -> np.ndarray:
        return (terms @ self.weights[windows].T).round(DECIMALS)

    def after(self, terms: np.ndarray) -> Self:
        added = terms.sum(0)
        return self._replace(sums=self.sums + added, total=self.total + added, rows=np.array(self.rows + len(terms)))

    def refitted(self, window: int) -> Self:
        """Learn from a window that is full. Cubing the gaps suits a change in few terms, and loses little on many."""
        sums, weights = self.sums.copy(), self.weights.copy()
        cubes = (sums[window] / WINDOWS[window] - (self.total - sums[window]) / (self.rows - WINDOWS[window])) ** 3
        sums[window], weights[window] = 0, cubes / (np.linalg.norm(cubes) or 1)
        return self._replace(sums=sums, weights=weights)


def _standardised(values: np.ndarray, centres: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """A hole is at the centre."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.nan_to_num((values - centres) * gains).clip(-_FAR, _FAR)


def _squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.maximum((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T, 0)
