"""Turns methods and problems that differ only in their numbers into one batch of leaves.

`flatten` splits each into its leaves and a structure. Those of equal structure share a program, and `stack` gives their
leaves the leading axis that `vmap` sweeps.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from numpy.typing import ArrayLike

from c2st_jax.core.fields import field_values, is_built_in
from c2st_jax.core.method import Stage, Task
from c2st_jax.core.padded import Padded, Share, Whole
from c2st_jax.core.problem import AbstractProblem
from c2st_jax.core.rescaling import Invariance


class Opaque:
    """An object that is compiled in whole, and equal only to itself."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self.value is other.value


class Structure(NamedTuple):
    """What is compiled in. JAX compares static values with ==, so `types` tells 1, 1.0 and True apart."""

    tree: PyTreeDef
    types: Hashable


def flatten(node: object) -> tuple[list[Any], Structure | Opaque]:
    """Return the leaves that `vmap` can sweep, and everything else. An object that is no pytree has no leaves."""
    leaves, tree = jax.tree.flatten(node)
    if leaves and leaves[0] is node:
        return [], Opaque(node)
    return leaves, Structure(tree, _static_types(tree))


def unflatten(structure: Structure | Opaque, leaves: Sequence[object]) -> Any:
    return structure.value if isinstance(structure, Opaque) else jax.tree.unflatten(structure.tree, leaves)


def stack(tasks: Sequence[Task | Stage]) -> list[np.ndarray]:
    """Return the leaves of tasks of one structure, each with a leading axis over the tasks, except for a `Whole`."""
    # A leaf that may be rescaled with the data is real, even when it was given as whole numbers.
    is_real = isinstance(tasks[0], Stage) or tasks[0].invariance is not None

    def stacked(column: tuple[ArrayLike, ...]) -> np.ndarray:
        if isinstance(column[0], Whole):
            return np.array(column[0], np.int32)
        return np.asarray(column, np.float32) if is_real else on_host(column)  # type: ignore[arg-type]

    return [stacked(column) for column in zip(*(flatten(task)[0] for task in tasks), strict=True)]


def leaf_kinds(leaves: Sequence[ArrayLike]) -> tuple[tuple[tuple[int, ...], np.dtype], ...]:
    """Return the shapes and dtypes that JAX will give some leaves. Only leaves of one kind can be stacked."""
    return tuple((np.shape(leaf), _dtype_on_device(leaf)) for leaf in leaves)


def on_host(leaf: ArrayLike) -> np.ndarray:
    """Return a leaf as a NumPy array, in the dtype that JAX will give it."""
    array = np.asarray(leaf)
    return array.astype(_dtype_on_device(array), copy=False)


def invariance(task: Task) -> Invariance:
    """A subclass that is no pytree cannot have its fields rescaled, so it sees the data as given."""
    return None if isinstance(flatten(task)[1], Opaque) else task.invariance


def holds_user_code(value: object) -> bool:
    """Return whether tracing may read something that the fields do not show, such as a global variable."""
    if type(value) is tuple or type(value) is list:  # A subclass, such as a named tuple, may have methods.
        return any(map(holds_user_code, value))
    if isinstance(value, Task | Stage | AbstractProblem) and is_built_in(value):
        return any(map(holds_user_code, field_values(value).values()))
    return not isinstance(value, str | int | float | np.generic | np.ndarray | jax.Array | Padded | Share | None)


def _dtype_on_device(leaf: ArrayLike) -> np.dtype:
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
    return np.dtype(np.float32) if dtype.kind == "f" else jax.dtypes.canonicalize_dtype(dtype)


def _static_types(tree: PyTreeDef) -> Hashable:
    node = tree.node_data()
    if node is None:
        return None
    _, static_values = node
    return _types_of(static_values), *map(_static_types, tree.children())


def _types_of(value: object) -> object:
    """Return what tells a static value from the others that are equal to it."""
    if type(value) in (str, int, bool):  # These come first for speed, since a sweep asks this of every setting.
        return type(value)
    if isinstance(value, tuple | list):
        return tuple(map(_types_of, value))
    if isinstance(value, float | np.generic | np.ndarray):  # 0.0 is also equal to -0.0, and an array can be refilled.
        return type(value), np.asarray(value).dtype.str, np.asarray(value).tobytes()
    if isinstance(value, Set):
        return frozenset((item, _types_of(item)) for item in value)
    if isinstance(value, Mapping):
        return _types_of(list(value.items()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _types_of([getattr(value, field.name, None) for field in dataclasses.fields(value) if field.compare])
    return type(value)
