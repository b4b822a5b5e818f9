"""The device's part in sizing a difference: classifiers that learn from the first rows and score them all."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from c2st_jax.core import AbstractMethod, Batch, Outcome, Shape, pytree, static
from c2st_jax.core.sizes import as_float
from c2st_jax.core.units import Invariance
from c2st_jax.core.words import subkeys
from c2st_jax.methods import Fused, NeuralC2ST, TreeC2ST
from c2st_jax.methods.classifier.base import ClassifierTest

TRAIN_FRACTION = 0.35
FEWEST_ROWS = 10
LEARNERS: dict[str, ClassifierTest] = {
    "linear": NeuralC2ST(hidden=(), epochs=30),
    "network": NeuralC2ST(),
    "trees": TreeC2ST(regularization=25.0),
}


@pytree
class Scorers(AbstractMethod):
    """The detail "scores" is (capacity, learners). Each sample must already be in random order.

    With `beside`, the outcome is that test's, so that one program serves both. Otherwise it is void.
    """

    title = "total_variation"
    min_rows = FEWEST_ROWS

    beside: Fused | None = static(default=None)

    @property
    def invariance(self) -> Invariance:
        return "affine"

    def memory(self, shape: Shape) -> int:
        return sum(method.memory(shape) for method in (*LEARNERS.values(), self.beside) if method is not None)

    def test(self, key: Array, batch: Batch) -> Outcome:
        (test_key, *keys), (training, _) = subkeys(key, 1 + len(LEARNERS)), batch.split(TRAIN_FRACTION)
        scores = []
        for learner, own_key in zip(LEARNERS.values(), keys, strict=True):
            if isinstance(learner, NeuralC2ST):
                learner = dataclasses.replace(learner, weight_decay=100 / as_float(training.total))  # type: ignore[arg-type]
            model, fitted, _ = learner.fit(own_key, training)
            # A learner that failed tells nothing apart, which leaves the bound true.
            scores.append(jnp.where(fitted, jnp.nan_to_num(learner.score(model, batch.rows, batch.total)), 0))
        void = Outcome(statistic=jnp.float32(0), log_pvalue=jnp.float32(0))
        outcome = void if self.beside is None else self.beside.test(test_key, batch)
        return dataclasses.replace(outcome, details={"scores": jnp.stack(scores, axis=1)})
