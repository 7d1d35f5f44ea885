"""Drawing augmented training samples.

Each sample is a function of a seed and a counter, so any sample can be made at any time and on any thread. Stored runs
resume exactly only as long as the order of the random draws here and in `augment.py` stays the same.

A sample whose image can no longer be read is drawn again from another image. All other samples stay the same.
"""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.random import Generator

from anysize.data.augment import AugmentSettings, change_pixels, jitter, move
from anysize.data.crop_schedule import CropSchedule
from anysize.data.dataset import Dataset, Record
from anysize.data.labelled_region import draw_labelled_point, share_labelled
from anysize.data.lost_files import LostFiles
from anysize.data.warp import warp_image
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from anysize.geometry import Size, Transform, Window, round_up
from anysize.geometry.sizes import scale_size
from anysize.io.filters import FilterCache
from anysize.io.intensity import Stretch
from anysize.io.slices import add_context, measure_stretch
from anysize.io.source import ImageRef
from anysize.structures import InputSpec, Labels, Sample

T = TypeVar("T")

RESTORE_AND_RESUME = "Restore the files, or reconnect their disk. Then continue with the same command and --resume."
_MAX_CROP_TRIES = 10
_SHARE_WITHOUT_CONTEXT = 0.05
"""Some slices are shown without their neighbours, so that the model also works on a single plane."""


class Placement(NamedTuple):
    """A sample that has been drawn but not rendered: its image, its geometry, and the generator for its jitter."""

    record: Record
    transform: Transform
    rng: Generator


@dataclass(frozen=True, eq=False)
class DrawnSample(Sample):
    record: Record


class Sampler:
    """Draws augmented crops of the training split, padded to the size `canvas`."""

    def __init__(
        self,
        dataset: Dataset,
        data: DataSettings,
        augment: AugmentSettings,
        spec: InputSpec,
        seed: int,
        canvas: Size | None = None,
        lost: LostFiles | None = None,
        schedule: CropSchedule | None = None,
    ) -> None:
        self._schedule = schedule
        self.lost = lost or LostFiles(dataset.root, dataset.splits)
        self._dataset, self._data, self._augment, self._spec, self._seed = dataset, data, augment, spec, seed
        self._canvas = Window.of(canvas or augment.crop)
        self._records = dataset.splits["train"]
        self._stretches: dict[ImageRef, Stretch] = {}
        self._filters = FilterCache(spec.filters if augment.filters is None else augment.filters)
        # An epoch visits each image as often as it takes crops to cover it.
        crop_area = math.prod(augment.crop)
        areas = (math.prod(self._working_size(record)) * share_labelled(record) for record in self._records)
        visits = [max(round(area / crop_area), 1) for area in areas]
        self._epoch = np.repeat(np.arange(len(visits)), visits)
        self._records_by_class: dict[int, list[Record]] = {}
        for record in self._records:
            for label, locations in record.class_locations.items():
                if len(locations):
                    self._records_by_class.setdefault(label, []).append(record)

    @property
    def epoch_length(self) -> int:
        """How many crops cover the training images once."""
        return len(self._epoch)

    def sample(self, counter: int) -> DrawnSample:
        return self._draw_until_readable(counter, self.render)

    def place(self, counter: int) -> Placement:
        """Return the arguments with which `render` gives `sample(counter)`."""
        return self._draw_until_readable(counter, Placement)

    def render(self, record: Record, transform: Transform, rng: Generator) -> DrawnSample:
        """Warp a record's image and labels onto the transform's canvas, and jitter the colours."""
        image, labels = self._dataset.open(record)
        if record.ref not in self._stretches:
            self._stretches[record.ref] = measure_stretch(image, self._spec)
        alone = self._spec.context > 0 and rng.random() < _SHARE_WITHOUT_CONTEXT
        image = self._filters.apply(add_context(image, self._spec, alone=alone), (record.ref, alone))
        pixels, valid = warp_image(image, transform, antialias=self._data.resampling != "bilinear")
        pixels = jitter(self._stretches[record.ref].apply(pixels), self._spec, self._augment, rng)
        labelled = change_pixels(pixels, valid, self._spec, self._augment, rng)
        labels = _warp_labels(labels, transform).restrict_to(labelled)
        return DrawnSample(self._spec.normalise(pixels, valid), valid, transform, labels, record)

    def _draw_until_readable(self, counter: int, make: Callable[[Record, Transform, Generator], T]) -> T:
        rng = np.random.default_rng([self._seed, 1, counter])
        record, point = self._draw_record(counter, rng)
        attempt = 0
        while True:
            if record not in self.lost:
                with self.lost.skip_if_unreadable(record):
                    return make(record, self._draw_transform(record, point, rng), rng)
            self.lost.require_most_of("train", RESTORE_AND_RESUME)
            # With a new generator, the replacement does not depend on how far the failed attempt came.
            attempt += 1
            rng = np.random.default_rng([self._seed, 1, counter, attempt])
            record = self._records[rng.choice(self._epoch)]
            point = draw_labelled_point(record, rng)

    def _draw_record(self, counter: int, rng: Generator) -> tuple[Record, np.ndarray | None]:
        """Draw a record, and any source point (x, y) of a class or of the labelled part that the crop must contain."""
        if self._schedule is not None:
            if not isinstance(scheduled := self._schedule.draw(counter, rng), int):
                return scheduled
            counter = scheduled
        if self._records_by_class and rng.random() < self._augment.class_centred:
            label = int(rng.choice(sorted(self._records_by_class)))
            records = self._records_by_class[label]
            record = records[rng.integers(len(records))]
            return record, rng.choice(record.class_locations[label])[::-1] + 0.5
        epoch, position = divmod(counter, self.epoch_length)
        record = self._records[self._epoch[_shuffle_epoch(self._seed, epoch, self.epoch_length)[position]]]
        return record, draw_labelled_point(record, rng)

    def _draw_transform(self, record: Record, point: np.ndarray | None, rng: Generator) -> Transform:
        augment = self._augment
        short_side = int(rng.choice(augment.short_sides)) if augment.short_sides else None
        size = self._working_size(record, rng.uniform(*augment.scale_range), short_side)
        resized = Transform.identity(record.size).crop(record.region).resize(size)
        for _ in range(_MAX_CROP_TRIES):
            transform = self._draw_crop(resized, point, rng)
            if augment.max_class_share == 1:
                break
            if _warp_labels(self._dataset.open(record)[1], transform).largest_share() <= augment.max_class_share:
                break
        return transform

    def _working_size(self, record: Record, ratio: float = 1.0, short_side: int | None = None) -> Size:
        """Return the size of a record's region after resizing. As in prediction, the whole image sets the scale."""
        rule = self._augment.resize or self._data.resize
        if short_side is not None:
            rule = rule.model_copy(update={"short_side": short_side})
        whole_height, whole_width = scale_size(rule.apply(record.rescaled_size, ratio), self._data.scale)
        height = round(record.region.height * whole_height / record.size[0])
        width = round(record.region.width * whole_width / record.size[1])
        return max(height, 1), max(width, 1)

    def _draw_crop(self, transform: Transform, point: np.ndarray | None, rng: Generator) -> Transform:
        augment = self._augment
        flips = [rng.random() < chance for chance in (augment.transpose, augment.flip, augment.vertical_flip)]
        transform = _apply_flips(transform, *flips)
        point = None if point is None else transform.to_canvas(point)
        height, width = (round_up(side, augment.pad_multiple) for side in transform.canvas)
        top, left = _draw_corner((height, width), augment.crop, point, augment.edge_margin, rng)
        window = Window(top, left, *augment.crop)
        visible = window.intersect(Window.of(transform.canvas))
        if rng.random() < augment.rotate:
            centre = left + visible.width / 2, top + visible.height / 2
            transform = transform.rotate(rng.uniform(*augment.degrees), centre)
        transform = move(transform, visible, augment, rng)
        return transform.crop(window).crop(self._canvas)


