"""What a test needs in order to hold a user's Flax module, in its fields `module` and `row_shape`."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, Protocol, TypeVar

from jax import Array

from c2st_jax.core.batch import Shape
from c2st_jax.core.fields import Rule, at_least
from c2st_jax.numerics.networks import Network, Variables, is_module

MODULE = Rule(is_module, "a Flax module (an instance)")
ROW_SHAPE = Rule(
    lambda v: isinstance(v, tuple | list) and len(v) > 0 and all(map(at_least(1).accepts, v)), "a tuple of sizes"
)


class HoldsModule(Protocol):
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field]]

    @property
    def module(self) -> Callable[..., Array] | None: ...

    @property
    def row_shape(self) -> tuple[int, ...] | None: ...


Holder = TypeVar("Holder", bound=HoldsModule)


def module_fields(test: HoldsModule) -> dict[str, object]:
    """Return the fields of a Linen module. Where the test has one of the same name and uses it, that one is meant."""
    if not dataclasses.is_dataclass(test.module):
        return {}
    taken = {"parent", "name", *test.__dataclass_fields__} - {"hidden"}
    fields = (field.name for field in dataclasses.fields(test.module) if field.init)
    return {name: getattr(test.module, name) for name in fields if name not in taken}


def with_module_fields(test: Holder, changes: dict[str, object]) -> Holder:
    """Return the test with these fields of its Linen module changed."""
    return dataclasses.replace(test, module=test.module.clone(**changes))  # type: ignore[union-attr]


def with_row_shape(test: Holder, row_shape: tuple[int, ...]) -> Holder:
    """Return a copy that gives its module rows of this shape, or this very object if it has no module."""
    return test if test.module is None else dataclasses.replace(test, row_shape=test.row_shape or row_shape)


def check_row_shape(test: HoldsModule, shape: Shape) -> None:
    """Raise ValueError if `row_shape` is set, but has no module to go to or does not fit the rows."""
    if test.row_shape and (test.module is None or math.prod(test.row_shape) != shape.d):
        raise ValueError(
            f"row_shape={test.row_shape} needs a Flax module, and rows of that many values; these have {shape.d}."
        )


def feature_network(module: Callable[..., Array], row_shape: tuple[int, ...] | None) -> Network[Variables]:
    """Wrap a module as a network whose `logits` are its (rows, features) output, for (d, rows) columns."""
    from c2st_jax.numerics.flax_modules import as_features, wrap  # Only those who have a module need Flax.

    return wrap(module, row_shape and tuple(row_shape), as_features)
