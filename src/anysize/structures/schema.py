"""A model's input bands, and its classes with their values in label files."""

import colorsys
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from anysize.errors import InputError
from anysize.settings import Settings, SizeSetting
from anysize.structures.keypoints import Pair, PointCategory, PointNames, infer_flip_pairs, names_of, parse_groups
from anysize.structures.pixel_size import PixelSize

_Byte = Annotated[int, Field(ge=0, le=255)]
Colour = tuple[_Byte, _Byte, _Byte]
RawValue = int | Colour
"""A label as stored in a mask file: a number, or (r, g, b)."""

MAX_CLASSES = 4096
_MAX_DEVIATIONS = 100
MAX_CLAHE_TILES = 64


class BandLevels(Settings):
    """The values of one band in the training images. An image's low and high level are its 1st and 99th percentile."""

    low: float
    median: float
    high: float
    """These three are the levels of a typical image."""
    lowest: float
    highest: float
    """The lowest low level and the highest high level."""
    highest_low: float
    lowest_high: float
    min_contrast: NonNegativeFloat
    """When an image is normalised by itself, its levels count as at least this many deviations of its noise apart."""


class ImageFilter(Settings):
    """A change to the values of a whole 8-bit image, in each band separately."""

    gamma: PositiveFloat = 1.0
    """An exponent for the values. Above 1 it darkens."""
    clahe: PositiveFloat | None = None
    """If given, CLAHE follows with this clip limit, as in OpenCV."""
    grid: SizeSetting = (8, 8)
    """CLAHE's rows and columns of tiles, at most 64 of each."""
    after_resize: bool = False
    """Filter after `data.resize`, where that resizes the whole image as another library does."""

    @field_validator("grid")
    @classmethod
    def _check_grid(cls, grid: tuple[int, int]) -> tuple[int, int]:
        if max(grid) > MAX_CLAHE_TILES:
            raise ValueError(f"at most {MAX_CLAHE_TILES} tiles fit along a side")
        return grid


