"""Packs rows of few features into small boxes, so that a search for neighbours can skip most of them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core.loops import at, in_blocks
from c2st_jax.core.sizes import Count, as_float, ceil_div, indices, round_up

LEAF_ROWS, MOST_PACKED_FEATURES = 32, 3
_ALIGNMENT = 2 * LEAF_ROWS


def packing_order(rows: Array, count: Count) -> Array:
    """Sort by the first feature into slabs, each slab by the next, and so on. The padding stays last.

    This is sort-tile-recursive packing (Leutenegger et al., 1997). It goes by ranks, so any law suits it.
    """
    d, place = rows.shape[1], indices(len(rows))
    slabs = jnp.ceil(as_float(ceil_div(count, _ALIGNMENT)) ** (1 / d)).astype(jnp.int32)
    last_run, order = round_up(ceil_div(count, slabs ** (d - 1)), _ALIGNMENT), place
    for feature in range(d):
        values = jnp.where(place < count, jnp.nan_to_num(at(rows[:, feature], order)), jnp.inf)
        keys = (place // (last_run * slabs ** (d - 1 - feature)), values) if feature else (values,)
        order = lax.sort((*keys, order), num_keys=len(keys), is_stable=False)[-1]
    return order


class Nearest(NamedTuple):
    """The leaves, nearest first, and the bits of a lower bound on each one's squared distance."""

    leaves: Array
    bounds: Array

    def count_within(self, radius_bits: Array) -> Array:
        return jnp.sum(self.bounds <= radius_bits, dtype=jnp.int32)


class Leaves(NamedTuple):
    """(d, leaves): the corners of the box around each run of `LEAF_ROWS` rows. The first `real` hold any."""

    low: Array
    high: Array
    real: Count

    @classmethod
    def around(cls, rows: Array, count: Count) -> "Leaves":
        real = (indices(len(rows)) < count)[:, None]
        low, high = (in_blocks(jnp.where(real, rows, far), LEAF_ROWS) for far in (jnp.inf, -jnp.inf))
        return cls(low.min(1).T, high.max(1).T, ceil_div(count, LEAF_ROWS))

    def nearest_first(self, queries: Array) -> Nearest:
        gaps = jnp.maximum(jnp.maximum(self.low - queries.max(0)[:, None], queries.min(0)[:, None] - self.high), 0)
        number = indices(gaps.shape[1])
        # The factor covers rounding. A leaf's number takes the place of the bound's last bits, which only lowers it.
        squared = jnp.where(number < self.real, jnp.minimum(jnp.nan_to_num(0.9999 * (gaps**2).sum(0)), 1e38), jnp.inf)
        mask = (1 << (len(number) - 1).bit_length()) - 1
        keys = lax.sort(lax.bitcast_convert_type(squared, jnp.int32) & ~mask | number, is_stable=False)
        return Nearest(keys & mask, keys & ~mask)
