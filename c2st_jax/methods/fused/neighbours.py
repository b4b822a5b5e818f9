"""Whether near neighbours tend to come from one sample: structure too fine for a few landmarks to resolve.

The rows are put in an order that keeps near ones together, and only pairs within a tile of that order are
compared. So the cost is linear in the rows.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core.loops import in_blocks, matmul
from c2st_jax.core.sizes import Count, indices
from c2st_jax.methods.fused.basis import Basis, coordinates
from c2st_jax.numerics.distances import squared_distances

TILE_ROWS, _MOST_AXES, _BITS = 128, 3, 10
# Each kernel's squared width, in typical squared distances to the nearest row: about 3 and 15 neighbours in a plane.
NEIGHBOUR_WIDTHS = {"nearest": 5.0, "near": 25.0}


def spatial_order(basis: Basis, rows: Array, count: Count) -> Array:
    """Morton's order along the leading principal axes. Rows in one cell keep their order, so shuffle them first."""
    axes = basis.axes[:, :_MOST_AXES]
    # Rounding decides an eigenvector's sign, and must not decide the order.
    signs = jnp.sign(matmul(np.cos(np.arange(len(axes), dtype=np.float32))[None], axes))
    along = matmul(coordinates(basis, rows), axes * signs)
    cells = jnp.minimum(jax.nn.sigmoid(1.7 * along) * 2**_BITS, 2**_BITS - 1).astype(jnp.int32)
    bits, axes_used = np.arange(_BITS, dtype=np.int32), along.shape[1]
    places = bits[None] * axes_used + np.arange(axes_used, dtype=np.int32)[::-1, None]
    codes = (((cells[..., None] >> bits[None, None]) & 1) << places[None]).sum((1, 2), dtype=jnp.int32)
    return jnp.argsort(jnp.where(indices(len(rows)) < count, codes, 2**30), stable=True)


def neighbour_forms(points: Array, centred_labels: Array, real: Array) -> Array:
    """(widths, relabellings): c'Kc over the tiles of consecutive points. Padding has c = 0."""
    widths = np.array(list(NEIGHBOUR_WIDTHS.values()), np.float32)[:, None, None]

    def of_tile(points: Array, labels: Array, real: Array) -> Array:
        squared = squared_distances(points, points)
        nearest = jnp.where((squared > 0) & (real[None] > 0), squared, 1e6).min(1)
        typical = jnp.exp((jnp.log(nearest) * real).sum() / jnp.maximum(real.sum(), 1))
        return (matmul(jnp.exp(-squared[None] / (widths * typical)), labels) * labels[None]).sum(1)

    return jax.vmap(of_tile)(*(in_blocks(values, TILE_ROWS) for values in (points, centred_labels, real))).sum(0)
