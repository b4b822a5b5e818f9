"""The functions that the engine compiles: a task on a chunk of trials, and one call of any other member of a task."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.loops import set_apart
from c2st_jax.core.method import Details, Outcome, PyTree, Stage, Task
from c2st_jax.core.platform import local_devices, on_cpu
from c2st_jax.core.primitives import as_key, at, repeat
from c2st_jax.core.sizes import Count, ceil_div
from c2st_jax.engine import stacking
from c2st_jax.engine.devices import Chunking
from c2st_jax.engine.programs import Program
from c2st_jax.engine.reports import Outcomes, Report

T = TypeVar("T")

_ONE_TRIAL = Chunking(1, 1)


@dataclasses.dataclass(frozen=True)
class ChunkFunction:
    """A task, or one of its stages, on a chunk of trials. An argument with no axes is shared by all the trials.

    A built-in's program depends only on this and on its arguments' shapes.
    """

    structure: stacking.Structure | stacking.Opaque  # This is all of the task but its traced fields.
    width: int  # So many trials run together under `vmap`.
    report: Report
    exact_counts: tuple[int, int] | None  # The sizes may be compiled in, as they are for a user's own function.
    mixed: bool  # If true, the trials may differ in size. If not, they share their counts, and loops stay scalar.

    def __call__(self, leaves: list[Array], keys: Array, given: PyTree, real: Count) -> PyTree:
        """Return the outputs of a chunk, of which the first `real` trials are wanted.

        What is `given` is the batch, or the output of the stage before.
        """
        arrays, structure = jax.tree.flatten((leaves, keys, given))
        varies = [bool(array.ndim) for array in arrays]

        def trial(own: list[Array]) -> PyTree:
            taken = iter(own)
            each = [next(taken) if is_own else array for array, is_own in zip(arrays, varies, strict=True)]
            return self._trial(*jax.tree.unflatten(structure, each))

        outputs = _map_trials(trial, list(itertools.compress(arrays, varies)), self.width, real)
        if self.mixed or not isinstance(outputs, Passed):
            return outputs
        return jax.tree.map(_with_shared_counts, outputs, is_leaf=lambda node: isinstance(node, Batch))

    def _trial(self, leaves: list[Array], key: Array, given: PyTree) -> PyTree:
        if isinstance(given, Batch):
            given = dataclasses.replace(given, counts=self.exact_counts or given.counts).with_rows(given.rows)
        task = stacking.unflatten(self.structure, leaves)
        output = task.run(as_key(key), given)
        if isinstance(task, Stage) and not isinstance(output, Outcome):
            return Passed(output[0], {name: output[1][name] for name in cast(Outcomes, self.report).kept(output[1])})
        return self.report.on_device(output)


class Passed(NamedTuple):
    """What a stage gives to the next, and those of its details that are kept."""

    given: PyTree
    details: Details


def _with_shared_counts(node: PyTree) -> PyTree:
    if not isinstance(node, Batch):
        return node
    counts, real_d = _first((node.counts, node.real_d))
    return dataclasses.replace(node, counts=counts, real_d=real_d)


def _map_trials(trial: Callable[[list[Array]], T], arrays: list[Array], width: int, real: Count) -> T:
    """Map over the first axis, `width` trials at a time, and stop after the last part that has a `real` one."""
    size = len(arrays[0])
    if size == 1:
        return jax.tree.map(lambda a: jnp.asarray(a)[None], trial(_first(arrays)))
    if size == width:
        return jax.vmap(trial)(arrays)
    run = jax.jit(jax.vmap(trial) if width > 1 else trial)
    lanes = (width,) if width > 1 else ()
    parts = [array.reshape(size // width, *lanes, *array.shape[1:]) for array in arrays]

    def add_part(i: Array, outputs: T) -> T:
        part = set_apart(run([at(array, i) for array in parts]))
        return jax.tree.map(lambda out, new: lax.dynamic_update_index_in_dim(out, new, i, 0), outputs, part)

    blank = jax.tree.map(lambda a: jnp.zeros((size // width, *a.shape), a.dtype), run.eval_shape(_first(parts)))
    outputs = repeat(ceil_div(real, width), add_part, blank)
    return jax.tree.map(lambda a: a.reshape(size, *a.shape[1 + len(lanes) :]), outputs)


def _first(tree: T) -> T:
    return jax.tree.map(lambda a: a[0], tree)


def per_trial(function: Callable[[np.ndarray], object], tree: T) -> T:
    """Apply a function to the arrays that have an axis of trials, and leave those that the trials share."""
    return jax.tree.map(lambda array: function(array) if array.ndim else array, tree)


def layouts_of(shapes: Sequence[Shape], cpu: bool, pads_features: bool) -> Batch:
    """Return the batches, with no rows yet, of shapes that share a program.

    The shapes are on the first axis. On a CPU they are all equal, and share their counts.
    """
    designs = [shape.design.padded(shape.capacity(cpu)) for shape in shapes]
    sizes = np.array([(shape.n, shape.m) for shape in shapes], np.int32)
    counts = tuple(np.array(count) for count in (sizes[0] if cpu else sizes.T))
    design = jax.tree.map(lambda *leaves: stacking.on_host(leaves), *designs)
    return Batch(None, counts, design=design, real_d=np.array(shapes[0].d, np.int32) if pads_features else None)  # type: ignore[arg-type]


def abstract_batch(layouts: Batch, size: int, capacity: int, d: int) -> Batch:
    """Return the shapes of a chunk of such batches."""
    return dataclasses.replace(_for_chunk(layouts, size), rows=jax.ShapeDtypeStruct((size, capacity, d), np.float32))  # type: ignore[arg-type]


def _for_chunk(tree: T, size: int) -> T:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((size, *a.shape[1:]) if a.ndim else (), a.dtype), tree)


def stage_function(
    stage: Task | Stage, given: PyTree, shape: Shape, report: Report, chunking: Chunking, cpu: bool
) -> tuple[ChunkFunction, tuple[object, ...]]:
    """Return the function that runs a task or a stage on input of these shapes, and the shapes of its arguments."""
    keys, real = jax.ShapeDtypeStruct((chunking.size, 2), np.uint32), jax.ShapeDtypeStruct((), np.int32)
    arguments = _for_chunk(stacking.stack([stage]), chunking.size), keys, given, real
    exact_counts = (shape.n, shape.m) if isinstance(stage, Task) and stage.exact_sizes else None
    width = 1 if cpu and isinstance(stage, Stage) and not stage.trains else chunking.width
    return ChunkFunction(stacking.flatten(stage)[1], width, report, exact_counts, not cpu), arguments


def chunk_function(task: Task, shape: Shape, report: Report) -> tuple[ChunkFunction, tuple[object, ...]]:
    """Do as `stage_function` for one trial of a whole task, on samples of this shape and design.

    Whatever asks about a task without running it traces this, and so sees the branches that a run would take.
    """
    batch = abstract_batch(layouts_of([shape], True, False), 1, shape.capacity(), shape.d)
    return stage_function(task, batch, shape, report, _ONE_TRIAL, cpu=True)


class Call:
    """Compiles and calls the member `name` of a task. Keep it for later calls, as each `Call` traces a user's code."""

    def __init__(self, task: Task, name: str, capacity: float = math.inf) -> None:
        self._leaves = per_trial(lambda leaf: leaf[0], stacking.stack([task]))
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
