"""Runs one test and keeps its fitted witness, as a function of rows in the user's units."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from c2st_jax.core import Shape, hook
from c2st_jax.engine.collect import run_one
from c2st_jax.engine.jobs import Results
from c2st_jax.engine.programs import compiled_attribute
from c2st_jax.methods.classifier.base import ClassifierTest
from c2st_jax.methods.names import name_of

Witness = Callable[[np.ndarray], np.ndarray]


class Fit(NamedTuple):
    """`witness` scores rows, higher for those more like y. `objective` is ME's, and `findings` auto's."""

    results: Results
    witness: Witness | None
    objective: Callable[[np.ndarray, np.ndarray, int, np.ndarray], np.ndarray] | None = None
    findings: Callable[[dict[str, Any], list[Any]], list[tuple[str, float, str]]] | None = None


class Runner(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def title(self) -> str: ...

    @property
    def gives_log_odds(self) -> bool: ...

    def run(self, x: np.ndarray, y: np.ndarray, group: int, seed: int) -> Fit: ...

    def for_explaining(self, shape: Shape) -> "Runner":
        """The same test, set to spend its rows on the witness rather than on the p-value."""
        ...


@dataclasses.dataclass(frozen=True)
class DeviceTest:
    method: Any
    memory_limit: float | None = None

    @property
    def label(self) -> str:
        return name_of(self.method)

    @property
    def title(self) -> str:
        return hook(self.method, "title", self.label)

    @property
    def gives_log_odds(self) -> bool:
        return isinstance(self.method, ClassifierTest)

    def run(self, x: np.ndarray, y: np.ndarray, group: int, seed: int) -> Fit:
        results = run_one(self.method, x, y, group, seed, self.memory_limit)
        witness = functools.partial(self._witness, results) if hasattr(self.method, "witness") else None
        objective = functools.partial(self._objective, results) if hook(self.method, "objective") else None
        return Fit(results, witness, objective, hook(self.method, "findings"))

    @functools.cached_property
    def _attributes(self) -> dict[str, Callable[..., Any]]:
        return {name: compiled_attribute(self.method, name) for name in ("witness", "objective")}

    def _call(self, name: str, results: Results, *arguments: Any) -> np.ndarray:
        assert results.units is not None
        on_device = [results.units[0].to_device(a) if np.ndim(a) else a for a in arguments]
        details = results.details["details"] if results.details.keys() == {"details"} else results.details
        return np.asarray(self._attributes[name](details, *on_device), np.float64)

    def _witness(self, results: Results, rows: np.ndarray) -> np.ndarray:
        return self._call("witness", results, rows)

    def _objective(self, results: Results, x: np.ndarray, y: np.ndarray, moved: int, places: np.ndarray) -> np.ndarray:
        return self._call("objective", results, x, y, moved, places)

    def for_explaining(self, shape: Shape) -> "DeviceTest":
        with contextlib.suppress(ValueError, AttributeError):  # too few rows for that, or a user's method
            method = self.method.for_witness(shape)
            method.validate(shape)
            return dataclasses.replace(self, method=method)
        return self
