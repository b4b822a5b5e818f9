"""Control flow, blocking and matrix products that suit both CPUs and accelerators."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

T = TypeVar("T")


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """A product in full float32: GPUs and TPUs round the operands by default."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def by_platform(*args: Any, cpu: Callable[..., T], accelerator: Callable[..., T]) -> T:
    """Run the kernel that suits the device the program is compiled for."""
    return lax.platform_dependent(*args, cpu=cpu, default=accelerator)


@jax.custom_batching.custom_vmap
def _in_any_trial(condition: Array) -> Array:
    return condition


@_in_any_trial.def_vmap
def _in_any_of_batch(count: int, batched: Any, condition: Array) -> tuple[Array, bool]:
    return _in_any_trial(condition.any()), False


def replace_if(needed: Array, compute: Callable[[], T], default: T) -> T:
    """`compute()` where needed, else `default`.

    Under vmap a plain `lax.cond` always runs both branches. This computes only when some trial needs it.
    """
    computed = lax.cond(_in_any_trial(needed), compute, lambda: default)
    return jax.tree.map(lambda new, old: jnp.where(needed, new, old), computed, default)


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
