"""The user's columns, read back from the encoded rows."""

from collections.abc import Hashable, Sequence

import numpy as np

from c2st_jax.core.column import Column
from c2st_jax.data.encoder import Encoder


def columns_of(rows: np.ndarray, n: int, sources: Sequence[Hashable], encoder: Encoder | None) -> list[Column]:
    """`rows` are pooled, and the first n are x."""
    features = np.array(rows.T, np.float64, order="C")
    if encoder is None or not encoder.codes:
        return [Column(name, values, n) for name, values in zip(sources, features, strict=True)]
    columns, first = [], 0
    for label, code in encoder.codes.items():
        own, first = features[first : first + len(code.features)], first + len(code.features)
        values = own.argmax(0).astype(np.float64) if code.has_levels else own[0]
        if code.fill is not None:
            values[features[first] > 0], first = np.nan, first + 1
        columns.append(Column(label, values, n, code.kind, code.levels, code.origin, code.rare, code.zone))
    return columns
