"""The optimisation loop that classifiers and kernel tests share."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

P = TypeVar("P")


def minimise(
    loss: Callable[[P, Array], Array],
    params: P,
    steps: int,
    learning_rate: Any,
    weight_decay: Any = None,
) -> P:
    """Adam on `loss(params, step)`, with a rate that falls to zero over the last third of the steps."""
    import optax  # a third of a second to import, which tests that train nothing need not pay

    adam = optax.scale_by_adam()

    def update(step: Array, state: tuple[P, Any]) -> tuple[P, Any]:
        params, moments = state
        direction, moments = adam.update(jax.grad(loss)(params, step), moments)
        if weight_decay is not None:
            direction = jax.tree.map(lambda d, p: d + jnp.float32(weight_decay) * p, direction, params)
        rate = jnp.float32(learning_rate) * jnp.minimum(3 * (1 - step.astype(jnp.float32) / steps), 1)
        return jax.tree.map(lambda p, d: (p - rate * d).astype(p.dtype), params, direction), moments

    return lax.fori_loop(0, steps, update, (params, adam.init(params)))[0]  # type: ignore[arg-type]
