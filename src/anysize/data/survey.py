"""Decoding each labelled image once, and the base of the readers that load images with their labels."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from anysize.data.dataset import Record, describe_plane
from anysize.data.groups.stacks import group_planes, is_uniform
from anysize.data.history import are_digests_postponed, image_digest, short_digest
from anysize.data.selection import LabelledImage
from anysize.data.statistics import ImageStatistics, read_through, sample_size
from anysize.errors import InputError
from anysize.formats.index import FileIndex
from anysize.formats.masks.class_pixels import ClassCounts, count_pixels
from anysize.formats.masks.planes import have_same_aspect_ratio
from anysize.geometry import Size, Window, describe
from anysize.io.conversion import Conversion, FileOptions, plan_conversion
from anysize.io.disk_copy import spill_to_disk
from anysize.io.memory import ByteCache, limit_cache_bytes
from anysize.io.open import open_raster, open_source, open_stored
from anysize.io.pictures import PictureSource
from anysize.io.scan_cache import Dependency, ScanResult, scan_with_cache, to_key_bytes
from anysize.io.slices import Slice, ZStack
from anysize.io.source import ImageRef, StoredImage
from anysize.io.views import load_if_small
from anysize.structures import InputSpec, Labels, Schema
from anysize.structures.raster import ArrayRaster, Raster

_MAX_CACHE_BYTES = 1 << 33
_SHARE_OF_FREE_MEMORY = 0.2
_ENTRY_OVERHEAD_BYTES = 4096


@dataclass(frozen=True, eq=False, slots=True)
class SurveyedImage:
    """A record, with what the survey measured on its image and its labels."""

    record: Record
    statistics: ImageStatistics
    counts: ClassCounts | None = None
    """The class counts in the record's region. It is None until the classes are known."""
    orientation: int = 1
    """The EXIF orientation of the file."""
    stored_size: Size | None = None
    """The size before that orientation is applied."""

    def with_counts(self, counts: ClassCounts, region: Window | None = None) -> "SurveyedImage":
        record = replace(self.record, region=region or self.record.region, class_locations=counts.class_locations)
        return replace(self, record=record, counts=counts)


SurveyResults = dict[LabelledImage, SurveyedImage | InputError]


def survey_images(
    images: Sequence[LabelledImage],
    root: Path,
    total: int,
    measure_mask: Callable[[LabelledImage, StoredImage, Raster], ScanResult] | None = None,
    context: str = "",
) -> tuple[SurveyResults, dict[LabelledImage, ScanResult]]:
    """Decode each of the images once, or load its results from the scan cache. The dataset has `total` images.

    `measure_mask` is called with each decoded image and must read all of it. Its results, which may depend only on
    the image, its label file and `context`, are returned too.
    """
    postponed = PictureSource.suffixes if are_digests_postponed() else ()

    def decode(image: LabelledImage) -> ScanResult:
        stored = open_stored(image.ref)
        raster, result = load_if_small(stored.render()), {}
        if measure_mask is None:
            read_through(raster)
        else:
            result = measure_mask(image, stored, raster)
        # An image that is read by window would be decoded again for its digest. A stack's blank planes need them all.
        can_wait = image.ref.t is None and image.ref.z is None and image.ref.path.suffix.lower() in postponed
        digest = image_digest(raster) if isinstance(raster, ArrayRaster) and not can_wait else None
        header = raster.size, stored.raster.size, stored.orientation, digest
        return result | ImageStatistics.measure(raster, total).to_facts() | {"file": header}

    def list_sources(image: LabelledImage) -> list[Dependency]:
        pair = image.labels.class_mask
        if measure_mask is None or pair is None:
            return [image.ref]
        return [image.ref, pair.mask.ref, *(to_key_bytes(entry.shape) for entry in image.labels.annotations)]

    results: SurveyResults = {}
    measured = {}
    for image, result in scan_with_cache(
        images, list_sources, decode, f"{sample_size(total)} {context}", "Reading images"
    ):
        if isinstance(result, InputError):
            results[image] = result
            continue
        (height, width), (stored_height, stored_width), orientation, digest = result["file"]
        size, name = (height, width), _name_file(image, root) + describe_plane(image.ref)
        record = Record(name, image.ref, image.file.path, size, Window.of(size), digest=digest)
        results[image] = SurveyedImage(
            record, ImageStatistics.from_facts(result), None, orientation, (stored_height, stored_width)
        )
        measured[image] = result
    return results, measured


