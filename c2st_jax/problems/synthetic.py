"""The synthetic problems of the papers, which JAX draws into a padded batch of n rows of x and then those of y."""

import math
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from c2st_jax.core.fields import BOOLEAN, FINITE, NON_NEGATIVE, POSITIVE, between, is_built_in, pytree, static, traced
from c2st_jax.core.limits import FEATURE_COUNT
from c2st_jax.core.primitives import at
from c2st_jax.core.problem import AbstractProblem
from c2st_jax.core.random import swap_or_not
from c2st_jax.core.sizes import Count, indices, most


@pytree
class Synthetic(AbstractProblem):
    """A problem of d features. JAX draws arrays with the rows first, so a row has the same numbers at any capacity."""

    revision: ClassVar[int] = 1
    if TYPE_CHECKING:

        @property
        def d(self) -> int: ...

    def feature_count(self, n: int, m: int) -> int:
        return int(self.d) if is_built_in(self) else super().feature_count(n, m)


def normal(key: Array, *shape: int) -> Array:
    return jax.random.normal(key, shape, jnp.float32)


def from_row(first: Count, capacity: int) -> Array:
    """Returns a (capacity, 1) mask of the rows from `first` on."""
    return (indices(capacity) >= first)[:, None]


def first_feature_of_y(n: Count, capacity: int, d: int) -> Array:
    return from_row(n, capacity) & (indices(d) == 0)[None]


def _standardised(rows: Array, marked: Array) -> Array:
    """Standardises every row by the mean and standard deviation of the `marked` rows."""
    count = marked.sum(dtype=jnp.float32)
    rows = rows / jnp.where(marked, jnp.abs(rows), 0).max(0, keepdims=True)  # Heavy tails would overflow the variance.
    rows -= jnp.where(marked, rows, 0).sum(0, keepdims=True) / count
    return rows * jax.lax.rsqrt(jnp.where(marked, rows**2, 0).sum(0, keepdims=True) / count)


def _on_a_grid(key: Array, rows: int, side: int, spacing: float) -> tuple[Array, Array]:
    """Returns random centres on a square grid around the origin, and standard normal noise."""
    centre_key, noise_key = jax.random.split(key)
    cells = jnp.floor(side * jax.random.uniform(centre_key, (rows, 2), jnp.float32))
    return (cells - (side - 1) / 2) * spacing, normal(noise_key, rows, 2)


@pytree
class GaussianNull(Synthetic):
    """N(0, I) against itself: the plainest check of a test's level.

    Attributes:
        d: the number of features.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> x, y = cj.problems.GaussianNull(d=3).sample(jax.random.key(0), 100, 50)
        >>> x.shape, y.shape
        ((100, 3), (50, 3))
    """

    d: int = static(default=1, rule=FEATURE_COUNT)

    def _has_one_law(self) -> bool:
        return True

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        return normal(key, capacity, self.d)


@pytree
class MeanShift(Synthetic):
    """N(0, I) against the same with `shift` added to the first feature.

    Attributes:
        d: the number of features.
        shift: the mean of y's first feature.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> x, y = cj.problems.MeanShift(d=2, shift=3.0).sample(jax.random.key(0), 1000, 1000)
        >>> [round(mean) for mean in y.mean(0).tolist()]
        [3, 0]

    References:
        A toy problem of Jitkrittum et al., Interpretable Distribution Features with Maximum Testing Power, 2016.
    """

    d: int = static(default=1, rule=FEATURE_COUNT)
    shift: float = traced(default=1.0, rule=FINITE)

    def _has_one_law(self) -> bool:
        return self.shift == 0

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        shifts = jnp.where(first_feature_of_y(n, capacity, self.d), jnp.float32(self.shift), 0)
        return normal(key, capacity, self.d) + shifts


@pytree
class VarianceShift(Synthetic):
    """N(0, I) against the same with the variance of the first feature multiplied by `ratio`.

    Attributes:
        d: the number of features.
        ratio: the variance of y's first feature.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> x, y = cj.problems.VarianceShift(d=2, ratio=9.0).sample(jax.random.key(0), 1000, 1000)
        >>> y.std(0).round().tolist()
        [3.0, 1.0]

    References:
        A toy problem of Jitkrittum et al., Interpretable Distribution Features with Maximum Testing Power, 2016.
    """

    d: int = static(default=1, rule=FEATURE_COUNT)
    ratio: float = traced(default=2.0, rule=POSITIVE)

    def _has_one_law(self) -> bool:
        return self.ratio == 1

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        spreads = jnp.where(first_feature_of_y(n, capacity, self.d), jnp.sqrt(jnp.float32(self.ratio)), 1)
        return normal(key, capacity, self.d) * spreads


