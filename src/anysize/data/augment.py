"""The `augment` section of a plan, and the random changes of a crop's shape and colours that it describes."""

import math
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar

import cv2
import numpy as np
from numpy.random import Generator
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_serializer

from anysize.data.warp import apply_to_bands
from anysize.geometry import Resize, Transform, Window
from anysize.io.filters import apply_filters
from anysize.settings import Settings, Share, SizeSetting
from anysize.structures import InputSpec
from anysize.structures.raster import ArrayRaster
from anysize.structures.schema import ImageFilter

_PROJECT_ON_GREY = np.full((3, 3), 1 / 3)
_CROSS_WITH_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)

_N = TypeVar("_N")
_Range = Annotated[tuple[_N, _N], AfterValidator(lambda ends: tuple(sorted(ends)))]
_Shear = _Range[Annotated[float, Field(ge=-80, le=80)]]
_Shift = _Range[Annotated[float, Field(ge=-1, le=1)]]


class CutoutSettings(Settings):
    """Rectangles that are painted over, at random places of the crop."""

    count: _Range[Annotated[int, Field(ge=0, le=1000)]] = (1, 1)
    """The range of their number."""
    sizes: Annotated[tuple[tuple[PositiveFloat, PositiveFloat], ...], Field(min_length=1)] = ((16, 16),)
    """The heights and widths to choose from, in pixels."""
    relative: bool = False
    """The sizes are shares of the crop's sides instead."""
    fill: Annotated[tuple[float, ...], Field(min_length=1)] = (0.0,)
    """Their value, or one for each band."""
    unlabelled: bool = False
    """Also remove the labels under them."""


class ChangeSettings(Settings):
    """Changes to some of the crops. Each number is drawn uniformly from its range.

    Those of geometry are made together, and so are those of the values.
    """

    probability: Share = 0.5
    """The share of the crops that are changed."""
    rotate: _Range[float] | None = None
    """An angle, anticlockwise in degrees."""
    zoom: _Range[Annotated[float, Field(ge=0.05, le=20)]] | None = None
    """A factor on the size."""
    shear_x: _Shear | None = None
    """The angle in degrees by which vertical lines lean. With a positive one, lower rows move right."""
    shear_y: _Shear | None = None
    """The same for horizontal lines."""
    shift_x: _Shift | None = None
    """A move to the right, as a share of the crop's width."""
    shift_y: _Shift | None = None
    """A move down, as a share of the crop's height."""
    gain: _Range[NonNegativeFloat] | None = None
    """A factor on the values."""
    brightness: _Range[float] | None = None
    """A shift of the values, in standard deviations of the data."""
    contrast: _Range[NonNegativeFloat] | None = None
    """A factor on the distance from the data's mean."""
    saturation: _Range[NonNegativeFloat] | None = None
    """A factor on the saturation of three bands."""
    hue: _Range[float] | None = None
    """A rotation of the hue of three bands, in degrees."""
    gamma: _Range[PositiveFloat] | None = None
    """An exponent for 8-bit values. Above 1 it darkens."""
    clahe: _Range[PositiveFloat] | None = None
    """The clip limit of CLAHE, for 8-bit values."""
    clahe_grid: SizeSetting | None = None
    """Its rows and columns of tiles on the crop, by default 8 of each."""
    blur: _Range[Annotated[float, Field(gt=0, le=100)]] | None = None
    """The sigma of a Gaussian blur, in pixels."""
    box_blur: _Range[Annotated[int, Field(ge=1, le=201)]] | None = None
    """The side of a box blur, in pixels. An even one is rounded up."""
    noise: _Range[NonNegativeFloat] | None = None
    """The strength of Gaussian noise, in standard deviations of the data."""
    cutout: CutoutSettings | None = None
    """Rectangles to paint over."""

    @model_serializer(mode="wrap")
    def _omit_unused(self, serialise: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in serialise(self).items() if value is not None}


