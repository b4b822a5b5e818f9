"""The tools from which a test is built, so that it is exact for every design and one program serves many sizes.

For a statistic that is permuted, subclass `PermutationMethod`. For a test that trains on a split, subclass
`ClassifierTest`. The functions here are for a test that finds all its permuted statistics at once, which is quicker:
`c2st_jax.methods.Hotelling` is written with them alone.
"""

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.designs import ALL_SCHEMES, Design, Strata
from c2st_jax.core.errors import Field, Message
from c2st_jax.core.fields import BOOLEAN, FRACTION, NONE, POSITIVE, at_least, one_of, pytree, static, traced
from c2st_jax.core.loops import at_width, fold_blocks, in_blocks, map_blocks, on_real_rows, widths_up_to
from c2st_jax.core.method import Details, Outcome, PyTree
from c2st_jax.core.padded import Padded, masked, mean_along, value_of
from c2st_jax.core.primitives import at, matmul, repeat, running_counts, set_at
from c2st_jax.core.protocols import (
    HasLengths,
    HasWitness,
    NamesDifferences,
    RestoresDetails,
    RestoresStatistics,
    TunesWitness,
)
from c2st_jax.core.random import random_normal, random_uniform, subkeys
from c2st_jax.core.rescaling import Rescaling
from c2st_jax.core.runners import training_loop, xp
from c2st_jax.core.sizes import Count, as_float, indices, least, mean_of, zero_padding
from c2st_jax.kit.base import (
    MAX_ROWS,
    PERMUTATIONS,
    PermutationMethod,
    ResamplingMethod,
    check_one_feature,
    check_split,
    feature_room,
    held_fixed,
    length_in,
    report,
    row_counts,
)
from c2st_jax.kit.classifier import ClassifierTest
from c2st_jax.kit.ecdf import EcdfSumMethod, Tie
from c2st_jax.kit.graphs import GraphMethod
from c2st_jax.kit.means import check_unpaired_formula, chosen_pvalue, studentised_gaps
from c2st_jax.kit.modules import (
    MODULE,
    ROW_SHAPE,
    check_row_shape,
    feature_network,
    module_fields,
    with_module_fields,
    with_row_shape,
)
from c2st_jax.kit.pooled import Between, DistanceMethod, MMDs, PooledRows
from c2st_jax.numerics.distances import fold_upper_tiles, laplace_and_gaussian, manhattan_distances, squared_distances
from c2st_jax.numerics.linear import whitener
from c2st_jax.numerics.networks import Variables
from c2st_jax.numerics.pair_sums import EdgeCounts, count_edges
from c2st_jax.numerics.permutations import (
    PValue,
    between_samples,
    centred,
    draw_rows,
    group_means,
    permuted_sums,
    reaching_counts,
    relabellings,
    resampled_pvalue,
    sum_tolerance,
)
from c2st_jax.numerics.ranks import padded_keys
from c2st_jax.numerics.scaling import Scaler, whiten
from c2st_jax.numerics.tails import log_f_tail, log_normal_tail
from c2st_jax.numerics.training import train_by_epochs

__all__ = [
    "ALL_SCHEMES",
    "BOOLEAN",
    "FRACTION",
    "MAX_ROWS",
    "MODULE",
    "NONE",
    "PERMUTATIONS",
    "POSITIVE",
    "ROW_SHAPE",
    "Batch",
    "Between",
    "ClassifierTest",
    "Count",
    "Design",
    "Details",
    "DistanceMethod",
    "EcdfSumMethod",
    "EdgeCounts",
    "Field",
    "GraphMethod",
    "HasLengths",
    "HasWitness",
    "MMDs",
    "Message",
    "NamesDifferences",
    "Outcome",
    "PValue",
    "Padded",
    "PermutationMethod",
    "PooledRows",
    "PyTree",
    "ResamplingMethod",
    "Rescaling",
    "RestoresDetails",
    "RestoresStatistics",
    "Scaler",
    "Shape",
    "Strata",
    "Tie",
    "TunesWitness",
    "Variables",
    "as_float",
    "at",
    "at_least",
    "at_width",
    "between_samples",
    "centred",
    "check_one_feature",
    "check_row_shape",
    "check_split",
    "check_unpaired_formula",
    "chosen_pvalue",
    "count_edges",
    "draw_rows",
    "feature_network",
    "feature_room",
    "fold_blocks",
    "fold_upper_tiles",
    "group_means",
    "held_fixed",
    "in_blocks",
    "indices",
    "laplace_and_gaussian",
    "least",
    "length_in",
    "log_f_tail",
    "log_normal_tail",
    "manhattan_distances",
    "map_blocks",
    "masked",
    "matmul",
    "mean_along",
    "mean_of",
    "module_fields",
    "on_real_rows",
    "one_of",
    "padded_keys",
    "permuted_sums",
    "pytree",
    "random_normal",
    "random_uniform",
    "reaching_counts",
    "relabellings",
    "repeat",
    "report",
    "resampled_pvalue",
    "row_counts",
    "running_counts",
    "set_at",
    "squared_distances",
    "static",
    "studentised_gaps",
    "subkeys",
    "sum_tolerance",
    "traced",
    "train_by_epochs",
    "training_loop",
    "value_of",
    "whiten",
    "whitener",
    "widths_up_to",
    "with_module_fields",
    "with_row_shape",
    "xp",
    "zero_padding",
]
