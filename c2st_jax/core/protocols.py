"""What a method may offer beyond its test.

A method opts into a protocol by having its members. The two abstract classes must be inherited, since a user's fields
could have their members' names by chance.
"""

import abc
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.method import Details, Stage
from c2st_jax.core.rescaling import Rescaling
from c2st_jax.core.sizes import Count

Model = TypeVar("Model", contravariant=True)


class Capability(abc.ABC):  # noqa: B024
    """A protocol that is judged once for each class. `typing.Protocol` judges every object, which is slow."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        if Capability not in cls.__bases__:
            return NotImplemented
        return all(hasattr(other, name) for name in vars(cls) if not name.startswith("_"))


class HasWitness(Capability, Generic[Model]):
    """A method whose outcome has a fitted model as the detail "model". It gets `explain()`."""

    def score(self, model: Model, rows: Array, count: Count | None = None) -> Array:
        """Return for each of (rows, d) rows a value that is higher where they are more like y.

        The first `count` rows are real, or by default all. The model and the rows are in the device's units.
        """


class TunesWitness(Capability):
    """A method that fits a better witness when no p-value is wanted."""

    def for_witness(self, shape: Shape) -> Self:
        """Return the method that `explain()` should fit to samples of this shape."""


class Finding(NamedTuple):
    """A kind of difference, its share of the evidence, and where it is strongest."""

    kind: str
    share: float
    where: str


class NamesDifferences(Capability):
    """A method that can tell which kinds of difference it saw."""

    def findings(self, details: Details, features: Sequence[Hashable]) -> list[Finding]:
        """Return the kind, share and place of each difference, from the details of a run and the features' names."""


class HasLengths(Capability):
    """A method with an `invariance` whose traced fields hold lengths or places."""

    def in_units(self, units: Rescaling) -> Self:
        """Return a copy whose fields suit the rows as `units.to_device` changes them."""


class RestoresDetails(Capability):
    """A method with an `invariance` whose details hold lengths or places."""

    def restore(self, details: Details, units: Rescaling) -> Details:
        """Return the details of one trial in the user's units, to which `units.to_user` takes rows back."""


class RestoresStatistics(Capability):
    """A method with an `invariance` whose statistic is a length."""

    def restore_statistics(self, statistics: np.ndarray, units: Rescaling) -> np.ndarray:
        """Return the statistics in the user's units. `units` has a row for each trial."""


class ExactTails(Capability):
    """A test whose smallest p-values are worked out on the host, since the device only bounds or resamples them."""

    def wants_exact_tail(self, shape: Shape, resamples: int) -> bool:
        """Return whether the host may improve on a p-value from so many permutations, or from a formula if 0."""

    def log_exact_tail(self, x: np.ndarray, y: np.ndarray, log_pvalue: float, resamples: int) -> float | None:
        """Return the logarithm of the p-value of these rows, or None if the device's p-value stands."""

    def before_exact_tails(self, shape: Shape) -> Self:
        """Return the test that the device runs: this very object, or one without work that the host would replace."""


class TestsFlags(Capability):
    """A test of one feature that comes down to Fisher's exact test when the feature has two values."""

    def flag_statistic(self, x: np.ndarray, y: np.ndarray, group: int) -> float | None:
        """Return the statistic of two such samples, or None if the test must be run as it is written."""


class Classifies(Capability):
    """A classifier test. Its witness is the log odds of y, and its details have the accuracy on held-out rows."""

    gives_log_odds = True


class HasLocations(abc.ABC, Generic[Model]):
    """A test that compares the samples at places in the space of the data, which are its detail "locations"."""

    @abc.abstractmethod
    def objective(self, model: Model, batch: Batch, moved: Array, places: Array) -> Array:
        """Return the statistic of the batch with the location numbered `moved` at each of these places."""


class AddsUpFeatures(Capability):
    """A test on distances, which mean little when the features have no common unit."""

    def for_mixed_units(self) -> Self:
        """Return a copy that standardises the features, unless the user has chosen otherwise."""


class TakesShapedRows(Capability):
    """A test that may hold a network for rows of several axes, such as images. The engine sees them flattened."""

    def for_row_shape(self, row_shape: tuple[int, ...]) -> Self:
        """Return a copy that gives its network rows of this shape, or this very object if it has no such network."""


class PadsFields(Capability):
    """A built-in whose whole numbers can be data, as `core/padded` describes."""

    def padded_fields(self, shape: Shape, capacity: int) -> dict[str, object]:
        """Return the new value of each such field, for samples of at most this size in a batch of this capacity."""


class PadsFeatures(Capability):
    """A built-in whose result is the same with further features of zeros, given the batch's `features`."""

    def feature_room(self, d: int) -> int:
        """Return the number of features to pad to."""


class TrimsDetails(Capability):
    """A built-in whose details grow with its padding."""

    def trimmed(self, details: Details, d: int) -> Details:
        """Cut the details of some trials, which are on the first axis, to this object's fields and to d features."""


class HasStages(Capability):
    """A built-in that a study compiles in parts."""

    def stages(self) -> Sequence[Stage]:
        """Return parts that together do what `run` does, for independent samples, groups and pairs."""


class WrapsCode(abc.ABC):
    """A method that is made from a user's function or estimator, and goes by its name."""

    @property
    @abc.abstractmethod
    def label(self) -> str:
        """The name of the user's code."""
