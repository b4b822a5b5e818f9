"""Keeps compiled programs on disk. Whatever goes wrong here costs a compilation, and nothing else.

A program's name is a digest of all that can change its code, from this package's files to the processor. Its file
holds a checksum and then the pickled executable. Loading a program runs it, so only the user's own files are read.
"""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import platform
import re
import secrets
import stat
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from jax.tree_util import PyTreeDef

from c2st_jax.core.errors import warn
from c2st_jax.core.limits import core_count
from c2st_jax.engine.devices import installed_versions, without_mesh

_VARIABLE = "C2ST_CACHE"
_MOST_BYTES = 2**29
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.program|c2st-\w+\.partial")
_CHECKSUM_BYTES = 32
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "scipy")
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "PJRT_NPROC", "NVIDIA_TF32_OVERRIDE")
_PROCESSOR_LINES = ("model", "cpu family", "flags", "Features", "CPU implementer", "CPU part", "isa")

_makers: weakref.WeakValueDictionary[str, threading.Semaphore] = weakref.WeakValueDictionary()
_making_lock = threading.Lock()


def _source_digest() -> str | None:
    """Return a digest of the package's files, or None if they cannot be read."""
    root = Path(__file__).parents[1]
    digest = hashlib.sha256()
    try:
        paths = sorted(root.rglob("*.py"))
        for path in paths:
            digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    except OSError:
        return None
    return digest.hexdigest() if paths else None


# These are taken at import, since an upgrade changes the files under a running process.
_SOURCE = _source_digest()
_VERSIONS = installed_versions(*_PACKAGES)


def source_name() -> str:
    """Return a short digest of the package's files, which tells two builds of one version apart."""
    return (_SOURCE or "unknown")[:12]


def name_of(program: str, device: jax.Device) -> str:
    """Return a digest of the program's description, and of all else that can change its code."""
    # Devices of one kind share their programs, and an accelerator's do not depend on its host.
    hardware = device.platform, device.device_kind, *((_processor(), core_count()) if device.platform == "cpu" else ())
    software = _SOURCE, _VERSIONS, sys.version, device.client.platform_version
    compiler_settings = [os.environ.get(name) for name in _COMPILER_VARIABLES]
    return hashlib.sha256(repr((program, hardware, software, compiler_settings)).encode()).hexdigest()


def load(name: str, device: jax.Device) -> Compiled | None:
    """Return the stored program, or None if it is absent, damaged or open to other users."""
    with contextlib.suppress(Exception):
        from jax.experimental.serialize_executable import deserialize_and_load

        directory = folder()
        if directory is None:
            return None
        path = directory / f"{name}.program"
        if not (_is_private(directory) and _is_private(path) and path.is_file()):
            return None
        content = path.read_bytes()
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != _checksum(name, payload):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # `_trim` goes by this time.
        device_id, (code, arguments, outputs) = pickle.loads(payload)
        if b"lapack_" in code:
            _initialise_lapack()
        if device_id != device.id:
            return _load_on_another(code, arguments, outputs, device)
        return deserialize_and_load(code, arguments, outputs, backend=device.client, execution_devices=[device])
    return None


def _load_on_another(code: bytes, arguments: PyTreeDef, outputs: PyTreeDef, device: jax.Device) -> Compiled | None:
    """Do as `deserialize_and_load` for a program of another device, as JAX's own cache does. No public call can."""
    from jaxlib import xla_client

    options = xla_client.CompileOptions()
    options.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id]]))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: tuple[str, bytes]) -> object:
            if name[0] == "exec":
                return device.client.deserialize_executable(name[1], xla_client.DeviceList((device,)), options)
            return {"device": device, "client": device.client}[name[0]]

    parts = Unpickler(io.BytesIO(code)).load()
    # From JAX 0.12 a version comes first, and the program's constants last.
    unloaded, leaves, no_keywords, constants = parts[1:] if len(parts) > 3 else (*parts, [])
    compiled = Compiled(unloaded.load(), constants, arguments.unflatten(leaves), outputs, no_kwargs=no_keywords)
    return compiled if compiled.runtime_executable().local_devices() == [device] else None  # type: ignore[union-attr]


@contextlib.contextmanager
def making(name: str) -> Iterator[None]:
    """Let one thread at a time load or make a program, so that the other devices find it stored."""
    with _making_lock:
        lock = _makers.setdefault(name, threading.Semaphore())
    with lock if folder() else contextlib.nullcontext():
        yield


@functools.cache
def _warn_once_of_no_serialising() -> None:
    warn(
        f"JAX cannot serialise a program for this device, so each run compiles it again. {_VARIABLE}=off silences this."
    )


def save(name: str, compiled: Compiled, device: jax.Device) -> None:
    """Call this before the program's first run, after which XLA cannot serialise a sort."""
    directory = folder()
    # Modules are imported late, so after an upgrade a program may be made of two releases.
    if directory is None or _source_digest() != _SOURCE or installed_versions(*_PACKAGES) != _VERSIONS:
        return
    try:
        from jax.experimental.serialize_executable import serialize

        payload = pickle.dumps((device.id, serialize(compiled)))
    except Exception:
        return _warn_once_of_no_serialising()
    with contextlib.suppress(OSError):
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(directory):
            return
        # On Windows, `tempfile` would try new names for ever in a folder that cannot be written to.
        partial = directory / f"c2st-{secrets.token_hex(8)}.partial"
        try:
            with open(partial, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(_checksum(name, payload) + payload)
            os.replace(partial, directory / f"{name}.program")  # Another process sees all of it or nothing.
        finally:
            partial.unlink(missing_ok=True)
        _trim(directory)


def folder() -> Path | None:
    """Return where programs are kept, or None if that is turned off."""
    chosen = os.environ.get(_VARIABLE, "")
    if _SOURCE is None or chosen.lower() in ("off", "0"):
        return None
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "c2st-jax"
    try:
        return Path(chosen or default).expanduser() / "programs"
    except RuntimeError:  # This user has no home.
        return None


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    before = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = "off"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = before


@functools.cache
def _processor() -> list[str]:
    """Return the processor's model and features. Where they are unknown, no other machine shares programs."""
    try:
        with open("/proc/cpuinfo") as file:
            first_core = file.read(2**14).split("\n\n")[0]
    except OSError:
        return [platform.machine(), platform.node()]
    return [platform.machine(), *(line for line in first_core.splitlines() if line.startswith(_PROCESSOR_LINES))]


def _is_private(path: Path) -> bool:
    """Return whether nobody but this user can have written it. Windows has no such modes."""
    if not hasattr(os, "geteuid"):
        return True
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


@functools.cache
def _initialise_lapack() -> None:
    """Lowering a call of LAPACK does this. A program that was only loaded would crash without it."""
    with jax.disable_jit(False), without_mesh():
        jax.jit(jnp.linalg.cholesky).trace(jax.ShapeDtypeStruct((2, 2), jnp.float32)).lower(lowering_platforms=("cpu",))


def _trim(directory: Path) -> None:
    """Delete the programs that have gone unused for longest, until the rest fit in `_MOST_BYTES`."""
    files = []
    for entry in os.scandir(directory):
        with contextlib.suppress(FileNotFoundError):  # Another process has just deleted it.
            if _OUR_FILES.fullmatch(entry.name):
                files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > _MOST_BYTES:
            Path(path).unlink(missing_ok=True)
