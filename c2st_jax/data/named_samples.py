"""Several samples as users pass them: by name, in a list, or in one table."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message, warn
from c2st_jax.core.limits import MOST_SAMPLES
from c2st_jax.data.row_labels import find_labels
from c2st_jax.data.tables import Columns, as_frames, is_table, listing


class Named(NamedTuple):
    """`exclude` now has the column that names the samples, and labels in `groups` are in the samples' order."""

    samples: dict[Hashable, object]
    exclude: Columns
    groups: object


def as_named(samples: object, by: Hashable, exclude: Columns, groups: object, nan_policy: str) -> Named:
    if by is not None:
        return _split(samples, by, exclude, groups, nan_policy)
    if isinstance(samples, Mapping):
        named = dict(samples)
    elif isinstance(samples, list | tuple) and all(np.ndim(sample) or is_table(sample) for sample in samples):
        named = dict(enumerate(samples))
    else:
        forms = (
            "samples must be a dict or a list of samples. For one table, name the column that tells them apart with "
        )
        raise TypeError(Message(forms, Argument("by"), "."))
    _check_count(len(named), "samples holds")
    if isinstance(groups, Mapping):
        if set(groups) != set(named):
            raise ValueError(f"groups must have the samples' names, {listing(named)}; got {listing(groups)}.")
        groups = [groups[name] for name in named]
    return Named(named, exclude, groups)


def _split(table: object, by: Hashable, exclude: Columns, groups: object, nan_policy: str) -> Named:
    if not is_table(table):
        raise TypeError(Message(Argument("by"), f" names a column of one table; got a {type(table).__name__}."))
    frame = as_frames({"the table": table})["the table"]
    if not isinstance(by, Hashable) or by not in frame.columns:
        raise ValueError(
            Message(
                Argument("by", by if isinstance(by, Hashable) else ...),
                f" is not a column. Name one of {listing(frame.columns)}.",
            )
        )
    exclude = find_labels({"the table": frame}, exclude, by=[by]).exclude
    if missing := frame[by].isna().sum():
        fault = f"{by!r} is missing in {missing:,} rows, which are in no sample"
        if nan_policy != "omit":
            raise ValueError(Message(fault, ". Label them, or drop them with ", Argument("nan_policy", "omit"), "."))
        warn(f"{fault} and are left out.")
    numbers, names = pd.factorize(frame[by], sort=isinstance(frame[by].dtype, pd.CategoricalDtype))
    _check_count(len(names), f"{by!r} gives")
    if np.asarray(groups, object).shape == (len(frame),):
        (labels,) = find_labels({"samples": frame}, None, groups=[groups]).labels["groups"].checked([len(frame)])
        groups = [labels[numbers == i] for i in range(len(names))]
    return Named({name: frame[numbers == i] for i, name in enumerate(names.tolist())}, exclude, groups)


def _check_count(count: int, source: str) -> None:
    if not 2 <= count <= MOST_SAMPLES:
        advice = " To ask whether a number goes with the rows, use independence_test." if count > 2 else ""
        raise ValueError(f"The test takes from 2 to {MOST_SAMPLES} samples, and {source} {count:,}.{advice}")
