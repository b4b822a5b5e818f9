"""The tests, and the names that stand for them.

Each but `NumpyMethod` is a frozen pytree, called as `method(key, x, y)` under `jit` and `vmap`.
"""

from c2st_jax.core.fields import suggest, with_fields
from c2st_jax.core.method import Method
from c2st_jax.core.protocols import WrapsCode
from c2st_jax.methods.custom import NumpyMethod, PermutationTest
from c2st_jax.methods.fused.method import Fused
from c2st_jax.methods.hotelling import Hotelling
from c2st_jax.methods.kernel.energy import Energy
from c2st_jax.methods.kernel.linear_mmd import LinearMMD
from c2st_jax.methods.kernel.mean_embedding import MeanEmbedding
from c2st_jax.methods.kernel.quadratic_mmd import QuadraticMMD
from c2st_jax.methods.kernel.smooth_cf import SmoothCF
from c2st_jax.methods.knn import KnnC2ST
from c2st_jax.methods.modern.anderson_darling import AndersonDarling
from c2st_jax.methods.modern.chen_qin import ChenQin
from c2st_jax.methods.modern.cramer_von_mises import CramerVonMises
from c2st_jax.methods.modern.edge_count import EdgeCount
from c2st_jax.methods.modern.mmd_agg import MMDAgg
from c2st_jax.methods.modern.mmd_cross import CrossMMD
from c2st_jax.methods.modern.mmd_deep import DeepMMD
from c2st_jax.methods.modern.mmd_fuse import MMDFuse
from c2st_jax.methods.modern.mmd_mahalanobis import MahalanobisMMD
from c2st_jax.methods.modern.mmd_nystrom import NystromMMD
from c2st_jax.methods.modern.neighbours import Neighbours
from c2st_jax.methods.modern.sliced_wasserstein import SlicedWasserstein
from c2st_jax.methods.modern.welch import Welch
from c2st_jax.methods.modern.zhang import Zhang
from c2st_jax.methods.neural import NeuralC2ST
from c2st_jax.methods.rank import KolmogorovSmirnov, Kuiper, MannWhitney
from c2st_jax.methods.selected import SelectedC2ST
from c2st_jax.methods.trees import TreeC2ST

__all__ = [
    "MODERN",
    "NAMES",
    "AndersonDarling",
    "ChenQin",
    "CramerVonMises",
    "CrossMMD",
    "DeepMMD",
    "EdgeCount",
    "Energy",
    "Fused",
    "Hotelling",
    "KnnC2ST",
    "KolmogorovSmirnov",
    "Kuiper",
    "LinearMMD",
    "MMDAgg",
    "MMDFuse",
    "MahalanobisMMD",
    "MannWhitney",
    "MeanEmbedding",
    "Neighbours",
    "NeuralC2ST",
    "NumpyMethod",
    "NystromMMD",
    "PermutationTest",
    "QuadraticMMD",
    "SelectedC2ST",
    "SlicedWasserstein",
    "SmoothCF",
    "TreeC2ST",
    "Welch",
    "Zhang",
    "by_name",
]


_MODERN: dict[str, Method] = {
    "mmd_fuse": MMDFuse(),
    "mmd_agg": MMDAgg(),
    "mmd_deep": DeepMMD(),
    "mmd_cross": CrossMMD(),
    "mmd_nystrom": NystromMMD(),
    "mmd_mahalanobis": MahalanobisMMD(),
    "edge_count": EdgeCount(),
    "neighbours": Neighbours(),
    "sliced_wasserstein": SlicedWasserstein(),
    "chen_qin": ChenQin(),
    "welch": Welch(),
    "anderson_darling": AndersonDarling(),
    "cramer_von_mises": CramerVonMises(),
    "zhang": Zhang(),
}
_METHODS: dict[str, Method] = {
    "auto": Fused(),
    "c2st_nn": NeuralC2ST(),
    "c2st_score": NeuralC2ST(statistic="score"),
    "c2st_knn": KnnC2ST(),
    "mmd_linear": LinearMMD(),
    "mmd_quadratic": QuadraticMMD(),
    "me": MeanEmbedding(),
    "me_grid": MeanEmbedding(steps=0),
    "scf": SmoothCF(),
    "scf_grid": SmoothCF(steps=0),
    "ks": KolmogorovSmirnov(),
    "kuiper": Kuiper(),
    "mann_whitney": MannWhitney(),
    "hotelling": Hotelling(),
    "energy": Energy(),
    "c2st_trees": TreeC2ST(),
    **_MODERN,
}
NAMES = tuple(_METHODS)
MODERN = tuple(_MODERN)
# Each of these names is a variant of an earlier one, from which this field sets it apart.
_VARIANTS = {"c2st_score": "statistic", "me_grid": "steps", "scf_grid": "steps"}


def by_name(name: str, **fields: object) -> Method:
    """Return the method object that a name stands for, with some of its fields changed.

    Args:
        name: one of `NAMES`.
        **fields: the fields to change.

    Returns:
        A method, for `two_sample_test`, `power` or your own `jit`.

    Examples:
        >>> import c2st_jax as cj
        >>> method = cj.methods.by_name("me_grid", n_locations=1)
        >>> type(method).__name__, method.steps, method.n_locations
        ('MeanEmbedding', 0, 1)
    """
    if name not in _METHODS:
        raise ValueError(f"Unknown method {name!r}. {suggest(name, NAMES)}")
    return with_fields(_METHODS[name], fields)


def name_of(method: object) -> str:
    """Return the name that comes closest to a method object, or else its function's or its class's own name."""
    if isinstance(method, WrapsCode):
        return method.label
    for name, default in reversed(_METHODS.items()):
        field = _VARIANTS.get(name)
        if type(method) is type(default) and (field is None or getattr(method, field) == getattr(default, field)):
            return name
    return getattr(method, "__name__", type(method).__name__)
