"""Limits are checked before anything is allocated, and the process is left as it was found."""

import itertools
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import c2st_jax as cj
from c2st_jax.core import limits
from c2st_jax.engine import devices as resources
from c2st_jax.engine import execution, numpy_runner
from c2st_jax.engine.programs import Program

NULL, X = cj.problems.MeanShift(), np.random.default_rng(0).normal(size=(40, 2))
SPARSE = scipy.sparse.csr_array((20_000, 50_000))


def power(problem=NULL, **options):
    return cj.power(problem, "ks", **{"n": 20} | options)


TOO_MUCH = {
    "trials": lambda: power(trials=10**9),
    "trials in all": lambda: power(trials=10**6, sweep={"shift": range(1000)}),
    "settings": lambda: power(sweep={"shift": range(40_000), "permutations": range(1, 40_000)}),
    "one long sweep": lambda: power(sweep={"shift": range(10**9)}),
    "an endless sweep": lambda: power(sweep={"shift": itertools.repeat(1)}),
    "sizes": lambda: power(n=range(10, 10**9)),
    "n": lambda: power(n=10**10),
    "n on the host": lambda: power(cj.problems.NumpySampler(lambda r, n, m: (r.random(n), r.random(m))), n=10**8),
    "d": lambda: power(cj.problems.MeanShift(10**10)),
    "workers": lambda: power(workers=10**6),
    "chunk_size": lambda: power(n=10**4, chunk_size=10**6),
    "sparse": lambda: cj.two_sample_test(SPARSE, SPARSE),
    "sparse, for this memory": lambda: cj.two_sample_test(SPARSE[:5000], SPARSE[:5000]),
    "a view": lambda: cj.two_sample_test(np.broadcast_to(0.0, (10**6, 10**6)), X),
    "a range": lambda: cj.two_sample_test(range(10**10), range(10**10)),
    "epochs": lambda: cj.c2st(X, X + 1, epochs=10**8),
    "hidden": lambda: cj.c2st(X, X + 1, hidden=(10**5, 10**5)),
    "steps": lambda: cj.two_sample_test(X, X + 1, "me", steps=10**10),
    "n_locations": lambda: cj.two_sample_test(X, X + 1, "scf", n_locations=10**4),
    "landmarks": lambda: cj.two_sample_test(X, X + 1, landmarks=10**9),
    "ensemble": lambda: cj.cause_effect(*X.T, judge="knn", ensemble=10**9),
    "image_size": lambda: cj.rank_models(X, {"a": X}, image_size=10**6),
    "max_n": lambda: cj.sample_size(NULL, max_n=10**12),
    "planned trials": lambda: cj.sample_size(NULL, trials=10**7),
}
for count, name in itertools.product((10**7, 10**8), ("hotelling", "auto", "c2st_score", "me", "mmd_quadratic")):
    TOO_MUCH[f"{count} of {name}"] = lambda a=name, b=count: cj.two_sample_test(X, X + 1, a, permutations=b)
    TOO_MUCH[f"{count} of {name}, paired"] = lambda a=name, b=count: cj.independence_test(*X.T, a, permutations=b)


@pytest.mark.cpu
@pytest.mark.parametrize("case", TOO_MUCH)
def test_the_impossible_is_refused_at_once(case, monkeypatch):
    monkeypatch.setattr(Program, "compile", lambda _: pytest.fail("it was let through"))
    monkeypatch.setattr(numpy_runner, "run_trial", lambda *_: pytest.fail("it was let through"))
    for module in (limits, resources, execution):
        monkeypatch.setattr(module, "host_memory", lambda: 4e9)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="limit"):
            TOO_MUCH[case]()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5e7


FORKED = """
import multiprocessing, resource, numpy as np, c2st_jax as cj
from c2st_jax.core.limits import host_memory
x, y = np.random.default_rng(0).normal(size=(2, 80))
CALLS = [
    lambda: cj.batch_test([x], [y], "ks"),
    lambda: cj.power(cj.problems.MeanShift(), "ks", n=20),
    lambda: cj.c2st(x, y),
    lambda: cj.cause_effect(x, y),
    lambda: cj.rank_models(x, {"a": y}),
    lambda: cj.sbibm_c2st(x, y),
    lambda: cj.two_sample_test(x, y),  # This needs no JAX.
]
def call(number):
    try:
        CALLS[number]()
    except RuntimeError as error:
        return str(error)
call(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map_async(call, range(len(CALLS))).get(40), sep="\\n")
resource.setrlimit(resource.RLIMIT_AS, (2**30, -1))
print(host_memory())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_process_is_told_to_spawn_and_ulimit_counts():
    *errors, memory = subprocess.run(
        [sys.executable, "-c", FORKED], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert ["'spawn') or joblib" in error for error in errors] == [True] * 6 + [False]
    assert int(memory) == 2**30
