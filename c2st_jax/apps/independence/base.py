"""What the independence tests share."""

import abc
import dataclasses
from typing import ClassVar, Generic, Self, TypeVar

from jax import Array

from c2st_jax.core import AbstractMethod, Batch, Count, Outcome, Shape, Task, check_fields, pytree, static, traced
from c2st_jax.core.shuffles import choose
from c2st_jax.core.sizes import quotient, rows_of_units
from c2st_jax.core.task import Details
from c2st_jax.core.units import Invariance, Units
from c2st_jax.core.words import subkeys
from c2st_jax.numerics.pairings import FEWEST_ROWS

M = TypeVar("M", bound=AbstractMethod)


@pytree
class Independence(Task[Outcome], Generic[M]):
    """Tests whether the first `x_width` columns of one sample are independent of the rest.

    Runs of `group` rows are dependent, and are re-paired whole.
    """

    revision: ClassVar[int] = 1

    method: M = traced()
    x_width: int = static()
    group: int = static(default=1, kw_only=True)

    @abc.abstractmethod
    def test(self, key: Array, x: Array, y: Array, count: Count) -> Outcome:
        """x and y are `count` paired rows in random order, and then zeros."""

    def run(self, key: Array, batch: Batch) -> Outcome:
        shuffle_key, test_key = subkeys(key, 2)
        rows = batch.take(self._shuffle(shuffle_key, batch.total, batch.capacity), batch.counts).rows
        outcome = self.test(test_key, rows[:, : self.x_width], rows[:, self.x_width :], batch.total)
        return outcome.with_failures_marked(rows)

    def _shuffle(self, key: Array, count: Count, capacity: int) -> Array:
        return rows_of_units(choose(key, quotient(count, self.group), capacity // self.group), self.group)

    @property
    def title(self) -> str:
        return self.method.title

    @property
    def invariance(self) -> Invariance:
        return self.method.invariance

    def in_units(self, units: Units) -> Self:
        return dataclasses.replace(self, method=self.method.in_units(units))

    def restore(self, details: Details, units: Units) -> Details:
        return self.method.restore(details, units)

    def memory(self, shape: Shape) -> int:
        return self.method.memory(shape._replace(n=shape.n + shape.m, m=shape.n + shape.m))

    def validate(self, shape: Shape) -> None:
        check_fields(self.method)
        if shape.n < FEWEST_ROWS:
            raise ValueError(f"x and y have {shape.n} rows, and at least {FEWEST_ROWS} are needed.")
