"""What a test is: a pure function of a key and a batch, with a few facts that the engine needs about it.

`Task` is anything that the engine maps over trials, and `AbstractMethod` is a task that gives a p-value. What only some
methods can do is in `protocols`.
"""

import abc
import dataclasses
import math
from types import EllipsisType
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import ALL_SCHEMES, ROWS_OR_GROUPS, Joint, Schemes
from c2st_jax.core.fields import check_fields, pytree
from c2st_jax.core.rescaling import Invariance, coarsest_float, in_order_of
from c2st_jax.core.runners import xp
from c2st_jax.core.sizes import Count

Input = TypeVar("Input")
Output = TypeVar("Output")
Model = TypeVar("Model")
Groups = tuple[np.ndarray, np.ndarray]
PyTree = Any  # JAX has no static type for a nest of arrays.
# Details are what a task reports besides its main result: arrays by name, and under "model" what it fitted.
Details = dict[str, PyTree]
# A subclass can replace the whole test through any of these members.
_ENTRY_POINTS = ("test", "run", "__call__")


@pytree
class Task(abc.ABC, Generic[Output]):
    """A pure function of a key and a batch, with all that the engine may ask about it.

    Attributes:
        revision: raise it whenever what the class computes changes, so that a checkpoint never mixes old
            trials with new ones.
        compile_seconds: about how long it takes to compile. A single call runs on NumPy if it would end sooner.
    """

    revision: ClassVar[int] = 0
    compile_seconds: ClassVar[float] = 1.0

    def __post_init__(self) -> None:
        # A count that is compiled in must be Python's own integer.
        for name, value in vars(self).items():
            if isinstance(value, np.integer):
                object.__setattr__(self, name, int(value))

    @abc.abstractmethod
    def run(self, key: Array, batch: Batch) -> Output:
        """Return the output of one trial, as a pytree of arrays. This must work under `jit` and `vmap`."""

    @property
    def exact_sizes(self) -> bool:
        """Whether the counts must be Python integers. That costs a compilation for each pair of sizes."""
        return False

    def validate(self, shape: Shape) -> None:
        """Raise ValueError if a field is invalid, or if samples of this shape will not do. This runs on the host."""
        check_fields(self)

    @property
    def invariance(self) -> Invariance:
        """The changes of units that leave the result alone, and that the host may make before it casts to float32.

        "monotone" is any increasing map, "affine" a shift and a scale for each feature, "similarity" a shift and
        one common scale. None allows no change.
        """
        return None

    def memory(self, shape: Shape) -> int:
        """Bound the memory of one trial besides its data, so that the engine can size its chunks.

        Args:
            shape: sizes that fill the capacity.

        Returns:
            A number of bytes.
        """
        return 4 * (shape.n + shape.m) * (6 * shape.d + 16) + 2**22

    def numpy_seconds(self, shape: Shape) -> float:
        """Estimate the time of one trial on NumPy, so that a small call need not compile.

        The built-ins' constants are rough fits to one x86 core. A class of your own is compiled unless it defines this
        itself, and it must then be written with `kit.xp`.

        Args:
            shape: the sizes of the samples.

        Returns:
            Rough seconds on one core, from the shape and the fields alone. Infinity means that it must be compiled.
        """
        return math.inf

    @property
    def trains(self) -> bool:
        """Whether a trial has a loop of training steps, which is compiled even when the rest runs on NumPy."""
        return False

    def cpu_width(self, shape: Shape) -> int:
        """Say how many trials one CPU core should vectorise. Only many small steps gain from more than one.

        Args:
            shape: the sizes of the samples.

        Returns:
            The width of the `vmap`.
        """
        return 1


