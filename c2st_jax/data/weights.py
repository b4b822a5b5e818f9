"""Turns weighted samples into plain ones, so that every method can test them.

Counts repeat their rows. Sampling weights thin them, as in rejection sampling (von Neumann, 1951): a row is kept with a
chance in proportion to its weight, and the rows that are kept are independent draws from the weighted law. Rows of
negative weight are thinned alike, and then change sides.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Message
from c2st_jax.core.limits import MOST_ROWS, check_limit, check_room
from c2st_jax.core.notes import note
from c2st_jax.core.random import Stream
from c2st_jax.data import dependence
from c2st_jax.data.copies import row_hashes, rows_in_both
from c2st_jax.data.tables import OMIT_THEM, as_numeric, as_table

WEIGHT_TYPES = "sampling", "counts"
# The largest weight stands in for the bound of the weights. That misses about one kept row's share of the weighted law.
FEWEST_KEPT = 10
_MOST_NOTED = 4  # samples
# Each sample has the random stream of its own number. These two serve the steps that involve both samples.
_DEALING = 2**20
_MOVING = _DEALING + 1

# None stands for a sample that has no weights.
Weights = Sequence[np.ndarray | None]


def checked_weights(given: object, name: str, rows: int, are_counts: bool, nan_policy: str) -> np.ndarray:
    """Return a float for each row of the sample `name`. A missing weight is NaN, if its row may be omitted."""
    subject = f"The weights of {name}"
    try:
        weights = as_numeric(given, subject).astype(np.float64)
    except TypeError:
        raise TypeError(f"{subject} must be numbers. Convert them, as with pandas.to_numeric.") from None
    if weights.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{subject} need one number for each of its {rows:,} rows; got shape {weights.shape}.")
    weights = weights.ravel()
    if np.isnan(weights).any() and nan_policy != "omit":
        raise ValueError(Message(f"{subject} are missing in {np.isnan(weights).sum():,} rows. ", OMIT_THEM))
    known = weights[~np.isnan(weights)]
    if np.isinf(known).any():
        raise ValueError(f"{subject} must be finite. If they are exponentials, subtract the largest logarithm first.")
    are_whole = bool((known >= 0).all() and (known % 1 == 0).all())
    if are_counts and not are_whole:
        fix = Message("Other weights need ", Argument("weight_type", "sampling"), ".")
        raise ValueError(Message(f"{subject} are no counts, since not all are whole numbers from 0. ", fix))
    if not known.any() or (known / np.abs(known).max()).sum() <= 0:
        raise ValueError(f"{subject} must have a positive sum. If they are logarithms, take their exponential.")
    if are_whole and not are_counts and known.max() > 1:
        fix = Message("If each says how often its row was seen, pass ", Argument("weight_type", "counts"), ".")
        note(Message("The weights are whole numbers, and were taken as sampling weights. ", fix))
    return weights


def repeats(counts: Weights, sizes: Sequence[int], names: Sequence[str], seed: int) -> list[np.ndarray]:
    """Return each sample's positions, each as often as it counts. They are shuffled, or they would look dependent."""
    places = []
    for number, (own, size, name) in enumerate(zip(counts, sizes, names, strict=True)):
        if own is None:
            places.append(np.arange(size))
            continue
        own = np.nan_to_num(own)
        check_limit(f"With its counts, {name}", int(own.sum()), "rows", MOST_ROWS, "Give a random part of the counts.")
        rng = Stream.WEIGHTS.generator(seed, number)
        places.append(rng.permutation(np.arange(size).repeat(own.astype(np.int64))))
        note(f"The {size:,} rows of {name} were repeated by their counts, which gave {len(places[-1]):,}.")
    return places


def repeated_table(sample: object, name: str, places: np.ndarray) -> pd.DataFrame | pd.Series | np.ndarray:
    table = sample if isinstance(sample, pd.Series) else as_table(sample, name)
    check_room(f"Repeating the rows of {name}", 16 * len(places) * table.size / len(table), "Give fewer counts.")
    return table.take(places, axis=0)


