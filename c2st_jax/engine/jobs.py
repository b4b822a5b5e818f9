"""A job is the trials that share one program. It runs them in chunks, which are independent of one another.

Each trial has a lane of the `vmap` that does not depend on which other trials run. A CPU rounds the lanes that fill a
vector register differently from those left over, and training amplifies that. With fixed lanes, a p-value is the same
in a sweep, alone, and after a restart.
"""

import dataclasses
import numbers
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core.batch import Shape
from c2st_jax.core.fields import is_built_in
from c2st_jax.core.method import Details, PyTree, Stage, Task
from c2st_jax.core.problem import AbstractProblem
from c2st_jax.core.protocols import ExactTails, HasLengths, TrimsDetails
from c2st_jax.core.random import trial_keys
from c2st_jax.core.rescaling import Rescaling
from c2st_jax.engine import stacking
from c2st_jax.engine.chunks import abstract_batch, layouts_of, per_trial, stage_function
from c2st_jax.engine.clock import CompileClock, timing, using_xla
from c2st_jax.engine.devices import Chunking, gate, is_out_of_memory
from c2st_jax.engine.patches import is_unpatched
from c2st_jax.engine.plans import Plan
from c2st_jax.engine.programs import Program
from c2st_jax.engine.reports import Outcomes, Report, Results, join_trials, take_trials, with_exact_tails
from c2st_jax.engine.sources import Cells, Source, padded

# Chunks are cut from a window of about this many cells at a time, so that memory does not grow with a study.
_WINDOW_CELLS = 4096


