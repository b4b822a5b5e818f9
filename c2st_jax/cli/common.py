"""What the commands share: verdicts, JSON, and messages in terms of flags."""

import argparse
import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from c2st_jax.core.errors import Argument, Field, Message, message_of
from c2st_jax.data.files.names import argument as quoted

DIFFERENCE_FOUND = 3


def add_verdict_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--alpha", type=float, default=0.05, help="the chance of a false alarm (default: 0.05)")
    add("--fail-on-difference", action="store_true", help=f"exit with status {DIFFERENCE_FOUND} if one is found")


def file_names(paths: list[Path]) -> list[str]:
    """The shortest names that tell them apart."""
    for names in ([path.name if path.is_dir() else path.stem for path in paths], list(map(str, paths))):
        if all(names) and len(set(names)) == len(paths):
            return names
    raise ValueError(f"{max(paths, key=paths.count)} is given twice. Name each once.")


def in_flags(message: str | BaseException) -> str:
    """A message with each argument that it advises on, such as nan_policy='omit', as the flag that does it."""
    text = message if isinstance(message, str) else message_of(message)
    return "".join(map(_as_flag, text.parts)) if isinstance(text, Message) else text


def _as_flag(part: str | Argument) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Field):
        return f"--set {part}"
    by_id = part.name == "paired" and part.value is not ... and part.value is not True
    flag = "--pair-by" if by_id else f"--{part.name.replace('_', '-')}"
    return flag if part.value is ... or part.value is True else f"{flag} {quoted(str(part.value))}"


def names_in(texts: list[str]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def check_seed(seed: int | None) -> None:
    if seed is not None and seed < 0:
        raise ValueError(f"--seed must be >= 0; got {seed}.")


def print_json(value: Mapping[str, object]) -> None:
    print(json.dumps(_jsonable(value), default=str))


def records(frame: pd.DataFrame | None) -> object:
    return None if frame is None else frame.astype(object).where(frame.notna(), None).to_dict("records")


def _jsonable(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _jsonable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
