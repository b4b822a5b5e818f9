"""What the rank tests share."""

import abc

from c2st_jax.core import Shape, pytree, static
from c2st_jax.core.errors import Field, Message
from c2st_jax.core.rules import one_of
from c2st_jax.core.units import Invariance
from c2st_jax.methods.base import BaseMethod
from c2st_jax.numerics.sorting import LANES, MOST_NETWORK_ROWS

# The most cells of a counting table that null="auto" fills in, and that null="exact" will.
QUICK_CELLS, MOST_CELLS = 2e6, 2e10


@pytree
class RankTest(BaseMethod):
    """A test on one feature that sees only the order of the pooled values."""

    null: str = static(default="auto", rule=one_of("auto", "exact", "asymptotic", "permutation"))

    @property
    def invariance(self) -> Invariance:
        return "monotone"

    def cpu_width(self, shape: Shape) -> int:
        return LANES if 256 <= shape.n + shape.m <= MOST_NETWORK_ROWS else 1

    @abc.abstractmethod
    def _exact_cells(self, n: int, m: int) -> float:
        """The work of counting the exact null, given the ties."""

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        if shape.d != 1:
            raise ValueError(
                f"{self.title} compares one feature, and x and y have {shape.d}. Choose one column, or use a "
                "multivariate method such as 'c2st_nn'."
            )
        if shape.group > 1 and self.null in ("exact", "asymptotic"):
            cause = f"null={self.null!r} assumes independent rows."
            raise ValueError(Message(cause, " With groups, use ", Field("null", "permutation"), "."))
        if self.null == "exact" and self._exact_cells(shape.n, shape.m) > MOST_CELLS:
            cause = f"The exact null of {self.title} is too large to count for {shape.n} and {shape.m} rows."
            raise ValueError(Message(cause, " Use ", Field("null", "auto"), " or 'permutation'."))
