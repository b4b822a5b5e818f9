"""C2ST-NN."""

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core import Rule, Shape, pytree, static, traced
from c2st_jax.core.loops import ceil_div, map_blocks
from c2st_jax.core.rules import NON_NEGATIVE, NONE, POSITIVE, at_least
from c2st_jax.methods.classifier.base import ClassifierTest
from c2st_jax.numerics.fitting import minimise
from c2st_jax.numerics.shuffles import train_rows

if TYPE_CHECKING:
    from c2st_jax.nets.classifier import Network

_WIDTHS = Rule(lambda v: isinstance(v, tuple | list) and all(map(at_least(1).accepts, v)), "a tuple of them")
_SCORING_ROWS = 8192
_DIVERGED_WEIGHT = 1e4


@pytree
class NeuralC2ST(ClassifierTest):
    """The classifier two-sample test with a neural network (Lopez-Paz and Oquab, 2017).

    A ReLU network learns to tell x from y on the training rows. The statistic is its balanced accuracy on
    the other rows or, with `statistic="score"`, the mean of P(y) over rows of y less its mean over rows of x.
    `module` replaces the network with a Flax module that gives one or two logits a row.

    >>> NeuralC2ST(hidden=(64, 64), epochs=50, statistic="score").hidden
    (64, 64)
    """

    title = "C2ST-NN"

    hidden: int | tuple[int, ...] = static(default=20, rule=at_least(1) | _WIDTHS)
    epochs: int = static(default=100, rule=at_least(1))
    batch_size: int | None = static(default=None, rule=at_least(1) | NONE)
    learning_rate: float = traced(default=0.004, rule=POSITIVE)
    weight_decay: float = traced(default=0.0, rule=NON_NEGATIVE)
    module: Any = static(default=None)

    @property
    def _widths(self) -> tuple[int, ...]:
        return tuple(self.hidden) if isinstance(self.hidden, tuple | list) else (self.hidden,)

    def _network(self) -> "Network":
        from c2st_jax.nets import classifier  # Flax is slow to import

        return classifier.relu_network(self._widths) if self.module is None else classifier.wrap(self.module)

    def _batch(self, training_rows: int) -> int:
        """Small samples get small batches, so that an epoch still has enough steps."""
        return min(self.batch_size or min(64, max(training_rows // 16, 4)), training_rows)

    def _weights(self, d: int) -> int:
        sizes = (d, *self._widths, 1)
        return sum(a * b for a, b in itertools.pairwise(sizes))

    def memory(self, shape: Shape) -> int:
        activations = min(shape.n + shape.m, _SCORING_ROWS) * sum(self._widths)
        return super().memory(shape) + 4 * (8 * self._weights(shape.d) + 2 * activations)

    def cpu_width(self, shape: Shape) -> int:
        batch = self._batch(train_rows(shape.n + shape.m, self.train_fraction))
        floats_a_step = 4 * self._weights(shape.d) + batch * (3 * sum(self._widths) + shape.d)
        return 1 if self.module is not None else max(2**17 // floats_a_step, 1)

    def for_witness(self, shape: Shape) -> Self:
        # An overfitted network tests well enough, but its most confident rows are noise.
        decay = self.weight_decay or 250 / (shape.n + shape.m)
        return dataclasses.replace(super().for_witness(shape), weight_decay=decay)

    def _log_odds(self, classifier: Any, rows: Array) -> Array:
        return map_blocks(lambda block: self._network().logits(classifier, block.T), rows, _SCORING_ROWS)

    def _describe(self, classifier: Any, x: Array, y: Array) -> dict[str, Array]:
        if self.module is not None or not self._widths:
            return {}
        from c2st_jax.nets.classifier import discriminative_feature

        columns = (rows[:_SCORING_ROWS].T for rows in (x, y))
        return {"discriminative_feature": discriminative_feature(classifier, *columns)}

    def _fit(self, key: Array, x: Array, y: Array) -> tuple[Any, Array]:
        network = self._network()
        batches, signs, weights = _stratified_batches(x, y, self._batch(len(x) + len(y)))

        def loss(params: Any, step: Array) -> Array:
            return _logistic_loss(signs * network.logits(params, batches[step % len(batches)])) @ weights

        start = network.init(key, jnp.concatenate([x, y]).T)
        params = minimise(loss, start, self.epochs * len(batches), self.learning_rate, self.weight_decay)
        # Adam's steps are bounded, so a diverged network is often finite, but huge or worse than a coin.
        steps = jnp.arange(min(len(batches), 32))
        final = jax.vmap(loss, (None, 0))(params, steps).mean()
        untrained = math.log(2) if self.module is None else jnp.maximum(loss(start, steps[0]), math.log(2))
        largest = jnp.stack([jnp.abs(leaf).max() for leaf in jax.tree.leaves(params)]).max()
        return params, (final < 2 * untrained) & (largest < _DIVERGED_WEIGHT)


def _logistic_loss(margins: Array) -> Array:
    return -jax.nn.log_sigmoid(margins)


def _stratified_batches(x: Array, y: Array, batch_size: int) -> tuple[Array, np.ndarray, np.ndarray]:
    """(batches, d, rows) with both classes in each, their signs, and weights that make the classes equal.

    The rows are already shuffled, and shuffling again each epoch would cost more than the training.
    The first few rows fill up the last batch.
    """
    count = ceil_div(len(x) + len(y), batch_size)
    sizes = [ceil_div(len(rows), count) for rows in (x, y)]
    parts = [
        rows[jnp.arange(count * size) % len(rows)].reshape(count, size, -1)
        for rows, size in zip((x, y), sizes, strict=True)
    ]
    signs = np.repeat(np.array([-1, 1], np.float32), sizes)
    return jnp.concatenate(parts, axis=1).swapaxes(1, 2), signs, np.repeat(0.5 / np.array(sizes, np.float32), sizes)
