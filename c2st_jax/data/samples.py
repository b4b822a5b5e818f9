"""The one door for users' samples: it checks and encodes them, and lays them out by group, pair, stratum or sample.

`as_samples` has them prepared, and arranges their rows for the design in the one container that every test takes.
`as_joint_sample` does the same for two variables that were measured on the same rows.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self, TypedDict, Unpack

import numpy as np
import pandas as pd

from c2st_jax.core.arguments import Features
from c2st_jax.core.batch import Shape
from c2st_jax.core.column import FREE_TEXT, Column
from c2st_jax.core.designs import INDEPENDENT, Design, Joint
from c2st_jax.core.errors import Argument, Message
from c2st_jax.core.fields import BOOLEAN, one_of
from c2st_jax.core.notes import note
from c2st_jax.data import dependence
from c2st_jax.data import weights as weighting
from c2st_jax.data.blocks import as_blocks
from c2st_jax.data.cells import CellReader, read_cells
from c2st_jax.data.copies import are_the_same_rows
from c2st_jax.data.encoder import Encoder, columns_of
from c2st_jax.data.labels import (
    Arrangement,
    Checks,
    RowLabels,
    aligned,
    arrange,
    find_labels,
    find_weights,
    numbered,
    pairing_column,
    pandas_indexes,
    repeated_by_counts,
)
from c2st_jax.data.ordering import is_alphabetical
from c2st_jax.data.prepared import Prepared, encoded_by, prepare
from c2st_jax.data.tables import (
    Columns,
    as_frames,
    as_matrix,
    as_numeric,
    as_table,
    in_pandas,
    is_table,
    listing,
    require_finite,
)
from c2st_jax.data.texts import as_text
from c2st_jax.numerics.scaling import has_heavy_tails

# Differences within pairs are stretched if they are below this share of their column's spread.
_FAINT = 2.0**-10
_FEW_PAIRS = 12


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
        thinned: whether rows were dropped for their serial dependence.
        least_pvalue: what no swap of rows could go below. It is 1 if y is a copy of x.
        fillers: marks the pooled rows that only repeat others, to fill the block of a small group.
        texts: the pooled cells of each column of free text.
        readers: what read the cells of the columns that held values as text.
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
    thinned: bool = False
    least_pvalue: float = 0.0
    fillers: np.ndarray | None = None
    texts: Mapping[Hashable, np.ndarray] = dataclasses.field(default_factory=dict)
    readers: Mapping[Hashable, CellReader] = dataclasses.field(default_factory=dict)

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

    @functools.cached_property
    def has_heavy_tails(self) -> bool:
        return has_heavy_tails(self.pooled)

    @property
    def used(self) -> tuple[int, int]:
        """How many of the rows that were given are in x, and how many in y."""
        of_x, of_y = (0, 0) if self.fillers is None else map(np.count_nonzero, np.split(self.fillers, [len(self.x)]))
        return len(self.x) - int(of_x), len(self.y) - int(of_y)

    def for_float32(self) -> Self:
        """Return matched samples in which no difference within a subject is lost beside those between subjects.

        Faint differences within pairs are stretched about each pair's middle. Several samples lose each subject's
        mean. Neither change looks at the labels, so a permutation test stays exact.
        """
        if not self.design.matched or not self.is_finite:
            return self
        sides = from_origin(self.pooled).reshape(self.design.sample_count, len(self.x), -1)
        middles = (sides / len(sides)).sum(0)
        offsets = sides - middles
        if len(sides) > 2:
            return dataclasses.replace(self, x=offsets[0], y=np.concatenate(offsets[1:]))
        with np.errstate(over="ignore", invalid="ignore"):
            within = np.abs(sides[1] - sides[0]).mean(0)
            between = np.median(np.abs(middles - np.median(middles, axis=0)), axis=0)
        is_faint = (within > 0) & (within < _FAINT * between)
        if not is_faint.any():
            return self
        gains = np.where(is_faint, between, 1) / np.where(is_faint, within, 1)
        x, y = np.where(is_faint, middles + gains * (sides - sides[::-1]) / 16, sides)
        return dataclasses.replace(self, x=x, y=y)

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
        return columns_of(self.pooled, len(self.x), self.sources, self.encoder, self.texts)

    def rearranged(self, x_rows: np.ndarray, y_rows: np.ndarray, design: Design) -> Self:
        """Return two samples of these pooled rows. They must keep the groups whole."""
        rows, index = self.pooled, self.index
        x, y = rows[x_rows], rows[y_rows]
        indexes = index[x_rows], index[y_rows]
        design = design.in_groups(self.design.group)
        order = np.r_[x_rows, y_rows]
        texts = {label: cells[order] for label, cells in self.texts.items()}
        fillers = None if self.fillers is None else self.fillers[order]
        return dataclasses.replace(
            self, x=x, y=y, design=design, names=("x", "y"), indexes=indexes, texts=texts, fillers=fillers
        )


class SampleOptions(TypedDict, total=False):
    """These are the options of `two_sample_test`. With `keeps_all`, no column is left out unasked."""

    nan_policy: str
    columns: Columns
    exclude: Columns
    groups: object
    paired: object
    strata: object
    weights: object
    weight_type: str
    independent: bool
    features: Features
    keeps_all: bool
    seed: int


def as_samples(*samples: object, names: Sequence[str] = ("x", "y"), **options: Unpack[SampleOptions]) -> Samples:
    """Return two or more samples as a test takes them."""
    prepared, arrangement = laid_out(dict(zip(names, samples, strict=True)), **options)
    places, design, omitted, thinned, grouped, is_negative = arrangement
    x, y, *later = prepared
    least_pvalue = 0.0
    if design.matched and not later:
        # Swapping equal rows changes nothing, though a test's rounding or its random ties might.
        differ = (x.rows != y.rows).reshape(-1, design.group * x.rows.shape[1]).any(1)
        least_pvalue = 0.5 ** int(differ.sum()) if differ.sum() < min(len(differ), _FEW_PAIRS) else 0.0
    elif not later and not options.get("independent"):
        least_pvalue = float(are_the_same_rows(x.rows, y.rows))
    codes = {} if x.encoder is None else x.encoder.codes
    if least_pvalue == 1 and not any(code.rare for code in codes.values()):  # Rare levels may differ unseen.
        note(f"The rows of {names[1]} are those of {names[0]}, so nothing can tell the two apart.")
    found = Samples(
        x=x.rows,
        y=np.concatenate([sample.rows for sample in prepared[1:]]) if later else y.rows,
        design=design,
        names=tuple(names),
        grouped=grouped,
        indexes=(x.labels, y.labels.append([sample.labels for sample in later]) if later else y.labels),
        features=x.features,
        sources=x.sources,
        mixed=x.encoder is not None and x.encoder.mixed,
        encoder=x.encoder,
        given=tuple(len(sample.kept) for sample in prepared),
        omitted=tuple(omitted),
        thinned=thinned,
        least_pvalue=least_pvalue,
        fillers=np.concatenate([pd.Index(own).duplicated() for own in places]) if design.group > 1 else None,
        texts={label: _texts(prepared, label) for label, code in codes.items() if code.kind == FREE_TEXT},
        readers=x.readers,
    )
    if not is_negative:
        return found
    x_rows, y_rows = weighting.with_negatives_moved(is_negative, names, options.get("seed", 0))
    return found.rearranged(x_rows, y_rows, design)


def laid_out(
    samples: Mapping[str, object],
    *,
    nan_policy: str = "raise",
    columns: Columns = None,
    exclude: Columns = None,
    groups: object = None,
    paired: object = False,
    strata: object = None,
    weights: object = None,
    weight_type: str = "sampling",
    independent: bool = False,
    features: Features = None,
    keeps_all: bool = False,
    thins: bool = True,
    seed: int = 0,
) -> tuple[list[Prepared], Arrangement]:
    """Return the rows to test of each sample, in the order of their design, and how they were chosen.

    A caller that `thins` the rows itself still has their copies dropped.
    """
    BOOLEAN.check("independent", independent)
    one_of(*weighting.WEIGHT_TYPES).check("weight_type", weight_type)
    is_by_id = paired is not None and not isinstance(paired, bool | np.bool_)
    is_paired = is_by_id or bool(paired)
    if is_paired and strata is not None:
        fault = "A pair is compared only with itself, which already holds its stratum fixed. Drop "
        raise ValueError(Message(fault, Argument("strata"), "."))
    ids = paired if is_by_id else None
    if is_paired and not is_by_id:
        samples = {name: in_pandas(rows) if hasattr(rows, "columns") else rows for name, rows in samples.items()}
        ids = None if (label := pairing_column(samples, columns)) is None else [label]
    given, exclude, labels = find_labels(samples, exclude, groups=groups, strata=strata, paired=ids)
    given, of_rows = (given, []) if weights is None else find_weights(given, weights)
    indexes = [pandas_indexes(sample) for sample in given.values()]
    if features is not None:
        given, columns, exclude, keeps_all = encoded_by(features, given, columns, exclude, seed), None, None, True
    are_counts = weight_type == "counts"
    weighted = _checked_weights(given, of_rows, are_counts, nan_policy)
    is_repeated = are_counts and bool(weighted)
    if is_repeated:
        given, labels = repeated_by_counts(samples, given, labels, weighted, is_paired, seed)
        samples, weighted, indexes = dict.fromkeys(samples), [], [[] for _ in samples]
    prepared = prepare(given, nan_policy, columns, exclude, keeps_all)
    if features is not None:
        for i, (sample, own) in enumerate(zip(prepared, indexes, strict=True)):
            (index,) = own or [pd.RangeIndex(len(sample.kept))]
            prepared[i] = sample._replace(labels=index[sample.kept])
    sizes = [len(sample.kept) for sample in prepared]
    for argument in labels.keys() & {"strata", "paired"}:
        has_label = labels[argument].present(sizes, nan_policy)
        prepared = [sample.only(wanted) for sample, wanted in zip(prepared, has_label, strict=True)]
    for i, of_sample in enumerate(weighted):
        prepared[i] = prepared[i] if of_sample is None else prepared[i].only(~np.isnan(of_sample))
    rows, kept = [sample.rows for sample in prepared], [sample.kept for sample in prepared]
    if not (labels or is_paired or independent or is_repeated):
        labels = _clusters(dict(zip(samples, prepared, strict=True)))
    checks = Checks(independent, thins, drops_copies=not is_repeated)
    arrangement = arrange(samples, rows, kept, labels, is_paired, seed, checks, sorted_levels(prepared), weighted)
    if dropped := sum(arrangement.omitted):
        note(f"{dropped:,} rows with missing values were dropped.")
    return [sample.at(own) for sample, own in zip(prepared, arrangement.places, strict=True)], arrangement


def _checked_weights(
    samples: Mapping[str, object], weights: list[object], are_counts: bool, nan_policy: str
) -> weighting.Weights:
    """Return each sample's weights or None, or nothing at all if no sample has any."""
    if all(own is None for own in weights):
        return []
    return [
        None
        if own is None
        else weighting.checked_weights(own, name, len(as_table(sample, name)), are_counts, nan_policy)
        for (name, sample), own in zip(samples.items(), weights, strict=True)
    ]


