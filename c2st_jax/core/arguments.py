"""The types of what users pass. Public modules postpone their annotations, so that `help` shows these names."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from c2st_jax.core.method import Outcome
from c2st_jax.core.problem import Problem


class Frame(Protocol):
    """A table of pandas, Polars, Arrow, Dask or the like."""

    @property
    def columns(self) -> object: ...


class SparseMatrix(Protocol):
    def toarray(self) -> np.ndarray: ...


class Estimator(Protocol):
    """A scikit-learn classifier."""

    def fit(self, rows: np.ndarray, labels: np.ndarray, /) -> object: ...

    def predict(self, rows: np.ndarray, /) -> ArrayLike: ...


class DaskClient(Protocol):
    """A `dask.distributed.Client`. Dask is optional, so it is not imported."""

    def scheduler_info(self) -> object: ...


Data = ArrayLike | Frame | SparseMatrix | Mapping[str, ArrayLike]
# A sample of images may also be a folder, or a list of files.
SampleSource = Data | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Name = TypeVar("Name", bound=Hashable)
# Rows are labelled by a column's name, or by an array for each sample.
Labels = Hashable | Iterable[ArrayLike | Hashable]
# Rows are weighted by a column's name, or for each sample by a name, an array or None.
RowWeights = Hashable | Iterable[ArrayLike | Hashable | None]
# An encoder maps pooled rows, in the form in which they were given, to an array with a row for each.
Features = Callable[..., object] | None
MethodLike = str | Callable[..., Outcome] | Estimator
Methods = MethodLike | Sequence[MethodLike] | Mapping[str, MethodLike]
# The callables are Flax modules and classifier tests.
ClassifierLike = str | Estimator | Callable[..., object] | Sequence[str | Callable[..., object]]
Problems = Problem | Sequence[Problem] | Mapping[str, Problem]
Sizes = int | Iterable[int]
# A sweep crosses the values of some fields, or lists its settings one by one.
Sweep = Mapping[str, object] | Iterable[Mapping[str, object]]
