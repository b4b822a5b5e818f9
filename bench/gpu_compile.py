"""Compiles the real chunk programs for a GPU that need not be present, and reports the compiler's counts.

--target is XLA's description of a card, a GpuTargetConfigProto as text. With it, this needs JAX's CUDA plugin and a
CUDA toolkit, but no device. Without it, the GPU at hand is used.
"""

import dataclasses
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

import c2st_jax as cj
from bench.runner import Row, Run, Script
from bench.support.timing import timed
from bench.support.work import DESIGNS, UNIVARIATE, gap_of_medians, small_cnn
from c2st_jax.apps.causal.cgan import ConditionalGAN
from c2st_jax.apps.causal.location_scale import LocationScale
from c2st_jax.apps.drift.total_variation import Scorers
from c2st_jax.apps.figure1 import figure1_experiment, paper_points
from c2st_jax.apps.sbibm import SbibmFold
from c2st_jax.core.limits import core_count
from c2st_jax.core.method import Task
from c2st_jax.core.platform import tracing_for
from c2st_jax.core.sizes import ceil_div, train_rows
from c2st_jax.engine.devices import Machine, choose_chunking, trial_memory
from c2st_jax.engine.execution import Execution
from c2st_jax.engine.jobs import Job
from c2st_jax.engine.plans import Plan
from c2st_jax.engine.reports import Outcomes, Report
from c2st_jax.methods.independence.base import Independence
from c2st_jax.studies.grid import expand, job_groups

script = Script(__file__, __doc__)

MACHINE = Machine("gpu", 0.75 * 80e9, {})
# Each has the rows of a sample and the features. The evidence shows the first.
SHAPES = (2000, 2), (500, 100), (30_000, 10)
# These are other methods with one field changed. They are checked, but the evidence leaves them out.
VARIANTS = "c2st_score", "me_grid", "scf_grid"
# These instructions launch no kernel.
FREE_INSTRUCTIONS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
# On an accelerator a network trains in runs of this many steps.
TRAINING_RUN = 50


class Trials(NamedTuple):
    """So many trials of a task, on samples of one shape."""

    task: Task
    shape: cj.Shape
    count: int
    report: Report = Outcomes()
    machine: Machine = MACHINE


@script.part("gpu-compile")
def programs(run: Run, methods: tuple[str, ...] = cj.methods.NAMES, target: Path | None = None) -> None:
    """Compile each method at three shapes, and fail if one of our memory estimates is below the compiler's figure."""
    cases = [(name, n, d) for name in methods for n, d in SHAPES if not (name in UNIVARIATE and d == 100)]
    limits = {name: getattr(cj.methods.by_name(name), "max_rows", None) or np.inf for name in methods}
    cases = [(name, n, d) for name, n, d in cases if 2 * n <= limits[name]]
    shapes = [cj.Shape(n, n, 1 if name in UNIVARIATE else d) for name, n, d in cases]
    rows = measure_all(
        [Trials(cj.methods.by_name(name), shape, 1000) for (name, *_), shape in zip(cases, shapes, strict=True)], target
    )
    rows = [{"Method": name, **row} for (name, *_), row in zip(cases, rows, strict=True)]
    run.table("gpu-compile-shapes", rows)
    shown = [row for (name, n, d), row in zip(cases, rows, strict=True) if (n, d) == SHAPES[0] and name not in VARIANTS]
    run.table("gpu-compile", [{"Method": f"`{row['Method']}`", **published(row)} for row in shown])
    for row in rows:
        run.check(row["MB a trial"] <= row["Our estimate"], f"The estimate for {row['Method']} is too low.")


@script.part("gpu-compile-others")
def others(run: Run, target: Path | None = None) -> None:
    """Do the same for the other designs, a user's code, a sweep of whole numbers, and the applications."""
    of_designs = [
        (f"`{name}`, {design}", problem, cj.methods.by_name(name))
        for design, problem in DESIGNS.items()
        for name in ("auto", "c2st_nn", "energy", "hotelling")
    ]
    cases = [
        *((title, problem, method, 2000) for title, problem, method in of_designs),
        ("`hotelling`, strata, 30,000 rows a side", DESIGNS["strata"], cj.methods.Hotelling(), 30_000),
        ("`PermutationTest` of medians", cj.problems.GaussianNull(2), cj.methods.PermutationTest(gap_of_medians), 200),
        ("A CNN with early stopping", cj.problems.GaussianNull(16), small_cnn(), 200),
        (
            "`c2st_nn`, 50 units, 70% to train, d = 7",
            cj.problems.GaussianNull(7),
            cj.methods.NeuralC2ST(50, train_fraction=0.7),
            2000,
        ),
    ]
    trials = [
        Trials(s.method, s.shape, 1000)
        for _, problem, method, n in cases
        for s in expand(problem, {"": method}, [(n, n)], {})
    ]
    applications = {
        "`sbibm_c2st`": Trials(SbibmFold(0, 5), cj.Shape(10_000, 10_000, 2), 5, Report()),
        # A lone trial runs inside a conditional, whose launches are not counted.
        "`total_variation`": Trials(Scorers(), cj.Shape(2000, 2000, 10), 8, Outcomes(None)),
        "`cause_effect`": Trials(LocationScale(), cj.Shape(1000, 0, 2), 100, Report()),
        "`cause_effect` with GANs": Trials(ConditionalGAN(), cj.Shape(1000, 0, 2), 200, Report()),
    }
    rows = measure_all([*trials, *applications.values()], target)
    titles = [*(title for title, *_ in cases), *applications]
    run.table(
        "gpu-compile-others", [{"Work": title, **published(row)} for title, row in zip(titles, rows, strict=True)]
    )
    for title, row in zip(titles, rows, strict=True):
        run.check(row["MB a trial"] <= row["Our estimate"], f"The estimate for {title} is too low.")


