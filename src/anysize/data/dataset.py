"""A dataset as anysize understood it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any, NoReturn

import numpy as np

from anysize.findings import Finding, LeftOut
from anysize.geometry import Size, Window
from anysize.structures import InputSpec, Labels, Schema
from anysize.structures.raster import Raster


@dataclass(frozen=True)
class Record:
    """One labelled image, or a region of it. Nothing is read until `Dataset.open`."""

    name: str
    """The image's path below the dataset's folder."""
    image: Path
    labels: Path
    size: Size
    """Of the whole image, as `Dataset.open` gives it."""
    region: Window
    """The part that belongs to this record's split: all of the image, unless one image was split by region."""
    class_locations: dict[int, np.ndarray] = field(default_factory=dict, compare=False)
    """For each class present in the region, (N, 2) pixels of it as (row, column), spread at random; for objects
    and points, one pixel of each."""


@dataclass(frozen=True)
class Survey:
    """What was measured on the data."""

    input: InputSpec
    """Bands, depth, and the mean and deviation of the training images' valid pixels."""
    class_pixels: dict[str, np.ndarray]
    """For each split in use, (K,) int64 counts of pixels, or of objects or points."""
    class_widths: np.ndarray
    """(K,) typical width of each class's shapes in source pixels: twice its area over its outline; inf with none.
    For objects and points, the median of the root of the objects' areas."""


def _no_annotations(record: Record) -> NoReturn:
    raise TypeError(f"{record.name} is labelled by a mask file, which Dataset.open gives")


def name_inside(records: Sequence[Record]) -> list[Record]:
    """The records, of which those outside the dataset's folder are named from the folder that they have in common.

    Names appear in reports, which must not tell where the data lay.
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


@dataclass(frozen=True)
class Dataset:
    root: Path
    """The folder or the annotation file that was given."""
    task: str
    layout: str
    """How the files are arranged, in a few words."""
    found: dict[str, int]
    """Image counts by split as they lie on disk; one `train` entry where there is no split."""
    splits: dict[str, list[Record]]
    """The splits in use. Data opened for training has `train` and `val`, made by holding out if need be."""
    schema: Schema
    survey: Survey
    findings: list[Finding]
    open: Callable[[Record], tuple[Raster, Labels]]
    """A record's image, with the bands and depth of `survey.input`, and its labels. Both span the whole image."""
    label_digests: Callable[[Sequence[Record]], list[str]]
    """For each record, a digest of its whole image's labels, which saving the same labels again does not change."""
    annotations: Callable[[Record], Any] = _no_annotations
    """A record's Objects or Keypoints, without touching the image."""
    objects: int = 0
    """How many usable objects the labels hold in all splits, crowds apart."""
    test: list[Record] = field(default_factory=list)
    """Of data opened for training, the test split. It is scored once, at the end, and decides nothing."""
    left_out: list[LeftOut] = field(default_factory=list)
    """Of data opened for evaluation, the images of its split that cannot be scored."""
    buffer: Sequence[Record] = ()
    """Images that the holdout gave to neither split, because they adjoin or overlap images of both."""
