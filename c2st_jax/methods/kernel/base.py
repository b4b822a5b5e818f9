"""What the kernel tests share: coordinates, a bandwidth, the witness of an MMD, and tiles of the kernel."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from jax import Array

from c2st_jax.core.batch import Batch, Shape
from c2st_jax.core.fields import BOOLEAN, FRACTION, NONE, POSITIVE, one_of, pytree, static, traced
from c2st_jax.core.loops import in_blocks
from c2st_jax.core.method import Details
from c2st_jax.core.primitives import at
from c2st_jax.core.rescaling import Invariance, Rescaling
from c2st_jax.core.runners import xp
from c2st_jax.core.sizes import Count
from c2st_jax.kit.base import ResamplingMethod, check_quadratic_size, feature_room, padded_share
from c2st_jax.kit.pooled import TILED_FEATURE_ROOMS
from c2st_jax.numerics.distances import (
    KERNEL,
    Kernel,
    MeanKernels,
    gram,
    has_bandwidth,
    median_distance,
    tile_rows,
    tiled_memory,
)
from c2st_jax.numerics.permutations import draw_rows, relabellings
from c2st_jax.numerics.scaling import Scaler, probed_scaler

# This many rows give the median distance when it is the bandwidth, and this many when it only centres a search.
MEDIAN_ROWS = 512
ROUGH_MEDIAN_ROWS = 96

Tiles = Callable[[Array, Array], Array]


class Coordinates(NamedTuple):
    """A kernel sees scaled rows. `gain` converts the user's bandwidth, and only wild values pass the `bounds`."""

    scaler: Scaler
    gain: Array
    bounds: Array  # (2, d)

    def __call__(self, batch: Batch) -> Batch:
        return batch.with_rows(self.scaler(batch.rows))


@pytree
class KernelMethod(ResamplingMethod):
    """A test with a kernel, whose bandwidth is in the data's units or, with `standardize`, in standard deviations."""

    bandwidth: float | str = traced(default="power", rule=POSITIVE | one_of("median", "power"))
    kernel: Kernel = static(default="gaussian", rule=KERNEL, kw_only=True)
    train_fraction: float = static(default=0.5, rule=FRACTION, kw_only=True)
    standardize: bool | None = static(default=None, rule=BOOLEAN | NONE, kw_only=True)

    @property
    def invariance(self) -> Invariance:
        if self.standardize:
            return "affine"
        return "similarity" if isinstance(self.kernel, str) else None

    @property
    def _tunes_bandwidth(self) -> bool:
        return isinstance(self.bandwidth, str) and self.bandwidth == "power" and has_bandwidth(self.kernel)

    def for_mixed_units(self) -> Self:
        # A bandwidth that is given as a number stays a length in the data's units.
        if self.standardize is None and isinstance(self.bandwidth, str):
            return dataclasses.replace(self, standardize=True)
        return self

    def padded_fields(self, shape: Shape, capacity: int) -> dict[str, object]:
        share = padded_share(self.train_fraction, type(self).train_fraction, shape, capacity)
        return super().padded_fields(shape, capacity) | {"train_fraction": share}

    def in_units(self, units: Rescaling) -> Self:
        if self.standardize or isinstance(self.bandwidth, str):
            return self
        return dataclasses.replace(self, bandwidth=self.bandwidth / float(units.scale[0]))

    def restore(self, details: Details, units: Rescaling) -> Details:
        if self.standardize or "bandwidth" not in details:
            return details
        return details | {"bandwidth": np.float64(details["bandwidth"]) * units.scale[0]}

    def coordinates(self, key: Array, batch: Batch) -> Coordinates:
        scaler = probed_scaler(key, batch.rows, batch.total, per_feature=bool(self.standardize))
        assert scaler.limit is not None
        bounds = xp.stack([-scaler.limit, scaler.limit])
        if self.standardize:
            return Coordinates(scaler, xp.float32(1), bounds)
        if self.invariance is None:  # A user's kernel gets the rows as they are.
            zero = xp.zeros(batch.d, xp.float32)
            return Coordinates(Scaler(zero, zero + 1), xp.float32(1), scaler.inverse(bounds))
        # Distances must stay in proportion to those in the data's units, so wild values are not drawn in.
        return Coordinates(scaler._replace(limit=None), scaler.gain[0], bounds)

    def untuned_bandwidth(self, batch: Batch, coordinates: Coordinates, key: Array | None = None) -> Array:
        """Return the fixed bandwidth, or else the median distance between some rows of a scaled batch."""
        if not isinstance(self.bandwidth, str):
            return xp.float32(self.bandwidth) * coordinates.gain
        if key is None:
            return leading_median(batch, MEDIAN_ROWS)
        chosen, count = draw_rows(key, batch.total, batch.capacity, MEDIAN_ROWS)  # These ignore the labels.
        return median_distance(at(batch.rows, chosen), count)

    def bandwidth_details(self, bandwidth: Array, coordinates: Coordinates) -> dict[str, Array]:
        return {"bandwidth": bandwidth / coordinates.gain} if has_bandwidth(self.kernel) else {}


@pytree
class MMD(KernelMethod):
    """The two estimates of the maximum mean discrepancy have one witness."""

    def score(self, model: MeanKernels, rows: Array, count: Count | None = None) -> Array:
        """Return the mean kernel value between each row and y, less that with x."""
        return model.score(lambda a, b: gram(self.kernel, a, b, model.bandwidth), rows, count)


def leading_median(shuffled: Batch, rows: int = ROUGH_MEDIAN_ROWS) -> Array:
    """Return the median distance among so many of the samples' first rows."""
    leading = shuffled.leading(rows)
    return median_distance(leading.rows, leading.total)


class TiledMethod(ResamplingMethod):
    """A test that visits the kernel matrix of all the rows a tile at a time. A subclass has the field `max_rows`."""

    max_rows: int | None

    def validate(self, shape: Shape) -> None:
        super().validate(shape)
        check_quadratic_size(self.title, shape, self.max_rows)

    def memory(self, shape: Shape) -> int:
        return super().memory(shape) + tiled_memory(shape, self.permutations)

    def numpy_seconds(self, shape: Shape) -> float:
        a_pair = 3e-9 + 1e-11 * shape.d + 1.6e-11 * self.permutations / shape.group**2
        return super().numpy_seconds(shape) + (shape.n + shape.m) ** 2 * a_pair * int(shape.design.contrasts)

    def feature_room(self, d: int) -> int:
        return feature_room(d, TILED_FEATURE_ROOMS)

    def _relabellings(self, key: Array, batch: Batch, order: Array | None = None) -> Array:
        """Return the `relabellings`, in blocks that are as long as the side of a tile."""
        return relabellings(key, batch, self.permutations, max(tile_rows(batch) // batch.group, 1), order)


def unit_tiles(between: Callable[[Array, Array], Array], batch: Batch, size: int) -> Tiles:
    """Return a function that gives tile (i, j) of the kernel between units. For groups, it is the mean over rows."""
    rows = in_blocks(batch.rows, size * batch.group)

    def tile(i: Array, j: Array) -> Array:
        k = between(rows[i], rows[j])
        return k if batch.group == 1 else k.reshape(size, batch.group, size, batch.group).mean((1, 3))

    return tile
