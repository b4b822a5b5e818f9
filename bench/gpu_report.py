"""Checks and times the library on JAX's default device. It needs no network, and only the library's own packages."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from scipy import stats

import c2st_jax as cj
from bench.runner import Row, Run, Script
from bench.support.timing import in_turns, run_in_new_process, seconds_of
from bench.support.work import UNIVARIATE, WORK, Work, figure1_command, sweep_times
from c2st_jax.apps.figure1 import run_figure1

script = Script(__file__, __doc__)

# A correct library fails the whole report once in 1,000 runs. Each method has three random checks.
RISK = 1e-3 / (3 * len(cj.methods.NAMES))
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


ACCELERATOR_SCALE = Scale(100, 4000, 200, 300, 200, 3200, 2048)
CPU_SCALE = Scale(2, 200, 32, 60, 40, 100, 16)


@script.part()
def report(run: Run) -> None:
    """Check each method against the CPU, and time Figure 1, a sweep and the rows of the speed table."""
    # Figure 1's processes need the device first, so this one must not start JAX's backend, nor write a table, yet.
    ask = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    backend = subprocess.run(ask, check=True, capture_output=True, text=True).stdout.split()[-1]
    scale = CPU_SCALE if backend == "cpu" else ACCELERATOR_SCALE
    with tempfile.TemporaryDirectory() as store:
        os.environ["C2ST_CACHE"] = store
        run.table("figure1", figure1_times(scale.figure_trials, store))
        single = run_in_new_process(SINGLE_CALLS, store)
        run.table("single-calls", [single])
        run.check(all(single.values()), f"Single calls went wrong: {single}.")
        run.table("scale", [scale._asdict()])
        multivariate = [name for name in cj.methods.NAMES if name not in UNIVARIATE]
        rows = checks(UNIVARIATE, 1, scale) + checks(multivariate, 2, scale)
        run.table("checks", rows)
        run.table("sweep", sweep_times(scale.sweep_trials))
        run.table("speed", speeds(scale.most_pairs))
    failed = [row["Method"] for row in rows if not row["Passes"]]
    run.check(not failed, f"These methods did not pass: {', '.join(failed)}.")
    if not failed:
        print("Every check passed.")


def figure1_times(trials: int, store: str) -> list[Row]:
    rows: list[Row] = [
        {"Figure 1": f"Whole process, {state} store", "s": seconds_of(figure1_command, trials, store)}
        for state in ("empty", "filled")
    ]
    run_figure1(trials, 0, progress=False)
    return [*rows, {"Figure 1": "Again in one process", "s": seconds_of(run_figure1, trials, 0, progress=False)}]


def checks(names: Sequence[str], d: int, scale: Scale) -> list[Row]:
    """Check each method's level, and its results against the CPU's on the same draws."""

    def study(shift: float, trials: int) -> cj.Study:
        problem = cj.problems.MeanShift(d, shift)
        return cj.power(problem, names, n=scale.n, m=scale.m, trials=trials, rng=0, progress=False)

    null = study(0.0, scale.level_trials)
    here = study(0.25, scale.compared_trials)
    with jax.default_device(jax.devices("cpu")[0]):
        on_cpu = study(0.25, scale.compared_trials)

    rows: list[Row] = []
    for i, name in enumerate(names):
        # The devices draw other permutations, and training amplifies rounding, so p-values agree only on average.
        gaps = here.pvalues[i] - on_cpu.pvalues[i]
        agrees = abs(gaps.mean()) <= stats.t.isf(RISK / 2, len(gaps) - 1) * stats.sem(gaps) + 1e-5
        if name in UNTRAINED:
            agrees &= np.allclose(here.statistics[i], on_cpu.statistics[i], rtol=1e-3, atol=1e-4)
        correlation = stats.spearmanr(here.pvalues[i], on_cpu.pvalues[i]).statistic
        rows.append(
            {
                "Method": name,
                "Type-I error at 0.05": null.table.power[i],
                "Power": here.table.power[i],
                "CPU's power": on_cpu.table.power[i],
                "Rank correlation with the CPU's p-values": correlation,
                "Passes": bool(holds_level(null.pvalues[i]) and agrees and correlation > 0.7),
            }
        )
    return rows


def holds_level(pvalues: np.ndarray) -> bool:
    if np.isnan(pvalues).any():
        return False
    return all((pvalues <= alpha).sum() <= stats.binom.isf(RISK, len(pvalues), alpha) for alpha in (0.05, 0.01))


def speeds(most_pairs: int) -> list[Row]:
    works = [work._replace(pairs=min(work.pairs, most_pairs)) for work in WORK.values()]
    samples = [work.draw() for work in works]
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # They all compile together, untimed.
        list(pool.map(Work.run, works, samples))
    rows: list[Row] = []
    for work, drawn in zip(works, samples, strict=True):
        (seconds,) = in_turns(functools.partial(work.run, drawn), rounds=3)
        rows.append({"Work": work.title, "Pairs": work.pairs, "Warm ms a test": 1e3 * seconds / work.pairs})
    return rows


if __name__ == "__main__":
    sys.exit(script.main())
