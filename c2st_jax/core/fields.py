"""Frozen dataclasses as pytrees, and the rules for the values of their fields.

Every method and problem is such a class. Its `static` fields are compiled in, and its `traced` fields are the leaves
that a sweep varies. A field may have a `Rule`, and the same rules check the arguments of functions. The rest of this
module reads and sets fields by name, and tells the package's own classes from a user's subclasses.
"""

import dataclasses
import difflib
import inspect
import math
import numbers
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import jax
import numpy as np
from jax import Array

from c2st_jax.core.padded import is_data

T = TypeVar("T")
_MARK = "_made_by_pytree"


class Rule(NamedTuple):
    """The values that a field accepts, and the words that say so."""

    accepts: Callable[[Any], bool]
    wording: str

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(lambda v: self.accepts(v) or other.accepts(v), f"{self.wording} or {other.wording}")

    def check(self, name: str, value: object) -> None:
        if not self.accepts(value):
            raise ValueError(f"{name} must be {self.wording}; got {value!r}.")


def _number(accepts: Callable[[float], bool], wording: str) -> Rule:
    """Return a rule for finite real numbers that also meet a condition. True and False are not numbers here."""

    def is_valid(value: Any) -> bool:
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value.item()
        is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        return is_real and -math.inf < value < math.inf and accepts(value)

    return Rule(is_valid, wording)


FINITE = _number(lambda v: True, "a finite number")
POSITIVE = _number(lambda v: v > 0, "a positive number")
NON_NEGATIVE = _number(lambda v: v >= 0, "a number >= 0")
FRACTION = _number(lambda v: 0 < v < 1, "a number between 0 and 1, both excluded")
# A level is divided by the number of tests, and its reciprocal must stay a finite number.
LEVEL = _number(lambda v: 1e-290 <= v < 1, "a number between 0 and 1, both excluded (the least allowed is 1e-290)")
BOOLEAN = Rule(lambda v: isinstance(v, bool | np.bool_), "True or False")
CALLABLE = Rule(callable, "a function")
NONE = Rule(lambda v: v is None, "None")
PARAMS = NONE | Rule(lambda v: isinstance(v, dict), "a dict of the function's keyword arguments")


def at_least(minimum: int, limit: int | None = None) -> Rule:
    """Return the rule of a field that is a whole number from `minimum` up to any `limit`."""
    wording = f"an integer >= {minimum}" + (f" (the limit is {limit:,})" if limit else "")
    return _number(lambda v: isinstance(v, numbers.Integral) and minimum <= int(v) <= (limit or math.inf), wording)


def between(low: float, high: float) -> Rule:
    return _number(lambda v: low <= v <= high, f"a number from {low} to {high}")


def one_of(*words: str) -> Rule:
    """Return the rule of a field that is one of these words."""
    listed = ", ".join(map(repr, words))
    return Rule(lambda v: isinstance(v, str) and v in words, f"one of {listed}" if len(words) > 1 else listed)


def static(*, default: Any = dataclasses.MISSING, rule: Rule | None = None, kw_only: bool = False) -> Any:
    """Declare a field of a `pytree` class that is compiled in: a size, a step count or a choice.

    Each of its values needs a compilation of its own.

    Args:
        default: the value when none is given.
        rule: the values that it accepts. They are checked before anything compiles.
        kw_only: whether it must be given by name.

    Returns:
        A dataclass field.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> @cj.pytree
        ... class Settings:
        ...     steps: int = cj.static(default=100)
        >>> jax.tree.leaves(Settings())
        []
    """
    by_name: Any = True if kw_only else dataclasses.MISSING  # False would overrule the class's own KW_ONLY.
    return dataclasses.field(default=default, kw_only=by_name, metadata={"static": True, "rule": rule})


def traced(*, default: Any = dataclasses.MISSING, rule: Rule | None = None) -> Any:
    """Declare a numeric field of a `pytree` class. A sweep over its values shares one compilation.

    A word in its place, such as "median", is compiled in.

    Args:
        default: the value when none is given.
        rule: the values that it accepts. They are checked before anything compiles.

    Returns:
        A dataclass field.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> @cj.pytree
        ... class Settings:
        ...     bandwidth: float | str = cj.traced(default=1.0)
        >>> jax.tree.leaves(Settings()), jax.tree.leaves(Settings("median"))
        ([1.0], [])
    """
    return dataclasses.field(default=default, metadata={"static": False, "rule": rule})


