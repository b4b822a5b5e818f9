"""Rules for redrawing the labels of a batch under the null."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core.loops import at
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.schemes import Kind
from c2st_jax.core.shuffles import choose_from_each, swap_or_not
from c2st_jax.core.sizes import Count, as_float, indices
from c2st_jax.core.strata import Bins, Strata
from c2st_jax.core.words import as_uniform, random_words, scramble, subkeys

Counts = tuple[Count, ...]


class Labeller(NamedTuple):
    """`label(state, places, units)` gives the next state, and (units, draws) booleans that are true for x.

    The units are visited once each, in any order. `places` are their consecutive positions in that order.
    """

    start: Array
    label: Callable[[Array, Array, Array], tuple[Array, Array]]


class LabelRule(abc.ABC):
    """Says which labellings are as likely as the observed one when the null is true.

    Every permutation null draws from its batch's rule. The counts, capacities and positions here are of units.

    Attributes:
        stratified: whether labels move only within strata, of which pairs are the smallest.
    """

    stratified: ClassVar[bool] = False

    @abc.abstractmethod
    def labeller(self, key: Array, counts: Counts, capacity: int, draws: int) -> Labeller:
        """Independent labellings of units, of which the samples have these counts."""

    def observed(self, counts: Counts, units: Array) -> Array:
        """Whether each of these units is x's in the data."""
        return units < counts[0]

    def x_count(self, counts: Counts) -> Count:
        """The units that every labelling gives to x."""
        return counts[0]

    def strata(self, counts: Counts, capacity: int) -> Strata:
        return Strata.of(jnp.zeros(capacity, jnp.int32), self.x_count(counts), sum(counts), sum(counts), 1)

    def shuffle(self, key: Array, counts: Counts, capacity: int) -> Array:
        """A random order of x, then one of y, that suits a split: the leading units of both belong together."""
        return choose_from_each(key, (counts[0], counts[1]), counts[0], capacity, capacity)

    def take(self, positions: Array) -> Self:
        """The rule for these rows of the batch. A rule that holds something for each row gathers it."""
        return self


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Exchangeable(LabelRule):
    """Independent samples: every labelling with the observed counts is equally likely."""

    def labeller(self, key: Array, counts: Counts, capacity: int, draws: int) -> Labeller:
        return _first_of_a_permutation(key, counts[0], sum(counts), capacity, draws)


def _first_of_a_permutation(key: Array, n: Count, total: Count, capacity: int, draws: int) -> Labeller:
    """With one key, the units taken for a smaller n are among those for a larger."""
    start = jnp.full(draws, n, jnp.int32)
    if not on_cpu():
        # Take the units that a random permutation sends first. More work, but few sequential steps.
        def at_once(needed: Array, places: Array, units: Array) -> tuple[Array, Array]:
            return needed, swap_or_not(key, places[:, None], total, capacity, (1, draws)) < n

        return Labeller(start, at_once)
    draw_words, place_words = cell_words(key, draws, capacity)

    def one_unit(needed: Array, unit: tuple[Array, Array]) -> tuple[Array, Array]:
        taken = _selected(unit[0] + draw_words, needed, unit[1])
        return needed - taken, taken

    def in_turn(needed: Array, places: Array, units: Array) -> tuple[Array, Array]:
        words = at(place_words, jnp.minimum(places, capacity - 1))
        return lax.scan(one_unit, needed, (words, as_float(jnp.maximum(total - places, 1))))

    return Labeller(start, in_turn)


def _selected(words: Array, needed: Array, left: Array) -> Array:
    """Selection sampling: take a unit when u * units left < units still needed."""
    return (as_uniform(scramble(words)) * left).astype(jnp.int32) < needed


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class WithinPairs(LabelRule):
    """Unit i of x and unit i of y swap on a coin."""

    stratified = True

    def labeller(self, key: Array, counts: Counts, capacity: int, draws: int) -> Labeller:
        draw_words, pair_words = cell_words(key, draws, capacity)

        def label(state: Array, places: Array, units: Array) -> tuple[Array, Array]:
            kept = scramble(at(pair_words, _pair_of(units, counts[0]))[:, None] + draw_words[None]) >> 31 == 1
            return state, kept == (units < counts[0])[:, None]

        return Labeller(jnp.int32(0), label)

    def strata(self, counts: Counts, capacity: int) -> Strata:
        return Strata.of(_pair_of(indices(capacity), counts[0]), 1, 2, sum(counts), capacity)

    def shuffle(self, key: Array, counts: Counts, capacity: int) -> Array:
        n, place = counts[0], indices(capacity)
        return swap_or_not(key, _pair_of(place, n), n, capacity) + jnp.where(place < n, 0, n)


def _pair_of(units: Array, n: Count) -> Array:
    return jnp.where(units < n, units, units - n)


