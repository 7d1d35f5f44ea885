"""Tables of run lengths, as in Kaggle's competitions: a row has an image, perhaps a class, and pairs of numbers."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from anysize.errors import InputError
from anysize.formats.annotations import (
    CLASS_ATTRIBUTES,
    Annotation,
    AnnotationFile,
    Category,
    ImageAnnotations,
    parse_category,
    parse_name,
    parse_size,
)
from anysize.formats.base import Format, Match
from anysize.formats.image_matching import has_masks
from anysize.formats.index import FileIndex
from anysize.formats.rle import MAX_SIDE, split_components
from anysize.formats.rle_order import Ranges, choose_order, decode_ranges
from anysize.formats.shapes import RunCounts
from anysize.geometry import Size, describe
from anysize.io.open import open_stored
from anysize.io.source import ImageRef
from anysize.progress import track
from anysize.structures.traits import SEMANTIC

_RUN_COLUMNS = (
    "encodedpixels",
    "rlemask",
    "rle",
    "maskrle",
    "runlength",
    "encoding",
    "segmentation",
    "annotation",
    "mask",
)
_IMAGE_COLUMNS = (
    "imageid",
    "image",
    "img",
    "imagename",
    "filename",
    "file",
    "imagepath",
    "imgid",
    "id",
    "name",
    "path",
)
_JOINT_COLUMNS = ("imageidclassid", "imagelabel", "imageclass")
"""These have the image and the class, joined by an underscore."""
_CLASS_COLUMNS = (*(name.replace("_", "") for name in CLASS_ATTRIBUTES), "celltype", "organ")
_NO_RUNS = ("", "-1", "nan", "none", "null", "na", "n/a")
_RUNS = re.compile(r"(\d{1,15}\s+\d{1,15}(\s+|$))*+")
_HEADER_ROWS = 10


class _Row(NamedTuple):
    name: str
    category: Category
    pairs: np.ndarray
    """(N, 2) int64: the numbers as the file has them."""
    size: Size | None
    is_broken: bool


class RleTable(Format):
    title = "RLE"
    locates_images = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterator[Match]:
        for path, rows in index.claim_tables(_has_runs):
            is_chosen = path == index.given or index.settings.format == self.title.lower()
            # A competition's folder has an example of a submission, and often the same labels as mask files.
            if is_chosen or not ("submission" in path.stem.lower() or index.compute_once(has_masks)):
                yield Match(index, path, rows)

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path = match.index, match.path
        rows = list(_read_rows(match))
        if not rows:
            raise InputError("this table of run lengths has a header, but no usable row", "Export it again.", path)
        images = {row.name: ImageAnnotations(row.name, size=row.size) for row in rows}
        index.locate(list(images.values()), path)
        # Without one of its objects, an image would teach that the object is background.
        for row in rows:
            if row.is_broken:
                index.log.add_left_out(
                    "warning", "Images with runs that are not pairs of numbers are left out: <n>.", row.name
                )
                images[row.name].is_unlabelled = True
        rows = [row for row in rows if len(row.pairs) and not images[row.name].is_unlabelled]
        sizes = _read_sizes([images[name] for name in dict.fromkeys(row.name for row in rows)])
        placed = [row for row in rows if row.name in sizes]
        masks = _to_ranges(placed, [images[row.name] for row in placed], sizes, path)
        by_rows = (
            index.settings.rle_order == "rows" if index.settings.rle_order else choose_order(masks, path, index.log)
        )
        # With at most one row for each class of an image, a row is a class mask and may have several objects.
        is_per_class = max(Counter((row.name, row.category) for row in rows).values(), default=0) == 1
        wants_objects = is_per_class and index.task is not None and not index.task.class_masks
        for row, mask in zip(placed, track(masks, "Reading labels"), strict=True):
            rle = decode_ranges(mask, by_rows)
            for part in split_components(rle, mask.size, path) if wants_objects else [rle]:
                images[row.name].annotations.append(Annotation(row.category, RunCounts.from_rle(part, mask.size)))
        for row in rows:
            if row.name not in sizes:  # The image is missing or damaged, which is reported later.
                images[row.name].annotations.append(Annotation(row.category, RunCounts(np.zeros(0, int), (1, 1))))
        task = SEMANTIC if is_per_class and index.task is None else None
        return [AnnotationFile(path, self.title, list(images.values()), task=task)]


def _simplify(cell: str) -> str:
    return re.sub(r"[^a-z]", "", cell.lower())


def _has_runs(text: str) -> bool:
    """Whether a table has columns for images and runs. Its cells decide, if the runs' column has a common name."""
    lines = text.split("\n", _HEADER_ROWS)
    for line in lines[:_HEADER_ROWS]:
        header = {_simplify(cell) for cell in re.split(r"[,;\t|]", line[:4096])}
        if header.intersection(_RUN_COLUMNS) and header.intersection(_IMAGE_COLUMNS + _JOINT_COLUMNS):
            has_pairs = re.search(r"[,;\t|][\"' ]*\d+ \d+( \d+)*+[\"' ]*([,;\t|\n]|$)", text)
            return bool(has_pairs or header.intersection(_RUN_COLUMNS[:5]))
    return False


