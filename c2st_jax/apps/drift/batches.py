"""A reference and its batches, in one set of features. What does not fit that set is a finding."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy

from c2st_jax.apps.drift.scorers import FEWEST_ROWS
from c2st_jax.data.encoder import Encoder
from c2st_jax.data.prepare import Prepared, prepare
from c2st_jax.data.tables import Columns, as_frames, chosen_labels, is_table, listing, repeated

ADDED, REMOVED = "new column", "the column is gone"


class Batch(NamedTuple):
    """`rows` is None if there are too few to test. `misfits` has words for each column that cannot be tested."""

    name: Hashable
    size: int
    rows: np.ndarray | None
    misfits: dict[Hashable, str]


def as_named(batches: object) -> dict[Hashable, object]:
    if isinstance(batches, DataFrameGroupBy):
        # The column that names the batches would tell each of them from the reference.
        keys = batches.keys if isinstance(batches.keys, list) else [batches.keys]
        keys = [key for key in keys if isinstance(key, str | int)]
        batches = {name: frame.drop(columns=keys, errors="ignore") for name, frame in batches}
    if not isinstance(batches, Mapping | list | tuple):
        fix = "Write {'name': batch}." if is_table(batches) or hasattr(batches, "shape") else ""
        raise TypeError(f"batches must be a dict, a list or a pandas groupby; got a {type(batches).__name__}. {fix}")
    if not batches:
        raise ValueError("batches is empty. Give at least one.")
    return dict(batches.items() if isinstance(batches, Mapping) else enumerate(batches))


def read_batches(
    reference: object, batches: dict[Hashable, object], columns: Columns, exclude: Columns
) -> tuple[Prepared, list[Batch]]:
    titles = {name: f"batch {name!r}" for name in batches}
    first = as_frames({"reference": reference})["reference"]
    frames = {"reference": first} | {
        title: as_frames({"reference": first, title: batches[name]})[title] for name, title in titles.items()
    }
    kept = set(chosen_labels((label for frame in frames.values() for label in frame.columns), columns, exclude))
    for title, frame in frames.items():
        frames[title] = frame = frame.loc[:, np.array([label in kept for label in frame.columns], bool)]
        if twice := repeated(frame.columns):
            raise ValueError(f"{title} has duplicate columns named {listing(twice)}; rename or drop them")
    first = frames.pop("reference")
    if len(first) < FEWEST_ROWS or first.columns.empty:
        need = f"at least {FEWEST_ROWS} rows and a column"
        raise ValueError(f"The reference has {len(first)} rows and {first.shape[1]} columns to use. It needs {need}.")
    kinds = _kinds(first)
    misfits = {title: _misfits(first, kinds, frame) for title, frame in frames.items()}
    # Holes stand in for a misfit. Any values of the reference's own would make its rare levels look common.
    aligned = {
        title: frame.loc[:, np.array([label not in misfits[title] for label in frame.columns], bool)].reindex(
            columns=first.columns
        )
        for title, frame in frames.items()
        if len(frame) >= FEWEST_ROWS
    }
    prepared, *others = prepare({"reference": first} | aligned)
    rows = {title: other.rows for title, other in zip(aligned, others, strict=True)}
    return prepared, [Batch(name, len(frames[t]), rows.get(t), misfits[t]) for name, t in titles.items()]


def _kinds(frame: pd.DataFrame) -> dict[Hashable, str]:
    return {label: code.kind for label, code in Encoder.fit({"": frame}).codes.items()}


def _misfits(reference: pd.DataFrame, kinds: dict[Hashable, str], batch: pd.DataFrame) -> dict[Hashable, str]:
    found = {label: ADDED for label in batch.columns if label not in reference.columns}
    own = dict(batch.items())
    for label, before in reference.items():
        if (after := own.get(label)) is None:
            found[label] = REMOVED
        elif before.dtype != after.dtype or before.dtype == object:
            try:
                Encoder.fit({"reference": before.to_frame(), "batch": after.to_frame()})
            except ValueError:
                (kind,) = _kinds(after.to_frame()).values()
                found[label] = f"held {kinds[label]}, and now holds {'others' if kind == kinds[label] else kind}"
    return found
