"""A reference and its batches, in one set of features. What does not fit that set is a finding."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy

from c2st_jax.apps.drift.scorers import FEWEST_ROWS
from c2st_jax.data.encoder import Encoder
from c2st_jax.data.missing import infinite
from c2st_jax.data.prepare import Prepared, prepare
from c2st_jax.data.tables import Columns, as_frames, chosen_labels, is_table, listing, repeated

ADDED, REMOVED = "new column", "the column is gone"


class Batch(NamedTuple):
    """`rows` is None if there are too few to test. `misfits` has words for each column that cannot be tested."""

    name: Hashable
    size: int
    rows: np.ndarray | None
    misfits: dict[Hashable, str]


def group_keys(batches: object) -> list[Hashable]:
    """The columns by which a groupby names its batches. They would tell each from the reference."""
    if not isinstance(batches, DataFrameGroupBy):
        return []
    keys = batches.keys if isinstance(batches.keys, list) else [batches.keys]
    names = (key.key if isinstance(key, pd.Grouper) else getattr(key, "name", key) for key in keys)
    return [name for name in names if pd.api.types.is_hashable(name) and name in batches.obj.columns]


def as_named(batches: object) -> dict[Hashable, object]:
    if isinstance(batches, DataFrameGroupBy):
        batches = dict(iter(batches))
    if not isinstance(batches, Mapping | list | tuple):
        fix = "Write {'name': batch}." if is_table(batches) or hasattr(batches, "shape") else ""
        raise TypeError(f"batches must be a dict, a list or a pandas groupby; got a {type(batches).__name__}. {fix}")
    if not batches:
        raise ValueError("batches is empty. Give at least one.")
    return dict(batches.items() if isinstance(batches, Mapping) else enumerate(batches))


def read_batches(
    reference: object, batches: dict[Hashable, object], columns: Columns, exclude: Columns, keys: list[Hashable]
) -> tuple[Prepared, list[Batch]]:
    titles = {name: f"batch {name!r}" for name in batches}
    first = as_frames({"reference": reference})["reference"]
    frames = {"reference": first} | {title: _like(first, batches[name], title) for name, title in titles.items()}
    labels = (label for frame in frames.values() for label in frame.columns)
    kept = set(chosen_labels(labels, columns, exclude)) - set(keys)
    for title, frame in frames.items():
        frames[title] = frame = frame.loc[:, np.array([label in kept for label in frame.columns], bool)]
        if twice := repeated(frame.columns):
            raise ValueError(f"{title} has duplicate columns named {listing(twice)}; rename or drop them")
    first = frames.pop("reference")
    if len(first) < FEWEST_ROWS or first.columns.empty:
        need = f"at least {FEWEST_ROWS} rows and a column"
        raise ValueError(f"The reference has {len(first)} rows and {first.shape[1]} columns to use. It needs {need}.")
    # A column that is empty in the reference has the type of the first batch to fill it.
    models = {
        label: next((f[label] for f in (first, *frames.values()) if label in f and f[label].notna().any()), column)
        for label, column in first.items()
    }
    kinds = {label: _kind(column) for label, column in models.items()}
    misfits = {title: _misfits(models, kinds, frame) for title, frame in frames.items()}
    # A column that does not match is blanked. Copying the reference's values would make its rare levels look common.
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


def _like(reference: pd.DataFrame, batch: object, title: str) -> pd.DataFrame:
    if isinstance(batch, np.ndarray | list) and len(batch) == 0:
        return reference.iloc[:0]
    return as_frames({"reference": reference, title: batch})[title]


def _kind(*parts: pd.Series) -> str | None:
    """What they hold when read together. None if they cannot be, or hold nothing."""
    try:
        codes = Encoder.fit({str(i): part.to_frame(0) for i, part in enumerate(parts)}).codes
    except ValueError:
        return None
    return codes[0].kind if codes else None


def _fits(before: pd.Series, after: pd.Series, kind: str | None) -> bool:
    if before.dtype == after.dtype and before.dtype.kind in "biufmM":
        return True
    # Dates that are read as text beside one batch would be lost for all the others.
    return (both := _kind(before, after)) is not None and (kind != "dates" or both == "dates")


def _misfits(
    models: dict[Hashable, pd.Series], kinds: dict[Hashable, str | None], batch: pd.DataFrame
) -> dict[Hashable, str]:
    own = dict(batch.items())
    found = {label: ADDED for label in own if label not in models}
    unbounded = set(batch.columns[infinite(batch).any(0)])
    for label, before in models.items():
        if (after := own.get(label)) is None:
            found[label] = REMOVED
        elif label in unbounded:
            found[label] = "holds infinite values"
        elif kinds[label] and not _fits(before, after, kinds[label]):
            now = _kind(after)
            found[label] = f"held {kinds[label]}, and now holds {'others' if now in (None, kinds[label]) else now}"
    return found
