"""The functions that the engine compiles: a task on a chunk of trials, and one call of any other member of a task."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import Design
from c2st_jax.core.method import PyTree, Task
from c2st_jax.core.platform import local_devices, on_cpu
from c2st_jax.core.primitives import as_key, at, repeat
from c2st_jax.core.sizes import Count, ceil_div
from c2st_jax.engine import stacking
from c2st_jax.engine.devices import Chunking
from c2st_jax.engine.programs import Program
from c2st_jax.engine.reports import Report

T = TypeVar("T")
# A layout is the counts of the rows, with their design.
Layout = tuple[Array, Design]

_ONE_TRIAL = Chunking(1, 1)


@dataclasses.dataclass(frozen=True)
class ChunkFunction:
    """One task on a chunk of trials. A built-in's program depends only on this and on its arguments' shapes."""

    structure: stacking.Structure | stacking.Opaque  # This is all of the task but its traced fields.
    width: int  # So many trials run together under `vmap`.
    report: Report
    exact_counts: tuple[int, int] | None  # The sizes may be compiled in, as they are for a user's own function.
    mixed: bool  # If true, the trials may differ in size. If not, loops over the rows stay scalar under `vmap`.

    def __call__(self, leaves: list[Array], keys: Array, rows: Array, layouts: Layout, real: Count) -> PyTree:
        """Return the outputs of a chunk, of which the first `real` trials are wanted."""
        size = len(keys)
        width = self.width

        def trial(leaves: list[Array], key: Array, rows: Array, layout: Layout) -> PyTree:
            counts, design = layout
            batch = Batch(rows, self.exact_counts or (counts[0], counts[1]), design=design)
            task = stacking.unflatten(self.structure, leaves)
            return self.report.on_device(task.run(as_key(key), batch.with_rows(rows)))

        def vectorised(leaves: list[Array], keys: Array, rows: Array, layouts: Layout) -> PyTree:
            if self.mixed:
                return jax.vmap(trial)(leaves, keys, rows, layouts)
            return jax.vmap(trial, (0, 0, 0, None))(leaves, keys, rows, _first(layouts))

        trials = leaves, keys, rows, layouts
        if size == 1:
            return jax.tree.map(lambda a: jnp.asarray(a)[None], trial(*_first(trials)))
        if size == width:
            return vectorised(*trials)

        # A loop takes the chunk in parts of `width` trials, and stops after the last part that is wanted.
        run = jax.jit(vectorised if width > 1 else trial)
        lanes = (width,) if width > 1 else ()
        parts = jax.tree.map(lambda a: a.reshape(size // width, *lanes, *a.shape[1:]), trials)

        def add_part(i: Array, outputs: T) -> T:
            part = run(*jax.tree.map(lambda a: at(a, i), parts))
            return jax.tree.map(lambda out, new: lax.dynamic_update_index_in_dim(out, new, i, 0), outputs, part)

        blank = jax.tree.map(lambda a: jnp.zeros((size // width, *a.shape), a.dtype), run.eval_shape(*_first(parts)))
        outputs = repeat(ceil_div(real, width), add_part, blank)
        return jax.tree.map(lambda a: a.reshape(size, *a.shape[1 + len(lanes) :]), outputs)


def _first(tree: T) -> T:
    return jax.tree.map(lambda a: a[0], tree)


def layouts_of(shapes: Sequence[Shape], cpu: bool) -> tuple[np.ndarray, Design]:
    """Return the counts and the padded design of shapes that share a program, with the shapes on the first axis."""
    designs = [shape.design.padded(shape.capacity(cpu)) for shape in shapes]
    counts = np.array([(shape.n, shape.m) for shape in shapes], np.int32)
    return counts, jax.tree.map(lambda *leaves: stacking.on_host(leaves), *designs)


def chunk_function(
    task: Task, shape: Shape, report: Report, chunking: Chunking = _ONE_TRIAL, cpu: bool = True
) -> tuple[ChunkFunction, tuple[object, ...]]:
    """Return the function that runs a task on samples of this shape and design, and the shapes of its arguments.

    Whatever asks about a task without running it traces this, and so sees the branches that a run would take.
    """

    def for_chunk(leaf: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((chunking.size, *leaf.shape[1:]), leaf.dtype)

    arguments = (
        [for_chunk(leaf) for leaf in stacking.stack([task])],
        jax.ShapeDtypeStruct((chunking.size, 2), np.uint32),
        jax.ShapeDtypeStruct((chunking.size, shape.capacity(cpu), shape.d), np.float32),
        jax.tree.map(for_chunk, layouts_of([shape], cpu)),
        jax.ShapeDtypeStruct((), np.int32),
    )
    exact_counts = (shape.n, shape.m) if task.exact_sizes else None
    return ChunkFunction(stacking.flatten(task)[1], chunking.width, report, exact_counts, not cpu), arguments


class Call:
    """Compiles and calls the member `name` of a task. Keep it for later calls, as each `Call` traces a user's code."""

    def __init__(self, task: Task, name: str, capacity: float = math.inf) -> None:
        self._leaves = [leaf[0] for leaf in stacking.stack([task])]
        self._structure = stacking.flatten(task)[1]
        self._name = name
        self._capacity = capacity
        self._key = None if stacking.holds_user_code(task) else (self._structure, name)
        self._programs: dict[Hashable, Program] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_programs": {}}

    def _function(self, leaves: list[Array], *arguments: PyTree) -> PyTree:
        return getattr(stacking.unflatten(self._structure, leaves), self._name)(*arguments)

    def __call__(self, *arguments: PyTree) -> PyTree:
        arguments = jax.tree.map(_as_array, (self._leaves, *arguments))
        leaves, structure = jax.tree.flatten(arguments)
        signature = structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        if signature not in self._programs:
            device = local_devices()[0]
            self._programs[signature] = Program(
                self._function, arguments, device, self._key, alone=True, capacity=self._capacity
            )
        return jax.tree.map(np.asarray, self._programs[signature](*arguments))


def _as_array(leaf: np.ndarray | Array | float) -> np.ndarray | Array:
    if isinstance(leaf, Array):
        return leaf
    return np.asarray(leaf, np.int32 if type(leaf) is int else jax.dtypes.canonicalize_dtype(np.result_type(leaf)))


def to_capacity(rows: np.ndarray, capacity: int | None = None) -> np.ndarray:
    """Return (..., rows, d) rows in float32, with zeros up to the capacity."""
    count, d = rows.shape[-2:]
    padded = np.empty((*rows.shape[:-2], capacity or Shape(count, 0, d).capacity(on_cpu()), d), np.float32)
    padded[..., :count, :] = rows
    padded[..., count:, :] = 0
    return padded


def host_batch(x: np.ndarray, y: np.ndarray, capacity: int | None = None) -> Batch:
    return Batch(to_capacity(np.concatenate([x, y]), capacity), (len(x), len(y)))  # type: ignore[arg-type]
