"""Plans from pilot data. Rows are never drawn twice: repeats would let a test tell equal laws apart."""

import functools
import math

import numpy as np
from scipy.special import chndtrix, ndtri

from c2st_jax.core.seeds import Stream
from c2st_jax.problems import NumpySampler
from c2st_jax.problems.pairable import swapped_on_coins
from c2st_jax.studies.planning.runs import Answer, Runs, out_of_reach, with_interval
from c2st_jax.studies.planning.search import reaches, search

FURTHEST_MULTIPLE = 50
_RELABELLED_PILOTS, _RUNS_A_PILOT = 39, 12
# A subsample varies less than a fresh draw, which overstates the power. At this share of the pilot it hardly does.
_SIMULATED_SHARE = 16


def _evidence(pvalues: np.ndarray) -> np.ndarray:
    """The normal deviate that has this p-value."""
    return -ndtri(np.clip(pvalues, 1e-300, 0.999))


def _relabelled(
    rows: np.ndarray, x_rows: int, seed: int, rng: np.random.Generator, n: int, m: int, pilot: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pilot 0 is the user's. The others deal its rows out afresh."""
    order = Stream.PILOTS.generator(seed, pilot).permutation(len(rows)) if pilot else np.arange(len(rows))
    return rows[rng.permutation(order[:x_rows])[:n]], rows[rng.permutation(order[x_rows:])[:m]]


def _swapped(
    x: np.ndarray, y: np.ndarray, seed: int, rng: np.random.Generator, n: int, m: int, pilot: int
) -> tuple[np.ndarray, np.ndarray]:
    """`_relabelled` for pairs."""
    x, y = swapped_on_coins(Stream.PILOTS.generator(seed, pilot), x, y) if pilot else (x, y)
    pairs = rng.permutation(len(x))[:n]
    return x[pairs], y[pairs]


def _shows_a_difference(runs: Runs, size: int) -> bool:
    """A permutation test at 5% of the mean evidence over runs on the whole pilot."""
    # Twice the median of any p-values is a p-value, so a clear case needs no relabelling.
    if 2 * np.nanmedian(runs.pvalues(size, _RUNS_A_PILOT)) <= 0.005:
        return True
    x, y, paired = runs.problem.x, runs.problem.y, runs.problem.paired
    swapped = functools.partial(_swapped, x, y, runs.seed)
    relabel = swapped if paired else functools.partial(_relabelled, np.concatenate([x, y]), len(x), runs.seed)
    sampler = NumpySampler(relabel, {"pilot": 0}, paired=paired)
    evidence = np.empty(0)
    for pilots in np.split(np.arange(_RELABELLED_PILOTS + 1), [6, 16]):
        study = runs.study(sampler, size, _RUNS_A_PILOT, sweep={"problem.pilot": pilots})
        evidence = np.append(evidence, np.nan_to_num(_evidence(study.pvalues)).mean(1))
        if (evidence >= evidence[0] - 1e-9).sum() > 0.05 * (_RELABELLED_PILOTS + 1):
            return False  # the remaining relabellings cannot change the verdict
    return True


def plan_from_pilot(runs: Runs, least: int, size: int, most: int) -> Answer:
    """`size` is the largest n that the pilot holds."""
    if not _shows_a_difference(runs, size):
        return out_of_reach("this test finds no difference in the pilot, and without one no size is enough", least)
    goal = ndtri(runs.target) - ndtri(runs.alpha / 2)
    answer = _solve(runs, least, size, most, goal)
    if answer.n is None:
        return answer
    # Add the pilot's own error: one standard deviation of its signal, which is goal * sqrt(size / n).
    error = ndtri(0.975) / (goal * math.sqrt(size / answer.n))
    above, below = (math.hypot(math.sqrt(answer.n / end) - 1, error) for end in answer.interval)
    high = math.ceil(answer.n / (1 - below) ** 2) if below < 1 else math.inf
    return answer._replace(interval=(max(math.floor(answer.n / (1 + above) ** 2), least), high))


def _solve(runs: Runs, least: int, size: int, most: int, goal: float) -> Answer:
    small = min(size // _SIMULATED_SHARE, most)
    if small >= least and (small == most or reaches(runs, small)):
        return search(runs, least, small)
    # The median is not biased in that way. Scale from the size where it is nearest to what the target needs.
    signals: dict[int, np.ndarray] = {}
    for n in sorted({max(size // share, least) for share in (_SIMULATED_SHARE, 4, 1)}):
        pvalues = runs.pvalues(n)
        if signals and np.nanmedian(pvalues) <= runs.floor(n):
            break  # the evidence is off the scale
        signals[n] = _signal(np.nanmedian(pvalues[runs.bootstrap_trials()], axis=1))
        if signals[n][0] >= goal:
            break
    anchor = min(reversed(signals), key=lambda n: abs(np.log((signals[n][0] + 1e-9) / goal)))
    needed = np.where(signals[anchor] > 0, anchor * (goal / signals[anchor].clip(1e-9)) ** 2, np.inf)
    if anchor < n and np.nanmedian(pvalues) <= runs.floor(n) and goal <= _signal(np.array(runs.floor(n))):
        needed = np.minimum(needed, n)
    if needed[0] > most:
        return out_of_reach(f"the pilot's evidence grows too slowly to reach it by n = {most:,}", most)
    return with_interval(needed[0], needed[1:], least, extrapolated=bool(needed[0] > size))


def _signal(median_pvalues: np.ndarray) -> np.ndarray:
    """The mean of a unit normal whose two-sided test has this median p-value. It grows like sqrt(n)."""
    deviates = _evidence(median_pvalues / 2)
    means = np.linspace(0, 4, 81)
    return np.where(deviates > 4, deviates, np.interp(deviates, np.sqrt(chndtrix(0.5, 1, means**2)), means))
