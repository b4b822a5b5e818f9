"""A problem made from a user's own data."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core import pytree, traced
from c2st_jax.core.units import Invariance, Units, to_float32
from c2st_jax.numerics.shuffles import choose, choose_pair
from c2st_jax.problems.base import BaseProblem


@pytree
class Resample(BaseProblem):
    """Draws rows of x and of y without replacement. With no y, both samples are disjoint draws from x.

    It never draws more rows than it holds: repeated rows would let a test tell two equal laws apart.
    """

    x: Any = traced()
    y: Any = traced(default=None)

    def __repr__(self) -> str:
        shapes = [str(np.shape(rows)) for rows in (self.x, self.y) if rows is not None]
        return f"Resample({', '.join(shapes)}{', pooled=True' if self.pooled else ''})"

    @property
    def _is_one_pool(self) -> bool:
        return self.pooled or self.y is None

    def validate(self, n: int, m: int) -> None:
        super().validate(n, m)
        held = [np.shape(rows)[0] for rows in (self.x, self.y) if rows is not None]
        limits = [("n + m", n + m, sum(held))] if self._is_one_pool else [("n", n, held[0]), ("m", m, held[1])]
        for name, wanted, available in limits:
            if wanted > available:
                raise ValueError(
                    f"{name} = {wanted} is above the {available} rows that Resample holds for it. It draws without "
                    f"replacement, since repeated rows would fake power. Use {name} <= {available}."
                )

    def sample(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        self.validate(n, m)
        pools = [jnp.asarray(rows).reshape(len(rows), -1) for rows in (self.x, self.y) if rows is not None]
        if self._is_one_pool:
            rows = jnp.concatenate(pools)
            rows = rows[choose(key, len(rows), n + m)]
            return rows[:n], rows[n:]
        x_rows, y_rows = choose_pair(key, (len(pools[0]), len(pools[1])), (n, m))
        return pools[0][x_rows], pools[1][y_rows]

    def in_float32(self, invariance: Invariance) -> tuple[Self, Units]:
        """The same problem with its data cast once, in the way that suits a method."""
        if self.y is None:
            first, rest, units = to_float32(self.x[:1], self.x[1:], invariance)
            return dataclasses.replace(self, x=np.concatenate([first, rest])), units
        x, y, units = to_float32(self.x, self.y, invariance)
        return dataclasses.replace(self, x=x, y=y), units
