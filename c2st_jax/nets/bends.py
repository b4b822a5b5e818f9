"""The small network that the conditional GANs are made of."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

_UNITS = 16


class Bends(nn.Module):
    """A linear function of (features, rows) plus one layer of ReLUs. It starts at zero.

    `normal(key, *shape)` draws the directions of the kinks, which start on the first rows.
    """

    normal: Callable[..., Array]

    @nn.compact
    def __call__(self, columns: Array) -> Array:
        kinks = self.param("kinks", self._kinks_on_rows, columns)
        output = self.param("output", nn.initializers.zeros, (_UNITS + len(columns) + 1,), jnp.float32)
        return output @ bends_basis(kinks, columns)

    @nn.nowrap
    def _kinks_on_rows(self, key: Array, columns: Array) -> Array:
        weights = self.normal(key, _UNITS, len(columns))
        weights /= jnp.linalg.norm(weights, axis=1, keepdims=True) + 1e-30
        return jnp.concatenate([weights, -(weights * columns[:, :_UNITS].T).sum(1, keepdims=True)], axis=1)


def bends_basis(kinks: Array, columns: Array) -> Array:
    """The functions that the output adds up."""
    with_ones = jnp.concatenate([columns, jnp.ones_like(columns[:1])])
    return jnp.concatenate([nn.relu(kinks @ with_ones), with_ones])
