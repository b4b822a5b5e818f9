"""The tools from which a test is built, so that it is exact for every design and one program serves many sizes.

For a statistic that is permuted, subclass `PermutationMethod`. For a test that trains on a split, subclass
`ClassifierTest`. The functions here are for a test that finds all its permuted statistics at once, which is quicker:
`c2st_jax.methods.Hotelling` is written with them alone.
"""

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import ALL_SCHEMES, Design, Strata
from c2st_jax.core.errors import Field, Message
from c2st_jax.core.fields import at_least, one_of, pytree, static, traced
from c2st_jax.core.method import Outcome
from c2st_jax.core.primitives import matmul
from c2st_jax.core.protocols import (
    HasLengths,
    HasWitness,
    NamesDifferences,
    RestoresDetails,
    RestoresStatistics,
    TunesWitness,
)
from c2st_jax.core.runners import xp
from c2st_jax.core.sizes import Count
from c2st_jax.kit.base import PermutationMethod, ResamplingMethod, feature_room, report
from c2st_jax.kit.classifier import ClassifierTest
from c2st_jax.numerics.permutations import (
    PValue,
    between_samples,
    centred,
    permuted_sums,
    relabellings,
    resampled_pvalue,
    sum_tolerance,
)
from c2st_jax.numerics.scaling import Scaler, whiten
from c2st_jax.numerics.tails import log_f_tail

__all__ = [
    "ALL_SCHEMES",
    "Batch",
    "ClassifierTest",
    "Count",
    "Design",
    "Field",
    "HasLengths",
    "HasWitness",
    "Message",
    "NamesDifferences",
    "Outcome",
    "PValue",
    "PermutationMethod",
    "ResamplingMethod",
    "RestoresDetails",
    "RestoresStatistics",
    "Scaler",
    "Shape",
    "Strata",
    "TunesWitness",
    "at_least",
    "between_samples",
    "centred",
    "feature_room",
    "log_f_tail",
    "matmul",
    "one_of",
    "permuted_sums",
    "pytree",
    "relabellings",
    "report",
    "resampled_pvalue",
    "static",
    "sum_tolerance",
    "traced",
    "whiten",
    "xp",
]
