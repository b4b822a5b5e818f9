"""A sine and cosine that vectorise. XLA's own call the C library once per element on a CPU."""

import math

import jax
import jax.numpy as jnp
from jax import Array

# The Taylor series of sin(2 pi t), which is within 6e-8 for |t| <= 1/4.
_COEFFICIENTS = [(-1) ** i * math.tau ** (2 * i + 1) / math.factorial(2 * i + 1) for i in range(6)]


def _sin_of_turns(turns: Array) -> Array:
    series = jnp.full_like(turns, _COEFFICIENTS[-1])
    for coefficient in _COEFFICIENTS[-2::-1]:
        series = series * turns**2 + coefficient
    return series * turns


@jax.custom_jvp
def sin_cos(angle: Array) -> tuple[Array, Array]:
    """Both, to within about 3e-7 (1 + |angle|)."""
    turns = angle / math.tau
    turns = turns - jnp.floor(turns + 0.5)
    quarter_less = 0.25 - jnp.abs(turns)
    return _sin_of_turns(jnp.copysign(0.25 - jnp.abs(quarter_less), turns)), _sin_of_turns(quarter_less)


@sin_cos.defjvp
def _sin_cos_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    sin, cos = sin_cos(primals[0])
    return (sin, cos), (cos * tangents[0], -sin * tangents[0])


def rank_cosines(midranks: Array, count: int) -> Array:
    """(d, count, rows): the first half-waves over (d, rows) ranks in (0, 1), as in Neyman's smooth test."""
    return sin_cos(math.pi * jnp.arange(1, count + 1, dtype=jnp.float32)[None, :, None] * midranks[:, None])[1]
