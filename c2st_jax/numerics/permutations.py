"""The resampled nulls: relabellings of two or more samples, sign flips, and re-pairings of two variables.

Draw 0 is always the observed data. It takes the same code path as the other draws, and so is rounded as they are.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch
from c2st_jax.core.loops import block_rows, fold_blocks, in_blocks
from c2st_jax.core.padded import Size, masked, room_of, value_of
from c2st_jax.core.primitives import at, count_below, map_together, matmul, reduce_over, set_at
from c2st_jax.core.random import cell_words, choose, random_words, scramble, subkeys, swap_or_not
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import Count, as_float, ceil_div, indices, least, mean_of, quotient, rows_of_units
from c2st_jax.numerics.ranks import sort_keys

T = TypeVar("T")
AddBlock = Callable[["Relabelled", T], T]
EPS = float(np.finfo(np.float32).eps)
# A block has a cell for each of its rows and each resample. It has about this many, unless its rows would be too few.
_CPU_CELLS = 2**17
_ACCELERATOR_CELLS = 2**20
_FEWEST_BLOCK_ROWS = 64
# `draw_pairings` needs at least this many units.
FEWEST_ROWS = 4


class PValue(NamedTuple):
    """A p-value's natural logarithm, and the number of resamples behind it, or 0 for a formula. Both are scalars."""

    log: Array
    resamples: Array

    @classmethod
    def from_formula(cls, log: Array) -> "PValue":
        """Return the `PValue` with this natural logarithm and no resamples."""
        return cls(xp.asarray(log, xp.float32), xp.int32(0))


def resampled_pvalue(statistics: Array, tolerance: Array | float, permutations: Size | None = None) -> PValue:
    """Rank the observed statistic among B resampled ones, where larger means more different.

    Args:
        statistics: (1 + B,) values, with the observed one first.
        tolerance: how far rounding can move a statistic. A resample that falls short by no more than this reaches it.
        permutations: B, if further values follow the resamples as padding.

    Returns:
        (1 + c) / (1 + B), where c resamples reach the observed value (Phipson and Smyth, 2010). Any NaN gives NaN.
    """
    draws = len(statistics) if permutations is None else permutations + 1
    reached = xp.sum(masked(statistics >= statistics[0] - tolerance, draws, fill=False), dtype=xp.float32)
    log = xp.where(
        masked(xp.isnan(statistics), draws, fill=False).any(), xp.nan, xp.log(reached / as_float(value_of(draws)))
    )
    return PValue(log, xp.int32(value_of(draws) - 1))


def reaching_counts(statistics: Array, tolerances: Array, permutations: Size) -> Array:
    """Count, for each of (tests, 1 + B) statistics, the draws of its test that reach it."""
    draws = permutations + 1

    def of_test(values: Array, tolerance: Array) -> Array:
        ordered = lax.sort(sort_keys(masked(values, draws, fill=-np.inf)), is_stable=False)
        return len(values) - count_below(ordered, sort_keys(values - tolerance), len(values))

    return map_together(of_test, statistics, tolerances)


def resampling_rows(capacity: int, resamples: Size) -> int:
    """Choose the rows of a block that has a cell for each resample."""
    cpu = max(_CPU_CELLS >> room_of(resamples).bit_length(), _FEWEST_BLOCK_ROWS)
    accelerator = max(_ACCELERATOR_CELLS >> room_of(resamples).bit_length(), _FEWEST_BLOCK_ROWS)
    return block_rows(capacity, cpu=cpu, accelerator=accelerator)


def most_block_cells(resamples: int) -> int:
    return max(_ACCELERATOR_CELLS, _FEWEST_BLOCK_ROWS * resamples)


class Relabelled(NamedTuple):
    """One numbered block of units. `is_x` is (units, 1 + permutations), and is false for units that are not `real`."""

    number: Array
    units: Array
    real: Array
    is_x: Array


def fold_relabellings(
    key: Array, batch: Batch, add: AddBlock[T], state: T, permutations: Size, size: int, order: Array | None = None
) -> T:
    """Run `state = add(block, state)` over blocks of `size` units, which are visited in `order`, in bounded memory."""
    of_units = batch.units()
    design, counts, total, capacity = of_units.design, of_units.counts, of_units.total, of_units.capacity
    is_observed = (indices(room_of(permutations) + 1) == 0)[None]
    labeller = design.labeller(key, counts, capacity, permutations + 1)

    def add_block(number: Array, carried: tuple[Array, T]) -> tuple[Array, T]:
        drawing, state = carried
        places = number * size + indices(size)
        units, real = xp.minimum(places, capacity - 1), places < total
        units = units if order is None else at(order, units)
        drawing, drawn = labeller.label(drawing, places, units)
        is_x = xp.where(is_observed, design.observed(counts, units)[:, None], drawn) & real[:, None]
        return drawing, add(Relabelled(number, units, real, is_x), state)

    return fold_blocks(add_block, (labeller.start, state), total, size, capacity)[1]


