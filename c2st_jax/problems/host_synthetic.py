"""What the problems that NumPy draws share. They need no compiling, so a suite may have hundreds."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from c2st_jax.core import pytree
from c2st_jax.core.fields import is_built_in
from c2st_jax.core.problem import HostProblem


@pytree
class HostSynthetic(HostProblem):
    """Draw from one with `sample_on_host(rng, n, m)`."""

    revision: ClassVar[int] = 1
    if TYPE_CHECKING:

        @property
        def d(self) -> int: ...

    def sample_on_host(self, rng: np.random.Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        self.validate(n, m)
        return super().sample_on_host(rng, n, m)

    def feature_count(self, n: int, m: int) -> int:
        return int(self.d) if is_built_in(self) else super().feature_count(n, m)
