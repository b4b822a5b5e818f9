"""Text and categories as indicators, or as their place in a declared order."""

import datetime
import hashlib
import itertools
import unicodedata
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.core.alignment import coarsest_float, rounded_to
from c2st_jax.data.codes import Code, is_number

# The levels with an indicator of their own, and the groups that the others share: always, and when there is room.
FEW_LEVELS, MOST_LEVELS, _FEW_GROUPS, MOST_GROUPS = 24, 100, 8, 32
_FEWEST_TELLING_ROWS = 5


class Levels(NamedTuple):
    """The pooled levels in the order of their names, each pooled row's number among them, and each value's."""

    names: np.ndarray
    numbers: np.ndarray
    number_of: dict[Hashable, int]


def pool_levels(parts: list[pd.Series]) -> Levels:
    codes, values = pd.factorize(np.concatenate([part.to_numpy(dtype=object) for part in parts]))
    precision = coarsest_float(getattr(part.dtype, "categories", part).dtype for part in parts)
    # Sorted names, not first appearances, order the levels and break ties between their counts.
    numbers, names = pd.factorize(np.array([_name(value, precision) for value in values], object), sort=True)
    return Levels(names, numbers[codes], dict(zip(values, numbers.tolist(), strict=True)))


def _name(value: object, precision: type | None) -> str:
    """One name for values that mean the same, such as 1, 1.0 and True, or b"UP" and "UP"."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if not is_number(value):
        return str(pd.Timestamp(value) if isinstance(value, datetime.date | np.datetime64) else value)
    number = value if precision is None else rounded_to(np.array(float(value)), precision).item()
    return str(int(number)) if float(number).is_integer() else str(float(number))


def commonest(counts: np.ndarray, most: int = MOST_LEVELS) -> np.ndarray:
    """The numbers of the levels that are worth an indicator each."""
    if len(counts) <= FEW_LEVELS:
        return np.arange(len(counts))
    order = np.argsort(-counts, kind="stable")[:most]
    return np.sort(order[counts[order] >= np.where(np.arange(len(order)) < FEW_LEVELS, 2, _FEWEST_TELLING_ROWS)])


def fit_levels(label: Hashable, parts: list[pd.Series], kind: str, room: int) -> Code:
    """`room` is the features that the column should keep within.

    Rare levels that favour one sample still unbalance the random group that they share. Those seen once cannot,
    and would only blur it, so they have a feature apart.
    """
    names, numbers, number_of = pool_levels(parts)
    counts, groups = np.bincount(numbers), int(np.clip(room // 4, _FEW_GROUPS, MOST_GROUPS))
    own = commonest(counts, int(np.clip(room - groups, FEW_LEVELS, MOST_LEVELS)))
    slots = np.full(len(names), len(own) + groups)
    slots[counts > 1] = [len(own) + _hash(name) % groups for name in names[counts > 1]]
    slots[own] = np.arange(len(own))
    shared = [*(f"rare (group {group + 1})" for group in range(groups)), "seen once"]
    features = [*(f"{label}={name}" for name in names[own]), *(f"{label} is {words}" for words in shared)]
    levels = [*names[own], *shared]
    used, slots = np.unique(slots, return_inverse=True)
    slot_of = dict(zip(number_of, slots[list(number_of.values())].tolist(), strict=True))
    values = partial(_indicators, slot_of, len(used))
    return Code(
        kind,
        [features[slot] for slot in used],
        values,
        levels=tuple(levels[slot] for slot in used),
        rare=int((used >= len(own)).sum()),
    )


def _hash(name: str) -> int:
    # A CRC would deal names such as a1, a2, a3 out evenly, and so cancel their differences.
    return int.from_bytes(hashlib.blake2b(name.encode(errors="replace"), digest_size=4).digest())


def _look_up(place_of: dict[Hashable, int], unknown: float, cells: pd.Series) -> np.ndarray:
    codes, values = pd.factorize(cells.to_numpy(dtype=object))
    return np.array([place_of.get(value, unknown) for value in values])[codes, None]


def _indicators(slot_of: dict[Hashable, int], width: int, cells: pd.Series) -> np.ndarray:
    return _look_up(slot_of, -1, cells) == np.arange(width)


def fit_order(label: Hashable, parts: list[pd.Series]) -> Code | None:
    """None unless one sample declares an order that holds every level, and no other contradicts it."""
    orders = [order for part in parts if (order := _declared_order(part))]
    if not orders:
        return None
    longest = max(orders, key=len)
    place_of = {level: place for place, level in enumerate(longest)}
    shared = ([place_of[level] for level in order if level in place_of] for order in orders)
    agree = all(a < b for places in shared for a, b in itertools.pairwise(places))
    code = Code("ordered levels", [str(label)], partial(_look_up, place_of, np.nan), levels=tuple(map(str, longest)))
    return code if agree and not any(np.isnan(code.values(part)).any() for part in parts) else None


def _declared_order(cells: pd.Series) -> list[Hashable]:
    if isinstance(cells.dtype, pd.ArrowDtype) and getattr(cells.dtype.pyarrow_dtype, "ordered", False):
        cells = cells.array.__arrow_array__().to_pandas()
    return list(cells.dtype.categories) if getattr(cells.dtype, "ordered", False) else []