@pytree
class StudentT(Synthetic):
    """N(0, 1) against Student's t with the same mean and variance, so that only the shape differs.

    As in the paper, each sample is standardised by its own mean and standard deviation. That makes its rows dependent,
    and the tests conservative.

    Attributes:
        df: the degrees of freedom of y. The larger, the harder the problem.
        iid: divide the t by its true standard deviation instead, so that rows are independent. It needs df > 2.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> x, y = cj.problems.StudentT(df=3).sample(jax.random.key(0), 1000, 1000)
        >>> round(float(y.std()), 2), bool(abs(y).max() > abs(x).max())
        (1.0, True)

    References:
        Lopez-Paz and Oquab, Revisiting Classifier Two-Sample Tests, 2017, Figure 1.
    """

    d: ClassVar[int] = 1

    df: float = traced(default=3.0, rule=POSITIVE)
    iid: bool = static(default=False, rule=BOOLEAN)

    def validate(self, n: int, m: int) -> None:
        super().validate(n, m)
        if self.iid and not isinstance(self.df, Array) and self.df <= 2:
            raise ValueError(f"StudentT has no variance at df={self.df}. Use df > 2, or iid=False.")

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        df = jnp.float32(self.df)
        u, v = jnp.split(jax.random.uniform(key, (capacity, 2), jnp.float32), 2, axis=1)
        # The polar method of Bailey (1994) needs no rejection loop. Its limit in df, for x, is Box and Muller's (1958).
        exponential = -2 * jnp.log1p(-u)
        cosine = jnp.cos(math.tau * v)
        is_y = from_row(n, capacity)
        rows = jnp.sqrt(jnp.where(is_y, df * jnp.expm1(exponential / df), exponential)) * cosine
        if self.iid:
            return jnp.where(is_y, rows * jnp.sqrt(1 - 2 / df), rows)
        is_padding = from_row(n + m, capacity)
        return jnp.where(is_y, _standardised(rows, is_y & ~is_padding), _standardised(rows, ~is_y))


@pytree
class Sinusoid(Synthetic):
    """A test of independence as a two-sample problem: (a, b) against (a, shuffled b).

    Here a ~ N(0, 1), and b = cos(frequency a) + noise N(0, 1). As in the paper, both columns are standardised and the
    two samples share their values. That makes the samples dependent, and the tests conservative.

    Attributes:
        frequency: the frequency of the cosine. The higher, the harder the problem.
        noise: the standard deviation of the noise in b.
        iid: make every row a fresh draw, with b standardised by its true moments.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> x, y = cj.problems.Sinusoid().sample(jax.random.key(0), 1000, 1000)
        >>> [bool(rows[abs(rows[:, 0]) < 0.5, 1].mean() > 0.5) for rows in (x, y)]  # b peaks at a = 0 in x alone
        [True, False]

    References:
        Lopez-Paz and Oquab, Revisiting Classifier Two-Sample Tests, 2017, Figure 1.
    """

    d: ClassVar[int] = 2

    frequency: float = traced(default=1.0, rule=POSITIVE)
    noise: float = traced(default=0.25, rule=NON_NEGATIVE)
    iid: bool = static(default=False, rule=BOOLEAN)

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        frequency = jnp.float32(self.frequency)
        noise = jnp.float32(self.noise)
        draw_key, shuffle_key = jax.random.split(key)
        place = indices(capacity)
        is_y = place >= n
        if self.iid:
            a, error, unrelated = normal(draw_key, capacity, 3).T
            b = jnp.cos(frequency * jnp.where(is_y, unrelated, a)) + noise * error
            # For standard normal a, cos(f a) has mean exp(-f^2 / 2) and variance (1 - exp(-f^2))^2 / 2.
            variance = jnp.expm1(-(frequency**2)) ** 2 / 2 + noise**2
            return jnp.stack([a, (b - jnp.exp(-(frequency**2) / 2)) / jnp.sqrt(variance)], 1)
        a, error = normal(draw_key, capacity, 2).T
        b = jnp.cos(frequency * a) + noise * error
        a, b = _standardised(jnp.stack([a, b], 1), ~from_row(most(n, m), capacity)).T
        a_row = jnp.where(is_y, place - n, place)
        b_row = jnp.where(is_y, swap_or_not(shuffle_key, a_row, most(n, m), capacity), place)
        return jnp.stack([at(a, a_row), at(b, b_row)], 1)


