"""Permutation tails of statistics that add up a score for each level: counted if that is quick, else a saddlepoint."""

from collections.abc import Callable

import numpy as np
from scipy.special import log_ndtr, logsumexp

from c2st_jax.numerics.contingency import Table, log_binomial, log_choose, log_fisher_tail

# Maps levels, by number, and the rows of x in them to their scores.
Score = Callable[[np.ndarray, np.ndarray], np.ndarray]

_MOST_COUNTED_TERMS = 200_000


def log_rank_sum_tail(table: Table) -> float:
    """Mann-Whitney's test, two-sided."""
    (n, total), ranks = table.sizes, np.cumsum(table.pooled) - table.pooled / 2
    ranks -= total / 2
    distance = abs(ranks @ table.in_x)
    if counted := _counted(table.pooled, lambda level, in_x: ranks[level] * in_x, n):
        return min(float(logsumexp(counted[1][np.abs(counted[0]) >= distance - 1e-3])), 0.0)
    level, in_x = _outcomes(table.pooled)
    distance -= np.diff(ranks).max() / 2  # half of the largest step, for the discreteness
    once, scores = np.ones(len(ranks)), ranks[level] * in_x
    above, below = (_log_saddlepoint_tail(table.pooled, once, sign * scores, distance, n) for sign in (1, -1))
    return _at_least_observed(np.logaddexp(above, below), table)


def log_table_tail(table: Table) -> float:
    """The Fisher-Freeman-Halton test of unordered levels: the chance of a table as unlikely.

    Levels seen once say nothing apart, so they count as one.
    """
    once = table.pooled == 1
    if once.any():
        table = Table(*(np.r_[counts[~once], counts[once].sum()] for counts in table))
    if len(table.pooled) <= 2:
        return log_fisher_tail(table)
    (n, total), surprise = table.sizes, -log_choose(table.pooled, table.in_x).sum()
    if counted := _counted(table.pooled, lambda level, in_x: -log_choose(table.pooled[level], in_x), n):
        return min(float(logsumexp(counted[1][counted[0] >= surprise - 1e-5])), 0.0)
    sizes, repeats = np.unique(table.pooled, return_counts=True)
    level, in_x = _outcomes(sizes)
    # Half of a step of the statistic, which is log 4 for small counts and shrinks with their root.
    surprise -= np.log(2) * min(1, 3 / np.sqrt(sizes[0] * min(n, total - n) / total))
    return _at_least_observed(
        _log_saddlepoint_tail(sizes, repeats, -log_choose(sizes[level], in_x), surprise, n), table
    )


def _at_least_observed(log_tail: float, table: Table) -> float:
    n, total = table.sizes
    return float(np.clip(log_tail, log_choose(table.pooled, table.in_x).sum() - log_choose(total, n), 0))


def _counted(sizes: np.ndarray, score: Score, n: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Every sum of the scores and its log chance, or None if there are too many."""
    *levels, largest = np.argsort(sizes, kind="stable")
    rows, sums, logs, terms, left = np.zeros(1, int), np.zeros(1), np.zeros(1), 0, sizes.sum()
    for level in levels:
        in_x, left = np.arange(min(sizes[level], n) + 1), left - sizes[level]
        if (terms := terms + len(rows) * len(in_x) + 500) > _MOST_COUNTED_TERMS:
            return None
        steps = in_x, score(level, in_x), log_choose(sizes[level], in_x)
        rows, sums, logs = (np.add.outer(*pair).ravel() for pair in zip((rows, sums, logs), steps, strict=True))
        order = np.lexsort((sums, rows))
        order = order[(rows[order] <= n) & (rows[order] + left >= n)]
        firsts = np.flatnonzero(np.r_[True, (np.diff(rows[order]) > 0) | (np.diff(sums[order]) > 1e-9)])
        rows, sums, logs = rows[order[firsts]], sums[order[firsts]], np.logaddexp.reduceat(logs[order], firsts)
    return sums + score(largest, n - rows), logs + log_choose(left, n - rows) - log_choose(sizes.sum(), n)


def _outcomes(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every level with every number of rows of x that it may hold."""
    level = np.repeat(np.arange(len(sizes)), sizes + 1)
    return level, np.arange(len(level)) - (np.cumsum(sizes + 1) - sizes - 1)[level]


def _log_saddlepoint_tail(sizes: np.ndarray, repeats: np.ndarray, scores: np.ndarray, least: float, n: int) -> float:
    """That the levels' scores add up to `least` or more, given that x has n rows (Skovgaard, 1987).

    `repeats` counts the levels of each size, and `scores` has an entry for each of the `_outcomes`.
    """
    (level, in_x), total = _outcomes(sizes), repeats @ sizes
    starts, log_chances = np.flatnonzero(in_x == 0), log_binomial(in_x, sizes[level], n / total)
    terms = np.stack([scores, in_x])
    means = np.add.reduceat(terms * np.exp(log_chances), starts, axis=1)
    terms, target = terms - means[:, level], np.array([least, n]) - means @ repeats

    def tilted(tilt: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The log of Chernoff's bound, its gradient and its Hessian."""
        logs = log_chances + tilt @ terms
        tops = np.maximum.reduceat(logs, starts)
        weights = np.exp(logs - tops[level])
        sums = np.add.reduceat(weights, starts)
        weights /= sums[level]
        centres = np.add.reduceat(terms * weights, starts, axis=1)
        offsets = terms - centres[:, level]
        curvature = (offsets * weights * repeats[level]) @ offsets.T
        return (tops + np.log(sums)) @ repeats - tilt @ target, centres @ repeats - target, curvature

    if target[0] <= 0:
        spread = np.sqrt(tilted(np.zeros(2))[2][0, 0])
        return float(log_ndtr(-target[0] / spread)) if spread else 0.0
    tilt = np.zeros(2)
    bound, slope, curvature = tilted(tilt)
    for _ in range(200):
        scale = np.sqrt(np.diag(curvature)) + 1e-150
        move = -np.linalg.solve(curvature / np.outer(scale, scale) + 1e-12 * np.eye(2), slope / scale) / scale
        if -slope @ move < 1e-7 * (1 - bound):
            break
        while (found := tilted(tilt + move))[0] > bound + 0.1 * slope @ move and -slope @ move > 1e-12:
            move /= 2
        tilt, (bound, slope, curvature) = tilt + move, found
        if bound < -log_choose(total, n) - 50:  # rarer than any one labelling, so no labelling gets there
            return -np.inf
    root = np.sqrt(max(-2 * bound, 0))
    wald = tilt[0] * np.sqrt(max(np.linalg.det(curvature), 1e-300) / (n * (1 - n / total)))
    return float(min(log_ndtr(-root - np.log(wald / root) / root), 0) if root > 0.2 else np.log(0.5))
