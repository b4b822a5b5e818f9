"""`detectable_effect` finds by simulation the value of a problem's field at which a test reaches a power.

The search walks away from the field's own value until the power crosses the target, halves that bracket until the
probit of the power is nearly straight within it, and interpolates.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from c2st_jax.core.arguments import DaskClient, MethodLike
from c2st_jax.core.fields import FINITE, NONE, at_least, field_values, suggest, with_fields
from c2st_jax.core.limits import MOST_ROWS
from c2st_jax.core.problem import Problem
from c2st_jax.core.random import Seed, as_seed
from c2st_jax.core.text import as_html
from c2st_jax.core.values import Value
from c2st_jax.engine.adapters import adapted_problem, is_null
from c2st_jax.inference.choice import as_labelled
from c2st_jax.studies.curves import PowerCurve, check_target
from c2st_jax.studies.grid import PROBLEM, expand
from c2st_jax.studies.power import power as run_study
from c2st_jax.studies.power import with_checked_data
from c2st_jax.studies.study import Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The constants of the search are heuristic. A whole number may size the data, and so is doubled less often.
_MOST_DOUBLINGS = 16
_MOST_DOUBLINGS_OF_A_COUNT = 8
_MOST_HALVINGS = 24
# The answer is read between two values whose powers have probits at most this far apart.
_WIDEST_RISE = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class DetectableEffect(Value):
    """The answer of `detectable_effect`. Printed, it also says why there is none.

    Attributes:
        effect: the value of the field at which the power is the target, or None if no value that was tried crosses it.
        interval: a 95% interval for that value, for the simulation's error. It is NaN if there is no effect.
        field: the field's name.
        n: the rows of x, before any split.
        m: the same for y. It is None for a test of independence, whose n rows hold both variables.
        method: the method's name.
        power: the target.
        alpha: the level.
        seed: passing it as `rng` repeats the run.
        table: the power at each value that was simulated.

    Examples:
        >>> import c2st_jax as cj
        >>> answer = cj.detectable_effect(cj.problems.MeanShift(), "hotelling", "shift", n=64, between=(0, 0.1), rng=0)
        >>> answer.reachable, answer.effect
        (False, None)
        >>> figure = answer.plot()
    """

    effect: float | None
    interval: tuple[float, float]
    field: str
    n: int
    m: int | None
    method: str
    power: float
    alpha: float
    seed: int
    table: pd.DataFrame

    @property
    def reachable(self) -> bool:
        """Whether the power crosses the target at some value."""
        return self.effect is not None

    def plot(self, ax: Axes | None = None) -> Figure:
        """Draw the simulated power against the field, with the target and the answer.

        Args:
            ax: the matplotlib Axes to draw on; by default those of a new figure.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.studies import plot_plan  # matplotlib is slow to import.

        return plot_plan(self.table, self.field, self.power, self.alpha, self.effect, self.interval, ax)

    def __repr__(self) -> str:
        sizes = f"n = {self.n:,} rows"
        if self.m is not None:
            sizes = f"{sizes} a sample" if self.m == self.n else f"n = {self.n:,} and m = {self.m:,} rows"
        test = f"With {sizes} at alpha = {self.alpha:g}, {self.method}"
        if self.effect is not None:
            low, high = self.interval
            value = f"{self.field} = {self.effect:.4g} (95% interval {low:.4g} to {high:.4g})"
            return f"{test} has power {self.power:g} at {value}."
        values, powers = self.table[self.field], self.table.power
        side = "less" if powers.max() < self.power else "more"
        return (
            f"{test} has {side} power than {self.power:g} at each {self.field} that was tried, from "
            f"{values.min():.4g} to {values.max():.4g}. It had from {powers.min():.2f} to {powers.max():.2f}."
        )

    def _repr_html_(self) -> str:
        return as_html(repr(self))


