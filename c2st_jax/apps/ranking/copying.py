"""Whether a model returns its training rows, which no two-sample statistic can see (Remark 4 of the paper).

A sample's ratio is its distance to the nearest training row over that to the second nearest. Unlike a distance,
it is not lowered by keeping to a dense region. Held-out real rows show how often each ratio arises honestly.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from c2st_jax.apps.ranking.distances import distance_blocks
from c2st_jax.apps.ranking.health import excess_pvalue, row_keys
from c2st_jax.apps.ranking.scaling import Scaling

EXACT = 1e-5  # equal but for rounding
_RATIOS = EXACT, 1 / 100, 1 / 10, 1 / 3, 1 / 2, 2 / 3


class Nearest(NamedTuple):
    row: np.ndarray
    ratio: np.ndarray


class Copying(NamedTuple):
    """`suspects` are the samples under the most telling ratio, and `excess` estimates the share that are copies."""

    pvalue: float
    exact: int
    exact_by_chance: bool
    excess: float
    suspects: np.ndarray
    nearest: Nearest


class _Targets:
    def __init__(self, rows: np.ndarray, scaling: Scaling) -> None:
        # A repeated row would be its own second neighbour.
        self._positions = np.array(list({key: i for i, key in enumerate(row_keys(rows))}.values()))
        self._rows, self._scaling = scaling.exact(rows[self._positions]), scaling

    def nearest(self, queries: np.ndarray) -> Nearest:
        queries = self._scaling.exact(queries)
        rows, ratios = np.zeros(len(queries), int), np.ones(len(queries))
        for block, squared in distance_blocks(queries, self._rows):
            first = squared.argmin(1)
            squared[np.arange(len(block)), first] = np.inf
            # The product has cancellation just where it matters, so the two distances are taken again.
            two = np.stack([first, squared.argmin(1)])
            distances = np.linalg.norm(self._rows[two] - queries[block], axis=2)
            rows[block] = np.where(distances[0] <= distances[1], *two)
            ratios[block] = distances.min(0) / np.maximum(distances.max(0), 1e-300)
        return Nearest(self._positions[rows], ratios)


class _Singletons:
    """The rows that occur once in the training and held-out rows together.

    A model that does not know which of them it trained on lands on both kinds alike, whatever it draws from.
    """

    def __init__(self, train: np.ndarray, held_out: np.ndarray, scaling: Scaling) -> None:
        pooled = np.concatenate([train, held_out])
        keys = row_keys(pooled)
        counts = Counter(keys)
        self._once = np.array([counts[key] == 1 for key in keys])
        self._trained_on = np.arange(len(pooled)) < len(train)
        self._targets = _Targets(pooled, scaling)

    def pvalues(self, sample: np.ndarray) -> list[float]:
        nearest, sides = self._targets.nearest(sample), (self._once & self._trained_on, self._once & ~self._trained_on)
        hits = (np.unique(nearest.row[nearest.ratio <= ratio]) for ratio in _RATIOS)
        return [excess_pvalue(sides[0][h].sum(), sides[0].sum(), sides[1][h].sum(), sides[1].sum()) for h in hits]


class _Check:
    """The evidence at each ratio, under one scaling."""

    def __init__(self, train: np.ndarray, held_out: np.ndarray, scaling: Scaling) -> None:
        self._train, self._held_out = _Targets(train, scaling), _Targets(held_out, scaling)
        self._singletons = functools.cache(lambda: _Singletons(train, held_out, scaling))
        self.control = self._train.nearest(held_out)

    def __call__(self, sample: np.ndarray) -> Iterator[Copying]:
        nearest, decoys, control = self._train.nearest(sample), self._held_out.nearest(sample), self.control
        exact = int((nearest.ratio <= EXACT).sum())
        # Where rows repeat by chance, a model that favours common values matches more of them than real data do.
        by_chance = bool(min(control.ratio.min(), decoys.ratio.min()) <= EXACT)
        floors = self._singletons().pvalues(sample) if by_chance else [0.0] * len(_RATIOS)
        for ratio, floor in zip(_RATIOS, floors, strict=True):
            close = nearest.ratio <= ratio
            hits, control_hits = _count_hits(nearest, control, ratio)
            pvalue = max(excess_pvalue(hits, len(sample), control_hits, len(control.row)), floor)
            # A model that is as often this near to rows it never saw has found a mode, not copied.
            if not by_chance and close.sum() <= 2 * (decoys.ratio <= ratio).sum():
                pvalue = 1.0
            honest = (control.ratio <= ratio).mean()
            excess = float((close.mean() - honest) / (1 - honest)) if close.mean() > honest else 0.0
            yield Copying(pvalue, exact, by_chance, excess, np.flatnonzero(close), nearest)


class CopyCheck:
    """Looks under each scaling: slight noise on a nearly constant feature hides a copy once it is standardised."""

    def __init__(self, train: np.ndarray, held_out: np.ndarray, scalings: list[Scaling]) -> None:
        self._checks = [_Check(train, held_out, scaling) for scaling in scalings]
        self.chance_matches = float((self._checks[0].control.ratio <= EXACT).mean())

    def __call__(self, sample: np.ndarray) -> Copying:
        found = [copying for check in self._checks for copying in check(sample)]
        strongest = min(found, key=lambda copying: (copying.pvalue, -copying.excess))
        return strongest._replace(pvalue=min(strongest.pvalue * len(found), 1.0))


def _count_hits(sample: Nearest, control: Nearest, ratio: float) -> tuple[int, int]:
    """The rows of each under this ratio. Of near copies of one training row only the nearest counts.

    Otherwise a model that collapsed to one point would be flagged whenever a training row happened to lie near.
    """
    rows, ratios = (np.concatenate(parts) for parts in zip(control, sample, strict=True))
    close = np.flatnonzero(ratios <= ratio)
    if ratio > EXACT:
        close = close[np.argsort(ratios[close], kind="stable")]  # a tie goes to the control, which is cautious
        close = close[np.unique(rows[close], return_index=True)[1]]
    from_control = int((close < len(control.row)).sum())
    return len(close) - from_control, from_control
