"""Any number of samples as users pass them, to checked numeric matrices with the same columns."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from c2st_jax.core.alignment import coarsest_float, rounded_to
from c2st_jax.core.errors import Argument, Message, warn
from c2st_jax.data.encoder import Encoder
from c2st_jax.data.lookalikes import lookalike_warnings, row_warnings
from c2st_jax.data.missing import require_finite, unusable
from c2st_jax.data.tables import (
    Columns,
    as_frames,
    as_table,
    chosen_labels,
    common_width,
    is_table,
    refuse_reordered_rows,
    select_columns,
)


class Prepared(NamedTuple):
    """One sample. `kept` marks its `rows` among those given. The next three fields are as in `Encoder`.

    A table also gives its `encoder`, and the `frame` that was encoded.
    """

    rows: np.ndarray
    labels: pd.Index
    kept: np.ndarray
    features: list[Hashable]
    sources: list[Hashable]
    mixed: bool = False
    encoder: Encoder | None = None
    frame: pd.DataFrame = pd.DataFrame()

    def only(self, wanted: np.ndarray) -> Self:
        """`wanted` marks rows among those given."""
        own = slice(None) if wanted.all() else wanted[self.kept]
        return self._replace(rows=self.rows[own], labels=self.labels[own], kept=self.kept & wanted)


def prepare(
    given: Mapping[str, object], nan_policy: str = "raise", columns: Columns = None, exclude: Columns = None
) -> list[Prepared]:
    """The keys are the names that messages use. If any sample is a table, all are encoded together."""
    if nan_policy not in ("raise", "omit", "propagate"):
        raise ValueError(f"nan_policy must be 'raise', 'omit' or 'propagate'; got {nan_policy!r}.")
    if any(map(is_table, given.values())):
        prepared = _from_frames(select_columns(as_frames(given), columns, exclude), nan_policy)
    else:
        prepared = _from_arrays(given, nan_policy, columns, exclude)
    for message in dict.fromkeys(found for other in prepared[1:] for found in _doubts(prepared[0], other)):
        warn(message)
    return prepared


def _doubts(x: Prepared, y: Prepared) -> list[Message]:
    if x.encoder is None:
        return list(row_warnings(x.rows, y.rows, x.sources))
    found = list(lookalike_warnings(x.encoder, x.frame, y.frame))
    # Holes are filled with a constant, and a column needs only one warning.
    named = {part.value for message in found for part in message.parts if isinstance(part, Argument)}
    sound = {label for label, code in x.encoder.codes.items() if code.fill is None} - named
    return [*found, *row_warnings(x.rows, y.rows, x.sources, np.array([label in sound for label in x.sources]))]


def _from_arrays(given: Mapping[str, object], nan_policy: str, columns: Columns, exclude: Columns) -> list[Prepared]:
    refuse_reordered_rows(given.values())
    arrays = {name: as_table(values, name) for name, values in given.items()}
    precision = coarsest_float(getattr(given[name], "dtype", rows.dtype) for name, rows in arrays.items())
    chosen = chosen_labels(range(common_width(arrays)), columns, exclude)
    places = slice(None) if columns is None and exclude is None else np.array(chosen, int)
    first, prepared = next(iter(given.values())), []
    features = (
        [first.name] if isinstance(first, pd.Series) and first.name is not None else np.array(chosen, int).tolist()
    )
    for name, values in given.items():
        rows = rounded_to(arrays[name][:, places], precision)
        labels = values.index if isinstance(values, pd.Series) else pd.RangeIndex(len(rows))
        if nan_policy == "raise":
            require_finite(rows, name, features)
        kept = _kept_rows(rows, name, nan_policy)
        some = slice(None) if kept.all() else kept  # a slice copies nothing
        prepared.append(Prepared(rows[some], labels[some], kept, features, features))
    return prepared


def _from_frames(frames: dict[str, pd.DataFrame], nan_policy: str) -> list[Prepared]:
    kept = {name: _kept_rows(frame, name, nan_policy) for name, frame in frames.items()}
    frames = {name: frame[kept[name]] for name, frame in frames.items()}
    encoder, prepared = Encoder.fit(frames), []
    for name, frame in frames.items():
        rows = encoder.transform(frame)
        require_finite(rows, name, encoder.sources, "Replace it with a number, or with NaN to count it as missing.")
        described = encoder.features, encoder.sources, encoder.mixed
        prepared.append(Prepared(rows, frame.index, kept[name], *described, encoder, frame))
    return prepared


def _kept_rows(table: np.ndarray | pd.DataFrame, name: str, nan_policy: str) -> np.ndarray:
    kept = np.asarray(~unusable(table).any(1)) if nan_policy == "omit" else np.ones(len(table), bool)
    if not kept.any():
        cause = "Every row has a missing value; exclude the empty columns." if len(kept) else "It needs at least 4."
        raise ValueError(f"{name} has no rows to test. {cause}")
    return kept
