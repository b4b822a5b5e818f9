"""Measures what a user waits for: first calls, repeated calls, and the size from which compiling pays."""

import bisect
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import c2st_jax as cj
from bench.runner import ROOT, Row, Run, Script, significant
from bench.support.timing import run_in_new_process, seconds_of
from bench.support.work import UNIVARIATE, WORK, Work
from c2st_jax.engine.numpy_runner import suits_numpy

script = Script(__file__, __doc__)

# Each call is at 500 rows a side and d = 10. Where there are two statements, the first is not timed.
CALLS = {
    "`auto`": ["test(x, y)"],
    "`auto` at another d": ["test(x, y)", "test(x[:, 1:], y[:, 1:])"],
    "`auto` with other permutations": ["test(x, y)", "test(x, y, permutations=1199)"],
    "`explain()`": ["result = test(x, y)", "result.explain(progress=False)"],
    **{f"`{name}`": [f"test(x[:, 0], y[:, 0], {name!r})"] for name in UNIVARIATE},
    "`ks`, 500 and 400 rows": ["test(x[:, 0], y[:400, 0], 'ks')"],
    "MMD at the median": ["test(x, y, 'mmd_quadratic', bandwidth='median')"],
    **{
        f"`{name}`": [f"test(x, y, {name!r})"]
        for name in ("energy", "hotelling", "c2st_knn", "c2st_trees", "c2st_nn", "me")
    },
    "`total_variation`": ["cj.total_variation(x, y, rng=0)"],
    "`drift_report`, two batches": ["cj.drift_report(x, [y, z], rng=0, progress=False)"],
    "`feature_tests`": ["cj.feature_tests(x, y, rng=0)"],
    "`k_sample_test`, three samples": ["cj.k_sample_test([x, y, z], rng=0)"],
    "`independence_test`": ["cj.independence_test(x[:, :5], y[:, :5], rng=0)"],
}
# This prints the seconds of the first call, and the median of the repeats that fit in a second.
FIRST_CALL = """
import functools, json, statistics, time, numpy as np, c2st_jax as cj
x, y, z = np.random.default_rng(0).normal(size=(3, 500, 10))
test = functools.partial(cj.two_sample_test, rng=0)
{before}
seconds = []
while len(seconds) < 4 or sum(seconds[1:]) < 1:
    start = time.perf_counter()
    {call}
    seconds.append(time.perf_counter() - start)
print(json.dumps([seconds[0], statistics.median(seconds[1:])]))
"""
IMPORT = """
import time, jax, jax.numpy, pandas
start = time.perf_counter()
import c2st_jax
print(time.perf_counter() - start)
"""
# A peer is an import and a call.
MEAN_GAP = "lambda a, b, axis: ((a.mean(axis) - b.mean(axis)) ** 2)"
PEERS = {
    "`auto`": ("import c2st_jax as cj", "cj.two_sample_test(x, y, rng=0)"),
    "`energy`": ("import c2st_jax as cj", "cj.two_sample_test(x, y, 'energy', rng=0)"),
    "`hotelling`, one feature": ("import c2st_jax as cj", "cj.two_sample_test(x[:, 0], y[:, 0], 'hotelling', rng=0)"),
    "SciPy's `permutation_test` of the means, one feature": (
        "from scipy.stats import permutation_test",
        f"permutation_test((x[:, 0], y[:, 0]), {MEAN_GAP}, n_resamples=999, alternative='greater')",
    ),
    "`pted`, the energy test": ("from pted import pted", "pted(x, y, permutations=999, two_tailed=False)"),
    "`kerneltests`, MMDAgg at its defaults": ("import kt", "kt.two_sample(x, y)"),
    "`kerneltests`, MMD-FUSE at its defaults": ("import kt", "kt.two_sample(x, y, 'mmdfuse')"),
    "`zidstats`, ZID": ("from zidstats import zid_test", "zid_test(x, y, n_perm=999, seed=0)"),
}
PEER_CALL = """
import json, time, numpy as np
x, y = np.random.default_rng(0).normal(size=(2, 500, 10))
start = time.perf_counter()
{}
imported = time.perf_counter()
{}
print(json.dumps([imported - start, time.perf_counter() - imported]))
"""
# Each method is timed with these features, at the most rows that run on NumPy.
LINES = {
    "auto": 10,
    "hotelling": 10,
    "energy": 10,
    "mmd_quadratic": 10,
    "c2st_knn": 10,
    "c2st_trees": 10,
    "c2st_nn": 10,
    "me": 10,
    "ks": 1,
}
AT_THE_LINE = """
import json, time, numpy as np, c2st_jax as cj
from c2st_jax.engine import numpy_runner
x, y = np.random.default_rng(0).normal(size=(2, {n}, {d}))
if {d} == 1:
    x, y = x.round(2), y.round(2)  # Ties are the slow case of a rank test.
if {compiled}:
    numpy_runner.numpy_load = lambda task, shape: np.inf
seconds = []
for _ in range(2):
    start = time.perf_counter()
    cj.two_sample_test(x, y, {name!r}, rng=0)
    seconds.append(time.perf_counter() - start)
print(json.dumps(seconds))
"""
CURVE = """
import time, c2st_jax as cj
methods = [cj.methods.by_name(name, permutations=199) for name in ("c2st_nn", "me", "auto")]
start = time.perf_counter()
cj.power(cj.problems.MeanShift(2, 0.3), methods, n=range(50, 601, 50), trials=50, rng=0, progress=False)
print(time.perf_counter() - start)
"""
# This times each piece of work that it reads, and prints the milliseconds of a test.
WARM_SERVER = """
import json, sys, time, numpy as np, c2st_jax as cj
for line in sys.stdin:
    name, n, d, pairs, fields = json.loads(line)
    xs, ys = np.random.default_rng(0).standard_normal((2, pairs, n, d), np.float32)
    start = time.perf_counter()
    cj.batch_test(xs, ys, name, rng=0, **fields)
    print(1e3 * (time.perf_counter() - start) / pairs, flush=True)
"""


