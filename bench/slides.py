"""The toy experiments of Jitkrittum et al.: power against the sample size, the dimension and the locations."""

import argparse
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from scipy import stats

import c2st_jax as cj
from c2st_jax.problems import Blobs, GaussianNull, MeanShift, VarianceShift

ALPHA, USUAL_N, USUAL_D = 0.01, 1000, 20
METHODS = {
    "me": cj.methods.MeanEmbedding(permutations=499),
    "scf": cj.methods.SmoothCF(permutations=499),
    "mmd_linear": cj.methods.LinearMMD(permutations=499),
    "mmd_quadratic": cj.methods.QuadraticMMD(permutations=499),
}
PROBLEMS = {
    "Null": GaussianNull(USUAL_D),
    "Mean shift 0.4": MeanShift(USUAL_D, 0.4),
    "Variance ratio 2": VarianceShift(USUAL_D, 2),
    "Blobs": Blobs(),
}
AXES: dict[str, dict[str, Any]] = {
    "n": {"n": [250, 500, 1000, 2000]},
    "d": {"n": USUAL_N, "sweep": {"d": [5, USUAL_D, 80]}},
    "n_locations": {"n": USUAL_N, "sweep": {"n_locations": [1, 5, 20]}},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("out/slides"), help="a rerun resumes from here")
    arguments = parser.parse_args()
    figure, grid = plt.subplots(len(AXES), len(PROBLEMS), figsize=(13, 8.5), layout="constrained")
    null_rates = []
    for column, (title, problem) in enumerate(PROBLEMS.items()):
        # The three studies of a problem share a checkpoint, and with it their common setting.
        shared = {"trials": arguments.trials, "alpha": ALPHA, "rng": 0, "checkpoint": arguments.out / str(column)}
        for ax, (varied, options) in zip(grid[:, column], AXES.items(), strict=True):
            if varied == "d" and isinstance(problem, Blobs):
                ax.remove()  # it has two features
                continue
            study = cj.power(problem, METHODS, progress=False, **options, **shared)
            study.table.to_csv(arguments.out / f"{column}-{varied}.csv", index=False)
            if isinstance(problem, GaussianNull):
                null_rates += study.table.power.tolist()
            study.plot(varied, ax=ax)
            ax.set_title(title)
            if ax is not grid[0, 0]:
                ax.get_legend().remove()
    figure.savefig(arguments.out / "slides.png", dpi=80)
    print(f"Wrote {arguments.out / 'slides.png'}, and a table for each panel.")
    most = round(max(null_rates) * arguments.trials)
    allowed = stats.binom.isf(0.01 / len(null_rates), arguments.trials, ALPHA)
    print(f"The null points reject at most {most} times; the Bonferroni bound at 1% is {allowed:.0f}.")
    return int(most > allowed)


if __name__ == "__main__":
    sys.exit(main())