def identify_blank_planes(images: Sequence[SurveyedImage]) -> list[SurveyedImage]:
    """Give each blank plane a digest that includes its stack, or it would count as the same image in every split."""
    identified = list(images)
    for planes in group_planes(images):
        blank = [index for index in planes if is_uniform(images[index])]
        if len(planes) > 1 and blank:
            stack = short_digest([images[index].record.digest for index in planes])
            for index in blank:
                record = images[index].record
                digest = short_digest(stack, describe_plane(record.ref))
                identified[index] = replace(images[index], record=replace(record, digest=digest))
    return identified


def _name_file(image: LabelledImage, root: Path) -> str:
    if image.labels.is_embedded or image.labels.class_mask is not None:
        return image.labels.name
    base = next((folder for folder in (root, root.parent) if image.path.is_relative_to(folder)), None)
    return (image.path.relative_to(base) if base else image.path).as_posix()


def find_labelled_view(label_size: Size | None, size: Size, stored_size: Size, orientation: int) -> str | None:
    """Infer from the labels' size which image orientation they match: `upright`, `stored` or `either`.

    Returns None for an image without an EXIF rotation.
    """
    if not 1 < orientation <= 8:
        return None
    if label_size is None:
        return "either"
    is_upright, is_stored = have_same_aspect_ratio(label_size, size), have_same_aspect_ratio(label_size, stored_size)
    if is_upright == is_stored:
        return "either"
    return "upright" if is_upright else "stored"


def choose_default_view(setting: str, views: Iterable[str | None]) -> str:
    """Return the view for labels that fit either: that of `data.exif`, or else the one that most labels show."""
    if setting != "auto":
        return setting
    votes = Counter(views)
    return "stored" if votes["stored"] > votes["upright"] else "upright"


def total_counts(images: Sequence[SurveyedImage]) -> np.ndarray:
    """Return (K,) int64: the pixels, objects or points of each class in these images."""
    return np.array([image.counts.counts for image in images if image.counts], np.int64).sum(axis=0)


class _LoadedImage(NamedTuple):
    image: Raster
    """It is upright, and has the bands and the depth of its file."""
    semantic: Raster | None
    stamps: dict[Path, tuple[int, int] | None]
    """The size and the modification time of each file that is still read by window."""

    @property
    def memory_bytes(self) -> int:
        return self.image.memory_bytes + (0 if self.semantic is None else self.semantic.memory_bytes)