def relabellings(key: Array, batch: Batch, permutations: Size, size: int, order: Array | None = None) -> Array:
    """Redraw the labels of a batch's units, which are its rows or groups, as its design allows.

    Args:
        key: a JAX random key.
        batch: the samples.
        permutations: the number of draws.
        size: the units in each block of the result. `batch.units().capacity` gives one block.
        order: the units in the order in which to list them, with the real ones first. By default it is the batch's.

    Returns:
        (blocks, size, 1 + permutations) booleans, true for x and false for y and padding. Draw 0 is the observed one.
    """
    start = xp.zeros((ceil_div(batch.capacity // batch.group, size), size, room_of(permutations) + 1), bool)
    return fold_relabellings(
        key, batch, lambda block, labels: set_at(labels, block.number, block.is_x), start, permutations, size, order
    )


def permuted_sums(key: Array, batch: Batch, permutations: Size) -> Array:
    """Add up the rows that count as x under each of the `relabellings`, without storing the labels.

    Args:
        key: a JAX random key.
        batch: samples without groups, such as `batch.units()`.
        permutations: the number of draws.

    Returns:
        (d, 1 + permutations) sums, with the observed ones in column 0.
    """

    def add(block: Relabelled, sums: Array) -> Array:
        return sums + matmul(at(batch.rows, block.units).T, block.is_x.astype(xp.float32))

    start = xp.zeros((batch.d, room_of(permutations) + 1), xp.float32)
    return fold_relabellings(key, batch, add, start, permutations, resampling_rows(batch.capacity, permutations))


def sum_tolerance(values: Array) -> Array:
    """Estimate how far float32 rounding can move a sum of some rows, as the tolerance of `resampled_pvalue`.

    Args:
        values: a (rows, k) array, with zeros in the padding.

    Returns:
        A scalar Euclidean length: a heuristic 8 epsilons of the sum of the absolute values.
    """
    return 8 * EPS * xp.linalg.norm(xp.abs(values).sum(0))


def centred(batch: Batch) -> Batch:
    """Subtract from each row the mean of its pair or stratum, or else that of all the rows.

    Args:
        batch: samples without groups, such as `batch.units()`.

    Returns:
        A batch of the same shape, whose `permuted_sums` are zero on average.
    """
    if batch.design.stratified:
        return batch.with_rows(batch.strata().centred(batch.rows))
    return batch.with_rows(batch.rows - mean_of(batch.rows, batch.total)[None])


def between_samples(batch: Batch, squared_distance: Callable[[Batch], T]) -> T:
    """Extend a squared distance between two means to any number of samples, as the analysis of variance does.

    Args:
        batch: two or more samples.
        squared_distance: maps the batch, with one sample counted as x and the rest as y, to an array or a tuple of
            arrays. It must use one key for all the samples, so that their draws are parts of the same permutations.

    Returns:
        For two samples, `squared_distance(batch)`. For more, arrays of the same shapes: the squared distance from each
        sample's mean to the pooled mean, averaged with the samples' sizes as weights.
    """
    if batch.design.one_contrast:
        return squared_distance(batch)

    def of_sample(sample: Array) -> T:
        chosen = contrasting(batch, sample)
        strata = chosen.strata()
        # The pooled mean lies y's share of the way from the mean of x to that of y.
        weight = strata.x_shares[0] * strata.y_shares[0] ** 2
        return jax.tree.map(lambda value: xp.where(weight > 0, weight * value, 0), squared_distance(chosen))

    return over_samples(batch, of_sample)


def contrasting(batch: Batch, sample: Array) -> Batch:
    """Return the batch in which this one of several samples counts as x."""
    return dataclasses.replace(batch, design=batch.design.contrasting(sample))


def over_samples(batch: Batch, of_sample: Callable[[Array], T], combine: Callable[[T, T], T] | None = None) -> T:
    """Call `of_sample` with the number of each of several samples, and add up the results, or else combine them."""
    return reduce_over(batch.design.contrasts, of_sample, combine or functools.partial(jax.tree.map, operator.add))


def draw_rows(key: Array, count: Count, capacity: int, most: int) -> tuple[Array, Count]:
    """Draw up to `most` of the first `count` rows without regard to labels. Return their positions and their number."""
    return choose(key, count, min(capacity, most), capacity), least(count, most)


def flipped_sums(key: Array, values: Array, count: Count, flips: Size) -> Array:
    """Return the (k, 1 + flips) sums under random signs of (rows, k) values, which are zero from row `count` on."""
    size = resampling_rows(len(values), flips)
    resampled = (indices(room_of(flips) + 1) > 0)[None]
    flip_words, row_words = cell_words(key, flips + 1, len(values))
    words, parts = in_blocks(row_words, size), in_blocks(values, size)

    def add(block: Array, sums: Array) -> Array:
        negative = (scramble(words[block][:, None] + flip_words[None]) >> 31 == 1) & resampled
        return sums + matmul(parts[block].T, xp.where(negative, xp.float32(-1), xp.float32(1)))

    return fold_blocks(add, xp.zeros((values.shape[1], len(flip_words)), xp.float32), count, size, len(values))


def sign_flip_pvalue(statistics: Array, values: Array, flips: Size, log_bound: Array | None) -> PValue:
    """Rank statistics of the `flipped_sums` of these values, unless a proven bound on the tail is decisive."""
    pvalue = resampled_pvalue(statistics, sum_tolerance(values), flips)
    if log_bound is None:
        return pvalue
    # The bound decides if no flip reached the statistic and it is below 1e-6. This stays valid: at levels above the
    # flips' floor they decide, and below it only the bound can reject.
    floor = -xp.log(pvalue.resamples.astype(xp.float32) + 1)
    decisive = (pvalue.log < floor + 0.1) & (log_bound < xp.minimum(floor, float(np.log(1e-6))))
    return PValue(xp.where(decisive, log_bound, pvalue.log), xp.where(decisive, 0, pvalue.resamples))


def swap_at_random(key: Array, x: Array, y: Array, group: int = 1) -> tuple[Array, Array, Array]:
    """Swap each pair of units on the toss of a coin. Return both sides, and a sign that is -1 for each swapped row."""
    # Rounding depends on a row's position in an array. Computed in place, f(x) - f(y) can have a tiny error of one
    # sign in every pair, which a sign-flip null would take for a difference.
    swapped = xp.repeat(random_words(key, len(x) // group) >> 31 == 1, group)
    first, second = xp.where(swapped[:, None], y, x), xp.where(swapped[:, None], x, y)
    return first, second, xp.where(swapped, xp.float32(-1), xp.float32(1))


def group_means(values: Array, group: int) -> Array:
    """Average each `group` consecutive rows."""
    return values if group == 1 else values.reshape(-1, group, *values.shape[1:]).mean(1)


class Pairings(NamedTuple):
    """Random re-pairings of y with x. Pairing b is order number `order[b]`, shifted cyclically by `shift[b]`.

    Drawing a whole permutation costs more than most statistics do. So a few `orders` of the `rows` rows lie end to end,
    the observed one first, and each stands for all its shifts. When the rows are in random order and the variables are
    independent, the observed pairing is equally likely to be any of these, and so the p-value is exact.
    """

    orders: Array
    order: Array
    shift: Array
    rows: Count
    permutations: Size
    group: int = 1

    @property
    def order_count(self) -> Count:
        return ceil_div(value_of(self.permutations) + 1, quotient(self.rows, self.group))

    def partners(self, order: Count, shift: Count, rows: Array) -> Array:
        """Return the row of y for each of these rows of x. A row of padding gets some real row."""
        moved = xp.minimum(rows, self.rows - 1) + shift
        return at(self.orders, order * self.rows + xp.where(moved < self.rows, moved, moved - self.rows))


def draw_pairings(key: Array, rows: Count, capacity: int, permutations: Size, group: int = 1) -> Pairings:
    """Return the observed pairing and so many others. Groups move whole, and keep the order of their rows."""
    if group > 1:
        units = draw_pairings(key, quotient(rows, group), capacity // group, permutations)
        return Pairings(rows_of_units(units.orders, group), units.order, units.shift * group, rows, permutations, group)
    order_key, choice_key = subkeys(key, 2)
    room = room_of(permutations)
    most_orders = (permutations + FEWEST_ROWS) // FEWEST_ROWS
    candidates = ceil_div(value_of(permutations) + 1, rows) * rows
    # Only samples smaller than the number of permutations need more than the observed order.
    place = indices(room + min(capacity, room))
    owner = xp.minimum(place // rows, value_of(most_orders) - 1)
    drawn = swap_or_not(order_key, place % rows, rows, capacity, (most_orders,), lambda words: at(words, owner))
    orders = xp.concatenate([xp.where(place < rows, place, drawn), indices(capacity)[len(place) :]])
    chosen = xp.pad(1 + choose(choice_key, candidates - 1, room, room + capacity), (1, 0))
    return Pairings(orders, chosen // rows, chosen % rows, rows, permutations)
