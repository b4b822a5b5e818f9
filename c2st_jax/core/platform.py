"""The kind of device that the code being traced is meant for. It changes the speed, never the validity."""

import contextlib
import contextvars
import os
from collections.abc import Iterator

import jax
from jax._src import xla_bridge

_TARGET: contextvars.ContextVar[str | None] = contextvars.ContextVar("target", default=None)
_forked_from_jax = False


def _note_fork() -> None:
    global _forked_from_jax
    _forked_from_jax = bool(getattr(xla_bridge, "_backends", None))  # JAX's own function for this takes a lock


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def refuse_forked_process() -> None:
    if _forked_from_jax:
        raise RuntimeError(
            "This process was forked after JAX had started, and JAX's threads do not survive a fork, so a test would "
            "hang. Use multiprocessing.get_context('spawn') or joblib. batch_test and power need neither, as they "
            "use every core."
        )


def local_devices() -> list[jax.Device]:
    refuse_forked_process()
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


@contextlib.contextmanager
def tracing_for(platform: str) -> Iterator[None]:
    token = _TARGET.set(platform)
    try:
        yield
    finally:
        _TARGET.reset(token)


def on_cpu() -> bool:
    """Under a user's own `jit`, JAX's default device decides."""
    return (_TARGET.get() or local_devices()[0].platform) == "cpu"
