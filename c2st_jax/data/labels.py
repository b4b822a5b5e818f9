"""The arguments that label rows (`groups`, `strata`, `paired` and `weights`), and the rows that each calls for.

`find_labels` and `find_weights` read them from arrays or columns. `arrange` then gives each row of x its partners,
thins by weight, makes groups into blocks of one size, keeps the rows that are independent, and sorts the strata.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from c2st_jax.core.designs import PAIRED, Design, RepeatedMeasures, Stratified, design_of_samples
from c2st_jax.core.errors import Argument, Message
from c2st_jax.core.notes import note, taking_notes
from c2st_jax.data import dependence
from c2st_jax.data import weights as weighting
from c2st_jax.data.blocks import are_exchangeable, as_blocks
from c2st_jax.data.bookkeeping import ID_NAME
from c2st_jax.data.cells import NUMBER, matching
from c2st_jax.data.tables import (
    Columns,
    also_excluding,
    as_frames,
    as_table,
    chosen_labels,
    in_pandas,
    is_table,
    listing,
)

_BY_ID = Message("If a column names the units, pair by it, as with ", Argument("paired", "id"), ".")


class RowLabels(NamedTuple):
    """The labels that were given as `argument`, under the name of each sample. `sizes` are the samples' rows."""

    argument: str
    given: dict[str, object]

    @classmethod
    def by_position(cls, argument: str, samples: Mapping[str, object], labels: Sequence[object]) -> Self:
        """Take one array of labels for each sample. Labels that have an index are aligned with their sample's."""
        given = dict(zip(samples, labels, strict=True))
        for name, sample in samples.items():
            given[name] = aligned(given[name], sample, f"the {argument} of {name}", name)
        return cls(argument, given)

    def checked(self, sizes: list[int]) -> list[np.ndarray]:
        """Return an array for each sample, with one label for each row."""
        arrays = [_as_array(labels) for labels in self.given.values()]
        for name, labels, rows in zip(self.given, arrays, sizes, strict=True):
            if labels.shape != (rows,):
                need = f"one label for each of the {rows} rows of {name}"
                raise ValueError(f"{self.argument} needs {need}; got shape {labels.shape}.")
        return arrays

    def complete(self, sizes: list[int], fix: str = "Give each such row a label of its own.") -> list[np.ndarray]:
        """Return the `checked` labels, of which none may be missing."""
        arrays = self.checked(sizes)
        for name, labels in zip(self.given, arrays, strict=True):
            if pd.isna(labels).any():
                raise ValueError(Message(f"{self.argument} has missing labels for {name}. ", fix))
        return arrays

    def present(self, sizes: list[int], nan_policy: str) -> list[np.ndarray]:
        """Return which rows of each sample have a label. All must, unless they may be omitted."""
        fix = Message("Give those rows a label, or drop them with ", Argument("nan_policy", "omit"), ".")
        arrays = self.checked(sizes) if nan_policy == "omit" else self.complete(sizes, fix)
        return [~pd.isna(labels) for labels in arrays]


def find_labels(
    samples: Mapping[str, object], exclude: Columns, **arguments: object
) -> tuple[Mapping[str, object], Columns, dict[str, RowLabels]]:
    """Return the samples, `exclude` with the columns that hold labels, and the labels of each argument but None."""
    labels = {}
    for argument, choice in arguments.items():
        if choice is None:
            continue
        names = list(choice) if isinstance(choice, tuple | list) else [choice]
        are_names = bool(names) and not any(map(pd.api.types.is_list_like, names))
        if are_names and len(names) == len(set(names)) and any(map(is_table, samples.values())):
            samples = frames = as_frames(samples)
            labels[argument] = RowLabels(argument, _from_columns(frames, Argument(argument, choice), names))
            exclude = also_excluding(exclude, names, frames.values())
        elif not are_names and isinstance(choice, tuple | list) and len(choice) == len(samples):
            labels[argument] = RowLabels.by_position(argument, samples, choice)
        else:
            form = "a pair (labels of x's rows, labels of y's rows)" if len(samples) == 2 else "each sample's labels"
            raise ValueError(f"{argument} must be {form}, or the name of a column of the frames.")
    return samples, exclude, labels