class LabelReader(ABC):
    """Surveys and then loads a dataset's images with the part of `Labels` that one task needs.

    The builder calls `survey`, and then `count_classes` with the images that are usable. `model` holds the classes of
    a trained model, by which the labels are then read. Decoded images are kept, within a share of the free memory.
    """

    counts_pixels = True
    """Whether the labels are class indices. Otherwise they are objects, and objects or points are counted."""
    schema: Schema

    def __init__(self, index: FileIndex, model: Schema | None) -> None:
        self.given, self.root, self.settings, self.log = index.given, index.root, index.settings, index.log
        self.model = model
        self.object_count = 0
        """The number of non-crowd objects in the usable images."""
        self.options = FileOptions(self.settings.bands, self.settings.pixel_size)
        self._make_caches()

    def __getstate__(self) -> dict[str, Any]:
        """A copy in a worker process opens the images again."""
        return vars(self) | dict.fromkeys(("_loaded", "_conversions", "_stacks"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_caches()

    def _make_caches(self) -> None:
        share = int(_SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available)
        self._budget = limit_cache_bytes(min(share, _MAX_CACHE_BYTES))
        self._loaded = ByteCache[_LoadedImage](self._budget, lambda loaded: loaded.memory_bytes + _ENTRY_OVERHEAD_BYTES)
        self._conversions: dict[Hashable, tuple[InputSpec, Conversion]] = {}
        self._stacks: dict[tuple[ImageRef, InputSpec], ZStack] = {}

    @abstractmethod
    def survey(self, images: Sequence[LabelledImage]) -> SurveyResults:
        """Decode each image and align its labels with it, or say why it cannot be used."""

    @abstractmethod
    def count_classes(self, images: Mapping[LabelledImage, SurveyedImage]) -> list[SurveyedImage]:
        """Set `schema`, unless `survey` already did, and return the images with their counts."""

    @abstractmethod
    def annotations(self, record: Record) -> Any:
        """Return what `Dataset.annotations` gives."""

    @abstractmethod
    def label_digests(self, records: Sequence[Record]) -> list[str]:
        """Return what `Dataset.label_digests` gives."""

    def read_image(self, record: Record) -> tuple[Raster, Raster | None]:
        """Decode a record's image, and give its class indices if the task is semantic."""
        return open_raster(record.ref), load_if_small(self.annotations(record)) if self.counts_pixels else None

    def make_labels(self, record: Record, semantic: Raster | None) -> Labels:
        return Labels(semantic=semantic)

    def unload(self, record: Record) -> None:
        """Free the memory of an image, so that it is read again when it is next opened."""
        self._loaded.drop((record.ref, record.labels))

    def open_class_indices(self, record: Record) -> tuple[Raster, Raster]:
        """Return the image and its labels as class indices, from which regions are chosen if it must be split."""
        loaded = self._load(record)
        assert loaded.semantic is not None
        return loaded.image, loaded.semantic

    def limit_to_region(self, image: SurveyedImage, region: Window) -> SurveyedImage:
        pixels, indices = self.open_class_indices(image.record)
        counts = count_pixels(pixels, indices, region, len(self.schema.classes), image.record.name)
        return image.with_counts(counts, region)

    def measure_widths(self, images: Sequence[SurveyedImage]) -> np.ndarray:
        """Return the value of `Survey.class_widths`."""
        # Counted along rows and columns, a perimeter of any direction comes out 4 / pi too long on average.
        counted = [(image.counts, math.prod(image.record.rescaling)) for image in images if image.counts]
        perimeters = np.sum([counts.perimeters * math.sqrt(factor) for counts, factor in counted], axis=0) * np.pi / 4
        areas = np.sum([counts.counts * factor for counts, factor in counted], axis=0)
        widths = np.full(len(perimeters), np.inf)
        return np.divide(2 * areas, perimeters, out=widths, where=perimeters > 0)

    def open(self, record: Record, spec: InputSpec) -> tuple[Raster, Labels]:
        """Return the image with the bands and the depth of `spec`, and its labels."""
        loaded = self._load(record)
        if any(_read_file_stamp(path) != stamp for path, stamp in loaded.stamps.items()):
            # Reading a replaced file at the old one's offsets would give wrong pixels, and no error.
            self.unload(record)
            self._conversions.pop(record.ref, None)
            loaded = self._load(record)
        image = loaded.image
        if image.size != record.size:
            cause = f"the image is now {describe(image.size)}, and was {describe(record.size)} when the data was opened"
            raise InputError(cause, "Do not replace images while they are in use.", record.image)
        known = self._conversions.get(record.ref)
        if known is None or known[0] is not spec:
            known = self._conversions[record.ref] = spec, plan_conversion([image], spec, record.image, self.options)
        image = known[1].apply(image)
        if spec.context and record.ref.z is not None:
            image = Slice(image, self._get_stack(record.ref, spec, known[1]), record.ref.z)
        return image, self.make_labels(record, loaded.semantic)

    def _get_stack(self, ref: ImageRef, spec: InputSpec, conversion: Conversion) -> ZStack:
        """Return the stack of a slice. It includes the slices that have no labels."""

        def open_slice(z: int) -> Raster:
            other = ref._replace(z=z)
            return conversion.apply(self._loaded.get(other, lambda: _LoadedImage(open_raster(other), None, {})).image)

        if (key := (ref._replace(z=0), spec)) not in self._stacks:
            planes = open_source(ref.path, ref.axes, ref.band_files).refs()
            depth = sum((plane.series, plane.t) == (ref.series, ref.t) for plane in planes)
            self._stacks[key] = ZStack(open_slice, depth, spec)
        return self._stacks[key]

    def _load(self, record: Record) -> _LoadedImage:
        def load() -> _LoadedImage:
            image, semantic = self.read_image(record)
            rasters = {record.labels: semantic} | dict.fromkeys(record.image_files, image)
            by_window = [path for path, raster in rasters.items() if raster and raster.memory_bytes < raster.nbytes]
            loaded = _LoadedImage(image, semantic, {path: _read_file_stamp(path) for path in by_window})
            if self._loaded.memory_bytes + loaded.memory_bytes <= 0.9 * self._budget:
                return loaded
            # What no longer fits in memory is spilled to disk, where a crop costs far less than decoding again.
            return _LoadedImage(
                spill_to_disk(image), None if semantic is None else spill_to_disk(semantic), loaded.stamps
            )

        return self._loaded.get((record.ref, record.labels), load)


def _read_file_stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
