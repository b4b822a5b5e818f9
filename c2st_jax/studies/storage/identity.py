"""Says what each setting of a study is, in terms that hold across processes and releases.

A problem or a method is known by its description, which lists its fields. No field shows a user's code or a patched
built-in, so those also get a fingerprint of the program that JAX traces, and a digest of their Python for when no
trace can be compared.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import json
import numbers
import secrets
import sysconfig
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar, cast

import jax
import numpy as np
import pandas as pd

from c2st_jax.core.batch import Shape
from c2st_jax.core.designs import INDEPENDENT
from c2st_jax.core.fields import field_values, inner_values
from c2st_jax.core.method import AbstractMethod, HostMethod, Task
from c2st_jax.core.platform import tracing_for
from c2st_jax.core.primitives import as_key
from c2st_jax.core.problem import AbstractProblem, HostProblem
from c2st_jax.core.protocols import RestoresStatistics
from c2st_jax.core.rescaling import Rescaling
from c2st_jax.engine import stacking
from c2st_jax.engine.adapters import as_given
from c2st_jax.engine.chunks import chunk_function
from c2st_jax.engine.devices import without_mesh
from c2st_jax.engine.jobs import in_units
from c2st_jax.engine.patches import is_unpatched
from c2st_jax.engine.programs import Constants, trace_digest
from c2st_jax.engine.python_code import Known, Reading
from c2st_jax.engine.reports import KeepableOutcomes
from c2st_jax.inference.choice import method_of
from c2st_jax.studies.grid import Setting, keys_told_by_type
from c2st_jax.studies.storage.encoding import Json, encode, is_numeric_array

T = TypeVar("T")
Role = Literal["problem", "method"]

NO_USER_CODE = ""
_PROBE_DRAWS = 8


class PartIdentity(NamedTuple):
    """The problem or the method of a setting. The only problem of a study has no `label`.

    `fingerprint` digests what its code computes. It is `NO_USER_CODE` for a built-in, and None for code that JAX cannot
    trace whole. One that is `probed` is of a few draws only, which can miss an edit that `source` shows.
    """

    role: Role
    label: str | None
    description: Json  # This has its class, revision and fields.
    swept: list[str]  # These are the fields that the sweep sets.
    fingerprint: str | None = NO_USER_CODE
    source: Mapping[str, str] = {}  # This is the digest of the user's Python, under the version of Python that read it.
    probed: bool = False


class Identity(NamedTuple):
    """One setting. `id` is the name under which its trials are stored."""

    id: str
    n: int
    m: int
    problem: PartIdentity
    method: PartIdentity
    sweeps_code: bool  # Only fingerprints tell the sweep's values apart.
    twin: int | None = None  # If those values have none either, this numbers the settings that look alike, in order.

    @property
    def parts(self) -> tuple[PartIdentity, PartIdentity]:
        return self.problem, self.method


class Identifier:
    """Identifies the settings of one study, reading each array and tracing each piece of code once."""

    def __init__(self) -> None:
        self.defaults: dict[str, dict[str, Json]] = {}  # These are the default fields of each class that it meets.
        self._cache: dict[Hashable, object] = {}
        self._arrays_read: Known = {}
        self._is_patched = not is_unpatched()

    def identify(self, settings: Sequence[Setting], seed: int, problem_keys: Collection[str]) -> list[Identity]:
        """`problem_keys` are the keys of the sweep that set the problem."""
        # A description does not tell 1 from 1.0 in a user's own class, but its fingerprint does, as for swept code.
        told_by_type = keys_told_by_type(settings)
        lookalikes: Counter[str] = Counter()
        identities = []
        for setting in settings:
            n, m = setting.sizes["n"], setting.sizes["m"]
            fields = {key: key.rpartition(".")[2] for key in setting.swept}
            problem = self._problem(setting, [field for key, field in fields.items() if key in problem_keys])
            method = self._method(setting, [field for key, field in fields.items() if key not in problem_keys])
            sweeps_code = stacking.holds_user_code(list(setting.swept.values()))
            sweeps_code |= not told_by_type.isdisjoint(setting.swept)
            contents = [(part.description, part.fingerprint, part.source, part.probed) for part in (problem, method)]
            name, twin = digest([seed, n, m, contents]), None
            if problem.fingerprint is None or method.fingerprint is None:
                name = secrets.token_hex(16)  # such code equals no other until its trials have been seen to repeat
                if sweeps_code:
                    look = digest([n, m, problem.label, method.label, problem.description, method.description])
                    twin = lookalikes[look]
                    lookalikes[look] += 1
            identities.append(Identity(name, n, m, problem, method, sweeps_code, twin))
        return identities

    def _problem(self, setting: Setting, swept: list[str]) -> PartIdentity:
        problem, n, m = setting.problem, setting.sizes["n"], setting.sizes["m"]
        part = PartIdentity("problem", setting.problem_label, self._describe(problem), swept)
        if not self._needs_fingerprint(problem):
            return part
        fingerprint = self._probed(problem, n, m) if isinstance(problem, HostProblem) else self._sampled(problem, n, m)
        design = design_text(setting.shape)
        if fingerprint is not None and design is not None:
            fingerprint = digest([fingerprint, design])
        probed = isinstance(problem, HostProblem)
        return part._replace(fingerprint=fingerprint, source=self._source(problem), probed=probed)

    def _method(self, setting: Setting, swept: list[str]) -> PartIdentity:
        method = setting.method
        inner = inner_values(method_of(method))  # A description has these within the module.
        swept = ["module" if field in inner else field for field in swept]
        part = PartIdentity("method", setting.label, self._describe(method), swept)
        if not isinstance(method, HostMethod) and not self._needs_fingerprint(method):
            return part
        fingerprint = None if isinstance(method, HostMethod) else self._tested(method, setting.shape)
        return part._replace(fingerprint=fingerprint, source=self._source(method))

    def _once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = compute()
        return cast(T, self._cache[key])

    def _describe(self, value: object) -> Json:
        value = as_given(value)
        if is_numeric_array(value) and value.ndim == 0:
            value = value.item()
        if isinstance(value, str | numbers.Real | np.bool_ | None):
            return encode(value)
        if is_numeric_array(value):
            return self._once(stacking.Opaque(value), lambda: {"sha256": _array_digest(value)})
        if isinstance(value, tuple | list):
            return [self._describe(item) for item in value]
        if isinstance(value, dict) and all(isinstance(name, str) for name in value):
            return {"dict": {name: self._describe(item) for name, item in value.items()}}
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            return {"code": True}
        name, values = type(value).__name__, field_values(value)
        if name not in self.defaults:
            self.defaults[name] = {}  # a default may be an object of this very class
            for field in dataclasses.fields(value):
                if field.default is not dataclasses.MISSING and field.name in values:
                    self.defaults[name][field.name] = self._describe_field(value, field.name, field.default)
        fields = {field: self._describe_field(value, field, item) for field, item in values.items()}
        revision = value.revision if isinstance(value, Task | AbstractProblem) else 0
        return {"type": name, "revision": revision, "fields": fields}

    def _describe_field(self, node: object, name: str, value: object) -> Json:
        """3 and 3.0 are one value to a built-in. A user's code may treat them differently."""
        described = self._describe(value)
        is_ours = isinstance(node, Task | AbstractProblem) and hasattr(node, name)
        return int(described) if is_ours and isinstance(described, float) and described.is_integer() else described

    def _needs_fingerprint(self, node: object) -> bool:
        return self._is_patched or stacking.holds_user_code(as_given(node))

    def _source(self, node: object) -> dict[str, str]:
        return {sysconfig.get_python_version(): Reading(as_given(node), self._arrays_read).digest}

    def _probed(self, problem: HostProblem, n: int, m: int) -> str:
        """Digest a few draws of a NumPy sampler, and the data that it reads."""

        def probe() -> str:
            draws = (problem.sample_on_host(np.random.default_rng(seed), n, m) for seed in range(_PROBE_DRAWS))
            return digest([[_array_digest(rows) for draw in draws for rows in draw], self._data_read_by(problem)])

        return self._once((type(problem), n, m, *map(stacking.Opaque, field_values(problem).values())), probe)

    def _data_read_by(self, problem: HostProblem) -> list[Json]:
        """Digest the arrays and tables that a sampler names, since a few draws would miss a change to one row."""
        values = list(field_values(problem).values())
        function = getattr(problem, "function", None)
        if inspect.isfunction(function):
            with contextlib.suppress(ValueError):  # a variable may not be set yet
                named = inspect.getclosurevars(function)
                values += [value for _, value in sorted({**named.globals, **named.nonlocals}.items())]
        tables = [pd.DataFrame(value) for value in values if isinstance(value, pd.DataFrame | pd.Series)]
        digests = [_array_digest(table.select_dtypes("number").to_numpy(float, na_value=np.nan)) for table in tables]
        return digests + [self._describe(value) for value in values if is_numeric_array(value)]

    def _sampled(self, problem: AbstractProblem, n: int, m: int) -> str | None:
        """Digest the program that draws a JAX problem, and its leaves."""
        leaves, structure = stacking.flatten(as_given(problem))

        def sample(leaves: list[jax.Array], key: jax.Array) -> tuple[jax.Array, jax.Array]:
            return stacking.unflatten(structure, leaves).sample(as_key(key), n, m)

        kinds = stacking.leaf_kinds(leaves)
        arguments = [jax.ShapeDtypeStruct(*kind) for kind in kinds], jax.ShapeDtypeStruct((2,), np.uint32)
        program = self._once(("problem", n, m, structure, kinds), lambda: _program_digest(sample, arguments))
        return None if program is None else digest([program, self._describe(leaves)])

    def _tested(self, method: AbstractMethod, shape: Shape) -> str | None:
        """Digest the program that a trial of this design runs, the method's leaves, and its change of units."""
        function, arguments = chunk_function(method, shape, KeepableOutcomes())
        shapes, structure = jax.tree.flatten(arguments)
        program = self._once((function, structure, *shapes), lambda: _program_digest(function, arguments))
        if program is None:
            return None
        return digest([program, self._describe(stacking.flatten(method)[0]), self._change_of_units(method, shape.d)])

    def _change_of_units(self, method: AbstractMethod, d: int) -> list[Json]:
        """No trace shows how a method changes units, so its fields and a statistic are put in some arbitrary ones."""
        invariance = stacking.invariance(method)
        if invariance is None:
            return []
        converted = in_units(method, Rescaling(np.full(d, 3.0), np.full(d, 8.0)))
        statistic = np.array([0.7])
        if isinstance(method, RestoresStatistics):
            statistic = method.restore_statistics(statistic, Rescaling(np.full((1, d), 3.0), np.full((1, d), 8.0)))
        return [invariance, self._describe([*stacking.flatten(converted)[0], statistic])]


def design_text(shape: Shape) -> str | None:
    """Spell the design for a problem's fingerprint, or return None for independent samples.

    Checkpoints hold digests of this text, so it must not change. The counts are each sample's rows in each stratum.
    """
    if shape.design == INDEPENDENT:
        return None
    counts = tuple(tuple(sample) for sample in shape.design.table(shape.n).tolist())
    groups = f" in groups of {shape.group}" if shape.group > 1 else ""
    return f"Scheme(kind={shape.design.kind!r}, counts={counts}){groups}"


def digest(value: Json) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _array_digest(values: object) -> str:
    array = np.asarray(values)
    sha = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    sha.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data)
    return sha.hexdigest()[:32]


def _program_digest(function: Callable[..., object], arguments: tuple[object, ...]) -> str | None:
    """Digest the trace of a function, or return None if a part of it is hidden, as behind a host callback."""

    # JAX would reuse an earlier trace of an equal function, though the values that it reads may have changed since.
    def program(*arguments: object) -> object:
        return function(*arguments)

    with jax.disable_jit(False), without_mesh(), tracing_for("cpu"):
        traced = jax.jit(program).trace(*arguments)
        return trace_digest(Constants(traced), traced.lower(lowering_platforms=("cpu",)))
