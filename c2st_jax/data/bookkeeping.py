"""Finds the columns that only keep the books: ids, counters, times and per-run constants.

Such a column tells any two samples apart, even when the data agree, so it is left out. Every threshold is a heuristic.
"""

import re
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message
from c2st_jax.core.notes import note
from c2st_jax.data.cells import FEW_LEVELS
from c2st_jax.data.serial import rises_steadily
from c2st_jax.data.tables import listing

ID_NAME = re.compile(r"(?i:(^|[\W_])(id|idx|index|key|row|uuid|guid)$|^unnamed: 0$)|[a-z](Id|ID)$")
_TIME_NAME = re.compile(r"(?i)t|ts|time|date|datetime|epoch|step|iter|iteration|elapsed.*|.*timestamp.*|.*_(ts|at)")
_BIRTH_NAME = re.compile(r"(?i)birth|born|dob")
_LONGEST_PERIOD = np.timedelta64(3 * 365, "D")  # Unsorted dates that span more are no times of logging.
_FEWEST_ROWS = 8
_MOST_RUNS = 16  # of equal values, in a column that is a setting
_MOST_JUDGED = 2000  # cells of text


def bookkeeping_in_frames(frames: Sequence[pd.DataFrame]) -> list[Hashable]:
    """Return and note the columns to leave out. All stay if no other column varies.

    A lone frame is the reference of rows that are yet to come, at later times and with other ids.
    """
    kinds = {}
    for items in zip(*(frame.items() for frame in frames), strict=True):
        label = items[0][0]
        if kind := _kind(str(label), [_values(cells) for _, cells in items]):
            kinds[label] = kind
    others = [label for label in frames[0] if label not in kinds]
    return _noted(kinds, any(_varies([frame[label] for frame in frames]) for label in others)) if kinds else []


def _varies(parts: Sequence[pd.Series]) -> bool:
    return pd.concat([part.astype(str) for part in parts]).nunique(dropna=False) > 1


def bookkeeping_in_arrays(arrays: Sequence[np.ndarray], names: Sequence[Hashable]) -> list[Hashable]:
    """Do the same for arrays, whose first rows pick the columns that are worth a full pass."""
    if len(names) < 2:
        return []
    suspect = np.ones(len(names), bool)
    for rows in arrays:
        head = rows[:_FEWEST_ROWS].astype(np.float64)
        is_whole = (head == np.rint(head)).all(0) & (np.diff(np.sort(head, axis=0), axis=0) > 0).all(0)
        suspect &= is_whole | (head.min(0) >= 1e9) | (head[1:] >= head[:-1]).all(0) | (head[1:] <= head[:-1]).all(0)
    # A column that starts with one and the same value in every sample is neither a setting nor a counter.
    heads = np.concatenate([rows[:_FEWEST_ROWS] for rows in arrays])
    suspect &= (heads != heads[0]).any(0)
    kinds = {names[i]: _kind("", [rows[:, i] for rows in arrays]) for i in np.flatnonzero(suspect).tolist()}
    found = {name: kind for name, kind in kinds.items() if kind}
    others = [i for i, name in enumerate(names) if name not in found]
    return _noted(found, any((rows[:, others] != arrays[0][0, others]).any() for rows in arrays)) if found else []


def _noted(kinds: Mapping[Hashable, str], are_there_others: bool) -> list[Hashable]:
    if not are_there_others:  # If they are all there is, the difference is meant.
        return []
    for kind in dict.fromkeys(kinds.values()):
        labels = [label for label in kinds if kinds[label] == kind]
        subject, verb, it = ("Column", "was", "it") if len(labels) == 1 else ("Columns", "were", "them")
        fact = f"{subject} {listing(labels, 8)} {verb} left out as {kind}; name {it} in "
        note(Message(fact, Argument("columns"), f" to test {it}."))
    return list(kinds)


def _values(cells: pd.Series) -> np.ndarray:
    """Return the cells that are present, as numbers, as times, or else as objects."""
    cells = cells.dropna() if cells.hasnans else cells
    if isinstance(cells.dtype, pd.CategoricalDtype) and cells.cat.categories.dtype.kind == "M":
        cells = cells.astype(cells.cat.categories.dtype)
    if cells.dtype.kind in "biuf":
        return cells.to_numpy() if isinstance(cells.dtype, np.dtype) else np.array(cells.tolist())
    if cells.dtype.kind == "m":
        return cells.to_numpy("m8[us]").view(np.int64)
    if cells.dtype.kind == "M" or pd.api.types.infer_dtype(cells) in ("datetime", "date", "period"):
        dates = cells.astype("period[D]").dt.start_time if isinstance(cells.dtype, pd.PeriodDtype) else cells
        return pd.to_datetime(dates, utc=True, errors="coerce").dt.tz_localize(None).to_numpy("M8[us]")
    return cells.to_numpy(dtype=object)