def of_pairs(weights: Weights) -> np.ndarray:
    """Return the weight of each pair, from those of its rows."""
    first, *others = (own for own in weights if own is not None)
    if not all(np.allclose(first, other, rtol=1e-6, atol=0, equal_nan=True) for other in others):
        raise ValueError("The rows of a pair must have one weight. Give it for x, and None for y.")
    return first


def refuse_negative(weights: Weights, design: str) -> None:
    if any(own is not None and (own < 0).any() for own in weights):
        raise ValueError(
            f"Negative weights cannot be used with {design}. Test two samples of independent rows at a time. Do not "
            "drop the negative rows, since that changes the distribution."
        )


def chosen_rows(
    rows: Sequence[np.ndarray],
    weights: Weights,
    names: Sequence[str],
    seed: int,
    groups: Sequence[np.ndarray],
    independent: bool,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the positions of each sample's rows that thinning keeps, and which of those have negative weights.

    Copies are dropped first. Afterwards they would be commonest among the heavy rows, and dropping them would bias it.
    """
    usable = [np.ones(len(own), bool) for own in rows]
    if not (independent or groups):
        weights = _dealt_out(rows, weights, seed)
        usable = [mask if own is None else own != 0 for mask, own in zip(usable, weights, strict=True)]
        weighty = [own[mask] for own, mask in zip(rows, usable, strict=True)]
        distinct = dependence.of_samples(weighty, names, seed, None, thins=False).places
        for mask, places in zip(usable, distinct, strict=True):
            mask[mask] = np.isin(np.arange(mask.sum()), places)
    left = [None if own is None else own * mask for own, mask in zip(weights, usable, strict=True)]
    kept = [mask if own is None else own for mask, own in zip(usable, thinned(left, names, seed, groups), strict=True)]
    signs = [np.zeros(mask.sum(), bool) if own is None else own[mask] < 0 for own, mask in zip(left, kept, strict=True)]
    return [np.flatnonzero(mask) for mask in kept], signs


def _dealt_out(rows: Sequence[np.ndarray], weights: Weights, seed: int) -> Weights:
    """Give each row that two samples share to one of them, on a coin, and there at twice its weight.

    One set of rows is often compared under two weightings, and the two samples are then far from independent.
    """
    if len(rows) != 2:
        return weights
    if np.array_equal(rows[0], rows[1], equal_nan=True):
        codes = np.tile(np.arange(len(rows[0])), 2)
    else:
        codes = pd.factorize(np.concatenate([row_hashes(own) for own in rows]))[0]
    of_x, of_y = np.split(codes, [len(rows[0])])
    is_shared = rows_in_both(of_x, of_y)
    if not is_shared.any():
        return weights
    note(f"{is_shared.sum():,} rows are in both samples, and each was dealt to one of them at random.")
    coins = Stream.WEIGHTS.generator(seed, _DEALING).integers(2, size=len(is_shared))
    factors = np.where(is_shared, 2 * coins, 1)[of_x], np.where(is_shared, 2 - 2 * coins, 1)[of_y]
    return [
        factor * (1.0 if own is None else own / np.abs(own).max()) for factor, own in zip(factors, weights, strict=True)
    ]


def thinned(
    weights: Weights, names: Sequence[str], seed: int, groups: Sequence[np.ndarray] = (), noun: str = "rows"
) -> list[np.ndarray | None]:
    """Return which rows of each weighted sample are kept. `groups` may label the rows that go together."""
    masks: list[np.ndarray | None] = []
    for number, (own, name) in enumerate(zip(weights, names, strict=True)):
        if own is None:
            masks.append(None)
            continue
        rng = Stream.WEIGHTS.generator(seed, number)
        chances = np.abs(own) / np.abs(own).max(initial=np.finfo(float).tiny)
        kept = _kept_groups(chances, groups[number], name, rng) if groups else _kept(chances, f"{noun} of {name}", rng)
        if len(weights) <= _MOST_NOTED and not (kept.all() and (own < 0).any()):
            note(f"Thinning by weight kept {kept.sum():,} of the {len(kept):,} {noun} of {name}.")
        masks.append(kept)
    if len(weights) > _MOST_NOTED:
        pooled = np.concatenate([mask for mask in masks if mask is not None])
        note(f"Thinning by weight kept {pooled.sum():,} of the {len(pooled):,} weighted {noun}.")
    return masks


def _kept(chances: np.ndarray, subject: str, rng: np.random.Generator) -> np.ndarray:
    if not chances.any() or chances.sum() < min(FEWEST_KEPT, len(chances) / 2):
        raise ValueError(
            f"The weights are so uneven that thinning would keep only about {chances.sum():.0f} of the "
            f"{len(chances):,} {subject}, and a test needs {FEWEST_KEPT}. Give more rows, or leave out of every "
            "sample the region in which the weights are largest."
        )
    return rng.random(len(chances)) < chances


def _kept_groups(chances: np.ndarray, labels: np.ndarray, name: str, rng: np.random.Generator) -> np.ndarray:
    """Keep groups by their mean weight. If the weights vary within them, each gives one row, chosen by weight."""
    codes = pd.factorize(labels)[0]
    means = np.bincount(codes, chances) / np.bincount(codes)
    kept = _kept(means / means.max(), f"groups of {name}", rng)[codes]
    if np.allclose(chances, means[codes], rtol=1e-6, atol=0):
        return kept
    note(f"The weights vary within the groups of {name}, so each group that was kept gave one row.")
    # The first of several exponential waits to end is each one with a chance in proportion to its rate.
    winners = pd.Series(chances / rng.exponential(size=len(chances))).groupby(codes).idxmax()
    return kept & np.isin(np.arange(len(chances)), winners)


def with_negatives_moved(is_negative: Sequence[np.ndarray], names: Sequence[str], seed: int) -> list[np.ndarray]:
    """Return the pooled rows that count as x, and those that count as y, given the signs of two thinned samples.

    The null says that x's positive part less its negative part is y's. So x's positive rows with y's negative ones
    have the law of y's positive rows with x's negative ones, if each side mixes the two in the right shares.

    Those shares are estimates, whose error the permutations do not know of. But they do allow for a binomial error in
    the mix, and here the mix has none. A side is cut to the size at which the two errors are equal, which by the delta
    method is Kish's effective size of the sample that gave the negative rows.
    """
    rng, starts = Stream.WEIGHTS.generator(seed, _MOVING), (0, len(is_negative[0]))
    positives, negatives = (
        [start + rng.permutation(np.flatnonzero(own == wanted)) for start, own in zip(starts, is_negative, strict=True)]
        for wanted in (False, True)
    )
    nets = np.array([len(plus) - len(minus) for plus, minus in zip(positives, negatives, strict=True)])
    effective = np.maximum(nets, 0) ** 2 / [len(own) for own in is_negative]
    for name, size, minus in zip(names, effective, negatives, strict=True):
        if len(minus) and size < 1:
            raise ValueError(f"The weights of {name} so nearly cancel that its rows are not worth one. Give more rows.")
    excess = [len(minus) for minus in negatives] / nets
    sides = []
    for own, other in (0, 1), (1, 0):
        size = min(nets[own], effective[other] / (1 + 2 * excess[own])) if excess[other] else nets[own]
        stay, moved = positives[own][: round(size * (1 + excess[own]))], negatives[other][: round(size * excess[other])]
        if excess[other]:
            note(
                f"Negative weights count for the other sample, so {len(moved):,} such rows of {names[other]} were put "
                f"with {len(stay):,} rows of {names[own]}."
            )
        sides.append(np.sort(np.r_[stay, moved]))
    return sides