def find_weights(samples: Mapping[str, object], choice: object) -> tuple[Mapping[str, object], list[object]]:
    """Return the samples without the columns that hold weights, and each sample's weights or None.

    A single name is the column of every sample that has it.
    """
    tables = {name: pd.DataFrame(in_pandas(sample)) for name, sample in samples.items() if is_table(sample)}
    if not pd.api.types.is_list_like(choice):
        has_column = [name in tables and choice in tables[name] for name in samples]
        choice = [choice if has_it or not any(has_column) else None for has_it in has_column]
    if not isinstance(choice, tuple | list) or len(choice) != len(samples):
        form = "a pair (weights of x's rows, weights of y's rows)" if len(samples) == 2 else "each sample's weights"
        raise ValueError(f"weights must be {form}, with None for a sample that has none, or the name of a column.")
    found, left = [], dict(samples)
    for (name, sample), own in zip(samples.items(), choice, strict=True):
        if own is not None and not pd.api.types.is_list_like(own):
            if name not in tables or own not in tables[name]:
                known = f"Name one of {listing(tables[name])}" if name in tables else "Give a weight for each row"
                raise ValueError(Message(Argument("weights", own), f" is not a column of {name}. {known}."))
            left[name] = tables[name].drop(columns=[own])
            found.append(tables[name][own])
        else:
            found.append(aligned(own, sample, f"the weights of {name}", name))
    return left, found


def repeated_by_counts(
    samples: Mapping[str, object],
    tables: Mapping[str, object],
    labels: Mapping[str, RowLabels],
    counts: weighting.Weights,
    is_paired: bool,
    seed: int,
) -> tuple[dict[str, object], dict[str, RowLabels]]:
    """Return the samples' tables and their labels, with each row as often as it counts. Pairs are then by position."""
    sizes = [len(as_table(table, name)) for name, table in tables.items()]
    rows = [np.arange(size) for size in sizes]
    if is_paired:
        rows = _partners_by_id(labels["paired"], sizes) if "paired" in labels else _partners_in_order(samples, sizes)
        counts = [weighting.of_pairs([None if c is None else c[at] for c, at in zip(counts, rows, strict=True)])]
        rows = _taken(rows, weighting.repeats(counts, [len(rows[0])], ["the pairs"], seed) * len(rows))
    else:
        rows = weighting.repeats(counts, sizes, list(tables), seed)
    return (
        {name: weighting.repeated_table(tables[name], name, at) for name, at in zip(tables, rows, strict=True)},
        {
            argument: RowLabels(argument, dict(zip(tables, _taken(own.checked(sizes), rows), strict=True)))
            for argument, own in labels.items()
            if argument != "paired"
        },
    )


class Arrangement(NamedTuple):
    """The positions of each sample's rows in the order of their design, and how many of each sample were omitted.

    If there are negative weights, `is_negative` marks those positions.
    """

    places: list[np.ndarray]
    design: Design
    omitted: list[int]
    thinned: bool
    grouped: bool
    is_negative: Sequence[np.ndarray] = ()


class Checks(NamedTuple):
    """Whether the user vouches that the rows are independent, and if not, whether to thin series and to drop copies."""

    independent: bool
    thins: bool
    drops_copies: bool


