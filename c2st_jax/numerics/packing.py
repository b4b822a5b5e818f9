"""Packs rows of few features into small boxes, so that a search for neighbours can skip most of them."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core.loops import at, fold_rows, in_blocks
from c2st_jax.core.sizes import Count, as_float, ceil_div, indices, round_up
from c2st_jax.numerics.balls import FAR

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

    def nearest_first(self, queries: Array, radius_bits: Array) -> tuple[Array, Array]:
        """The leaves, by how far they lie outside the nearest of the queries' balls, and how many those reach."""
        gaps = (
            jnp.maximum(jnp.maximum(low[None] - column[:, None], column[:, None] - high[None]), 0)
            for low, high, column in zip(self.low, self.high, queries.T, strict=True)
        )
        # The factor covers rounding. Floats that are not negative are ordered as their bits are.
        squared = lax.bitcast_convert_type(0.9999 * functools.reduce(jnp.add, (gap**2 for gap in gaps)), jnp.int32)
        outside = fold_rows(jnp.minimum, jnp.maximum(jnp.clip(squared, 0, FAR) - radius_bits[:, None], 0))
        number = indices(len(outside))
        # A leaf's number takes the place of the last bits, which only brings it nearer.
        mask = (1 << (len(number) - 1).bit_length()) - 1
        keys = jnp.where(number < self.real, outside, np.iinfo(np.int32).max) & ~mask | number
        return lax.sort(keys, is_stable=False) & mask, jnp.sum(keys <= mask, dtype=jnp.int32)