class AugmentSettings(Settings):
    """The `augment` section of a plan."""

    crop: SizeSetting = (256, 256)
    """What the network sees in training, in working pixels. Smaller images are padded, and padding is ignored."""
    resize: Resize | None = None
    """Replaces `data.resize` in training."""
    scale_range: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0)
    """The range of a uniformly drawn factor on the working size."""
    short_sides: tuple[Annotated[int, Field(gt=0)], ...] = ()
    """If given, one of these is drawn to replace the `short_side` of the resize rule."""
    flip: Share = 0.5
    """The probability of a left-right flip."""
    vertical_flip: Share = 0.0
    """The probability of a top-bottom flip."""
    transpose: Share = 0.0
    """The probability of exchanging x and y. With all three at 0.5, all flips and quarter turns are equally likely."""
    rotate: Share = 0.0
    """The probability of a rotation."""
    degrees: tuple[float, float] = (-15.0, 15.0)
    """The range of its angle."""
    class_centred: Share = 0.0
    """The share of crops that are placed on a pixel of a uniformly drawn class, so that rare classes are seen."""
    region_centred: Share = 0.0
    """The share of crops that are placed on each connected region of each class in turn, however small it is."""
    hard_negatives: Share = 0.0
    """The share of crops that are placed where the model has recently taken background for a class."""
    edge_margin: Share = 0.125
    """A random crop may fall this share of its side outside the image, and is then moved in. At 1, edges and corners
    are seen as often as the middle."""
    pad_multiple: Annotated[int, Field(ge=1, le=1024)] = 1
    """Before it is cropped, an image is padded to a multiple of this, right and below, as it is in prediction."""
    max_class_share: Share = 1.0
    """A crop is drawn again, up to ten times, while one class fills more of it than this."""
    brightness: NonNegativeFloat = 0.0
    """The largest shift in brightness, in standard deviations of the data. Each jitter applies to half the crops."""
    contrast: tuple[NonNegativeFloat, NonNegativeFloat] = (1.0, 1.0)
    """The range of a factor on the contrast."""
    saturation: tuple[NonNegativeFloat, NonNegativeFloat] = (1.0, 1.0)
    """The range of a factor on the saturation of three bands."""
    hue: Annotated[float, Field(ge=0, le=180)] = 0.0
    """The largest rotation of the hue of three bands, in degrees."""
    extra: tuple[ChangeSettings, ...] = ()
    """Further changes, in order, such as `[{probability: 0.3, shear_x: [-20, 20]}, {blur: [0.5, 2]}]`."""
    filters: tuple[ImageFilter, ...] | None = None
    """Replaces `input.filters` in training."""

    @property
    def needs_bytes(self) -> bool:
        """Whether it has gamma or CLAHE, which need 8-bit images."""
        return bool(self.filters) or any(change.gamma or change.clahe for change in self.extra)


def _draw(bounds: tuple[float, float] | None, rng: Generator, default: float = 0.0) -> float:
    return default if bounds is None else rng.uniform(*bounds)


def _draw_changes(settings: AugmentSettings, rng: Generator) -> Iterator[ChangeSettings]:
    return (change for change in settings.extra if rng.random() < change.probability)


def move(transform: Transform, visible: Window, settings: AugmentSettings, rng: Generator) -> Transform:
    """Make the extra changes of geometry to a canvas, of which the crop will show the window `visible`."""
    for change in _draw_changes(settings, rng):
        if any((change.rotate, change.zoom, change.shear_x, change.shear_y, change.shift_x, change.shift_y)):
            transform = _move_once(transform, visible, change, rng)
    return transform


def _move_once(transform: Transform, visible: Window, change: ChangeSettings, rng: Generator) -> Transform:
    """Shear, zoom and rotate about the centre of `visible`, and then shift."""
    slope_x, slope_y = (math.tan(math.radians(_draw(angle, rng))) for angle in (change.shear_x, change.shear_y))
    angle = math.radians(_draw(change.rotate, rng))
    rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    linear = _draw(change.zoom, rng, 1.0) * rotation @ [[1, 0], [slope_y, 1]] @ [[1, slope_x], [0, 1]]
    centre = np.array([visible.left + visible.width / 2, visible.top + visible.height / 2])
    shift = _draw(change.shift_x, rng) * visible.width, _draw(change.shift_y, rng) * visible.height
    return transform.warp(linear, centre - linear @ centre + shift)


def jitter(pixels: np.ndarray, spec: InputSpec, settings: AugmentSettings, rng: Generator) -> np.ndarray:
    """Randomly change the brightness, contrast, saturation and hue of (H, W, C) float32 pixels in the image's units."""
    shift = rng.uniform(-settings.brightness, settings.brightness) if rng.random() < 0.5 else 0.0
    contrast = rng.uniform(*settings.contrast) if rng.random() < 0.5 else 1.0
    saturation = rng.uniform(*settings.saturation) if rng.random() < 0.5 else 1.0
    hue = rng.uniform(-settings.hue, settings.hue) if rng.random() < 0.5 else 0.0
    return _clip(_change_colours(pixels, spec, shift, contrast, saturation, hue), spec)


