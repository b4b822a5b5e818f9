"""Notices when the code that built-in programs are traced from has been changed in memory, as by `mock.patch`.

A built-in's program is named by its fields and by the files on disk, so that it can be reused without tracing.
That name is true only while the functions, classes and constants in memory are those that the files define.
`record_package` notes those objects as the package is imported, and `is_unpatched` compares them before each reuse.
"""

import builtins
import functools
import operator
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from types import FunctionType, ModuleType

import numpy as np

# The rest of the engine only compiles and runs programs, so wrapping it changes none of them.
_TRACED_ENGINE = tuple(f"engine.{name}" for name in ("adapters", "chunks", "reports", "sources", "stacking"))
_TRACED = tuple(
    f"c2st_jax.{name}" for name in ("core", "numerics", "kit", "methods", "problems", "apps", *_TRACED_ENGINE)
)
# These have no part in a built-in's program: they describe the machine, call others, or wrap a user's own code.
_UNTRACED = tuple(
    f"c2st_jax.{name}" for name in ("core.limits", "core.platform", "apps.figure1", "numerics.flax_modules")
)
_PARTS_OF_JAX = ("lax", "nn", "numpy", "numpy.linalg", "random", "scipy.linalg", "scipy.special")
_LIBRARIES = ("math", "numpy", "optax", "jax", *(f"jax.{name}" for name in _PARTS_OF_JAX))
# Optax is imported only when it is needed, which leaves users much time to patch these first.
_OF_OPTAX = (
    "adam",
    "adamw",
    "apply_updates",
    "scale_by_adam",
    "sigmoid_binary_cross_entropy",
    "with_extra_args_support",
)
_LIBRARY_FOLDERS = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")] + site.getsitepackages()
_INSTALLED_FOLDERS = [*_LIBRARY_FOLDERS, site.getusersitepackages(), os.path.dirname(os.path.dirname(__file__))]
_INSTALLED_PREFIXES = ("<frozen", *(folder + os.sep for folder in _INSTALLED_FOLDERS))
_ABSENT = object()


def record_package() -> None:
    """Take the package's modules as they are now, at the end of its import, for what the files define."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_TRACED) and name not in _UNTRACED:
            _record.modules.add(name)
            _record.watch_deeply(module)
    is_unpatched()  # This records the libraries.


def is_unpatched() -> bool:
    """Return whether the built-in methods and problems, and the libraries that they call, are as their files say."""
    with _lock:
        for name in _LIBRARIES:
            library = None if name in _record.modules else sys.modules.get(name)
            # Another thread may be half way through importing a library, which is then recorded at a later call.
            if library is not None and not getattr(library.__spec__, "_initializing", False):
                if _looks_patched(library):
                    return False
                _record.modules.add(name)
                _record.watch_names(library)
        return _record.is_current()


def is_installed(path: str) -> bool:
    """Return whether a source file belongs to Python, to an installed package or to this one, and not to the user."""
    folders = (folder for folder in sys.path if isinstance(folder, str) and path.startswith(folder))
    return path.startswith(_INSTALLED_PREFIXES) or any(path in _installed_files(folder) for folder in folders)


@functools.cache
def _installed_files(folder: str) -> set[str]:
    """Return the files that pip has put in another folder of the path, as with `--target` or a cluster's modules."""
    lines = (line for record in Path(folder).glob("*.dist-info/RECORD") for line in record.read_text("utf-8").split())
    return {os.path.join(folder, *line.partition(",")[0].split("/")) for line in lines}


class _Record:
    """What some modules and their classes held when they were first seen."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        # Each of these four pairs a live object with what it held.
        self._namespaces: list[tuple[object, dict[str, object]]] = []
        self._containers: list[tuple[Collection[object], list[object]]] = []
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        self._codes: dict[FunctionType, object] = {}
        # These are live views of every namespace and container, and the objects that they showed at the last check.
        self._views: list[Collection[object]] = []
        self._last_seen: list[object] = []
        self._last_verdict = True

    def watch_names(self, owner: ModuleType | type) -> None:
        """Record the object that each name of a module or a class stands for."""
        self._namespaces.append((owner, dict(vars(owner))))
        self._views.append(vars(owner).values())

    def watch_deeply(self, owner: ModuleType | type) -> None:
        """Record its names, and also those of its classes, the code of its functions and the items of its constants."""
        self.watch_names(owner)
        module = owner.__module__ if isinstance(owner, type) else owner.__name__
        for name, value in list(vars(owner).items()):
            if isinstance(value, type) and (value.__module__, value.__qualname__) == (module, name):
                self.watch_deeply(value)
            elif isinstance(value, FunctionType) and value.__module__ == module:
                self._codes[value] = value.__code__
            elif name.isupper() and isinstance(value, np.ndarray):
                self._arrays.append((value, value.tobytes()))
            elif name.isupper() and isinstance(value, dict | list):
                items = value.values() if isinstance(value, dict) else value
                self._containers.append((items, list(items)))
                self._views.append(items)

    def is_current(self) -> bool:
        """Every call of a test asks this, so names are compared one by one only after something has moved."""
        seen: list[object] = list(map(operator.attrgetter("__code__"), self._codes))
        for view in self._views:
            seen += view
        try:  # Comparing lists is far quicker than `_are_identical`, but calls `==` on items that are not identical.
            has_moved = seen != self._last_seen
        except (TypeError, ValueError):  # An array has been replaced.
            has_moved = True
        if has_moved:
            self._last_seen = seen
            self._last_verdict = (
                all(function.__code__ is code for function, code in self._codes.items())
                and all(_are_identical(items, recorded) for items, recorded in self._containers)
                and all(_has_same_names(owner, recorded) for owner, recorded in self._namespaces)
            )
        return self._last_verdict and all(array.tobytes() == recorded for array, recorded in self._arrays)


_record = _Record()
_lock = threading.Lock()


def _looks_patched(library: ModuleType) -> bool:
    """A library may be patched before we first see it, which shows in where its functions come from."""
    package = sys.modules[library.__name__.partition(".")[0]]
    folder = os.path.dirname(getattr(package, "__file__", None) or "?")
    for name, value in list(vars(library).items()):
        path = value.__code__.co_filename if type(value) is FunctionType else folder
        if type(value).__module__ == "unittest.mock" or not (path.startswith(folder) or is_installed(path)):
            return True
        if library.__name__ == "optax" and name in _OF_OPTAX and getattr(value, "__name__", None) != name:
            return True
    return False


def _are_identical(first: Collection[object], second: Collection[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _has_same_names(owner: object, recorded: Mapping[str, object]) -> bool:
    """Imports add names to modules, and that is harmless. A new name matters only if it hides another."""
    now = dict(vars(owner))
    outer_scopes = owner.__mro__[1:] if isinstance(owner, type) else [builtins]
    for name in now.keys() | recorded.keys():
        if name.startswith("__") and name != "__call__":
            continue
        if name in recorded:
            expected = recorded[name]
        else:
            expected = next((vars(scope)[name] for scope in outer_scopes if name in vars(scope)), now[name])
        if now.get(name, _ABSENT) is not expected:
            return False
    return True
