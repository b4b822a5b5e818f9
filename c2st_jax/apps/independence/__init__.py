"""Tests of independence, each made from a two-sample method."""

from typing import Any

from c2st_jax.apps.independence.base import Independence
from c2st_jax.apps.independence.hsic import HSIC
from c2st_jax.apps.independence.learned import HalvedRows, HeldOutPairs
from c2st_jax.apps.independence.moments import CanonicalCorrelations, FusedIndependence
from c2st_jax.core import hook
from c2st_jax.methods.fused import Fused
from c2st_jax.methods.hotelling import Hotelling
from c2st_jax.methods.kernel.quadratic_mmd import QuadraticMMD


def for_independence(method: Any, x_width: int) -> Independence:
    """The most powerful valid construction for this method."""
    if hook(method, "invariance") == "monotone":
        raise ValueError(
            f"{method.title} compares one feature, and independence is about pairs. Use a multivariate method, "
            "such as 'auto'."
        )
    for kind, construction in ((Fused, FusedIndependence), (QuadraticMMD, HSIC), (Hotelling, CanonicalCorrelations)):
        if isinstance(method, kind):
            return construction(method, x_width)
    return (HeldOutPairs if hook(method, "fit_witness") else HalvedRows)(method, x_width)
