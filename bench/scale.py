"""Time and peak memory at a usual size and at ten times that, each in a fresh process (Linux)."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import c2st_jax as cj
from bench.timing import hardware, print_table, timed

SINGLE_CALLS = [
    ("c2st_knn", 5000, 10, {}),
    ("mmd_quadratic", 5000, 10, {"bandwidth": "median"}),
    ("auto", 20_000, 40, {}),
    *((name, 100_000, 10, {}) for name in ("c2st_nn", "me", "mmd_linear", "hotelling")),
    *((name, 100_000, 1, {}) for name in ("ks", "mann_whitney")),
]


def single_call(size: int, name: str, d: int, fields: dict[str, Any]) -> None:
    x, y = np.random.default_rng(0).normal(size=(2, size, d))
    y[:, 0] += 1
    y = y[:5000] if name == "auto" else y
    if not cj.two_sample_test(x, y, name, rng=0, **fields).pvalue <= 0.01:
        raise RuntimeError(f"{name} missed a shift of one standard deviation on {size} rows.")


def study(size: int) -> None:
    cj.power(cj.problems.MeanShift(2, 0.3), "c2st_nn", n=500, trials=size, rng=0, progress=False)


def _measure(function: Any, *arguments: Any) -> tuple[float, float]:
    return timed(function, *arguments)[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def at_two_sizes(label: str, function: Any, size: int, *arguments: Any) -> dict[str, Any]:
    row: dict[str, Any] = {"Work": label, "Size": f"{size:,}"}
    for factor, suffix in ((1, ""), (10, " at 10x")):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row[f"s{suffix}"], row[f"GB{suffix}"] = pool.submit(_measure, function, factor * size, *arguments).result()
    return row


if __name__ == "__main__":
    rows = [at_two_sizes(f"{name}, d = {d}", single_call, n, name, d, fields) for name, n, d, fields in SINGLE_CALLS]
    rows.append(at_two_sizes("trials of a c2st_nn study, n = 500", study, 2000))
    print(hardware(), end="\n\n")
    print_table(rows)
