"""The classifier test with a neural network, and the minibatches that it trains on."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
from jax import Array

from c2st_jax.core import sizes
from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import NON_NEGATIVE, NONE, POSITIVE, Rule, at_least, pytree, static, traced
from c2st_jax.core.limits import MOST_LAYERS, MOST_ROWS, MOST_STEPS, MOST_UNITS, check_limit
from c2st_jax.core.loops import block_rows, map_blocks
from c2st_jax.core.method import Fit
from c2st_jax.core.primitives import at, map_together
from c2st_jax.core.runners import nn, training_loop, xp
from c2st_jax.core.sizes import Count, as_float, ceil_div, indices, least, mean_of, most, quotient, remainder
from c2st_jax.kit.classifier import ClassifierTest
from c2st_jax.numerics.training import Network, discriminative_feature, is_module, minimise, relu_network

_WIDTH = at_least(1, MOST_UNITS)
_WIDTHS = Rule(lambda v: isinstance(v, tuple | list) and all(map(_WIDTH.accepts, v)), "a tuple of them")
_MODULE = Rule(is_module, "a Flax module (an instance)")
_SCORING_ROWS = 8192
# Training has diverged if a weight passes this, or if the loss on the first few batches has doubled.
_DIVERGED_WEIGHT = 1e4
_CHECKED_BATCHES = 32
# Small samples get small batches, so that an epoch still has enough steps. Large ones get large batches, so that
# the default epochs take under 20,000.
_SMALLEST_BATCH = 4
_USUAL_BATCH = 64
_FEWEST_STEPS_AN_EPOCH = 16
_MOST_STEPS_AN_EPOCH = 192

Weights = Any  # This is a pytree of arrays, whose form only the network knows.


class Minibatches(NamedTuple):
    columns: Array  # (batches, d, rows)
    signs: Array  # (rows,): -1 for x and 1 for y
    weights: Array  # (rows,): these balance the classes
    used: Count  # how many of the first batches hold rows


@pytree
class NeuralC2ST(ClassifierTest[Weights]):
    """The classifier two-sample test with a neural network: `c2st_nn`, and `c2st_score`.

    A ReLU network learns to tell x from y on the training rows. The statistic is its balanced accuracy on the other
    rows, (share of x right + share of y right) / 2.

    Attributes:
        hidden: the width of the one hidden layer, or a tuple of widths.
        epochs: passes over the training rows.
        batch_size: rows in a step. None takes 1/16 of the training rows, from 4 to 64, and more on large samples.
        learning_rate: Adam's, which falls to zero over the last third of the steps.
        weight_decay: decoupled from the gradient, as in AdamW.
        module: a Flax module, Linen or NNX, to use in place of the network. It gives one or two logits a row,
            from that row alone, so dropout and batch statistics must be off.
        statistic: "accuracy" is the balanced accuracy on the held-out rows. "score" is their mean P(y) in y less
            that in x, and is more powerful.
        null: "exact" is the hypergeometric law for an accuracy, or McNemar's test for pairs. It permutes for a score,
            and for groups, strata and several samples. The others are "permutation", the paper's "gaussian" and, for an
            accuracy, "binomial". The last two need equal sizes.
        train_fraction: the share of each sample that trains. The rest is tested.
        standardize: whether each feature is scaled on its own. False keeps their relative scales.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> cj.two_sample_test(x, y + 2, cj.methods.NeuralC2ST(learning_rate=0.01), rng=0).accuracy > 0.85
        True

    References:
        Lopez-Paz and Oquab, Revisiting Classifier Two-Sample Tests, 2017.
    """

    title = "C2ST-NN"
    trains = True

    hidden: int | tuple[int, ...] = static(default=20, rule=_WIDTH | _WIDTHS)
    epochs: int = static(default=100, rule=at_least(1, MOST_STEPS))
    batch_size: int | None = static(default=None, rule=at_least(1, MOST_ROWS) | NONE)
    learning_rate: float = traced(default=0.004, rule=POSITIVE)
    weight_decay: float = traced(default=0.0, rule=NON_NEGATIVE)
    module: Callable[..., Array] | None = static(default=None, rule=_MODULE | NONE)

    @property
    def _widths(self) -> tuple[int, ...]:
        return tuple(self.hidden) if isinstance(self.hidden, tuple | list) else (self.hidden,)

    def _network(self) -> Network[Weights]:
        if self.module is None:
            return relu_network(self._widths)
        from c2st_jax.numerics.flax_modules import wrap  # Only those who have a module need Flax.

        return wrap(self.module)

    def _batch_rows(self, training_rows: Count) -> Count:
        if self.batch_size:
            return least(self.batch_size, training_rows)
        usual = least(most(quotient(training_rows, _FEWEST_STEPS_AN_EPOCH), _SMALLEST_BATCH), _USUAL_BATCH)
        return least(most(usual, ceil_div(training_rows, _MOST_STEPS_AN_EPOCH)), training_rows)

    def _slots(self, training_rows: Count) -> Count:
        """Return the most rows that a batch may have once each class is rounded up. It never falls as rows grow."""
        return max(self.batch_size, 2) if self.batch_size else sizes.round_up(self._batch_rows(training_rows), 8)

    def _weight_count(self, d: int) -> int:
        return sum(a * b for a, b in itertools.pairwise((d, *self._widths, 1)))

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_limit("hidden", len(self._widths), "layers", MOST_LAYERS, "Use fewer.")
        training = sizes.train_rows(shape.n + shape.m, self.train_fraction)
        steps = self.epochs * ceil_div(training, int(self._batch_rows(training)))
        check_limit("This training", steps, "steps", MOST_STEPS, "Lower epochs, or raise batch_size.")

    def memory(self, shape: Shape) -> int:
        activations = min(shape.n + shape.m, 2 * _SCORING_ROWS) * sum(self._widths)
        return super().memory(shape) + 4 * (8 * self._weight_count(shape.d) + 2 * activations)

    def cpu_width(self, shape: Shape) -> int:
        batch = int(self._batch_rows(sizes.train_rows(shape.n + shape.m, self.train_fraction)))
        floats_a_step = 4 * self._weight_count(shape.d) + batch * (3 * sum(self._widths) + shape.d)
        return 1 if self.module is not None else max(2**17 // floats_a_step, 1)

    def for_witness(self, shape: Shape) -> Self:
        # An overfitted network tests well enough, but its most confident rows are noise. The decay is a heuristic.
        decay = self.weight_decay or 250 / (shape.n + shape.m)
        return dataclasses.replace(super().for_witness(shape), weight_decay=decay)

    def log_odds(self, classifier: Weights, rows: Array, count: Count) -> Array:
        size = block_rows(len(rows), cpu=_SCORING_ROWS, accelerator=_SCORING_ROWS)
        return map_blocks(lambda block: self._network().logits(classifier, block.T), rows, size, count)

    def train(self, key: Array, batch: Batch) -> Fit[Weights]:
        network = self._network()
        batches = self._minibatches(batch)
        loss = functools.partial(self._loss, batches)
        # Each unit starts with its kink on one of these evenly spaced rows.
        anchors = max((*self._widths, 2))
        spaced = as_float(indices(anchors)) * (as_float(batch.total) / anchors)
        start = network.init(key, at(batch.rows, xp.minimum((spaced + 1e-3).astype(xp.int32), batch.total - 1)).T)
        params = self._descend(start, batches, self.epochs * batches.used)
        # Adam's steps are bounded, so a diverged network is often finite, but huge or worse than a coin.
        steps = indices(min(len(batches.columns), _CHECKED_BATCHES))
        final = mean_of(map_together(functools.partial(loss, params), steps), least(batches.used, len(steps)))
        untrained = math.log(2) if self.module is None else xp.maximum(loss(start, steps[0]), math.log(2))
        largest = xp.stack([xp.abs(leaf).max() for leaf in jax.tree.leaves(params)]).max()
        converged = (final < 2 * untrained) & (largest < _DIVERGED_WEIGHT)
        details = {}
        if self.module is None and self._widths:
            details["discriminative_feature"] = discriminative_feature(params, batch.leading(2 * _SCORING_ROWS))
        return Fit(params, converged, details)

    def _loss(self, batches: Minibatches, params: Weights, step: Array) -> Array:
        logits = self._network().logits(params, at(batches.columns, remainder(step, batches.used)))
        return -nn.log_sigmoid(batches.signs * logits) @ batches.weights

    @training_loop("epochs", "batch_size", "statistic", "null", "permutations", "train_fraction", "standardize")
    def _descend(self, start: Weights, batches: Minibatches, steps: Count) -> Weights:
        return minimise(functools.partial(self._loss, batches), start, steps, self.learning_rate, self.weight_decay)

    def _minibatches(self, batch: Batch) -> Minibatches:
        # Every batch has both classes, and the first few rows of a class fill up the last one. The rows are already
        # shuffled, and shuffling again each epoch would cost more than the training.
        n, m = batch.counts
        slots = self._slots(batch.total)
        count = ceil_div(batch.total, self._batch_rows(batch.total))
        count = sizes.either(ceil_div(n, count) + ceil_div(m, count) > slots, ceil_div(batch.total, slots - 1), count)
        x_rows, y_rows = ceil_div(n, count), ceil_div(m, count)
        most_slots = int(self._slots(batch.capacity))
        most_batches = ceil_div(batch.capacity, most_slots - 1)
        if not self.batch_size:  # These bounds are the fewest and the most steps of an epoch, with room for rounding.
            most_batches = min(max(ceil_div(batch.capacity, _USUAL_BATCH - 1), 21), 200)
        slot, number = indices(min(most_slots, batch.capacity)), indices(most_batches)[:, None]
        is_x = slot < x_rows
        in_x, in_y = number * x_rows + slot[None], number * y_rows + slot[None] - x_rows
        columns = at(batch.rows, xp.where(is_x[None], remainder(in_x, n), n + remainder(in_y, m))).swapaxes(1, 2)
        weights = xp.where(slot < x_rows + y_rows, 0.5 / xp.where(is_x, as_float(x_rows), as_float(y_rows)), 0)
        return Minibatches(columns, xp.where(is_x, xp.float32(-1), xp.float32(1)), weights, count)
