"""Says what a method or a problem is, in terms that hold across processes and releases.

A description has the fields. A fingerprint stands for a user's code, which no field shows.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import json
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
import pandas as pd

from c2st_jax.core import AbstractMethod, AbstractProblem, Outcome, Shape, Task, field_values
from c2st_jax.core.host_method import HostMethod
from c2st_jax.core.platform import tracing_for
from c2st_jax.core.problem import HostProblem
from c2st_jax.core.words import as_key
from c2st_jax.engine import stacking
from c2st_jax.engine.adapters import adapted_method, as_given
from c2st_jax.engine.programs import trace_digest
from c2st_jax.studies.storage.encoding import encode, is_numeric_array

CODE = {"code": True}
NO_USER_CODE = ""

_PROBE_DRAWS = 8


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _array_digest(array: Any) -> str:
    array = np.asarray(array)
    found = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    found.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data)
    return found.hexdigest()[:32]


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | numbers.Real | np.bool_ | None)


class Identities:
    """Describes the settings of one study, reading each array and tracing each piece of code once."""

    def __init__(self) -> None:
        self._defaults: dict[str, dict[str, Any]] = {}
        self._known: dict[Hashable, Any] = {}

    def _once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def describe(self, value: Any) -> Any:
        value = as_given(value)
        if is_numeric_array(value) and value.ndim == 0:
            value = value.item()
        if _is_plain(value):
            return encode(value)
        if is_numeric_array(value):
            return self._once(stacking.Opaque(value), lambda: {"sha256": _array_digest(value)})
        if isinstance(value, tuple | list):
            return [self.describe(item) for item in value]
        if isinstance(value, dict) and all(isinstance(name, str) for name in value):
            return {"dict": {name: self.describe(item) for name, item in value.items()}}
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            return CODE
        name = type(value).__name__
        if name not in self._defaults:
            self._defaults[name] = {}
            for field in dataclasses.fields(value):
                if field.default is not dataclasses.MISSING and field.name in field_values(value):
                    self._defaults[name][field.name] = self._field(value, field.name, field.default)
        fields = {field: self._field(value, field, item) for field, item in field_values(value).items()}
        revision = value.revision if isinstance(value, Task | AbstractProblem) else 0
        return {"type": name, "revision": revision, "fields": fields}

    def _field(self, node: Any, name: str, value: Any) -> Any:
        """3 and 3.0 are one value to a built-in. A user's code may treat them differently."""
        described = self.describe(value)
        is_ours = isinstance(node, Task | AbstractProblem) and hasattr(node, name)
        return int(described) if is_ours and isinstance(described, float) and described.is_integer() else described

    def completed(self, stored: Any) -> Any:
        """A stored description, with the defaults of the fields that its classes have gained since."""
        if isinstance(stored, list):
            return [self.completed(item) for item in stored]
        if not isinstance(stored, dict) or "type" not in stored:
            return stored
        fields = {name: self.completed(value) for name, value in stored["fields"].items()}
        return stored | {"fields": self._defaults.get(stored["type"], {}) | fields}

    def problem_fingerprint(self, problem: AbstractProblem, shape: Shape) -> str | None:
        n, m, *_ = shape
        if isinstance(problem, HostProblem) and stacking.holds_user_code(problem):
            key = n, m, *map(stacking.Opaque, field_values(problem).values())
            generators = map(np.random.default_rng, range(_PROBE_DRAWS))
            draws = (rows for rng in generators for rows in problem.sample_on_host(rng, n, m))
            return self._once(key, lambda: digest([list(map(_array_digest, draws)), self._data_read_by(problem)]))
        return self._traced(as_given(problem), ("problem", n, m), lambda node, key: node.sample(key, n, m))

    def _data_read_by(self, sampler: Any) -> list[Any]:
        """The arrays and tables that a host function names. A few draws would miss a change to one of many rows."""
        values = list(field_values(sampler).values())
        if inspect.isfunction(getattr(sampler, "function", None)):
            with contextlib.suppress(ValueError):  # a variable that is not set yet
                named = inspect.getclosurevars(sampler.function)
                values += [value for _, value in sorted((dict(named.globals) | dict(named.nonlocals)).items())]
        tables = (value for value in values if isinstance(value, pd.DataFrame | pd.Series))
        columns = [pd.DataFrame(table).select_dtypes("number").to_numpy(float, na_value=np.nan) for table in tables]
        return [*map(_array_digest, columns), *(self.describe(value) for value in values if is_numeric_array(value))]

    def method_fingerprint(self, method: AbstractMethod, shape: Shape) -> str | None:
        if isinstance(method, HostMethod):
            return None

        def call(node: Any, key: Any, x: Any, y: Any) -> Any:
            outcome = adapted_method(node)(key, x, y)
            if isinstance(outcome, Outcome) and isinstance(outcome.residue, float):
                outcome = dataclasses.replace(outcome, residue=None)  # type: ignore[arg-type]  # release 0.1 had none
            return [leaf for leaf in jax.tree.leaves(outcome) if isinstance(leaf, jax.Array | numbers.Real)]

        data = (jax.ShapeDtypeStruct((rows, shape.d), np.float32) for rows in shape[:2])
        return self._traced(as_given(method), ("method", shape), call, *data)

    def _traced(self, node: Any, role: Hashable, call: Callable[..., Any], *data: Any) -> str | None:
        """A digest of the program and of its inputs, or None if a host callback hides part of the program."""
        if not stacking.holds_user_code(node):
            return NO_USER_CODE
        leaves, structure = stacking.flatten(node)

        def program(leaves: list[Any], key: Any, *data: Any) -> Any:
            return call(stacking.unflatten(structure, leaves), as_key(key), *data)

        def trace() -> str | None:
            inputs = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in map(stacking.on_host, leaves)]
            with jax.disable_jit(False), tracing_for("cpu"):
                traced = jax.jit(program).trace(inputs, jax.ShapeDtypeStruct((2,), np.uint32), *data)
                return trace_digest(traced, traced.lower(lowering_platforms=("cpu",)))

        code = self._once((role, structure, tuple(map(np.shape, leaves))), trace)
        return code and digest([code, self.describe(leaves)])


def without_revisions(description: Any) -> Any:
    """What was asked for, whichever release computed it."""
    if isinstance(description, list):
        return [*map(without_revisions, description)]
    if not isinstance(description, dict) or "type" not in description:
        return description
    fields = {name: without_revisions(value) for name, value in description["fields"].items()}
    return {"type": description["type"], "fields": fields}


def difference(stored: Any, current: Any, ignored: set[str]) -> str | None:
    """How two descriptions differ outside the ignored fields, in words."""
    if stored == current:
        return None
    old_type, new_type = (d["type"] if isinstance(d, dict) and "type" in d else None for d in (stored, current))
    if old_type != new_type:
        return f"it was {old_type or 'your own code'}, and is now {new_type or 'your own code'}"
    if new_type is None:
        return "its values have changed"
    for name in sorted((stored["fields"].keys() | current["fields"].keys()) - ignored):
        old, new = (description["fields"].get(name, "not set") for description in (stored, current))
        if old != new and any(isinstance(value, dict) for value in (old, new)):
            return f"its {name} holds other data"
        if old != new:
            return f"its {name} was {old!r}, and is now {new!r}"
    return None
