"""The kind of device that the code being traced is meant for. It changes the speed, never the validity."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

_TARGET: contextvars.ContextVar[str | None] = contextvars.ContextVar("target", default=None)


def local_devices() -> list[jax.Device]:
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
