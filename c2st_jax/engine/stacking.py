"""Turns methods and problems that differ only in their numbers into one batch of leaves."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from c2st_jax.core import Builtin, field_values, hook


class Opaque:
    """An object that is compiled in whole, and equal only to itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self.value is other.value


def holds_user_code(value: Any) -> bool:
    """Whether tracing may read something that the fields do not show, such as a global variable."""
    if type(value) in (tuple, list):  # a named tuple may have methods
        return any(map(holds_user_code, value))
    if isinstance(value, Builtin) and type(value).__module__.startswith("c2st_jax."):
        return holds_user_code(list(field_values(value).values()))
    return not isinstance(value, str | int | float | np.generic | np.ndarray | jax.Array | None)


def invariance(method: Any) -> Any:
    """A subclass that is no pytree cannot have its fields converted, so it sees the data as given."""
    return None if isinstance(flatten(method)[1], Opaque) else hook(method, "invariance")


def flatten(node: Any) -> tuple[list[Any], Hashable]:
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


def stack(nodes: Sequence[Any]) -> list[np.ndarray]:
    """The leaves of nodes of one structure, each with a leading axis over the nodes."""
    columns = zip(*(flatten(node)[0] for node in nodes), strict=True)
    # A built-in's leaves are real numbers, even when they were given as whole ones.
    return [np.asarray(column, np.float32) if isinstance(nodes[0], Builtin) else on_host(column) for column in columns]
