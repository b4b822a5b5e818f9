"""The fused test, `auto`."""

from c2st_jax.methods.fused.method import Fused

__all__ = ["Fused"]
