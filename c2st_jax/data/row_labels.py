"""Arguments that label the rows, such as `groups`: the labels themselves, or the columns that hold them."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message, warn
from c2st_jax.data.tables import Columns, also_excluding, as_frames, is_table, listing


class RowLabels(NamedTuple):
    """What was given as `argument`, for each sample by name."""

    argument: str
    given: dict[str, object]

    def checked(self, sizes: list[int]) -> list[np.ndarray]:
        arrays = [*map(_as_array, self.given.values())]
        for name, labels, rows in zip(self.given, arrays, sizes, strict=True):
            if labels.shape != (rows,):
                need = f"one label for each of the {rows} rows of {name}"
                raise ValueError(f"{self.argument} needs {need}; got shape {labels.shape}.")
        return arrays

    def present(self, sizes: list[int], nan_policy: str) -> list[np.ndarray]:
        """For each sample, which rows have a label. Unless they may be omitted, all must."""
        fix = Message("Give those rows a label, or drop them with ", Argument("nan_policy", "omit"), ".")
        arrays = self.checked(sizes) if nan_policy == "omit" else self.complete(sizes, fix)
        return [~pd.isna(labels) for labels in arrays]

    def complete(self, sizes: list[int], fix: str) -> list[np.ndarray]:
        arrays = self.checked(sizes)
        for name, labels in zip(self.given, arrays, strict=True):
            if pd.isna(labels).any():
                raise ValueError(Message(f"{self.argument} has missing labels for {name}. ", fix))
        return arrays


class Labelled(NamedTuple):
    """`exclude` now has the columns that hold labels. Arguments that were None are not in `labels`."""

    samples: Mapping[str, object]
    exclude: Columns
    labels: dict[str, RowLabels]


def find_labels(samples: Mapping[str, object], exclude: Columns, **arguments: object) -> Labelled:
    labels: dict[str, RowLabels] = {}
    for argument, choice in arguments.items():
        if choice is None:
            continue
        if 0 < len(names := _column_names(choice)) == len(set(names)) and any(map(is_table, samples.values())):
            samples = frames = as_frames(samples)
            labels[argument] = RowLabels(argument, _from_columns(frames, Argument(argument, choice), names))
            exclude = also_excluding(exclude, names, frames.values())
        elif not names and isinstance(choice, tuple | list) and len(choice) == len(samples):
            labels[argument] = RowLabels(argument, dict(zip(samples, choice, strict=True)))
            _warn_if_reordered(samples, labels[argument])
        else:
            form = "a pair (labels of x's rows, labels of y's rows)" if len(samples) == 2 else "each sample's labels"
            raise ValueError(f"{argument} must be {form}, or the name of a column of the frames.")
    return Labelled(samples, exclude, labels)


def numbered(labels: list[np.ndarray]) -> list[np.ndarray]:
    """Equal labels get one number in all the samples, and missing ones -1."""
    # Integers of two types would meet as floats, which merges long ids.
    kind = object if len({each.dtype for each in labels}) > 1 and all(e.dtype.kind in "iu" for e in labels) else None
    numbers = pd.factorize(pd.concat([pd.Series(each, dtype=kind) for each in labels], ignore_index=True))[0]
    return np.split(numbers, np.cumsum([*map(len, labels)])[:-1])


def examples(labels: np.ndarray) -> str:
    return listing(pd.Series(labels).drop_duplicates().tolist(), 3)


def _column_names(choice: object) -> list[Hashable]:
    names = list(choice) if isinstance(choice, tuple | list) else [choice]
    return [] if any(map(pd.api.types.is_list_like, names)) else names


def _from_columns(frames: Mapping[str, pd.DataFrame], argument: Argument, names: list[Hashable]) -> dict[str, object]:
    if not all(name in frame.columns for frame in frames.values() for name in names):
        which = "both frames" if len(frames) == 2 else "every frame"
        known = listing(next(iter(frames.values())).columns)
        raise ValueError(Message(argument, f" is not a column of {which}. Name one of {known}."))
    return {name: frame.loc[:, names] for name, frame in frames.items()}


def _as_array(labels: object) -> np.ndarray:
    """The columns of a frame make one label, which is missing if any of them is."""
    if not is_table(labels):
        return np.asarray(labels)
    frame = as_frames({"labels": labels})["labels"]
    if frame.shape[1] == 1:
        return frame.iloc[:, 0].to_numpy()
    return pd.MultiIndex.from_frame(frame).to_series().mask(frame.isna().any(axis=1).to_numpy()).to_numpy()


def _warn_if_reordered(samples: Mapping[str, object], labels: RowLabels) -> None:
    for name, own in labels.given.items():
        indexes = [each.index for each in (samples[name], own) if isinstance(each, pd.Series | pd.DataFrame)]
        if len(indexes) == 2 and len(indexes[0]) == len(indexes[1]) and is_misaligned(*indexes):
            warn(
                f"The {labels.argument} of {name} are read by position, but their index is in another order than "
                f"{name}'s. Align them with labels.loc[{name}.index]."
            )


def is_misaligned(first: pd.Index, second: pd.Index) -> bool:
    """Whether two indexes hold the same labels in different orders."""
    return not first.equals(second) and bool(first.isin(second).all() and second.isin(first).all())
