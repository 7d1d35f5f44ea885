"""Converting an image to a model's bands and units, and saying what was done."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.findings import some
from anysize.io.bands import RGB, drop_generic_names, make_band_key, match_bands
from anysize.io.intensity import (
    Levels,
    find_fills,
    find_unit_factor,
    has_model_type,
    is_far_from_training,
    mark_fills,
    sample_values,
)
from anysize.io.views import MappedRaster
from anysize.structures import InputSpec
from anysize.structures.pixel_size import NO_RESCALING, PixelSize, find_rescaling
from anysize.structures.raster import Raster, sample_pixels

IMAGES = "<images>"
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Remark(NamedTuple):
    """What users are told about a conversion."""

    level: Literal["note", "warning"]
    message: str
    """It is the same for all images of one kind, and has `IMAGES` in place of their names."""
    detail: str = ""
    """A further sentence about this one image."""


class FileOptions(NamedTuple):
    """The `--bands` and the `--pixel-size` of a command."""

    bands: Sequence[str] | None = None
    pixel_size: str | None = None


@dataclass(frozen=True)
class Conversion:
    """How one image, or every plane of one stack, is converted. It holds no pixels, and never changes the size."""

    channels: int
    bands: Sequence[int]
    """The indices of the image's bands that are used."""
    apply_scale: bool = False
    fills: tuple[float, ...] = ()
    factor: float = 1.0
    dtype: np.dtype | None = None
    """The type of the result after `factor`, or None if the values are kept."""
    pixel_size: PixelSize | None = None
    """The image's pixel size, if it is known and credible."""
    is_pixel_size_given: bool = False
    remarks: tuple[Remark, ...] = ()

    def apply(self, image: Raster) -> Raster:
        """Return the converted view. If it would lose which pixels are nodata, it is float32 with NaN there."""
        result = mask_fills(select_bands(image, self.bands), self.fills)
        if self.apply_scale:
            result = apply_value_scale(result)
        result = _convert_colours(result, self.channels)
        if self.dtype is not None:
            result = _multiply(result, self.factor, self.dtype)
        if self.pixel_size is not None and self.is_pixel_size_given:
            result = _map_bands(result, lambda pixels: pixels, result.nodata)
            result.spacing = self.pixel_size.replace_in(image.spacing)
        if result is not image:
            result.original = image
        return result


def conform(image: Raster, spec: InputSpec, name: str | Path) -> Raster:
    """Convert an image to the bands and units of `spec`. `name` is the image's name in messages."""
    return plan_conversion([image], spec, name).apply(image)


def plan_conversion(
    planes: Sequence[Raster],
    spec: InputSpec,
    name: str | Path,
    options: FileOptions = FileOptions(),  # noqa: B008
    *,
    fills: tuple[float, ...] | None = None,
    choose_units: bool = True,
    check_8_bits: bool = False,
) -> Conversion:
    """Decide how to convert an image, or a stack of which `planes` are a few. Raise InputError if it cannot be done.

    `fills` replaces the search for fill values. Without `choose_units`, no factor is sought for the values.
    An 8-bit image for an 8-bit model is only read, to compare its values with the training range, with `check_8_bits`.
    """
    first = planes[0]
    # This is the commonest case, and `check` meets it several times for each of many thousands of images.
    has_metadata = first.band_names or first.spacing or first.value_scale or spec.band_names or spec.pixel_size
    is_plain = first.dtype.char == "B" and spec.dtype == "uint8" and first.channels == spec.channels
    if is_plain and not (has_metadata or spec.selection or any(options) or check_8_bits):
        return Conversion(spec.channels, range(spec.channels))
    bands = match_bands(first, spec, options.bands, name)
    if fills is None:
        fills = find_fills([select_bands(plane, bands) for plane in planes]) if spec.find_nodata else ()
    pixel_size, remarks = _choose_pixel_size(first, spec, options.pixel_size)
    remarks += _describe_bands(first, bands, spec, is_requested=bool(options.bands))
    conversion = Conversion(
        spec.channels,
        bands,
        spec.apply_scale,
        fills,
        pixel_size=pixel_size,
        is_pixel_size_given=options.pixel_size is not None,
    )
    dtype = get_value_dtype(first) if spec.apply_scale else first.dtype
    if choose_units and spec.normalisation == "fixed" and (check_8_bits or not dtype == spec.dtype == "uint8"):
        conversion = _choose_units(conversion, planes, dtype, spec, name)
    return replace(conversion, remarks=(*remarks, *conversion.remarks))


def parse_pixel_size(text: str) -> PixelSize:
    try:
        return PixelSize.parse(text)
    except ValueError as error:
        raise InputError(f"--pixel-size {text} cannot be used: {error}", "Correct it.") from None


