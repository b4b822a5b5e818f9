"""What every built-in method does around its own mathematics."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core import Builtin, Outcome, Shape, check_fields, pytree, static
from c2st_jax.core.rules import NONE, at_least
from c2st_jax.core.units import Invariance, Units
from c2st_jax.numerics.permutations import PValue
from c2st_jax.numerics.shuffles import train_rows

MAX_QUADRATIC_ROWS = 200_000
MAX_ROWS = at_least(1) | NONE


@pytree
class BaseMethod(Builtin):
    """Checks the input, runs `_test`, and marks a trial with non-finite data or results as failed."""

    title: ClassVar[str]
    min_rows: ClassVar[int] = 4

    permutations: int = static(default=999, rule=at_least(1), kw_only=True)

    def __call__(self, key: Array, x: Array, y: Array, *, groups: Any = None) -> Outcome:
        x, y = (jnp.asarray(rows)[:, None] if jnp.ndim(rows) == 1 else jnp.asarray(rows) for rows in (x, y))
        if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[1]:
            raise ValueError(f"x and y must be (n, d) and (m, d); got {x.shape} and {y.shape}.")
        group = _group_size(groups, len(x), len(y))
        self.validate(Shape(len(x), len(y), x.shape[1], group))
        x, y = self._cast(x, y)
        return with_failures_marked(self._test(key, x, y, group), x, y)

    def _test(self, key: Array, x: Array, y: Array, group: int) -> Outcome:
        raise NotImplementedError

    def _cast(self, x: Array, y: Array) -> tuple[Array, Array]:
        return x.astype(jnp.float32), y.astype(jnp.float32)

    @property
    def invariance(self) -> Invariance:
        """Which changes of units the host may make before it casts the data to float32."""
        return "affine"

    def in_units(self, units: Units) -> Self:
        """This method with the fields that hold lengths or places converted to the device's units."""
        return self

    def restore(self, details: dict[str, Any], units: Units) -> dict[str, Any]:
        """Details with lengths and places converted back to the user's units."""
        return details

    def for_witness(self, shape: Shape) -> Self:
        """This method set to spend its rows on a good witness, when no p-value is wanted."""
        return dataclasses.replace(self, permutations=1)

    def smallest_pvalue(self, n: int, m: int) -> float:
        """A floor on an exact p-value, given the independent rows or groups that are tested."""
        return 1 / math.comb(n + m, n) if min(n, m) < 20 else 0

    def memory(self, shape: Shape) -> int:
        """A rough bound on the bytes that one trial needs."""
        return 4 * (shape.n + shape.m) * (6 * shape.d + 16) + 2**22

    def cpu_width(self, shape: Shape) -> int:
        """How many trials one CPU core should vectorise. Only many small steps gain from more than one."""
        return 1

    def validate(self, shape: Shape) -> None:
        """Raise ValueError if a field is invalid, or if samples of this shape cannot be tested."""
        check_fields(self)
        for name, rows in (("x", shape.n), ("y", shape.m)):
            if rows // shape.group < self.min_rows:
                raise ValueError(
                    f"{name} has {rows // shape.group} {_unit(shape)}, and {self.title} needs at least {self.min_rows}."
                )


def with_failures_marked(outcome: Outcome, *data: Array) -> Outcome:
    ok = outcome.ok & ~jnp.isnan(outcome.statistic) & ~jnp.isnan(outcome.log_pvalue)
    for rows in data:
        ok &= jnp.isfinite(rows).all()
    return dataclasses.replace(
        outcome,
        statistic=jnp.where(ok, outcome.statistic, jnp.nan),
        log_pvalue=jnp.where(ok, jnp.minimum(outcome.log_pvalue, 0), jnp.nan),
        ok=ok,
    )


def _group_size(groups: Any, n: int, m: int) -> int:
    """The rows in each group. Shapes are compiled in, so the groups must be equal runs of rows."""
    if groups is None:
        return 1
    if isinstance(groups, tuple | list) and list(map(np.shape, groups)) == [(n,), (m,)]:
        labels = [np.asarray(side) for side in groups]
        size = n // len(np.unique(labels[0]))
        runs = [np.repeat(side[::size], size) for side in labels]
        if all(map(np.array_equal, runs, labels)) and len(np.unique(np.concatenate(labels))) * size == n + m:
            return size
    raise ValueError(
        "Here groups must be two NumPy arrays of labels, with every group a run of equally many rows of one "
        "sample. two_sample_test arranges other layouts."
    )


def _unit(shape: Shape) -> str:
    return "rows" if shape.group == 1 else "groups"


def check_split(shape: Shape, fraction: float, *, train: int, test: int) -> None:
    for name, rows in (("x", shape.n), ("y", shape.m)):
        units = rows // shape.group
        kept = train_rows(units, fraction)
        if kept < train or units - kept < test:
            raise ValueError(
                f"train_fraction={fraction} splits the {units} {_unit(shape)} of {name} into {kept} to train and "
                f"{units - kept} to test; at least {train} and {test} are needed. Give more data, or change "
                "train_fraction."
            )


def check_quadratic_size(title: str, shape: Shape, max_rows: int | None) -> None:
    if max_rows is not None and shape.n + shape.m > max_rows:
        raise ValueError(
            f"{title} takes time quadratic in the rows, and {shape.n + shape.m:,} is past its limit of "
            f"{max_rows:,}. Use a linear-time method such as 'me' or 'c2st_nn', or set max_rows=None."
        )


def report(statistic: Array, pvalue: PValue, details: dict[str, Any], ok: Array | bool = True) -> Outcome:
    return Outcome(statistic=statistic, log_pvalue=pvalue.log, resamples=pvalue.resamples, ok=ok, details=details)


def row_counts(x: Array, y: Array) -> Array:
    return jnp.array([len(x), len(y)], jnp.int32)
