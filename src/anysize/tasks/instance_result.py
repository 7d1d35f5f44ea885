"""Predicted objects in memory.

The *candidates* are all predicted objects, which AP needs. The *counted* objects are the candidates that reach the
score threshold, with their overlaps removed. `predictions.json` contains the former, and every other output the latter.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from anysize.analysis.linking.candidates import ROW, divide_pixels
from anysize.drawing.overlays import draw_objects
from anysize.drawing.pictures import render_image, shrink_to_fit
from anysize.formats.id_masks import choose_id_dtype, find_highest_id, paint_ids
from anysize.geometry import Window
from anysize.methods.objects import InstancePrediction
from anysize.structures import Schema
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster
from anysize.tasks.object_table import ObjectTable, measure_plane
from anysize.tasks.result import MeasuredResult


def remove_overlaps(objects: Objects) -> tuple[Objects, np.ndarray]:
    """Give each shared pixel to the object with the smaller box, or to the earlier of two with equal box areas.

    Returns the objects that keep a pixel, and (N,) bool for which of `objects` those are.
    """
    visible = divide_pixels(objects, np.zeros(len(objects), bool))
    return replace(visible, columns={}), np.isin(np.arange(len(objects)), visible.columns[ROW])


def predict_objects(prediction: InstancePrediction) -> tuple[Objects, Objects]:
    """Return the candidates and the counted objects. One that others hide, or leave too small, is not counted."""
    candidates = prediction.to_labels().objects
    assert candidates is not None
    is_counted = candidates.columns["counted"]
    counted, is_visible = remove_overlaps(candidates[is_counted])
    is_counted[is_counted] = is_visible
    if prediction.min_area is not None:
        is_large = prediction.find_large(counted)
        counted, is_counted[is_counted] = counted[is_large], is_large
    return candidates, counted


@dataclass(frozen=True, eq=False, repr=False)
class InstanceResult(MeasuredResult):
    """One image's N objects that reach the score threshold, by descending score, in original image pixels."""

    _kind = "an instance"

    objects: Objects
    """Their masks are cropped: `objects.masks[i]` covers `objects.windows[i]`. No two share a pixel."""
    candidates: Objects
    """All predicted objects, including those below the threshold, as `predictions.json` stores them."""
    schema: Schema
    _image: Raster

    @classmethod
    def from_prediction(cls, prediction: InstancePrediction, *, scores: bool) -> "InstanceResult":
        """Collect a prediction. `scores` has no effect, because an instance model has no map of scores."""
        candidates, counted = predict_objects(prediction)
        return cls(counted, candidates, prediction.schema, prediction.image)

    def __len__(self) -> int:
        return len(self.objects)

    def __repr__(self) -> str:
        return f"InstanceResult({len(self)} objects)"

    @property
    def boxes(self) -> np.ndarray:
        """(N, 4) as (left, top, right, bottom). The right and bottom are exclusive."""
        return self.objects.boxes

    @property
    def classes(self) -> np.ndarray:
        """(N,) the dataset's category ids."""
        return self.schema.raw_values()[self.objects.classes]

    @property
    def names(self) -> list[str]:
        return [self.schema.classes[index].name for index in self.objects.classes]

    @property
    def scores(self) -> np.ndarray:
        assert self.objects.scores is not None
        return self.objects.scores

    @property
    def areas(self) -> np.ndarray:
        """(N,) pixel counts."""
        return self.objects.pixel_counts()

    @property
    def centres(self) -> np.ndarray:
        """(N, 2) centres of mass as (x, y). The centre of the top left pixel is (0, 0)."""
        return np.array([mask.centre() for mask in self.objects.patches()]).reshape(-1, 2) - 0.5

    @cached_property
    def masks(self) -> np.ndarray:
        """(N, H, W) bool. Each object uses a full-size plane, so use `objects` or `ids` on large images."""
        masks = np.zeros((len(self), *self._image.size), bool)
        for plane, (window, mask) in zip(masks, self.objects.patches(), strict=True):
            plane[window.slices] = mask
        return masks

    @cached_property
    def ids(self) -> np.ndarray:
        """(H, W) with 1 + each object's index, or its id in a volume or a track, and 0 where there is none."""
        return paint_ids(self.objects, Window.of(self._image.size), choose_id_dtype(find_highest_id(self.objects)))

    def overlay(self, longest: int | None = None) -> np.ndarray:
        """Return the objects drawn over the image as (H, W, 3) uint8 RGB, shrunk so that no side exceeds `longest`."""
        size = self._image.size
        picture = render_image(self._image, Window.of(size), shrink_to_fit(size, longest or max(size)))
        return draw_objects(picture, self.objects, size, self.schema)

    def _measure(self) -> ObjectTable:
        ids = self.objects.track_ids
        return measure_plane(self.objects, 1 + np.arange(len(self)) if ids is None else ids, self._image, self.schema)
