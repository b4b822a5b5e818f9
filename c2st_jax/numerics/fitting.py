"""The optimisation loop that classifiers and kernel tests share."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from c2st_jax.core.loops import repeat_small_steps
from c2st_jax.core.sizes import Count, as_float

P = TypeVar("P")


def minimise(
    loss: Callable[[P, Array], Array],
    params: P,
    steps: Count,
    learning_rate: ArrayLike,
    weight_decay: ArrayLike | None = None,
) -> P:
    """Adam on `loss(params, step)`, with a rate that falls to zero over the last third of the steps."""
    import optax  # a third of a second to import, which tests that train nothing need not pay

    adam = optax.scale_by_adam()

    def update(step: Array, state: tuple[P, optax.OptState]) -> tuple[P, optax.OptState]:
        params, moments = state
        direction, moments = adam.update(jax.grad(loss)(params, step), moments)
        if weight_decay is not None:
            direction = jax.tree.map(lambda d, p: d + jnp.float32(weight_decay) * p, direction, params)
        rate = jnp.float32(learning_rate) * jnp.clip(3 * as_float(steps - step) / as_float(steps), 0, 1)
        return jax.tree.map(lambda p, d: (p - rate * d).astype(p.dtype), params, direction), moments

    return repeat_small_steps(steps, update, (params, adam.init(params)))[0]
