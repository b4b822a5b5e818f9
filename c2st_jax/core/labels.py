"""Rules for redrawing the labels of a batch under the null."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core.loops import at
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.shuffles import swap_or_not
from c2st_jax.core.sizes import Count, as_float
from c2st_jax.core.words import as_uniform, random_words, scramble


class Labeller(NamedTuple):
    """`label(state, places, units)` gives the next state, and (units, draws) booleans that are true for x.

    The units are visited once each, in any order. `places` are their consecutive positions in that order.
    """

    start: Array
    label: Callable[[Array, Array, Array], tuple[Array, Array]]


class LabelRule(abc.ABC):
    """Says which labellings are as likely as the observed one when the null is true.

    Every permutation null draws from its batch's rule, so a design such as pairs or strata is one more rule.
    """

    @abc.abstractmethod
    def labeller(self, key: Array, counts: tuple[Count, ...], capacity: int, draws: int) -> Labeller:
        """Independent labellings of units, of which the samples have these counts."""

    def take(self, positions: Array) -> Self:
        """The rule for these rows of the batch. A rule that holds something for each row gathers it."""
        return self


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Exchangeable(LabelRule):
    """Independent samples: every labelling with the observed counts is equally likely."""

    def labeller(self, key: Array, counts: tuple[Count, ...], capacity: int, draws: int) -> Labeller:
        n, total = counts[0], sum(counts)
        start = jnp.full(draws, n, jnp.int32)
        if not on_cpu():
            # Take the units that a random permutation sends first. More work, but few sequential steps.
            def at_once(needed: Array, places: Array, units: Array) -> tuple[Array, Array]:
                return needed, swap_or_not(key, places[:, None], total, capacity, (1, draws)) < n

            return Labeller(start, at_once)
        draw_words, place_words = cell_words(key, draws, capacity)

        # Selection sampling: take a unit when u * units left < units still needed.
        def one_unit(needed: Array, unit: tuple[Array, Array]) -> tuple[Array, Array]:
            word, left = unit
            taken = (as_uniform(scramble(word + draw_words)) * left).astype(jnp.int32) < needed
            return needed - taken, taken

        def in_turn(needed: Array, places: Array, units: Array) -> tuple[Array, Array]:
            words = at(place_words, jnp.minimum(places, capacity - 1))
            return lax.scan(one_unit, needed, (words, as_float(jnp.maximum(total - places, 1))))

        return Labeller(start, in_turn)


def cell_words(key: Array, columns: int, rows: int) -> tuple[Array, Array]:
    """Scrambling a column's word plus a row's gives each cell a random word for the price of one hash."""
    words = random_words(key, columns + rows)
    return words[:columns], words[columns:]