def _clusters(prepared: Mapping[str, Prepared]) -> dict[str, RowLabels]:
    """Return as groups a column of ids that was left out, if the rows that share an id are alike."""
    for label in next(iter(prepared.values())).ids:
        codes = {name: pd.factorize(sample.ids[label], use_na_sentinel=False)[0] for name, sample in prepared.items()}
        are_enough = min(own.max() for own in codes.values()) >= 4
        if are_enough and any(dependence.are_clustered(s.rows, codes[name][s.kept]) for name, s in prepared.items()):
            note(f"The rows that share a value of {label!r} are alike, so they were taken as a group.")
            starts = np.cumsum([0, *map(len, codes.values())])
            return {
                "groups": RowLabels("groups", {name: codes[name] + at for name, at in zip(codes, starts, strict=False)})
            }
    return {}


def sorted_levels(prepared: list[Prepared]) -> list[np.ndarray]:
    """Number the runs of each sample that is sorted by a column of text, an order that its encoding no longer shows."""
    codes = {} if prepared[0].encoder is None else prepared[0].encoder.codes
    labels = [label for label, code in codes.items() if code.kind == FREE_TEXT or code.rare]
    runs = [np.zeros(len(sample.rows), int) for sample in prepared]
    for i, sample in enumerate(prepared):
        for label in labels:
            cells = dict(sample.frame.items())[label]
            if is_alphabetical(cells.dropna().astype(str)):
                runs[i] = pd.factorize(cells, use_na_sentinel=False)[0]
    return runs if any(map(np.any, runs)) else []


