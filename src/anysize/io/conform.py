"""Giving an image the bands and units that a model was trained on."""

from pathlib import Path

import numpy as np

from anysize.errors import InputError
from anysize.io.views import Mapped
from anysize.structures import InputSpec
from anysize.structures.raster import Raster, glimpse

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def conform(raster: Raster, spec: InputSpec, name: str | Path) -> Raster:
    """A view with the spec's band count and units, or the raster itself if it has them.

    Where a conversion would lose which pixels are nodata, the view is float32 with NaN there.
    """
    own, wanted = raster.dtype, np.dtype(spec.dtype)
    raster = with_bands(raster, spec.channels, name)
    if own == wanted or own.kind == wanted.kind == "f":
        return raster
    factor = _depth_factor(raster, own, spec, name)
    if factor == 1 and raster.dtype == np.float32:
        return raster
    dtype = wanted if wanted == np.uint8 and not raster.may_have_gaps else np.dtype(np.float32)

    def rescale(pixels: np.ndarray) -> np.ndarray:
        valid = raster.valid(pixels) if raster.may_have_gaps else None
        return _cast(_with_gaps(pixels, valid) * np.float32(factor), dtype)

    return Mapped(raster, rescale)


def with_bands(raster: Raster, bands: int, name: str | Path) -> Raster:
    """Grey from RGB or RGB from grey, with alpha dropped."""
    if raster.channels == bands:
        return raster
    own = raster.channels - raster.has_alpha
    if own not in (1, 3) or bands not in (1, 3):
        cause = f"the image has {raster.channels} band{'s' * (raster.channels > 1)}, where {bands} are expected"
        remedy = "Only grey, RGB and alpha are converted: save it with the bands of the training images, in order."
        raise InputError(cause, remedy, name)
    if raster.channels == 1:
        return Mapped(raster, lambda pixels: pixels.repeat(3, axis=2), raster.nodata)
    # On a map, transparent means that nothing was recorded.
    cut_out = raster.has_alpha and raster.georeference is not None

    def convert(pixels: np.ndarray) -> np.ndarray:
        colour, dtype = pixels[:, :, :own], pixels.dtype
        if raster.may_have_gaps or cut_out:
            valid = raster.valid(colour) & (pixels[:, :, -1] != 0 if cut_out else True)
            colour, dtype = _with_gaps(colour, valid), np.dtype(np.float32)
        if own > bands:
            return _cast((colour @ _LUMA)[:, :, None], dtype)
        return colour.repeat(bands // own, axis=2)

    return Mapped(raster, convert)


def _with_gaps(pixels: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    return (pixels if valid is None else np.where(valid[:, :, None], pixels, np.float32("nan"))).astype(np.float32)


def _cast(pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "f":
        pixels = np.rint(pixels).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return pixels.astype(dtype, copy=False)


def _depth_factor(raster: Raster, own: np.dtype, spec: InputSpec, name: str | Path) -> float:
    """What to multiply by. A type does not tell its units: 16 bits may hold 12, and floats run to 1 or to 255."""
    sample = glimpse(raster)
    values = sample[raster.valid(sample)].astype(np.float64)
    if not values.size:
        return 1
    mean, deviation = float(np.mean(spec.mean)), float(np.mean(spec.std))
    white, wanted_white = _white_of_image(values, own), _white_of_model(spec)
    if white and wanted_white:
        return wanted_white / white
    spread = values.std(axis=0).mean()
    alike = abs(values.mean() - mean) <= 4 * deviation and (spread == 0 or 1 / 10 <= spread / deviation <= 10)
    if alike and "uint8" not in (spec.dtype, own.name):
        return 1
    cause = (
        f"the image is {own} with values from {values.min():g} to {values.max():g}, but the model takes "
        f"{spec.dtype} with values around {mean:.4g}, and no conversion between the two is certain"
    )
    raise InputError(cause, f"Save it as {spec.dtype} in the units of the model's `input`.", name)


def _white_of_image(values: np.ndarray, dtype: np.dtype) -> int | None:
    """The top of the usual range that the values fill, if they fill one."""
    low, high = values.min(), values.max()
    if dtype.kind == "f" and low >= -0.1 and high <= 1.1:
        return 1
    if low >= 0 and high <= 255:
        return 255
    widened = not (values % 257).any() or not (values % 256).any()
    return 65535 if dtype == np.uint16 and (widened or (high >= 1 << 14 and high - low >= 1 << 13)) else None


def _white_of_model(spec: InputSpec) -> int | None:
    if spec.dtype == "uint8":
        return 255
    mean, deviation = float(np.mean(spec.mean)), float(np.mean(spec.std))
    whites = (1, 255) if np.dtype(spec.dtype).kind == "f" else (255, 65535)
    filled = (white for white in whites if white / 8 <= mean <= white and white / 32 <= deviation <= white / 2)
    return next(filled, None)
