"""Measures `cause_effect` on simulated and real pairs, and repeats Table 4 of Lopez-Paz and Oquab (2017)."""

import functools
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

import c2st_jax as cj
from bench.runner import Row, Run, Script
from bench.support.cause_baselines import additive_noise, igci
from bench.support.real_data import CausalPair, tuebingen_pairs
from bench.support.timing import timed

script = Script(__file__, __doc__)

Variables = tuple[np.ndarray, np.ndarray]

BENCHMARKS = "SIM", "SIM-c", "SIM-ln", "SIM-G", "AN", "AN-s", "LS", "LS-s", "MN-U"
# These make a normal variable Gaussian, lognormal, bounded, heavy-tailed or bimodal.
SHAPES = np.positive, np.exp, np.tanh, lambda z: z**3, lambda z: z + 3 * np.sign(z)
NULL_ROWS = 20, 30, 300, 3000
BOOTSTRAPS = 10_000
# These are the accuracies that the paper reports, in percent.
PAPER_BASELINES = {"IGCI": 71, "Additive noise, HSIC": 67, "RCC": 76}
PAPER_SINGLE = {"knn": 73, "nn": 70, "mmd": 58}
PAPER_ENSEMBLE = {"knn": 82, "nn": 73, "mmd": 65}


@script.part("cause-simulated")
def simulated(
    run: Run,
    data: Path,
    pairs: int = 100,
    generator: str = "location_scale",
    judge: str | None = None,
    ensemble: int | None = None,
    seed: int = 0,
) -> None:
    """Score nine published benchmarks of simulated pairs."""
    options = {"generator": generator, "judge": judge, "ensemble": ensemble, "rng": seed}
    folder = data / "causal_benchmarks"
    scored = {name: run.cell(on_benchmark, folder / f"{name}.npz", pairs, options, key=name) for name in BENCHMARKS}
    scored["All"] = pd.DataFrame(scored).mean(axis=1).to_dict()
    run.table("cause-simulated", [{"Benchmark": name} | percentages(shares) for name, shares in scored.items()])


@script.part("cause-undecided")
def undecided(
    run: Run,
    pairs: int = 400,
    generator: str = "location_scale",
    judge: str | None = None,
    ensemble: int | None = None,
    seed: int = 0,
) -> None:
    """Count how often the result is undecided on pairs that have no direction to find."""
    options = {"generator": generator, "judge": judge, "ensemble": ensemble, "rng": seed}
    laws = {
        "Independent": independent,
        "Linear Gaussian": linear_gaussian,
        "Linear Gaussian, correlation 0.999": functools.partial(linear_gaussian, correlations=(0.999, 0.999)),
        "Linear Gaussian, x rounded to half its sd": rounded,
    }
    rng = np.random.default_rng(seed)
    rows = []
    for name, draw in laws.items():
        # A finished cell's pairs are drawn too, so that the later cells get the same draws after resuming.
        shares = {
            f"{n:,} rows": run.cell(undecided_share, *draw(rng, pairs, n), options, key=(name, n)) for n in NULL_ROWS
        }
        rows.append({"Undecided": name} | percentages(shares))
    run.table("cause-undecided", rows)


@script.part("tuebingen", peers=("scikit-learn",))
def tuebingen(run: Run, data: Path, seed: int = 0) -> None:
    """Score the Tübingen pairs, beside two classical methods."""
    pairs = list(tuebingen_pairs(data))
    scorer = Scorer(pairs)
    seconds, results = timed(cj.cause_effect, [p.x for p in pairs], [p.y for p in pairs], rng=seed, progress=False)
    accuracies = {
        "`cause_effect`": scorer.accuracy(results.score),
        "IGCI": scorer.accuracy(np.array([igci(pair.x, pair.y) for pair in pairs])),
        "Additive noise, HSIC": scorer.accuracy(np.array([additive_noise(pair.x, pair.y) for pair in pairs])),
        "RCC": "Not run",
        "Always the first column": scorer.accuracy(np.ones(len(pairs))),
    }
    paper = {name: f"{percent}%" for name, percent in PAPER_BASELINES.items()}
    rows = [
        {"Method": name, "Accuracy": accuracies[name], "Lopez-Paz and Oquab": paper.get(name)} for name in accuracies
    ]
    run.table("tuebingen", rows)

    right = scorer.right(results.score)
    decided = results.direction != "undecided"
    fits = results.table.fits.to_numpy()
    groups = {"Decided": decided, "Undecided": ~decided, "A direction fits": fits, "Neither fits": ~fits}
    rows = [
        {"Pairs": name, "Share of the weight": scorer.share(members), "Accuracy": scorer.share(right, among=members)}
        for name, members in groups.items()
        if members.any()
    ]
    run.table("tuebingen-groups", rows)
    run.table("tuebingen-time", [{"Pairs": len(pairs), "Seconds": seconds}])


