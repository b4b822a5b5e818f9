"""What a new size, a new process and a long life cost. Each figure is a ratio of times from this one run."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

import c2st_jax as cj
from bench.timing import hardware, print_table, timed
from bench.work import UNIVARIATE, WORK

Rows = list[dict[str, Any]]


def _features(name: str) -> int:
    return 1 if name in UNIVARIATE else 10


def unseen_sizes() -> Rows:
    """30 calls at sizes never met, against the same calls again, once each capacity has been met."""
    rows, rng = [], np.random.default_rng(0)
    for name in cj.methods.NAMES:
        sizes = rng.choice(np.setdiff1d(np.arange(101, 2000), [500]), (30, 2), replace=False)
        pairs = [[rng.normal(size=(size, _features(name))) for size in pair] for pair in sizes]
        for size in (100, 500, 2000):
            cj.two_sample_test(*rng.normal(size=(2, size, _features(name))), name, rng=0)
        first, again = (sum(timed(cj.two_sample_test, *pair, name, rng=0)[0] for pair in pairs) for _ in range(2))
        rows.append(
            {"Method": name, "Unseen, ms a call": first / 0.03, "Repeated": again / 0.03, "Ratio": first / again}
        )
    return rows


def in_a_new_process(code: str, store: str, source: Path | None = None) -> Any:
    """What the code prints, as JSON. `source` is a checkout to import in place of this one."""
    command, environment = [sys.executable, "-c", code], os.environ | {"C2ST_CACHE": store}
    return json.loads(subprocess.check_output(command, env=environment, cwd=source))


_FIRST_CALL = """
import json, sys, time, numpy as np, c2st_jax as cj
x, y = np.random.default_rng(0).normal(size=(2, 500, {d}))
start = time.perf_counter()
cj.two_sample_test(x, y, {name!r}, rng=0)
print(json.dumps([time.perf_counter() - start, "flax" in sys.modules]))
"""


def first_calls() -> Rows:
    rows = []
    for name in ("auto", "c2st_nn", "c2st_knn", "c2st_trees", "me", "mmd_quadratic", "hotelling", "ks"):
        with tempfile.TemporaryDirectory() as store:
            code = _FIRST_CALL.format(name=name, d=_features(name))
            (empty, _), *later = (in_a_new_process(code, store) for _ in range(4))
        filled, flax = statistics.median(seconds for seconds, _ in later), any(imported for _, imported in later)
        rows.append({"Method": name, "Empty store, s": empty, "Filled": filled, "Ratio": filled / empty, "Flax": flax})
    return rows


_CURVE = """
import time, c2st_jax as cj
methods = [cj.methods.by_name(name, permutations=199) for name in ("c2st_nn", "me", "auto")]
start = time.perf_counter()
cj.power(cj.problems.MeanShift(2, 0.3), methods, n=range(50, 601, 50), trials=50, rng=0, progress=False)
print(time.perf_counter() - start)
"""


def curve(against: Path | None) -> Rows:
    with tempfile.TemporaryDirectory() as store:
        row = {"12 sizes of three methods, empty store, s": (ours := in_a_new_process(_CURVE, store))}
    if against is not None:
        theirs = in_a_new_process(_CURVE, "off", against)
        row |= {"The other checkout, s": theirs, "Ratio": theirs / ours}
    return [row]


_WARM = """
import json, sys, time, numpy as np, c2st_jax as cj
for line in sys.stdin:
    name, n, d, pairs, fields = json.loads(line)
    xs, ys = np.random.default_rng(0).standard_normal((2, pairs, n, d), np.float32)
    start = time.perf_counter()
    cj.batch_test(xs, ys, name, rng=0, **fields) if pairs > 1 else cj.two_sample_test(xs[0], ys[0], name, rng=0)
    print(1e3 * (time.perf_counter() - start) / pairs, flush=True)
