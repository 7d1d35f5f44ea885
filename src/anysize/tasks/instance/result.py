"""A prediction in memory."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from anysize.geometry import Window
from anysize.structures import Schema
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster
from anysize.tasks.instance.drawing import draw_objects
from anysize.tasks.instance.ids import id_type, paint_ids
from anysize.tasks.picture import picture


@dataclass(frozen=True, eq=False, repr=False)
class InstanceResult:
    """One image's N objects that reach the score threshold, by falling score, in the image's own pixels."""

    objects: Objects
    """With box-local masks: `objects.masks[i]` lies at `objects.windows[i]`. No two share a pixel."""
    candidates: Objects
    """The doubtful ones too, as `predictions.json` holds them."""
    schema: Schema
    _image: Raster = field(repr=False)

    def __len__(self) -> int:
        return len(self.objects)

    def __repr__(self) -> str:
        return f"InstanceResult({len(self)} objects)"

    @property
    def boxes(self) -> np.ndarray:
        """(N, 4) as (left, top, right, bottom), the ends excluded."""
        return self.objects.boxes

    @property
    def classes(self) -> np.ndarray:
        """(N,) the dataset's own category ids."""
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
        """(N, 2) centres of mass as (x, y); the centre of the top left pixel is (0, 0)."""
        return np.array([patch.centre() for patch in self.objects.patches()]).reshape(-1, 2) - 0.5

    @cached_property
    def masks(self) -> np.ndarray:
        """(N, H, W) bool. This alone needs memory for objects times image: use `objects` or `ids` on large images."""
        masks = np.zeros((len(self), *self._image.size), bool)
        for plane, (window, mask) in zip(masks, self.objects.patches(), strict=True):
            plane[window.slices] = mask
        return masks

    @cached_property
    def ids(self) -> np.ndarray:
        """(H, W): 1 + the index of the object at each pixel, or 0."""
        return paint_ids(self.objects, Window.of(self._image.size), id_type(len(self)))

    def overlay(self) -> np.ndarray:
        """The objects drawn over the image, (H, W, 3) uint8 RGB."""
        size = self._image.size
        return draw_objects(picture(self._image, Window.of(size), size), self.objects, size, self.schema)
