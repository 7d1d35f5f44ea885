"""Training samples that are cut from a fixed set of views, so that work done on a view serves many samples."""

from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from anysize.data.augment_settings import AugmentSettings
from anysize.data.sampling import RESTORE_AND_RESUME, Sampler, draw_corner
from anysize.errors import InputError
from anysize.geometry import Size, Window, round_up
from anysize.structures import Sample


class Cut(NamedTuple):
    """A window of a view, then transposed, flipped left to right and flipped upside down, where each is true."""

    view: int
    window: Window
    transposed: bool
    flipped: bool
    upturned: bool

    def of(self, cells: np.ndarray, stride: int) -> np.ndarray:
        """The same cut of a map (h, w, C) that has a cell for every `stride` pixels of the view."""
        part = cells[Window(*(value // stride for value in self.window)).slices]
        part = part.swapaxes(0, 1) if self.transposed else part
        return part[:: -1 if self.upturned else 1, :: -1 if self.flipped else 1]


@dataclass(frozen=True, eq=False)
class CutSample(Sample):
    cut: Cut


class ViewSampler:
    """The views are the first `count` samples of `views`. Crops of `crop` lie on multiples of `multiple` in them.

    With `mirrors`, crops are flipped as `augment` says. That must not change what any label is called.
    """

    def __init__(
        self,
        views: Sampler,
        count: int,
        augment: AugmentSettings,
        crop: Size,
        multiple: int,
        seed: int,
        *,
        mirrors: bool,
    ) -> None:
        self._views, self._augment, self._crop, self._multiple, self._seed = views, augment, crop, multiple, seed
        self._mirrors = mirrors
        self._places = [views.place(index) for index in range(count)]
        self._holders: dict[int, list[tuple[int, np.ndarray]]] = {}
        self.limit(count)

    def __len__(self) -> int:
        return len(self._places)

    def limit(self, count: int) -> None:
        """Keep to the first `count` views."""
        del self._places[count:]
        self._holders.clear()
        for index, (record, frame, _) in enumerate(self._places):
            for label, anchors in record.class_locations.items():
                points = frame.to_canvas(anchors[:, ::-1] + 0.5)
                if len(points := points[((points >= 0) & (points < frame.canvas[::-1])).all(axis=1)]):
                    self._holders.setdefault(label, []).append((index, points))

    def pixels(self, view: int) -> np.ndarray | None:
        """A view, as (C, H, W) float32, normalised; None if its image can no longer be read."""
        record, frame, rng = self._places[view]
        if record not in self._views.lost:
            with self._views.lost.skipping(record):
                return self._views.render(record, frame, deepcopy(rng)).image
        return None

    def sample(self, counter: int) -> CutSample:
        """Views of images that can no longer be read are passed over."""
        lost, attempt = self._views.lost, 0
        rng = np.random.default_rng([self._seed, 3, counter])
        while True:
            cut = self._draw_cut(rng, may_centre=attempt == 0)
            record = self._places[cut.view].record
            if record not in lost:
                with lost.skipping(record):
                    return self._render(cut, rng)
            lost.require_most_of("train", RESTORE_AND_RESUME)
            if all(place.record in lost for place in self._places):
                cause = f"none of the images whose features are cached can be read any more, such as {record.name}"
                raise InputError(cause, RESTORE_AND_RESUME)
            attempt += 1
            rng = np.random.default_rng([self._seed, 3, counter, attempt])

    def _render(self, cut: Cut, rng: np.random.Generator) -> CutSample:
        record, frame, _ = self._places[cut.view]
        frame = frame.crop(cut.window)
        frame = frame.transpose() if cut.transposed else frame
        frame = frame.flip() if cut.flipped else frame
        frame = frame.flip(vertical=True) if cut.upturned else frame
        return CutSample(**vars(self._views.render(record, frame, rng)), cut=cut)

    def _draw_cut(self, rng: np.random.Generator, *, may_centre: bool) -> Cut:
        augment, crop, multiple = self._augment, self._crop, self._multiple
        view, point = int(rng.integers(len(self))), None
        if may_centre and self._holders and rng.random() < augment.class_centred:
            holders = self._holders[int(rng.choice(sorted(self._holders)))]
            view, points = holders[rng.integers(len(holders))]
            point = rng.choice(points)
        frame = self._places[view].frame
        # Beyond this, a view of a small image is only padding.
        right, bottom = np.minimum(frame.valid.max(axis=0, initial=1).round(), frame.canvas[::-1]).astype(int).tolist()
        corner = draw_corner((round_up(bottom, multiple), round_up(right, multiple)), crop, point, rng)
        top, left = (round(side / multiple) * multiple for side in corner)
        shares = augment.transpose * (crop[0] == crop[1]), augment.flip, augment.vertical_flip
        return Cut(view, Window(top, left, *crop), *(self._mirrors and bool(rng.random() < share) for share in shares))
