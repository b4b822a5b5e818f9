"""The statistics of a model's samples against real rows, and paired tests of whether two models' statistics differ.

A `Scorer` gives every model the same real rows, scaling, kernel and split. A `Reference` measures the squared MMD, and
a `Judge` one classifier's accuracy. Both keep each row's term, so that the noise of the shared real rows cancels when
two models are compared.
"""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import scipy

from c2st_jax.apps.ranking.reading import SampleSet
from c2st_jax.core.batch import Shape
from c2st_jax.core.method import AbstractMethod
from c2st_jax.core.rescaling import coarsest_float, rounded_to
from c2st_jax.data.encoder import columns_of
from c2st_jax.data.samples import Samples
from c2st_jax.explain.scan import find_changes
from c2st_jax.inference.fitted import Fold, cross_fit, fit_classifier
from c2st_jax.inference.run import FitsOnHost, adjust, run_quietly
from c2st_jax.methods import NeuralC2ST, QuadraticMMD
from c2st_jax.methods.kernel.base import MEDIAN_ROWS
from c2st_jax.numerics.proportions import balanced_accuracy_interval
from c2st_jax.numerics.scaling import Scaler, fit_on_host

STATISTICS = "mmd", "knn", "nn", "trees"
_NEVER_WILD = 8  # A value within this many standard deviations is never drawn in.
_BLOCK_CELLS = 2**23
_LUCK = 0.05  # Luck in training may set two accuracies this far apart. The figure is a heuristic.


class ModelScores(NamedTuple):
    """One model's statistics. `pvalue` is for the hypothesis that the model is perfect."""

    mmd: "Discrepancy"
    judges: dict[str, "Judge"]
    pvalue: float
    giveaways: tuple[Hashable, ...] = ()

    @property
    def statistics(self) -> dict[str, "Discrepancy | Judge"]:
        return {"mmd": self.mmd, **self.judges}

    @property
    def best_judge(self) -> str | None:
        """The name of the most accurate classifier of those that could be trained."""
        trained = (name for name, judge in self.judges.items() if judge.ok)
        return max(trained, key=lambda name: self.judges[name].estimate, default=None)

    def as_row(self) -> dict[str, float]:
        row: dict[str, float] = {}
        for name, statistic in self.statistics.items():
            low, high = statistic.interval
            row |= {name: statistic.estimate, f"{name}_low": low, f"{name}_high": high}
        return row | {"pvalue": self.pvalue}


class Scorer:
    """Scores samples against the same real rows. The kernel's bandwidth is the median distance of the `spare` ones."""

    def __init__(
        self, real: np.ndarray, spare: np.ndarray, scaler: Scaler, classifiers: dict[str, AbstractMethod], seed: int
    ) -> None:
        self._real, self._scaler, self._classifiers, self._seed = real, scaler, classifiers, seed
        distances = scipy.spatial.distance.pdist(scaled(scaler, spare[:MEDIAN_ROWS]))
        bandwidth = float(np.median(distances[distances > 0])) if distances.any() else 1.0
        self._reference = Reference(scaled(scaler, real), bandwidth)
        self._kernel_test = QuadraticMMD(bandwidth=bandwidth, max_rows=None)

    def __call__(self, sample: np.ndarray) -> ModelScores:
        real, sample = self._scaled_alike(sample)
        judges = {name: Judge(method, real, sample, self._seed) for name, method in self._classifiers.items()}
        mmd_pvalue = float(run_quietly(self._kernel_test, Samples(real, sample), self._seed).pvalue)
        pvalues = np.array([mmd_pvalue, *(judge.pvalue for judge in judges.values())])
        return ModelScores(self._reference.discrepancy(sample), judges, float(np.nanmin(adjust(pvalues))))

    def giveaways(self, model: SampleSet) -> tuple[Hashable, ...]:
        """Return the columns in which the scan of `explain` finds a change, the clearest first."""
        n, d = self._real.shape
        # The encoder reads its indicators back only if an absent level is still 0.
        origin = scaled(self._scaler, np.zeros((1, d))).astype(np.float64)
        pooled = np.concatenate(self._scaled_alike(model.rows[:n])) - origin
        changes = find_changes(columns_of(pooled, n, model.sources, model.encoder), np.random.default_rng(self._seed))
        changes.sort(key=lambda change: -change.evidence)
        return tuple(change.marginal.column.name for change in changes if change.changed)

    def _scaled_alike(self, sample: np.ndarray) -> list[np.ndarray]:
        precision = coarsest_float([self._real.dtype, sample.dtype])  # Trees tell 0.1 in float32 from 0.1 in float64.
        return [scaled(self._scaler, rounded_to(rows, precision)) for rows in (self._real, sample)]