"""


def warm(against: Path | None) -> Rows:
    """The rows of the speed table and some single calls, in turns with another checkout."""
    if against is None:
        return [{"Warm times": "need --against"}]
    cases = [(work.method, work.n, work.d, work.pairs // 4, work.fields or {}) for work in WORK.values()]
    cases += [(name, 100, 1, 1, {}) for name in ("c2st_nn", "me", "ks")] + [("auto", 500, 10, 1, {})]
    rows, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", _WARM]
        sides = [stack.enter_context(subprocess.Popen(command, cwd=source, **pipes)) for source in (None, against)]

        def ask(side: Any, case: tuple[Any, ...]) -> float:
            print(json.dumps(case), file=side.stdin, flush=True)
            return float(side.stdout.readline())

        for case in cases:
            with ThreadPoolExecutor(2) as pool:  # compile, untimed
                list(pool.map(ask, sides, [case] * 2))
            ours, theirs = np.array([[ask(side, case) for side in sides] for _ in range(7 if case[3] > 1 else 51)]).T
            work = f"{case[0]}, n = {case[1]}, d = {case[2]}{'' if case[3] > 1 else ', one call'}"
            rows.append({"Work": work, "ms a test": np.median(ours), "Times the other's": np.median(ours / theirs)})
    return rows


def _accuracy_by_tree(x: np.ndarray, y: np.ndarray) -> float:
    half = len(x) // 2
    training, held_out = np.concatenate([x[:half], y[:half]]), np.concatenate([x[half:], y[half:]])
    k = int(len(training) ** 0.5)
    votes = (cKDTree(training).query(held_out, k, workers=-1)[1] >= half).sum(1)
    return float(np.mean((2 * votes > k) == (np.arange(len(held_out)) >= len(x) - half)))


def neighbours() -> Rows:
    rows = []
    for d in (2, 3):
        for n in (2000, 5000, 20_000, 100_000):
            x, y = np.random.default_rng(0).normal(size=(2, n, d))
            y[:, 0] += 0.5
            accuracy = cj.c2st(x, y, "knn", rng=0).accuracy
            times = [(timed(cj.c2st, x, y, "knn", rng=0)[0], timed(_accuracy_by_tree, x, y)[0]) for _ in range(3)]
            ours, tree = (1e3 * statistics.median(column) for column in zip(*times, strict=True))
            both = f"{accuracy:.3f} / {_accuracy_by_tree(x, y):.3f}"
            rows.append({"d": d, "n": n, "C2ST-KNN, ms": ours, "cKDTree": tree, "Ratio": tree / ours, "Accuracy": both})
    return rows


def long_life() -> Rows:
    """1,000 calls at random sizes, methods and widths (Linux)."""
    rows, rng = [], np.random.default_rng(0)
    for call in range(1, 1001):
        name = str(rng.choice(cj.methods.NAMES))
        d, (n, m) = (
            1 if name in UNIVARIATE else rng.integers(1, 7),
            np.geomspace(20, 1000, 999, dtype=int)[rng.integers(999, size=2)],
        )
        cj.two_sample_test(rng.normal(size=(n, d)), rng.normal(size=(m, d)), name, rng=0)
        if call % 200 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            mappings = len(Path("/proc/self/maps").read_text().splitlines())
            rows.append({"Calls": call, "GB": pages * os.sysconf("SC_PAGE_SIZE") / 1e9, "Mappings": mappings})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="unseen, first, curve, warm, knn or life (default: all)")
    parser.add_argument("--against", type=Path, help="a checkout of another release, to compare with")
    arguments = parser.parse_args()
    print(hardware(), end="\n\n")
    parts = {"unseen": unseen_sizes, "first": first_calls, "curve": lambda: curve(arguments.against)}
    for name, measure in (
        parts | {"warm": lambda: warm(arguments.against), "knn": neighbours, "life": long_life}
    ).items():
        if not arguments.only or name in arguments.only:
            print_table(measure())


if __name__ == "__main__":
    main()
