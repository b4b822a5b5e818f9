"""`cause_effect` on nine published benchmarks of simulated pairs, and on pairs that have no direction to find."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import c2st_jax as cj
from bench.timing import print_table

BENCHMARKS = "SIM", "SIM-c", "SIM-ln", "SIM-G", "AN", "AN-s", "LS", "LS-s", "MN-U"
SHAPES = np.positive, np.exp, np.tanh, lambda z: z**3, lambda z: z + 3 * np.sign(z)
NULL_ROWS = 20, 30, 300, 3000
Variables = tuple[np.ndarray, np.ndarray]


def independent(rng: np.random.Generator, pairs: int, rows: int) -> Variables:
    """Each variable is Gaussian, lognormal, bounded, heavy-tailed or bimodal."""
    xs, ys = ([SHAPES[rng.integers(len(SHAPES))](rng.normal(size=rows)) for _ in range(pairs)] for _ in range(2))
    return np.array(xs), np.array(ys)


def linear_gaussian(
    rng: np.random.Generator, pairs: int, rows: int, correlations: tuple[float, float] = (0.2, 0.95)
) -> Variables:
    xs, noise = rng.normal(size=(2, pairs, rows))
    correlation = rng.uniform(*correlations, (pairs, 1))
    return xs, correlation * xs + np.sqrt(1 - correlation**2) * noise


def rounded(rng: np.random.Generator, pairs: int, rows: int) -> Variables:
    xs, ys = linear_gaussian(rng, pairs, rows)
    return np.round(2 * xs) / 2, ys


NULLS: dict[str, Callable[[np.random.Generator, int, int], Variables]] = {
    "Independent": independent,
    "Linear Gaussian": linear_gaussian,
    "Linear Gaussian, correlation 0.999": functools.partial(linear_gaussian, correlations=(0.999, 0.999)),
    "Linear Gaussian, x rounded to half its sd": rounded,
}


def on_benchmark(path: Path, pairs: int, **options: Any) -> dict[str, float]:
    """Shares of the pairs. A score of zero counts as a coin."""
    stored = np.load(path)
    (xs, ys), truth = stored["pairs"][:pairs].transpose(2, 0, 1), stored["label"][:pairs]
    table = cj.cause_effect(xs, ys, progress=False, **options).table
    right, decided = (1 + np.sign(table.score) * truth) / 2, table.direction != "undecided"
    shares = {"Accuracy": right, "Decided": decided, "Decided and wrong": decided & (right == 0), "Fits": table.fits}
    return {name: float(values.mean()) for name, values in shares.items()}


def percentages(shares: dict[str, float]) -> dict[str, str]:
    return {name: f"{share:.0%}" for name, share in shares.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder of docs/experiments.md")
    parser.add_argument("--generator", default="location_scale")
    parser.add_argument("--judge")
    parser.add_argument("--ensemble", type=int, default=100)
    parser.add_argument("--pairs", type=int, default=100, help="how many of each benchmark")
    parser.add_argument("--null-pairs", type=int, default=400, help="how many of each kind with no direction")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    options = {name: getattr(arguments, name) for name in ("generator", "judge", "ensemble")} | {"rng": arguments.seed}
    folder = arguments.data / "causal_benchmarks"
    found = {name: on_benchmark(folder / f"{name}.npz", arguments.pairs, **options) for name in BENCHMARKS}
    found["All"] = {column: np.mean([shares[column] for shares in found.values()]) for column in found["SIM"]}
    print_table([{"Benchmark": name} | percentages(shares) for name, shares in found.items()])
    rng, table = np.random.default_rng(arguments.seed), []
    for name, draw in NULLS.items() if arguments.null_pairs else ():
        shares = {}
        for rows in NULL_ROWS:
            results = cj.cause_effect(*map(list, draw(rng, arguments.null_pairs, rows)), progress=False, **options)
            shares[f"{rows:,} rows"] = (results.direction == "undecided").mean()
        table.append({"Undecided": name} | percentages(shares))
    if table:
        print_table(table)


if __name__ == "__main__":
    main()
