"""What the classifier tests share (Lopez-Paz and Oquab, 2017).

`ClassifierTest` splits the samples, trains on one part and scores the other. `HeldOutScores` turns those scores into a
statistic and a p-value. A study compiles those three steps as stages.
"""

import abc
import dataclasses
from typing import Generic, Literal, NamedTuple, Self, TypeVar

from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import ALL_SCHEMES
from c2st_jax.core.errors import Field, Message
from c2st_jax.core.fields import BOOLEAN, FRACTION, one_of, overridden, pytree, static, traced
from c2st_jax.core.method import AbstractLearner, Details, Fit, Outcome, Stage
from c2st_jax.core.padded import Fraction
from c2st_jax.core.primitives import at, set_at
from c2st_jax.core.random import choose, subkeys
from c2st_jax.core.rescaling import Invariance
from c2st_jax.core.runners import xp
from c2st_jax.core.sizes import Count, as_float, indices, mean_of, zero_padding
from c2st_jax.kit.base import (
    ResamplingMethod,
    check_split,
    held_fixed,
    padded_share,
    report,
    row_counts,
    witness_fraction,
)
from c2st_jax.numerics.permutations import (
    PValue,
    centred,
    contrasting,
    over_samples,
    permuted_sums,
    resampled_pvalue,
    sum_tolerance,
)
from c2st_jax.numerics.scaling import Scaler, aligned, probed_scaler
from c2st_jax.numerics.tails import log_fair_binomial_tail, log_hypergeometric_tail, log_normal_tail

Classifier = TypeVar("Classifier")
# Each feature has its own scale, or all have a common one, or the rows stay as they are.
Scaling = Literal["each", "common", "none"]
# A probability of 0 or 1 has infinite log odds, which count as this.
_SUREST = 40.0


