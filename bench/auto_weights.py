"""Fits the weights of the `auto` test for regret.

`calibrate` moves each problem of `auto_problems` to the strength at which today's weights find it half of the time, and
stores the power of our best other test there. `fit` measures every statistic's evidence on the same samples, and finds
weights of high power that are nowhere far behind that test. `fit --publish` writes them into the package.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import logsumexp, ndtri

import c2st_jax as cj
from bench.runner import Run, Script, resume, write_atomically
from bench.support.auto_problems import FEATURES, STRONGEST, Problem, problems
from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.limits import core_count
from c2st_jax.core.platform import local_devices
from c2st_jax.engine.chunks import to_capacity
from c2st_jax.engine.local import one_blas_thread
from c2st_jax.engine.numpy_runner import run_trial
from c2st_jax.engine.programs import Program
from c2st_jax.engine.reports import Outcomes
from c2st_jax.methods import Fused
from c2st_jax.methods.fused import weight_table as fitted
from c2st_jax.methods.fused.weights import FEATURE_COUNTS, Traits, floored, mix_of_counts

script = Script(__file__, __doc__)

T = TypeVar("T")

PERMUTATIONS = 199
# A problem's first trials only seek its strength, and the rest are kept.
SEEKING_TRIALS = 16
KEPT_TRIALS = 48
# The tests that split their rows, and those that are nearly the same as one of these, are left out to save time.
_RIVALS = ("hotelling", "energy", "mmd_fuse", "mmd_mahalanobis", "edge_count", "neighbours")
_OF_ONE_FEATURE = ("mann_whitney", "kuiper", "anderson_darling", "zhang")
RIVALS = {name: cj.methods.by_name(name, permutations=PERMUTATIONS) for name in _RIVALS + _OF_ONE_FEATURE}
RIVALS["mmd_median"] = cj.methods.QuadraticMMD(bandwidth="median", permutations=PERMUTATIONS)
# These weigh the squared regret, and the squares of the slopes and of the steps between numbers of features.
REGRET_PENALTY = 2.0
ROUGHNESS_PENALTY = 1e-4
# A statistic that the table lacks starts with a small weight, which depends on no trait.
NEW_STATISTIC = (-4,) * len(FEATURE_COUNTS) + (0,) * len(Traits._fields)
HEAD = '''"""Written by `python -m bench.auto_weights fit`. `weights.py` says what the numbers are."""

# fmt: off
'''


class Calibrated(NamedTuple):
    """A problem, its strength in each kept trial, and the power of the best other test on those trials."""

    problem: Problem
    strengths: list[float]
    rival: str
    rival_power: float


class Evidence(NamedTuple):
    """`sums` is (trials, statistics, relabellings), and `inputs` is what the table multiplies in each trial."""

    names: list[tuple[str, str]]
    sums: np.ndarray
    inputs: np.ndarray


@script.part()
def calibrate(run: Run, features: tuple[int, ...] = tuple(FEATURES), seed: int = 31) -> None:
    """Find each problem's strength, and its best other test."""
    for_each(functools.partial(calibrated, run, seed), features)


@script.part()
def fit(run: Run, features: tuple[int, ...] = tuple(FEATURES), seed: int = 31, steps: int = 8000) -> None:
    """Fit the weights, and show by how much the best other test then leads on those problems."""
    found = for_each(lambda d: run.cell(measure_all, calibrated(run, seed, d), key=d), features)
    cases = [case for d in features for case in calibrated(run, seed, d)]
    trials = Trials.of([evidence for part in found for evidence in part], cases)
    table = best_table(trials, steps)
    path = Path(fitted.__file__) if run.publishing else run.out / "weight_table.py"
    write_atomically(path, source(trials.names, table).encode())
    gaps = pd.DataFrame([case.problem for case in cases]).assign(gap=trials.power(table) - trials.rival_powers)
    gaps = gaps.pivot_table("gap", "change", "d", margins=True)
    run.table("fitted-gaps", gaps.round(2).rename(columns=str).reset_index().to_dict("records"))
    print(f"Wrote {path}.")


def for_each(function: Callable[[int], T], features: tuple[int, ...]) -> list[T]:
    if unknown := set(features) - set(FEATURES):
        raise SystemExit(f"There are no problems with {min(unknown)} features. Choose from {list(FEATURES)}.")
    with one_blas_thread(), ThreadPoolExecutor(core_count()) as pool:
        return list(pool.map(function, features))