@pytree
class Stage(abc.ABC, Generic[Input, Output]):
    """A part of a test that a study compiles on its own. It holds only the fields that it reads, so tests can share it.

    The first stage takes the batch, and each gives the next its input together with some details. The last gives the
    `Outcome`. Only a stage that `trains` runs at the test's `cpu_width`.
    """

    trains: ClassVar[bool] = False

    @abc.abstractmethod
    def run(self, key: Array, given: Input, /) -> Output:
        """Run this part of one trial, with the whole test's key."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, init=False)
class Outcome:
    """What one trial of a method returns. Give it either `pvalue` or `log_pvalue`, which keeps tails below 1e-38.

    Attributes:
        statistic: the test's statistic, a scalar.
        log_pvalue: the natural logarithm of the p-value.
        ok: false if the trial failed. The p-value then means nothing.
        details: a dict of whatever else there is to report, as arrays.
        resamples: B if the p-value is (1 + count) / (1 + B), and otherwise 0. With it the host restores that
            fraction exactly, so that 10/200 still rejects at 0.05 after its trip through a float32 logarithm.
        residue: what float32 drops from a statistic that is a large count. The host adds it back.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> from jax.scipy.stats import norm
        >>> def z_test(key, x, y, *, groups=None):
        ...     z = (y.mean() - x.mean()) / (1 / len(x) + 1 / len(y)) ** 0.5
        ...     return cj.Outcome(statistic=z, log_pvalue=norm.logsf(z))
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> cj.two_sample_test(x, y, z_test).pvalue < 1e-6
        True
    """

    statistic: Array
    log_pvalue: Array
    ok: Array | bool = True
    details: PyTree = None
    resamples: Array | int = 0
    residue: Array | float = 0.0

    def __init__(
        self,
        *,
        statistic: Array,
        log_pvalue: Array | EllipsisType = ...,
        pvalue: ArrayLike | EllipsisType = ...,
        ok: Array | bool = True,
        details: PyTree = None,
        resamples: Array | int = 0,
        residue: Array | float = 0.0,
    ) -> None:
        if (log_pvalue is ...) == (pvalue is ...):
            raise TypeError("An Outcome takes either pvalue or log_pvalue.")
        if pvalue is not ...:
            # Rounding goes downward, so that a p-value of exactly 0.05 still rejects at 0.05.
            log_pvalue = xp.log(xp.asarray(pvalue, xp.float32)) * np.float32(1 + 2**-21)
        vars(self).update(
            statistic=statistic, log_pvalue=log_pvalue, ok=ok, details=details, resamples=resamples, residue=residue
        )

    def with_failures_marked(self, rows: Array) -> "Outcome":
        """Mark the trial as failed if its numbers are NaN or its data are not finite.

        Args:
            rows: the data of the trial.

        Returns:
            This outcome or, for a failure, one with `ok` false and NaN for its numbers.
        """
        ok = self.ok & ~xp.isnan(self.statistic) & ~xp.isnan(self.log_pvalue) & xp.isfinite(rows).all()
        statistic = xp.where(ok, self.statistic, xp.nan)
        return dataclasses.replace(self, statistic=statistic, log_pvalue=xp.where(ok, self.log_pvalue, xp.nan), ok=ok)


class Method(Protocol):
    """The signature of a two-sample test: any pure function like it works under `jit`, `vmap` and `power`.

    A plain function is compiled for each pair of sizes. A subclass of `AbstractMethod` avoids that.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> method: cj.Method = cj.methods.Hotelling()
        >>> xs, ys = jax.random.normal(jax.random.key(0), (2, 8, 50, 3))
        >>> keys = jax.random.split(jax.random.key(1), 8)
        >>> jax.jit(jax.vmap(method))(keys, xs, ys).log_pvalue.shape
        (8,)
    """

    def __call__(self, key: Array, x: Array, y: Array, *, groups: Groups | None = None) -> Outcome:
        """Run one trial.

        Args:
            key: a JAX random key, the only source of randomness.
            x: an (n, d) array.
            y: an (m, d) array.
            groups: two NumPy arrays that label dependent rows, or None.

        Returns:
            The `Outcome`.
        """


@pytree
class AbstractMethod(Task[Outcome]):
    """A two-sample test on a padded `Batch`, so that one program serves many sizes. Only `test` is required.

    Decorate a subclass with `pytree`, and declare its fields with `static` and `traced`. `c2st_jax.kit` has base
    classes that are valid for every design, and the protocols by which a method can offer more, such as a witness.

    Attributes:
        min_rows: the fewest rows, or groups, that each sample must have.
        schemes: the ways of drawing samples that `test` is valid for, of "independent", "groups", "pairs",
            "strata" and "several". Any other is refused. A subclass with its own `test` must name them again.
        revision: raise it whenever what the class computes changes, so that a checkpoint never mixes old
            trials with new ones.

    Examples:
        >>> import c2st_jax as cj
        >>> from jax.scipy.stats import norm
        >>> @cj.pytree
        ... class ZTest(cj.AbstractMethod):
        ...     spread: float = cj.traced(default=1.0)
        ...     def test(self, key, batch):
        ...         x_mean, y_mean = batch.means(batch.rows[:, 0])
        ...         z = (y_mean - x_mean) / (self.spread * (1 / batch.n + 1 / batch.m) ** 0.5)
        ...         return cj.Outcome(statistic=z, log_pvalue=norm.logsf(z))
        >>> study = cj.power(cj.problems.MeanShift(shift=2.0), ZTest(), n=[20, 50], trials=20, rng=0, progress=False)
        >>> study.table.power.tolist()
        [1.0, 1.0]
    """

    min_rows: ClassVar[int] = 4
    schemes: ClassVar[Schemes] = ("independent",)

    def __init_subclass__(cls) -> None:
        # New code may ignore the batch's design, and would then test dependent rows as independent.
        if "schemes" not in vars(cls._nearest_with("schemes", *_ENTRY_POINTS)):
            cls.schemes = AbstractMethod.schemes
        if isinstance(cls.schemes, str) or not set(cls.schemes) <= {*ALL_SCHEMES, Joint.kind}:
            raise TypeError(f"{cls.__name__}.schemes must be a tuple of some of {ALL_SCHEMES}; got {cls.schemes!r}.")
        if cls._has_own_call() and not set(cls.schemes) <= set(ROWS_OR_GROUPS):
            raise TypeError(
                f"{cls.__name__} names the schemes {cls.schemes}, but its __call__ gets only x and y, and cannot see "
                "how they were drawn. Override test instead, and draw the null with c2st_jax.kit."
            )
        # A built-in's invariance lets the host shift, scale or rank the data, which a user's new test may not allow.
        nearest = cls._nearest_with("invariance", *_ENTRY_POINTS)
        if "invariance" not in vars(nearest) and not nearest.__module__.startswith("c2st_jax."):
            cls.invariance = Task.invariance  # type: ignore[method-assign]
        super().__init_subclass__()

    @classmethod
    def _nearest_with(cls, *names: str) -> type:
        return next(base for base in cls.__mro__ if vars(base).keys() & names)

    def _takes_groups(self) -> bool:
        return "groups" in self.schemes

    @classmethod
    def _has_own_call(cls) -> bool:
        return cls.__call__ is not AbstractMethod.__call__

    @abc.abstractmethod
    def test(self, key: Array, batch: Batch) -> Outcome:
        """Run one trial. The result must not depend on the batch's capacity.

        Args:
            key: a JAX random key, the only source of randomness.
            batch: both samples, padded.

        Returns:
            The `Outcome`. NaN in it or in the data marks the trial as failed.
        """

    def __call__(self, key: Array, x: Array, y: Array, *, groups: Groups | None = None) -> Outcome:
        """Run one trial on plain arrays, for use under your own `jit` and `vmap`.

        Args:
            key: a JAX random key.
            x: an (n, d) array, which is cast to float32 as it is.
            y: an (m, d) array.
            groups: two NumPy arrays of labels, in which every group is a run of equally many rows.

        Returns:
            The `Outcome`.
        """
        y = in_order_of(x, y, "y")
        x, y = (xp.asarray(rows)[:, None] if xp.ndim(rows) == 1 else xp.asarray(rows) for rows in (x, y))
        if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[1]:
            raise ValueError(f"x and y must be (n, d) and (m, d); got {x.shape} and {y.shape}.")
        group = _group_size(groups, len(x), len(y))
        check_groups(self, group)
        self.validate(Shape(len(x), len(y), x.shape[1], group))
        if precision := coarsest_float([x.dtype, y.dtype]):  # Rounding alone must not tell the samples apart.
            x, y = (rows.astype(jax.dtypes.canonicalize_dtype(precision)) for rows in (x, y))
        dtype = xp.result_type(x, y) if self.invariance == "monotone" else xp.float32  # A cast could make ties.
        batch = Batch.of(x.astype(dtype), y.astype(dtype), group)
        return self.test(key, batch).with_failures_marked(batch.rows)

    def run(self, key: Array, batch: Batch) -> Outcome:
        """Run `test` and mark its failures. This is what the engine calls.

        Args:
            key: a JAX random key.
            batch: both samples, padded.

        Returns:
            The `Outcome`.
        """
        if not self._has_own_call():
            return self.test(key, batch).with_failures_marked(batch.rows)
        n, total = int(batch.n), int(batch.total)
        labels = np.arange(total) // batch.group
        groups = {"groups": (labels[:n], labels[n:])} if batch.group > 1 else {}
        return self(key, batch.rows[:n], batch.rows[n:total], **groups)

    @property
    def exact_sizes(self) -> bool:
        """Whether the class has its own `__call__`, which the engine then calls on arrays of the exact shapes."""
        return self._has_own_call()

    @property
    def title(self) -> str:
        """The test's name within a sentence."""
        return type(self).__name__

    def validate(self, shape: Shape) -> None:
        """Raise ValueError if a field is invalid, or if the samples will not do. It runs before anything compiles.

        Args:
            shape: the sizes of the samples.
        """
        super().validate(shape)
        shape.design.check(shape.n, shape.m)
        sizes = shape.design.sizes(shape.n, shape.m)
        units = min(sizes) // shape.group
        fewest = fewest_rows(self, len(sizes))
        if units < fewest:
            name = "xy"[sizes.index(min(sizes))] if len(sizes) == 2 else "The smallest sample"
            unit = "rows" if shape.group == 1 else "groups"
            raise ValueError(f"{name} has {units} {unit}, and {self.title} needs at least {fewest}.")

    def smallest_pvalue(self, n: int, m: int) -> float:
        """Give a floor on the p-value, so that users can be warned of a test that cannot reject.

        Args:
            n: the independent rows, or groups, of x that are tested.
            m: those of y.

        Returns:
            The floor, or 0 if it is negligible.
        """
        return 1 / math.comb(n + m, n) if min(n, m) < 20 else 0


