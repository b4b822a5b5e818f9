"""What a test is."""

import abc
import dataclasses
import math
from collections.abc import Hashable, Sequence
from types import EllipsisType
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from c2st_jax.core.alignment import coarsest_float, in_order_of
from c2st_jax.core.batch import Batch
from c2st_jax.core.fields import pytree
from c2st_jax.core.schemes import Kind
from c2st_jax.core.sizes import Count, Shape
from c2st_jax.core.task import Details, Task

Model = TypeVar("Model")
Groups = tuple[np.ndarray, np.ndarray]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, init=False)
class Outcome:
    """What one trial of a method returns. Give `pvalue`, or `log_pvalue`, which keeps tails below 1e-38.

    `ok` is false when the trial failed, and the p-value then means nothing. `resamples` is B when the
    p-value is (1 + count) / (1 + B), else 0. It lets the host restore that fraction exactly, so that
    10/200 still rejects at 0.05 after a trip through a float32 logarithm. `residue` is what float32 drops from
    a statistic that is a large count; the host adds it back.
    """

    statistic: Array
    log_pvalue: Array
    ok: Array | bool = True
    details: Any = None
    resamples: Array | int = 0
    residue: Array | float = 0.0

    def __init__(
        self,
        *,
        statistic: Array,
        log_pvalue: Array | EllipsisType = ...,
        pvalue: ArrayLike | EllipsisType = ...,
        ok: Array | bool = True,
        details: Any = None,
        resamples: Array | int = 0,
        residue: Array | float = 0.0,
    ) -> None:
        if (log_pvalue is ...) == (pvalue is ...):
            raise TypeError("An Outcome takes either pvalue or log_pvalue.")
        if pvalue is not ...:
            # Rounding goes downward, so that a p-value of exactly 0.05 still rejects at 0.05.
            log_pvalue = jnp.log(jnp.asarray(pvalue, jnp.float32)) * np.float32(1 + 2**-21)
        given = {"statistic": statistic, "log_pvalue": log_pvalue, "ok": ok, "details": details}
        vars(self).update(given, resamples=resamples, residue=residue)

    def with_failures_marked(self, rows: Array) -> "Outcome":
        """Failed, with NaN for its numbers, if they or the data are not finite."""
        ok = self.ok & ~jnp.isnan(self.statistic) & ~jnp.isnan(self.log_pvalue) & jnp.isfinite(rows).all()
        return dataclasses.replace(
            self,
            statistic=jnp.where(ok, self.statistic, jnp.nan),
            log_pvalue=jnp.where(ok, self.log_pvalue, jnp.nan),
            ok=ok,
        )


class Method(Protocol):
    """Any two-sample test that is pure, and usable under `jit` and `vmap`. It is compiled for each size."""

    def __call__(self, key: Array, x: Array, y: Array, *, groups: Any = None) -> Outcome:
        """Run one trial on (n, d) and (m, d). `groups` is two NumPy arrays that label dependent rows."""
        ...


class Finding(NamedTuple):
    """A kind of difference, its share of the evidence, and where it is strongest."""

    kind: str
    share: float
    where: str


