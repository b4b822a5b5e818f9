"""A source gives a job the data of each chunk: it samples a problem on the device, or takes arrays from the host."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core.batch import Shape
from c2st_jax.core.fields import is_built_in
from c2st_jax.core.loops import pad_rows, scan_up_to
from c2st_jax.core.padded import Padded
from c2st_jax.core.primitives import as_key, at
from c2st_jax.core.problem import AbstractProblem, HeldRows, HostProblem
from c2st_jax.core.rescaling import Invariance, Rescaling, to_float32
from c2st_jax.engine import stacking
from c2st_jax.engine.chunks import to_capacity
from c2st_jax.engine.clock import using_xla
from c2st_jax.engine.devices import cpu_chunk_size
from c2st_jax.engine.patches import is_unpatched
from c2st_jax.engine.plans import Plan
from c2st_jax.engine.programs import Program

Shapes = Sequence[Shape]
# These are samples of one shape, in a list or on the first axis of an array.
Arrays = np.ndarray | Sequence[np.ndarray]
# A sampler gives the padded rows in float32, or else x and y in a dtype that the host must cast.
Sampled = Array | tuple[Array, ...]
# These are a chunk's (size, capacity, d) rows in float32, and each cell's units if the host converted them.
Draws = tuple[np.ndarray | Array, Rescaling | None]


class Cells(NamedTuple):
    """The cells of the (setting, trial) table that a chunk runs. A setting is given by its place in the job."""

    settings: np.ndarray
    trials: np.ndarray


def padded(values: np.ndarray, size: int) -> np.ndarray:
    return values if len(values) == size else values[np.minimum(np.arange(size), len(values) - 1)]


class CastArrays(NamedTuple):
    """A problem's arrays, cast once for all the jobs that draw from them, and their copy on each device."""

    arrays: dict[int, np.ndarray]
    units: Rescaling | None
    placed: dict[jax.Device, dict[int, Array]]


ArrayCache = dict[Hashable, CastArrays]


def _cast_on_host(x: np.ndarray, y: np.ndarray, invariance: Invariance, size: int, capacity: int) -> Draws:
    rows, units = to_float32(x, y, invariance)
    return padded(to_capacity(rows, capacity), size), units


@dataclasses.dataclass(frozen=True)
class _Sampler:
    """With the shapes of its arguments, this is all that a built-in problem's program depends on."""

    structure: stacking.Structure | stacking.Opaque
    capacity: int
    exact_counts: tuple[int, int] | None
    cpu: bool

    def __call__(
        self, scalars: dict[int, Array], keys: Array, counts: Array, arrays: dict[int, Array], wanted: Array
    ) -> Sampled:
        def sample(trial: tuple[dict[int, Array], Array, Array]) -> Sampled:
            trial_scalars, key, sizes = trial
            leaves = trial_scalars | arrays
            problem = stacking.unflatten(self.structure, [leaves[i] for i in range(len(leaves))])
            if self.exact_counts is None:
                return problem.deal(as_key(key), *sizes, self.capacity).astype(jnp.float32).reshape(self.capacity, -1)
            drawn = problem.as_tested(problem.sample(as_key(key), *self.exact_counts), *self.exact_counts)
            pair = tuple(rows.astype(jnp.float32) if rows.dtype.itemsize < 4 else rows for rows in drawn)
            if any(rows.dtype != jnp.float32 for rows in pair):  # A plain cast could merge wide integers.
                return pair
            return pad_rows(jnp.concatenate(pair), self.capacity)

        trials = scalars, keys, counts
        if not self.cpu:
            return jax.vmap(sample)(trials)
        # A loop gives the same bits at every chunk size, and on a CPU it is no slower.
        return scan_up_to(
            Padded(wanted, len(keys)), lambda _, i: (None, sample(jax.tree.map(lambda a: at(a, i), trials))), None
        )


