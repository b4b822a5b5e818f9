"""Random orders of a traced number of things, with no sort."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core.loops import at
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.sizes import Count, bit_length, indices, round_up
from c2st_jax.core.words import random_words, scramble

_ROUNDS_A_KERNEL = 4


def _rounds(size: Count) -> Count:
    return 2 * bit_length(size) + 16


def swap_or_not(
    key: Array,
    positions: Array,
    sizes: Count,
    capacity: int,
    orders: tuple[int, ...] = (),
    pick: Callable[[Array], Array] = lambda of_orders: of_orders,
) -> Array:
    """Where random permutations of range(size) send `positions`. A position past the size counts as the last.

    The swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Each round pairs p with pivot - p and swaps the
    pair on a coin. There is a permutation for each index of the shape `orders`, and `pick` gives each position the
    value of its own. No size is above `capacity`, which does not change the result.
    """
    unroll = 1 if on_cpu() else _ROUNDS_A_KERNEL
    rounds = round_up(int(_rounds(capacity)), unroll)
    limits = jnp.broadcast_to(jnp.maximum(jnp.asarray(sizes, jnp.int32), 1), orders)
    words, limit = random_words(key, rounds, 2, *orders), pick(limits).astype(jnp.uint32)
    is_pivot = (np.arange(2) == 0).reshape(1, 2, *[1] * len(orders))
    table = jnp.where(is_pivot, lax.rem(words, jnp.broadcast_to(limits.astype(jnp.uint32), words.shape)), words)
    needed = _rounds(jnp.maximum(*limits) if orders == (2,) else limits.max())

    def one_round(number: Array, current: Array) -> Array:
        pivot, salt = map(pick, at(table, number))
        partner = jnp.where(current > pivot, pivot + limit - current, pivot - current)
        chance = jnp.where(number < needed, np.uint32(2**31), np.uint32(0))
        return jnp.where(scramble(jnp.maximum(current, partner) + salt) < chance, partner, current)

    start = jnp.minimum(positions.astype(jnp.uint32), limit - 1)
    return lax.fori_loop(0, rounds, one_round, start, unroll=unroll).astype(jnp.int32)


def choose(key: Array, size: Count, count: int, capacity: int | None = None) -> Array:
    """`count` indices below `size` in random order, of which the first `size` are distinct.

    The time is proportional to `count`. `capacity` bounds the size, if `count` does not.
    """
    return swap_or_not(key, indices(count), size, capacity or (size if isinstance(size, int) else count))


def choose_from_each(key: Array, sizes: tuple[Count, Count], n: Count, count: int, capacity: int) -> Array:
    """`count` indices into two pooled samples of these sizes: n of the first, then the rest of the second."""
    place = indices(count)
    second = place >= n
    both = jnp.stack([jnp.asarray(size, jnp.int32) for size in sizes])
    offsets = jnp.where(second, place - n, place)
    chosen = swap_or_not(key, offsets, both, capacity, (2,), lambda each: jnp.where(second, each[1], each[0]))
    return jnp.where(second, chosen + sizes[0], chosen)
