"""Squared distances and their quantiles."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from c2st_jax.core.loops import matmul, replace_if
from c2st_jax.core.sizes import Count, as_float, indices, mean_of

# Up to this many features, subtracting is as fast as a matrix product and has no cancellation.
DIRECT_FEATURES = 4


def squared_distances(a: Array, b: Array) -> Array:
    """(len(a), len(b)) squared distances between rows that are roughly centred."""
    if a.shape[1] <= DIRECT_FEATURES:
        terms = [(a[:, j, None] - b[None, :, j]) ** 2 for j in range(a.shape[1])]
        return sum(terms[1:], terms[0])
    norms = (a**2).sum(1)[:, None] + (b**2).sum(1)[None]
    squared = norms - 2 * matmul(a, b.T)
    # Equal rows must be at distance zero, not at the product's rounding error.
    return jnp.where(squared <= 1e-6 * norms, 0, squared)


def resolved_distances(a: Array, b: Array, length: Array) -> Array:
    """Squared distances that stay accurate at `length`, however far the rows are from their centre."""
    squared = squared_distances(a, b)
    if a.shape[1] <= DIRECT_FEATURES:
        return squared

    def by_subtraction() -> Array:
        def add(total: Array, columns: tuple[Array, Array]) -> tuple[Array, None]:
            return total + (columns[0][:, None] - columns[1][None]) ** 2, None

        return lax.scan(add, jnp.zeros_like(squared), (a.T, b.T))[0]

    # Rounding matters only between near rows, which are about equally far from the centre.
    reach = jnp.minimum((a**2).sum(1).max(), (b**2).sum(1).max())
    return replace_if(reach > 1e3 * length**2, by_subtraction, squared)


def smallest_with_rank(count_below: Callable[[Array], Array], rank: Array) -> Array:
    """The `rank`-th smallest of some non-negative int32 values, built bit by bit from counts of those below."""

    def settle_bit(i: Array, found: Array) -> Array:
        trial = found | (jnp.int32(1 << 30) >> jnp.int32(i))
        return jnp.where(count_below(trial) < rank, trial, found)

    return lax.fori_loop(0, 31, settle_bit, jnp.zeros(rank.shape, jnp.int32))


def distance_quantiles(rows: Array, count: Count, shares: ArrayLike) -> Array:
    """Quantiles of the non-zero distances between the first `count` rows, or 1 when they are all equal."""
    real = indices(len(rows)) < count
    # Positive floats are ordered as their bits are.
    bits = lax.bitcast_convert_type(jnp.where(real[:, None] & real[None], squared_distances(rows, rows), 0), jnp.int32)
    zeros = jnp.sum(bits == 0, dtype=jnp.int32)

    def quantile(share: Array) -> Array:
        rank = zeros + jnp.ceil(share * as_float(bits.size - zeros)).astype(jnp.int32)
        found = smallest_with_rank(lambda trial: jnp.sum((bits < trial).sum(0, dtype=jnp.int32)), rank)
        return jnp.where(zeros < bits.size, jnp.sqrt(lax.bitcast_convert_type(found, jnp.float32)), 1)

    return lax.map(quantile, jnp.asarray(shares, jnp.float32)) if jnp.ndim(shares) else quantile(jnp.float32(shares))


def median_distance(rows: Array, count: Count) -> Array:
    return distance_quantiles(rows, count, 0.5)


def neighbour_distance(rows: Array, count: Count, cap: Array) -> Array:
    """The mean distance from one of the first `count` rows to its nearest. None counts for more than `cap`."""
    place = indices(len(rows))
    is_other = (place[:, None] != place[None]) & (place < count)[None]
    nearest = jnp.sqrt(jnp.where(is_other, squared_distances(rows, rows), jnp.inf).min(1))
    return mean_of(jnp.minimum(nearest, cap), count)
