"""What every built-in problem shares."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from c2st_jax.core import Builtin, check_fields, pytree, static
from c2st_jax.core.rules import BOOLEAN
from c2st_jax.numerics.shuffles import choose


@pytree
class BaseProblem(Builtin):
    """With `pooled=True`, the rows of both samples are dealt out afresh, so the null is true."""

    pooled: bool = static(default=False, rule=BOOLEAN, kw_only=True)

    def _draw(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        raise NotImplementedError

    def sample(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        """Draw (n, d) rows of x and (m, d) rows of y."""
        self.validate(n, m)
        if not self.pooled:
            return self._draw(key, n, m)
        draw_key, deal_key = jax.random.split(key)
        rows = jnp.concatenate(self._draw(draw_key, n, m))[choose(deal_key, n + m, n + m)]
        return rows[:n], rows[n:]

    def null(self) -> Self:
        """The matching problem in which both samples come from the pooled law."""
        return dataclasses.replace(self, pooled=True)

    def validate(self, n: int, m: int) -> None:
        """Raise ValueError if a field is invalid, or if these sizes cannot be drawn."""
        check_fields(self)
