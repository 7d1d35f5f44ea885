"""The physical size of pixels at any place in an image, for measuring objects."""

from typing import NamedTuple, Self

import numpy as np

from anysize.errors import InputError
from anysize.io.conversion import find_pixel_size
from anysize.io.georeference import measure_ground_steps, measure_spacing
from anysize.structures.min_area import MinArea
from anysize.structures.pixel_size import PixelSize
from anysize.structures.raster import Georeference, Quantity, Raster

_UNITS = ("nm", "um", "mm", "m")
_ROUNDING = 1 - 1e-9
"""An object of exactly the minimum area is kept, whatever the conversion of units has rounded."""


class Calibration(NamedTuple):
    """The sides of a pixel and the step between slices, in `unit`. The default is that of an uncalibrated image."""

    unit: str = "px"
    width: float = 1.0
    height: float = 1.0
    step: float | None = 1.0
    georeference: Georeference | None = None
    """It replaces the sides, since the ground that a pixel covers may change with the latitude."""

    @classmethod
    def of(cls, image: Raster) -> Self:
        """Return an image's calibration: in metres on a map, and otherwise in its own unit if that is a common one."""
        is_given = image.original is not None and image.spacing != image.original.spacing
        size = PixelSize.of(image) if is_given else find_pixel_size(image)
        if size is None or image.spacing is None:
            return cls()
        declared = (unit for unit in _UNITS if Quantity(1, image.spacing.x.unit).convert(unit) == 1)
        unit = "m" if image.georeference else next(declared, size.replace_in(None).x.unit)
        width, height, step = (side and side.convert(unit) for side in image.spacing[:3])
        assert width and height
        is_from_map = image.spacing[:2] == (measure_spacing(image.georeference, image.size) or ())[:2]
        return cls(unit, width, height, abs(step) if step else None, image.georeference if is_from_map else None)

    def for_volumes(self) -> "Calibration":
        """Return the calibration of voxels. Without a step between slices, volumes can only be counted in voxels."""
        return Calibration() if self.step is None else self

    def measure_steps(self, points: np.ndarray) -> np.ndarray:
        """Return matrices that take a step (x, y) in pixels to `unit`, at (..., 2) points (x, y).

        Their shape is (..., 2, 2), or (2, 2) if all pixels are alike.
        """
        if self.georeference is None:
            return np.diag([self.width, self.height])
        return measure_ground_steps(self.georeference, points)

    def measure_areas(self, points: np.ndarray) -> np.ndarray:
        """Return the areas of the pixels at (..., 2) points (x, y), or one area if all pixels are alike."""
        steps = self.measure_steps(points)
        return np.abs(steps[..., 0, 0] * steps[..., 1, 1] - steps[..., 0, 1] * steps[..., 1, 0])

    def check(self, limit: MinArea) -> None:
        """Raise an InputError unless `limit` can be applied to a plane, so that it is refused before any work."""
        self.count_pixels(limit, np.zeros(2))

    def count_pixels(self, limit: MinArea, points: np.ndarray) -> np.ndarray:
        """Return how many pixels make up `limit` at (..., 2) points (x, y), or one number if all pixels are alike."""
        if limit.dimensions == 3:
            cause = f"--min-area {limit.text} is a volume, but only an instance model's objects in a z-stack have one"
            raise InputError(cause, "Give an area such as 20um2, or a number of pixels.")
        return self._convert(limit) / self.measure_areas(points) if limit.dimensions else np.array(limit.value)

    def count_voxels(self, limit: MinArea) -> float:
        """Return how many voxels make up `limit`."""
        if limit.dimensions == 2:
            cause = f"--min-area {limit.text} is an area, but the objects of a z-stack are volumes"
            raise InputError(cause, "Give a volume such as 100um3, or a number of voxels.")
        if not limit.dimensions:
            return limit.value
        if self.step is None or self.unit == "px":
            cause = f"--min-area {limit.text} needs the pixel size and the step between slices, but one is not declared"
            raise InputError(cause, "Give a number of voxels, or save the stack with its calibration.")
        return self._convert(limit) / (self.width * self.height * self.step)

    def _convert(self, limit: MinArea) -> float:
        if (per_metre := Quantity(1, "m").convert(self.unit)) is None:
            cause = f"--min-area {limit.text} needs the size of a pixel, which the image does not declare"
            raise InputError(cause, "Add --pixel-size, as in --pixel-size 0.65um, or give --min-area in pixels.")
        return limit.value * per_metre**limit.dimensions * _ROUNDING
