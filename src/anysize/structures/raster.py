"""`Raster`, the one interface to pixels, whether they are an array in memory or a gigapixel file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from anysize.geometry import Size, Window

_METRES = {
    spelling: metres
    for spellings, metres in (
        (("pm", "picometre"), 1e-12),
        (("å", "angstrom"), 1e-10),
        (("nm", "nanometre"), 1e-9),
        (("um", "micron", "micrometre"), 1e-6),
        (("mm", "millimetre"), 1e-3),
        (("cm", "centimetre"), 1e-2),
        (("dm", "decimetre"), 1e-1),
        (("m", "metre"), 1.0),
        (("km", "kilometre"), 1e3),
        (("in", "inch"), 0.0254),
        (("ft", "foot", "feet"), 0.3048),
        (("us-ft", "us survey foot"), 1200 / 3937),
    )
    for spelling in spellings
}
_SECONDS = {
    spelling: seconds
    for spellings, seconds in (
        (("us", "usec", "microsecond"), 1e-6),
        (("ms", "msec", "millisecond"), 1e-3),
        (("s", "sec", "second"), 1.0),
        (("min", "minute"), 60.0),
        (("h", "hr", "hour"), 3600.0),
        (("d", "day"), 86400.0),
    )
    for spelling in spellings
}


class Quantity(NamedTuple):
    """A number with its unit, spelled as the file spells it."""

    value: float
    unit: str

    def convert(self, unit: str) -> float | None:
        """Return the value in another unit of length or time, or None if a unit is unknown or of the other kind."""
        if unit == self.unit:
            return self.value
        for table in (_METRES, _SECONDS):
            source, target = table.get(_normalise_unit(self.unit)), table.get(_normalise_unit(unit))
            if source is not None and target is not None:
                return self.value * (source / target)
        return None


def _normalise_unit(unit: str) -> str:
    # Case folding turns the micro sign into the Greek letter.
    unit = unit.strip().casefold().replace("\N{GREEK SMALL LETTER MU}", "u").replace("meter", "metre")
    return unit.removesuffix("s") if len(unit) > 3 else unit


class Spacing(NamedTuple):
    """The width and height of a pixel, the step between slices and the interval between frames, where declared."""

    x: Quantity
    y: Quantity
    z: Quantity | None = None
    t: Quantity | None = None


@dataclass(frozen=True)
class Georeference:
    """The position of an image on a map."""

    crs: str | None
    """The coordinate reference system, as WKT."""
    transform: tuple[float, float, float, float, float, float]
    """(a, b, c, d, e, f): map x = a * column + b * row + c, map y = d * column + e * row + f."""
    control_points: tuple[tuple[float, float, float, float, float], ...] = ()
    """(row, column, x, y, z) of each ground control point, if the file has these in place of a transform."""
    rpcs: tuple[tuple[str, str], ...] = ()
    """The rational polynomial coefficients of a satellite image, as the keys and values of GDAL's RPC metadata."""
    is_fitted: bool = False
    """Whether the file has no transform, so that `transform` only approximates its control points or RPCs."""

    def to_map(self, points: np.ndarray) -> np.ndarray:
        """Convert (..., 2) points (x, y), with pixel centres at +0.5, to coordinates in `crs`, as GDAL does."""
        points = np.asarray(points, np.float64)
        if not self.is_fitted or not points.size:
            matrix = np.reshape(self.transform, (2, 3))
            return points @ matrix[:, :2].T + matrix[:, 2]
        from rasterio import transform

        options = self.to_rasterio()
        model = options.get("gcps") or options["rpcs"]
        # Without a terrain model, the scene's mean height is the best guess.
        height = None if self.control_points else model.height_off
        xs, ys = transform.xy(model, points[..., 1].ravel(), points[..., 0].ravel(), zs=height, offset="ul")
        return np.stack([xs, ys], axis=-1).reshape(points.shape)

    def to_rasterio(self) -> dict[str, Any]:
        """Return the keyword arguments with which `rasterio.open` writes this position."""
        from rasterio import CRS, Affine
        from rasterio.control import GroundControlPoint
        from rasterio.rpc import RPC

        options: dict[str, Any] = {"rpcs": RPC.from_gdal(dict(self.rpcs))} if self.rpcs else {}
        if self.control_points:
            gcps = [GroundControlPoint(*point) for point in self.control_points]
            options |= {"crs": self.crs or CRS(), "gcps": gcps}
        elif not self.is_fitted:
            options |= {"crs": self.crs, "transform": Affine(*self.transform)}
        return options


