"""The classifier tests on one fixed split: the first half of each sample trains, and the second is judged."""

import dataclasses
from typing import Any

import jax
import numpy as np
import scipy  # loads scipy.stats, which is slow, on first use
from jax import Array

from c2st_jax.api.intervals import balanced_accuracy_interval
from c2st_jax.core import Shape
from c2st_jax.core.seeds import trial_keys
from c2st_jax.methods import NeuralC2ST
from c2st_jax.methods.classifier.base import ClassifierTest


@jax.jit
def _fit(method: ClassifierTest, key: Array, real: Array, sample: Array) -> Any:
    return method._fit(jax.random.wrap_key_data(key, impl="threefry2x32"), real, sample)


@jax.jit
def _log_odds(method: ClassifierTest, classifier: Any, rows: Array) -> Array:
    return method._log_odds(classifier, rows)


def _key(seed: int) -> np.ndarray:
    return trial_keys(seed, np.zeros(1))[1][0]


class Judge:
    """A classifier of real rows against one model's, and its answers on the held-out half of each."""

    def __init__(self, method: ClassifierTest, real: np.ndarray, sample: np.ndarray, seed: int) -> None:
        half = len(real) // 2
        self._method, self.held_out = method, sample[half:]
        self._classifier, fitted = _fit(method, _key(seed), real[:half], sample[:half])
        log_odds = self._log_odds(real[half:]), self._log_odds(self.held_out)
        self.ok = bool(fitted) and bool(np.isfinite(log_odds).all())
        self.false_alarms, self.catches = ((values > 0).astype(np.float64) for values in log_odds)

    def _log_odds(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(_log_odds(self._method, self._classifier, rows))

    def calls_fake(self, rows: np.ndarray) -> np.ndarray:
        return (self._log_odds(rows) > 0).astype(np.float64)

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

    Two classifiers can differ by luck in training, which the held-out rows do not show. So both then judge
    both models, and must find the worse one fake more often. Luck in training cannot bias that comparison.
    """
    better, worse = sorted((a, b), key=lambda judge: judge.estimate)
    paired = _upper_tail(worse.catches, -better.catches, better.false_alarms - worse.false_alarms)
    if 2 * paired > level:
        return min(2 * paired, 1)
    on_worse = worse.catches + better.calls_fake(worse.held_out)
    on_better = better.catches + worse.calls_fake(better.held_out)
    return min(2 * max(paired, _upper_tail(on_worse, -on_better)), 1)


def _upper_tail(*terms: np.ndarray) -> float:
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
    for training, scored in ((slice(half), np.arange(half, len(sample))), (slice(half, 2 * half), np.arange(half))):
        classifier, fitted = _fit(method, _key(seed), real[training], sample[training])
        for start in range(0, len(scored), n - half):
            block = np.resize(scored[start : start + n - half], n - half)
            scores[block] = -np.asarray(_log_odds(method, classifier, sample[block])) if fitted else np.nan
    return scores
