"""The physical size of a pixel, and the factors that rescale an image to another pixel size."""

import math
import re
from functools import lru_cache
from typing import NamedTuple, Self

from anysize.structures.raster import Quantity, Raster, Spacing

Factors = tuple[float, float]
"""Factors on the height and the width of an image."""

NO_RESCALING: Factors = (1.0, 1.0)
_TOLERANCE = 1.05
_MIN_FACTOR, _MAX_FACTOR = 1 / 64, 16
_NUMBER = r"(?:\d+[.,]?\d*|\.\d+)(?:e[-+]?\d{1,2})?"
_TEXT = re.compile(rf"({_NUMBER})\s*(?:[x\u00d7]\s*({_NUMBER}))?\s*([^\d/]+?)(?:\s*/\s*(?:px|pixel))?", re.IGNORECASE)
_PLACEHOLDER_METRES = (0.01, *(0.0254 / dots for dots in (1, 72, 96)))
"""Programs write these for an image that was never calibrated: 1 cm, 1 inch, and a screen's resolutions."""


class PixelSize(NamedTuple):
    """The height and the width of a pixel, in metres."""

    height: float
    width: float

    @classmethod
    @lru_cache(maxsize=64)
    def parse(cls, text: str) -> Self:
        """Read text such as `0.65um`, or `0.5x1m` with the height first. Raise ValueError for any other text."""
        if match := _TEXT.fullmatch(text.strip()):
            numbers = (float(number.replace(",", ".")) for number in (match[1], match[2] or match[1]))
            height, width = (Quantity(number, match[3]).convert("m") for number in numbers)
            if height and width and math.isfinite(height * width):
                return cls(height, width)
        raise ValueError("a pixel size is a positive number with a unit of length, such as 0.65um or 0.5m")

    @classmethod
    def of(cls, image: Raster) -> Self | None:
        """Return an image's pixel size, or None if it has none in a unit of length."""
        if image.spacing is None:
            return None
        height, width = image.spacing.y.convert("m"), image.spacing.x.convert("m")
        return cls(height, width) if height and width and 0 < height < math.inf and 0 < width < math.inf else None

    @property
    def is_placeholder(self) -> bool:
        return any(math.isclose(self.height, size, rel_tol=1e-4) for size in _PLACEHOLDER_METRES)

    def __str__(self) -> str:
        height, width = self._to_quantities()
        sides = dict.fromkeys(f"{side.value:.5g}" for side in (height, width))
        return "x".join(sides) + height.unit

    def _to_quantities(self) -> tuple[Quantity, Quantity]:
        units = (("m", 1.0), ("mm", 1e-3), ("um", 1e-6))
        unit, metres = next((entry for entry in units if min(self) >= 0.05 * entry[1]), ("nm", 1e-9))
        height, width = (Quantity(float(f"{side / metres:.12g}"), unit) for side in self)
        return height, width

    def replace_in(self, spacing: Spacing | None) -> Spacing:
        """Return `spacing` with this pixel size. Its slice step and frame interval are kept."""
        y, x = self._to_quantities()
        return Spacing(x, y) if spacing is None else spacing._replace(x=x, y=y)

    def is_comparable(self, target: "PixelSize") -> bool:
        """Return whether the two are close enough for the images to show the same kind of thing."""
        return all(
            _MIN_FACTOR <= side / other <= _MAX_FACTOR * _TOLERANCE for side, other in zip(self, target, strict=True)
        )


def find_rescaling(source: PixelSize | None, target: str | None) -> Factors:
    """Return the factors that give an image the pixel size `target`. A tiny or an absurd difference is ignored."""
    if source is None or target is None or not source.is_comparable(wanted := PixelSize.parse(target)):
        return NO_RESCALING
    factors = source.height / wanted.height, source.width / wanted.width
    return NO_RESCALING if all(1 / _TOLERANCE <= factor <= _TOLERANCE for factor in factors) else factors


def rescale_size(size: tuple[int, int], factors: Factors) -> tuple[int, int]:
    """Multiply a (height, width) by `factors`. The sides are rounded half up, and are at least one pixel."""
    return max(int(size[0] * factors[0] + 0.5), 1), max(int(size[1] * factors[1] + 0.5), 1)
