"""Whole numbers and fractions that are data to a program, so that a sweep over them compiles once.

A field such as a width holds a Python number. In a study or a batch the engine swaps it for a `Padded`: arrays are then
sized by its `room`, which is compiled in, and what lies past its `value` is masked. The room follows from the value
alone, so a setting's result does not depend on what else is swept. The functions here take either form.
"""

import dataclasses
import fractions
from collections.abc import Sequence
from typing import Self

import jax
from jax import Array

from c2st_jax.core.runners import lax, xp

# A count is traced in the engine. Under a user's own `jit` and on NumPy it is a Python integer.
Count = int | Array

# With a denominator of at most 2^15, no product of a fraction with a remainder overflows int32.
_LARGEST_DENOMINATOR = 2**15


class Whole(int):
    """A number that all the trials of a chunk share. It stays one scalar under `vmap`, and so do its loops."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padded:
    """A count that is at most `room`. The `turns` of a loop size no array, and have a room of 1 unless they are 0."""

    value: Count
    room: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def within(cls, value: int, rooms: Sequence[int]) -> Self:
        return cls(Whole(value), room_for(value, rooms))

    @classmethod
    def turns(cls, value: int) -> Self:
        return cls(Whole(value), min(value, 1))

    def __add__(self, more: int) -> Self:
        return type(self)(self.value + more, self.room + more)

    def __sub__(self, fewer: int) -> Self:
        return self + -fewer

    def __floordiv__(self, divisor: int) -> Self:
        return type(self)(self.value // divisor, self.room // divisor)

    def __bool__(self) -> bool:
        return self.room > 0


Size = int | Padded


def room_for(value: int, rooms: Sequence[int]) -> int:
    """Return the least of the rising rooms that holds the value. Past the last, a room wastes under a quarter."""
    step = max((1 << (value - 1).bit_length()) // 8, 1)
    return next((room for room in rooms if room >= value), -(-value // step) * step)


def value_of(size: Size) -> Count:
    """Return the count in a field, whether or not the engine has padded it."""
    return size.value if isinstance(size, Padded) else size


def room_of(size: Size) -> int:
    return size.room if isinstance(size, Padded) else size


def masked(values: Array, size: Size, axis: int = 0, fill: float = 0) -> Array:
    """Return the values, with `fill` in the places of an axis that lie past a padded size."""
    if not isinstance(size, Padded):
        return values
    return xp.where(lax.broadcasted_iota(xp.int32, values.shape, axis % values.ndim) < size.value, values, fill)


def mean_along(values: Array, size: Size) -> Array:
    """Return the mean over so many leading places of the last axis, which is kept."""
    return masked(values, size, -1).sum(-1, keepdims=True) / xp.asarray(value_of(size), xp.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Share:
    """A fraction, as a ratio of counts. The parts that it cuts have the room of those that `like` would cut.

    With no such fraction, each part has room for the whole.
    """

    numerator: Count
    denominator: Count
    like: float | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(cls, fraction: float, like: float | None = None) -> Self:
        numerator, denominator = ratio_of(fraction)
        return cls(Whole(numerator), Whole(denominator), like)


Fraction = float | Share


def ratio_of(fraction: Fraction) -> tuple[Count, Count]:
    """Return a numerator and a denominator. Integers make the host and the device agree on a split."""
    if isinstance(fraction, Share):
        return fraction.numerator, fraction.denominator
    return fractions.Fraction(float(fraction)).limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()


def is_data(value: object) -> bool:
    """Say whether a field holds one of these classes, or a tuple of them."""
    return isinstance(value[0] if type(value) is tuple and value else value, Padded | Share)


def at_most(value: object) -> object:
    """Return the largest plain value that the data in a field can stand for."""
    if isinstance(value, tuple):
        return tuple(map(at_most, value))
    if isinstance(value, Share):
        return value.like or 1.0
    if dataclasses.is_dataclass(value) and not isinstance(value, Padded | type):  # This is a method within a method.
        return dataclasses.replace(
            value, **{name: at_most(item) for name, item in vars(value).items() if is_data(item)}
        )
    return value.room if isinstance(value, Padded) else value
