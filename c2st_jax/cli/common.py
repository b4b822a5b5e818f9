"""What the commands share: the compile cache, JSON, and messages in terms of flags."""

import contextlib
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from c2st_jax.core.errors import Argument, Field, Message, message_of
from c2st_jax.data.files.names import argument as quoted


def in_flags(message: str | BaseException) -> str:
    """A message with each argument that it advises on, such as nan_policy='omit', as the flag that does it."""
    text = message if isinstance(message, str) else message_of(message)
    return "".join(map(_as_flag, text.parts)) if isinstance(text, Message) else _rewritten(text)


def _as_flag(part: str | Argument) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Field):
        return f"--set {part}"
    flag = f"--{part.name.replace('_', '-')}"
    return flag if part.value is ... else f"{flag} {quoted(str(part.value))}"


def _rewritten(text: str) -> str:
    """For the advice in api, methods and apps/causal that is still plain text."""
    keyword = r"\b(columns|exclude|nan_policy)=(?:'(\w+)')?"
    text = re.sub(keyword, lambda found: _as_flag(Argument(found[1], found[2] or ...)), text)
    return re.sub(r"\b([Uu]se|set) (max_rows|permutations|null)=", r"\1 --set \2=", text)


def check_seed(seed: int | None) -> None:
    if seed is not None and seed < 0:
        raise ValueError(f"--seed must be >= 0; got {seed}.")


def use_compile_cache() -> None:
    """Keep compiled programs between runs, unless JAX already has a folder for them or none can be made."""
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        with contextlib.suppress(OSError, RuntimeError):
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "c2st-jax"
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def print_json(value: Mapping[str, object]) -> None:
    print(json.dumps(_jsonable(value), default=str))


def _jsonable(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _jsonable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
