"""The padded batch that every built-in test sees."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from c2st_jax.core.labels import AmongSeveral, Exchangeable, LabelRule, WithinPairs, WithinStrata
from c2st_jax.core.loops import at, pad_rows
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.sizes import Count, Shape, as_float, indices, least, rows_of_units, train_rows, zero_padding
from c2st_jax.core.strata import Strata


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """The samples of one trial, one after another in an array of fixed capacity.

    Attributes:
        rows: (capacity, d). The rows of x, then those of y, then zeros.
        counts: the rows of each sample. They may be traced, so use them in masks and loops, never in shapes.
        group: runs of this many rows are dependent, and move together. Such a run is a unit.
        rule: how the labels are redrawn under the null.
    """

    rows: Array
    counts: tuple[Count, ...]
    group: int = dataclasses.field(default=1, metadata={"static": True})
    rule: LabelRule = dataclasses.field(default_factory=Exchangeable)

    @classmethod
    def of(cls, x: Array, y: Array, group: int = 1) -> Self:
        """The batch of (n, d) and (m, d) arrays."""
        capacity = Shape(len(x), len(y), x.shape[1], group).capacity(on_cpu())
        return cls(pad_rows(jnp.concatenate([x, y]), capacity), (len(x), len(y)), group)

    @property
    def n(self) -> Count:
        """The rows of x."""
        return self.counts[0]

    @property
    def m(self) -> Count:
        """The rows of y."""
        return self.counts[1]

    @property
    def total(self) -> Count:
        """The real rows."""
        return sum(self.counts[1:], self.counts[0])

    @property
    def capacity(self) -> int:
        """The real rows and the padding."""
        return len(self.rows)

    @property
    def d(self) -> int:
        """The features."""
        return self.rows.shape[1]

    @property
    def is_x(self) -> Array:
        """(capacity,) booleans."""
        return indices(self.capacity) < self.n

    @property
    def is_y(self) -> Array:
        """(capacity,) booleans."""
        return ~self.is_x & (indices(self.capacity) < self.total)

    def means(self, values: Array) -> Array:
        """(2, ...): the mean of (capacity, ...) values over x, and over y."""
        sides = (mask.reshape(-1, *[1] * (values.ndim - 1)) for mask in (self.is_x, self.is_y))
        sums = (jnp.where(side, values, 0).sum(0) for side in sides)
        return jnp.stack([total / as_float(count) for total, count in zip(sums, self.counts, strict=True)])

    def with_rows(self, rows: Array) -> Self:
        """The same samples with other values for each row. The padding is set to zero."""
        return dataclasses.replace(self, rows=zero_padding(rows, self.total))

    def units(self) -> Self:
        """The batch of the groups' means."""
        if self.group == 1:
            return self
        means = self.rows.reshape(-1, self.group, *self.rows.shape[1:]).mean(1)
        counts = tuple(count // self.group for count in self.counts)
        return type(self)(means, counts, 1, self.rule.take(indices(len(means)) * self.group))

    def take(self, positions: Array, counts: tuple[Count, ...]) -> Self:
        """The batch of the rows at these positions, of which each sample has these counts."""
        positions = jnp.minimum(positions, self.capacity - 1)
        taken = type(self)(at(self.rows, positions), counts, self.group, self.rule.take(positions))
        return taken.with_rows(taken.rows)

    def _take_units(self, units: Array, counts: tuple[Count, ...]) -> Self:
        return self.take(rows_of_units(units, self.group), counts)

    def shuffled(self, key: Array) -> Self:
        """Each sample in a random order of whole groups. Pairs stay pairs."""
        units = self.units()
        return self._take_units(units.rule.shuffle(key, units.counts, units.capacity), self.counts)

    def strata(self) -> Strata:
        """What the rule holds fixed, for each unit."""
        units = self.units()
        return units.rule.strata(units.counts, units.capacity)

    def observed(self) -> Array:
        """(units,) booleans: those that count as x in the data. Of several samples, that is the chosen one."""
        units = self.units()
        place = indices(units.capacity)
        return units.rule.observed(units.counts, place) & (place < units.total)

    def to_learn_from(self) -> Self:
        """Two samples, x before y, that differ only in what the rule tests. Each keeps the order of its rows.

        Strata give pairs from one stratum, so that their mix says nothing. Of several samples, the chosen one is x.
        """
        units = self.units()
        rule, place = units.rule, indices(units.capacity)
        if isinstance(rule, AmongSeveral):
            order = jnp.argsort(jnp.where(place < units.total, jnp.int32(~self.observed()), 2), stable=True)
            n = jnp.maximum(rule.x_count(units.counts), 1) * self.group
            return dataclasses.replace(self, rule=Exchangeable())._take_units(order, (n, self.total - n))
        if not isinstance(rule, WithinStrata):
            return self
        bins, of_y = rule.bins(units.counts), 2 * rule.numbers + 1
        has_partner = (place < units.n) & (bins.ranks < at(bins.sizes, of_y))
        partners = at(bins.order, jnp.where(has_partner, at(bins.starts, of_y) + bins.ranks, 0))
        pairs = jnp.maximum(has_partner.sum(dtype=jnp.int32), 1)
        firsts = at(jnp.argsort(~has_partner, stable=True), jnp.where(place < pairs, place, place - pairs))
        order = jnp.where(place < pairs, firsts, at(partners, firsts))
        return dataclasses.replace(self, rule=WithinPairs())._take_units(order, (pairs * self.group,) * 2)

    def section(self, firsts: tuple[Count, Count], counts: tuple[Count, Count], capacity: int) -> Self:
        """`counts` consecutive rows of each sample, from its row `firsts` on."""
        place = indices(capacity)
        return self.take(place + jnp.where(place < counts[0], firsts[0], self.n + firsts[1] - counts[0]), counts)

    def leading(self, rows: int) -> Self:
        """Up to that many rows, at most half of them from each sample."""
        return self.section((0, 0), (least(self.n, rows // 2), least(self.m, rows // 2)), min(rows, self.capacity))

    def split(self, fraction: float) -> tuple[Self, Self]:
        """The rows that train and the rest. Each sample is cut on its own, so both parts keep the class ratio."""
        n, m = (train_rows(count, fraction, self.group) for count in self.counts)
        room = train_rows(self.capacity, fraction, self.group)
        rest = self.section((n, m), (self.n - n, self.m - m), self.capacity - room + self.group)
        return self.section((0, 0), (n, m), room), rest

    def split_evenly(self, fraction: float) -> tuple[Self, Self]:
        """`split`, with the larger sample first cut to the size of the smaller."""
        size, half = least(self.n, self.m), self.capacity // (2 * self.group) * self.group
        kept, room = train_rows(size, fraction, self.group), train_rows(half, fraction, self.group)
        rest = self.section((kept, kept), (size - kept, size - kept), 2 * (half - room))
        return self.section((0, 0), (kept, kept), 2 * room), rest

    def side_by_side(self) -> tuple[Array, Array]:
        """Samples of one size as two arrays of half the capacity, each padded with zeros."""
        place = indices(self.capacity // 2)
        return zero_padding(self.rows[: len(place)], self.n), zero_padding(at(self.rows, place + self.n), self.n)