def _texts(prepared: list[Prepared], label: Hashable) -> np.ndarray:
    cells = (cell for sample in prepared for cell in dict(sample.frame.items())[label].astype(object).fillna(""))
    return np.array([as_text(cell) for cell in cells], object)


def rows_like(samples: Samples, given: object) -> np.ndarray:
    """Return new rows in the samples' features. A frame is aligned by name, and is encoded as the samples were."""
    encoder = samples.encoder
    if encoder is not None and is_table(given):
        frame = as_frames({"rows": given})["rows"]
        if len(encoder.codes) == 1 and not isinstance(in_pandas(given), pd.DataFrame):  # One column needs no name.
            frame = frame.set_axis(list(encoder.codes), axis=1)
        lacking = [label for label in encoder.codes if label not in frame.columns]
        if lacking and set(samples.features) == set(frame.columns):  # The frame is encoded already.
            return as_matrix(frame[list(samples.features)], "rows")
        if lacking:
            raise ValueError(f"rows lacks the columns {listing(lacking)}, which the samples had.")
        rows = encoder.transform(read_cells(frame, samples.readers))
        require_finite(rows, "rows", samples.sources, "The samples had no such value there, so it has no score.")
        return rows
    rows = as_numeric(in_pandas(given), "rows")
    width = len(samples.features)
    if rows.ndim > 2 and np.prod(rows.shape[1:]) == width:  # These are images, or the like.
        return rows.reshape(-1, width)
    if rows.shape[-1:] != (width,) and (rows.ndim > 1 or width > 1):
        raise ValueError(f"rows has shape {rows.shape}, and its last axis must hold the {width} features tested.")
    return rows.reshape(-1, width)


