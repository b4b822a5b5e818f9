"""Signs that a model is broken, or that two sets share rows."""

from collections import Counter

import numpy as np
import scipy  # loads scipy.stats, which is slow, on first use

from c2st_jax.apps.ranking.scaling import Scaling
from c2st_jax.data.sets import SampleSet

_DIVERGED, _CONSTANT, _COLLAPSED = 100, 0.01, 0.2  # as multiples of the real data's spread
_STRAY = 3  # as a multiple of the farthest real row
_CHANCE = 1e-6  # a pattern is reported when independent rows would show it less often than this


def row_keys(rows: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in rows + 0.0]  # adding 0.0 turns -0.0 into 0.0


def excess_pvalue(hits: int, rows: int, control_hits: int, control_rows: int) -> float:
    """Fisher's exact test that hits are no commoner among the rows than among the controls."""
    return float(scipy.stats.hypergeom.sf(hits - 1, rows + control_rows, hits + control_hits, rows)) if hits else 1.0


def shared_rows(rows: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Which rows are also in `other`; none, if its own repeats show that equal rows arise by chance."""
    counts = Counter(row_keys(other))
    shared = np.array([key in counts for key in row_keys(rows)])
    repeats = sum(count for count in counts.values() if count > 1)
    plain = shared.mean() > 10 * repeats / len(other)
    return shared & plain & (excess_pvalue(shared.sum(), len(rows), repeats, len(other)) < _CHANCE)


def examine(model: SampleSet, real: np.ndarray, scaling: Scaling) -> None:
    """Record the model's fault and doubts."""
    real = scaling(real)
    rows, real_spread = scaling.exact(model.rows), np.sqrt(real.var(0, dtype=np.float64).sum())
    radii, farthest = np.linalg.norm(rows, axis=1), np.linalg.norm(real, axis=1).max()
    distance = np.median(radii) / real_spread
    spread = np.sqrt((rows - rows[0]).var(0).sum()) / real_spread
    if distance > _DIVERGED:
        model.fault = f"has diverged, or has other units: it lies {distance:.3g} times as far out as the real data"
    elif spread < _CONSTANT:
        model.fault = f"is {'nearly ' if spread > 1e-5 else ''}constant"
    if model.fault:
        return
    # Every statistic is bounded, so a few wild samples hardly move it.
    strays = int((radii > _STRAY * farthest).sum())
    if radii.max() > _DIVERGED**2 * farthest or excess_pvalue(strays, len(rows), 0, len(real)) < _CHANCE:
        model.doubts.append(f"has {strays:,} of {len(rows):,} samples far outside the real data")
    if spread < _COLLAPSED:
        model.doubts.append(f"has collapsed to {spread:.0%} of the real data's spread")
    scaled, count = scaling(model.rows), min(len(rows), len(real))
    distinct, expected = (len(set(row_keys(values[:count]))) for values in (scaled, real))
    if distinct < expected / 2 - 2:
        model.doubts.append(f"repeats itself, with {distinct:,} distinct samples in {count:,}")
    if leaked := shared_rows(scaled, real).sum():
        model.doubts.append(
            f"has {leaked:,} samples that are also in the real data, which flatters it. Hold the real data out"
        )
