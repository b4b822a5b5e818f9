"""The pooled order of two one-dimensional samples, with ties."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.numerics.sorting import at, count_leading, sort_integers


class Pooled(NamedTuple):
    """The pooled rows in sorted order, without their labels."""

    keys: Array  # sorted
    tie_start: Array  # the first position of each row's tie
    tie_end: Array  # one past its last position

    def find(self, keys: Array) -> Array:
        """The first position of the tie that each of these keys belongs to."""
        return count_leading(lambda i: at(self.keys, i) < keys, len(self.keys) - 1, keys.shape)

    @property
    def ends_tie(self) -> Array:
        """The only positions where the two distribution functions can be compared."""
        return self.tie_end == jnp.arange(1, len(self.keys) + 1)

    @property
    def centred_ranks(self) -> Array:
        """Twice each midrank's distance from the middle rank, which is an integer."""
        return self.tie_start + self.tie_end - len(self.keys)

    @property
    def tied_share(self) -> Array:
        return jnp.mean(self.tie_end - self.tie_start > 1, dtype=jnp.float32)


def sort_keys(values: Array) -> Array:
    """Integers in the order of the values. XLA sorts integers several times faster than floats."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values.astype(jnp.int32) if values.dtype == bool else values
    wide = values.dtype.itemsize == 8
    bits = lax.bitcast_convert_type(values if wide else values.astype(jnp.float32), jnp.int64 if wide else jnp.int32)
    return jnp.where(bits < 0, -(bits & jnp.iinfo(bits.dtype).max), bits)  # -0.0 equals 0.0


def from_sort_keys(keys: Array) -> Array:
    """The float32 values behind int32 keys."""
    return jnp.sign(keys) * lax.bitcast_convert_type(jnp.abs(keys), jnp.float32)


def pool(x_keys: Array, y_keys: Array) -> Pooled:
    # A sort that carries the labels along is five times slower than finding x's rows afterwards.
    keys = sort_integers(jnp.concatenate([x_keys, y_keys]))
    total = len(keys)
    position, changes = jnp.arange(total, dtype=jnp.int32), keys[1:] != keys[:-1]
    tie_start = lax.cummax(jnp.where(jnp.pad(changes, (1, 0)), position, 0))
    tie_end = lax.cummin(jnp.where(jnp.pad(changes, (0, 1)), position + 1, total), reverse=True)
    return Pooled(keys, tie_start, tie_end)


def sorted_columns(reference: Array) -> Array:
    """(d, rows): the sort keys of each column, in order."""
    return lax.sort(sort_keys(reference.T), is_stable=False)


def midranks_among(columns: Array, rows: Array) -> Array:
    """(d, rows): each value's midrank, within (0, 1), among the `sorted_columns` of some reference rows."""

    def of_column(column: Array, keys: Array) -> Array:
        below = count_leading(lambda i: at(column, i) < jnp.stack([keys, keys + 1]), len(column), (2, len(keys)))
        return ((below[0] + below[1]).astype(jnp.float32) + 1) / (2 * len(column) + 2)

    return jax.vmap(of_column)(columns, sort_keys(rows.T))


def normal_scores(midranks: Array) -> Array:
    return 2**0.5 * lax.erf_inv(2 * midranks - 1)
