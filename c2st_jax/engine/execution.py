"""The door of the engine: it turns a study's recipes, or arrays that are at hand, into jobs, and runs them."""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Generator, Hashable, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np
from tqdm import tqdm

from c2st_jax.core.batch import Shape
from c2st_jax.core.designs import INDEPENDENT, Design
from c2st_jax.core.fields import NONE, POSITIVE, at_least
from c2st_jax.core.limits import MOST_CHUNK_TRIALS, MOST_WORKERS, host_memory
from c2st_jax.core.method import AbstractMethod, HostMethod, PyTree, Task
from c2st_jax.core.platform import local_devices
from c2st_jax.core.problem import AbstractProblem
from c2st_jax.core.random import trial_keys
from c2st_jax.engine import numpy_runner, stacking
from c2st_jax.engine.devices import Chunking, Machine, check_chunk_fits, check_fits, choose_chunking, this_machine
from c2st_jax.engine.host_jobs import HostJob, Processes
from c2st_jax.engine.jobs import Job, first_lane
from c2st_jax.engine.local import XLA_HAS_OWN_LAPACK, Finished, one_blas_thread, run_locally
from c2st_jax.engine.progress import one_notice, progress_bar
from c2st_jax.engine.reports import EVERY_DETAIL, Outcomes, Report, Results, join_trials, take_trials
from c2st_jax.engine.sources import ArrayCache, Arrays, Cells, array_source, exact_source, problem_source

