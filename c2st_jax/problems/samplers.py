"""Problems made from a user's own sampling function."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core import Count, pytree, static, traced
from c2st_jax.core.alignment import in_order_of
from c2st_jax.core.loops import pad_rows
from c2st_jax.core.problem import HostProblem
from c2st_jax.core.rules import CALLABLE, PARAMS
from c2st_jax.problems.pairable import Pairable, swapped_on_coins


@pytree
class JaxSampler(Pairable):
    """`function(key, n, m, **params)` returns the two samples, and must work under `jit` and `vmap`.

    `sweep=` can vary the `params` by name. Floats and arrays are traced; integers and strings are compiled in.
    With `paired=True`, row i of x goes with row i of y.
    """

    function: Callable[..., tuple[Array, Array]] = static(rule=CALLABLE)
    params: dict[str, Any] | None = traced(default=None, rule=PARAMS)

    @property
    def revision(self) -> int:  # type: ignore[override]
        """Of the draws, only the pooling is ours."""
        return int(self.pooled)

    def _call(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        x, y = map(jnp.asarray, _pair(self.function(key, n, m, **(self.params or {})), n, m))
        return x, y

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        return pad_rows(jnp.concatenate(self._call(key, int(n), int(m))), capacity)

    def sample(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        self.validate(n, m)
        return super().sample(key, n, m) if self.pooled else self._call(key, n, m)


@pytree
class NumpySampler(Pairable, HostProblem):
    """`function(rng, n, m, **params)` returns the two samples, from a `numpy.random.Generator`.

    It runs on the host, once a trial and from several threads. It must take all its randomness from `rng`.
    With `paired=True`, row i of x goes with row i of y.
    """

    function: Callable[..., tuple[Any, Any]] = static(rule=CALLABLE)
    params: dict[str, Any] | None = traced(default=None, rule=PARAMS)

    def draw_on_host(self, rng: np.random.Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = map(np.asarray, _pair(self.function(rng, n, m, **(self.params or {})), n, m))
        return x, y

    def sample_on_host(self, rng: np.random.Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        if not (self.paired and self.pooled):
            return super().sample_on_host(rng, n, m)
        return swapped_on_coins(rng, *self.draw_on_host(rng, n, m))


def _pair(drawn: Any, n: int, m: int) -> tuple[Any, Any]:
    shapes = [np.shape(rows) for rows in drawn] if isinstance(drawn, tuple | list) else [np.shape(drawn)]
    if [shape[:1] for shape in shapes] != [(n,), (m,)]:
        raise ValueError(f"A sampler must return (x, y) with {n} and {m} rows; it returned shapes {shapes[:3]}.")
    return drawn[0], in_order_of(drawn[0], drawn[1], "A sampler's y")
