"""The squared MMD of several samples from one reference, with intervals and paired comparisons."""

from typing import NamedTuple

import numpy as np
import scipy  # loads scipy.stats, which is slow, on first use

from c2st_jax.apps.ranking.distances import distance_blocks


class _Gram(NamedTuple):
    """A kernel matrix's row means and column means, and the variance of its cells that those do not explain."""

    rows: np.ndarray
    columns: np.ndarray
    residual: float


def _gram(a: np.ndarray, b: np.ndarray, bandwidth: float, within: bool = False) -> _Gram:
    rows, columns, squares = np.zeros(len(a)), np.zeros(len(b)), 0.0
    for positions, squared in distance_blocks(a, b):
        kernel = np.exp(squared / (-2 * bandwidth**2))
        if within:
            kernel[np.arange(len(positions)), positions] = 0
        rows[positions] = kernel.sum(1)
        columns += kernel.sum(0)
        squares += float(np.vdot(kernel, kernel))
    rows, columns = rows / (len(b) - within), columns / (len(a) - within)
    residual = squares / (len(a) * (len(b) - within)) - rows.var() - columns.var() - rows.mean() ** 2
    return _Gram(rows, columns, max(residual, 0))


class Discrepancy(NamedTuple):
    """The unbiased estimate is the mean of `on_reference` plus the mean of `on_sample`."""

    estimate: float
    interval: tuple[float, float]
    on_reference: np.ndarray
    on_sample: np.ndarray


class Reference:
    """Real rows under a Gaussian kernel. Each sample has as many rows."""

    def __init__(self, rows: np.ndarray, bandwidth: float) -> None:
        self._rows, self._bandwidth = rows, bandwidth
        self._own = _gram(rows, rows, bandwidth, within=True)

    def discrepancy(self, sample: np.ndarray) -> Discrepancy:
        n, real = len(sample), self._own
        own, across = _gram(sample, sample, self._bandwidth, within=True), _gram(self._rows, sample, self._bandwidth)
        on_reference, on_sample = real.rows - across.rows, own.rows - across.columns
        estimate = float(on_reference.mean() + on_sample.mean())
        linear = 4 * (on_reference.var(ddof=1) + on_sample.var(ddof=1)) / n
        at_zero = 2 * (real.residual + own.residual) / (n * (n - 1)) + 4 * across.residual / n**2
        witness_norm = estimate + (2 - real.rows.mean() - own.rows.mean()) / n
        slope = linear / witness_norm if witness_norm > 1e-12 else 0.0
        # `linear` includes noise of twice the variance at zero. What the slope does not explain of it is kept.
        floor = at_zero + max(linear - 2 * at_zero - slope * max(estimate, 0), 0)
        return Discrepancy(estimate, _score_interval(estimate, floor, slope, n), on_reference, on_sample)


def _score_interval(estimate: float, floor: float, slope: float, n: int) -> tuple[float, float]:
    """Every value v within 95% reach of the estimate, under the variance floor + slope * v that v implies.

    The variance grows with the MMD, so an interval of one standard error would be too short after a low estimate.
    """
    z = scipy.stats.t.ppf(0.975, n - 1)
    shift = z**2 * slope / 2
    half = np.sqrt(shift**2 + z**2 * (floor + slope * max(estimate, 0)))
    low = estimate + shift - half
    return float(low if low > 0 else min(estimate - z * floor**0.5, 0)), float(estimate + shift + half)


def difference_pvalue(a: Discrepancy, b: Discrepancy) -> float:
    """Two-sided, for equal MMDs. The noise of the shared reference mostly cancels.

    The plug-in variance counts the second-order terms twice, so the test is cautious when both MMDs are near zero.
    """
    n = len(a.on_sample)
    variance = 4 * sum(terms.var(ddof=1) for terms in (a.on_reference - b.on_reference, a.on_sample, b.on_sample)) / n
    return float(2 * scipy.stats.t.sf(abs(a.estimate - b.estimate) / np.sqrt(variance + 1e-24), n - 1))
