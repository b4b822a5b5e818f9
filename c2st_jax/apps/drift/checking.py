"""`drift_report` tests, sizes and explains each batch against one reference.

Each is prepared with the reference alone, as for a single test, so no batch can change the verdict on another. A column
that the two cannot share is a misfit. It is a finding in itself, and the other columns are tested.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy, Resampler

from c2st_jax.apps.drift.report import DriftReport
from c2st_jax.apps.drift.total_variation import FEWEST_ROWS, TOLERANCE, measure
from c2st_jax.core.arguments import Data, Features, Name
from c2st_jax.core.errors import Argument, Message, naming, warn
from c2st_jax.core.fields import LEVEL
from c2st_jax.core.notes import note, note_parts, taking_notes
from c2st_jax.core.random import Seed, Stream, as_seed
from c2st_jax.data.dependence import TooFewEffectiveRows
from c2st_jax.data.encoder import Misfit
from c2st_jax.data.labels import find_labels, numbered
from c2st_jax.data.ordering import in_order
from c2st_jax.data.prepared import encoded_by
from c2st_jax.data.samples import SampleOptions, Samples, as_samples
from c2st_jax.data.tables import Columns, as_frames, chosen_labels, is_table, listing, repeated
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
    warn_of_failures,
    warn_of_pairing,
)
from c2st_jax.methods import Fused

_CHANGE_FIELDS = ["importance", "change", "before", "after"]


FEWEST_TESTED = Fused.min_rows
_FEWEST_SHARED = 8  # Fewer groups have too few swaps to reject at 0.01.


class Part(NamedTuple):
    """The reference or a batch, in the columns to use, and the labels of its groups if it has any."""

    frame: pd.DataFrame
    groups: np.ndarray | None


class BatchFindings(NamedTuple):
    """What was found in one batch. `features` is as in an explanation, with the `misfits` first."""

    name: Hashable
    size: int
    misfits: dict[Hashable, str]
    features: pd.DataFrame
    pvalue: float = math.nan
    lower_bound: float = math.nan
    estimate: float = math.nan
    failed: bool = False


def drift_report(
    reference: Data,
    batches: Mapping[Name, Data] | Sequence[Data] | DataFrameGroupBy | Resampler,
    *,
    alpha: float = 0.05,
    tolerance: float = 0.0,
    rng: Seed = None,
    columns: Columns = None,
    exclude: Columns = None,
    groups: Hashable = None,
    independent: bool = False,
    features: Features = None,
    progress: bool = True,
) -> DriftReport:
    """Find which batches differ from a reference, by how much, and in which columns.

    Each batch is tested against the reference, and the p-values get Holm's correction for their number.

    Args:
        reference: a DataFrame or an array.
        batches: {name: batch}, a list, or a pandas groupby or resample. They may have any sizes, and other columns.
        alpha: the chance that any batch is wrongly said to have drifted.
        tolerance: the share of rows that may change before it counts. At 0 the test is `auto`, and otherwise that
            of `total_variation`.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the result.
        columns: the columns to use: a name or a list of names, or positions for an array.
        exclude: the columns to leave out, in the same form.
        groups: the name of a column that labels dependent rows, such as a customer or a sensor.
        independent: as in `two_sample_test`.
        features: as in `two_sample_test`.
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
    options: SampleOptions = {"independent": independent, "keeps_all": columns is not None or features is not None}
    with taking_notes() as notes:
        given = {"the reference": reference} | {f"batch {name!r}": batch for name, batch in named.items()}
        first, *parts = _parts(given, columns, exclude, _group_keys(batches), groups, features, seed)
        findings, notes_of = [], {}
        # One batch at a time is pooled with the reference, so the memory is linear in the rows.
        with counting(list(zip(named, parts, strict=True)), progress, unit="batch") as counted:
            for number, (name, part) in enumerate(counted):
                with naming(f"In batch {name!r}: "), taking_notes(fresh=True) as notes_of[name]:
                    draws = Stream.BATCHES.generator(seed, number)
                    findings.append(_check(name, first, part, options, len(named), alpha, tolerance, draws))
        note_parts(notes_of.items(), "batch", "batches", len(named))
    table = _verdicts(findings, alpha)
    warn_of_failures("drift_report", sum(finding.failed for finding in findings), len(table), "batches")
    if untested := [finding.name for finding in findings if math.isnan(finding.pvalue) and not finding.failed]:
        warn(f"The batches {listing(untested)} could not be tested, and got no p-value. The report's notes say why.")
    return DriftReport(
        table=table,
        columns=_importances(first.frame.columns, findings),
        changes=_changes(table, findings),
        alpha=float(alpha),
        tolerance=float(tolerance),
        n=len(first.frame),
        seed=seed,
        notes=tuple(notes),
    )


