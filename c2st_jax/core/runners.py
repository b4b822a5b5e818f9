"""The two runners of a test's one source: JAX, which traces and compiles it, and NumPy, which runs it at once.

The source calls `xp`, `lax`, `nn` and `special`. They are JAX's own modules, except within `running_on_numpy`, where
they are the `stand_ins`. Operations that the runners do by different algorithms are in `primitives`.

NumPy differs from JAX in four ways, which the source must allow for:

- It promotes int32 with a float to float64. Convert counts with `as_float`.
- It raises on an index past the end. Look up with `at` where padding may give one.
- `a += b` changes the array for everyone who holds it. Write `a = a + b`.
- A power other than a square is slow. Multiply instead.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar, cast

import jax
import jax.scipy.special
import numpy as np

from c2st_jax.core import stand_ins
from c2st_jax.core.platform import tracing_for

P = ParamSpec("P")
T = TypeVar("T")
Owner = TypeVar("Owner")
# A compiler takes a method, the name of one of its members and that member's arguments, and returns the result.
Compiler = Callable[..., object]

_ON_NUMPY = contextvars.ContextVar("on NumPy", default=False)
_COMPILER: contextvars.ContextVar[Compiler | None] = contextvars.ContextVar("compiler", default=None)

on_numpy = _ON_NUMPY.get


@contextlib.contextmanager
def _running(numpy: bool, compiler: Compiler | None) -> Iterator[None]:
    runner_token, compiler_token = _ON_NUMPY.set(numpy), _COMPILER.set(compiler)
    try:
        yield
    finally:
        _ON_NUMPY.reset(runner_token)
        _COMPILER.reset(compiler_token)


@contextlib.contextmanager
def running_on_numpy(compiler: Compiler | None = None) -> Iterator[None]:
    """Run the source on NumPy in this thread. That starts no backend of JAX, until a `training_loop` is compiled."""
    # Both branches of every `where` are worked out, so overflows and NaN on the way mean nothing.
    with _running(True, compiler), tracing_for("cpu"), np.errstate(all="ignore"):
        yield


def training_loop(
    *ignored: str,
) -> Callable[[Callable[Concatenate[Owner, P], T]], Callable[Concatenate[Owner, P], T]]:
    """Mark a member of a method as a loop of many small steps, which is compiled even when the rest runs on NumPy.

    Its arguments must be arrays and counts. Methods that differ only in the `ignored` fields share its program.
    """

    def decorate(member: Callable[Concatenate[Owner, P], T]) -> Callable[Concatenate[Owner, P], T]:
        @functools.wraps(member)
        def call(method: Owner, /, *arguments: P.args, **keywords: P.kwargs) -> T:
            compiler = _COMPILER.get()
            if compiler is None:
                return member(method, *arguments, **keywords)
            defaults = {name: getattr(type(method), name) for name in ignored}
            plain = dataclasses.replace(method, **defaults)  # type: ignore[type-var]
            with _running(False, None), tracing_for(None):
                return cast(T, compiler(plain, member.__name__, *arguments, **keywords))

        return call

    return decorate


def _switch(name: str, for_jax: object, for_numpy: object) -> object:
    """Return an object whose public attributes are those of the current runner's namespace."""

    class Namespace:
        def __getattribute__(self, attribute: str) -> object:
            if attribute[0] == "_":
                return object.__getattribute__(self, attribute)
            return getattr(for_numpy if on_numpy() else for_jax, attribute)

        def __reduce__(self) -> str:
            return name  # It is pickled by name, as a module is.

    return Namespace()


if TYPE_CHECKING:
    import jax.numpy as xp
    from jax import lax, nn
    from jax.scipy import special
else:
    xp = _switch("xp", jax.numpy, stand_ins.NUMPY)
    lax = _switch("lax", jax.lax, stand_ins.Lax)
    nn = _switch("nn", jax.nn, stand_ins.Activations)
    special = _switch("special", jax.scipy.special, stand_ins.Special)

__all__ = ["lax", "nn", "on_numpy", "running_on_numpy", "special", "training_loop", "xp"]
