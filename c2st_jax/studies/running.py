"""Runs the settings of a study, here or on a cluster, and gathers their results."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from c2st_jax.core.archives import as_path
from c2st_jax.core.arguments import DaskClient
from c2st_jax.core.errors import warn
from c2st_jax.core.random import Seed, as_seed
from c2st_jax.core.values import snapshot
from c2st_jax.engine.adapters import as_given, is_null
from c2st_jax.engine.dask import checked_client, machine_of, run_on_cluster
from c2st_jax.engine.devices import Chunking, this_machine
from c2st_jax.engine.execution import Execution, Recipe, Round
from c2st_jax.engine.host_jobs import Processes
from c2st_jax.engine.programs import MOST_LIVE_JOBS
from c2st_jax.engine.python_code import Guard
from c2st_jax.engine.reports import Results
from c2st_jax.engine.sources import ArrayCache, Cells
from c2st_jax.engine.stacking import holds_user_code
from c2st_jax.inference.run import has_floor, too_few_permutations, warn_of_failures
from c2st_jax.studies.grid import Setting, check_trials, job_groups, recipe_for
from c2st_jax.studies.stopping import Stopping, is_precise
from c2st_jax.studies.storage.archive import describe_study, fields_of_trials
from c2st_jax.studies.storage.checkpoint import Checkpoint, Trials
from c2st_jax.studies.storage.journal import Journal

if TYPE_CHECKING:
    from distributed import Client


@dataclasses.dataclass(frozen=True)
class Experiment:
    """What to run. A study keeps this, so that it can run some of its rows again on fresh trials."""

    settings: Sequence[Setting]  # There is one for each row of the table.
    table: pd.DataFrame
    problem_keys: tuple[str, ...]  # These columns of the table set the problem.
    keep: tuple[str, ...]
    execution: Execution
    encoded: bool = False  # If true, the problem holds our encoding of the user's data, which a release may change.
    guard: Guard | None = None  # Once the experiment has run, this watches the user's code in it.

    def select(self, rows: np.ndarray) -> "Experiment":
        table = self.table.iloc[rows].reset_index(drop=True)
        return dataclasses.replace(self, settings=[self.settings[i] for i in rows], table=table)

    def run(
        self,
        trials: int,
        alpha: float,
        rng: Seed,
        checkpoint: str | os.PathLike[str] | None,
        executor: DaskClient | None,
        precision: float | None = None,
    ) -> dict[str, Any]:
        """Run every setting, and return the fields of the `Study`. With a precision, `trials` is the most to run."""
        check_trials(len(self.settings), trials)
        if self.guard is not None:
            self.guard.check()
        client = None if executor is None else checked_client(executor)
        if client is not None and self.execution.workers is not None:
            raise ValueError("workers is for this machine, and a cluster uses all its threads. Leave workers out.")
        journal = None if checkpoint is None else Journal(as_path("checkpoint", checkpoint))
        seed = journal.runs[-1].plan["seed"] if rng is None and journal and journal.runs else as_seed(rng)
        nulls = np.array([is_null(setting.problem) for setting in self.settings], bool)
        store = None
        if journal is not None:
            study = describe_study(self.table, self.problem_keys, alpha, nulls, precision)
            store = Checkpoint(journal, study, self.problem_keys, self.encoded)
        results = Trials(len(self.settings), int(trials), None if precision is None else Stopping(precision, alpha))
        self._run_trials(results, seed, store, client)
        results.drop_unwanted()
        for label in self.table.method.unique():
            rows = np.flatnonzero(self.table.method == label).tolist()
            failed = np.isnan(results.pvalues[rows][results.finished[rows]])
            error = next((results.first_errors[row][1] for row in rows if row in results.first_errors), "")
            consequence = ", which are left out of its power"
            warn_of_failures(label, int(failed.sum()), failed.size, "trials", consequence, error)
        results.resamples[[not has_floor(setting.method, setting.shape) for setting in self.settings]] = 0
        warn_of_unreachable_level(self.table, results.resamples, alpha)
        if precision is not None:
            _warn_of_imprecision(results, alpha, precision)
        fields = {"settings": self.table, "alpha": alpha, "precision": precision, "seed": seed, "_nulls": nulls}
        return (
            fields | fields_of_trials(results) | {"_experiment": self._snapshot(), "_problem_keys": self.problem_keys}
        )

    def _run_trials(self, results: Trials, seed: int, checkpoint: Checkpoint | None, executor: "Client | None") -> None:
        """Fill in the trials that the checkpoint lacks, on this machine or on the cluster of a Dask client."""
        settings, keep, execution = self.settings, self.keep, self.execution
        machine = this_machine() if executor is None else machine_of(executor, bool(execution.progress))
        cpu = machine.is_cpu
        groups = job_groups(settings, cpu)
        first_trials = int(results.wanted()[0].sum())
        chunkings: dict[int, Chunking] = {}
        for group in groups:
            first = settings[group[0]]
            chunking = execution.chunking(first.method, first.shape, first_trials * len(group), machine)
            chunkings |= dict.fromkeys(group, chunking)
        with contextlib.ExitStack() as stack:
            if checkpoint is not None:
                stack.callback(checkpoint.close)
                chunkings = checkpoint.resume(settings, seed, keep, machine, chunkings, execution.chunk_size, results)
            unfinished = results.lacking().sum(1)
            jobs = [rows for rows in _split_by_chunking(groups, chunkings) if unfinished[rows].any()]
            recipes = [recipe_for([settings[i] for i in rows], seed, chunkings[rows[0]], keep, cpu) for rows in jobs]
            wanted = results.wanted()
            bar = stack.enter_context(execution.bar(int(wanted.sum()), int((wanted & results.finished).sum())))
            rounds = _rounds(jobs, recipes, results, bar)
            chunks = self._run_here(recipes, rounds) if executor is None else run_on_cluster(executor, recipes, rounds)
            for job, cells, finished in stack.enter_context(contextlib.closing(chunks)):
                rows = jobs[job][cells.settings]
                if checkpoint is not None:
                    checkpoint.save(rows, cells.trials, finished)
                results.add(rows, cells.trials, finished)
                bar.update(len(rows))

    def _run_here(self, recipes: list[Recipe], rounds: Iterable[Round]) -> Generator[tuple[int, Cells, Results]]:
        stocks: ArrayCache = {}
        with contextlib.closing(Processes(self.execution.workers)) as processes:
            jobs = [recipe.job(stocks, processes) for recipe in recipes]
            numbers = {job: number for number, job in enumerate(jobs)}
            for todos in rounds:
                for number, todo in todos.items():
                    jobs[number].todo = todo
                with contextlib.closing(self.execution.run([jobs[number] for number in todos])) as chunks:
                    for job, cells, results in chunks:
                        yield numbers[job], cells, results

    def _snapshot(self) -> "Experiment":
        """Return a copy with its own arrays and objects. What functions read cannot be copied, and so is watched."""
        copy = functools.partial(snapshot, copies={})
        settings = [dataclasses.replace(s, method=copy(s.method), problem=copy(s.problem)) for s in self.settings]
        nodes = (as_given(node) for setting in settings for node in (setting.method, setting.problem))
        return dataclasses.replace(self, settings=settings, guard=Guard(list(filter(holds_user_code, nodes))))


def _split_by_chunking(groups: list[list[int]], chunkings: dict[int, Chunking]) -> list[np.ndarray]:
    """Return the settings of each job. A checkpoint may hold the settings of one group at several chunkings."""
    return [
        np.array([i for i in group if chunkings[i] == chunking])
        for group in groups
        for chunking in dict.fromkeys(chunkings[i] for i in group)
    ]


def _rounds(jobs: list[np.ndarray], recipes: list[Recipe], results: Trials, bar: tqdm) -> Iterator[Round]:
    """Yield the cells to run, each time from the results so far. Without a rule for stopping there is one round."""
    for wave in _waves(recipes) if results.stopping else [range(len(jobs))]:
        while True:
            lacking = results.lacking()
            bar.total = bar.n + int(lacking.sum())
            todos = {number: lacking[jobs[number]].T for number in wave if lacking[jobs[number]].any()}
            if not todos:
                break
            yield todos


def _waves(recipes: list[Recipe]) -> Iterator[list[int]]:
    """Group the numbers of the jobs so that the programs of each group stay in memory through all its rounds."""
    by_kind = defaultdict(list)
    for number, recipe in enumerate(recipes):
        by_kind[recipe.kind].append(number)
    kinds = iter(by_kind.values())
    while wave := list(itertools.islice(kinds, MOST_LIVE_JOBS)):
        yield list(itertools.chain.from_iterable(wave))


def _warn_of_imprecision(results: Trials, alpha: float, precision: float) -> None:
    counted = (~np.isnan(results.pvalues)).sum(1)
    short = ~is_precise((results.pvalues <= alpha).sum(1), counted, precision)
    if short.any():
        has_failures = (counted < results.finished.sum(1))[short].all()
        advice = "Some of their trials failed." if has_failures else "Raise trials, or leave it out."
        warn(
            f"{short.sum():,} of {len(short):,} settings stopped at {results.pvalues.shape[1]:,} trials, before their "
            f"rates were known to within {precision:g}. {advice}"
        )


def warn_of_unreachable_level(settings: pd.DataFrame, resamples: np.ndarray, alpha: float) -> None:
    for label in settings.method.unique():
        counts = resamples[(settings.method == label).to_numpy()]
        if counts.any() and (message := too_few_permutations(label, int(counts[counts > 0].min()), alpha)):
            warn(message)
