"""Reverse-mode differentiation of NumPy code, for the few operations from which a witness's slopes are taken.

A `Tracked` array records how it was made, and `numpy_gradient` walks that record backward by the chain rule (Griewank
and Walther, 2008). Kinks get the derivatives that JAX gives them. Any other operation raises TypeError.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# A pullback takes the gradient in a result to the gradient in one of its operands.
Pullback = Callable[[np.ndarray], np.ndarray]

_births = itertools.count()


def _share_of_larger(g: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return g * (np.sign(a - b) + 1) / 2


# For each operand there is a function of the result's gradient g, the result, and the operands.
_RULES: dict[np.ufunc, Sequence[Callable[..., np.ndarray]]] = {
    np.add: (lambda g, _, a, b: g, lambda g, _, a, b: g),
    np.subtract: (lambda g, _, a, b: g, lambda g, _, a, b: -g),
    np.multiply: (lambda g, _, a, b: g * b, lambda g, _, a, b: g * a),
    np.divide: (lambda g, _, a, b: g / b, lambda g, result, a, b: -g * result / b),
    np.maximum: (lambda g, _, a, b: _share_of_larger(g, a, b), lambda g, _, a, b: _share_of_larger(g, b, a)),
    np.matmul: (lambda g, _, a, b: g @ b.mT, lambda g, _, a, b: a.mT @ g),
    np.negative: (lambda g, _, a: -g,),
    np.absolute: (lambda g, _, a: np.copysign(1, a + 0) * g,),
    np.square: (lambda g, _, a: 2 * a * g,),
    np.sqrt: (lambda g, result, a: g / (2 * result),),
    np.exp: (lambda g, result, a: g * result,),
    np.log: (lambda g, _, a: g / a,),
    np.log1p: (lambda g, _, a: g / (1 + a),),
}


class Tracked(NDArrayOperatorsMixin):
    """An array, with the `parents` that it was computed from and the pullback to each."""

    def __init__(self, value: np.ndarray, parents: Sequence[tuple["Tracked", Pullback]] = ()) -> None:
        self.value = value
        self.shape = value.shape
        self.parents = parents
        self.birth = next(_births)

    def __len__(self) -> int:
        return len(self.value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: np.ndarray, **options: object) -> "Tracked":
        if method != "__call__" or options or ufunc not in _RULES:
            return NotImplemented
        values = [getattr(operand, "value", operand) for operand in operands]
        result = ufunc(*values)

        def pullback(place: int, g: np.ndarray) -> np.ndarray:
            return _summed_to(np.shape(values[place]), _RULES[ufunc][place](g, result, *values))

        return _made_from(operands, result, pullback)

    def __array_function__(self, function: object, types: object, arguments: tuple, options: dict) -> "Tracked":
        if function is not np.concatenate:
            return NotImplemented
        (parts,), axis = arguments, options.get("axis", 0)
        ends = np.cumsum([part.shape[axis] for part in parts])
        result = np.concatenate([getattr(part, "value", part) for part in parts], axis)
        return _made_from(parts, result, lambda place, g: np.split(g, ends, axis)[place])

    def __pow__(self, exponent: int) -> "Tracked":  # type: ignore[override]
        return np.square(self) if exponent == 2 else NotImplemented

    def __getitem__(self, index: slice | tuple[slice | int | None, ...]) -> "Tracked":
        def pullback(g: np.ndarray) -> np.ndarray:
            spread = np.zeros_like(self.value)
            spread[index] = g
            return spread

        return Tracked(self.value[index], [(self, pullback)])

    def take(self, rows: np.ndarray, axis: int, mode: str) -> "Tracked":
        """Look up rows, none of which may be named twice."""
        assert axis == 0
        assert len(np.unique(rows)) == rows.size
        return self[rows]  # type: ignore[index]

    def reshape(self, *shape: int) -> "Tracked":
        return Tracked(self.value.reshape(shape), [(self, lambda g: g.reshape(self.shape))])

    def sum(self, axis: int | None = None) -> "Tracked":
        def pullback(g: np.ndarray) -> np.ndarray:
            return np.broadcast_to(g if axis is None else np.expand_dims(g, axis), self.shape)

        return Tracked(self.value.sum(axis), [(self, pullback)])


def _made_from(
    operands: Sequence[object], result: np.ndarray, pullback: Callable[[int, np.ndarray], np.ndarray]
) -> Tracked:
    numbered = enumerate(operands)
    return Tracked(result, [(a, functools.partial(pullback, i)) for i, a in numbered if isinstance(a, Tracked)])


def _summed_to(shape: tuple[int, ...], g: np.ndarray) -> np.ndarray:
    """Add up a gradient over the axes along which an operand of this shape was broadcast."""
    if g.shape == shape:
        return g
    g = g.sum(tuple(range(g.ndim - len(shape))))
    return g.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def numpy_gradient(function: Callable[[Tracked], Tracked], point: np.ndarray) -> np.ndarray:
    """Return the gradient at this point of a function that gives one number."""
    start = Tracked(point)
    end = function(start)
    pending = {end.birth: (end, np.ones_like(end.value))}
    # An array is younger than all that it was made from, so the youngest one's gradient is complete.
    while True:
        array, g = pending.pop(max(pending))
        if array is start:
            return g
        for parent, pullback in array.parents:
            earlier = pending.get(parent.birth)
            pending[parent.birth] = parent, pullback(g) if earlier is None else earlier[1] + pullback(g)
