"""The trials of a method in plain Python. The data are drawn as for any job, and the trials go to other processes."""

import dataclasses
import functools
import pickle
import sys
import threading
import time
import traceback
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import jax
import numpy as np

from c2st_jax.core.errors import warn
from c2st_jax.core.host_method import HostMethod, HostOutcome
from c2st_jax.core.sizes import Shape, ceil_div
from c2st_jax.engine.clock import CompileClock
from c2st_jax.engine.jobs import Job
from c2st_jax.engine.processes import Processes
from c2st_jax.engine.reports import Outcomes, Results
from c2st_jax.engine.resources import Chunking
from c2st_jax.engine.sources import Cells

# A call to another process costs about a millisecond, so it carries this much work.
_SECONDS_A_CALL = 0.1
_packing = threading.Lock()


class _Unreadable(Exception):
    """A worker could not unpack the method. The argument is the module that it lacked, if any."""


class _Trial(NamedTuple):
    outcome: HostOutcome
    seconds: float
    compile_seconds: float
    error: str


@functools.lru_cache(maxsize=1)
def _unpacked(packed: bytes) -> HostMethod:
    return pickle.loads(packed)


def _run_in_worker(packed: bytes, keys: np.ndarray, xs: np.ndarray, ys: np.ndarray, shape: Shape) -> list[_Trial]:
    try:
        method = _unpacked(packed)
    except (ImportError, AttributeError) as error:
        raise _Unreadable(error.name if isinstance(error, ImportError) else None) from None
    return _run_trials(method, keys, xs, ys, shape)


def _packed(method: HostMethod, by_value: str | None = None) -> bytes | None:
    """`by_value` names a module that the workers cannot import, whose code is then sent along."""
    with _packing:
        module = None if by_value in cloudpickle.list_registry_pickle_by_value() else sys.modules.get(by_value or "")
        try:
            if module:
                cloudpickle.register_pickle_by_value(module)
            return cloudpickle.dumps(method)
        except (TypeError, AttributeError, ValueError, pickle.PicklingError):  # it holds a lock or an open file
            return None
        finally:
            if module:
                cloudpickle.unregister_pickle_by_value(module)


def _run_trials(test: HostMethod, keys: np.ndarray, xs: np.ndarray, ys: np.ndarray, shape: Shape) -> list[_Trial]:
    trials, clock = [], CompileClock()
    for key, *pair in zip(keys, xs, ys, strict=True):
        # These are copies, so that a function which sorts its input spoils no other trial.
        x, y = (np.array(rows, np.float64 if rows.dtype.kind in "bf" else None) for rows in pair)
        outcome, error, start = HostOutcome(np.nan, np.nan, test.blank_details), "", time.perf_counter()
        if np.isfinite(x).all() and np.isfinite(y).all():
            try:
                with clock.charged():
                    outcome = test.test_on_host(np.random.default_rng(key), x, y, shape)
            except Exception as raised:
                error = _described(raised)
        compiling = clock.take()
        trials.append(_Trial(outcome, time.perf_counter() - start - compiling, compiling, error))
    return trials


def _described(error: Exception) -> str:
    ours = str(Path(__file__).parents[1])
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    place = f" (in {frames[-1].name}, line {frames[-1].lineno} of {Path(frames[-1].filename).name})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:500]}{place}"


@dataclasses.dataclass(eq=False)
class HostJob(Job):
    """Its tasks are one `HostMethod`. With no `processes`, the trials run on the calling thread."""

    processes: Processes | None = None
    _seconds_a_trial = _SECONDS_A_CALL

    @property
    def _method(self) -> HostMethod:
        assert isinstance(self.tasks[0], HostMethod)
        return self.tasks[0]

    @functools.cached_property
    def _shipment(self) -> bytes | None:
        """The method in a form that the workers can read, if there is one."""
        assert self.processes is not None
        lacking, none = None, np.zeros(0)
        for _ in range(2):
            if packed := _packed(self._method, lacking):
                try:
                    self.processes.map(_run_in_worker, [(packed, none, none, none, self.shapes[0])])
                    return packed
                except _Unreadable as error:
                    lacking = error.args[0]
        warn(
            f"{self._method.label} cannot be sent to other processes, so it runs on one core. Open files, locks and "
            "connections must be made inside the function. workers=1 silences this."
        )
        return None

    def _compile(self, chunking: Chunking, device: jax.Device) -> None:
        """Nothing but the draws runs on the device."""

    def abandon(self) -> None:
        if self.processes is not None:
            self.processes.abandon()

    def _gate(self, device: jax.Device) -> AbstractContextManager[object]:
        return nullcontext()  # it would leave all but two of the cores idle

    def _run(self, cells: Cells, chunking: Chunking, device: jax.Device) -> Results:
        problem_keys, keys = self._keys(cells)
        with super()._gate(device):
            xs, ys = self.source.pairs(cells, problem_keys, chunking.size, device)
        outcomes, seconds, compiling, errors = zip(*self._trials(keys, xs, ys), strict=True)
        self._seconds_a_trial = max(sum(seconds) / len(seconds), 1e-6)
        self._clock.add(sum(compiling))
        statistics, pvalues, details, resamples = zip(*outcomes, strict=True)
        assert isinstance(self.report, Outcomes)
        kept = {name: np.stack([each[name] for each in details]) for name in self.report.kept(details[0])}
        with np.errstate(divide="ignore"):
            numbers = np.array(statistics, np.float64), np.array(pvalues, np.float64), np.log(pvalues)
        results = Results(*numbers, np.array(resamples, np.int32), kept, errors=np.array(errors, object))
        return self._with_times(results, np.array(seconds)) if self.timed else results

    def _trials(self, keys: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> list[_Trial]:
        shape, processes = self.shapes[0], self.processes
        if processes is None:
            return _run_trials(self._method, keys, xs, ys, shape)
        if processes.count > 1 and (packed := self._shipment):
            step = int(np.clip(_SECONDS_A_CALL / self._seconds_a_trial, 1, ceil_div(len(keys), processes.count)))
            parts = [slice(first, first + step) for first in range(0, len(keys), step)]
            found = processes.map(_run_in_worker, [(packed, keys[i], xs[i], ys[i], shape) for i in parts])
            return [trial for part in found for trial in part]
        trials = []
        for i in range(len(keys)):
            with processes.turn:
                processes.check_wanted()
                trials += _run_trials(self._method, keys[i : i + 1], xs[i : i + 1], ys[i : i + 1], shape)
        return trials
