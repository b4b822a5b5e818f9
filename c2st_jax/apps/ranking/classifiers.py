"""The classifier tests on one fixed split: the first half of each sample trains, and the second is judged."""

import dataclasses
import functools
from typing import TypeAlias

import jax
import numpy as np
import scipy  # loads scipy.stats, which is slow, on first use

from c2st_jax.api.estimators import EstimatorTest
from c2st_jax.api.intervals import balanced_accuracy_interval
from c2st_jax.core import Shape
from c2st_jax.core.platform import refuse_forked_process
from c2st_jax.core.seeds import trial_keys
from c2st_jax.core.words import as_key
from c2st_jax.engine.calls import Call, host_batch, to_capacity
from c2st_jax.methods import NeuralC2ST
from c2st_jax.methods.classifier.base import ClassifierTest

Classifier: TypeAlias = ClassifierTest | EstimatorTest
# By how much luck in training may set two accuracies apart.
_LUCK = 0.05


class _Trained:
    """A classifier of these rows, which are already scaled."""

    def __init__(self, method: Classifier, real: np.ndarray, sample: np.ndarray, seed: int) -> None:
        self.error: ValueError | None = None
        if isinstance(method, EstimatorTest):
            try:
                self.log_odds = method.witness_of(real, sample, seed)
            except ValueError as error:  # one model's odd rows must not stop the ranking of the others
                self.log_odds, self.error = lambda rows: np.full(len(rows), np.nan), error
            self.ok, self.details = self.error is None, {}
            return
        refuse_forked_process()
        key = as_key(jax.numpy.asarray(trial_keys(seed, np.zeros(1))[1][0]))
        classifier, fitted, self.details = Call(method, "train")(key, host_batch(real, sample))
        self.log_odds, self.ok = functools.partial(_log_odds, Call(method, "log_odds"), classifier), bool(fitted)


def _log_odds(call: Call, classifier: object, rows: np.ndarray) -> np.ndarray:
    return call(classifier, to_capacity(rows), len(rows))[: len(rows)]


class Judge:
    """A classifier of real rows against one model's, and its answers on the held-out half of each."""

    def __init__(self, method: Classifier, real: np.ndarray, sample: np.ndarray, seed: int) -> None:
        half = len(real) // 2
        self._trained, self.held_out = _Trained(method, real[:half], sample[:half], seed), sample[half:]
        log_odds = self._trained.log_odds(real[half:]), self._trained.log_odds(self.held_out)
        self.ok = self._trained.ok and bool(np.isfinite(log_odds).all())
        self.details, self.error = self._trained.details, self._trained.error
        self.false_alarms, self.catches = ((values > 0).astype(np.float64) for values in log_odds)

    def calls_fake(self, rows: np.ndarray) -> np.ndarray:
        return (self._trained.log_odds(rows) > 0).astype(np.float64)

    @property
    def _recalls(self) -> np.ndarray:
        return np.array([1 - self.false_alarms.mean(), self.catches.mean()])

    @property
    def estimate(self) -> float:
        return float(self._recalls.mean()) if self.ok else np.nan

    @property
    def interval(self) -> tuple[float, float]:
        return balanced_accuracy_interval(self._recalls, np.full(2, len(self.catches))) if self.ok else (np.nan, np.nan)

    @property
    def pvalue(self) -> float:
        """Fisher's exact test that the model's rows are called fake no more often than the real ones."""
        rows, caught = len(self.catches), self.catches.sum()
        return (
            float(scipy.stats.hypergeom.sf(caught - 1, 2 * rows, caught + self.false_alarms.sum(), rows))
            if self.ok
            else 1
        )


def difference_pvalue(a: Judge, b: Judge, level: float) -> float:
    """Two-sided, for equal accuracies. A value above `level` is only known to be above it.

    Two classifiers can differ by luck in training, which the held-out rows do not show. So both then judge both
    models, and must find the worse one fake more often: luck cannot bias that. The better model's classifier may
    have learnt only noise, though. So if the gap is past what luck explains, the other's word is enough.
    """
    better, worse = sorted((a, b), key=lambda judge: judge.estimate)
    gap = worse.catches, -better.catches, better.false_alarms - worse.false_alarms
    paired = upper_tail(*gap)
    if 2 * paired > level:
        return min(2 * paired, 1)
    on_better = worse.calls_fake(better.held_out)
    by_both = upper_tail(worse.catches + better.calls_fake(worse.held_out), -better.catches - on_better)
    by_one = max(upper_tail(worse.catches, -on_better), upper_tail(gap[0] - 2 * _LUCK, *gap[1:]))
    return min(2 * max(paired, 2 * min(by_both, by_one)), 1)


def upper_tail(*terms: np.ndarray) -> float:
    """The p-value that the means of these independent samples sum to more than zero."""
    rows = len(terms[0])
    variance = (sum(values.var(ddof=1) for values in terms) + 1 / rows) / rows  # unanimous answers are not certain
    return float(scipy.stats.t.sf(sum(values.mean() for values in terms) / np.sqrt(variance), rows - 1))


def realism(real: np.ndarray, sample: np.ndarray, seed: int) -> np.ndarray:
    """The log odds that each row of `sample` is real, from a network that did not train on it; NaN if that failed."""
    n, half = len(real), len(real) // 2
    tuned = NeuralC2ST().for_witness(Shape(n, n, real.shape[1]))
    method = dataclasses.replace(NeuralC2ST(), weight_decay=tuned.weight_decay)  # shares the test's compilation
    scores = np.empty(len(sample))
    for training, scored in ((slice(half), slice(half, None)), (slice(half, 2 * half), slice(half))):
        trained = _Trained(method, real[training], sample[training], seed)
        scores[scored] = -trained.log_odds(sample[scored]) if trained.ok else np.nan
    return scores
