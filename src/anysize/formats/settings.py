"""The `data` section of a plan."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from anysize.geometry import Resize, Size
from anysize.geometry.sizes import scale_size
from anysize.settings import Settings
from anysize.structures import RawValue


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value if value is None or isinstance(value, list | tuple) else [value]


def _as_values(value: Any) -> Any:
    def parse(item: Any) -> Any:
        is_hex = isinstance(item, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", item)
        return tuple(bytes.fromhex(item[1:])) if is_hex else item

    return None if value is None else [parse(item) for item in _as_list(value)]


def _as_names(value: Any) -> Any:
    return None if value is None else [str(item) if isinstance(item, int) else item for item in _as_list(value)]


def _as_groups(value: Any) -> Any:
    """Turn [[a, b], c], or a name that is a number, into text such as `a=b:c`."""
    if value is None or isinstance(value, str | dict):
        return value
    return ":".join("=".join(map(str, item if isinstance(item, list | tuple) else [item])) for item in _as_list(value))


def _as_group_rule(value: Any) -> str:
    # `--set KEY=none` arrives as None.
    if value is None:
        return "none"
    choices = "give auto, folder, image, none, or a regular expression such as (patient[0-9]+)"
    if not isinstance(value, str) or not value:
        raise ValueError(choices)
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"it is not a regular expression ({error}); {choices}") from None
    return value


class SplitPaths(Settings):
    """The paths of one split, if the layout is not detected or comes from a config. Relative to `data.path`."""

    images: str
    masks: str
    """A folder of masks, or an annotation file or folder."""
    image_suffix: str = ""
    mask_suffix: str = ""
    """The ends of the file names, such as `_leftImg8bit.png`; what comes before them pairs the files."""
    list_file: str | None = None
    """A text file naming the images of this split, one per line."""


class DataSettings(Settings):
    path: str | None = None
    """The data's folder or annotation file. The plan in a model folder leaves it out."""
    splits: dict[str, SplitPaths] = Field(default_factory=dict)
    """For each split, its `images` and `masks` (a folder or an annotation file), and perhaps `image_suffix`,
    `mask_suffix` and `list_file`. An entry `train+2` adds to `train`. Empty: found from the layout."""
    images: str | None = None
    """The images' folder, or text that only their paths contain. None: found from names."""
    masks: str | None = None
    """Text that only the wanted label files' paths contain, such as `gt/` or `_labelIds`. None: found from names."""
    parts: bool | None = None
    """Whether an image's several mask files each mark one object or class. None: true if they hardly overlap."""
    mask_offset: int | None = None
    """What is added to the number in an image's name to give the number of its mask. None: decided from the data."""
    channels: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The channel count to train on. None: that of most files, with grey made RGB and alpha dropped."""
    axes: str | None = None
    """The axes of the image files, such as `ZYX`, in place of those that they declare."""
    bands: Annotated[tuple[str, ...] | None, BeforeValidator(_as_names)] = None
    """The bands to use, by name or by number, counting from 1. None: all."""
    pixel_size: str | None = None
    """The size of a pixel with its unit, such as `0.65um`, in place of the one that the image files declare."""
    unlabelled: Literal["background", "skip"] | None = None
    """Whether an image without a label contains nothing, or was not labelled. None: decided from the data."""
    coverage: Literal["complete", "partial", "scribbles"] | None = None
    """Whether all objects of an image are outlined, only some, or labels are strokes. None: all, unless in doubt."""
    format: str | None = None
    """Which format to read, such as `coco` or `masks`, where a folder has several. None: found from the files."""
    predictions: bool = False
    """Read the unedited outputs of `predict` in the data folder as labels."""
    encoding: str | None = None
    """Of text files that are not Unicode, such as `gbk`. None: guessed."""
    class_key: str | None = None
    """The attribute of shapes that holds the class, or `none`. None: found by its name."""
    numbered: Literal["objects", "classes"] | None = None
    """What the numbers in labels such as `cat-1` and `cat-2` tell apart. None: decided from the data."""
    line_width: PositiveFloat | None = None
    """The width in pixels with which lines are drawn. None: the width that the file gives, or else 10."""
    rle_order: Literal["columns", "rows"] | None = None
    """Whether a run-length CSV numbers pixels down the columns or along the rows. None: decided from the data."""
    cell_outline: Literal["cell", "nucleus"] = "cell"
    """Which outline of QuPath's cell objects is the object."""
    label_rules: Literal[1, 2] = 2
    """The version of the rules for reading labels. A run that was stored in format 1 resumes with version 1."""
    ids: Literal["objects", "classes", "coded"] | None = None
    """What the values of masks are, for instances; `coded` is class * 1000 + object. None: decided from the data."""
    keypoints: Annotated[str | None, BeforeValidator(_as_groups)] = None
    """The keypoints to learn: `a=b:c` merges a and b, keeps c and drops the rest. None: each name."""
    flip_pairs: Annotated[str | None, BeforeValidator(_as_groups)] = None
    """Keypoints that a horizontal flip swaps, as in `a=b:c=d`. None: from the data's table, or from the names."""
    point_axes: Literal["xy", "yx", "y-up", "xy-from-1"] | None = None
    """How the coordinates of a point table or a TPS file lie on the image. None: as usual, if the images agree."""
    visible_only: bool = False
    """Treat occluded keypoints as background."""
    exif: Literal["auto", "upright", "stored"] = "auto"
    """The view of an EXIF-rotated image that its labels were drawn on. `auto` decides by the labels' size."""
    snap: bool = True
    """Give the noise values that antialiasing or JPEG leave in masks to the classes around them. With false, every
    value is a class and no mask is corrected."""
    ignore: Annotated[tuple[RawValue, ...] | None, BeforeValidator(_as_values)] = None
    """Mask values, category ids or class names that mean "unlabelled", such as `11`, `[0,255]`, `[[0,0,0]]`, `blur`, or
    `[]` for none. None: decided from the data."""
    ignore_names: tuple[str, ...] = ()
    """The classes whose pixels and objects are unlabelled. Names that are given as `ignore` are moved here."""
    classes: Annotated[tuple[RawValue, ...] | None, BeforeValidator(_as_values)] = None
    """Mask values in class order, or the category ids to keep. None: the values found, ascending."""
    names: Annotated[tuple[str, ...] | None, BeforeValidator(_as_names)] = None
    """Class names in class order. Equal names make one class."""
    class_file: str | None = None
    """A file of class names and colours for masks, relative to `data.path`; `none` for none. None: found by name."""
    reduce_zero_label: bool = False
    """Masks hold 0 for "unlabelled" and 1 for the first class."""
    skip_unusable: bool = False
    """Continue even if most of a split is unusable, or the validation split is lost."""
    val_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """How much is held out when the data has no validation split."""
    group: Annotated[str, BeforeValidator(_as_group_rule)] = "auto"
    """Which images stay in one split: `folder`, `image` (each with its copies), `none`, or a regular expression whose
    first group finds the source in an image's path. `auto`: found from the data."""
    scale: Annotated[PositiveFloat, Field(le=64)] = 1.0
    """Images are rescaled by this for the network; files are untouched, and outputs have the source's size."""
    resize: Resize = Resize()
    """A working size that depends on the image, applied before `scale`."""
    resampling: Literal["area", "bilinear", "pillow"] = "area"
    """`area` averages when it shrinks; `bilinear` is OpenCV's, as in mmsegmentation; `pillow` as in transformers."""

    @model_validator(mode="before")
    @classmethod
    def _separate_ignored_names(cls, settings: Any) -> Any:
        if not isinstance(settings, dict) or settings.get("ignore") is None:
            return settings
        given = _as_values(settings["ignore"])
        names = [item for item in given if isinstance(item, str) and not re.fullmatch(r"[-+\d.]+|[#\[(].*", item)]
        if not names:
            return settings
        return settings | {"ignore": [item for item in given if item not in names] or None, "ignore_names": names}

    @property
    def is_sparse(self) -> bool:
        """Whether unmarked pixels may belong to an object."""
        return self.coverage in ("partial", "scribbles")

    def working_size(self, source: Size) -> Size:
        """The size at which the network sees an image of size `source`."""
        return scale_size(self.resize.apply(source), self.scale)