def detectable_effect(
    problem: Problem,
    method: MethodLike,
    field: str,
    *,
    n: int,
    m: int | None = None,
    power: float = 0.8,
    alpha: float = 0.05,
    between: tuple[float, float] | None = None,
    trials: int = 400,
    rng: Seed = None,
    progress: bool = False,
    workers: int | None = None,
    executor: DaskClient | None = None,
) -> DetectableEffect:
    """Find by simulation how large an effect a test can detect with so many rows.

    The search starts from the field's value in the problem, and finds the nearest at which the power crosses the
    target. Power may rise with the field, as with `shift`, or fall, as with `df` or `d`.

    Args:
        problem: as in `power`.
        method: a name or a method object.
        field: the name of a numeric field of the problem, or of one of a sampler's `params`. If the problem takes only
            whole numbers there, the answer is the last that reaches the target.
        n: the rows of x, before any split.
        m: the rows of y; by default n.
        power: the chance of rejecting to reach.
        alpha: the level.
        between: two values between which to search, and no further.
        trials: trials at each value near the answer. Four times as many halve the interval.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the result.
        progress: whether to show a progress bar.
        workers: how many chunks of trials run at once; by default one for each core or device.
        executor: a `dask.distributed.Client`, to run on its cluster and not on this machine.

    Returns:
        A `DetectableEffect`.

    Examples:
        With 64 rows a side, a t test finds half a standard deviation four times in five.

        >>> import c2st_jax as cj
        >>> 0.45 < cj.detectable_effect(cj.problems.MeanShift(), "hotelling", "shift", n=64, rng=0).effect < 0.55
        True
    """
    check_target(power, alpha, trials)
    at_least(1, MOST_ROWS).check("n", n)
    (at_least(1, MOST_ROWS) | NONE).check("m", m)
    (problem, labelled), _ = with_checked_data(problem, as_labelled(method))
    if len(labelled) > 1:
        raise ValueError(f"detectable_effect is for one method; got {list(labelled)}. Call it once for each.")
    adapted_problem(problem)  # This refuses whatever is no problem.
    numeric = [name for name, value in field_values(problem).items() if FINITE.accepts(value)]
    if field not in numeric:
        raise ValueError(f"{field!r} is no numeric field of {type(problem).__name__}. {suggest(str(field), numeric)}")
    seed = as_seed(rng)
    simulate = partial(run_study, alpha=alpha, rng=seed, progress=progress, workers=workers, executor=executor)
    sizes = int(n), int(m or n)
    curve = _EffectCurve(problem, labelled, float(power), float(alpha), trials, seed, simulate, field, sizes)
    bracket = _bracket(curve) if between is None else _bracket_between(curve, between)
    effect, interval = (None, (math.nan, math.nan)) if bracket is None else _interpolate(curve, *bracket)
    return DetectableEffect(
        effect=effect,
        interval=interval,
        field=field,
        n=sizes[0],
        m=sizes[1] if "m" in curve.table else None,
        method=next(iter(labelled)),
        power=curve.target,
        alpha=curve.alpha,
        seed=seed,
        table=curve.table.rename(columns={curve.key: field}),
    )


@dataclasses.dataclass
class _EffectCurve(PowerCurve[float]):
    """The power along a field of the problem, at one pair of sizes."""

    sizes: tuple[int, int]

    def __post_init__(self) -> None:
        self.start = field_values(self.problem)[self.quantity]
        self.key = f"{PROBLEM}.{self.quantity}"
        self.check(self.start)
        self.is_count = isinstance(self.start, numbers.Integral) and not self.accepts(float(self.start))

    def study(self, point: float, trials: int) -> Study:
        n, m = self.sizes
        return self.simulate(self.problem, self.method, n=n, m=m, sweep={self.key: [point]}, trials=trials)

    def check(self, value: float) -> None:
        expand(self.problem, self.method, [self.sizes], {self.key: [value]})

    def accepts(self, value: float) -> bool:
        try:
            self.check(value)
        except (ValueError, TypeError, ArithmeticError):  # A user's sampler may raise any of these.
            return False
        return True

    def as_value(self, number: float) -> float:
        return round(number) if self.is_count else float(number)


