"""Tests of independence, each made from a two-sample method."""

from c2st_jax.apps.independence.base import Independence
from c2st_jax.apps.independence.hsic import HSIC, DistanceCovariance
from c2st_jax.apps.independence.learned import HalvedRows, HeldOutPairs
from c2st_jax.apps.independence.moments import CanonicalCorrelations, FusedIndependence
from c2st_jax.core import AbstractMethod
from c2st_jax.methods.classifier.base import ClassifierTest
from c2st_jax.methods.fused import Fused
from c2st_jax.methods.hotelling import Hotelling
from c2st_jax.methods.kernel.energy import Energy
from c2st_jax.methods.kernel.linear_mmd import LinearMMD
from c2st_jax.methods.kernel.locations import LocationTest
from c2st_jax.methods.kernel.quadratic_mmd import QuadraticMMD


def for_independence(method: AbstractMethod, x_width: int, group: int = 1) -> Independence:
    """The most powerful valid construction for this method."""
    if method.invariance == "monotone":
        raise ValueError(
            f"{method.title} compares one feature, and independence is about pairs. Use a multivariate method, "
            "such as 'auto'."
        )
    if isinstance(method, Fused):
        return FusedIndependence(method, x_width, group=group)
    if isinstance(method, QuadraticMMD):
        return HSIC(method, x_width, group=group)
    if isinstance(method, Energy):
        return DistanceCovariance(method, x_width, group=group)
    if isinstance(method, Hotelling):
        return CanonicalCorrelations(method, x_width, group=group)
    if isinstance(method, ClassifierTest | LocationTest | LinearMMD):
        return HeldOutPairs(method, x_width, group=group)
    return HalvedRows(method, x_width, group=group)
