"""Binary classifiers behind one interface: the paper's network, or a user's Flax module."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core import Batch
from c2st_jax.core.words import random_normal, subkeys

Kernel = Array | tuple[Array, Array]
_MOST_FOLDED_INPUTS = 16


class Network(NamedTuple):
    """`init(key, columns)` gives parameters, and `logits(params, columns)` the log odds of y.

    Data come as (features, rows): with the rows last, small layers vectorise well on a CPU.
    """

    init: Callable[[Array, Array], Any]
    logits: Callable[[Any, Array], Array]


class ReluNetwork(nn.Module):
    """Fully connected ReLU layers and one output. A narrow kernel's last column is its bias.

    Under Adam, a constant factor on a layer sets how fast that layer learns. With few features, random
    kinks already make a good basis, so the output learns fast and the kinks slowly. With many, the
    first layer starts small and has to find the features that matter.
    """

    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, columns: Array, keys: Sequence[Array] = ()) -> Array:
        """`keys` start the hidden layers. Flax's own take long to compile."""
        hidden, d = columns, len(columns)
        for depth, width in enumerate(self.widths):
            scale = 1.0 if depth else d**-0.5
            kernel = self.param(f"hidden_{depth}", _kinks_on_rows, hidden, width, scale, keys[depth] if keys else None)
            hidden = nn.relu(_affine(kernel, hidden, scale))
        gain = max(16 * min(2 / d, 1) ** 3, 0.1) * 20 / len(hidden) if len(self.widths) == 1 else 1.0
        output = self.param("output", nn.initializers.zeros, (len(hidden) + 1,), jnp.float32)
        return (gain * output[:-1]) @ hidden + output[-1]


def _affine(kernel: Kernel, inputs: Array, scale: float) -> Array:
    if isinstance(kernel, tuple):
        return scale * (kernel[0] @ inputs) + kernel[1]
    return kernel @ jnp.concatenate([scale * inputs, jnp.ones_like(inputs[:1])])


def _kinks_on_rows(fallback: Array, inputs: Array, width: int, scale: float, key: Array | None) -> Kernel:
    """Random weights, with biases that put each unit's kink on a training row, where it can be of use."""
    fan_in, rows = inputs.shape
    # Cubing leaves a few features in charge of each unit, which finds fine structure along one of them.
    weights = random_normal(fallback if key is None else key, width, fan_in) ** 3
    weights *= min(fan_in, 2) ** 0.5 / (jnp.linalg.norm(weights, axis=1, keepdims=True) + 1e-30)
    anchors = scale * inputs[:, np.arange(width, dtype=np.int32) * rows // width].T
    parts = weights, -(weights * anchors).sum(1, keepdims=True)
    # A row of ones folds the bias and its gradient into the products, but copies the inputs.
    return jnp.concatenate(parts, axis=1) if fan_in <= _MOST_FOLDED_INPUTS else parts


def relu_network(widths: tuple[int, ...]) -> Network:
    module = ReluNetwork(widths)
    return Network(lambda key, columns: module.init(key, columns, subkeys(key, len(widths))), module.apply)  # type: ignore[arg-type]


def discriminative_feature(params: Any, batch: Batch) -> Array:
    """The first-layer weights of the unit most active on y rather than x, less those of its opposite."""
    kernel, scale = params["params"]["hidden_0"], batch.d**-0.5
    on_x, on_y = batch.means(nn.relu(_affine(kernel, batch.rows.T, scale)).T)
    weights = kernel[0] if isinstance(kernel, tuple) else kernel[:, :-1]
    return scale * (weights[jnp.argmax(on_y - on_x)] - weights[jnp.argmin(on_y - on_x)])


class ScikitNetwork(nn.Module):
    """ReLU layers that start as those of scikit-learn's MLPClassifier do."""

    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, columns: Array) -> Array:
        hidden = columns
        for depth, width in enumerate((*self.widths, 1)):
            inputs = nn.relu(hidden) if depth else hidden
            bound = (6 / (len(inputs) + width)) ** 0.5
            uniform = functools.partial(jax.random.uniform, dtype=jnp.float32, minval=-bound, maxval=bound)
            kernel = self.param(f"kernel_{depth}", uniform, (width, len(inputs)))
            hidden = kernel @ inputs + self.param(f"bias_{depth}", uniform, (width, 1))
        return hidden[0]


def scikit_network(widths: tuple[int, ...]) -> Network:
    module = ScikitNetwork(widths)
    return Network(module.init, module.apply)  # type: ignore[arg-type]


def is_module(candidate: Any) -> bool:
    # Whoever has an NNX module has imported NNX. Others must not need it: it lags behind the newest JAX at times.
    return isinstance(candidate, (nn.Module, getattr(sys.modules.get("flax.nnx"), "Module", ())))


def wrap(module: Any) -> Network:
    """A Linen or NNX module that maps (rows, features) to one logit a row, or to two."""
    if isinstance(module, nn.Module):
        return Network(lambda key, c: module.init(key, c.T[:2]), lambda p, c: _log_odds(module.apply(p, c.T), c))
    from flax import nnx

    structure, start, *state = nnx.split(module, nnx.Param, ...)
    return Network(lambda key, c: start, lambda p, c: _log_odds(nnx.merge(structure, p, *state, copy=True)(c.T), c))


def _log_odds(output: Any, columns: Array) -> Array:
    rows = columns.shape[1]
    if jnp.shape(output) not in ((rows,), (rows, 1), (rows, 2)):
        raise ValueError(
            f"The Flax module must give one or two logits a row; for {rows} rows it gave shape {jnp.shape(output)}."
        )
    logits = output.reshape(rows, -1).astype(jnp.float32)
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
