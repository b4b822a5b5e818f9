"""Two-sample problems that are made from a user's own sampling function, or from a user's own data."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from c2st_jax.core.arguments import Data, RowWeights
from c2st_jax.core.designs import pair_of
from c2st_jax.core.fields import CALLABLE, PARAMS, is_built_in, one_of, pytree, static, traced
from c2st_jax.core.loops import pad_rows
from c2st_jax.core.primitives import at
from c2st_jax.core.problem import AbstractProblem, HeldRows, HostProblem
from c2st_jax.core.random import choose, choose_from_each
from c2st_jax.core.rescaling import Invariance, Rescaling, in_order_of, to_float32
from c2st_jax.core.sizes import Count, indices
from c2st_jax.problems.designs import Pairable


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
        """Only the pooling is this package's code, so no other draw has a revision."""
        return int(self.pooled)

    def _call(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        x, y = check_drawn(self.function(key, n, m, **(self.params or {})), n, m)
        return jnp.asarray(x), jnp.asarray(in_order_of(x, y, "A sampler's y"))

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
        x, y = check_drawn(self.function(rng, n, m, **(self.params or {})), n, m)
        return np.asarray(x), np.asarray(in_order_of(x, y, "A sampler's y"))


@pytree
class Resample(Pairable, HeldRows):
    """Your own data as a problem: each trial draws rows of x and of y without replacement.

    It never draws more rows than it holds, since repeated rows would let a test tell two equal laws apart.

    Attributes:
        x: an array or a frame, as `two_sample_test` takes.
        y: the second sample. With None, both samples are disjoint draws from x, so the null is true.
        weights: as in `two_sample_test`. A study thins the rows by them once, as a test would, and draws from those
            that are kept. So `n` counts rows that are kept.
        weight_type: as in `two_sample_test`.
        paired: whether row i of x goes with row i of y. Whole pairs are then drawn, and tested as pairs.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> problem = cj.problems.Resample(np.arange(200), np.arange(200) + 150)
        >>> cj.power(problem, "ks", n=50, trials=20, rng=0, progress=False).table.power.item()
        1.0
    """

    revision: ClassVar[int] = 1  # This also covers how frames are encoded.

    x: Data = traced()
    y: Data | None = traced(default=None)
    weights: RowWeights = static(default=None, kw_only=True)
    weight_type: str = static(default="sampling", rule=one_of("sampling", "counts"), kw_only=True)

    def _has_one_law(self) -> bool:
        return self.y is None or (self.weights is None and np.array_equal(self.pools[0], self.pools[1]))

    def __repr__(self) -> str:
        shapes = [str(np.shape(rows)) for rows in self.pools]
        flags = [f"{name}=True" for name in ("pooled", "paired") if getattr(self, name)]
        return f"Resample({', '.join(shapes + flags)})"

    @property
    def pools(self) -> list[np.ndarray]:
        """x, and y if there is one, which a study makes into arrays before it draws."""
        return [cast(np.ndarray, rows) for rows in (self.x, self.y) if rows is not None]

    @property
    def _is_one_pool(self) -> bool:
        return (self.pooled and not self.paired) or self.y is None

    def validate(self, n: int, m: int) -> None:
        super().validate(n, m)
        if self.weights is not None:
            raise ValueError(
                "A study applies a Resample's weights. Give it to power, with a problem for each weighting."
            )
        held = [np.shape(rows)[0] for rows in self.pools]
        if self.paired and (len(held) < 2 or held[0] != held[1]):
            raise ValueError(f"Resample with paired=True needs an x and a y with as many rows; it holds {held}.")
        if self._is_one_pool:
            check_held(self, "n + m", n + m, sum(held))
        else:
            check_held(self, "n", n, held[0])
            check_held(self, "m", m, held[1])

    def feature_count(self, n: int, m: int) -> int:
        return int(np.prod(np.shape(self.pools[0])[1:])) if is_built_in(self) else super().feature_count(n, m)

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        pools = [jnp.asarray(rows).reshape(len(rows), -1) for rows in self.pools]
        held, in_x = sum(map(len, pools)), len(pools[0])
        if self._is_one_pool:
            chosen = choose(key, held, capacity)
        elif self.paired:
            pairs = at(choose(key, in_x, capacity), pair_of(indices(capacity), n))
            chosen = pairs + jnp.where(indices(capacity) < n, 0, in_x)
        else:
            chosen = choose_from_each(key, (in_x, held - in_x), n, capacity, held)
        if len(pools) == 1:
            return at(pools[0], chosen)
        # Each pool has its own look-up, since joining them would copy them in every trial.
        x_rows, y_rows = jnp.minimum(chosen, in_x - 1), jnp.maximum(chosen - in_x, 0)
        return jnp.where((chosen < in_x)[:, None], at(pools[0], x_rows), at(pools[1], y_rows))

    def deal(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        # One pool is in random order already.
        return super().deal(key, n, m, capacity) if self.paired else self.draw(key, n, m, capacity)

    def numbered(self) -> tuple[Self, np.ndarray]:
        rows = np.concatenate([np.reshape(pool, (len(pool), -1)) for pool in self.pools])
        number = np.arange(len(rows))
        parts = np.stack([number % 2**16, number - number % 2**16], 1).astype(np.float32)  # Both are exact in float32.
        return self._holding(parts), rows

    def in_float32(self, invariance: Invariance) -> tuple[Self, Rescaling]:
        x = self.pools[0]
        rows, units = to_float32(x, x[:0] if self.y is None else self.pools[1], invariance)
        return self._holding(rows), units

    def _holding(self, rows: np.ndarray) -> Self:
        in_x = len(self.pools[0])
        return dataclasses.replace(self, x=rows[:in_x], y=None if self.y is None else rows[in_x:])


def check_drawn(drawn: tuple[ArrayLike, ArrayLike], n: int, m: int) -> tuple[ArrayLike, ArrayLike]:
    shapes = [np.shape(rows) for rows in drawn] if isinstance(drawn, tuple | list) else [np.shape(drawn)]
    if [shape[:1] for shape in shapes] != [(n,), (m,)]:
        raise ValueError(f"A sampler must return (x, y) with {n} and {m} rows; it returned shapes {shapes[:3]}.")
    return drawn


def check_held(problem: AbstractProblem, name: str, wanted: int, held: int) -> None:
    if wanted > held:
        raise ValueError(
            f"{name} = {wanted} is above the {held} rows that {type(problem).__name__} holds for it. It draws without "
            f"replacement, since repeated rows would fake power. Use {name} <= {held}."
        )
