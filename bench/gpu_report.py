"""Checks and times the library on JAX's default device. It needs no network, and only the library's own packages."""

import functools
import itertools
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from scipy import stats

import c2st_jax as cj
from bench.runner import Row, Run, Script
from bench.support.timing import in_turns, run_in_new_process, seconds_of, timed
from bench.support.work import (
    DESIGNS,
    DIMENSIONS,
    NETWORK_SETTINGS,
    UNIVARIATE,
    WORK,
    Work,
    figure1_command,
    gap_of_medians,
    small_cnn,
    sweep_times,
)
from c2st_jax.apps.figure1 import run_figure1

script = Script(__file__, __doc__)

# A correct library fails the whole report once in 1,000 runs. Each row has three random checks.
RISK = 1e-3 / (3 * (len(cj.methods.NAMES) * (1 + len(DESIGNS)) + 2))
LEVEL_STUDIES = 4
# These neither train nor use the permutations in their statistic, so every device must give the same one.
UNTRAINED = (*UNIVARIATE, "hotelling")
# A single call runs in three ways, and each must find a blatant shift. Only a started backend holds a GPU's memory.
SINGLE_CALLS = """
import json, sys, numpy as np, c2st_jax as cj
x, y = np.random.default_rng(0).normal([[[0]], [[2]]], size=(2, 400_000, 2))
found = {"On NumPy": bool(cj.two_sample_test(x[:200], y[:200]).explain(progress=False).features.changed.all())}
found["With no backend"] = not sys.modules["jax._src.xla_bridge"]._backends
found["Training"] = all(cj.two_sample_test(x[:200], y[:200], name).pvalue < 0.01 for name in ("c2st_nn", "me"))
found["Compiled"] = cj.two_sample_test(x, y, "hotelling").pvalue < 0.01
print(json.dumps(found))
"""


class Scale(NamedTuple):
    figure_trials: int
    level_trials: int
    compared_trials: int
    n: int
    m: int
    sweep_trials: int
    most_pairs: int
    of_designs: tuple[str, ...]  # These methods are checked under the other designs.
    is_whole: bool  # If false, the slowest checks are left out.


ACCELERATOR_SCALE = Scale(
    100,
    4000,
    200,
    300,
    200,
    3200,
    2048,
    ("auto", "c2st_nn", "c2st_knn", "c2st_trees", "mmd_quadratic", "energy", "hotelling"),
    True,
)
CPU_SCALE = Scale(2, 200, 32, 60, 40, 100, 16, ("hotelling",), False)


def scale_of_device(whole: bool) -> Scale:
    """On a CPU the slowest checks are left out, unless the whole is asked for."""
    scale = CPU_SCALE if jax.default_backend() == "cpu" else ACCELERATOR_SCALE
    return scale._replace(of_designs=ACCELERATOR_SCALE.of_designs, is_whole=True) if whole else scale


@script.part()
def methods(run: Run, whole: bool = False) -> None:
    """Check each method on two independent samples."""
    scale = scale_of_device(whole)
    names = [name for name in cj.methods.NAMES if scale.is_whole or name not in cj.methods.MODERN]
    rows = checks([name for name in names if name not in UNIVARIATE], cj.problems.MeanShift(2, 0.25), scale)
    rows += checks([name for name in names if name in UNIVARIATE], cj.problems.MeanShift(1, 0.25), scale)
    report_checks(run, "gpu-methods", rows)


@script.part()
def designs(run: Run, whole: bool = False) -> None:
    """Check the other designs, and two tests that hold a user's code."""
    scale = scale_of_device(whole)
    rows: list[Row] = []
    for design, problem in DESIGNS.items():
        rows += checks({f"{name}, {design}": name for name in scale.of_designs}, problem, scale)
    if scale.is_whole:
        own = {"PermutationTest": cj.methods.PermutationTest(gap_of_medians), "A CNN": small_cnn(statistic="score")}
        rows += checks(own, cj.problems.MeanShift(16, 0.8), scale)
    report_checks(run, "gpu-designs", rows)


