"""The loops that train by gradient steps.

`minimise` is one flat loop of Adam, for small steps whose overhead counts. `train_by_epochs` takes any optimiser, a
network's own state, and early stopping. Optax is imported on first use, since it takes a third of a second.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
from jax import Array
from jax.typing import ArrayLike

from c2st_jax.core.loops import repeat_small_steps
from c2st_jax.core.method import PyTree
from c2st_jax.core.runners import lax, xp
from c2st_jax.core.sizes import Count, as_float
from c2st_jax.numerics.networks import Variables

if TYPE_CHECKING:
    import optax

Params = TypeVar("Params")
Schedule = Callable[[Count], Array]


def falling_rate(learning_rate: ArrayLike, steps: Count) -> Schedule:
    """Return the rate of each step, which falls to 0 over the last third of them."""
    return lambda step: xp.float32(learning_rate) * xp.clip(3 * as_float(steps - step) / as_float(steps), 0, 1)


def minimise(
    loss: Callable[[Params, Array], Array],
    params: Params,
    steps: Count,
    learning_rate: ArrayLike,
    weight_decay: ArrayLike | None = None,
) -> Params:
    """Run Adam (Kingma and Ba, 2015) on `loss(params, step)`, at a `falling_rate`."""
    import optax

    adam, rate = optax.scale_by_adam(), falling_rate(learning_rate, steps)

    def update(step: Array, state: tuple[Params, optax.OptState]) -> tuple[Params, optax.OptState]:
        params, moments = state
        direction, moments = adam.update(jax.grad(loss)(params, step), moments)
        if weight_decay is not None:  # The decay is decoupled (Loshchilov and Hutter, 2019).
            direction = jax.tree.map(lambda d, p: d + xp.float32(weight_decay) * p, direction, params)
        size = rate(step)
        return jax.tree.map(lambda p, d: (p - size * d).astype(p.dtype), params, direction), moments

    return repeat_small_steps(steps, update, (params, adam.init(params)))[0]


def is_optimiser(candidate: object) -> bool:
    """Say whether it is one of Optax's gradient transformations."""
    return callable(getattr(candidate, "init", None)) and callable(getattr(candidate, "update", None))


class EarlyStopping(NamedTuple):
    """Training ends once the `loss` on other rows has not fallen for `patience` epochs."""

    patience: Count
    loss: Callable[[Variables], Array]


class _Best(NamedTuple):
    variables: Variables
    epochs: Array  # These had run by then. It is 0 while no loss has been a number.
    loss: Array


def train_by_epochs(
    loss: Callable[[Variables, Array], tuple[Array, PyTree]],
    start: Variables,
    optimiser: "optax.GradientTransformation",
    epochs: Count,
    steps_an_epoch: Count,
    finish: Callable[[Variables], Variables],
    stopping: EarlyStopping | None = None,
) -> tuple[Variables, Array]:
    """Return the trained variables and the epochs behind them. With early stopping, they are those of the best epoch.

    `loss(variables, step)` also returns the network's next state. `finish` readies the variables for scoring.
    """
    import optax

    transformation = optax.with_extra_args_support(optimiser)
    Training = tuple[Variables, optax.OptState]

    def one_step(step: Array, training: Training) -> Training:
        (params, state), moments = training

        def of_params(params: PyTree) -> tuple[Array, PyTree]:
            return loss(Variables(params, state), step)

        (value, next_state), gradient = jax.value_and_grad(of_params, has_aux=True)(params)
        # Line searches and adaptive schedules ask for these.
        extras = {"value": value, "grad": gradient, "value_fn": lambda params: of_params(params)[0]}
        updates, moments = transformation.update(gradient, moments, params, **extras)
        return Variables(optax.apply_updates(params, updates), next_state), moments

    def run_epochs(first: Count, end: Count, training: Training) -> Training:
        return lax.fori_loop(xp.int32(first * steps_an_epoch), xp.int32(end * steps_an_epoch), one_step, training)

    training = start, transformation.init(start.params)
    if stopping is None:
        return finish(run_epochs(0, epochs, training)[0]), xp.int32(epochs)

    def goes_on(progress: tuple[Array, Training, _Best]) -> Array:
        done, _, best = progress
        return (done < epochs) & (done - best.epochs < stopping.patience)

    def one_epoch(progress: tuple[Array, Training, _Best]) -> tuple[Array, Training, _Best]:
        done, training, best = progress
        training = run_epochs(done, done + 1, training)
        variables = finish(training[0])
        latest = _Best(variables, done + 1, stopping.loss(variables))
        return (
            done + 1,
            training,
            jax.tree.map(lambda new, old: xp.where(latest.loss < best.loss, new, old), latest, best),
        )

    best = lax.while_loop(goes_on, one_epoch, (xp.int32(0), training, _Best(start, xp.int32(0), xp.float32(xp.inf))))[2]
    return best.variables, best.epochs
