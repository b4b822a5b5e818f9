"""Random re-pairings of the rows of y with those of x, for the nulls of independence tests.

Drawing a whole permutation costs more than most statistics do. So a few orders are drawn, the first being
the observed one, and each stands for all its cyclic shifts. When the rows are in random order and the
variables independent, the observed pairing is equally likely to be any of these, and the p-value is exact.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from c2st_jax.core.loops import ceil_div
from c2st_jax.core.words import random_words, subkeys
from c2st_jax.numerics.shuffles import choose, shuffle_rounds, swap_or_not


class Pairings(NamedTuple):
    """Pairing b matches row i of x with row `orders[order[b], (i + shift[b]) % rows]` of y. The first is observed."""

    orders: Array
    order: Array
    shift: Array

    def partners(self) -> Array:
        """(pairings, rows): the row of y for each row of x."""
        rows = self.orders.shape[1]
        return self.orders[self.order[:, None], (jnp.arange(rows)[None] + self.shift[:, None]) % rows]


def draw_pairings(key: Array, rows: int, permutations: int) -> Pairings:
    order_key, choice_key = subkeys(key, 2)
    count, identity = ceil_div(permutations + 1, rows), jnp.arange(rows, dtype=jnp.int32)[None]
    orders = identity
    if count > 1:
        words = random_words(order_key, shuffle_rounds(rows), 2, count - 1, 1)
        orders = jnp.concatenate([identity, swap_or_not(words, identity, rows)])
    chosen = jnp.pad(1 + choose(choice_key, count * rows - 1, permutations), (1, 0))
    return Pairings(orders, chosen // rows, chosen % rows)
