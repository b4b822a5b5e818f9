"""The classifier test with a neural network, and the minibatches that it trains on."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
from jax import Array

from c2st_jax.core import sizes
from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import FRACTION, NON_NEGATIVE, NONE, POSITIVE, Rule, at_least, pytree, static, traced
from c2st_jax.core.limits import MOST_LAYERS, MOST_ROWS, MOST_STEPS, MOST_UNITS, check_limit
from c2st_jax.core.loops import block_rows, map_blocks
from c2st_jax.core.method import Details, Fit, PyTree
from c2st_jax.core.padded import Padded, Size, room_of, value_of
from c2st_jax.core.primitives import at, map_together
from c2st_jax.core.runners import lax, nn, training_loop, xp
from c2st_jax.core.sizes import Count, as_float, ceil_div, indices, least, mean_of, most, quotient, remainder
from c2st_jax.kit.base import feature_room
from c2st_jax.kit.classifier import ClassifierTest
from c2st_jax.kit.modules import MODULE, ROW_SHAPE, check_row_shape, module_fields, with_module_fields, with_row_shape
from c2st_jax.numerics.networks import (
    MOST_FOLDED_INPUTS,
    Network,
    Variables,
    anchor_count,
    as_first_inputs,
    discriminative_feature,
    relu_network,
)
from c2st_jax.numerics.training import EarlyStopping, falling_rate, is_optimiser, minimise, train_by_epochs

if TYPE_CHECKING:
    import optax

_WIDTH = at_least(1, MOST_UNITS)
_WIDTHS = Rule(lambda v: isinstance(v, tuple | list) and all(map(_WIDTH.accepts, v)), "a tuple of them")
_OPTIMISER = Rule(
    lambda v: is_optimiser(v) or callable(v), "an Optax optimiser, or a function from a learning rate to one"
)
# So many rows are scored at once. A module's activations may be far larger than its rows.
_SCORING_ROWS = 8192
_MODULE_SCORING_ROWS = 128
_WIDTH_ROOMS = (20, 32, 64, 128, 256)
_FEATURE_ROOMS = (1, 2, 3, 4, 10, 32, 64, 100)
_BATCH_ROOMS = (2, 4, 8, 16, 32, 64, 128, 256)
# Training has diverged if a weight passes this, or if the loss on the first few batches has doubled.
_DIVERGED_WEIGHT = 1e4
_CHECKED_BATCHES = 32
# Small samples get small batches, so that an epoch still has enough steps. Large ones get large batches, so that
# the default epochs take under 20,000.
_SMALLEST_BATCH = 4
_USUAL_BATCH = 64
_FEWEST_STEPS_AN_EPOCH = 16
_MOST_STEPS_AN_EPOCH = 192
# Batch statistics need enough rows, and would change with a batch's padding. So such a module's batches have a size
# of their own, and none.
_NORMALISED_BATCH = 32
_MOST_NORMALISED_STEPS = 256


class Minibatches(NamedTuple):
    """Few features are laid out once, as columns for each batch. Many stay in their rows, to be picked at each step."""

    values: Array  # (batches, d, rows), or the (capacity, d) rows
    places: Array  # (batches, rows)
    signs: Array  # (rows,): -1 for x and 1 for y
    weights: Array  # (rows,): these balance the classes
    used: Count  # how many of the first batches hold rows

    def of_step(self, step: Array) -> Array:
        """Return the (d, rows) columns of a step."""
        number = remainder(step, self.used)
        return at(self.values, number) if self.values.ndim == 3 else at(self.values, at(self.places, number)).T

    def loss(self, logits: Array) -> Array:
        return -nn.log_sigmoid(self.signs * logits) @ self.weights

    def surrogate_loss(self, logits: Array) -> Array:
        """Return a value with the gradient of the loss, which needs no logarithm."""
        return -(logits * lax.stop_gradient(self.signs * self.weights * nn.sigmoid(-self.signs * logits))).sum()


@pytree
class NeuralC2ST(ClassifierTest[Variables]):
    """The classifier two-sample test with a neural network: `c2st_nn`, and `c2st_score`.

    A ReLU network learns to tell x from y on the training rows. The statistic is its balanced accuracy on the other
    rows, (share of x right + share of y right) / 2.

    Attributes:
        hidden: the width of the one hidden layer, or a tuple of widths.
        epochs: passes over the training rows.
        batch_size: rows in a step. None takes 1/16 of the training rows, from 4 to 64, and more on large samples.
        learning_rate: Adam's, which falls to zero over the last third of the steps.
        weight_decay: decoupled from the gradient, as in AdamW.
        module: a Flax module, Linen or NNX, to use in place of the network. It gives one or two logits a row, and may
            have dropout and batch statistics. The fields of a Linen module can be set and swept like these.
        optimizer: any Optax optimiser, in place of Adam. Or a function such as `optax.sgd`, which is given the
            falling `learning_rate`.
        patience: stop once the loss on a part of the training rows has not fallen for so many epochs, and keep the
            network of the best epoch, which is `details["epochs"]`.
        validation_fraction: that part's share of the training rows.
        row_shape: the shape in which the module takes each row. Arrays of images bring their own.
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
    module: Callable[..., Array] | None = static(default=None, rule=MODULE | NONE)
    optimizer: "optax.GradientTransformation | Callable[..., optax.GradientTransformation] | None" = static(
        default=None, rule=_OPTIMISER | NONE, kw_only=True
    )
    patience: int | None = static(default=None, rule=at_least(1, MOST_STEPS) | NONE, kw_only=True)
    validation_fraction: float = static(default=0.2, rule=FRACTION, kw_only=True)
    row_shape: tuple[int, ...] | None = static(default=None, rule=ROW_SHAPE | NONE, kw_only=True)

    inner_fields = property(module_fields)
    with_inner_fields = with_module_fields
    for_row_shape = with_row_shape

    @property
    def revision(self) -> int:  # type: ignore[override]
        return 1 if self.module is None else 2

    @property
    def _widths(self) -> tuple[int, ...]:
        return tuple(self.hidden) if isinstance(self.hidden, tuple | list) else (self.hidden,)

    def _network(self, features: Size = 0) -> Network[Variables]:
        if self.module is None:
            return relu_network(self._widths, features)
        from c2st_jax.numerics.flax_modules import wrap  # Only those who have a module need Flax.

        return wrap(self.module, self.row_shape and tuple(self.row_shape))

    def _batch_rows(self, training_rows: Count) -> Count:
        if self.batch_size:
            return least(value_of(self.batch_size), training_rows)
        usual = least(most(quotient(training_rows, _FEWEST_STEPS_AN_EPOCH), _SMALLEST_BATCH), _USUAL_BATCH)
        return least(most(usual, ceil_div(training_rows, _MOST_STEPS_AN_EPOCH)), training_rows)

    def _slots(self, training_rows: Count) -> Count:
        """Return the most rows that a batch may have once each class is rounded up. It never falls as rows grow."""
        if self.batch_size:
            return most(value_of(self.batch_size), 2)
        return sizes.round_up(self._batch_rows(training_rows), 8)

    def _weight_count(self, d: int) -> int:
        return sum(a * b for a, b in itertools.pairwise((d, *self._widths, 1)))

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_limit("hidden", len(self._widths), "layers", MOST_LAYERS, "Use fewer.")
        training = sizes.train_rows(shape.n + shape.m, self.train_fraction)
        steps = self.epochs * ceil_div(training, int(self._batch_rows(training)))
        check_limit("This training", steps, "steps", MOST_STEPS, "Lower epochs, or raise batch_size.")
        check_row_shape(self, shape)
        if self.patience:
            self._check_validation_rows(shape)
        if self.optimizer is not None:
            for name in ("weight_decay", "learning_rate") if is_optimiser(self.optimizer) else ("weight_decay",):
                value = getattr(self, name)
                if not isinstance(value, Array) and value != getattr(type(self), name):
                    raise ValueError(
                        f"{name} has no effect on this optimizer. Set it there, or to sweep learning_rate give a "
                        "function of the rate, such as optimizer=optax.adamw."
                    )

    def _check_validation_rows(self, shape: Shape) -> None:
        units = sizes.train_rows(min(shape.design.sizes(shape.n, shape.m)) // shape.group, self.train_fraction)
        if not 0 < sizes.train_rows(units, 1 - self.validation_fraction) < units:
            raise ValueError(
                f"validation_fraction={self.validation_fraction} cannot cut in two the {units} "
                f"{shape.design.unit_noun(shape.group > 1)} of a sample that train. Give more data, or no patience."
            )

    def memory(self, shape: Shape) -> int:
        activations = min(shape.n + shape.m, 2 * _SCORING_ROWS) * sum(self._widths)
        return super().memory(shape) + 4 * (8 * self._weight_count(shape.d) + 2 * activations)

    def cpu_width(self, shape: Shape) -> int:
        batch = int(self._batch_rows(sizes.train_rows(shape.n + shape.m, self.train_fraction)))
        floats_a_step = 4 * self._weight_count(shape.d) + batch * (3 * sum(self._widths) + shape.d)
        return 1 if self.module is not None else max(2**17 // floats_a_step, 1)

    def for_witness(self, shape: Shape) -> Self:
        # An overfitted network tests well enough, but its most confident rows are noise. The decay is a heuristic.
        decay = self.weight_decay or (250 / (shape.n + shape.m) if self.optimizer is None else 0.0)
        return dataclasses.replace(super().for_witness(shape), weight_decay=decay)

    def padded_fields(self, shape: Shape, capacity: int) -> dict[str, object]:
        fields = super().padded_fields(shape, capacity) | {"epochs": Padded.turns(self.epochs)}
        if self.patience:
            fields["patience"] = Padded.turns(self.patience)
        if self.module is None:
            fields["hidden"] = tuple(Padded.within(width, _WIDTH_ROOMS) for width in self._widths)
            fields["batch_size"] = self.batch_size and Padded.within(self.batch_size, _BATCH_ROOMS)
        return fields

    def feature_room(self, d: int) -> int:
        return feature_room(d, _FEATURE_ROOMS) if self.module is None else d

    def trimmed(self, details: Details, d: int) -> Details:
        return {name: values[:, :d] if name == "discriminative_feature" else values for name, values in details.items()}

    def log_odds(self, classifier: Variables, rows: Array, count: Count) -> Array:
        most_rows = _SCORING_ROWS if self.module is None else _MODULE_SCORING_ROWS
        size, network = block_rows(len(rows), cpu=most_rows, accelerator=most_rows), self._network()
        return map_blocks(lambda block: network.logits(classifier, block.T), rows, size, count)

    def train(self, key: Array, batch: Batch) -> Fit[Variables]:
        network = self._network(batch.features)
        batch, validation = batch.split(1 - self.validation_fraction) if self.patience else (batch, None)
        # Each unit starts with its kink on one of these evenly spaced rows.
        anchors = anchor_count(self._widths)
        spaced = as_float(indices(anchors.room)) * (as_float(batch.total) / as_float(anchors.value))
        start = network.init(key, at(batch.rows, xp.minimum((spaced + 1e-3).astype(xp.int32), batch.total - 1)).T)
        batch_size = self.batch_size
        if not batch_size and self.module is not None and jax.tree.leaves(start.state):
            batch_size = max(_NORMALISED_BATCH, batch.capacity // _MOST_NORMALISED_STEPS)
        batches = dataclasses.replace(self, batch_size=batch_size)._minibatches(batch)
        trained, epochs = self._descend(key, start, batches, value_of(self.epochs), validation)

        def loss(variables: Variables, step: Array) -> Array:
            return batches.loss(network.logits(variables, batches.of_step(step)))

        # Adam's steps are bounded, so a diverged network is often finite, but huge or worse than a coin.
        steps = indices(min(len(batches.places), _CHECKED_BATCHES))
        final = mean_of(map_together(functools.partial(loss, trained), steps), least(batches.used, len(steps)))
        untrained = math.log(2) if self.module is None else xp.maximum(loss(start, steps[0]), math.log(2))
        largest = xp.stack([xp.abs(leaf).max() for leaf in jax.tree.leaves(trained.params)]).max()
        converged = (final < 2 * untrained) & (largest < _DIVERGED_WEIGHT) & (epochs > 0)
        details = {"epochs": epochs} if self.patience else {}
        if self.module is None and self._widths:
            leading = batch.leading(2 * _SCORING_ROWS)
            details["discriminative_feature"] = discriminative_feature(trained, leading, self._widths[0])
        return Fit(trained, converged, details)

    @training_loop(
        "hidden", "epochs", "batch_size", "statistic", "null", "permutations", "train_fraction", "standardize"
    )
    def _descend(
        self, key: Array, start: Variables, batches: Minibatches, epochs: Count, validation: Batch | None
    ) -> tuple[Variables, Count]:
        """Return the trained network, and the epochs behind it."""
        network, steps = self._network(), epochs * batches.used

        def loss(variables: Variables, step: Array) -> tuple[Array, PyTree]:
            if network.in_training is None:
                return batches.loss(network.logits(variables, batches.of_step(step))), variables.state
            logits, state = network.in_training(variables, batches.of_step(step), jax.random.fold_in(key, step))
            return batches.loss(logits), state

        if self.module is None and self.optimizer is None and validation is None:
            return self._descend_plainly(start, batches, steps), epochs

        def with_mean_statistics(variables: Variables) -> Variables:
            """A running average is slow to forget its start, so the mean is taken afresh (Wu and Johnson, 2021)."""
            if self.module is None or not jax.tree.leaves(variables.state):
                return variables
            count = least(batches.used, _CHECKED_BATCHES)
            states = lax.map(lambda step: loss(variables, step)[1], indices(min(len(batches.places), _CHECKED_BATCHES)))
            means = jax.tree.map(
                lambda a: mean_of(a, count).astype(a.dtype) if xp.issubdtype(a.dtype, xp.floating) else a[0], states
            )
            return variables._replace(state=means)

        stopping = None
        if validation is not None and self.patience:
            stopping = EarlyStopping(value_of(self.patience), functools.partial(self._validation_loss, validation))
        return train_by_epochs(
            loss, start, self._optimiser(steps), epochs, batches.used, with_mean_statistics, stopping
        )

    def _descend_plainly(self, start: Variables, batches: Minibatches, steps: Count) -> Variables:
        """Train our own network with Adam, in steps that are kept as short as they can be."""
        network = self._network()
        if batches.values.ndim == 3 and start.params.hidden:
            batches = batches._replace(values=as_first_inputs(start, batches.values))

        def loss(params: PyTree, step: Array) -> Array:
            return batches.surrogate_loss(network.logits(start._replace(params=params), batches.of_step(step)))

        return start._replace(params=minimise(loss, start.params, steps, self.learning_rate, self.weight_decay))

    def _validation_loss(self, validation: Batch, variables: Variables) -> Array:
        logits = self.log_odds(variables, validation.rows, validation.total)
        return -validation.means(nn.log_sigmoid(xp.where(validation.is_x, -logits, logits))).mean()

    def _optimiser(self, steps: Count) -> "optax.GradientTransformation":
        import optax

        rate = falling_rate(self.learning_rate, steps)
        if self.optimizer is None:
            return optax.adamw(rate, weight_decay=self.weight_decay)
        optimiser = self.optimizer(rate) if callable(self.optimizer) else self.optimizer
        if not is_optimiser(optimiser):
            raise TypeError(f"optimizer must return an Optax optimiser when given a learning rate; got {optimiser!r}.")
        return optimiser

    def _minibatches(self, batch: Batch) -> Minibatches:
        # Every batch has both classes, and the first few rows of a class fill up the last one. The rows are already
        # shuffled, and shuffling again each epoch would cost more than the training.
        n, m = batch.counts
        slots = self._slots(batch.total)
        count = ceil_div(batch.total, self._batch_rows(batch.total))
        count = sizes.either(ceil_div(n, count) + ceil_div(m, count) > slots, ceil_div(batch.total, slots - 1), count)
        x_rows, y_rows = ceil_div(n, count), ceil_div(m, count)
        if self.batch_size:  # A size is above half of its room, and the smallest size takes the most batches.
            most_slots = max(room_of(self.batch_size), 2)
            fewest_slots = most_slots // 2 + 1 if isinstance(self.batch_size, Padded) else most_slots
            most_batches = ceil_div(batch.capacity, fewest_slots - 1)
        else:  # These bounds are the fewest and the most steps of an epoch, with room for rounding.
            most_slots = int(self._slots(batch.capacity))
            most_batches = min(max(ceil_div(batch.capacity, _USUAL_BATCH - 1), 21), 200)
        slot, number = indices(min(most_slots, batch.capacity)), indices(most_batches)[:, None]
        is_x = slot < x_rows
        in_x, in_y = number * x_rows + slot[None], number * y_rows + slot[None] - x_rows
        places = xp.where(is_x[None], remainder(in_x, n), n + remainder(in_y, m))
        values = at(batch.rows, places).swapaxes(1, 2) if batch.d <= MOST_FOLDED_INPUTS else batch.rows
        weights = xp.where(slot < x_rows + y_rows, 0.5 / xp.where(is_x, as_float(x_rows), as_float(y_rows)), 0)
        return Minibatches(values, places, xp.where(is_x, xp.float32(-1), xp.float32(1)), weights, count)