def arrange(
    samples: Mapping[str, object],
    rows: list[np.ndarray],
    kept: list[np.ndarray],
    labels: Mapping[str, RowLabels],
    is_paired: bool,
    seed: int,
    checks: Checks,
    runs: list[np.ndarray],
    weights: weighting.Weights = (),
) -> Arrangement:
    """Lay out the samples. `kept` marks the given rows that are usable, and `rows` and the positions are of those.

    `runs` may number rows that lie together only because they were sorted. `weights` are those of the given rows.
    """
    sizes, (independent, thins, drops_copies) = [len(mask) for mask in kept], checks
    groups, ids = labels.get("groups"), labels.get("paired")
    if is_paired:
        partners = _partners_in_order(samples, sizes) if ids is None else _partners_by_id(ids, sizes)
        return _in_pairs(partners, rows, kept, groups, seed, checks, weights)

    def of_kept(given: list[np.ndarray]) -> list[np.ndarray]:
        return [of_sample[mask] for of_sample, mask in zip(given, kept, strict=True)]

    places, size, thinned = [np.arange(len(own)) for own in rows], 1, False
    omitted = np.subtract(sizes, [len(own) for own in rows]).tolist()
    if weights:
        own = [None if of_rows is None else of_rows[mask] for of_rows, mask in zip(weights, kept, strict=True)]
        if labels or len(rows) > 2:
            weighting.refuse_negative(own, " or ".join(labels) or "several samples")
        of_groups = [] if groups is None else of_kept(separate_groups(groups, sizes))
        places, signs = weighting.chosen_rows(rows, own, list(samples), seed, of_groups, independent)
        left = [np.isin(np.arange(len(mask)), np.flatnonzero(mask)[at]) for mask, at in zip(kept, places, strict=True)]
        checks, runs = checks._replace(drops_copies=False), _taken(runs, places) if runs else []
        found = arrange(samples, _taken(rows, places), left, labels, False, seed, checks, runs)
        is_negative = _taken(signs, found.places) if any(map(np.any, signs)) else []
        return found._replace(places=_taken(places, found.places), omitted=omitted, is_negative=is_negative)
    strata = of_kept(labels["strata"].checked(sizes)) if "strata" in labels else []
    group = None
    if groups is not None:
        group_labels = of_kept(separate_groups(groups, sizes))
        if strata:
            _check_nested(strata, group_labels)
        with taking_notes(fresh=True) as of_blocks:
            places, size = as_blocks(dict(zip(samples, group_labels, strict=True)), seed)
        group = size
        if size > 1 and not independent and not are_exchangeable(_taken(rows, places), size):
            places, size, group = dependence.within_groups(rows, group_labels, list(samples), seed), 1, None
        else:
            for line in of_blocks:
                note(line)
        rows = _taken(rows, places)
    if not independent:
        numbers = _taken(numbered(strata) if strata else runs, places) if strata or runs else []
        chosen, thinned = dependence.of_samples(
            rows, list(samples), seed, group, numbers, drops_copies=drops_copies, thins=thins or groups is not None
        )
        places = _taken(places, chosen)
    design = design_of_samples([len(own) for own in places])
    if strata:
        places, design = _by_stratum(strata, places)
    return Arrangement(places, design.in_groups(size), omitted, thinned, groups is not None)


