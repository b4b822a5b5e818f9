"""Problems of two variables that are measured on the same rows. A study runs tests of independence on them.

The engine sees one sample, in which the columns of x come before those of y, as `independence_test` lays it out.
"""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from c2st_jax.core.arguments import Data
from c2st_jax.core.designs import Design, Joint
from c2st_jax.core.fields import CALLABLE, PARAMS, between, one_of, pytree, static, traced
from c2st_jax.core.limits import FEATURE_COUNT
from c2st_jax.core.loops import pad_rows
from c2st_jax.core.primitives import at
from c2st_jax.core.problem import AbstractProblem, HostProblem, Rows, abstract_key
from c2st_jax.core.random import choose
from c2st_jax.core.rescaling import Invariance, Rescaling, to_float32
from c2st_jax.core.sizes import Count
from c2st_jax.problems.custom import check_drawn, check_held
from c2st_jax.problems.synthetic import normal

# Each has mean 0 and variance 1 when x is standard normal. The sinusoid's variance falls short by only exp(-32).
_SIGNALS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda x: x,
    "quadratic": lambda x: (x**2 - 1) / math.sqrt(2),
    "sinusoid": lambda x: math.sqrt(2) * jnp.sin(4 * x),
}


@pytree
class JointProblem(AbstractProblem):
    """Two variables on n rows. `draw` returns their columns side by side, and pooling re-pairs them at random."""

    @abc.abstractmethod
    def x_width(self, n: Count) -> int:
        """Return the number of columns that x has."""

    def drawn_as(self, n: int, m: int) -> Design:
        return Joint(x_width=self.x_width(n))

    def validate(self, n: int, m: int) -> None:
        super().validate(n, m)
        if m not in (0, n):  # The engine passes 0, and a study's default is n.
            raise ValueError(
                f"A test of independence measures x and y on the same n rows, so it takes no m; got {m:,}."
            )

    def deal(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        if not self.pooled:
            return self.draw(key, n, m, capacity)
        draw_key, pairing_key = jax.random.split(key)
        x, y = jnp.split(self.draw(draw_key, n, m, capacity), [self.x_width(n)], axis=1)
        return jnp.hstack([x, at(y, choose(pairing_key, n, capacity))])

    def under_null(self, rng: np.random.Generator, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return x, rng.permutation(y)

    def sample(self, key: Array, n: int, m: int = 0) -> tuple[Array, Array]:
        """Draw both variables, as an (n, p) and an (n, q) array."""
        self.validate(n, m)
        x, y = jnp.split(self.deal(key, int(n), 0, int(n)), [self.x_width(n)], axis=1)
        return x, y

    @property
    def exact_sizes(self) -> bool:
        return type(self).sample is not JointProblem.sample

    def as_tested(self, drawn: tuple[Rows, Rows], n: int, m: int) -> tuple[Rows, Rows]:
        x, y = drawn
        if len(x) != n or len(y) != n or not {x.ndim, y.ndim} <= {1, 2} or 0 in (x.size, y.size):
            raise ValueError(f"A problem must draw ({n}, p) and ({n}, q) arrays; it drew {x.shape} and {y.shape}.")
        rows = x.__array_namespace__().column_stack([x, y])
        return rows, rows[:0]


@pytree
class Dependence(JointProblem):
    """Two variables for a test of independence. x is N(0, I), and the first feature of y depends on the first of x.

    Every feature has mean 0 and variance 1, and the other features are independent noise.

    Attributes:
        kind: "linear", "quadratic" or "sinusoid" makes y follow x, x^2 or sin(4 x), with normal noise. "spread" makes
            its standard deviation proportional to exp(strength x). Only the first shows in the correlation of x and y.
        d: the number of features in each variable.
        strength: from -1 to 1, where 0 is independence. Except for "spread", it is the correlation of y with what it
            follows.
        pooled: re-pair the variables at random, so that the null is true. `null()` sets it.

    Examples:
        >>> import c2st_jax as cj
        >>> problem, sweep = cj.problems.Dependence("quadratic"), {"strength": [0.0, 0.9]}
        >>> level, power = cj.power(problem, n=60, sweep=sweep, trials=100, rng=0, progress=False).table.power
        >>> level < 0.15, power
        (True, 1.0)
    """

    revision: ClassVar[int] = 1

    kind: str = static(default="linear", rule=one_of(*_SIGNALS, "spread"))
    d: int = static(default=1, rule=FEATURE_COUNT)
    strength: float = traced(default=0.5, rule=between(-1, 1))

    def _has_one_law(self) -> bool:
        return self.strength == 0

    def x_width(self, n: Count) -> int:
        return int(self.d)

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        rows = normal(key, capacity, 2 * self.d)
        x, noise = rows[:, 0], rows[:, self.d]
        strength = jnp.float32(self.strength)
        if self.kind == "spread":
            y = jnp.exp(strength * x - strength**2) * noise
        else:
            y = strength * _SIGNALS[self.kind](x) + jnp.sqrt(1 - strength**2) * noise
        return rows.at[:, self.d].set(y)


@pytree
class JointJaxSampler(JointProblem):
    """Two variables for a test of independence, from a function written in JAX.

    Attributes:
        function: called as `function(key, n, **params)`, and returns x and y with n rows each, of any two widths. It
            must work under `jit` and `vmap`.
        params: further arguments of the function, as in `JaxSampler`.
        pooled: re-pair the variables at random, so that the null is true. `null()` sets it.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> def total(key, n, noise):
        ...     rows = jax.random.normal(key, (n, 3))
        ...     return rows[:, :2], rows[:, 0] + rows[:, 1] + noise * rows[:, 2]
        >>> problem = cj.problems.JointJaxSampler(total, {"noise": 0.5})
        >>> cj.power(problem, "hotelling", n=50, trials=20, rng=0, progress=False).table.power.item()
        1.0
    """

    function: Callable[..., tuple[Array, Array]] = static(rule=CALLABLE)
    params: dict[str, object] | None = traced(default=None, rule=PARAMS)

    def _call(self, key: Array, n: int) -> tuple[Array, Array]:
        x, y = check_drawn(self.function(key, n, **(self.params or {})), n, n)
        return jnp.asarray(x), jnp.asarray(y)

    def x_width(self, n: Count) -> int:
        x, _ = jax.eval_shape(lambda key: self._call(key, int(n)), abstract_key())
        return math.prod(x.shape[1:])

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        rows, _ = self.as_tested(self._call(key, int(n)), int(n), 0)
        return pad_rows(rows, capacity)

    exact_sizes = True


@pytree
class JointNumpySampler(JointProblem, HostProblem):
    """Two variables for a test of independence, from a function written in NumPy.

    Attributes:
        function: called as `function(rng, n, **params)`, and returns x and y with n rows each, of any two widths. It
            runs once a trial, from several threads, and must take all its randomness from `rng`.
        params: further arguments of the function. `sweep=` can vary them by name.
        pooled: re-pair the variables at random, so that the null is true. `null()` sets it.

    Examples:
        >>> import c2st_jax as cj
        >>> def visits(rng, n, slope):
        ...     age = rng.uniform(20, 80, n)
        ...     return age, rng.poisson(1 + slope * age)
        >>> problem = cj.problems.JointNumpySampler(visits, {"slope": 0.5})
        >>> cj.power(problem, "hotelling", n=50, trials=20, rng=0, progress=False).table.power.item()
        1.0
    """

    function: Callable[..., tuple[ArrayLike, ArrayLike]] = static(rule=CALLABLE)
    params: dict[str, object] | None = traced(default=None, rule=PARAMS)

    def draw_on_host(self, rng: np.random.Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = check_drawn(self.function(rng, n, **(self.params or {})), n, n)
        return np.asarray(x), np.asarray(y)

    def x_width(self, n: Count) -> int:
        x, _ = self.example_draw(int(n), 0)
        return math.prod(x.shape[1:])


@pytree
class JointResample(JointProblem):
    """Your own two variables, for a test of independence. Each trial draws whole rows without replacement.

    Attributes:
        x: an array or a frame, as `independence_test` takes.
        y: another, which is paired with x row by row.
        pooled: re-pair the variables at random, so that the null is true. `null()` sets it.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> problem = cj.problems.JointResample(np.arange(200), ["young"] * 100 + ["old"] * 100)
        >>> cj.power(problem, "hotelling", n=50, trials=20, rng=0, progress=False).table.power.item()
        1.0
    """

    revision: ClassVar[int] = 1  # This also covers how frames are encoded.

    x: Data = traced()
    y: Data = traced()

    def __repr__(self) -> str:
        x, y = self.pools
        return f"JointResample({np.shape(x)}, {np.shape(y)}{', pooled=True' if self.pooled else ''})"

    @property
    def pools(self) -> list[np.ndarray]:
        """x and y, which a study makes into arrays before it draws."""
        return [self.x, self.y]  # type: ignore[list-item]

    def x_width(self, n: Count) -> int:
        return math.prod(np.shape(self.pools[0])[1:])

    def validate(self, n: int, m: int) -> None:
        super().validate(n, m)
        x_rows, y_rows = map(len, self.pools)
        if x_rows != y_rows:
            raise ValueError(f"JointResample needs an x and a y with as many rows; it holds {x_rows} and {y_rows}.")
        check_held(self, "n", n, x_rows)

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        chosen = choose(key, len(self.pools[0]), capacity)
        return jnp.column_stack([at(jnp.asarray(rows), chosen) for rows in self.pools])

    def feature_count(self, n: int, m: int) -> int:
        return sum(math.prod(np.shape(rows)[1:]) for rows in self.pools)

    def in_float32(self, invariance: Invariance) -> tuple[Self, Rescaling]:
        rows = np.column_stack(self.pools)
        cast, units = to_float32(rows, rows[:0], invariance)
        x, y = np.split(cast, [self.x_width(len(rows))], axis=1)
        return dataclasses.replace(self, x=x, y=y), units
