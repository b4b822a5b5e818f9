"""`cause_effect` checks each pair of variables, has a generator score both directions, and presents the results."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Collection, Iterator, Sequence, Sized
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple, TypedDict, TypeGuard, Unpack, cast, overload

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from c2st_jax.apps.causal import cgan, location_scale, scoring
from c2st_jax.apps.causal.scoring import FEWEST_LEVELS, FIT_LEVEL, JUDGES, PairScores, StandardisedPair
from c2st_jax.core.archives import as_path
from c2st_jax.core.errors import Argument, Message, naming, warn
from c2st_jax.core.fields import NONE, at_least, one_of
from c2st_jax.core.limits import MOST_GENERATORS
from c2st_jax.core.notes import note, taking_notes, with_notes
from c2st_jax.core.random import Seed, as_seed
from c2st_jax.core.text import as_html
from c2st_jax.core.values import Value
from c2st_jax.data import dependence
from c2st_jax.data.samples import as_variables, from_origin
from c2st_jax.data.tables import OMIT_THEM, is_table
from c2st_jax.engine.execution import Execution
from c2st_jax.engine.progress import progress_bar

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GENERATORS = ("location_scale", "cgan")
JUDGE_NAMES = ("likelihood", *JUDGES)
_DEFAULT_ENSEMBLE = 100
_FEWEST_ROWS = 20
_FEWEST_THINNED = 50
_PAIRS_AT_ONCE = 128
_HARMLESS_LUMPS = 0.03  # Judges that do not measure in log likelihood overlook lumps that gain less than this.
_COARSE_SHARE = 0.04  # A GAN's judge sees the steps of a Gaussian that is rounded to about a tenth of its spread.
_MEASURES = {
    "likelihood": "negative log likelihood",
    "knn": "C2ST-KNN accuracy",
    "nn": "C2ST-NN accuracy",
    "mmd": "squared MMD",
}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CauseEffectResult(Value):
    """The result of `cause_effect`: which of two variables causes the other, and whether either model fits.

    Attributes:
        score_xy: how far the generator of y from x is from the data. Lower fits better.
        score_yx: the same for the generator of x from y.
        interval: the approximate 95% interval of `score`.
        fit_pvalue_xy: the p-value of a test of the real rows against those generated from x.
        fit_pvalue_yx: the same for those generated from y.
        names: the names of x and y.
        generator: the generator that was used.
        judge: the judge that was used.
        ensemble: the GANs or draws in each direction, or None if the judge is the likelihood.
        rows_used: the rows that were scored, after missing values, outliers and subsampling.
        seed: passing it as `rng` repeats the run.
        notes: what was done to the data, in one line each.

    Examples:
        >>> import numpy as np, pandas as pd, c2st_jax as cj
        >>> dose, noise = np.random.default_rng(0).normal(size=(2, 1000))
        >>> result = cj.cause_effect(pd.Series(dose**2 + noise, name="response"), pd.Series(dose, name="dose"), rng=0)
        >>> result.direction, result.cause, result.score < 0, result.fits
        ('y->x', 'dose', True, True)
        >>> figure = result.plot()
    """

    score_xy: float
    score_yx: float
    interval: tuple[float, float]
    fit_pvalue_xy: float
    fit_pvalue_yx: float
    names: tuple[str, str]
    generator: str
    judge: str
    ensemble: int | None
    rows_used: int
    seed: int
    notes: tuple[str, ...] = ()
    _scores: PairScores

    @property
    def score(self) -> float:
        """`score_yx - score_xy`, so above 0 it favours x->y."""
        return self.score_yx - self.score_xy

    @property
    def direction(self) -> str:
        """One of "x->y", "y->x" and "undecided", which means that the interval covers zero."""
        if self.interval[0] > 0:
            return "x->y"
        return "y->x" if self.interval[1] < 0 else "undecided"

    @property
    def cause(self) -> str | None:
        """The name of the cause, or None when undecided."""
        return {"x->y": self.names[0], "y->x": self.names[1]}.get(self.direction)

    @property
    def fits(self) -> bool:
        """Whether the model of at least one direction passes its check of fit, at the 1% level."""
        return self.fit_pvalue_xy > FIT_LEVEL or self.fit_pvalue_yx > FIT_LEVEL

    @property
    def _measure(self) -> str:
        is_gap = self.generator == "cgan" and self.judge != "mmd"
        return f"|{_MEASURES[self.judge]} - 0.5|" if is_gap else _MEASURES[self.judge]

    def plot(self) -> Figure:
        """Draw the data beside the generated rows of each direction.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.dependence import plot_directions  # Matplotlib is slow to import.

        scores, pvalues = (self.score_xy, self.score_yx), (self.fit_pvalue_xy, self.fit_pvalue_yx)
        return plot_directions(self._scores.rows, self._scores.generated, self.names, self._measure, scores, pvalues)

    def __repr__(self) -> str:
        x, y = self.names
        verdict = {"x->y": f"{x} causes {y}", "y->x": f"{y} causes {x}"}.get(self.direction, "Undecided")
        if self.direction == "undecided" and self._scores.seems_independent:
            verdict = f"Undecided, as no dependence was found between {x} and {y}"
        if self._scores.favours_lumps:
            lumpy = x if self.score > 0 else y
            verdict = f"Undecided, as {lumpy} has many rows at one value, which alone makes it look like the cause"
        left_out = f" (outlying rows left out: {self._scores.outliers:,})" if self._scores.outliers else ""
        on_fit = {
            (True, True): "Both models pass the check of fit",
            (True, False): f"Only the model of {x} -> {y} passes the check of fit",
            (False, True): f"Only the model of {y} -> {x} passes the check of fit",
            (False, False): "Neither model fits, so do not rely on the direction: a test tells both from the data",
        }[self.fit_pvalue_xy > FIT_LEVEL, self.fit_pvalue_yx > FIT_LEVEL]
        return with_notes(
            f"{verdict}, on {self.rows_used:,} rows{left_out}. The {self._measure} is "
            f"{self.score_xy:.3g} for {x} -> {y} and {self.score_yx:.3g} for {y} -> {x}, and lower fits better. "
            f"The difference is {self.score:.2g} (95% interval {self.interval[0]:.2g} to {self.interval[1]:.2g}). "
            f"{on_fit} (p = {self.fit_pvalue_xy:.2g} and {self.fit_pvalue_yx:.2g}).",
            self.notes,
        )

    def _repr_html_(self) -> str:
        return as_html(*repr(self).split("\n"))


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CauseEffectBatch(Value):
    """The results of `cause_effect` on many pairs. `batch[i]` is the `CauseEffectResult` of pair i.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 1000))
        >>> batch = cj.cause_effect([x, x], [x**2 + noise, x + noise], rng=0, progress=False)
        >>> batch.direction.tolist(), batch.table.shape[0], batch[0].cause
        (['x->y', 'undecided'], 2, 'x')
    """

    _results: tuple[CauseEffectResult, ...]

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: int) -> CauseEffectResult:
        return self._results[index]

    def __iter__(self) -> Iterator[CauseEffectResult]:
        return iter(self._results)

    @property
    def direction(self) -> np.ndarray:
        """The direction of each pair, which is "x->y", "y->x" or "undecided"."""
        return np.array([result.direction for result in self])

    @property
    def score(self) -> np.ndarray:
        """Each pair's score. Above 0 it favours x->y."""
        return np.array([result.score for result in self])

    @property
    def seed(self) -> int:
        """The seed of the run, which repeats it when passed as `rng`."""
        return self[0].seed

    @property
    def table(self) -> pd.DataFrame:
        """A line for each pair: its names, direction, scores, interval (`ci_low`, `ci_high`) and checks of fit."""
        columns = ["x", "y", "rows_used", "direction", "score", "ci_low", "ci_high"]
        rest = ["score_xy", "score_yx", "fits", "fit_pvalue_xy", "fit_pvalue_yx"]
        lines = [(*r.names, r.rows_used, r.direction, r.score, *r.interval, *attrgetter(*rest)(r)) for r in self]
        return pd.DataFrame(lines, columns=columns + rest)

    def __repr__(self) -> str:
        return self.table.to_string(max_rows=60, float_format="{:.3g}".format)

    def _repr_html_(self) -> str:
        return as_html(self.table, max_rows=60, float_format="{:.3g}".format)