@pytree
class HeldOutScores(ResamplingMethod):
    """The last step of a classifier test. x and y are held-out scores from any classifier, as `as_scores` gives them.

    Each of several samples has a column, from a classifier that took it for x and the rest for y.
    """

    title = "the classifier test"
    min_rows = 1
    gives_log_odds = True
    schemes = ALL_SCHEMES

    statistic: str = static(default="accuracy", rule=one_of("accuracy", "score", "logit"), kw_only=True)
    null: str = static(default="exact", rule=one_of("exact", "gaussian", "binomial", "permutation"), kw_only=True)

    @property
    def invariance(self) -> Invariance:
        return None

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        if self.null == "binomial" and self.statistic != "accuracy":
            raise ValueError("null='binomial' counts correct answers, so it needs statistic='accuracy'.")
        exchangeable = shape.design.exchangeable
        if self.null in ("gaussian", "binomial") and (shape.n != shape.m or shape.group > 1 or not exchangeable):
            cause = "groups" if shape.group > 1 else f"unequal sizes ({shape.n} and {shape.m})"
            fault = f"rejects too often with {cause}" if exchangeable else "is for two independent samples"
            raise ValueError(Message(f"null={self.null!r} {fault}. Use ", Field("null", "exact"), "."))

    def test(self, key: Array, batch: Batch) -> Outcome:
        return self._judge(key, batch, {})

    def _judge(self, key: Array, scores: Batch, details: Details) -> Outcome:
        details = details | {"rows_tested": row_counts(*scores.counts)}
        ok = xp.isfinite(scores.rows).all()  # A NaN score is called x, and would pass for an ordinary accuracy.
        calls = scores.with_rows((scores.rows > 0).astype(xp.float32))  # A row that is called y gets 1.
        if not scores.design.one_contrast:
            statistic, pvalue, accuracy = self._judge_several(key, scores.units(), calls.units())
            return report(statistic, pvalue, details | {"accuracy": accuracy}, ok)
        by_accuracy = self.statistic == "accuracy"
        values = scores.rows[:, 0]
        false_y = xp.sum((values > 0) & calls.is_x, dtype=xp.int32)
        true_y = xp.sum((values > 0) & calls.is_y, dtype=xp.int32)
        if scores.design.large_strata:
            (x_called, y_called), details["effective_rows"] = _adjusted_means(calls)
            recall = xp.stack([1 - x_called, y_called])
            (x_mean, y_mean), _ = _adjusted_means(scores)
        else:
            recall = xp.stack([1 - as_float(false_y) / as_float(calls.n), as_float(true_y) / as_float(calls.m)])
            x_mean, y_mean = scores.means(values)

        has_formula = by_accuracy and scores.design.count_law is not None
        if self.null == "permutation" or (self.null == "exact" and not has_formula):
            units = (calls if by_accuracy else scores).units()
            pvalue = resampled_pvalue(self._excess_in_y(key, units), sum_tolerance(units.rows), self.permutations)
        elif by_accuracy:
            pvalue = PValue.from_formula(self._log_accuracy_tail(false_y, true_y, calls))
        else:  # This is the z test of two equally large samples, with the variance of the pooled scores.
            squares = zero_padding((values - mean_of(values, scores.total)) ** 2, scores.total).sum()
            spread = xp.sqrt(squares / as_float(scores.total - 1) * 2 / as_float(scores.n))
            pvalue = PValue.from_formula(xp.where(spread > 0, log_normal_tail((y_mean - x_mean) / spread), 0))
        statistic = recall.mean() if by_accuracy else (y_mean - x_mean) / 2
        return report(statistic, pvalue, details | {"accuracy": recall.mean(), "recall": recall}, ok)

    def _excess_in_y(self, key: Array, units: Batch) -> Array:
        return -permuted_sums(key, centred(units), self.permutations)[0]

    def _judge_several(self, key: Array, scores: Batch, calls: Batch) -> tuple[Array, PValue, Array]:
        """Return the statistic, its p-value and the accuracy. Each sample counts by one over its standard error."""
        by_accuracy = self.statistic == "accuracy"

        def of_sample(sample: Array) -> tuple[Array, Array, Array, Array]:
            sample_calls = contrasting(calls, sample).with_rows(at(calls.rows.T, sample)[:, None])
            judged = calls if by_accuracy else scores
            judged = contrasting(judged, sample).with_rows(at(judged.rows.T, sample)[:, None])
            information = judged.strata().information
            scale = xp.where(information > 0, information**-0.5, 0)
            gaps = self._excess_in_y(key, judged)
            advantage = -xp.where(judged.observed(), centred(sample_calls).rows[:, 0], 0).sum()
            return scale * gaps, scale * sum_tolerance(judged.rows), scale * advantage, xp.sqrt(information)

        gaps, tolerance, advantage, weight = over_samples(scores, of_sample)
        accuracy = (1 + advantage / weight) / 2
        statistic = accuracy if by_accuracy else gaps[0] / weight / 2
        return statistic, resampled_pvalue(gaps, tolerance, self.permutations), accuracy

    def _log_accuracy_tail(self, false_y: Array, true_y: Array, calls: Batch) -> Array:
        if calls.design.count_law == "binomial":  # This is the exact form of McNemar's test (1947).
            of_x, of_y = calls.side_by_side()
            right, told_apart = xp.sum(of_y > of_x, dtype=xp.int32), xp.sum(of_y != of_x, dtype=xp.int32)
            return xp.where(right > 0, log_fair_binomial_tail(right, xp.maximum(told_apart, 1), calls.capacity), 0)
        if self.null == "exact":  # This is Fisher's exact test of the calls against the labels.
            return log_hypergeometric_tail(true_y, calls.total, false_y + true_y, calls.m, calls.capacity)
        correct = calls.n - false_y + true_y
        if self.null == "binomial":
            return log_fair_binomial_tail(correct, calls.total, calls.capacity)
        # The paper takes the accuracy to be N(1/2, 1 / (4 rows)).
        return log_normal_tail(as_float(2 * correct - calls.total) / xp.sqrt(as_float(calls.total)))


def _adjusted_means(batch: Batch) -> tuple[Array, Array]:
    """Return the means of x and y at Cochran's (1954) weights for the strata, and Kish's (1965) effective sizes."""
    units, strata = batch.units(), batch.strata()
    weights = xp.stack([strata.y_shares * units.is_x, strata.x_shares * units.is_y])
    means = (weights * units.rows.T).sum(1) / xp.maximum(strata.information, 0.1)
    return means, batch.group * strata.information**2 / xp.maximum((weights**2).sum(1), 0.01)