@lru_cache(maxsize=4)
def _shuffle_epoch(seed: int, epoch: int, length: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(length)


def _warp_labels(labels: Labels, transform: Transform) -> Labels:
    window = transform.source_window()
    return labels.crop(window).warp(transform.from_window(window))


def _apply_flips(transform: Transform, transpose: bool, flip: bool, vertical_flip: bool) -> Transform:
    if transpose:
        transform = transform.transpose()
    if flip:
        transform = transform.flip()
    return transform.flip(vertical=True) if vertical_flip else transform


def _draw_corner(
    canvas: Size, crop: Size, point: np.ndarray | None, edge_margin: float, rng: Generator
) -> tuple[int, int]:
    """Draw the top and left of a crop of `canvas`. If there is a `point` (x, y), the crop contains it."""
    crop_size = np.array(crop)
    max_corner = np.maximum(np.array(canvas) - crop_size, 0)
    if point is None:
        # The corner is drawn from a wider range and clipped, or the image's edges would hardly ever be seen.
        margin = (edge_margin * crop_size).astype(int)
        corner = rng.integers(-margin, max_corner + margin + 1)
    else:
        corner = point[::-1] - rng.uniform(0.1, 0.9, 2) * crop_size
    top, left = np.clip(corner, 0, max_corner).astype(int).tolist()
    return top, left


def _keep_on_canvas(points: np.ndarray, transform: Transform) -> np.ndarray:
    """Return the canvas points (x, y) of those source points (N, 2) that fall on the canvas."""
    points = transform.to_canvas(points)
    return points[((points >= 0) & (points < transform.canvas[::-1])).all(axis=1)]


class ViewCrop(NamedTuple):
    """A window of one view of a `ViewSampler`, and the flips that are then applied to it, in their order."""

    view: int
    window: Window
    transpose: bool = False
    flip: bool = False
    vertical_flip: bool = False

    def apply(self, features: np.ndarray, stride: int) -> np.ndarray:
        """Apply the crop and the flips to an (h, w, C) feature map of the view with the given stride."""
        part = features[Window(*(value // stride for value in self.window)).slices]
        if self.transpose:
            part = part.swapaxes(0, 1)
        return part[:: -1 if self.vertical_flip else 1, :: -1 if self.flip else 1]


@dataclass(frozen=True, eq=False)
class ViewSample(DrawnSample):
    crop: ViewCrop


class ViewSampler:
    """Draws crops from a fixed set of augmented views, so that a frozen backbone's features can be cached.

    The views are the first `count` samples of `views`. Crops have the size `crop`, and start at multiples of
    `multiple`. With `may_flip`, they are flipped as `augment` says, which must not swap left and right labels.
    """

    def __init__(
        self,
        views: Sampler,
        count: int,
        augment: AugmentSettings,
        crop: Size,
        multiple: int,
        seed: int,
        schedule: CropSchedule | None = None,
        *,
        may_flip: bool,
    ) -> None:
        self._sampler, self._augment, self._crop, self._multiple, self._seed = views, augment, crop, multiple, seed
        self._may_flip, self._schedule = may_flip, schedule
        self._views = [views.place(index) for index in range(count)]
        self.limit(count)

    def __len__(self) -> int:
        return len(self._views)

    def limit(self, count: int) -> None:
        """Use only the first `count` views."""
        del self._views[count:]
        # For each class: the views that show it, each with (N, 2) canvas points (x, y) of the class.
        self._points_by_class: dict[int, list[tuple[int, np.ndarray]]] = {}
        self._views_by_image: dict[str, list[int]] = {}
        for index, (record, transform, _) in enumerate(self._views):
            self._views_by_image.setdefault(record.name, []).append(index)
            for label, locations in record.class_locations.items():
                if len(points := _keep_on_canvas(locations[:, ::-1] + 0.5, transform)):
                    self._points_by_class.setdefault(label, []).append((index, points))

    def render_view(self, view: int) -> np.ndarray | None:
        """Return a view as normalised (C, H, W) float32, or None if its image can no longer be read."""
        record, transform, rng = self._views[view]
        if record not in self._sampler.lost:
            with self._sampler.lost.skip_if_unreadable(record):
                return self._sampler.render(record, transform, deepcopy(rng)).image
        return None

    def sample(self, counter: int) -> ViewSample:
        lost, attempt = self._sampler.lost, 0
        rng = np.random.default_rng([self._seed, 3, counter])
        while True:
            view, point = int(rng.integers(len(self))), None
            if attempt == 0 and (centre := self._draw_centre(counter, rng)):
                view, point = centre
            crop = self._draw_crop(view, point, rng)
            record, transform, _ = self._views[crop.view]
            transform = _apply_flips(transform.crop(crop.window), crop.transpose, crop.flip, crop.vertical_flip)
            if record not in lost:
                with lost.skip_if_unreadable(record):
                    return ViewSample(**vars(self._sampler.render(record, transform, rng)), crop=crop)
            lost.require_most_of("train", RESTORE_AND_RESUME)
            if all(view.record in lost for view in self._views):
                cause = f"none of the images whose features are cached can be read any more, such as {record.name}"
                raise InputError(cause, RESTORE_AND_RESUME)
            attempt += 1
            rng = np.random.default_rng([self._seed, 3, counter, attempt])

    def _draw_centre(self, counter: int, rng: Generator) -> tuple[int, np.ndarray] | None:
        """Draw a view and a canvas point (x, y) that the crop must contain, unless it is to be placed at random."""
        candidates, class_centred = [], self._augment.class_centred
        if self._schedule is not None and not isinstance(scheduled := self._schedule.draw(counter, rng), int):
            record, point = scheduled
            views = self._views_by_image.get(record.name, [])
            shown = ((view, _keep_on_canvas(point[None], self._views[view].transform)) for view in views)
            # A place that no view shows gives its turn to a class.
            candidates, class_centred = [(view, points) for view, points in shown if len(points)], 1
        if not candidates and self._points_by_class and rng.random() < class_centred:
            candidates = self._points_by_class[int(rng.choice(sorted(self._points_by_class)))]
        if not candidates:
            return None
        view, points = candidates[rng.integers(len(candidates))]
        return view, rng.choice(points)

    def _draw_crop(self, view: int, point: np.ndarray | None, rng: Generator) -> ViewCrop:
        augment, size, multiple = self._augment, self._crop, self._multiple
        transform = self._views[view].transform
        # The view of a small image is only padding beyond this corner.
        extent = np.minimum(transform.valid.max(axis=0, initial=1).round(), transform.canvas[::-1])
        width, height = (round_up(int(length), multiple) for length in extent)
        corner = _draw_corner((height, width), size, point, augment.edge_margin, rng)
        top, left = (round(start / multiple) * multiple for start in corner)
        window = Window(top, left, *size)
        if not self._may_flip:
            return ViewCrop(view, window)
        chances = augment.transpose if size[0] == size[1] else 0, augment.flip, augment.vertical_flip
        return ViewCrop(view, window, *(rng.random() < chance for chance in chances))
