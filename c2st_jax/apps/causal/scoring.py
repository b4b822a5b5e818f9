"""Scores the two causal directions of one pair."""

from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import scipy
from scipy.special import ndtri

from c2st_jax.apps.causal.tasks import TRAINING_ROWS, ConditionalGAN, Verdict
from c2st_jax.apps.independence import for_independence
from c2st_jax.core import AbstractLearner, Task
from c2st_jax.core.seeds import Stream
from c2st_jax.engine.calls import Call
from c2st_jax.engine.execution import Execution, run_one
from c2st_jax.methods import Fused, KnnC2ST, LinearMMD, NeuralC2ST

T = TypeVar("T")

# The data are in standard deviations, and both directions are judged on that one scale.
JUDGES: dict[str, AbstractLearner] = {
    "knn": KnnC2ST(standardize=False),
    "nn": NeuralC2ST(standardize=False),
    "mmd": LinearMMD(bandwidth=0.25),
}
FEWEST_ROWS, _MOST_ROWS = 20, 5000
_OUTLIER_SHARE, _DEPENDENCE_LEVEL = 0.05, 0.01
_JUDGED_ROWS, _CHOOSING_ROWS, _FINALISTS, _SPLITS = 2048, 1024, 4, 8


class Scores(NamedTuple):
    """`distances` and `generated` have x->y, then y->x. The latter holds the winners' effects for some `rows`."""

    distances: np.ndarray
    generated: np.ndarray
    rows: np.ndarray
    interval: tuple[float, float]
    used: int
    seems_independent: bool


def score_directions(rows: np.ndarray, judge: str, ensemble: int, seed: int, execution: Execution) -> Scores:
    """`rows` is (n, 2). Both directions get the same random numbers, so swapping the columns swaps the scores."""
    untrimmed = Stream.CAUSAL_ROWS.generator(seed).permutation(rows)[:_MOST_ROWS]
    rows = _without_outliers(untrimmed)
    centre, spread = _moments(rows)
    standard = ((rows - centre) / spread).astype(np.float32)
    forward, backward = (
        _Direction(pairs, Verdict(JUDGES[judge]), seed, execution).contest(ensemble)
        for pairs in (standard, standard[:, ::-1])
    )
    distances = np.array([side.terms.mean() for side in (forward, backward)])
    variance = np.var(backward.terms - forward.terms, ddof=1) / len(forward.terms)
    variance += forward.training_variance + backward.training_variance
    score, margin = distances[1] - distances[0], ndtri(0.975) * variance**0.5
    generated = np.stack([forward.effects, backward.effects]) * spread[::-1, None] + centre[::-1, None]
    interval = float(score - margin), float(score + margin)
    # Without dependence, the scores differ only in how well each variable's own shape is generated.
    seems_independent = abs(score) > margin and not _depends(untrimmed, seed)
    if seems_independent:
        interval = min(interval[0], 0.0), max(interval[1], 0.0)
    return Scores(distances, generated, rows[: generated.shape[1]], interval, len(rows), bool(seems_independent))


def _depends(rows: np.ndarray, seed: int) -> bool:
    # Ranks in a fixed order make the answer the same for either order of the columns.
    ranks = sorted(np.unique(column, return_inverse=True)[1].tolist() for column in rows[:_JUDGED_ROWS].T)
    pairs = np.array(ranks).T
    test = for_independence(Fused(permutations=199), 1)
    return bool(run_one(test, pairs, pairs[:0], seed).pvalue <= _DEPENDENCE_LEVEL)


def _moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    extent = np.ptp(rows, axis=0)
    extent[extent == 0] = 1  # dividing by it first keeps the squares in range
    centre = rows.mean(0)
    return centre, extent * ((rows - centre) / extent).std(0).clip(1e-12)


