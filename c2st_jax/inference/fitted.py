"""A fitted witness as plain data, whether JAX or scikit-learn fitted it, and cross-fitted scores."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from c2st_jax.core.batch import Shape
from c2st_jax.core.method import AbstractMethod
from c2st_jax.core.platform import refuse_forked_process
from c2st_jax.core.primitives import as_key
from c2st_jax.core.random import trial_keys
from c2st_jax.core.rescaling import Rescaling
from c2st_jax.core.values import snapshot
from c2st_jax.data.samples import Samples
from c2st_jax.engine.adapters import as_given
from c2st_jax.engine.chunks import Call, host_batch, to_capacity
from c2st_jax.engine.jobs import in_units
from c2st_jax.engine.numpy_runner import NumpyCall, suits_numpy
from c2st_jax.engine.python_code import Guard
from c2st_jax.engine.reports import Results
from c2st_jax.engine.stacking import holds_user_code
from c2st_jax.inference.run import FitsOnHost
from c2st_jax.kit.classifier import Scaled
from c2st_jax.numerics.scaling import Scaler


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """A method with the model that it fitted. It holds no user's array and no closure, so it can be kept and pickled.

    The model is a pytree of NumPy arrays, or for a method in plain Python whatever it fitted. `units` are those in
    which it saw the rows, if the host converted them. A model is scored by the runner that fitted it.
    """

    method: AbstractMethod
    model: object
    units: Rescaling | None = None
    on_numpy: bool = False

    @classmethod
    def of(cls, method: AbstractMethod, results: Results, shape: Shape) -> Self | None:
        """Return what one trial of this shape fitted, or None if it reported no model."""
        return (
            None
            if results.model is None
            else cls(method, results.model, results.units, suits_numpy([(method, shape, 1)]))
        )

    def score(self, rows: np.ndarray) -> np.ndarray:
        """Return a value for each row in the user's units, which is higher where rows are more like y."""
        if not len(rows):
            return np.empty(0)
        if isinstance(self.method, FitsOnHost):
            return self.method.score(self.model, rows)
        if self.on_numpy or holds_user_code(self.method):  # NumPy needs no padding, and a user may not expect it.
            return self._calls["score"](self.model, np.float32(self._for_device(rows))).astype(np.float64)
        scores = self._calls["score"](self.model, to_capacity(self._for_device(rows)), len(rows))
        return scores[: len(rows)].astype(np.float64)

    def objective(self, x: np.ndarray, y: np.ndarray, moved: int, places: np.ndarray) -> np.ndarray:
        """Return the statistic of a method that `HasLocations`, with one location moved to each of these places."""
        batch = host_batch(self._for_device(x), self._for_device(y), len(x) + len(y) if self.on_numpy else None)
        return self._calls["objective"](self.model, batch, moved, self._for_device(places)).astype(np.float64)

    def _for_device(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.units is None else self.units.to_device(rows)

    @functools.cached_property
    def _calls(self) -> dict[str, Call | NumpyCall]:
        method = self.method if self.units is None else in_units(self.method, self.units)
        return {name: (NumpyCall if self.on_numpy else Call)(method, name) for name in ("score", "objective")}


@dataclasses.dataclass(frozen=True, eq=False)
class KeptTest:
    """What a result keeps in order to run its test again. Later changes to the user's objects do not reach it.

    What the user's functions read cannot be copied, so `guard` watches it.
    """

    test: AbstractMethod
    samples: Samples
    seed: int
    memory_limit: float | None
    guard: Guard | None

    @classmethod
    def of(cls, test: AbstractMethod, samples: Samples, seed: int, memory_limit: float | None) -> Self:
        test = snapshot(test)
        is_watched = holds_user_code(test) and not isinstance(test, FitsOnHost)  # An estimator is copied whole.
        return cls(test, samples.copy(), seed, memory_limit, Guard(as_given(test)) if is_watched else None)

    def check_unchanged(self) -> None:
        """Raise ValueError if the user's functions no longer do what they did when the test ran."""
        if self.guard is not None:
            self.guard.check()


def fit_classifier(method: AbstractMethod, x: np.ndarray, y: np.ndarray, seed: int) -> Fitted | None:
    """Train a test's classifier on all these rows, which are scaled and shuffled. Return None if training fails."""
    if isinstance(method, FitsOnHost):
        return Fitted(method, method.train_on_host(x, y, seed))
    refuse_forked_process()
    _, task_keys = trial_keys(seed, np.zeros(1))
    classifier, ok, _ = Call(method, "train")(as_key(jnp.asarray(task_keys[0])), host_batch(x, y))
    return Fitted(method, Scaled(Scaler.identity(x.shape[1]), classifier)) if ok else None


class Fold(NamedTuple):
    """The pooled rows that train one fit, and those that it then scores."""

    training: np.ndarray
    held_out: np.ndarray


def cross_fit(
    fit: Callable[[np.ndarray], Fitted | None], rows: np.ndarray, folds: Iterable[Fold]
) -> tuple[np.ndarray, list[Fitted | None]]:
    """Return each row's score by the `fit(training)` that held it out, or NaN if that failed, and each fold's fit."""
    scores, fits = np.full(len(rows), np.nan), []
    for fold in folds:
        fitted = fit(fold.training)
        if fitted is not None:
            scores[fold.held_out] = fitted.score(rows[fold.held_out])
        fits.append(fitted)
    return scores, fits