def find_pixel_size(image: Raster, given: str | None = None) -> PixelSize | None:
    """Return the `given` pixel size, or else the one that the image declares, unless that is a placeholder."""
    if given is not None:
        return parse_pixel_size(given)
    declared = PixelSize.of(image)
    return None if declared and declared.is_placeholder and image.georeference is None else declared


def _choose_pixel_size(image: Raster, spec: InputSpec, given: str | None) -> tuple[PixelSize | None, list[Remark]]:
    size = find_pixel_size(image, given)
    if spec.pixel_size is None:
        return size, []
    assumed = f"so the model's {spec.pixel_size} is assumed. If that is wrong, give the true one with --pixel-size."
    if size is None and image.spacing is None:
        return None, [Remark("note", f"No pixel size is declared for {IMAGES}, {assumed}")]
    if size is None:
        declared = f"{image.spacing.x.value:g} {image.spacing.x.unit}" if image.spacing else ""
        return None, [Remark("note", f"The pixel size of {IMAGES}, {declared}, is not a true calibration, {assumed}")]
    if not size.is_comparable(PixelSize.parse(spec.pixel_size)):
        message = (
            f"The pixel size of {IMAGES} is too far from the model's {spec.pixel_size} to rescale to, and is ignored. "
            "Either it is wrong, and --pixel-size corrects it, or the model is for another kind of image."
        )
        return size, [Remark("warning", message, f"The file declares {size}.")]
    if find_rescaling(size, spec.pixel_size) == NO_RESCALING:
        return size, []
    message = f"The network sees {IMAGES} rescaled to the model's pixel size, {spec.pixel_size}."
    return size, [Remark("note", message, f"Its pixel size is {size}, which the outputs keep.")]


def _describe_bands(image: Raster, bands: Sequence[int], spec: InputSpec, *, is_requested: bool) -> list[Remark]:
    if len(spec.band_names) < 2:
        return []
    wanted = tuple(map(make_band_key, spec.band_names))
    order = some((name or "unnamed" for name in spec.band_names), 16)
    if not (names := drop_generic_names(image.band_names)):
        if is_requested or wanted == RGB:
            return []
        return [Remark("note", f"The bands of {IMAGES} have no names, and are taken to be {order}.")]
    found = tuple(make_band_key(names[index]) for index in bands)
    if any(key and key in wanted and key != other for key, other in zip(found, wanted, strict=False)):
        message = f"--bands gives the bands of {IMAGES} in another order than the model's, which is {order}."
        return [Remark("warning", f"{message} Names in place of the numbers are matched in any order.")]
    return []


def select_bands(image: Raster, indices: Sequence[int]) -> Raster:
    """Return the bands with these indices. Where a georeferenced image's alpha band is 0, they have no data."""
    indices = list(indices)
    if indices == list(range(image.channels)):
        return image
    if image.has_alpha and image.georeference is not None and image.channels - 1 not in indices:
        result = MappedRaster(
            image, lambda pixels: _fill_nan(pixels[:, :, indices], image.valid(pixels) & (pixels[:, :, -1] != 0))
        )
    else:
        result = MappedRaster(image, lambda pixels: pixels.take(indices, axis=2), image.nodata)
    result.band_names = tuple(image.band_names[index] for index in indices) if image.band_names else ()
    result.value_scale = tuple(image.value_scale[index] for index in indices) if image.value_scale else ()
    return result


def mask_fills(image: Raster, fills: Sequence[float]) -> Raster:
    """Make nodata of the pixels that have one of `fills` in any band."""
    if not fills:
        return image
    nodata = fills[0] if image.nodata is None and image.dtype.kind != "f" else image.nodata

    def mask(pixels: np.ndarray) -> np.ndarray:
        if (is_fill := mark_fills(pixels, fills)).any():
            pixels = pixels.copy()
            pixels[is_fill] = np.nan if image.dtype.kind == "f" else nodata
        return pixels

    return _map_bands(image, mask, nodata)


def get_value_dtype(image: Raster) -> np.dtype:
    """Return the type that the image has after `apply_value_scale`."""
    keeps_type = not image.value_scale or (
        image.dtype.kind == "u"
        and all(scale == -1 and offset == round(offset) > 0 for scale, offset in image.value_scale)
    )
    return image.dtype if keeps_type else np.dtype(np.float32)


def apply_value_scale(image: Raster) -> Raster:
    """Turn stored values into those that they stand for. Whole numbers that are only inverted keep their type."""
    if not image.value_scale:
        return image
    scale, offset = np.array(image.value_scale, np.float32).T
    dtype = np.dtype(np.float32) if image.may_have_nodata else get_value_dtype(image)
    result = _map_bands(image, lambda pixels: _cast(_to_float(image, pixels) * scale + offset, dtype))
    result.value_scale = ()
    return result


def _map_bands(image: Raster, function: Callable[[np.ndarray], np.ndarray], nodata: float | None = None) -> Raster:
    result = MappedRaster(image, function, nodata)
    result.has_alpha = image.has_alpha
    return result


