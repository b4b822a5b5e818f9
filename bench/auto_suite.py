"""The power of `auto` on the benchmark of Biggs, Schrab and Gretton (2023), beside their published figures."""

import argparse
from pathlib import Path

import pandas as pd

import c2st_jax as cj
from bench.timing import print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/suite"), help="checkpoints, from which a rerun resumes")
    arguments = parser.parse_args()
    cells = pd.read_csv(Path(__file__).with_name("published_power.csv"), comment="#")
    published = cells.iloc[:, 6:]
    powers = []
    for index, cell in cells.iterrows():
        mixture = cell.problem == "mixture"
        problem = cj.problems.Mixture(cell.effect) if mixture else cj.problems.PerturbedUniform(cell.d, cell.effect)
        # The table repeats some settings, so each row gets draws of its own.
        options = {"rng": [arguments.seed, index], "checkpoint": arguments.out / f"{arguments.seed}-{index}"}
        study = cj.power(problem, "auto", n=cell.n, trials=arguments.trials, progress=False, **options)
        powers.append(study.table.power.item())
    table = cells.iloc[:, :6].assign(auto=powers, best=published.max(axis=1), best_test=published.idxmax(axis=1))
    print_table(table.to_dict("records"))
    means, gaps = published[~cells.is_null].mean(), (table.auto - table.best)[~cells.is_null]
    print(f"Mean power over {len(gaps)} cells: auto {table.auto[~cells.is_null].mean():.3f}, ", end="")
    print(f"{means.idxmax()} {means.max():.3f}. Largest shortfall from a cell's best: {-gaps.min():.3f}.")


if __name__ == "__main__":
    main()
