"""Random numbers for a method's own shuffles and starting points, as a keyed hash of a counter.

Each call of `jax.random` takes a quarter of a second to compile for a CPU, and a method needs several.
Like threefry, these depend on the key alone, never on the batch. Problems draw their data with `jax.random`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def scramble(words: Array) -> Array:
    """MurmurHash3's finaliser: a bijection of uint32 in which every input bit moves every output bit."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def random_words(key: Array, *shape: int) -> Array:
    data = jax.random.key_data(key)
    words = jnp.arange(1, math.prod(shape) + 1, dtype=jnp.uint32) * np.uint32(0x9E3779B9)
    for i in (*range(len(data)), 0):
        words = scramble(words + data[i])
    # Without the barrier XLA would hash again for every cell that a word is broadcast to.
    return lax.optimization_barrier(words.reshape(shape))


def subkeys(key: Array, count: int) -> list[Array]:
    words = random_words(key, count, 2)
    return [as_key(words[i]) for i in range(count)]


def coin(key: Array) -> Array:
    return scramble(jax.random.key_data(key).sum(dtype=jnp.uint32) + np.uint32(1)) >> 31 == 1


def as_uniform(words: Array) -> Array:
    """Floats in [0, 1)."""
    return (words >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def random_normal(key: Array, *shape: int) -> Array:
    return 2**0.5 * lax.erf_inv(2 * as_uniform(random_words(key, *shape)) - (1 - 2.0**-24))


def as_key(data: Array) -> Array:
    # Threefry, whatever JAX's default is: under vmap, rbg's draws depend on the batch.
    return jax.random.wrap_key_data(data, impl="threefry2x32")
