"""`auto` against our other tests on many kinds of difference, at sizes where the best of them is not saturated."""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
from sklearn.datasets import load_breast_cancer

import c2st_jax as cj
from bench.timing import print_table
from c2st_jax.problems import Blobs, JaxSampler, MeanShift, Sinusoid, StudentT, VarianceShift

ROWS = 200
MULTIVARIATE = ["c2st_score", "c2st_knn", "mmd_quadratic", "me", "scf", "hotelling"]
UNIVARIATE = ["ks", "kuiper", "mann_whitney"]


def drawn(change: Any, d: int, key: jax.Array, n: int, m: int, size: float) -> tuple[jax.Array, jax.Array]:
    """Gaussian rows, changed by `size` in y and by zero in x."""
    normal_key, uniform_key = jax.random.split(key)
    z, u = jax.random.normal(normal_key, (n + m, d)), jax.random.uniform(uniform_key, (n + m, 1))
    return change(z[:n], u[:n], 0.0), change(z[n:], u[n:], size)


def on_a_curve(z: jax.Array, u: jax.Array, size: float) -> jax.Array:
    """A noisy closed curve in 30 dimensions, along which y's density waves."""
    angle = 2 * jnp.pi * u + size / 4 * jnp.sin(8 * jnp.pi * u)
    return jnp.cos(angle * (1 + jnp.arange(30) % 3) + jnp.arange(30) ** 2) + 0.2 * z


def cancer_rows(key: jax.Array, n: int, m: int, size: float) -> tuple[jax.Array, jax.Array]:
    """Disjoint benign tumours (30 measurements), of which a share of y's are swapped for malignant ones."""
    rows, benign = load_breast_cancer(return_X_y=True)
    kept, added = (jax.random.permutation(key, rows[benign == label]) for label in (1, 0))
    return kept[:n], jnp.where(jnp.arange(m)[:, None] < size * m, added[:m], kept[n : n + m])


CHANGES = {
    "skewness, d = 1": (1, lambda z, u, s: (z + s * (z**2 - 1)) / (1 + 2 * s**2) ** 0.5, [0.15, 0.22]),
    "lognormal shift, d = 30": (30, lambda z, u, s: jnp.exp(z + s * (jnp.arange(30) < 3)), [0.3, 0.4]),
    "dense small shifts, d = 30": (30, lambda z, u, s: z + s * jnp.cos(jnp.arange(30)), [0.1, 0.125]),
    "neighbours' correlation, d = 30": (
        30,
        lambda z, u, s: (z + s * jnp.roll(z, 1, 1)) / (1 + s**2) ** 0.5,
        [0.4, 0.6],
    ),
    "heavier tails, d = 30": (30, lambda z, u, s: z * (1 - 2 * s) ** 0.5 * (1 - u) ** -s, [0.15, 0.22]),
    "contamination, d = 30": (30, lambda z, u, s: jnp.where(u < s, z + 1.2, z), [0.04, 0.06]),
    "a curve in d = 30": (30, on_a_curve, [0.4, 0.55]),
}
CASES = {
    "mean shift, d = 1": (MeanShift(1), "shift", [0.22, 0.28], ROWS),
    "Student, d = 1": (StudentT(), "df", [2.7, 3.2], ROWS),
    "sinusoid, noise": (Sinusoid(1), "noise", [0.6, 0.75], ROWS),
    "sinusoid, frequency": (Sinusoid(), "frequency", [3.0, 5.0], ROWS),
    "Blobs": (Blobs(), "ratio", [4.0, 6.0], ROWS),
    "mean of 1 in 200": (MeanShift(200), "shift", [0.8, 1.0], ROWS),
    "variance of 1 in 200": (VarianceShift(200), "ratio", [6.0, 9.0], ROWS),
    **{
        name: (JaxSampler(functools.partial(drawn, change, d), {"size": 0.0}), "size", sizes, ROWS)
        for name, (d, change, sizes) in CHANGES.items()
    },
    "breast cancer, swapped rows": (JaxSampler(cancer_rows, {"size": 0.0}), "size", [0.06, 0.1], 170),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments, rows = parser.parse_args(), []
    for name, (problem, field, values, n) in CASES.items():
        methods = ["auto", *MULTIVARIATE, *(UNIVARIATE if name.endswith("d = 1") else [])]
        sweep = {field: values}
        study = cj.power(
            problem, methods, n=n, sweep=sweep, trials=arguments.trials, rng=arguments.seed, progress=False
        )
        for value, powers in study.table.pivot(index=field, columns="method", values="power").iterrows():
            others = powers.drop("auto")
            best = {"auto": powers["auto"], "Best other": others.max(), "Which": others.idxmax()}
            rows.append({"Difference": name, "Size": f"{field} {value:g}"} | best)
    print_table(rows)


if __name__ == "__main__":
    main()
