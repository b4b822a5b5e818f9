"""Real data and the samples of several models, to matrices with the same columns."""

from .base import Request, SampleSet
from .reading import read_sets

__all__ = ["Request", "SampleSet", "read_sets"]
