"""Plans from pilot data. Rows are never drawn twice: repeats would let a test tell equal laws apart."""

import functools

import numpy as np
from scipy.special import ndtri

from c2st_jax.api.planning.runs import Answer, Runs, out_of_reach, with_interval
from c2st_jax.api.planning.search import reaches, search
from c2st_jax.problems import NumpySampler

_FURTHEST_MULTIPLE = 50
_RELABELLED_PILOTS, _RUNS_A_PILOT = 39, 12
# Evidence grows like sqrt(n) for a fixed statistic, and up to n while a test is still learning or has many terms.
_EXPONENTS = np.linspace(0.5, 1, 11)


def _evidence(pvalues: np.ndarray) -> np.ndarray:
    """The normal deviate that has this p-value."""
    return -ndtri(np.clip(pvalues, 1e-300, 0.999))


def _relabelled(
    rows: np.ndarray, x_rows: int, seed: int, rng: np.random.Generator, n: int, m: int, pilot: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pilot 0 is the user's. The others deal its rows out afresh."""
    order = np.random.default_rng([seed, 4, pilot]).permutation(len(rows)) if pilot else np.arange(len(rows))
    return rows[rng.permutation(order[:x_rows])[:n]], rows[rng.permutation(order[x_rows:])[:m]]


def _shows_a_difference(runs: Runs, size: int) -> bool:
    """A permutation test at 5% of the mean evidence over runs on the whole pilot."""
    # Twice the median of any p-values is a p-value, so a clear case needs no relabelling.
    if 2 * np.nanmedian(runs.pvalues(size, _RUNS_A_PILOT)) <= 0.005:
        return True
    x, y = runs.problem.x, runs.problem.y
    sampler = NumpySampler(functools.partial(_relabelled, np.concatenate([x, y]), len(x), runs.seed), {"pilot": 0})
    evidence = np.empty(0)
    for pilots in np.split(np.arange(_RELABELLED_PILOTS + 1), [6, 16]):
        study = runs.study(sampler, size, _RUNS_A_PILOT, sweep={"problem.pilot": pilots})
        evidence = np.append(evidence, np.nan_to_num(_evidence(study.pvalues)).mean(1))
        if (evidence >= evidence[0] - 1e-9).sum() > 0.05 * (_RELABELLED_PILOTS + 1):
            return False  # the remaining pilots cannot change that
    return True


def plan_from_pilot(runs: Runs, least: int, size: int, most: int) -> Answer:
    """`size` is the largest n that the pilot holds."""
    if not _shows_a_difference(runs, size):
        return out_of_reach("this test finds no difference in the pilot, and without one no size is enough", least)
    # Subsamples of up to half the pilot vary enough to stand for fresh draws.
    half = min(max(size // 2, least), most)
    if half < size and (half == most or reaches(runs, half)):
        return search(runs, least, half)
    sizes = np.unique(np.maximum(size // np.array([4, 2, 1]), least))
    pvalues = np.stack([runs.pvalues(int(n)) for n in sizes], axis=-1)
    medians = np.nanmedian(_evidence(pvalues)[runs.bootstrap_trials()], axis=1)
    # A median at a permutation floor (0.01 or below) says only that the evidence is at least that.
    floors = np.nanmin(pvalues, axis=0)
    uncensored = ((pvalues == floors).mean(0) < 0.5) | (floors > 0.01)
    kept = uncensored if uncensored.any() else np.arange(len(sizes)) == len(sizes) - 1
    needed = size * _multiple_needed(sizes[kept] / size, medians[:, kept], ndtri(runs.target) - ndtri(runs.alpha))
    if needed[0] > min(most, _FURTHEST_MULTIPLE * size):
        limit = min(most, _FURTHEST_MULTIPLE * size)
        return out_of_reach(f"the pilot's evidence grows too slowly to reach it by n = {limit:,}", limit)
    return with_interval(needed[0], needed[1:], half, extrapolated=bool(needed[0] > size))


def _multiple_needed(shares: np.ndarray, medians: np.ndarray, goal: float) -> np.ndarray:
    """Fit median evidence = height * share**exponent to each row of `medians`, and solve it for `goal`.

    A test with median evidence z and unit spread has power Phi(z - z_alpha).
    """
    curves = shares[None] ** _EXPONENTS[:, None]
    heights = medians @ curves.T / (curves**2).sum(1)
    errors = ((medians[:, None] - heights[..., None] * curves[None]) ** 2).sum(-1)
    best = errors.round(9).argmin(1)
    height = heights[np.arange(len(best)), best]
    return np.where(height > 1e-6, (max(goal, 0) / height.clip(1e-6)) ** (1 / _EXPONENTS[best]), np.inf)
