"""Real data and the samples of several models, to matrices with the same columns."""

from c2st_jax.inputs.sets.base import Request, SampleSet
from c2st_jax.inputs.sets.reading import read_sets

__all__ = ["Request", "SampleSet", "read_sets"]