class Variable(NamedTuple):
    """One of the two variables of a test of independence."""

    rows: np.ndarray
    features: list[str]


def as_joint_sample(
    x: object, y: object, nan_policy: str, groups: object = None, seed: int = 0, independent: bool = False
) -> Samples:
    """Return the one sample of a test of independence, with the columns of x before those of y."""
    BOOLEAN.check("independent", independent)
    (first, second), kept, labels = as_variables(x, y, nan_policy, groups)
    rows = np.concatenate([from_origin(first.rows), from_origin(second.rows)], axis=1)
    group, thinned = 1, False
    if labels is not None:
        (chosen,), group = as_blocks({"x": labels[kept]}, seed, fills=False)
        rows = rows[chosen]
    if not independent:
        of_x, of_y = np.split(rows, [len(first.features)], axis=1)
        (chosen,), thinned = dependence.of_variables(of_x, of_y, seed, None if labels is None else group)
        rows = rows[chosen]
    return Samples(
        x=rows,
        y=rows[:0],
        design=Joint(group, x_width=len(first.features)),
        thinned=thinned,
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
        if not (indexes[0].is_unique and indexes[0].isin(indexes[1]).all()):
            raise ValueError(
                "x and y have different indexes, so it is unclear which rows belong together. Pair them by label with "
                "y.loc[x.index], or by position with y.set_axis(x.index)."
            )
        places = np.asarray(aligned(pd.Series(np.arange(m), indexes[1]), x, "y", "x"))
        tables["y"] = tables["y"].take(places, axis=0)
    labels = None if groups is None else _take_groups(tables, x, groups)
    kept = np.ones(n, bool)
    if nan_policy == "omit":
        kept &= ~np.any([np.asarray(pd.isna(table), bool).any(1) for table in tables.values()], axis=0)
        if not kept.all():
            note(f"{(~kept).sum():,} rows with missing values were dropped.")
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
    sequences = list, tuple, np.ndarray, pd.api.extensions.ExtensionArray
    if isinstance(values, sequences) and isinstance(column := in_pandas(values), pd.Series):
        return column.to_frame(name)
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
