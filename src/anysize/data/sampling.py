"""Training samples, each a function of (seed, counter): any can be made at any time, on any thread.

A sample whose image can no longer be read is drawn again from another image. All other samples stay the same.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from anysize.data.augment_settings import AugmentSettings
from anysize.data.dataset import Dataset, Record
from anysize.data.jitter import jitter
from anysize.data.lost_files import LostFiles
from anysize.data.warp import warp_image
from anysize.formats.settings import DataSettings
from anysize.geometry import Size, Transform, Window
from anysize.geometry.resize import scaled
from anysize.structures import InputSpec, Labels, Sample

T = TypeVar("T")

_BALANCE_TRIES = 10
RESTORE_AND_RESUME = "Restore the files, or reconnect their disk. Then continue with the same command and --resume."


class Placement(NamedTuple):
    """Where a sample lies, and the generator that goes on to jitter its colours."""

    record: Record
    frame: Transform
    rng: np.random.Generator


@lru_cache(maxsize=4)
def _shuffled(seed: int, epoch: int, length: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(length)


def draw_corner(canvas: Size, crop: Size, point: np.ndarray | None, rng: np.random.Generator) -> tuple[int, int]:
    """The top and left of a crop of `canvas`: anywhere, or so that it holds `point` (x, y)."""
    sides = np.array(crop)
    slack = np.maximum(np.array(canvas) - sides, 0)
    if point is None:
        # Corners are drawn a little beyond the slack and clipped: else the image's edges are hardly ever seen.
        corner = rng.integers(-(sides // 8), slack + sides // 8 + 1)
    else:
        corner = point[::-1] - rng.uniform(0.1, 0.9, 2) * sides
    top, left = np.clip(corner, 0, slack).astype(int).tolist()
    return top, left


class Sampler:
    """Draws crops of the training split, padded to `canvas`."""

    def __init__(
        self,
        dataset: Dataset,
        data: DataSettings,
        augment: AugmentSettings,
        spec: InputSpec,
        seed: int,
        canvas: Size | None = None,
        lost: LostFiles | None = None,
    ) -> None:
        self.lost = lost or LostFiles(dataset.root, dataset.splits)
        self._dataset, self._data, self._augment, self._spec = dataset, data, augment, spec
        self._seed = seed
        self._canvas = Window.of(canvas or augment.crop)
        self._records = dataset.splits["train"]
        crop_area = augment.crop[0] * augment.crop[1]
        visits = [max(round(np.prod(self._region_size(record)) / crop_area), 1) for record in self._records]
        self._epoch = np.repeat(np.arange(len(visits)), visits)
        self._holders: dict[int, list[Record]] = {}
        for record in self._records:
            for label, anchors in record.class_locations.items():
                if len(anchors):
                    self._holders.setdefault(label, []).append(record)

    @property
    def epoch_length(self) -> int:
        """How many crops cover the training images once."""
        return len(self._epoch)

    def sample(self, counter: int) -> Sample:
        return self._draw_readable(counter, self.render)

    def place(self, counter: int) -> Placement:
        """The arguments with which `render` gives `sample(counter)`."""
        return self._draw_readable(counter, Placement)

    def _draw_readable(self, counter: int, make: Callable[[Record, Transform, np.random.Generator], T]) -> T:
        rng = np.random.default_rng([self._seed, 1, counter])
        record, anchor = self._draw_record(counter, rng)
        attempt = 0
        while True:
            if record not in self.lost:
                with self.lost.skipping(record):
                    return make(record, self._draw_frame(record, anchor, rng), rng)
            self.lost.require_most_of("train", RESTORE_AND_RESUME)
            # With a new generator, the replacement does not depend on how far the failed attempt came.
            attempt += 1
            rng = np.random.default_rng([self._seed, 1, counter, attempt])
            record, anchor = self._records[rng.choice(self._epoch)], None

    def render(self, record: Record, frame: Transform, rng: np.random.Generator) -> Sample:
        """What `frame` shows of a record, with jittered colours."""
        image, labels = self._dataset.open(record)
        pixels, valid = warp_image(image, frame, antialias=self._data.resampling != "bilinear")
        pixels = jitter(pixels, self._spec, self._augment, rng)
        return Sample(self._spec.normalise(pixels, valid), valid, frame, self._shown(labels, frame).within(valid))

    def _shown(self, labels: Labels, frame: Transform) -> Labels:
        window = frame.source_window()
        return labels.crop(window).warp(frame.from_window(window))

    def _draw_frame(self, record: Record, anchor: np.ndarray | None, rng: np.random.Generator) -> Transform:
        working = Transform.identity(record.size).crop(record.region).resize(self._draw_size(record, rng))
        most = self._augment.max_class_share
        for _ in range(_BALANCE_TRIES):
            frame = self._draw_crop(working, anchor, rng)
            if most == 1 or self._shown(self._dataset.open(record)[1], frame).largest_share() <= most:
                break
        return frame

    def _draw_record(self, counter: int, rng: np.random.Generator) -> tuple[Record, np.ndarray | None]:
        """A record, and perhaps a source point (x, y) that the crop must hold."""
        if self._holders and rng.random() < self._augment.class_centred:
            label = int(rng.choice(sorted(self._holders)))
            record = self._holders[label][rng.integers(len(self._holders[label]))]
            return record, rng.choice(record.class_locations[label])[::-1] + 0.5
        epoch, place = divmod(counter, self.epoch_length)
        return self._records[self._epoch[_shuffled(self._seed, epoch, self.epoch_length)[place]]], None

    def _region_size(self, record: Record, ratio: float = 1.0, short_side: int | None = None) -> Size:
        """The working size of the record's region. The rule applies to the whole image, as it does in prediction."""
        rule = self._augment.resize or self._data.resize
        if short_side is not None:
            rule = rule.model_copy(update={"short_side": short_side})
        height, width = scaled(rule.apply(record.size, ratio), self._data.scale)
        region = record.region
        return max(round(region.height * height / record.size[0]), 1), max(
            round(region.width * width / record.size[1]), 1
        )

    def _draw_size(self, record: Record, rng: np.random.Generator) -> Size:
        short_side = int(rng.choice(self._augment.short_sides)) if self._augment.short_sides else None
        return self._region_size(record, rng.uniform(*self._augment.scale_range), short_side)

    def _draw_crop(self, frame: Transform, anchor: np.ndarray | None, rng: np.random.Generator) -> Transform:
        augment = self._augment
        if rng.random() < augment.transpose:
            frame = frame.transpose()
        if rng.random() < augment.flip:
            frame = frame.flip()
        if rng.random() < augment.vertical_flip:
            frame = frame.flip(vertical=True)
        point = None if anchor is None else frame.to_canvas(anchor)
        top, left = draw_corner(frame.canvas, augment.crop, point, rng)
        window = Window(top, left, *augment.crop)
        if rng.random() < augment.rotate:
            shown = window.intersect(Window.of(frame.canvas))
            frame = frame.rotate(rng.uniform(*augment.degrees), (left + shown.width / 2, top + shown.height / 2))
        return frame.crop(window).crop(self._canvas)