class _Pair(NamedTuple):
    """Two checked variables. The columns of `rows` have an order of their own, so that swapping x and y is exact."""

    rows: np.ndarray
    names: tuple[str, str]
    is_swapped: bool
    is_decidable: bool
    notes: tuple[str, ...]


class _Options(TypedDict, total=False):
    generator: str
    judge: str | None
    ensemble: int | None
    rng: Seed
    nan_policy: str
    independent: bool
    checkpoint: str | os.PathLike[str] | None
    progress: bool | None
    workers: int | None


@overload
def cause_effect(x: Sequence[Sized], y: Sequence[Sized], **options: Unpack[_Options]) -> CauseEffectBatch: ...  # type: ignore[overload-overlap]
@overload
def cause_effect(x: ArrayLike, y: ArrayLike, **options: Unpack[_Options]) -> CauseEffectResult: ...
def cause_effect(
    x: ArrayLike | Sequence[Sized],
    y: ArrayLike | Sequence[Sized],
    *,
    generator: str = "location_scale",
    judge: str | None = None,
    ensemble: int | None = None,
    rng: Seed = None,
    nan_policy: str = "raise",
    independent: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    workers: int | None = None,
) -> CauseEffectResult | CauseEffectBatch:
    """Decide whether x causes y or y causes x, given that one does and that nothing causes both.

    A generator learns to produce each variable from the other, and the direction that fits better wins. By default it
    is effect = centre(cause) + scale(cause) * noise, and with H the entropy, a direction's distance from the data is

        H(cause) + H(noise) + mean log scale(cause).

    A two-sample test of real against generated rows then tells whether either direction fits at all. On real pairs
    the answer is wrong about one time in four.

    Args:
        x: a numeric variable of at least 20 rows. For many pairs, a list of them or a (pairs, n) array.
        y: the other variable, on the same rows.
        generator: "location_scale" is the model above. "cgan" is the conditional GAN of Lopez-Paz and Oquab, which
            is far slower and less often right.
        judge: "likelihood" is the held-out likelihood. "knn" and "nn" are those classifiers' accuracies on real
            against generated rows, and "mmd" is their squared MMD. The default is "likelihood", or "knn" for "cgan".
        ensemble: how many GANs to train in each direction, of which the best counts. For "location_scale", how many
            draws to judge. The default is 100. The likelihood judges no draws, and refuses this argument.
        rng: anything that `numpy.random.default_rng` takes. A pair's result does not depend on the other pairs.
        nan_policy: "raise", or "omit" to drop rows with a missing value.
        independent: as in `two_sample_test`.
        checkpoint: for "cgan", a folder that keeps the GANs' draws. A later call with it trains only what is
            missing, even with another judge or a larger ensemble.
        progress: whether to show a progress bar; by default, for many pairs.
        workers: how many chunks run at once; by default one for each core or device.

    Returns:
        A `CauseEffectResult` for one pair, and a `CauseEffectBatch` for many.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 1000))
        >>> cj.cause_effect(x, x**2 + noise, rng=0).direction
        'x->y'

    References:
        Lopez-Paz and Oquab, Revisiting Classifier Two-Sample Tests, 2017, section 6, for the GANs.
    """
    one_of("raise", "omit").check("nan_policy", nan_policy)
    judge = _checked_judge(generator, judge, ensemble, checkpoint)
    draws = int(ensemble or _DEFAULT_ENSEMBLE)
    execution = Execution(workers)
    many = _holds_many(x, "x") or _holds_many(y, "y")
    pairs = _checked_pairs(x, y, nan_policy, independent) if many else [_checked_pair(x, y, nan_policy, independent)]
    folder = None if checkpoint is None else as_path("checkpoint", checkpoint)
    seed = as_seed(rng) if folder is None else cgan.open_checkpoint(folder, rng)

    all_scores: list[PairScores] = []
    at_once = 1 if generator == "cgan" else _PAIRS_AT_ONCE
    with progress_bar(True if many and progress is None else progress, len(pairs), unit="pair") as bar:
        for first in range(0, len(pairs), at_once):
            tables = [pair.rows for pair in pairs[first : first + at_once]]
            if generator == "cgan":
                all_scores.append(cgan.score_pair(tables[0], judge, draws, seed, execution, folder))
            else:
                all_scores += location_scale.score_pairs(tables, judge, draws, seed, execution)
            bar.update(len(tables))

    results = []
    for (rows, names, is_swapped, is_decidable, notes), scores in zip(pairs, all_scores, strict=True):
        scores = _wary_of_lumps(scores, rows, generator, judge)
        scores = scores if is_decidable else scores.undecided()
        scores = scores.swapped() if is_swapped else scores
        if np.isnan(scores.interval).any():
            warn(f"Training failed for {names[0]} and {names[1]}, so their direction is undecided.", RuntimeWarning)
        result = CauseEffectResult(
            score_xy=float(scores.distances[0]),
            score_yx=float(scores.distances[1]),
            interval=scores.interval,
            fit_pvalue_xy=float(scores.fit_pvalues[0]),
            fit_pvalue_yx=float(scores.fit_pvalues[1]),
            names=names,
            generator=generator,
            judge=judge,
            ensemble=None if judge == "likelihood" else draws,
            rows_used=scores.used,
            seed=seed,
            notes=notes,
            _scores=scores,
        )
        results.append(result)
    return CauseEffectBatch(tuple(results)) if many else results[0]


