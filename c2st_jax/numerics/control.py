"""Control flow, blocking and matrix products that suit both CPUs and accelerators."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def matmul(a: Array, b: Array) -> Array:
    """A product in full float32: GPUs and TPUs round the operands by default."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def by_platform(*args: Any, cpu: Callable[..., T], accelerator: Callable[..., T]) -> T:
    """Run the kernel that suits the device the program is compiled for."""
    return lax.platform_dependent(*args, cpu=cpu, default=accelerator)


def replace_if(needed: Array, compute: Callable[..., T], default: T, *operands: Any) -> T:
    """`compute(*operands)` where needed, else `default`.

    Under vmap, `lax.cond` always runs both branches. A loop of zero or one rounds runs only when some
    trial of the batch needs it.
    """

    def once(state: tuple[Array, T]) -> tuple[Array, T]:
        # The barrier ties the work to the loop's state, so that XLA cannot hoist it out.
        pending, tied = lax.optimization_barrier((state[0], operands))
        return ~pending, compute(*tied)

    return lax.while_loop(lambda state: state[0], once, (needed, default))[1]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pad_rows(values: Array, rows: int, fill: Any = 0) -> Array:
    padding = [(0, rows - len(values))] + [(0, 0)] * (values.ndim - 1)
    return jnp.pad(values, padding, constant_values=fill)


def in_blocks(values: Array, most: int, fill: Any = 0) -> Array:
    """Reshape (rows, ...) to (blocks, at most `most`, ...), with as little padding as will do."""
    count = ceil_div(len(values), most)
    size = ceil_div(len(values), count)
    return pad_rows(values, count * size, fill).reshape(count, size, *values.shape[1:])


def map_blocks(function: Callable[[Array], T], rows: Array, size: int) -> T:
    """Apply a row-wise function to `size` rows at a time, which bounds its memory."""
    if len(rows) <= size:
        return function(rows)
    blocks = pad_rows(rows, ceil_div(len(rows), size) * size).reshape(-1, size, *rows.shape[1:])
    return jax.tree.map(lambda out: out.reshape(-1, *out.shape[2:])[: len(rows)], lax.map(function, blocks))
