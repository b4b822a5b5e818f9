"""NumPy's stand-ins for the parts of `jax.numpy`, `jax.lax`, `jax.nn` and `jax.scipy.special` that the tests use.

Each takes the arguments of JAX's function, as far as the tests give them, and returns what it would. Most of NumPy
serves as it is. The rest is here because NumPy would widen to 64 bits, raise where JAX gives NaN, or be slow on the
small arrays of a single test.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from c2st_jax.core.gradients import Tracked

T = TypeVar("T")
State = TypeVar("State")
Axes = int | tuple[int, ...] | None

_NARROWER: dict[np.dtype, type] = {np.dtype(np.float64): np.float32, np.dtype(np.int64): np.int32}
# From this size on, selecting by bits is quicker than `np.where`, whose branches are mispredicted.
_FEWEST_SELECTED_BY_BITS = 4096
# These are the coefficients of `erf_inv`, from the highest power down.
_CENTRAL = (
    2.81022636e-8,
    3.43273939e-7,
    -3.5233877e-6,
    -4.39150654e-6,
    2.1858087e-4,
    -1.25372503e-3,
    -4.17768164e-3,
    0.246640727,
    1.50140941,
)
_OUTER = (
    -2.00214257e-4,
    1.00950558e-4,
    1.34934322e-3,
    -3.67342844e-3,
    5.73950773e-3,
    -7.6224613e-3,
    9.43887047e-3,
    1.00167406,
    2.83297682,
)


def narrowed(value: ArrayLike) -> np.ndarray:
    """Return the value as an array of at most 32 bits, as JAX would hold it."""
    array = np.asarray(value)
    return array.astype(_NARROWER[array.dtype]) if array.dtype in _NARROWER else array


def _where(condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The form with one argument is left out, since its shape depends on the data, and a study could not compile it."""
    if isinstance(a, int | float) and isinstance(b, int | float):
        a, b = narrowed((a, b))
    if getattr(condition, "size", 1) < _FEWEST_SELECTED_BY_BITS:
        return np.where(condition, a, b)
    dtype = np.result_type(a, b)
    if condition.dtype != bool or dtype.kind == "c":
        return np.where(condition, a, b)
    bits = np.dtype(f"u{dtype.itemsize}")
    a_bits, b_bits = np.asarray(a, dtype).view(bits), np.asarray(b, dtype).view(bits)
    if not b_bits.ndim and not b_bits:
        return (a_bits * condition).view(dtype)
    return ((a_bits ^ b_bits) * condition ^ b_bits).view(dtype)


def _clip(values: np.ndarray, min: ArrayLike | None = None, max: ArrayLike | None = None) -> np.ndarray:
    values = values if min is None else np.maximum(values, min)
    return values if max is None else np.minimum(values, max)


def _pad(values: np.ndarray, pad_width: ArrayLike, mode: str = "constant", **options: ArrayLike) -> np.ndarray:
    constant_values = options.get("constant_values", 0)
    if mode != "constant" or np.ndim(constant_values):
        return np.pad(values, pad_width, mode, **options)  # type: ignore[call-overload]
    pairs = (np.zeros((values.ndim, 2), int) + pad_width).tolist()
    sides = list(zip(values.shape, pairs, strict=True))
    shape = [before + size + after for size, (before, after) in sides]
    if shape == list(values.shape):
        return values
    padded = np.full(shape, constant_values, values.dtype)
    padded[tuple(slice(before, before + size) for size, (before, _) in sides)] = values
    return padded


