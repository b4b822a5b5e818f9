"""Whether a model returns its training rows, which no two-sample statistic can see (Remark 4 of the paper).

A sample's ratio is its distance to the nearest training row over that to the second nearest. Unlike a distance,
it is not lowered by keeping to a dense region. Held-out real rows show how often each ratio arises honestly.
"""

from typing import NamedTuple

import numpy as np

from .distances import distance_blocks
from .health import excess_pvalue, row_keys
from .scaling import Scaling

EXACT = 1e-5  # equal but for rounding
_RATIOS = EXACT, 1 / 100, 1 / 10, 1 / 3, 1 / 2, 2 / 3


class Nearest(NamedTuple):
    row: np.ndarray
    ratio: np.ndarray


class Copying(NamedTuple):
    """`suspects` are the samples under the ratio at which the evidence is strongest, and any exact copies."""

    pvalue: float
    exact: int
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


class CopyCheck:
    """Looks under each scaling: slight noise on a nearly constant feature hides a copy once it is standardised."""

    def __init__(self, train: np.ndarray, held_out: np.ndarray, scalings: list[Scaling]) -> None:
        self._train, self._held_out = ([_Targets(rows, s) for s in scalings] for rows in (train, held_out))
        self._controls = [targets.nearest(held_out) for targets in self._train]
        self.exact_by_chance = bool((self._controls[0].ratio <= EXACT).any())

    def __call__(self, sample: np.ndarray) -> Copying:
        found = []
        for train, held_out, control in zip(self._train, self._held_out, self._controls, strict=True):
            nearest, decoys = train.nearest(sample), held_out.nearest(sample)
            for ratio in _RATIOS:
                close = nearest.ratio <= ratio
                hits, control_hits = _count_hits(nearest, control, ratio)
                pvalue = excess_pvalue(hits, len(sample), control_hits, len(control.row))
                # A model that is as often this near to rows it never saw has found a mode, not copied.
                pvalue = pvalue if close.sum() > 2 * (decoys.ratio <= ratio).sum() else 1.0
                excess = max(close.mean() - (control.ratio <= ratio).mean(), 0)
                exact = int((nearest.ratio <= EXACT).sum())
                found.append(Copying(pvalue, exact, float(excess), np.flatnonzero(close), nearest))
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
