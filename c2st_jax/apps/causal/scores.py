"""What either generator reports of one pair."""

from typing import NamedTuple, Self

import numpy as np

FIT_LEVEL = 0.01
SHOWN_ROWS = 2048


class Scores(NamedTuple):
    """Arrays of two have x->y, then y->x. `generated` has an effect for each of `rows`, which are some of those `used`.

    `members` is (2, ensemble): the distance of each GAN, if there are any. With `favours_lumps`, the direction is
    undecided only because the seeming cause is lumpy.
    """

    distances: np.ndarray
    interval: tuple[float, float]
    fit_pvalues: np.ndarray
    rows: np.ndarray
    generated: np.ndarray
    used: int
    outliers: int
    seems_independent: bool
    members: np.ndarray = np.empty((2, 0))
    favours_lumps: bool = False

    def undecided(self) -> Self:
        return self._replace(interval=(min(self.interval[0], 0.0), max(self.interval[1], 0.0)))

    def swapped(self) -> Self:
        return self._replace(
            distances=self.distances[::-1],
            interval=(0 - self.interval[1], 0 - self.interval[0]),
            fit_pvalues=self.fit_pvalues[::-1],
            rows=self.rows[:, ::-1],
            generated=self.generated[::-1],
            members=self.members[::-1],
        )
