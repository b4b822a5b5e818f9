"""Joins the evidence from single columns, pairs of rows and dependence into one verdict on each column.

The scan describes, and is no test: its threshold keeps false alarms rare, but has no guaranteed level.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from c2st_jax.core.column import Column
from c2st_jax.explain.columns import Marginal, PairedClue, scan_marginal, scan_pairs
from c2st_jax.explain.dependence import Link, ResidualShift, scan_dependence

# Between samples of one law, each kind of evidence names a column in about one scan of this many.
_RARITY = 100


class Change(NamedTuple):
    """What is known of one column. It is `changed` when its evidence is past what chance gives any column.

    `alone` says that its marginal law shows that. The last three fields are the other ways in which it changed.
    """

    marginal: Marginal
    evidence: float
    importance: float
    changed: bool
    alone: bool
    link: Link | None
    shift: ResidualShift | None
    in_pairs: PairedClue | None


def find_changes(
    columns: Sequence[Column],
    rng: np.random.Generator,
    group: int = 1,
    last_resort: Callable[[], np.ndarray | None] = lambda: None,
    pair_strata: np.ndarray | None = None,
    scans: int = 1,
) -> list[Change]:
    """Returns a change for each column, in order. Each `group` consecutive rows are one unit.

    `last_resort` may give each column's evidence, and is asked if nothing else is found. Paired rows have
    `pair_strata`, a number for each pair. The threshold is Bonferroni's, over the columns of so many `scans`.
    """
    n = columns[0].n
    rows = len(columns[0].values)
    paired = pair_strata is not None
    threshold = math.log(_RARITY * len(columns) * scans)
    # A column that is equal within every pair cannot itself have changed.
    fixed = [paired and np.array_equal(*column.sides, equal_nan=True) for column in columns]

    design_effects = np.array([_design_effect(column, group, paired) for column in columns])
    marginals = [scan_marginal(column, effect) for column, effect in zip(columns, design_effects, strict=True)]
    evidence = np.array([marginal.evidence for marginal in marginals])
    alone = evidence > threshold
    within = {}
    if pair_strata is not None:
        clues = [scan_pairs(column, group, pair_strata) for column in columns]
        evidence = np.maximum(evidence, [clue.evidence for clue in clues])
        within = {i: clue for i, clue in enumerate(clues) if clue.evidence > threshold}

    # Groups may share a slope even if they share no level, so one row stands for each.
    independent = columns if group == 1 else [column.where(np.arange(rows) % group == 0) for column in columns]
    links, all_shifts = scan_dependence(independent, alone, threshold, rng)
    shifts = {shift.column: shift for shift in all_shifts if not fixed[shift.column]}
    for i, shift in shifts.items():
        evidence[i] = max(evidence[i], shift.evidence)
    blamed = _blame(links, evidence > threshold, threshold, fixed)
    for i, link in blamed.items():
        evidence[i] = max(evidence[i], link.evidence)
    # The partners of a changed column come after every changed one, and before the rest. The cap keeps their order.
    for link in links + [rival for shift in shifts.values() for rival in shift.rivals]:
        capped = min(link.evidence, threshold - 1.5 - 1 / (2 + max(link.evidence, 0)))
        np.maximum.at(evidence, list(link.members), capped)

    if evidence.max() <= threshold and (further := last_resort()) is not None:
        evidence = np.where(fixed, evidence, np.maximum(evidence, further / group))

    # A column that parts the samples has as much evidence as the labels have entropy. The importance is the root of
    # the share of that by which the evidence passes the threshold, softened so that it still ranks those below.
    entropy = rows * scipy.special.entr([n / rows, 1 - n / rows]).sum() / design_effects.max()
    importance = np.sqrt(np.minimum(np.logaddexp(0, evidence - threshold) / entropy, 1))
    changed = evidence > threshold
    return [
        Change(marginal, evidence[i], importance[i], changed[i], alone[i], blamed.get(i), shifts.get(i), within.get(i))
        for i, marginal in enumerate(marginals)
    ]


def _blame(links: list[Link], changed: np.ndarray, threshold: float, fixed: list[bool]) -> dict[int, Link]:
    """Returns the columns that account for the links, each with its strongest link.

    A column that changed on its own, or that several links share, accounts for its links. A lone link is the fault
    of all its members, save those that are `fixed` within pairs.
    """
    unexplained = [link for link in links if link.evidence > threshold and not all(fixed[i] for i in link.members)]
    unexplained.sort(key=lambda link: -link.evidence)
    blamed: dict[int, Link] = {}
    culprits = set(np.flatnonzero(changed).tolist())
    while True:
        for link in unexplained:
            for member in culprits.intersection(link.members):
                blamed.setdefault(member, link)
        unexplained = [link for link in unexplained if culprits.isdisjoint(link.members)]
        if not unexplained:
            return blamed
        # A changed pair also shows in triples, so those count only if the strongest link is a triple itself.
        suspects = unexplained[0].members
        alike = [link for link in unexplained if len(link.members) <= len(suspects)]
        totals = {i: sum(link.evidence for link in alike if i in link.members) for i in suspects if not fixed[i]}
        culprits = {i for i in totals if totals[i] == max(totals.values())}


def _design_effect(column: Column, group: int, paired: bool) -> float:
    """Estimates from the ranks how many of a column's rows are worth one independent row (Kish, 1965)."""
    effect = 1.0
    if group == 1 and not paired:
        return effect
    ranks = np.unique(column.values, return_inverse=True)[1].astype(np.float64)
    x, y = (side - side.mean() for side in np.split(ranks, [column.n]))
    if group > 1:
        # The rows of a group may share a level or a spread, and the stronger of the two counts.
        centred = np.concatenate([x, y])
        for values in (centred, np.abs(centred)):
            effect = max(effect, group * values.reshape(-1, group).mean(1).var() / (values.var() or 1))
        effect = min(effect, group)
    if paired:
        # A correlation r within pairs multiplies the variance of a difference by 1 - r. Only a rise is allowed for.
        effect *= max(1 - x @ y / (np.linalg.norm(x) * np.linalg.norm(y) or 1), 1)
    return float(effect)
