"""A classifier test that chooses its classifier within the training rows."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core import Batch, Count, Fit, Rule, Shape, pytree, static
from c2st_jax.core.sizes import train_rows
from c2st_jax.core.words import subkeys
from c2st_jax.methods.base import check_split
from c2st_jax.methods.classifier.base import ClassifierTest
from c2st_jax.methods.classifier.knn import KnnC2ST
from c2st_jax.methods.classifier.neural import NeuralC2ST

_INNER_FRACTION = 2 / 3
_CANDIDATES = Rule(
    lambda v: isinstance(v, tuple | list) and len(v) > 0 and all(isinstance(c, ClassifierTest) for c in v),
    "a list of NeuralC2ST, KnnC2ST and TreeC2ST objects (choose among scikit-learn estimators with GridSearchCV)",
)


class Choice(NamedTuple):
    """Each candidate's own kind of classifier, and the number of the winner."""

    classifiers: list[Any]
    selected: Array


@pytree
class SelectedC2ST(ClassifierTest[Choice]):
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

    def train(self, key: Array, batch: Batch) -> Fit[Choice]:
        training, rest = dataclasses.replace(batch, group=1).split(_INNER_FRACTION)
        accuracies, classifiers = [], []
        for candidate, own_key in zip(self.candidates, subkeys(key, len(self.candidates)), strict=True):
            trial, final = candidate.train(own_key, training), candidate.train(own_key, batch)
            wrong, right = rest.means((candidate.log_odds(trial.model, rest.rows, rest.total) > 0).astype(jnp.float32))
            classifiers.append(final.model)
            accuracies.append(jnp.where(trial.ok & final.ok, (1 - wrong + right) / 2, jnp.nan))
        scores = jnp.stack(accuracies)
        details = {"selected": jnp.nanargmax(scores), "validation_accuracy": scores}
        return Fit(Choice(classifiers, details["selected"]), ~jnp.isnan(scores).all(), details)

    def log_odds(self, classifier: Choice, rows: Array, count: Count) -> Array:
        pairs = zip(self.candidates, classifier.classifiers, strict=True)
        return lax.switch(classifier.selected, [functools.partial(c.log_odds, fit, rows, count) for c, fit in pairs])
