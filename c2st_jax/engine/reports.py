"""What a job keeps of each trial's output, and the form that it takes on the host.

A `Report` has one step inside the compiled program and one after it. For a test, they end in `Results`.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax import Array

from c2st_jax.core.batch import Shape
from c2st_jax.core.method import Details, Outcome, PyTree, Task
from c2st_jax.core.protocols import ExactTails, RestoresDetails, RestoresStatistics
from c2st_jax.core.rescaling import Rescaling
from c2st_jax.core.runners import xp

T = TypeVar("T")

# As the value of `keep`, this keeps every detail but the fitted model. None keeps that too.
EVERY_DETAIL = ("*",)
OTHER_FUNCTIONS = (
    "Wrap a NumPy or SciPy function of (x, y) that gives a p-value in c2st_jax.methods.NumpyMethod, and a JAX "
    "statistic of (x, y) in c2st_jax.methods.PermutationTest."
)


class Results(NamedTuple):
    """The outcomes of some trials, on the host and in the user's units. A failed trial holds NaN."""

    statistic: np.ndarray
    pvalue: np.ndarray
    log_pvalue: np.ndarray
    resamples: np.ndarray
    details: Details
    units: Rescaling | None = None  # A single test has the units in which the device saw the rows.
    errors: np.ndarray | None = None  # This has the text of any exception that a trial raised.
    seconds: np.ndarray | None = None  # A study's trials have their times.
    compile_seconds: np.ndarray | None = None
    model: object = None  # A single test has the model that it fitted.

    def first_error(self) -> tuple[int, str] | None:
        """Return the place and the text of the first exception, if a trial raised one."""
        errors = np.ravel([] if self.errors is None else self.errors)
        return next(((place, str(text)) for place, text in enumerate(errors) if text), None)


class _Packed(NamedTuple):
    """The numbers of an outcome are one array, since each output has its own kernels."""

    numbers: Array | np.ndarray
    details: Details


@dataclasses.dataclass(frozen=True)
class Report:
    """Keeps a task's whole output, which is any pytree of arrays. On the host the trials are on the first axis."""

    def on_device(self, output: PyTree) -> PyTree:
        return output

    def on_host(self, outputs: PyTree, tasks: Sequence[Task], units: Rescaling | None) -> PyTree:
        """`units` has a row for each trial, if the host converted the data."""
        return outputs


@dataclasses.dataclass(frozen=True)
class Outcomes(Report):
    """Turns a test's outcomes into `Results`. Only the details in `keep` leave the device, so XLA drops the rest."""

    keep: tuple[str, ...] | None = ()

    def kept(self, names: Iterable[str]) -> list[str]:
        if self.keep == EVERY_DETAIL:
            return [name for name in names if name != "model"]
        return [name for name in names if self.keep is None or name in self.keep]

    def on_device(self, output: Outcome) -> _Packed:
        if not isinstance(output, Outcome) or xp.ndim(output.statistic) or xp.ndim(output.log_pvalue):
            raise TypeError(f"A method must return a c2st_jax.Outcome of scalars; got {output!r}. {OTHER_FUNCTIONS}")
        details = output.details if isinstance(output.details, dict) else {"details": output.details}
        figures = output.statistic, output.log_pvalue, output.resamples, output.residue
        is_valid = xp.asarray(output.ok, bool) | np.array([False, False, True, False])  # A failure keeps `resamples`.
        numbers = xp.where(is_valid, xp.stack([xp.float32(figure) for figure in figures]), xp.nan)
        return _Packed(numbers, {name: details[name] for name in self.kept(details) if details[name] is not None})

    def on_host(self, outputs: _Packed, tasks: Sequence[Task], units: Rescaling | None) -> Results:
        details = outputs.details
        if units is not None and details and isinstance(tasks[0], RestoresDetails):
            trials = (take_trials((details, units), i) for i in range(len(tasks)))
            restored = [cast(RestoresDetails, task).restore(*trial) for task, trial in zip(tasks, trials, strict=True)]
            details = jax.tree.map(lambda *arrays: np.stack(arrays), *restored)
        details = {name: value for name, value in details.items() if name != "model" or self.keep is not None}

        statistic, log_pvalue, resamples, residue = np.asarray(outputs.numbers, np.float64).T
        _check_logarithms(log_pvalue, tasks[0])
        log_pvalue = np.where(np.isnan(statistic), np.nan, np.minimum(log_pvalue, 0))
        pvalue = np.exp(log_pvalue)
        # A resampled p-value is a whole number of steps, which undoes the rounding of its float32 logarithm.
        resamples = resamples.astype(np.int32)
        steps = resamples + 1.0
        counted = (resamples > 0) & (pvalue * steps > 0.5)
        pvalue = np.where(counted, np.rint(pvalue * steps) / steps, pvalue)
        np.log(pvalue, out=log_pvalue, where=counted)
        statistic = np.where(np.isnan(pvalue), np.nan, statistic + residue)
        if units is not None and isinstance(tasks[0], RestoresStatistics):
            statistic = tasks[0].restore_statistics(statistic, units)
        results = Results(statistic, pvalue, log_pvalue, resamples, details)
        return results._replace(units=units, model=outputs.details.get("model")) if self.keep is None else results


