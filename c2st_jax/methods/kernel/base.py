"""What the kernel tests share: coordinates, and the bandwidth in the user's units."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from c2st_jax.core import pytree, static, traced
from c2st_jax.core.loops import map_blocks
from c2st_jax.core.rules import BOOLEAN, FRACTION, NONE, POSITIVE, one_of
from c2st_jax.core.units import Invariance, Units
from c2st_jax.methods.base import BaseMethod
from c2st_jax.numerics.distances import Scaler, fit_scaler, median_distance
from c2st_jax.numerics.kernels import KERNEL, Kernel, gram, has_bandwidth

# Rows behind the median distance, when it is the bandwidth and when it only centres a search.
MEDIAN_ROWS, ROUGH_MEDIAN_ROWS = 512, 96


class Coordinates(NamedTuple):
    """Where a kernel works. `gain` turns a bandwidth as the user states it into one there."""

    scaler: Scaler
    gain: Array


@pytree
class KernelMethod(BaseMethod):
    """k(a, b) = exp(-|a - b|^2 / (2 bandwidth^2)), unless `kernel` says otherwise.

    The bandwidth is a length in the data's units or, with `standardize=True`, in standard deviations.
    """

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

    def in_units(self, units: Units) -> Self:
        if self.standardize or isinstance(self.bandwidth, str):
            return self
        return dataclasses.replace(self, bandwidth=self.bandwidth / float(units.scale[0]))

    def restore(self, details: dict[str, Any], units: Units) -> dict[str, Any]:
        if self.standardize or "bandwidth" not in details:
            return details
        return details | {"bandwidth": np.float64(details["bandwidth"]) * units.scale[0]}

    def _coordinates(self, x: Array, y: Array) -> Coordinates:
        if self.invariance is None:
            zero = jnp.zeros(x.shape[1], jnp.float32)
            return Coordinates(Scaler(zero, zero + 1), jnp.float32(1))
        scaler = fit_scaler(jnp.concatenate([x, y]), per_feature=bool(self.standardize))
        return Coordinates(scaler, jnp.float32(1) if self.standardize else scaler.gain[0])

    def _untuned_bandwidth(self, rows: Array, coordinates: Coordinates) -> Array:
        """The fixed bandwidth, or the median distance between `rows`."""
        if isinstance(self.bandwidth, str):
            return median_distance(rows)
        return jnp.float32(self.bandwidth) * coordinates.gain

    def _bandwidth_details(self, bandwidth: Array, coordinates: Coordinates) -> dict[str, Array]:
        return {"bandwidth": bandwidth / coordinates.gain} if has_bandwidth(self.kernel) else {}


@pytree
class MMD(KernelMethod):
    """The two estimates of the maximum mean discrepancy have one witness."""

    def witness(self, details: dict[str, Any], z: Array) -> Array:
        """The mean kernel value between each row of z and y, less that with x."""
        scaler, bandwidth, x, y = details["model"]

        def difference(block: Array) -> Array:
            return gram(self.kernel, block, y, bandwidth).mean(1) - gram(self.kernel, block, x, bandwidth).mean(1)

        return map_blocks(difference, scaler(z), 512)

    def _details(self, coordinates: Coordinates, bandwidth: Array, x: Array, y: Array) -> dict[str, Any]:
        # The rows are shuffled, so the first few thousand give the witness in time linear in z.
        model = coordinates.scaler, bandwidth, x[:4096], y[:4096]
        return {"model": model} | self._bandwidth_details(bandwidth, coordinates)


def leading_rows(x: Array, y: Array, count: int) -> Array:
    """Up to `count` rows of two shuffled samples, half from each."""
    return jnp.concatenate([x[: count // 2], y[: count // 2]])


def bandwidth_grid(low: float, high: float, count: int) -> np.ndarray:
    """Multiples of the median distance to search."""
    return np.geomspace(low, high, count, dtype=np.float32)
