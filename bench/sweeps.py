"""Measures what sweeps cost: their compiling, their padding, and the trials that a precision needs."""

import functools
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import c2st_jax as cj
from bench.runner import ROOT, Row, Run, Script, significant
from bench.support.timing import in_turns, run_in_new_process, seconds_of
from bench.support.work import DIMENSIONS, NETWORK_SETTINGS, figure1_command
from c2st_jax.apps.figure1 import figure1_experiment, paper_points
from c2st_jax.engine.execution import Execution
from c2st_jax.studies.stopping import most_trials

script = Script(__file__, __doc__)

# Each study has 200 rows a side and 40 trials. It is given by its methods, its features and its sweep.
STUDIES = {
    "C2ST-NN at 27 settings, d = 10": (["c2st_nn"], 10, NETWORK_SETTINGS),
    "C2ST-NN at 27 settings, d = 2": (["c2st_nn"], 2, NETWORK_SETTINGS),
    "C2ST-NN and quadratic MMD at eight d": (["c2st_nn", "mmd_quadratic"], 1, DIMENSIONS),
}
# This prints the seconds of the first run, and the median of three more.
STUDY = """
import json, statistics, time, c2st_jax as cj
methods, d, sweep = json.loads({!r})
seconds = []
for _ in range(4):
    start = time.perf_counter()
    cj.power(cj.problems.MeanShift(d, 0.3), methods, n=200, sweep=sweep, trials=40, rng=0, progress=False)
    seconds.append(time.perf_counter() - start)
print(json.dumps([seconds[0], statistics.median(seconds[1:])]))
"""
# So many trials give a rate of one half to within 0.02, by the normal approximation.
FIXED_TRIALS = 2401


@script.part("sweep-times")
def times(run: Run, against: Path) -> None:
    """Time three sweeps and Figure 1 in new processes, with an empty store and again, here and in another checkout."""

    def study(given: object, checkout: Path) -> list[float]:
        with tempfile.TemporaryDirectory() as store:
            return run_in_new_process(STUDY.format(json.dumps(given)), store, checkout)

    def figure1(checkout: Path) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            return [seconds_of(figure1_command, 100, folder, folder, checkout) for _ in range(2)]

    work = {title: functools.partial(study, given) for title, given in STUDIES.items()}
    rows: list[Row] = []
    for title, seconds in (work | {"Figure 1, whole process": figure1}).items():
        (first, again), (their_first, their_again) = seconds(ROOT), seconds(against)
        empty = {"Empty store, s": first, "The other's, s": their_first, "Times as fast": their_first / first}
        rows.append({"Work": title, **empty, "Again, s": again, "Times as long": again / their_again})
    run.table("sweep-times", rows)


@script.part("auto-features")
def features(run: Run, trials: int = 64) -> None:
    """Set the time that `auto` takes to compile for each d against the time that padding d would add to each trial."""

    def study(d: int) -> None:
        cj.power(cj.problems.GaussianNull(d), "auto", n=200, trials=trials, rng=0, progress=False)

    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as store, mock.patch.dict(os.environ, C2ST_CACHE=store):
        for d, room in ((5, 10), (12, 20), (40, 64)):
            first = seconds_of(study, d)
            study(room)
            exact, padded = in_turns(functools.partial(study, d), functools.partial(study, room), rounds=3)
            times = {
                "Compiling, s": first - exact,
                "A trial, ms": 1e3 * exact / trials,
                "At the room, ms": 1e3 * padded / trials,
            }
            even = (first - exact) * trials / (padded - exact) if padded > exact else np.inf
            rows.append({"d": d, "Room": room, **times, "Trials at which they are even": significant(even, 2)})
    run.table("auto-features", rows)


@script.part("precision")
def precision(run: Run, precision: float = 0.02) -> None:
    """Count the trials that the rates of Figure 1 need for a precision."""
    experiment = figure1_experiment(paper_points(), Execution(progress=True))
    table = cj.Study(**experiment.run(most_trials(precision), 0.05, 0, run.folder, None, precision)).table
    widest = np.maximum(table.ci_high - table.power, table.power - table.ci_low).max()
    run.check(widest <= precision, f"An interval reaches {widest:.4f} from its rate.")
    counts = {"Fewest trials": table.trials.min(), "Mean": table.trials.mean(), "Most": table.trials.max()}
    run.table(
        "precision",
        [{"Rates": len(table), **counts, f"Share of {FIXED_TRIALS:,} each": table.trials.mean() / FIXED_TRIALS}],
    )


if __name__ == "__main__":
    sys.exit(script.main())