def _checked_judge(generator: str, judge: str | None, ensemble: int | None, checkpoint: object) -> str:
    """Return the judge, or raise ValueError if these options do not go together."""
    one_of(*GENERATORS).check("generator", generator)
    (one_of(*JUDGE_NAMES) | NONE).check("judge", judge)
    (at_least(1, MOST_GENERATORS) | NONE).check("ensemble", ensemble)
    judge = judge or ("knn" if generator == "cgan" else "likelihood")
    other_judges = Message(Argument("judge", "knn"), ", 'nn' or 'mmd'.")
    if generator == "cgan" and judge == "likelihood":
        raise ValueError(Message("A GAN has no likelihood. Use ", other_judges))
    if judge == "likelihood" and ensemble is not None:
        raise ValueError(Message("The likelihood needs no ", Argument("ensemble"), ". Drop it, or pass ", other_judges))
    if generator != "cgan" and checkpoint is not None:
        fix = Message(". Drop it, or pass ", Argument("generator", "cgan"), ".")
        raise ValueError(Message("Only GANs take long enough to need ", Argument("checkpoint"), fix))
    return judge


def _wary_of_lumps(scores: PairScores, rows: np.ndarray, generator: str, judge: str) -> PairScores:
    """Leave the direction undecided if the seeming cause's ties could alone have given it the lead."""
    low, high = scores.interval
    lead, cause = (low, rows[:, 0]) if low > 0 else (-high, rows[:, 1])
    if not lead > 0:
        return scores
    advantage = scoring.lump_advantage(cause)
    if judge != "likelihood":
        is_coarse = np.unique(cause, return_counts=True)[1].max() >= max(_COARSE_SHARE * len(cause), 3)
        advantage = math.inf if advantage > _HARMLESS_LUMPS or (generator == "cgan" and is_coarse) else 0
    return scores if lead > advantage else scores.undecided()._replace(favours_lumps=True)


