"""Turns methods and problems that differ only in their numbers into one batch of leaves."""

import dataclasses
import pickle
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np


class _Opaque:
    """A user's object that is no pytree, compiled in whole.

    Two are equal while they hold the same state, so an object changed between calls is compiled again.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            state: Hashable = pickle.dumps(getattr(value, "__dict__", value))
        except (pickle.PicklingError, TypeError, AttributeError):
            state = object()  # unknown, so equal to nothing else
        self._identity = (type(value) if dataclasses.is_dataclass(value) else id(value), state)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Opaque) and self._identity == other._identity


def flatten(node: Any) -> tuple[list[Any], Hashable]:
    """The leaves that `vmap` can sweep, and everything else."""
    leaves, structure = jax.tree.flatten(node)
    if leaves and leaves[0] is node:
        return [], _Opaque(node)
    return leaves, structure


def unflatten(structure: Any, leaves: Sequence[Any]) -> Any:
    return structure.value if isinstance(structure, _Opaque) else jax.tree.unflatten(structure, leaves)


def on_host(leaf: Any) -> np.ndarray:
    """A leaf in the dtype that JAX will give it."""
    leaf = np.asarray(leaf)
    return leaf.astype(np.float32 if leaf.dtype.kind == "f" else jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False)


def stack(nodes: Sequence[Any]) -> list[np.ndarray]:
    """The leaves of nodes of one structure, each with a leading axis over the nodes."""
    return [on_host(column) for column in zip(*(flatten(node)[0] for node in nodes), strict=True)]
