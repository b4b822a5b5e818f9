"""How the samples of a test were drawn, and so which relabellings of their rows are equally likely under the null.

A `Design` goes with the pooled rows: those of x, then those of y. Of several samples, the first is x and the others
follow one another in y. On the host its arrays have an entry for each row, and the rows of a sample are sorted by
stratum. In a test they are padded like the batch, and follow the rows through every shuffle and split.

All that differs between the kinds of design is in this module. Other code asks a design what it needs to know.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Literal, NamedTuple, Self, cast

import jax
import numpy as np
import scipy
from jax import Array

from c2st_jax.core.limits import check_room
from c2st_jax.core.padded import Size, room_of
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.primitives import add_at, at, max_at, replace_row, set_at, take_while_needed
from c2st_jax.core.random import (
    as_uniform,
    cell_words,
    choose,
    choose_from_each,
    random_words,
    scramble,
    shuffle_strata,
    subkeys,
    swap_or_not,
)
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import Count, as_float, indices

Counts = tuple[Count, ...]
# Two classes for a classifier to learn from are the positions of their units, their counts and their design.
Classes = tuple[Array, Counts, "Design"]
# A method names the kinds of design that it is valid for in `schemes`. Groups may come with any kind.
Schemes = tuple[Literal["independent", "groups", "pairs", "strata", "several", "joint"], ...]
ALL_SCHEMES: Schemes = ("independent", "groups", "pairs", "strata", "several")
ROWS_OR_GROUPS: Schemes = ("independent", "groups")
# A program has room for this many strata or samples, or for four times as many, and so on.
_LEAST_ROOM = 16


class Strata(NamedTuple):
    """What a relabelling holds fixed. Independent samples have one stratum, and a pair is a stratum of two units.

    Attributes:
        numbers: each unit's stratum, which is below `room`.
        sizes: the units in each unit's stratum.
        x_shares: the share of x in each unit's stratum, or 0 in the padding.
        y_shares: the share of y, likewise.
        room: a bound on the number of strata.
    """

    numbers: Array
    sizes: Array
    x_shares: Array
    y_shares: Array
    room: int

    @classmethod
    def of(cls, numbers: Array, in_x: Count, sizes: Count, total: Count, room: int) -> Self:
        """Build it from the units that each unit's stratum has in x and in all. The first `total` units are real."""
        real = indices(len(numbers)) < total
        divisor = xp.maximum(as_float(sizes), 1)
        x_shares = xp.where(real, as_float(in_x) / divisor, 0)
        y_shares = xp.where(real, as_float(sizes - in_x) / divisor, 0)
        return cls(numbers, xp.broadcast_to(divisor, real.shape), x_shares, y_shares, room)

    @property
    def information(self) -> Array:
        """The sum over the strata of n m / (n + m), which is one over the variance of a difference of means."""
        return (self.x_shares * self.y_shares).sum()

    @property
    def number(self) -> Array:
        """How many strata hold any units."""
        return xp.rint(xp.where(self.x_shares + self.y_shares > 0, 1 / self.sizes, 0).sum())

    def at(self, units: Array, real: Array) -> Self:
        """Return the entries of these units, of which those that are not `real` count as padding."""
        x_shares = xp.where(real, at(self.x_shares, units), 0)
        y_shares = xp.where(real, at(self.y_shares, units), 0)
        return type(self)(at(self.numbers, units), at(self.sizes, units), x_shares, y_shares, self.room)

    def contrast(self, is_x: Array) -> Array:
        """Subtract from (units, draws) labels their chances.

        Divided by `information`, these weights give the mean of x less that of y within the strata (Cochran, 1954).
        """
        return xp.where(is_x, self.y_shares[:, None], -self.x_shares[:, None])

    def emphasis(self, other: Self) -> Array:
        """Return 2 for two units of one stratum, and 1 otherwise.

        A kernel that is multiplied by this also sees changes that would cancel over the strata.
        """
        return 1 + as_float(self.numbers[:, None] == other.numbers[None])

    @property
    def emphasised(self) -> Array:
        """What `emphasis` adds to the weight of all the pairs of units, which is `information` squared without it."""
        return (add_at(xp.zeros(self.room, xp.float32), self.numbers, self.x_shares * self.y_shares) ** 2).sum()

    def centred(self, rows: Array) -> Array:
        """Subtract from each row the mean of its stratum. What is constant in a stratum becomes exactly zero."""
        real = (self.x_shares + self.y_shares > 0)[:, None]
        blank = xp.zeros((self.room, rows.shape[1]), rows.dtype)
        largest = max_at(blank - xp.inf, self.numbers, xp.where(real, rows, -xp.inf))
        offsets = xp.where(real, rows - at(largest, self.numbers), 0)
        return xp.where(real, offsets - at(add_at(blank, self.numbers, offsets), self.numbers) / self.sizes[:, None], 0)


