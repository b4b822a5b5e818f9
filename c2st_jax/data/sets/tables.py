"""Several frames under one encoding."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from c2st_jax.data.frames import encode_frames, select_columns
from c2st_jax.data.sets.base import Request, SampleSet, new_set, set_fault


def read_tables(sets: dict[str, Any], request: Request) -> dict[str, SampleSet]:
    frames = _as_frames(sets)
    if request.exclude is not None:  # a column to leave out may be in only some of the frames
        known = pd.DataFrame(columns=list(dict.fromkeys(column for frame in frames.values() for column in frame)))
        kept = select_columns(known, known, columns=request.columns, exclude=request.exclude)[0].columns
        frames = {name: frame.loc[:, frame.columns.isin(kept)] for name, frame in frames.items()}
    first, whole = next(iter(frames.items()))
    for name, frame in frames.items():
        with _naming(first, name):
            columns = request.columns if request.exclude is None else None
            frames[name] = select_columns(whole, frame, columns=columns)[1]
    found = {name: new_set(name, frame.index, request) for name, frame in frames.items()}
    may_be_missing = np.any([frames[name].isna().any() for name in request.trusted], axis=0)
    for name, frame in frames.items():
        broken = frame.isin([np.inf, -np.inf]).to_numpy(bool) | (frame.isna().to_numpy() & ~may_be_missing)
        if broken.any():
            column = frame.columns[broken.any(0)][0]
            fault = f"has NaN or infinity in {broken.any(1).sum():,} of {len(frame):,} samples (column {column!r})"
            set_fault(name, found[name], fault, request, "Replace infinity with a number, or with NaN.")
    picked = {name: frame.iloc[found[name].positions] for name, frame in frames.items() if not found[name].fault}
    _check_pairs({name: frames[name].iloc[np.sort(found[name].positions)] for name in picked})
    real, *others = picked.values()
    with warnings.catch_warnings(action="ignore"):  # each pair has had its warnings
        encoded = encode_frames(real, pd.concat(others or [real], ignore_index=True))
    parts = np.split(np.concatenate([encoded.x, encoded.y]), np.cumsum([len(frame) for frame in picked.values()]))
    for name, rows in zip(picked, parts, strict=False):
        found[name].rows = rows
    return found


def _as_frames(sets: dict[str, Any]) -> dict[str, pd.DataFrame]:
    """Columns without names take those of the first frame, by position."""
    named = next((name for name, values in sets.items() if isinstance(values, pd.DataFrame)), next(iter(sets)))
    frames = {name: pd.DataFrame(values) for name, values in sets.items()}
    columns = frames[named].columns
    for name, values in sets.items():
        if not isinstance(values, pd.DataFrame):
            if frames[name].shape[1] != len(columns):
                raise ValueError(
                    f"{name} has {frames[name].shape[1]} columns and {named} has {len(columns)}. All need the same "
                    "features, with one row a sample."
                )
            frames[name] = frames[name].set_axis(columns, axis=1)
    return frames


def _check_pairs(frames: dict[str, pd.DataFrame]) -> None:
    """Encode each frame with the first, so that an error names the one at fault. A warning is given once."""
    (first, real), *others = frames.items()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for name, frame in others:
            with _naming(first, name):
                encode_frames(real, frame)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        warnings.warn(message, stacklevel=6)


@contextmanager
def _naming(x: str, y: str) -> Iterator[None]:
    """Put the sets' names in a message about the frames x and y."""
    try:
        yield
    except ValueError as error:
        found = re.sub(r"\b(?:(?<=in )[xy]\b|[xy](?= has ))", lambda m: x if m[0] == "x" else y, str(error))
        raise ValueError(found) from None
