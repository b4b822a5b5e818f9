"""Lists many kinds of difference, each with one `size` that makes it easier to find."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_breast_cancer

from bench.support.real_data import face_problems, nips_problems, read_higgs
from c2st_jax.problems import Blobs, MeanShift, NumpySampler, Sinusoid, StudentT, VarianceShift

Samples = tuple[np.ndarray, np.ndarray]


class Difference(NamedTuple):
    """`problem` makes the problem of a size, and the search for a size starts between the two `sizes`."""

    name: str
    n: int
    d: int
    problem: Callable[[float], object]
    sizes: tuple[float, float]
    m: int | None = None
    rivals: tuple[str, ...] = ()  # the tests that suit it, if not all are tried
    is_real: bool = False


def _changed(
    change: Callable[..., np.ndarray], d: int, rng: np.random.Generator, n: int, m: int, size: float
) -> Samples:
    """Draw both samples as `change(normal rows, a uniform column, size)`, with a size of 0 for x."""
    z = rng.normal(size=(n + m, d))
    u = rng.uniform(size=(n + m, 1))
    return change(z[:n], u[:n], 0.0), change(z[n:], u[n:], size)


def _mixed(usual: np.ndarray, other: np.ndarray, rng: np.random.Generator, n: int, m: int, size: float) -> Samples:
    """Draw disjoint sets of the usual rows, and replace a share of y's by other rows."""
    kept = rng.choice(len(usual), n + m, replace=False)
    count = min(rng.binomial(m, size), len(other))
    added = other[rng.choice(len(other), count, replace=False)]
    return usual[kept[:n]], np.concatenate([usual[kept[n + count :]], added])


def _sampled(function: Callable[..., Samples], *fixed: object) -> Callable[[float], NumpySampler]:
    return lambda size: NumpySampler(functools.partial(function, *fixed), {"size": size})


def _on_a_curve(z: np.ndarray, u: np.ndarray, size: float) -> np.ndarray:
    """Put the rows near a closed curve, along which y's density waves."""
    angle = 2 * np.pi * u + size / 4 * np.sin(8 * np.pi * u)
    features = np.arange(z.shape[1])
    return np.cos(angle * (1 + features % 3) + features**2) + 0.2 * z


def _with_factors(z: np.ndarray, u: np.ndarray, size: float) -> np.ndarray:
    """Add three strong shared factors, and small shifts of mixed signs."""
    features = np.arange(z.shape[1])
    return z + z[:, :3] @ np.cos(np.outer([1, 2, 5], features)) + size * np.sin(features**2)


_CHANGES: list[tuple[str, int, Callable[..., np.ndarray], tuple[float, float]]] = [
    ("Logistic shift", 1, lambda z, u, s: np.log(u / (1 - u)) + s, (0.1, 1)),
    ("Skewness", 1, lambda z, u, s: (z + s * (z**2 - 1)) / (1 + 2 * s**2) ** 0.5, (0.05, 0.5)),
    ("Shift in a mixture", 3, lambda z, u, s: z + 3 * (u < 0.4) + s * np.array([1, -1, 0]), (0.05, 0.6)),
    ("Ring radius", 3, lambda z, u, s: 0.2 * z + (1 + s) * np.cos(2 * np.pi * u + [0, 1.57, 0.8]), (0.01, 0.5)),
    ("Dense small shifts", 10, lambda z, u, s: z + s * np.cos(np.arange(10)), (0.04, 0.4)),
    ("Dense small shifts", 50, lambda z, u, s: z + s * np.cos(np.arange(50)), (0.03, 0.3)),
    ("Dense shifts under shared factors", 50, _with_factors, (0.03, 0.3)),
    ("Shift in 3 lognormal features", 50, lambda z, u, s: np.exp(z + s * (np.arange(50) < 3)), (0.1, 1)),
    ("Neighbours' correlation", 10, lambda z, u, s: (z + s * np.roll(z, 1, 1)) / (1 + s**2) ** 0.5, (0.1, 1)),
    ("Heavier tails", 10, lambda z, u, s: z * (1 - 2 * s) ** 0.5 * (1 - u) ** -s, (0.04, 0.45)),
    ("Heavier tails", 50, lambda z, u, s: z * (1 - 2 * s) ** 0.5 * (1 - u) ** -s, (0.02, 0.4)),
    ("Contamination by wide rows", 10, lambda z, u, s: np.where(u < s, 3 * z, z), (0.01, 0.4)),
    ("Contamination by shifted rows", 50, lambda z, u, s: np.where(u < s, z + 0.8, z), (0.01, 0.3)),
    ("Density along a curve", 50, _on_a_curve, (0.1, 1)),
]