@script.part()
def calls(run: Run, whole: bool = False) -> None:
    """Check single calls, each application, and sweeps whose settings share programs, on blatant cases."""
    single = run_in_new_process(SINGLE_CALLS, os.environ["C2ST_CACHE"])
    run.table("single-calls", [single])
    run.check(all(single.values()), f"Single calls went wrong: {single}.")
    if scale_of_device(whole).is_whole:
        run.table("applications", applications(run))
        run.table("sweeps-of-whole-numbers", whole_number_sweeps(run))


@script.part()
def times(run: Run) -> None:
    """Time a study of each method, the rows of the speed table, a sweep, and Figure 1."""
    scale = scale_of_device(whole=False)
    run.table("gpu-studies", study_times(scale))
    run.table("gpu-speed", speeds(scale.most_pairs))
    run.table("gpu-sweep", sweep_times(scale.sweep_trials))
    with tempfile.TemporaryDirectory() as store:
        os.environ["C2ST_CACHE"] = store
        run.table("gpu-figure1", figure1_times(scale.figure_trials, store))


def report_checks(run: Run, table: str, rows: list[Row]) -> None:
    run.table(table, rows)
    failed = [str(row["Method"]) for row in rows if not row["Passes"]]
    run.check(not failed, f"These methods did not pass: {'; '.join(failed)}.")


def figure1_times(trials: int, store: str) -> list[Row]:
    rows: list[Row] = [
        {"Figure 1": f"Whole process, {state} store", "s": seconds_of(figure1_command, trials, store)}
        for state in ("empty", "filled")
    ]
    run_figure1(trials, 0, progress=False)
    return [*rows, {"Figure 1": "Again in one process", "s": seconds_of(run_figure1, trials, 0, progress=False)}]


