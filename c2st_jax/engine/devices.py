"""Where a chunk runs: the machine, the size of chunk that suits it, and the settings of JAX that the caller made.

A `Machine` describes this computer or a cluster's worker, and `choose_chunking` fits a job's chunks to it. Settings
that are made by `with` belong to one thread, so `jax_settings` and `applying` carry them to each chunk.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import jax

from c2st_jax.core.batch import Shape
from c2st_jax.core.limits import host_memory
from c2st_jax.core.method import Task
from c2st_jax.core.platform import local_devices
from c2st_jax.engine.plans import Plan

# The bounds on chunks are heuristics. A CPU chunk's data stay within the cache.
_CPU_CHUNK_FLOATS = 2**17
_CPU_CHUNK_TRIALS = 32
# An accelerator runs two chunks at a time, each in a quarter of its memory.
CHUNKS_A_DEVICE = 2
_ACCELERATOR_SHARE = 0.25
# The data of its chunks are bounded so that idle lanes never cost much.
_ACCELERATOR_CHUNK_FLOATS = 2**24
# Every width is a compilation, so there are few. Each is listed under the most trials that it runs.
_ACCELERATOR_WIDTHS = {1: 1, 16: 16, 1024: 512, float("inf"): 2048}
_NARROWEST_SHARED = 16

_NUMERIC_OPTIONS = ("enable_x64", "default_matmul_precision", "numpy_dtype_promotion", "numpy_rank_promotion")
_RANDOM_OPTIONS = ("default_prng_impl", "threefry_partitionable", "legacy_prng_key")
_SCOPED_OPTIONS = (*_NUMERIC_OPTIONS, *_RANDOM_OPTIONS, "debug_nans", "debug_infs")
_WORDS_WITHOUT_EFFECT = ("cache", "log", "dump", "traceback", "default_device", "disable_jit")
# These are listed at import, so that an option which a later import declares does not change every program's key.
_EFFECTIVE_OPTIONS = sorted(name for name in jax.config.values if not any(w in name for w in _WORDS_WITHOUT_EFFECT))

_gates: dict[jax.Device, threading.Semaphore] = {}


class Chunking(NamedTuple):
    """A chunk has `size` trials, which run `width` at a time under vmap."""

    size: int
    width: int


class Machine(NamedTuple):
    """Where chunks run: the kind of device, its bytes, and the versions that can change a result, and how many."""

    platform: str
    memory: float
    versions: dict[str, str]
    devices: int = 1

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"


def this_machine() -> Machine:
    devices = local_devices()
    return Machine(devices[0].platform, device_memory(devices[0]), versions(), len(devices))


def installed_versions(*packages: str) -> dict[str, str]:
    installed = dict.fromkeys(packages, "unknown")
    for name in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    return installed


@functools.cache
def versions() -> dict[str, str]:
    return installed_versions("c2st-jax", "jax", "flax", "numpy")


def device_memory(device: jax.Device) -> float:
    """Return the bytes that a device has in all. An accelerator that does not say is taken to have 8 GiB."""
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit", 2**33)
    return host_memory()


def gate(device: jax.Device) -> threading.Semaphore:
    """A thread holds this while its chunk is on the device, so that no number of them overcommits an accelerator."""
    return _gates.setdefault(device, threading.Semaphore(2**30 if device.platform == "cpu" else CHUNKS_A_DEVICE))


def trial_memory(task: Task, shape: Shape, cpu: bool) -> int:
    """Return the bytes that one trial needs, its data included."""
    filled = shape.filled(cpu)
    return 4 * (filled.n + filled.m) * shape.d + task.memory(filled)


def check_fits(task: Task, shape: Shape, machine: Machine) -> None:
    needed = trial_memory(task, shape, machine.is_cpu)
    if needed > machine.memory:
        raise ValueError(
            f"One trial on {shape.n:,} and {shape.m:,} rows of {shape.d:,} features needs about {needed / 1e9:.3g} GB, "
            f"and the limit is {machine.memory / 1e9:.3g} GB. Use fewer rows, features or permutations, or a "
            "linear-time method such as 'me'. To try anyway, raise memory_limit (in bytes)."
        )


def check_chunk_fits(size: int, shape: Shape, machine: Machine) -> None:
    """An accelerator that runs out of memory halves its chunk. A CPU's process would be killed."""
    needed = 8 * size * shape.capacity(machine.is_cpu) * shape.d
    if size > 1 and machine.is_cpu and needed > machine.memory:
        raise ValueError(
            f"The data of chunk_size={size:,} trials need about {needed / 1e9:.3g} GB, and the limit is "
            f"{machine.memory / 1e9:.3g} GB. Lower chunk_size, or leave it out."
        )


