"""The cross-validated accuracy that sbibm reports. It has no p-value, so it is not a `Method`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from c2st_jax.core.loops import ceil_div
from c2st_jax.numerics.shuffles import choose

# The defaults of scikit-learn's MLPClassifier, and sbibm's limit on epochs.
_BATCH, _RATE, _PENALTY, _TOLERANCE, _PATIENCE, _MOST_EPOCHS = 200, 1e-3, 1e-4, 1e-4, 10, 10_000


def fold_accuracies(key: Array, rows: Array, n: int, folds: int, numbers: Array) -> Array:
    """The held-out accuracy of the folds with these numbers, vmapped. The first n rows are x."""
    import optax

    from c2st_jax.nets.classifier import scikit_network  # both are slow to import

    total, d = rows.shape
    network, adam = scikit_network((10 * d, 10 * d)), optax.adam(_RATE)
    order_key, start_key, epoch_key = jax.random.split(key, 3)
    signs = jnp.where(jnp.arange(total) < n, jnp.float32(-1), jnp.float32(1))
    table = jnp.concatenate([rows, signs[:, None]], axis=1)[choose(order_key, total, total)]
    held = ceil_div(total, folds)
    size = total - held
    batch = min(_BATCH, size)
    steps = ceil_div(size, batch)
    start = network.init(start_key, rows[:1].T)  # sbibm gives every fold one seed too

    def margins(params: Any, columns: Array) -> Array:
        return columns[-1] * network.logits(params, columns[:-1])

    def loss(params: Any, columns: Array) -> Array:
        squares = sum((value**2).sum() for name, value in params["params"].items() if name.startswith("kernel"))
        return -jax.nn.log_sigmoid(margins(params, columns)).mean() + _PENALTY / 2 * squares / batch

    def step(state: tuple[Any, Any], columns: Array) -> tuple[tuple[Any, Any], Array]:
        value, gradient = jax.value_and_grad(loss)(state[0], columns)
        updates, moments = adam.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    def accuracy(number: Array) -> Array:
        first = number * (total // folds) + jnp.minimum(number, total % folds)
        rolled = jnp.roll(table, -first, axis=0)

        def epoch(progress: tuple[Any, ...]) -> tuple[Any, ...]:
            state, best, stalled, count = progress
            order = choose(jax.random.fold_in(epoch_key, count), size, size)[jnp.arange(steps * batch) % size]
            state, losses = lax.scan(step, state, rolled[held + order].reshape(steps, batch, -1).swapaxes(1, 2))
            mean = losses.mean()
            return (
                state,
                jnp.minimum(best, mean),
                jnp.where(mean < best - _TOLERANCE, 0, stalled + 1),
                count + 1,
            )

        begin = (start, adam.init(start)), jnp.float32(jnp.inf), jnp.int32(0), jnp.int32(0)
        params = lax.while_loop(lambda p: (p[2] <= _PATIENCE) & (p[3] < _MOST_EPOCHS), epoch, begin)[0][0]
        margin, own = (
            margins(params, rolled[:held].T),
            jnp.arange(held) < total // folds + (number < total % folds),
        )
        return jnp.where(jnp.isfinite(margin).all(), jnp.mean(margin > 0, where=own, dtype=jnp.float32), jnp.nan)

    return jax.vmap(accuracy)(numbers) if len(numbers) > 1 else accuracy(numbers[0])[None]
