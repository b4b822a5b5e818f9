"""Where the data of a chunk come from: a problem sampled on the device, or arrays from the host."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core import Shape, hook
from c2st_jax.core.units import Invariance, Units, to_float32
from c2st_jax.engine import stacking
from c2st_jax.engine.programs import Program, as_key


class Rows(NamedTuple):
    """The rows of a chunk: for each, a setting of its job and a trial number."""

    settings: np.ndarray
    trials: np.ndarray


class Draws(NamedTuple):
    """(chunk, n, d) and (chunk, m, d) in float32, and each row's units if the host converted them."""

    x: Any
    y: Any
    units: Sequence[Units] | None


class Source(Protocol):
    def compile(self, size: int, device: Any) -> None: ...

    def draw(self, rows: Rows, keys: np.ndarray, size: int, device: Any) -> Draws:
        """The data of these rows, padded to `size`."""
        ...


def padded(values: np.ndarray, size: int) -> np.ndarray:
    return values if len(values) == size else values[np.minimum(np.arange(size), len(values) - 1)]


def _as_matrices(pair: Sequence[Any], n: int, m: int) -> tuple[Any, Any]:
    x, y = (rows[:, None] if rows.ndim == 1 else rows for rows in pair)
    if x.ndim != 2 or (len(x), *y.shape) != (n, m, x.shape[1]):
        raise ValueError(f"A problem must draw ({n}, d) and ({m}, d) arrays; it drew {x.shape} and {y.shape}.")
    return x, y


def feature_count(problem: Any, n: int, m: int) -> int:
    """The d of a problem, found without compiling it."""
    if hook(problem, "sample_on_host"):
        return _as_matrices(problem.sample_on_host(np.random.default_rng(0), n, m), n, m)[0].shape[1]
    if not hasattr(problem, "sample"):
        raise TypeError(
            f"problem must have sample(key, n, m), like those in c2st_jax.problems; got {problem!r}. "
            "Wrap a function in JaxSampler or NumpySampler, and data in Resample."
        )
    key = jax.ShapeDtypeStruct((2,), np.uint32)
    return jax.eval_shape(lambda key: _as_matrices(problem.sample(as_key(key), n, m), n, m), key)[0].shape[1]


class Stock(NamedTuple):
    """A problem's arrays, cast once for all the jobs that draw from them, and their copy on each device."""

    arrays: dict[int, np.ndarray]
    units: Units | None
    placed: dict[Any, Any]


def _cast_on_host(x: Any, y: Any, invariance: Invariance, size: int) -> Draws:
    x, y, units = to_float32(np.asarray(x), np.asarray(y), invariance)
    return Draws(padded(x, size), padded(y, size), [Units(*row) for row in zip(*units, strict=True)])


class DeviceSource:
    """Problems of one structure. Their scalars vary by row; their arrays go to each device once."""

    def __init__(self, problems: Sequence[Any], shape: Shape, invariance: Invariance, stocks: dict[Any, Stock]) -> None:
        first, self._shape, self._invariance = problems[0], shape, invariance
        leaves, self._structure = stacking.flatten(first)
        name = invariance, *(stacking.Opaque(leaf) if np.ndim(leaf) else None for leaf in leaves)
        if name not in stocks:
            cast, units = first.in_float32(invariance) if hook(first, "in_float32") else (first, None)
            arrays = {i: stacking.on_host(leaf) for i, leaf in enumerate(stacking.flatten(cast)[0]) if np.ndim(leaf)}
            stocks[name] = Stock(arrays, units, {})
        self._stock = stocks[name]
        columns = enumerate(zip(*(stacking.flatten(problem)[0] for problem in problems), strict=True))
        self._scalars = {i: stacking.on_host(column) for i, column in columns if i not in self._stock.arrays}
        self._key = None if stacking.holds_user_code(first) else (self._structure, shape)
        self._programs: dict[Any, Program] = {}

    def _program(self, size: int, device: Any) -> Program:
        (n, m, *_), structure = self._shape, self._structure

        def sample(scalars: dict[int, Array], keys: Array, arrays: dict[int, Array]) -> Any:
            def one(row: tuple[dict[int, Array], Array]) -> Any:
                leaves = row[0] | arrays
                problem = stacking.unflatten(structure, [leaves[i] for i in range(len(leaves))])
                pair = _as_matrices(problem.sample(as_key(row[1]), n, m), n, m)
                return tuple(rows.astype(jnp.float32) if rows.dtype.itemsize < 4 else rows for rows in pair)

            # A loop gives the same bits at every chunk size, and on a CPU it is no slower.
            return lax.map(one, (scalars, keys)) if device.platform == "cpu" else jax.vmap(one)((scalars, keys))

        if (size, device) not in self._programs:
            arguments = (
                {i: jax.ShapeDtypeStruct((size,), column.dtype) for i, column in self._scalars.items()},
                jax.ShapeDtypeStruct((size, 2), np.uint32),
                {i: jax.ShapeDtypeStruct(array.shape, array.dtype) for i, array in self._stock.arrays.items()},
            )
            self._programs.setdefault((size, device), Program(sample, arguments, device, self._key))
        return self._programs[size, device]

    def compile(self, size: int, device: Any) -> None:
        self._program(size, device).compile()

    def draw(self, rows: Rows, keys: np.ndarray, size: int, device: Any) -> Draws:
        arrays, units, placed = self._stock
        if device not in placed:
            placed[device] = jax.device_put(arrays, device)
        scalars = {i: column[padded(rows.settings, size)] for i, column in self._scalars.items()}
        x, y = self._program(size, device)(scalars, padded(keys, size), placed[device])
        if x.dtype != np.float32 or y.dtype != np.float32:  # a plain cast could merge wide integers
            return _cast_on_host(np.asarray(x)[: len(keys)], np.asarray(y)[: len(keys)], self._invariance, size)
        return Draws(x, y, None if units is None else [units] * len(keys))


class HostSource:
    """`fetch(rows, keys)` gives (rows, n, d) and (rows, m, d) in any numeric dtype."""

    def __init__(self, fetch: Callable[[Rows, np.ndarray], Sequence[np.ndarray]], invariance: Invariance) -> None:
        self._fetch, self._invariance = fetch, invariance

    def compile(self, size: int, device: Any) -> None:
        """Nothing runs on the device."""

    def draw(self, rows: Rows, keys: np.ndarray, size: int, device: Any) -> Draws:
        x, y = self._fetch(rows, keys)
        return _cast_on_host(x, y, self._invariance, size)


def problem_source(problems: Sequence[Any], shape: Shape, invariance: Invariance, stocks: dict[Any, Stock]) -> Source:
    if not hook(problems[0], "sample_on_host"):
        return DeviceSource(problems, shape, invariance, stocks)

    def fetch(rows: Rows, keys: np.ndarray) -> list[np.ndarray]:
        pairs = [
            _as_matrices(problems[setting].sample_on_host(np.random.default_rng(key), *shape[:2]), *shape[:2])
            for setting, key in zip(rows.settings, keys, strict=True)
        ]
        return [np.stack(side) for side in zip(*pairs, strict=True)]

    return HostSource(fetch, invariance)


def pairs_source(xs: np.ndarray, ys: np.ndarray, invariance: Invariance) -> Source:
    """Trial i tests xs[i] against ys[i]."""

    def fetch(rows: Rows, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (xs, ys) if len(xs) == 1 else (xs[rows.trials], ys[rows.trials])

    return HostSource(fetch, invariance)