@script.part("table4")
def gans(run: Run, data: Path, ensemble: int = 100, seed: int = 0) -> None:
    """Repeat Table 4, which scores conditional GANs on the Tübingen pairs. It takes about an hour."""
    pairs = list(tuebingen_pairs(data))
    scorer = Scorer(pairs)
    distances = [
        run.cell(gan_distances, pair, ensemble, seed, run.folder / "gans", key=pair.id) for pair in tqdm(pairs)
    ]
    single_rows = []
    ensemble_rows = []
    for judge in PAPER_SINGLE:
        # Each direction's distances are (ensemble, pairs).
        forward, backward = np.array([of_pair[judge] for of_pair in distances]).transpose(1, 2, 0)
        single_rows.append(table4_row(scorer, "Single", judge, backward - forward, PAPER_SINGLE[judge]))
        best = backward.min(0) - forward.min(0)
        ensemble_rows.append(table4_row(scorer, f"Best of {ensemble}", judge, best, PAPER_ENSEMBLE[judge]))
    run.table("table4", single_rows + ensemble_rows)


class Scorer:
    """Gives weighted shares of the pairs. An array of scores has the pairs on its last axis."""

    def __init__(self, pairs: list[CausalPair]) -> None:
        self.truth = np.array([pair.truth for pair in pairs])
        self.weights = np.array([pair.weight for pair in pairs])

    def share(self, values: np.ndarray, among: np.ndarray | bool = True) -> str:
        return f"{np.average(values, -1, self.weights * among).mean():.0%}"

    def right(self, scores: np.ndarray, tie: int = 0) -> np.ndarray:
        """A score of zero counts as a coin, or with `tie=1` as naming the first column."""
        return (1 + np.where(scores == 0, tie, np.sign(scores)) * self.truth) / 2

    def accuracy(self, scores: np.ndarray, tie: int = 0) -> str:
        """Return the accuracy, with its 95% bootstrap interval over the pairs."""
        right = np.atleast_2d(self.right(scores, tie)).mean(0)
        drawn = np.random.default_rng(0).integers(len(right), size=(BOOTSTRAPS, len(right)))
        low, high = 100 * np.quantile(np.average(right[drawn], 1, self.weights[drawn]), [0.025, 0.975])
        return f"{self.share(right)} ({low:.0f} to {high:.0f})"


def independent(rng: np.random.Generator, pairs: int, rows: int) -> Variables:
    variables = [SHAPES[rng.integers(len(SHAPES))](rng.normal(size=rows)) for _ in range(2 * pairs)]
    return np.array(variables[:pairs]), np.array(variables[pairs:])


def linear_gaussian(
    rng: np.random.Generator, pairs: int, rows: int, correlations: tuple[float, float] = (0.2, 0.95)
) -> Variables:
    xs, noise = rng.normal(size=(2, pairs, rows))
    correlation = rng.uniform(*correlations, (pairs, 1))
    return xs, correlation * xs + np.sqrt(1 - correlation**2) * noise


def rounded(rng: np.random.Generator, pairs: int, rows: int) -> Variables:
    xs, ys = linear_gaussian(rng, pairs, rows)
    return np.round(2 * xs) / 2, ys


def undecided_share(xs: np.ndarray, ys: np.ndarray, options: dict[str, object]) -> float:
    return (cj.cause_effect(list(xs), list(ys), progress=False, **options).direction == "undecided").mean()


def on_benchmark(path: Path, pairs: int, options: dict[str, object]) -> dict[str, float]:
    """Return the shares of the pairs in each column of the table. A score of zero counts as a coin."""
    stored = np.load(path)
    xs, ys = stored["pairs"][:pairs].transpose(2, 0, 1)
    table = cj.cause_effect(xs, ys, progress=False, **options).table
    right = (1 + np.sign(table.score) * stored["label"][:pairs]) / 2
    decided = table.direction != "undecided"
    shares = {"Accuracy": right, "Decided": decided, "Decided and wrong": decided & (right == 0), "Fits": table.fits}
    return {name: float(values.mean()) for name, values in shares.items()}


def percentages(shares: dict[str, float]) -> Row:
    return {name: f"{share:.0%}" for name, share in shares.items()}


def gan_distances(pair: CausalPair, ensemble: int, seed: int, checkpoint: Path) -> dict[str, np.ndarray]:
    """Return each judge's (2, ensemble) distances. The judges share their GANs through the checkpoint."""
    options = {"generator": "cgan", "ensemble": ensemble, "rng": [seed, pair.id], "checkpoint": checkpoint}
    return {
        judge: cj.cause_effect(pair.x, pair.y, judge=judge, independent=True, **options)._scores.members
        for judge in PAPER_SINGLE
    }


def table4_row(scorer: Scorer, name: str, judge: str, scores: np.ndarray, paper: int) -> Row:
    runs = np.average(scorer.right(scores, tie=1), -1, scorer.weights)
    return {
        "GANs": name,
        "Judge": judge.upper(),
        "Tied": scorer.share(scores == 0),
        "Ties by coin": scorer.accuracy(scores),
        "Ties to the first column": scorer.accuracy(scores, tie=1),
        "Worst and best run": f"{runs.min():.0%} to {runs.max():.0%}" if runs.ndim else "",
        "Paper": f"{paper}%",
    }


if __name__ == "__main__":
    sys.exit(script.main())