class Labeller(NamedTuple):
    """Draws many relabellings at once, for one block of units after another.

    `label(state, places, units)` returns the next state, and (units, draws) booleans that are true for x. Each unit is
    visited once, in any order, and `places` are the block's consecutive positions in that order.
    """

    start: Array
    label: Callable[[Array, Array, Array], tuple[Array, Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class Design(abc.ABC):
    """How the samples were drawn. The defaults here are those of two independent samples.

    Attributes:
        group: runs of this many rows are dependent, and move together. Such a run is a unit.
        arrays: by name, values that go with the rows, such as each row's stratum.
        kind: the word by which a method's `schemes` name this design.
        exchangeable: whether there are two samples, and every labelling with their counts is equally likely.
        stratified: whether labels move only within strata, of which pairs are the smallest.
        large_strata: whether a stratum may hold enough units to show a change of its own.
        one_contrast: whether the test sets just x against y. Otherwise it sets each sample in turn against the rest.
    """

    kind: ClassVar[str]
    noun: ClassVar[str]
    exchangeable: ClassVar[bool] = False
    stratified: ClassVar[bool] = False
    large_strata: ClassVar[bool] = False
    one_contrast: ClassVar[bool] = True
    # So many samples are set against the rest in turn, and `room` is a bound on them that is known when compiling.
    contrasts = cast(Count, 1)
    room = 1
    _ungrouped_count_law: ClassVar[Literal["hypergeometric", "binomial"] | None] = None

    group: int = dataclasses.field(default=1, metadata={"static": True})
    arrays: dict[str, Array | np.ndarray] = dataclasses.field(default_factory=dict)

    # On the host, designs are the keys by which trials are gathered into jobs.

    @functools.cached_property
    def _identity(self) -> tuple[object, ...]:
        arrays = tuple((name, np.asarray(array).tobytes()) for name, array in self.arrays.items())
        return self.kind, self.group, self.second_variable, arrays

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Design) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    # These methods serve the host and the device alike.

    def in_groups(self, group: int) -> Self:
        """Return this design with units of so many rows."""
        return dataclasses.replace(self, group=int(group))

    def _mapped(self, function: Callable[[Array], Array] | Callable[[np.ndarray], np.ndarray]) -> Self:
        return dataclasses.replace(self, arrays=jax.tree.map(function, self.arrays)) if self.arrays else self

    @property
    def count_law(self) -> Literal["hypergeometric", "binomial"] | None:
        """The null law of the number of rows that a fixed classifier gets right, if it has a closed form."""
        return self._ungrouped_count_law if self.group == 1 else None

    # These methods run in a test, on either runner. Except in `take`, their counts and positions are of units.

    def take(self, positions: Array) -> Self:
        """Return the design of these rows of the batch."""
        return self._mapped(lambda array: at(array, positions))

    @abc.abstractmethod
    def labeller(self, key: Array, counts: Counts, capacity: int, draws: Size) -> Labeller:
        """Return a `Labeller` of so many independent relabellings."""

    def observed(self, counts: Counts, units: Array) -> Array:
        """Return whether each of these units belongs to x in the data."""
        return units < counts[0]

    def x_count(self, counts: Counts) -> Count:
        """Return the number of units that every relabelling gives to x."""
        return counts[0]

    def strata(self, counts: Counts, capacity: int) -> Strata:
        """Return what every relabelling holds fixed."""
        return Strata.of(xp.zeros(capacity, xp.int32), self.x_count(counts), sum(counts), sum(counts), 1)

    def shuffle(self, key: Array, counts: Counts, capacity: int) -> Array:
        """Return a random order of x and then one of y, such that the leading units of both can train together."""
        return choose_from_each(key, (counts[0], counts[1]), counts[0], capacity, capacity)

    def mixed_order(self, key: Array, total: int) -> Array:
        """Return a random order of all the units, in which `places` can lay out any relabelling."""
        return choose(key, total, total)

    def places(self, is_x: Array, n: int) -> Array:
        """Return where each unit of `mixed_order` goes, when the n units that are marked become x and the rest y."""
        in_x_so_far = xp.cumsum(is_x, dtype=xp.int32)
        return xp.where(is_x, in_x_so_far - 1, n + indices(len(is_x)) - in_x_so_far)

    def classes(self, counts: Counts, capacity: int) -> Classes | None:
        """Return two classes that differ only in what is tested, or None if x and y are such already."""
        return None

    def contrasting(self, sample: Array) -> Self:
        """Return the design in which this one of the `contrasts` counts as x."""
        return self

    # These methods run on the host. x has n rows there, and y has m.

    def padded(self, capacity: int) -> Self:
        """Return the design of a batch with this capacity."""
        return self._mapped(lambda array: np.pad(array, (0, capacity - len(array))))

    def among(self, rows: np.ndarray) -> Self:
        """Return the design of these pooled rows."""
        return self._mapped(lambda array: array[rows])

    @property
    def schemes(self) -> tuple[str, ...]:
        """The words that a method's `schemes` must all have."""
        return (self.kind,)

    @property
    def matched(self) -> bool:
        """Whether row i of every sample belongs to one subject."""
        return "pairs" in self.schemes

    @property
    def sample_count(self) -> int:
        """The number of samples."""
        return 2

    @property
    def second_variable(self) -> int | None:
        """The column at which the second variable starts, if the question is whether two are independent."""
        return None

    def sizes(self, n: int, m: int) -> list[int]:
        """Return the rows of each sample."""
        return [n, m]

    def stratum_numbers(self, n: int, m: int) -> np.ndarray:
        """Return the stratum of each pooled row."""
        return np.zeros(n + m, np.int32)

    def stratum_count(self, n: int, m: int) -> int:
        """Return the number of strata."""
        return 1

    def table(self, n: int) -> np.ndarray:
        """Return the (samples, strata) counts of the rows, or nothing if n and m say it all."""
        return np.zeros((0, 0), int)

    def check(self, n: int, m: int) -> None:  # noqa: B027
        """Raise ValueError if samples of these sizes cannot have been drawn in this way."""

    def memory(self, rows: int, d: int, permutations: int) -> int:
        """Return the bytes that a test needs for this design, beyond those for two independent samples."""
        return 0

    def describe(self) -> str:
        """Return the words that follow the sizes of the samples in a result's sentence."""
        return ""

    def unit_noun(self, grouped: bool) -> str:
        """Return what messages call the independent observations."""
        return "groups" if grouped else "rows"

    def describe_units(self, n: int, m: int, units: str) -> str:
        """Return words for so many units of x and of y."""
        return f"{n} and {m} {units}"

    def smallest_pvalue(self, n: int, tested: tuple[int, int], symmetric: bool, of_method: float) -> float:
        """Return a floor on the p-value when so many units of x and of y are `tested`.

        `of_method` is the floor for two independent samples. A `symmetric` statistic ignores which sample is x.
        """
        return of_method

    def independent_parts(self, n: int, m: int) -> list[np.ndarray | slice]:
        """Return pooled rows of each sample that should look like independent samples. There are none for pairs."""
        ends = np.cumsum([0, *self.sizes(n, m)]).tolist()
        return [slice(start, end) for start, end in itertools.pairwise(ends)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Independent(Design):
    """Two independent samples: every labelling with the observed counts is equally likely."""

    kind = "independent"
    noun = "independent samples"
    exchangeable = True
    _ungrouped_count_law = "hypergeometric"

    def labeller(self, key: Array, counts: Counts, capacity: int, draws: Size) -> Labeller:
        return _random_subsets(key, counts[0], sum(counts), capacity, draws)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Paired(Design):
    """Unit i of x goes with unit i of y, and the two swap on the toss of a coin."""

    kind = "pairs"
    noun = "pairs"
    stratified = True
    _ungrouped_count_law = "binomial"

    def labeller(self, key: Array, counts: Counts, capacity: int, draws: Size) -> Labeller:
        draw_words, pair_words = cell_words(key, draws, capacity)

        def label(state: Array, places: Array, units: Array) -> tuple[Array, Array]:
            kept = scramble(at(pair_words, pair_of(units, counts[0]))[:, None] + draw_words[None]) >> 31 == 1
            return state, kept == (units < counts[0])[:, None]

        return Labeller(xp.int32(0), label)

    def strata(self, counts: Counts, capacity: int) -> Strata:
        return Strata.of(pair_of(indices(capacity), counts[0]), 1, 2, sum(counts), capacity)

    def shuffle(self, key: Array, counts: Counts, capacity: int) -> Array:
        n, place = counts[0], indices(capacity)
        return swap_or_not(key, pair_of(place, n), n, capacity) + xp.where(place < n, 0, n)

    def mixed_order(self, key: Array, total: int) -> Array:
        return indices(total)  # A statistic of pairs needs them in their places.

    def places(self, is_x: Array, n: int) -> Array:
        return indices(2 * n) % n + xp.where(is_x, 0, n)

    def stratum_numbers(self, n: int, m: int) -> np.ndarray:
        return np.tile(np.arange(n), 2)

    def stratum_count(self, n: int, m: int) -> int:
        return n // self.group

    def check(self, n: int, m: int) -> None:
        if n != m:
            raise ValueError(f"Pairs need as many rows of y as of x; got {n:,} and {m:,}.")

    def describe(self) -> str:
        return ", in pairs"

    def unit_noun(self, grouped: bool) -> str:
        return "groups" if grouped else "pairs"

    def describe_units(self, n: int, m: int, units: str) -> str:
        return f"{n} {units}"

    def smallest_pvalue(self, n: int, tested: tuple[int, int], symmetric: bool, of_method: float) -> float:
        return max(of_method, (2 if symmetric else 1) * 0.5 ** tested[0])

    def independent_parts(self, n: int, m: int) -> list[np.ndarray | slice]:
        return []


class _Bins(NamedTuple):
    """Units sorted into numbered bins: each bin's size and first place in `order`, and each unit's rank in its bin."""

    sizes: Array
    starts: Array
    order: Array
    ranks: Array


@dataclasses.dataclass(frozen=True, eq=False)
class _Numbered(Design):
    """A design that gives each row a number below `room`. That bound is coarse, so that one program serves many."""

    room: int = dataclasses.field(default=_LEAST_ROOM, metadata={"static": True})

    @classmethod
    def _of_runs(cls, numbers: np.ndarray, lengths: np.ndarray) -> Self:
        check_room("The labels of these rows", 12 * int(lengths.sum()), "Use fewer rows.")
        room = _LEAST_ROOM
        while room <= numbers.max():
            room *= 4
        return cls(arrays={cls.kind: numbers.astype(np.int32).repeat(lengths)}, room=room)

    @property
    def numbers(self) -> Array:
        return self.arrays[self.kind]  # type: ignore[return-value]

    def _tally(self, count: Count) -> Array:
        """Return how many of the first `count` units have each number."""
        return add_at(xp.zeros(self.room, xp.int32), self.numbers, xp.int32(indices(len(self.numbers)) < count))

    def _bin_numbers(self, counts: Counts) -> Array:
        """Bin 2 s holds the units of x that have the number s, and bin 2 s + 1 those of y."""
        return 2 * self.numbers + (indices(len(self.numbers)) >= counts[0])

    def _bins(self, counts: Counts) -> _Bins:
        place = indices(len(self.numbers))
        bins = xp.where(place < sum(counts), self._bin_numbers(counts), 2 * self.room)
        sizes = add_at(xp.zeros(2 * self.room + 1, xp.int32), bins, 1)
        order = xp.argsort(bins, stable=True)
        starts = xp.cumsum(sizes, dtype=xp.int32) - sizes
        sorted_places = set_at(xp.zeros_like(place), order, place, distinct=True)
        return _Bins(sizes, starts, order.astype(xp.int32), sorted_places - at(starts, bins))

    def shuffle(self, key: Array, counts: Counts, capacity: int) -> Array:
        # This is systematic sampling. The two bins of a number share their start, so a matched set is not torn apart.
        order_key, start_key = subkeys(key, 2)
        order = super().shuffle(order_key, counts, capacity)
        mixed = self.take(order)
        bins = mixed._bins(counts)
        starts = at(as_uniform(random_words(start_key, self.room)), mixed.numbers)
        along = (as_float(bins.ranks) + starts) / as_float(xp.maximum(at(bins.sizes, mixed._bin_numbers(counts)), 1))
        place = indices(capacity)
        side = xp.int32(place >= counts[0]) + (place >= sum(counts))
        return lax.sort((side, along, order), num_keys=2)[2]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Stratified(_Numbered):
    """Two samples whose labels are permuted within each stratum."""

    kind = "strata"
    noun = "strata"
    stratified = True
    large_strata = True

    @classmethod
    def of(cls, x_counts: Iterable[int], y_counts: Iterable[int]) -> Self:
        """Build it from the rows that x and y have in each stratum."""
        counts = np.array([list(x_counts), list(y_counts)])
        return cls._of_runs(np.tile(np.arange(counts.shape[1]), 2), counts.ravel())

    def labeller(self, key: Array, counts: Counts, capacity: int, draws: Size) -> Labeller:
        in_x, sizes = self._tally(counts[0]), self._tally(sum(counts))
        if not on_cpu():
            # Each stratum gives x the units that a random permutation puts first, which takes few sequential steps.
            ranks = self._bins(counts).ranks + xp.where(indices(capacity) < counts[0], 0, at(in_x, self.numbers))

            def at_once(state: Array, places: Array, units: Array) -> tuple[Array, Array]:
                strata = at(self.numbers, units)
                return state, shuffle_strata(key, at(ranks, units), strata, sizes, draws, capacity) < at(in_x, strata)[
                    :, None
                ]

            return Labeller(xp.int32(0), at_once)

        draw_words, place_words = cell_words(key, draws, capacity)

        # A stratum's line of the table holds the units that each draw still needs, and last the units that are left.
        def one_unit(table: Array, unit: tuple[Array, Array]) -> tuple[Array, Array]:
            word, stratum = unit
            line = lax.dynamic_index_in_dim(table, stratum, keepdims=False, allow_negative_indices=False)
            taken = _lot(word + draw_words, as_float(xp.maximum(line[-1], 1))) < line[:-1]
            # Without the barrier, XLA copies the table at every step.
            # It must hold one array, since XLA aborts the process on a barrier of several in a small loop.
            taken = xp.append(taken, True)
            line, taken = lax.optimization_barrier(xp.stack([line - taken, taken]))
            table = replace_row(table, stratum, line)
            return table, taken[:-1] > 0

        def in_turn(table: Array, places: Array, units: Array) -> tuple[Array, Array]:
            words = at(place_words, xp.minimum(places, capacity - 1))
            return lax.scan(one_unit, table, (words, at(self.numbers, units)))

        return Labeller(
            xp.where(indices(len(draw_words) + 1)[None] < len(draw_words), in_x[:, None], sizes[:, None]), in_turn
        )

    def strata(self, counts: Counts, capacity: int) -> Strata:
        in_x, sizes = self._tally(counts[0]), self._tally(sum(counts))
        return Strata.of(self.numbers, at(in_x, self.numbers), at(sizes, self.numbers), sum(counts), self.room)

    def classes(self, counts: Counts, capacity: int) -> Classes:
        # The i-th unit of x in a stratum is paired with the i-th of y, so that the mix of strata tells nothing.
        place, bins = indices(capacity), self._bins(counts)
        y_bin = 2 * self.numbers + 1
        has_partner = (place < counts[0]) & (bins.ranks < at(bins.sizes, y_bin))
        partners = at(bins.order, xp.where(has_partner, at(bins.starts, y_bin) + bins.ranks, 0))
        pairs = xp.maximum(has_partner.sum(dtype=xp.int32), 1)
        x_units = at(xp.argsort(~has_partner, stable=True), pair_of(place, pairs))
        return xp.where(place < pairs, x_units, at(partners, x_units)), (pairs, pairs), Paired()

    def stratum_numbers(self, n: int, m: int) -> np.ndarray:
        return np.asarray(self.numbers)

    def stratum_count(self, n: int, m: int) -> int:
        return int(self.numbers.max()) + 1

    def table(self, n: int) -> np.ndarray:
        strata = int(self.numbers.max()) + 1
        return np.stack([np.bincount(side, minlength=strata) for side in np.split(self.numbers, [n])])

    def memory(self, rows: int, d: int, permutations: int) -> int:
        return 12 * (self.room * permutations + rows * d)  # Each stratum keeps a count for each permutation.

    def describe(self) -> str:
        strata = int(self.numbers.max()) + 1
        return ", within one stratum" if strata == 1 else f", within {strata:,} strata"

    def describe_units(self, n: int, m: int, units: str) -> str:
        return f"{n} and {m} {units} within their strata"

    def smallest_pvalue(self, n: int, tested: tuple[int, int], symmetric: bool, of_method: float) -> float:
        table = self.table(n)
        table = np.ceil(table * np.array(tested)[:, None] / table.sum(1, keepdims=True))
        ties = 2 if symmetric and np.array_equal(*table) else 1
        return max(of_method, ties * _chance_of_one_labelling(table))

    def independent_parts(self, n: int, m: int) -> list[np.ndarray | slice]:
        # The rows of a stratum are alike and lie together, which would look like dependence. So one is taken alone.
        rows = np.flatnonzero(self.numbers == self.table(n).min(0).argmax())
        return [rows[rows < n], rows[rows >= n]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class KSamples(_Numbered):
    """More than two samples, all of whose labels are permuted. The `chosen` one counts as x, and the rest as y.

    With one key, the labellings for the different choices are parts of the same permutations.
    """

    kind = "several"
    noun = "more than two samples"
    one_contrast = False

    contrasts: Count = 0
    chosen: Count = 0

    def contrasting(self, sample: Array) -> Self:
        return dataclasses.replace(self, chosen=sample)

    def labeller(self, key: Array, counts: Counts, capacity: int, draws: Size) -> Labeller:
        # The chosen sample gets the units that a permutation puts after those of the earlier samples.
        total = sum(counts)
        before = xp.where(indices(self.room) < self.chosen, self._tally(total), 0).sum(dtype=xp.int32)
        earlier = _random_subsets(key, before, total, capacity, draws)
        so_far = _random_subsets(key, before + self.x_count(counts), total, capacity, draws)

        def label(state: Array, places: Array, units: Array) -> tuple[Array, Array]:
            earlier_state, taken_earlier = earlier.label(state[0], places, units)
            so_far_state, taken = so_far.label(state[1], places, units)
            return xp.stack([earlier_state, so_far_state]), taken & ~taken_earlier

        return Labeller(xp.stack([earlier.start, so_far.start]), label)

    def observed(self, counts: Counts, units: Array) -> Array:
        return at(self.numbers, units) == self.chosen

    def x_count(self, counts: Counts) -> Count:
        return at(self._tally(sum(counts)), self.chosen)

    def classes(self, counts: Counts, capacity: int) -> Classes:
        total = sum(counts)
        side = xp.where(indices(capacity) < total, xp.int32(self.numbers != self.chosen), 2)
        n = xp.maximum(self.x_count(counts), 1)
        return xp.argsort(side, stable=True), (n, total - n), Independent()

    @property
    def sample_count(self) -> int:
        return int(self.contrasts)

    def sizes(self, n: int, m: int) -> list[int]:
        return self.table(n).ravel().tolist()

    def table(self, n: int) -> np.ndarray:
        return np.bincount(self.numbers, minlength=self.sample_count)[:, None]

    def memory(self, rows: int, d: int, permutations: int) -> int:
        return 12 * self.room * rows  # Each sample has a score for each row.

    def describe_units(self, n: int, m: int, units: str) -> str:
        return f"{n + m} {units} of {self.sample_count} samples"

    def smallest_pvalue(self, n: int, tested: tuple[int, int], symmetric: bool, of_method: float) -> float:
        return _chance_of_one_labelling(np.ceil(self.table(n) * sum(tested) / len(self.numbers)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RepeatedMeasures(KSamples):
    """More than two samples with a unit for each subject. A subject's labels are rotated by a random number of places.

    Rotations form a group, as all permutations do, so the test is exact, and they need one draw for each subject.
    """

    noun = "repeated measures"
    schemes = ("several", "pairs")

    @classmethod
    def of(cls, samples: int, rows: int, group: int) -> Self:
        """Build it for so many samples of so many rows each."""
        design = cls._of_runs(np.arange(samples), np.full(samples, rows))
        subjects = np.tile(np.arange(rows, dtype=np.int32) // group, samples)
        return dataclasses.replace(
            design, arrays=design.arrays | {"subjects": subjects}, contrasts=samples, group=group
        )

    def labeller(self, key: Array, counts: Counts, capacity: int, draws: Size) -> Labeller:
        # A split may have left a subject only some of its units, so they are counted here.
        place = indices(capacity)
        subjects = xp.where(place < sum(counts), self.arrays["subjects"], np.iinfo(np.int32).max)
        order = xp.argsort(subjects, stable=True)
        starts, ends = (
            xp.searchsorted(at(subjects, order), subjects, side=side).astype(xp.int32) for side in ("left", "right")
        )
        ranks = set_at(xp.zeros_like(place), order, place, distinct=True) - starts
        is_chosen = at(self.numbers, order) == self.chosen
        draw_words, subject_words = cell_words(key, draws, capacity)

        def label(state: Array, places: Array, units: Array) -> tuple[Array, Array]:
            start, size = at(starts, units)[:, None], at(ends - starts, units)[:, None]
            turned = at(ranks, units)[:, None] + _lot(at(subject_words, start) + draw_words[None], as_float(size))
            return state, at(is_chosen, start + xp.where(turned < size, turned, turned - size))

        return Labeller(xp.int32(0), label)

    def shuffle(self, key: Array, counts: Counts, capacity: int) -> Array:
        place = indices(capacity)
        side = xp.int32(place >= counts[0]) + (place >= sum(counts))
        words = at(random_words(key, capacity), xp.minimum(self.arrays["subjects"], capacity - 1))
        return lax.sort((side, words, place), num_keys=3)[2]

    def describe(self) -> str:
        return ", as repeated measures"

    def smallest_pvalue(self, n: int, tested: tuple[int, int], symmetric: bool, of_method: float) -> float:
        return float(self.sample_count) ** (symmetric - tested[0])

    def independent_parts(self, n: int, m: int) -> list[np.ndarray | slice]:
        return []


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Joint(Design):
    """One sample of two variables, for a test of independence. The first `x_width` columns are one variable.

    Its null re-pairs the two variables, and there are no labels to redraw.
    """

    kind = "joint"
    noun = "independence"
    sample_count = 1

    x_width: int = dataclasses.field(default=1, metadata={"static": True})

    def labeller(self, key: Array, counts: Counts, capacity: int, draws: Size) -> Labeller:
        raise TypeError("One sample has no labels to redraw. A test of independence re-pairs its two variables.")

    @property
    def second_variable(self) -> int:
        return self.x_width

    def sizes(self, n: int, m: int) -> list[int]:
        return [n]

    def smallest_pvalue(self, n: int, tested: tuple[int, int], symmetric: bool, of_method: float) -> float:
        return 0  # Even the fewest rows allowed have more than 20 pairings.

    def independent_parts(self, n: int, m: int) -> list[np.ndarray | slice]:
        return []


INDEPENDENT = Independent()
PAIRED = Paired()


def design_of_samples(sizes: Sequence[int]) -> Design:
    """Return the design of two or more independent samples of these sizes."""
    if len(sizes) == 2:
        return INDEPENDENT
    return dataclasses.replace(KSamples._of_runs(np.arange(len(sizes)), np.array(sizes)), contrasts=len(sizes))


def pair_of(units: Array, n: Count) -> Array:
    """Return the number of the pair that each pooled unit is in, when there are n pairs."""
    return xp.where(units < n, units, units - n)


def _random_subsets(key: Array, n: Count, total: Count, capacity: int, draws: Size) -> Labeller:
    """Take n of the `total` units in each draw. With one key, those for a smaller n are among those for a larger."""
    start = xp.full(room_of(draws), n, xp.int32)
    if not on_cpu():
        # These are the units that a random permutation puts first. That is more work, but has few sequential steps.
        def at_once(needed: Array, places: Array, units: Array) -> tuple[Array, Array]:
            return needed, swap_or_not(key, places[:, None], total, capacity, (1, draws)) < n

        return Labeller(start, at_once)

    draw_words, place_words = cell_words(key, draws, capacity)

    def in_turn(needed: Array, places: Array, units: Array) -> tuple[Array, Array]:
        words = at(place_words, xp.minimum(places, capacity - 1))
        left = as_float(xp.maximum(total - places, 1))
        return take_while_needed(needed, lambda word, left: _lot(word + draw_words, left), words, left)

    return Labeller(start, in_turn)


def _lot(words: Array, left: Array) -> Array:
    """Draw a whole number below the units that are `left`.

    Taking a unit if that is below the number still needed is selection sampling (Fan, Muller and Rezucha, 1962).
    """
    return (as_uniform(scramble(words)) * left).astype(xp.int32)


def _chance_of_one_labelling(table: np.ndarray) -> float:
    """Return one over the product of the multinomial coefficients of a (samples, strata) table of counts."""
    return float(np.exp(scipy.special.gammaln(table + 1).sum() - scipy.special.gammaln(table.sum(0) + 1).sum()))