def _bracket(curve: _EffectCurve) -> tuple[float, float] | None:
    """Return the nearest two values on either side of the target, the weaker first, or None if there are none.

    Power grows with the distance from a value that makes the problem null, such as a ratio of 1. With no such value
    known, the search doubles and halves the field in turn.
    """
    candidates = map(curve.as_value, (0, 1))
    nulls = [value for value in candidates if is_null(with_fields(curve.problem, {curve.quantity: value}))]
    origin = nulls[0] if len(nulls) == 1 else 0
    start = curve.as_value(origin + 1 if curve.start == origin else curve.start)
    reaches = curve.reaches_target(start)
    factors = [0.5 if reaches else 2] if len(nulls) == 1 else [0.5, 2]
    walks = [itertools.pairwise(_walk(curve, origin, start, factor)) for factor in factors]
    for near, far in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*walks))):
        if curve.reaches_target(far) != reaches:
            return (far, near) if reaches else (near, far)
    return None


def _walk(curve: _EffectCurve, origin: float, value: float, factor: float) -> Iterator[float]:
    """Yield the value, and then others at ever more or less distance from the origin, as far as the field allows."""
    yield value
    for _ in range(_MOST_DOUBLINGS_OF_A_COUNT if curve.is_count else _MOST_DOUBLINGS):
        wanted = curve.as_value(origin + factor * (value - origin))
        step = wanted if curve.accepts(wanted) else _last_accepted(curve, value, wanted)
        if step != value:
            yield step
        if step != wanted or step == value:
            return
        value = step


def _last_accepted(curve: _EffectCurve, accepted: float, refused: float) -> float:
    for _ in range(_MOST_HALVINGS):
        middle = curve.as_value((accepted + refused) / 2)
        accepted, refused = (middle, refused) if curve.accepts(middle) else (accepted, middle)
    return accepted


def _bracket_between(curve: _EffectCurve, between: tuple[float, float]) -> tuple[float, float] | None:
    if np.shape(between) != (2,) or not all(map(FINITE.accepts, between)) or between[0] == between[1]:
        raise ValueError(f"between must be two different numbers, such as (0, 1); got {between!r}.")
    first, second = map(curve.as_value, between)
    curve.check(first)
    curve.check(second)
    if curve.reaches_target(first) == curve.reaches_target(second):
        return None
    return (second, first) if curve.reaches_target(first) else (first, second)


def _interpolate(curve: _EffectCurve, weak: float, strong: float) -> tuple[float, tuple[float, float]]:
    """Narrow a bracket, and return the value at which the power crosses the target, with its interval."""
    for _ in range(_MOST_HALVINGS):
        middle = curve.as_value((weak + strong) / 2)
        # A few trials that all reject understate the rise, so the bracket must also be narrow on all the trials.
        if middle in (weak, strong) or (_is_narrow(curve, weak, strong, 1) and _is_narrow(curve, weak, strong, None)):
            break
        weak, strong = (weak, middle) if curve.reaches_target(middle) else (middle, strong)
    shares = curve.crossings(weak, strong)
    estimate = float(np.clip(shares[0], -0.5, 1.5))
    low, high = np.quantile(shares[1:], [0.025, 0.975], method="nearest")
    effect, *ends = (
        float(weak + share * (strong - weak)) for share in (estimate, min(low, estimate), max(high, estimate))
    )
    low, high = sorted(ends)
    if curve.is_count:
        return (math.ceil if strong > weak else math.floor)(effect), (float(np.floor(low)), float(np.ceil(high)))
    return effect, (low, high)


def _is_narrow(curve: _EffectCurve, weak: float, strong: float, trials: int | None) -> bool:
    """Say whether the power rises little between two values, on at least so many trials, or by default on all."""
    curve.pvalues(weak, trials)
    curve.pvalues(strong, trials)
    return curve.probit(strong) - curve.probit(weak) <= _WIDEST_RISE
