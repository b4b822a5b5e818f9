"""A study's job, in a form that can travel."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from c2st_jax.core import AbstractMethod, AbstractProblem, Shape
from c2st_jax.core.host_method import HostMethod
from c2st_jax.engine import lanes, stacking
from c2st_jax.engine.host_jobs import HostJob
from c2st_jax.engine.jobs import Job
from c2st_jax.engine.processes import Processes
from c2st_jax.engine.reports import Outcomes
from c2st_jax.engine.resources import Chunking
from c2st_jax.engine.sources import Stocks, exact_source, problem_source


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
        fixed = self.cpu and not isinstance(self.methods[0], HostMethod)
        return np.array(list(map(lanes.first_lane, self.methods, self.problems))) if fixed else None

    def job(self, stocks: Stocks, todo: np.ndarray | None = None, processes: Processes | None = None) -> Job:
        todo = np.zeros((0, len(self.methods)), bool) if todo is None else todo
        rest = self.seed, todo, self.chunking, Outcomes(self.keep), self.cpu, self.first_lanes
        if isinstance(self.methods[0], HostMethod):
            source = exact_source(self.problems, self.shapes, self.cpu, stocks)
            return HostJob(self.methods, self.shapes, source, *rest, timed=True, processes=processes)
        source = problem_source(self.problems, self.shapes, self.cpu, stacking.invariance(self.methods[0]), stocks)
        return Job(self.methods, self.shapes, source, *rest, timed=True)
