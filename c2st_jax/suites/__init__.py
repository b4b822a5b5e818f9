"""The suites that `benchmark` takes, by name."""

from c2st_jax.suites.catalogue import NAMES

__all__ = ["NAMES"]
