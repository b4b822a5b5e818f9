"""Two independent samples, whose rows may come in groups."""

import dataclasses
from collections.abc import Hashable

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message
from c2st_jax.core.seeds import Stream
from c2st_jax.data.arrays import as_matrix, as_numeric
from c2st_jax.data.encoder import Encoder
from c2st_jax.data.groups import as_blocks, check_labels
from c2st_jax.data.missing import require_finite
from c2st_jax.data.prepare import prepare
from c2st_jax.data.tables import Columns, as_frames, in_pandas, is_table, listing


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
    encoder: Encoder | None = None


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
    x, y, groups = with_group_labels(x, y, groups)
    a, b = prepare({"x": x, "y": y}, nan_policy, columns, exclude)
    n, m = len(a.kept), len(b.kept)
    omitted = n - len(a.rows), m - len(b.rows)
    samples = Samples(a.rows, b.rows, a.labels, b.labels, a.features, a.sources, a.mixed, (n, m), omitted, 1, a.encoder)
    if groups is None:
        return samples
    x_labels, y_labels = check_labels(groups, n, m)
    i, j, size = as_blocks(x_labels[a.kept], y_labels[b.kept], Stream.GROUP_BLOCKS.generator(seed))
    return dataclasses.replace(samples, x=a.rows[i], y=b.rows[j], x_index=a.labels[i], y_index=b.labels[j], group=size)


def with_group_labels(x: object, y: object, groups: object) -> tuple[object, object, object]:
    """If `groups` names a column, it is taken out of both tables."""
    if groups is None or isinstance(groups, tuple | list) or not (is_table(x) or is_table(y)):
        return x, y, groups
    a, b = as_frames({"x": x, "y": y}).values()
    if groups not in a.columns or groups not in b.columns:
        fault = " is not a column of both frames. Name one, or give (x's labels, y's labels)."
        raise ValueError(Message(Argument("groups", groups), fault))
    return a.drop(columns=groups), b.drop(columns=groups), (a[groups], b[groups])


def rows_like(samples: Samples, given: object) -> np.ndarray:
    """New rows in the samples' features. A frame aligns by name, and is encoded as the samples were."""
    width, encoder = len(samples.features), samples.encoder
    if encoder is not None and is_table(given):
        frame = as_frames({"rows": given})["rows"]
        if set(samples.features) == set(frame.columns) and not set(encoder.codes) <= set(frame.columns):
            return as_matrix(frame[samples.features], "rows")  # encoded already
        if lacking := [label for label in encoder.codes if label not in frame.columns]:
            raise ValueError(f"rows lacks the columns {listing(lacking)}, which the samples had.")
        rows = encoder.transform(frame)
        require_finite(rows, "rows", samples.sources, "The samples had no such value there, so it has no score.")
        return rows
    rows = as_numeric(in_pandas(given), "rows")
    if rows.shape[-1:] != (width,) and (rows.ndim > 1 or width > 1):
        raise ValueError(f"rows has shape {rows.shape}, and its last axis must hold the {width} features tested.")
    return rows.reshape(-1, width)
