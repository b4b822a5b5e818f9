"""The two steps of the cause-effect method, as tasks that the engine vmaps and spreads."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core import AbstractLearner, Batch, Shape, Task, pytree, static, traced
from c2st_jax.core.words import random_normal, subkeys
from c2st_jax.methods.classifier.base import ClassifierTest

if TYPE_CHECKING:
    from c2st_jax.apps.causal.players import Generator

# A generator sees this many rows, cut or repeated, so that one compilation serves every n.
TRAINING_ROWS = 4096
_BATCH = 64
_DISCRIMINATOR_RATE, _DISCRIMINATOR_DECAY = 0.02, 1e-3


@pytree
class ConditionalGAN(Task["Generator"]):
    """Trains a generator of the effect from the cause: the second column from the first, in random order."""

    steps: int = static(default=200)
    learning_rate: float = traced(default=0.001)

    def cpu_width(self, shape: Shape) -> int:
        return 8

    def memory(self, shape: Shape) -> int:
        return 2**21

    def run(self, key: Array, batch: Batch) -> "Generator":
        import optax  # with Flax, slow to import

        from c2st_jax.apps.causal.players import real_and_fake_logits, start_networks

        noise_key, start_key = subkeys(key, 2)
        (cause, effect), z = batch.rows[:TRAINING_ROWS].T, random_normal(noise_key, TRAINING_ROWS)
        generator, discriminator = start_networks(start_key, cause, effect, z)
        causes, effects, noises = (values.reshape(-1, _BATCH) for values in (cause, effect, z))
        is_real, adam = jnp.arange(2 * _BATCH) < _BATCH, optax.scale_by_adam(b1=0.5, b2=0.99)

        def update(step: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            # The noise runs a batch behind with each pass, so a row meets fresh noise.
            rows = causes[step % len(causes)], effects[step % len(causes)], noises[step % (len(noises) - 1)]

            def discriminator_loss(params: tuple[Any, Any]) -> Array:
                logits = real_and_fake_logits(generator._replace(correction=params[0]), params[1], *rows)
                return optax.sigmoid_binary_cross_entropy(logits, is_real).sum() / _BATCH

            # The generator climbs the loss that the discriminator descends, so one backward pass serves both.
            params, moments = state
            climb, descent = jax.grad(discriminator_loss)(params)
            descent = jax.tree.map(lambda slope, p: slope + _DISCRIMINATOR_DECAY * p, descent, params[1])
            directions, moments = adam.update((climb, descent), moments)
            fade = jnp.minimum(1.5 * (1 - jnp.float32(step) / self.steps), 1)
            rates = jnp.float32(self.learning_rate) * fade, -_DISCRIMINATOR_RATE * fade
            moved = (optax.tree.add_scale(*player) for player in zip(params, rates, directions, strict=True))
            return tuple(moved), moments

        start = generator.correction, discriminator
        correction = lax.fori_loop(0, self.steps, update, (start, adam.init(start)))[0][0]
        return generator._replace(correction=correction)

    def generate(self, generator: "Generator", cause: Array, z: Array) -> Array:
        return generator.mechanism(cause) + generator.noise(z)


@pytree
class Verdict(Task[Array]):
    """How far generated rows y are from real rows x, when row i of each has the same cause.

    `method` learns from the first half of both, so no cause is both learned from and judged. The result starts with
    a term for each row of the second half: its share of the accuracy or, for a kernel, of the squared MMD.
    """

    method: AbstractLearner = traced()

    def cpu_width(self, shape: Shape) -> int:
        return self.method.cpu_width(shape)

    def memory(self, shape: Shape) -> int:
        return self.method.memory(shape)

    def run(self, key: Array, batch: Batch) -> Array:
        training, judged = batch.split_evenly(0.5)
        model, fitted, _ = self.method.fit(key, training)
        real, generated = judged.with_rows(self.method.score(model, judged.rows, judged.total)).side_by_side()
        terms = generated - real
        if isinstance(self.method, ClassifierTest):
            terms = ((generated > 0).astype(jnp.float32) + (real <= 0)) / 2
        return jnp.where(fitted & jnp.isfinite(batch.rows).all(), terms, jnp.nan)
