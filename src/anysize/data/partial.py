"""Data in which only some objects are outlined. Pixels that are unlike all of them become the labelled background."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product

import cv2
import numpy as np

from anysize.data.appearance import MARGIN, RADIUS, Appearance, MarkedPixels
from anysize.data.dataset import Dataset, Record
from anysize.data.warp import warp_image
from anysize.errors import InputError
from anysize.findings import Finding
from anysize.geometry import Transform, Window, round_up
from anysize.io.intensity import sample_values
from anysize.io.memory import ByteCache
from anysize.io.source import ImageRef
from anysize.io.views import RasterView
from anysize.structures import IGNORE, InputSpec, Labels
from anysize.structures.raster import Raster
from anysize.structures.traits import TASK_TRAITS

_MAX_STEP = 16
_MAX_WINDOW_SIDE = 2048
_MAX_EXAMPLES, _EXAMPLE_SIDE = 16, 256
_BLOCK_SIDE = 128
_CACHE_BYTES = 1 << 26
_LITTLE_BACKGROUND = 0.3

Levels = tuple[np.ndarray, float]
"""An image's median (C,), and the range of most of its values."""


def measure_levels(values: np.ndarray) -> Levels:
    """`values` are (N, C)."""
    if not len(values):
        return np.zeros(values.shape[1], np.float32), 1.0
    low, median, high = np.percentile(values.astype(np.float32), [0.2, 50, 99.8], axis=0)
    return median.astype(np.float32), float(np.mean(high - low)) or 1.0


def choose_step(dataset: Dataset) -> int:
    """Return the whole number by which images are shrunk for `Appearance`."""
    widths = np.delete(
        dataset.survey.class_widths, [] if dataset.schema.background is None else dataset.schema.background
    )
    # A disc's width is its radius if pixels are counted, and else the root of its area.
    radii = widths[np.isfinite(widths)] / (1 if dataset.schema.background is not None else np.sqrt(np.pi))
    return int(np.clip(round(np.median(radii) / RADIUS), 1, _MAX_STEP)) if len(radii) else 1


def list_object_locations(record: Record, background: int | None) -> np.ndarray:
    """Return (N, 2) pixels of the record's objects, as (row, column)."""
    locations = [points for index, points in record.class_locations.items() if index != background]
    return np.concatenate([np.zeros((0, 2), np.int64), *locations])


