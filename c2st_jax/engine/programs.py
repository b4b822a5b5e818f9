"""Compiled programs, each made once however many threads ask for it."""

import functools
import hashlib
import re
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from c2st_jax.core import Outcome
from c2st_jax.engine.stacking import flatten, holds_user_code, unflatten

# Options for our own programs only; JAX's settings are left alone. LLVM's first level compiles a quarter
# sooner, and its code is as fast on the whole.
_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}
# Chunks already fill the cores, so splitting one operation between threads only adds hand-overs.
_ONE_THREAD: dict[str, Any] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


class Program:
    """A function that is compiled for one device when first needed.

    Programs with one `key` share their compilation. Without a key, as for a user's code, which may read
    a variable that has changed, the function is traced again and shares only with an identical trace.
    """

    def __init__(self, function: Callable[..., Any], arguments: Any, device: Any, key: Hashable, alone: bool = False):
        self._function, self._arguments, self._device, self._alone = function, arguments, device, alone
        self._key = key
        self._lock = threading.Lock()
        self._compiled: Any = None

    def compile(self) -> Any:
        with self._lock:
            if self._compiled is None:
                traced = self._trace() if self._key is None else None
                lowered: Any = traced and traced.lower()
                identity = self._key or (trace_digest(traced, lowered) or object(), lowered.in_tree, lowered.out_tree)
                shapes, x64 = tuple(jax.tree.leaves(self._arguments)), jax.config.jax_enable_x64  # type: ignore[attr-defined]
                with _cache_lock:
                    lock, slot = _slot((identity, shapes, self._device, self._alone, x64))
                with lock:
                    if not slot:
                        slot.append(self._with_options(lowered or self._trace().lower()))
                self._compiled = slot[0]
            return self._compiled

    def _trace(self) -> Any:
        # The newest JAX deprecates the class, and older ones lack the function.
        make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
        place = make(self._device)
        arguments = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place), self._arguments)
        return jax.jit(self._function, out_shardings=place).trace(*arguments)

    def _with_options(self, lowered: Any) -> Any:
        if self._device.platform != "cpu":
            return lowered.compile()
        try:
            return lowered.compile(_CPU_OPTIONS if self._alone else _CPU_OPTIONS | _ONE_THREAD)
        except jax.errors.JaxRuntimeError as error:
            if "compile option" not in str(error):
                raise
            return lowered.compile()  # an XLA that has dropped an option

    def __call__(self, *arguments: Any) -> Any:
        return self.compile()(*arguments)


_cache_lock = threading.Lock()


@functools.lru_cache(maxsize=256)
def _slot(key: Hashable) -> tuple[threading.Lock, list[Any]]:
    return threading.Lock(), []


def trace_digest(traced: Any, lowered: Any) -> str | None:
    """Equal for programs that compute the same. None when a host callback hides a part of the program."""
    text = lowered.as_text()
    if re.search(r"custom_call @\w*callback", text):
        return None
    digest = hashlib.sha256(text.encode())
    for constant in traced.jaxpr.consts:  # JAX may keep these out of the text
        is_key = jax.dtypes.issubdtype(getattr(constant, "dtype", np.float32), jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()


def as_key(data: Array) -> Array:
    # Threefry, whatever JAX's default is: under vmap, rbg's draws depend on the batch.
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def method_function(structure: Any, width: int, group: int, keep: tuple[str, ...] | None) -> Callable[..., Outcome]:
    """(leaves, keys, x, y, count) -> the outcomes of a chunk, of which the first `count` rows are real."""

    def trial(leaves: list[Array], key: Array, x: Array, y: Array) -> Outcome:
        labels = np.split(np.arange(len(x) + len(y)) // group, [len(x)])
        outcome = unflatten(structure, leaves)(as_key(key), x, y, **({"groups": tuple(labels)} if group > 1 else {}))
        return _checked(outcome, keep)

    def chunk(leaves: list[Array], keys: Array, x: Array, y: Array, count: Array) -> Outcome:
        rows = leaves, keys, x, y
        if len(keys) == 1:
            return jax.tree.map(lambda a: a[None], trial(*jax.tree.map(lambda a: a[0], rows)))
        if len(keys) == width:
            return jax.vmap(trial)(*rows)
        run = jax.jit(jax.vmap(trial) if width > 1 else trial)
        lanes = (width,) if width > 1 else ()

        def unless_padding(batch: tuple[Array, Any]) -> Outcome:
            first, arguments = batch
            blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), run.eval_shape(*arguments))
            return lax.cond(first < count, lambda: run(*arguments), lambda: blank)

        batches = jax.tree.map(lambda a: a.reshape(len(keys) // width, *lanes, *a.shape[1:]), rows)
        outcomes = lax.map(unless_padding, (jnp.arange(0, len(keys), width), batches))
        return jax.tree.map(lambda a: a.reshape(len(keys), *a.shape[1 + len(lanes) :]), outcomes)

    return chunk


def _checked(outcome: Any, keep: tuple[str, ...] | None) -> Outcome:
    """The outcome as arrays, with only the details asked for, so that XLA can drop the work behind the rest."""
    if not isinstance(outcome, Outcome) or jnp.ndim(outcome.statistic) or jnp.ndim(outcome.log_pvalue):
        raise TypeError(f"A method must return a c2st_jax.Outcome of scalars; got {outcome!r}.")
    details = outcome.details if isinstance(outcome.details, dict) else {"details": outcome.details}
    if keep is not None:
        wanted = details.keys() - {"model"} if keep == EVERY_DETAIL else keep
        details = {name: value for name, value in details.items() if name in wanted}
    return Outcome(
        statistic=jnp.asarray(outcome.statistic, jnp.float32),
        log_pvalue=jnp.asarray(outcome.log_pvalue, jnp.float32),
        ok=jnp.asarray(outcome.ok, bool),
        resamples=jnp.asarray(outcome.resamples, jnp.int32),
        details={name: value for name, value in details.items() if value is not None},
    )


# As `keep`: every detail but the fitted model. None keeps that too.
EVERY_DETAIL = ("*",)


def compiled_attribute(method: Any, name: str) -> Callable[..., Any]:
    """`method.name`, jitted."""
    if holds_user_code(method):
        return jax.jit(lambda *arguments: getattr(method, name)(*arguments))
    leaves, structure = flatten(method)
    return functools.partial(_call_on_structure, structure, name, leaves)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call_on_structure(structure: Any, name: str, leaves: list[Array], *arguments: Any) -> Any:
    return getattr(unflatten(structure, leaves), name)(*arguments)
