"""One study of a million test runs, with a checkpoint, and the process's memory as it goes."""

import argparse
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import c2st_jax as cj
from bench.timing import hardware, print_table, timed

NAMES = ["c2st_nn", "me", "c2st_knn", "mmd_linear", "hotelling", "ks", "kuiper", "mann_whitney"]
METHODS = {name: cj.methods.by_name(name, permutations=199) for name in NAMES}
SIZES, SHIFTS = [100, 150], [0.0, 0.15, 0.3, 0.45, 0.6]


def watch_memory(readings: list[float]) -> None:
    while True:
        readings.append(psutil.Process().memory_info().rss / 1e9)
        time.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12_500, help="at each of 80 settings (default: 12,500)")
    parser.add_argument("--out", type=Path, default=Path("out/million"), help="a rerun resumes from here")
    arguments = parser.parse_args()

    def study(trials: int) -> cj.Study:
        options = {"trials": trials, "rng": 0, "checkpoint": arguments.out / "checkpoint"}
        return cj.power(cj.problems.MeanShift(), METHODS, n=SIZES, sweep={"shift": SHIFTS}, **options)

    # The first trials compile every program, so that later growth would be the study's own.
    compile_seconds, _ = timed(study, 32)
    readings: list[float] = []
    threading.Thread(target=watch_memory, args=(readings,), daemon=True).start()
    seconds, result = timed(study, arguments.trials)
    peaks = [f"{max(part, default=np.nan):.2f}" for part in np.array_split(readings, 4)]
    result.plot().savefig(arguments.out / "power.png", dpi=90)
    null = result.table[result.table["shift"] == 0]
    print(hardware(), end="\n\n")
    row = {
        "Tests": f"{result.pvalues.size:,}",
        "Failed": result.table.failed.sum(),
        "Compiling, s": compile_seconds,
        "Running, s": seconds,
        "GB at the start": readings[0],
        "Peak GB in each quarter": ", ".join(peaks),
        "Checkpoint, MB": sum(path.stat().st_size for path in (arguments.out / "checkpoint").iterdir()) / 1e6,
        "Type-I errors": f"{null.power.min():.3f} to {null.power.max():.3f}",
    }
    print_table([row])


if __name__ == "__main__":
    main()
