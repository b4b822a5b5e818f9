"""The one door for users' samples: it checks and encodes them, and lays them out by group, pair, stratum or sample.

`prepare` gives each sample the same numeric columns. `as_samples` then arranges their rows for the design, in the one
container that every test takes. `as_joint_sample` does the same for two variables that were measured on the same rows.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from c2st_jax.core.batch import Shape
from c2st_jax.core.column import Column
from c2st_jax.core.designs import INDEPENDENT, Design, Joint
from c2st_jax.core.errors import Argument, Message, warn
from c2st_jax.core.rescaling import coarsest_float, rounded_to
from c2st_jax.data.encoder import Encoder, columns_of
from c2st_jax.data.labels import RowLabels, arrange, as_blocks, find_labels, numbered, pandas_indexes
from c2st_jax.data.lookalikes import lookalike_warnings, row_warnings
from c2st_jax.data.tables import (
    Columns,
    as_frames,
    as_matrix,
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
    unusable,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """Samples as a test takes them. Arrays that are at hand need only `x`, `y` and perhaps a `design`.

    Attributes:
        x: the rows of the first sample.
        y: the rows of all the others, one after another. There are none in a test of independence.
        design: how the rows were drawn.
        names: what messages call each sample.
        grouped: whether the user has labelled the dependent rows. Each group may still have just one row here.
        indexes: the user's index of the rows of x, and that of y.
        features: the name of each column.
        sources: for each column, the user's column that it encodes.
        mixed: whether columns were encoded, so that their units cannot be compared.
        encoder: what encoded them, if the samples were tables.
        given: the rows that were passed for each sample.
        omitted: those of them that were dropped for their missing values.
    """

    x: np.ndarray
    y: np.ndarray
    design: Design = INDEPENDENT
    names: tuple[str, ...] = ("x", "y")
    grouped: bool = False
    indexes: tuple[pd.Index, ...] = ()
    features: Sequence[Hashable] = ()
    sources: Sequence[Hashable] = ()
    mixed: bool = False
    encoder: Encoder | None = None
    given: tuple[int, ...] = ()
    omitted: tuple[int, ...] = ()

    @property
    def shape(self) -> Shape:
        return Shape(len(self.x), len(self.y), self.x.shape[1], design=self.design)

    @property
    def pooled(self) -> np.ndarray:
        return np.concatenate([self.x, self.y])

    @property
    def index(self) -> pd.Index:
        """The user's index of the pooled rows."""
        return self.indexes[0].append(self.indexes[1])

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.x).all() and np.isfinite(self.y).all())

    def copy(self) -> Self:
        """Return the same samples in arrays of their own, since these may be views of the caller's."""
        indexes = tuple(index.copy(deep=True) for index in self.indexes)
        return dataclasses.replace(self, x=self.x.copy(), y=self.y.copy(), indexes=indexes)

    def each(self) -> list[np.ndarray]:
        """Return the rows of each sample."""
        sizes = self.design.sizes(len(self.x), len(self.y))
        return [self.x, *np.split(self.y, np.cumsum(sizes[1:-1], dtype=int))]

    def columns(self) -> list[Column]:
        """Return the user's columns over the pooled rows."""
        return columns_of(self.pooled, len(self.x), self.sources, self.encoder)

    def rearranged(self, x_rows: np.ndarray, y_rows: np.ndarray, design: Design) -> Self:
        """Return two samples of these pooled rows. They must keep the groups whole."""
        rows, index = self.pooled, self.index
        x, y = rows[x_rows], rows[y_rows]
        indexes = index[x_rows], index[y_rows]
        design = design.in_groups(self.design.group)
        return dataclasses.replace(self, x=x, y=y, design=design, names=("x", "y"), indexes=indexes)