def _without_outliers(rows: np.ndarray) -> np.ndarray:
    """Drops the most isolated rows, unless a variable would be left constant."""
    centre, spread = _moments(rows)
    standard = (rows - centre) / spread
    isolation = scipy.spatial.KDTree(standard).query(standard, [10])[0][:, 0].round(9)
    kept = rows[isolation <= np.quantile(isolation, 1 - _OUTLIER_SHARE)]
    return kept if np.ptp(kept, axis=0).all() else rows


class _Contest(NamedTuple):
    """The winner's share of the distance for each row judged, the finalists' variance, and a draw of the winner."""

    terms: np.ndarray
    training_variance: float
    effects: np.ndarray


class _Direction:
    """Generators of the second column from the first."""

    def __init__(self, pairs: np.ndarray, judge: Verdict, seed: int, execution: Execution) -> None:
        self._pairs, self._judge, self._execution = pairs, judge, execution
        self._rng = Stream.CAUSAL_CONTEST.generator(seed)
        self._gan = ConditionalGAN()
        self._generate = Call(self._gan, "generate")
        self._levels = np.unique(pairs[:, 1])

    def contest(self, ensemble: int) -> _Contest:
        # A small ensemble gets spares, only to measure how much training varies.
        generators = self._train(max(ensemble, _FINALISTS))
        order = np.arange(len(generators))
        if ensemble > 1:
            subset = self._subset(_CHOOSING_ROWS)
            distances = self._judged([(generator, subset) for generator in generators[:ensemble]]).mean(1)
            order[:ensemble] = np.argsort(distances, kind="stable")
        finalists = [generators[i] for i in order[:_FINALISTS]]
        # The winner's first score is biased by the choice, so the finalists are judged again on fresh draws.
        subsets = [self._subset(_JUDGED_ROWS) for _ in range(_SPLITS // 2)]
        subsets += [subset[::-1] for subset in subsets]
        terms = self._judged([(generator, subset) for generator in finalists for subset in subsets])
        terms = terms.reshape(_FINALISTS, -1)
        judged = np.concatenate([subset[len(subset) // 2 :] for subset in subsets])
        visits = np.bincount(judged)
        by_row = np.bincount(judged, terms[0])[visits > 0] / visits[visits > 0]
        shown = np.arange(min(len(self._pairs), _JUDGED_ROWS))
        return _Contest(by_row, float(terms.mean(1).var(ddof=1)), self._effects(finalists[0], shown))

    def _run(self, task: Task[T], xs: np.ndarray, ys: np.ndarray) -> T:
        return self._execution.map(task, xs, ys, int(self._rng.integers(2**53)))

    def _train(self, count: int) -> list[Any]:
        orders = [np.resize(self._rng.permutation(len(self._pairs)), TRAINING_ROWS) for _ in range(count)]
        rows = self._pairs[np.stack(orders)]
        stacked = self._run(self._gan, rows, rows[:, :0])
        return [jax.tree.map(lambda leaf, i=i: leaf[i], stacked) for i in range(count)]

    def _subset(self, most: int) -> np.ndarray:
        return self._rng.permutation(len(self._pairs))[: min(most, len(self._pairs)) // 2 * 2]

    def _effects(self, generator: Any, subset: np.ndarray) -> np.ndarray:
        """Rounded to values that the effect takes, or a judge would prefer the coarser variable as the cause."""
        causes, z = np.resize(self._pairs[subset, 0], _JUDGED_ROWS), self._rng.standard_normal(_JUDGED_ROWS, np.float32)
        effects = self._generate(generator, causes, z)[: len(subset)]
        nearest = np.searchsorted((self._levels[1:] + self._levels[:-1]) / 2, effects)
        return np.where(np.isfinite(effects), self._levels[nearest], np.nan)

    def _judged(self, cases: list[tuple[Any, np.ndarray]]) -> np.ndarray:
        """(cases, rows judged), with NaN for a case that failed."""
        real = self._pairs[np.stack([subset for _, subset in cases])]
        generated = np.stack([real[..., 0], np.stack([self._effects(*case) for case in cases])], axis=-1)
        return np.asarray(self._run(self._judge, real, generated), np.float64)[:, : real.shape[1] // 2]
