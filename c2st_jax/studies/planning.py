"""`sample_size` finds by simulation how many rows a test needs.

On a problem, it searches for the size at which a `PowerCurve` crosses the target. Each size may be a compilation, so
few are tried. Pilot data must first show an effect. The evidence in their subsamples is then scaled to the target,
since drawing rows twice to make a larger sample would let a test tell equal laws apart.
"""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import scipy

from c2st_jax.core.arguments import DaskClient, Data, MethodLike
from c2st_jax.core.designs import Design
from c2st_jax.core.fields import NONE, POSITIVE, at_least, pytree, static, traced
from c2st_jax.core.limits import MOST_ROWS
from c2st_jax.core.problem import HostProblem, Problem, Rows
from c2st_jax.core.random import Seed, Stream, as_seed
from c2st_jax.core.text import as_html
from c2st_jax.core.values import Value
from c2st_jax.inference.choice import DEFAULT_METHOD, as_labelled
from c2st_jax.problems import JointResample, Resample
from c2st_jax.problems.joint import JointProblem
from c2st_jax.studies.curves import PowerCurve, check_target
from c2st_jax.studies.grid import expand
from c2st_jax.studies.power import power as run_study
from c2st_jax.studies.power import with_checked_data
from c2st_jax.studies.study import Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Pilot = Resample | JointResample