class Fit(NamedTuple, Generic[Model]):
    """What the `fit` of an `AbstractLearner` returns.

    Attributes:
        model: a pytree of arrays, which `score` gets back.
        ok: whether fitting succeeded.
        details: a dict of whatever there is to report of it.

    Examples:
        >>> import jax, numpy as np, c2st_jax as cj
        >>> batch = cj.Batch.of(*np.random.default_rng(0).normal([[[0]], [[1]]], size=(2, 50, 1)))
        >>> fit = jax.jit(cj.methods.LinearMMD(bandwidth=2.0).fit)(jax.random.key(0), batch)
        >>> bool(fit.ok), round(float(fit.details["bandwidth"]), 3)
        (True, 2.0)
    """

    model: Model
    ok: Array | bool
    details: Details


@pytree
class AbstractLearner(AbstractMethod, Generic[Model]):
    """A test that learns a witness from some rows, and is judged on others. Implement `fit`, `score` and `test`.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> from jax.scipy.stats import norm
        >>> @cj.pytree
        ... class BestDirection(cj.AbstractLearner):
        ...     def fit(self, key, batch):
        ...         x_mean, y_mean = batch.means(batch.rows)
        ...         return cj.Fit(y_mean - x_mean, True, {})
        ...     def score(self, model, rows, count=None):
        ...         return rows @ model
        ...     def test(self, key, batch):
        ...         training, rest = batch.shuffled(key).split(0.5)
        ...         model = self.fit(key, training).model
        ...         x_mean, y_mean = rest.means(self.score(model, rest.rows))
        ...         z = (y_mean - x_mean) / (model @ model * (1 / rest.n + 1 / rest.m)) ** 0.5  # for unit variance
        ...         return cj.Outcome(statistic=z, log_pvalue=norm.logsf(z), details={"model": model})
        >>> x, y = np.random.default_rng(0).normal([0, 1], size=(100, 2)).T
        >>> cj.two_sample_test(x, y + 1, BestDirection(), rng=0).pvalue < 1e-6
        True
    """

    @abc.abstractmethod
    def fit(self, key: Array, batch: Batch) -> Fit[Model]:
        """Learn from all the rows of a batch.

        Args:
            key: a JAX random key.
            batch: the training rows, with each sample in random order.

        Returns:
            A `Fit`.
        """

    @abc.abstractmethod
    def score(self, model: Model, rows: Array, count: Count | None = None) -> Array:
        """Evaluate the witness function, which is higher where rows are more like y.

        Args:
            model: that of a `Fit`.
            rows: a (rows, d) array.
            count: how many of the rows are real; by default all.

        Returns:
            A value for each row.
        """


