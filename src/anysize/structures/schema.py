"""A model's input bands, and its classes with their values in label files."""

import colorsys
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from anysize.errors import InputError
from anysize.settings import Settings
from anysize.structures.keypoints import Pair, PointCategory, PointNames, infer_flip_pairs, names_of, parse_groups

_Byte = Annotated[int, Field(ge=0, le=255)]
Colour = tuple[_Byte, _Byte, _Byte]
RawValue = int | Colour
"""A label as stored in a mask file: a number, or (r, g, b)."""

MAX_CLASSES = 4096


class InputSpec(Settings):
    """The bands and sample type of the training images, and the normalisation that belongs to the model."""

    dtype: str = "uint8"
    """NumPy's name for the training images' sample type."""
    mean: Annotated[tuple[float, ...], Field(min_length=1)]
    std: tuple[PositiveFloat, ...]
    """`mean` and `std` have one number for each band, in the images' units. Colour images are in RGB order."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError("mean and std need one number for each band")
        if self.dtype not in np.sctypeDict or np.dtype(self.dtype).kind not in "uif":
            raise ValueError("dtype must be a number type such as uint8, uint16 or float32")
        return self

    @property
    def channels(self) -> int:
        return len(self.mean)

    def normalise(self, pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Convert (H, W, C) pixels to normalised (C, H, W) float32, which is 0 where `valid` (H, W) is false."""
        planes = np.array(pixels.transpose(2, 0, 1), dtype=np.float32, order="C")
        if not valid.all():
            planes[:, ~valid] = np.array(self.mean, np.float32)[:, None]
        planes -= np.array(self.mean, np.float32)[:, None, None]
        planes /= np.array(self.std, np.float32)[:, None, None]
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