@script.part("first-call", "whole-process")
def first(run: Run, against: Path, rounds: int = 3) -> None:
    """Time first and repeated calls in new processes with an empty store, in turns with another checkout."""

    def medians(code: str) -> np.ndarray:
        return np.median([[with_empty_store(code, checkout) for checkout in (None, against)] for _ in range(rounds)], 0)

    rows: list[Row] = []
    for title, (*before, call) in CALLS.items():
        code = FIRST_CALL.format(before="".join(before), call=call)
        (ours, again), (theirs, theirs_again) = run.cell(medians, code, key=title)
        first_call = {"First call, s": ours, "The other's, s": theirs, "Times as fast": theirs / ours}
        rows.append({"Call": title, **first_call, "Repeated, ms": 1e3 * again, "Times as long": again / theirs_again})
    run.table("first-call", rows)

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]

    def whole_example(checkout: Path) -> float:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"C2ST_CACHE": folder, "PYTHONPATH": str(checkout.resolve())}
            command = [sys.executable, "-c", example]
            return seconds_of(subprocess.run, command, cwd=folder, env=environment, check=True, capture_output=True)

    times = {
        "`import c2st_jax`, after JAX and pandas": medians(IMPORT),
        "The README's example": np.median([[whole_example(ROOT), whole_example(against)] for _ in range(rounds)], 0),
    }
    rows = [{"Work": work, "s": a, "The other's, s": b, "Times as fast": b / a} for work, (a, b) in times.items()]
    run.table("whole-process", rows)


@script.part("first-call-peers", peers=("scipy", "pted", "kerneltests", "zidstats"))
def peers(run: Run, rounds: int = 5) -> None:
    """Time the import and the first call of ours and of other packages, each in a new process."""
    seconds = np.median(
        [[with_empty_store(PEER_CALL.format(*peer)) for peer in PEERS.values()] for _ in range(rounds)], 0
    )
    rows: list[Row] = [
        {"Test": title, "Import, s": imported, "First call, s": called, "Both, s": imported + called}
        for title, (imported, called) in zip(PEERS, seconds, strict=True)
    ]
    run.table("first-call-peers", rows)


@script.part("numpy-line")
def line(run: Run) -> None:
    """Find the most rows that each method runs on NumPy, and time both runners there, in new processes."""
    rows: list[Row] = []
    for name, d in LINES.items():
        method = cj.methods.by_name(name)
        n = bisect.bisect(
            range(1, 10**7), False, key=lambda n, m=method, d=d: not suits_numpy([(m, cj.Shape(n, n, d), 1)])
        )
        (ours, again), (compiled, compiled_again) = (
            with_empty_store(AT_THE_LINE.format(name=name, n=n, d=d, compiled=compiles)) for compiles in (False, True)
        )
        on_numpy = {"NumPy, first, s": ours, "NumPy, again, s": again}
        row = {"Method": f"`{name}`", "Rows a side": significant(n, 2), **on_numpy}
        rows.append(row | {"Compiled, first, s": compiled, "Compiled, again, s": compiled_again})
    run.table("numpy-line", rows)


def with_empty_store(code: str, checkout: Path | None = None) -> list[float] | float:
    with tempfile.TemporaryDirectory() as store:
        return run_in_new_process(code, store, checkout)


@script.part()
def curve(run: Run, against: Path | None = None) -> None:
    """Time a power curve of three methods over 12 sizes with an empty store, and in another checkout if given."""
    ours = with_empty_store(CURVE)
    row: Row = {"12 sizes of three methods, empty store, s": ours}
    if against is not None:
        theirs = run_in_new_process(CURVE, "off", against)
        row |= {"The other checkout, s": theirs, "Ratio": theirs / ours}
    run.table("curve", [row])


@script.part()
def warm(run: Run, against: Path) -> None:
    """Time the rows of the speed table in turns with another checkout."""
    batches = [work._replace(pairs=work.pairs // 4) for work in WORK.values()]
    command = [sys.executable, "-c", WARM_SERVER]
    rows: list[Row] = []
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                subprocess.Popen(command, cwd=checkout, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            for checkout in (None, against)
        ]
        for work in batches:
            with ThreadPoolExecutor(2) as pool:  # Both sides compile at once, untimed.
                list(pool.map(milliseconds, servers, [work, work]))
            ours, theirs = np.transpose([[milliseconds(server, work) for server in servers] for _ in range(7)])
            rows.append(
                {"Work": work.title, "ms a test": np.median(ours), "Times the other's": np.median(ours / theirs)}
            )
    run.table("warm", rows)


def milliseconds(server: subprocess.Popen[str], work: Work) -> float:
    print(json.dumps([work.method, work.n, work.d, work.pairs, work.fields or {}]), file=server.stdin, flush=True)
    return float(server.stdout.readline())


if __name__ == "__main__":
    sys.exit(script.main())