class DeviceSource:
    """Samples problems of one structure. Their scalars and sizes vary by setting, and they share their arrays."""

    def __init__(
        self, problems: Sequence[AbstractProblem], shapes: Shapes, cpu: bool, invariance: Invariance, stocks: ArrayCache
    ) -> None:
        plan = Plan(shapes[0], cpu, is_unpatched())
        problems = [plan.padded(problem) for problem in problems]
        first = problems[0]
        self._invariance = invariance
        leaves, structure = stacking.flatten(first)
        name = type(first), invariance, *(stacking.Opaque(leaf) if np.ndim(leaf) else None for leaf in leaves)
        if name not in stocks:
            cast, units = first.in_float32(invariance)
            arrays = {i: stacking.on_host(leaf) for i, leaf in enumerate(stacking.flatten(cast)[0]) if np.ndim(leaf)}
            stocks[name] = CastArrays(arrays, units, {})
        self._cast = stocks[name]
        columns = enumerate(zip(*(stacking.flatten(problem)[0] for problem in problems), strict=True))
        self._scalars = {i: stacking.on_host(column) for i, column in columns if i not in self._cast.arrays}
        self._counts = np.array([(shape.n, shape.m) for shape in shapes], np.int32)
        exact_counts = (shapes[0].n, shapes[0].m) if first.exact_sizes else None
        self._sampler = _Sampler(structure, shapes[0].capacity(cpu), exact_counts, cpu)
        self._key = None if stacking.holds_user_code(first) else self._sampler
        self._programs: dict[Hashable, Program] = {}
        # Methods that pad their features have smaller chunks, which the sampler of a plain chunk serves too.
        self._least_size = cpu_chunk_size(self._sampler.capacity * shapes[0].d) if cpu else 1

    def _program(self, size: int, device: jax.Device) -> Program:
        size = max(size, self._least_size)
        if (size, device) not in self._programs:
            arguments = (
                {i: jax.ShapeDtypeStruct((size,), column.dtype) for i, column in self._scalars.items()},
                jax.ShapeDtypeStruct((size, 2), np.uint32),
                jax.ShapeDtypeStruct((size, 2), np.int32),
                self._cast.arrays,
                jax.ShapeDtypeStruct((), np.int32),
            )
            program = Program(self._sampler, arguments, device, self._key, capacity=self._sampler.capacity)
            self._programs.setdefault((size, device), program)
        return self._programs[size, device]

    def compile(self, size: int, device: jax.Device) -> None:
        self._program(size, device).compile()

    def _sample(self, cells: Cells, keys: np.ndarray, size: int, device: jax.Device) -> Sampled:
        placed = self._cast.placed
        if device not in placed:
            placed[device] = jax.device_put(self._cast.arrays, device)
        room = max(size, self._least_size)
        settings = padded(cells.settings, room)
        scalars = {i: column[settings] for i, column in self._scalars.items()}
        drawn = self._program(size, device)(
            scalars, padded(keys, room), self._counts[settings], placed[device], np.int32(size)
        )
        if room == size:
            return drawn
        with using_xla():
            return jax.tree.map(lambda rows: np.asarray(rows)[:size], drawn)

    def pairs(self, cells: Cells, keys: np.ndarray, size: int, device: jax.Device) -> Sequence[np.ndarray]:
        """Return the data of `draw` as (cells, n, d) and (cells, m, d) arrays, with no padding and no cast."""
        drawn = self._sample(cells, keys, size, device)
        n, m = self._counts[0]
        sides = drawn if isinstance(drawn, tuple) else np.split(np.asarray(drawn)[:, : n + m], [n], axis=1)
        return [np.asarray(rows)[: len(keys)] for rows in sides]

    def draw(self, cells: Cells, keys: np.ndarray, size: int, device: jax.Device) -> Draws:
        drawn = self._sample(cells, keys, size, device)
        if isinstance(drawn, tuple):
            x, y = (np.asarray(rows)[: len(keys)] for rows in drawn)
            return _cast_on_host(x, y, self._invariance, size, self._sampler.capacity)
        return drawn, jax.tree.map(lambda row: np.broadcast_to(row, (len(keys), len(row))), self._cast.units)


