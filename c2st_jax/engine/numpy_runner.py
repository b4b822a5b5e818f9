"""Runs the tests of a small call on NumPy, from the source that a large one compiles.

The choice follows from the methods and the shapes alone, and never from what is stored, so a seed repeats.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import field_values, is_built_in
from c2st_jax.core.method import AbstractMethod, HostMethod, PyTree, Task
from c2st_jax.core.protocols import ExactTails
from c2st_jax.core.rescaling import to_float32
from c2st_jax.core.runners import running_on_numpy
from c2st_jax.core.stand_ins import narrowed
from c2st_jax.engine import stacking
from c2st_jax.engine.chunks import Call, to_capacity
from c2st_jax.engine.jobs import in_units
from c2st_jax.engine.local import one_blas_thread
from c2st_jax.engine.reports import Outcomes, Results, with_exact_tails

_REUSED_BYTES = 31 * 2**20


def numpy_load(task: Task, shape: Shape) -> float:
    """Return a trial's estimated time on NumPy over the time to compile. It is infinite for code that may need JAX."""
    if isinstance(task, HostMethod) or isinstance(stacking.flatten(task)[1], stacking.Opaque):
        return math.inf
    is_written_for_both = is_built_in(task) or "numpy_seconds" in vars(type(task))
    if not is_written_for_both or any(map(stacking.holds_user_code, field_values(task).values())):
        return math.inf
    return task.numpy_seconds(shape) / task.compile_seconds


def suits_numpy(tests: Iterable[tuple[Task, Shape, int]]) -> bool:
    """Say whether NumPy would run so many trials of each task and shape before the compiler had finished."""
    return sum(trials * numpy_load(task, shape) for task, shape, trials in tests) <= 1


def run_trial(
    method: AbstractMethod, x: np.ndarray, y: np.ndarray, shape: Shape, key: np.ndarray, report: Outcomes
) -> Results:
    """Return the results of one trial, with an axis of trials, as a compiled job gives them."""
    rows, units = to_float32(x[None], y[None], method.invariance)
    lighter = method.before_exact_tails(shape) if isinstance(method, ExactTails) else method
    test = _in_float32(in_units(lighter, jax.tree.map(lambda array: array[0], units)))
    # Padding serves only to share a program, and only training has one.
    capacity = shape.capacity() if method.trains else shape.n + shape.m
    batch = Batch(to_capacity(rows[0], capacity), (shape.n, shape.m), design=shape.design.padded(capacity))  # type: ignore[arg-type]
    with _running(capacity):
        outputs = report.on_device(test.run(key, batch))  # type: ignore[arg-type]
    results = report.on_host(jax.tree.map(lambda leaf: narrowed(leaf)[None], outputs), [method], units)
    return with_exact_tails(method, results, rows, [shape]) if isinstance(method, ExactTails) else results


@dataclasses.dataclass(frozen=True)
class NumpyCall:
    """Calls the member `name` of a task on NumPy, as `Call` does in a program."""

    task: Task
    name: str

    def __call__(self, *arguments: PyTree) -> PyTree:
        with _running():
            return getattr(_in_float32(self.task), self.name)(*arguments)


@contextlib.contextmanager
def _running(capacity: float = math.inf) -> Iterator[None]:
    def compiled(task: Task, name: str, *arguments: PyTree) -> PyTree:
        return Call(task, name, capacity)(*arguments)

    # Once glibc has freed a block this large, it reuses smaller ones. Until then it maps fresh pages for each
    # temporary array, which takes as long as the arithmetic. The block is never written, so it costs nothing.
    np.empty(_REUSED_BYTES, np.uint8)
    with one_blas_thread(for_xla=False), running_on_numpy(compiled):
        yield


def _in_float32(task: Task) -> Task:
    """Return the task with the numbers that a program would get for its traced fields."""
    return stacking.unflatten(stacking.flatten(task)[1], [leaf[0] for leaf in stacking.stack([task])])
