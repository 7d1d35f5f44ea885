"""Rasters that are computed from another raster as they are read, and the conversion to a model's bands and units."""

from collections.abc import Callable
from copy import copy
from pathlib import Path

import numpy as np

from anysize.errors import InputError
from anysize.geometry import Size, Window, nearest_indices
from anysize.io.memory import whole_image_bytes
from anysize.structures import InputSpec
from anysize.structures.raster import ArrayRaster, Raster, sample_pixels, split_into_blocks

WHOLE_BYTES = 1 << 26
"""An image up to this size is kept decoded in memory, instead of being read by window."""

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class RasterView(Raster):
    """A raster that has the properties of its source, except those that a subclass changes."""

    def __init__(self, source: Raster) -> None:
        self.source = source
        self.size, self.channels, self.dtype = source.size, source.channels, source.dtype
        self.georeference, self.nodata, self.has_alpha = source.georeference, source.nodata, source.has_alpha
        self.spacing, self.band_names, self.value_scale = source.spacing, source.band_names, source.value_scale

    @property
    def memory_bytes(self) -> int:
        return self.source.memory_bytes

    @property
    def decode_bytes(self) -> int:
        return self.source.decode_bytes


class MappedRaster(RasterView):
    """Applies a per-pixel function, which maps an (h, w, bands) array to an (h, w, new bands) array."""

    def __init__(
        self, source: Raster, function: Callable[[np.ndarray], np.ndarray], nodata: float | None = None
    ) -> None:
        super().__init__(source)
        self._function = function
        example = function(np.zeros((1, 1, source.channels), source.dtype))
        self.channels, self.dtype, self.nodata, self.has_alpha = example.shape[2], example.dtype, nodata, False
        if self.channels != source.channels:
            self.band_names = self.value_scale = ()

    def read(self, window: Window | None = None) -> np.ndarray:
        return self._function(self.source.read(window))

    def pick_level(self, size: Size) -> Raster:
        level = copy(self)
        level.source = self.source.pick_level(size)
        level.size = level.source.size
        return level


class MaskedRaster(RasterView):
    """Sets pixels to nodata where a mask of the same size is 0.

    An integer image without a nodata value is given one. A valid pixel that happens to have that value has its last
    band changed by 1.
    """

    def __init__(self, source: Raster, mask: Raster) -> None:
        super().__init__(source)
        self._mask = mask
        if not source.may_have_nodata:
            self.nodata = 0 if self.dtype == np.uint8 else np.iinfo(self.dtype).max

    def read(self, window: Window | None = None) -> np.ndarray:
        pixels = self.source.read(window).copy()
        if not self.source.may_have_nodata:
            pixels[:, :, -1][~self.valid(pixels)] = self.nodata - 1 if self.nodata else 1
        pixels[~self._mask.read(window).any(axis=2)] = np.nan if self.nodata is None else self.nodata
        return pixels


