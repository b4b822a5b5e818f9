"""The sample size that reaches a target power."""

from c2st_jax.studies.planning.plan import sample_size
from c2st_jax.studies.planning.result import SampleSize

__all__ = ["SampleSize", "sample_size"]