class Scaled(NamedTuple, Generic[Classifier]):
    """A fitted classifier is kept with the scaling of the rows that it was trained on."""

    scaler: Scaler
    classifier: Classifier


@pytree
class ClassifierTest(HeldOutScores, AbstractLearner[Scaled[Classifier]]):
    """Splits each sample, fits a classifier to the training rows, and judges it on the rest, for every design.

    Implement `train` and `log_odds`. The fields are those that `NeuralC2ST` shares with the other classifier tests.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> @cj.pytree
        ... class NearestMean(cj.kit.ClassifierTest):
        ...     def train(self, key, batch):
        ...         return cj.Fit(batch.means(batch.rows), True, {})
        ...     def log_odds(self, means, rows, count):
        ...         return (rows - means.mean(0)) @ (means[1] - means[0])
        >>> x, y = np.random.default_rng(0).normal([0, 2], size=(100, 2)).T
        >>> cj.two_sample_test(x, y, NearestMean(), paired=True, rng=0).accuracy > 0.7
        True
    """

    min_rows = 4
    schemes = ALL_SCHEMES

    train_fraction: float = static(default=0.5, rule=FRACTION, kw_only=True)
    standardize: bool = static(default=True, rule=BOOLEAN, kw_only=True)

    @property
    def invariance(self) -> Invariance:
        return "affine" if self.standardize else "similarity"

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_split(shape, self.train_fraction, train=1, test=1)

    @abc.abstractmethod
    def train(self, key: Array, batch: Batch) -> Fit[Classifier]:
        """Return the `Fit` of a classifier to a batch of training rows, which are already scaled."""

    @abc.abstractmethod
    def log_odds(self, classifier: Classifier, rows: Array, count: Count) -> Array:
        """Return log P(y) / P(x) for the first `count` scaled rows, with the classes weighted equally."""

    def for_witness(self, shape: Shape) -> Self:
        return dataclasses.replace(super().for_witness(shape), train_fraction=witness_fraction(shape), null="exact")

    def padded_fields(self, shape: Shape, capacity: int) -> dict[str, object]:
        share = padded_share(self.train_fraction, ClassifierTest.train_fraction, shape, capacity)
        return super().padded_fields(shape, capacity) | {"train_fraction": share}

    @property
    def _scaling(self) -> Scaling:
        return "each" if self.standardize else "common"

    def fit(self, key: Array, batch: Batch) -> Fit[Scaled[Classifier]]:
        scaler = _fitted_scaler(key, batch, self._scaling)
        classifier, ok, details = self.train(key, batch.with_rows(scaler(batch.rows)))
        return Fit(Scaled(scaler, classifier), ok, details)

    def score(self, model: Scaled[Classifier], rows: Array, count: Count | None = None) -> Array:
        """Return the log odds that each row came from y."""
        return self.log_odds(model.classifier, model.scaler(rows), len(rows) if count is None else count)

    def test(self, key: Array, batch: Batch) -> Outcome:
        keys = _Keys.of(key)
        training, held_out, order = _split(keys, batch, self.train_fraction)

        def scores_of(training: Batch) -> tuple[Array, Details]:
            model, fitted, details = self.fit(keys.fit, held_fixed(training).to_learn_from())
            log_odds = self.score(model, at(held_out.rows, order), held_out.total)
            return _in_order(as_scores(log_odds, self.statistic), order, fitted), details | {"model": model}

        if batch.design.one_contrast:
            scores, details = scores_of(training)
        else:
            column = indices(batch.design.room)[None]
            scores = over_samples(training, lambda i: xp.where(column == i, scores_of(contrasting(training, i))[0], 0))
            details = {}
        return self._judge(keys.null, held_out.with_rows(scores), details | {"rows_used": row_counts(*batch.counts)})

    def stages(self) -> tuple[Stage, ...]:
        """All the classifiers share the first stage and the last, and the last also serves any number of features."""
        judged = {name: getattr(self, name) for name in ("statistic", "null", "permutations")}
        unread = {name: getattr(ClassifierTest, name) for name in (*judged, "train_fraction", "standardize")}
        return (
            Splitting(self.train_fraction, self._scaling),
            Learning(dataclasses.replace(self, **unread)),
            Judging(HeldOutScores(**judged)),
        )