@dataclasses.dataclass(frozen=True)
class KeepableOutcomes(Outcomes):
    """Keeps every detail that a study could keep, which is any that is a single array."""

    keep: None = None

    def on_device(self, output: Outcome) -> _Packed:
        numbers, details = super().on_device(output)
        array_types = Array | np.ndarray | np.number | int | float
        return _Packed(numbers, {name: value for name, value in details.items() if isinstance(value, array_types)})


def with_exact_tails(test: ExactTails, results: Results, rows: np.ndarray | Array, shapes: Sequence[Shape]) -> Results:
    """Put in the p-values that the test works out on the host. `rows` holds each trial's padded batch."""
    pvalues, logs, resamples = results.pvalue.copy(), results.log_pvalue.copy(), results.resamples.copy()
    fetched = functools.cache(lambda: np.asarray(rows))  # Most chunks need none of their rows.
    for i, shape in enumerate(shapes):
        if not np.isnan(pvalues[i]) and test.wants_exact_tail(shape, resamples[i]):
            x, y = np.split(fetched()[i, : shape.n + shape.m], [shape.n])
            log_tail = test.log_exact_tail(x, y, logs[i], resamples[i])
            if log_tail is not None:
                pvalues[i], logs[i], resamples[i] = np.exp(log_tail), log_tail, 0
    resamples[np.isnan(pvalues)] = 0
    return results._replace(pvalue=pvalues, log_pvalue=logs, resamples=resamples)


def _check_logarithms(values: np.ndarray, task: Task) -> None:
    # Rounding can lift log(1) to a few times 1e-7. A far smaller positive value must be a p-value itself.
    wrong = (values > 1e-5) | ((values > 0) & (values < 1e-9))
    if wrong.any():
        raise ValueError(
            f"{getattr(task, 'title', 'The method')} returned log_pvalue={values[wrong][0]:.3g}. That field holds the "
            "natural logarithm of the p-value, which is at most 0. Give pvalue=jnp.minimum(pvalue, 1) instead."
        )


def joined(parts: Sequence[Results], order: np.ndarray) -> Results:
    """Return the trials at these places in all the parts. A detail whose shape differs between parts is left out."""
    if len(parts) == 1 and np.array_equal(order, np.arange(len(parts[0].pvalue))):
        return parts[0]
    shapes = [{(name, a.shape[1:]) for name, a in part.details.items() if isinstance(a, np.ndarray)} for part in parts]
    shared = {name for name, _ in set.intersection(*shapes)}
    alike = []
    for part in parts:
        details = {name: part.details[name] for name in shared}
        errors = np.full(len(part.pvalue), "", object) if part.errors is None else part.errors
        alike.append(Results(part.statistic, part.pvalue, part.log_pvalue, part.resamples, details, errors=errors))
    results = take_trials(join_trials(alike), order)
    return results._replace(details={name: results.details[name] for name in parts[0].details if name in shared})


def take_trials(tree: T, places: int | np.ndarray) -> T:
    """Index the first axis of every array of a pytree, on the host."""
    return jax.tree.map(lambda array: np.asarray(array)[places], tree)


def join_trials(trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *trees)
