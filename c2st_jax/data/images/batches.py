"""Images of any size, as batches of one shape."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from c2st_jax.data.images.arrays import ImageArray
from c2st_jax.data.images.extra import import_extra
from c2st_jax.data.images.files import ImageFiles


class Fitted(NamedTuple):
    """A set of images, and the (height, width, channels) that each is brought to."""

    images: ImageArray | ImageFiles
    shape: tuple[int, int, int]

    def batch(self, positions: Sequence[int] | np.ndarray) -> np.ndarray:
        """(images, height, width, channels) of float32, with black at 0 and white at 1."""
        batch = np.empty((len(positions), *self.shape), np.float32)
        for row, position in enumerate(positions):
            batch[row] = _resized(self.images.read(position), *self.shape[:2])
        return batch


def _resized(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Crop the centre to the new proportions, then resample. Floats avoid rounding one set and not another."""
    if image.shape[:2] == (height, width):
        return image
    pillow, operations = (import_extra(module, "Resizing images") for module in ("PIL.Image", "PIL.ImageOps"))
    planes = (pillow.fromarray(np.ascontiguousarray(plane)) for plane in np.moveaxis(image, 2, 0))
    return np.stack([operations.fit(plane, (width, height), pillow.Resampling.BICUBIC) for plane in planes], axis=2)
