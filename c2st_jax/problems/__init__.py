"""Pairs of distributions to draw from. Each is a frozen pytree with `sample(key, n, m)` and `null()`."""

from c2st_jax.problems.resample import Resample
from c2st_jax.problems.samplers import JaxSampler, NumpySampler
from c2st_jax.problems.synthetic import (
    Blobs,
    GaussianNull,
    MeanShift,
    Mixture,
    PerturbedUniform,
    Sinusoid,
    StudentT,
    VarianceShift,
)

__all__ = [
    "Blobs",
    "GaussianNull",
    "JaxSampler",
    "MeanShift",
    "Mixture",
    "NumpySampler",
    "PerturbedUniform",
    "Resample",
    "Sinusoid",
    "StudentT",
    "VarianceShift",
]
