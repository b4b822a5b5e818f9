"""The padded batch that every built-in test sees, and the sizes for which a program is compiled."""

import dataclasses
from typing import Self

import jax
from jax import Array

from c2st_jax.core.designs import INDEPENDENT, Counts, Design, Strata
from c2st_jax.core.loops import pad_rows
from c2st_jax.core.padded import Fraction, Padded, Size
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.primitives import at
from c2st_jax.core.runners import xp
from c2st_jax.core.sizes import (
    Count,
    as_float,
    indices,
    least,
    rooms_of_split,
    round_up,
    rows_of_units,
    train_rows,
    zero_padding,
)

# Capacities grow eightfold or fourfold while padding costs less than compiling would, then twofold, then by eighths.
# A cell is one feature of one row. The thresholds are heuristics.
_LEAST_ON_CPU = 64
_LEAST_ON_ACCELERATOR = 4096
_LEAST_WHEN_WIDE = 8
_NARROW_FEATURES = 4
_NARROW_ROWS = 4096
_COARSE_ROWS = 2**14
_COARSE_CELLS = 2**20
_FINE_CELLS = 2**24
_ACCELERATOR_PADDING_CELLS = 2**15


@dataclasses.dataclass(frozen=True, init=False)
class Shape:
    """The size of one trial, as a method's `validate`, `memory` and `cpu_width` get it.

    Attributes:
        n: the rows of x.
        m: the rows of y.
        d: the features.
        design: how the rows were drawn. `group=` is short for independent groups of so many rows.

    Examples:
        >>> import c2st_jax as cj
        >>> small, large = cj.Shape(n=100, m=100, d=3), cj.Shape(n=150, m=120, d=3)
        >>> small.capacity() == large.capacity(), small.filled() == large.filled()  # so they share a program
        (True, True)
    """

    n: int
    m: int
    d: int
    design: Design

    def __init__(self, n: int, m: int, d: int, group: int = 1, design: Design = INDEPENDENT) -> None:
        vars(self).update(n=n, m=m, d=d, design=design if group == 1 else design.in_groups(group))

    @property
    def group(self) -> int:
        """The rows in each group of dependent rows, or 1."""
        return self.design.group

    @property
    def scheme(self) -> Design:
        """The design, whose `kind` is the word that a method's `schemes` have for it."""
        return self.design

    def capacity(self, cpu: bool = True) -> int:
        """Work out the rows of the padded batch. All the sizes with one capacity share a program.

        Args:
            cpu: False for an accelerator, which small trials cannot fill, so that there they share one capacity.

        Returns:
            A number of rows, at least n + m.
        """
        rows = self.n + self.m
        size = _LEAST_ON_CPU if _LEAST_ON_CPU * self.d <= _COARSE_CELLS else _LEAST_WHEN_WIDE
        while size < rows:
            size *= self._growth(size)
        while not cpu and size < _LEAST_ON_ACCELERATOR and 4 * size * self.d <= _ACCELERATOR_PADDING_CELLS:
            size *= self._growth(size)
        if size * self.d > _FINE_CELLS:
            size = round_up(rows, size // 8)
        return round_up(size, self.group)

    def _growth(self, size: int) -> int:
        if self.d <= _NARROW_FEATURES and size < _NARROW_ROWS:
            return 8
        if size == _LEAST_ON_CPU and self.d > 2 * size:  # Fewer rows than features make the linear algebra cheap.
            return 2
        return 4 if _LEAST_ON_CPU <= size < _COARSE_ROWS and 4 * size * self.d <= _COARSE_CELLS else 2

    def filled(self, cpu: bool = True) -> "Shape":
        """Find the largest samples of about equal size that share this shape's programs.

        Args:
            cpu: as in `capacity`.

        Returns:
            Their `Shape`.
        """
        capacity = self.capacity(cpu)
        return dataclasses.replace(self, n=capacity // 2, m=capacity - capacity // 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, init=False)
class Batch:
    """The samples of one trial, one after another in an array of fixed capacity.

    The padding lets one compiled program serve many sizes.

    Attributes:
        rows: (capacity, d). The rows of x, then those of y, then zeros.
        counts: the rows of each sample. They may be traced, so use them in masks and loops, never in shapes.
        design: how the rows were drawn. It follows them through every shuffle and split. `group=` sets its units.
        real_d: how many of the features are real, if the rest are zeros. Only the built-in methods get such a batch.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> batch = cj.Batch.of(np.zeros((6, 1)), np.ones((4, 1)))
        >>> batch.n, batch.m, batch.d, batch.capacity > batch.total, int(batch.is_y.sum())
        (6, 4, 1, True, 4)
        >>> batch.means(batch.rows[:, 0]).tolist()
        [0.0, 1.0]
        >>> training, rest = batch.split(0.5)
        >>> training.counts, rest.counts
        ((3, 2), (3, 2))
    """

    rows: Array
    counts: Counts
    design: Design
    real_d: Count | None

    def __init__(
        self,
        rows: Array,
        counts: Counts,
        group: int | None = None,
        design: Design = INDEPENDENT,
        real_d: Count | None = None,
    ) -> None:
        design = design if group is None else design.in_groups(group)
        vars(self).update(rows=rows, counts=counts, design=design, real_d=real_d)

    @classmethod
    def of(cls, x: Array, y: Array, group: int = 1) -> Self:
        """Pad two samples into a batch.

        Args:
            x: an (n, d) array.
            y: an (m, d) array.
            group: the rows in each run of dependent rows.

        Returns:
            The `Batch`.
        """
        capacity = Shape(len(x), len(y), x.shape[1], group).capacity(on_cpu())
        return cls(pad_rows(xp.concatenate([x, y]), capacity), (len(x), len(y)), group)

    @property
    def group(self) -> int:
        """Runs of this many rows are dependent, and move together. Such a run is a unit."""
        return self.design.group

    @property
    def rule(self) -> Design:
        """The design, by which the labels are redrawn under the null."""
        return self.design

    @property
    def n(self) -> Count:
        """The number of rows of x."""
        return self.counts[0]

    @property
    def m(self) -> Count:
        """The number of rows of y."""
        return self.counts[1]

    @property
    def total(self) -> Count:
        """The number of real rows."""
        return sum(self.counts[1:], self.counts[0])

    @property
    def capacity(self) -> int:
        """The number of rows, with the padding."""
        return len(self.rows)

    @property
    def d(self) -> int:
        """The number of features."""
        return self.rows.shape[1]

    @property
    def features(self) -> Size:
        """The number of real features, within the room of `d`."""
        return self.d if self.real_d is None else Padded(self.real_d, self.d)

    @property
    def is_x(self) -> Array:
        """Whether each row of the batch belongs to x."""
        return indices(self.capacity) < self.n

    @property
    def is_y(self) -> Array:
        """Whether each row of the batch belongs to y. The padding belongs to neither sample."""
        return ~self.is_x & (indices(self.capacity) < self.total)

    def means(self, values: Array) -> Array:
        """Average some values within each sample, leaving out the padding.

        Args:
            values: a (capacity, ...) array.

        Returns:
            A (2, ...) array: the mean over x, and that over y.
        """
        masks = (xp.expand_dims(mask, tuple(range(1, values.ndim))) for mask in (self.is_x, self.is_y))
        sums = (xp.where(mask, values, 0).sum(0) for mask in masks)
        return xp.stack([total / as_float(count) for total, count in zip(sums, self.counts, strict=True)])

    def with_rows(self, rows: Array) -> Self:
        """Replace the values of each row.

        Args:
            rows: a (capacity, features) array. Its padding is set to zero.

        Returns:
            The same samples with those values.
        """
        real_d = self.real_d if rows.shape[1:] == self.rows.shape[1:] else None
        return dataclasses.replace(self, rows=zero_padding(rows, self.total), real_d=real_d)

    def units(self) -> Self:
        """Average each group of dependent rows.

        Returns:
            The batch of the groups' means, whose rows are independent.
        """
        if self.group == 1:
            return self
        means = self.rows.reshape(-1, self.group, *self.rows.shape[1:]).mean(1)
        counts = tuple(count // self.group for count in self.counts)
        return type(self)(means, counts, 1, self.design.take(indices(len(means)) * self.group), self.real_d)

    def take(self, positions: Array, counts: Counts) -> Self:
        """Pick rows.

        Args:
            positions: those of the rows of x, then of y, then anything up to the new capacity.
            counts: how many belong to each sample.

        Returns:
            The batch of those rows.
        """
        positions = xp.minimum(positions, self.capacity - 1)
        taken = type(self)(at(self.rows, positions), counts, design=self.design.take(positions), real_d=self.real_d)
        return taken.with_rows(taken.rows)

    def _take_units(self, units: Array, counts: Counts) -> Self:
        return self.take(rows_of_units(units, self.group), counts)

    def shuffled(self, key: Array) -> Self:
        """Put each sample in random order. Groups stay whole, and pairs stay pairs.

        Args:
            key: a JAX random key.

        Returns:
            The shuffled batch.
        """
        units = self.units()
        return self._take_units(units.design.shuffle(key, units.counts, units.capacity), self.counts)

    def strata(self) -> Strata:
        """Say what redrawing the labels must hold fixed.

        Returns:
            The stratum of each unit.
        """
        units = self.units()
        return units.design.strata(units.counts, units.capacity)

    def observed(self) -> Array:
        """Give the labels of the data, to set against redrawn ones.

        Returns:
            (units,) booleans: those that count as x. Of several samples, that is the chosen one.
        """
        units = self.units()
        place = indices(units.capacity)
        return units.design.observed(units.counts, place) & (place < units.total)

    def to_learn_from(self) -> Self:
        """Reduce any design to two samples that differ only in what is tested, for a classifier to learn from.

        Strata give pairs from one stratum, so that their mix says nothing. Of several samples, the chosen one is x.

        Returns:
            A batch of x before y, in which each keeps the order of its rows.
        """
        units = self.units()
        classes = units.design.classes(units.counts, units.capacity)
        if classes is None:
            return self
        order, unit_counts, design = classes
        counts = tuple(count * self.group for count in unit_counts)
        return type(self)(self.rows, self.counts, self.group, design, self.real_d)._take_units(order, counts)

    def section(self, firsts: tuple[Count, Count], counts: tuple[Count, Count], capacity: int) -> Self:
        """Take consecutive rows of each sample.

        Args:
            firsts: the first row to take of x, and of y.
            counts: how many to take of each.
            capacity: that of the result.

        Returns:
            The batch of those rows.
        """
        place = indices(capacity)
        return self.take(place + xp.where(place < counts[0], firsts[0], self.n + firsts[1] - counts[0]), counts)

    def leading(self, rows: int) -> Self:
        """Take the first rows of each sample.

        Args:
            rows: the most to take in all, of which at most half come from each sample.

        Returns:
            The batch of those rows.
        """
        return self.section((0, 0), (least(self.n, rows // 2), least(self.m, rows // 2)), min(rows, self.capacity))

    def split(self, fraction: Fraction) -> tuple[Self, Self]:
        """Cut each sample in two, so that both parts keep the ratio of x to y. Shuffle first.

        Args:
            fraction: the share of the rows that train.

        Returns:
            The training batch, and the rest.
        """
        n, m = (train_rows(count, fraction, self.group) for count in self.counts)
        room, rest_room = rooms_of_split(self.capacity, fraction, self.group)
        rest = self.section((n, m), (self.n - n, self.m - m), rest_room + self.group)
        return self.section((0, 0), (n, m), room), rest

    def split_evenly(self, fraction: Fraction) -> tuple[Self, Self]:
        """Cut the larger sample to the size of the smaller, and then `split` both.

        Args:
            fraction: the share of the rows that train.

        Returns:
            The training batch, and the rest.
        """
        size = least(self.n, self.m)
        half = self.capacity // (2 * self.group) * self.group
        training = train_rows(size, fraction, self.group)
        room, rest_room = rooms_of_split(half, fraction, self.group)
        rest = self.section((training, training), (size - training, size - training), 2 * rest_room)
        return self.section((0, 0), (training, training), 2 * room), rest

    def side_by_side(self) -> tuple[Array, Array]:
        """Separate two samples of one size.

        Returns:
            x and y as two arrays of half the capacity, each padded with zeros.
        """
        place = indices(self.capacity // 2)
        return zero_padding(self.rows[: len(place)], self.n), zero_padding(at(self.rows, place + self.n), self.n)
