"""Compiled programs, each made once however many threads ask for it.

A built-in's program is known by a key, under which it is also stored on disk. A user's code is traced again, and
shares a program only with a trace that has the same `trace_digest`.
"""

import dataclasses
import hashlib
import math
import re
import secrets
import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.stages import Compiled, Lowered, Traced

from c2st_jax.core.method import PyTree
from c2st_jax.core.platform import tracing_for
from c2st_jax.engine import stacking, store
from c2st_jax.engine.clock import compiling, using_xla
from c2st_jax.engine.devices import effective_options, is_out_of_memory, without_mesh
from c2st_jax.engine.patches import is_unpatched
from c2st_jax.engine.progress import announcing_compilation

if TYPE_CHECKING:
    from jax.extend.core import Jaxpr

# These apply only to our own programs, and JAX's settings are left alone. LLVM's first level compiles a quarter
# sooner, and its code is as fast on the whole.
OPTIONS: dict[str, dict[str, str | int | bool]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1},
    # Timing candidate kernels for each small product is slow, and lets the choice vary between compilations.
    # At some widths of a chunk, the one Triton kernel that XLA makes of a normalised sum takes minutes to compile.
    "gpu": {
        "xla_gpu_autotune_level": 0,
        "xla_gpu_enable_triton_gemm": False,
        "xla_disable_hlo_passes": "triton-softmax-rewriter",
    },
}
# Chunks already fill the cores, so splitting one operation between threads only adds hand-overs.
_THREADING_PASS = "cpu-parallel-task-assigner"
# This removes `optimization_barrier` before operations are fused, and ours are there to stop slow fusions.
_BARRIER_PASS = "cse_barrier_expander"
# Adding up in a tree takes three kernels for one, and only long sums need its accuracy.
_TREE_PASS = "tree_reduction_rewriter"
_MOST_ROWS_ADDED_IN_TURN = 4096
# A CPU program holds hundreds of memory mappings, and Linux allows a process 65,530. Each device has its own share.
MOST_LIVE = 64
# A job has a sampler, and its task at most three stages.
MOST_LIVE_JOBS = MOST_LIVE // 4

_live: dict[jax.Device | str, OrderedDict[Hashable, "_Slot"]] = {}
_live_lock = threading.Lock()
# NumPy 2.0 keeps its print options for the whole process, so two threads could restore each other's.
_printing_lock = threading.Lock()


@dataclasses.dataclass(eq=False)
class Program:
    """A function that is compiled for one device when first needed.

    Programs with one `key` share their compilation, and its `repr` names them in the store. A user's code has no key,
    since it may read a variable that has changed. A key is also ignored while a built-in is patched.
    """

    function: Callable[..., PyTree]
    arguments: PyTree  # These give the shapes and dtypes.
    device: jax.Device
    key: Hashable
    alone: bool = False  # If true, the program may use every core.
    capacity: float = math.inf  # This bounds the rows that it adds up.

    def __post_init__(self) -> None:
        skipped = [] if self.alone else [_THREADING_PASS]
        if self.key is not None:
            skipped += [_BARRIER_PASS, _TREE_PASS] if self.capacity <= _MOST_ROWS_ADDED_IN_TURN else [_BARRIER_PASS]
        self._options = OPTIONS.get(self.device.platform, {})
        if self.device.platform == "cpu" and skipped:
            self._options = self._options | {"xla_disable_hlo_passes": ",".join(skipped)}
        leaves, structure = jax.tree.flatten(self.arguments)
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        self._signature = structure, shapes, repr(self._options), effective_options()
        self._identity: Hashable = None
        self._lock = threading.Lock()

    def compile(self) -> Compiled:
        with self._lock:
            if self._identity is not None and (compiled := self._slot(self._identity).compiled):
                return compiled
            # The program is new, or has been dropped. Either way its code may not be what it last was.
            with announcing_compilation():
                return self._by_key() if self.key is not None and is_unpatched() else self._by_trace()

    def _slot(self, identity: Hashable) -> "_Slot":
        """Take this identity, and return its slot. The least recently used slot is dropped if there are too many."""
        self._identity = identity
        name = identity, self._signature, self.device
        with _live_lock:
            # The devices of a CPU share the process's mappings.
            slots = _live.setdefault("cpu" if self.device.platform == "cpu" else self.device, OrderedDict())
            slot = slots.setdefault(name, _Slot())
            slots.move_to_end(name)
            if len(slots) > MOST_LIVE:
                slots.popitem(last=False)
            return slot

    def _by_trace(self) -> Compiled:
        with compiling():
            traced, lowered = self.lower()
            constants = Constants(traced)
        slot = self._slot((trace_digest(constants, lowered) or object(), lowered.out_tree))
        with slot.lock:
            if slot.compiled is None or not (slot.constants and slot.constants.are_unchanged()):
                with compiling():
                    slot.compiled = self.build(lowered)
                    slot.constants = constants
            return slot.compiled

    def _by_key(self) -> Compiled:
        slot = self._slot(self.key)
        with slot.lock:
            if slot.compiled is None:
                with compiling():
                    slot.compiled = self._from_store()
            return slot.compiled or self._by_trace()

    def _from_store(self) -> Compiled | None:
        """Load the program, or else build and store it. Return None if another thread patched the code meanwhile."""
        # A field may hold a NumPy number, whose digits must all count.
        with _printing_lock, np.printoptions(floatmode="unique", threshold=sys.maxsize, formatter={}, legacy=False):
            described = repr((self.key, self._signature))
        name = store.name_of(described, self.device)
        with store.making(name):
            compiled = store.load(name, self.device)
            if compiled is None:
                # A program from JAX's own cache would be stored without its code. A new name bypasses that cache.
                cached = jax.config.jax_compilation_cache_dir and store.folder()  # type: ignore[attr-defined]
                lowered = self.lower(f"program_{secrets.token_hex(8)}" if cached else "program")[1]
                if is_unpatched():
                    compiled = self.build(lowered)
                    store.save(name, compiled, self.device)
        return compiled

    def lower(self, name: str = "program") -> tuple[Traced, Lowered]:
        # The newest JAX deprecates the class, and older ones lack the function.
        make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
        place = make(self.device)
        arguments = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place), self.arguments)

        # JAX keeps a function's executables for as long as the function lives, and this one does not.
        def program(*arguments: PyTree) -> PyTree:
            return self.function(*arguments)

        program.__name__ = name
        with jax.disable_jit(False), without_mesh(), tracing_for(self.device.platform):
            traced = jax.jit(program, out_shardings=place).trace(*arguments)
            return traced, traced.lower()

    def build(self, lowered: Lowered) -> Compiled:
        with using_xla():
            try:
                return lowered.compile(self._options or None)  # type: ignore[arg-type]
            except jax.errors.JaxRuntimeError as error:
                if not self._options or is_out_of_memory(error):
                    raise
                return lowered.compile()  # This XLA has dropped an option, or cannot do without a pass.

    def __call__(self, *arguments: PyTree) -> PyTree:
        with jax.disable_jit(False), without_mesh():
            return self.compile()(*arguments)


