"""Resumes a study from a folder: fills in the stored trials that are its own, and saves its chunks as they finish."""

import dataclasses
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence

import jax
import numpy as np

from c2st_jax.core.errors import warn
from c2st_jax.core.platform import local_devices, on_cpu
from c2st_jax.engine.devices import Chunking, Machine, versions
from c2st_jax.engine.jobs import Job
from c2st_jax.engine.reports import Results
from c2st_jax.engine.sources import ArrayCache, Cells
from c2st_jax.engine.store import source_name
from c2st_jax.studies.grid import Setting, job_groups, recipe_for, reported_details
from c2st_jax.studies.stopping import Stopping
from c2st_jax.studies.storage.encoding import Json
from c2st_jax.studies.storage.identity import Identifier
from c2st_jax.studies.storage.journal import CheckpointPlan, Chunk, Journal, PlannedRow
from c2st_jax.studies.storage.matching import Matcher, OtherStudy, Replay, RowMatch, StoredRow


class Trials:
    """The results of a study, in (settings, trials) arrays that fill up as chunks finish or are read back.

    With a rule for `stopping`, `trials` is the most that a setting may have.
    """

    def __init__(self, settings: int, trials: int, stopping: Stopping | None = None) -> None:
        self.stopping = stopping
        self._needed = np.full(settings, 0 if stopping else trials)
        self.statistics = np.full((settings, trials), np.nan)
        self.pvalues = np.full((settings, trials), np.nan)
        self.finished = np.zeros((settings, trials), bool)
        self.resamples = np.zeros(settings, np.int64)
        self.compile_seconds = np.zeros(settings)
        self.first_errors: dict[int, tuple[int, str]] = {}
        self.details: list[dict[str, np.ndarray]] = [{} for _ in range(settings)]
        self._seconds = np.zeros(settings)
        self._timed_trials = np.zeros(settings)

    @property
    def seconds_per_trial(self) -> np.ndarray:
        """It is NaN for a setting with no timed trial."""
        return self._seconds / np.where(self._timed_trials > 0, self._timed_trials, np.nan)

    def wanted(self) -> np.ndarray:
        """Return a mask of the trials that the study is sure to need, given those that have finished."""
        if self.stopping:
            self._needed = self.stopping.needed(self.pvalues, self.finished, self._needed)
        return np.arange(self.finished.shape[1]) < self._needed[:, None]

    def lacking(self) -> np.ndarray:
        """Return a mask of the trials to run next. The study is complete when there are none."""
        return self.wanted() & ~self.finished

    def drop_unwanted(self) -> None:
        """Forget any stored trials past a setting's stop, and the columns that no setting reached."""
        if self.stopping:
            wanted = self.wanted()[:, : self._needed.max()]
            width = wanted.shape[1]
            self.finished = self.finished[:, :width] & wanted
            self.pvalues = np.where(wanted, self.pvalues[:, :width], np.nan)
            self.statistics = np.where(wanted, self.statistics[:, :width], np.nan)
            for needed, kept in zip(self._needed, self.details, strict=True):
                kept |= {name: values[:needed].copy() for name, values in kept.items()}

    def add(self, settings: np.ndarray, trials: np.ndarray, results: Results) -> None:
        self.statistics[settings, trials] = results.statistic
        self.pvalues[settings, trials] = results.pvalue
        self.finished[settings, trials] = True
        np.maximum.at(self.resamples, settings, results.resamples)
        if results.seconds is not None and results.compile_seconds is not None:
            np.add.at(self._seconds, settings, np.nan_to_num(results.seconds))
            np.add.at(self._timed_trials, settings, ~np.isnan(results.seconds))
            np.add.at(self.compile_seconds, settings, results.compile_seconds)
        if error := results.first_error():
            place, text = error
            setting, raised = int(settings[place]), (int(trials[place]), text)
            self.first_errors[setting] = min(self.first_errors.get(setting, raised), raised)
        for name, values in results.details.items():
            for setting, trial, value in zip(settings, trials, values, strict=True):
                kept = self.details[setting]
                if name not in kept:
                    kept[name] = np.zeros((self.pvalues.shape[1], *value.shape), value.dtype)
                kept[name][trial] = value