def fewest_rows(method: AbstractMethod, samples: int) -> int:
    """Return the rows that each of so many samples needs. Of several, each is set against all the rest, so two do."""
    return method.min_rows if samples <= 2 or method.min_rows > AbstractMethod.min_rows else min(method.min_rows, 2)


def check_groups(method: AbstractMethod, group: int) -> None:
    """Raise ValueError if the rows come in groups, and the method has not declared that it allows for them."""
    if group > 1 and not method._takes_groups():
        raise ValueError(
            f"{method.title} would treat the rows of a group as independent, and reject too often. Give it one row for "
            "each group, or use a built-in method or a PermutationTest. A test that allows for groups says so: a "
            'subclass with schemes = ("independent", "groups"), and a JAX function by using its argument groups.'
        )


def _group_size(groups: Groups | None, n: int, m: int) -> int:
    """Return the rows in each group. That is compiled in, so the groups must be equal runs of rows."""
    if groups is None:
        return 1
    if isinstance(groups, tuple | list) and [np.shape(side) for side in groups] == [(n,), (m,)]:
        labels = [np.asarray(side) for side in groups]
        size = n // len(np.unique(labels[0]))
        are_runs = all(np.array_equal(np.repeat(side[::size], size), side) for side in labels)
        if are_runs and len(np.unique(np.concatenate(labels))) * size == n + m:
            return size
    raise ValueError(
        "Here groups must be two NumPy arrays of labels, with every group a run of equally many rows of one "
        "sample. two_sample_test arranges other layouts."
    )


