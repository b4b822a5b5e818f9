"""Which features belong together: the indicators of one category, and the pairs and triples that are multiplied."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core.loops import matmul
from c2st_jax.core.sizes import Count, as_float, indices, least, mean_of, zero_padding

# Past the first count, each feature is joined only to the partners that it depends on most. Past the second, to none.
_MOST_FULLY_PAIRED, _MOST_PAIRED = 64, 2048
_MOST_FULLY_TRIPLED, _MOST_TRIPLED = 12, 64
_SCREENED_ROWS = 512


def pair_count(d: int) -> int:
    return d * (d - 1) // 2 if d <= _MOST_FULLY_PAIRED else d * (d <= _MOST_PAIRED)


def triple_count(d: int) -> int:
    return d * (d - 1) * (d - 2) // 6 if d <= _MOST_FULLY_TRIPLED else d * (d <= _MOST_TRIPLED)


def category_numbers(reference: Array, count: Count, low: Array, high: Array) -> tuple[Array, Array]:
    """Which features have at most two values, and a number that the indicators of one category share.

    Those are neighbours that are never set together.
    """
    is_set = zero_padding((reference == high[None]) & (high > low)[None], count)
    two_valued = ~zero_padding((reference != low[None]) & ~is_set, count).any(0)
    is_flag = two_valued & (high > low)
    joined = is_flag[1:] & is_flag[:-1] & ~(is_set[:, 1:] & is_set[:, :-1]).any(0)
    return two_valued, jnp.cumsum(jnp.pad(~joined, (1, 0)), dtype=jnp.int32)


def _all(d: int, size: int) -> np.ndarray:
    return np.array(list(itertools.combinations(range(d), size)), np.int32).reshape(-1, size).T


def choose_pairs(points: Array, category: Array) -> Array:
    """(2, pairs). A correlation that only one sample has still shows, at half its size, in the pooled rows."""
    d = points.shape[1]
    if not _MOST_FULLY_PAIRED < d <= _MOST_PAIRED:
        return jnp.asarray(_all(d if d <= _MOST_FULLY_PAIRED else 0, 2))
    products = matmul(points.T, points)
    # Two levels of one category always exclude each other, so they make a useless pair.
    strength = jnp.where(category[:, None] == category[None], products, jnp.abs(products))
    return jnp.stack([indices(d), jnp.where(np.eye(d, dtype=bool), -jnp.inf, strength).argmax(1).astype(jnp.int32)])


def choose_triples(points: Array, count: Count, category: Array) -> Array:
    """(3, triples)."""
    d = points.shape[1]
    if not _MOST_FULLY_TRIPLED < d <= _MOST_TRIPLED:
        return jnp.asarray(_all(d if d <= _MOST_FULLY_TRIPLED else 0, 3))
    signs, count, pairs = jnp.clip(2 * points[:_SCREENED_ROWS], -1, 1), least(count, _SCREENED_ROWS), _all(d, 2)
    signs = zero_padding(signs - mean_of(signs, count)[None], count).T
    signs /= jnp.sqrt((signs**2).sum(1, keepdims=True) / as_float(count) + 1e-2)
    own, first, second = category[:, None], category[pairs[0]][None], category[pairs[1]][None]
    strength = jnp.abs(matmul(signs, (signs[pairs[0]] * signs[pairs[1]]).T))
    best = jnp.where((own == first) | (own == second) | (first == second), -1, strength).argmax(1)
    return jnp.concatenate([indices(d)[None], jnp.asarray(pairs)[:, best]])
