"""What a job keeps of each trial's output, and the form that it takes on the host."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2st_jax.core import Outcome, Task
from c2st_jax.core.task import Details
from c2st_jax.core.units import Units

# As `keep`: every detail but the fitted model. None keeps that too.
EVERY_DETAIL = ("*",)


class Results(NamedTuple):
    """The outcomes of some trials, on the host and in the user's units. A failed trial holds NaN."""

    statistic: np.ndarray
    pvalue: np.ndarray
    log_pvalue: np.ndarray
    resamples: np.ndarray
    details: Details
    units: Units | None = None


@dataclasses.dataclass(frozen=True)
class Report:
    """The output as it is: any pytree of arrays, with the trials first."""

    def on_device(self, output: Any) -> Any:
        return output

    def on_host(self, outputs: Any, tasks: Sequence[Task], units: Units | None) -> Any:
        """`units` has a row for each trial, if the host converted the data."""
        return outputs


@dataclasses.dataclass(frozen=True)
class Outcomes(Report):
    """A test's outcomes as `Results`. Only the details in `keep` leave the device, so XLA drops the rest."""

    keep: tuple[str, ...] | None = ()

    def on_device(self, output: Outcome) -> Outcome:
        if not isinstance(output, Outcome) or jnp.ndim(output.statistic) or jnp.ndim(output.log_pvalue):
            raise TypeError(f"A method must return a c2st_jax.Outcome of scalars; got {output!r}.")
        details = output.details if isinstance(output.details, dict) else {"details": output.details}
        if self.keep is not None:
            wanted = details.keys() - {"model"} if self.keep == EVERY_DETAIL else self.keep
            details = {name: value for name, value in details.items() if name in wanted}
        return Outcome(
            statistic=jnp.asarray(output.statistic, jnp.float32),
            log_pvalue=jnp.asarray(output.log_pvalue, jnp.float32),
            ok=jnp.asarray(output.ok, bool),
            resamples=jnp.asarray(output.resamples, jnp.int32),
            details={name: value for name, value in details.items() if value is not None},
        )

    def on_host(self, outputs: Outcome, tasks: Sequence[Task], units: Units | None) -> Results:
        details = outputs.details
        if units is not None and details and type(tasks[0]).restore is not Task.restore:
            each = (jax.tree.map(lambda a, i=i: a[i], (details, units)) for i in range(len(tasks)))
            restored = [task.restore(*trial) for task, trial in zip(tasks, each, strict=True)]
            details = jax.tree.map(lambda *trials: np.stack(trials), *restored)
        ok = outputs.ok & ~np.isnan(outputs.statistic)
        log_pvalue = np.where(ok, np.minimum(outputs.log_pvalue, 0).astype(np.float64), np.nan)
        pvalue, resamples = np.exp(log_pvalue), np.asarray(outputs.resamples)
        counted, steps = resamples > 0, resamples + 1.0
        pvalue = np.where(counted, np.rint(pvalue * steps) / steps, pvalue)
        np.log(pvalue, out=log_pvalue, where=counted)
        statistic = np.where(np.isnan(pvalue), np.nan, np.asarray(outputs.statistic, np.float64))
        return Results(statistic, pvalue, log_pvalue, resamples, details, units if self.keep is None else None)
