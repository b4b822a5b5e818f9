"""The columns by which a model's samples can be told from real rows."""

from collections.abc import Hashable, Sequence

import numpy as np
import scipy  # loads scipy.stats, which is slow, on first use

from c2st_jax.apps.ranking.classifiers import Judge, upper_tail
from c2st_jax.methods import TreeC2ST
from c2st_jax.numerics.ranks import FEWEST_TIED

_MOST_SUSPECTS = 10


def giveaways(
    real: np.ndarray, sample: np.ndarray, sources: Sequence[Hashable], alpha: float, seed: int
) -> tuple[Hashable, ...]:
    """Those that differ on their own, the plainest first, then those that differ only together.

    `sources` names each feature's column. A perfect model has any named with probability at most `alpha`.
    """
    pvalues = [min(_own_pvalues(*pair)) for pair in zip(real.T, sample.T, strict=True)]
    alone = [sources[i] for i in np.argsort(pvalues, kind="stable") if 2 * len(pvalues) * pvalues[i] <= alpha / 2]
    others = np.array([source not in alone for source in sources])
    together = _together(real * others, sample * others, sources, alpha / 2, seed) if others.sum() > 1 else []
    return tuple(dict.fromkeys(alone + together))


def _own_pvalues(real: np.ndarray, sample: np.ndarray) -> tuple[float, float]:
    """For equal distribution functions (the Dvoretzky-Kiefer-Wolfowitz bound), and for equal shares of tied values."""
    n, (_, value, counts) = len(real), np.unique(np.r_[real, sample], return_inverse=True, return_counts=True)
    widest = np.abs(np.cumsum(counts - 2 * np.bincount(value[:n], minlength=len(counts)))).max()
    tied = counts[value] >= FEWEST_TIED
    by_ties = scipy.stats.hypergeom.cdf(min(tied[:n].sum(), tied[n:].sum()), 2 * n, tied.sum(), n) if tied.any() else 1
    return float(np.e * np.exp(-(float(widest) ** 2) / n)), 2 * float(by_ties)


def _together(
    real: np.ndarray, sample: np.ndarray, sources: Sequence[Hashable], alpha: float, seed: int
) -> list[Hashable]:
    """The columns whose shuffling makes trees less accurate on held-out rows."""
    judge = Judge(TreeC2ST(), real, sample, seed)
    if judge.pvalue > alpha:
        return []
    gains = judge.details["split_gain"]
    suspects = list(dict.fromkeys(sources[i] for i in np.argsort(-gains) if gains[i] > 0))[:_MOST_SUSPECTS]
    rows, pvalues = np.concatenate([real[len(real) // 2 :], judge.held_out]), {}
    shuffled = np.random.default_rng(seed).permutation(rows)
    for column in suspects:
        own = np.array([source == column for source in sources])
        false_alarms, catches = np.split(judge.calls_fake(np.where(own, shuffled, rows)), 2)
        pvalues[column] = upper_tail(judge.catches - catches, false_alarms - judge.false_alarms)
    return sorted((column for column in suspects if len(suspects) * pvalues[column] <= alpha), key=pvalues.__getitem__)
