"""The value of `--min-area`."""

import math
import re
import unicodedata
from typing import NamedTuple, Self

from anysize.structures.raster import Quantity

_TEXT = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?)\s*(?:px|pixels?|voxels?|(ha)|([^\d^]+?)\^?([23]))?")


class MinArea(NamedTuple):
    """The size of the smallest object that is kept."""

    text: str
    value: float
    dimensions: int
    """0 if `value` counts pixels or voxels, 2 if it is in square metres, and 3 if it is in cubic metres."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read text such as `50`, `20um2`, `0.5ha` or `100um3`. Raise ValueError for any other text."""
        # Normalising turns a superscript into a plain digit.
        match = _TEXT.fullmatch(unicodedata.normalize("NFKC", text).strip().lower())
        if match and math.isfinite(value := float(match[1])):
            if match[2]:
                return cls(text, value * 1e4, 2)
            if not match[3]:
                return cls(text, value, 0)
            if metres := Quantity(1, match[3]).convert("m"):
                return cls(text, value * metres ** int(match[4]), int(match[4]))
        raise ValueError("it is a number of pixels, an area such as 20um2 or 5m2, or a volume such as 100um3")