class InputSpec(Settings):
    """What the training images look like, which every input is converted to. The defaults are those of format 1."""

    dtype: str = "uint8"
    """NumPy's name for the training images' sample type."""
    mean: Annotated[tuple[float, ...], Field(min_length=1)]
    """The mean of each band, in the images' units. Colour images are in RGB order."""
    std: tuple[PositiveFloat, ...]
    """The standard deviation of each band."""
    normalisation: Literal["fixed", "image"] = "fixed"
    """With `image`, the levels of each whole image are first mapped to the typical ones of `levels`."""
    levels: tuple[BandLevels, ...] = ()
    """The typical and the extreme intensities of each band in the training images, if they were measured."""
    apply_scale: bool = False
    """Apply the scale and the offset that a file declares for its bands, and white-is-zero. New models do."""
    find_nodata: bool = False
    """Take fill values such as -9999 as nodata, even if the file does not declare them. New models do."""
    band_names: tuple[str | None, ...] = ()
    """A name or None for each band, or none if the training files had no meaningful names."""
    file_bands: PositiveInt | None = None
    """If bands were selected, how many the training files had."""
    selection: tuple[PositiveInt, ...] = ()
    """The numbers of the selected bands, from 1."""
    pixel_size: str | None = None
    """Images are rescaled to this pixel size, such as `0.65um`, before `data.resize` and `data.scale`."""
    context: Annotated[int, Field(ge=0, le=8)] = 0
    """In a z-stack, the network also sees this many slices on each side, and the stack is normalised as a whole."""
    slice_step: PositiveFloat | None = None
    """The distance between those slices in micrometres. In a stack that declares a finer one, slices are skipped."""
    filters: tuple[ImageFilter, ...] = ()
    """Applied in turn to every image, in training and in prediction, such as `[{clahe: 2}]`."""

    @field_validator("pixel_size")
    @classmethod
    def _check_pixel_size(cls, text: str | None) -> str | None:
        return None if text is None else str(PixelSize.parse(text))

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError("mean and std need one number for each band")
        if self.dtype not in np.sctypeDict or np.dtype(self.dtype).kind not in "uif":
            raise ValueError("dtype must be a number type such as uint8, uint16 or float32")
        if any(len(entries) not in (0, self.channels) for entries in (self.levels, self.band_names, self.selection)):
            raise ValueError("levels, band_names and selection need one entry for each band, or none")
        if max(self.selection, default=0) > (self.file_bands or 0):
            raise ValueError("the numbers in selection cannot exceed file_bands")
        if self.normalisation == "image" and not self.levels:
            raise ValueError("the normalisation 'image' needs levels")
        return self

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def slices(self) -> int:
        return 2 * self.context + 1

    @property
    def network_channels(self) -> int:
        """The network's input has the bands of each slice in turn, from the lowest z."""
        return self.channels * self.slices

    def normalise(self, pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Convert (H, W, C) pixels to normalised (C, H, W) float32, which is 0 where `valid` (H, W) is false."""
        planes = np.array(pixels.transpose(2, 0, 1), dtype=np.float32, order="C")
        mean, std = (np.array(values * (len(planes) // self.channels), np.float32) for values in (self.mean, self.std))
        if not valid.all():
            planes[:, ~valid] = mean[:, None]
        planes -= mean[:, None, None]
        planes /= std[:, None, None]
        if self.levels and self.dtype != "uint8":
            # One extreme pixel would otherwise dominate the statistics of a normalisation layer.
            planes.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS, out=planes)
        return planes


class ClassInfo(Settings):
    name: str
    value: RawValue
    colour: Colour | None = None
    """The colour to draw the class in, if the data gives one besides its value, as a palette does."""
    aliases: tuple[RawValue, ...] = ()
    """Other raw values that masks use for this class. Outputs use `value`."""
    categories: tuple[str, ...] = ()
    """The categories of label files that were merged into this class."""


class Schema(Settings):
    """The classes of a dataset or a model. This is the only place that stores how many there are."""

    classes: Annotated[tuple[ClassInfo, ...], Field(min_length=1, max_length=MAX_CLASSES)]
    ignore: tuple[RawValue, ...] = ()
    """The raw values of unlabelled pixels, which are left out of losses and scores."""
    encoding: Literal["values", "palette", "colours"] = "values"
    """How masks are written: as one band of numbers, palette indices, or RGB."""
    background: int | None = None
    """The index of the background class. It is trained and scored, but not drawn in overlays."""
    keypoints: PointNames | None = None
    """Set for keypoint data, where `classes` has an entry for each heatmap."""

    @classmethod
    def of_keypoints(
        cls,
        categories: Sequence[PointCategory],
        channels: str | None = None,
        flip_pairs: Sequence[Pair] | None = None,
        *,
        one_object: bool = False,
    ) -> "Schema":
        """Build a keypoint schema. By default each name has a heatmap, and flip pairs are inferred from the names.

        `channels` groups the names into heatmaps, as in `a=b:c`.
        """
        names = names_of(categories)
        groups = parse_groups(channels, names, "data.keypoints") if channels else tuple((name,) for name in names)
        if len(groups) > MAX_CLASSES:
            cause = f"the data has {len(groups)} keypoints, and the limit is {MAX_CLASSES}"
            raise InputError(cause, "Choose or merge some with --set data.keypoints=a=b:c.")
        pairs = infer_flip_pairs(names) if flip_pairs is None else tuple(flip_pairs)
        return cls(
            classes=tuple(ClassInfo(name="=".join(group), value=index) for index, group in enumerate(groups)),
            keypoints=PointNames(
                categories=tuple(categories), channels=groups, flip_pairs=pairs, one_object=one_object
            ),
        )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        values = [entry.value for entry in self.classes]
        if len(set(values)) < len(values) or set(values) & set(self.ignore):
            raise ValueError("each raw value must belong to one class, or be ignored")
        if any(isinstance(value, tuple) != (self.encoding == "colours") for value in values):
            raise ValueError("class values are [r, g, b] with the encoding 'colours', and numbers otherwise")
        if self.background is not None and not 0 <= self.background < len(values):
            raise ValueError("background must be the index of a class")
        if self.keypoints is not None and len(self.keypoints.channels) != len(values):
            raise ValueError("there must be a class for each keypoint channel")
        return self

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.classes]

    def raw_values(self) -> np.ndarray:
        """Return the classes' values as (K,) numbers or (K, 3) colours, in the narrowest type for all raw values."""
        values = np.array([entry.value for entry in self.classes])
        known = [*values.ravel().tolist(), *(value for value in self.ignore if isinstance(value, int))]
        for dtype in (np.uint8, np.uint16, np.int16, np.int32, np.uint32):
            if np.iinfo(dtype).min <= min(known) and max(known) <= np.iinfo(dtype).max:
                return values.astype(dtype)
        return values

    def colours(self) -> np.ndarray:
        """Return (K, 3) uint8 colours to draw the classes in: those of the data, or else well-separated hues."""
        given = [entry.value if isinstance(entry.value, tuple) else entry.colour for entry in self.classes]
        return np.array([colour or distinct_colour(index) for index, colour in enumerate(given)], dtype=np.uint8)


def distinct_colour(index: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep any run of hues far apart.
    hue = (0.9 + index * 0.618034) % 1
    saturation, brightness = (0.9, 0.65)[index // 5 % 2], 1 - index % 3 / 8
    return tuple(round(255 * level) for level in colorsys.hsv_to_rgb(hue, saturation, brightness))
