"""Rank generative models against held-out real data (section 5 of Lopez-Paz and Oquab)."""

from .rank import rank_models
from .result import Ranking

__all__ = ["Ranking", "rank_models"]
