"""The packages of the `images` extra."""

import importlib
from types import ModuleType


def import_extra(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(f"{purpose} needs an extra. Run pip install 'c2st-jax[images]'.") from None
