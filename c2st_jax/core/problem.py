"""A problem is what a study draws its samples from: with JAX, with NumPy on the host, or out of rows that it holds."""

import abc
import dataclasses
import math
from typing import ClassVar, Protocol, Self, TypeVar

import jax
import numpy as np
from jax import Array

from c2st_jax.core.designs import INDEPENDENT, Design
from c2st_jax.core.fields import BOOLEAN, check_fields, overridden, pytree, static
from c2st_jax.core.limits import check_room
from c2st_jax.core.primitives import at
from c2st_jax.core.random import choose
from c2st_jax.core.rescaling import Invariance, Rescaling
from c2st_jax.core.sizes import Count

Rows = TypeVar("Rows", Array, np.ndarray)


class Problem(Protocol):
    """The signature of a problem: any object with this `sample` works in `power`.

    It is compiled for each pair of sizes. A subclass of `AbstractProblem` avoids that.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> class UniformAgainstNormal:
        ...     def sample(self, key, n, m):
        ...         first, second = jax.random.split(key)
        ...         return jax.random.uniform(first, (n, 1)), jax.random.normal(second, (m, 1))
        >>> cj.power(UniformAgainstNormal(), "ks", n=100, trials=20, rng=0, progress=False).table.power.item()
        1.0
    """

    def sample(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        """Draw both samples.

        Args:
            key: a JAX random key, the only source of randomness.
            n: the rows of x.
            m: the rows of y.

        Returns:
            An (n, d) and an (m, d) array.
        """
        ...


@pytree
class AbstractProblem(abc.ABC):
    """A pair of distributions that fills a padded batch, so that one program serves many sizes. Implement `draw`.

    Decorate a subclass with `pytree`, and declare its fields with `static` and `traced`.

    Attributes:
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.
        revision: raise it whenever the draws change, so that a checkpoint never mixes old trials with new ones.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> @cj.pytree
        ... class LaplaceShift(cj.AbstractProblem):
        ...     shift: float = cj.traced(default=3.0)
        ...     def draw(self, key, n, m, capacity):
        ...         is_y = jax.numpy.arange(capacity)[:, None] >= n
        ...         return jax.random.laplace(key, (capacity, 1)) + self.shift * is_y
        >>> problems = {"shifted": LaplaceShift(), "null": LaplaceShift().null()}
        >>> power, level = cj.power(problems, "ks", n=50, trials=200, rng=0, progress=False).table.power
        >>> power, level < 0.1
        (1.0, True)
    """

    revision: ClassVar[int] = 0

    pooled: bool = static(default=False, rule=BOOLEAN, kw_only=True)

    @abc.abstractmethod
    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        """Draw both samples into one padded array. The real rows must not depend on the capacity.

        Args:
            key: a JAX random key, the only source of randomness.
            n: the rows of x. It may be traced, so use it in masks and never in a shape.
            m: the rows of y, likewise.
            capacity: the rows of the array.

        Returns:
            A (capacity, d) array: n rows of x, m rows of y, then anything.
        """

    def deal(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        """Return `draw`, with the rows in random order if the problem is pooled. The engine calls this.

        Args:
            key: as in `draw`.
            n: as in `draw`.
            m: as in `draw`.
            capacity: as in `draw`.

        Returns:
            A (capacity, d) array.
        """
        if not self.pooled:
            return self.draw(key, n, m, capacity)
        draw_key, deal_key = jax.random.split(key)
        return at(self.draw(draw_key, n, m, capacity), choose(deal_key, n + m, capacity))

    def sample(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        """Draw both samples.

        Args:
            key: a JAX random key.
            n: the rows of x.
            m: the rows of y.

        Returns:
            An (n, d) and an (m, d) array.
        """
        self.validate(n, m)
        rows = self.deal(key, int(n), int(m), int(n + m))
        return rows[:n], rows[n:]

    def under_null(self, rng: np.random.Generator, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rearrange a draw on the host so that the null is true, as `deal` does on the device.

        Args:
            rng: a `numpy.random.Generator`.
            x: the rows of x.
            y: the rows of y.

        Returns:
            Two arrays of the same shapes.
        """
        rows = rng.permutation(np.concatenate([x, y]))
        return rows[: len(x)], rows[len(x) :]

    def as_tested(self, drawn: tuple[Rows, Rows], n: int, m: int) -> tuple[Rows, Rows]:
        """Check the shapes of a draw, and lay it out as a test takes it.

        Args:
            drawn: what `sample` returned.
            n: the rows of x.
            m: the rows of y.

        Returns:
            Two matrices of one width. For a test of independence, the first has both variables and the second no rows.
        """
        x: Rows
        x, y = [rows[:, None] if rows.ndim == 1 else rows for rows in drawn]
        if x.ndim < 2 or len(x) != n or y.shape != (m, *x.shape[1:]):
            raise ValueError(f"A problem must draw ({n}, d) and ({m}, d) arrays; it drew {x.shape} and {y.shape}.")
        d = math.prod(x.shape[1:])  # Images and the like are flattened.
        return x.reshape(n, d), y.reshape(m, d)

    @property
    def exact_sizes(self) -> bool:
        """Whether the engine compiles the draws for each pair of sizes, as for a class with its own `sample`."""
        return type(self).sample is not AbstractProblem.sample

    def drawn_as(self, n: int, m: int) -> Design:
        """Say whether the rows are independent samples, pairs, in strata or from several samples. Tests follow it.

        Args:
            n: the rows of x.
            m: the rows of y.

        Returns:
            The design; by default independent samples.
        """
        return INDEPENDENT

    def null(self) -> Self:
        """Make the null true, to measure a test's type-I error.

        Returns:
            The matching problem in which both samples come from the pooled law.
        """
        return dataclasses.replace(self, pooled=True)

    @property
    def is_null(self) -> bool:
        """Whether the samples are known to have one law. A study counts such rejections as false alarms, not as power.

        It is true for a pooled problem, and for a built-in whose fields leave no difference, such as a shift of 0.
        """
        draws_as_built = overridden(self).isdisjoint({"draw", "deal", "sample", "draw_on_host", "sample_on_host"})
        return bool(self.pooled or (draws_as_built and self._has_one_law()))

    def _has_one_law(self) -> bool:
        return False

    def validate(self, n: int, m: int) -> None:
        """Raise ValueError if a field is invalid, or if these sizes cannot be drawn. It runs before anything compiles.

        Args:
            n: the rows of x.
            m: the rows of y.
        """
        check_fields(self)

    def feature_count(self, n: int, m: int) -> int:
        """Find the number of features, without compiling.

        Args:
            n: the rows of x.
            m: the rows of y.

        Returns:
            d.
        """
        with jax.disable_jit(False):
            x, _ = jax.eval_shape(lambda key: self.as_tested(self.sample(key, n, m), n, m), abstract_key())
        return x.shape[1]

    def row_shape(self, n: int, m: int) -> tuple[int, ...]:
        """Find the shape in which each row is drawn, and in which a Flax module takes it.

        Args:
            n: the rows of x.
            m: the rows of y.

        Returns:
            The shape of x without its first axis.
        """
        with jax.disable_jit(False):
            return jax.eval_shape(lambda key: self.sample(key, n, m)[0], abstract_key()).shape[1:]

    def in_float32(self, invariance: Invariance) -> tuple[Self, Rescaling | None]:
        """Cast any data that the problem holds, once, in the way that suits a method.

        Args:
            invariance: the changes of units that the method allows.

        Returns:
            The problem with its data cast, and their units. By default this one, and None.
        """
        return self, None


@pytree
class HostProblem(AbstractProblem):
    """A problem that NumPy draws, once a trial and from several threads."""

    @abc.abstractmethod
    def draw_on_host(self, rng: np.random.Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw (n, d) rows of x and (m, d) rows of y, with no randomness but that of `rng`."""

    def sample_on_host(self, rng: np.random.Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw both samples with NumPy.

        Args:
            rng: a `numpy.random.Generator`.
            n: the rows of x.
            m: the rows of y.

        Returns:
            An (n, d) and an (m, d) array.
        """
        x, y = self.draw_on_host(rng, n, m)
        return self.under_null(rng, x, y) if self.pooled else (x, y)

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        raise TypeError(
            f"A {type(self).__name__} cannot draw from a JAX key. Call sample_on_host(rng, n, m), or use power()."
        )

    def example_draw(self, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw once, only to learn the shapes."""
        check_room(f"One draw of {n:,} and {m:,} rows", 32 * (n + m), "Use fewer rows.")
        return self.sample_on_host(np.random.default_rng(0), n, m)

    def feature_count(self, n: int, m: int) -> int:
        return self.as_tested(self.example_draw(n, m), n, m)[0].shape[1]

    def row_shape(self, n: int, m: int) -> tuple[int, ...]:
        return self.example_draw(n, m)[0].shape[1:]


@pytree
class HeldRows(AbstractProblem):
    """A problem that draws from rows which it holds."""

    @abc.abstractmethod
    def numbered(self) -> tuple[Self, np.ndarray]:
        """Return a copy in which the entries of row i add up to i, and the true rows, which those numbers index."""


def abstract_key() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
