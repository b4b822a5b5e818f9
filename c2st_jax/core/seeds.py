"""From a user's `rng` to the keys of each trial, and to the host's random streams."""

import enum
import numbers
from typing import Any

import numpy as np

Seed = int | np.random.Generator | np.random.SeedSequence | np.random.BitGenerator | None
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@enum.unique
class Stream(enum.IntEnum):
    """The uses of one seed on the host. Each has a number of its own, so that no two share their draws."""

    GROUP_BLOCKS = 1
    ESTIMATOR = 2
    FOLDS = 3
    PILOTS = 4
    BOOTSTRAP = 5
    CAUSAL_ROWS = 6
    CAUSAL_CONTEST = 7
    RANKED_ROWS = 8
    DISTANCE = 9
    BATCHES = 10
    CAUSAL_TIES = 11
    CONFIRMATION = 0xC0F1

    def generator(self, seed: int, *more: int) -> np.random.Generator:
        return np.random.default_rng([seed, self.value, *more])


def as_seed(rng: Any) -> int:
    """An integer that repeats the run. `rng` is anything that `numpy.random.default_rng` takes."""
    if isinstance(rng, numbers.Integral) and int(rng) >= 0:
        return int(rng)
    try:
        return int(np.random.default_rng(rng).integers(2**53))  # survives JSON readers that use doubles
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng must be None, an integer >= 0 or a NumPy generator; got {rng!r}.") from error


def trial_keys(seed: int, trials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Threefry key data, (trials, 2), for the problem and for the method.

    They depend on the seed and the trial's number alone: each is that step of a SplitMix64 stream.
    """
    streams = np.random.SeedSequence(seed).generate_state(2, np.uint64)
    state = streams[:, None] + trials.astype(np.uint64)[None] * _GOLDEN
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    words = np.stack([state >> np.uint64(32), state & np.uint64(0xFFFFFFFF)], axis=-1).astype(np.uint32)
    return words[0], words[1]
