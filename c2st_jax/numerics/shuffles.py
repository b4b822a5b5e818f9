"""Random orders and train/test splits, with no sort."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from c2st_jax.core.words import random_words, scramble


def shuffle_rounds(size: int) -> int:
    return 2 * size.bit_length() + 16


def swap_or_not(words: Array, positions: Array, size: ArrayLike) -> Array:
    """Where a random permutation of range(size) sends `positions`.

    The swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Each round pairs p with pivot - p and
    swaps the pair on a coin. `words` is (rounds, 2, ...), and its trailing axes give separate permutations.
    """
    limit = jnp.asarray(size, jnp.uint32)

    def one_round(current: Array, pivot_and_salt: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = pivot_and_salt
        partner = jnp.where(current > pivot, pivot + limit - current, pivot - current)
        swap = scramble(jnp.maximum(current, partner) + salt) >> 31
        return jnp.where(swap == 1, partner, current), None

    start = jnp.broadcast_to(positions, jnp.broadcast_shapes(positions.shape, words.shape[2:]))
    return lax.scan(one_round, start.astype(jnp.uint32), (words[:, 0] % limit, words[:, 1]))[0].astype(jnp.int32)


def choose(key: Array, size: int, count: int) -> Array:
    """`count` distinct indices below `size`, in random order, in time proportional to `count`."""
    return swap_or_not(random_words(key, shuffle_rounds(size), 2), jnp.arange(count), size)


def choose_pair(key: Array, sizes: tuple[int, int], counts: tuple[int, int]) -> tuple[Array, Array]:
    """Two independent `choose`s, in one loop, which compiles faster than two."""
    limits = np.array(sizes, np.uint32)[:, None]
    words = random_words(key, shuffle_rounds(max(sizes)), 2, 2, 1)
    chosen = swap_or_not(words, jnp.minimum(jnp.arange(max(counts), dtype=jnp.uint32)[None], limits - 1), limits)
    return chosen[0, : counts[0]], chosen[1, : counts[1]]


def shuffle_pair(key: Array, x: Array, y: Array, group: int = 1) -> tuple[Array, Array]:
    """Each sample in a random order of whole groups."""
    sizes = len(x) // group, len(y) // group
    x_order, y_order = choose_pair(key, sizes, sizes)

    def reorder(rows: Array, order: Array) -> Array:
        return rows.reshape(len(order), -1).at[order].get(mode="promise_in_bounds").reshape(rows.shape)

    return reorder(x, x_order), reorder(y, y_order)


def swap_at_random(key: Array, x: Array, y: Array, group: int = 1) -> tuple[Array, Array, Array]:
    """Paired rows, with each pair of groups swapped on a coin, and -1 for each row that was swapped.

    Rounding depends on a row's position in an array. Computed in place, f(x) - f(y) can have a tiny
    error of one sign in every pair, which a sign-flip null would take for a difference.
    """
    swapped = jnp.repeat(random_words(key, len(x) // group) >> 31 == 1, group)
    first, second = jnp.where(swapped[:, None], y, x), jnp.where(swapped[:, None], x, y)
    return first, second, jnp.where(swapped, jnp.float32(-1), jnp.float32(1))


class Split(NamedTuple):
    x_train: Array
    y_train: Array
    x_test: Array
    y_test: Array


def train_rows(rows: int, fraction: float, group: int = 1) -> int:
    """How many of a sample's rows train. Groups are never cut."""
    return int(rows // group * fraction + 1e-9) * group


def split_pair(x: Array, y: Array, fraction: float, group: int = 1) -> Split:
    """Cut each shuffled sample on its own, so that both halves keep the class ratio."""
    n, m = train_rows(len(x), fraction, group), train_rows(len(y), fraction, group)
    return Split(x[:n], y[:m], x[n:], y[m:])


def group_means(values: Array, group: int) -> Array:
    """Average each `group` consecutive rows."""
    return values if group == 1 else values.reshape(-1, group, *values.shape[1:]).mean(1)