class HostOutcome(NamedTuple):
    """What one trial in plain Python returns. The fields mean what those of `Outcome` do."""

    statistic: float
    pvalue: float
    details: dict[str, np.ndarray]
    resamples: int = 0


# This is no pytree, since its fields may hold any Python object. The engine treats it as one opaque value.
@dataclasses.dataclass(frozen=True)
class HostMethod(AbstractMethod):
    """A test that Python runs, once a trial and perhaps in another process."""

    min_rows = 1
    exact_sizes = True
    # One trial can change what the next one sees, as by drawing from a generator that the code holds. This is false
    # if every trial works on a fresh copy.
    keeps_state: ClassVar[bool] = True

    @abc.abstractmethod
    def test_on_host(self, rng: np.random.Generator, x: np.ndarray, y: np.ndarray, shape: Shape) -> HostOutcome:
        """Run one trial on finite (n, d) and (m, d) arrays, which may be changed. An exception makes it fail."""

    @property
    @abc.abstractmethod
    def label(self) -> str:
        """The name of the user's code."""

    @property
    def blank_details(self) -> dict[str, np.ndarray]:
        """What a failed trial holds under each name that the others report."""
        return {}

    @property
    def title(self) -> str:
        return self.label

    def memory(self, shape: Shape) -> int:
        return 16 * (shape.n + shape.m) * shape.d

    def smallest_pvalue(self, n: int, m: int) -> float:
        return 0

    def test(self, key: Array, batch: Batch) -> Outcome:
        raise TypeError(
            f"{self.label} is plain Python, and cannot run inside a JAX program. Use it in two_sample_test, "
            "batch_test or power, or choose a JAX method here."
        )
