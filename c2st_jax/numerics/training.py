"""Neural networks for telling two samples apart, and the loop that trains them.

A `Network` is a pair of functions. `relu_network` is the classifier test's own, `scikit_network` follows
scikit-learn's, and `flax_modules` wraps a user's. The kernel tests that learn their locations also use `minimise`.
"""

import hashlib
import itertools
import sys
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from c2st_jax.core.batch import Batch
from c2st_jax.core.loops import repeat_small_steps
from c2st_jax.core.random import random_normal, subkeys
from c2st_jax.core.runners import nn, xp
from c2st_jax.core.sizes import Count, as_float

Params = TypeVar("Params")
# A layer is its weights and its biases, or one matrix whose last column holds the biases.
Layer = tuple[Array, Array] | Array

# A row of ones folds the biases and their gradient into the products. It copies the inputs, so they must be few.
_MOST_FOLDED_INPUTS = 16


def minimise(
    loss: Callable[[Params, Array], Array],
    params: Params,
    steps: Count,
    learning_rate: ArrayLike,
    weight_decay: ArrayLike | None = None,
) -> Params:
    """Run Adam (Kingma and Ba, 2015) on `loss(params, step)`. The rate falls to 0 over the last third of the steps."""
    import optax  # This takes a third of a second, which tests that train nothing need not pay.

    adam = optax.scale_by_adam()

    def update(step: Array, state: tuple[Params, optax.OptState]) -> tuple[Params, optax.OptState]:
        params, moments = state
        direction, moments = adam.update(jax.grad(loss)(params, step), moments)
        if weight_decay is not None:  # The decay is decoupled (Loshchilov and Hutter, 2019).
            direction = jax.tree.map(lambda d, p: d + xp.float32(weight_decay) * p, direction, params)
        rate = xp.float32(learning_rate) * xp.clip(3 * as_float(steps - step) / as_float(steps), 0, 1)
        return jax.tree.map(lambda p, d: (p - rate * d).astype(p.dtype), params, direction), moments

    return repeat_small_steps(steps, update, (params, adam.init(params)))[0]


class Network(NamedTuple, Generic[Params]):
    """Data come as (features, rows) columns: with the rows last, small layers vectorise well on a CPU."""

    init: Callable[[Array, Array], Params]  # from a key and the columns
    logits: Callable[[Params, Array], Array]  # the log odds of y


class ReluWeights(NamedTuple):
    hidden: list[Layer]
    output: Array  # the weights, and then the bias


def relu_network(widths: tuple[int, ...]) -> Network[ReluWeights]:
    """Build a network of fully connected ReLU layers and one output.

    Under Adam, a constant factor on a layer sets how fast it learns. With few features, random kinks are a good basis,
    so the output learns fast and they slowly. With many, the first layer starts small and must find those that matter.
    """

    def init(key: Array, columns: Array) -> ReluWeights:
        layers = []
        hidden, scale = columns, len(columns) ** -0.5
        for layer_key, width in zip(subkeys(key, len(widths)), widths, strict=True):
            layers.append(_initial_layer(layer_key, hidden, width, scale))
            hidden, scale = nn.relu(_affine(layers[-1], hidden, scale)), 1.0
        return ReluWeights(layers, xp.zeros(len(hidden) + 1, xp.float32))

    def logits(params: ReluWeights, columns: Array) -> Array:
        d = len(columns)
        hidden, scale = columns, d**-0.5
        for layer in params.hidden:
            hidden, scale = nn.relu(_affine(layer, hidden, scale)), 1.0
        # This heuristic gives 20 units a gain of 16 for up to two features, which falls as d^-3 to 0.1.
        gain = max(16 * min(2 / d, 1) ** 3, 0.1) * 20 / len(hidden) if len(widths) == 1 else 1.0
        return (gain * params.output[:-1]) @ hidden + params.output[-1]

    return Network(init, logits)


def _affine(layer: Layer, inputs: Array, scale: float) -> Array:
    if isinstance(layer, tuple):
        weights, biases = layer
        return scale * (weights @ inputs) + biases
    return layer @ xp.concatenate([scale * inputs, xp.ones_like(inputs[:1])])


def _initial_layer(key: Array, inputs: Array, width: int, scale: float) -> Layer:
    """Draw random weights, with biases that put each unit's kink on a training row, where it can be of use."""
    fan_in, rows = inputs.shape
    # Cubing leaves a few features in charge of each unit, which finds fine structure along one of them.
    weights = random_normal(key, width, fan_in) ** 3
    weights = weights * (min(fan_in, 2) ** 0.5 / (xp.linalg.norm(weights, axis=1, keepdims=True) + 1e-30))
    anchors = scale * inputs[:, np.arange(width, dtype=np.int32) * rows // width].T
    biases = -(weights * anchors).sum(1, keepdims=True)
    return xp.concatenate([weights, biases], axis=1) if fan_in <= _MOST_FOLDED_INPUTS else (weights, biases)


def discriminative_feature(params: ReluWeights, batch: Batch) -> Array:
    """Return the first-layer weights of the unit most active on y rather than x, less those of its opposite."""
    layer, scale = params.hidden[0], batch.d**-0.5
    on_x, on_y = batch.means(nn.relu(_affine(layer, batch.rows.T, scale)).T)
    weights = layer[0] if isinstance(layer, tuple) else layer[:, :-1]
    return scale * (weights[xp.argmax(on_y - on_x)] - weights[xp.argmin(on_y - on_x)])


class ScikitWeights(NamedTuple):
    kernels: list[Array]
    biases: list[Array]


def scikit_network(widths: tuple[int, ...]) -> Network[ScikitWeights]:
    """Build ReLU layers that start as in scikit-learn's MLPClassifier, by the rule of Glorot and Bengio (2010)."""

    def init(key: Array, columns: Array) -> ScikitWeights:
        drawn: list[Array] = []
        for inputs, width in itertools.pairwise((len(columns), *widths, 1)):
            bound = (6 / (inputs + width)) ** 0.5
            for shape in (width, inputs), (width, 1):
                drawn.append(jax.random.uniform(_numbered_key(key, len(drawn) + 1), shape, xp.float32, -bound, bound))
        return ScikitWeights(kernels=drawn[::2], biases=drawn[1::2])

    def logits(params: ScikitWeights, columns: Array) -> Array:
        hidden = columns
        for depth, (kernel, bias) in enumerate(zip(params.kernels, params.biases, strict=True)):
            hidden = kernel @ (nn.relu(hidden) if depth else hidden) + bias
        return hidden[0]

    return Network(init, logits)


def _numbered_key(key: Array, number: int) -> Array:
    """Derive the key that Flax gives a module's parameter of this number. The published scores rest on these draws."""
    digest = hashlib.sha1(bytes([number]), usedforsecurity=False).digest()
    return jax.random.fold_in(key, np.uint32(int.from_bytes(digest[:4])))


def is_module(candidate: object) -> bool:
    """Say whether it is a Linen or NNX module. Whoever has one has imported its package, so this imports nothing."""
    packages = map(sys.modules.get, ("flax.linen", "flax.nnx"))
    return any(isinstance(candidate, getattr(package, "Module", ())) for package in packages)