def _refuse_unreachable(alpha: float, batches: int) -> None:
    """Raise ValueError unless the most permutations that `run` adds put alpha / batches at two steps of a p-value."""
    needed = permutations_to_reach(alpha / batches)
    if needed > MOST_ADDED_PERMUTATIONS:
        cause = f"{batches:,} batches at an alpha of {alpha:g} would need {needed:,} permutations each. "
        fix = Message("Raise ", Argument("alpha"), " or set ", Argument("tolerance", 0.01), ", whose test needs none.")
        raise ValueError(Message(cause, fix))


def _check(
    name: Hashable,
    reference: Part,
    batch: Part,
    options: SampleOptions,
    batches: int,
    alpha: float,
    tolerance: float,
    rng: np.random.Generator,
) -> BatchFindings:
    seed = int(rng.integers(2**53))
    samples, misfits = _beside(reference, batch, options | {"seed": seed}, FEWEST_ROWS if tolerance else FEWEST_TESTED)
    lines = [(label, True, 1.0, words, "", "") for label, words in misfits.items()]
    features = pd.DataFrame(lines, columns=["feature", "changed", *_CHANGE_FIELDS])
    found = BatchFindings(name, len(batch.frame), misfits, features)
    if samples is None:
        return found
    pvalue, ok, group = math.nan, True, samples.design.group
    if min(len(samples.x), len(samples.y)) >= FEWEST_ROWS * group:
        counts, ok = measure(samples, seed, alpha)
        pvalue = counts.pvalue(tolerance)
        found = found._replace(lower_bound=counts.lower_bound(alpha), estimate=counts.estimate) if ok else found
    warn_of_pairing({0: samples}, takes_pairs=False)
    if not tolerance:
        tests, execution, least = stacked({0: (Fused(), samples)}), Execution.for_one_trial(), [samples.least_pvalue]
        results = run(tests, seed, execution, least_pvalues=least, level=alpha / batches, adds_permutations=True)
        pvalue = results.pvalue[0]
    if not ok or math.isnan(pvalue):
        return found._replace(failed=True)
    pairs = np.zeros(len(samples.x), np.int32) if samples.design.matched else None
    changes, _ = tabulate(find_changes(samples.columns(), rng, group, pair_strata=pairs))
    return found._replace(
        features=pd.concat([features, changes], ignore_index=True) if lines else changes, pvalue=pvalue
    )


def _beside(
    reference: Part, batch: Part, options: SampleOptions, fewest: int
) -> tuple[Samples | None, dict[Hashable, str]]:
    """Return the two as samples, or None if they cannot be tested, and what is wrong with each misfit."""
    misfits = {label: "new column" for label in batch.frame if label not in reference.frame}
    misfits |= {label: "the column is gone" for label in reference.frame if label not in batch.frame}
    if len(batch.frame) < fewest:
        note(f"A batch of fewer than {fewest} rows cannot be tested.")
        return None, misfits
    if reference.groups is not None and batch.groups is not None:
        options = options | _group_options(*numbered([reference.groups, batch.groups]))
    while shared := {label for label in reference.frame if label not in misfits}:
        try:
            frames = (_only(part.frame, shared) for part in (reference, batch))
            samples = as_samples(*frames, names=("the reference", "the batch"), **options)
        except Misfit as misfit:
            misfits[misfit.label] = misfit.words
            continue
        except TooFewEffectiveRows as error:
            note(error.args[0])
            return None, misfits
        if min(len(samples.x), len(samples.y)) < fewest * samples.design.group:
            note(f"Fewer than {fewest} independent observations are left, which cannot be tested.")
            return None, misfits
        return samples, misfits
    note("The batch and the reference have no column to compare.")
    return None, misfits


def _group_options(of_reference: np.ndarray, of_batch: np.ndarray) -> SampleOptions:
    """Compare each group with itself if most of the batch's are in the reference, and otherwise count them apart."""
    shared = np.intersect1d(of_reference, of_batch)
    if len(shared) >= max(_FEWEST_SHARED, len(np.unique(of_batch)) / 2):
        note(f"Each of the {len(shared):,} groups that are in both the reference and the batch was set against itself.")
        # The i-th row of a group in the one is paired with its i-th row in the other.
        sides = [pd.Series(side) for side in (of_reference, of_batch)]
        ids = tuple(side + side.groupby(side).cumcount() * 2**32 for side in sides)
        return {"groups": (of_reference, of_batch), "paired": tuple(own.to_numpy() for own in ids)}
    if len(shared):
        note("Groups that are in both the reference and the batch count as two, which makes the test cautious.")
    return {"groups": (of_reference, -1 - of_batch)}


