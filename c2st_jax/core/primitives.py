"""The few operations that the two runners do by different means, and that give both the same result.

XLA wants loops with no branches and arrays that never change. NumPy wants few calls, each on a whole array.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from c2st_jax.core.gradients import numpy_gradient
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.runners import lax, on_numpy, xp
from c2st_jax.core.sizes import Count

T = TypeVar("T")
Items = TypeVar("Items")
Index = Count | np.ndarray | tuple[Count, ...]

# These are the odd terms of the Taylor series of sin(2 pi t). Six of them are within 6e-8 of it for |t| <= 1/4.
_SINE_SERIES = [(-1) ** i * math.tau ** (2 * i + 1) / math.factorial(2 * i + 1) for i in range(6)]


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """Multiply in full float32. GPUs and TPUs round the operands by default."""
    return xp.matmul(a, b) if on_numpy() else xp.matmul(a, b, precision=lax.Precision.HIGHEST)


def at(values: Array, index: Index) -> Array:
    """Return `values[index]` without the bounds checks, which cost more than the look-up. Padding may get any row."""
    if on_numpy():
        return values[index] if isinstance(index, tuple) else values.take(index, 0, mode="clip")
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


# The next four functions use up their array. NumPy changes it in place, so pass a copy of one that is needed again.


def set_at(array: Array, index: Index, values: ArrayLike, *, distinct: bool = False) -> Array:
    """Return the array with these values at `index`. XLA is quicker if it knows that the indices are `distinct`."""
    if on_numpy():
        array[index] = values
        return array
    return array.at[index].set(values, unique_indices=distinct, mode="promise_in_bounds" if distinct else None)


def add_at(array: Array, index: Count, values: ArrayLike) -> Array:
    """Return the array with each value added at its index."""
    if not on_numpy():
        return array.at[index].add(values, mode="promise_in_bounds")
    if xp.ndim(index):
        np.add.at(array, index, values)  # type: ignore[arg-type]
    else:
        array[index] += values
    return array


def max_at(array: Array, index: Array, values: ArrayLike) -> Array:
    """Return the array with the entry at each index raised to its value."""
    if not on_numpy():
        return array.at[index].max(values)
    np.maximum.at(array, index, values)  # type: ignore[arg-type]
    return array


def replace_row(array: Array, row: Count, values: Array) -> Array:
    """Do as `set_at` for one row, in the form that XLA does in place within a small loop."""
    if on_numpy():
        return set_at(array, row, values)
    return lax.dynamic_update_index_in_dim(array, values, row, 0, allow_negative_indices=False)


@jax.custom_batching.custom_vmap
def largest_of_trials(value: Array) -> Array:
    """Return the largest value among the trials under a vmap, so that they can share a loop or a branch."""
    return value


@largest_of_trials.def_vmap
def _largest_of_batch(count: int, batched: Sequence[bool], value: Array) -> tuple[Array, bool]:
    return largest_of_trials(value.max() if batched[0] else value), False


def replace_if(needed: Array, compute: Callable[[], T], default: T) -> T:
    """Return `compute()` where it is needed, and otherwise `default`."""
    if on_numpy():
        return compute() if needed else default
    # Under vmap a plain `lax.cond` always runs both branches. This computes only when some trial needs it.
    computed = lax.cond(largest_of_trials(needed), compute, lambda: default)
    return jax.tree.map(lambda new, old: xp.where(needed, new, old), computed, default)


def repeat(count: Count, body: Callable[[Array, T], T], state: T) -> T:
    """Run `state = body(i, state)` for each i below `count`. Under vmap it must be harmless up to the largest count."""
    turns = count if isinstance(count, int) or on_numpy() else largest_of_trials(count)
    return lax.fori_loop(0, turns, lambda i, state: body(xp.int32(i), state), state)


def reduce_over(count: Count, term: Callable[[Array], T], combine: Callable[[T, T], T]) -> T:
    """Combine `term(i)` over each i below `count`, which is at least 1."""
    if on_numpy():
        return lax.fori_loop(1, count, lambda i, so_far: combine(so_far, term(xp.int32(i))), term(xp.int32(0)))
    traced_once = jax.jit(term)

    def add(i: Array, so_far: T) -> T:
        result = traced_once(i)
        return jax.tree.map(lambda first, later: xp.where(i == 0, first, later), result, combine(so_far, result))

    return repeat(count, add, jax.tree.map(lambda a: xp.zeros(a.shape, a.dtype), traced_once.eval_shape(xp.int32(0))))


def map_together(function: Callable[..., T], *arrays: Array) -> T:
    """Map a function over the first axis of a few arrays, as `vmap` does."""
    return lax.map(lambda items: function(*items), arrays) if on_numpy() else jax.vmap(function)(*arrays)


def map_in_batches(function: Callable[[Items], T], items: Items, size: int) -> T:
    """Do as `lax.map`, `size` items at a time. The function must also take items that have a leading axis."""
    if not on_numpy():
        return lax.map(function, items, batch_size=size if size > 1 else None)
    size = max(size, 1)
    starts = range(0, len(jax.tree.leaves(items)[0]), size)
    parts = [function(jax.tree.map(lambda a, start=start: a[start : start + size], items)) for start in starts]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def take_while_needed(needed: Array, draw: Callable[..., Array], *rows: Array) -> tuple[Array, Array]:
    """Go down the rows, and take a row in each column whose `draw(*row)` is below the number that it still needs.

    `draw` works element by element. The result is what is needed at the end, and (rows, columns) booleans.
    """
    if on_numpy():
        # Drawing for all the rows at once leaves each step three calls. The sign bit says whether a row is taken.
        draws, needed = draw(*(values[:, None] for values in rows)), needed.copy()
        sign = np.full_like(needed, 31)
        for row in draws:
            row -= needed
            row >>= sign
            needed += row
        return needed, draws < 0

    def step(needed: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        taken = draw(*row) < needed
        return needed - taken, taken

    return lax.scan(step, needed, rows)


def running_counts(marks: Array) -> Array:
    """Return the cumulative sums down (rows, columns) booleans. On a CPU, XLA's own are far slower than a loop."""
    if on_numpy() or not on_cpu():
        return xp.cumsum(marks, axis=0, dtype=xp.int32)
    return lax.scan(lambda so_far, row: (so_far + row,) * 2, xp.zeros(marks.shape[1], xp.int32), marks)[1]


