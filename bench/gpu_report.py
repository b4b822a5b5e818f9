"""Check and time the library on JAX's default device. Needs no network, and nothing but the library's own packages."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import stats

import c2st_jax as cj
from bench.timing import as_table, hardware, timed
from bench.work import UNIVARIATE, WORK, sweep
from c2st_jax.apps.figure1 import run_figure1

Rows = list[dict[str, Any]]

# The chance that a correct library fails the whole report.
RISK = 1e-3
# These neither train nor use the permutations in their statistic, so every device must give the same one.
UNTRAINED = (*UNIVARIATE, "hotelling")


class Scale(NamedTuple):
    figure_trials: int
    level_trials: int
    compared_trials: int
    n: int
    m: int
    sweep_trials: int
    most_pairs: int


FULL, SMALL = Scale(100, 4000, 200, 300, 200, 3200, 2048), Scale(2, 200, 32, 60, 40, 100, 16)


def figure1_processes(scale: Scale, folder: str) -> Rows:
    """These run before this process takes the device."""
    command = [sys.executable, "-m", "c2st_jax", "figure1", "--trials", str(scale.figure_trials), "--out", folder]
    return [
        {
            "Figure 1": f"Whole process, {state} store",
            "s": timed(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)[0],
        }
        for state in ("empty", "filled")
    ]


def figure1_warm(scale: Scale) -> Rows:
    seconds = [timed(run_figure1, scale.figure_trials, 0, progress=False)[0] for _ in range(2)][1]
    return [{"Figure 1": "Again in one process", "s": seconds}]


def checks(scale: Scale) -> Rows:
    """Each method's level, and its results against the CPU's on the same draws."""
    rows, risk = [], RISK / (3 * len(cj.methods.NAMES))
    for d, names in ((1, UNIVARIATE), (2, [name for name in cj.methods.NAMES if name not in UNIVARIATE])):

        def study(shift: float, trials: int, d: int = d, names: Any = names) -> cj.Study:
            problem = cj.problems.MeanShift(d, shift)
            return cj.power(problem, names, n=scale.n, m=scale.m, trials=trials, rng=0, progress=False)

        null, here = study(0.0, scale.level_trials), study(0.25, scale.compared_trials)
        with jax.default_device(jax.devices("cpu")[0]):
            on_cpu = study(0.25, scale.compared_trials)
        for i, name in enumerate(names):
            holds = not np.isnan(null.pvalues[i]).any() and all(
                (null.pvalues[i] <= alpha).sum() <= stats.binom.isf(risk, scale.level_trials, alpha)
                for alpha in (0.05, 0.01)
            )
            # The devices draw other permutations, and training amplifies rounding, so p-values agree on average.
            gaps, correlation = (
                here.pvalues[i] - on_cpu.pvalues[i],
                stats.spearmanr(here.pvalues[i], on_cpu.pvalues[i])[0],
            )
            agrees = abs(gaps.mean()) <= stats.t.isf(risk / 2, len(gaps) - 1) * stats.sem(gaps) + 1e-5
            if name in UNTRAINED:
                agrees &= np.allclose(here.statistics[i], on_cpu.statistics[i], rtol=1e-3, atol=1e-4)
            rows.append(
                {
                    "Method": name,
                    "Type-I error at 0.05": float(null.table.power[i]),
                    "Power": float(here.table.power[i]),
                    "CPU's power": float(on_cpu.table.power[i]),
                    "Rank correlation with the CPU's p-values": float(correlation),
                    "Passes": bool(holds and agrees and correlation > 0.7),
                }
            )
    return rows


def speeds(scale: Scale) -> Rows:
    works = [work._replace(pairs=min(work.pairs, scale.most_pairs)) for work in WORK.values()]
    samples = [work.draw() for work in works]
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # compile them all together, untimed
        list(pool.map(lambda work, drawn: work.run(drawn), works, samples))
    rows = []
    for work, drawn in zip(works, samples, strict=True):
        seconds = statistics.median(timed(work.run, drawn)[0] for _ in range(3))
        rows.append({"Work": work.title, "Pairs": work.pairs, "Warm ms a test": 1e3 * seconds / work.pairs})
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for gpu-report.json and .md")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    asked = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    scale = (
        SMALL if subprocess.run(asked, check=True, capture_output=True, text=True).stdout.split()[-1] == "cpu" else FULL
    )
    report: dict[str, Any] = {"scale": scale._asdict()}

    def add(name: str, rows: Rows) -> None:
        """Written after each part, so that a run which is stopped leaves what it measured."""
        report[name] = report.get(name, []) + rows
        (arguments.out / "gpu-report.json").write_text(json.dumps(report, indent=1))
        print(as_table(rows), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        os.environ["C2ST_CACHE"] = folder
        add("figure1", figure1_processes(scale, folder))
        report["hardware"] = hardware()
        add("figure1", figure1_warm(scale))
        add("checks", checks(scale))
        add("sweep", sweep(scale.sweep_trials))
        add("speed", speeds(scale))
    tables = (as_table(report[name]) for name in ("checks", "figure1", "sweep", "speed"))
    (arguments.out / "gpu-report.md").write_text("\n".join([f"{report['hardware']}\n", *tables]))
    failed = [row["Method"] for row in report["checks"] if not row["Passes"]]
    print(f"{report['hardware']}\n{'Failed: ' + ', '.join(failed) if failed else 'Every check passed'}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
