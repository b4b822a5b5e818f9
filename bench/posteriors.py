"""Measures the level and the power of `posterior_test`, over the whole prior and near one observation."""

import sys

import numpy as np

import c2st_jax as cj
from bench.runner import Row, Run, Script
from bench.support import two_moons

script = Script(__file__, __doc__)

OBSERVATION = np.array([-0.3, 0.2])
FAULTS = {"Exact": None, "Wrong at the observation": OBSERVATION, "Wrong elsewhere": np.array([0, -0.5])}
VIEWS = "2", "20, on a plane", "20, of which 18 are noise"


@script.part("local-posteriors")
def local(run: Run, trials: int = 200, seed: int = 1) -> None:
    """Check a posterior of two moons that has lost a mode in one small region, with 2 and with 20 values of x."""
    cases = [(view, fault) for view in VIEWS for fault in FAULTS]
    run.table("local-posteriors", [run.cell(rates, *case, trials, seed, key=case) for case in cases])


def seen_as(view: str, rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    """Return what the check is given of x. None of the views changes the posterior."""
    if view == VIEWS[1]:
        return np.tanh(x @ np.random.default_rng(0).normal(size=(2, 20)))
    return x if view == VIEWS[0] else np.c_[x, rng.normal(size=(len(x), 18))]


def rates(view: str, fault: str, trials: int, seed: int) -> Row:
    rng, found = np.random.default_rng([seed, VIEWS.index(view), list(FAULTS).index(fault)]), []
    for _ in range(trials):
        theta, x = two_moons.simulate(rng, 50_000)
        draws = two_moons.posterior(rng, x)
        if (place := FAULTS[fault]) is not None:
            draws = two_moons.with_one_moon(draws, x, place)
        given, (at,) = seen_as(view, rng, x), seen_as(view, rng, OBSERVATION[None])
        overall = cj.posterior_test(theta[:1000], given[:1000], draws[:1000], permutations=199, rng=rng)
        near = cj.posterior_test(theta, given, draws, at=at, permutations=199, rng=rng)
        found.append((overall.pvalue <= 0.05, near.pvalue <= 0.05, near.details["reach"]))
    overall, near, reach = np.mean(found, axis=0)
    return {"Values of x": view, "Posterior": fault, "Global": overall, "Local": near, "Reach": f"{reach:.2f}"}


if __name__ == "__main__":
    sys.exit(script.main())
