"""The synthetic problems that NumPy draws. They need no compiling, so a suite may have hundreds.

`AwkwardNull` checks a test's level. The others are the problems of the published suites: five in several features,
and in `OneFeature` the twenty case studies of Rolke's R2sample.
"""

import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
import scipy
from numpy.random import Generator

from c2st_jax.core.fields import FINITE, NON_NEGATIVE, NONE, POSITIVE, Rule, between, one_of, pytree, static, traced
from c2st_jax.core.limits import FEATURE_COUNT
from c2st_jax.core.problem import HostProblem
from c2st_jax.problems.synthetic import Synthetic

Law = Callable[[Generator, int, float], np.ndarray]  # It draws so many values, given the parameter `a`.

_BLOB_VARIANCE = 0.03
_BLOB_COVARIANCES = np.array([-0.020, -0.022, -0.024, -0.026, 0, 0.020, 0.022, 0.024, 0.026])
_SHARE = between(0, 1)
_GRID = np.linspace(0, 1, 4097)
_AWKWARD_LAWS: dict[str, Callable[[Generator, tuple[int, int]], np.ndarray]] = {
    "ties": lambda rng, shape: rng.integers(3, size=shape).astype(float),
    "rare": lambda rng, shape: (rng.random(shape) < 0.05).astype(float),
    "cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "skewed": lambda rng, shape: rng.lognormal(0, 1.5, shape),
    "collinear": lambda rng, shape: rng.normal(size=(shape[0], 1)) + 0.1 * rng.normal(size=shape),
}
# The first word of a kind of `OneFeature` names the law of x.
_LAWS: dict[str, Law] = {
    "uniform": lambda rng, n, a: rng.random(n),
    "beta22": lambda rng, n, a: rng.beta(2, 2, n),
    "normal": lambda rng, n, a: rng.normal(size=n),
    "exponential": lambda rng, n, a: rng.exponential(size=n),
    "gamma": lambda rng, n, a: rng.gamma(a, size=n),
    "chisquare": lambda rng, n, a: rng.chisquare(5, n),
}


