"""Several sets of images at one size and on one scale of brightness."""

import numpy as np

from c2st_jax.core.errors import Argument, Message
from c2st_jax.data.images.arrays import ImageArray, Span, bulk, channels_last, fits, span_of_unsigned, usual_span
from c2st_jax.data.images.batches import Fitted
from c2st_jax.data.images.files import ImageFiles
from c2st_jax.data.sets.base import Request, Rows, SampleSet, check_finite, extract, new_set, set_fault

_LONGEST_SIDE = 64  # of raw pixels, by default
_SET_RANGE = Message("Set ", Argument("pixel_range"), " to the values of black and white")


def read_images(sets: dict[str, Rows | ImageFiles], request: Request) -> dict[str, SampleSet]:
    sources = {name: v if isinstance(v, ImageFiles) else ImageArray(channels_last(v, name)) for name, v in sets.items()}
    found = {name: new_set(name, source.labels, request) for name, source in sources.items()}
    arrays = {name: source.pixels for name, source in sources.items() if isinstance(source, ImageArray)}
    for name, pixels in arrays.items():
        if pixels.dtype.kind == "f":
            check_finite(name, found[name], pixels, request)
    for name, span in _spans(arrays, found, request).items():
        sources[name] = ImageArray(arrays[name], span)
    real = next(iter(sources.values()))
    native = real.read(0).shape[:2]
    shape = *_size(native, request), 3 if any(source.colour for source in sources.values()) else 1
    for name, source in sources.items():
        own = found[name]
        if isinstance(source, ImageFiles) and source.skipped:
            own.notes.append(f"has files that were skipped: {len(source.skipped):,}, such as {source.skipped[0]}")
        if not own.fault:
            size = source.read(0).shape[:2]
            if size != native and isinstance(source, ImageArray) and isinstance(real, ImageArray):
                own.doubts.append(
                    f"has {size[0]} x {size[1]} pixels and the real data {native[0]} x {native[1]}, and resizing "
                    "leaves traces that count against it"
                )
            own.pictures = Fitted(source, shape)
            extract(name, own, own.pictures.batch, request)
    return found


def _size(native: tuple[int, ...], request: Request) -> tuple[int, int]:
    if request.image_size:
        return request.image_size, request.image_size
    shrink = 1 if request.features else min(_LONGEST_SIDE / max(native), 1)
    return max(round(native[0] * shrink), 1), max(round(native[1] * shrink), 1)


def _spans(arrays: dict[str, np.ndarray], found: dict[str, SampleSet], request: Request) -> dict[str, Span]:
    """Black and white of each array: from its dtype, else `pixel_range`, the real array's, or its own values."""
    typed = {name: span_of_unsigned(pixels, request.pixel_range) for name, pixels in arrays.items()}
    spans = {name: span for name, span in typed.items() if span}
    # Raw pixels of one kind need no scale: any will do, if all share it.
    any_will_do = not request.features and not spans and len(arrays) == len(found)
    shared, first = request.pixel_range, next(iter(found))
    for name, pixels in arrays.items():
        if name in spans or found[name].fault:
            continue
        values = bulk(pixels)
        seen, own = f"has values from {values[0]:.3g} to {values[1]:.3g}", usual_span(values)
        if name == first and not shared:
            shared = own or ((values[0], max(values[1], values[0] + 1)) if any_will_do else None)
        span = shared or own
        if span is None:
            set_fault(name, found[name], Message(seen, ", which fit no usual range of pixels. ", _SET_RANGE), request)
            continue
        spans[name], reading = span, f"read as {span[0]:.3g} for black and {span[1]:.3g} for white"
        like_real = usual_span(bulk(arrays[first])) if first in arrays and not typed[first] else span
        if not fits(values, span) or (own and like_real and own != like_real):
            found[name].doubts.append(f"{seen}, {reading}. Check that all arrays are on that scale")
        elif span != (0, 1) and not request.pixel_range and not any_will_do and (name == first or not shared):
            found[name].notes.append(f"{seen}, {reading}")
    return spans