def as_samples(
    *samples: object,
    names: Sequence[str] = ("x", "y"),
    nan_policy: str = "raise",
    columns: Columns = None,
    exclude: Columns = None,
    groups: object = None,
    paired: object = False,
    strata: object = None,
    seed: int = 0,
) -> Samples:
    """Return two or more samples as a test takes them. The options are those of `two_sample_test`."""
    is_by_id = paired is not None and not isinstance(paired, bool | np.bool_)
    is_paired = is_by_id or bool(paired)
    if is_paired and strata is not None:
        fault = "A pair is compared only with itself, which already holds its stratum fixed. Drop "
        raise ValueError(Message(fault, Argument("strata"), "."))
    arguments = {"groups": groups, "strata": strata, "paired": paired if is_by_id else None}
    given, exclude, labels = find_labels(dict(zip(names, samples, strict=True)), exclude, **arguments)
    prepared = prepare(given, nan_policy, columns, exclude)
    sizes = [len(sample.kept) for sample in prepared]
    for argument in labels.keys() & {"strata", "paired"}:
        has_label = labels[argument].present(sizes, nan_policy)
        prepared = [sample.only(wanted) for sample, wanted in zip(prepared, has_label, strict=True)]
    places, design, omitted = arrange(samples, [sample.kept for sample in prepared], labels, is_paired, seed)
    if places is not None:
        prepared = [sample.at(rows) for sample, rows in zip(prepared, places, strict=True)]

    x, y, *later = prepared
    return Samples(
        x=x.rows,
        y=np.concatenate([sample.rows for sample in prepared[1:]]) if later else y.rows,
        design=design,
        names=tuple(names),
        grouped=groups is not None,
        indexes=(x.labels, y.labels.append([sample.labels for sample in later]) if later else y.labels),
        features=x.features,
        sources=x.sources,
        mixed=x.encoder is not None and x.encoder.mixed,
        encoder=x.encoder,
        given=tuple(sizes),
        omitted=tuple(omitted),
    )


def rows_like(samples: Samples, given: object) -> np.ndarray:
    """Return new rows in the samples' features. A frame is aligned by name, and is encoded as the samples were."""
    encoder = samples.encoder
    if encoder is not None and is_table(given):
        frame = as_frames({"rows": given})["rows"]
        lacking = [label for label in encoder.codes if label not in frame.columns]
        if lacking and set(samples.features) == set(frame.columns):  # The frame is encoded already.
            return as_matrix(frame[list(samples.features)], "rows")
        if lacking:
            raise ValueError(f"rows lacks the columns {listing(lacking)}, which the samples had.")
        rows = encoder.transform(frame)
        require_finite(rows, "rows", samples.sources, "The samples had no such value there, so it has no score.")
        return rows
    rows = as_numeric(in_pandas(given), "rows")
    width = len(samples.features)
    if rows.ndim > 2 and np.prod(rows.shape[1:]) == width:  # These are images, or the like.
        return rows.reshape(-1, width)
    if rows.shape[-1:] != (width,) and (rows.ndim > 1 or width > 1):
        raise ValueError(f"rows has shape {rows.shape}, and its last axis must hold the {width} features tested.")
    return rows.reshape(-1, width)


class Prepared(NamedTuple):
    """One sample in numeric columns. The fields that `Samples` also has mean the same here.

    `labels` is the user's index of the `rows`, `kept` marks them among those given, and `frame` is what was encoded.
    """

    rows: np.ndarray
    labels: pd.Index
    kept: np.ndarray
    features: list[Hashable]
    sources: list[Hashable]
    encoder: Encoder | None = None
    frame: pd.DataFrame = pd.DataFrame()

    def at(self, places: np.ndarray) -> Self:
        return self._replace(rows=self.rows[places], labels=self.labels[places])

    def only(self, wanted: np.ndarray) -> Self:
        """Keep only the rows that `wanted` marks among those that were given. If that is all, nothing is copied."""
        return self if wanted.all() else self.at(wanted[self.kept])._replace(kept=self.kept & wanted)


