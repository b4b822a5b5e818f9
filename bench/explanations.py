"""How often `explain()` ranks every changed column above every other, and what it costs.

python -m bench.explanations ranking names cost first
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import warnings

import numpy as np
import pandas as pd

import c2st_jax as cj
from bench.frames import customers
from bench.sizes import in_a_new_process
from bench.timing import hardware, print_table, timed

METHODS = "auto", "c2st_nn", "c2st_knn", "c2st_trees", "me", "scf", "mmd_quadratic", "hotelling"
SIZES = (500, 500), (850, 170)
FREE = 4  # the last columns, which are independent of all others
FRAME_CHANGES = {
    "levels": {"region"},
    "rare level": {"region"},
    "missingness": {"income"},
    "dependent categories": {"plan", "device"},
    "one segment": {"score"},
}


def draw(rng, rows, d, correlation):
    z = rng.normal(size=(rows, d))
    for j in range(1, d - FREE):
        z[:, j] = correlation * z[:, j - 1] + np.sqrt(1 - correlation**2) * z[:, j]
    return z


# Each changes one standard normal column, given uniform noise. At strength 1 it is too faint to find.
MARGINAL = {
    "shift": lambda z, u, s: z + 0.15 * s,
    "scale": lambda z, u, s: z * 1.12**s,
    "zeros": lambda z, u, s: np.where(u < 0.01 * s, 0, z),
    "rounding": lambda z, u, s: np.round(z / (0.002 * s**2)) * 0.002 * s**2,
    "far rows": lambda z, u, s: z + 8 * (u < 0.008 * s),
    "skew": lambda z, u, s: z + 0.06 * s * (z**2 - 1),
}
# Each leaves every column's own law alone, and changes the first of the columns that it takes.
JOINT = {
    "correlation": (2, lambda z, u, s: np.sin(t := min(0.12 * s, 1.5)) * z[:, 1] + np.cos(t) * z[:, 0]),
    "coupled sizes": (2, lambda z, u, s: np.where(u < 0.1 * s, np.sign(z[:, 0]) * np.abs(z[:, 1]), z[:, 0])),
    "three-way sign": (
        3,
        lambda z, u, s: np.where(u < 0.15 * s, np.abs(z[:, 0]) * np.sign(z[:, 1] * z[:, 2]), z[:, 0]),
    ),
}
KINDS = "modest", "blatant", "redundant", "simultaneous", "dependence", "dependence beside a blatant change", "frames"


class NeverFound(Exception):
    pass


def least_found(changed):
    """The pair at the first strength, of a ladder, at which `auto` rejects at 0.001."""
    for strength in 1.35 ** np.arange(1, 12):
        if cj.two_sample_test(*changed(strength), rng=0).pvalue <= 0.001:
            return strength
    raise NeverFound


def planted(rng, kind):
    """A case whose changes `auto` can each find."""
    while True:
        with contextlib.suppress(NeverFound):
            return any_case(rng, kind)


def any_case(rng, kind):
    """x, y, the columns changed, and those that may rank anywhere."""
    n, m = SIZES[rng.integers(len(SIZES))]
    if kind == "frames":
        x, seed, change = customers(rng, n), rng.integers(2**32), rng.choice(list(FRAME_CHANGES))

        def pair(strength):
            return x, customers(np.random.default_rng(seed), m, change, 0.7 * strength)

        return *pair(least_found(pair)), FRAME_CHANGES[change], {"region"} if change == "one segment" else set()
    d, correlation = rng.choice([10, 40]), 0.97 if kind == "redundant" else rng.choice([0, 0.7])
    x, y, skewed = draw(rng, n, d, correlation), draw(rng, m, d, correlation), rng.random(d) < 0.3

    def seen(rows):
        return np.where(skewed, np.exp(np.clip(rows, -20, 20)), rows)

    def plant(target, values, factor=1):
        def pair(strength):
            rows = clean.copy()
            rows[:, target] = values(strength)
            return seen(x), seen(rows)

        y[:, target] = values(factor * least_found(pair))

    def plant_marginal(j, factor=1):
        change, u = MARGINAL[rng.choice(list(MARGINAL))], rng.random(m)
        plant(j, lambda strength: change(clean[:, j], u, strength), factor)

    clean, order = y.copy(), rng.permutation(d - FREE).tolist()
    factors = {"modest": [1], "blatant": [10] * 3, "simultaneous": [10, 1, 1], "redundant": [], "dependence": []}
    changed = order[: len(own := factors.get(kind, [10]))]
    for j, factor in zip(changed, own, strict=True):
        plant_marginal(j, factor)
    if kind == "redundant":
        changed = [0, 1, 2]
        y[:, changed] += rng.choice([0.5, 5])
    if kind.startswith("dependence"):
        (count, change), u = JOINT[rng.choice(list(JOINT))], rng.random(m)
        members = (d - 1 - np.arange(count)).tolist()
        plant(members[0], lambda strength: change(clean[:, members], u, strength))
        changed += members
    return seen(x), seen(y), set(changed), set()


def is_right(features, changed, free):
    return set([name for name in features.feature if name not in free][: len(changed)]) == changed


def ranking(arguments):
    rng, lines = np.random.default_rng(arguments.seed), []
    for kind in KINDS:
        for _ in range(arguments.cases):
            x, y, *truth = planted(rng, kind)
            found = {
                name: cj.two_sample_test(x, y, name, rng=rng).explain(progress=False) for name in arguments.methods
            }
            lines.append({"Change": kind} | {name: is_right(each.features, *truth) for name, each in found.items()})
    shares = pd.DataFrame(lines).groupby("Change", sort=False).mean()
    shares.loc["all"] = shares.mean()
    return shares.reset_index().to_dict("records")


def names(arguments):
    """The share of pairs from one law in which any column is said to have changed."""
    rng = np.random.default_rng(arguments.seed)
    laws = {
        "10 normal": lambda rows: draw(rng, rows, 10, 0),
        "40 correlated lognormal": lambda rows: np.exp(draw(rng, rows, 40, 0.9)),
        "10 sparse counts": lambda rows: rng.poisson(0.1 * np.exp(draw(rng, rows, 10, 0.7))),
        "A mixed frame": lambda rows: customers(rng, rows),
    }

    def any_named(law, n, m):
        return cj.two_sample_test(law(n), law(m), "hotelling", rng=rng).explain().features.changed.any()

    return [
        {"Columns": name} | {f"{n} / {m}": np.mean([any_named(law, n, m) for _ in range(200)]) for n, m in SIZES}
        for name, law in laws.items()
    ]


def cost(arguments):
    """A warm explanation, in warm tests."""
    lines = []
    for n, d in ((500, 10), (500, 1000), (10_000, 100), (100_000, 10)):
        x, y = np.random.default_rng(0).normal(size=(2, n, d))
        y[:, 0] += 1
        lines.append({"Rows a side": n, "d": d})
        for name in (name for name in arguments.methods if name != "hotelling" or d < n):
            rounds = []
            for _ in range(4 if n < 10_000 else 2):
                test, result = timed(cj.two_sample_test, x, y, name, rng=0)
                rounds.append((test, timed(result.explain, progress=False)[0]))
            test, explaining = map(statistics.median, zip(*rounds[1:], strict=True))
            lines[-1][name] = f"{explaining / test:.1f} ({explaining:.2g} s)"
        print(lines[-1], file=sys.stderr)
    return lines


_FIRST = """
import json, time, numpy as np, c2st_jax as cj
x, y = np.random.default_rng(0).normal(size=(2, 500, 10))
times = [time.perf_counter()]
result = cj.two_sample_test(x, y * 1.2, {name!r}, rng=0)
times.append(time.perf_counter())
result.explain(progress=False)
print(json.dumps(np.diff([*times, time.perf_counter()]).tolist()))
"""


def first(arguments):
    lines = []
    for name in arguments.methods:
        with tempfile.TemporaryDirectory() as store:
            test, explaining = in_a_new_process(_FIRST.format(name=name), store)
        lines.append({"Method": name, "First test, s": test, "Its explanation": explaining, "Ratio": explaining / test})
    return lines


def main():
    parts = {part.__name__: part for part in (ranking, names, cost, first)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--cases", type=int, default=30, help="of each kind")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    print(hardware(), end="\n\n")
    for name in arguments.parts:
        print_table(parts[name](arguments))


if __name__ == "__main__":
    main()
