"""The two maps of Figure 2 of Lopez-Paz and Oquab, and the ME objective on the same data."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import c2st_jax as cj


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/figure2.png"))
    out, rng = parser.parse_args().out, np.random.default_rng(0)
    shifted = rng.normal(size=(2000, 2)), rng.normal(size=(2000, 2)) + 1.5
    tails = rng.normal(size=5000), rng.standard_t(3, 5000) / 3**0.5
    figure, axes = plt.subplots(1, 3, figsize=(13.5, 3.8), layout="constrained")
    cj.c2st(*shifted, rng=0).explain().plot_map(ax=axes[0])
    cj.c2st(*tails, rng=0).explain().plot_map(ax=axes[1])
    cj.two_sample_test(*shifted, "me", n_locations=1, rng=0).explain().plot_objective(ax=axes[2])
    for ax, title in zip(
        axes, ["Shifted Gaussians", "Gaussian (x) against Student (y)", "Shifted Gaussians, ME"], strict=True
    ):
        ax.set_title(title)
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=85)
    print(f"Wrote {out}.")


if __name__ == "__main__":
    main()
