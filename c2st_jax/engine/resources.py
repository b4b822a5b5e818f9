"""The devices, cores and memory at hand, and the chunk sizes that suit them."""

import functools
import os
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax

from c2st_jax.core import Shape, hook

# A CPU chunk's data stay within the cache; an accelerator's fill a share of its memory.
_CPU_CHUNK_FLOATS, _CPU_CHUNK_ROWS = 2**17, 32
_ACCELERATOR_SHARE, _ACCELERATOR_CHUNK_ROWS = 0.25, 4096


class Chunking(NamedTuple):
    """A chunk has `size` rows, which run `width` at a time under vmap."""

    size: int
    width: int


class Machine(NamedTuple):
    """Where chunks run: the kind of device, its bytes, and the versions that can change a result."""

    platform: str
    memory: float
    versions: dict[str, str]


def this_machine() -> Machine:
    device = local_devices()[0]
    return Machine(device.platform, device_memory(device), versions())


@functools.cache
def versions() -> dict[str, str]:
    found = {}
    for name in ("c2st-jax", "jax", "flax", "numpy"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "unknown"
    return found


def local_devices() -> list[Any]:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def device_memory(device: Any) -> float:
    """The bytes that a device has in all, or infinity when that cannot be told."""
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit", 2**33)
    if not hasattr(os, "sysconf"):
        return float("inf")
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(physical, int(limit)) if limit.isdigit() else physical


def trial_memory(method: Any, shape: Shape) -> int:
    """The bytes that one trial needs, its data included."""
    data = 4 * (shape.n + shape.m) * shape.d
    return data + (method.memory(shape) if hook(method, "memory") else 4 * data)


def check_fits(method: Any, shape: Shape, limit: float) -> None:
    needed = trial_memory(method, shape)
    if needed > limit:
        raise ValueError(
            f"One trial on {shape.n:,} and {shape.m:,} rows of {shape.d:,} features needs about {needed / 1e9:.3g} GB, "
            f"and the limit is {limit / 1e9:.3g} GB. Use fewer rows, features or permutations, or a linear-time "
            "method such as 'me'. To try anyway, raise memory_limit (in bytes)."
        )


def _power_of_two_below(value: float) -> int:
    return 1 << max(int(value).bit_length() - 1, 0)


def choose_chunking(method: Any, shape: Shape, rows: int, platform: str, memory: float, size: int | None) -> Chunking:
    """Rounding depends on the width, so it never depends on the workers, nor on a CPU on the trials."""
    if platform != "cpu":
        fitting = min(_ACCELERATOR_SHARE * memory / trial_memory(method, shape), _ACCELERATOR_CHUNK_ROWS)
        size = size or _power_of_two_below(min(fitting, 2 * rows - 1))
        return Chunking(size, size)
    size = size or _power_of_two_below(min(_CPU_CHUNK_FLOATS / ((shape.n + shape.m) * shape.d), _CPU_CHUNK_ROWS))
    widest = min(method.cpu_width(shape) if hook(method, "cpu_width") else 1, size)
    return Chunking(size, max(width for width in range(1, widest + 1) if size % width == 0))
