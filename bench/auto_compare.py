"""`auto` against our other tests on many kinds of difference, each at a size where the best of them has power 0.65."""

import argparse
import json
from pathlib import Path
from typing import Any

import pandas as pd

import c2st_jax as cj
from bench.differences import Difference, differences
from bench.timing import print_table

GOAL, SEARCH_STEPS, SEARCH_TRIALS = 0.7, 6, 24  # the best of several noisy powers overshoots, so aim above 0.65


def rivals(case: Difference) -> dict[str, Any]:
    names = ["c2st_score", "c2st_knn", "mmd_quadratic", "me", "scf"]
    names += ["hotelling"] if case.d < case.n else []
    names += ["ks", "kuiper", "mann_whitney"] if case.d == 1 else []
    return {name: name for name in names} | {"mmd_median": cj.methods.QuadraticMMD(bandwidth="median")}


def powers(case: Difference, size: float, methods: dict[str, Any], trials: int, seed: Any, **options: Any) -> pd.Series:
    options |= {"n": case.n, "m": case.m, "trials": trials, "rng": seed, "chunk_size": 8, "progress": False}
    return cj.power(case.problem(size), methods, **options).table.set_index("method").power


def calibrated_size(case: Difference, seed: int) -> float:
    """A bisection that forgives a wrong turn, on draws of its own and without `auto`."""
    (low, high), methods = case.sizes, rivals(case)
    for step in range(SEARCH_STEPS):
        size = (low * high) ** 0.5
        found = powers(case, size, methods, SEARCH_TRIALS * (1 + step // 3), [seed, 1, step])
        if found.max() > GOAL:
            high = size**0.8 * high**0.2
        else:
            low = size**0.8 * low**0.2
        if step > 1:
            methods = {name: methods[name] for name in found.index[found >= found.max() - 0.3]}
    return (low * high) ** 0.5


def best_rival(case: Difference, trials: int, seed: int) -> dict[str, Any]:
    size = calibrated_size(case, seed)
    found = powers(case, size, rivals(case), trials, [seed, 0])
    return {"Size": size, "Best other": found.max(), "Which": found.idxmax()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the data folder, for three more real problems")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/auto"), help="finished rows are kept here")
    arguments, rows = parser.parse_args(), []
    arguments.out.mkdir(parents=True, exist_ok=True)
    for index, case in enumerate(differences(arguments.data)):
        path = arguments.out / f"{index}-{arguments.trials}-{arguments.seed}.json"
        if not path.exists():
            path.write_text(json.dumps(best_rival(case, arguments.trials, arguments.seed)))
        rival = json.loads(path.read_text())
        draws = arguments.trials, [arguments.seed, 0]
        auto = powers(case, rival["Size"], {"auto": "auto"}, *draws, checkpoint=path.with_suffix(""))["auto"]
        row = {"Difference": case.name, "n": f"{case.n}, {case.m}" if case.m else case.n, "d": case.d, "auto": auto}
        rows.append(row | {name: rival[name] for name in ("Best other", "Which")})
        rows[-1]["Gap"] = round(auto - rival["Best other"], 3)
    print_table(sorted(rows, key=lambda row: row["Gap"]))


if __name__ == "__main__":
    main()
