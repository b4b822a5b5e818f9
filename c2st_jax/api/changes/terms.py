"""Each column as a few standardised functions of its ranks, whose correlations describe its dependence on others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from c2st_jax.core.column import Column

_FEWEST_ROWS, _MOST_LEVELS = 5, 24


class Terms(NamedTuple):
    """`values` is (terms, rows), and the first n rows are x. The terms of a column are consecutive.

    `owners` numbers each term's column. `costs` is the log of how unlikely a place to look it is within its column.
    `is_score` marks the normal scores. `present` is (terms, rows) too, or None if there are no holes.
    """

    values: np.ndarray
    n: int
    owners: np.ndarray
    costs: np.ndarray
    is_score: np.ndarray
    present: np.ndarray | None

    @property
    def sides(self) -> tuple[np.ndarray, np.ndarray]:
        return self.values[:, : self.n], self.values[:, self.n :]

    @property
    def firsts(self) -> np.ndarray:
        """Each column's first term."""
        return np.flatnonzero(np.diff(self.owners, prepend=-1))


def waves_for(columns: int) -> int:
    return 8 if columns <= 16 else 4 if columns <= 48 else 2 if columns <= 128 else 1


def as_terms(columns: Sequence[Column], changed: np.ndarray) -> Terms:
    """A `changed` column is ranked within each sample, so that its own change is not taken for one of dependence."""
    rows, n, waves = len(columns[0].values), columns[0].n, waves_for(len(columns))
    normal = ndtri((np.arange(2 * rows) + 0.5) / (2 * rows))
    # These tables are indexed by rank.
    tables = np.vstack([normal, np.cos(np.outer(np.arange(2, waves + 1) * np.pi, np.arange(2 * rows) / (2 * rows)))])
    tables, blocks, owners, costs, is_score, present = tables.astype(np.float32), [], [], [], [], []
    for owner, column in enumerate(columns):
        missing = np.isnan(column.values)
        if column.is_unordered:
            own = np.array(_level_marks(column, missing), np.float32).reshape(-1, rows)
            costs += [*np.log(np.full(len(own), len(own)))]
        else:
            parts = [_places(part, 2 * rows) for part in (column.sides if changed[owner] else [column.values])]
            own = tables[: min(waves, *(shapes for _, shapes in parts)), np.concatenate([part[0] for part in parts])]
            costs += [*2 * np.log(np.arange(1, len(own) + 1))]
        marked = int(_is_common(missing))
        blocks += [_filled(own, missing, n), *[missing[None].astype(np.float32)] * marked]
        owners += [owner] * (len(own) + marked)
        costs += [0.0] * marked
        is_score += [place == 0 and not column.is_unordered for place in range(len(own))] + [False] * marked
        present += [~missing] * len(own) + [np.ones(rows, bool)] * marked
    holes = None if all(map(np.all, present)) else np.array(present, np.float32)
    return Terms(np.vstack(blocks), n, np.array(owners, int), np.array(costs), np.array(is_score, bool), holes)


def _is_common(marked: np.ndarray) -> bool:
    return bool(_FEWEST_ROWS <= np.count_nonzero(marked) <= len(marked) - _FEWEST_ROWS)


def _level_marks(column: Column, missing: np.ndarray) -> list[np.ndarray]:
    counts = np.bincount(column.values[~missing].astype(int))
    # The second of two levels says nothing more.
    common = np.argsort(-counts, kind="stable")[: 1 if np.count_nonzero(counts) == 2 else _MOST_LEVELS]
    return [marked for level in common if _is_common(marked := column.values == level)]


def _places(values: np.ndarray, steps: int) -> tuple[np.ndarray, int]:
    """Each value's mid-rank among those present, out of `steps`, and how many different terms they can bear."""
    order = np.argsort(values)
    ordered = values[order]
    present = int(ordered.searchsorted(np.nan))
    starts = np.flatnonzero(np.r_[True, ordered[1:present] > ordered[: max(present - 1, 0)]])
    lengths = np.diff(starts, append=present)
    places = np.zeros(len(values), np.intp)
    places[order[:present]] = np.repeat((2 * starts + lengths) * steps // (2 * max(present, 1)), lengths)
    # Where a few values hold nearly all the rows, every function of the ranks is much the same.
    return places, min(len(starts) - 1, round(present**2 / max(int(lengths @ lengths), 1)))


def _filled(terms: np.ndarray, missing: np.ndarray, n: int) -> np.ndarray:
    """A hole takes its sample's mean, which adds nothing to a correlation."""
    if len(terms) and missing.any():
        for side, holes in zip(np.split(terms, [n], axis=1), np.split(missing, [n]), strict=True):
            side[:, holes] = side[:, ~holes].sum(1, keepdims=True) / max(np.count_nonzero(~holes), 1)
    return terms


def standardised(values: np.ndarray) -> np.ndarray:
    """A constant term becomes zeros."""
    centred = values - values.mean(1, keepdims=True)
    spreads = np.sqrt(np.einsum("tr,tr->t", centred, centred) / values.shape[1])
    centred *= np.where(spreads > 1e-5, 1 / np.maximum(spreads, 1e-5), 0)[:, None]
    return centred
