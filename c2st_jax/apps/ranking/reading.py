"""Reads the real data and each model's samples as rows with the same features.

Frames share one encoding, and images one size and one scale of brightness. A set goes by the name that messages use:
"real", "train" or a model's. A fault in a model's samples is recorded, but one in real data is an error.
"""

import dataclasses
import os
import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from typing import Self, TypeAlias

import numpy as np
import pandas as pd
from tqdm import tqdm

from c2st_jax.core.errors import Argument, Message
from c2st_jax.data import images
from c2st_jax.data.encoder import Encoder, is_iso_text
from c2st_jax.data.images import ImageArray, ImageFiles, ResizedImages, Span
from c2st_jax.data.prepared import prepare
from c2st_jax.data.serial import find_thinning
from c2st_jax.data.tables import Columns, as_frames, as_matrix, as_numeric, in_pandas, select_columns, unusable

Rows: TypeAlias = np.ndarray | pd.DataFrame | pd.Series

BATCH = 32
_LONGEST_SIDE = 64  # Images shrink to this many pixels, unless a size is given or features are extracted.
_LONGEST_CATEGORY = 10  # A column whose cells nearly all differ is free text if a typical one has more characters.
_FEWEST_THINNED = 40
_REAL_DATA = "real", "train"


@dataclasses.dataclass
class SampleSet:
    """`rows[i]` holds the features of the sample at `positions[i]`. `labels` names every sample given.

    A `fault` keeps a model out of the ranking. `doubts` deserve a warning, and `notes` only a mention.
    """

    name: str
    labels: pd.Index
    positions: np.ndarray
    rows: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 0)))
    sources: list[Hashable] = dataclasses.field(default_factory=list)  # A table's feature has a source column.
    encoder: Encoder | None = None
    pictures: ResizedImages | None = None
    fault: str | None = None
    doubts: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def copy(self) -> Self:
        """Return the same set for a result to keep, with no view of the caller's arrays."""
        pictures = self.pictures
        if pictures is not None and isinstance(pictures.images, ImageArray):
            pictures = pictures._replace(images=pictures.images.copy_of(self.positions))
        return dataclasses.replace(self, labels=self.labels.copy(deep=True), pictures=pictures)

    def labels_of(self, rows: np.ndarray) -> pd.Index:
        return self.labels[self.positions[rows]]

    def set_fault(self, fault: str, fix: str = "") -> None:
        if self.name in _REAL_DATA:
            raise ValueError(Message(f"{self.name} ", fault, f". {fix}".rstrip()))
        self.fault = fault

    def thin(self) -> None:
        """Keep rows that lie far enough apart to be independent. Copies stay, since they are a model's own fault."""
        order = np.argsort(self.positions)
        step = find_thinning([self.rows[order]], only_if_sure=True)[0].step
        if step == 1:
            return
        kept = np.sort(order[::step])
        if len(kept) < _FEWEST_THINNED:
            fault = f"is serially dependent, and worth only about {len(kept)} independent samples"
            self.set_fault(
                fault, Message("Give a longer run, or vouch for the rows with ", Argument("independent", True))
            )
        self.notes.append(f"is serially dependent, and was thinned to one in {step:,}: {len(kept):,} of {len(order):,}")
        self.positions, self.rows = self.positions[kept], self.rows[kept]

    def check_finite(self, values: np.ndarray, in_features: bool = False) -> None:
        broken = np.flatnonzero(unusable(values).any(tuple(range(1, values.ndim))))
        if len(broken):
            first = self.labels[self.positions[broken].min() if in_features else broken[0]]
            place = "the features of " if in_features else ""
            fault = f"has NaN or infinity in {place}{len(broken):,} of {len(values):,} samples (first at {first})"
            self.set_fault(fault, "Drop or mend those samples.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reader:
    """`pick(name, count)` gives the positions to read of a set, in order. The other fields are `rank_models`'s."""

    pick: Callable[[str, int], np.ndarray]
    features: Callable[[Rows], object] | None = None
    image_size: int | None = None
    pixel_range: Span | None = None
    columns: Columns = None
    exclude: Columns = None
    progress: bool = False
    independent: bool = False

    def read(self, given: Mapping[str, object]) -> dict[str, SampleSet]:
        opened = {name: _opened(values, name) for name, values in given.items()}
        of_images = [name for name, values in opened.items() if isinstance(values, ImageFiles) or values.ndim > 2]
        if of_images and len(of_images) < len(opened):
            table = next(name for name in opened if name not in of_images)
            raise ValueError(f"{of_images[0]} holds images but {table} holds rows of features. Give all in one form.")
        if not of_images and (self.image_size or self.pixel_range):  # A ResNet always has an image size.
            options = Message("A ResNet, ", Argument("image_size"), " and ", Argument("pixel_range"))
            forms = "Give folders, or arrays of shape (count, height, width, channels)."
            raise ValueError(Message(options, " need images, and these are rows of features. ", forms))
        chooses_columns = self.columns is not None or self.exclude is not None
        if chooses_columns and (of_images or self.features):
            options = Message(Argument("columns"), " and ", Argument("exclude"), " choose from a table")
            raise ValueError(Message(options, ", so they cannot go with images or ", Argument("features"), "."))
        if of_images:
            sets = self._read_images(opened)
        elif self.features or (all(isinstance(rows, np.ndarray) for rows in opened.values()) and not chooses_columns):
            sets = {name: self._read_rows(name, values) for name, values in opened.items()}
        else:
            sets = self._read_frames(as_frames(opened))
        width = sets["real"].rows.shape[1]
        for name, sample in sets.items():
            if not sample.fault and sample.rows.shape[1] != width:
                fix = "All need the same features, with one row a sample."
                raise ValueError(f"{name} has {sample.rows.shape[1]} features and real has {width}. {fix}")
            if not (sample.fault or of_images or self.independent or name == "train"):
                sample.thin()
        return sets

    def _new_set(self, name: str, labels: pd.Index) -> SampleSet:
        return SampleSet(name, labels, self.pick(name, len(labels)))

    def _read_rows(self, name: str, values: Rows) -> SampleSet:
        sample = self._new_set(name, pd.RangeIndex(len(values)) if isinstance(values, np.ndarray) else values.index)
        if isinstance(values, np.ndarray):
            sample.check_finite(values)
        if self.features is None:
            sample.rows = values[sample.positions]
            sample.sources = list(range(values.shape[1]))
        elif not sample.fault:
            self._extract(sample, lambda positions: values.take(positions, axis=0))
        return sample

    def _read_frames(self, given: dict[str, pd.DataFrame]) -> dict[str, SampleSet]:
        frames = select_columns(given, self.columns, self.exclude)
        if self.exclude is not None:  # A seed's scores depend on the columns' order, which is then the real data's.
            frames = select_columns(frames, [label for label in given["real"] if label in frames["real"]])
        refuse_text_columns(frames["real"], "real")
        sets = {name: self._new_set(name, frame.index) for name, frame in frames.items()}
        may_be_missing = np.any([frames[name].isna().any() for name in _REAL_DATA if name in frames], axis=0)
        for name, frame in frames.items():
            broken = unusable(frame) & ~(frame.isna().to_numpy() & may_be_missing)
            if broken.any():
                column = frame.columns[broken.any(0)][0]
                fault = f"has NaN or infinity in {broken.any(1).sum():,} of {len(frame):,} samples (column {column!r})"
                sets[name].set_fault(fault, "Replace infinity with a number, or with NaN.")
        # The rows are encoded in the order given, since only that shows which columns are ids or timestamps.
        picked = {name: np.sort(sample.positions) for name, sample in sets.items() if not sample.fault}
        prepared = prepare({name: frames[name].iloc[positions] for name, positions in picked.items()})
        for name, encoded in zip(picked, prepared, strict=True):
            sets[name].rows = encoded.rows[np.searchsorted(picked[name], sets[name].positions)]
            sets[name].sources, sets[name].encoder = encoded.sources, encoded.encoder
        return sets

    def _read_images(self, opened: dict[str, Rows | ImageFiles]) -> dict[str, SampleSet]:
        sources = {
            name: values if isinstance(values, ImageFiles) else ImageArray(images.channels_last(values, name))
            for name, values in opened.items()
        }
        arrays = {name: source.pixels for name, source in sources.items() if isinstance(source, ImageArray)}
        sets = {name: self._new_set(name, source.labels) for name, source in sources.items()}
        for name, pixels in arrays.items():
            if pixels.dtype.kind == "f":
                sets[name].check_finite(pixels)
        sources |= {name: ImageArray(arrays[name], span) for name, span in self._spans(arrays, sets).items()}
        native = sources["real"].read(0).shape[:2]
        shrink = 1 if self.features else min(_LONGEST_SIDE / max(native), 1)
        height, width = (self.image_size or max(round(side * shrink), 1) for side in native)
        channels = 3 if any(source.colour for source in sources.values()) else 1
        for name, source in sources.items():
            sample = sets[name]
            if isinstance(source, ImageFiles) and (skipped := source.skipped):
                sample.notes.append(f"has files that were skipped: {len(skipped):,}, such as {skipped[0]}")
            if sample.fault:
                continue
            size = source.read(0).shape[:2]
            if size != native and name in arrays and "real" in arrays:
                sizes = f"has {size[0]} x {size[1]} pixels and the real data {native[0]} x {native[1]}"
                sample.doubts.append(f"{sizes}, and resizing leaves traces that count against it")
            sample.pictures = ResizedImages(source, (height, width, channels))
            self._extract(sample, sample.pictures.batch)
        return sets

    def _spans(self, arrays: dict[str, np.ndarray], sets: dict[str, SampleSet]) -> dict[str, Span]:
        """Find each array's black and white from its dtype, else `pixel_range`, the real array's, or its own values."""
        by_dtype = {name: images.span_of_unsigned(pixels, self.pixel_range) for name, pixels in arrays.items()}
        spans = {name: span for name, span in by_dtype.items() if span}
        bulks = {name: images.bulk(arrays[name]) for name in arrays if name not in spans and not sets[name].fault}
        real_span = images.usual_span(bulks["real"]) if "real" in bulks else None
        shared = self.pixel_range or real_span
        # Raw pixels of one kind need no scale: any will do, if all share it.
        any_will_do = not self.features and not spans and len(arrays) == len(sets)
        if any_will_do and not shared:
            low, high = bulks["real"]
            shared = low, max(high, low + 1)
        for name, bulk in bulks.items():
            seen = f"has values from {bulk[0]:.3g} to {bulk[1]:.3g}"
            usual = images.usual_span(bulk)
            span = shared or usual
            if span is None:
                fix = Message("Set ", Argument("pixel_range"), " to the values of black and white")
                sets[name].set_fault(Message(seen, ", which fit no usual range of pixels. ", fix))
                continue
            spans[name] = span
            remark = f"{seen}, read as {span[0]:.3g} for black and {span[1]:.3g} for white"
            expected = real_span if "real" in bulks else span
            if not images.fits(bulk, span) or (usual and expected and usual != expected):
                sets[name].doubts.append(f"{remark}. Check that all arrays are on that scale")
            elif span != (0, 1) and not self.pixel_range and not any_will_do and (name == "real" or not shared):
                sets[name].notes.append(remark)
        return spans

    def _extract(self, sample: SampleSet, batch: Callable[[np.ndarray], Rows]) -> None:
        """Fill in the sample's rows with the `features` of each batch, or with its flattened values."""
        count = len(sample.positions)
        with tqdm(total=count, desc=sample.name, unit="sample", disable=not self.progress, delay=0.5) as bar:
            for start in range(0, count, BATCH):
                values = batch(sample.positions[start : start + BATCH])
                rows = as_numeric(self.features(values), "The output of features") if self.features else values
                has_a_row_each = rows.shape[:1] == (len(values),) and rows.size > 0
                if has_a_row_each and not start:
                    sample.rows = np.empty((count, rows[0].size), np.promote_types(rows.dtype, np.float32))
                if not has_a_row_each or rows[0].size != sample.rows.shape[1]:
                    got = f"for {len(values)} samples of {sample.name} it gave shape {rows.shape}"
                    raise ValueError(f"features must give one row of a fixed length for each sample; {got}.")
                sample.rows[start : start + BATCH] = rows.reshape(len(rows), -1)
                bar.update(len(rows))
        sample.check_finite(sample.rows, in_features=True)


def _opened(values: object, name: str) -> Rows | ImageFiles:
    refuse_text(values, name)
    if images.names_files(values):
        return images.find_images(values, name)
    values = in_pandas(values)
    if isinstance(values, pd.DataFrame | pd.Series):
        return values
    if callable(values):
        raise TypeError(f"{name} must be samples, not a function or a network. Draw the samples first.")
    array = as_numeric(values, name)
    return array if array.ndim > 2 else as_matrix(array, name)


def refuse_text(values: object, name: str) -> None:
    """Refuse sentences outside a frame, which would otherwise pass for file names or categories."""
    if isinstance(values, str):  # This is a folder's path.
        return
    if isinstance(values, list | tuple) and images.names_files(values):
        is_text = all(isinstance(cell, str) and not os.path.isfile(cell) for cell in values)
        if is_text and 2 * sum(map(images.has_image_suffix, values)) < len(values):
            raise _holds_text(name, str(values[0]), " If these are the names of image files, none exists.")
    elif (example := _first_text(values)) is not None:
        raise _holds_text(name, example, " Give categories in a DataFrame, and image files in a list.")


def refuse_text_columns(frame: pd.DataFrame, name: str) -> None:
    """Refuse a frame of sentences. They hardly ever repeat, so as categories they leave nothing to compare."""
    columns = [column.dropna() for _, column in frame.items()]
    if columns and all(map(_is_free_text, columns)):
        raise _holds_text(name, columns[0].iloc[0])


def _is_free_text(column: pd.Series) -> bool:
    is_varied_text = pd.api.types.infer_dtype(column) == "string" and 2 * column.nunique() > len(column)
    return is_varied_text and column.str.len().median() > _LONGEST_CATEGORY and not is_iso_text(column)


def _first_text(values: object) -> str | bytes | None:
    """Return the first cell, if it is text. Lists of tokens are nested."""
    if isinstance(values, str | bytes):
        return values
    cells: Iterable[object] = values if isinstance(values, list | tuple | Set) else ()
    if isinstance(values, np.ndarray):
        cells = values.flat[:1].tolist()
    return next(map(_first_text, cells), None)


def _holds_text(name: str, example: str | bytes, otherwise: str = "") -> ValueError:
    return ValueError(
        f"{name} holds text, such as {reprlib.repr(example)}, and models are ranked on numbers or images, so embed "
        f"the text first, as with sentence-transformers, and give a (count, features) array for each set.{otherwise}"
    )
