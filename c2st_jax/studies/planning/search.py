"""Finds the size at which simulated power crosses the target. Each size is a compilation, so few are tried."""

import math

import numpy as np
from scipy.special import ndtri

from c2st_jax.studies.planning.runs import Answer, Runs, out_of_reach, with_interval

_FIRST_SIZE, _STRIDE, _SCOUTING_TRIALS = 64, 4, 48
_MOST_REFINEMENTS = 8
# The answer is read between two sizes at most this far apart, where the probit of the power is straight in sqrt(n).
_WIDEST_BRACKET = 1.8


def _probit(rejections: np.ndarray, trials: np.ndarray) -> np.ndarray:
    return ndtri((rejections + 0.25) / (trials + 0.5))


def _crossing(sizes: tuple[int, int], probits: np.ndarray, target: float) -> np.ndarray:
    """Where the line through (..., 2) probits meets the target, or infinity when it does not rise."""
    (left, right), rise = np.sqrt(sizes), probits[..., 1] - probits[..., 0]
    share = (ndtri(target) - probits[..., 0]) / np.where(rise > 0, rise, 1)
    return np.where(rise > 0, np.maximum(left + share * (right - left), 0) ** 2, np.inf)


def _on_ladder(n: float) -> int:
    """Sizes come from one ladder, so that later plans find them compiled."""
    return round(2 ** (round(4 * math.log2(n)) / 4))


def reaches(runs: Runs, n: int) -> bool:
    """Whether the power at n is on target. A few trials settle most sizes."""
    row = runs.row(n, _SCOUTING_TRIALS)
    if row.ci_low <= runs.target <= row.ci_high:
        row = runs.row(n)
    return bool(row.power >= runs.target)


def search(runs: Runs, least: int, most: int) -> Answer:
    n = min(max(_FIRST_SIZE, least), most)
    below, above = (None, n) if reaches(runs, n) else (n, None)
    for _ in range(_MOST_REFINEMENTS + int(math.log(most, _STRIDE)) + 2):
        if above is None and below == most:
            row = runs.row(most, 1)
            reason = f"at n = {most:,}, the largest size allowed, the power is {row.power:.2f}"
            return out_of_reach(f"{reason} (95% interval {row.ci_low:.2f} to {row.ci_high:.2f})", most)
        if below is None and above == least:
            return Answer(least, (least, least))
        if above is None or below is None:
            n = min(below * _STRIDE, most) if below else max((above or least) // _STRIDE, least)
        elif above > _WIDEST_BRACKET * below and above > below + 1:
            n = _next_size(runs, below, above)
        else:
            break
        below, above = (below, n) if reaches(runs, n) else (n, above)
    assert below is not None
    assert above is not None
    pvalues = np.stack([runs.pvalues(n) for n in (below, above)], axis=-1)[runs.bootstrap_trials()]
    probits = _probit((pvalues <= runs.alpha).sum(1), (~np.isnan(pvalues)).sum(1))
    sizes = _crossing((below, above), probits, runs.target)
    return with_interval(
        float(np.clip(sizes[0], below / _WIDEST_BRACKET, min(above * _WIDEST_BRACKET, most))), sizes[1:], least
    )


def _next_size(runs: Runs, below: int, above: int) -> int:
    """A size just past the expected crossing, on the side where the bracket is loose."""
    rows = [runs.row(n, 1) for n in (below, above)]
    probits = _probit(*np.array([(row.rejections, row.trials - row.failed) for row in rows]).T)
    guess = float(np.clip(_crossing((below, above), probits, runs.target), below, above))
    size = guess * 1.2 if above / guess > guess / below else guess / 1.2
    # Two sizes too close together could not give a slope.
    return int(np.clip(_on_ladder(np.clip(size, 1.35 * below, above / 1.35)), below + 1, above - 1))