@pytree
class HostSynthetic(Synthetic, HostProblem):
    """A problem of d features, which is drawn with `sample_on_host(rng, n, m)`."""

    def sample_on_host(self, rng: Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        self.validate(n, m)
        return super().sample_on_host(rng, n, m)


@pytree
class AwkwardNull(HostSynthetic):
    """One law against itself, of a kind on which a careless test rejects too often.

    Attributes:
        kind: each feature's law. "ties" is 0, 1 or 2. "rare" is 1 in a twentieth of the rows, and otherwise 0.
            "cauchy" is Cauchy's, and "skewed" is lognormal with sigma 1.5. "collinear" is one Gaussian that all the
            features share, with a little noise.
        d: the number of features.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = cj.problems.AwkwardNull("ties").sample_on_host(np.random.default_rng(0), 100, 100)
        >>> np.unique(x).tolist()
        [0.0, 1.0, 2.0]
    """

    kind: str = static(default="ties", rule=one_of(*_AWKWARD_LAWS))
    d: int = static(default=1, rule=FEATURE_COUNT)

    def _has_one_law(self) -> bool:
        return True

    def draw_on_host(self, rng: Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        rows = _AWKWARD_LAWS[self.kind](rng, (n + m, self.d))
        return rows[:n], rows[n:]


@pytree
class TiltedBlobs(HostSynthetic):
    """Nine Gaussians of variance 0.03 on {0, 1, 2}^2. In y, each has its own covariance, from -0.026 to 0.026.

    Attributes:
        tilt: multiplies those covariances. At 0 the samples have one law.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = cj.problems.TiltedBlobs().sample_on_host(np.random.default_rng(0), 1000, 1000)
        >>> [bool(abs(np.corrcoef(rows[(rows < 0.5).all(1)].T)[0, 1]) > 0.5) for rows in (x, y)]  # the first blob
        [False, True]

    References:
        The `blob` suite, of English, Fukumizu and Suzuki, arXiv 2610.08277.
    """

    d: ClassVar[int] = 2

    tilt: float = traced(default=1.0, rule=between(0, 1.15))

    def _has_one_law(self) -> bool:
        return self.tilt == 0

    def draw_on_host(self, rng: Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        modes = rng.integers(9, size=n + m)
        a, b = rng.normal(size=(2, n + m))
        correlations = np.where(np.arange(n + m) < n, 0, self.tilt * _BLOB_COVARIANCES[modes] / _BLOB_VARIANCE)
        noise = np.stack([a, correlations * a + np.sqrt(1 - correlations**2) * b], 1)
        rows = np.stack(np.divmod(modes, 3), 1) + math.sqrt(_BLOB_VARIANCE) * noise
        return rows[:n], rows[n:]


def _autoregressive_normal(rng: Generator, rows: int, d: int, correlation: float) -> np.ndarray:
    """Draws rows that are each a stationary AR(1) series, so features i and j have covariance correlation^|i - j|."""
    features = rng.normal(size=(d, rows))
    if correlation:
        for j in range(1, d):
            features[j] = correlation * features[j - 1] + math.sqrt(1 - correlation**2) * features[j]
    return features.T


@pytree
class Elliptical(HostSynthetic):
    """N(0, S) against N(shift, ratio S), where S has the entries correlation ** |i - j|, with optional heavy tails.

    Attributes:
        d: the number of features.
        ratio: multiplies y's covariance.
        shift: added to every feature of y.
        correlation: the correlation between neighbouring features.
        heavy_share: the chance that a row of either sample has heavy tails instead, with that matrix as its scale.
        tails: the law of such rows: "t", with 10 degrees of freedom, or "laplace".
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = cj.problems.Elliptical(d=3, ratio=4.0).sample_on_host(np.random.default_rng(0), 1000, 1000)
        >>> y.std(0).round().tolist()
        [2.0, 2.0, 2.0]

    References:
        The `mmmd` suite, of Chatterjee and Bhattacharya.
    """

    d: int = static(default=10, rule=FEATURE_COUNT)
    ratio: float = traced(default=1.25, rule=POSITIVE)
    shift: float = traced(default=0.0, rule=FINITE)
    correlation: float = traced(default=0.0, rule=between(-1, 1))
    heavy_share: float = traced(default=0.0, rule=between(0, 1))
    tails: str = static(default="t", rule=one_of("t", "laplace"))

    def _has_one_law(self) -> bool:
        return self.shift == 0 and self.ratio == 1

    def draw_on_host(self, rng: Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        rows = _autoregressive_normal(rng, n + m, self.d, self.correlation)
        # Both t and Laplace's law are scale mixtures of the normal (Andrews and Mallows, 1974).
        variances = 10 / rng.chisquare(10, n + m) if self.tails == "t" else rng.exponential(size=n + m)
        rows *= np.sqrt(np.where(rng.random(n + m) < self.heavy_share, variances, 1))[:, None]
        return rows[:n], self.shift + math.sqrt(self.ratio) * rows[n:]


@pytree
class SparseChange(HostSynthetic):
    """N(0, I) against the same with another mean and spread in the first tenth of the features.

    Attributes:
        d: the number of features.
        shift: the mean of those features in y.
        spread: their standard deviation in y.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = cj.problems.SparseChange(d=20, spread=2.0).sample_on_host(np.random.default_rng(0), 1000, 1000)
        >>> y.std(0).round()[:4].tolist()
        [2.0, 2.0, 1.0, 1.0]

    References:
        The `kdca` suite, from github.com/yuhaoli-academic/TwoSample_KDCA.
    """

    d: int = static(default=50, rule=FEATURE_COUNT)
    shift: float = traced(default=0.0, rule=FINITE)
    spread: float = traced(default=1.3, rule=POSITIVE)

    def _has_one_law(self) -> bool:
        return self.shift == 0 and self.spread == 1

    def draw_on_host(self, rng: Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        rows = rng.normal(size=(n + m, self.d))
        changed = max(self.d // 10, 1)
        rows[n:, :changed] = self.shift + self.spread * rows[n:, :changed]
        return rows[:n], rows[n:]


@pytree
class SparseTails(HostSynthetic):
    """N(0, I), except that in x the last tenth of the features are independent Student's t.

    Attributes:
        d: the number of features.
        df: the degrees of freedom of the t.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = cj.problems.SparseTails(d=20, df=2.0).sample_on_host(np.random.default_rng(0), 1000, 1000)
        >>> np.flatnonzero(abs(x).max(0) > 8).tolist()
        [18, 19]

    References:
        The `kdca` suite, from github.com/yuhaoli-academic/TwoSample_KDCA.
    """

    d: int = static(default=50, rule=FEATURE_COUNT)
    df: float = traced(default=5.0, rule=POSITIVE)

    def draw_on_host(self, rng: Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        rows = rng.normal(size=(n + m, self.d))
        changed = max(self.d // 10, 1)
        rows[:n, -changed:] = rng.standard_t(self.df, (n, changed))
        return rows[:n], rows[n:]


@pytree
class HeavyNoise(HostSynthetic):
    """0.8 N(0, S) + 0.2 t5 against 0.8 N(shift, ratio S) + 0.2 t3, where S has the entries 0.5 ** |i - j|.

    These are sums, with an independent t in each feature, so the samples differ at any shift and ratio.

    Attributes:
        d: the number of features.
        shift: the mean of y's Gaussian in every feature.
        ratio: multiplies the covariance of y's Gaussian.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = cj.problems.HeavyNoise(d=3, shift=5.0).sample_on_host(np.random.default_rng(0), 1000, 1000)
        >>> y.mean(0).round().tolist()
        [4.0, 4.0, 4.0]

    References:
        The `kdca` suite, from github.com/yuhaoli-academic/TwoSample_KDCA.
    """

    d: int = static(default=50, rule=FEATURE_COUNT)
    shift: float = traced(default=0.0, rule=FINITE)
    ratio: float = traced(default=1.1, rule=POSITIVE)

    def draw_on_host(self, rng: Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        rows = _autoregressive_normal(rng, n + m, self.d, 0.5)
        x, y = rows[:n], self.shift + math.sqrt(self.ratio) * rows[n:]
        return 0.8 * x + 0.2 * rng.standard_t(5, x.shape), 0.8 * y + 0.2 * rng.standard_t(3, y.shape)


def _with_density(density: Callable[[np.ndarray, float], np.ndarray]) -> Law:
    """Returns the law on [0, 1] with this density, which is drawn by inverting its integral over a fine grid."""

    def draw(rng: Generator, rows: int, a: float) -> np.ndarray:
        masses = np.cumsum(np.r_[0, density((_GRID[1:] + _GRID[:-1]) / 2, a)])
        return np.interp(rng.random(rows) * masses[-1], masses, _GRID)

    return draw


def _mixed(usual: str, other: Law, count: Callable[[int, float], int] = lambda n, a: math.ceil(n * a - 1e-9)) -> Law:
    """Returns a mixture in which `count(rows, a)` rows, by default the share a rounded up, come from the other law."""

    def draw(rng: Generator, rows: int, a: float) -> np.ndarray:
        others = min(count(rows, a), rows)
        return rng.permutation(np.r_[_LAWS[usual](rng, rows - others, a), other(rng, others, a)])

    return draw


def _bump(rng: Generator, rows: int, a: float) -> np.ndarray:
    return rng.normal(0.5, 0.05, rows)


def _both_tails(rng: Generator, rows: int, a: float) -> np.ndarray:
    return rng.uniform(3, 5, rows) * (-1) ** np.arange(rows)


def _bounded_t(rng: Generator, rows: int, df: float) -> np.ndarray:
    """Draws Student's t, truncated to [-6, 6]."""
    tail = scipy.special.stdtr(df, -6)
    return scipy.special.stdtrit(df, rng.uniform(tail, 1 - tail, rows))


class _YLaw(NamedTuple):
    """The law of y. `value` is the published parameter, and at `null`, if there is one, the law is that of x."""

    y: Law
    value: float
    rule: Rule
    null: float | None = 0


_KINDS = {
    "uniform.linear": _YLaw(_with_density(lambda t, a: 1 - a + 2 * a * t), 0.292, _SHARE),
    "uniform.quadratic": _YLaw(_with_density(lambda t, a: 1 + a * (t - 0.5) ** 2), 4.0, NON_NEGATIVE),
    "uniform.sine": _YLaw(_with_density(lambda t, a: 1 + a * np.sin(4 * np.pi * t)), 0.379, _SHARE),
    "uniform.triangular": _YLaw(_with_density(lambda t, a: 1 - a + 4 * a * np.minimum(t, 1 - t)), 0.375, _SHARE),
    "uniform.uniformmixture": _YLaw(_with_density(lambda t, a: np.where(t > 0.5, a, 1 - a)), 0.608, _SHARE, null=0.5),
    "uniform.betamixture": _YLaw(_mixed("uniform", _LAWS["beta22"], lambda n, a: round(a * n)), 0.467, _SHARE),
    "uniform.bump": _YLaw(_mixed("uniform", _bump), 0.125, _SHARE),
    "beta22.betaaa": _YLaw(lambda rng, n, a: rng.beta(a, a, n), 2.667, POSITIVE, null=2),
    "beta22.beta2a": _YLaw(lambda rng, n, a: rng.beta(2, a, n), 2.333, POSITIVE, null=2),
    "normal.shift": _YLaw(lambda rng, n, a: rng.normal(a, 1, n), 0.183, FINITE),
    "normal.stretch": _YLaw(lambda rng, n, a: rng.normal(0, a, n), 1.167, POSITIVE, null=1),
    "normal.t": _YLaw(_bounded_t, 7.0, POSITIVE, null=None),
    "normal.normalmixture": _YLaw(lambda rng, n, a: rng.permutation(rng.normal(np.resize([a, -a], n))), 0.583, FINITE),
    "normal.outlier1": _YLaw(_mixed("normal", lambda rng, n, a: rng.normal(5, 1, n)), 0.017, _SHARE),
    "normal.outlier2": _YLaw(_mixed("normal", _both_tails, lambda n, a: 2 * round(a * n / 2)), 0.025, _SHARE),
    # A gamma or Weibull law of shape 1 is exponential, so these two differ from x in scale alone.
    "exponential.gamma": _YLaw(lambda rng, n, a: rng.exponential(1 / a, n), 1.188, POSITIVE, null=1),
    "exponential.weibull": _YLaw(lambda rng, n, a: rng.exponential(a, n), 1.2, POSITIVE, null=1),
    "exponential.bump": _YLaw(_mixed("exponential", _bump), 0.112, _SHARE),
    "gamma.normal": _YLaw(_LAWS["normal"], 11.06, POSITIVE, null=None),
    "chisquare.noncentral": _YLaw(lambda rng, n, a: rng.noncentral_chisquare(5, a, n), 0.625, NON_NEGATIVE),
}


@pytree
class OneFeature(HostSynthetic):
    """Twenty differences in one feature, from a shift to a few outliers.

    In "gamma.normal", y has the sample mean and deviation of x, so the samples are dependent.

    Attributes:
        kind: the law of x, a dot, and how y differs. After "uniform": "linear", "quadratic", "sine", "triangular",
            "uniformmixture", "betamixture" or "bump". After "beta22": "betaaa" or "beta2a". After "normal": "shift",
            "stretch", "t", "normalmixture", "outlier1" or "outlier2". After "exponential": "gamma", "weibull" or
            "bump". The last two are "gamma.normal" and "chisquare.noncentral".
        value: the parameter that sets how much y differs; by default the published one.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import numpy as np, c2st_jax as cj
        >>> x, y = cj.problems.OneFeature("normal.shift", 3.0).sample_on_host(np.random.default_rng(0), 1000, 1000)
        >>> round(y.mean() - x.mean())
        3

    References:
        The `one_feature` suite, from Rolke's R2sample.
    """

    d: ClassVar[int] = 1

    kind: str = static(default="normal.shift", rule=one_of(*_KINDS))
    value: float | None = traced(default=None, rule=FINITE | NONE)

    def _has_one_law(self) -> bool:
        return self.value is not None and self.value == _KINDS[self.kind].null

    def validate(self, n: int, m: int) -> None:
        super().validate(n, m)
        (_KINDS[self.kind].rule | NONE).check(f"The value of {self.kind!r}", self.value)

    def draw_on_host(self, rng: Generator, n: int, m: int) -> tuple[np.ndarray, np.ndarray]:
        kind = _KINDS[self.kind]
        value = kind.value if self.value is None else self.value
        x = _LAWS[self.kind.partition(".")[0]](rng, n, value)[:, None]
        y = kind.y(rng, m, value)[:, None]
        if self.kind == "gamma.normal":
            y = x.mean() + x.std(ddof=min(n - 1, 1)) * y
        return x, y