def _convert_colours(raster: Raster, bands: int) -> Raster:
    """Convert between grey and RGB, dropping any alpha band."""
    if raster.channels == bands:
        return raster
    colour_bands = raster.channels - raster.has_alpha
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


def _multiply(image: Raster, factor: float, dtype: np.dtype) -> Raster:
    if factor == 1 and image.dtype == np.float32:
        return image
    return MappedRaster(image, lambda pixels: _cast(_to_float(image, pixels) * np.float32(factor), dtype))


def _to_float(image: Raster, pixels: np.ndarray) -> np.ndarray:
    return _fill_nan(pixels, image.valid(pixels)) if image.may_have_nodata else pixels.astype(np.float32)


def _fill_nan(pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
    return np.where(valid[:, :, None], pixels, np.float32("nan")).astype(np.float32)


def _cast(pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "f":
        pixels = np.rint(pixels).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return pixels.astype(dtype, copy=False)


def _choose_units(
    conversion: Conversion, planes: Sequence[Raster], dtype: np.dtype, spec: InputSpec, name: str | Path
) -> Conversion:
    """Add the factor from the image's units to the model's. `dtype` is that of the image's values.

    The dtype does not determine the units: uint16 may contain 12-bit values, and floats may range up to 1 or 255.
    """
    planes = [conversion.apply(plane) for plane in planes]
    is_same_type = has_model_type(dtype, spec)
    if spec.levels:
        values = sample_values(planes)
    elif is_same_type and spec.dtype == "uint8":
        return conversion
    else:
        samples = np.concatenate([sample_pixels(plane) for plane in planes])
        values = samples[planes[0].valid(samples)]
    factor: float | None = 1.0
    remarks = []
    if len(values):
        levels = Levels.measure(values, [True] * spec.channels)
        factor = _find_factor(values, levels, dtype, spec, is_same_type=is_same_type)
        found = f"values from {values.min():g} to {values.max():g}"
        if factor is None:
            cause = (
                f"the image is {dtype} with {found}, but the model expects {spec.dtype} with "
                f"{_describe_range(spec)}, and the scale factor between them cannot be inferred"
            )
            raise InputError(cause, f"Save it as {spec.dtype} in the units of the model's `input`.", name)
        if factor != 1 and spec.levels:
            operation = f"multiplied by {factor:.4g}" if factor > 1 else f"divided by {1 / factor:.4g}"
            remarks.append(Remark("note", f"The values of {IMAGES} are {operation}, to match the training images."))
        if (spec.levels or spec.dtype != "uint8") and is_far_from_training(Levels(*np.multiply(levels, factor)), spec):
            message = (
                f"The values of {IMAGES} are far from those of the training images, which have "
                f"{_describe_range(spec)}. The results are probably wrong. Check the units and the bands."
            )
            remarks.append(Remark("warning", message, f"This image has {found}."))
    if factor == 1 and is_same_type:
        return replace(conversion, remarks=tuple(remarks))
    keeps_bytes = spec.dtype == "uint8" and not planes[0].may_have_nodata
    result_dtype = np.dtype(np.uint8 if keeps_bytes else np.float32)
    return replace(conversion, factor=factor or 1, dtype=result_dtype, remarks=tuple(remarks))


def _describe_range(spec: InputSpec) -> str:
    if not spec.levels:
        return f"values around {np.mean(spec.mean):.4g}"
    lowest, highest = min(band.lowest for band in spec.levels), max(band.highest for band in spec.levels)
    return f"values from about {lowest:.5g} to {highest:.5g}"


def _find_factor(
    values: np.ndarray, levels: Levels, dtype: np.dtype, spec: InputSpec, *, is_same_type: bool
) -> float | None:
    """Return the factor for (N, C) values, or None if they are of another type and no factor fits."""
    if is_same_type:
        return (find_unit_factor(levels, dtype, spec) if spec.levels else None) or 1.0
    values = values.astype(np.float64)
    mean, std = float(np.mean(spec.mean)), float(np.mean(spec.std))
    image_white, model_white = _guess_image_white(values, dtype), _guess_model_white(spec.dtype, mean, std)
    by_white = model_white / image_white if image_white and model_white else None
    # For an 8-bit model, a known white also holds for an image that is darker than any training image.
    if spec.levels and not (by_white and spec.dtype == "uint8") and (factor := find_unit_factor(levels, dtype, spec)):
        return factor
    if by_white:
        return by_white
    image_std = values.std(axis=0).mean()
    has_similar_mean = abs(values.mean() - mean) <= 4 * std
    has_similar_std = image_std == 0 or 1 / 10 <= image_std / std <= 10
    return 1.0 if has_similar_mean and has_similar_std and "uint8" not in (spec.dtype, dtype.name) else None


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