def _real(data: Path) -> Iterator[tuple[str, int, np.ndarray, np.ndarray]]:
    """Yield a name, the rows of a sample, the usual rows, and the other rows that are mixed into y."""
    rows, benign = load_breast_cancer(return_X_y=True)
    yield "Malignant among benign tumours", 170, rows[benign == 1], rows[benign == 0]
    events, is_signal = read_higgs(data)
    yield "HIGGS signal among background", 1000, events[~is_signal], events[is_signal]
    for real in (*nips_problems(data), *face_problems(data)):
        if real.name in ("Bayes-Neuro", "Neutral-Smile"):
            yield f"{real.name}, second among first", 200, real.x, real.y


def differences(data: Path) -> Iterator[Difference]:
    for n in (200, 2000):
        yield Difference("Figure 1: Student, df", n, 1, lambda s: StudentT(df=1 / s), (0.04, 0.6))
        yield Difference("Figure 1: sinusoid, noise", n, 2, lambda s: Sinusoid(noise=1 / s), (0.1, 4))
    yield Difference("Sinusoid, frequency", 2000, 2, lambda s: Sinusoid(frequency=1 / s), (0.012, 0.04))
    yield Difference("Blobs", 200, 2, lambda s: Blobs(ratio=1 + s), (1, 30))
    for d in (1, 3, 50, 500):
        yield Difference("Mean of one feature", 200, d, functools.partial(MeanShift, d), (0.1, 2))
    for d in (50, 500):
        yield Difference("Variance of one feature", 200, d, lambda s, d=d: VarianceShift(d, 1 + s), (1, 60))
    yield Difference("Mean of one feature", 1000, 10, functools.partial(MeanShift, 10), (0.1, 2), m=50)
    for name, d, change, sizes in _CHANGES:
        yield Difference(name, 200, d, _sampled(_changed, change, d), sizes)
    for name, n, usual, other in _real(data):
        yield Difference(name, n, usual.shape[1], _sampled(_mixed, usual, other), (0.02, 1), is_real=True)


def _shifted(signs: np.ndarray, z: np.ndarray, u: np.ndarray, size: float) -> np.ndarray:
    return z + size * signs


def _in_clusters(centres: np.ndarray, z: np.ndarray, u: np.ndarray, size: float) -> np.ndarray:
    return centres[(u[:, 0] * len(centres)).astype(int)] + (1 + size) * z


def dense_differences() -> Iterator[Difference]:
    """Yield small shifts of every feature, and small changes of scale within normal clusters."""
    rng = np.random.default_rng(0)
    for d, n in (3, 200), (20, 200), (200, 100), (1000, 100):
        for name, signs in ("Shifts of one sign", np.ones(d)), ("Shifts of either sign", (-1.0) ** np.arange(d)):
            problem = _sampled(_changed, functools.partial(_shifted, signs), d)
            usual = 3.5 * n**-0.5 * d**-0.3
            yield Difference(name, n, d, problem, (usual / 2, usual * 2), rivals=("hotelling", "chen_qin", "energy"))
    for d, n in (200, 50), (1000, 100):
        for count in (1, 4, 10):
            problem = _sampled(_changed, functools.partial(_in_clusters, rng.normal(0, 2, (count, d))), d)
            name, usual = f"Scale, in {count} cluster{'s' * (count > 1)}", 3 / (n * d) ** 0.5
            yield Difference(name, n, d, problem, (usual / 2, usual * 3), rivals=("edge_count", "mmd_mahalanobis"))
