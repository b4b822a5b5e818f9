"""Tables 1 and 2 of Lopez-Paz and Oquab, and the words and pixels behind them. A rerun resumes."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import CenteredNorm
from scipy import stats

import c2st_jax as cj
from bench import kernel_recipes
from bench.real_data import FACE_SHAPE, RealProblem, face_problems, nips_problems
from bench.timing import print_table

ALPHA = 0.01
METHODS = {
    **{name: cj.methods.by_name(name, n_locations=1) for name in ("me", "me_grid", "scf", "scf_grid")},
    **{name: cj.methods.by_name(name) for name in ("mmd_quadratic", "mmd_linear", "c2st_nn")},
}
KEPT = {"me": "locations", "c2st_nn": "discriminative_feature"}
PAPER = {
    "Bayes-Bayes": [0.012, 0.018, 0.012, 0.004, 0.022, 0.008, 0.002],
    "Bayes-Deep": [0.954, 0.034, 0.688, 0.180, 0.906, 0.262, 1.00],
    "Bayes-Learn": [0.990, 0.774, 0.836, 0.534, 1.00, 0.238, 1.00],
    "Bayes-Neuro": [1.00, 0.300, 0.828, 0.500, 0.952, 0.972, 1.00],
    "Learn-Deep": [0.956, 0.052, 0.656, 0.138, 0.876, 0.500, 1.00],
    "Learn-Neuro": [0.960, 0.572, 0.590, 0.360, 1.00, 0.538, 1.00],
    "Smile-Smile": [0.010, 0.012, 0.014, 0.002, 0.018, 0.008, 0.002],
    "Neutral-Smile": [0.998, 0.656, 1.00, 0.750, 1.00, 0.578, 0.997],
}


def stored(path: Path, compute: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The arrays of an earlier run, if there was one."""
    if not path.exists():
        arrays = compute()
        with path.with_suffix(".part").open("wb") as file:
            np.savez(file, **arrays)
        path.with_suffix(".part").replace(path)
    return dict(np.load(path))


def run(problem: RealProblem, name: str, trials: int, seed: int, out: Path) -> dict[str, np.ndarray]:
    """One method's p-values and kept detail on one problem."""

    def compute() -> dict[str, np.ndarray]:
        keep = [KEPT[name]] if name in KEPT else []
        source = cj.problems.Resample(problem.x, problem.y)
        study = cj.power(source, METHODS[name], n=problem.n, trials=trials, rng=seed, keep=keep, progress=False)
        return {"pvalues": study.pvalues[0], **study.details[0]}

    return stored(out / f"{problem.name}-{name}-{trials}-{seed}.npz", compute)


def recipe_rates(problem: RealProblem, trials: int, seed: int, out: Path) -> dict[str, float]:
    """The rejection rates of the authors' recipes."""
    recipes = kernel_recipes.recipes(text=problem.features is not None)

    def compute() -> dict[str, np.ndarray]:
        draws = problem.x, problem.y, problem.n, trials, seed
        return {name: kernel_recipes.pvalues(recipe, *draws) for name, recipe in recipes.items()}

    found = stored(out / f"{problem.name}-recipes-{trials}-{seed}.npz", compute)
    return {name: (pvalues <= ALPHA).mean() for name, pvalues in found.items()}


def forms_for_recipes(problem: RealProblem) -> list[RealProblem]:
    """The authors' SCF depends on the origin, and ours does not, so the faces are also centred."""
    if problem.y is None or problem.features is not None:
        return [problem]
    centre = np.concatenate([problem.x, problem.y]).mean(0)
    return [problem, RealProblem(f"{problem.name}-centred", problem.x - centre, problem.y - centre)]


def towards_y(problem: RealProblem, results: dict[str, np.ndarray]) -> np.ndarray:
    """The kept vectors' mean over trials, positive where y is larger."""
    if "discriminative_feature" in results:
        return results["discriminative_feature"].mean(0)
    # A location may settle on either sample's side, so each is turned to face y before averaging.
    x_mean, y_mean = problem.x.mean(0), problem.y.mean(0)
    offsets = results["locations"][:, 0] - (x_mean + y_mean) / 2
    return (offsets * np.sign(offsets @ (y_mean - x_mean))[:, None]).mean(0)


def words(problem: RealProblem, name: str, weights: np.ndarray) -> dict[str, Any]:
    order = np.argsort(weights)
    chosen = {"First group": order[:8], "Second group": order[::-1][:8], "Least": np.argsort(np.abs(weights))[:5]}
    return {"Problem": problem.name, "Test": name} | {k: ", ".join(problem.features[v]) for k, v in chosen.items()}


def draw_faces(weights: dict[str, np.ndarray], path: Path) -> None:
    figure, axes = plt.subplots(1, len(weights), figsize=(7, 3.6), layout="constrained")
    for ax, (name, values) in zip(axes, weights.items(), strict=True):
        ax.imshow(values.reshape(FACE_SHAPE), cmap="RdBu_r", norm=CenteredNorm())
        ax.set(title=f"{name}: {KEPT[name].replace('_', ' ')}", xticks=[], yticks=[])
    figure.suptitle("Mean over trials. Red pixels are brighter in a smiling face.")
    figure.savefig(path, dpi=80)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder of docs/experiments.md")
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/tables"), help="empty this folder to start afresh")
    arguments = parser.parse_args()
    trials, out = arguments.trials, arguments.out
    out.mkdir(parents=True, exist_ok=True)
    table, recipe_rows, word_rows, null_rejections = [], [], [], []
    for problem in (*nips_problems(arguments.data), *face_problems(arguments.data)):
        results = {name: run(problem, name, trials, arguments.seed, out) for name in METHODS}
        if any(np.isnan(result["pvalues"]).any() for result in results.values()):
            raise RuntimeError(f"Some trials of {problem.name} failed.")
        rejections = {name: int((result["pvalues"] <= ALPHA).sum()) for name, result in results.items()}
        cells = {
            k: f"{v / trials:.3f} ({p:.3f})" for (k, v), p in zip(rejections.items(), PAPER[problem.name], strict=True)
        }
        table.append({"Problem": problem.name, "n": problem.n, "d": problem.x.shape[1]} | cells)
        for form in forms_for_recipes(problem):
            rates = recipe_rates(form, trials, arguments.seed, out).items()
            recipe_rows.append(
                {"Problem": form.name} | {k: f"{rejections[k] / trials:.3f} ({v:.3f})" for k, v in rates}
            )
        if problem.y is None:
            null_rejections += rejections.values()
        elif problem.features is None:
            draw_faces({name: towards_y(problem, results[name]) for name in KEPT}, out / "smile_features.png")
        elif problem.name in ("Bayes-Neuro", "Bayes-Learn"):
            word_rows += [words(problem, name, towards_y(problem, results[name])) for name in KEPT]
    print(f"Rejection rates at alpha {ALPHA} over {trials} trials, with the paper's in brackets. Its data differ:")
    print("it has full texts and posed KDEF faces, where these are abstracts and news photographs.\n")
    print_table(table)
    print("The same, with the authors' recipes on these data in brackets.\n")
    print_table(recipe_rows)
    print_table(word_rows)
    allowed = stats.binom.isf(0.01 / len(null_rejections), trials, ALPHA)
    print(f"The null rows reject at most {max(null_rejections)} times; the Bonferroni bound at 1% is {allowed:.0f}.")
    return int(max(null_rejections) > allowed)


if __name__ == "__main__":
    sys.exit(main())
