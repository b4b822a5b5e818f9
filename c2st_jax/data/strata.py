"""Lays out two samples stratum by stratum."""

import numpy as np
import pandas as pd

from c2st_jax.core.errors import warn
from c2st_jax.core.schemes import Scheme
from c2st_jax.core.sizes import rows_of_units
from c2st_jax.data.row_labels import examples, numbered


def check_nested(strata: list[np.ndarray], groups: list[np.ndarray]) -> None:
    for name, own, group in zip("xy", numbered(strata), groups, strict=True):
        if (split := (pd.Series(own).groupby(group).transform("nunique") > 1).to_numpy()).any():
            raise ValueError(
                f"The groups {examples(group[split])} of {name} have rows in several strata. A group is relabelled "
                "whole, so it must lie in one. Use strata that describe the groups, not their rows."
            )


def by_stratum(labels: list[np.ndarray]) -> tuple[list[np.ndarray], Scheme]:
    """The positions of each sample's rows, sorted. A stratum that one sample lacks shows nothing, and is left out."""
    strata = numbered(labels)
    shared = np.intersect1d(strata[0], strata[1])
    if not len(shared):
        raise ValueError(
            f"No stratum is in both samples: x has {examples(labels[0])}, and y has {examples(labels[1])}. Give the "
            "labels one type and spelling, and cut a continuous variable into bins."
        )
    kept = [np.isin(own, shared) for own in strata]
    lonely = [
        f"{np.count_nonzero(~used):,} rows of {name}, in {examples(own[~used])}"
        for name, own, used in zip("xy", labels, kept, strict=True)
        if not used.all()
    ]
    if lonely:
        warn(f"Strata that only one sample has are left out: {'; and '.join(lonely)}.")
    rows = [np.flatnonzero(used)[np.argsort(own[used], kind="stable")] for own, used in zip(strata, kept, strict=True)]
    return rows, Scheme.of_strata(*(shared.searchsorted(own[i]) for own, i in zip(strata, rows, strict=True)))


def matched_pairs(scheme: Scheme, group: int, rng: np.random.Generator) -> list[np.ndarray]:
    """As many random groups of x and of y from each stratum as both have: the positions of their rows."""
    counts, found = np.array(scheme.counts) // group, []
    for own in counts:
        strata = np.arange(len(own)).repeat(own)
        ranks = np.arange(len(strata)) - (own.cumsum() - own)[strata]
        units = np.lexsort((rng.random(len(strata)), strata))[ranks < counts.min(0)[strata]]
        found.append(rows_of_units(units, group))
    return found
