"""Random re-pairings of the rows of y with those of x, for the nulls of independence tests.

Drawing a whole permutation costs more than most statistics do. So a few orders are drawn, the first being
the observed one, and each stands for all its cyclic shifts. When the rows are in random order and the
variables independent, the observed pairing is equally likely to be any of these, and the p-value is exact.
Groups of rows move whole, and keep the order of their rows.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from c2st_jax.core.loops import at
from c2st_jax.core.shuffles import choose, swap_or_not
from c2st_jax.core.sizes import Count, ceil_div, indices, quotient, rows_of_units
from c2st_jax.core.words import subkeys

FEWEST_ROWS = 4


class Pairings(NamedTuple):
    """`orders` holds the orders of `rows` rows end to end. Pairing b is order `order[b]`, shifted by `shift[b]`."""

    orders: Array
    order: Array
    shift: Array
    rows: Count
    group: int = 1

    @property
    def order_count(self) -> Count:
        return ceil_div(len(self.order), quotient(self.rows, self.group))

    def partners(self, order: Count, shift: Count, rows: Array) -> Array:
        """The row of y for each of these rows of x. A row of padding gets some real row."""
        moved = jnp.minimum(rows, self.rows - 1) + shift
        return at(self.orders, order * self.rows + jnp.where(moved < self.rows, moved, moved - self.rows))


def draw_pairings(key: Array, rows: Count, capacity: int, permutations: int, group: int = 1) -> Pairings:
    """The first is the observed one."""
    if group > 1:
        units = draw_pairings(key, quotient(rows, group), capacity // group, permutations)
        return Pairings(rows_of_units(units.orders, group), units.order, units.shift * group, rows, group)
    order_key, choice_key = subkeys(key, 2)
    most, cells = ceil_div(permutations + 1, FEWEST_ROWS), ceil_div(permutations + 1, rows) * rows
    # Only samples smaller than the number of permutations need more than the observed order.
    place = indices(permutations + min(capacity, permutations))
    owner = jnp.minimum(place // rows, most - 1)
    drawn = swap_or_not(order_key, place % rows, rows, capacity, (most,), lambda each: at(each, owner))
    orders = jnp.concatenate([jnp.where(place < rows, place, drawn), indices(capacity)[len(place) :]])
    chosen = jnp.pad(1 + choose(choice_key, cells - 1, permutations, permutations + capacity), (1, 0))
    return Pairings(orders, chosen // rows, chosen % rows, rows)
