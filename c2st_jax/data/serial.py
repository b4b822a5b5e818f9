"""Finds serial dependence among a sample's rows, and the step at which the rows are nearly independent.

All is measured on scores: each column's ranks, which show a level that persists, and their squares about the middle,
which show a spread that does. Three things make rows resemble their neighbours without being dependent, and are first
taken out: sorting, stacking from a few blocks, and the different means of interleaved series.

The thresholds are heuristics. They are set so that independent samples are thinned in under one test of a hundred.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

# Each score is set against the sum of so many before it. The longer sums see weak dependence that lasts.
_WINDOWS = (1, 4, 16)
# Independent rows pass the test of neighbours' levels with the first chance, and each other test with the second.
_CHANCE = 1e-3
_OTHER_CHANCE = 1e-4
_SURE = 0.01  # Evidence is sure at this share of those chances.
# Thinning stops when what is left of the dependence adds this share to the variance of a mean.
_TOLERATED = 0.1
_CREDIBLE = 0.65
_MOST_LENIENCE = 12
# These are the models' shares of the variance that persist from row to row.
_SHARES = (0, 0.03, 0.06, 0.12, 0.2, 0.3, 0.45, 0.6, 0.8, 0.9, 1)
_MOST_ROWS = 2**15
_MOST_COLUMNS = 1024
_MOST_CELLS = 2**21
_MOST_MODELLED = 32  # scores
_MOST_BLOCKS = 24
_MOST_SERIES = 1000
_FEWEST_ROWS = 8
# A step that keeps fewer rows than this is a poor estimate, and errs low.
_FEWEST_TRUSTED = 12
# Blocks or a trend explain the order unless a stationary series has a log likelihood so much higher. A level that
# wanders slowly in much noise looks most like blocks, and needs the second margin.
_MARGIN = 2.0
_WIDE_MARGIN = 9.0
_MOST_SWAY = 8.0


class Thinning(NamedTuple):
    """One row in every `step` may be used. Rows that are `ordered` are independent, but not in a random order."""

    step: int = 1
    ordered: bool = False


def find_thinning(
    samples: Sequence[np.ndarray], strata: Sequence[np.ndarray] = (), *, alike: bool = True, only_if_sure: bool = False
) -> list[Thinning]:
    """Return the thinning of each sample of (rows, columns). `strata` numbers rows whose means may differ.

    Each sample has its own step. Samples that are `alike`, with the same columns, pool their evidence, and one that is
    too short to judge takes the step of the others. Evidence that chance could give leaves enough rows for any test.
    """
    series = [_Series.of(rows, labels) for rows, labels in itertools.zip_longest(samples, strata)]
    share = 2 / max(len(series), 2)
    suspect = [one.is_dependent(share) for one in series]
    pooled = None
    if alike and len(series) > 1 and max(one.length for one in series) >= 2 * _FEWEST_ROWS:
        pooled = _Evidence.pooled([one.evidence for one in series])
    if any(suspect):
        suspect = [known or one.may_be_dependent for known, one in zip(suspect, series, strict=True)]
    elif pooled is not None and pooled.passes(3):
        suspect = [True] * len(series)
    else:
        return [Thinning(1, one.is_sorted) for one in series]
    is_sure = any(one.is_dependent(_SURE * share) for one in series) or (pooled is not None and pooled.passes(_SURE))
    leads = {i: _lead_of_dependence(one.residuals, one.evidence) for i, one in enumerate(series) if suspect[i]}
    found = [Thinning(1, one.is_sorted) for one in series]
    for i, lead in leads.items():
        # Samples are mostly made in one way, so the others may settle a close call.
        others = [np.clip(other, -_MOST_SWAY, _MOST_SWAY) for j, other in leads.items() if j != i and alike]
        found[i] = series[i].thinning(is_ordered=lead + sum(others) / max(len(others), 1) < 0)
    for i, (rows, one) in enumerate(zip(samples, series, strict=True)):
        if len(rows) > one.length and found[i].step > one.length / 50:  # The rows inspected were too few for it.
            stride = found[i].step // 8
            found[i] = Thinning(stride * max(find_thinning([rows[::stride]])[0].step, 8))
    longest = max(thinning.step for thinning in found)
    for i, (rows, one) in enumerate(zip(samples, series, strict=True)):
        is_dependent = found[i].step > 1 or len(rows) < _FEWEST_ROWS
        if alike and is_dependent and not one.is_interleaved and len(rows) < _FEWEST_TRUSTED * found[i].step:
            found[i] = Thinning(longest)
        if not is_sure:
            most = 1 if only_if_sure else max(len(rows) // max(_FEWEST_TRUSTED, rows.shape[1]), 1)
            found[i] = found[i]._replace(step=min(found[i].step, most))
    return found


def plainly_serial(stack: np.ndarray) -> np.ndarray:
    """Mark the (samples, rows, columns) whose neighbours lie on one side of the middle far too often.

    This is a quick screen of many samples, by the count of runs (Wald and Wolfowitz, 1940).
    """
    stack = stack[:, :1024, :16]
    n = stack.shape[1]
    probe = np.sort(stack[:, :: max(n // 9, 1)], axis=1)
    above = stack > probe[:, probe.shape[1] // 2, None]
    mixed = 2 * (share := np.count_nonzero(above, axis=1) / n) * (1 - share)
    changes = np.count_nonzero(above[:, 1:] != above[:, :-1], axis=1)
    # The variance of that count is about n mixed^2. The 4 allows for the long tail that a rare value gives it.
    return (n * mixed - changes > _deviate(1e-3 / changes.size) * np.sqrt(n * mixed**2 + 4)).any(1)


def is_sorted(rows: np.ndarray) -> bool:
    """Return whether the rows were sorted by some of their columns."""
    return bool(_sort_keys(np.ascontiguousarray(rows[:_MOST_ROWS].T))[0].any())


def step_of_clusters(rows: np.ndarray, starts: np.ndarray) -> tuple[int, bool]:
    """Return the step for clusters that start at these rows, and whether dependence runs on from one to the next."""
    scores = _Series.of(rows, None).scores
    evidence = _Evidence.of(scores)
    if not evidence.passes(100):
        return 1, False
    starts = starts[(starts > 0) & (starts < scores.shape[1])]
    across = (scores[:, starts] * scores[:, starts - 1])[: len(scores) // 2].sum(0)
    return _step(scores[:, None], evidence), bool(across.sum() > _deviate(_CHANCE) * np.linalg.norm(across))


def repeats_within(rows: np.ndarray, is_joined: np.ndarray) -> bool:
    """Return whether the neighbours that are marked as joined have like ranks, in all the columns or in any."""
    columns = np.nan_to_num(np.ascontiguousarray(rows[:_MOST_ROWS, :_MOST_COLUMNS].T, float))
    scores = _standardised(_centred_ranks(columns))
    products = (scores[:, 1:] * scores[:, :-1])[:, is_joined[: _MOST_ROWS - 1]]
    products = np.vstack([products, products.sum(0)])
    limit = _deviate(_CHANCE / len(products))
    return bool((products.sum(1) > limit * np.linalg.norm(products, axis=1) + 1e-9).any())


def design_effects(rows: np.ndarray, group: int) -> np.ndarray:
    """Return for each score how many rows are worth one independent row, in blocks of `group` (Kish, 1965)."""
    ranks = _centred_ranks(np.nan_to_num(np.ascontiguousarray(rows[: _MOST_ROWS * group, :_MOST_COLUMNS].T, float)))
    scores = _standardised(np.concatenate([ranks, ranks**2]))
    return np.maximum(group * scores.reshape(len(scores), -1, group).mean(2).var(1, ddof=1), 1)


class _Evidence(NamedTuple):
    """Sums of the products of each score with those before it, and their variances if the rows are independent.

    Both are (windows, 2 + scores): all the levels together, all the spreads together, and then each score alone.
    """

    sums: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, lag: int = 1, windows: Sequence[int] = _WINDOWS) -> Self:
        n = scores.shape[1]
        sums, variances = np.zeros((2, len(windows), 2 + len(scores)))
        used = scores.any(1).reshape(2, -1)
        terms = np.r_[used.sum(1), used.ravel()]
        totals = scores.cumsum(1)
        for i, window in enumerate(windows):
            if window == 1 or n >= _FEWEST_ROWS * window:
                past = totals.copy()
                past[:, window:] -= totals[:, :-window]
                products = scores[:, lag:] * past[:, : max(n - lag, 0)]
                products = np.concatenate([products.reshape(2, len(scores) // 2, products.shape[1]).sum(1), products])
                sums[i] = products.sum(1) + window * terms  # Centring the scores takes so much from the sum.
                # A sum of squares is the variance of a martingale, whatever its tails and the columns' correlations.
                variances[i] = np.maximum(np.einsum("ij,ij->i", products, products), window * n * terms)
        return cls(sums, variances)

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        return cls(sum(part.sums for part in parts), sum(part.variances for part in parts))  # type: ignore[arg-type]

    @property
    def deviates(self) -> np.ndarray:
        return self.sums / np.sqrt(np.maximum(self.variances, 1))

    def passes(self, share: float) -> bool:
        """Return whether any deviate is too large for independent rows, at this share of the usual chances."""
        z = self.deviates
        return bool(
            z[0, 0] > _deviate(share * _CHANCE)
            or z[:, :2].max() > _deviate(share * _OTHER_CHANCE)
            or z[:, 2:].max() > _deviate(share * _OTHER_CHANCE / z.shape[1])
        )


class _Series(NamedTuple):
    """One sample's (scores, rows). The `residuals` lack the means of so many known `parts` of the rows."""

    scores: np.ndarray
    residuals: np.ndarray
    parts: int
    period: int
    is_sorted: bool
    evidence: _Evidence

    @classmethod
    def of(cls, rows: np.ndarray, strata: np.ndarray | None) -> Self:
        rows = rows[:, :: math.ceil(rows.shape[1] / _MOST_COLUMNS)]
        columns = np.ascontiguousarray(rows[: min(_MOST_ROWS, _MOST_CELLS // rows.shape[1])].T)
        if columns.dtype.kind in "fb":
            columns = np.where(np.isnan(columns), np.inf, columns)
        n = columns.shape[1]
        is_key, runs = _sort_keys(columns)
        ranks = _centred_ranks(columns)
        ranks[is_key] = 0
        scores = _standardised(np.concatenate([ranks, ranks**2]))
        labels = runs if strata is None else runs * (strata.max() + 1) + strata[:n]
        residuals, parts = _without_means(scores, labels)
        period = _period(residuals)
        if period > 1:
            residuals, parts = _without_means(scores, labels * period + np.arange(n) % period)
        return cls(scores, residuals, parts, period, bool(is_key.any()), _Evidence.of(residuals))

    @property
    def length(self) -> int:
        return self.scores.shape[1]

    @property
    def is_interleaved(self) -> bool:
        """Whether the rows take turns among several series, each of which is dependent in itself."""
        return self.period > 1 and _Evidence.of(self.residuals, self.period, [1]).passes(10)

    def is_dependent(self, share: float) -> bool:
        """Return whether this sample alone shows dependence, at this share of the usual chances."""
        if self.length < 2 * _FEWEST_ROWS:
            return False
        in_turns = self.is_interleaved and _Evidence.of(self.scores, self.period, [1]).passes(4 * share / self.length)
        return in_turns or self.evidence.passes(share)

    @property
    def may_be_dependent(self) -> bool:
        """Whether there is as much evidence as is needed once another sample has proved dependent."""
        return self.is_interleaved or bool(self.evidence.deviates[:, :2].max() > (1 if self.length < 50 else 2.3))

    def thinning(self, is_ordered: bool) -> Thinning:
        step, is_interleaved = 1, self.is_interleaved
        if is_interleaved:
            turns = self.length // self.period
            each = self.residuals[:, : turns * self.period].reshape(-1, turns, self.period).swapaxes(1, 2)
            step = _step(each, _Evidence.of(self.residuals, self.period, [1]))
            step = turns if 2 * step > turns else step  # Short series give one row each.
        if not is_interleaved or self._series_move_together():
            if is_ordered:
                return Thinning(step, step == 1)
            own = _step(self.residuals[:, None], self.evidence)
            if self.parts > self.period and 4 * own * self.parts > self.length:
                # The means of short parts have taken most of the dependence with them.
                own = max(own, _step(self.scores[:, None], self.evidence))
            step = max(step, own)
        return Thinning(self._out_of_phase(step) if step > 1 else 1)

    def _series_move_together(self) -> bool:
        """Whether interleaved series share their changes from one turn to the next."""
        changes = _standardised(self.residuals[:, self.period :] - self.residuals[:, : -self.period])
        return _Evidence.of(changes, windows=[1]).passes(0.1)

    def _out_of_phase(self, step: int) -> int:
        """Lengthen the step until it visits every interleaved series, and every phase of a season."""
        correlations = _autocorrelations(self.scores[self.evidence.deviates[0, 2:].argsort()[-_MOST_MODELLED:]])
        steps = [
            other for other in range(step, step + self.period + step // 4 + 2) if math.gcd(other, self.period) == 1
        ]
        return next((other for other in steps if correlations[:, other::other].sum(1).max() < 1), steps[0])


def _deviate(chance: float) -> float:
    return -NormalDist().inv_cdf(chance)


def _sort_keys(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mark the columns by which the rows were sorted, and number the runs of rows that are equal in all of those.

    A key may start again in each of a few blocks, or within each run of an earlier key. A key that rises steadily may
    be a time, so the order that it gives is not set aside.
    """
    n = columns.shape[1]
    rises, falls = columns[:, 1:] > columns[:, :-1], columns[:, 1:] < columns[:, :-1]
    is_key, tied = np.zeros(len(columns), bool), np.ones(max(n - 1, 0), bool)
    while tied.any() and n >= _FEWEST_ROWS:
        counts = np.count_nonzero(rises & tied, axis=1), np.count_nonzero(falls & tied, axis=1)
        against, along = np.minimum(*counts), np.maximum(*counts)
        new = ~is_key & (along >= _FEWEST_ROWS) & (against <= np.minimum(along // 12, _MOST_BLOCKS))
        for i in np.flatnonzero(~is_key & (along > 0) & (along < _FEWEST_ROWS)) if tied.all() else ():
            # A column of few values is a key if each value's rows lie together, and are more than a few.
            lengths = np.unique(columns[i], return_counts=True)[1]
            new[i] = against[i] + along[i] <= len(lengths) and lengths.min() >= 3 and np.median(lengths) < n
        if not new.any():
            break
        is_key |= new
        for i in np.flatnonzero(new):
            if against[i] + along[i] < 0.9 * (n - 1) or not rises_steadily(columns[i]):
                tied &= ~(rises[i] | falls[i])
    return is_key, np.r_[0, np.cumsum(~tied)][:n]


def rises_steadily(values: np.ndarray) -> bool:
    """Return whether the values keep near the line from the first to the last, as a sorted bell-shaped law does not."""
    with np.errstate(all="ignore"):
        shares = (values.astype(np.float64) - float(values[0])) / (float(values[-1]) - float(values[0]))
        return bool(np.abs(shares - np.linspace(0, 1, len(values))).max() <= max(0.08, 1.5 / math.sqrt(len(values))))


def _centred_ranks(columns: np.ndarray) -> np.ndarray:
    """Return the mid-ranks within each column, from about -1 to 1."""
    n = columns.shape[1]
    order = np.argsort(columns, axis=1)
    ordered = np.take_along_axis(columns, order, 1)
    starts = np.ones(columns.shape, bool)
    starts[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    firsts = np.flatnonzero(starts)
    lengths = np.diff(firsts, append=columns.size)
    ranks = np.empty(columns.shape)
    np.put_along_axis(ranks, order, np.repeat((2 * (firsts % n) + lengths) / n - 1, lengths).reshape(-1, n), 1)
    return ranks


def _standardised(scores: np.ndarray) -> np.ndarray:
    """A score that does not vary becomes zero."""
    scores = scores - scores.mean(1, keepdims=True)
    spread = np.sqrt(np.einsum("ij,ij->i", scores, scores) / scores.shape[1])
    return scores * (np.where(spread > 1e-9, 1, 0) / np.maximum(spread, 1e-9))[:, None]


def _without_means(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the standardised scores less the mean of each label's rows, and the number of labels."""
    if not labels.any():
        return scores, 1
    _, numbers, counts = np.unique(labels, return_inverse=True, return_counts=True)
    means = np.add.reduceat(scores[:, np.argsort(numbers)], np.cumsum(counts) - counts, axis=1) / counts
    return _standardised(scores - means[:, numbers]), len(counts)


def _autocorrelations(scores: np.ndarray) -> np.ndarray:
    """Return those of standardised scores at every lag, by the Wiener-Khinchin theorem."""
    n = scores.shape[-1]
    size = 1 << (2 * n - 1).bit_length()
    return np.fft.irfft(np.abs(np.fft.rfft(scores, size)) ** 2, size)[..., :n] / n


def _period(scores: np.ndarray) -> int:
    """Return how many series take turns in the rows. A row's change is then like that of the row so far before it."""
    most = min(scores.shape[1] // 4, _MOST_SERIES)
    if most < 4:
        return 1
    changes = np.diff(scores[:, : 16 * _MOST_SERIES].reshape(2, len(scores) // 2, -1)[:, :_MOST_MODELLED])
    changes = _standardised(changes.reshape(-1, changes.shape[-1]))
    size = 1 << (changes.shape[1] + most).bit_length()
    peaks = np.fft.irfft((np.abs(np.fft.rfft(changes, size)) ** 2).sum(0), size)[: most + 1]
    best = 2 + int(peaks[2:].argmax())
    period = next(
        lag for lag in range(2, best + 1) if lag == best or (best % lag == 0 and peaks[lag] > peaks[best] / 2)
    )
    # The products of the changes of independent rows are correlated, which adds a half to the variance of their sum.
    evidence = _Evidence.of(changes, period, [1])
    return period if evidence._replace(variances=1.5 * evidence.variances).passes(0.5 / most) else 1


def _step(series: np.ndarray, evidence: _Evidence) -> int:
    """Return the least step that leaves tolerable dependence in (scores, series, turns).

    Each score that is dependent on its own gets a model, and so do all the levels together and all the spreads. The
    step is an upper quantile of its posterior, since a short series seems less dependent than it is.
    """
    z = evidence.deviates[:, 2:].max(0)
    alone = np.argsort(-z)[: min(np.count_nonzero(z > _deviate(0.01 / len(z))), _MOST_MODELLED)]
    # A smooth series is first read at a stride, at which it looks more like the models.
    is_near = _autocorrelations(series[np.argsort(-z)[:4]]).mean(1).max(0) > 0.8
    stride = int(np.clip(is_near.argmin(), 1, max(series.shape[2] // 32, 1)))
    power = _periodograms(series[..., ::stride]).mean(1)
    together = [half[half.any(1)] for half in np.split(power, 2)]
    power = np.array([*power[alone], *(half.mean(0) for half in together if len(half))])
    if not power.size:
        return 1
    shares, coefficients, gains = _stationary_fits(power, series[..., ::stride].shape[2])
    # The prior favours short memories, and AR(1) series with no noise.
    log_priors = np.log(1 - coefficients) / 2 + np.where(shares == 1, math.log(len(_SHARES)), 0)
    log_weights = min(series.shape[1], 8) * gains + log_priors
    weights = np.exp(log_weights - log_weights.max(1, keepdims=True))

    def step_for(of_one: float, of_all: float) -> int:
        # Rows s apart add 2 share c^s / (1 - c^s) to the variance of a mean, as a share of it.
        tolerated = np.where(np.arange(len(power)) < len(alone), of_one, of_all)[:, None]
        steps = stride * np.log(tolerated / (tolerated + 2 * shares)) / np.log(coefficients)
        order = np.argsort(steps, axis=1)
        below = np.take_along_axis(weights, order, 1).cumsum(1)
        chosen = np.take_along_axis(order, (below < _CREDIBLE * below[:, -1:]).sum(1, keepdims=True), 1)
        return max(math.ceil(np.take_along_axis(steps, chosen, 1).max()), 1)

    # In a test of many columns one weighs little, but what all of them share adds up, as in a chi-square.
    root = math.sqrt(max(int(series[: len(series) // 2].any((1, 2)).sum()), 1))
    step = step_for(_TOLERATED * min(root, _MOST_LENIENCE), _TOLERATED * min(2 / root, 1))
    # A short sample's step is a poor estimate, so more is tolerated before the sample is given up.
    last_resort, lenient = series.shape[2] // _FEWEST_ROWS, 2 * _TOLERATED * min(root**2, _MOST_LENIENCE)
    return last_resort if series.shape[1] == 1 and step_for(lenient, lenient / root) <= last_resort < step else step


def _periodograms(scores: np.ndarray) -> np.ndarray:
    """Return the power at each frequency but zero, along the last axis."""
    return np.abs(np.fft.rfft(scores)[..., 1:]) ** 2


def _stationary_fits(power: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit a grid of models to (scores, frequencies) periodograms of n rows. Each is an AR(1) series in white noise.

    Return each model's share of the variance that is no noise, its coefficient, and the (scores, models) log
    likelihoods (Whittle, 1953) that they gain over noise alone.
    """
    # High frequencies are averaged in ever wider bands, which bounds the work.
    edges = np.unique(np.geomspace(1, power.shape[1] + 1, 96).round().astype(int)) - 1
    widths = np.diff(edges)
    bands = np.add.reduceat(power + 1e-12, edges[:-1], axis=1)
    bands /= bands.sum(1, keepdims=True)
    cosines = np.cos(2 * np.pi * (edges[:-1] + (widths + 1) / 2) / n)
    shares, coefficients = (grid.reshape(-1, 1) for grid in np.meshgrid(_SHARES, 1 - np.geomspace(0.95, 2 / n, 32)))
    spectra = 1 - shares + shares * (1 - coefficients**2) / (1 + coefficients**2 - 2 * coefficients * cosines)
    return shares[:, 0], coefficients[:, 0], -np.log(spectra) @ widths - widths.sum() * np.log(bands @ (1 / spectra).T)


def _lead_of_dependence(scores: np.ndarray, evidence: _Evidence) -> float:
    """Return the log odds of a stationary series against independent rows about a few levels or a smooth trend."""
    chosen = np.argsort(-evidence.deviates[:, 2:].max(0))[:_MOST_MODELLED]
    is_of_spread = chosen[0] >= len(scores) // 2
    scores = scores[chosen[scores[chosen].any(1)]]
    n = scores.shape[1]
    if not len(scores) or n < 2 * _FEWEST_ROWS:
        return 0
    if _switches_back_and_forth(scores[0]):
        return math.inf
    fits = [_block_fit(scores), *_trend_fits(scores)]
    gain, residuals = max(fits, key=lambda fit: fit[0])
    shares, coefficients, gains = _stationary_fits(_periodograms(scores), n)
    is_plain = (shares >= 0.8) | (coefficients < 0.7) | is_of_spread
    residuals = _standardised(residuals)
    lead = max(gains[:, is_plain].max(1).sum() - _MARGIN, gains.max(1).sum() - _WIDE_MARGIN) - gain
    is_left = _Evidence.of(np.concatenate([residuals, 0 * residuals]), windows=[1]).passes(0.01)
    return math.inf if is_left else float(lead)


def _switches_back_and_forth(score: np.ndarray) -> bool:
    """Return whether a score stays at exactly one value for long runs, and comes back to it, as a Markov chain does."""
    runs = score[np.r_[True, np.abs(np.diff(score)) > 1e-9]]
    is_sticky = 3 * len(runs) < len(score) and score[1:] @ score[:-1] > 0.55 * len(score)
    return bool(is_sticky and len(runs) > len(np.unique(runs.round(6))) + 2)


def is_noise_about_a_curve(rows: np.ndarray) -> bool:
    """Return whether each column is a smooth function of the row's place, with or without independent noise.

    Second differences of such noise have a correlation of -2/3, and those of a random walk one of -1/2.
    """
    bends = _standardised(np.diff(rows[:_MOST_ROWS, :_MOST_COLUMNS].T, 2))
    signs = np.sign(np.diff(rows[:_MOST_ROWS, :_MOST_COLUMNS].T))
    is_smooth = (signs[:, 1:] * signs[:, :-1] < 0).mean(1) < 0.08
    return bool((is_smooth | ((bends[:, 1:] * bends[:, :-1]).mean(1) < -0.59) | ~bends.any(1)).all())


def _fit_gain(residuals: np.ndarray, parameters: int) -> float:
    """Return the log likelihood that a fit gains, when its coefficients are random with a variance for each score."""
    ratios = np.maximum(-residuals.shape[1] * np.log((residuals**2).mean(1) + 1e-6) / parameters, 1)
    return float(parameters * (ratios - 1 - np.log(ratios)).sum() / 2)


def _block_fit(scores: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the gain and the residuals of the best blocks, by binary segmentation (Scott and Knott, 1974)."""
    n = scores.shape[1]
    totals = np.pad(scores.cumsum(1), [(0, 0), (1, 0)])

    @functools.cache
    def best_cut(start: int, end: int) -> tuple[float, int]:
        before = np.arange(1, end - start)
        excess = (
            totals[:, start + 1 : end]
            - totals[:, [start]]
            - np.outer(totals[:, end] - totals[:, start], before / (end - start))
        )
        gains = np.r_[0, (excess**2).sum(0) * (end - start) / (before * (end - start - before))]
        return gains.max(), start + int(gains.argmax())

    cuts, best, best_count = [0, n], (-math.inf, scores), 0
    for count in range(1, min(_MOST_BLOCKS, max(n // 20, 3))):
        cuts = sorted({*cuts, max(itertools.starmap(best_cut, itertools.pairwise(cuts)))[1]})
        for i in range(1, len(cuts) - 1):  # An early cut may lie between two true ones.
            cuts[i] = max(best_cut(cuts[i - 1], cuts[i + 1])[1], cuts[i - 1] + 1)
        residuals = scores - (np.diff(totals[:, cuts]) / np.diff(cuts)).repeat(np.diff(cuts), axis=1)
        gain = _fit_gain(residuals, count) - (1.4 * count - 0.6) * math.log(n)  # The places of the cuts have a price.
        if gain > best[0]:
            best, best_count = (gain, residuals), count
        elif count > best_count + 3:
            break
    return best


def _trend_fits(scores: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """Return the gain and the residuals of polynomials in the row's place."""
    basis, _ = np.linalg.qr(np.polynomial.legendre.legvander(np.linspace(-1, 1, scores.shape[1]), 6))
    residuals = {degree: scores - scores @ basis[:, : degree + 1] @ basis[:, : degree + 1].T for degree in (1, 2, 4, 6)}
    return [(_fit_gain(rest, degree) - 2 * degree, rest) for degree, rest in residuals.items()]
