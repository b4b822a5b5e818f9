"""A classifier test that chooses its classifier within the training rows."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core import Rule, Shape, pytree, static
from c2st_jax.core.words import subkeys
from c2st_jax.methods.base import check_split
from c2st_jax.methods.classifier.base import ClassifierTest
from c2st_jax.methods.classifier.knn import KnnC2ST
from c2st_jax.methods.classifier.neural import NeuralC2ST
from c2st_jax.numerics.shuffles import split_pair, train_rows

_INNER_FRACTION = 2 / 3
_CANDIDATES = Rule(
    lambda v: isinstance(v, tuple | list) and len(v) > 0 and all(isinstance(c, ClassifierTest) for c in v),
    "a list of NeuralC2ST and KnnC2ST objects (choose among scikit-learn estimators with GridSearchCV)",
)


@pytree
class SelectedC2ST(ClassifierTest):
    """Fits each candidate to two thirds of the training rows, and keeps the most accurate on the rest.

    The winner is refitted to all the training rows. The held-out rows take no part, so the level holds.
    The split, statistic and null are this object's; the candidates' own are ignored.

    >>> len(SelectedC2ST([KnnC2ST(k=5), KnnC2ST(k=25), NeuralC2ST()]).candidates)
    3
    """

    title = "C2ST with model selection"

    candidates: tuple[ClassifierTest, ...] = static(default=(NeuralC2ST(), KnnC2ST()), rule=_CANDIDATES)

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_split(shape, self.train_fraction, train=4, test=1)
        n, m = (train_rows(rows, self.train_fraction, shape.group) for rows in shape[:2])
        for candidate in self.candidates:
            inner = {"train_fraction": _INNER_FRACTION, "statistic": "accuracy", "null": "exact"}
            dataclasses.replace(candidate, **inner).validate(Shape(n, m, shape.d))  # type: ignore[arg-type]

    def memory(self, shape: Shape) -> int:
        return sum(candidate.memory(shape) for candidate in self.candidates)

    def _fit(self, key: Array, x: Array, y: Array) -> tuple[Any, Array]:
        inner = split_pair(x, y, _INNER_FRACTION)
        accuracies, classifiers = [], []
        for candidate, own_key in zip(self.candidates, subkeys(key, len(self.candidates)), strict=True):
            trial, trial_ok = candidate._fit(own_key, inner.x_train, inner.y_train)
            calls = candidate._log_odds(trial, jnp.concatenate([inner.x_test, inner.y_test])) > 0
            wrong, right = (part.mean(dtype=jnp.float32) for part in jnp.split(calls, [len(inner.x_test)]))
            classifier, ok = candidate._fit(own_key, x, y)
            classifiers.append(classifier)
            accuracies.append(jnp.where(trial_ok & ok, (1 - wrong + right) / 2, jnp.nan))
        scores = jnp.stack(accuracies)
        return (classifiers, scores), ~jnp.isnan(scores).all()

    def _describe(self, classifier: Any, x: Array, y: Array) -> dict[str, Array]:
        return {"selected": jnp.nanargmax(classifier[1]), "validation_accuracy": classifier[1]}

    def _log_odds(self, classifier: Any, rows: Array) -> Array:
        classifiers, scores = classifier
        each = [functools.partial(c._log_odds, fit) for c, fit in zip(self.candidates, classifiers, strict=True)]
        return lax.switch(jnp.nanargmax(scores), each, rows)