@dataclasses.dataclass(eq=False)
class Job:
    """Some settings of one task, and their trials. A cell is one trial of one setting."""

    tasks: Sequence[Task]  # Each setting has one, and all have one structure.
    shapes: Sequence[Shape]  # Each setting has one, and all have one capacity. On a CPU they are equal.
    source: Source
    seed: int
    todo: np.ndarray  # These (trials, settings) booleans mark the cells to run.
    chunking: Chunking
    report: Report
    cpu: bool
    first_lanes: np.ndarray | None = None  # Without each setting's `first_lane`, the cells fill the lanes in order.
    alone: bool = False  # If true, the program may use every core.
    numbers: np.ndarray | None = None  # These number the trials in the seed's stream, in place of 0, 1, 2 and so on.
    timed: bool = False  # If true, the `Results` have their times.

    def __post_init__(self) -> None:
        task, largest = self.tasks[0], max(self.shapes, key=lambda shape: shape.n + shape.m)
        # A large single test keeps its model, which must have no padding. Patched code may expect plain fields.
        shares = not self.alone and isinstance(self.report, Outcomes) and is_unpatched()
        self._plan = Plan(largest, self.cpu, shares)
        # The shapes share one program, which can leave work to the host only if all of them allow that.
        self._is_lightened = isinstance(task, ExactTails) and all(
            task.before_exact_tails(shape) is not task for shape in set(self.shapes)
        )
        self._stages, self._leaves = self._stages_of(task), self._stacked(self.tasks)
        self._d = self._plan.features(task)
        self._layouts = layouts_of(self.shapes, self.cpu, self._plan.pads_features(task))
        self._programs: dict[Hashable, list[Program]] = {}
        self._clock = CompileClock()

    def _stages_of(self, task: Task) -> Sequence[Stage | Task]:
        if self._is_lightened and isinstance(task, ExactTails):
            task = task.before_exact_tails(self.shapes[0])
        return self._plan.stages(task)

    def _stacked(self, tasks: Sequence[Task]) -> list[list[np.ndarray]]:
        """Return the leaves of each stage."""
        return [stacking.stack(alike) for alike in zip(*map(self._stages_of, tasks), strict=True)]

    @property
    def kind(self) -> Hashable:
        """Jobs of one kind are likely to share their programs."""
        shape = self.shapes[0] if self.tasks[0].exact_sizes else self.shapes[0].filled(self.cpu)
        return *(stacking.flatten(stage)[1] for stage in self._stages), shape, self.chunking

    def chunks(self) -> Iterator[Cells]:
        return chunks_by_lane(self.todo, self.first_lanes, self.chunking)

    def programs(self, chunking: Chunking, device: jax.Device) -> list[Program]:
        """Return the program of each stage. All but the last are compiled, since they give the next one's shapes."""
        if (chunking, device) not in self._programs:
            shape, programs = self.shapes[0], list[Program]()
            capacity = shape.capacity(self.cpu)
            for stage in self._stages:
                given = (
                    programs[-1].compile().out_info.given
                    if programs
                    else abstract_batch(self._layouts, chunking.size, capacity, self._d)
                )
                function, arguments = stage_function(stage, given, shape, self.report, chunking, self.cpu)
                key = None if stacking.holds_user_code(stage) else function
                programs.append(Program(function, arguments, device, key, alone=self.alone, capacity=capacity))
            self._programs.setdefault((chunking, device), programs)
        return self._programs[chunking, device]

    def compile_ahead(self, device: jax.Device) -> None:
        """Compile the programs of the task and of its source. The chunks are halved until there is room."""
        while True:
            chunking = self.chunking
            try:
                with self._clock.charged():
                    self._compile(chunking, device)
                    return self.source.compile(chunking.size, device)
            except Exception as error:
                self._halve(chunking, error)

    def _compile(self, chunking: Chunking, device: jax.Device) -> None:
        for program in self.programs(chunking, device):
            program.compile()

    def _gate(self, device: jax.Device) -> AbstractContextManager[object]:
        return gate(device)

    def abandon(self) -> None:
        """Stop the chunks in hand, if they can be."""

    def _halve(self, failed: Chunking, error: Exception) -> None:
        if not is_out_of_memory(error):
            raise error
        if failed.size == 1:
            raise MemoryError(
                "The device has no room for even one trial. Use fewer rows, features or permutations, or free the "
                f"memory that other programs hold there. XLA said: {str(error).splitlines()[0]}"
            ) from error
        half = min(self.chunking.size, failed.size // 2)
        self.chunking = Chunking(half, half if failed.width >= half else 1)

    def run(self, cells: Cells, device: jax.Device) -> PyTree:
        """Return the report of any number of cells, in their order. The chunks are halved until there is room."""
        chunking = self.chunking
        chunks = _split_by_lane(cells, self.first_lanes, chunking)
        if len(chunks) > 1:
            reports = [self.run(Cells(cells.settings[chunk], cells.trials[chunk]), device) for chunk in chunks]
            return take_trials(join_trials(reports), np.argsort(np.concatenate(chunks)))
        try:
            with self._clock.charged():
                self._compile(chunking, device)  # Outside the gate, this holds up no other chunk.
                with self._gate(device):
                    return self._run(cells, chunking, device)
        except Exception as error:
            self._halve(chunking, error)
        return self.run(cells, device)

    def _keys(self, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        return trial_keys(self.seed, cells.trials if self.numbers is None else self.numbers[cells.trials])

    def _run(self, cells: Cells, chunking: Chunking, device: jax.Device) -> PyTree:
        """Draw the data of one chunk, run its program, and finish the report on the host."""
        count, size = len(cells.trials), chunking.size
        problem_keys, task_keys = self._keys(cells)
        rows, units = self.source.draw(cells, problem_keys, size, device)
        tasks = [self.tasks[setting] for setting in cells.settings]
        leaves = per_trial(lambda leaf: leaf[cells.settings], self._leaves)
        if units is not None and isinstance(self.tasks[0], HasLengths):
            converted = self._stacked([in_units(task, take_trials(units, i)) for i, task in enumerate(tasks)])
            leaves = jax.tree.map(lambda new, old: new.reshape(old.shape), converted, leaves)
        layouts = per_trial(lambda array: array[cells.settings], self._layouts)
        leaves, keys, layouts = per_trial(lambda array: padded(array, size), (leaves, task_keys, layouts))
        arguments = leaves, keys, dataclasses.replace(layouts, rows=_with_features(rows, self._d, self.cpu))  # type: ignore[arg-type]
        places = lane_places(cells, self.first_lanes, chunking.width)
        if (places != np.arange(count)).any():
            occupants = np.zeros(size, np.int64)
            occupants[places] = np.arange(count)
            arguments = per_trial(lambda array: np.asarray(array)[occupants], arguments)
        if self.timed:  # The time must not include the draws, or compiling a program that was dropped meanwhile.
            with using_xla():
                jax.block_until_ready(rows)
            self._compile(chunking, device)
        with timing(self.cpu) if self.timed else nullcontext() as stopwatch:
            outputs = take_trials(_run_in_turn(self.programs(chunking, device), *arguments, places.max() + 1), places)
            if self._plan.shares and is_built_in(tasks[0]) and isinstance(tasks[0], TrimsDetails):
                outputs = outputs._replace(details=tasks[0].trimmed(outputs.details, self.shapes[0].d))
            results = self.report.on_host(outputs, tasks, units)
            if isinstance(self.tasks[0], ExactTails):
                results = with_exact_tails(self.tasks[0], results, rows, [self.shapes[i] for i in cells.settings])
        return results if stopwatch is None else self._with_times(results, np.full(count, stopwatch.seconds / count))

    def _with_times(self, results: Results, seconds: np.ndarray) -> Results:
        compiling = np.full(len(seconds), self._clock.take() / len(seconds), np.float32)
        return results._replace(seconds=seconds.astype(np.float32), compile_seconds=compiling)


def _run_in_turn(
    programs: list[Program], leaves: list[list[np.ndarray]], keys: np.ndarray, given: PyTree, real: int
) -> PyTree:
    """Return the output of the last stage, with the details of the others."""
    details: Details = {}
    for program, own_leaves in zip(programs[:-1], leaves, strict=False):
        given, more = program(own_leaves, keys, given, np.int32(real))
        details |= more
    output = programs[-1](leaves[-1], keys, given, np.int32(real))
    return output._replace(details=details | output.details) if details else output


def _with_features(rows: np.ndarray | Array, d: int, cpu: bool) -> np.ndarray | Array:
    """Pad a chunk's rows with features of zeros. This is done apart from the sampler, which all methods share."""
    if rows.shape[-1] == d:
        return rows
    if not cpu and isinstance(rows, Array):
        return jnp.pad(rows, [(0, 0), (0, 0), (0, d - rows.shape[-1])])
    widened = np.zeros((*rows.shape[:-1], d), np.float32)
    widened[..., : rows.shape[-1]] = rows
    return widened


def in_units(task: Task, units: Rescaling) -> Task:
    """Return the task with its lengths in the device's units. It is compiled once, so only its leaves may change."""
    if stacking.invariance(task) is None or not isinstance(task, HasLengths):
        return task
    converted = task.in_units(units)
    if stacking.flatten(converted)[1] != stacking.flatten(task)[1]:
        raise TypeError(
            f"{type(task).__name__}.in_units changes a field that is compiled in. Declare that field with traced(), "
            "since each trial has its own units."
        )
    return converted


def first_lane(task: Task, problem: AbstractProblem) -> int:
    """Return the lane of trial 0. Settings start in different lanes, so that a sweep of few trials fills its chunks."""
    leaves = stacking.flatten(task)[0] + stacking.flatten(problem)[0]
    return zlib.crc32(np.array([leaf for leaf in leaves if isinstance(leaf, numbers.Real)], "<f8").tobytes())


def chunks_by_lane(todo: np.ndarray, first_lanes: np.ndarray | None, chunking: Chunking) -> Iterator[Cells]:
    """Yield in chunks the cells that are marked in `todo[trial, setting]`."""
    window = chunking.size * max(_WINDOW_CELLS // (chunking.size * todo.shape[1]), 1)
    for first in range(0, len(todo), window):
        trials, settings = np.nonzero(todo[first : first + window])
        for chunk in _split_by_lane(Cells(settings, first + trials), first_lanes, chunking):
            yield Cells(settings[chunk], first + trials[chunk])


def _split_by_lane(cells: Cells, first_lanes: np.ndarray | None, chunking: Chunking) -> list[np.ndarray]:
    """Return the positions of each chunk's cells."""
    chunk_of = lane_places(cells, first_lanes, chunking.width) // chunking.size
    order = np.argsort(chunk_of, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(chunk_of[order])) + 1) if len(order) else []


def lane_places(cells: Cells, first_lanes: np.ndarray | None, width: int) -> np.ndarray:
    """Return where each cell goes in consecutive batches of `width` lanes: the first batch that has its lane free."""
    count = len(cells.trials)
    if first_lanes is None or width == 1:
        return np.arange(count)
    lanes = (first_lanes[cells.settings] + cells.trials) % width
    order = np.argsort(lanes, kind="stable")
    batches = np.empty(count, np.int64)
    batches[order] = np.arange(count) - np.searchsorted(lanes[order], lanes[order])
    return batches * width + lanes
