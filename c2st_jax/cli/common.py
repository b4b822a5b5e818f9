"""What the commands share: the compile cache, JSON, and messages in terms of flags."""

import contextlib
import json
import math
import os
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

_FLAGS = {"exclude": "--exclude", "columns": "--columns", "groups": "--groups", "nan_policy": "--nan-policy"}
_KEYWORD = re.compile(rf"\b({'|'.join(_FLAGS)})=(?:'(\w+)')?")


def in_flags(message: str) -> str:
    """Rewrite the library's advice, such as nan_policy='omit', as the flag that does it."""
    message = _KEYWORD.sub(lambda found: f"{_FLAGS[found[1]]} {found[2] or ''}".strip(), message)
    message = message.replace("rng must be None, an integer >= 0 or a NumPy generator", "--seed must be >= 0")
    return re.sub(r"\b([Uu]se|set) (max_rows|permutations|null)=", r"\1 --set \2=", message)


def use_compile_cache() -> None:
    """Keep compiled programs between runs, unless JAX already has a folder for them or none can be made."""
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        with contextlib.suppress(OSError, RuntimeError):
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "c2st-jax"
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(_jsonable(value), default=str))


def _jsonable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _jsonable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
