"""What a label rule holds fixed, unit by unit."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from c2st_jax.core.loops import at
from c2st_jax.core.sizes import Count, as_float, indices


class Strata(NamedTuple):
    """For each unit: its stratum's number, size, and shares of x and of y. The shares are 0 in the padding.

    A pair is a stratum of two, and independent samples have one stratum. The numbers are below `room`.
    """

    numbers: Array
    sizes: Array
    x_shares: Array
    y_shares: Array
    room: int

    @classmethod
    def of(cls, numbers: Array, in_x: Count, sizes: Count, total: Count, room: int) -> Self:
        real, size = indices(len(numbers)) < total, jnp.maximum(as_float(sizes), 1)
        shares = (jnp.where(real, as_float(count) / size, 0) for count in (in_x, sizes - in_x))
        return cls(numbers, jnp.broadcast_to(size, real.shape), next(shares), next(shares), room)

    @property
    def information(self) -> Array:
        """The sum over the strata of n m / (n + m)."""
        return (self.x_shares * self.y_shares).sum()

    def at(self, units: Array, real: Array) -> Self:
        shares = (jnp.where(real, at(each, units), 0) for each in (self.x_shares, self.y_shares))
        return type(self)(at(self.numbers, units), at(self.sizes, units), next(shares), next(shares), self.room)

    def contrast(self, is_x: Array) -> Array:
        """(units, draws) labels less their chances. Over `information`, these weights give x's mean less y's."""
        return jnp.where(is_x, self.y_shares[:, None], -self.x_shares[:, None])

    def emphasis(self, other: Self) -> Array:
        """(units, other's units): 2 within a stratum, else 1. A kernel times this sees changes that cancel in all."""
        return 1 + as_float(self.numbers[:, None] == other.numbers[None])

    @property
    def emphasised(self) -> Array:
        """What `emphasis` adds to the weight of all two units, which is `information` squared."""
        return (jnp.zeros(self.room, jnp.float32).at[self.numbers].add(self.x_shares * self.y_shares) ** 2).sum()

    def centred(self, rows: Array) -> Array:
        """Each row less its stratum's mean. What is constant in a stratum becomes exactly zero, as the padding does."""
        real = (self.x_shares + self.y_shares > 0)[:, None]
        blank = jnp.zeros((self.room, rows.shape[1]), rows.dtype)
        largest = (blank - jnp.inf).at[self.numbers].max(jnp.where(real, rows, -jnp.inf))
        offsets = jnp.where(real, rows - at(largest, self.numbers), 0)
        return jnp.where(real, offsets - at(blank.at[self.numbers].add(offsets), self.numbers) / self.sizes[:, None], 0)


class Bins(NamedTuple):
    """Units sorted into numbered bins: each bin's size and first place in `order`, and each unit's rank in its own."""

    sizes: Array
    starts: Array
    order: Array
    ranks: Array

    @classmethod
    def of(cls, bins: Array, total: Count, room: int) -> Self:
        place = indices(len(bins))
        bins = jnp.where(place < total, bins, room)
        sizes, order = jnp.zeros(room + 1, jnp.int32).at[bins].add(1), jnp.argsort(bins, stable=True)
        starts = jnp.cumsum(sizes, dtype=jnp.int32) - sizes
        places = jnp.zeros_like(place).at[order].set(place, unique_indices=True)
        return cls(sizes, starts, order.astype(jnp.int32), places - at(starts, bins))
