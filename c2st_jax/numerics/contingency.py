"""Permutation p-values of two samples that are counted by value. These run on the host, in float64, at any size.

Given the pooled counts, the counts of x are multivariate hypergeometric under the null. Each function named `log_` that
takes a `ContingencyTable` returns a log p-value under that law. Fisher's and the Kolmogorov-Smirnov tails are exact,
and Kuiper's is a bound. A statistic that adds up a score for each value is enumerated if that is quick, and otherwise
gets a saddlepoint approximation.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import scipy

# A score maps levels, by number, and the rows of x in them to their terms of a statistic.
Score = Callable[[np.ndarray, np.ndarray], np.ndarray]

# Below this log p-value, a union bound is as good as the count.
_LOG_FAR = -100.0
# Chances below this cannot matter to a count that is above `_LOG_FAR`.
_LOG_NEGLIGIBLE = -140.0
# An enumeration gives up after this many terms.
_MOST_COUNTED_TERMS = 200_000
_FEW_COEFFICIENTS = 64


class ContingencyTable(NamedTuple):
    in_x: np.ndarray  # how many rows of x have each distinct value, in order
    pooled: np.ndarray  # how many rows of both samples have it

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray) -> Self:
        values, pooled = np.unique(np.concatenate([x, y]), return_counts=True)
        return cls(np.diff(np.sort(x).searchsorted(values, "right"), prepend=0), pooled)

    @property
    def sizes(self) -> tuple[int, int]:
        """Return the number of rows of x, and of both samples."""
        return int(self.in_x.sum()), int(self.pooled.sum())

    @property
    def heights(self) -> np.ndarray:
        """Return n m times the difference of the distribution functions after each value."""
        n, total = self.sizes
        return np.cumsum(self.in_x) * total - np.cumsum(self.pooled) * n

    def coarsened(self, most: int) -> Self:
        """Merge the values into about `most` runs, with the commonest on their own. The labels play no part."""
        values = len(self.pooled)
        if values <= most:
            return self
        common = np.argsort(-self.pooled, kind="stable")[: most // 16]
        starts = np.unique(np.r_[np.arange(most) * values // most, common, (common + 1) % values])
        return type(self)(np.add.reduceat(self.in_x, starts), np.add.reduceat(self.pooled, starts))


def log_choose(count: np.ndarray | int, chosen: np.ndarray | int) -> np.ndarray:
    """Return the log binomial coefficient, which is -inf where there is no such choice."""
    possible = (chosen >= 0) & (chosen <= count)
    count, chosen = np.maximum(count, 0), np.where(possible, chosen, 0)
    # Every test asks for a few of these, and importing SciPy's function takes longer than most tests do.
    log_gamma = scipy.special.gammaln if chosen.size > _FEW_COEFFICIENTS else np.vectorize(math.lgamma, otypes=[float])
    return np.where(possible, log_gamma(count + 1) - log_gamma(chosen + 1) - log_gamma(count - chosen + 1), -np.inf)


def _log_hypergeometric(in_x: np.ndarray | int, rows: np.ndarray | int, n: int, total: int) -> np.ndarray:
    return log_choose(rows, in_x) + log_choose(total - rows, n - in_x) - log_choose(total, n)


def _log_binomial(hits: np.ndarray | int, rows: np.ndarray | int, share: float) -> np.ndarray:
    return log_choose(rows, hits) + scipy.special.xlogy(hits, share) + scipy.special.xlog1py(rows - hits, -share)


def _log_total(log_chances: np.ndarray) -> float:
    return min(float(scipy.special.logsumexp(log_chances)), 0.0)


def log_fisher_tail(table: ContingencyTable) -> float:
    """Run Fisher's exact test, two-sided, on at most two values. Chances within rounding of each other are equal."""
    n, total = table.sizes
    rarer = table.pooled.argmin()
    rows = int(table.pooled[rarer])
    log_chances = _log_hypergeometric(np.arange(min(rows, n) + 1), rows, n, total)
    return _log_total(log_chances[log_chances <= log_chances[table.in_x[rarer]] + 1e-7])