def _taken(arrays: Sequence[np.ndarray], places: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [array[own] for array, own in zip(arrays, places, strict=True)]


def aligned(values: object, model: object, subject: str, model_name: str) -> object:
    """Return a Series or a frame in the order of the model's index, if its own has all those labels in another."""
    if not isinstance(values, pd.Series | pd.DataFrame) or not isinstance(model, pd.Series | pd.DataFrame):
        return values
    if values.index.equals(model.index) or not model.index.isin(values.index).all():
        return values
    if values.index.has_duplicates or (model.index.has_duplicates and len(model) == len(values)):
        raise ValueError(
            f"The index of {subject} differs from that of {model_name} and repeats labels, so it is unclear which rows "
            "belong together. Give both one index, or pass plain arrays to match by position."
        )
    note(f"The rows of {subject} were matched with those of {model_name} by their index.")
    return values.iloc[values.index.get_indexer(model.index)]


def pairing_column(samples: Mapping[str, object], columns: Columns) -> Hashable | None:
    """Return a column of ids that the frames hold in different orders, so that rows cannot be paired by position."""
    frames = list(as_frames(samples).values()) if all(map(is_table, samples.values())) else []
    if not frames or frames[0].shape[1] < 2 or any(frame.columns.has_duplicates for frame in frames):
        return None
    asked = () if columns is None else chosen_labels((label for frame in frames for label in frame), columns, None)
    for label in frames[0].columns.difference(asked, sort=False):
        if not all(label in frame for frame in frames):
            continue
        is_named, kind = ID_NAME.search(str(label)) is not None, pd.api.types.infer_dtype(frames[0][label])
        if not (is_named or kind in ("string", "integer", "datetime64", "date")) or not all(
            frame[label].is_unique for frame in frames
        ):
            continue
        first, *others = (pd.Index(frame[label].astype(str)) for frame in frames)
        shared = min(first.isin(other).mean() for other in others)
        if (
            all(map(first.equals, others))
            or shared < (0.5 if is_named or kind == "string" else 1)
            or (len(first) < 8 and not is_named)
        ):
            continue
        if kind == "string" and not is_named and matching(first.to_series(), NUMBER).all():
            continue  # These are measurements that are held as text.
        if kind == "integer" and not is_named:
            fault = (
                f"Column {label!r} holds the same values in every sample, in different orders. If they are ids, pass "
            )
            fix = Message(". If they are data, such as ranks, name it in ", Argument("columns"), ".")
            raise ValueError(Message(fault, Argument("paired", label), fix))
        note(f"The rows were paired by column {label!r}, whose ids are not in one order in all the samples.")
        return label
    return None


def numbered(labels: list[np.ndarray]) -> list[np.ndarray]:
    """Give equal labels one number in all the samples, and missing ones -1."""
    # Integers of two types would meet as floats, which merges long ids.
    dtypes = {array.dtype for array in labels}
    dtype = object if len(dtypes) > 1 and all(dtype.kind in "iu" for dtype in dtypes) else None
    numbers, _ = pd.factorize(pd.concat([pd.Series(array, dtype=dtype) for array in labels], ignore_index=True))
    return np.split(numbers, np.cumsum([len(array) for array in labels])[:-1])


def pandas_indexes(*values: object) -> list[pd.Index]:
    return [value.index for value in values if isinstance(value, pd.Series | pd.DataFrame)]


def _examples(labels: np.ndarray) -> str:
    return listing(pd.Series(labels).drop_duplicates().tolist(), 3)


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


def separate_groups(groups: RowLabels, sizes: list[int]) -> list[np.ndarray]:
    """Return the labels of each sample, after checking that no group is in two."""
    labels = groups.complete(sizes)
    numbers = numbered(labels)
    shared = np.bincount(np.concatenate([np.unique(in_sample) for in_sample in numbers])) > 1
    if shared.any():
        example = _examples(np.concatenate(labels, dtype=object)[shared[np.concatenate(numbers)]][:1])
        where = "both samples" if len(labels) == 2 else "several samples"
        fault = f"groups has {shared.sum()} labels in {where}, such as {example}. The samples must be independent. "
        fix = Message(" If the rows are in pairs, pass ", Argument("paired", True), ".") if len(labels) == 2 else ""
        raise ValueError(Message(fault, "If these are different groups, give them different labels.", fix))
    return labels


def _check_nested(strata: list[np.ndarray], groups: list[np.ndarray]) -> None:
    for name, stratum, group in zip("xy", numbered(strata), groups, strict=True):
        split = pd.Series(stratum).groupby(group).transform("nunique").to_numpy() > 1
        if split.any():
            raise ValueError(
                f"The groups {_examples(group[split])} of {name} have rows in several strata. A group is relabelled "
                "whole, so it must lie in one. Use strata that describe the groups, not their rows."
            )


def _by_stratum(labels: list[np.ndarray], rows: list[np.ndarray]) -> tuple[list[np.ndarray], Design]:
    """Return these rows of each sample sorted by stratum, and their design. A stratum must be in both samples."""
    labels = [labels[0][rows[0]], labels[1][rows[1]]]
    strata = numbered(labels)
    shared = np.intersect1d(strata[0], strata[1])
    if not len(shared):
        raise ValueError(
            f"No stratum is in both samples: x has {_examples(labels[0])}, and y has {_examples(labels[1])}. Give the "
            "labels one type and spelling, and cut a continuous variable into bins."
        )
    ordered, lonely = [], []
    for name, places, given, numbers in zip("xy", rows, labels, strata, strict=True):
        kept = np.isin(numbers, shared)
        ordered.append(places[kept][np.argsort(numbers[kept], kind="stable")])
        if not kept.all():
            lonely.append(f"{np.count_nonzero(~kept):,} rows of {name}, in {_examples(given[~kept])}")
    if lonely:
        note(f"Strata that only one sample has were left out: {'; and '.join(lonely)}.")
    return ordered, Stratified.of(np.bincount(strata[0])[shared], np.bincount(strata[1])[shared])


def _in_pairs(
    partners: list[np.ndarray],
    rows: list[np.ndarray],
    kept: list[np.ndarray],
    groups: RowLabels | None,
    seed: int,
    checks: Checks,
    weights: weighting.Weights,
) -> Arrangement:
    """Arrange the whole pairs. A pair that lost a row is omitted, and the pairs of a group swap together."""
    whole = np.flatnonzero(np.all(_taken(kept, partners), axis=0))
    if not len(whole):
        raise ValueError("Every pair has a missing value, so none is left to test. Exclude the empty columns.")
    omitted = [len(partners[0]) - len(whole)] * len(rows)
    size, thinned = 1, False
    if groups is not None:
        numbers = np.array(_taken(numbered(groups.complete([len(mask) for mask in kept])), partners))
        if np.ptp(numbers, axis=0).any():
            raise ValueError("The two rows of a pair must be in one group. Give both the same label.")
    if weights:
        weighting.refuse_negative(weights, "pairs")
        if groups is None and not checks.independent:  # Copies go first, for the reason in `chosen_rows`.
            sides = [own[mask.cumsum()[at[whole]] - 1] for own, mask, at in zip(rows, kept, partners, strict=True)]
            whole = whole[dependence.of_pairs(sides, seed, None, thins=False).places[0]]
            checks = checks._replace(drops_copies=False)
        of_rows = [None if own is None else own[at[whole]] for own, at in zip(weights, partners, strict=True)]
        of_groups = [] if groups is None else [numbers[0, whole]]
        (mask,) = weighting.thinned([weighting.of_pairs(of_rows)], ["the samples"], seed, of_groups, "pairs")
        whole = whole[mask]
    if groups is not None:
        (chosen,), size = as_blocks({"x": numbers[0, whole]}, seed)
        whole = whole[chosen]
    # The partners are positions among the given rows, and the result holds positions among the kept ones.
    places = [mask.cumsum()[own[whole]] - 1 for mask, own in zip(kept, partners, strict=True)]
    if not checks.independent:
        group, thins = None if groups is None else size, checks.thins or groups is not None
        of_sets, thinned = dependence.of_pairs(
            _taken(rows, places), seed, group, drops_copies=checks.drops_copies, thins=thins
        )
        places = _taken(places, of_sets)
    design = PAIRED.in_groups(size) if len(rows) == 2 else RepeatedMeasures.of(len(rows), len(places[0]), size)
    return Arrangement(places, design, omitted, thinned, groups is not None)


def _partners_in_order(samples: Mapping[str, object], sizes: list[int]) -> list[np.ndarray]:
    """Pair row i with row i, or by the index. Indexes that share no label, like parts of one frame, say nothing."""
    (first, model), *others = samples.items()
    partners = [np.arange(sizes[0])]
    for (name, sample), size in zip(others, sizes[1:], strict=True):
        if size != sizes[0]:
            fault = f"Pairs need as many rows of {name} as of {first}; got {sizes[0]:,} and {size:,}. "
            raise ValueError(Message(fault, _BY_ID))
        places, indexes = np.arange(size), pandas_indexes(model, sample)
        if len(indexes) == 2 and not indexes[0].equals(indexes[1]) and indexes[0].isin(indexes[1]).any():
            if not (indexes[0].is_unique and indexes[0].isin(indexes[1]).all()):
                fault = f"{first} and {name} have different indexes, so it is unclear which rows belong together. "
                fix = "Pair them by label with y.loc[x.index], or by position with y.set_axis(x.index). "
                raise ValueError(Message(fault, fix, _BY_ID))
            places = np.asarray(aligned(pd.Series(places, indexes[1]), model, name, first))
        partners.append(places)
    return partners


def _partners_by_id(ids: RowLabels, sizes: list[int]) -> list[np.ndarray]:
    """Return the positions in each sample of the rows that share an id."""
    labels = ids.checked(sizes)
    numbers = np.concatenate(numbered(labels))
    numbers = np.where(numbers < 0, -1 - np.arange(len(numbers)), numbers)  # A missing id matches no other.
    indexes = [pd.Index(own) for own in np.split(numbers, np.cumsum(sizes)[:-1])]
    for name, given, index in zip(ids.given, labels, indexes, strict=True):
        if index.has_duplicates:
            units = _examples(given[index.duplicated()])
            fault = f"{name} has several rows for the units {units}, so they cannot be paired."
            raise ValueError(Message(fault, " Keep one row for each, or give the column as ", Argument("strata"), "."))
    partners = np.array([index.get_indexer(indexes[0]) for index in indexes])
    partners = partners[:, (partners >= 0).all(0)]
    (first, second, *more), matched = ids.given, partners.shape[1]
    if not matched:
        raise ValueError(
            f"No unit is in {'all the' if more else 'both'} samples: {first} has {_examples(labels[0])}, and {second} "
            f"has {_examples(labels[1])}. Give the ids one type and spelling."
        )
    if lonely := [
        f"{size - matched:,} rows of {name}" for name, size in zip(ids.given, sizes, strict=True) if size > matched
    ]:
        note(f"{' and '.join(lonely)} have no partner, and were left out.")
    return list(partners)
