"""Moves strata onto one another, so that the gaps between them do not hide a change of spread or shape within them."""

import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core import Batch
from c2st_jax.core.labels import WithinStrata
from c2st_jax.core.loops import at
from c2st_jax.core.sizes import indices, mean_of
from c2st_jax.numerics.ranks import from_sort_keys, sort_keys

# Smaller strata lose most of their spread with their centre: the rows of a pair become mirror images.
_FEWEST_UNITS = 4


def aligned(batch: Batch) -> Batch:
    """Each stratum gets the centre of the largest. That ignores the labels, so a permutation test stays exact.

    Columns of two values keep their meaning as indicators. A batch without strata is returned as it is.
    """
    if not isinstance(batch.rule, WithinStrata):
        return batch
    real, room = indices(batch.capacity) < batch.total, batch.rule.room
    numbers = jnp.where(real, batch.rule.numbers, room)
    sizes = jnp.zeros(room + 1, jnp.int32).at[numbers].add(1)[:room]
    centres = _centres(batch.rows, numbers, sizes)
    offsets = at(centres - at(centres, sizes.argmax())[None], batch.rule.numbers)
    values = jnp.where(real[:, None], batch.rows, batch.rows[:1])
    measured = ((values > values.min(0, keepdims=True)) & (values < values.max(0, keepdims=True))).any(0)
    large = mean_of(batch.strata().sizes, batch.total // batch.group) >= _FEWEST_UNITS
    return batch.with_rows(jnp.where((measured & large)[None], batch.rows - offsets, batch.rows))


def _centres(rows: Array, numbers: Array, sizes: Array) -> Array:
    """(strata, d): a mean of four quantiles, which wild rows do not move. The padding has the highest number."""
    keys = sort_keys(rows.T)
    ordered = lax.sort((jnp.broadcast_to(numbers[None], keys.shape), keys), num_keys=2, is_stable=False)[1].T
    starts = jnp.cumsum(sizes, dtype=jnp.int32) - sizes
    lower = jnp.stack([sizes // 5, (sizes - 1) // 2])
    places = jnp.clip(starts[None] + jnp.concatenate([lower, sizes[None] - 1 - lower]), 0, len(rows) - 1)
    return (from_sort_keys(at(ordered, places)) / 4).sum(0)
