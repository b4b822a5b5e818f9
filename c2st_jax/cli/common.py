"""What the commands share: JSON, and messages in terms of flags."""

import json
import math
from collections.abc import Mapping

import numpy as np

from c2st_jax.core.errors import Argument, Field, Message, message_of
from c2st_jax.data.files.names import argument as quoted


def in_flags(message: str | BaseException) -> str:
    """A message with each argument that it advises on, such as nan_policy='omit', as the flag that does it."""
    text = message if isinstance(message, str) else message_of(message)
    return "".join(map(_as_flag, text.parts)) if isinstance(text, Message) else text


def _as_flag(part: str | Argument) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Field):
        return f"--set {part}"
    flag = f"--{part.name.replace('_', '-')}"
    return flag if part.value is ... else f"{flag} {quoted(str(part.value))}"


def names_in(texts: list[str]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def check_seed(seed: int | None) -> None:
    if seed is not None and seed < 0:
        raise ValueError(f"--seed must be >= 0; got {seed}.")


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
