"""What the classifier tests share: the split, the two statistics and their nulls."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from c2st_jax.core import Outcome, Shape, pytree, static
from c2st_jax.core.rules import BOOLEAN, FRACTION, one_of
from c2st_jax.core.units import Invariance
from c2st_jax.core.words import subkeys
from c2st_jax.methods.base import BaseMethod, check_split, report, row_counts
from c2st_jax.numerics.distances import fit_scaler
from c2st_jax.numerics.permutations import PValue, mean_difference_pvalue
from c2st_jax.numerics.shuffles import choose, group_means, shuffle_pair, split_pair
from c2st_jax.numerics.tails import log_fair_binomial_tail, log_hypergeometric_tail, log_normal_tail

_NULL = one_of("exact", "gaussian", "binomial", "permutation", "asymptotic", "auto")
_SYNONYMS = {"auto": "exact", "asymptotic": "gaussian"}


@pytree
class HeldOutScores(BaseMethod):
    """The last step of a classifier test. x and y are held-out scores, P(y) - P(x), from any classifier."""

    title = "the classifier test"
    min_rows = 1

    statistic: str = static(default="accuracy", rule=one_of("accuracy", "score"), kw_only=True)
    null: str = static(default="exact", rule=_NULL, kw_only=True)

    @property
    def invariance(self) -> Invariance:
        return None

    @property
    def _null(self) -> str:
        return _SYNONYMS.get(self.null, self.null)

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        if self._null == "binomial" and self.statistic == "score":
            raise ValueError("null='binomial' counts correct answers, so it needs statistic='accuracy'.")
        if self._null in ("gaussian", "binomial") and (shape.n != shape.m or shape.group > 1):
            cause = "groups" if shape.group > 1 else f"unequal sizes ({shape.n} and {shape.m})"
            raise ValueError(f"null={self.null!r} rejects too often with {cause}. Use null='exact'.")

    def _test(self, key: Array, x: Array, y: Array, group: int) -> Outcome:
        return self._judge(key, x[:, 0], y[:, 0], group, {})

    def _judge(self, key: Array, x_scores: Array, y_scores: Array, group: int, details: dict[str, Any]) -> Outcome:
        x_calls, y_calls = ((scores > 0).astype(jnp.float32) for scores in (x_scores, y_scores))
        recall = jnp.stack([1 - x_calls.mean(), y_calls.mean()])
        accuracy = recall.mean()
        by_accuracy = self.statistic == "accuracy"
        x_values, y_values = (x_calls, y_calls) if by_accuracy else (x_scores, y_scores)
        if self._null == "permutation" or (self._null == "exact" and (group > 1 or not by_accuracy)):
            units = group_means(x_values, group), group_means(y_values, group)
            pvalue = mean_difference_pvalue(key, *units, self.permutations)
        elif by_accuracy:
            pvalue = PValue.from_formula(self._log_accuracy_tail(x_calls, y_calls))
        else:
            spread = jnp.concatenate([x_scores, y_scores]).std(ddof=1) * (2 / len(x_scores)) ** 0.5
            z = (y_scores.mean() - x_scores.mean()) / spread
            pvalue = PValue.from_formula(jnp.where(spread > 0, log_normal_tail(z), 0))
        details = details | {
            "accuracy": accuracy,
            "recall": recall,
            "rows_tested": row_counts(x_scores, y_scores),
        }
        statistic = accuracy if by_accuracy else (y_scores.mean() - x_scores.mean()) / 2
        # A NaN score is called x, and would pass for an ordinary accuracy.
        return report(statistic, pvalue, details, jnp.isfinite(x_scores).all() & jnp.isfinite(y_scores).all())

    def _log_accuracy_tail(self, x_calls: Array, y_calls: Array) -> Array:
        total = len(x_calls) + len(y_calls)
        false_y, true_y = x_calls.sum(dtype=jnp.int32), y_calls.sum(dtype=jnp.int32)
        if self._null == "exact":
            return log_hypergeometric_tail(true_y, total, false_y + true_y, len(y_calls))
        correct = len(x_calls) - false_y + true_y
        if self._null == "binomial":
            return log_fair_binomial_tail(correct, total)
        return log_normal_tail((2 * correct - total).astype(jnp.float32) / total**0.5)


@pytree
class ClassifierTest(HeldOutScores):
    """Splits each sample, fits a classifier to the training rows, and judges it on the rest."""

    min_rows = 4

    train_fraction: float = static(default=0.5, rule=FRACTION, kw_only=True)
    standardize: bool = static(default=True, rule=BOOLEAN, kw_only=True)

    @property
    def invariance(self) -> Invariance:
        return "affine" if self.standardize else "similarity"

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_split(shape, self.train_fraction, train=1, test=1)

    def _fit(self, key: Array, x: Array, y: Array) -> tuple[Any, Array | bool]:
        """The fitted classifier, and whether fitting succeeded."""
        raise NotImplementedError

    def _log_odds(self, classifier: Any, rows: Array) -> Array:
        """log P(y) / P(x), with the classes weighted equally."""
        raise NotImplementedError

    def _describe(self, classifier: Any, x: Array, y: Array) -> dict[str, Array]:
        """Details of the fitted classifier."""
        return {}

    def for_witness(self, shape: Shape) -> Self:
        return dataclasses.replace(super().for_witness(shape), train_fraction=0.9, null="exact")

    def witness(self, details: dict[str, Any], z: Array) -> Array:
        """The log odds that each row of z came from y."""
        scaler, classifier = details["model"]
        return self._log_odds(classifier, scaler(z))

    def fit_witness(self, key: Array, x: Array, y: Array) -> tuple[dict[str, Any], Array | bool]:
        """The details behind a witness trained on all these shuffled rows, and whether training succeeded."""
        scaler = fit_scaler(jnp.concatenate([x, y]), per_feature=self.standardize)
        training = scaler(x), scaler(y)
        classifier, fitted = self._fit(key, *training)
        return {"model": (scaler, classifier)} | self._describe(classifier, *training), fitted

    def _test(self, key: Array, x: Array, y: Array, group: int) -> Outcome:
        shuffle_key, fit_key, order_key, null_key = subkeys(key, 4)
        split = split_pair(*shuffle_pair(shuffle_key, x, y, group), self.train_fraction, group)
        details, fitted = self.fit_witness(fit_key, split.x_train, split.y_train)
        details |= {"rows_used": row_counts(x, y)}
        # Rounding depends on a row's position in an array, so the position must not tell its sample.
        held_out = jnp.concatenate([split.x_test, split.y_test])
        order = choose(order_key, len(held_out), len(held_out))
        log_odds = jnp.zeros(len(order), jnp.float32).at[order].set(self.witness(details, held_out[order]))
        scores = jnp.where(fitted, jnp.tanh(log_odds / 2), jnp.nan)
        return self._judge(null_key, scores[: len(split.x_test)], scores[len(split.x_test) :], group, details)
