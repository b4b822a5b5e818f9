"""Which devices this process can use, and which kind of device the code being traced is meant for.

The kind of device changes a test's speed, and never its validity.
"""

import contextlib
import contextvars
import functools
import os
import sys
from collections.abc import Iterator
from importlib import metadata

import jax
import jaxlib

from c2st_jax.core.errors import warn

_TARGET: contextvars.ContextVar[str | None] = contextvars.ContextVar("target", default=None)
_started_jax = False
_forked_from_jax = False


def _note_fork() -> None:
    """JAX has no public way to ask whether it has started. Should its private name go, our own use still counts."""
    global _forked_from_jax
    _forked_from_jax = _started_jax or bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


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
    """Return the devices of JAX's default backend, or only the one that the user has made the default."""
    global _started_jax
    refuse_forked_process()
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    devices = [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)
    _started_jax = True
    asked_for_cpu = chosen is not None or (jax.config.jax_platforms or "").startswith("cpu")  # type: ignore[attr-defined]
    if devices[0].platform == "cpu" and not asked_for_cpu:
        _warn_of_stale_plugin()
    return devices


@functools.cache
def _warn_of_stale_plugin() -> None:
    """Warn once. When pip upgrades JAX it leaves the CUDA plugin as it was, and JAX uses only its own version's."""
    for extra in ("cuda13", "cuda12"):
        try:
            version = metadata.version(f"jax-{extra}-plugin")
        except metadata.PackageNotFoundError:
            continue
        if version.split(".")[:3] != jaxlib.__version__.split(".")[:3]:
            warn(
                f"This runs on the CPU: the CUDA plugin jax-{extra}-plugin {version} does not match jaxlib "
                f'{jaxlib.__version__}. To use the GPU, run pip install "jax[{extra}]=={jax.__version__}" and restart '
                "Python. To stay on the CPU without this warning, set JAX_PLATFORMS=cpu."
            )
            return


@contextlib.contextmanager
def tracing_for(platform: str | None) -> Iterator[None]:
    token = _TARGET.set(platform)
    try:
        yield
    finally:
        _TARGET.reset(token)


def traced_platform() -> str:
    """Return the kind of device that the code being traced is for. Outside `tracing_for`, it is JAX's default."""
    return _TARGET.get() or local_devices()[0].platform


def on_cpu() -> bool:
    return traced_platform() == "cpu"