@dataclasses.dataclass
class _Slot:
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    compiled: Compiled | None = None
    constants: "Constants | None" = None


class Constants:
    """The arrays that a trace closes over, and the operations that take each of them.

    Depending on its version and settings, JAX writes such an array into the lowered text, or passes it as a hidden
    argument. So the arrays are read from the jaxpr, at every depth.
    """

    def __init__(self, traced: Traced) -> None:
        self._numbers: dict[stacking.Opaque, int] = {}
        self._wiring = hashlib.sha256(repr(self._described(traced.jaxpr)).encode()).digest()
        self._arrays = [array.value for array in self._numbers]
        self.digest = self._read()

    def _described(self, part: object) -> object:
        """Describe a part of the trace by nested lists, in which each array and each variable is a number."""
        from jax.extend.core import ClosedJaxpr, Jaxpr  # This is slow to import, and only a user's code needs it.

        if isinstance(part, ClosedJaxpr):
            return [self._number(array) for array in part.consts], self._operations(part.jaxpr)
        if isinstance(part, Jaxpr):
            return self._operations(part)
        if isinstance(part, tuple | list):
            return [self._described(item) for item in part]
        return self._number(part) if getattr(part, "ndim", 0) and hasattr(part, "__array__") else None

    def _number(self, array: object) -> int:
        return self._numbers.setdefault(stacking.Opaque(array), len(self._numbers))

    def _operations(self, jaxpr: "Jaxpr") -> object:
        from jax.extend.core import Literal

        made = (variable for equation in jaxpr.eqns for variable in equation.outvars)
        numbers = {id(variable): i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}

        def named(atom: object) -> object:
            return [self._described(atom.val)] if isinstance(atom, Literal) else numbers[id(atom)]

        operations = []
        for equation in jaxpr.eqns:
            inputs = [named(atom) for atom in equation.invars]
            operations.append((equation.primitive.name, inputs, self._described(list(equation.params.values()))))
        return operations, [named(atom) for atom in jaxpr.outvars]

    def values(self) -> Iterator[np.ndarray]:
        for array in self._arrays:
            is_key = jax.dtypes.issubdtype(getattr(array, "dtype", np.float32), jax.dtypes.prng_key)
            yield np.asarray(jax.random.key_data(array) if is_key else array)  # type: ignore[arg-type]

    def _read(self) -> bytes | None:
        """Return a digest, or None if an array cannot be read or is a reference that the program may write to."""
        if any(isinstance(array, jax.Ref) for array in self._arrays):
            return None
        digest = hashlib.sha256(self._wiring)
        try:
            for values in self.values():
                digest.update(f"{values.dtype}{values.shape}".encode() + values.tobytes())
        except (TypeError, RuntimeError):  # The array is a tracer, or has been deleted.
            return None
        return digest.digest() if self._arrays else b""

    def are_unchanged(self) -> bool:
        """A compiled program may hold the user's own arrays and not copies, and those can be refilled."""
        return self._read() == self.digest


def trace_digest(constants: Constants, lowered: Lowered) -> str | None:
    """Return a digest that only programs which compute the same share, or None if a part of this one is hidden."""
    text = lowered.as_text()
    if constants.digest is None or re.search(r"custom_call @\w*callback", text):
        return None
    known = Counter(array.shape for array in [*jax.tree.leaves(lowered.args_info), *constants.values()])
    signature = text.partition("@main(")[2].partition("\n")[0]  # This has the hidden arguments too.
    tensors = re.findall(r"%\w+: tensor<((?:\d+x)*)", signature)
    passed = Counter(tuple(map(int, sizes.split("x")[:-1])) for sizes in tensors)
    if not passed <= known:  # This JAX passes an array that the jaxpr does not show.
        return None
    return hashlib.sha256(text.encode() + constants.digest).hexdigest()