def _change_colours(
    pixels: np.ndarray, spec: InputSpec, shift: float, contrast: float, saturation: float, degrees: float
) -> np.ndarray:
    """Change (H, W, C) pixels, which may have the bands of several slices in turn."""
    shape, hue = pixels.shape, math.radians(degrees)
    pixels = pixels.reshape(len(pixels), -1, spec.channels)
    if spec.channels == 3 and (saturation, hue) != (1, 0):
        # Hue rotates a colour about the grey axis, and saturation scales its distance from that axis.
        rotation = math.cos(hue) * (np.eye(3) - _PROJECT_ON_GREY) + math.sin(hue) * _CROSS_WITH_GREY
        pixels = pixels @ (_PROJECT_ON_GREY + saturation * rotation).T.astype(np.float32)
    if (shift, contrast) != (0, 1):
        # Contrast is scaled about the dataset's mean, since 16-bit data may lie in a narrow range far from zero.
        offset = (1 - contrast) * np.array(spec.mean) + shift * np.array(spec.std)
        pixels = pixels * np.float32(contrast) + offset.astype(np.float32)
    return pixels.reshape(shape)


def _clip(pixels: np.ndarray, spec: InputSpec) -> np.ndarray:
    return np.clip(pixels, 0, 255) if spec.dtype == "uint8" and spec.normalisation == "fixed" else pixels


def change_pixels(
    pixels: np.ndarray, valid: np.ndarray, spec: InputSpec, settings: AugmentSettings, rng: Generator
) -> np.ndarray:
    """Make the extra changes to (H, W, C) float32 pixels in place, and return an (H, W) mask of what stays labelled.

    They apply to the box around the `valid` (H, W) pixels, so that padding counts in no histogram and no blur.
    """
    if not settings.extra or not valid.any():
        return valid
    left, top, width, height = cv2.boundingRect(valid.astype(np.uint8))
    box, labelled = Window(top, left, height, width).slices, valid.copy()
    for change in _draw_changes(settings, rng):
        pixels[box] = _clip(_change_values(pixels[box], spec, change, rng), spec)
        if change.cutout:
            _cut_out(pixels[box], labelled[box], change.cutout, rng)
    return labelled


def _change_values(pixels: np.ndarray, spec: InputSpec, change: ChangeSettings, rng: Generator) -> np.ndarray:
    if change.gain:
        pixels = pixels * np.float32(rng.uniform(*change.gain))
    factors = _draw(change.contrast, rng, 1.0), _draw(change.saturation, rng, 1.0)
    pixels = _change_colours(pixels, spec, _draw(change.brightness, rng), *factors, _draw(change.hue, rng))
    if change.gamma:
        pixels = 255 * (pixels.clip(0, 255) / 255) ** np.float32(rng.uniform(*change.gamma))
    if change.clahe:
        clahe = ImageFilter(clahe=rng.uniform(*change.clahe), grid=change.clahe_grid or (8, 8))
        image = ArrayRaster(pixels.clip(0, 255).round().astype(np.uint8))
        pixels = apply_filters(image, [clahe]).read().astype(np.float32)
    if change.blur:
        sigma = rng.uniform(*change.blur)
        pixels = apply_to_bands(lambda bands: cv2.GaussianBlur(bands, (0, 0), sigma), pixels)
    if change.box_blur:
        side = 2 * int(rng.integers(change.box_blur[0] // 2, change.box_blur[1] // 2 + 1)) + 1
        pixels = apply_to_bands(lambda bands: cv2.blur(bands, (side, side)), pixels)
    if change.noise:
        strength = rng.uniform(*change.noise) * np.resize(spec.std, pixels.shape[2])
        pixels = pixels + rng.standard_normal(pixels.shape, np.float32) * strength.astype(np.float32)
    return pixels


def _cut_out(pixels: np.ndarray, labelled: np.ndarray, cutout: CutoutSettings, rng: Generator) -> None:
    for _ in range(rng.integers(cutout.count[0], cutout.count[1] + 1)):
        size = np.multiply(cutout.sizes[rng.integers(len(cutout.sizes))], labelled.shape if cutout.relative else 1)
        hole = Window(*rng.integers(labelled.shape).tolist(), *map(int, size)).slices
        pixels[hole] = np.resize(cutout.fill, pixels.shape[2])
        if cutout.unlabelled:
            labelled[hole] = False