def checks(methods: Sequence[str] | Mapping[str, object], problem: cj.AbstractProblem, scale: Scale) -> list[Row]:
    """Check each method's level, and its results against the CPU's on the same draws."""
    m = scale.m if problem.drawn_as(scale.n, scale.n).exchangeable else None

    def study(problem: cj.AbstractProblem, trials: int, seed: int = 0) -> cj.Study:
        return cj.power(problem, methods, n=scale.n, m=m, trials=trials, rng=seed, progress=False)

    # One study of all the null trials would have wider chunks, and so compile every method again.
    studies = [study(problem.null(), scale.level_trials // LEVEL_STUDIES, seed) for seed in range(LEVEL_STUDIES)]
    null = np.concatenate([found.pvalues for found in studies], axis=1)
    here = study(problem, scale.compared_trials)
    with jax.default_device(jax.devices("cpu")[0]):
        on_cpu = study(problem, scale.compared_trials)

    rows: list[Row] = []
    for i, name in enumerate(methods):
        # The devices draw other permutations, and training amplifies rounding, so p-values agree only on average.
        gaps = here.pvalues[i] - on_cpu.pvalues[i]
        agrees = abs(gaps.mean()) <= stats.t.isf(RISK / 2, len(gaps) - 1) * stats.sem(gaps) + 1e-5
        if name in UNTRAINED:
            agrees &= np.allclose(here.statistics[i], on_cpu.statistics[i], rtol=1e-3, atol=1e-4)
        correlation = stats.spearmanr(here.pvalues[i], on_cpu.pvalues[i]).statistic
        rows.append(
            {
                "Method": name,
                "Type-I error at 0.05": (null[i] <= 0.05).mean(),
                "Power": here.table.power[i],
                "CPU's power": on_cpu.table.power[i],
                "Rank correlation with the CPU's p-values": correlation,
                "Passes": bool(holds_level(null[i]) and agrees and correlation > 0.7),
            }
        )
    return rows


def applications(run: Run) -> list[Row]:
    """Time each application on a blatant case, which is too large for NumPy, and check its answer."""
    x, y, noise = np.random.default_rng(0).normal(size=(3, 100_000, 2))
    cause, effect = x[:1000, 0], x[:1000, 0] ** 2 + noise[:1000, 0]
    models = {"far": y[:2000] + 1, "near": y[:2000]}
    # A shift of 2 in one feature has the accuracy Phi(1) = 0.84, and the total variation 0.68.
    shifted = y + np.array([2, 0])
    cases = {
        "sbibm_c2st": lambda: abs(cj.sbibm_c2st(x[:5000], shifted[:5000], rng=0).accuracy - 0.84) < 0.02,
        "total_variation": lambda: abs(cj.total_variation(x, shifted, rng=0).estimate - 0.68) < 0.02,
        "drift_report": lambda: cj.drift_report(x, [shifted], rng=0, progress=False).table.drifted.all(),
        "rank_models": lambda: cj.rank_models(x[:4000], models, rng=0, progress=False).table.model[0] == "near",
        "cause_effect": lambda: cj.cause_effect(cause, effect, rng=0).direction == "x->y",
        "cause_effect with GANs": lambda: np.isfinite(
            cj.cause_effect(cause, effect, generator="cgan", ensemble=4, rng=0, progress=False).score
        ),
    }
    rows: list[Row] = []
    for name, case in cases.items():
        seconds, passes = timed(case)
        run.check(passes, f"{name} gave a wrong answer.")
        rows.append({"Application": name, "First call, s": seconds, "Passes": bool(passes)})
    return rows


def whole_number_sweeps(run: Run) -> list[Row]:
    """Time sweeps whose settings share programs, and check that each finds a blatant shift."""
    rows: list[Row] = []
    for methods, sweep in (("c2st_nn", NETWORK_SETTINGS), (["c2st_nn", "mmd_quadratic"], DIMENSIONS)):
        study = functools.partial(
            cj.power, cj.problems.MeanShift(10, 3.0), methods, n=200, sweep=sweep, trials=40, rng=0, progress=False
        )
        first, found = timed(study)
        run.check((found.table.power == 1).all(), f"The sweep of {', '.join(sweep)} missed a shift.")
        rows.append({"Sweep": ", ".join(sweep), "First, s": first, "Again, s": seconds_of(study)})
    return rows


def holds_level(pvalues: np.ndarray) -> bool:
    if np.isnan(pvalues).any():
        return False
    return all((pvalues <= alpha).sum() <= stats.binom.isf(RISK, len(pvalues), alpha) for alpha in (0.05, 0.01))


def study_times(scale: Scale) -> list[Row]:
    """Time a warm study of each method of several features. The rows are drawn on the device."""
    names = [name for name in cj.methods.NAMES if name not in UNIVARIATE] if scale.is_whole else ["auto"]
    trials = min(scale.most_pairs, 512)

    def study(methods: str | list[str]) -> None:
        cj.power(cj.problems.MeanShift(2, 0.25), methods, n=scale.n, m=scale.m, trials=trials, rng=0, progress=False)

    first = seconds_of(study, names)
    rows: list[Row] = [{"Method": f"`{name}`", "ms a trial": 1e3 * seconds_of(study, name) / trials} for name in names]
    return [*rows, {"Method": "All, with compiling", "ms a trial": 1e3 * first / trials}]


def speeds(most_pairs: int) -> list[Row]:
    works = [work._replace(pairs=min(work.pairs, most_pairs)) for work in WORK.values()]
    samples = [work.draw() for work in works]

    def on_cpu(work: Work, drawn: np.ndarray) -> None:
        with jax.default_device(jax.devices("cpu")[0]):
            work.run(drawn)

    with ThreadPoolExecutor(os.cpu_count()) as pool:  # They all compile together, untimed.
        list(itertools.chain(pool.map(Work.run, works, samples), pool.map(on_cpu, works, samples)))
    rows: list[Row] = []
    for work, drawn in zip(works, samples, strict=True):
        here, host = in_turns(functools.partial(work.run, drawn), functools.partial(on_cpu, work, drawn), rounds=3)
        row: Row = {"Work": work.title, "Pairs": work.pairs, "Warm ms a test": 1e3 * here / work.pairs}
        rows.append(row | {"On the host's cores": 1e3 * host / work.pairs, "Times faster": host / here})
    return rows


if __name__ == "__main__":
    # This process shares the card with those that it starts, so none may take three quarters of it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with tempfile.TemporaryDirectory() as os.environ["C2ST_CACHE"]:
        sys.exit(script.main())
