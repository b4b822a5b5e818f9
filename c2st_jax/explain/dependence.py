"""Looks for changes that show only in several columns together.

Each column becomes a few *terms*: the normal score and cosines of its ranks, or indicators of its levels, and an
indicator of its missing values. The scan compares the samples' correlations of two terms, their means of products of
three, and each column's mean given the others. Evidence is as in `columns`, and the bare constants are heuristics.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from c2st_jax.core.column import Column
from c2st_jax.explain.columns import chi_square_evidence, normal_evidence

_FEWEST_ROWS = 8  # of a sample, and in common between two terms
_FEWEST_MARKED_ROWS = 5  # on either side of an indicator
# These bound the time and memory of a scan.
_DEGREES = {16: 8, 48: 4, 128: 2}  # the terms of each column, among up to so many columns
_MOST_LEVELS = 24
_MOST_COLUMNS = 2048
_MOST_TERMS = 4096
_MOST_CELLS = 2**25  # terms times rows
_MOST_COLUMNS_FOR_TRIPLES = 64
_MOST_TRIPLE_WORK = 2**29  # columns cubed times rows
_MOST_REGRESSED = 512
_MOST_SHIFTS = 32


class Link(NamedTuple):
    """Columns, by number, whose dependence changed. If their correlation did, it is given for x and for y."""

    members: tuple[int, ...]
    evidence: float
    correlations: tuple[float, float] | None = None


class ResidualShift(NamedTuple):
    """A column whose mean moved, given the other columns. `rivals` would explain that nearly as well."""

    column: int
    evidence: float
    rose: bool
    rivals: list[Link]


class _Terms(NamedTuple):
    """The terms of all the columns. `values` is (terms, rows), with a column's terms together and x's n rows first.

    `owners` numbers each term's column, and `costs` is the evidence that it pays for being one of several there.
    `is_score` marks the normal scores. `present` is (terms, rows) too, or None if there are no holes.
    """

    values: np.ndarray
    n: int
    owners: np.ndarray
    costs: np.ndarray
    is_score: np.ndarray
    present: np.ndarray | None

    @property
    def sides(self) -> tuple[np.ndarray, np.ndarray]:
        return self.values[:, : self.n], self.values[:, self.n :]

    @property
    def firsts(self) -> np.ndarray:
        """Returns the number of each column's first term."""
        return np.flatnonzero(np.diff(self.owners, prepend=-1))