def _kind(name: str, sides: list[np.ndarray]) -> str | None:
    """Return what a column is, from its values in each sample, or None if it is data."""
    kinds = {side.dtype.kind for side in sides}
    if not all(map(len, sides)) or max(map(len, sides)) < _FEWEST_ROWS:
        return None
    if kinds == {"M"}:
        varies = len(sides) == 1 or min(side.min() for side in sides) < max(side.max() for side in sides)
        are_periods = _lie_apart(sides) and min(map(np.ptp, sides)) < _LONGEST_PERIOD
        is_time = varies and (all(map(_is_monotone, sides)) or are_periods) and not _BIRTH_NAME.search(name)
        return "a timestamp" if is_time else None
    if kinds == {"O"}:
        if not all(pd.api.types.infer_dtype(side) in ("string", "bytes", "integer", "boolean") for side in sides):
            return None
        if _are_text_ids(name, sides):
            return "an id"
    elif not kinds <= set("biuf"):
        return None
    elif "b" not in kinds and (kind := _kind_of_numbers(name, sides)):
        return kind
    return "a constant of each run" if _are_settings(sides) else None


def _kind_of_numbers(name: str, sides: list[np.ndarray]) -> str | None:
    if not all(np.isfinite(side).all() for side in sides):
        return None
    is_whole = all((side[:64] % 1 == 0).all() and (side % 1 == 0).all() for side in sides)
    low, high = min(side.min() for side in sides), max(side.max() for side in sides)
    # These are the years 2001 to 2039, in any unit from seconds to nanoseconds.
    is_epoch = any(1e9 * ticks <= low < high < 2.2e9 * ticks for ticks in (1, 1e3, 1e6, 1e9))
    is_named, is_apart = _TIME_NAME.fullmatch(name) is not None, _lie_apart(sides)
    if is_epoch and is_apart and (is_named or high < 1.05 * low):
        return "a timestamp"
    if all(map(_is_monotone, sides)) and max(len(np.unique(side)) for side in sides) >= _FEWEST_ROWS:
        is_steady = all(map(rises_steadily, sides))
        if (is_named and is_epoch) or (is_apart and (is_epoch or (is_named and is_steady))):
            return "a timestamp"
        # Sorted measurements also rise, but by larger steps.
        is_dense = is_whole and all(abs(float(side[-1]) - float(side[0])) <= 3 * len(side) for side in sides)
        if all(map(_has_equal_steps, sides)) or (is_dense and is_steady and is_apart):
            return "a counter"
    if not is_whole:
        return None
    distinct = [np.unique(side) for side in sides]
    if all(len(values) == len(side) for values, side in zip(distinct, sides, strict=True)):
        is_dense = all(map(_nearly_consecutive, distinct)) or _nearly_consecutive(np.unique(np.concatenate(distinct)))
        if is_dense or ID_NAME.search(name):
            return "an id"
    return "an id" if ID_NAME.search(name) and _share_few(sides) else None


def _is_monotone(values: np.ndarray) -> bool:
    """A few rows of a log may be out of order."""
    rises, falls = np.count_nonzero(values[1:] > values[:-1]), np.count_nonzero(values[1:] < values[:-1])
    return bool(30 * min(rises, falls) <= max(rises, falls))


def _has_equal_steps(values: np.ndarray) -> bool:
    steps = np.diff(values.astype(np.float64))
    return len(steps) > 1 and steps[0] != 0 and bool(np.allclose(steps, steps[0], rtol=1e-3, atol=0))


def _lie_apart(sides: list[np.ndarray]) -> bool:
    """Return whether the range of some sample does not overlap that of the first."""
    return len(sides) == 1 or any(side.max() <= sides[0].min() or sides[0].max() <= side.min() for side in sides[1:])


def _nearly_consecutive(distinct: np.ndarray) -> bool:
    # Random integers this dense would repeat; a short column needs to be denser to show it.
    return bool(float(distinct[-1]) - float(distinct[0]) < len(distinct) * (2 if len(distinct) >= 40 else 1))


def _share_few(sides: list[np.ndarray]) -> bool:
    """Return whether the samples have many values, and some sample has mostly others than the first."""
    is_many = len(pd.unique(np.concatenate(sides))) > FEW_LEVELS
    return is_many and (len(sides) == 1 or any(pd.Series(side).isin(sides[0]).mean() < 0.5 for side in sides[1:]))


def _are_text_ids(name: str, sides: list[np.ndarray]) -> bool:
    """An id is one word with digits in it, of one length or of few forms, unless its column's name says what it is."""
    is_distinct = all(len(pd.unique(side)) >= 0.95 * len(side) for side in sides)
    if ID_NAME.search(name):
        return is_distinct or _share_few(sides)
    if not is_distinct:
        return False
    cells = pd.Series([str(cell).strip() for side in sides for cell in side[:_MOST_JUDGED]], dtype=object)
    if cells.str.fullmatch(r"\S*[0-9]\S*").mean() < 0.8 or cells.str.contains(r"[0-9]\.[0-9]|://").mean() > 0.5:
        return False  # These are words, amounts or addresses.
    return cells.str.len().nunique() == 1 or 4 * cells.str.replace("[0-9]+", "", regex=True).nunique() <= len(cells)


def _are_settings(sides: list[np.ndarray]) -> bool:
    """Return whether each sample is a few long runs of equal values, and some sample has none of the first's."""
    runs = [side[np.r_[True, side[1:] != side[:-1]]] for side in sides]
    for values, side in zip(runs, sides, strict=True):
        if len(values) > min(_MOST_RUNS, max(len(side) / _FEWEST_ROWS, 1)) or len(set(values.tolist())) < len(values):
            return False
    return any(set(values.tolist()).isdisjoint(runs[0].tolist()) for values in runs[1:])
