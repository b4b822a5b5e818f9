"""Kernels: Gaussian, Laplace, or a user's function."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from c2st_jax.core.rules import CALLABLE, one_of
from c2st_jax.numerics.distances import resolved_distances

Kernel = str | Callable[..., Array]
KERNEL = one_of("gaussian", "laplace") | CALLABLE


def has_bandwidth(kernel: Kernel) -> bool:
    """A user's kernel has one when it needs a third argument."""
    if isinstance(kernel, str):
        return True
    parameters = inspect.signature(kernel).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) > 2


def radial(kernel: str, squared: Array) -> Array:
    """A named kernel at a squared distance in bandwidths."""
    if kernel == "gaussian":
        return jnp.exp(-0.5 * squared)
    return jnp.exp(-jnp.sqrt(squared + 1e-30))  # the offset keeps the gradient finite at zero


def gram(kernel: Kernel, a: Array, b: Array, bandwidth: Array) -> Array:
    """The (len(a), len(b)) kernel matrix."""
    if isinstance(kernel, str):
        return radial(kernel, resolved_distances(a, b, bandwidth) * bandwidth**-2)
    extra = (bandwidth,) if has_bandwidth(kernel) else ()
    if _takes_matrices(kernel, a.shape[1], extra):
        return kernel(a, b, *extra).astype(jnp.float32)
    return jax.vmap(lambda u: jax.vmap(lambda v: kernel(u, v, *extra))(b))(a).astype(jnp.float32)


def paired(kernel: Kernel, a: Array, b: Array, bandwidth: Array) -> Array:
    """k(a[i], b[i]) for each i."""
    if isinstance(kernel, str):
        return radial(kernel, ((a - b) ** 2).sum(1) * bandwidth**-2)
    return jax.vmap(lambda u, v: gram(kernel, u[None], v[None], bandwidth)[0, 0])(a, b)


def _takes_matrices(kernel: Callable[..., Array], d: int, extra: tuple[Array, ...]) -> bool:
    """Whether a user's kernel maps two matrices to their Gram matrix, rather than two rows to a number."""
    failure = None
    for shapes, result in ((((d + 1, d), (d + 2, d)), (d + 1, d + 2)), (((d,), (d,)), ())):
        try:
            operands = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
            if jax.eval_shape(kernel, *operands, *extra).shape == result:
                return bool(result)
        except (TypeError, ValueError, IndexError) as error:
            failure = error
    raise TypeError(
        "kernel must be written with jax.numpy, and map two rows to a number or two matrices to their "
        "Gram matrix: kernel(a, b), or kernel(a, b, bandwidth)."
    ) from failure
