"""The test of whether two variables are independent, and its result."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from c2st_jax.core.arguments import Data, MethodLike
from c2st_jax.core.notes import recalling, taking_notes
from c2st_jax.core.random import Seed, as_seed
from c2st_jax.data.samples import Samples, as_joint_sample
from c2st_jax.inference.choice import DEFAULT_METHOD, as_method
from c2st_jax.inference.results import BaseResult, count_left_out, plain
from c2st_jax.inference.run import run_once, set_up

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class IndependenceResult(BaseResult):
    """The result of `independence_test`. Independence is rejected at level alpha when `pvalue <= alpha`.

    Attributes:
        method: the method's name.
        statistic: the test's statistic.
        pvalue: for "x and y are independent", or NaN if the test failed.
        log_pvalue: its natural logarithm.
        permutations: how many re-pairings are behind the p-value.
        n: the rows that were given.
        seed: passing it as `rng` repeats the run.
        details: what the method learned, and the counts of the rows.
        notes: what was done to the data, in one line each.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 60))
        >>> result = cj.independence_test(x, x**2 + 0.3 * noise, rng=0)
        >>> result.ok, result.n, result.accuracy
        (True, 60, None)
        >>> figure = result.plot()
    """

    _REJECTED = "x and y are dependent"
    _NOT_REJECTED = "No dependence was found"

    _samples: Samples

    @property
    def accuracy(self) -> float | None:
        """For a classifier, its balanced accuracy at telling true pairs from shuffled ones."""
        return self.details.get("accuracy")

    def plot(self, x: str | int | None = None, y: str | int | None = None) -> Figure:
        """Draw a feature of x against one of y, and where their pairs are more common than independence predicts.

        Args:
            x: a feature of x, by name or position. By default the two that depend most on each other are drawn.
            y: a feature of y, likewise.

        Returns:
            The matplotlib Figure.
        """
        from c2st_jax.plots.dependence import plot_dependence  # matplotlib is slow to import.

        self._require_ok("plot")
        rows = self._samples.x
        names = [str(name) for name in self._samples.features]
        cut = self._samples.design.second_variable
        return plot_dependence((rows[:, :cut], names[:cut]), (rows[:, cut:], names[cut:]), x, y)


def independence_test(
    x: Data,
    y: Data,
    method: MethodLike = DEFAULT_METHOD,
    *,
    rng: Seed = None,
    nan_policy: str = "raise",
    groups: ArrayLike | Hashable = None,
    independent: bool = False,
    memory_limit: float | None = None,
    **fields: object,
) -> IndependenceResult:
    """Test whether x and y are independent, from rows on which both were measured.

    Independence says that the true pairs (x_i, y_i) and shuffled pairs (x_i, y_j) have one law. So the statistic is
    ranked among its values when the rows of y are re-paired at random, which gives an exact p-value.

    Args:
        x: an (n, p) array or DataFrame. A 1-D array is one feature.
        y: an (n, q) one, paired with x row by row.
        method: any multivariate method that is written in JAX, by name or as an object. "mmd_quadratic" gives HSIC,
            and "energy" distance covariance.
        rng: anything that `numpy.random.default_rng` takes. The seed used is kept on the result.
        nan_policy: as in `two_sample_test`. "omit" drops a row from both variables.
        groups: a label for each row, or the name of a column of x or y, when rows are dependent. Whole groups of y
            are then re-paired with those of x.
        independent: True vouches that the rows are independent, so that none is thinned or dropped as a copy.
        memory_limit: the bytes that the test may need before it is refused; by default the device's.
        **fields: fields of the method, such as `permutations=9999`.

    Returns:
        An `IndependenceResult`.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 60))
        >>> cj.independence_test(x, x**2 + 0.3 * noise, rng=0).pvalue
        0.001

    References:
        Lopez-Paz and Oquab, Revisiting Classifier Two-Sample Tests, 2017, cast independence as a two-sample problem.
    """
    chosen = as_method(method, fields)
    seed = as_seed(rng)
    with taking_notes() as notes:
        samples = as_joint_sample(x, y, nan_policy, groups, seed, independent)
    with recalling(notes):
        test = set_up(chosen, samples.shape)
        results = run_once(test, samples, seed, memory_limit)
    details = {name: plain(value) for name, value in results.details.items()} | count_left_out(samples)
    (n,) = samples.given
    heading = f"Independence by {test.title} on {n:,} rows"
    return IndependenceResult._of(
        test, results, seed, n=n, details=details, notes=tuple(notes), _heading=heading, _samples=samples
    )
