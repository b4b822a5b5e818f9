"""Problems made from a user's own sampling function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from c2st_jax.core import Count, pytree, static, traced
from c2st_jax.core.alignment import in_order_of
from c2st_jax.core.loops import pad_rows
from c2st_jax.core.problem import HostProblem
from c2st_jax.core.rules import CALLABLE, PARAMS
from c2st_jax.problems.pairable import Pairable, swapped_on_coins


@pytree
class JaxSampler(Pairable):
    """A problem from a function written in JAX, which draws on the device.

    Attributes:
        function: called as `function(key, n, m, **params)`, and returns the two samples. It must work under `jit` and
            `vmap`.
        params: further arguments of the function. `sweep=` can vary them by name. Floats and arrays are traced, and
            integers and strings are compiled in.
        paired: whether row i of x goes with row i of y.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> def waits(key, n, m, factor):
        ...     rows = jax.random.exponential(key, (n + m,))
        ...     return rows[:n], factor * rows[n:]
        >>> problem = cj.problems.JaxSampler(waits, {"factor": 10.0})
        >>> cj.power(problem, "ks", n=50, trials=20, rng=0, progress=False).table.power.item()
        1.0
    """

    function: Callable[..., tuple[Array, Array]] = static(rule=CALLABLE)
    params: dict[str, object] | None = traced(default=None, rule=PARAMS)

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
    """A problem from a function written in NumPy, which draws on the host.

    Attributes:
        function: called as `function(rng, n, m, **params)`, and returns the two samples. It runs once a trial, from
            several threads, and must take all its randomness from `rng`, a `numpy.random.Generator`.
        params: further arguments of the function. `sweep=` can vary them by name.
        paired: whether row i of x goes with row i of y.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import c2st_jax as cj
        >>> def counts(rng, n, m, rate):
        ...     return rng.poisson(2, n), rng.poisson(rate, m)
        >>> problem = cj.problems.NumpySampler(counts, {"rate": 8.0})
        >>> cj.power(problem, "ks", n=50, trials=20, rng=0, progress=False).table.power.item()
        1.0
    """

    function: Callable[..., tuple[ArrayLike, ArrayLike]] = static(rule=CALLABLE)
    params: dict[str, object] | None = traced(default=None, rule=PARAMS)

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
