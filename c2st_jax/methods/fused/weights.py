"""How much of the level each statistic of the fused test gets. Weights change the power, never the level."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core.loops import matmul
from c2st_jax.methods.fused.fitted import TABLE
from c2st_jax.methods.fused.traits import Traits

# The table has a log weight for each of these numbers of features, and then a slope for each trait.
FEATURE_COUNTS = (1, 2, 5, 20, 100)
_LEAST_WEIGHT = 0.003
_OF_MEANS = {("location", "value"): 0.2, ("location", "score"): 0.1, ("all locations", "whitened"): 0.2}
KINDS = tuple(dict.fromkeys(kind for kind, _ in TABLE))


def mix_of_counts(d: int) -> np.ndarray:
    """How much each of `FEATURE_COUNTS` counts: others are interpolated in log d."""
    return np.array([np.interp(np.log(d), np.log(FEATURE_COUNTS), one) for one in np.eye(len(FEATURE_COUNTS))])


def floored(logits: Array, present: Array | bool = True) -> Array:
    """Log weights. The floor is for differences unlike any that the table was fitted on."""
    return jnp.log(jax.nn.softmax(jnp.where(present, logits, -1e4)) + _LEAST_WEIGHT)


def log_weights(names: Sequence[tuple[str, str]], d: int, traits: Traits) -> Array:
    levels, slopes = np.split(np.array([TABLE[name] for name in names], np.float32), [len(FEATURE_COUNTS)], axis=1)
    return floored((levels @ mix_of_counts(d)).astype(np.float32) + matmul(slopes, jnp.stack(traits)))


def favouring_means(weights: Array, names: Sequence[tuple[str, str]]) -> Array:
    """Pairs, strata and several samples mostly come from experiments, where a treatment moves a mean."""
    return jnp.log(jnp.exp(weights) + np.array([_OF_MEANS.get(name, 0) for name in names], np.float32))
