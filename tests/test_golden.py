"""What each built-in computes is on record. A change fails here until its `revision` is raised.

After raising it, run `make golden`. That adds new cases, and refuses to rewrite one whose revision is the same.
"""

import contextlib
import json
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from support import compiling, features_for, quick_only, short

import c2st_jax as cj
from c2st_jax.core.problem import HostProblem
from c2st_jax.problems.joint import JointProblem
from c2st_jax.suites.catalogue import read_published

RECORD = Path(__file__).parent / "fixtures" / "golden.json"
# Sizes and step counts follow rules that change with the rows, so each method also meets a larger pair.
SIZES = {"small": [(60, 50, None), (100, 100, 1)], "large": [(1500, 1100, None)]}
SAMPLERS = {
    "Resample": cj.problems.Resample(np.arange(40.0), -np.arange(50.0)),
    "JaxSampler": cj.problems.JaxSampler(lambda key, n, m: (jax.random.normal(key, (n,)), np.arange(m) * 1.0)),
    "JointResample": cj.problems.JointResample(np.arange(40.0), -np.arange(80.0).reshape(40, 2)),
    "JointJaxSampler": cj.problems.JointJaxSampler(lambda key, n: (jax.random.normal(key, (n,)), np.arange(n) * 1.0)),
    "JointNumpySampler": cj.problems.JointNumpySampler(lambda rng, n: (rng.normal(size=n), np.arange(n) * 1.0)),
    "NumpySampler": cj.problems.NumpySampler(lambda rng, n, m: (rng.normal(size=n), np.arange(m) * 1.0)),
}
PROBLEMS = {name: SAMPLERS.get(name) or getattr(cj.problems, name)() for name in cj.problems.__all__}
PROBLEMS |= {f"{name}, iid": getattr(cj.problems, name)(iid=True) for name in ("StudentT", "Sinusoid")}
PROBLEMS |= {f"Dependence, {kind}": cj.problems.Dependence(kind, 2) for kind in ("quadratic", "sinusoid", "spread")}
PROBLEMS |= {f"{name}, pooled": PROBLEMS[name].null() for name in ("MeanShift", *SAMPLERS)}
PROBLEMS |= {kind: cj.problems.OneFeature(kind) for kind in read_published("one_feature").problem}
PROBLEMS |= {kind: cj.problems.AwkwardNull(kind, 2) for kind in ("rare", "cauchy", "skewed", "collinear")}
PROBLEMS |= {tails: cj.problems.Elliptical(3, 2, 1, 0.5, 0.5, tails) for tails in ("t", "laplace")}
METHODS = {name: short(name) for name in cj.methods.NAMES}
METHODS["selected"] = cj.methods.SelectedC2ST([cj.methods.KnnC2ST(k=3), cj.methods.KnnC2ST(k=15)])
METHODS["permutation test"] = cj.methods.PermutationTest(lambda x, y: abs(x.mean(0) - y.mean(0)).max())
CASES = {f"{name}, {size}": (method, size) for name, method in METHODS.items() for size in SIZES}
CASES = {
    case: given for case, given in CASES.items() if given[1] == "small" or case.split(",")[0] not in cj.methods.MODERN
}
# Rounding tips the kinks that start on rows, which flips answers among many. c2st_score keeps the kinks.
CASES["c2st_nn, large"] = replace(METHODS["c2st_nn"], hidden=()), "large"
SCHEMES = {
    "pairs": lambda x, y, method: cj.two_sample_test(x, 0.9 * x + y / 3, method, paired=True, rng=3),
    "strata": lambda x, y, method: cj.two_sample_test(x, y, method, strata=(x[:, 0] > 0, y[:, 0] > 0), rng=3),
    "several": lambda x, y, method: cj.k_sample_test([x, y[:20], y[20:]], method, rng=3),
}
CASES |= {
    f"{name}, {kind}": (method, kind) for name, method in METHODS.items() for kind in SCHEMES if kind in method.schemes
}
CASES |= {name: (problem, None) for name, problem in PROBLEMS.items()}


def computed(case):
    node, size = CASES[case]
    if size is None:
        m = 20 if getattr(node, "paired", False) or isinstance(node, JointProblem) else 30
        if isinstance(node, HostProblem):
            x, y = node.sample_on_host(np.random.default_rng(3), 20, m)
        else:
            x, y = jax.jit(lambda key: node.sample(key, 20, m))(jax.random.key(3))
        return [float(np.cos(np.arange(rows.size)) @ np.ravel(rows)) for rows in (x, y)]
    values, rng, d = [], np.random.default_rng(3), features_for(case.split(",")[0])
    if size in SCHEMES:
        result = SCHEMES[size](rng.normal(size=(60, d)), rng.normal(0.2, 1.1, size=(60, d)), node)
        return [result.statistic, result.pvalue]
    for n, m, decimals in SIZES[size]:
        # On a grid many neighbours are equally far, and each processor's rounding would choose among them.
        decimals = None if case.startswith(("selected", "c2st_knn", "edge_count", "neighbours")) else decimals
        x, y = rng.normal(size=(n, d)), rng.normal(2 / n**0.5, 1.1, size=(m, d))
        result = cj.two_sample_test(
            *(rows if decimals is None else rows.round(decimals) for rows in (x, y)), node, rng=3
        )
        values += [result.statistic, result.pvalue]
    return values


def problem_with(case, recorded, values):
    """None if the record stands."""
    if recorded is None or recorded["revision"] < CASES[case][0].revision:
        return "is new, or its revision was raised. Run `make golden`"
    # Processors and versions of JAX round differently, which may move a p-value by a few permutations.
    close = np.isclose(values, recorded["values"], rtol=2e-3, atol=1e-6)
    close[1::2] |= bool(CASES[case][1]) & np.isclose(values, recorded["values"], rtol=0, atol=0.0021)[1::2]
    if not close.all() or recorded["revision"] != CASES[case][0].revision:
        return f"computes {values}, not {recorded['values']}. If that is meant, raise its revision"
    return None


@pytest.mark.cpu
@pytest.mark.parametrize("case", quick_only(CASES, [case for case in CASES if CASES[case][1] in (None, "small")]))
def test_a_built_in_computes_what_its_revision_did(case):
    """Checkpoints hold compiled trials, so a change that only they would show must count too."""
    is_modern = case.split(",")[0] in cj.methods.MODERN  # These are left to the check that the runners agree.
    for runner in (contextlib.nullcontext(), compiling())[: 1 if is_modern else 2]:
        with runner:
            found = problem_with(case, json.loads(RECORD.read_text()).get(case), computed(case))
        assert found is None, f"{case} {found}."


@pytest.mark.cpu
def test_a_small_change_is_noticed():
    case = "hotelling, small"
    recorded, values = json.loads(RECORD.read_text())[case], computed(case)
    assert "raise its revision" in problem_with(case, recorded, [1.01 * values[0], *values[1:]])


if __name__ == "__main__":
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    for name, (built_in, _) in CASES.items():
        now = computed(name)
        if name not in record or record[name]["revision"] < built_in.revision:
            record[name] = {"revision": built_in.revision, "values": [float(f"{value:.7g}") for value in now]}
        elif complaint := problem_with(name, record[name], now):
            sys.exit(f"{name} {complaint}.")
    RECORD.write_text(
        "{\n" + ",\n".join(f" {json.dumps(name)}: {json.dumps(record[name])}" for name in CASES) + "\n}\n"
    )
