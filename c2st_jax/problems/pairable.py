"""What the problems that can draw pairs share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core import AbstractProblem, Count, pytree, static
from c2st_jax.core.loops import at
from c2st_jax.core.rules import BOOLEAN
from c2st_jax.core.schemes import INDEPENDENT, PAIRS, Scheme
from c2st_jax.core.sizes import indices


@pytree
class Pairable(AbstractProblem):
    """With `paired`, row i of x goes with row i of y, and is tested so. Pooling then swaps each pair on a coin."""

    paired: bool = static(default=False, rule=BOOLEAN, kw_only=True)

    def drawn_as(self, n: int, m: int) -> Scheme:
        return PAIRS if self.paired else INDEPENDENT

    def validate(self, n: int, m: int) -> None:
        super().validate(n, m)
        if self.paired and n != m:
            raise ValueError(f"Pairs need as many rows of y as of x; got {n:,} and {m:,}. Give n alone.")

    def deal(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        if not (self.paired and self.pooled):
            return super().deal(key, n, m, capacity)
        draw_key, coin_key = jax.random.split(key)
        place, pair = indices(capacity), pair_numbers(n, capacity)
        partner = jnp.minimum(jnp.where(place < n, place + n, pair), capacity - 1)
        swapped = at(jax.random.bits(coin_key, (capacity,), jnp.uint32), pair) >> 31 == 1
        return at(self.draw(draw_key, n, m, capacity), jnp.where(swapped, partner, place))


def pair_numbers(n: Count, capacity: int) -> Array:
    """For each pooled row, the row of x in its pair."""
    place = indices(capacity)
    return jnp.where(place < n, place, place - n)


def swapped_on_coins(rng: np.random.Generator, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    swapped = rng.integers(2, size=len(x), dtype=bool).reshape(-1, *[1] * (x.ndim - 1))
    return np.where(swapped, y, x), np.where(swapped, x, y)
