"""The two steps of the cause-effect method, shaped as methods so that the engine vmaps and spreads them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core import Builtin, Outcome, Shape, pytree, static, traced
from c2st_jax.core.words import random_normal, subkeys
from c2st_jax.methods.classifier.base import ClassifierTest

# A generator sees this many rows, cut or repeated, so that one compilation serves every n.
TRAINING_ROWS = 4096
_BATCH = 64
_DISCRIMINATOR_RATE, _DISCRIMINATOR_DECAY = 0.02, 1e-3


@pytree
class ConditionalGAN(Builtin):
    """Trains a generator of the effect from the cause: the one column of y from that of x, in random order."""

    steps: int = static(default=200)
    learning_rate: float = traced(default=0.001)

    def cpu_width(self, shape: Shape) -> int:
        return 8

    def memory(self, shape: Shape) -> int:
        return 2**21

    def __call__(self, key: Array, x: Array, y: Array) -> Outcome:
        import optax  # with Flax, slow to import

        from c2st_jax.apps.causal.players import real_and_fake_logits, start_networks

        noise_key, start_key = subkeys(key, 2)
        cause, effect, z = x[:, 0], y[:, 0], random_normal(noise_key, len(x))
        generator, discriminator = start_networks(start_key, cause, effect, z)
        causes, effects, noises = (values.reshape(-1, _BATCH) for values in (cause, effect, z))
        is_real, adam = jnp.arange(2 * _BATCH) < _BATCH, optax.scale_by_adam(b1=0.5, b2=0.99)

        def update(step: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            # The noise runs a batch behind with each pass, so a row meets fresh noise.
            batch = causes[step % len(causes)], effects[step % len(causes)], noises[step % (len(noises) - 1)]

            def discriminator_loss(params: tuple[Any, Any]) -> Array:
                logits = real_and_fake_logits(generator._replace(correction=params[0]), params[1], *batch)
                return optax.sigmoid_binary_cross_entropy(logits, is_real).sum() / _BATCH

            # The generator climbs the loss that the discriminator descends, so one backward pass serves both.
            params, moments = state
            climb, descent = jax.grad(discriminator_loss)(params)
            descent = jax.tree.map(lambda slope, p: slope + _DISCRIMINATOR_DECAY * p, descent, params[1])
            directions, moments = adam.update((climb, descent), moments)
            fade = jnp.minimum(1.5 * (1 - step.astype(jnp.float32) / self.steps), 1)
            rates = jnp.float32(self.learning_rate) * fade, -_DISCRIMINATOR_RATE * fade
            moved = (optax.tree.add_scale(*player) for player in zip(params, rates, directions, strict=True))
            return tuple(moved), moments

        start = generator.correction, discriminator
        correction = lax.fori_loop(0, self.steps, update, (start, adam.init(start)))[0][0]
        trained = generator._replace(correction=correction)
        return Outcome(statistic=trained.spread, log_pvalue=jnp.float32(0), details={"generator": trained})

    def generate(self, generator: Any, cause: Array, z: Array) -> Array:
        return generator.mechanism(cause) + generator.noise(z)


@pytree
class Judge(Builtin):
    """How far generated rows y are from real rows x, when row i of each has the same cause.

    `method` learns from the first half of both, so no cause is both learned from and judged. The statistic is its
    accuracy on the second half or, for a kernel, its estimate of the squared MMD; `terms` has each row's share.
    """

    method: Any = traced()

    def cpu_width(self, shape: Shape) -> int:
        return self.method.cpu_width(shape)

    def __call__(self, key: Array, x: Array, y: Array) -> Outcome:
        half = len(x) // 2
        details, fitted = self.method.fit_witness(key, x[:half], y[:half])
        real, generated = self.method.witness(details, jnp.concatenate([x[half:], y[half:]])).reshape(2, -1)
        terms = generated - real
        if isinstance(self.method, ClassifierTest):
            terms = ((generated > 0).astype(jnp.float32) + (real <= 0)) / 2
        ok = fitted & jnp.isfinite(y).all()
        return Outcome(statistic=terms.mean(), log_pvalue=jnp.float32(0), ok=ok, details={"terms": terms})
