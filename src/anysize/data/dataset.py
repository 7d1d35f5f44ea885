"""A dataset after it has been opened: its records by split, its classes, and its statistics."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Protocol

import numpy as np

from anysize.findings import Finding, LeftOut
from anysize.geometry import Size, Window
from anysize.io.source import ImageRef
from anysize.structures import InputSpec, Labels, Schema
from anysize.structures.pixel_size import NO_RESCALING, Factors, PixelSize, rescale_size
from anysize.structures.raster import Raster


@dataclass(frozen=True)
class Record:
    """One labelled image, or a region of it. Nothing is read until `Dataset.open`."""

    name: str
    """The image's path below the dataset's folder, followed by its plane if it is in a stack: `a.tif[t=3]`."""
    ref: ImageRef
    """The image's identity, and its key in every cache."""
    labels: Path
    """The mask or the annotation file."""
    size: Size
    """The size of the whole image, as `Dataset.open` returns it."""
    region: Window
    """The part that belongs to this record's split: all of the image, unless one image was split by region."""
    class_locations: dict[int, np.ndarray] = field(default_factory=dict, compare=False)
    """For each class present in the region, (N, 2) pixels of it as (row, column), spread at random; for objects
    and points, one pixel of each."""
    digest: str | None = field(default=None, compare=False)
    """The digest of the image's pixels, if the survey had them all in memory."""
    pixel_size: PixelSize | None = field(default=None, compare=False)
    rescaling: Factors = field(default=NO_RESCALING, compare=False)
    """The factors that give the image the model's pixel size."""

    @property
    def rescaled_size(self) -> Size:
        """The size of the whole image at the model's pixel size, to which `data.resize` and `data.scale` apply."""
        return rescale_size(self.size, self.rescaling)

    labelled_locations: np.ndarray | None = field(default=None, compare=False)
    """If much of the image is unlabelled, (N, 2) evenly drawn pixels (row, column) of the labelled part."""
    labelled_share: float = field(default=1.0, compare=False)
    """The share of the image's area that `labelled_locations` were drawn from."""

    @property
    def image(self) -> Path:
        return self.ref.path

    @property
    def image_files(self) -> tuple[Path, ...]:
        return self.ref.band_files or (self.ref.path,)

    @property
    def file_name(self) -> str:
        """The name without the plane."""
        return self.name.removesuffix(describe_plane(self.ref))


def describe_plane(ref: ImageRef) -> str:
    """Return what follows a file's name in the name of one of its planes. It is empty for a plain image."""
    indices = {"series": ref.series or None, "t": ref.t, "z": ref.z}
    text = ",".join(f"{axis}={index}" for axis, index in indices.items() if index is not None)
    return f"[{text}]" if text else ""


@dataclass(frozen=True)
class Survey:
    """What was measured on the data."""

    input: InputSpec
    """Bands, depth, and the mean and deviation of the training images' valid pixels."""
    class_pixels: dict[str, np.ndarray]
    """For each split in use, (K,) int64 counts of pixels, or of objects or points."""
    class_widths: np.ndarray
    """(K,) typical width of each class's shapes at the model's pixel size: twice its area over its perimeter, or inf.
    For objects and points, it is the median of the square roots of the objects' areas."""
    examples: Sequence[Any] = ()
    """The `ImageStatistics` of some training images."""


def hide_outside_paths(records: Sequence[Record]) -> list[Record]:
    """Rename the records outside the dataset's folder to their paths relative to their common folder.

    Names appear in reports, which must not reveal where the data is stored.
    """
    names = [PurePath(record.name) for record in records]
    outside = {name for name in names if name.anchor or ".." in name.parts}
    if not outside:
        return list(records)
    # One folder is kept, so that such a name differs from those inside.
    levels = zip(*(name.parent.parts for name in outside), strict=False)
    depth = max(len(list(takewhile(lambda level: len(set(level)) == 1, levels))) - 1, 0)

    def shorten(name: PurePath) -> str:
        return "/".join(part for part in name.parts[depth:] if part not in ("..", name.anchor))

    return [
        replace(record, name=shorten(name)) if name in outside else record
        for record, name in zip(records, names, strict=True)
    ]


class Fold(NamedTuple):
    """One round of cross-validation. `test` is scored by a model that was trained on `train` and chosen on `val`."""

    train: list[Record]
    val: list[Record]
    test: list[Record]
    buffer: list[Record]
    """The images that are in none of the three, because they adjoin or overlap images of another."""


class ImageGroups(Protocol):
    """Which images of a dataset come from one video, scene or patient."""

    def find_sources(self, records: Sequence[Record]) -> list[tuple[int, int]]:
        """Return the number of each image's source, and its step: its place in the source's order in time or space."""

    def make_folds(self, number: int, trained: Collection[ImageRef]) -> tuple[list[Fold], list[Finding]]:
        """Divide the images outside the test split into `number` folds. The `trained` ones are only trained on."""


@dataclass(frozen=True)
class Dataset:
    root: Path
    """The folder or the annotation file that was given."""
    task: str
    layout: str
    """How the files are arranged, in a few words."""
    found: dict[str, int]
    """Image counts by split on disk; one `train` entry where there is no split."""
    splits: dict[str, list[Record]]
    """The splits in use. Data opened for training has `train` and `val`, which may be a holdout."""
    schema: Schema
    survey: Survey
    findings: list[Finding]
    open: Callable[[Record], tuple[Raster, Labels]]
    """A record's image, with the bands and depth of `survey.input`, and its labels. Both span the whole image."""
    label_digests: Callable[[Sequence[Record]], list[str]]
    """For each record, a digest of its whole image's labels, which saving the same labels again does not change."""
    annotations: Callable[[Record], Any]
    """A record's Objects or Keypoints, or its class indices if the task is semantic, without opening the image."""
    objects: int = 0
    """The number of usable non-crowd objects in all splits."""
    test: list[Record] = field(default_factory=list)
    """The test split of data opened for training. It is scored once, at the end, and never affects training."""
    left_out: list[LeftOut] = field(default_factory=list)
    """The images that cannot be scored, in data that was opened for evaluation."""
    is_sparse: bool = False
    """Whether the labels are scribbles or outline only some objects, so that they do not show how many there are."""
    buffer: Sequence[Record] = ()
    """Images that the holdout gave to neither split, because they adjoin or overlap images of both."""
    groups: ImageGroups | None = None

    def find_sources(self, records: Sequence[Record]) -> list[tuple[int, int]]:
        """See `ImageGroups.find_sources`. Without `groups`, each image is a source."""
        return self.groups.find_sources(records) if self.groups else [(index, 0) for index in range(len(records))]