_DEFAULT_MAX_N = 16_384
_FURTHEST_MULTIPLE_OF_PILOT = 50
# The constants of the search are heuristic.
_FIRST_SIZE = 64
_STRIDE = 4
_MOST_REFINEMENTS = 8
# The answer is read between two sizes at most this far apart, where the probit of the power is straight in sqrt(n).
_WIDEST_BRACKET = 1.8
_NULL_PILOTS = 39
_RUNS_A_PILOT = 12
# A subsample varies less than a fresh draw, which overstates the power. At this share of the pilot it hardly does.
_SIMULATED_SHARE = 16


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SampleSize(Value):
    """The answer of `sample_size`. Printed, it also says why a target is out of reach.

    Attributes:
        n: the rows of x that reach the target, before any split, or None if it is out of reach.
        m: the same for y. It is None for a test of independence, whose n rows hold both variables.
        interval: a 95% interval for n, for the simulation's error and roughly a pilot's. Its upper end may be infinite.
        extrapolated: whether n is beyond the size of the pilot.
        from_pilot: whether the answer rests on pilot data.
        method: the method's name.
        power: the target.
        alpha: the level.
        seed: passing it as `rng` repeats the run.
        table: the power at each size that was simulated.

    Examples:
        >>> import c2st_jax as cj
        >>> plan = cj.sample_size(cj.problems.MeanShift(shift=0.0), "hotelling", max_n=64, rng=0)
        >>> plan.reachable, plan.n
        (False, None)
        >>> figure = plan.plot()
    """

    n: int | None
    m: int | None
    interval: tuple[float, float]
    extrapolated: bool
    from_pilot: bool
    method: str
    power: float
    alpha: float
    seed: int
    table: pd.DataFrame
    _reason: str

    @property
    def reachable(self) -> bool:
        """Whether some size reaches the target."""
        return self.n is not None

    def plot(self, ax: Axes | None = None) -> Figure:
        """Draw the simulated power against n, with the target and the answer.

        Args:
            ax: the matplotlib Axes to draw on; by default those of a new figure.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.studies import plot_plan  # matplotlib is slow to import.

        return plot_plan(self.table, "n", self.power, self.alpha, self.n, self.interval, ax, self.extrapolated)

    def __repr__(self) -> str:
        goal = f"Power {self.power:g} with {self.method} at alpha = {self.alpha:g}"
        if self.n is None:
            return f"{goal} is out of reach: {self._reason}."
        sizes = f"n = {self.n:,} rows"
        if self.m is not None:
            sizes = f"{sizes} a sample" if self.m == self.n else f"n = {self.n:,} and m = {self.m:,} rows"
        low, high = self.interval
        ends = f"{low:,} to {high:,}" if math.isfinite(high) else f"{low:,} or more"
        sentences = [f"{goal} needs {sizes} (95% interval {ends})."]
        if self.extrapolated:
            sentences.append("This is extrapolated from subsamples, beyond the pilot's size.")
        if self.from_pilot:
            sentences.append("It is conditional on the pilot, and the interval only roughly allows for its luck.")
        return " ".join(sentences)

    def _repr_html_(self) -> str:
        return as_html(repr(self))


def sample_size(
    problem: Problem | tuple[Data, Data],
    method: MethodLike = DEFAULT_METHOD,
    *,
    power: float = 0.8,
    alpha: float = 0.05,
    ratio: float = 1.0,
    max_n: int | None = None,
    trials: int = 400,
    rng: Seed = None,
    progress: bool = False,
    workers: int | None = None,
    executor: DaskClient | None = None,
) -> SampleSize:
    """Find by simulation how many rows a test needs to reach a power.

    The search tries a few sizes, and interpolates between the two nearest. It assumes that power rises with n.

    Args:
        problem: as in `power`. Pilot data are `Resample(x, y)`, or the tuple (x, y). Pairs are
            `Resample(x, y, paired=True)`, and two variables for a test of independence are `JointResample(x, y)`.
        method: a name or a method object.
        power: the chance of rejecting to reach.
        alpha: the level.
        ratio: rows of y for each row of x. Pairs and tests of independence take none.
        max_n: the largest n to consider; by default 16,384 for a problem, and 50 times a pilot's size.
        trials: trials at each size near the answer. Four times as many halve the interval.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the result.
        progress: whether to show a progress bar.
        workers: how many chunks of trials run at once; by default one for each core or device.
        executor: a `dask.distributed.Client`, to run on its cluster and not on this machine.

    Returns:
        A `SampleSize`.

    Examples:
        A t test needs 64 rows a side to find half a standard deviation four times in five.

        >>> import c2st_jax as cj
        >>> 50 < cj.sample_size(cj.problems.MeanShift(shift=0.5), "hotelling", rng=0).n < 80
        True
    """
    check_target(power, alpha, trials)
    POSITIVE.check("ratio", ratio)
    (at_least(4, MOST_ROWS) | NONE).check("max_n", max_n)
    if isinstance(problem, tuple | list) and len(problem) == 2:
        problem = Resample(*problem)
    (problem, labelled), _ = with_checked_data(problem, as_labelled(method))
    if len(labelled) > 1:
        raise ValueError(f"sample_size plans for one method; got {list(labelled)}. Call it once for each.")
    is_joint = isinstance(problem, JointProblem)
    if is_joint and ratio != 1:
        raise ValueError(
            f"A test of independence measures x and y on the same rows, so it takes no ratio; got {ratio}."
        )
    if getattr(problem, "paired", False) and ratio != 1:
        raise ValueError(f"Pairs have a row of y for each row of x, so ratio must be 1; got {ratio}.")
    seed = as_seed(rng)
    simulate = partial(run_study, alpha=alpha, rng=seed, progress=progress, workers=workers, executor=executor)
    curve = SizeCurve(problem, labelled, float(power), float(alpha), trials, seed, simulate, "n", float(ratio))
    if isinstance(problem, Pilot):
        answer = _plan_from_pilot(curve, problem, max_n)
    else:
        answer = _search(curve, curve.fewest_rows(max_n or _DEFAULT_MAX_N), max_n or _DEFAULT_MAX_N)
    return SampleSize(
        n=answer.n,
        m=None if answer.n is None or is_joint else curve.m(answer.n),
        interval=answer.interval,
        extrapolated=answer.extrapolated,
        from_pilot=isinstance(problem, Pilot),
        method=next(iter(labelled)),
        power=curve.target,
        alpha=curve.alpha,
        seed=seed,
        table=curve.table,
        _reason=answer.reason,
    )


@dataclasses.dataclass
class SizeCurve(PowerCurve[int]):
    """The power along n, with `ratio` rows of y for each row of x."""

    ratio: float

    def m(self, n: int) -> int:
        return max(math.ceil(n * self.ratio - 1e-9), 1)

    def study(self, point: int, trials: int) -> Study:
        return self.simulate(self.problem, self.method, n=point, m=self.m(point), trials=trials)

    def floor(self, n: int) -> float:
        """Return the smallest p-value that the permutations allow at a size that has run, or 0 without them."""
        resamples = int(self.studies[n]._resamples[0])
        return 1 / (resamples + 1) if resamples else 0

    def fewest_rows(self, most: int) -> int:
        """Return the smallest n that the method accepts. If it accepts none up to `most`, its own error is raised."""
        n = min(4, most)
        while True:
            try:
                expand(self.problem, self.method, [(n, self.m(n))], {})
                return n
            except ValueError:
                if n == most:
                    raise
                n = min(math.ceil(1.1 * n), most)


class Answer(NamedTuple):
    """`n` is None when the target is out of reach, and `reason` then says why."""

    n: int | None
    interval: tuple[float, float]
    extrapolated: bool = False
    reason: str = ""


def _out_of_reach(reason: str, above: float) -> Answer:
    return Answer(None, (above, math.inf), reason=reason)


def _with_interval(estimate: float, bootstrapped: np.ndarray, least: int, extrapolated: bool = False) -> Answer:
    n = max(math.ceil(estimate), least)
    low, high = np.quantile(bootstrapped, [0.025, 0.975], method="nearest")
    lower = int(np.clip(np.floor(low), least, n))
    upper = max(math.ceil(high), n) if np.isfinite(high) else math.inf
    return Answer(n, (lower, upper), extrapolated)


def _search(curve: SizeCurve, least: int, most: int) -> Answer:
    """Bracket the target between two sizes, narrow the bracket, and interpolate within it."""
    below: int | None = None
    above: int | None = None
    n = min(max(_FIRST_SIZE, least), most)
    for _ in range(_MOST_REFINEMENTS + int(math.log(most, _STRIDE)) + 3):
        below, above = (below, n) if curve.reaches_target(n) else (n, above)
        if above is None and n == most:
            row = curve.row(most)
            reason = f"at n = {most:,}, the largest size allowed, the power is {row.power:.2f}"
            return _out_of_reach(f"{reason} (95% interval {row.ci_low:.2f} to {row.ci_high:.2f})", most)
        if below is None and n == least:
            return Answer(least, (least, least))
        if above is None:
            n = min(n * _STRIDE, most)
        elif below is None:
            n = max(n // _STRIDE, least)
        elif above > max(_WIDEST_BRACKET * below, below + 1):
            n = _next_size(curve, below, above)
        else:
            break
    assert below is not None
    assert above is not None
    sizes = _size_between(below, above, curve.crossings(below, above))
    estimate = float(np.clip(sizes[0], below / _WIDEST_BRACKET, min(above * _WIDEST_BRACKET, most)))
    return _with_interval(estimate, sizes[1:], least)


def _size_between(below: int, above: int, share: np.ndarray | float) -> np.ndarray:
    """Return the size that lies this share of the way in sqrt(n), in which the probit of the power is straight."""
    return np.maximum(math.sqrt(below) + share * (math.sqrt(above) - math.sqrt(below)), 0) ** 2


def _next_size(curve: SizeCurve, below: int, above: int) -> int:
    """Return a size just past the expected crossing, on the side where the bracket is loose."""
    guess = float(np.clip(_size_between(below, above, curve.expected_crossing(below, above)), below, above))
    size = guess * 1.2 if above / guess > guess / below else guess / 1.2
    size = np.clip(size, 1.35 * below, above / 1.35)  # Two sizes too close together could not give a slope.
    rung = round(2 ** (round(4 * math.log2(size)) / 4))  # Later plans find the sizes of one ladder compiled.
    return int(np.clip(rung, below + 1, above - 1))


def _plan_from_pilot(curve: SizeCurve, pilot: Pilot, max_n: int | None) -> Answer:
    held = [len(rows) for rows in pilot.pools]
    if len(held) == 1 or pilot.pooled:  # The null is true, so there is no evidence to scale.
        most = min(max_n or _DEFAULT_MAX_N, int(sum(held) / (1 + curve.ratio)))
        return _search(curve, curve.fewest_rows(most), most)
    size = min(held[0], int(held[1] / curve.ratio + 1e-9))  # This is the largest n that the pilot holds.
    if size < 4 <= min(held):
        raise ValueError(f"At ratio={curve.ratio}, y's {held[1]} rows match only {size} of x. Lower it.")
    least = curve.fewest_rows(min(size, max_n or size))
    if not _shows_an_effect(curve, pilot, size):
        effect = "dependence" if isinstance(pilot, JointResample) else "difference"
        return _out_of_reach(f"this test finds no {effect} in the pilot, and without one no size is enough", least)
    # A two-sided z test has the target power when its statistic has this mean.
    goal = scipy.special.ndtri(curve.target) - scipy.special.ndtri(curve.alpha / 2)
    answer = _scale_evidence(curve, least, size, max_n or _FURTHEST_MULTIPLE_OF_PILOT * size, goal)
    if answer.n is None:
        return answer
    # The interval also takes in the pilot's own error. Its signal is goal * sqrt(size / n), with variance 1.
    error = scipy.special.ndtri(0.975) / (goal * math.sqrt(size / answer.n))
    above, below = (math.hypot(math.sqrt(answer.n / end) - 1, error) for end in answer.interval)
    high = math.ceil(answer.n / (1 - below) ** 2) if below < 1 else math.inf
    return answer._replace(interval=(max(math.floor(answer.n / (1 + above) ** 2), least), high))


@pytree
class _RearrangedPilot(HostProblem):
    """Draws from a pilot as it is if `number` is 0, and otherwise from one of its rearrangements under the null."""

    pilot: Pilot = traced()
    seed: int = static()
    number: int = static(default=0)

    def drawn_as(self, n: int, m: int) -> Design:
        return self.pilot.drawn_as(n, m)

    def as_tested(self, drawn: tuple[Rows, Rows], n: int, m: int) -> tuple[Rows, Rows]:
        return self.pilot.as_tested(drawn, n, m)

    def draw_on_host(self, rng: np.random.Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = self.pilot.pools
        if self.number:
            x, y = self.pilot.under_null(Stream.PILOTS.generator(self.seed, self.number), x, y)
        x_rows = rng.permutation(len(x))[:n]
        y_rows = rng.permutation(len(y))[:m] if self.drawn_as(n, m).exchangeable else x_rows
        return x[x_rows], y[y_rows]


def _shows_an_effect(curve: SizeCurve, pilot: Pilot, size: int) -> bool:
    """Run a permutation test at 5%, whose statistic is the mean evidence of several runs on the whole pilot."""
    # Twice the median of any p-values is a p-value, so a clear case needs no permutations.
    if 2 * np.nanmedian(curve.pvalues(size, _RUNS_A_PILOT)) <= 0.005:
        return True
    problem = _RearrangedPilot(pilot, curve.seed)
    evidence = np.empty(0)
    for numbers in np.split(np.arange(_NULL_PILOTS + 1), [6, 16]):
        sweep = {"problem.number": numbers}
        study = curve.simulate(problem, curve.method, n=size, m=curve.m(size), trials=_RUNS_A_PILOT, sweep=sweep)
        evidence = np.append(evidence, np.nan_to_num(_deviates(study.pvalues)).mean(1))
        if (evidence >= evidence[0] - 1e-9).sum() > 0.05 * (_NULL_PILOTS + 1):
            return False  # The remaining permutations cannot change the verdict.
    return True


def _scale_evidence(curve: SizeCurve, least: int, size: int, most: int, goal: float) -> Answer:
    """Find the n at which the signal is `goal`. A pilot that is far larger than that n is searched like a problem."""
    small = min(size // _SIMULATED_SHARE, most)
    if small >= least and (small == most or curve.reaches_target(small)):
        return _search(curve, least, small)
    # Large subsamples overstate the power, but not the median p-value.
    signals: dict[int, np.ndarray] = {}
    for n in sorted({max(size // share, least) for share in (_SIMULATED_SHARE, 4, 1)}):
        is_off_scale = np.nanmedian(curve.pvalues(n)) <= curve.floor(n)
        if signals and is_off_scale:
            break
        signals[n] = _signal(np.nanmedian(curve.bootstrapped(n), axis=1))
        if signals[n][0] >= goal:
            break
    # The signal is scaled from the size at which it is nearest to the goal.
    anchor = min(reversed(signals), key=lambda n: abs(np.log((signals[n][0] + 1e-9) / goal)))
    needed = np.where(signals[anchor] > 0, anchor * (goal / signals[anchor].clip(1e-9)) ** 2, np.inf)
    if anchor < n and is_off_scale and goal <= _signal(np.array(curve.floor(n))):
        needed = np.minimum(needed, n)
    if needed[0] > most:
        return _out_of_reach(f"the pilot's evidence grows too slowly to reach it by n = {most:,}", most)
    return _with_interval(needed[0], needed[1:], least, extrapolated=bool(needed[0] > size))


def _signal(median_pvalues: np.ndarray) -> np.ndarray:
    """Return the mean of a unit normal whose two-sided test has this median p-value. It grows like sqrt(n)."""
    deviates = _deviates(median_pvalues / 2)
    means = np.linspace(0, 4, 81)
    return np.where(
        deviates > 4, deviates, np.interp(deviates, np.sqrt(scipy.special.chndtrix(0.5, 1, means**2)), means)
    )


def _deviates(pvalues: np.ndarray) -> np.ndarray:
    return -scipy.special.ndtri(np.clip(pvalues, 1e-300, 0.999))