class ResizedRaster(RasterView):
    """Resizes its source by nearest neighbour."""

    def __init__(self, source: Raster, size: Size) -> None:
        super().__init__(source)
        self.size = size

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        if not window.area:
            return np.empty((*window.size, self.channels), self.dtype)
        rows, columns = map(nearest_indices, self.source.size, self.size, window.slices)
        needed = Window.between(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
        return self.source.read(needed)[rows - needed.top][:, columns - needed.left]


class _OrientedRaster(RasterView):
    """Applies an EXIF orientation: first the transposition, and then the flips."""

    def __init__(self, source: Raster, orientation: int) -> None:
        super().__init__(source)
        self._transpose = orientation >= 5
        self._flip_rows, self._flip_columns = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
        if self._transpose:
            self.size = source.size[1], source.size[0]
            if source.spacing is not None:
                self.spacing = source.spacing._replace(x=source.spacing.y, y=source.spacing.x)

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        top = self.size[0] - window.bottom if self._flip_rows else window.top
        left = self.size[1] - window.right if self._flip_columns else window.left
        if self._transpose:
            pixels = self.source.read(Window(left, top, window.width, window.height)).transpose(1, 0, 2)
        else:
            pixels = self.source.read(Window(top, left, *window.size))
        return np.ascontiguousarray(pixels[:: -1 if self._flip_rows else 1, :: -1 if self._flip_columns else 1])


def apply_orientation(raster: Raster, orientation: int) -> Raster:
    """Rotate and flip a raster according to its EXIF orientation."""
    return _OrientedRaster(raster, orientation) if 2 <= orientation <= 8 else raster


def load_if_small(raster: Raster) -> Raster:
    """Read a small raster into memory once. A large raster is returned unchanged."""
    if raster.nbytes > min(WHOLE_BYTES, whole_image_bytes()) or isinstance(raster, ArrayRaster):
        return raster
    pixels = np.empty((*raster.size, raster.channels), raster.dtype)
    for window in split_into_blocks(Window.of(raster.size), 1024):
        pixels[window.slices] = raster.read(window)
    loaded = ArrayRaster(pixels, raster.georeference, raster.nodata, raster.has_alpha)
    loaded.spacing, loaded.band_names, loaded.value_scale = raster.spacing, raster.band_names, raster.value_scale
    return loaded


def conform(raster: Raster, spec: InputSpec, name: str | Path) -> Raster:
    """Convert a raster to the band count and units of `spec`. `name` is the image's name in messages.

    If the conversion would lose which pixels are nodata, the result is float32 with NaN there.
    """
    stored_dtype, model_dtype = raster.dtype, np.dtype(spec.dtype)
    raster = convert_bands(raster, spec.channels, name)
    if stored_dtype == model_dtype or stored_dtype.kind == model_dtype.kind == "f":
        return raster
    factor = _find_scale_factor(raster, stored_dtype, spec, name)
    if factor == 1 and raster.dtype == np.float32:
        return raster
    dtype = model_dtype if model_dtype == np.uint8 and not raster.may_have_nodata else np.dtype(np.float32)

    def rescale(pixels: np.ndarray) -> np.ndarray:
        values = _fill_nan(pixels, raster.valid(pixels)) if raster.may_have_nodata else pixels.astype(np.float32)
        return _cast(values * np.float32(factor), dtype)

    return MappedRaster(raster, rescale)


def convert_bands(raster: Raster, bands: int, name: str | Path) -> Raster:
    """Convert between grey and RGB, dropping any alpha band. Any other band mismatch raises InputError."""
    if raster.channels == bands:
        return raster
    colour_bands = raster.channels - raster.has_alpha
    if colour_bands not in (1, 3) or bands not in (1, 3):
        noun = "band" if raster.channels == 1 else "bands"
        remedy = "Save it with the bands of the training images, in order. Only grey, RGB and alpha are converted."
        raise InputError(f"the image has {raster.channels} {noun}, where {bands} are expected", remedy, name)
    if raster.channels == 1:
        return MappedRaster(raster, lambda pixels: pixels.repeat(3, axis=2), raster.nodata)
    # In a georeferenced image, a transparent pixel is nodata.
    alpha_is_nodata = raster.has_alpha and raster.georeference is not None

    def convert(pixels: np.ndarray) -> np.ndarray:
        colour = pixels[:, :, :colour_bands]
        if alpha_is_nodata:
            colour = _fill_nan(colour, raster.valid(colour) & (pixels[:, :, -1] != 0))
        elif raster.may_have_nodata:
            colour = _fill_nan(colour, raster.valid(colour))
        if colour_bands > bands:
            return _cast((colour @ _LUMA)[:, :, None], colour.dtype)
        return colour.repeat(bands // colour_bands, axis=2)

    return MappedRaster(raster, convert)


def _fill_nan(pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
    return np.where(valid[:, :, None], pixels, np.float32("nan")).astype(np.float32)


def _cast(pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "f":
        pixels = np.rint(pixels).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return pixels.astype(dtype, copy=False)


def _find_scale_factor(raster: Raster, stored_dtype: np.dtype, spec: InputSpec, name: str | Path) -> float:
    """Return the factor from the image's units to the model's.

    The dtype does not determine the units: uint16 may contain 12-bit values, and floats may range up to 1 or 255.
    """
    sample = sample_pixels(raster)
    values = sample[raster.valid(sample)].astype(np.float64)
    if not values.size:
        return 1
    mean, std = float(np.mean(spec.mean)), float(np.mean(spec.std))
    image_white, model_white = _guess_image_white(values, stored_dtype), _guess_model_white(spec.dtype, mean, std)
    if image_white and model_white:
        return model_white / image_white
    image_std = values.std(axis=0).mean()
    has_similar_mean = abs(values.mean() - mean) <= 4 * std
    has_similar_std = image_std == 0 or 1 / 10 <= image_std / std <= 10
    if has_similar_mean and has_similar_std and "uint8" not in (spec.dtype, stored_dtype.name):
        return 1
    cause = (
        f"the image is {stored_dtype} with values from {values.min():g} to {values.max():g}, but the model expects "
        f"{spec.dtype} with values around {mean:.4g}, and the scale factor between them cannot be inferred"
    )
    raise InputError(cause, f"Save it as {spec.dtype} in the units of the model's `input`.", name)


def _guess_image_white(values: np.ndarray, dtype: np.dtype) -> int | None:
    """Return the value of white (1, 255 or 65535) in an image, or None if its values fit no standard range."""
    low, high = values.min(), values.max()
    if dtype.kind == "f" and low >= -0.1 and high <= 1.1:
        return 1
    if low >= 0 and high <= 255:
        return 255
    scaled_from_8_bits = not (values % 257).any() or not (values % 256).any()
    uses_16_bits = high >= 1 << 14 and high - low >= 1 << 13
    return 65535 if dtype == np.uint16 and (scaled_from_8_bits or uses_16_bits) else None


def _guess_model_white(dtype: str, mean: float, std: float) -> int | None:
    """Return the value of white in the training images, or None if their statistics fit no standard range."""
    if dtype == "uint8":
        return 255
    candidates = (1, 255) if np.dtype(dtype).kind == "f" else (255, 65535)
    for white in candidates:
        if white / 8 <= mean <= white and white / 32 <= std <= white / 2:
            return white
    return None
