"""Sorting, searching and ranking, with ties and with padding.

Values become integer sort keys, which XLA sorts several times faster than floats. `pool` orders two samples of one
feature for the rank tests. `sorted_columns` and `midranks_among` rank any rows among some reference rows, feature by
feature, and `normal_scores` and `rank_cosines` turn those ranks into scores.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch
from c2st_jax.core.loops import pad_rows
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.primitives import at, count_below, map_together, sin_cos
from c2st_jax.core.runners import lax, on_numpy, xp
from c2st_jax.core.sizes import Count, as_float, either, indices, least, zero_padding

# The sorting network takes as many trials as one 512-bit vector holds of int32, and columns that stay in the cache.
LANES = 16
MOST_NETWORK_ROWS = 2**13
# A value counts as tied from this many rows on. Two can be an accident of float32, which other units would undo.
FEWEST_TIED = 3


def sort_keys(values: Array) -> Array:
    """Return integers in the order of the values. Floats of one sign are ordered by size as their bits are."""
    if not xp.issubdtype(values.dtype, xp.floating):
        return values.astype(xp.int32) if values.dtype == bool else values
    if values.dtype.itemsize == 8:
        bits = lax.bitcast_convert_type(values, xp.int64)
    else:
        bits = lax.bitcast_convert_type(values.astype(xp.float32), xp.int32)
    return xp.where(bits < 0, -(bits & xp.iinfo(bits.dtype).max), bits)  # This gives -0.0 the key of 0.0.


def from_sort_keys(keys: Array) -> Array:
    """Return the float32 values behind int32 keys."""
    return as_float(xp.sign(keys)) * lax.bitcast_convert_type(xp.abs(keys), xp.float32)


def padded_keys(values: Array, count: Count) -> Array:
    """Return the `sort_keys`, with the largest integer from place `count` of the last axis on."""
    keys = sort_keys(values)
    real = (indices(keys.shape[-1]) < count).reshape(*[1] * (keys.ndim - 1), -1)
    return xp.where(real, keys, np.array(xp.iinfo(keys.dtype).max, keys.dtype))


@jax.custom_batching.custom_vmap
def sort_integers(values: Array) -> Array:
    """Sort a vector. Under vmap, XLA would sort one trial after another on a CPU, so a network sorts them together."""
    return lax.sort(values, is_stable=False)


@sort_integers.def_vmap
def _sort_batch(count: int, batched: Sequence[bool], values: Array) -> tuple[Array, bool]:
    """Sort by Batcher's (1968) bitonic network. It has no branches, so one instruction serves all the trials."""
    if not (batched[0] and count == LANES and values.shape[1] <= MOST_NETWORK_ROWS and on_cpu()):
        return lax.sort(values, is_stable=False), batched[0]
    columns = values.T
    levels = (len(columns) - 1).bit_length()
    rows = xp.arange(1 << levels, dtype=xp.int32)

    def exchange(values: Array, stage: Array) -> tuple[Array, None]:
        run, gap = stage
        partners = at(values, rows ^ gap)
        takes_smaller = ((rows & run) == 0) == ((rows & gap) == 0)
        return xp.where(takes_smaller[:, None], xp.minimum(values, partners), xp.maximum(values, partners)), None

    stages = [(2 << level, 1 << step) for level in range(levels) for step in range(level, -1, -1)]
    padded = pad_rows(columns, len(rows), np.iinfo(columns.dtype).max)
    return lax.scan(exchange, padded, xp.array(stages, xp.int32))[0][: len(columns)].T, True


class Pooled(NamedTuple):
    keys: Array  # sorted, without their labels, and with the padding last
    tie_start: Array  # the first position of each row's tie
    tie_end: Array  # the position just after that tie
    total: Count

    def find(self, keys: Array) -> Array:
        """Return the first position of the tie that each of these keys belongs to."""
        return count_below(self.keys, keys, len(self.keys) - 1)

    @property
    def ends_tie(self) -> Array:
        """Mark the last position of each tie. Only there can the two distribution functions be compared."""
        return self.tie_end == indices(len(self.keys)) + 1

    @property
    def centred_ranks(self) -> Array:
        """Return twice each midrank's signed distance from the middle rank, which is an integer."""
        return zero_padding(self.tie_start + self.tie_end - self.total, self.total)

    @property
    def tied_share(self) -> Array:
        return zero_padding(self.tie_end - self.tie_start > 1, self.total).sum(dtype=xp.float32) / as_float(self.total)


def pool(keys: Array, total: Count) -> Pooled:
    """Sort without the labels. A sort that carries them is five times slower than finding one sample's rows later."""
    keys = lax.sort(keys) if on_numpy() else sort_integers(keys)
    position = indices(len(keys))
    changes = keys[1:] != keys[:-1]
    tie_start = lax.cummax(xp.where(xp.pad(changes, (1, 0)), position, 0))
    ends = xp.where(xp.pad(changes, (0, 1)), xp.minimum(position + 1, total), xp.int32(total))
    return Pooled(keys, tie_start, lax.cummin(ends, reverse=True), total)


def smaller_sample(keys: Array, batch: Batch) -> tuple[Array, Count]:
    """Return half a capacity of keys, which start with the smaller sample's, and that sample's size."""
    first = either(batch.n <= batch.m, 0, batch.n)
    extended = xp.concatenate([keys, keys[: len(keys) // 2]])
    return lax.dynamic_slice_in_dim(extended, first, len(keys) // 2), least(batch.n, batch.m)


def sorted_columns(reference: Array, count: Count) -> Array:
    """Return the sort keys of each column's first `count` values, in order, as (d, rows)."""
    return lax.sort(padded_keys(reference.T, count), is_stable=False)


def places_among(columns: Array, keys: Array) -> tuple[Array, Array]:
    """For each of the (d, rows) keys, count the `sorted_columns` that are below it, and those that are not above."""

    def of_column(column: Array, keys: Array) -> Array:
        return count_below(column, xp.stack([keys, keys + 1]), len(column))

    places = map_together(of_column, columns, keys)
    return places[:, 0], places[:, 1]


def midranks_of(start: Array, end: Array, count: Count) -> Array:
    """Turn `places_among` `count` reference rows into midranks over count + 1, which lie within (0, 1)."""
    return (as_float(start + end) + 1) / as_float(2 * count + 2)


def midranks_among(columns: Array, count: Count, rows: Array) -> Array:
    """Return each value's midrank among the `sorted_columns` of `count` reference rows, as (d, rows)."""
    return midranks_of(*places_among(columns, sort_keys(rows.T)), count)


def normal_scores(midranks: Array) -> Array:
    """Return the normal quantiles of midranks in (0, 1), which are the scores of van der Waerden (1952)."""
    return 2**0.5 * lax.erf_inv(2 * midranks - 1)


def rank_cosines(midranks: Array, count: int) -> Array:
    """Return cos(pi j u) for j from 1 to `count` and (d, rows) midranks u, as (d, count, rows)."""
    # These are orthogonal on (0, 1), and play the part of the polynomials in Neyman's (1937) smooth test.
    return sin_cos(math.pi * xp.arange(1, count + 1, dtype=xp.float32)[None, :, None] * midranks[:, None])[1]


def signed_ranks(differences: np.ndarray) -> np.ndarray:
    """Return twice the mid-rank, less one, of each size among those that are not zero, with the difference's sign."""
    sizes = np.abs(differences)
    ordered = np.sort(sizes[sizes > 0])
    return np.sign(differences) * (ordered.searchsorted(sizes) + ordered.searchsorted(sizes, "right"))