@dataclasses.dataclass
class Checkpoint:
    """One call's use of a folder. `encoded` says that the problem's data are our encoding of the user's."""

    journal: Journal
    study: Json  # This is stored for whoever loads the folder.
    problem_keys: Collection[str]  # These keys of the sweep set the problem.
    encoded: bool

    def resume(
        self,
        settings: Sequence[Setting],
        seed: int,
        keep: tuple[str, ...],
        machine: Machine,
        chunkings: dict[int, Chunking],
        chunk_size: int | None,
        results: Trials,
    ) -> dict[int, Chunking]:
        """Fill `results` with what is stored, start this run's log, and return the chunkings to go on with."""
        identifier = Identifier()
        identities = identifier.identify(settings, seed, self.problem_keys)
        traced_with = versions() | {"x64": jax.config.values["jax_enable_x64"], "build": source_name()}
        matcher = Matcher(seed, traced_with, identifier.defaults, _replayer(settings, seed))
        try:
            matches = matcher.match(identities, self.journal, self.encoded)
        except OtherStudy as other:
            raise ValueError(
                f"The checkpoint {self.journal.folder} holds {other}. Nothing was changed. Undo the difference to "
                "resume it, or give this study another folder."
            ) from None
        self._warn_of_code(settings, matches)

        groups = job_groups(settings, machine.is_cpu)
        chunkings = _stored_chunkings(groups, matches, machine.platform, chunkings)
        kept: dict[int, list[str]] = {}
        for group in groups:
            first = settings[group[0]]
            names = reported_details(first.method, first.shape).intersection(keep) if keep else ()
            kept |= dict.fromkeys(group, sorted(names))
        rows = []
        for i, identity in enumerate(identities):
            accepts = sorted({identity.id, *(old.identity.id for old in matches[i].reusable)})
            rows.append(PlannedRow(identity, accepts, kept[i], chunkings[i]))
        restore(self.journal, rows, results)
        rows = self._fall_back(rows, matches, results)

        trials, ran_with = results.finished.shape[1], machine.versions | {"platform": machine.platform}
        plan = CheckpointPlan(
            seed=seed, trials=trials, study=self.study, ran_with=ran_with, traced_with=traced_with, rows=rows
        )
        unfinished = bool(results.lacking().any())
        self._warn_of_changes(plan, matches, chunk_size, unfinished)
        if unfinished or plan != self.journal.runs[-1].plan:
            self.journal.begin(plan)
        return chunkings

    def save(self, settings: np.ndarray, trials: np.ndarray, results: Results) -> None:
        self.journal.append(Chunk(settings, trials, results))

    def close(self) -> None:
        self.journal.close()

    def _fall_back(self, rows: list[PlannedRow], matches: list[RowMatch], results: Trials) -> list[PlannedRow]:
        """Answer the whole call from trials of other revisions if they can, and return the rows that then apply.

        Each unfinished row tries its revisions in turn, latest first, and takes the trials of just one.
        """
        lacking = np.flatnonzero(results.lacking().any(1))
        revised = [i for i in lacking if matches[i].was_revised]
        if not revised:
            return rows
        substitutes = list(rows)
        for attempt in range(max(len(matches[i].other_revisions) for i in revised)):
            for i in lacking:
                if attempt < len(matches[i].other_revisions):
                    substitutes[i] = _in_revision_of(rows[i], matches[i].other_revisions[attempt])
            answer = Trials(*results.finished.shape, results.stopping)
            restore(self.journal, substitutes, answer)
            lacking = np.flatnonzero(answer.lacking().any(1))
            if not len(lacking):
                vars(results).update(vars(answer))
                return substitutes
        labels = ", ".join(dict.fromkeys(repr(rows[i].identity.method.label) for i in revised))
        warn(
            f"The checkpoint {self.journal.folder} has trials of {labels} from a release that computed them "
            f"differently, and they do not answer this whole call. So {len(revised)} of its {len(rows)} settings do "
            "not use them, and run again. The old trials stay in the folder."
        )
        return rows

    def _warn_of_code(self, settings: Sequence[Setting], matches: list[RowMatch]) -> None:
        folder = self.journal.folder
        for label in sorted({settings[i].label for i, match in enumerate(matches) if match.is_unrepeatable}):
            warn(
                f"{label!r} gives other results at each call, so nothing can show that it is the code behind the "
                f"trials in {folder}. They are kept. Let it take all its randomness from an argument named rng."
            )
        for label in sorted({settings[i].label for i, match in enumerate(matches) if match.was_edited}):
            warn(
                f"The code behind {label!r}, or a value that it reads, is not what it was for the trials in "
                f"{folder}. They stay in the folder, but are not used, and run again."
            )

    def _warn_of_changes(
        self, plan: CheckpointPlan, matches: list[RowMatch], chunk_size: int | None, unfinished: bool
    ) -> None:
        folder, now = self.journal.folder, plan["ran_with"]
        if unfinished and self.journal.damaged:
            names = ", ".join(sorted(self.journal.damaged))
            warn(f"The checkpoint {folder} has damaged files ({names}). Any trials lost with them are run again.")
        earlier = [old.plan["ran_with"] for match in matches for old in match.reusable if old.plan["ran_with"] != now]
        if earlier:
            changes = [f"{key} {was} (now {now.get(key)})" for key, was in earlier[0].items() if was != now.get(key)]
            warn(
                f"The checkpoint {folder} has trials from {', '.join(changes)}. They are kept, and a fresh run may "
                "not give exactly their p-values."
            )
        other_sizes = {row.chunking.size for row in plan["rows"]} - {chunk_size}
        if unfinished and chunk_size is not None and other_sizes:
            warn(
                f"The checkpoint {folder} was begun with chunks of {min(other_sizes)} trials, and goes on with them "
                f"in place of {chunk_size}, because rounding depends on the chunk."
            )