@dataclass_transform(frozen_default=True, field_specifiers=(static, traced))
def pytree(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass that JAX can pass through `jit` and `vmap`.

    Args:
        cls: a class whose fields are declared with `static` and `traced`.

    Returns:
        The same class. Its `traced` fields are its pytree leaves.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> @cj.pytree
        ... class Settings:
        ...     rate: float = cj.traced(default=0.1)
        ...     steps: int = cj.static(default=100)
        >>> jax.tree.map(lambda leaf: 2 * leaf, Settings())
        Settings(rate=0.2, steps=100)
    """
    cls = dataclasses.dataclass(frozen=True)(cls)
    setattr(cls, _MARK, object())  # The value is unique, since cloudpickle leaves out one that a base class shares.
    return register_fields(cls)


def made_by_pytree(cls: type) -> bool:
    return _MARK in vars(cls)


def register_fields(cls: type[T]) -> type[T]:
    """Tell JAX of a class that `pytree` made, as must be done again for a copy in another process."""
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]

    def flatten(node: T) -> tuple[list[object], tuple[object, ...]]:
        leaves = {}
        compiled_in = []
        for field in fields:
            value = getattr(node, field.name)
            if is_data(value):
                leaves[field.name] = value
            elif field.metadata.get("static") or isinstance(value, str):
                compiled_in.append((field.name, tuple(value) if isinstance(value, list) else value))
            else:
                leaves[field.name] = _as_leaf(value)
        return list(leaves.values()), (tuple(leaves), tuple(compiled_in))

    def unflatten(structure: tuple[Any, ...], leaves: Iterable[object]) -> T:
        names, compiled_in = structure
        values = dict(zip(names, leaves, strict=True))
        for name, value in values.items():
            if isinstance(value, dict):
                values[name] = {k: v.value if isinstance(v, _Fixed) else v for k, v in value.items()}
        return cls(**values, **dict(compiled_in))

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Fixed:
    """An integer or a word among a function's parameters. It may set a shape, so it is compiled in."""

    value: int | str


def _as_leaf(value: object) -> object:
    """Return a traced field's value as JAX should see it. 3 becomes 3.0, so that it shares a compilation with 3.5."""
    if isinstance(value, dict):
        return {name: _as_parameter(item) for name, item in value.items()}
    if isinstance(value, int | np.integer):
        return float(value)
    return np.asarray(value) if isinstance(value, list | tuple) else value


def _as_parameter(value: object) -> object:
    if isinstance(value, np.integer | np.bool_):
        value = value.item()
    return _Fixed(value) if isinstance(value, int | str) else value


def function_name(function: object) -> str:
    """Return a name to show. A lambda's is "lambda", and a `functools.partial` has that of its function."""
    named = getattr(function, "func", function)
    return getattr(named, "__name__", type(named).__name__).strip("<>")


def is_built_in(node: object) -> bool:
    """Return whether this package defines the object's own class. A user's subclass of a built-in is not one."""
    return is_ours(type(node))


def overridden(node: object) -> set[str]:
    """Return the names of the methods and properties of ours that a user's subclass replaces with its own code."""
    if is_built_in(node):
        return set()
    ours = [cls for cls in type(node).__mro__ if is_ours(cls)]
    users = [cls for cls in type(node).__mro__ if cls not in ours]
    names = set()
    for cls in users:
        for name, member in vars(cls).items():
            is_special = name.startswith(("__", "_abc")) and name != "__call__"
            is_code = hasattr(member, "__get__") or callable(member)
            is_also_ours = any(name in vars(base) for base in ours)
            if not is_special and is_code and is_also_ours and inspect.getattr_static(type(node), name) is member:
                names.add(name)
    return names


def is_ours(cls: type) -> bool:
    """Return whether this package defines the class. A user's class may have copied its parent's module name."""
    return cls.__module__.startswith("c2st_jax.") and getattr(sys.modules[cls.__module__], cls.__name__, None) is cls


def check_fields(node: Any) -> None:
    """Raise ValueError for a field that breaks its rule. JAX arrays are skipped, as they may be tracers."""
    for field in dataclasses.fields(node):
        rule = field.metadata.get("rule")
        value = getattr(node, field.name)
        if rule is not None and not isinstance(value, Array):
            rule.check(f"{type(node).__name__}'s {field.name}", value)


def field_values(node: object) -> dict[str, Any]:
    """Return the dataclass fields, with a `params` dict spread out."""
    if not dataclasses.is_dataclass(node):
        return {}
    values = {field.name: getattr(node, field.name) for field in dataclasses.fields(node) if field.init}
    if isinstance(values.get("params"), dict):
        values |= values.pop("params")
    return values


def inner_values(node: object) -> dict[str, object]:
    """Return the fields of a user's object within the node, such as a Flax module, that are set like the node's own."""
    return getattr(node, "inner_fields", {}) if hasattr(node, "with_inner_fields") else {}


def settable_values(node: object) -> dict[str, Any]:
    return field_values(node) | inner_values(node)


def with_fields(node: T, changes: dict[str, Any]) -> T:
    """Return a copy with some of `settable_values` changed."""
    if not changes:
        return node
    if hasattr(node, "replacing"):  # Which fields such a node has depends on one of them.
        node = node.replacing(changes)
    known = settable_values(node)
    for name in changes:
        if name not in known:
            raise TypeError(f"{type(node).__name__} has no field {name!r}. {suggest(name, known)}")
    if inner := {name: changes[name] for name in changes.keys() & inner_values(node)}:
        outer = with_fields(node, {name: value for name, value in changes.items() if name not in inner})
        return outer.with_inner_fields(inner)  # type: ignore[attr-defined]
    params = getattr(node, "params", None)
    if isinstance(params, dict):
        new_params = {name: changes.get(name, value) for name, value in params.items()}
        changes = {name: value for name, value in changes.items() if name not in params} | {"params": new_params}
    return dataclasses.replace(node, **changes)  # type: ignore[type-var]


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return the end of an error message about an unknown name."""
    valid = list(valid)
    close = difflib.get_close_matches(name, valid, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return f"{hint}Valid names: {', '.join(valid) or 'none'}."