def _stack(arrays: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
    return np.array(arrays).swapaxes(0, axis) if axis in (0, 1) else np.stack(arrays, axis)


def _nanargmax(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    missing = np.isnan(values)
    return np.where(missing.all(axis), -1, np.where(missing, -np.inf, values).argmax(axis))


def _eigh(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not np.isfinite(matrix).all():
        return np.full_like(matrix[..., 0], np.nan), np.full_like(matrix, np.nan)
    return np.linalg.eigh(matrix)


NUMPY = SimpleNamespace(**vars(np))
vars(NUMPY).update(
    argsort=functools.partial(np.argsort, stable=True),
    clip=_clip,
    fft=np.fft,
    interp=lambda *arguments, **options: narrowed(np.interp(*arguments, **options)),
    linalg=SimpleNamespace(**vars(np.linalg) | {"eigh": _eigh}),
    nanargmax=_nanargmax,
    pad=_pad,
    stack=_stack,
    take_along_axis=lambda values, indices, axis=-1, mode=None: np.take_along_axis(values, indices, axis),
    where=_where,
)


def _each(tree: T) -> Iterable[T]:
    """Iterate over the first axis of all the arrays of a pytree."""
    if isinstance(tree, np.ndarray):
        return tree
    leaves, structure = jax.tree.flatten(tree)
    return (jax.tree.unflatten(structure, item) for item in zip(*leaves, strict=True))


def _stacked(trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


def _polynomial(coefficients: Sequence[float], x: np.ndarray) -> np.ndarray:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients, np.zeros_like(x))


def _start(index: int, size: int, length: int) -> int:
    """Move a slice back so that it fits, as XLA does."""
    return max(min(int(index), length - size), 0)


class Lax:
    """The loops are Python's, and whatever only guides the compiler does nothing."""

    @staticmethod
    def fori_loop(low: int, high: int, body: Callable[[int, T], T], state: T, unroll: int = 1) -> T:
        for i in range(low, high):
            state = body(i, state)
        return state

    @staticmethod
    def while_loop(goes_on: Callable[[T], bool], body: Callable[[T], T], state: T) -> T:
        while goes_on(state):
            state = body(state)
        return state

    @staticmethod
    def scan(step: Callable[[State, object], tuple[State, T]], state: State, items: object) -> tuple[State, T]:
        outputs = []
        for item in _each(items):
            state, output = step(state, item)
            outputs.append(output)
        return state, output if output is None else _stacked(outputs)

    @staticmethod
    def map(function: Callable[[object], T], items: object) -> T:
        return _stacked([function(item) for item in _each(items)])

    @staticmethod
    def switch(choice: int, branches: Sequence[Callable[[], T]]) -> T:
        return branches[_start(choice, 1, len(branches))]()

    @staticmethod
    def optimization_barrier(values: T) -> T:
        return values

    @staticmethod
    def stop_gradient(values: T) -> T:
        return values.value if isinstance(values, Tracked) else values  # type: ignore[return-value]

    @staticmethod
    def iota(dtype: DTypeLike, size: int) -> np.ndarray:
        return np.arange(size, dtype=dtype)

    @staticmethod
    def broadcasted_iota(dtype: DTypeLike, shape: tuple[int, ...], axis: int) -> np.ndarray:
        """The result broadcasts to the shape."""
        return np.arange(shape[axis], dtype=dtype).reshape(-1, *[1] * (len(shape) - 1 - axis))

    @staticmethod
    def dynamic_slice_in_dim(values: np.ndarray, start: int, size: int) -> np.ndarray:
        return values[_start(start, size, len(values)) :][:size]

    @staticmethod
    def dynamic_index_in_dim(
        values: np.ndarray, index: int, axis: int = 0, keepdims: bool = True, allow_negative_indices: bool = False
    ) -> np.ndarray:
        return values.take([index] if keepdims else index, axis, mode="clip")

    @staticmethod
    def sort(
        operands: np.ndarray | tuple[np.ndarray, ...], num_keys: int = 1, is_stable: bool = True
    ) -> np.ndarray | tuple[np.ndarray, ...]:
        if not isinstance(operands, tuple):
            return np.sort(operands)
        order = np.lexsort(operands[:num_keys][::-1])
        return tuple(np.take_along_axis(operand, order, -1) for operand in operands)

    @staticmethod
    def cummax(values: np.ndarray) -> np.ndarray:
        return np.maximum.accumulate(values)

    @staticmethod
    def cummin(values: np.ndarray, reverse: bool = False) -> np.ndarray:
        step = -1 if reverse else 1
        return np.minimum.accumulate(values[::step])[::step]

    @staticmethod
    def bitcast_convert_type(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        return values.view(dtype)

    @staticmethod
    def clz(count: np.integer) -> int:
        return 32 - int(count).bit_length()

    @staticmethod
    def rsqrt(values: np.ndarray) -> np.ndarray:
        return 1 / np.sqrt(values)

    @staticmethod
    def erf_inv(values: np.ndarray) -> np.ndarray:
        """Use the polynomials of Giles (2012), as XLA does. SciPy's function is slow to import."""
        w = -np.log1p(-values * values)
        return values * np.where(w < 5, _polynomial(_CENTRAL, w - 2.5), _polynomial(_OUTER, np.sqrt(w) - 3))

    # The tests divide only numbers that are not negative, for which flooring and truncating agree.
    div = staticmethod(operator.floordiv)
    rem = staticmethod(operator.mod)


class Activations:
    @staticmethod
    def relu(values: np.ndarray) -> np.ndarray:
        return np.maximum(values, 0)

    @staticmethod
    def sigmoid(values: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-values))

    @staticmethod
    def log_sigmoid(values: np.ndarray) -> np.ndarray:
        return -np.logaddexp(0, -values)

    @staticmethod
    def softmax(values: np.ndarray) -> np.ndarray:
        return np.exp(values - Special.logsumexp(values))


def _of_few(function: Callable[[float], float], values: ArrayLike) -> np.ndarray:
    """Apply a function of `math` to a few numbers, which spares a test the import of SciPy's."""
    return np.array([function(value) for value in np.ravel(values)], np.float32).reshape(np.shape(values))


class Special:
    erfc = staticmethod(functools.partial(_of_few, math.erfc))
    gammaln = staticmethod(functools.partial(_of_few, math.lgamma))

    @staticmethod
    def logsumexp(values: np.ndarray, axis: Axes = None, b: np.ndarray | None = None) -> np.ndarray:
        fixed = Lax.stop_gradient(values)
        top = (fixed if b is None else _where(b != 0, fixed, -np.inf)).max(axis, keepdims=True)  # type: ignore[arg-type]
        top = np.where(np.isfinite(top), top, 0)
        terms = np.exp(values - top) if b is None else b * np.exp(np.minimum(values - top, 0))
        return np.log(terms.sum(axis)) + top.squeeze(axis)
