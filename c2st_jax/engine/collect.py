"""Plans the jobs of a study or a batch, runs them, and gathers their results."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from c2st_jax.core import Shape, hook
from c2st_jax.core.rules import NONE, POSITIVE, at_least
from c2st_jax.engine import cluster
from c2st_jax.engine.blas import one_blas_thread
from c2st_jax.engine.jobs import Job, Recipe, Results, join, recipe_for
from c2st_jax.engine.local import Finished, run_locally
from c2st_jax.engine.programs import EVERY_DETAIL
from c2st_jax.engine.resources import (
    Chunking,
    Machine,
    check_fits,
    choose_chunking,
    device_memory,
    local_devices,
    this_machine,
)
from c2st_jax.engine.sources import Rows, Stock, pairs_source
from c2st_jax.engine.stacking import invariance
from c2st_jax.studies.grid import Setting, compile_groups
from c2st_jax.studies.storage.checkpoint import Checkpoint
from c2st_jax.studies.trials import Trials


@dataclasses.dataclass(frozen=True)
class Execution:
    """How a run uses the machine. None of it changes the draws."""

    workers: int | None = None
    chunk_size: int | None = None
    memory_limit: float | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        (at_least(1) | NONE).check("workers", self.workers)
        (at_least(1) | NONE).check("chunk_size", self.chunk_size)
        if self.memory_limit != float("inf"):
            (POSITIVE | NONE).check("memory_limit", self.memory_limit)

    @property
    def memory(self) -> float:
        return self.memory_limit or device_memory(local_devices()[0])

    def chunking(self, method: Any, shape: Shape, rows: int, machine: Machine | None = None) -> Chunking:
        platform, memory, _ = machine or this_machine()
        memory = self.memory_limit or memory
        check_fits(method, shape, memory)
        return choose_chunking(method, shape, rows, platform, memory, self.chunk_size)

    def bar(self, total: int, done: int = 0) -> tqdm:
        return tqdm(total=total, initial=done, unit="test", disable=not self.progress, smoothing=0)

    def run(self, jobs: Sequence[Job]) -> Iterator[Finished]:
        with (
            self.bar(sum(int(job.todo.sum()) for job in jobs)) as bar,
            contextlib.closing(run_locally(jobs, self.workers, self.memory)) as chunks,  # type: ignore[type-var]
        ):
            for finished in chunks:
                yield finished
                bar.update(len(finished.rows.trials))


def run_settings(
    settings: Sequence[Setting],
    trials: int,
    seed: int,
    keep: tuple[str, ...],
    execution: Execution,
    *,
    checkpoint: Checkpoint | None = None,
    executor: Any = None,
) -> Trials:
    """Run the trials that the checkpoint lacks, on this machine or on the cluster of a Dask client."""
    machine = this_machine() if executor is None else cluster.machine_of(executor, execution.progress)
    groups, results = compile_groups(settings), Trials(len(settings), trials)
    chunkings: dict[int, Chunking] = {}
    for group in groups:
        first = settings[group[0]]
        chunkings |= dict.fromkeys(group, execution.chunking(first.method, first.shape, trials * len(group), machine))
    with contextlib.ExitStack() as stack:
        if checkpoint is not None:
            stack.callback(checkpoint.close)
            chunkings = checkpoint.resume(settings, seed, keep, machine, chunkings, execution.chunk_size, results)
        members, todos = _unfinished(groups, chunkings, results.finished)
        recipes = [recipe_for([settings[i] for i in m], seed, chunkings[m[0]], keep, machine.platform) for m in members]
        if executor is None:
            chunks = _run_recipes(recipes, todos, execution)
        else:
            chunks = cluster.run_on_cluster(executor, recipes, todos)
        stack.enter_context(contextlib.closing(chunks))
        bar = stack.enter_context(execution.bar(results.finished.size, int(results.finished.sum())))
        for index, rows, finished in chunks:
            chosen = members[index][rows.settings]
            if checkpoint is not None:
                checkpoint.save(chosen, rows.trials, finished)
            results.add(chosen, rows.trials, finished)
            bar.update(len(chosen))
    return results


def _unfinished(
    groups: list[list[int]], chunkings: dict[int, Chunking], finished: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The settings of each job that has work left, and its `todo`. A checkpoint may hold a group at two widths."""
    members = [
        np.array([i for i in group if chunkings[i] == chunking])
        for group in groups
        for chunking in dict.fromkeys(chunkings[i] for i in group)
    ]
    members = [chosen for chosen in members if not finished[chosen].all()]
    return members, [~finished[chosen].T for chosen in members]


def _run_recipes(
    recipes: Sequence[Recipe], todos: Sequence[np.ndarray], execution: Execution
) -> Generator[tuple[int, Rows, Results]]:
    stocks: dict[Any, Stock] = {}
    jobs = {recipe.job(stocks, todo): i for i, (recipe, todo) in enumerate(zip(recipes, todos, strict=True))}
    with contextlib.closing(run_locally(list(jobs), execution.workers, execution.memory)) as chunks:  # type: ignore[type-var]
        for job, rows, results in chunks:
            yield jobs[job], rows, results


def _pairs_job(method: Any, xs: np.ndarray, ys: np.ndarray, group: int, seed: int, execution: Execution) -> Job:
    shape = Shape(xs.shape[1], ys.shape[1], xs.shape[2], group)
    if hook(method, "validate"):
        method.validate(shape)
    chunking = execution.chunking(method, shape, len(xs))
    source = pairs_source(xs, ys, invariance(method))
    return Job([method], source, shape, seed, np.ones((len(xs), 1), bool), chunking, EVERY_DETAIL)


def run_pairs(method: Any, xs: np.ndarray, ys: np.ndarray, group: int, seed: int, execution: Execution) -> Results:
    """Test xs[i] against ys[i], as trial i."""
    chunks = sorted(execution.run([_pairs_job(method, xs, ys, group, seed, execution)]), key=lambda c: c.rows.trials[0])
    return join([chunk.results for chunk in chunks])


def run_one(method: Any, x: np.ndarray, y: np.ndarray, group: int, seed: int, memory_limit: float | None) -> Results:
    """Trial 0 alone, on the calling thread, with every detail and the fitted model."""
    job = _pairs_job(method, x[None], y[None], group, seed, Execution(chunk_size=1, memory_limit=memory_limit))
    job.keep = None
    with one_blas_thread():
        results = job.run(next(job.chunks()), local_devices()[0])
    assert results.units is not None
    return jax.tree.map(lambda a: a[0], results._replace(units=None))._replace(units=results.units)
