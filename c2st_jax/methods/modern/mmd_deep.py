"""MMD-D: an MMD whose kernel is a network's, trained on half of the rows for the power of the test."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
from jax import Array

from c2st_jax import kit
from c2st_jax.kit import Batch, Count, Outcome, Shape, Variables, matmul, xp

# A step takes at most this many rows of each sample, and the default network has at most this many units a layer.
_MOST_PAIRS = 512
_MOST_UNITS = 256


class _Preset(NamedTuple):
    """The authors' settings for one of their problems. What they draw at random is here at its mean."""

    hidden: int
    learning_rate: float
    feature_bandwidth: float
    row_bandwidth: float
    logit: float


class _Kernel(NamedTuple):
    """What is trained: the network's weights, the bandwidths of its features and of the rows, and the logit of e."""

    weights: kit.PyTree
    feature_bandwidth: Array
    row_bandwidth: Array
    logit: Array

    def between(self, features: Array, rows: Array) -> Array:
        """Return the kernel, from the squared distances between the features and between the rows."""
        share = 1 / (1 + xp.exp(-self.logit))
        deep = xp.exp(features * (-1 / self.feature_bandwidth**2))
        return ((1 - share) * deep + share) * xp.exp(rows * (-1 / self.row_bandwidth**2))


@kit.pytree
class DeepMMD(kit.DistanceMethod):
    """The MMD with a deep kernel, `mmd_deep`. With f a network, the kernel is

        k(a, b) = ((1 - e) exp(-|f(a) - f(b)|^2 / s0) + e) exp(-|a - b|^2 / s).

    Adam trains f, e, s0 and s on half of the rows, to maximise the MMD over its standard deviation. The statistic is
    the unbiased squared MMD of the other half.

    Attributes:
        preset: which of the authors' settings to start from. "blob" has 50 units, a rate of 5e-4, s = 0.15, s0 = 0.001
            and e = 1/2. "mixture" has 3 d units, up to 256, a rate of 5e-5, s = 2 d, s0 = 0.1 and e = 5e-11. None is
            "blob" for one or two features, and otherwise "mixture".
        module: a Flax module, Linen or NNX, that gives any number of features a row. None is four linear layers with
            softplus between them. The fields of a Linen module can be set and swept like these.
        hidden: the width of those four layers. None is the preset's.
        steps: Adam's steps. Each takes all the training rows, up to 512 of each sample.
        learning_rate: Adam's, which stays the same throughout. None is the preset's.
        unit: the length in the data's units that counts as 1. It is changed as far as is needed to start the root of s
            between a third of the 5% point of the distances and ten medians.
        row_shape: the shape in which the module takes each row. Arrays of images bring their own.
        train_fraction: the share of each sample that trains. The rest is tested.
        standardize: whether to scale each feature to unit variance first. None does so for a frame that needed
            encoding, and in `independence_test`.
        max_rows: the most pooled rows to accept, as the time is quadratic. None lifts the limit.
        permutations: how many times the labels are redrawn for a resampled p-value.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 2], size=(100, 2)).T
        >>> cj.two_sample_test(x, y, cj.methods.DeepMMD(), rng=0).pvalue
        0.001

    References:
        Liu, Xu, Lu, Zhang, Gretton and Sutherland, Learning Deep Kernels for Non-Parametric Two-Sample Tests, 2020.
    """

    title = "the deep MMD"
    schemes = ("independent", "groups", "pairs")
    trains = True
    compile_seconds = 5.0

    module: Callable[..., Array] | None = kit.static(default=None, rule=kit.MODULE | kit.NONE)
    hidden: int | None = kit.static(default=None, rule=kit.at_least(1, 10_000) | kit.NONE)
    steps: int = kit.static(default=1000, rule=kit.at_least(0, 10**7))
    learning_rate: float | None = kit.traced(default=None, rule=kit.POSITIVE | kit.NONE)
    unit: float = kit.traced(default=1.0, rule=kit.POSITIVE)
    preset: str | None = kit.static(default=None, rule=kit.one_of("blob", "mixture") | kit.NONE, kw_only=True)
    row_shape: tuple[int, ...] | None = kit.static(default=None, rule=kit.ROW_SHAPE | kit.NONE, kw_only=True)
    train_fraction: float = kit.static(default=0.5, rule=kit.FRACTION, kw_only=True)

    inner_fields = property(kit.module_fields)
    with_inner_fields = kit.with_module_fields
    for_row_shape = kit.with_row_shape

    def _preset(self, d: int) -> _Preset:
        if self.preset == "blob" or (self.preset is None and d <= 2):
            return _Preset(50, 5e-4, 0.001**0.5, 0.15**0.5, 0)
        return _Preset(min(3 * d, _MOST_UNITS), 5e-5, 0.1**0.5, (2 * d) ** 0.5, math.log(5e-11))

    def _widths(self, d: int) -> tuple[int, ...]:
        return (d, *[self.hidden or self._preset(d).hidden] * 4)

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        kit.check_split(shape, self.train_fraction, train=2, test=2)
        kit.check_row_shape(self, shape)

    def memory(self, shape: Shape) -> int:
        widths = self._widths(shape.d)
        weights = sum(a * b for a, b in itertools.pairwise(widths))
        return super().memory(shape) + 32 * weights + 32 * (shape.n + shape.m) * widths[-1] + 128 * _MOST_PAIRS**2

    def feature_room(self, d: int) -> int:
        return d

    def padded_fields(self, shape: Shape, capacity: int) -> dict[str, object]:
        return super().padded_fields(shape, capacity) | {"steps": kit.Padded.turns(self.steps)}

    def in_units(self, units: kit.Rescaling) -> Self:
        return self if self.standardize else dataclasses.replace(self, unit=kit.length_in(units, self.unit))

    def test(self, key: Array, batch: Batch) -> Outcome:
        shuffle_key, first_key, second_key, network_key = kit.subkeys(key, 4)
        first, second = batch.shuffled(shuffle_key).split(self.train_fraction)
        first, d, preset = kit.held_fixed(first), batch.d, self._preset(batch.d)
        fitted = self.pool(first_key, first)
        low, median = fitted.ordered_distances(_low_and_median, most_rows=256) / preset.row_bandwidth
        unit = xp.clip(self.unit * self.gain(fitted), low / 3, 10 * median)
        training = first.with_rows(fitted.scaler(first.rows) / unit)
        weights, state = self._start(network_key, training.rows)
        numbers = map(xp.float32, (preset.feature_bandwidth, preset.row_bandwidth, preset.logit))
        start = Variables(_Kernel(weights, *numbers), state)
        trained = self._train(network_key, start, training, kit.value_of(self.steps))

        tested = self.pool(second_key, second, fitted.scaler)
        rows = tested.rows / unit
        network = Variables(trained.params.weights, trained.state)
        features = self._features(network, rows)[0]
        both = tested.with_rows(xp.concatenate([rows, features - features[:1]], axis=1))

        def kernel(a: Array, b: Array) -> Array:
            of_features, of_rows = (kit.squared_distances(a[:, own], b[:, own]) for own in (slice(d, None), slice(d)))
            return trained.params.between(of_features, of_rows)[None]

        mmds = both.mmds(kernel)
        details = {"rows_used": kit.row_counts(*batch.counts), "rows_tested": kit.row_counts(*second.counts)}
        return fitted.report(mmds.values[0, 0], tested.pvalue(mmds.values[0], mmds.rounding[0]), details)

    def _start(self, key: Array, rows: Array) -> Variables:
        if self.module is not None:
            return kit.feature_network(self.module, self.row_shape).init(key, rows.T)
        # A layer's last row is its bias. All are uniform within one over the root of its inputs, as in PyTorch.
        shapes = zip(kit.subkeys(key, 4), itertools.pairwise(self._widths(rows.shape[1])), strict=True)
        return Variables([(2 * kit.random_uniform(own, a + 1, b) - 1) / a**0.5 for own, (a, b) in shapes], {})

    def _features(self, network: Variables, rows: Array, key: Array | None = None) -> tuple[Array, kit.PyTree]:
        """Return the features and the next state. Given a key, a module is in training mode."""
        if self.module is not None:
            wrapped = kit.feature_network(self.module, self.row_shape)
            assert wrapped.in_training is not None
            return (wrapped.logits(network, rows.T), {}) if key is None else wrapped.in_training(network, rows.T, key)
        for number, layer in enumerate(network.params):
            rows = matmul(_softplus(rows) if number else rows, layer[:-1]) + layer[-1:]
        return rows, {}

    def _train(self, key: Array, start: Variables, training: Batch, steps: Count) -> Variables:
        pairs = kit.least(kit.least(training.n, training.m), _MOST_PAIRS)

        def at_width(width: int) -> Variables:
            return self._descend(key, start, training, steps, pairs, kit.indices(width))

        return kit.at_width(pairs, kit.widths_up_to(min(training.capacity // 2, _MOST_PAIRS), 64, 128, 256), at_width)

    @kit.training_loop("hidden", "steps", "train_fraction", "standardize", "max_rows", "permutations")
    def _descend(
        self, key: Array, start: Variables, batch: Batch, steps: Count, pairs: Count, place: Array
    ) -> Variables:
        import optax

        real, count = place < pairs, kit.as_float(pairs)
        signs = xp.concatenate([kit.as_float(real), -kit.as_float(real)])

        def loss(variables: Variables, step: Array) -> tuple[Array, kit.PyTree]:
            # A sample that is larger than a step takes turns. The padding repeats real rows, for batch statistics.
            firsts = (xp.where(size > pairs, step % size * pairs % size, 0) for size in batch.counts)
            of_x, of_y = ((first + place % pairs) % size for first, size in zip(firsts, batch.counts, strict=True))
            rows = kit.at(batch.rows, xp.concatenate([of_x, batch.n + of_y]))
            network = Variables(variables.params.weights, variables.state)
            features, state = self._features(network, rows, jax.random.fold_in(key, step))
            kernel, share = variables.params, jax.nn.sigmoid(variables.params.logit)
            rows, features = rows / kernel.row_bandwidth, (features - features[:1]) / kernel.feature_bandwidth
            # The kernel is a mixture of two Gaussian ones.
            deep, plain = (_sums_of_terms(own, signs, batch.group) for own in (xp.hstack([rows, features]), rows))
            sums, within_groups = (1 - share) * deep + share * plain
            means = sums / count
            variance = 4 * kit.mean_of((means - kit.mean_of(means, pairs)) ** 2, pairs)
            return -(sums - within_groups).sum() / (count * (count - batch.group)) / xp.sqrt(variance + 1e-8), state

        rate = self._preset(batch.d).learning_rate if self.learning_rate is None else self.learning_rate
        return kit.train_by_epochs(loss, start, optax.adam(rate), steps, 1, lambda last: last)[0]


def _softplus(values: Array) -> Array:
    """Use PyTorch's form, which XLA computes faster than `logaddexp`."""
    return xp.where(values > 20, values, xp.log(1 + xp.exp(xp.minimum(values, 20))))


def _sums_of_terms(points: Array, signs: Array, group: int) -> Array:
    """Return the row sums of k(x, x') + k(y, y') - k(x, y') - k(y, x'), over all pairs and over those in one group.

    `points` holds x's rows and then as many of y's, and `signs` is 1 for x, -1 for y and 0 in the padding.
    """
    width = len(points) // 2
    sums = (signs * _witness(points, signs)).reshape(2, width).sum(0)

    def by_group(values: Array) -> Array:
        return jax.vmap(lambda half: kit.in_blocks(half, group), out_axes=1)(values.reshape(2, width, -1))

    members, sides = (by_group(own).reshape(-1, 2 * group, own.size // len(own)) for own in (points, signs))
    kernels = xp.exp(-jax.vmap(kit.squared_distances)(members, members))
    within = (sides * kernels * sides.swapaxes(1, 2)).sum(2).reshape(-1, 2, group).sum(1)
    return xp.stack([sums, within.ravel()[:width]])


@jax.custom_vjp
def _witness(points: Array, signs: Array) -> Array:
    """Return K s, for the kernel exp(-|a - b|^2). Its gradient is written as a product with K, which is much faster."""
    return _witness_and_kernel(points, signs)[0]


def _witness_and_kernel(points: Array, signs: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    kernel = jax.lax.optimization_barrier(xp.exp(-xp.minimum(kit.squared_distances(points, points), 40)))
    return matmul(kernel, signs), (kernel, points, signs)


def _witness_gradient(kept: tuple[Array, Array, Array], slopes: Array) -> tuple[Array, None]:
    kernel, points, signs = kept
    with_ones = xp.pad(points, [(0, 0), (0, 1)], constant_values=1)
    signs, slopes = signs[:, None], slopes[:, None]
    by_signs, by_slopes = xp.split(matmul(kernel, xp.hstack([signs * with_ones, slopes * with_ones])), 2, axis=1)
    pulls = slopes * by_signs + signs * by_slopes
    return 2 * (pulls[:, :-1] - pulls[:, -1:] * points), None


_witness.defvjp(_witness_and_kernel, _witness_gradient)


def _low_and_median(rows: Array, zeros: Array) -> Array:
    return zeros + (rows * rows - zeros) // xp.asarray([20, 2], xp.int32)
