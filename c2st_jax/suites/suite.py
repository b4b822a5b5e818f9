"""What a suite is."""

from collections.abc import Mapping, Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.core import AbstractProblem

ALPHA = 0.05
CASE_KEYS = ["problem", "n", "m", "d", "value"]


class Published(NamedTuple):
    """A test's rejection rate at `ALPHA`."""

    rate: float
    trials: int


class Case(NamedTuple):
    """One problem at one size. `value` tells it from others of its `name` and size, if there are any."""

    name: str
    problem: AbstractProblem
    n: int
    m: int
    value: float | str = np.nan
    is_null: bool = False
    published: Mapping[str, Published] = {}

    @property
    def d(self) -> int:
        return self.problem.feature_count(self.n, self.m)

    @property
    def described(self) -> dict[str, object]:
        return dict(zip(CASE_KEYS, (self.name, self.n, self.m, self.d, self.value), strict=True))


class Suite(NamedTuple):
    """`source` is the short form of `credit`."""

    cases: Sequence[Case]
    source: str = ""
    credit: str = ""


def read_published(name: str) -> pd.DataFrame:
    with (resources.files(__package__) / "published" / f"{name}.csv").open(encoding="utf-8") as file:
        return pd.read_csv(file, comment="#")
