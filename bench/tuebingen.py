"""`cause_effect` on the 99 scalar Tübingen pairs with an id up to 104, and Table 4 of Lopez-Paz and Oquab."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import c2st_jax as cj
from bench.cause_baselines import additive_noise, igci
from bench.timing import hardware, print_table, timed

LAST_ID, BOOTSTRAPS = 104, 10_000
PAPER_SINGLE, PAPER_ENSEMBLE = {"knn": 73, "nn": 70, "mmd": 58}, {"knn": 82, "nn": 73, "mmd": 65}


class Pair(NamedTuple):
    """In the file's order of columns. `truth` is 1 when x causes y, and -1 otherwise."""

    id: int
    x: np.ndarray
    y: np.ndarray
    truth: int
    weight: float


def read_pairs(data: Path) -> Iterator[Pair]:
    folder = data / "tuebingen" / "pairs"
    for number, *ends, weight in np.loadtxt(folder / "pairmeta.txt"):
        if number <= LAST_ID and ends[0] == ends[1] and ends[2] == ends[3]:
            cause, effect = int(ends[0]) - 1, int(ends[2]) - 1
            x, y = np.loadtxt(folder / f"pair{int(number):04d}.txt", usecols=sorted([cause, effect])).T
            yield Pair(int(number), x, y, 1 if cause < effect else -1, weight)


class Marker:
    """Weighted shares of the pairs. Scores have the pairs on their last axis."""

    def __init__(self, pairs: list[Pair]) -> None:
        self.truth, self.weights = np.array([(pair.truth, pair.weight) for pair in pairs]).T

    def share(self, values: np.ndarray, among: np.ndarray | bool = True) -> str:
        return f"{np.average(values, -1, self.weights * among).mean():.0%}"

    def right(self, scores: np.ndarray, tie: int = 0) -> np.ndarray:
        """A score of zero counts as a coin, or with `tie=1` as naming the first column."""
        return (1 + np.where(scores == 0, tie, np.sign(scores)) * self.truth) / 2

    def accuracy(self, scores: np.ndarray, tie: int = 0) -> str:
        """With its 95% bootstrap interval over pairs."""
        right, count = np.atleast_2d(self.right(scores, tie)).mean(0), len(self.weights)
        drawn = np.random.default_rng(0).integers(count, size=(BOOTSTRAPS, count))
        low, high = 100 * np.quantile(np.average(right[drawn], 1, self.weights[drawn]), [0.025, 0.975])
        return f"{self.share(right)} ({low:.0f} to {high:.0f})"


def report_default(pairs: list[Pair], seed: int) -> None:
    marker, (_, xs, ys, _, _) = Marker(pairs), zip(*pairs, strict=True)
    seconds, results = timed(cj.cause_effect, xs, ys, rng=seed, progress=False)
    scores = {
        "`cause_effect`": results.score,
        "IGCI": np.array([*map(igci, xs, ys)]),
        "Additive noise, HSIC": np.array([*map(additive_noise, xs, ys)]),
        "The first column": np.ones(len(pairs)),
    }
    print_table([{"Method": name, "Accuracy": marker.accuracy(found)} for name, found in scores.items()])
    for name, chosen in (("is decided", results.direction != "undecided"), ("fits", results.table.fits.to_numpy())):
        among, rest = (marker.share(marker.right(results.score), group) for group in (chosen, ~chosen))
        print(f"{marker.share(chosen)} of the weight {name}. The accuracy is {among} there, and {rest} on the rest.")
    print(f"{len(pairs)} pairs took {seconds:.0f} s on {hardware()}.\n", flush=True)


def gan_distances(pair: Pair, ensemble: int, seed: int, out: Path) -> dict[str, list[list[float]]]:
    """For each judge, the (2, ensemble) distances of the same GANs."""
    path = out / f"pair{pair.id}-{ensemble}-{seed}.json"
    if not path.exists():
        options = {"generator": "cgan", "ensemble": ensemble, "rng": [seed, pair.id], "checkpoint": out / "gans"}
        results = {judge: cj.cause_effect(pair.x, pair.y, judge=judge, **options) for judge in PAPER_SINGLE}
        path.with_suffix(".part").write_text(json.dumps({k: r._scores.members.tolist() for k, r in results.items()}))
        path.with_suffix(".part").replace(path)
    return json.loads(path.read_text())


def report_table_4(pairs: list[Pair], ensemble: int, seed: int, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    marker, found, rows = Marker(pairs), [gan_distances(pair, ensemble, seed, out) for pair in tqdm(pairs)], []
    for name, paper in (("Single", PAPER_SINGLE), (f"Best of {ensemble}", PAPER_ENSEMBLE)):
        for judge in paper:
            forward, backward = np.array([distances[judge] for distances in found]).transpose(1, 2, 0)
            scores = backward - forward if paper is PAPER_SINGLE else backward.min(0) - forward.min(0)
            runs = np.average(marker.right(scores, tie=1), -1, marker.weights)
            rows.append(
                {
                    "GANs": name,
                    "Judge": judge,
                    "Tied": marker.share(scores == 0),
                    "Ties by coin": marker.accuracy(scores),
                    "Ties to the first column": marker.accuracy(scores, tie=1),
                    "Its runs": f"{runs.min():.0%} to {runs.max():.0%}" if runs.ndim else "",
                    "Paper": f"{paper[judge]}%",
                }
            )
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder of docs/experiments.md")
    parser.add_argument("--gans", action="store_true", help="rebuild Table 4 instead, which takes long")
    parser.add_argument("--ensemble", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/tuebingen"), help="Table 4 resumes from here")
    arguments = parser.parse_args()
    pairs = list(read_pairs(arguments.data))
    if arguments.gans:
        report_table_4(pairs, arguments.ensemble, arguments.seed, arguments.out)
    else:
        report_default(pairs, arguments.seed)


if __name__ == "__main__":
    main()