class _Keys(NamedTuple):
    shuffle: Array
    fit: Array
    order: Array
    null: Array

    @classmethod
    def of(cls, key: Array) -> Self:
        return cls(*subkeys(key, 4))


def _split(keys: _Keys, batch: Batch, fraction: Fraction) -> tuple[Batch, Batch, Array]:
    """Return the training rows, the held-out rows, and the order in which to score the latter."""
    training, held_out = aligned(batch).shuffled(keys.shuffle).split(fraction)
    # Rounding depends on a row's position in an array, so the position must not tell its sample.
    place = indices(held_out.capacity)
    order = xp.where(place < held_out.total, choose(keys.order, held_out.total, held_out.capacity), place)
    return training, held_out, order


def _fitted_scaler(key: Array, batch: Batch, scaling: Scaling) -> Scaler:
    if scaling == "none":
        return Scaler(*(xp.full(batch.d, value, xp.float32) for value in (0, 1, 3e38)))
    return probed_scaler(key, batch.rows, batch.total, per_feature=scaling == "each")


def as_scores(log_odds: Array, statistic: str) -> Array:
    """Return P(y) - P(x), or for "logit" twice the log odds. Half the gap between their means is the statistic."""
    return 2 * xp.clip(log_odds, -_SUREST, _SUREST) if statistic == "logit" else xp.tanh(log_odds / 2)


def _in_order(scores: Array, order: Array, fitted: Array | bool) -> Array:
    """Return the scores as a column, with the rows back in their own order."""
    return xp.where(fitted, set_at(xp.zeros_like(scores), order, scores, distinct=True), xp.nan)[:, None]


class Parts(NamedTuple):
    """The rows are scaled. Those of `held_out` are in the `order` for scoring, and so not sorted by their sample."""

    training: Batch
    held_out: Batch
    order: Array
    ok: Array


class Predictions(NamedTuple):
    """The one column of `held_out` has the log odds, in the `order` for scoring."""

    held_out: Batch
    order: Array
    ok: Array


@pytree
class Splitting(Stage[Batch, tuple[Parts, Details]]):
    """Shuffles, splits and scales."""

    fraction: float = static()
    scaling: Scaling = static()

    def run(self, key: Array, batch: Batch) -> tuple[Parts, Details]:
        keys = _Keys.of(key)
        training, held_out, order = _split(keys, batch, self.fraction)
        scaler = _fitted_scaler(keys.fit, training, self.scaling)
        held_out = dataclasses.replace(held_out, rows=scaler(at(held_out.rows, order)))
        parts = Parts(training.with_rows(scaler(training.rows)), held_out, order, xp.isfinite(batch.rows).all())
        return parts, {"rows_used": row_counts(*batch.counts)}


@pytree
class Learning(Stage[Parts, tuple[Predictions, Details]]):
    """Trains a classifier, and scores the held-out rows."""

    trains = True

    method: ClassifierTest = traced()

    def run(self, key: Array, parts: Parts) -> tuple[Predictions, Details]:
        classifier, ok, details = self.method.train(_Keys.of(key).fit, parts.training)
        log_odds = self.method.log_odds(classifier, parts.held_out.rows, parts.held_out.total)
        held_out = dataclasses.replace(parts.held_out, rows=log_odds[:, None], real_d=None)
        return Predictions(held_out, parts.order, parts.ok & ok), details


@pytree
class Judging(Stage[Predictions, Outcome]):
    """Turns the held-out scores into a statistic and a p-value."""

    judge: HeldOutScores = traced()

    def run(self, key: Array, predictions: Predictions) -> Outcome:
        held_out, order, ok = predictions
        scores = _in_order(as_scores(held_out.rows[:, 0], self.judge.statistic), order, ok)
        return self.judge.run(_Keys.of(key).null, held_out.with_rows(scores))


def check_only_trained(classifier: ClassifierTest, user: str) -> None:
    """Raise TypeError for a subclass whose own code would be passed over by a `user` that only trains and scores it."""
    if unused := overridden(classifier) & {"test", "run", "__call__", "fit", "score"}:
        raise TypeError(
            f"{type(classifier).__name__} overrides {min(unused)}, but {user} calls only train and log_odds. Override "
            "those, or give the subclass to two_sample_test."
        )
