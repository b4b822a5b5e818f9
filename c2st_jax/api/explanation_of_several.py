"""Where several samples differ: each is set against the rest."""

import dataclasses
from collections.abc import Hashable

import numpy as np
import pandas as pd

from c2st_jax.api.changes.ranking import find_changes
from c2st_jax.api.changes.table import tabulate
from c2st_jax.api.explanation import Explanation, explain
from c2st_jax.api.runners import Runner
from c2st_jax.core.column import Column
from c2st_jax.core.seeds import Stream
from c2st_jax.data.samples import Samples
from c2st_jax.data.tables import listing


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ExplanationOfSeveral(Explanation):
    """x is the rest, and y one sample: in `features` that of each line, and elsewhere `standout`."""

    standout: Hashable
    _pooled: Samples
    _names: list[Hashable]

    def _panel(self, line: int) -> tuple[str, list[Column]]:
        feature, sample, change = self.features.loc[line, ["feature", "sample", "change"]]
        title = f"{feature}, from the rest (x) to {sample} (y): {change}"
        return title, _against_the_rest(self._pooled, self._names.index(sample)).columns()

    def _parts(self) -> list[tuple[str, pd.DataFrame]]:
        shown, changed = self._leading(), f"{self.features.changed.sum()} of {len(self.features)}"
        kinds = [] if self.differences is None else [self.differences.head(4)]
        own = self.rows[self.rows["sample"] == self.standout]
        return [
            (
                f"Columns that change from the rest to a sample: {changed}",
                shown[["feature", "sample", "importance", "change"]],
            ),
            ("Their medians and quartiles, or levels", shown[["feature", "sample", "before", "after"]]),
            *((f"Kinds of difference between {self.standout!r} and the rest", kind) for kind in kinds),
            (f"Rows most typical of {self.standout!r}", own.head(3)),
        ]


def explain_several(
    runner: Runner, samples: Samples, names: list[Hashable], seed: int, sample: Hashable, folds: int, progress: bool
) -> Explanation:
    if sample is not None and sample not in names:
        raise ValueError(f"sample must be one of {listing(names)}; got {sample!r}.")
    # Of two samples, each is the other's rest.
    searched = [names.index(sample)] if sample is not None else [1] if len(names) == 2 else [*range(len(names))]
    rng, group = Stream.FOLDS.generator(seed), samples.group
    changes = [find_changes(_against_the_rest(samples, i).columns(), rng, group, scans=len(searched)) for i in searched]
    evidence = np.array([[change.evidence for change in own] for own in changes])
    best = int(np.logaddexp.reduce(evidence, axis=1).argmax())
    standout, two = searched[best], _against_the_rest(samples, searched[best])
    fit, labels = runner.run(two.x, two.y, group, seed), _names(samples, names, standout)
    found = explain(runner, fit, two, seed, folds, progress, labels, scans=len(searched))
    if any(change.changed for own in changes for change in own) or not found.features.changed.any():
        features, views = _strongest_lines([*map(tabulate, changes)], evidence, [names[i] for i in searched])
    else:  # only the witness found something
        features, views = found.features.assign(sample=[names[standout]] * len(found.features)), found._views
    features.insert(1, "sample", features.pop("sample"))
    found = dataclasses.replace(found, features=features, _views=views)
    return ExplanationOfSeveral(**vars(found), standout=names[standout], _pooled=samples, _names=names)


def _strongest_lines(
    tables: list[tuple[pd.DataFrame, list[tuple[int, ...]]]], evidence: np.ndarray, names: list[Hashable]
) -> tuple[pd.DataFrame, list[tuple[int, ...]]]:
    """`evidence` is (tables, columns), and each table is sorted by its own."""
    places = np.argsort(np.argsort(-evidence, axis=1, kind="stable"), axis=1)
    columns = np.argsort(-evidence.max(0), kind="stable")
    owners = evidence.argmax(0)[columns]
    lines = places[owners, columns]
    merged = pd.concat([table for table, _ in tables]).iloc[owners * len(columns) + lines].reset_index(drop=True)
    views = [tables[owner][1][line] for owner, line in zip(owners, lines, strict=True)]
    return merged.assign(sample=[names[owner] for owner in owners]), views


def _owners(samples: Samples) -> np.ndarray:
    sizes = [*map(len, samples.each())]
    return np.arange(len(sizes)).repeat(sizes)


def _names(samples: Samples, names: list[Hashable], last: int) -> list[Hashable]:
    owners = _owners(samples)
    return [names[owner] for owner in np.r_[owners[owners != last], owners[owners == last]]]


def _against_the_rest(samples: Samples, sample: int) -> Samples:
    is_own = _owners(samples) == sample
    return samples.rearranged(np.flatnonzero(~is_own), np.flatnonzero(is_own))
