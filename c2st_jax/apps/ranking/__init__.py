"""Rank generative models against held-out real data (section 5 of Lopez-Paz and Oquab)."""

from c2st_jax.apps.ranking.models import rank_models
from c2st_jax.apps.ranking.result import Ranking

__all__ = ["Ranking", "rank_models"]