def prepare(
    given: Mapping[str, object], nan_policy: str = "raise", columns: Columns = None, exclude: Columns = None
) -> list[Prepared]:
    """Check samples, which come under the names that messages use. If any is a table, all are encoded together."""
    if nan_policy not in ("raise", "omit", "propagate"):
        raise ValueError(f"nan_policy must be 'raise', 'omit' or 'propagate'; got {nan_policy!r}.")
    if any(map(is_table, given.values())):
        prepared = _from_frames(select_columns(as_frames(given), columns, exclude), nan_policy)
    else:
        prepared = _from_arrays(given, nan_policy, columns, exclude)
    for message in dict.fromkeys(message for other in prepared[1:] for message in _warnings(prepared[0], other)):
        warn(message)
    return prepared


def _warnings(x: Prepared, y: Prepared) -> list[Message]:
    if x.encoder is None:
        return list(row_warnings(x.rows, y.rows, x.sources))
    messages = list(lookalike_warnings(x.encoder, x.frame, y.frame))
    # A column needs only one warning, and one whose holes were filled with a constant would get a false one.
    named = {part.value for message in messages for part in message.parts if isinstance(part, Argument)}
    checked = {label for label, code in x.encoder.codes.items() if code.fill is None} - named
    return [*messages, *row_warnings(x.rows, y.rows, x.sources, np.array([label in checked for label in x.sources]))]


def _from_arrays(given: Mapping[str, object], nan_policy: str, columns: Columns, exclude: Columns) -> list[Prepared]:
    refuse_reordered_rows(given.values())
    arrays = {name: as_table(values, name) for name, values in given.items()}
    precision = coarsest_float(getattr(given[name], "dtype", rows.dtype) for name, rows in arrays.items())
    chosen = np.array(chosen_labels(range(common_width(arrays)), columns, exclude), int)
    places = slice(None) if columns is None and exclude is None else chosen  # A slice copies nothing.
    first = next(iter(given.values()))
    features = [first.name] if isinstance(first, pd.Series) and first.name is not None else chosen.tolist()
    prepared = []
    for name, values in given.items():
        rows = rounded_to(arrays[name][:, places], precision)
        labels = values.index if isinstance(values, pd.Series) else pd.RangeIndex(len(rows))
        if nan_policy == "raise":
            require_finite(rows, name, features)
        whole = Prepared(rows, labels, np.ones(len(rows), bool), features, features)
        prepared.append(whole.only(_kept_rows(rows, name, nan_policy)))
    return prepared


def _from_frames(frames: dict[str, pd.DataFrame], nan_policy: str) -> list[Prepared]:
    kept = {name: _kept_rows(frame, name, nan_policy) for name, frame in frames.items()}
    frames = {name: frame[kept[name]] for name, frame in frames.items()}
    encoder = Encoder.fit(frames)
    prepared = []
    for name, frame in frames.items():
        rows = encoder.transform(frame)
        require_finite(rows, name, encoder.sources, "Replace it with a number, or with NaN to count it as missing.")
        prepared.append(Prepared(rows, frame.index, kept[name], encoder.features, encoder.sources, encoder, frame))
    return prepared


def _kept_rows(table: np.ndarray | pd.DataFrame, name: str, nan_policy: str) -> np.ndarray:
    kept = np.asarray(~unusable(table).any(1)) if nan_policy == "omit" else np.ones(len(table), bool)
    if not kept.any():
        cause = "Every row has a missing value; exclude the empty columns." if len(kept) else "It needs at least 4."
        raise ValueError(f"{name} has no rows to test. {cause}")
    return kept


class Variable(NamedTuple):
    """One of the two variables of a test of independence."""

    rows: np.ndarray
    features: list[str]


def as_joint_sample(x: object, y: object, nan_policy: str, groups: object = None, seed: int = 0) -> Samples:
    """Return the one sample of a test of independence, with the columns of x before those of y."""
    (first, second), kept, labels = as_variables(x, y, nan_policy, groups)
    rows = np.concatenate([from_origin(first.rows), from_origin(second.rows)], axis=1)
    group = 1
    if labels is not None:
        (chosen,), group = as_blocks({"x": labels[kept]}, seed)
        rows = rows[chosen]
    return Samples(
        x=rows,
        y=rows[:0],
        design=Joint(group, x_width=len(first.features)),
        grouped=groups is not None,
        features=first.features + second.features,
        given=(len(kept),),
        omitted=(int((~kept).sum()),),
    )