class HostSource(NamedTuple):
    """Takes its data from `fetch(cells, keys)`, as (cells, n, d) and (cells, m, d) arrays of any numeric dtype."""

    fetch: Callable[[Cells, np.ndarray], Sequence[np.ndarray]]
    capacity: int
    invariance: Invariance

    def compile(self, size: int, device: jax.Device) -> None:
        """Nothing runs on the device."""

    def draw(self, cells: Cells, keys: np.ndarray, size: int, device: jax.Device) -> Draws:
        x, y = self.fetch(cells, keys)
        return _cast_on_host(x, y, self.invariance, size, self.capacity)

    def pairs(self, cells: Cells, keys: np.ndarray, size: int, device: jax.Device) -> Sequence[np.ndarray]:
        return self.fetch(cells, keys)


Source = DeviceSource | HostSource


class _NumberedSource(DeviceSource):
    """Draws the numbers of the rows that a problem holds, so that `pairs` gives them with all their digits."""

    def __init__(self, problem: HeldRows, shapes: Shapes, cpu: bool, stocks: ArrayCache) -> None:
        leaves, structure = stacking.flatten(problem)
        name = "numbered", *map(stacking.Opaque, leaves)
        if name not in stocks:
            numbered, rows = problem.numbered()
            stocks[name] = CastArrays(dict(enumerate([rows, *stacking.flatten(numbered)[0]])), None, {})
        self._rows, *numbers = stocks[name].arrays.values()
        super().__init__([stacking.unflatten(structure, numbers)], shapes, cpu, None, stocks)

    def pairs(self, cells: Cells, keys: np.ndarray, size: int, device: jax.Device) -> Sequence[np.ndarray]:
        return [self._rows[parts.astype(np.int64).sum(-1)] for parts in super().pairs(cells, keys, size, device)]


def problem_source(
    problems: Sequence[AbstractProblem], shapes: Shapes, cpu: bool, invariance: Invariance, stocks: ArrayCache
) -> Source:
    on_host = [problem for problem in problems if isinstance(problem, HostProblem)]
    if not on_host:
        return DeviceSource(problems, shapes, cpu, invariance, stocks)
    n, m = shapes[0].n, shapes[0].m

    def fetch(cells: Cells, keys: np.ndarray) -> list[np.ndarray]:
        pairs = []
        for setting, key in zip(cells.settings, keys, strict=True):
            problem = on_host[setting]
            pairs.append(problem.as_tested(problem.sample_on_host(np.random.default_rng(key), n, m), n, m))
        return [np.stack(side) for side in zip(*pairs, strict=True)]

    return HostSource(fetch, shapes[0].capacity(cpu), invariance)


def exact_source(problems: Sequence[AbstractProblem], shapes: Shapes, cpu: bool, stocks: ArrayCache) -> Source:
    """Return the source for a method in plain Python, which is not held to float32."""
    if len(problems) == 1 and isinstance(problems[0], HeldRows) and is_built_in(problems[0]):
        return _NumberedSource(problems[0], shapes, cpu, stocks)
    return problem_source(problems, shapes, cpu, None, stocks)


def array_source(xs: Arrays, ys: Arrays, capacity: int, invariance: Invariance) -> Source:
    """Return the source in which trial i has xs[i] and ys[i]."""

    def taken(samples: Arrays, trials: np.ndarray) -> np.ndarray:
        if len(trials) == 1:  # A view copies nothing.
            return samples[trials[0]][None]
        return samples[trials] if isinstance(samples, np.ndarray) else np.stack([samples[i] for i in trials])

    return HostSource(lambda cells, keys: (taken(xs, cells.trials), taken(ys, cells.trials)), capacity, invariance)