def restore(journal: Journal, rows: Sequence[PlannedRow], results: Trials) -> None:
    """Add every stored trial that one of the rows accepts, and that has the details which the row keeps."""
    accepted_by = defaultdict(list)
    for index, row in enumerate(rows):
        for stored_id in row.accepts:
            accepted_by[stored_id].append(index)
    for run in journal.runs:
        stored = run.plan["rows"]
        takers = [[i for i in accepted_by[old.identity.id] if set(rows[i].keep) <= set(old.keep)] for old in stored]
        if not any(takers):
            continue
        # One stored row serves several when a study has the same setting under two labels. Each layer maps the stored
        # rows to one of their takers, or to -1.
        layers = np.array(list(itertools.zip_longest(*takers, fillvalue=-1)))
        for chunk in journal.chunks(run):
            for targets in layers[:, chunk.rows]:
                taken = np.flatnonzero((targets >= 0) & (chunk.trials < results.finished.shape[1]))
                if len(taken):
                    keep = rows[targets[taken[0]]].keep
                    details = {name: values for name, values in chunk.results.details.items() if name in keep}
                    part = jax.tree.map(operator.itemgetter(taken), chunk.results._replace(details=details))
                    results.add(targets[taken], chunk.trials[taken], part)


def _in_revision_of(row: PlannedRow, stored: list[StoredRow]) -> PlannedRow:
    """Return the row as it would be in the revision of some stored rows, so that it accepts only their trials."""
    old = stored[-1]
    problem = row.identity.problem._replace(description=old.identity.problem.description)
    method = row.identity.method._replace(description=old.identity.method.description)
    identity = row.identity._replace(id=old.identity.id, problem=problem, method=method)
    return PlannedRow(identity, sorted({old.identity.id for old in stored}), row.keep, old.chunking)


def _stored_chunkings(
    groups: list[list[int]], matches: list[RowMatch], platform: str, chunkings: dict[int, Chunking]
) -> dict[int, Chunking]:
    """A row keeps the chunking that it began with on this platform, and a new row takes that of its group."""
    stored: dict[int, Chunking] = {}
    for i, match in enumerate(matches):
        for old in match.reusable:
            if old.plan["ran_with"]["platform"] == platform:
                stored.setdefault(i, old.chunking)
    chosen: dict[int, Chunking] = {}
    for group in groups:
        usual = next((stored[i] for i in group if i in stored), chunkings[group[0]])
        chosen |= {i: stored.get(i, usual) for i in group}
    return chosen


def _replayer(settings: Sequence[Setting], seed: int) -> Replay:
    """Trials are replayed on this machine, which need not be the kind that the study runs on."""
    groups = job_groups(settings, on_cpu())
    positions = {i: (number, place) for number, group in enumerate(groups) for place, i in enumerate(group)}
    stocks: ArrayCache = {}

    @functools.cache
    def job(number: int, chunking: Chunking) -> Job:
        return recipe_for([settings[i] for i in groups[number]], seed, chunking, (), on_cpu()).job(stocks)

    def replay(index: int, trials: np.ndarray, chunking: Chunking) -> Results:
        number, place = positions[index]
        return job(number, chunking).run(Cells(np.full(len(trials), place), trials), local_devices()[0])

    return replay
