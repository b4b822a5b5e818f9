"""A lower confidence bound on the total variation distance.

The shuffled rows of each sample fall in three parts. Classifiers train on the first, the second chooses one of them and
a threshold, and the last half is counted. Those counts are binomial, since their rows chose nothing.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import scipy
from jax import Array

from c2st_jax.core.arguments import Data, Features, Labels
from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import INDEPENDENT
from c2st_jax.core.fields import FRACTION, NON_NEGATIVE, Rule, pytree
from c2st_jax.core.method import AbstractMethod, Outcome
from c2st_jax.core.notes import recalling, taking_notes, with_notes
from c2st_jax.core.random import Seed, Stream, as_seed, subkeys
from c2st_jax.core.runners import xp
from c2st_jax.core.sizes import as_float, train_rows
from c2st_jax.core.text import as_html
from c2st_jax.data.samples import Samples, as_samples
from c2st_jax.data.tables import Columns
from c2st_jax.inference.results import describe_pvalue
from c2st_jax.inference.run import run_quietly, warn_of_pairing
from c2st_jax.kit.classifier import ClassifierTest
from c2st_jax.methods import NeuralC2ST, TreeC2ST

TRAIN_FRACTION = 0.35
FEWEST_ROWS = 10
LEARNERS: dict[str, ClassifierTest] = {
    "linear": NeuralC2ST(hidden=(), epochs=30),
    "network": NeuralC2ST(),
    "trees": TreeC2ST(regularization=25.0),
}
TOLERANCE = Rule(lambda v: NON_NEGATIVE.accepts(v) and v < 1, "a share of rows from 0 to below 1, such as 0.05")
# Equal rows get scores that differ by rounding, with their place in the array. On this grid they are equal again.
_STEPS_A_LOG_ODDS = 1024
_LEAST_PVALUE = 1e-100
_FAR_BONUS = 2.0  # standard errors


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TotalVariation:
    """The result of `total_variation`: the share of rows that would have to change to make two distributions equal.

    Attributes:
        lower_bound: the distance is at least this, with that `confidence`.
        estimate: the distance that the best of three classifiers reached on held-out rows. It errs low.
        pvalue: that of "the distance is at most `tolerance`". It is below 1 - confidence just when the bound is
            above the tolerance.
        tolerance: as it was given.
        confidence: as it was given.
        classifier: the one that was chosen: "linear", "network" or "trees".
        n: the rows of x.
        m: the rows of y.
        seed: passing it as `rng` repeats the run.
        notes: what was done to the data, in one line each.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> size = cj.total_variation(x, y + 2, tolerance=0.1, rng=0)
        >>> size.lower_bound < size.estimate, size.pvalue < 0.05
        (True, True)
    """

    lower_bound: float
    estimate: float
    pvalue: float
    tolerance: float
    confidence: float
    classifier: str
    n: int
    m: int
    seed: int
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return with_notes(self._describe(), self.notes)

    def _describe(self) -> str:
        heading = f"Total variation on {self.n:,} and {self.m:,} rows"
        if math.isnan(self.pvalue):
            return f"{heading} could not be measured."
        least = f"at least {math.floor(1000 * self.lower_bound) / 10:g}% of rows would have to change"
        finding = least if self.lower_bound >= 0.001 else "no share of rows could be shown to differ"
        test = f"Against a tolerance of {100 * self.tolerance:g}%, {describe_pvalue(self.pvalue, 0)}."
        return f"{heading}: {finding} ({100 * self.confidence:g}% confidence; estimate {self.estimate:.1%}). {test}"

    def _repr_html_(self) -> str:
        return as_html(*repr(self).split("\n"))


def total_variation(
    x: Data,
    y: Data,
    *,
    tolerance: float = 0.0,
    confidence: float = 0.95,
    rng: Seed = None,
    nan_policy: str = "raise",
    columns: Columns = None,
    exclude: Columns = None,
    groups: Labels = None,
    independent: bool = False,
    features: Features = None,
) -> TotalVariation:
    """Measure how large a difference is: the least share of rows that must change to make the distributions equal.

    That distance is the largest P(y in A) - P(x in A) over all sets A. Half of the rows choose a set, by training
    classifiers. On the other half, Clopper-Pearson limits bound the gap between its two shares.

    The bound holds at any size. No sample can bound the distance from above, so a bound of 0
    does not show that the distributions are equal.

    Args:
        x: the first sample, of at least 10 rows: an (n, d) array or a DataFrame.
        y: the second sample, with the same features.
        tolerance: the p-value is for "the distance is at most this".
        confidence: the chance that the lower bound holds.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the result.
        nan_policy: as in `two_sample_test`.
        columns: the columns to use: a name or a list of names, or positions for an array.
        exclude: the columns to leave out, in the same form.
        groups: as in `two_sample_test`. Classifiers train on whole groups, and one row of each other group is counted.
        independent: as in `two_sample_test`.
        features: as in `two_sample_test`.

    Returns:
        A `TotalVariation`, with a lower bound and an estimate.

    Examples:
        Two unit Gaussians whose means are 3 apart are at a distance of 0.87.

        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> 0.4 < cj.total_variation(x, y + 2, rng=0).lower_bound < 0.87
        True
    """
    TOLERANCE.check("tolerance", tolerance)
    FRACTION.check("confidence", confidence)
    seed = as_seed(rng)
    with taking_notes() as notes:
        samples = as_samples(
            x,
            y,
            nan_policy=nan_policy,
            columns=columns,
            exclude=exclude,
            groups=groups,
            independent=independent,
            features=features,
            seed=seed,
        )
    with recalling(notes):
        counts, ok = measure(samples, seed, 1 - confidence)
    warn_of_pairing({0: samples}, takes_pairs=False)
    return TotalVariation(
        lower_bound=counts.lower_bound(1 - confidence) if ok else math.nan,
        estimate=counts.estimate if ok else math.nan,
        pvalue=counts.pvalue(tolerance) if ok else math.nan,
        tolerance=float(tolerance),
        confidence=float(confidence),
        classifier=counts.classifier,
        n=samples.used[0],
        m=samples.used[1],
        seed=seed,
        notes=tuple(notes),
    )


class Counts(NamedTuple):
    """Of n held-out rows of x and m of y, the chosen classifier scored `in_x` and `in_y` above its threshold."""

    in_x: int
    n: int
    in_y: int
    m: int
    classifier: str

    @property
    def estimate(self) -> float:
        return max(self.in_y / self.m - self.in_x / self.n, 0.0)

    def lower_bound(self, alpha: float) -> float:
        """Return y's lower limit less x's upper limit (Clopper and Pearson, 1934). Each takes half of the risk."""
        if self.in_y == 0 or self.in_x == self.n:
            return 0.0
        least = scipy.special.betaincinv(self.in_y, self.m - self.in_y + 1, alpha / 2)
        return max(0.0, float(least - scipy.special.betainccinv(self.in_x + 1, self.n - self.in_x, alpha / 2)))

    def pvalue(self, tolerance: float) -> float:
        """Return the least risk at which the bound is above the tolerance, by bisection of its logarithm."""
        low, high = math.log(_LEAST_PVALUE), 0.0
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (low, middle) if self.lower_bound(math.exp(middle)) > tolerance else (middle, high)
        return math.exp(high)


def measure(samples: Samples, seed: int, alpha: float) -> tuple[Counts, bool]:
    """Return the counts, and whether they mean anything. They do not if the rows are not finite."""
    rng, group = Stream.DISTANCE.generator(seed), samples.design.group
    blocks = [rows.reshape(-1, group, rows.shape[1]) for rows in samples.each()]
    orders = [rng.permutation(len(own)) for own in blocks]
    if samples.design.matched:  # A pair must not train in one sample and be counted in the other.
        orders[1] = orders[0]
    x, y = (own[order].reshape(-1, own.shape[2]) for own, order in zip(blocks, orders, strict=True))
    results = run_quietly(Scorers(), Samples(x, y, INDEPENDENT.in_groups(group)), seed)
    scores = np.rint(_STEPS_A_LOG_ODDS * results.details["scores"][: len(x) + len(y)].astype(np.float64))
    # One row of each group makes the counts binomial.
    starts = np.arange(0, len(scores), group)
    x_scores, y_scores = np.split(scores[starts + rng.integers(group, size=len(starts))], [len(x) // group])
    return count_above(x_scores, y_scores, alpha), not np.isnan(results.pvalue)


@pytree
class Scorers(AbstractMethod):
    """Each learner trains on the first rows and scores them all. Only the (capacity, learners) "scores" have a use."""

    title = "total_variation"
    min_rows = FEWEST_ROWS
    invariance = "affine"
    trains = True
    compile_seconds = 3.0

    def numpy_seconds(self, shape: Shape) -> float:
        return sum(learner.numpy_seconds(shape) for learner in LEARNERS.values())

    def memory(self, shape: Shape) -> int:
        return sum(learner.memory(shape) for learner in LEARNERS.values())

    def test(self, key: Array, batch: Batch) -> Outcome:
        training, _ = batch.split(TRAIN_FRACTION)
        keys = subkeys(key, 1 + len(LEARNERS))[1:]  # Using the first key would change the bound that a seed gives.
        scores = []
        for learner, learner_key in zip(LEARNERS.values(), keys, strict=True):
            if isinstance(learner, NeuralC2ST):
                learner = dataclasses.replace(learner, weight_decay=100 / as_float(training.total))  # type: ignore[arg-type]
            model, ok, _ = learner.fit(learner_key, training)
            # A learner that failed tells nothing apart, which leaves the bound true.
            scores.append(xp.where(ok, xp.nan_to_num(learner.score(model, batch.rows, batch.total)), 0))
        return Outcome(statistic=xp.float32(0), log_pvalue=xp.float32(0), details={"scores": xp.stack(scores, 1)})


def count_above(x: np.ndarray, y: np.ndarray, alpha: float) -> Counts:
    """Choose a learner and a threshold from (rows, learners) scores, and count the last half of the rows above it."""
    _, x_choosing, x_counted = np.split(x, [train_rows(len(x), TRAIN_FRACTION), len(x) // 2])
    _, y_choosing, y_counted = np.split(y, [train_rows(len(y), TRAIN_FRACTION), len(y) // 2])
    n, m = len(x_counted), len(y_counted)
    cuts = [_best_cut(x_choosing[:, i], y_choosing[:, i], n, m, alpha) for i in range(x.shape[1])]
    best = int(np.argmax([bound for bound, _ in cuts]))
    in_x, in_y = (int((scores[:, best] > cuts[best][1]).sum()) for scores in (x_counted, y_counted))
    return Counts(in_x, n, in_y, m, list(LEARNERS)[best])


def _best_cut(x: np.ndarray, y: np.ndarray, n: int, m: int, alpha: float) -> tuple[float, float]:
    """Return the highest bound to expect from n and m fresh rows, by Wald's limits, and the threshold that gives it."""
    values = np.union1d(x, y)
    cuts = np.append((values[:-1] + values[1:]) / 2, values[-1])
    x_above = 1 - np.searchsorted(np.sort(x), cuts, "right") / len(x)
    y_above = 1 - np.searchsorted(np.sort(y), cuts, "right") / len(y)
    errors = np.sqrt(x_above * (1 - x_above) / n) + np.sqrt(y_above * (1 - y_above) / m)
    expected = y_above - x_above + scipy.special.ndtri(alpha / 2) * errors
    # The gap peaks at even odds, and a cut far from there is more often lucky than better. The penalty is a heuristic.
    even = np.abs(cuts).argmin()
    expected -= np.sqrt(np.abs(x_above - x_above[even]) / len(x) + np.abs(y_above - y_above[even]) / len(y))
    # A wide gap beyond all of one sample is no luck, so the noisy cuts among the rest must beat it by their error.
    gaps = np.append(np.diff(values), 0)
    for is_clear, beyond, other in ((x_above == 0, y_above * len(y), x), (y_above == 1, (1 - x_above) * len(x), y)):
        wide = np.where(is_clear & (beyond > 1.5), gaps, 0)
        if wide.max() > 2 * other.std():
            far = wide.argmax()
            gap = y_above[far] - x_above[far]
            noise = np.sqrt((1 - gap) * (1 / len(x) + 1 / len(y))) / 2
            expected[far] = gap + scipy.special.ndtri(alpha / 2) * errors[far] + _FAR_BONUS * noise
    return float(expected.max()), float(cuts[expected.argmax()])
