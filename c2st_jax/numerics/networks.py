"""Neural networks for telling two samples apart.

`relu_network` is the classifier test's own, `scikit_network` follows scikit-learn's, and `flax_modules` wraps a user's.
"""

import functools
import hashlib
import itertools
import sys
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch
from c2st_jax.core.method import PyTree
from c2st_jax.core.padded import Padded, Size, masked, room_of, value_of
from c2st_jax.core.primitives import at
from c2st_jax.core.random import random_normal, subkeys
from c2st_jax.core.runners import nn, xp
from c2st_jax.core.sizes import Count, as_float, indices, most, quotient

Params = TypeVar("Params")
# A layer is its weights and its biases, or one matrix whose last column holds the biases.
Layer = tuple[Array, Array] | Array

# A row of ones folds the biases and their gradient into the products. It copies the inputs, so they must be few.
MOST_FOLDED_INPUTS = 16


class Variables(NamedTuple):
    """A network's `params` learn by gradient steps. Its `state` is all the rest, such as batch statistics."""

    params: PyTree
    state: PyTree


class Network(NamedTuple, Generic[Params]):
    """Data come as (features, rows) columns: with the rows last, small layers vectorise well on a CPU."""

    init: Callable[[Array, Array], Params]  # from a key and the columns
    logits: Callable[[Params, Array], Array]  # the log odds of y
    # A network that trains in another mode also takes a key then, and returns its next state with the logits.
    in_training: Callable[[Params, Array, Array], tuple[Array, PyTree]] | None = None


class ReluWeights(NamedTuple):
    hidden: list[Layer]
    output: Array  # the weights, and then the bias


class Gains(NamedTuple):
    """These constant factors on the first layer and on the output are the state of a `relu_network`."""

    first: Array
    output: Array


def relu_network(widths: tuple[Size, ...], features: Size) -> Network[Variables]:
    """Build a network of fully connected ReLU layers and one output. Only `init` reads the sizes.

    Under Adam, a constant factor on a layer sets how fast it learns. With few features, random kinks are a good basis,
    so the output learns fast and they slowly. With many, the first layer starts small and must find those that matter.
    A unit of the padding starts at zero, where it gets no gradient, so training needs no masks.
    """

    def init(key: Array, columns: Array) -> Variables:
        d, layers = as_float(value_of(features)), []
        # This heuristic gives 20 units a gain of 16 for up to two features, which falls as d^-3 to 0.1.
        gain = (
            xp.maximum(16 * xp.minimum(2 / d, 1) ** 3, 0.1) * 20 / as_float(value_of(widths[0]))
            if len(widths) == 1
            else xp.float32(1)
        )
        gains = Gains(1 / xp.sqrt(d), gain)
        hidden, scale = columns, gains.first
        for layer_key, (fan_in, width) in zip(
            subkeys(key, len(widths)), itertools.pairwise((features, *widths)), strict=True
        ):
            layers.append(_initial_layer(layer_key, scale * hidden, fan_in, width, anchor_count(widths)))
            hidden, scale = nn.relu(_affine(layers[-1], hidden, scale)), xp.float32(1)
        return Variables(ReluWeights(layers, xp.zeros(len(hidden) + 1, xp.float32)), gains)

    def logits(variables: Variables, columns: Array) -> Array:
        params, gains = variables
        hidden, scale = columns, gains.first
        for layer in params.hidden:
            hidden, scale = nn.relu(_affine(layer, hidden, scale)), 1.0
        return (gains.output * params.output[:-1]) @ hidden + params.output[-1]

    return Network(init, logits)


def anchor_count(widths: tuple[Size, ...]) -> Padded:
    """Return how many columns the `init` of a `relu_network` takes: one for each unit of its widest layer."""
    return Padded(functools.reduce(most, map(value_of, widths), cast(Count, 2)), max((*map(room_of, widths), 2)))


def _affine(layer: Layer, inputs: Array, scale: Array | float) -> Array:
    if isinstance(layer, tuple):
        weights, biases = layer
        return scale * (weights @ inputs) + biases
    return layer @ (inputs if len(inputs) == layer.shape[1] else _with_ones(scale * inputs))


def _with_ones(columns: Array) -> Array:
    return xp.concatenate([columns, xp.ones_like(columns[..., :1, :])], axis=-2)


def as_first_inputs(variables: Variables, columns: Array) -> Array:
    """Return (..., d, rows) columns of few features as the first layer takes them, so that no step must make them."""
    return _with_ones(variables.state.first * columns)


def _initial_layer(key: Array, inputs: Array, fan_in: Size, width: Size, anchors: Padded) -> Layer:
    """Draw random weights, with biases that put each unit's kink on a training row, where it can be of use."""
    # Cubing leaves a few features in charge of each unit, which finds fine structure along one of them.
    weights = masked(masked(random_normal(key, width, fan_in) ** 3, fan_in, axis=1), width)
    length = xp.sqrt(xp.minimum(as_float(value_of(fan_in)), 2))
    weights = weights * (length / (xp.linalg.norm(weights, axis=1, keepdims=True) + 1e-30))
    chosen = quotient(indices(len(weights)) * anchors.value, value_of(width))
    biases = -(weights * at(inputs.T, xp.minimum(chosen, anchors.room - 1))).sum(1, keepdims=True)
    return xp.concatenate([weights, biases], axis=1) if len(inputs) <= MOST_FOLDED_INPUTS else (weights, biases)


def discriminative_feature(variables: Variables, batch: Batch, width: Size) -> Array:
    """Return the first-layer weights of the unit most active on y rather than x, less those of its opposite."""
    layer, scale = variables.params.hidden[0], variables.state.first
    on_x, on_y = batch.means(nn.relu(_affine(layer, batch.rows.T, scale)).T)
    weights = layer[0] if isinstance(layer, tuple) else layer[:, :-1]
    for_y, for_x = (xp.argmax(masked(gaps, width, fill=-np.inf)) for gaps in (on_y - on_x, on_x - on_y))
    return scale * (weights[for_y] - weights[for_x])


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
