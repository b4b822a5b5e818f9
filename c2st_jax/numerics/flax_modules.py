"""Wraps a user's Flax module as a `Network`, once it is seen to score each row on its own in evaluation mode.

A module trains in training mode, with fresh random numbers at each step. Its batch normalisation then has no
momentum, so that the state after a step holds the statistics of just that batch, for the caller to average.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Protocol, TypeAlias, TypeVar

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core.method import PyTree
from c2st_jax.numerics.networks import Network, Variables

Module: TypeAlias = Callable[..., Array]
Output = TypeVar("Output", Array, np.ndarray)
# A forward pass takes the variables, the rows, a key and whether it trains. It returns the output and the next state.
Forward = Callable[[Variables, Array, Array, bool], tuple[Array, PyTree]]


class OutputReader(Protocol):
    def __call__(self, output: Output, rows: int) -> Output: ...


_PROBED_ROWS = 32
# Modules are told their mode under these names. Each has its value in training.
_MODE_NAMES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def _log_odds(output: Output, rows: int) -> Output:
    shape = getattr(output, "shape", None)
    if shape not in ((rows,), (rows, 1), (rows, 2)):
        given = f"a {type(output).__name__}" if shape is None else f"shape {shape}"
        raise ValueError(f"The Flax module must give one or two logits a row; for {rows} rows it gave {given}.")
    logits = output.reshape(rows, -1).astype(jnp.float32)
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


def as_features(output: Output, rows: int) -> Output:
    if getattr(output, "shape", ())[:1] != (rows,):
        raise ValueError(
            f"The Flax module must give one array, with an entry on its first axis for each of {rows} rows."
        )
    return output.reshape(rows, -1).astype(jnp.float32)


def wrap(
    module: Module, row_shape: tuple[int, ...] | None = None, read: OutputReader = _log_odds
) -> Network[Variables]:
    """Wrap a Linen or NNX module that takes rows of this shape, or by default vectors. `read` checks its output."""
    initialise, forward = _parts(module)

    def as_rows(columns: Array) -> Array:
        return columns.T.reshape(-1, *(row_shape or columns.shape[:1]))

    def init(key: Array, columns: Array) -> Variables:
        _check(module, row_shape or columns.shape[:1], read)
        return initialise(key, as_rows(columns)[:2])

    def run(variables: Variables, columns: Array, key: Array, trains: bool) -> tuple[Array, PyTree]:
        output, state = forward(variables, as_rows(columns), key, trains)
        return read(output, columns.shape[1]), state

    def logits(variables: Variables, columns: Array) -> Array:
        return run(variables, columns, jax.random.key(0), False)[0]

    return Network(init, logits, functools.partial(run, trains=True))


def _parts(module: Module) -> tuple[Callable[[Array, Array], Variables], Forward]:
    return _linen_parts(module) if isinstance(module, nn.Module) else _nnx_parts(module)


def _linen_parts(module: nn.Module) -> tuple[Callable[[Array, Array], Variables], Forward]:
    def initialise(key: Array, rows: Array) -> Variables:
        with nn.intercept_methods(functools.partial(_call_in_mode, True)):
            state = dict(module.init(key, rows))
        return Variables(state.pop("params", {}), state)

    def forward(variables: Variables, rows: Array, key: Array, trains: bool) -> tuple[Array, PyTree]:
        params, state = variables
        with nn.intercept_methods(functools.partial(_call_in_mode, trains)):
            # Every random stream falls back on that of the parameters.
            output, changed = module.apply({"params": params, **state}, rows, rngs={"params": key}, mutable=list(state))
        return output, dict(changed)  # type: ignore[return-value]

    return initialise, forward


def _call_in_mode(
    trains: bool,
    call: Module,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    context: nn.module.InterceptorContext,
) -> Array:
    """Call a Linen module or any of its layers in a mode. A layer that its parent keeps frozen stays so in training."""
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    layer = context.module  # It is a bound copy, so the user's own object does not change.
    fields = {field.name for field in dataclasses.fields(layer)}
    given = inspect.signature(context.orig_method).bind_partial(*args, **kwargs)
    is_top = not layer.path
    for name, in_training in _MODE_NAMES.items():
        is_argument = name in given.signature.parameters
        settled = [getattr(layer, name) if name in fields else None, given.arguments.get(name)]
        if trains and not is_top and any(value is not None for value in settled):
            continue
        if is_argument:
            given.arguments[name] = in_training == trains
        if name in fields:  # Flax's own layers refuse to be told in both ways.
            object.__setattr__(layer, name, None if is_argument else in_training == trains)
    if isinstance(layer, nn.BatchNorm):
        object.__setattr__(layer, "momentum", 0.0)
    return call(*given.args, **given.kwargs)


def _nnx_parts(module: Module) -> tuple[Callable[[Array, Array], Variables], Forward]:
    from flax import nnx  # NNX lags behind the newest JAX at times, and Linen must not depend on it.

    def split(module: Module) -> PyTree:
        return nnx.split(module, nnx.Param, nnx.RngState, ...)

    structure, initial_params, streams, initial_state = split(module)
    arguments = inspect.signature(module.__call__).parameters  # type: ignore[operator]

    def forward(variables: Variables, rows: Array, key: Array, trains: bool) -> tuple[Array, PyTree]:
        copy = nnx.merge(structure, variables.params, streams, variables.state, copy=True)
        (copy.train if trains else copy.eval)()
        for number, (_, part) in enumerate(nnx.iter_graph(copy)):
            if isinstance(part, nnx.BatchNorm):
                part.momentum = 0.0
            elif isinstance(part, nnx.RngStream):
                part.key[...] = jax.random.fold_in(key, number)
        options: dict[str, object] = {name: value == trains for name, value in _MODE_NAMES.items() if name in arguments}
        if "rngs" in arguments:
            options["rngs"] = nnx.Rngs(key)
        return copy(rows, **options), split(copy)[3]

    return lambda key, rows: Variables(initial_params, initial_state), forward


def _check(module: Module, row_shape: tuple[int, ...], read: OutputReader) -> None:
    """Refuse a module that cannot be called on rows alone, or whose logit for a row depends on more than that row.

    It would mix the held-out rows with each other and with the padding. So some rows are scored twice in evaluation
    mode, in other places and among other rows.
    """
    shared, some, others = np.random.default_rng(0).standard_normal((3, _PROBED_ROWS, *row_shape), np.float32)
    try:
        outputs = _outputs(module, np.concatenate([shared, some]), np.concatenate([2 + 3 * others, shared]))
    except Exception as error:
        _check_versions(module)
        cause = str(error).partition("\n")[0].partition(" (https:")[0].rstrip(".:")
        raise ValueError(
            f"The Flax module failed on an array of shape (rows, {', '.join(map(str, row_shape))}) "
            f"({type(error).__name__}: {cause}). Give the rows the shape that it takes, or set row_shape. Any argument "
            "of __call__ but the rows and train, training or deterministic needs a default."
        ) from error
    first, second = (read(output, 2 * _PROBED_ROWS) for output in outputs)
    first, second = first[:_PROBED_ROWS], second[_PROBED_ROWS:]
    # Rounding depends on a row's place too, and is coarse in half precision. The margins are heuristic.
    eps = float(jnp.finfo(jnp.result_type(outputs[0], 1.0)).eps)
    if np.abs(first - second).max() > 0.02 * np.ptp(first) + 8 * eps * np.abs(first).max() + 1e-5:
        raise ValueError(
            "In evaluation mode, the Flax module's logit for a row changes with the row's place or with the other "
            "rows, and a test must score each row on its own. Let it use noise and batch statistics only when an "
            "argument named train is true. A convolution mixes the rows too, if they lack their last axis of channels."
        )


def _outputs(module: Module, *inputs: np.ndarray) -> list[np.ndarray]:
    """Return the module's output on each input. It is compiled apart, so it is known even while a program is traced."""
    (initialise, forward), rng = _parts(module), np.random.default_rng(0)

    # The weights are random, because a layer that starts at zero would hide those before it.
    def draw(like: jax.ShapeDtypeStruct) -> np.ndarray:
        if len(like.shape) < 2:  # A vector may be a variance, so it must be positive.
            return rng.uniform(0.1, 0.5, like.shape).astype(like.dtype)
        return rng.normal(0, math.prod(like.shape[:-1]) ** -0.5, like.shape).astype(like.dtype)

    variables = jax.tree.map(draw, jax.eval_shape(lambda rows: initialise(jax.random.key(0), rows), inputs[0]))
    evaluate = jax.jit(lambda variables, rows: forward(variables, rows, jax.random.key(0), False)[0])
    compiled = evaluate.lower(variables, inputs[0]).compile()
    return [jax.device_get(compiled(variables, rows)) for rows in inputs]


def _check_versions(module: Module) -> None:
    """Flax sets no upper bound on JAX, so pip allows pairs in which even Flax's own linear layer fails."""
    try:
        if isinstance(module, nn.Module):
            layer: Module = nn.Dense(1)
        else:
            from flax import nnx

            layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        _outputs(layer, np.ones((2, 1), np.float32))
    except Exception as error:
        raise RuntimeError(
            f"Flax {flax.__version__} does not work with JAX {jax.__version__}. Run pip install --upgrade flax. If "
            "that Flax is the newest, install an older JAX, or use a built-in or scikit-learn classifier."
        ) from error
