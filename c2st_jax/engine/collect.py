"""Plans the jobs of a study or a batch, runs them, and gathers their results."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from c2st_jax.core import Shape, hook
from c2st_jax.engine.grid import Setting, compile_groups
from c2st_jax.engine.jobs import Job, Results, join
from c2st_jax.engine.local import Finished, run_locally
from c2st_jax.engine.programs import EVERY_DETAIL
from c2st_jax.engine.resources import Chunking, check_fits, choose_chunking, device_memory, local_devices
from c2st_jax.engine.sources import Stock, pairs_source, problem_source
from c2st_jax.engine.stacking import invariance
from c2st_jax.numerics.rules import NONE, POSITIVE, at_least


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

    def chunking(self, method: Any, shape: Shape, rows: int) -> Chunking:
        check_fits(method, shape, self.memory)
        return choose_chunking(method, shape, rows, local_devices()[0].platform, self.memory, self.chunk_size)

    def run(self, jobs: Sequence[Job]) -> Iterator[Finished]:
        total = sum(int(job.todo.sum()) for job in jobs)
        with (
            tqdm(total=total, unit="test", disable=not self.progress, smoothing=0) as bar,
            contextlib.closing(run_locally(jobs, self.workers, self.memory)) as chunks,  # type: ignore[type-var]
        ):
            for finished in chunks:
                yield finished
                bar.update(len(finished.rows.trials))


class Trials:
    """The results of a study, as (settings, trials) arrays that fill up as chunks finish."""

    def __init__(self, settings: int, trials: int) -> None:
        self.statistics, self.pvalues = np.full((2, settings, trials), np.nan)
        self.resamples = np.zeros(settings, np.int64)
        self.details: list[dict[str, np.ndarray]] = [{} for _ in range(settings)]

    def add(self, settings: np.ndarray, trials: np.ndarray, results: Results) -> None:
        self.statistics[settings, trials] = results.statistic
        self.pvalues[settings, trials] = results.pvalue
        np.maximum.at(self.resamples, settings, results.resamples)
        for name, values in results.details.items():
            for setting, trial, value in zip(settings, trials, values, strict=True):
                kept = self.details[setting]
                if name not in kept:
                    kept[name] = np.zeros((self.pvalues.shape[1], *value.shape), value.dtype)
                kept[name][trial] = value


def run_settings(
    settings: Sequence[Setting], trials: int, seed: int, keep: tuple[str, ...], execution: Execution
) -> Trials:
    members: dict[Job, np.ndarray] = {}
    stocks: dict[Any, Stock] = {}
    for group in compile_groups(settings):
        first = settings[group[0]]
        problems = [settings[i].problem for i in group]
        source = problem_source(problems, first.shape, invariance(first.method), stocks)
        chunking = execution.chunking(first.method, first.shape, trials * len(group))
        todo = np.ones((trials, len(group)), bool)
        job = Job([settings[i].method for i in group], source, first.shape, seed, todo, chunking, keep)
        members[job] = np.array(group)
    results = Trials(len(settings), trials)
    for job, rows, finished in execution.run(list(members)):
        results.add(members[job][rows.settings], rows.trials, finished)
    return results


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
    results = job.run(next(job.chunks()), local_devices()[0])
    assert results.units is not None
    return jax.tree.map(lambda a: a[0], results._replace(units=None))._replace(units=results.units)