def place_windows(record: Record, background: int | None, step: int, side: int) -> Iterator[Window]:
    """Yield windows that together show the record's objects. They have `side` pixels once they are shrunk."""
    size = np.minimum(min(side * step, _MAX_WINDOW_SIDE), record.size)
    locations = list_object_locations(record, background)
    while len(locations):
        corner = np.clip(locations[len(locations) // 2] - size // 2, 0, record.size - size)
        yield Window(*corner.tolist(), *size.tolist())
        locations = locations[((locations < corner) | (locations >= corner + size)).any(axis=1)]


def _paint_marks(labels: Labels, window: Window, background: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return (h, w) bools for the pixels of objects, and for those that the labels leave as background."""
    if labels.semantic is not None:
        indices = labels.semantic.read(window)[:, :, 0]
        return (indices != background) & (indices != IGNORE), indices == background
    assert labels.objects is not None
    objects, painted = labels.objects.crop(window), np.zeros((2, *window.size), bool)
    for is_crowd, (part, mask) in zip(objects.crowd, objects.patches(), strict=True):
        painted[int(is_crowd)][part.slices] |= mask
    is_labelled = np.ones(window.size, bool) if labels.labelled is None else labels.labelled.read(window)[:, :, 0]
    return painted[0] & is_labelled, ~(painted[0] | painted[1]) & is_labelled


def read_example(
    image: Raster,
    labels: Labels,
    window: Window,
    step: int,
    background: int | None,
    levels: Levels | None = None,
    drawn_background: Raster | None = None,
) -> MarkedPixels:
    """Read a window, shrunk by `step`. Without `levels`, its values are normalised by its own."""
    size = round_up(window.height, step) // step, round_up(window.width, step) // step
    pixels, valid = warp_image(image, Transform.identity(image.size).crop(window).resize(size))
    median, span = levels or measure_levels(pixels[::2, ::2][valid[::2, ::2]])

    def shrink(mask: np.ndarray) -> np.ndarray:
        return valid & (cv2.resize(mask.astype(np.uint8) * 255, size[::-1], interpolation=cv2.INTER_AREA) > 127)

    is_object, is_unmarked = map(shrink, _paint_marks(labels, window, background))
    is_drawn = is_unmarked & (drawn_background is not None and shrink(drawn_background.read(window)[:, :, 0]))
    return MarkedPixels(np.where(valid[:, :, None], (pixels - median) / span, 0), is_object, is_unmarked, is_drawn)


class _BackgroundFinder:
    """Fits one `Appearance` to the whole dataset, and applies it to blocks of images when they are first read."""

    def __init__(self, dataset: Dataset, records: Sequence[Record], drawn: Callable[[Record], Raster | None]) -> None:
        self._open, self._drawn, self.background = dataset.open, drawn, dataset.schema.background
        self._step = choose_step(dataset)
        self._levels: dict[ImageRef, Levels] = {}
        self._blocks = ByteCache[np.ndarray](_CACHE_BYTES, lambda block: block.nbytes + 400)
        windows = {
            (record.ref, window): record
            for record in records
            for window in place_windows(record, self.background, self._step, _EXAMPLE_SIDE)
        }
        chosen = list(windows.items())[:: len(windows) // (_MAX_EXAMPLES + 1) + 1]
        examples = [self._read(record, window) for (_, window), record in chosen]
        if (appearance := Appearance.fit(examples)) is None:
            cause = "data.coverage is partial, but no outlined object has an unmarked pixel beside it"
            raise InputError(cause, "Check data.ignore, or use --set data.coverage=complete.", dataset.root)
        self._appearance = appearance
        found = [~appearance.find_possible_objects(example)[example.is_unmarked] for example in examples]
        self.share = float(np.concatenate(found).mean())
        """The share of the unmarked pixels near the objects that are background."""

    def _read(self, record: Record, window: Window) -> MarkedPixels:
        image, labels = self._open(record)
        if record.ref not in self._levels:
            self._levels[record.ref] = measure_levels(sample_values([image]))
        levels = self._levels[record.ref]
        return read_example(image, labels, window, self._step, self.background, levels, self._drawn(record))

    def find(self, record: Record, window: Window) -> np.ndarray:
        """Return (h, w) bools for the pixels that are background, unless they are marked otherwise."""
        found, side, whole = np.zeros(window.size, bool), _BLOCK_SIDE * self._step, Window.of(record.size)
        rows, columns = (range(part.start // side * side, part.stop, side) for part in window.slices)
        for top, left in product(rows, columns):
            block = Window(top, left, side, side).intersect(whole)
            bits = self._blocks.get((record.ref, block), lambda block=block: self._classify(record, block))  # type: ignore[misc]
            shared = block.intersect(window)
            within = shared.relative_to(block).slices
            found[shared.relative_to(window).slices] = np.unpackbits(bits[within[0]], axis=1)[:, within[1]]
        drawn = self._drawn(record)
        return found if drawn is None else found | drawn.read(window)[:, :, 0]

    def _classify(self, record: Record, block: Window) -> np.ndarray:
        window = block.grow(MARGIN * self._step).intersect(Window.of(record.size))
        possible = self._appearance.find_possible_objects(self._read(record, window))
        enlarged = cv2.resize(possible.astype(np.uint8) * 255, window.size[::-1])
        return np.packbits(enlarged[block.relative_to(window).slices] < 128, axis=1)


class _KnownClasses(RasterView):
    """Class indices that are IGNORE where an unmarked pixel may belong to an object."""

    def __init__(self, indices: Raster, record: Record, finder: _BackgroundFinder) -> None:
        super().__init__(indices)
        self._record, self._finder = record, finder

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        indices, is_found = self.source.read(window), self._finder.find(self._record, window)[:, :, None]
        return np.where((indices == self._finder.background) & ~is_found, np.int16(IGNORE), indices)


class _KnownRegion(Raster):
    """One bool band that is true on the outlined objects and on the background."""

    def __init__(self, labels: Labels, record: Record, finder: _BackgroundFinder) -> None:
        self.size, self.channels, self.dtype = record.size, 1, np.dtype(bool)
        self._labels, self._record, self._finder = labels, record, finder

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        is_object, is_unmarked = _paint_marks(self._labels, window, None)
        return (is_object | (is_unmarked & self._finder.find(self._record, window)))[:, :, None]


def infer_background(
    dataset: Dataset, complete: Collection[ImageRef], drawn: Callable[[Record], Raster | None]
) -> Dataset:
    """Return the dataset with the pixels unlabelled that may belong to an object without an outline.

    The images in `complete` stay as they are. `drawn` gives the region of a record that is marked as background.
    """
    if TASK_TRAITS[dataset.task].class_masks and dataset.schema.background is None:
        cause = "data.coverage is partial, but none of the classes is the background"
        remedy = "Name one class `background` with --set data.names=NAMES, or use --set data.coverage=scribbles."
        raise InputError(cause, remedy, dataset.root)
    records = [record for part in dataset.splits.values() for record in part]
    if all(record.ref in complete for record in records + dataset.test):
        return dataset
    finder = _BackgroundFinder(dataset, records, drawn)

    def open_record(record: Record, **options: InputSpec) -> tuple[Raster, Labels]:
        image, labels = dataset.open(record, **options)
        if record.ref in complete:
            return image, labels
        if labels.semantic is not None:
            return image, Labels(_KnownClasses(labels.semantic, record, finder))
        return image, replace(labels, labelled=_KnownRegion(labels, record, finder), has_whole_objects=True)

    return replace(dataset, open=open_record, findings=[*dataset.findings, _describe_background(finder.share)])


def _describe_background(share: float) -> Finding:
    message = f"Of the unmarked pixels, {share:.0%} are unlike the outlined objects and count as background."
    if share >= _LITTLE_BACKGROUND:
        return Finding("note", f"{message} The others are left out of training and scores.", topic="Ignored")
    remedy = "Outline more objects, or draw some shapes of the class `background`."
    return Finding(
        "warning", f"{message} The model may find false objects in the others, and scores omit those. {remedy}"
    )
