"""One view of every image: an array and a gigapixel file look alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from anysize.geometry import Size, Window


@dataclass(frozen=True)
class Georeference:
    crs: str | None
    """As WKT."""
    transform: tuple[float, float, float, float, float, float]
    """(a, b, c, d, e, f): map x = a * column + b * row + c, map y = d * column + e * row + f."""


class Raster(ABC):
    """Pixels that are read by window. Reading is safe from several threads."""

    size: Size
    channels: int
    dtype: np.dtype
    georeference: Georeference | None = None
    nodata: float | None = None
    has_alpha: bool = False
    """Whether the last band is declared to be opacity. Writers also say so of a fourth band that holds data."""
    levels: Sequence["Raster"] = ()
    """The smaller copies that the file holds of itself."""

    @abstractmethod
    def read(self, window: Window | None = None) -> np.ndarray:
        """(h, w, channels) pixels of a window inside the raster, or of all of it. Callers must not write to them."""

    @property
    def may_have_gaps(self) -> bool:
        """Whether `valid` can be false anywhere."""
        return self.nodata is not None or self.dtype.kind == "f"

    @property
    def nbytes(self) -> int:
        """Of all its pixels, decoded."""
        return self.size[0] * self.size[1] * self.channels * self.dtype.itemsize

    @property
    def held_bytes(self) -> int:
        """The memory that this raster keeps while it is open."""
        return 0

    @property
    def reading_bytes(self) -> int:
        """What a `read` needs for a moment, beyond its window and the allowance: the largest piece that is decoded."""
        return 0

    def coarser(self, size: Size) -> "Raster":
        """The smallest level of at least `size`. Levels are made in unknown ways, so they serve only to look at."""
        enough = (level for level in self.levels if level.size[0] >= size[0] and level.size[1] >= size[1])
        return min(enough, key=lambda level: level.size, default=self)

    def valid(self, pixels: np.ndarray) -> np.ndarray:
        """(h, w) bool for pixels from `read`: false where all bands are nodata, or any is not finite."""
        valid = np.ones(pixels.shape[:2], bool)
        if self.nodata is not None:
            valid &= (pixels != self.nodata).any(axis=2)
        if pixels.dtype.kind == "f":
            valid &= np.isfinite(pixels).all(axis=2)
        return valid


class ArrayRaster(Raster):
    """An (H, W) or (H, W, C) array in memory."""

    def __init__(
        self, pixels: np.ndarray, georeference: Georeference | None = None, nodata: float | None = None
    ) -> None:
        self._pixels = pixels[:, :, None] if pixels.ndim == 2 else pixels
        self.size = self._pixels.shape[0], self._pixels.shape[1]
        self.channels = self._pixels.shape[2]
        self.dtype = pixels.dtype
        self.georeference = georeference
        self.nodata = nodata

    def read(self, window: Window | None = None) -> np.ndarray:
        return self._pixels if window is None else self._pixels[window.slices]

    @property
    def held_bytes(self) -> int:
        return self._pixels.nbytes


def blocks(region: Window, side: int = 2048) -> Iterator[Window]:
    """Windows of about `side` squared pixels that cover a region, so that a pass over it needs bounded memory."""
    width = region.width if region.width <= 2 * side else side
    height = max(side * side // max(width, 1), 1)
    for top in range(region.top, region.bottom, height):
        for left in range(region.left, region.right, width):
            yield Window(top, left, height, width).intersect(region)


def glimpse(raster: Raster, pixels: int = 1 << 16) -> np.ndarray:
    """(N, 1, channels): about `pixels` pixels spread over a raster, read from at most sixteen blocks of it."""
    windows = list(blocks(Window.of(raster.size), 1024))
    chosen = [windows[index] for index in np.random.default_rng(0).permutation(len(windows))[:16]]
    step = int((sum(window.area for window in chosen) / pixels) ** 0.5) | 1
    return np.concatenate([raster.read(window)[::step, ::step].reshape(-1, 1, raster.channels) for window in chosen])
