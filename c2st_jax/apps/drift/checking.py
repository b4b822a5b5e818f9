"""`drift_report` encodes many batches in the features of one reference, and tests, sizes and explains each in turn.

A column that does not fit those features is a misfit. It is a finding in itself, and the other columns are tested.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy

from c2st_jax.apps.drift.report import DriftReport
from c2st_jax.apps.drift.total_variation import FEWEST_ROWS, TOLERANCE, measure
from c2st_jax.core.arguments import Data, Name
from c2st_jax.core.errors import Argument, Message, warn
from c2st_jax.core.fields import LEVEL
from c2st_jax.core.random import Seed, Stream, as_seed
from c2st_jax.data.encoder import Encoder, columns_of
from c2st_jax.data.samples import Prepared, Samples, prepare
from c2st_jax.data.tables import Columns, as_frames, chosen_labels, infinite, is_table, listing, repeated
from c2st_jax.engine.execution import Execution
from c2st_jax.engine.progress import counting
from c2st_jax.explain.scan import find_changes
from c2st_jax.explain.wording import tabulate
from c2st_jax.inference.run import (
    MOST_ADDED_PERMUTATIONS,
    adjust,
    permutations_to_reach,
    run,
    stacked,
    warn_of_dependence,
    warn_of_failures,
)
from c2st_jax.methods import Fused

_CHANGE_FIELDS = ["importance", "change", "before", "after"]


class EncodedBatch(NamedTuple):
    """One batch. Its `rows` are None if they are too few to test, and `misfits` says what is wrong with each column."""

    name: Hashable
    size: int
    rows: np.ndarray | None
    misfits: dict[Hashable, str]


class BatchFindings(NamedTuple):
    """What was found in one batch. `features` is as in an explanation, with the misfits first."""

    features: pd.DataFrame
    pvalue: float = math.nan
    lower_bound: float = math.nan
    estimate: float = math.nan


def drift_report(
    reference: Data,
    batches: Mapping[Name, Data] | Sequence[Data] | DataFrameGroupBy,
    *,
    alpha: float = 0.05,
    tolerance: float = 0.0,
    rng: Seed = None,
    columns: Columns = None,
    exclude: Columns = None,
    progress: bool = True,
) -> DriftReport:
    """Find which batches differ from a reference, by how much, and in which columns.

    Each batch is tested against the reference, and the p-values get Holm's correction for their number.

    Args:
        reference: a DataFrame or an array.
        batches: {name: batch}, a list, or a pandas groupby. They may have any sizes, and other columns.
        alpha: the chance that any batch is wrongly said to have drifted.
        tolerance: the share of rows that may change before it counts. At 0 the test is `auto`, and otherwise that
            of `total_variation`.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the result.
        columns: the columns to use: a name or a list of names, or positions for an array.
        exclude: the columns to leave out, in the same form.
        progress: whether to show a bar once two seconds have passed.

    Returns:
        A `DriftReport`.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> reference, january, february = np.random.default_rng(0).normal([0, 0, 1], size=(100, 3)).T
        >>> report = cj.drift_report(reference, {"jan": january, "feb": february}, rng=0, progress=False)
        >>> report.table.query("drifted").batch.tolist()
        ['feb']
    """
    LEVEL.check("alpha", alpha)
    TOLERANCE.check("tolerance", tolerance)
    seed = as_seed(rng)
    named = _as_named(batches)
    if not tolerance:
        _refuse_unreachable(alpha, len(named))
    prepared, encoded = _encode(reference, named, columns, exclude, _group_keys(batches))
    small = [batch.name for batch in encoded if batch.rows is None]
    if small:
        warn(f"Batches of fewer than {FEWEST_ROWS} rows cannot be tested, so {listing(small)} got no p-value.")
    # One batch at a time is pooled with the reference, so the memory is linear in the rows.
    with counting(encoded, progress, unit="batch") as counted:
        findings = [
            _check(prepared, batch, len(encoded), alpha, tolerance, Stream.BATCHES.generator(seed, number))
            for number, batch in enumerate(counted)
        ]
    table = _verdicts(encoded, findings, alpha)
    warn_of_failures("drift_report", int(table.pvalue.isna().sum()) - len(small), len(table), "batches")
    return DriftReport(
        table=table,
        columns=_importances(prepared, encoded, findings),
        changes=_changes(table, findings),
        alpha=float(alpha),
        tolerance=float(tolerance),
        n=len(prepared.rows),
        seed=seed,
    )


def _refuse_unreachable(alpha: float, batches: int) -> None:
    """Raise ValueError unless the most permutations that `run` adds put alpha / batches at two steps of a p-value."""
    needed = permutations_to_reach(alpha / batches)
    if needed > MOST_ADDED_PERMUTATIONS:
        cause = f"{batches:,} batches at an alpha of {alpha:g} would need {needed:,} permutations each. "
        fix = Message("Raise ", Argument("alpha"), " or set ", Argument("tolerance", 0.01), ", whose test needs none.")
        raise ValueError(Message(cause, fix))


def _check(
    reference: Prepared, batch: EncodedBatch, batches: int, alpha: float, tolerance: float, rng: np.random.Generator
) -> BatchFindings:
    lines = [(label, True, 1.0, words, "", "") for label, words in batch.misfits.items()]
    features = pd.DataFrame(lines, columns=["feature", "changed", *_CHANGE_FIELDS])
    if batch.rows is None:
        return BatchFindings(features)
    pooled, n = np.concatenate([reference.rows, batch.rows]), len(reference.rows)
    compared = [c for c in columns_of(pooled, n, reference.sources, reference.encoder) if c.name not in batch.misfits]
    # Misfits are blanked and not dropped, so that every batch has one width and shares the programs.
    pooled[:, [source in batch.misfits for source in reference.sources]] = 0
    samples = Samples(pooled[:n], pooled[n:], names=("the reference", f"batch {batch.name!r}"))
    seed = int(rng.integers(2**53))
    counts, ok = measure(samples.x, samples.y, seed, alpha)
    warn_of_dependence({0: samples}, takes_design=False)
    if tolerance:
        pvalue = counts.pvalue(tolerance)
    else:
        tests = stacked({0: (Fused(), samples)})
        pvalue = run(tests, seed, Execution.for_one_trial(), level=alpha / batches, adds_permutations=True).pvalue[0]
    if not ok or math.isnan(pvalue):
        return BatchFindings(features)
    if compared:
        changes, _ = tabulate(find_changes(compared, rng))
        features = pd.concat([features, changes], ignore_index=True) if lines else changes
    return BatchFindings(features, pvalue, counts.lower_bound(alpha), counts.estimate)


def _verdicts(batches: list[EncodedBatch], findings: list[BatchFindings], alpha: float) -> pd.DataFrame:
    pvalues = np.array([finding.pvalue for finding in findings])
    tested = ~np.isnan(pvalues)
    adjusted = pvalues.copy()
    adjusted[tested] = adjust(pvalues[tested], "holm")  # A batch with no p-value does not count as a test.
    changed = [
        tuple(finding.features.feature[finding.features.changed] if differs else batch.misfits)
        for batch, finding, differs in zip(batches, findings, adjusted <= alpha, strict=True)
    ]
    columns = {
        "batch": [batch.name for batch in batches],
        "pvalue": pvalues,
        "adjusted_pvalue": adjusted,
        "drifted": (adjusted <= alpha) | np.array([bool(batch.misfits) for batch in batches]),
        "lower_bound": [finding.lower_bound for finding in findings],
        "estimate": [finding.estimate for finding in findings],
        "rows": [batch.size for batch in batches],
        "changed": changed,
    }
    return pd.DataFrame(columns)


def _importances(reference: Prepared, batches: list[EncodedBatch], findings: list[BatchFindings]) -> pd.DataFrame:
    labels = list(dict.fromkeys([*reference.frame.columns, *(label for batch in batches for label in batch.misfits)]))
    lines = [dict(zip(finding.features.feature, finding.features.importance, strict=True)) for finding in findings]
    cells = [[line.get(label, math.nan) for label in labels] for line in lines]
    names = pd.Index([batch.name for batch in batches], name="batch", tupleize_cols=False)
    return pd.DataFrame(cells, names, pd.Index(labels, name="column", tupleize_cols=False))


def _changes(table: pd.DataFrame, findings: list[BatchFindings]) -> pd.DataFrame:
    lines = [
        (name, *line)
        for name, changed, finding in zip(table.batch, table.changed, findings, strict=True)
        for line in finding.features[["feature", *_CHANGE_FIELDS]].head(len(changed)).itertuples(index=False)
    ]
    return pd.DataFrame(lines, columns=["batch", "column", *_CHANGE_FIELDS]).astype({"importance": float})


def _as_named(batches: object) -> dict[Hashable, object]:
    if isinstance(batches, DataFrameGroupBy):
        batches = dict(iter(batches))
    if not isinstance(batches, Mapping | list | tuple):
        fix = " Write {'name': batch}." if is_table(batches) or hasattr(batches, "shape") else ""
        raise TypeError(f"batches must be a dict, a list or a pandas groupby; got a {type(batches).__name__}.{fix}")
    if not batches:
        raise ValueError("batches is empty. Give at least one.")
    return dict(batches.items() if isinstance(batches, Mapping) else enumerate(batches))


def _group_keys(batches: object) -> list[Hashable]:
    """Return the columns by which a groupby names its batches. They would tell each batch from the reference."""
    if not isinstance(batches, DataFrameGroupBy):
        return []
    keys = batches.keys if isinstance(batches.keys, list) else [batches.keys]
    names = (key.key if isinstance(key, pd.Grouper) else getattr(key, "name", key) for key in keys)
    return [name for name in names if pd.api.types.is_hashable(name) and name in batches.obj.columns]


def _encode(
    reference: object, batches: dict[Hashable, object], columns: Columns, exclude: Columns, keys: list[Hashable]
) -> tuple[Prepared, list[EncodedBatch]]:
    """Encode the reference and all its batches together, so that they have one set of features."""
    titles = {name: f"batch {name!r}" for name in batches}
    first = as_frames({"reference": reference})["reference"]
    frames = {"reference": first}
    for title, batch in zip(titles.values(), batches.values(), strict=True):
        is_empty = isinstance(batch, np.ndarray | list) and len(batch) == 0
        frames[title] = first.iloc[:0] if is_empty else as_frames({"reference": first, title: batch})[title]
    labels = (label for frame in frames.values() for label in frame.columns)
    kept = set(chosen_labels(labels, columns, exclude)) - set(keys)
    for title, frame in frames.items():
        frames[title] = _only(frame, kept)
        if twice := repeated(frames[title].columns):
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
    # A misfit is left empty. Copying the reference's values would make its rare levels look common.
    aligned = {
        title: _only(frame, kept - set(misfits[title])).reindex(columns=first.columns)
        for title, frame in frames.items()
        if len(frame) >= FEWEST_ROWS
    }
    prepared, *others = prepare({"reference": first} | aligned)
    rows = {title: other.rows for title, other in zip(aligned, others, strict=True)}
    return prepared, [EncodedBatch(name, len(frames[t]), rows.get(t), misfits[t]) for name, t in titles.items()]


def _only(frame: pd.DataFrame, labels: set[Hashable]) -> pd.DataFrame:
    return frame.loc[:, np.array([label in labels for label in frame.columns], bool)]


def _misfits(
    models: dict[Hashable, pd.Series], kinds: dict[Hashable, str | None], batch: pd.DataFrame
) -> dict[Hashable, str]:
    """Say what is wrong with each column of the batch that cannot be tested against its model."""
    columns = dict(batch.items())
    unbounded = set(batch.columns[infinite(batch).any(0)])
    misfits = {label: "new column" for label in columns if label not in models}
    for label, kind in kinds.items():
        if label not in columns:
            misfits[label] = "the column is gone"
        elif label in unbounded:
            misfits[label] = "holds infinite values"
        elif kind and not _fits(models[label], columns[label], kind):
            now = _kind(columns[label])
            misfits[label] = f"held {kind}, and now holds {'others' if now in (None, kind) else now}"
    return misfits


def _fits(before: pd.Series, after: pd.Series, kind: str) -> bool:
    if before.dtype == after.dtype and before.dtype.kind in "biufmM":
        return True
    together = _kind(before, after)
    # Dates that are read as text beside one batch would be lost for all the others.
    return together == "dates" if kind == "dates" else together is not None


def _kind(*parts: pd.Series) -> str | None:
    """Return what these hold when they are read together, or None if they cannot be or if they hold nothing."""
    try:
        codes = Encoder.fit({str(i): part.to_frame(0) for i, part in enumerate(parts)}).codes
    except ValueError:
        return None
    return codes[0].kind if codes else None