def scan_dependence(
    columns: Sequence[Column], changed: np.ndarray, threshold: float, rng: np.random.Generator
) -> tuple[list[Link], list[ResidualShift]]:
    """Returns each column's strongest links, and the residual shifts. `changed` marks the columns that differ alone."""
    n, m = map(len, columns[0].sides)
    if not 2 <= len(columns) <= _MOST_COLUMNS or min(n, m) < _FEWEST_ROWS:
        return [], []
    degree = next((terms for most, terms in _DEGREES.items() if len(columns) <= most), 1)
    width = sum(min(len(column.levels), _MOST_LEVELS) if column.is_unordered else degree for column in columns)
    if (n + m) * width > _MOST_CELLS:
        kept = _subsample(n, m, _MOST_CELLS // width, rng)
        columns = [column.where(kept) for column in columns]
    terms = _as_terms(columns, changed, degree)
    if len(terms.firsts) < 2 or len(terms.values) > _MOST_TERMS:
        return [], []
    x, y = map(_standardised, terms.sides)
    before, after = (side @ side.T / side.shape[1] for side in (x, y))
    links = _pair_links(terms, *_correlation_changes(x, y, before, after, terms.present))
    if 3 <= len(terms.firsts) <= _MOST_COLUMNS_FOR_TRIPLES:
        links += _triple_links(terms, rng)
    return links, _residual_shifts(terms, before, after, changed, threshold)


def _subsample(n: int, m: int, most: int, rng: np.random.Generator) -> np.ndarray:
    """Returns a mask of up to `most` pooled rows, which spares the smaller sample."""
    return np.concatenate([rng.permutation(size) < max(most // 2, most - other) for size, other in ((n, m), (m, n))])


def _as_terms(columns: Sequence[Column], changed: np.ndarray, degree: int) -> _Terms:
    """A `changed` column is ranked within each sample, so that its own change is not taken for one of dependence."""
    n = columns[0].n
    rows = len(columns[0].values)
    # The basis is tabulated at half ranks. It is that of a smooth test (Neyman, 1937), with cosines for polynomials.
    steps = 2 * rows
    cosines = np.cos(np.outer(np.arange(2, degree + 1) * np.pi, np.arange(steps) / steps))
    basis = np.vstack([scipy.special.ndtri((np.arange(steps) + 0.5) / steps), cosines]).astype(np.float32)
    blocks, owners, costs, is_score, present = [], [], [], [], []
    for owner, column in enumerate(columns):
        missing = np.isnan(column.values)
        if column.is_unordered:
            block = np.array(_level_indicators(column, missing), np.float32).reshape(-1, rows)
            costs += np.log(np.full(len(block), len(block))).tolist()
        else:
            parts = column.sides if changed[owner] else [column.values]
            ranks, degrees = zip(*(_mid_ranks(part, steps) for part in parts), strict=True)
            block = basis[: min(degree, *degrees), np.concatenate(ranks)]
            costs += (2 * np.log(np.arange(1, len(block) + 1))).tolist()
        blocks.append(_with_holes_filled(block, missing, n))
        owners += [owner] * len(block)
        is_score += [place == 0 and not column.is_unordered for place in range(len(block))]
        present += [~missing] * len(block)
        if _marks_enough(missing):
            blocks.append(missing[None].astype(np.float32))
            owners.append(owner)
            costs.append(0.0)
            is_score.append(False)
            present.append(np.ones(rows, bool))
    presence = None if all(map(np.all, present)) else np.array(present, np.float32)
    return _Terms(np.vstack(blocks), n, np.array(owners, int), np.array(costs), np.array(is_score, bool), presence)


def _marks_enough(indicator: np.ndarray) -> bool:
    return bool(_FEWEST_MARKED_ROWS <= np.count_nonzero(indicator) <= len(indicator) - _FEWEST_MARKED_ROWS)


def _level_indicators(column: Column, missing: np.ndarray) -> list[np.ndarray]:
    counts = np.bincount(column.values[~missing].astype(int))
    # The second of two levels says nothing more.
    common = np.argsort(-counts, kind="stable")[: 1 if np.count_nonzero(counts) == 2 else _MOST_LEVELS]
    return list(filter(_marks_enough, (column.values == level for level in common)))


def _mid_ranks(values: np.ndarray, steps: int) -> tuple[np.ndarray, int]:
    """Returns each value's mid-rank among those present, out of `steps`, and how many different terms they can bear."""
    order = np.argsort(values)
    ordered = values[order]
    present = int(ordered.searchsorted(np.nan))
    starts = np.flatnonzero(np.r_[True, ordered[1:present] > ordered[: max(present - 1, 0)]])
    lengths = np.diff(starts, append=present)
    ranks = np.zeros(len(values), np.intp)
    ranks[order[:present]] = np.repeat((2 * starts + lengths) * steps // (2 * max(present, 1)), lengths)
    # Where a few values hold nearly all the rows, every function of the ranks is much the same. So the terms are
    # limited to the effective number of values, which is the inverse of Simpson's (1949) index.
    return ranks, min(len(starts) - 1, round(present**2 / max(int(lengths @ lengths), 1)))


def _with_holes_filled(terms: np.ndarray, missing: np.ndarray, n: int) -> np.ndarray:
    """A hole takes its sample's mean, which adds nothing to a correlation."""
    if len(terms) and missing.any():
        for side, holes in zip(np.split(terms, [n], axis=1), np.split(missing, [n]), strict=True):
            side[:, holes] = side[:, ~holes].sum(1, keepdims=True) / max(np.count_nonzero(~holes), 1)
    return terms


def _standardised(terms: np.ndarray) -> np.ndarray:
    """A constant term becomes zeros."""
    centred = terms - terms.mean(1, keepdims=True)
    spreads = np.sqrt(np.einsum("tr,tr->t", centred, centred) / terms.shape[1])
    centred *= np.where(spreads > 1e-5, 1 / np.maximum(spreads, 1e-5), 0)[:, None]
    return centred


def _correlation_changes(
    x: np.ndarray, y: np.ndarray, before: np.ndarray, after: np.ndarray, present: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the squared deviate of each correlation's change, and both samples' correlations corrected for holes."""
    n, m = x.shape[1], y.shape[1]
    x_influence, y_influence = _squared_influence(x, before), _squared_influence(y, after)
    if present is None:
        variance = (x_influence + y_influence) / (n + m)
    else:
        x_overlap, y_overlap = _overlaps(present[:, :n]), _overlaps(present[:, n:])
        known = np.isfinite(x_overlap + y_overlap)
        before = np.clip(before / x_overlap, -1, 1) * known
        after = np.clip(after / y_overlap, -1, 1) * known
        x_influence /= x_overlap**2
        y_influence /= y_overlap**2
        # The smaller sample may have many more holes, so Welch's unpooled variance is used where it is larger.
        variance = np.maximum(x_influence + y_influence, x_influence * (m / n) + y_influence * (n / m)) / (n + m)
    squares = (after - before) ** 2
    variance += squares * np.float32(n * m / (n + m) ** 2)  # This is the part that lies between the samples.
    variance = np.maximum(variance, 0) + np.float32(1e-4)
    squares /= variance * np.float32(1 / n + 1 / m)
    # A few rows can carry a product of rare terms, so the deviate shrinks as in Bernstein's inequality.
    skews = np.maximum(*(np.abs(np.einsum("tr,tr,tr->t", side, side, side)) / side.shape[1] for side in (x, y)))
    reach = (np.outer(skews, skews) / np.sqrt(np.minimum(variance, 1)) + 1) / np.float32(3 * math.sqrt(min(n, m)))
    squares /= 1 + reach * np.sqrt(squares)
    return squares, before, after


def _overlaps(present: np.ndarray) -> np.ndarray:
    """Returns the factor by which holes shrink each correlation, or infinity if two terms share too few rows."""
    shared = present @ present.T
    roots = np.sqrt(np.maximum(np.diagonal(shared), 1))
    return np.where(shared >= _FEWEST_ROWS, shared / np.outer(roots, roots), np.inf)


def _squared_influence(side: np.ndarray, correlations: np.ndarray) -> np.ndarray:
    """Sums (ab - r (a^2 + b^2) / 2)^2 over the rows, which gives the variance of a correlation r under any law.

    That is the square of its influence function (Devlin, Gnanadesikan and Kettenring, 1975).
    """
    squares = side * side
    even = squares @ squares.T
    odd = (squares * side) @ side.T
    fourths = np.diagonal(even)
    return even - correlations * (odd + odd.T) + correlations**2 * (fourths[:, None] + fourths + 2 * even) / 4


def _pair_links(terms: _Terms, squares: np.ndarray, before: np.ndarray, after: np.ndarray) -> list[Link]:
    """Links each column to its two strongest partners, given the squared deviates of all pairs of terms."""
    firsts = terms.firsts
    costs = terms.costs.astype(np.float32)
    # The first two parts approximate -log of a normal tail, by Mills's ratio.
    evidence = squares / 2 + np.log1p(squares) / 2 - costs[:, None] - costs
    if len(firsts) < len(squares):
        evidence = np.maximum.reduceat(np.maximum.reduceat(evidence, firsts), firsts, axis=1)
        # A change may also be spread over many terms. Those are not independent, so each counts for less.
        totals = np.add.reduceat(np.add.reduceat(squares, firsts), firsts, axis=1)
        sizes = np.diff(firsts, append=len(squares))
        evidence = np.maximum(evidence, chi_square_evidence(totals, np.outer(sizes, sizes)) / 1.5)
    np.fill_diagonal(evidence, -np.inf)
    count = min(2, len(firsts) - 1)
    partners = np.argpartition(-evidence, count - 1, axis=1)[:, :count].tolist()
    pairs = {(min(i, j), max(i, j)) for i in range(len(firsts)) for j in partners[i]}
    links = []
    for i, j in sorted(pairs):
        a, b = firsts[i], firsts[j]
        is_linear = terms.is_score[a] and terms.is_score[b] and squares[a, b] >= evidence[i, j]
        correlations = (float(before[a, b]), float(after[a, b])) if is_linear else None
        links.append(Link((terms.owners[a], terms.owners[b]), evidence[i, j] - math.log(2 * len(firsts)), correlations))
    return links


def _triple_links(terms: _Terms, rng: np.random.Generator) -> list[Link]:
    """Compares the means of products of three columns' first terms. Each column links to its best two later ones."""
    owners = terms.owners[terms.firsts]
    most_rows = max(_MOST_TRIPLE_WORK // len(owners) ** 3, 8000)
    kept = _subsample(terms.n, terms.values.shape[1] - terms.n, most_rows, rng)
    n, m = int(kept[: terms.n].sum()), int(kept[terms.n :].sum())
    # The terms are bounded, so that no few rows carry a product of three.
    bounded = np.tanh(1.5 * terms.values[terms.firsts][:, kept])
    values = np.hstack([_standardised(side) for side in np.split(bounded, [n], axis=1)])
    squares = values * values
    skews = np.abs((squares * values).mean(1))
    contrast = np.r_[np.full(n, -1 / n), np.full(m, 1 / m)].astype(np.float32)
    links = []
    for i in range(len(owners) - 2):
        later = slice(i + 1, None)
        differences = (values[later] * (values[i] * contrast)) @ values[later].T
        variance = (squares[later] * squares[i]) @ squares[later].T / (n + m) + 1e-4
        z = np.triu(np.abs(differences), 1) / np.sqrt(variance * (1 / n + 1 / m))
        reach = (skews[i] * np.outer(skews[later], skews[later]) / np.sqrt(variance) + 1) / (3 * math.sqrt(min(n, m)))
        z /= np.sqrt(1 + reach * z)  # This is Bernstein's correction, as for pairs.
        j, k = np.unravel_index(z.argmax(), z.shape)
        if j < k:
            members = owners[i], owners[later][j], owners[later][k]
            links.append(Link(members, float(normal_evidence(z[j, k])) - math.log(2 * len(owners) ** 2)))
    return links


def _residual_shifts(
    terms: _Terms, before: np.ndarray, after: np.ndarray, changed: np.ndarray, threshold: float
) -> list[ResidualShift]:
    """Among correlated columns, a shift too small to see alone stands out from the residuals (Hawkins, 1991)."""
    chosen = np.flatnonzero(terms.is_score & ~changed[terms.owners])
    x, y = (side[chosen] for side in terms.sides)
    n, m = x.shape[1], y.shape[1]
    if not 2 <= len(chosen) <= min(_MOST_REGRESSED, (n + m) // 4):
        return []
    before, after = (matrix[np.ix_(chosen, chosen)].astype(np.float64) for matrix in (before, after))
    pooled = (n * before + m * after) / (n + m)
    np.fill_diagonal(pooled, 1.001)  # This ridge keeps it invertible.
    spreads = np.sqrt((n * x.var(1) + m * y.var(1)) / (n + m) + 0.01)
    if terms.present is not None:
        spreads /= np.maximum(terms.present[chosen].mean(1), 1e-6)  # It is as if the holes held the pooled mean.
    # The inverse of an estimated covariance is too large, and by about this factor (the inverse Wishart's mean).
    shrinkage = 1 - (len(chosen) + 2) / (n + m)
    deviates = (y.mean(1) - x.mean(1)) / spreads * math.sqrt(shrinkage / (1 / n + 1 / m))
    return _stepwise(np.linalg.inv(pooled), deviates, terms.owners[chosen], threshold)


def _stepwise(precision: np.ndarray, deviates: np.ndarray, owners: np.ndarray, threshold: float) -> list[ResidualShift]:
    """Finds the few columns whose shifts account for the deviates, by forward selection and backward elimination."""
    scores = precision @ deviates
    rivals: dict[int, list[int]] = {}  # Its keys are the chosen columns.
    # Each choice is swept out of these, which are then conditional on all the choices so far.
    partial_precision = precision.copy()
    partial_scores = scores.copy()
    while len(rivals) < min(len(scores), _MOST_SHIFTS):
        evidence = normal_evidence(partial_scores / np.sqrt(np.maximum(np.diagonal(partial_precision), 1e-6))) - 1
        best = int(evidence.argmax())
        if evidence[best] <= threshold:
            break
        rivals[best] = [i for i in np.flatnonzero(evidence > max(evidence[best] - 3, threshold)).tolist() if i != best]
        pivot = partial_precision[best]
        partial_scores -= pivot * partial_scores[best] / pivot[best]
        partial_precision -= np.outer(pivot, pivot) / pivot[best]
    # An early choice may only have stood in for later ones, as the neighbour of several shifted columns does.
    while rivals:
        chosen = list(rivals)
        covariance = np.linalg.inv(precision[np.ix_(chosen, chosen)])
        z = covariance @ scores[chosen] / np.sqrt(np.diagonal(covariance))
        evidence = normal_evidence(z) - 1
        if evidence.min() > threshold:
            break
        del rivals[chosen[evidence.argmin()]]
    return [
        ResidualShift(owners[i], evidence[k], z[k] > 0, [Link((owners[i], owners[j]), evidence[k]) for j in rivals[i]])
        for k, i in enumerate(rivals)
    ]