@script.part()
def cards(run: Run, methods: tuple[str, ...] = cj.methods.NAMES, target: Path | None = None) -> None:
    """Time the compiler at the widths of chunk that cards of 12 to 80 GB give, since one may be far slower."""
    rows: list[Row] = []
    for name in methods:
        method, shape = cj.methods.by_name(name), cj.Shape(300, 200, 1 if name in UNIVARIATE else 2)
        machines = {size: MACHINE._replace(memory=0.75e9 * size) for size in (12, 24, 48, 80)}
        found = measure_all([Trials(method, shape, 1000, machine=machine) for machine in machines.values()], target)
        rows.append(
            {"Method": name} | {f"{gb} GB, s": row["Compile, s"] for gb, row in zip(machines, found, strict=True)}
        )
    run.table("gpu-compile-cards", rows)


@script.part()
def figure1(run: Run, target: Path | None = None) -> None:
    """Count the kernel launches of the paper's Figure 1."""
    settings = figure1_experiment(paper_points(), Execution()).settings
    groups = [[settings[i] for i in group] for group in job_groups(settings, cpu=False)]
    largest = [max(group, key=lambda setting: setting.shape.n) for group in groups]
    rows = measure_all(
        [Trials(s.method, s.shape, 100 * len(group)) for s, group in zip(largest, groups, strict=True)], target
    )
    run.table(
        "gpu-figure1-launches", [{"Launches": f"{sum(row['Launches a chunk'] * row['Chunks'] for row in rows):,}"}]
    )


def published(row: Row) -> Row:
    counts = {"Trials a chunk": row["Width"], "Launches a chunk": f"{row['Launches a chunk']:,}"}
    return counts | {name: megabytes(row[name]) for name in ("MB a trial", "Our estimate")}


def megabytes(value: float) -> str:
    return f"{value:.1f}" if value < 10 else f"{value:.0f}"


def measure_all(jobs: list[Trials], target: Path | None) -> list[Row]:
    if target is None:
        device = jax.devices("gpu")[0]
    else:
        described = {"platform": "cuda", "target_config": target.read_text(), "topology": "1x1x1"}
        device = topologies.get_topology_desc(**described).devices[0]
    with ThreadPoolExecutor(core_count()) as pool:
        return list(pool.map(lambda job: measure(job, device), jobs))


def launches(text: str, training_turns: int) -> int:
    """Count the kernels that a chunk launches, with no conditional branch taken, from its program's HLO text.

    A loop of unknown length counts once, but that around the fixed runs of training steps counts `training_turns`.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def turns(loop: str, body: str) -> int:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop):
            return int(known[1])
        trains = f'"known_trip_count":{{"n":"{TRAINING_RUN}"' in bodies[body]
        return training_turns if trains else 1

    def count(computation: str) -> int:
        total = 0
        for line in bodies[computation].splitlines():
            instruction = re.search(r" ([a-z-]+)\((?:%|/\*|\))", line)
            if instruction is None or instruction[1] in FREE_INSTRUCTIONS:
                continue
            if instruction[1] == "while":
                body = re.findall(r"body=(%[\w.-]+)", line)[0]
                total += count(body) * turns(line, body)
            elif instruction[1] == "call":
                total += count(re.findall(r"to_apply=(%[\w.-]+)", line)[0])
            else:
                total += 1
        return total

    return count(re.findall(r"^ENTRY (%[\w.-]+)", text, re.M)[0])


def _training_turns(task: Task, shape: cj.Shape) -> int:
    """Return the runs of training steps, to which a chunk loops."""
    if isinstance(task, Independence):
        task, shape = task.method, cj.Shape(shape.n, shape.n, shape.d)
    if not isinstance(task, cj.methods.NeuralC2ST):
        return ceil_div(getattr(task, "steps", 1), TRAINING_RUN)
    rows = train_rows(shape.n + shape.m, task.train_fraction)
    return ceil_div(task.epochs * ceil_div(rows, int(task._batch_rows(rows))), TRAINING_RUN)


def measure(trials: Trials, device: jax.Device) -> Row:
    task, shape, count, report, machine = trials
    with tracing_for("gpu"):
        chunking = choose_chunking(task, shape, count, machine, None)
        job = Job([task], [shape], None, 0, np.zeros((0, 1), bool), chunking, report, cpu=False)
        seconds, stages = timed(lambda: [program.compile() for program in job.programs(chunking, device)])
    memories = [stage.memory_analysis() for stage in stages]
    launched = sum(launches(stage.as_text(), _training_turns(task, shape)) for stage in stages)
    # Each stage's input lives beside the batch.
    inputs = [memory.argument_size_in_bytes for memory in memories]
    peak = max(memory.temp_size_in_bytes + memory.output_size_in_bytes for memory in memories) + sum(inputs)
    plan = Plan(shape, cpu=False)
    return {
        "Capacity": shape.capacity(cpu=False),
        "d": shape.d,
        "Width": chunking.width,
        "Compile, s": seconds,
        "Launches a chunk": launched,
        "Launches a trial": launched / chunking.width,
        "MB a trial": peak / chunking.width / 1e6,
        "Our estimate": trial_memory(plan.largest(task), dataclasses.replace(shape, d=plan.features(task)), cpu=False)
        / 1e6,
        "Chunks": ceil_div(count, chunking.size),
    }


if __name__ == "__main__":
    sys.exit(script.main())