def _read_rows(match: Match) -> Iterator[_Row]:
    table, asked = match.content, match.index.settings.class_key
    start = next(number for number, row in enumerate(table) if set(map(_simplify, row)).intersection(_RUN_COLUMNS))
    header = [_simplify(cell) for cell in table[start]]

    def find_column(names: Sequence[str]) -> int | None:
        return next((header.index(name) for name in names if name in header), None)

    runs, joint, category = find_column(_RUN_COLUMNS), find_column(_JOINT_COLUMNS), find_column(_CLASS_COLUMNS)
    if asked and (category := find_column([_simplify(asked)])) is None:
        cause = f"data.class_key: it has no column '{asked}'"
        raise InputError(cause, f"Choose from: {', '.join(table[start])}.", match.path)
    columns = (
        find_column(_IMAGE_COLUMNS) if joint is None else joint,
        category,
        runs,
        find_column(("height", "imgheight", "imageheight", "heightpixels")),
        find_column(("width", "imgwidth", "imagewidth", "widthpixels")),
    )
    for row in table[start + 1 :]:
        if not any(row) or row == table[start]:
            continue
        if any(row[len(header) :]):
            cause = f"the row that starts with '{row[0][:60]}' has more cells than the header"
            raise InputError(cause, "Fix or remove that row.", match.path)
        with match.index.log.skip_malformed(match.path):
            cells = row + [""] * (len(header) - len(row))
            name, label, text, height, width = ("" if column is None else cells[column] for column in columns)
            if joint is not None:
                name, label = name.rsplit("_", 1)
            text = "" if text.lower() in _NO_RUNS else text
            if not name:
                raise ValueError("a row has no image")
            is_broken = not _RUNS.fullmatch(text)
            pairs = np.array([] if is_broken else text.split(), np.int64).reshape(-1, 2)
            size = parse_size(height, width)
            yield _Row(parse_name(name), parse_category(label), pairs[pairs[:, 1] > 0], size, is_broken)


def _read_sizes(images: Sequence[ImageAnnotations]) -> dict[str, Size]:
    """Return the size on which the runs of each image count, by the image's name."""
    sizes = {}
    for image in track([image for image in images if image.path], "Reading image sizes"):
        try:
            sizes[image.name] = image.size or _read_size(image.ref)
        except InputError:
            continue
    return sizes


def _read_size(ref: ImageRef) -> Size:
    # Opening a PNG or a JPEG as a raster would decode it.
    with (
        suppress(OSError, ValueError, Image.DecompressionBombError),
        Image.open(ref.path, formats=["PNG", "JPEG"]) as file,
    ):
        return file.height, file.width
    return open_stored(ref).raster.size


def _to_ranges(
    rows: Sequence[_Row], images: Sequence[ImageAnnotations], sizes: dict[str, Size], path: Path
) -> list[Ranges]:
    """Return the pixel numbers of each row, from 0. A start counts from 1, or from 0, or from the run before it."""
    several = [row.pairs for row in rows if len(row.pairs) > 1]
    is_relative = 2 * sum((pairs[1:, 0] < pairs[:-1].sum(axis=1)).any() for pairs in several) > len(several)
    is_relative = is_relative and all(
        row.pairs.sum(dtype=float) <= np.prod(sizes[row.name], dtype=float) for row in rows
    )
    first = int(all(row.pairs[:, 0].min() > 0 for row in rows))
    masks = []
    for row, image in zip(rows, images, strict=True):
        size, lengths = sizes[row.name], row.pairs[:, 1]
        starts = np.cumsum(row.pairs.sum(axis=1)) - lengths if is_relative else row.pairs[:, 0] - first
        if max(size) > MAX_SIDE or (starts.astype(float) + lengths).max() > size[0] * size[1]:
            cause = f"the runs of '{row.name}' reach beyond the image, which is {describe(size)}"
            remedy = "If the images were resized, add the columns height and width with the size that was labelled."
            raise InputError(cause, remedy, path)
        # Runs may be out of order, or overlap.
        order = np.argsort(starts, kind="stable")
        stops = np.maximum.accumulate((starts + lengths)[order])
        assert image.path is not None
        masks.append(Ranges(np.maximum(starts[order], np.append(0, stops[:-1])), stops, size, image.path))
    return masks