@dataclasses.dataclass(frozen=True)
class _Numbered(LabelRule):
    """A rule with a number below `room` for each row."""

    numbers: Array
    room: int = dataclasses.field(metadata={"static": True})

    def take(self, positions: Array) -> Self:
        return dataclasses.replace(self, numbers=at(self.numbers, positions))

    def _tally(self, count: Count) -> Array:
        """How many of the first units have each number."""
        return jnp.zeros(self.room, jnp.int32).at[self.numbers].add(jnp.int32(indices(len(self.numbers)) < count))

    def bins(self, counts: Counts) -> Bins:
        """Bin 2 s has the units of x with the number s, and the next those of y."""
        return Bins.of(self.bin_numbers(counts), sum(counts), 2 * self.room)

    def bin_numbers(self, counts: Counts) -> Array:
        return 2 * self.numbers + (indices(len(self.numbers)) >= counts[0])

    def shuffle(self, key: Array, counts: Counts, capacity: int) -> Array:
        """Each bin is spread evenly, from a start that its number shares, so a matched set is not torn apart."""
        order_key, start_key = subkeys(key, 2)
        order, place = super().shuffle(order_key, counts, capacity), indices(capacity)
        mixed = self.take(order)
        bins, starts = mixed.bins(counts), at(as_uniform(random_words(start_key, self.room)), mixed.numbers)
        along = (as_float(bins.ranks) + starts) / as_float(jnp.maximum(at(bins.sizes, mixed.bin_numbers(counts)), 1))
        side = jnp.int32(place >= counts[0]) + (place >= sum(counts))
        return lax.sort((side, along, order), num_keys=2)[2]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WithinStrata(_Numbered):
    """Labels are permuted among the units that share a number."""

    stratified = True

    def labeller(self, key: Array, counts: Counts, capacity: int, draws: int) -> Labeller:
        draw_words, place_words = cell_words(key, draws, capacity)

        # A stratum's line holds the units that each draw still needs, and last the units that are left.
        def one_unit(table: Array, unit: tuple[Array, Array]) -> tuple[Array, Array]:
            line = lax.dynamic_index_in_dim(table, unit[1], keepdims=False, allow_negative_indices=False)
            taken = _selected(unit[0] + draw_words, line[:-1], as_float(jnp.maximum(line[-1], 1)))
            line, taken = lax.optimization_barrier((line - jnp.append(taken, True), taken))  # else the table is copied
            return lax.dynamic_update_index_in_dim(table, line, unit[1], 0, allow_negative_indices=False), taken

        def in_turn(table: Array, places: Array, units: Array) -> tuple[Array, Array]:
            words = at(place_words, jnp.minimum(places, capacity - 1))
            return lax.scan(one_unit, table, (words, at(self.numbers, units)))

        in_x, sizes = (self._tally(count)[:, None] for count in (counts[0], sum(counts)))
        return Labeller(jnp.where(indices(draws + 1)[None] < draws, in_x, sizes), in_turn)

    def strata(self, counts: Counts, capacity: int) -> Strata:
        in_x, sizes = (at(self._tally(count), self.numbers) for count in (counts[0], sum(counts)))
        return Strata.of(self.numbers, in_x, sizes, sum(counts), self.room)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AmongSeveral(_Numbered):
    """All the labels of `samples` samples are permuted. The `chosen` one counts as x, and the rest as y.

    With one key, the labellings for the different choices are parts of the same permutations.
    """

    samples: Count
    chosen: Count = 0

    def labeller(self, key: Array, counts: Counts, capacity: int, draws: int) -> Labeller:
        before = jnp.where(indices(self.room) < self.chosen, self._tally(sum(counts)), 0).sum(dtype=jnp.int32)
        ends = before, before + self.x_count(counts)
        earlier, so_far = (_first_of_a_permutation(key, end, sum(counts), capacity, draws) for end in ends)

        def label(state: Array, places: Array, units: Array) -> tuple[Array, Array]:
            (first, not_ours), (second, taken) = (
                earlier.label(state[0], places, units),
                so_far.label(state[1], places, units),
            )
            return jnp.stack([first, second]), taken & ~not_ours

        return Labeller(jnp.stack([earlier.start, so_far.start]), label)

    def observed(self, counts: Counts, units: Array) -> Array:
        return at(self.numbers, units) == self.chosen

    def x_count(self, counts: Counts) -> Count:
        return at(self._tally(sum(counts)), self.chosen)


def rule_of(kind: Kind, numbers: Array, room: int) -> LabelRule:
    """`numbers` and `room` are a scheme's, padded with zeros."""
    if kind == "strata":
        return WithinStrata(numbers, room)
    if kind == "several":
        return AmongSeveral(numbers, room, numbers.max() + 1)
    return WithinPairs() if kind == "pairs" else Exchangeable()


def cell_words(key: Array, columns: int, rows: int) -> tuple[Array, Array]:
    """Scrambling a column's word plus a row's gives each cell a random word for the price of one hash."""
    words = random_words(key, columns + rows)
    return words[:columns], words[columns:]
