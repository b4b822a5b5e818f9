"""One of a user's columns over the pooled rows, and its values in words."""

import dataclasses
import datetime
import math
from collections.abc import Hashable
from typing import Self

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """The first `n` values are x's. NaN is missing, and a level is its number in `levels`.

    Dates and durations are in seconds. Dates, and integers too wide for a float, count from `origin`.
    """

    name: Hashable
    values: np.ndarray
    n: int
    kind: str = "numbers"
    levels: tuple[str, ...] = ()
    origin: int = 0

    @property
    def is_unordered(self) -> bool:
        return self.kind in ("text", "categories")

    @property
    def sides(self) -> tuple[np.ndarray, np.ndarray]:
        return self.values[: self.n], self.values[self.n :]

    def where(self, rows: np.ndarray) -> Self:
        """The rows of a boolean mask."""
        return dataclasses.replace(self, values=self.values[rows], n=int(rows[: self.n].sum()))

    def show(self, value: float, scale: float) -> str:
        """With the digits that tell apart values much closer than `scale`."""
        if self.levels:
            return self.levels[round(value)]
        if self.kind == "dates":
            unit = "D" if scale >= 3 * 86400 else "m" if scale >= 600 else "s"
            return str(np.datetime64(self.origin + round(value), "s").astype(f"M8[{unit}]")).replace("T", " ")
        if self.kind == "durations":
            return self.show_width(value)
        return f"{self.origin + round(value):,}" if self.origin else _number(value, scale)

    def show_width(self, width: float) -> str:
        if self.kind not in ("dates", "durations"):
            return _number(width, 0)
        if not 60 <= abs(width) < 3 * 86400:
            return f"{_number(width, 0)} s" if abs(width) < 60 else f"{_number(width / 86400, 0)} days"
        return "-" * (width < 0) + str(datetime.timedelta(seconds=round(abs(width))))


def _number(value: float, scale: float) -> str:
    extra = math.floor(math.log10(abs(value))) - math.floor(math.log10(scale)) if value and 0 < scale < math.inf else 0
    return f"{float(f'{value:.{min(3 + max(extra, 0), 15)}g}') + 0:,.15g}"
