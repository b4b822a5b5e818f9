"""The generator and the discriminator of a conditional GAN for one cause and one effect."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core.loops import matmul
from c2st_jax.core.words import random_normal, subkeys
from c2st_jax.nets.bends import Bends, bends_basis
from c2st_jax.numerics.linear import whitener

_RIDGE, _QUANTILE_STEP = 1e-4, 4
# Under Adam this factor sets how fast the generator leaves its least-squares start.
_CORRECTION_GAIN = 0.3
_BENDS = Bends(random_normal)


def _curve(params: Any, values: Array) -> Array:
    return _BENDS.apply({"params": params}, values[None])  # type: ignore[return-value]


def _fitted(params: Any, inputs: Array, targets: Array) -> Any:
    """The same kinks, with the output that least squares gives."""
    basis = bends_basis(params["kinks"], inputs[None])
    white = whitener(matmul(basis, basis.T) / len(inputs) + _RIDGE * jnp.eye(len(basis), dtype=jnp.float32))
    return params | {"output": matmul(matmul(white, matmul(basis, targets) / len(inputs)), white)}


class Curves(NamedTuple):
    mechanism: Any
    noise: Any


class Generator(NamedTuple):
    """effect = mechanism(cause) + noise(z). Each is a fixed start plus a learned correction in units of `spread`.

    A network free to mix the cause with z could fit either direction. This form fits only one, as a rule.
    """

    regression: Any
    quantiles: Array  # of the regression's residuals
    correction: Curves
    spread: Array

    def mechanism(self, cause: Array) -> Array:
        correction = _CORRECTION_GAIN * self.spread * _curve(self.correction.mechanism, cause)
        return _curve(self.regression, cause) + correction

    def noise(self, z: Array) -> Array:
        level = (jax.scipy.special.ndtr(z) * len(self.quantiles)).astype(jnp.int32)
        start = self.quantiles.at[level].get(mode="clip")
        return start + _CORRECTION_GAIN * self.spread * _curve(self.correction.noise, z)


def start_networks(key: Array, cause: Array, effect: Array, z: Array) -> tuple[Generator, Any]:
    """A generator that starts as a regression with its own residuals for noise, and a discriminator."""
    inputs = cause[None], z[None], jnp.stack([cause, z])
    mechanism, noise, discriminator = (
        _BENDS.init(own_key, columns)["params"] for own_key, columns in zip(subkeys(key, 3), inputs, strict=True)
    )
    regression = _fitted(mechanism, cause, effect)
    residuals = effect - _curve(regression, cause)
    spread = residuals.std() + 1e-6
    quantiles = jnp.sort(residuals, stable=False)[_QUANTILE_STEP // 2 :: _QUANTILE_STEP]
    return Generator(regression, quantiles, Curves(mechanism, noise), spread), discriminator


def real_and_fake_logits(generator: Generator, discriminator: Any, cause: Array, effect: Array, z: Array) -> Array:
    """The discriminator's log odds of "real", for the real pairs and then for generated ones.

    It sees each effect as a residual from the current mechanism. That loses nothing, and straightens a thin
    curve that a small network could not follow.
    """
    mechanism = generator.mechanism(cause)
    effects = jnp.stack([effect, mechanism + generator.noise(z)])
    residuals = (effects - lax.stop_gradient(mechanism)[None]) / generator.spread
    columns = jnp.stack([jnp.tile(cause, 2), residuals.ravel()])
    return _BENDS.apply({"params": discriminator}, columns)  # type: ignore[return-value]
