"""What the engine maps over trials."""

import abc
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch
from c2st_jax.core.fields import check_fields, pytree
from c2st_jax.core.sizes import Shape
from c2st_jax.core.units import Invariance, Units

Output = TypeVar("Output")
# By name, whatever a task reports besides its main result: arrays, and under "model" the pytree that it fitted.
Details = dict[str, Any]


@pytree
class Task(abc.ABC, Generic[Output]):
    """A pure function of a key and a batch, with all that the engine may ask about it.

    Attributes:
        revision: raise it whenever what the class computes changes, so that a checkpoint never mixes old
            trials with new ones.
    """

    revision: ClassVar[int] = 0

    def __post_init__(self) -> None:
        # A count that is compiled in must be Python's own integer.
        for name, value in vars(self).items():
            if isinstance(value, np.integer):
                object.__setattr__(self, name, int(value))

    @abc.abstractmethod
    def run(self, key: Array, batch: Batch) -> Output:
        """One trial, as a pytree of arrays. It must work under `jit` and `vmap`."""

    @property
    def exact_sizes(self) -> bool:
        """Whether the counts must be Python integers. That costs a compilation for each pair of sizes."""
        return False

    def validate(self, shape: Shape) -> None:
        """Raise ValueError if a field is invalid, or if samples of this shape will not do. Runs on the host."""
        check_fields(self)

    @property
    def invariance(self) -> Invariance:
        """The changes of units that leave the result alone, and that the host may make before it casts to float32.

        "monotone" is any increasing map, "affine" a shift and a scale for each feature, "similarity" a shift and
        one common scale, and None is none.
        """
        return None

    def in_units(self, units: Units) -> Self:
        """Convert the fields that hold lengths or places, since the host centres and scales the data for the device.

        Args:
            units: the change that `invariance` allowed. `units.to_device(rows)` applies it.

        Returns:
            A copy in the device's units; by default this object.
        """
        return self

    def restore(self, details: Details, units: Units) -> Details:
        """Convert the details that hold lengths or places back to the user's units.

        Args:
            details: those of a trial.
            units: as in `in_units`. `units.to_user(rows)` undoes the change.

        Returns:
            The converted details.
        """
        return details

    def restore_statistics(self, statistics: np.ndarray, units: Units) -> np.ndarray:
        """Convert statistics back to the user's units, if they have any.

        Args:
            statistics: one for each trial.
            units: as in `in_units`, with a row for each trial.

        Returns:
            The converted statistics.
        """
        return statistics

    def memory(self, shape: Shape) -> int:
        """Bound the memory of one trial besides its data, so that the engine can size its chunks.

        Args:
            shape: sizes that fill the capacity.

        Returns:
            A number of bytes.
        """
        return 4 * (shape.n + shape.m) * (6 * shape.d + 16) + 2**22

    def cpu_width(self, shape: Shape) -> int:
        """Say how many trials one CPU core should vectorise. Only many small steps gain from more than one.

        Args:
            shape: the sizes of the samples.

        Returns:
            The width of the `vmap`.
        """
        return 1
