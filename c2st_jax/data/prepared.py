"""Gives the samples the same numeric columns: it reads their cells, drops what is no data, and encodes the rest."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import scipy

from c2st_jax.core.column import FREE_TEXT
from c2st_jax.core.errors import Argument, Message
from c2st_jax.core.notes import note
from c2st_jax.core.random import Stream
from c2st_jax.core.rescaling import coarsest_float, rounded_to
from c2st_jax.data.bookkeeping import ID_NAME, bookkeeping_in_arrays, bookkeeping_in_frames
from c2st_jax.data.cells import CellReader, fit_readers, read_cells
from c2st_jax.data.encoder import Encoder
from c2st_jax.data.tables import (
    Columns,
    as_frames,
    as_numeric,
    as_table,
    chosen_labels,
    common_width,
    in_pandas,
    is_table,
    listing,
    refuse_reordered_rows,
    require_finite,
    select_columns,
)

# This policy serves callers that deal with the holes themselves.
KEEP_HOLES = "keep holes"
_FIRST_ROWS = 8
_MOST_JUDGED = 2000  # rows


class Prepared(NamedTuple):
    """One sample in numeric columns. The fields that `Samples` also has mean the same here.

    `labels` is the user's index of the `rows`, `kept` marks them among those given, and `frame` is what was encoded.
    `ids` has the given rows of each column of ids that was left out, and whose values repeat.
    """

    rows: np.ndarray
    labels: pd.Index
    kept: np.ndarray
    features: list[Hashable]
    sources: list[Hashable]
    encoder: Encoder | None = None
    frame: pd.DataFrame = pd.DataFrame()
    readers: Mapping[Hashable, CellReader] = {}
    ids: Mapping[Hashable, pd.Series] = {}

    def at(self, places: np.ndarray) -> Self:
        """Keep the rows at these positions. If that is all of them in order, nothing is copied."""
        if np.array_equal(places, np.arange(len(self.rows))):
            return self
        frame = self.frame if self.encoder is None else self.frame.iloc[places]
        return self._replace(rows=self.rows[places], labels=self.labels[places], frame=frame)

    def only(self, wanted: np.ndarray) -> Self:
        """Keep only the rows that `wanted` marks among those that were given."""
        return self if wanted.all() else self.at(np.flatnonzero(wanted[self.kept]))._replace(kept=self.kept & wanted)


def prepare(
    given: Mapping[str, object],
    nan_policy: str = "raise",
    columns: Columns = None,
    exclude: Columns = None,
    keeps_all: bool = False,
) -> list[Prepared]:
    """Check samples, which come under the names that messages use. If any is a table, all are encoded together.

    Columns that only keep the books are left out, unless `columns` chooses them or `keeps_all` is set.
    """
    if nan_policy not in ("raise", "omit", "propagate", KEEP_HOLES):
        raise ValueError(f"nan_policy must be 'raise', 'omit' or 'propagate'; got {nan_policy!r}.")
    keeps_all = keeps_all or columns is not None or len(given) < 2
    if any(map(is_table, given.values())):
        prepared = _from_frames(select_columns(as_frames(given), columns, exclude), nan_policy, keeps_all)
    else:
        prepared = _from_arrays(given, nan_policy, columns, exclude, keeps_all)
    rows, sources = [sample.rows for sample in prepared], prepared[0].sources
    if nan_policy != "propagate" or prepared[0].encoder is not None:
        rows = _with_finite_ends(rows, sources)
    rows = _at_one_precision(rows, sources)
    return [sample._replace(rows=own) for sample, own in zip(prepared, rows, strict=True)]


def _from_arrays(
    given: Mapping[str, object], nan_policy: str, columns: Columns, exclude: Columns, keeps_all: bool
) -> list[Prepared]:
    refuse_reordered_rows(given.values())
    arrays = {name: as_table(values, name) for name, values in given.items()}
    precision = coarsest_float(getattr(given[name], "dtype", rows.dtype) for name, rows in arrays.items())
    width = common_width(arrays)
    chosen = chosen_labels(range(width), columns, exclude)
    if not keeps_all:
        tested = [rows if exclude is None else rows[:, np.array(chosen, int)] for rows in arrays.values()]
        if left_out := bookkeeping_in_arrays(tested, chosen):
            chosen = chosen_labels(chosen, None, left_out)
    numbers = np.array(chosen, int)
    places = slice(None) if columns is None and len(chosen) == width else numbers  # A slice copies nothing.
    first = next(iter(given.values()))
    features = [first.name] if isinstance(first, pd.Series) and first.name is not None else numbers.tolist()
    prepared = []
    for name, values in given.items():
        rows = rounded_to(arrays[name][:, places], precision)
        labels = values.index if isinstance(values, pd.Series) else pd.RangeIndex(len(rows))
        if nan_policy == "raise":
            require_finite(rows, name, features, allows_infinity=True)
        whole = Prepared(rows, labels, np.ones(len(rows), bool), features, features)
        prepared.append(whole.only(_kept_rows(rows, name, nan_policy)))
    return prepared


def _from_frames(frames: dict[str, pd.DataFrame], nan_policy: str, keeps_all: bool) -> list[Prepared]:
    readers = fit_readers(frames)
    frames = {name: read_cells(frame, readers) for name, frame in frames.items()}
    ids: dict[str, dict[Hashable, pd.Series]] = {name: {} for name in frames}
    if not keeps_all and (left_out := bookkeeping_in_frames(list(frames.values()))):
        for label in left_out:
            if ID_NAME.search(str(label)) and not all(frame[label].is_unique for frame in frames.values()):
                ids = {name: own | {label: frames[name][label]} for name, own in ids.items()}
        frames = select_columns(frames, None, left_out)
    kept = {name: _kept_rows(frame, name, nan_policy) for name, frame in frames.items()}
    frames = {name: frame[kept[name]] for name, frame in frames.items()}
    encoder = Encoder.fit(frames)
    for label, code in encoder.codes.items():
        if code.kind == FREE_TEXT:
            note(f"Column {label!r} is free text, and was compared by its words and characters.")
    shared = encoder.features, encoder.sources, encoder
    return [
        Prepared(encoder.transform(frame), frame.index, kept[name], *shared, frame, readers, ids[name])
        for name, frame in frames.items()
    ]


def _kept_rows(table: np.ndarray | pd.DataFrame, name: str, nan_policy: str) -> np.ndarray:
    kept = np.asarray(~np.asarray(pd.isna(table), bool).any(1)) if nan_policy == "omit" else np.ones(len(table), bool)
    if not kept.any():
        cause = "Every row has a missing value; exclude the empty columns." if len(kept) else "It needs at least 4."
        raise ValueError(f"{name} has no rows to test. {cause}")
    return kept


def _with_finite_ends(samples: list[np.ndarray], sources: Sequence[Hashable]) -> list[np.ndarray]:
    """Put infinite values beyond the finite ones of their column, by as much as those span. That keeps their order."""
    if not any(rows.dtype.kind == "f" and np.isinf(rows).any() for rows in samples):
        return samples
    pooled = np.concatenate(samples)
    columns = np.flatnonzero(np.isinf(pooled).any(0)).tolist()
    largest = float(np.finfo(pooled.dtype).max)
    for column in columns:
        values = pooled[:, column]
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
        span = high - low or max(abs(high), 1)
        np.clip(values, max(low - span, -largest), min(high + span, largest), out=values)
    labels = listing(dict.fromkeys(sources[column] for column in columns), 8)
    note(f"The infinite values of column {labels} count as values beyond all the others.")
    return np.split(pooled, np.cumsum([len(rows) for rows in samples])[:-1])


def _at_one_precision(samples: list[np.ndarray], sources: Sequence[Hashable]) -> list[np.ndarray]:
    """Round each column whose values are the same in all the samples, but in some have passed through float32."""
    if any(rows.dtype != np.float64 for rows in samples):
        return samples
    with np.errstate(over="ignore"):
        is_narrow = np.array([(rows[:_FIRST_ROWS].astype(np.float32) == rows[:_FIRST_ROWS]).all(0) for rows in samples])
    columns = []
    for column in np.flatnonzero(is_narrow.any(0) & ~is_narrow.all(0)).tolist():
        narrow, wide = (
            samples[i][:_MOST_JUDGED, column] for i in (is_narrow[:, column].argmax(), is_narrow[:, column].argmin())
        )
        rounded = rounded_to(wide, np.float32)
        if (np.isin(rounded, narrow) & (rounded != wide) & (np.abs(wide) < 2**24)).mean() > 0.1:
            columns.append(column)
    if columns:
        samples = [rows.copy() for rows in samples]
        for rows in samples:
            rows[:, columns] = rounded_to(rows[:, columns], np.float32)
        labels = listing((sources[column] for column in columns), 8)
        note(f"Column {labels} has passed through float32 in one sample, so all were compared at that precision.")
    return samples


def encoded_by(
    features: Callable[..., object], given: Mapping[str, object], columns: Columns, exclude: Columns, seed: int
) -> dict[str, object]:
    """Return what a user's encoder makes of each sample.

    It is called once, on all the rows in a random order, so it cannot learn their samples, and may be fitted to them.
    """
    if not callable(features):
        raise TypeError(
            Message(Argument("features"), f" must be a function from rows to an array; got {features!r:.60}.")
        )
    parts = [part if isinstance(part, list | tuple | np.ndarray) else in_pandas(part) for part in given.values()]
    if any(isinstance(part, pd.DataFrame) for part in parts) or columns is not None or exclude is not None:
        parts = list(select_columns(as_frames(given), columns, exclude).values())
    sizes = [part.shape[0] if hasattr(part, "shape") else len(part) for part in parts]  # type: ignore[arg-type]
    order = Stream.ENCODER_ORDER.generator(seed).permutation(sum(sizes))
    encoded = features(_pooled(parts, order))
    rows = pd.DataFrame(in_pandas(encoded)) if is_table(encoded) else as_numeric(encoded, "What features returned")
    if rows.shape[:1] != order.shape:
        fault = f" must return a row for each of the {len(order):,} that it is given; got shape {rows.shape}."
        raise ValueError(Message(Argument("features"), fault))
    rows = rows if isinstance(rows, pd.DataFrame) else rows.reshape(len(order), -1)
    note("The rows were compared by the features of the encoder that was given.")
    places = np.split(np.argsort(order), np.cumsum(sizes)[:-1])
    return {name: rows.take(own, axis=0) for name, own in zip(given, places, strict=True)}


def _pooled(parts: list[object], order: np.ndarray) -> object:
    """Return the rows of all the parts in this order, in the parts' own form, and with no index to tell them apart."""
    if all(isinstance(part, pd.DataFrame | pd.Series) for part in parts):
        return pd.concat(parts).iloc[order].reset_index(drop=True)
    if all(hasattr(part, "tocsr") for part in parts):
        return scipy.sparse.vstack(parts, format="csr")[order]
    if any(isinstance(part, list | tuple) for part in parts):
        rows = [row for part in parts for row in part]  # type: ignore[attr-defined]
        return [rows[place] for place in order]
    return np.concatenate([np.asarray(part) for part in parts])[order]
