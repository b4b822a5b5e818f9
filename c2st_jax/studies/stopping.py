"""The rule by which `precision=` stops each setting once its rejection rate is known well enough.

A setting is looked at after fixed numbers of trials. It stops at the first look at which both ends of its interval lie
within the precision of its rate. That depends on the setting's own leading trials alone, so it is the same in any
study, on any cluster, and after any restart.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from c2st_jax.core.fields import between
from c2st_jax.numerics.proportions import clopper_pearson

PRECISION = between(0.0005, 0.5)
# Stopping favours lucky runs, and takes the coverage of a 95% interval down to 94.5% at some rates. An interval that
# is computed at this confidence covers at least 95% at every rate. The tests work that out exactly.
CONFIDENCE = 0.96
# Looks are whole chunks of a CPU apart, and later a 32nd of the trials so far.
_CHUNK = 32


def most_trials(precision: float) -> int:
    """Return twice the trials that a rate of one half needs, which leaves room for half of them to fail."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    return 2 * math.ceil((z / (2 * precision)) ** 2 + 1 / precision)


def is_precise(rejections: np.ndarray, counted: np.ndarray, precision: float) -> np.ndarray:
    """Return whether each interval lies within the precision of its rate."""
    low, high = clopper_pearson(rejections, counted, CONFIDENCE)
    rate = rejections / np.maximum(counted, 1)
    return np.maximum(high - rate, rate - low) <= precision


def looks(most: int) -> list[int]:
    """Return the numbers of trials after which a setting may stop. The last is `most`."""
    counts = [min(_CHUNK, most)]
    while counts[-1] < most:
        counts.append(min(counts[-1] + _CHUNK * max(counts[-1] // _CHUNK**2, 1), most))
    return counts


class Stopping(NamedTuple):
    """Rates at the level `alpha` are wanted to within `precision`."""

    precision: float
    alpha: float

    def needed(self, pvalues: np.ndarray, finished: np.ndarray, at_least: np.ndarray) -> np.ndarray:
        """Return for each setting the first look, from `at_least` on, at which it has stopped or still could.

        So no trial up to that look is run in vain. The first two arguments are (settings, most trials) arrays.
        """
        *earlier, most = looks(pvalues.shape[1])
        needed = np.full(len(pvalues), most)
        is_open = np.ones(len(pvalues), bool)
        for look in earlier:
            rows = np.flatnonzero(is_open & (at_least <= look))
            known, is_known = pvalues[rows, :look], finished[rows, :look]
            rejections, unknown = (known <= self.alpha).sum(1), (~is_known).sum(1)
            counted = look - (np.isnan(known) & is_known).sum(1)
            # An interval is narrowest if the trials to come all go one way.
            could_stop = is_precise(np.stack([rejections, rejections + unknown]), counted, self.precision).any(0)
            needed[rows[could_stop]], is_open[rows[could_stop]] = look, False
            if not is_open.any():
                break
        return needed
