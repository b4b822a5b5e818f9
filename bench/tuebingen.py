"""Table 4 of Lopez-Paz and Oquab, on the 99 scalar Tübingen pairs with an id up to 104."""

import argparse
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import c2st_jax as cj
from bench.cause_baselines import additive_noise, igci
from bench.timing import print_table

LAST_ID, BOOTSTRAPS = 104, 10_000
PAPER_GANS = {("knn", 100): 82, ("nn", 100): 73, ("mmd", 100): 65, ("knn", 1): 73, ("nn", 1): 70, ("mmd", 1): 58}


class Pair(NamedTuple):
    """`truth` is 1 when x causes y, and -1 otherwise."""

    id: int
    x: np.ndarray
    y: np.ndarray
    truth: int
    weight: float


def read_pairs(data: Path, seed: int) -> Iterator[Pair]:
    """Each is flipped on a coin, since always answering x -> y would otherwise score 72.5%."""
    folder, rng = data / "tuebingen" / "pairs", np.random.default_rng(seed)
    for number, *ends, weight in np.loadtxt(folder / "pairmeta.txt"):
        if number <= LAST_ID and ends[0] == ends[1] and ends[2] == ends[3]:
            columns = [int(ends[0]) - 1, int(ends[2]) - 1]
            cause, effect = np.loadtxt(folder / f"pair{int(number):04d}.txt", usecols=columns).T
            truth = int(rng.choice([1, -1]))
            yield Pair(int(number), *(cause, effect)[::truth], truth, weight)


def by_gans(judge: str, ensemble: int, seed: int, pair: Pair) -> dict[str, Any]:
    result = cj.cause_effect(pair.x, pair.y, judge=judge, ensemble=ensemble, rng=[seed, pair.id])
    return {"score": result.score, "decided": result.direction != "undecided"}


def by_baseline(score: Callable[[np.ndarray, np.ndarray], float], pair: Pair) -> dict[str, Any]:
    return {"score": score(pair.x, pair.y)}


def resumed(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        path.with_suffix(".part").write_text(json.dumps(compute()))
        path.with_suffix(".part").replace(path)
    return json.loads(path.read_text())


def summary(pairs: list[Pair], results: list[dict[str, Any]]) -> dict[str, str]:
    weights = np.array([pair.weight for pair in pairs])
    signs = np.sign(np.nan_to_num([result["score"] for result in results]))
    right = (1 + signs * [pair.truth for pair in pairs]) / 2  # a score of zero counts as a coin
    drawn = np.random.default_rng(0).integers(len(pairs), size=(BOOTSTRAPS, len(pairs)))
    low, high = np.quantile((weights * right)[drawn].sum(1) / weights[drawn].sum(1), [0.025, 0.975])
    row = {"Accuracy": f"{np.average(right, weights=weights):.0%}", "95% interval": f"{low:.0%} to {high:.0%}"}
    if (decided := weights * [result.get("decided", False) for result in results]).any():
        row["Decided"] = f"{decided.sum() / weights.sum():.0%}"
        row["Right when decided"] = f"{np.average(right, weights=decided):.0%}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder of docs/experiments.md")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/tuebingen"), help="a rerun resumes from here")
    arguments = parser.parse_args()
    pairs, seed, rows = list(read_pairs(arguments.data, arguments.seed)), arguments.seed, []
    arguments.out.mkdir(parents=True, exist_ok=True)
    methods = [
        (f"GANs, {judge}, ensemble of {ensemble}", functools.partial(by_gans, judge, ensemble, seed), paper)
        for (judge, ensemble), paper in PAPER_GANS.items()
    ]
    methods += [
        ("IGCI", functools.partial(by_baseline, igci), 71),
        ("Additive noise, HSIC", functools.partial(by_baseline, additive_noise), 67),
    ]
    for name, method, paper in methods:
        stem = "-".join(name.replace(",", "").lower().split())
        results = [resumed(arguments.out / f"{stem}-{seed}-{p.id}.json", functools.partial(method, p)) for p in pairs]
        rows.append({"Method": name} | summary(pairs, results) | {"Paper": f"{paper}%"})
    print(f"{len(pairs)} pairs, of total weight {sum(pair.weight for pair in pairs):.4f}.\n")
    print_table([*rows, {"Method": "RCC (not run)", "Paper": "76%"}])


if __name__ == "__main__":
    main()