def as_variables(
    x: object, y: object, nan_policy: str, groups: object = None
) -> tuple[list[Variable], np.ndarray, np.ndarray | None]:
    """Return both variables, which of the given rows they have, and the group of each given row.

    As with two samples, missingness in a frame is a feature unless `nan_policy` is "omit".
    """
    given = {"x": x, "y": y}
    tables = {name: _variable_table(values, name) for name, values in given.items()}
    n, m = len(tables["x"]), len(tables["y"])
    if n != m:
        raise ValueError(f"x has {n} rows and y has {m}. Row i of each must describe the same unit.")
    indexes = pandas_indexes(x, y)
    if len(indexes) == 2 and not indexes[0].equals(indexes[1]):
        raise ValueError(
            "x and y have different indexes, so it is unclear which rows belong together. Pair them by label with "
            "y.loc[x.index], or by position with y.set_axis(x.index)."
        )
    labels = None if groups is None else _take_groups(tables, x, groups)
    kept = np.ones(n, bool)
    if nan_policy == "omit":
        kept &= ~(unusable(tables["x"]).any(1) | unusable(tables["y"]).any(1))
    if kept.sum() < 2:
        raise ValueError(f"x and y have {kept.sum()} complete rows, which is too few.")
    variables = [_as_variable(tables[name][kept], values, name, nan_policy) for name, values in given.items()]
    return variables, kept, labels


def _take_groups(tables: dict[str, pd.DataFrame | np.ndarray], x: object, groups: object) -> np.ndarray:
    """Return each row's group. A column that holds the groups is taken out of the tables."""
    if not pd.api.types.is_list_like(groups):
        frames = {name: table for name, table in tables.items() if isinstance(table, pd.DataFrame) and groups in table}
        if not frames:
            fault = " is not a column of x or y. Name one, or pass a label for each row."
            raise ValueError(Message(Argument("groups", groups), fault))
        tables |= {name: frame.drop(columns=[groups]) for name, frame in frames.items()}
        columns = [frame[groups] for frame in frames.values()]
        if np.ptp(numbered([column.to_numpy() for column in columns]), axis=0).any():
            raise ValueError(f"x and y differ in their column {groups!r}, so their rows do not match. Sort both alike.")
        groups = columns[0]
    return RowLabels.by_position("groups", {"x": x}, [groups]).complete([len(tables["x"])])[0]


def _variable_table(values: object, name: str) -> pd.DataFrame | np.ndarray:
    """Return a frame or a matrix. A sequence with strings in it becomes a column of categories."""
    is_typed = is_table(values) or (isinstance(values, np.ndarray) and values.dtype.kind not in "UO")
    sequences = list, tuple, np.ndarray, pd.api.extensions.ExtensionArray
    if not is_typed and isinstance(values, sequences) and any(isinstance(value, str) for value in values):
        return pd.DataFrame({name: values})
    return as_table(values, name)


def _as_variable(table: pd.DataFrame | np.ndarray, given: object, name: str, nan_policy: str) -> Variable:
    (prepared,) = prepare({name: table}, nan_policy)
    if isinstance(table, pd.DataFrame):
        return Variable(prepared.rows, [str(feature) for feature in prepared.features])
    if table.shape[1] == 1:
        label = getattr(given, "name", None)
        return Variable(prepared.rows, [name if label is None else str(label)])
    return Variable(prepared.rows, [f"{name}[{column}]" for column in prepared.features])


def from_origin(rows: np.ndarray) -> np.ndarray:
    """Return the rows in float64. Integers that are too wide for it are first measured from their smallest value."""
    if rows.dtype.kind in "iu" and max(int(rows.max()), -int(rows.min())) > 2**53:
        rows = rows.astype(np.uint64) - rows.min(0).astype(np.uint64)
    return rows.astype(np.float64)
