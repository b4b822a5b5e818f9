"""Compare `sbibm_c2st` with the same recipe in scikit-learn, on sbibm's reference posteriors."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import c2st_jax as cj
from bench import peers
from bench.timing import hardware, print_table, timed


def posterior(data: Path, task: str, observation: int) -> np.ndarray:
    return pd.read_csv(
        data / f"sbibm/{task}/num_observation_{observation}/reference_posterior_samples.csv.bz2"
    ).to_numpy()


def spread_over_seeds(x: np.ndarray, y: np.ndarray, seeds: int) -> dict[str, str]:
    scores = {
        "Ours": [cj.sbibm_c2st(x, y, rng=seed).accuracy for seed in range(seeds)],
        "scikit-learn": [peers.sbibm_score(x, y, seed) for seed in range(seeds)],
    }
    return {f"{name}, {seeds} seeds": f"{min(found):.2f} to {max(found):.2f}" for name, found in scores.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder of docs/experiments.md")
    data, rows = parser.parse_args().data, []
    for task in ("two_moons", "slcp"):
        x, same = np.split(posterior(data, task, 1), 2)
        cases = {"equal": same, "shifted": same + 0.5 * x.std(0), "different": posterior(data, task, 2)[: len(x)]}
        for score in (cj.sbibm_c2st, peers.sbibm_score):  # compile, and start the workers
            score(x, cases["different"])
        for case, y in cases.items():
            (our_time, ours), (peer_time, theirs) = timed(cj.sbibm_c2st, x, y, rng=0), timed(peers.sbibm_score, x, y)
            scores = {"Task": task, "Pair": case, "Ours": ours.accuracy, "scikit-learn": float(theirs)}
            rows.append(scores | {"Ours, s": our_time, "scikit-learn, s": peer_time, "Ratio": peer_time / our_time})
    print(hardware(), end="\n\n")
    print_table(rows)
    x, same = np.split(posterior(data, "two_moons", 1), 2)
    print_table([{"Pair": "two_moons, barely shifted"} | spread_over_seeds(x, same + 0.05 * x.std(0), 8)])
    return int(any(abs(row["Ours"] - row["scikit-learn"]) > 0.02 for row in rows))


if __name__ == "__main__":
    sys.exit(main())
