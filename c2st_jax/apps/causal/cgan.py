"""The conditional GAN of Lopez-Paz and Oquab (section 6), with the settings of their released code."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core import Batch, Shape, Task, pytree, static
from c2st_jax.core.loops import at, repeat, repeat_small_steps
from c2st_jax.core.shuffles import choose
from c2st_jax.core.sizes import ceil_div, indices, remainder
from c2st_jax.core.words import as_key, as_uniform, random_normal, random_words, subkeys

if TYPE_CHECKING:
    import optax

CPU_WIDTH = 4
_UNITS, _NOISES, _BATCH = 128, 10, 16
_REAL, _FAKE = 0.8, 0.2
_RATE, _MOMENTUM = 0.001, 0.5


class Network(NamedTuple):
    """One layer of ReLUs. The last row of `hidden` is its bias."""

    hidden: Array
    output: Array
    bias: Array

    @staticmethod
    def start(key: Array, inputs: int) -> "Network":
        """Uniform within one over the root of a layer's inputs, as in Torch."""
        values = 2 * as_uniform(random_words(key, inputs + 3, _UNITS)) - 1
        return Network(values[:-2] * inputs**-0.5, values[-2] * _UNITS**-0.5, values[-1, 0] * _UNITS**-0.5)

    def __call__(self, rows: Array, kept: Array | float = 1.0) -> Array:
        with_ones = jnp.concatenate([rows, jnp.ones_like(rows[:, :1])], axis=1)
        return (jax.nn.relu(with_ones @ self.hidden) * kept) @ self.output + self.bias


Players = tuple[Network, "optax.OptState", Network, "optax.OptState"]


@pytree
class ConditionalGAN(Task[Array]):
    """Learns to generate the second column from the first and from noise, and gives one draw for each row."""

    revision = 1

    epochs: int = static(default=100)

    def cpu_width(self, shape: Shape) -> int:
        return CPU_WIDTH

    def memory(self, shape: Shape) -> int:
        return 16 * _UNITS * (shape.n + shape.m)

    def run(self, key: Array, batch: Batch) -> Array:
        import optax  # a third of a second to import

        generator_key, discriminator_key, training_key, draw_key = subkeys(key, 4)
        adam, rounds = optax.adam(_RATE, b1=_MOMENTUM), ceil_div(batch.total, 2 * _BATCH)
        seeds, labels = random_words(training_key, self.epochs, 2), np.array([_REAL, _FAKE], np.float32).repeat(_BATCH)

        def descend(network: Network, moments: optax.OptState, slope: Network) -> tuple[Network, optax.OptState]:
            change, moments = adam.update(slope, moments)
            return jax.tree.map(jnp.add, network, change), moments

        def one_epoch(epoch: Array, players: Players) -> Players:
            order = choose(as_key(at(seeds, epoch)), batch.total, batch.capacity)

            def one_round(number: Array, before: Players) -> Players:
                """A batch for the discriminator, and the next for the generator."""
                generator, generator_moments, discriminator, discriminator_moments = before
                noise_key, dropout_key = subkeys(as_key(at(seeds, epoch) + (number + 1).astype(jnp.uint32)), 2)
                rows = at(batch.rows, at(order, remainder(number * 2 * _BATCH + indices(2 * _BATCH), batch.total)))
                real, (first, second) = rows[:_BATCH], jnp.split(_with_noise(noise_key, rows), 2)
                kept = _dropout(dropout_key, 4)

                def generated(network: Network, inputs: Array, kept: Array | float = 1.0) -> Array:
                    return jnp.stack([inputs[:, 0], network(inputs, kept)], axis=1)

                def discriminator_loss(network: Network) -> Array:
                    logits = network(jnp.concatenate([real, generated(generator, first)]), kept[:2].reshape(-1, _UNITS))
                    return optax.sigmoid_binary_cross_entropy(logits, labels).mean()

                judge = descend(discriminator, discriminator_moments, jax.grad(discriminator_loss)(discriminator))

                def generator_loss(network: Network) -> Array:
                    logits = judge[0](generated(network, second, kept[2]), kept[3])
                    return optax.sigmoid_binary_cross_entropy(logits, labels[:_BATCH]).mean()

                after = *descend(generator, generator_moments, jax.grad(generator_loss)(generator)), *judge
                return jax.tree.map(lambda new, old: jnp.where(number < rounds, new, old), after, before)

            return repeat_small_steps(rounds, one_round, players)

        generator, discriminator = Network.start(generator_key, 1 + _NOISES), Network.start(discriminator_key, 2)
        start = generator, adam.init(generator), discriminator, adam.init(discriminator)
        return repeat(self.epochs, one_epoch, start)[0](_with_noise(draw_key, batch.rows))


def _with_noise(key: Array, rows: Array) -> Array:
    return jnp.concatenate([rows[:, :1], random_normal(key, len(rows), _NOISES)], axis=1)


def _dropout(key: Array, batches: int) -> Array:
    """(batches, rows, units) factors that drop a quarter of the units. A word has two bits for each row of a batch."""
    shifts = 2 * np.arange(_BATCH, dtype=np.uint32)[None, :, None]
    return jnp.where((random_words(key, batches, 1, _UNITS) >> shifts) & 3 == 0, jnp.float32(0), jnp.float32(4 / 3))