class Raster(ABC):
    """An image that is read by window. Several threads may read it at once."""

    size: Size
    channels: int
    dtype: np.dtype
    georeference: Georeference | None = None
    spacing: Spacing | None = None
    band_names: tuple[str | None, ...] = ()
    """A name or None for each band, or empty if the file names none."""
    value_scale: tuple[tuple[float, float], ...] = ()
    """(scale, offset) for each band, if the file declares that a stored value stands for value * scale + offset."""
    nodata: float | None = None
    has_alpha: bool = False
    """Whether the last band is declared as alpha. Some programs wrongly declare a fourth data band as alpha."""
    levels: Sequence["Raster"] = ()
    """The downsampled pyramid levels in the file."""
    original: "Raster | None" = None
    """If this raster was converted for a model, the image with all its bands and their stored values."""

    @abstractmethod
    def read(self, window: Window | None = None) -> np.ndarray:
        """Return the (h, w, channels) pixels of a window inside the raster, or all of them. Do not modify them."""

    @property
    def may_have_nodata(self) -> bool:
        """Whether any pixel can be nodata, that is, whether `valid` can be false anywhere."""
        return self.nodata is not None or self.dtype.kind == "f"

    @property
    def nbytes(self) -> int:
        """The size of all its pixels when decoded."""
        return self.size[0] * self.size[1] * self.channels * self.dtype.itemsize

    @property
    def memory_bytes(self) -> int:
        """The memory that the raster occupies while it is open."""
        return 0

    @property
    def decode_bytes(self) -> int:
        """The temporary memory that `read` needs for decoding, beyond its result and the shared I/O buffers."""
        return 0

    def pick_level(self, size: Size) -> "Raster":
        """Return the smallest pyramid level of at least `size`. Its resampling is unknown: use it only for previews."""
        large_enough = (level for level in self.levels if level.size[0] >= size[0] and level.size[1] >= size[1])
        return min(large_enough, key=lambda level: level.size, default=self)

    def valid(self, pixels: np.ndarray) -> np.ndarray:
        """Return an (h, w) mask for pixels from `read`, false where all bands are nodata or any is not finite."""
        valid = np.ones(pixels.shape[:2], bool)
        if self.nodata is not None:
            valid &= (pixels != self.nodata).any(axis=2)
        if pixels.dtype.kind == "f":
            valid &= np.isfinite(pixels).all(axis=2)
        return valid


class ArrayRaster(Raster):
    """An (H, W) or (H, W, C) array in memory."""

    def __init__(
        self,
        pixels: np.ndarray,
        georeference: Georeference | None = None,
        nodata: float | None = None,
        has_alpha: bool = False,
    ) -> None:
        self._pixels = pixels[:, :, None] if pixels.ndim == 2 else pixels
        self.size = self._pixels.shape[0], self._pixels.shape[1]
        self.channels, self.dtype = self._pixels.shape[2], pixels.dtype
        self.georeference, self.nodata, self.has_alpha = georeference, nodata, has_alpha

    def read(self, window: Window | None = None) -> np.ndarray:
        return self._pixels if window is None else self._pixels[window.slices]

    @property
    def memory_bytes(self) -> int:
        return self._pixels.nbytes


def split_into_blocks(region: Window, side: int = 2048) -> Iterator[Window]:
    """Cover a region with windows of about `side` x `side` pixels, so that a pass over it needs bounded memory."""
    width = region.width if region.width <= 2 * side else side
    height = max(side * side // max(width, 1), 1)
    for top in range(region.top, region.bottom, height):
        for left in range(region.left, region.right, width):
            yield Window(top, left, height, width).intersect(region)


def sample_pixels(raster: Raster, pixels: int = 1 << 16) -> np.ndarray:
    """Return an (N, 1, channels) sample of about `pixels` pixels, read from at most sixteen blocks of the raster."""
    windows = list(split_into_blocks(Window.of(raster.size), 1024))
    chosen = [windows[index] for index in np.random.default_rng(0).permutation(len(windows))[:16]]
    # An odd step avoids aliasing with patterns that repeat every 2, 4 or 8 pixels.
    step = int((sum(window.area for window in chosen) / pixels) ** 0.5) | 1
    return np.concatenate([raster.read(window)[::step, ::step].reshape(-1, 1, raster.channels) for window in chosen])