@pytree
class Blobs(Synthetic):
    """16 Gaussians centred on {-7.5, -2.5, 2.5, 7.5}^2, with covariance I against diag(ratio, 1).

    The difference is at a scale far below the spread of the data, so it needs a narrow kernel.

    Attributes:
        ratio: the variance of each of y's Gaussians along the first feature.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> x, y = cj.problems.Blobs(ratio=2.0).sample(jax.random.key(0), 1000, 1000)
        >>> x.std(0).round().tolist(), y.std(0).round().tolist()
        ([6.0, 6.0], [6.0, 6.0])

    References:
        A toy problem of Jitkrittum et al., Interpretable Distribution Features with Maximum Testing Power, 2016.
    """

    d: ClassVar[int] = 2

    ratio: float = traced(default=2.0, rule=POSITIVE)

    def _has_one_law(self) -> bool:
        return self.ratio == 1

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        centres, noise = _on_a_grid(key, capacity, 4, 5.0)
        return centres + noise * jnp.where(first_feature_of_y(n, capacity, 2), jnp.sqrt(jnp.float32(self.ratio)), 1)


@pytree
class Mixture(Synthetic):
    """Four unit Gaussians centred on (+-20, +-20). In y, one of them has standard deviation `sigma`.

    Attributes:
        sigma: the standard deviation of y's Gaussian at (20, 20).
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> x, y = cj.problems.Mixture(sigma=2.0).sample(jax.random.key(0), 1000, 1000)
        >>> [round(float(rows[(rows > 0).all(1)].std())) for rows in (x, y)]
        [1, 2]

    References:
        The `mmdfuse` suite, of Biggs, Schrab and Gretton, 2023.
    """

    d: ClassVar[int] = 2

    sigma: float = traced(default=1.5, rule=POSITIVE)

    def _has_one_law(self) -> bool:
        return self.sigma == 1

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        centres, noise = _on_a_grid(key, capacity, 2, 40.0)
        changed = from_row(n, capacity) & (centres > 0).all(1, keepdims=True)
        return centres + noise * jnp.where(changed, jnp.float32(self.sigma), 1)


@pytree
class PerturbedUniform(Synthetic):
    """Uniform on [0, 1]^d against the same with smooth bumps in its density.

    Each of the 2^d half-cubes holds a product of bump pairs, with a sign that is redrawn every trial.

    Attributes:
        d: the number of features.
        amplitude: the height of the bumps, from 0 to 1.
        pooled: deal the rows of both samples out afresh, so that the null is true. `null()` sets it.

    Examples:
        >>> import jax, c2st_jax as cj
        >>> x, y = cj.problems.PerturbedUniform(amplitude=1.0).sample(jax.random.key(0), 1000, 1000)
        >>> cj.two_sample_test(x, y, "ks").pvalue < 0.05
        True

    References:
        Schrab et al., 2023, as used in the `mmdfuse` suite.
    """

    d: int = static(default=1, rule=FEATURE_COUNT)
    amplitude: float = traced(default=0.5, rule=between(0, 1))

    def _has_one_law(self) -> bool:
        return self.amplitude == 0

    def draw(self, key: Array, n: Count, m: Count, capacity: int) -> Array:
        draw_key, sign_key = jax.random.split(key)
        uniform = jax.random.uniform(draw_key, (capacity, self.d + 1), jnp.float32)
        points, coin = uniform[:, 1:], uniform[:, 0]
        # Each quarter of an axis holds the bump exp(1 - 1 / (1 - t^2)) for t in (-1, 1), with alternating signs.
        quarter = jnp.floor(4 * points)
        offset = 2 * (4 * points - quarter) - 1
        bumps = (1 - 2 * (quarter % 2)) * jnp.exp(1 - 1 / jnp.maximum(1 - offset**2, 1e-6))
        # Beyond 16 features the bumps' product is negligible, so half-cubes may share a sign.
        bits = min(self.d, 16)
        cube = ((points[:, :bits] >= 0.5) << jnp.arange(bits, dtype=jnp.int32)[None]).sum(1)
        signs = jax.random.rademacher(sign_key, (2**bits,), jnp.float32)
        excess = jnp.float32(self.amplitude) * signs[cube] * bumps.prod(1)
        # A quarter-step along the first feature flips the bump's sign. Moving a point of a trough there
        # with probability |excess| gives the density exactly, with no rejection loop.
        step = 0.25 * (1 - 2 * (quarter[:, 0] % 2))
        moved = first_feature_of_y(n, capacity, self.d) & (coin < -excess)[:, None]
        return points + jnp.where(moved, step[:, None], 0)