def fit_to_real(real: np.ndarray, per_feature: bool, binary: np.ndarray | bool = False) -> Scaler:
    """Scale each real feature, or all on average, to unit variance. A wild model would distort a pooled scale."""
    resistant = fit_on_host(real)
    varies = resistant.gain > 0
    spread = np.divide(1, resistant.gain, out=np.zeros(len(varies)), where=varies)
    if per_feature:
        # A feature that is constant here still counts when a model moves it. Rare categories are such features.
        unit = np.where(varies, spread, np.median(spread[varies]) if varies.any() else 1.0)
        unit = np.where(binary, 0.5, unit)  # Otherwise a rare category would outweigh all else.
    else:
        largest = spread.max() or 1.0  # Dividing by it keeps the squares finite.
        unit = np.full_like(spread, np.sqrt(np.mean((spread / largest) ** 2)) * largest or 1.0)
    return Scaler(resistant.centre, 1 / unit, np.maximum(resistant.limit * spread / unit, _NEVER_WILD))


def scaled(scaler: Scaler, rows: np.ndarray) -> np.ndarray:
    """Return the rows as the statistics see them: in float32, with their wild values drawn in."""
    return scaler.on_host(rows).astype(np.float32)


def distance_blocks(a: np.ndarray, b: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield positions in a and their squared distances to all of b. Variances and near copies need float64."""
    b = np.asarray(b, np.float64)
    norms = np.einsum("ij,ij->i", b, b)
    step = max(_BLOCK_CELLS // len(b), 64)
    for start in range(0, len(a), step):
        block = np.asarray(a[start : start + step], np.float64)
        squared = (-2 * block) @ b.T
        squared += norms
        squared += np.einsum("ij,ij->i", block, block)[:, None]
        yield np.arange(start, start + len(block)), np.maximum(squared, 0, out=squared)


class Discrepancy(NamedTuple):
    """The unbiased squared MMD (Gretton et al., 2012), which is the mean of `on_reference` plus that of `on_sample`."""

    estimate: float
    interval: tuple[float, float]
    on_reference: np.ndarray
    on_sample: np.ndarray


class Reference:
    """Real rows under a Gaussian kernel. Each sample has as many rows."""

    def __init__(self, rows: np.ndarray, bandwidth: float) -> None:
        self._rows, self._bandwidth = rows, bandwidth
        self._means, _, self._residual = self._gram(rows, rows, within=True)

    def discrepancy(self, sample: np.ndarray) -> Discrepancy:
        n = len(sample)
        means, _, residual = self._gram(sample, sample, within=True)
        real_to_sample, sample_to_real, residual_across = self._gram(self._rows, sample, within=False)
        on_reference = self._means - real_to_sample
        on_sample = means - sample_to_real
        estimate = float(on_reference.mean() + on_sample.mean())
        # These are the first-order and second-order terms in the variance of a U-statistic (Hoeffding, 1948).
        linear = 4 * (on_reference.var(ddof=1) + on_sample.var(ddof=1)) / n
        at_zero = 2 * (self._residual + residual) / (n * (n - 1)) + 4 * residual_across / n**2
        witness_norm = estimate + (2 - self._means.mean() - means.mean()) / n
        slope = linear / witness_norm if witness_norm > 1e-12 else 0.0
        # `linear` includes noise of twice the variance at zero. What the slope does not explain of it is kept.
        floor = at_zero + max(linear - 2 * at_zero - slope * max(estimate, 0), 0)
        return Discrepancy(estimate, _score_interval(estimate, floor, slope, n), on_reference, on_sample)

    def _gram(self, a: np.ndarray, b: np.ndarray, within: bool) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the kernel matrix's row means, its column means, and the variance that those do not explain."""
        rows, columns, squares = np.zeros(len(a)), np.zeros(len(b)), 0.0
        for positions, squared in distance_blocks(a, b):
            kernel = np.exp(squared / (-2 * self._bandwidth**2))
            if within:
                kernel[np.arange(len(positions)), positions] = 0
            rows[positions] = kernel.sum(1)
            columns += kernel.sum(0)
            squares += float(np.vdot(kernel, kernel))
        others = len(a) - 1 if within else len(a)
        rows, columns = rows / others, columns / others
        return rows, columns, max(squares / (len(a) * others) - rows.var() - columns.var() - rows.mean() ** 2, 0)


def _score_interval(estimate: float, floor: float, slope: float, n: int) -> tuple[float, float]:
    """Return the values v within 95% reach of the estimate, under the variance floor + slope * v that v implies.

    The variance grows with the MMD, so an interval of one standard error would be too short after a low estimate.
    """
    z = scipy.stats.t.ppf(0.975, n - 1)
    shift = z**2 * slope / 2
    half = np.sqrt(shift**2 + z**2 * (floor + slope * max(estimate, 0)))
    low = estimate + shift - half
    return float(low if low > 0 else min(estimate - z * floor**0.5, 0)), float(estimate + shift + half)


def mmd_difference_pvalue(a: Discrepancy, b: Discrepancy) -> float:
    """Test for equal MMDs, two-sided. The variance counts second-order terms twice, which is cautious near zero."""
    n = len(a.on_sample)
    variance = 4 * sum(terms.var(ddof=1) for terms in (a.on_reference - b.on_reference, a.on_sample, b.on_sample)) / n
    return float(2 * scipy.stats.t.sf(abs(a.estimate - b.estimate) / np.sqrt(variance + 1e-24), n - 1))


class Judge:
    """A classifier that is trained on the first halves of the real rows and of one model's, and judges the second.

    `false_alarms` and `catches` are 1 for each real row and each model's row that it calls fake. `estimate` is its
    accuracy, which is NaN unless its training went `ok`.
    """

    def __init__(self, method: AbstractMethod, real: np.ndarray, sample: np.ndarray, seed: int) -> None:
        half = len(real) // 2
        self.held_out = sample[half:]
        self.error: ValueError | None = None
        try:
            self._fitted = fit_classifier(method, real[:half], sample[:half], seed)
        except ValueError as error:  # An estimator that refuses one model's rows must not stop the others' ranking.
            if not isinstance(method, FitsOnHost):
                raise
            self._fitted, self.error = None, error
        # The halves are scored apart, since rounding depends on a row's position, which must not tell its sample.
        log_odds = np.stack([self._log_odds(real[half:]), self._log_odds(self.held_out)])
        self.ok = bool(np.isfinite(log_odds).all())
        self.false_alarms, self.catches = (log_odds > 0).astype(np.float64)
        recalls = np.array([1 - self.false_alarms.mean(), self.catches.mean()]) if self.ok else np.full(2, np.nan)
        self.estimate = float(recalls.mean())
        self.interval = balanced_accuracy_interval(recalls, np.full(2, len(self.catches)))
        self.pvalue = excess_pvalue(self.catches, self.false_alarms) if self.ok else 1.0

    def calls_fake(self, rows: np.ndarray) -> np.ndarray:
        return (self._log_odds(rows) > 0).astype(np.float64)

    def _log_odds(self, rows: np.ndarray) -> np.ndarray:
        return np.full(len(rows), np.nan) if self._fitted is None else self._fitted.score(rows)


def excess_pvalue(hits: np.ndarray, control_hits: np.ndarray) -> float:
    """Run Fisher's exact test, one-sided, that the first mask marks no larger a share of its rows than the second."""
    count, total = hits.sum(), len(hits) + len(control_hits)
    return float(scipy.stats.hypergeom.sf(count - 1, total, count + control_hits.sum(), len(hits))) if count else 1.0


def accuracy_difference_pvalue(a: Judge, b: Judge, level: float) -> float:
    """Test for equal accuracies, two-sided. A p-value above `level` is only known to be above it.

    Two classifiers can differ by luck in training, which the held-out rows do not show. So both then judge both
    models, and must find the worse one fake more often: luck cannot bias that. The better model's classifier may
    have learnt only noise, though. So if the gap is past what luck explains, the other's word is enough.
    """
    better, worse = sorted((a, b), key=lambda judge: judge.estimate)
    fewer_alarms = better.false_alarms - worse.false_alarms
    paired = _sum_of_means_pvalue(worse.catches, -better.catches, fewer_alarms)
    if 2 * paired > level:
        return min(2 * paired, 1)
    on_better = worse.calls_fake(better.held_out)
    by_both = _sum_of_means_pvalue(worse.catches + better.calls_fake(worse.held_out), -better.catches - on_better)
    past_luck = _sum_of_means_pvalue(worse.catches - 2 * _LUCK, -better.catches, fewer_alarms)
    by_one = max(_sum_of_means_pvalue(worse.catches, -on_better), past_luck)
    return min(2 * max(paired, 2 * min(by_both, by_one)), 1)


def _sum_of_means_pvalue(*terms: np.ndarray) -> float:
    """Run a t test, one-sided, that the means of these independent samples sum to no more than zero."""
    rows = len(terms[0])
    variance = (sum(values.var(ddof=1) for values in terms) + 1 / rows) / rows  # Unanimous answers are not certain.
    return float(scipy.stats.t.sf(sum(values.mean() for values in terms) / np.sqrt(variance), rows - 1))


def realism(real: np.ndarray, scaler: Scaler, seed: int, sample: np.ndarray) -> np.ndarray:
    """Return the log odds that each of the sample's rows is real, from a network that never saw it, or else NaN."""
    sample = scaled(scaler, sample)  # The real rows are scaled already.
    n, half = len(real), len(real) // 2
    tuned = NeuralC2ST().for_witness(Shape(n, n, real.shape[1]))
    method = dataclasses.replace(NeuralC2ST(), weight_decay=tuned.weight_decay)  # This shares the judges' programs.
    folds = Fold(np.arange(half), np.arange(half, len(sample))), Fold(np.arange(half, 2 * half), np.arange(half))
    return -cross_fit(lambda rows: fit_classifier(method, real[rows], sample[rows], seed), sample, folds)[0]
