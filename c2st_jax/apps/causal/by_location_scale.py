"""Scores both directions of each pair with the location-scale generator."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri, stdtrit

from c2st_jax.apps.causal import judges
from c2st_jax.apps.causal.location_scale import Fitted, LocationScale
from c2st_jax.apps.causal.rows import Standardised, subsample, without_wild_rows
from c2st_jax.apps.causal.scores import SHOWN_ROWS, Scores
from c2st_jax.apps.causal.ties import untied
from c2st_jax.core.schemes import PAIRS
from c2st_jax.core.seeds import Stream
from c2st_jax.engine.execution import Execution, Pairs
from c2st_jax.methods import QuadraticMMD

_MOST_ROWS, _JUDGED_ROWS, _FEWEST_DRAWS = 4096, 2048, 8
# The curves cost about this many degrees of freedom, which matters to the interval of a few dozen rows.
_SPENT_ROWS = 8
# Averaging a judge over draws leaves the variance that the real rows bring: about this share of one draw's.
_REAL_SHARE = 0.2
# The paper's linear-time MMD is too noisy to tell two good generators apart.
_JUDGES = judges.JUDGES | {"mmd": QuadraticMMD(bandwidth=0.5, permutations=1)}


class _Model(NamedTuple):
    """Both directions' fits to one copy of the rows."""

    data: Standardised
    centre: np.ndarray
    scale: np.ndarray
    surprise: np.ndarray
    depends: bool

    @classmethod
    def of(cls, data: Standardised, fitted: Fitted) -> Self:
        centre, scale, surprise = (np.asarray(values, np.float64)[:, : len(data.rows)] for values in fitted[:3])
        return cls(data, centre, scale, surprise, bool(fitted.depends.any()))

    @property
    def noise(self) -> np.ndarray:
        return (self.data.rows.T[::-1] - self.centre) / self.scale

    def generated(self) -> np.ndarray:
        """Each row takes its noise from the row before, since they are in random order."""
        return self.data.restored(self.centre + self.scale * np.roll(self.noise, 1, axis=1))

    def straightened(self) -> np.ndarray:
        """(2, n, 2): the ranks of cause and noise. A test sees a misfit there that a thin curve would hide."""
        ranks = np.stack([self.data.rows.T, self.noise], axis=-1).argsort(1).argsort(1)
        return ranks / ranks.shape[1] * 12**0.5


def score_pairs(
    pairs: Sequence[np.ndarray], judge: str, ensemble: int, seed: int, execution: Execution
) -> list[Scores]:
    """Each pair is (n, 2)."""
    tame = [without_wild_rows(rows) for rows in pairs]
    chosen = [subsample(rows, _MOST_ROWS, Stream.CAUSAL_ROWS.generator(seed)) for rows in tame]
    copies = [[*map(Standardised.by_quantiles, untied(rows, Stream.CAUSAL_TIES.generator(seed)))] for rows in chosen]
    fits = iter(execution.map(LocationScale(), [data.rows for own in copies for data in own]))
    models = [[_Model.of(data, next(fits)) for data in own] for own in copies]
    # The last copy is the smoother, so rounding does not count as a misfit.
    views = [own[-1].straightened() for own in models]
    cases = [(real, judges.with_effects(real, np.roll(real[..., 1], 1, axis=1))) for real in views]
    scores = []
    for i, pvalues in enumerate(judges.fit_pvalues(cases, seed, execution)):
        rows, own = chosen[i], models[i]
        found = (
            _by_likelihood(m) if judge == "likelihood" else _by_test(m, judge, ensemble, seed, execution) for m in own
        )
        distances, margins = map(np.array, zip(*found, strict=True))
        gaps = distances[:, 1] - distances[:, 0]
        scores.append(
            Scores(
                distances.mean(0),
                interval=(float((gaps - margins).min()), float((gaps + margins).max())),
                fit_pvalues=pvalues,
                rows=rows[:SHOWN_ROWS],
                generated=own[0].generated()[:, :SHOWN_ROWS],
                used=len(rows),
                outliers=len(pairs[i]) - len(tame[i]),
                seems_independent=not any(model.depends for model in own),
            )
        )
    return scores


def _by_likelihood(model: _Model) -> tuple[np.ndarray, float]:
    """Each direction's distance from the data, and the margin of their difference."""
    surprise = model.surprise
    error = np.std(surprise[1] - surprise[0]) / (surprise.shape[1] - _SPENT_ROWS) ** 0.5
    return surprise.mean(1), ndtri(0.975) * error


def _by_test(model: _Model, judge: str, ensemble: int, seed: int, execution: Execution) -> tuple[np.ndarray, float]:
    """The same from a two-sample statistic, averaged over draws."""
    draws, rng = max(ensemble, _FEWEST_DRAWS), Stream.CAUSAL_CONTEST.generator(seed)
    real = model.straightened()[:, :_JUDGED_ROWS].repeat(draws, axis=0)
    generated = judges.with_effects(real, rng.permuted(real[..., 1], axis=1))
    # As pairs, rows that share a cause stay on one side of a classifier's split.
    (results,) = execution.test_pairs([Pairs(_JUDGES[judge], real, generated, scheme=PAIRS)], seed)
    found = results.statistic.reshape(2, draws)
    variance = found.var(1, ddof=1).sum() * (_REAL_SHARE + 1 / draws)
    return found.mean(1), stdtrit(2 * draws - 2, 0.975) * variance**0.5
