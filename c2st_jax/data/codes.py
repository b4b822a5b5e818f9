"""What it takes to turn one column into numbers, and the code of a column that holds them already."""

import datetime
import numbers
from collections.abc import Callable, Hashable
from decimal import Decimal
from functools import partial
from typing import NamedTuple, TypeGuard

import numpy as np
import pandas as pd

from c2st_jax.core.alignment import coarsest_float, rounded_to

_EXACT_INTEGERS = 2**53


class Code(NamedTuple):
    """How one column is encoded. `values` takes its present cells, and gives a column for each of `features`.

    Holes take `fill`. It is None if the column had none when fitted, and then no feature marks them.
    The last four fields are those of `Column`, which puts the values back into words.
    """

    kind: str
    features: list[str]
    values: Callable[[pd.Series], np.ndarray]
    unchanged: bool = False
    fill: float | None = None
    levels: tuple[str, ...] = ()
    origin: int = 0
    rare: int = 0
    zone: datetime.tzinfo | None = None

    @property
    def has_levels(self) -> bool:
        """Whether the features are indicators."""
        return self.kind in ("text", "categories")


def present(column: pd.Series) -> pd.Series:
    return column.dropna() if column.hasnans else column


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real | Decimal | np.bool_)


def pooled_median(parts: list[np.ndarray]) -> np.generic:
    pooled = np.concatenate(parts).ravel()
    return np.partition(pooled, middle := (len(pooled) - 1) // 2)[middle]


def fit_numbers(label: Hashable, parts: list[pd.Series]) -> Code:
    """Integers too wide for a float count from their pooled median, unless another sample has rounded them."""
    if precision := coarsest_float(part.dtype for part in parts):
        return Code("numbers", [str(label)], partial(_floats, precision), unchanged=True)
    floats = [part.to_numpy(dtype=np.float64) for part in parts]
    wide = all(np.isfinite(values).all() for values in floats) and any(map(_loses_digits, parts, floats))
    if wide:
        origin = int(pooled_median(floats).item())
        return Code("numbers", [str(label)], partial(_offsets, origin), origin=origin)
    are_flags = all(pd.api.types.infer_dtype(part) == "boolean" for part in parts)
    return Code("numbers", [str(label)], partial(_floats, None), unchanged=True, levels=("False", "True") * are_flags)


def _loses_digits(cells: pd.Series, floats: np.ndarray) -> bool:
    if cells.dtype.kind == "f":
        return False
    large = np.abs(floats) >= _EXACT_INTEGERS
    return bool(large.any()) and any(
        not isinstance(value, float) and abs(int(value)) > _EXACT_INTEGERS for value in cells[large].tolist()
    )


def _floats(precision: type | None, cells: pd.Series) -> np.ndarray:
    return rounded_to(cells.to_numpy(dtype=np.float64), precision)[:, None]


def _offsets(centre: int, cells: pd.Series) -> np.ndarray:
    return np.array([float((int(v) if isinstance(v, np.integer) else v) - centre) for v in cells.tolist()])[:, None]
