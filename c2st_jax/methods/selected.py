"""A classifier test that chooses its classifier within the training rows."""

import dataclasses
import functools
import operator
from typing import Self

from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import Rule, pytree, static
from c2st_jax.core.method import Fit
from c2st_jax.core.protocols import TakesShapedRows
from c2st_jax.core.random import subkeys
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import Count, as_float, train_rows
from c2st_jax.kit.base import check_split
from c2st_jax.kit.classifier import ClassifierTest, check_only_trained
from c2st_jax.methods.knn import KnnC2ST
from c2st_jax.methods.neural import NeuralC2ST

_INNER_FRACTION = 2 / 3
_CANDIDATES = Rule(
    lambda v: isinstance(v, tuple | list) and len(v) > 0 and all(isinstance(c, ClassifierTest) for c in v),
    "a list of NeuralC2ST, KnnC2ST and TreeC2ST objects (choose among scikit-learn estimators with GridSearchCV)",
)

# The model holds a fitted classifier for each candidate, and the number of the winner.
Choice = tuple[list[object], Array]


@pytree
class SelectedC2ST(ClassifierTest[Choice]):
    """A classifier test that chooses its classifier from the training rows.

    Each candidate is fitted to two thirds of them, and the most accurate on the rest is refitted to all. The held-out
    rows take no part in the choice, so the level holds. The winner's number is `details["selected"]`.

    Attributes:
        candidates: classifier tests. Their own split, statistic and null are ignored in favour of this object's.
        statistic: "accuracy" is the balanced accuracy on the held-out rows. "score" is their mean P(y) in y less
            that in x, and is more powerful. "logit" is the same gap in the log odds.
        null: "exact" is the hypergeometric law for an accuracy, or McNemar's test for pairs. It permutes for a score,
            and for groups, strata and several samples. The others are "permutation", the paper's "gaussian" and, for an
            accuracy, "binomial". The last two need equal sizes.
        train_fraction: the share of each sample that trains. The rest is tested.
        standardize: whether each feature is scaled on its own. False keeps their relative scales.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> method = cj.methods.SelectedC2ST([cj.methods.KnnC2ST(k=3), cj.methods.KnnC2ST(k=15)])
        >>> cj.two_sample_test(x, y + 2, method, rng=0).accuracy > 0.8
        True

    References:
        The test is that of Lopez-Paz and Oquab, Revisiting Classifier Two-Sample Tests, 2017.
    """

    title = "C2ST with model selection"

    candidates: tuple[ClassifierTest, ...] = static(default=(NeuralC2ST(), KnnC2ST()), rule=_CANDIDATES)

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_split(shape, self.train_fraction, train=4, test=1)
        n, m = (train_rows(rows, self.train_fraction, shape.group) for rows in (shape.n, shape.m))
        for candidate in self.candidates:
            check_only_trained(candidate, self.title)
            inner = dataclasses.replace(candidate, train_fraction=_INNER_FRACTION, statistic="accuracy", null="exact")
            inner.validate(Shape(n, m, shape.d))

    def for_row_shape(self, row_shape: tuple[int, ...]) -> Self:
        shaped = [c.for_row_shape(row_shape) if isinstance(c, TakesShapedRows) else c for c in self.candidates]
        return (
            self
            if all(map(operator.is_, shaped, self.candidates))
            else dataclasses.replace(self, candidates=tuple(shaped))
        )

    @property
    def trains(self) -> bool:
        return any(candidate.trains for candidate in self.candidates)

    def numpy_seconds(self, shape: Shape) -> float:
        return 2 * sum(candidate.numpy_seconds(shape) for candidate in self.candidates)

    def memory(self, shape: Shape) -> int:
        return sum(candidate.memory(shape) for candidate in self.candidates)

    def train(self, key: Array, batch: Batch) -> Fit[Choice]:
        training, rest = dataclasses.replace(batch, design=batch.design.in_groups(1)).split(_INNER_FRACTION)
        accuracies, classifiers = [], []
        for candidate, fit_key in zip(self.candidates, subkeys(key, len(self.candidates)), strict=True):
            trial, final = candidate.train(fit_key, training), candidate.train(fit_key, batch)
            false_y, true_y = rest.means(as_float(candidate.log_odds(trial.model, rest.rows, rest.total) > 0))
            classifiers.append(final.model)
            accuracies.append(xp.where(trial.ok & final.ok, (1 - false_y + true_y) / 2, xp.nan))
        scores = xp.stack(accuracies)
        details = {"selected": xp.nanargmax(scores), "validation_accuracy": scores}
        return Fit((classifiers, details["selected"]), ~xp.isnan(scores).all(), details)

    def log_odds(self, classifier: Choice, rows: Array, count: Count) -> Array:
        classifiers, selected = classifier
        pairs = zip(self.candidates, classifiers, strict=True)
        return lax.switch(selected, [functools.partial(c.log_odds, fit, rows, count) for c, fit in pairs])
