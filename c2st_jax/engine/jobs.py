"""A job is the rows that share one compilation. Its chunks are independent tasks."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from c2st_jax.core import Outcome, Shape, hook
from c2st_jax.core.seeds import trial_keys
from c2st_jax.core.units import Units
from c2st_jax.engine import lanes, stacking
from c2st_jax.engine.programs import Program, method_function
from c2st_jax.engine.resources import Chunking
from c2st_jax.engine.sources import Rows, Source, Stock, padded, problem_source
from c2st_jax.studies.grid import Setting


class Results(NamedTuple):
    """The outcomes of some rows, on the host and in the user's units. A failed row holds NaN."""

    statistic: np.ndarray
    pvalue: np.ndarray
    log_pvalue: np.ndarray
    resamples: np.ndarray
    details: dict[str, Any]
    units: Sequence[Units] | None = None


@dataclasses.dataclass(eq=False)
class Job:
    """`methods` has one entry a setting, all of one structure. `todo[trial, setting]` marks the rows to run."""

    methods: Sequence[Any]
    source: Source
    shape: Shape
    seed: int
    todo: np.ndarray
    chunking: Chunking
    keep: tuple[str, ...] | None = ()
    first_lanes: np.ndarray | None = None

    def __post_init__(self) -> None:
        self._structure = stacking.flatten(self.methods[0])[1]
        self._leaves = stacking.stack(self.methods)
        self._programs: dict[Any, Program] = {}

    def chunks(self) -> Iterator[Rows]:
        return lanes.chunks(self.todo, self.first_lanes, self.chunking)

    def _program(self, chunking: Chunking, device: Any) -> Program:
        if (chunking, device) not in self._programs:
            (size, width), (n, m, d, group) = chunking, self.shape
            arguments = (
                [jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype) for leaf in self._leaves],
                jax.ShapeDtypeStruct((size, 2), np.uint32),
                *(jax.ShapeDtypeStruct((size, rows, d), np.float32) for rows in (n, m)),
                jax.ShapeDtypeStruct((), np.int32),
            )
            # The problem is no part of the key, so every problem of one shape shares the program.
            recipe = self._structure, width, group, self.keep
            key = None if stacking.holds_user_code(self.methods[0]) else recipe
            program = Program(method_function(*recipe), arguments, device, key, alone=self.keep is None)
            self._programs.setdefault((chunking, device), program)
        return self._programs[chunking, device]

    def compile(self, device: Any) -> None:
        self._program(self.chunking, device).compile()
        self.source.compile(self.chunking.size, device)

    def run(self, rows: Rows, device: Any) -> Results:
        """The results of any number of rows, in their order."""
        chunking = self.chunking
        chunk_of = lanes.places(rows, self.first_lanes, chunking.width) // chunking.size
        if chunk_of.any():
            parts = join([self.run(part, device) for part in lanes.split(rows, self.first_lanes, chunking)])
            back = np.argsort(np.argsort(chunk_of, kind="stable"))
            return jax.tree.map(lambda a: a[back], parts)
        try:
            return self._run(rows, chunking, device)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) or chunking.size == 1:
                raise
        half = min(self.chunking.size, chunking.size // 2)
        self.chunking = Chunking(half, half if chunking.width >= half else 1)
        return self.run(rows, device)

    def _run(self, rows: Rows, chunking: Chunking, device: Any) -> Results:
        count, size = len(rows.trials), chunking.size
        problem_keys, method_keys = trial_keys(self.seed, rows.trials)
        x, y, units = self.source.draw(rows, problem_keys, size, device)
        methods = [self.methods[setting] for setting in rows.settings]
        if units is not None and self._leaves and hook(methods[0], "in_units"):
            leaves = stacking.stack([method.in_units(unit) for method, unit in zip(methods, units, strict=True)])
            leaves = [new.reshape(count, *old.shape[1:]) for new, old in zip(leaves, self._leaves, strict=True)]
        else:
            leaves = [leaf[rows.settings] for leaf in self._leaves]
        arguments = [padded(leaf, size) for leaf in leaves], padded(method_keys, size), x, y
        places = lanes.places(rows, self.first_lanes, chunking.width)
        if (places != np.arange(count)).any():
            occupants = np.zeros(size, np.int64)
            occupants[places] = np.arange(count)
            arguments = jax.tree.map(lambda a: np.asarray(a)[occupants], arguments)
        outcome = self._program(chunking, device)(*arguments, np.int32(places.max() + 1))
        outcome = jax.tree.map(lambda a: np.asarray(a)[places], outcome)
        details = outcome.details
        if units is not None and details and hook(methods[0], "restore"):
            each = (jax.tree.map(lambda a, i=i: a[i], outcome.details) for i in range(count))
            restored = [method.restore(*row) for method, *row in zip(methods, each, units, strict=True)]
            details = jax.tree.map(lambda *rows: np.stack(rows), *restored)
        return _in_float64(outcome)._replace(details=details, units=units)


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """What a study's job is made from. Unlike a job, it holds nothing that is tied to a process or a device."""

    methods: Sequence[Any]
    problems: Sequence[Any]
    shape: Shape
    seed: int
    chunking: Chunking
    keep: tuple[str, ...]
    first_lanes: np.ndarray | None

    def job(self, stocks: dict[Any, Stock], todo: np.ndarray | None = None) -> Job:
        source = problem_source(self.problems, self.shape, stacking.invariance(self.methods[0]), stocks)
        todo = np.zeros((0, len(self.methods)), bool) if todo is None else todo
        return Job(self.methods, source, self.shape, self.seed, todo, self.chunking, self.keep, self.first_lanes)


def recipe_for(
    settings: Sequence[Setting], seed: int, chunking: Chunking, keep: tuple[str, ...], platform: str
) -> Recipe:
    methods, problems = [s.method for s in settings], [s.problem for s in settings]
    # An accelerator's chunk is often wider than a setting has trials, so fixed lanes would leave much of it idle.
    first_lanes = np.array(list(map(lanes.first_lane, methods, problems))) if platform == "cpu" else None
    return Recipe(methods, problems, settings[0].shape, seed, chunking, keep, first_lanes)


def _in_float64(outcome: Outcome) -> Results:
    ok = outcome.ok & ~np.isnan(outcome.statistic)
    log_pvalue = np.where(ok, np.minimum(outcome.log_pvalue, 0).astype(np.float64), np.nan)
    pvalue, resamples = np.exp(log_pvalue), np.asarray(outcome.resamples)
    counted, steps = resamples > 0, resamples + 1.0
    pvalue = np.where(counted, np.rint(pvalue * steps) / steps, pvalue)
    np.log(pvalue, out=log_pvalue, where=counted)
    return Results(np.where(np.isnan(pvalue), np.nan, np.float64(outcome.statistic)), pvalue, log_pvalue, resamples, {})


def join(parts: Sequence[Results]) -> Results:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *(part._replace(units=None) for part in parts))