@pytree
class AbstractMethod(Task[Outcome]):
    """A two-sample test on a padded batch, so that one program serves many sizes. Implement `test`.

    Decorate a subclass with `pytree`, and declare its fields with `static` and `traced`.

    Attributes:
        min_rows: the fewest rows, or groups, that each sample must have.
        schemes: the ways of drawing samples that `test` is valid for, of "independent", "pairs", "strata" and
            "several". A subclass with its own `test` must name them again.
    """

    min_rows: ClassVar[int] = 4
    schemes: ClassVar[tuple[Kind, ...]] = ("independent",)

    def __init_subclass__(cls) -> None:
        # New code may ignore the batch's rule, and would then test pairs or strata as independent rows.
        if "schemes" not in vars(cls) and {"test", "run", "__call__"} & vars(cls).keys():
            cls.schemes = AbstractMethod.schemes
        super().__init_subclass__()

    @abc.abstractmethod
    def test(self, key: Array, batch: Batch) -> Outcome:
        """One trial. The result must not depend on the capacity. NaN in the data or the result marks it failed."""

    def __call__(self, key: Array, x: Array, y: Array, *, groups: Groups | None = None) -> Outcome:
        """One trial on (n, d) and (m, d) arrays, for use under your own `jit` and `vmap`."""
        y = in_order_of(x, y, "y")
        x, y = (jnp.asarray(rows)[:, None] if jnp.ndim(rows) == 1 else jnp.asarray(rows) for rows in (x, y))
        if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[1]:
            raise ValueError(f"x and y must be (n, d) and (m, d); got {x.shape} and {y.shape}.")
        group = _group_size(groups, len(x), len(y))
        self.validate(Shape(len(x), len(y), x.shape[1], group))
        if kind := coarsest_float([x.dtype, y.dtype]):
            x, y = (rows.astype(jax.dtypes.canonicalize_dtype(kind)) for rows in (x, y))
        dtype = jnp.result_type(x, y) if self.invariance == "monotone" else jnp.float32  # a cast could make ties
        batch = Batch.of(x.astype(dtype), y.astype(dtype), group)
        return self.test(key, batch).with_failures_marked(batch.rows)

    def run(self, key: Array, batch: Batch) -> Outcome:
        if not self.exact_sizes:
            return self.test(key, batch).with_failures_marked(batch.rows)
        n, total = int(batch.n), int(batch.total)
        labels = np.arange(total) // batch.group
        groups = {"groups": (labels[:n], labels[n:])} if batch.group > 1 else {}
        return self(key, batch.rows[:n], batch.rows[n:total], **groups)

    @property
    def exact_sizes(self) -> bool:
        """True for a class with its own `__call__`, which the engine then calls on arrays of the exact shapes."""
        return type(self).__call__ is not AbstractMethod.__call__

    @property
    def title(self) -> str:
        """The test's name within a sentence."""
        return type(self).__name__

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_rows(self.title, shape, self.min_rows)

    def smallest_pvalue(self, n: int, m: int) -> float:
        """A floor on the p-value, given the independent rows or groups that are tested."""
        return 1 / math.comb(n + m, n) if min(n, m) < 20 else 0

    def score(self, model: Any, rows: Array, count: Count | None = None) -> Array:
        """The witness at the first `count` rows: higher is more like y. `model` is that detail of `test`.

        A method that implements this gets `explain()`.
        """
        raise NotImplementedError(f"{self.title} has no witness.")

    def witness(self, details: Details, z: Array) -> Array:
        """`score` at the rows of z, from the details of an outcome."""
        return self.score(details["model"], z)

    @property
    def has_witness(self) -> bool:
        """Whether `score` or `witness` is implemented."""
        return type(self).score is not AbstractMethod.score or type(self).witness is not AbstractMethod.witness

    def for_witness(self, shape: Shape) -> Self:
        """This method set to spend its rows on a good witness, when no p-value is wanted."""
        return self

    def findings(self, details: Details, features: Sequence[Hashable]) -> list[Finding]:
        """The kinds of difference that a run of `for_witness` saw, if the method can tell them."""
        return []


class Fit(NamedTuple, Generic[Model]):
    """A fitted model, whether fitting succeeded, and what there is to report of it."""

    model: Model
    ok: Array | bool
    details: Details


@pytree
class AbstractLearner(AbstractMethod, Generic[Model]):
    """A test that learns a witness from some rows, and can be judged on others."""

    @abc.abstractmethod
    def fit(self, key: Array, batch: Batch) -> Fit[Model]:
        """Learn from all the rows of a batch, whose samples are each in random order."""

    @abc.abstractmethod
    def score(self, model: Model, rows: Array, count: Count | None = None) -> Array:
        """The witness at the first `count` rows, by default all: higher is more like y."""


def check_rows(title: str, shape: Shape, fewest: int) -> None:
    if shape.scheme.kind == "pairs" and shape.n != shape.m:
        raise ValueError(f"Pairs need as many rows of y as of x; got {shape.n:,} and {shape.m:,}.")
    several = [("The smallest sample", min(shape.scheme.sizes))] if shape.scheme.kind == "several" else []
    for name, rows in (*several, ("x", shape.n), ("y", shape.m)):
        if rows // shape.group < fewest:
            unit = "rows" if shape.group == 1 else "groups"
            raise ValueError(f"{name} has {rows // shape.group} {unit}, and {title} needs at least {fewest}.")


def _group_size(groups: Groups | None, n: int, m: int) -> int:
    """The rows in each group. That is compiled in, so the groups must be equal runs of rows."""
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
