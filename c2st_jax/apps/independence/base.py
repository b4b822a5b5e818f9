"""What the independence tests share."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from c2st_jax.core import Builtin, Outcome, Shape, check_fields, hook, pytree, static, traced
from c2st_jax.core.units import Invariance, Units
from c2st_jax.core.words import subkeys
from c2st_jax.methods.base import with_failures_marked
from c2st_jax.numerics.shuffles import choose

_FEWEST_ROWS = 4


@pytree
class Independence(Builtin):
    """Tests whether the first `x_width` columns are independent of the rest.

    The engine runs it as a two-sample method, whose two samples are the rows cut anywhere.
    """

    method: Any = traced()
    x_width: int = static()

    @property
    def title(self) -> str:
        return hook(self.method, "title") or getattr(self.method, "__name__", type(self.method).__name__)

    @property
    def invariance(self) -> Invariance:
        return hook(self.method, "invariance")

    def in_units(self, units: Units) -> Self:
        return dataclasses.replace(self, method=self.method.in_units(units))

    def memory(self, shape: Shape) -> int:
        both = shape._replace(n=shape.n + shape.m, m=shape.n + shape.m)
        return self.method.memory(both) if hook(self.method, "memory") else 32 * both.n * shape.d

    def validate(self, shape: Shape) -> None:
        if hook(self.method, "validate"):
            check_fields(self.method)
        if shape.n + shape.m < _FEWEST_ROWS:
            raise ValueError(f"x and y have {shape.n + shape.m} rows, and at least {_FEWEST_ROWS} are needed.")

    def __call__(self, key: Array, first: Array, rest: Array) -> Outcome:
        shuffle_key, test_key = subkeys(key, 2)
        rows = jnp.concatenate([first, rest])
        rows = rows[choose(shuffle_key, len(rows), len(rows))]
        return with_failures_marked(self._test(test_key, rows[:, : self.x_width], rows[:, self.x_width :]), rows)

    def _test(self, key: Array, x: Array, y: Array) -> Outcome:
        """x and y are paired rows, in random order."""
        raise NotImplementedError