def count_leading(holds: Callable[[Array], Array], size: int, shape: tuple[int, ...]) -> Array:
    """Count the indices below `size` that meet a condition which is true first and false after, by bisection."""

    def settle_bit(i: Array, count: Array) -> Array:
        trial = count + (xp.int32(1 << (size.bit_length() - 1)) >> xp.int32(i))
        return xp.where((trial <= size) & holds(xp.minimum(trial, size) - 1), trial, count)

    start = xp.zeros(shape, xp.int32)
    return lax.fori_loop(0, size.bit_length(), settle_bit, start) if size else start


def count_below(ordered: Array, values: Array, among: int) -> Array:
    """Count, for each of the values, those below it `among` so many of the first entries of a sorted vector."""
    if on_numpy():
        return xp.searchsorted(ordered[:among], values).astype(xp.int32)
    return count_leading(lambda i: at(ordered, i) < values, among, values.shape)


def smallest_with_rank(values: Array, rank: Array) -> Array:
    """Return the `rank`-th smallest of a matrix of non-negative int32. A vector of equal ranks asks of each column."""
    if on_numpy():
        place = np.clip(rank.max(), 1, len(values) if rank.ndim else values.size) - 1
        return xp.partition(values.T if rank.ndim else values.ravel(), place)[..., place]

    def settle_bit(i: Array, value: Array) -> Array:
        trial = value | (xp.int32(1 << 30) >> xp.int32(i))
        below = (values < (trial[None] if rank.ndim else trial)).sum(0, dtype=xp.int32)
        return xp.where((below if rank.ndim else xp.sum(below)) < rank, trial, value)

    return lax.fori_loop(0, 31, settle_bit, xp.zeros(rank.shape, xp.int32))


def first_smallest(values: Array) -> Array:
    """Return the `argmin` along the last axis of non-negative float32, as int32."""
    if on_numpy() or not on_cpu():
        return values.argmin(-1).astype(xp.int32)
    # A CPU's program takes an argmin an entry at a time, but the minimum of integers a vector at a time.
    bits = lax.bitcast_convert_type(values, xp.int32)
    places = lax.broadcasted_iota(xp.int32, bits.shape, bits.ndim - 1)
    return xp.where(bits == bits.min(-1, keepdims=True), places, bits.shape[-1]).min(-1)


def as_key(data: Array) -> Array:
    """Wrap key data for threefry, whatever JAX's default is. Under vmap, the draws of rbg depend on the batch."""
    return data if on_numpy() else jax.random.wrap_key_data(data, impl="threefry2x32")


def key_data(key: Array) -> Array:
    return key if on_numpy() else jax.random.key_data(key)


def gradient(function: Callable[[Array], Array], point: Array) -> Array:
    return numpy_gradient(function, point) if on_numpy() else jax.grad(function)(point)  # type: ignore[arg-type,return-value]


def shapes_of(function: Callable[..., T], *arguments: object) -> T:
    """Return arrays with the shapes that a function gives. NumPy has to call it, so give it small arguments."""
    return function(*arguments) if on_numpy() else jax.eval_shape(function, *arguments)


def sin_cos(angle: Array) -> tuple[Array, Array]:
    """Return both to within about 3e-7 (1 + |angle|). On a CPU, XLA's own call the C library once per element."""
    return (xp.sin(angle), xp.cos(angle)) if on_numpy() else _sin_cos(angle)


@jax.custom_jvp
def _sin_cos(angle: Array) -> tuple[Array, Array]:
    turns = angle / math.tau
    turns = turns - xp.floor(turns + 0.5)
    # By symmetry, both are sines of angles within a quarter of a turn of zero.
    complement = 0.25 - xp.abs(turns)
    return _sin_of_turns(xp.copysign(0.25 - xp.abs(complement), turns)), _sin_of_turns(complement)


@_sin_cos.defjvp
def _sin_cos_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    sin, cos = _sin_cos(primals[0])
    return (sin, cos), (cos * tangents[0], -sin * tangents[0])


def _sin_of_turns(turns: Array) -> Array:
    series = xp.full_like(turns, _SINE_SERIES[-1])
    for coefficient in reversed(_SINE_SERIES[:-1]):
        series = series * turns**2 + coefficient
    return series * turns
