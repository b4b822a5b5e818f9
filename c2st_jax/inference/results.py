"""What the tests return, and the sentences as which their results print."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from c2st_jax.core.method import AbstractMethod, Details, PyTree
from c2st_jax.core.notes import with_notes
from c2st_jax.core.text import as_html
from c2st_jax.core.values import Value
from c2st_jax.data.samples import Samples
from c2st_jax.engine.reports import Results
from c2st_jax.inference.choice import label_of
from c2st_jax.numerics.proportions import balanced_accuracy_interval

if TYPE_CHECKING:
    from c2st_jax.explain.explanation import Explanation


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class BaseResult(Value):
    """What every single test reports. `_heading` says which test ran on what data."""

    _REJECTED: ClassVar[str] = "The samples differ"
    _NOT_REJECTED: ClassVar[str] = "No difference was found"

    method: str
    statistic: float
    pvalue: float
    log_pvalue: float
    permutations: int
    n: int
    seed: int
    details: Details
    notes: tuple[str, ...] = ()
    _heading: str

    @classmethod
    def _of(cls, test: AbstractMethod, results: Results, seed: int, **fields: Any) -> Self:
        """Build it from the results of one trial, and the fields that a subclass works out for itself."""
        return cls(
            method=label_of(test),
            statistic=float(results.statistic),
            pvalue=float(results.pvalue),
            log_pvalue=float(results.log_pvalue),
            permutations=int(results.resamples),
            seed=seed,
            **fields,
        )

    @property
    def ok(self) -> bool:
        """Whether the test ran. If not, the p-value is NaN."""
        return not math.isnan(self.pvalue)

    def _require_ok(self, purpose: str) -> None:
        if not self.ok:
            raise ValueError(f"The test failed, so there is nothing to {purpose}.")

    def _measure(self) -> str:
        accuracy = self.details.get("accuracy")
        return f"statistic {self.statistic:.4g}" if accuracy is None else f"accuracy {accuracy:.3f}"

    def _describe(self, alpha: float) -> str:
        heading = self._heading[0].upper() + self._heading[1:]
        if not self.ok:
            return f"{heading} failed, and has no p-value."
        pvalue = describe_pvalue(self.pvalue, self.log_pvalue, self.permutations)
        verdict = self._REJECTED if self.pvalue <= alpha else self._NOT_REJECTED
        unused = np.sum(self.details["rows_unused"])
        aside = f" ({unused:,} rows were not used)" if unused else ""
        return f"{heading}: {self._measure()}, {pvalue}. {verdict} at the {100 * alpha:g}% level{aside}."

    def __repr__(self) -> str:
        return with_notes(self._describe(0.05), self.notes)

    def _repr_html_(self) -> str:
        return as_html(*repr(self).split("\n"))


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result(BaseResult):
    """The result of one test. It rejects at level alpha when `pvalue <= alpha`, and prints as a sentence.

    Attributes:
        method: the method's name.
        statistic: the test's statistic.
        pvalue: the p-value, or NaN if the test failed.
        log_pvalue: its natural logarithm, which stays finite where the p-value underflows.
        permutations: how many are behind the p-value, or 0 if it comes from a formula.
        n: the rows of x that were given.
        m: the rows of y that were given.
        seed: passing it as `rng` repeats the run.
        details: what the method learned, in the data's units, and the counts `rows_used`, `rows_unused` and
            `rows_omitted`.
        notes: what was done to the data, such as columns left out or rows thinned, in one line each.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> result = cj.two_sample_test(x, y, rng=0)
        >>> result.ok, result.pvalue, result.permutations, result.effect_size > 0.5
        (True, 0.001, 999, True)
        >>> result.explain(progress=False).features.changed.tolist()
        [True]
    """

    m: int
    _explain: Callable[[int, bool], "Explanation"]

    @property
    def effect_size(self) -> float | None:
        """For `auto`, a cautious estimate of the distance between the samples, in standard deviations."""
        return self.details.get("effect_size")

    def explain(self, folds: int = 5, *, progress: bool = True) -> "Explanation":
        """Find where the samples differ: in which columns, in what way, and in which rows.

        Args:
            folds: the method is fitted again this many times, so that each row is scored by a fit that never saw it.
            progress: whether to show a bar once that has taken two seconds.

        Returns:
            An `Explanation`.
        """
        self._require_ok("explain")
        return self._explain(folds, progress)

    def _measure(self) -> str:
        if self.effect_size is None:
            return f"statistic {self.statistic:.4g}"
        return f"effect size {self.effect_size:.2f} standard deviations"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class C2STResult(Result):
    """The result of a classifier test. It has all that a `Result` has, and the classifier's accuracy.

    Attributes:
        accuracy: the balanced accuracy on the held-out rows. Chance is 0.5.
        accuracy_interval: Newcombe's 95% interval for the accuracy of the classifier that was trained.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> result = cj.c2st(x, y + 2, rng=0)
        >>> low, high = result.accuracy_interval
        >>> 0.5 < low < result.accuracy < high
        True
    """

    accuracy: float
    accuracy_interval: tuple[float, float]

    def _measure(self) -> str:
        low, high = self.accuracy_interval
        accuracy = f"accuracy {self.accuracy:.3f} (95% interval {low:.3f} to {high:.3f})"
        return accuracy if self.statistic == self.accuracy else f"score {self.statistic:.3g}, {accuracy}"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class BatchResult(Value):
    """The results of `batch_test`. Each array has an entry for each pair, which is NaN if its test failed.

    Attributes:
        method: the method's name.
        statistic: each pair's statistic.
        pvalue: each pair's p-value, with no correction for the number of pairs.
        log_pvalue: their natural logarithms.
        seed: passing it as `rng` repeats the run.
        details: by name, what the method learned, with the pairs on the first axis.
        n: the rows of x in each pair.
        m: the rows of y in each pair.
        notes: what was done to the data, and in which pairs.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> result = cj.batch_test(*np.random.default_rng(0).normal(size=(2, 3, 100)), "ks")
        >>> result.ok.tolist(), list(result.table)
        ([True, True, True], ['n', 'm', 'statistic', 'pvalue'])
    """

    method: str
    statistic: np.ndarray
    pvalue: np.ndarray
    log_pvalue: np.ndarray
    seed: int
    details: dict[str, np.ndarray]
    n: np.ndarray | None = None
    m: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    _groups: np.ndarray | None = None

    @property
    def ok(self) -> np.ndarray:
        """For each pair, whether its test ran."""
        return ~np.isnan(self.pvalue)

    @property
    def table(self) -> pd.DataFrame:
        """A line for each pair: `n`, `m`, `statistic` and `pvalue`.

        A classifier test adds `accuracy`, and its 95% interval `accuracy_low` to `accuracy_high`.
        """
        table = pd.DataFrame({"n": self.n, "m": self.m, "statistic": self.statistic, "pvalue": self.pvalue})
        if all(np.shape(self.details.get(name, ())) == (len(table), 2) for name in ("recall", "rows_tested")):
            tested = np.where(self.ok[:, None], self.details["rows_tested"], np.nan)
            recall = np.rint(self.details["recall"] * tested) / tested
            units = tested if self._groups is None else tested / self._groups[:, None]
            low, high = np.transpose([balanced_accuracy_interval(*pair) for pair in zip(recall, units, strict=True)])
            table = table.assign(accuracy=recall.mean(1), accuracy_low=low, accuracy_high=high)
        return table.rename_axis("pair")

    def _repr_html_(self) -> str:
        return as_html(*repr(self).split("\n"), self.table, max_rows=20, float_format="{:.4g}".format)

    def __repr__(self) -> str:
        failures = "" if self.ok.all() else f" {np.count_nonzero(~self.ok):,} failed."
        return with_notes(
            f"{self.method} on {len(self.pvalue):,} pairs: {int((self.pvalue <= 0.05).sum()):,} differ at the 5% "
            f"level, with no correction for multiple tests.{failures}",
            self.notes,
        )


def plain(value: PyTree) -> PyTree:
    """Return a detail as users get it, which is a Python number, or an array in float64."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return value.item() if value.ndim == 0 else value.astype(np.float64 if value.dtype.kind == "f" else value.dtype)


def describe_pvalue(pvalue: float, log_pvalue: float, resamples: int = 0) -> str:
    if resamples and pvalue * (resamples + 1) < 1.5:
        return f"p = {pvalue:.3g}, the smallest that {resamples:,} permutations can give"
    if pvalue < 1e-300 and math.isfinite(log_pvalue):
        return f"p = 1e{log_pvalue / math.log(10):.0f}"
    return f"p = {pvalue:.3g}"


def count_left_out(samples: Samples) -> dict[str, int]:
    """Return the details that count, over all the samples, the rows that were omitted and those that were not used."""
    omitted = sum(samples.omitted)
    return {"rows_omitted": omitted, "rows_unused": sum(samples.given) - omitted - sum(samples.used)}
