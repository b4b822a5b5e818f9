"""Chooses the rows that can be taken as independent: it drops copies, thins series, and notes what it did.

Each function returns positions, in their order. A unit is a row, or a block of `group` consecutive rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message
from c2st_jax.core.notes import note
from c2st_jax.core.random import Stream
from c2st_jax.data.copies import copied_units, find_copies
from c2st_jax.data.serial import find_thinning, is_noise_about_a_curve, repeats_within, step_of_clusters

# With fewer units than this, a series cannot be told from a shift.
_FEWEST_KEPT = 5
_MOST_NOTED = 4  # samples
_VOUCH = Message("If they are independent after all, pass ", Argument("independent", True), ".")


class TooFewEffectiveRows(ValueError):
    """The rows are so dependent that no test can give a verdict."""


class Chosen(NamedTuple):
    """The positions to use of each sample, and whether any sample was thinned."""

    places: list[np.ndarray]
    thinned: bool = False


def of_samples(
    samples: Sequence[np.ndarray],
    names: Sequence[str],
    seed: int,
    group: int | None,
    strata: Sequence[np.ndarray] = (),
    *,
    drops_copies: bool = True,
    thins: bool = True,
) -> Chosen:
    """Choose among the rows of independent samples. `group` is None unless the user has labelled groups."""
    rng = Stream.THINNING.generator(seed)
    units = [_unit_means(rows, group) for rows in samples]
    places = [np.arange(len(rows)) for rows in units]
    if group is None and drops_copies and (copies := find_copies(samples, rng)) is not None:
        for name, repeated, shared in zip(names, *copies, strict=True):
            if repeated.any():
                note(f"{repeated.sum():,} rows of {name} are copies of others in it, and were left out.")
            if shared.any():
                note(f"{shared.sum():,} rows of {name} are also in another sample, and count only there.")
        places = [np.flatnonzero(~(repeated | shared)) for repeated, shared in zip(*copies, strict=True)]
        units = [rows[kept] for rows, kept in zip(units, places, strict=True)]
    if not thins:
        return Chosen([_rows_of(kept, group) for kept in places])
    labels = [numbers[:: group or 1][kept] for numbers, kept in zip(strata, places, strict=False)]
    steps = [thinning.step for thinning in find_thinning(units, labels, only_if_sure=group is not None)]
    noun = "rows" if group is None else "groups"
    thinned = [i for i, step in enumerate(steps) if step > 1]
    for i in thinned:
        is_noted = len(thinned) <= _MOST_NOTED
        places[i] = _thinned(places[i], steps[i], rng, f"{noun} of {names[i]}", is_noted)
    if len(thinned) > _MOST_NOTED:
        note(f"The {noun} of {len(thinned)} samples are serially dependent, so one in every {_span(steps)} was used.")
    return Chosen([_rows_of(kept, group) for kept in places], bool(thinned))


def within_groups(
    samples: Sequence[np.ndarray], labels: Sequence[np.ndarray], names: Sequence[str], seed: int
) -> list[np.ndarray]:
    """Choose independent rows from within each group, and at least one, for groups that cannot be permuted whole."""
    rng, places = Stream.THINNING.generator(seed, 2), []
    for rows, groups, name in zip(samples, labels, names, strict=True):
        codes = pd.factorize(groups)[0]
        order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
        starts = np.cumsum(sizes) - sizes
        step, runs_on = step_of_clusters(rows[order], starts)
        if runs_on:  # The groups are pieces of one chain.
            places.append(_thinned(order, step, rng, f"rows of {name}", is_noted=False))
            continue
        steps, positions = np.minimum(step, sizes), np.arange(len(rows)) - starts.repeat(sizes)
        places.append(order[positions % steps.repeat(sizes) == rng.integers(steps).repeat(sizes)])
    left = " and ".join(f"{len(own):,} of {name}" for name, own in zip(names[:_MOST_NOTED], places, strict=False))
    note(f"The rows of a group are more alike in one sample than in another, so they were thinned, to {left}.")
    return places


def are_clustered(rows: np.ndarray, ids: np.ndarray) -> bool:
    """Return whether the rows that share an id are more alike than others."""
    order = np.argsort(ids, kind="stable")
    return repeats_within(rows[order], np.diff(ids[order]) == 0)


def of_pairs(
    sides: Sequence[np.ndarray], seed: int, group: int | None, *, drops_copies: bool = True, thins: bool = True
) -> Chosen:
    """Choose among pairs, or larger sets of matched rows. What the rows of a set share does no harm."""
    places = _without_copied_units(sides, "pairs", group if drops_copies else 1)
    halves = [_unit_means(rows, group)[places] / 2 for rows in sides]  # Their differences cannot overflow.
    differences = np.concatenate([later - halves[0] for later in halves[1:]], axis=1)
    step = find_thinning([differences], only_if_sure=group is not None)[0].step if thins else 1
    if step > 1:
        subject = "differences within the pairs" if group is None else "groups of pairs"
        places = _thinned(places, step, Stream.THINNING.generator(seed), subject)
    return Chosen([_rows_of(places, group)] * len(sides), step > 1)


def of_variables(x: np.ndarray, y: np.ndarray, seed: int, group: int | None, fewest: int = _FEWEST_KEPT) -> Chosen:
    """Choose among the rows of two variables. Serial dependence does harm only where both have it."""
    places = _without_copied_units([x, y], "rows", group)
    found = find_thinning(
        [_unit_means(rows, group)[places] for rows in (x, y)], alike=False, only_if_sure=group is not None
    )
    # An ordered variable is as slow as can be, so the other sets the step.
    step = min((thinning.step for thinning in found if not thinning.ordered), default=1)
    # But if too little would be left of a variable that follows a curve in the other, that curve is the dependence.
    if step * max(fewest, 12) > len(places) and any(thinning.ordered for thinning in found):
        other = (y if found[0].ordered else x)[_rows_of(places, group)]
        step = 1 if len(other) > 3 and is_noise_about_a_curve(other) else step
    if step > 1:
        subject = f"{'rows' if group is None else 'groups'} of both x and y"
        places = _thinned(places, step, Stream.THINNING.generator(seed), subject, fewest=fewest)
    return Chosen([_rows_of(places, group)], step > 1)


def _without_copied_units(sides: Sequence[np.ndarray], noun: str, group: int | None) -> np.ndarray:
    if group is not None:
        return np.arange(len(sides[0]) // group)
    copied = copied_units(sides)
    if copied.any():
        note(f"{copied.sum():,} {noun} are copies of others, and were left out.")
    return np.flatnonzero(~copied)


def _unit_means(rows: np.ndarray, group: int | None) -> np.ndarray:
    return rows if group in (None, 1) else (rows / group).reshape(-1, group, rows.shape[1]).sum(1)


def _rows_of(units: np.ndarray, group: int | None) -> np.ndarray:
    return units if group is None else (units[:, None] * group + np.arange(group)).ravel()


def _thinned(
    places: np.ndarray,
    step: int,
    rng: np.random.Generator,
    subject: str,
    is_noted: bool = True,
    fewest: int = _FEWEST_KEPT,
) -> np.ndarray:
    count = -(-len(places) // step)
    if count < fewest:
        fault = f"The {subject} are serially dependent, as in a chain or a time series, and all {len(places):,} are"
        need = f"worth only about {count} independent {'one' if count == 1 else 'ones'}. A test needs {fewest}."
        fix = Message(" Give a longer run, or several independent runs labelled by ", Argument("groups"), ". ")
        raise TooFewEffectiveRows(Message(f"{fault} {need}", fix, _VOUCH))
    if is_noted:
        left = f"{count:,} of {len(places):,}"
        note(f"The {subject} are serially dependent, and were thinned to one in {step:,}, which left {left}.")
    return places[rng.integers((len(places) - 1) % step + 1) :: step]


def _span(steps: list[int]) -> str:
    low, high = min(step for step in steps if step > 1), max(steps)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"
