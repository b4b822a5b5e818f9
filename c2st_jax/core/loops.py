"""Loops whose work follows a traced count.

A batch is padded to a fixed capacity, yet heavy work should follow its real rows. Work that can be cut into blocks
visits only the blocks that hold any (`fold_blocks`, `map_blocks`). Other work is compiled at a few widths (`at_width`).
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import Array
from jax.typing import ArrayLike

from c2st_jax.core.padded import Padded, Size
from c2st_jax.core.platform import on_cpu
from c2st_jax.core.primitives import largest_of_trials, repeat, replace_row, set_at
from c2st_jax.core.runners import lax, on_numpy, xp
from c2st_jax.core.sizes import Count, ceil_div, indices, round_up

T = TypeVar("T")
Output = TypeVar("Output")

# An accelerator waits for the host at each turn of a loop of unknown length, so a turn takes this many small steps.
_STEPS_A_TURN = 50
# The largest array of the draws that `map_draws` takes together has at most this many values.
DRAWN_CELLS = 2**20


def fold_rows(combine: Callable[[Array, Array], Array], values: Array) -> Array:
    """Reduce a power of two of rows, eight slices at a time. A CPU's own reduction of the first axis is far slower."""
    while len(values) > 1:
        values = functools.reduce(combine, xp.split(lax.optimization_barrier(values), min(len(values), 8)))
    return values[0]


def repeat_small_steps(count: Count, body: Callable[[Array, T], T], state: T) -> T:
    """Do as `repeat`, for a body that is quicker than a round trip to the host. It may run a little past `count`."""
    if on_cpu() or isinstance(count, int):
        return repeat(count, body, state)

    def turn(number: Array, state: T) -> T:
        return repeat(_STEPS_A_TURN, lambda i, state: body(number * _STEPS_A_TURN + i, state), state)

    return repeat(ceil_div(count, xp.int32(_STEPS_A_TURN)), turn, state)


def set_apart(outputs: T) -> T:
    """Keep XLA from fusing the making of large arrays into their copying to a stack, which it does not vectorise."""
    return jax.tree.map(lambda array: lax.optimization_barrier(array) if array.size > 1000 else array, outputs)


def scan_up_to(size: Size, step: Callable[[T, Array], tuple[T, Output]], state: T) -> Output:
    """Return the stacked outputs of `state, output = step(state, i)` for each i below the size, and zeros past it."""
    if not isinstance(size, Padded):
        return lax.scan(step, state, indices(size))[1]
    traced_once = jax.jit(step)

    def add(i: Array, carried: tuple[T, Output]) -> tuple[T, Output]:
        state, output = traced_once(carried[0], i)
        return state, jax.tree.map(lambda stacked, new: replace_row(stacked, i, new), carried[1], set_apart(output))

    shapes = traced_once.eval_shape(state, xp.int32(0))[1]
    return repeat(size.value, add, (state, jax.tree.map(lambda a: xp.zeros((size.room, *a.shape), a.dtype), shapes)))[1]


def map_draws(function: Callable[[Array], Array], draws: Array) -> Array:
    """Map a user's function over the first axis. An accelerator takes as many at once as fit in `DRAWN_CELLS`."""
    if on_cpu():
        return lax.map(function, draws)
    traced_once = jax.jit(function)
    together = DRAWN_CELLS // _largest_array(traced_once.trace(draws[0]).jaxpr)
    return lax.map(traced_once, draws, batch_size=together if together > 1 else None)


def _largest_array(part: object) -> int:
    """Return the size of the largest array that a part of a trace makes, at any depth."""
    if isinstance(part, tuple | list):
        return max(map(_largest_array, part), default=1)
    operations = getattr(part, "eqns", ())
    sizes = [getattr(made.aval, "size", 1) for operation in operations for made in operation.outvars]
    return max([1, *sizes, *(_largest_array(list(operation.params.values())) for operation in operations)])


def at_width(needed: Count, widths: Sequence[int], function: Callable[[int], T]) -> T:
    """Return `function(width)` for the least of the rising `widths` that holds `needed`. Each width is compiled."""
    if len(widths) == 1:
        return function(widths[0])
    if isinstance(needed, int) or on_numpy():
        return function(min(width for width in widths if width >= needed))
    choice = largest_of_trials(sum((needed > width).astype(xp.int32) for width in widths[:-1]))
    return lax.switch(choice, [functools.partial(function, width) for width in widths])


def widths_up_to(capacity: int, *narrower: int) -> tuple[int, ...]:
    """Return widths for `at_width`. On an accelerator only those up to a quarter of the capacity repay compiling."""
    return (*(width for width in narrower if (width < capacity if on_cpu() else 4 * width <= capacity)), capacity)


def on_real_rows(function: Callable[[int], T], count: Count, capacity: int, most: int | None = None) -> T:
    """Return `function(width)` for a width that holds the `count` real rows, which are never above `most`."""
    if isinstance(count, int) or on_numpy():
        return function(int(count))
    narrower = (capacity >> halvings for halvings in (3, 2, 1) if capacity >> halvings >= 64)
    return at_width(count, widths_up_to(min(capacity, most or capacity), *narrower), function)


def half_and_full_width(capacity: int) -> tuple[int, ...]:
    return widths_up_to(capacity, ceil_div(capacity, 2))


def block_rows(capacity: int, *, cpu: int, accelerator: int) -> int:
    """Choose the rows of a block. A CPU's are few enough that a batch which is mostly padding costs little."""
    if on_numpy():
        return max(min(cpu, capacity), 1)
    rows = min(cpu, max(capacity // 4, 64)) if on_cpu() else accelerator
    return max(min(rows, capacity), 1)


def pad_rows(values: Array, rows: int, fill: ArrayLike = 0) -> Array:
    return xp.pad(values, [(0, rows - len(values))] + [(0, 0)] * (values.ndim - 1), constant_values=fill)


def in_blocks(values: Array, size: int, fill: ArrayLike = 0) -> Array:
    """Reshape (rows, ...) to (blocks, size, ...), and pad the last block."""
    return pad_rows(values, round_up(len(values), size), fill).reshape(-1, size, *values.shape[1:])


def fold_blocks(add: Callable[[Array, T], T], state: T, count: Count, size: int, capacity: int) -> T:
    """Run `state = add(block, state)` for each block of `size` rows that holds any of the `count` real ones."""
    return add(xp.int32(0), state) if capacity <= size else repeat(ceil_div(count, size), add, state)


def map_blocks(
    function: Callable[[Array], Array], rows: Array, size: int, count: Count | None = None, each: tuple[int, ...] = ()
) -> Array:
    """Apply a row-wise function to the first `count` rows, `size` at a time. A row gives floats of shape `each`."""
    if len(rows) <= size:
        return function(rows)
    # Without the barrier XLA would fuse the function with the padding, which stops vectorisation.
    blocks = in_blocks(lax.optimization_barrier(rows), size)
    blank = xp.zeros((len(blocks), size, *each), xp.float32)
    count = len(rows) if count is None else count
    mapped = fold_blocks(lambda i, mapped: set_at(mapped, i, function(blocks[i])), blank, count, size, len(rows))
    return mapped.reshape(-1, *each)[: len(rows)]