def choose_chunking(task: Task, shape: Shape, trials: int, machine: Machine, size: int | None) -> Chunking:
    """Return the chunking of a job of so many trials. `size` is the user's own choice, if there is one.

    Rounding depends on the width, so the width never depends on the number of workers, nor on a CPU on that of trials.
    """
    plan = Plan(shape, machine.is_cpu)
    task, d = plan.largest(task), plan.features(task)  # Settings that share a program must share its chunking.
    floats = shape.capacity(machine.is_cpu) * d
    if not machine.is_cpu:
        fitting = _ACCELERATOR_SHARE * machine.memory / trial_memory(task, dataclasses.replace(shape, d=d), cpu=False)
        wanted = next(width for most, width in _ACCELERATOR_WIDTHS.items() if trials <= most)
        if machine.devices > 1:  # Each device gets a chunk.
            wanted = min(wanted, max(_power_of_two_below(trials / machine.devices), _NARROWEST_SHARED))
        size = size or _power_of_two_below(min(fitting, _ACCELERATOR_CHUNK_FLOATS / floats, wanted))
        return Chunking(size, size)
    size = size or cpu_chunk_size(floats)
    widest = min(task.cpu_width(dataclasses.replace(shape.filled(), d=d)), size)
    return Chunking(size, max(width for width in range(1, widest + 1) if size % width == 0))


def cpu_chunk_size(floats: int) -> int:
    """Return the trials of a CPU's chunk, when the data of each are so many numbers."""
    return _power_of_two_below(min(_CPU_CHUNK_FLOATS / floats, _CPU_CHUNK_TRIALS))


def _power_of_two_below(value: float) -> int:
    """Return the largest power of two that is at most the value, and at least 1."""
    return 1 << max(int(value).bit_length() - 1, 0)


def is_out_of_memory(error: Exception) -> bool:
    """jaxlib raises either class. A GPU's compiler runs kernels to choose among them, and may fail there.

    Once a CUDA graph has found no room, every later run of its program fails with the last of these signs.
    """
    signs = ("resource_exhausted", "out of memory", "autotuning failed", "recorded commands are not empty")
    text = str(error).lower()
    return isinstance(error, jax.errors.JaxRuntimeError | ValueError) and any(sign in text for sign in signs)


def jax_settings(with_device: bool) -> dict[str, object]:
    """Return the options of JAX that `with` can set. Another process has devices of its own, and is given none."""
    names = (*_SCOPED_OPTIONS, "default_device") if with_device else _SCOPED_OPTIONS
    return {name: getattr(jax.config, f"jax_{name}") for name in names}


@contextlib.contextmanager
def applying(settings: dict[str, object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            if value != getattr(jax.config, f"jax_{name}"):
                stack.enter_context(getattr(jax, name)(value))
        yield


def effective_options() -> str:
    """Describe every option of JAX that may change a program, as this thread sees it."""
    values = jax.config.values
    return repr([values.get(name) for name in _EFFECTIVE_OPTIONS])


def without_mesh() -> contextlib.AbstractContextManager[object]:
    """Set the user's mesh aside, since each of our programs runs on one device of its own."""
    return contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
