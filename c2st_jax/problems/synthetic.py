"""The synthetic problems of the papers."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from c2st_jax.core import pytree, static, traced
from c2st_jax.core.rules import BOOLEAN, FINITE, NON_NEGATIVE, POSITIVE, at_least, between
from c2st_jax.numerics.shuffles import choose
from c2st_jax.problems.base import BaseProblem


def _normal(key: Array, *shape: int) -> Array:
    return jax.random.normal(key, shape, jnp.float32)


def _standardised(rows: Array) -> Array:
    rows = rows / jnp.abs(rows).max(0, keepdims=True)  # heavy tails would overflow the variance
    return (rows - rows.mean(0, keepdims=True)) / rows.std(0, keepdims=True)


@pytree
class GaussianNull(BaseProblem):
    """N(0, I) against itself."""

    d: int = static(default=1, rule=at_least(1))

    def _draw(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        rows = _normal(key, n + m, self.d)
        return rows[:n], rows[n:]


@pytree
class MeanShift(BaseProblem):
    """N(0, I) against the same with `shift` added to the first feature."""

    d: int = static(default=1, rule=at_least(1))
    shift: float = traced(default=1.0, rule=FINITE)

    def _draw(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        rows = _normal(key, n + m, self.d)
        return rows[:n], rows[n:].at[:, 0].add(jnp.float32(self.shift))


@pytree
class VarianceShift(BaseProblem):
    """N(0, I) against the same with the variance of the first feature multiplied by `ratio`."""

    d: int = static(default=1, rule=at_least(1))
    ratio: float = traced(default=2.0, rule=POSITIVE)

    def _draw(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        rows = _normal(key, n + m, self.d)
        return rows[:n], rows[n:].at[:, 0].multiply(jnp.sqrt(jnp.float32(self.ratio)))


@pytree
class StudentT(BaseProblem):
    """N(0, 1) against Student's t, each standardised by its own sample mean and standard deviation.

    That is the paper's protocol, and it makes the rows of a sample dependent, which makes the tests
    conservative. With `iid=True` the t is divided by its true standard deviation, which needs df > 2.
    """

    df: float = traced(default=3.0, rule=POSITIVE)
    iid: bool = static(default=False, rule=BOOLEAN)

    def validate(self, n: int, m: int) -> None:
        super().validate(n, m)
        if self.iid and not isinstance(self.df, Array) and self.df <= 2:
            raise ValueError(f"StudentT has no variance at df={self.df}. Use df > 2, or iid=False.")

    def _draw(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        df = jnp.float32(self.df)
        u, v = jax.random.uniform(key, (2, n + m, 1), jnp.float32)
        # Bailey's polar method is exact and has no rejection loop. Its limit in df is Box and Muller's.
        exponential, cosine = -2 * jnp.log1p(-u), jnp.cos(math.tau * v)
        x = jnp.sqrt(exponential[:n]) * cosine[:n]
        y = jnp.sqrt(df * jnp.expm1(exponential[n:] / df)) * cosine[n:]
        return (x, y * jnp.sqrt(1 - 2 / df)) if self.iid else (_standardised(x), _standardised(y))


@pytree
class Sinusoid(BaseProblem):
    """(a, b) against (a, shuffled b), where a ~ N(0, 1) and b = cos(frequency a) + noise N(0, 1).

    As in the paper, both columns are standardised and the two samples share their values, so the samples
    are dependent, which makes the tests conservative. With `iid=True` every row is a fresh draw, and b is
    standardised by its true moments.
    """

    frequency: float = traced(default=1.0, rule=POSITIVE)
    noise: float = traced(default=0.25, rule=NON_NEGATIVE)
    iid: bool = static(default=False, rule=BOOLEAN)

    def _draw(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        frequency, noise = jnp.float32(self.frequency), jnp.float32(self.noise)
        draw_key, shuffle_key = jax.random.split(key)
        size = n + 2 * m if self.iid else max(n, m)
        a, error = _normal(draw_key, 2, size)
        b = jnp.cos(frequency * a) + noise * error
        if self.iid:
            variance = jnp.expm1(-(frequency**2)) ** 2 / 2 + noise**2
            b = (b - jnp.exp(-(frequency**2) / 2)) / jnp.sqrt(variance)
            return jnp.stack([a[:n], b[:n]], 1), jnp.stack([a[n : n + m], b[n + m :]], 1)
        joint = _standardised(jnp.stack([a, b], 1))
        return joint[:n], jnp.stack([joint[:m, 0], joint[choose(shuffle_key, size, m), 1]], 1)


def _on_a_grid(key: Array, rows: int, side: int, spacing: float) -> tuple[Array, Array]:
    """Random centres on a square grid around the origin, and standard normal noise."""
    centre_key, noise_key = jax.random.split(key)
    cells = jnp.floor(side * jax.random.uniform(centre_key, (rows, 2), jnp.float32))
    return (cells - (side - 1) / 2) * spacing, _normal(noise_key, rows, 2)


@pytree
class Blobs(BaseProblem):
    """16 Gaussians centred on {-7.5, -2.5, 2.5, 7.5}^2, with covariance I against diag(ratio, 1)."""

    ratio: float = traced(default=2.0, rule=POSITIVE)

    def _draw(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        centres, noise = _on_a_grid(key, n + m, 4, 5.0)
        rows = centres + noise.at[n:, 0].multiply(jnp.sqrt(jnp.float32(self.ratio)))
        return rows[:n], rows[n:]


@pytree
class Mixture(BaseProblem):
    """Four unit Gaussians centred on (+-20, +-20). In y, one has standard deviation `sigma`."""

    sigma: float = traced(default=1.5, rule=POSITIVE)

    def _draw(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        centres, noise = _on_a_grid(key, n + m, 2, 40.0)
        spread = jnp.where((centres[n:] > 0).all(1, keepdims=True), jnp.float32(self.sigma), 1)
        return centres[:n] + noise[:n], centres[n:] + spread * noise[n:]


@pytree
class PerturbedUniform(BaseProblem):
    """Uniform on [0, 1]^d against the same with smooth bumps of height `amplitude` (Schrab et al., 2023).

    Each of the 2^d half-cubes holds a product of bump pairs, with a sign that is redrawn every trial.
    """

    d: int = static(default=1, rule=at_least(1))
    amplitude: float = traced(default=0.5, rule=between(0, 1))

    def _draw(self, key: Array, n: int, m: int) -> tuple[Array, Array]:
        draw_key, sign_key = jax.random.split(key)
        uniform = jax.random.uniform(draw_key, (n + m, self.d + 1), jnp.float32)
        x, y, coin = uniform[:n, 1:], uniform[n:, 1:], uniform[n:, 0]
        quarter = jnp.floor(4 * y)
        offset = 2 * (4 * y - quarter) - 1
        bumps = (1 - 2 * (quarter % 2)) * jnp.exp(1 - 1 / jnp.maximum(1 - offset**2, 1e-6))
        # Beyond 16 features the bumps' product is negligible, so half-cubes may share a sign.
        bits = min(self.d, 16)
        cube = ((y[:, :bits] >= 0.5) << jnp.arange(bits, dtype=jnp.int32)[None]).sum(1)
        signs = jax.random.rademacher(sign_key, (2**bits,), jnp.float32)
        excess = jnp.float32(self.amplitude) * signs[cube] * bumps.prod(1)
        # A quarter-step along the first feature flips the bump's sign. Moving a point of a trough there
        # with probability |excess| gives the density exactly, with no rejection loop.
        step = 0.25 * (1 - 2 * (quarter[:, 0] % 2))
        return x, y.at[:, 0].add(jnp.where(coin < -excess, step, 0))