def log_ks_tail(table: ContingencyTable) -> float:
    """Run the Kolmogorov-Smirnov test, exactly given the ties, on the `coarsened` table.

    Rows take their labels independently here, so that each value is one convolution. A path that leaves the band is
    weighted by its chance of ending with n rows of x, which conditions on the samples' sizes.
    """
    table = table.coarsened(most=1024)
    n, total = table.sizes
    height = int(np.abs(table.heights).max())
    if not height:
        return 0.0
    cuts = np.cumsum(table.pooled)[:-1]
    bound = _log_union_bound(cuts, height, n, total)
    if bound < _LOG_FAR:
        return bound

    @functools.cache
    def likely_counts(rows: int) -> tuple[int, np.ndarray]:
        """Return the fewest rows of x that so many rows are likely to hold, and the chances from there on."""
        log_chances = _log_binomial(np.arange(rows + 1), rows, n / total)
        likely = np.flatnonzero(log_chances > _LOG_NEGLIGIBLE)
        return likely[0], np.exp(log_chances[likely])

    # inside[i] is the chance that a path is still in the band, and has lowest + i rows of x.
    lowest, inside = 0, np.ones(1)
    escaped = 0.0
    for cut, rows in zip(cuts, table.pooled[:-1], strict=True):
        fewest, chances = likely_counts(rows)
        paths = np.convolve(inside, chances)
        in_x = lowest + fewest + np.arange(len(paths))
        leaves = np.abs(in_x * total - cut * n) >= height
        escaped += paths[leaves] @ np.exp(_log_binomial(n - in_x[leaves], total - cut, n / total))
        if leaves.all():
            break
        lowest, inside = in_x[~leaves][0], paths[~leaves]
    return min(float(np.log(escaped) - _log_binomial(n, total, n / total)), 0.0)


def log_kuiper_bound(table: ContingencyTable) -> float:
    """Bound the p-value of Kuiper's test by a union over the intervals of the `coarsened` table."""
    table = table.coarsened(most=256)  # The bound has a term for each pair of values.
    height = int(np.ptp(table.heights))
    cuts = np.cumsum(table.pooled)
    lengths = cuts[None] - cuts[:, None]
    return _log_union_bound(lengths[lengths > 0], height, *table.sizes) if height else 0.0


def _log_union_bound(set_sizes: np.ndarray, height: int, n: int, total: int) -> float:
    """Bound the chance that a set of any of these sizes holds too many rows of either sample, by `height` / total."""
    rows, repeats = np.unique(set_sizes, return_counts=True)
    terms = []
    for sample_size in (n, total - n):
        too_many = (height + rows * sample_size + total - 1) // total
        first = _log_hypergeometric(too_many, rows, sample_size, total)
        second = _log_hypergeometric(too_many + 1, rows, sample_size, total)
        possible = first > -np.inf
        # The law is log-concave, so its tail is below the geometric series that starts with the same two terms.
        log_ratio = np.minimum(second[possible] - first[possible], -1e-12)
        terms.append(first[possible] - np.log1p(-np.exp(log_ratio)) + np.log(repeats[possible]))
    return _log_total(np.concatenate(terms))


def log_rank_sum_tail(table: ContingencyTable) -> float:
    """Run the test of Mann and Whitney (1947), two-sided, on the midranks."""
    n, total = table.sizes
    ranks = np.cumsum(table.pooled) - table.pooled / 2 - total / 2
    distance = abs(ranks @ table.in_x)
    if law := _enumerate_sums(table.pooled, lambda level, in_x: ranks[level] * in_x, n):
        sums, log_chances = law
        return _log_total(log_chances[np.abs(sums) >= distance - 1e-3])
    distance -= np.diff(ranks).max() / 2  # The continuity correction is half of the largest step.
    repeats = np.ones(len(ranks))
    above = _log_saddlepoint_tail(table.pooled, repeats, lambda level, in_x: ranks[level] * in_x, distance, n)
    below = _log_saddlepoint_tail(table.pooled, repeats, lambda level, in_x: -ranks[level] * in_x, distance, n)
    return _at_least_observed(np.logaddexp(above, below), table)


def log_table_tail(table: ContingencyTable) -> float:
    """Run Freeman and Halton's (1951) test of unordered levels, which adds the chances of all tables as unlikely."""
    once = table.pooled == 1
    if once.any():  # Levels seen once say nothing apart, so they count as one.
        table = ContingencyTable(*(np.r_[counts[~once], counts[once].sum()] for counts in table))
    if len(table.pooled) <= 2:
        return log_fisher_tail(table)
    n, total = table.sizes
    surprise = -log_choose(table.pooled, table.in_x).sum()
    if law := _enumerate_sums(table.pooled, lambda level, in_x: -log_choose(table.pooled[level], in_x), n):
        sums, log_chances = law
        return _log_total(log_chances[sums >= surprise - 1e-5])
    sizes, repeats = np.unique(table.pooled, return_counts=True)
    # The continuity correction is heuristic. A step is log 4 for small counts, and shrinks with their root.
    surprise -= np.log(2) * min(1, 3 / np.sqrt(sizes[0] * min(n, total - n) / total))
    log_tail = _log_saddlepoint_tail(sizes, repeats, lambda level, in_x: -log_choose(sizes[level], in_x), surprise, n)
    return _at_least_observed(log_tail, table)


def _at_least_observed(log_tail: float, table: ContingencyTable) -> float:
    """Keep an approximate tail between the chance of the observed table itself and 1."""
    n, total = table.sizes
    return float(np.clip(log_tail, log_choose(table.pooled, table.in_x).sum() - log_choose(total, n), 0))