def calibrated(run: Run, seed: int, d: int) -> list[Calibrated]:
    """This is kept apart from the run's cells, since it is still of use if the statistics or the weights change."""

    def climb_all() -> list[Calibrated]:
        surveyor = Surveyor(d)
        return [climb(problem, surveyor) for problem in problems(d, seed)]

    return resume(run.out / f"auto-problems-{seed}-{d}.pickle", climb_all)


class Surveyor:
    """Gives each statistic's evidence, summed over its places, and the traits of the pooled rows."""

    def __init__(self, d: int) -> None:
        self.capacity = next(rows for most, rows in ((50, 1024), (100, 512), (np.inf, 256)) if d <= most)
        example = np.zeros(2, np.uint32), self._batch(np.zeros((9, d)), np.zeros((9, d)))
        self._program = Program(self._measure, example, local_devices()[0], Path(__file__).read_text(), capacity=1024)
        jax.eval_shape(self._measure, *example)  # This finds the names, even if the program is in the store.

    def _batch(self, x: np.ndarray, y: np.ndarray) -> Batch:
        return Batch(to_capacity(np.concatenate([x, y]), self.capacity), (np.int32(len(x)), np.int32(len(y))))

    def _measure(self, words: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
        survey = Fused(permutations=PERMUTATIONS)._surveyor(jax.random.wrap_key_data(words), batch)(batch)
        members = survey.unweighted()
        self.names = members.names
        owns = np.float32(np.arange(len(members.names))[:, None] == members.statistic[None])
        return owns @ jnp.exp(jnp.minimum(members.evidence, 60)), jnp.stack(survey.traits)

    def __call__(self, rng: np.random.Generator, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        summed, traits = self._program(rng.integers(2**32, size=2, dtype=np.uint32), self._batch(x, y))
        return np.log(np.asarray(summed) + 1e-20), np.asarray(traits)


def climb(problem: Problem, surveyor: Surveyor) -> Calibrated:
    """Run a staircase, on which the strength falls after a rejection and rises otherwise, by ever smaller steps.

    The other tests race on the kept trials, and one that falls well behind the leader is dropped.
    """
    shape, strength = Shape(problem.n, problem.m, problem.d), 8 / min(problem.n, problem.m) ** 0.5
    table = np.array([fitted.TABLE.get(name, NEW_STATISTIC) for name in surveyor.names])
    racing = list(accepting(shape))
    strengths, own, verdicts = [], 0, {name: [] for name in racing}
    for trial in range(SEEKING_TRIALS + KEPT_TRIALS):
        rng = np.random.default_rng([problem.seed, trial])
        x, y = problem.sample(rng, strength)
        evidence, traits = surveyor(rng, x, y)
        log_weights = np.asarray(floored(table @ np.r_[mix_of_counts(problem.d), traits]))
        fused = logsumexp(evidence + log_weights[:, None], axis=0)
        rejected = (fused >= fused[0]).mean() <= 0.05
        if trial >= SEEKING_TRIALS:
            strengths.append(strength)
            own, key = own + rejected, rng.integers(2**32, size=2, dtype=np.uint32)
            for name in racing:
                verdicts[name].append(run_trial(RIVALS[name], x, y, shape, key, Outcomes()).pvalue[0] <= 0.05)
            lead = max([own, *(sum(verdicts[name]) for name in racing)])
            racing = [name for name in racing if lead - sum(verdicts[name]) < 3 + len(strengths) / 8]
        step = max(0.6 * 0.82**trial, 0.04)
        strength = min(strength * np.exp(-step if rejected else step), STRONGEST)
    best = max(verdicts, key=lambda name: (len(verdicts[name]), sum(verdicts[name])))
    return Calibrated(problem, strengths, best, (sum(verdicts[best]) + 0.5) / (len(verdicts[best]) + 1))


def accepting(shape: Shape) -> Iterator[str]:
    for name, method in RIVALS.items():
        with contextlib.suppress(ValueError):
            method.validate(shape)
            yield name


def measure_all(cases: list[Calibrated]) -> list[Evidence]:
    surveyor, found = Surveyor(cases[0].problem.d), []
    for problem, strengths, *_ in cases:
        rngs = [np.random.default_rng([problem.seed, SEEKING_TRIALS + trial]) for trial in range(KEPT_TRIALS)]
        surveys = (surveyor(rng, *problem.sample(rng, s)) for rng, s in zip(rngs, strengths, strict=True))
        sums, traits = map(np.stack, zip(*surveys, strict=True))
        inputs = np.c_[np.tile(mix_of_counts(problem.d), (KEPT_TRIALS, 1)), traits]
        found.append(Evidence(surveyor.names, sums.astype(np.float16), inputs))
    return found


@dataclasses.dataclass
class Trials:
    """The `Evidence` of all the problems, which are on the first axis. `odds` is the exponential of the sums."""

    names: list[tuple[str, str]]
    odds: np.ndarray
    inputs: np.ndarray
    present: np.ndarray
    rival_powers: np.ndarray
    importance: np.ndarray

    @classmethod
    def of(cls, found: list[Evidence], cases: list[Calibrated]) -> "Trials":
        names = list(dict.fromkeys(name for evidence in found for name in evidence.names))
        present = np.array([[name in evidence.names for name in names] for evidence in found])
        odds = np.zeros((len(found), KEPT_TRIALS, len(names), PERMUTATIONS + 1), np.float32)
        for own, evidence in zip(odds, found, strict=True):
            own[:, [names.index(name) for name in evidence.names]] = np.exp(np.float32(np.minimum(evidence.sums, 40)))
        inputs = np.float32([evidence.inputs for evidence in found])
        rival_powers, importance = np.array([(case.rival_power, case.problem.importance) for case in cases]).T
        return cls(names, odds, inputs, present, rival_powers, importance)

    def power(self, table: np.ndarray) -> np.ndarray:
        """Return each problem's power under these weights."""
        fused = np.asarray(_fused(table, self.odds, self.inputs, self.present))
        return ((fused >= fused[..., :1]).mean(-1) <= 0.05).mean(-1)


def _fused(table: jax.Array, odds: jax.Array, inputs: jax.Array, present: jax.Array) -> jax.Array:
    return jnp.log(jnp.einsum("pts,ptsb->ptb", jnp.exp(floored(inputs @ table.T, present[:, None])), odds))


def _loss(table: jax.Array, odds: jax.Array, inputs: jax.Array, present: jax.Array, rivals: jax.Array) -> jax.Array:
    """Return the mean of the squared regret, less the mean probit of the power.

    The regret is the gap to the best other test in probits, which is about proportional to the log of the ratio of the
    rows that the two need. Both the p-value and the verdict are smoothed, so that they have a gradient.
    """
    fused = _fused(table, odds, inputs, present)
    above = jax.nn.sigmoid((fused[..., 1:] - fused[..., :1]) / 0.12).sum(-1)
    powers = jax.nn.sigmoid(jnp.log(0.05 * (PERMUTATIONS + 1) / (0.5 + above)) / 0.3).mean(1)
    probits = jax.scipy.special.ndtri(0.02 + 0.96 * powers)
    levels, slopes = jnp.split(table, [len(FEATURE_COUNTS)], axis=1)
    roughness = (slopes**2).sum() + (jnp.diff(levels - levels.mean(0)) ** 2).sum()
    return (REGRET_PENALTY * jnp.maximum(rivals - probits, 0) ** 2 - probits).mean() + ROUGHNESS_PENALTY * roughness


def best_table(trials: Trials, steps: int, batch: int = 12) -> np.ndarray:
    """Minimise the loss by Adam, with a rate that falls to zero."""
    rng, rivals = np.random.default_rng(0), ndtri(trials.rival_powers)
    gradient = jax.jit(jax.grad(_loss))
    table = np.zeros((len(trials.names), trials.inputs.shape[-1]), np.float32)
    mean, square = np.zeros_like(table), np.zeros_like(table)
    for step in range(1, steps + 1):
        i = rng.choice(len(rivals), batch, p=trials.importance / trials.importance.sum())
        slope = np.asarray(gradient(table, trials.odds[i], trials.inputs[i], trials.present[i], rivals[i]))
        mean = 0.9 * mean + 0.1 * slope
        square = 0.99 * square + 0.01 * slope**2
        table = table - 0.06 * (1 - step / steps) * mean / (np.sqrt(square / (1 - 0.99**step)) + 1e-6)
    return table


def source(names: list[tuple[str, str]], table: np.ndarray) -> str:
    """Return the text of the module that holds the weights."""
    levels, slopes = np.split(table, [len(FEATURE_COUNTS)], axis=1)
    table = np.c_[levels - logsumexp(levels, axis=0), slopes].round(1) + 0  # Adding zero turns -0 into 0.
    rows = (", ".join(f"{value:g}" for value in row) for row in table)
    lines = [f'    ("{kind}", "{name}"): ({row}),\n' for (kind, name), row in zip(names, rows, strict=True)]
    return f"{HEAD}TABLE: dict[tuple[str, str], tuple[float, ...]] = {{\n{''.join(lines)}}}\n"


if __name__ == "__main__":
    sys.exit(script.main())
