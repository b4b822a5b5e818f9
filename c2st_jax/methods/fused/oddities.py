"""What is odd about a column's pooled values: ties, a value far commoner than its neighbours, and stray rows."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core.sizes import Count, as_float, indices, quotient
from c2st_jax.numerics.ranks import FEWEST_TIED, places_among

SPIKES, _SPIKE_CANDIDATES = 2, 128
# The outermost rows among which a gap is sought, and the standard deviations from which a value is far.
_OUTER_ROWS, _FAR = 32, 3.0


class Oddities(NamedTuple):
    spikes: Array  # (SPIKES, d): sort keys
    has_ties: Array  # (d,)
    cuts: Array  # (2, d): the middles of the widest gap among the lowest values, and among the highest
    gap_sizes: Array  # (2, d): each one's width times the rows beyond it, which is about 1 in a normal tail


def find_spikes(keys: Array, count: Count) -> tuple[Array, Array]:
    """The values of sorted (d, rows) keys whose ties most exceed their neighbours', and which columns have ties."""
    candidates = keys[:, quotient((2 * indices(_SPIKE_CANDIDATES) + 1) * count, jnp.int32(2 * _SPIKE_CANDIDATES))]
    start, end = places_among(keys, candidates)
    beside = jnp.concatenate([jnp.maximum(start - 1, 0), jnp.minimum(end, count - 1)], axis=1)
    first, last = places_among(keys, jnp.take_along_axis(keys, beside, 1, mode="promise_in_bounds"))
    lower, upper = jnp.split(last - first, 2, axis=1)
    size, usual = as_float(end - start), as_float(jnp.maximum(lower * (start > 0), upper * (end < count))) + 1
    surprise, spikes = jnp.where(size >= FEWEST_TIED, (size - usual) / jnp.sqrt(size + usual), -1e3), []
    for _ in range(SPIKES):
        spikes.append(jnp.take_along_axis(candidates, surprise.argmax(1)[:, None], 1, mode="promise_in_bounds"))
        surprise = jnp.where(candidates == spikes[-1], -1e4, surprise)
    return jnp.stack(spikes)[..., 0], (size >= FEWEST_TIED).any(1)


def outer_places(count: Count) -> Array:
    """(2, _OUTER_ROWS): the sorted places of the lowest and the highest rows, from the outside in."""
    inward = jnp.minimum(indices(_OUTER_ROWS), quotient(count, 4))
    return jnp.stack([inward, count - 1 - inward])


def widest_gaps(outer: Array) -> tuple[Array, Array]:
    """The cuts and sizes, from (2, rows, d) values: the extreme of all the rows, then those at `outer_places`."""
    beyond = np.maximum(np.arange(_OUTER_ROWS, dtype=np.float32), 1)[None, :, None]
    sizes = jnp.abs(outer[:, 1:] - outer[:, :-1]) * beyond
    widest = indices(_OUTER_ROWS)[None, :, None] == sizes.argmax(1, keepdims=True)
    return jnp.where(widest, outer[:, 1:] + outer[:, :-1], 0).sum(1) / 2, sizes.max(1)


def marks(oddities: Oddities, keys: Array, ties: Array, values: Array) -> Array:
    """(marks, d, rows) of 0 and 1: tied, at each spike, past the low and high gaps, and far out."""
    found = [ties >= FEWEST_TIED, *((keys == spike[:, None]) & (ties >= FEWEST_TIED) for spike in oddities.spikes)]
    found += [values < oddities.cuts[0, :, None], values > oddities.cuts[1, :, None]]
    return as_float(jnp.stack([*found, jnp.abs(values) > _FAR]))
