"""Real data and the samples of several models, to matrices with the same columns."""

from c2st_jax.data.sets.base import Request, SampleSet
from c2st_jax.data.sets.reading import read_sets

__all__ = ["Request", "SampleSet", "read_sets"]
