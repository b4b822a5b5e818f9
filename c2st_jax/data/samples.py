"""Two independent samples, whose rows may come in groups."""

import dataclasses
from collections.abc import Hashable

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message
from c2st_jax.core.seeds import Stream
from c2st_jax.data.groups import as_blocks, check_labels
from c2st_jax.data.prepare import prepare
from c2st_jax.data.tables import Columns, as_frames, is_table


@dataclasses.dataclass(frozen=True)
class Samples:
    """`features` names each column of x and y, and `sources` the user's column that it encodes.

    `mixed` says that columns were encoded, so that their units cannot be compared. Each `group`
    consecutive rows are one group. `given` counts the rows passed, and `omitted` those with missing values.
    """

    x: np.ndarray
    y: np.ndarray
    x_index: pd.Index
    y_index: pd.Index
    features: list[Hashable]
    sources: list[Hashable]
    mixed: bool = False
    given: tuple[int, int] = (0, 0)
    omitted: tuple[int, int] = (0, 0)
    group: int = 1


def as_samples(
    x: object,
    y: object,
    *,
    nan_policy: str = "raise",
    columns: Columns = None,
    exclude: Columns = None,
    groups: object = None,
    seed: int = 0,
) -> Samples:
    if groups is not None and not isinstance(groups, tuple | list) and (is_table(x) or is_table(y)):
        x, y, groups = _pop_column(groups, *as_frames({"x": x, "y": y}).values())
    a, b = prepare({"x": x, "y": y}, nan_policy, columns, exclude)
    n, m = len(a.kept), len(b.kept)
    omitted = n - len(a.rows), m - len(b.rows)
    samples = Samples(a.rows, b.rows, a.labels, b.labels, a.features, a.sources, a.mixed, (n, m), omitted)
    if groups is None:
        return samples
    x_labels, y_labels = check_labels(groups, n, m)
    i, j, size = as_blocks(x_labels[a.kept], y_labels[b.kept], Stream.GROUP_BLOCKS.generator(seed))
    return dataclasses.replace(samples, x=a.rows[i], y=b.rows[j], x_index=a.labels[i], y_index=b.labels[j], group=size)


def _pop_column(name: object, x: pd.DataFrame, y: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame, object]:
    if name not in x.columns or name not in y.columns:
        fault = " is not a column of both frames. Name one, or give (x's labels, y's labels)."
        raise ValueError(Message(Argument("groups", name), fault))
    return x.drop(columns=name), y.drop(columns=name), (x[name], y[name])