def _verdicts(findings: list[BatchFindings], alpha: float) -> pd.DataFrame:
    pvalues = np.array([finding.pvalue for finding in findings])
    tested = ~np.isnan(pvalues)
    adjusted = pvalues.copy()
    adjusted[tested] = adjust(pvalues[tested], "holm")  # A batch with no p-value does not count as a test.
    changed = [
        tuple(finding.features.feature[finding.features.changed] if differs else finding.misfits)
        for finding, differs in zip(findings, adjusted <= alpha, strict=True)
    ]
    drifted = (adjusted <= alpha) | np.array([bool(finding.misfits) for finding in findings])
    is_unknown = ~drifted & ~tested
    columns = {
        "batch": [finding.name for finding in findings],
        "pvalue": pvalues,
        "adjusted_pvalue": adjusted,
        "drifted": pd.arrays.BooleanArray(drifted, is_unknown) if is_unknown.any() else drifted,
        "lower_bound": [finding.lower_bound for finding in findings],
        "estimate": [finding.estimate for finding in findings],
        "rows": [finding.size for finding in findings],
        "changed": changed,
    }
    return pd.DataFrame(columns)


def _importances(of_reference: pd.Index, findings: list[BatchFindings]) -> pd.DataFrame:
    lines = [dict(zip(finding.features.feature, finding.features.importance, strict=True)) for finding in findings]
    seen = dict.fromkeys(label for line in lines for label in line)
    labels = list(dict.fromkeys([*(label for label in of_reference if label in seen or not seen), *seen]))
    cells = [[line.get(label, math.nan) for label in labels] for line in lines]
    names = pd.Index([finding.name for finding in findings], name="batch", tupleize_cols=False)
    return pd.DataFrame(cells, names, pd.Index(labels, name="column", tupleize_cols=False))


def _changes(table: pd.DataFrame, findings: list[BatchFindings]) -> pd.DataFrame:
    lines = [
        (name, *line)
        for name, changed, finding in zip(table.batch, table.changed, findings, strict=True)
        for line in finding.features[["feature", *_CHANGE_FIELDS]].head(len(changed)).itertuples(index=False)
    ]
    return pd.DataFrame(lines, columns=["batch", "column", *_CHANGE_FIELDS]).astype({"importance": float})


def _as_named(batches: object) -> dict[Hashable, object]:
    if isinstance(batches, DataFrameGroupBy | Resampler):
        parts = dict(iter(batches))
        if all(isinstance(name, str) for name in parts) and list(parts) == sorted(parts):  # pandas puts April first.
            parts = {name: parts[name] for name in in_order(pd.Series(list(parts), dtype=object))[1]}
        batches = parts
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


def _parts(
    given: dict[str, object],
    columns: Columns,
    exclude: Columns,
    keys: list[Hashable],
    groups: Hashable,
    features: Features,
    seed: int,
) -> list[Part]:
    """Return the reference and then each batch. A user's encoder sees all of them at once."""
    filled = {
        title: rows
        for title, rows in given.items()
        if not isinstance(rows, np.ndarray | list | pd.DataFrame) or len(rows)
    }
    if "the reference" not in filled:
        raise ValueError(f"The reference has no rows. It needs at least {FEWEST_TESTED}.")
    if groups is not None and not all(map(is_table, filled.values())):
        raise ValueError(
            Message(Argument("groups"), " names a column, so the reference and the batches must be frames.")
        )
    tables, exclude, labels = find_labels(filled, exclude, groups=groups)
    if features is not None:
        if keys:
            tables = {title: frame.drop(columns=keys, errors="ignore") for title, frame in as_frames(tables).items()}
        tables = encoded_by(features, tables, columns, exclude, seed)
        columns, exclude, keys = None, None, []
    first = as_frames({"the reference": tables["the reference"]})["the reference"]
    frames = {title: as_frames({"the reference": first, title: rows})[title] for title, rows in tables.items()}
    kept = set(chosen_labels((label for frame in frames.values() for label in frame), columns, exclude)) - set(keys)
    for title, frame in frames.items():
        frames[title] = _only(frame, kept)
        if twice := repeated(frames[title].columns):
            raise ValueError(f"{title} has duplicate columns named {listing(twice)}; rename or drop them")
    first = frames["the reference"]
    if len(first) < FEWEST_TESTED or first.columns.empty:
        need = f"at least {FEWEST_TESTED} rows and a column"
        raise ValueError(f"The reference has {len(first)} rows and {first.shape[1]} columns to use. It needs {need}.")
    of_rows = labels["groups"].complete([len(frame) for frame in frames.values()]) if labels else [None] * len(frames)
    parts = dict(zip(frames, map(Part, frames.values(), of_rows), strict=True))
    return [parts.get(title, Part(first.iloc[:0], None)) for title in given]


def _only(frame: pd.DataFrame, labels: set[Hashable]) -> pd.DataFrame:
    return frame.loc[:, np.array([label in labels for label in frame.columns], bool)]
