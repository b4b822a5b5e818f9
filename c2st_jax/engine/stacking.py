"""Turns methods and problems that differ only in their numbers into one batch of leaves."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from c2st_jax.core import AbstractProblem, Task, field_values
from c2st_jax.core.fields import is_built_in
from c2st_jax.core.units import Invariance


class Opaque:
    """An object that is compiled in whole, and equal only to itself."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self.value is other.value


def holds_user_code(value: object) -> bool:
    """Whether tracing may read something that the fields do not show, such as a global variable."""
    if isinstance(value, tuple | list) and type(value) in (tuple, list):  # a named tuple may have methods
        return any(map(holds_user_code, value))
    if isinstance(value, Task | AbstractProblem) and is_built_in(value):
        return holds_user_code(list(field_values(value).values()))
    return not isinstance(value, str | int | float | np.generic | np.ndarray | jax.Array | None)


def invariance(task: Task) -> Invariance:
    """A subclass that is no pytree cannot have its fields converted, so it sees the data as given."""
    return None if isinstance(flatten(task)[1], Opaque) else task.invariance


def flatten(node: object) -> tuple[list[Any], Hashable]:
    """The leaves that `vmap` can sweep, and everything else."""
    leaves, structure = jax.tree.flatten(node)
    if leaves and leaves[0] is node:
        return [], Opaque(node)
    return leaves, structure


def unflatten(structure: Any, leaves: Sequence[Any]) -> Any:
    return structure.value if isinstance(structure, Opaque) else jax.tree.unflatten(structure, leaves)


def on_host(leaf: Any) -> np.ndarray:
    """A leaf in the dtype that JAX will give it."""
    leaf = np.asarray(leaf)
    return leaf.astype(np.float32 if leaf.dtype.kind == "f" else jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False)


def stack(tasks: Sequence[Task]) -> list[np.ndarray]:
    """The leaves of tasks of one structure, each with a leading axis over the tasks."""
    columns = zip(*(flatten(task)[0] for task in tasks), strict=True)
    # A leaf that may be converted to other units is real, even when it was given as whole numbers.
    return [on_host(column) if tasks[0].invariance is None else np.asarray(column, np.float32) for column in columns]