def _holds_many(values: object, name: str) -> TypeGuard[Collection[object]]:
    """Return whether these are the variables of many pairs. A column vector is one variable."""
    if isinstance(values, list | tuple):
        return bool(values) and np.size(values[0]) > 1
    shape = np.shape(cast(ArrayLike, values))
    has_columns = len(shape) > 1 and shape[1] > 1
    if has_columns and (is_table(values) or shape[1] < max(shape[0], _FEWEST_ROWS)):
        raise ValueError(
            f"{name} has {shape[1]} columns, and a cause or an effect is one variable. For many pairs, give two "
            "lists of variables, or two (pairs, n) arrays with no more pairs than rows."
        )
    return has_columns


def _checked_pairs(xs: object, ys: object, nan_policy: str, independent: bool) -> list[_Pair]:
    if not (_holds_many(xs, "x") and _holds_many(ys, "y") and len(xs) == len(ys)):
        raise ValueError("For many pairs, x and y must both list one variable for each pair.")
    pairs = []
    for number, (x, y) in enumerate(zip(xs, ys, strict=True)):
        with naming(f"Pair {number}: "):
            pairs.append(_checked_pair(x, y, nan_policy, independent))
    return pairs


def _checked_pair(x: object, y: object, nan_policy: str, independent: bool) -> _Pair:
    with taking_notes() as notes:
        rows, names = _checked_rows(x, y, nan_policy)
        is_decidable = True
        if not independent:
            try:
                # The seed is fixed, so that a checkpoint of GANs finds the same rows again.
                rows = rows[dependence.of_variables(rows[:, :1], rows[:, 1:], 0, None, _FEWEST_THINNED).places[0]]
            except dependence.TooFewEffectiveRows:
                is_decidable = False
                note("Both variables are so serially dependent that too few independent rows are left to decide.")
    # The columns are ordered by their ranks and then by their standard values, neither of which depends on units.
    ranks = [np.unique(column, return_inverse=True)[1].tolist() for column in rows.T]
    first, second = zip(ranks, StandardisedPair.by_moments(rows).rows.T.tolist(), strict=True)
    return _Pair(rows if first <= second else rows[:, ::-1], names, first > second, is_decidable, tuple(notes))


def _checked_rows(x: object, y: object, nan_policy: str) -> tuple[np.ndarray, tuple[str, str]]:
    variables, _, _ = as_variables(x, y, nan_policy)
    for name, (rows, features) in zip("xy", variables, strict=True):
        if features[-1].endswith(" is missing"):
            raise ValueError(Message(f"{name} has missing values. ", OMIT_THEM))
        if rows.shape[1] > 1 or features[0].endswith(" is seen once"):
            raise ValueError(f"{name} must be one numeric variable; got the features {', '.join(features[:4])}.")
        if len(rows) < _FEWEST_ROWS:
            raise ValueError(f"x and y have {len(rows)} complete rows, and at least {_FEWEST_ROWS} are needed.")
    rows = np.column_stack([scoring.without_float_noise(from_origin(variable.rows)[:, 0]) for variable in variables])
    names = variables[0].features[0], variables[1].features[0]
    levels = [len(np.unique(column)) for column in rows.T]
    for name, count in zip(names, levels, strict=True):
        if count == 1:
            raise ValueError(f"{name} is constant, so it shows neither a cause nor an effect.")
        if count < FEWEST_LEVELS:
            warn(f"{name} takes only {count} values, and the method is not reliable on such coarse data.")
    return rows, names