T = TypeVar("T")
# A round holds, by the number of their recipe, the (trials, settings) masks of cells that can run side by side.
Round = dict[int, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """What a study's job is made from. Unlike a job, it holds nothing that is tied to a process or a device."""

    methods: Sequence[AbstractMethod]
    problems: Sequence[AbstractProblem]
    shapes: Sequence[Shape]
    seed: int
    chunking: Chunking
    keep: tuple[str, ...]
    cpu: bool

    @functools.cached_property
    def first_lanes(self) -> np.ndarray | None:
        # An accelerator's chunk is often wider than a setting has trials, so fixed lanes would leave much of it idle.
        if not self.cpu or isinstance(self.methods[0], HostMethod):
            return None
        return np.array([first_lane(*setting) for setting in zip(self.methods, self.problems, strict=True)])

    @property
    def kind(self) -> Hashable:
        """Recipes of one kind are likely to share their programs."""
        method, problem, shape = self.methods[0], self.problems[0], self.shapes[0]
        sizes = shape if method.exact_sizes or problem.exact_sizes else shape.filled(self.cpu)
        return stacking.flatten(method)[1], stacking.flatten(problem)[1], sizes, self.chunking

    def job(self, stocks: ArrayCache, processes: Processes | None = None) -> Job:
        """Return the job, which has no cells until its `todo` is set."""
        todo = np.zeros((0, len(self.methods)), bool)
        plan = self.seed, todo, self.chunking, Outcomes(self.keep), self.cpu, self.first_lanes
        if isinstance(self.methods[0], HostMethod):
            source = exact_source(self.problems, self.shapes, self.cpu, stocks)
            return HostJob(self.methods, self.shapes, source, *plan, timed=True, processes=processes)
        source = problem_source(self.problems, self.shapes, self.cpu, stacking.invariance(self.methods[0]), stocks)
        return Job(self.methods, self.shapes, source, *plan, timed=True)


class Stack(NamedTuple):
    """Samples of one shape for one method. xs[i] is tested against ys[i] as trial `numbers[i]`, or by default i."""

    method: AbstractMethod
    xs: Arrays
    ys: Arrays
    design: Design = INDEPENDENT
    numbers: np.ndarray | None = None

    @property
    def shape(self) -> Shape:
        return _shape_of(self.xs, self.ys, self.design)

    @property
    def trials(self) -> np.ndarray:
        return np.arange(len(self.xs)) if self.numbers is None else self.numbers

    def only(self, places: np.ndarray) -> "Stack":
        """Return the stack of the trials at these places."""
        xs, ys = [self.xs[i] for i in places], [self.ys[i] for i in places]
        return self._replace(xs=xs, ys=ys, numbers=self.trials[places])


def _shape_of(xs: Arrays, ys: Arrays, design: Design) -> Shape:
    return Shape(len(xs[0]), len(ys[0]), xs[0].shape[1], design=design)


@dataclasses.dataclass(frozen=True)
class Execution:
    """How a run uses the machine, none of which changes its draws.

    A trial that runs `alone` may use every core. A `single_call`, unlike a batch or a study, runs on NumPy if it is
    small. With no `progress` of its own, a run reports its compiling to any bar around it.
    """

    workers: int | None = None
    chunk_size: int | None = None
    memory_limit: float | None = None
    progress: bool | None = None
    alone: bool = False
    single_call: bool = False

    def __post_init__(self) -> None:
        (at_least(1, MOST_WORKERS) | NONE).check("workers", self.workers)
        (at_least(1, MOST_CHUNK_TRIALS) | NONE).check("chunk_size", self.chunk_size)
        if self.memory_limit != float("inf"):
            (POSITIVE | NONE).check("memory_limit", self.memory_limit)

    @classmethod
    def for_one_trial(cls, memory_limit: float | None = None) -> Self:
        return cls(chunk_size=1, memory_limit=memory_limit, alone=True, single_call=True)

    def chunking(self, task: Task, shape: Shape, trials: int, machine: Machine) -> Chunking:
        """Return the chunking of so many trials, after checking that they fit in memory."""
        machine = machine._replace(memory=self.memory_limit or machine.memory)
        check_fits(task, shape, machine)
        check_chunk_fits(self.chunk_size or 1, shape, machine)
        return choose_chunking(task, shape, trials, machine, None if self.chunk_size is None else int(self.chunk_size))

    def bar(self, total: int, done: int = 0) -> contextlib.AbstractContextManager[tqdm]:
        return progress_bar(self.progress, total, initial=done, unit="test", smoothing=0)

    def run(self, jobs: Sequence[Job]) -> Generator[Finished]:
        return run_locally(jobs, self.workers, self.memory_limit or this_machine().memory)

    def job(
        self, tasks: Sequence[Task], xs: Arrays, ys: Arrays, seed: int, report: Report, design: Design = INDEPENDENT
    ) -> Job:
        """Return the job in which trial i of every task has xs[i] and ys[i]."""
        shape, machine = _shape_of(xs, ys, design), this_machine()
        todo = np.ones((len(xs), len(tasks)), bool)
        chunking = self.chunking(tasks[0], shape, todo.size, machine)
        source = array_source(xs, ys, shape.capacity(machine.is_cpu), stacking.invariance(tasks[0]))
        kind = HostJob if isinstance(tasks[0], HostMethod) else Job
        return kind(tasks, [shape] * len(tasks), source, seed, todo, chunking, report, machine.is_cpu, alone=self.alone)

    def test(self, stacks: Sequence[Stack], seed: int) -> list[Results]:
        """Return the results of each stack. The stacks run side by side, and their methods must have been validated."""
        if self.single_call and numpy_runner.suits_numpy((s.method, s.shape, len(s.xs)) for s in stacks):
            with one_notice():
                return [self._on_numpy(stack, seed) for stack in stacks]
        if self.alone:  # Each stack is one trial, which runs on the calling thread and keeps the model that it fits.
            jobs = [self._test_job(stack, seed, Outcomes(None)) for stack in stacks]
            with one_notice(), contextlib.nullcontext() if XLA_HAS_OWN_LAPACK else one_blas_thread():
                return [job.run(Cells(np.zeros(1, int), np.zeros(1, int)), local_devices()[0]) for job in jobs]
        with one_notice(), contextlib.closing(Processes(self.workers)) as processes:
            return self._gather([self._test_job(stack, seed, Outcomes(EVERY_DETAIL), processes) for stack in stacks])

    def map(self, task: Task[T], tables: Sequence[np.ndarray]) -> list[T]:
        """Return the output on each table of a task that draws no random numbers. Tables of one shape share a job."""
        by_shape: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for place, table in enumerate(tables):
            by_shape[table.shape].append(place)
        stacks = (np.stack([tables[place] for place in places]) for places in by_shape.values())
        reports = self._gather([self.job([task], xs, xs[:, :0], 0, Report()) for xs in stacks])
        outputs: dict[int, T] = {}
        for places, report in zip(by_shape.values(), reports, strict=True):
            outputs |= {place: take_trials(report, i) for i, place in enumerate(places)}
        return [outputs[place] for place in range(len(tables))]

    def map_settings(self, tasks: Sequence[Task[T]], x: np.ndarray, y: np.ndarray, seed: int) -> T:
        """Return the stacked outputs of tasks of one structure, which all get these samples and the same key."""
        tasks[0].validate(_shape_of([x], [y], INDEPENDENT))
        return self._gather([self.job(tasks, [x], [y], seed, Report())])[0]

    def _on_numpy(self, stack: Stack, seed: int) -> Results:
        shape, report = stack.shape, Outcomes(None if self.alone else EVERY_DETAIL)
        check_fits(stack.method, shape, Machine("cpu", self.memory_limit or host_memory(), {}))
        trials = zip(stack.xs, stack.ys, trial_keys(seed, stack.trials)[1], strict=True)
        results = [numpy_runner.run_trial(stack.method, x, y, shape, key, report) for x, y, key in trials]
        return results[0] if len(results) == 1 else join_trials(results)

    def _test_job(self, stack: Stack, seed: int, report: Outcomes, processes: Processes | None = None) -> Job:
        job = self.job([stack.method], stack.xs, stack.ys, seed, report, stack.design)
        job.numbers = stack.numbers
        if isinstance(job, HostJob):
            job.processes = processes
        return job

    def _gather(self, jobs: Sequence[Job]) -> list[PyTree]:
        """Run the jobs, whose chunks may finish in any order, and return the report of each in its cells' order."""
        finished: dict[Job, dict[tuple[int, int], PyTree]] = {job: {} for job in jobs}
        with self.bar(sum(job.todo.size for job in jobs)) as bar, contextlib.closing(self.run(jobs)) as chunks:
            for job, cells, report in chunks:
                finished[job][cells.trials[0], cells.settings[0]] = report
                bar.update(len(cells.trials))
        return [join_trials([reports[cell] for cell in sorted(reports)]) for reports in finished.values()]