def _enumerate_sums(sizes: np.ndarray, score: Score, n: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return every sum of the levels' scores and its log chance, or None if there are too many.

    A state is the rows of x so far and the sum so far. Levels are added one by one, and equal states are merged. The
    largest level comes last, since it must take whatever rows of x are left.
    """
    *levels, largest = np.argsort(sizes, kind="stable")
    rows, sums, log_ways = np.zeros(1, int), np.zeros(1), np.zeros(1)
    rows_left = sizes.sum()
    work = 0
    for level in levels:
        in_x = np.arange(min(sizes[level], n) + 1)
        rows_left -= sizes[level]
        work += len(rows) * len(in_x) + 500  # A level's overhead counts as some more terms.
        if work > _MOST_COUNTED_TERMS:
            return None
        rows = np.add.outer(rows, in_x).ravel()
        sums = np.add.outer(sums, score(level, in_x)).ravel()
        log_ways = np.add.outer(log_ways, log_choose(sizes[level], in_x)).ravel()
        order = np.lexsort((sums, rows))
        order = order[(rows[order] <= n) & (rows[order] + rows_left >= n)]
        firsts = np.flatnonzero(np.r_[True, (np.diff(rows[order]) > 0) | (np.diff(sums[order]) > 1e-9)])
        rows, sums = rows[order[firsts]], sums[order[firsts]]
        log_ways = np.logaddexp.reduceat(log_ways[order], firsts)
    return sums + score(largest, n - rows), log_ways + log_choose(rows_left, n - rows) - log_choose(sizes.sum(), n)


def _log_saddlepoint_tail(sizes: np.ndarray, repeats: np.ndarray, score: Score, least: float, n: int) -> float:
    """Approximate the log chance that the levels' scores add up to `least` or more, given that x has n rows.

    This is Skovgaard's (1987) double saddlepoint for independent binomial counts, in Barndorff-Nielsen's (1986) form
    r* = r + log(u / r) / r. `repeats` counts the levels of each size.
    """
    # The arrays list every level with every number of rows of x that it may hold.
    level = np.repeat(np.arange(len(sizes)), sizes + 1)
    starts = np.cumsum(sizes + 1) - sizes - 1
    in_x = np.arange(len(level)) - starts[level]
    total = repeats @ sizes
    log_chances = _log_binomial(in_x, sizes[level], n / total)
    terms = np.stack([score(level, in_x), in_x])
    means = np.add.reduceat(terms * np.exp(log_chances), starts, axis=1)
    terms = terms - means[:, level]
    target = np.array([least, n]) - means @ repeats

    def log_chernoff_bound(tilt: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return K(tilt) - tilt . target, its gradient and its Hessian. K is the cumulant generating function."""
        log_weights = log_chances + tilt @ terms
        tops = np.maximum.reduceat(log_weights, starts)
        weights = np.exp(log_weights - tops[level])
        sums = np.add.reduceat(weights, starts)
        weights /= sums[level]
        centres = np.add.reduceat(terms * weights, starts, axis=1)
        offsets = terms - centres[:, level]
        hessian = (offsets * weights * repeats[level]) @ offsets.T
        return (tops + np.log(sums)) @ repeats - tilt @ target, centres @ repeats - target, hessian

    tilt = np.zeros(2)
    bound, gradient, hessian = log_chernoff_bound(tilt)
    if target[0] <= 0:  # Below the mean, the normal approximation is enough.
        spread = np.sqrt(hessian[0, 0])
        return float(scipy.special.log_ndtr(-target[0] / spread)) if spread else 0.0
    # Newton's method finds the saddlepoint. It halves a step until the bound falls enough, by Armijo's rule.
    for _ in range(200):
        scale = np.sqrt(np.diag(hessian)) + 1e-150
        step = -np.linalg.solve(hessian / np.outer(scale, scale) + 1e-12 * np.eye(2), gradient / scale) / scale
        if -gradient @ step < 1e-7 * (1 - bound):
            break
        trial = log_chernoff_bound(tilt + step)
        while trial[0] > bound + 0.1 * gradient @ step and -gradient @ step > 1e-12:
            step /= 2
            trial = log_chernoff_bound(tilt + step)
        tilt = tilt + step
        bound, gradient, hessian = trial
        if bound < -log_choose(total, n) - 50:  # This is rarer than any one labelling, so none gets there.
            return -np.inf
    r = np.sqrt(max(-2 * bound, 0))
    u = tilt[0] * np.sqrt(max(np.linalg.det(hessian), 1e-300) / (n * (1 - n / total)))
    # The formula is unstable near r = 0, where the tail is about a half.
    return float(min(scipy.special.log_ndtr(-r - np.log(u / r) / r), 0) if r > 0.2 else np.log(0.5))
