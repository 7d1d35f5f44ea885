"""The readers that turn annotations into objects or into class indices, and the base of all annotation readers."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from anysize.data import annotation_geometry as geometry
from anysize.data import class_matching
from anysize.data.categories import ignore_unclassified, merge_numbered
from anysize.data.dataset import Record
from anysize.data.history import cached_digests, short_digest
from anysize.data.labelled_region import LabelledRegion
from anysize.data.scribbles import grow_strokes
from anysize.data.selection import LabelledImage
from anysize.data.survey import (
    LabelReader,
    SurveyedImage,
    SurveyResults,
    choose_default_view,
    find_labelled_view,
    survey_images,
)
from anysize.errors import InputError
from anysize.findings import format_option, some
from anysize.formats.annotations import IGNORED, LABELLED_REGION, UNNAMED, Annotation, FindingLog, UnusedSetting
from anysize.formats.masks.class_pixels import ClassCounts, count_pixels
from anysize.formats.masks.class_table import is_background
from anysize.formats.shapes import RunCounts, Shape
from anysize.geometry import Size, Window
from anysize.io.memory import ByteCache
from anysize.io.open import open_raster
from anysize.io.scan_cache import ScanResult, scan_with_cache, to_key_bytes
from anysize.io.source import ImageRef
from anysize.progress import track
from anysize.structures import IGNORE, Labels
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster

_CACHED_IMAGES = 4096
_MOSTLY_LABELLED = 0.75
"""Below this labelled share of an image, crops and the holdout are placed on the labelled part."""
_MAX_CROWD_PIXELS = 1 << 22
"""A region to ignore whose box is larger is cut out of the labelled region, since a crowd is decoded whole."""


@dataclass(eq=False)
class AlignedImage:
    """An image's annotations in its upright, continuous coordinates."""

    size: Size
    annotations: list[Annotation]
    objects: list[geometry.MeasuredObject] = field(default_factory=list)
    inside: list[Shape] = field(default_factory=list)
    """The shapes that bound the labelled region, if any do."""
    outside: list[Shape] = field(default_factory=list)
    """The shapes that are cut out of it."""
    is_complete: bool = False
    """Whether all of the image is labelled, whatever `data.coverage` says."""

    @cached_property
    def labelled(self) -> LabelledRegion | None:
        return LabelledRegion.of(self.inside, self.outside, self.size)

    @cached_property
    def drawn_background(self) -> LabelledRegion | None:
        shapes = [entry.shape for entry in self.objects if is_background(entry.annotation.category.name)]
        return LabelledRegion.of(shapes, [], self.size)


class AnnotationReader(LabelReader):
    """The base of the three readers. Annotations are converted to masks or keypoints only on demand."""

    counts_pixels = False

    @abstractmethod
    def _build_schema(self, images: Mapping[LabelledImage, AlignedImage]) -> None: ...

    @abstractmethod
    def _make_objects(self, image: AlignedImage) -> Objects: ...

    @abstractmethod
    def _locate(self, image: AlignedImage) -> np.ndarray:
        """Return (N, 4) float: the class, row, column and width of each object or point that counts."""

    @abstractmethod
    def _paint(self, image: AlignedImage) -> Raster:
        """Return the labels as class indices."""

    def survey(self, images: Sequence[LabelledImage]) -> SurveyResults:
        results, _ = survey_images(images, self.root, len(images))
        readable = {image: result for image, result in results.items() if isinstance(result, SurveyedImage)}
        views = {image: _find_view(image, surveyed) for image, surveyed in readable.items()}
        default_view = choose_default_view(self.settings.exif, views.values())
        self._aligned: dict[LabelledImage, AlignedImage] = {}
        # This is not done in threads: it is many small steps, and they all add to one log.
        for image in track(list(readable), "Fitting labels"):
            try:
                annotations = _align(image, readable[image], views[image], default_view, self.log)
                regions = geometry.list_shapes([entry for entry in annotations if entry.category is LABELLED_REGION])
                annotations = [entry for entry in annotations if entry.category is not LABELLED_REGION]
                inside = list(filter(None, regions))
                size = readable[image].record.size
                self._aligned[image] = AlignedImage(
                    size, annotations, inside=inside, is_complete=image.labels.is_complete
                )
            except InputError as error:
                results[image] = error
        return results

    def count_classes(self, images: Mapping[LabelledImage, SurveyedImage]) -> list[SurveyedImage]:
        aligned = {image: self._aligned.pop(image) for image in images}
        self._by_files = {(images[image].record.ref, image.file.path): entry for image, entry in aligned.items()}
        self._objects = ByteCache[Objects](_CACHED_IMAGES, lambda _: 1)
        self._build_schema(aligned)
        self.object_count = sum(map(self._count_objects, aligned.values()))
        return self._count([self._add_labelled_part(image) for image in images.values()])

    def _add_labelled_part(self, image: SurveyedImage) -> SurveyedImage:
        aligned = self._find(image.record)
        ignored = [entry for entry in aligned.objects if entry.annotation.category is IGNORED]
        region = aligned.labelled
        if sum(entry.pixels for entry in ignored) > (1 - _MOSTLY_LABELLED) * image.record.region.area:
            region = LabelledRegion.of(
                aligned.inside, [*aligned.outside, *(entry.shape for entry in ignored)], aligned.size
            )
        if region is None or not 0 < region.share < _MOSTLY_LABELLED or self.settings.label_rules == 1:
            return image
        record = replace(image.record, labelled_locations=region.sample_locations(), labelled_share=region.share)
        return replace(image, record=record)

    def _count(self, images: list[SurveyedImage]) -> list[SurveyedImage]:
        return [self.limit_to_region(image, image.record.region) for image in images]

    def _check_ignored_ids(self, images: Iterable[LabelledImage], ids: Mapping[str, int]) -> None:
        """Log if `data.ignore` has a value that is neither one of `ids` nor the id of a declared category."""
        if self.settings.ignore and self.model is None:
            declared = {id(image.file.categories): image.file.categories for image in images}.values()
            known = {entry.name: entry.id for entries in declared for entry in entries} | dict(ids)
            if unknown := [value for value in self.settings.ignore if value not in known.values()]:
                listed = some((f"{number} ({name})" for name, number in known.items()), 20)
                reason = f"no category has the id {some(unknown)}; the data has {listed}"
                self.log.findings.append(UnusedSetting.of("ignore", reason))

    def _count_objects(self, image: AlignedImage) -> int:
        return len(self._locate(image))

    def _find(self, record: Record) -> AlignedImage:
        return self._by_files[record.ref, record.labels]

    def _get_objects(self, image: AlignedImage) -> Objects:
        return self._objects.get(image, lambda: self._make_objects(image))

    def _locate_in(self, record: Record, region: Window) -> np.ndarray:
        rows = self._locate(self._find(record))
        return rows[((rows[:, 1:3] >= region[:2]) & (rows[:, 1:3] < (region.bottom, region.right))).all(axis=1)]

    def annotations(self, record: Record) -> Any:
        return self._get_objects(self._find(record))

    def find_drawn_background(self, record: Record) -> Raster | None:
        return self._find(record).drawn_background

    def make_labels(self, record: Record, semantic: Raster | None) -> Labels:
        if self.counts_pixels:
            return Labels(semantic)
        image = self._find(record)
        return Labels(objects=self._get_objects(image), labelled=image.labelled)

    def open_class_indices(self, record: Record) -> tuple[Raster, Raster]:
        loaded = self._load(record)
        return loaded.image, loaded.semantic or self._paint(self._find(record))

    def limit_to_region(self, image: SurveyedImage, region: Window) -> SurveyedImage:
        if self.counts_pixels:
            return super().limit_to_region(image, region)
        classes, rows = len(self.schema.classes), self._locate_in(image.record, region)[:, :3].astype(np.int64)
        locations = {index: rows[rows[:, 0] == index, 1:] for index in np.unique(rows[:, 0]).tolist()}
        counts = ClassCounts(np.bincount(rows[:, 0], minlength=classes), np.zeros(classes), locations)
        return image.with_counts(counts, region)

    def measure_widths(self, images: Sequence[SurveyedImage]) -> np.ndarray:
        if self.counts_pixels:
            return super().measure_widths(images)
        located = ((self._locate_in(image.record, image.record.region), image.record.rescaling) for image in images)
        rows = np.concatenate([found * [1, 1, 1, np.sqrt(np.prod(factors))] for found, factors in located])
        by_class = (rows[rows[:, 0] == index, 3] for index in range(len(self.schema.classes)))
        return np.array([np.median(widths) if len(widths) else np.inf for widths in by_class])


def _find_view(image: LabelledImage, surveyed: SurveyedImage) -> str | None:
    shapes = (annotation.shape for annotation in image.labels.annotations)
    stated = next((shape.size for shape in shapes if isinstance(shape, RunCounts)), image.labels.size)
    size = surveyed.record.size
    return find_labelled_view(stated, size, surveyed.stored_size or size, surveyed.orientation)


def _align(
    image: LabelledImage, surveyed: SurveyedImage, view: str | None, default_view: str, log: FindingLog
) -> list[Annotation]:
    name, size = surveyed.record.name, surveyed.record.size
    if view == "either":
        view = default_view
        cause = f"Images rotated by EXIF whose labels fit either view: <n>. The {view} one is taken"
        log.add("warning", f"{cause}; choose with --set data.exif=upright or --set data.exif=stored.", name)
    elif view:
        log.add("note", f"Images rotated by EXIF whose labels were drawn on the {view} view: <n>.", name)
    if view != "stored":
        return geometry.fit_to_image(image.labels, image.file.path, size, name, log)
    size = surveyed.stored_size or size
    annotations = geometry.fit_to_image(image.labels, image.file.path, size, name, log)
    return geometry.rotate_upright(annotations, size, surveyed.orientation)


class ObjectReader(AnnotationReader):
    """Reads objects with their masks."""

    def survey(self, images: Sequence[LabelledImage]) -> SurveyResults:
        results = super().survey(images)
        if not self.counts_pixels:
            for image, aligned in self._aligned.items():
                aligned.annotations = [annotation for annotation in aligned.annotations if not annotation.is_stuff]
                if self.settings.coverage == "scribbles" and not aligned.is_complete:
                    aligned.annotations = grow_strokes(aligned.annotations, open_raster(image.ref), self.settings.bands)
        # The classes of masks are decided from their values.
        drawn = [aligned.annotations for image, aligned in self._aligned.items() if image.file.format != "masks"]
        everything = [annotation for annotations in drawn for annotation in annotations]
        everything = [annotation for annotation in everything if not self._marks_background(annotation)]
        ignore_unclassified(everything, self.settings, self.model, self.given, self.log)
        merge_numbered(drawn, self.settings, self.model, self.given, self.log)

        def describe(image: LabelledImage) -> tuple[list, Size]:
            return geometry.list_shapes(self._aligned[image].annotations), self._aligned[image].size

        def measure(image: LabelledImage) -> ScanResult:
            return {"measures": geometry.measure_shapes(*describe(image))}

        measured = scan_with_cache(
            list(self._aligned), lambda image: [to_key_bytes(describe(image))], measure, "", "Measuring labels"
        )
        for image, scanned in measured:
            aligned, surveyed = self._aligned[image], results[image]
            if isinstance(scanned, InputError):
                results[image] = scanned
            elif isinstance(surveyed, SurveyedImage):
                name, measures = surveyed.record.name, scanned["measures"]
                for entry in geometry.keep_visible(aligned.annotations, measures, aligned.size, name, self.log):
                    is_region = entry.annotation.category is IGNORED and not entry.annotation.crowd
                    # Box AP excuses any false box in a crowd's box, and that of a border is the whole image.
                    is_border = entry.window.area > max(Window.of(aligned.size).area / 2, 2 * entry.pixels)
                    is_large = entry.window.area > _MAX_CROWD_PIXELS
                    if is_region and (is_border or is_large) and self.settings.label_rules > 1:
                        aligned.outside.append(entry.shape)
                    else:
                        aligned.objects.append(entry)
                aligned.annotations = []
        return results

    def _marks_background(self, annotation: Annotation) -> bool:
        return self.settings.is_sparse and is_background(annotation.category.name)

    def _build_schema(self, images: Mapping[LabelledImage, AlignedImage]) -> None:
        annotations = [entry.annotation for image in images.values() for entry in image.objects]
        backgrounds = {entry.category.name for entry in annotations if self._marks_background(entry)}
        annotations = [entry for entry in annotations if entry.category.name not in backgrounds]
        ids = class_matching.number_categories((entry.category for entry in annotations if entry.shape), self.log)
        # Panoptic labels have no background. The regions of a corrected mask are not objects either, but it has one.
        originals = (aligned for image, aligned in images.items() if image.labels.origin != "corrected")
        has_stuff = any(entry.annotation.is_stuff for aligned in originals for entry in aligned.objects)
        if has_stuff:
            self.log.add_routine("Ignored", "Pixels of no segment are unlabelled, and ignored in training and scores.")
        if all(image.file.format == "masks" for image in images):
            if ids.keys() == {UNNAMED.name}:  # Their format has applied `data.ignore` to the objects' ids.
                self.settings = self.settings.model_copy(update={"ignore": None})
        else:
            self._check_ignored_ids(images, ids)
        if self.model is not None:
            self.schema = self.model
            self._class_of = class_matching.match_classes(ids, self.model, self.settings, self.given, self.log)
        elif self.counts_pixels and not has_stuff and (backgrounds or self.settings.coverage != "scribbles"):
            settings = class_matching.remove_background(self.settings, {entry.category for entry in annotations})
            schema, class_of = class_matching.make_object_schema(ids, settings, self.given)
            self.schema, self._class_of = class_matching.add_background(schema, class_of, self.log)
        else:
            self.schema, self._class_of = class_matching.make_object_schema(ids, self.settings, self.given)
        if self.schema.background is not None:
            self._class_of |= dict.fromkeys(backgrounds, self.schema.background)
        if self.counts_pixels and self.settings.coverage == "scribbles" and len(self.schema.classes) < 2:
            cause = f"all strokes have the class '{self.schema.names[0]}', so nothing shows what it is not"
            raise InputError(cause, "Draw strokes of the class `background` too.", self.given)
        boxed = dict.fromkeys(entry.category.name for entry in annotations if entry.category.name not in ids)
        boxed.pop(IGNORED.name, None)
        if self.model is not None:
            self._class_of |= dict.fromkeys(boxed.keys() & self.model.names, IGNORE)
            return
        if boxed:
            message = f"Categories that have only boxes are not classes, so they count as background: {some(boxed)}."
            option = format_option("data.ignore", ",".join(boxed))
            self.log.add("warning", f"{message} {option} leaves their boxes out.")
        # Many files may share one list of categories.
        declared = {id(image.file.categories): image.file.categories for image in images}.values()
        used = {*ids, *boxed, *backgrounds, *self.settings.ignore_names}
        if unused := dict.fromkeys(entry.name for entries in declared for entry in entries if entry.name not in used):
            self.log.add_routine("Class names", f"Categories without any object are not classes: {some(unused)}.")

    def _make_objects(self, image: AlignedImage) -> Objects:
        return geometry.make_objects(image.objects, image.size, self._class_of, len(self.schema.classes))

    def _locate(self, image: AlignedImage) -> np.ndarray:
        rows = []
        for entry in image.objects:
            index = self._class_of.get(entry.annotation.category.name, IGNORE)
            if index != IGNORE and not entry.annotation.crowd:
                rows.append((index, *entry.location, entry.pixels**0.5))
        located = np.array(rows, np.float64).reshape(-1, 4)
        return located if image.labelled is None else located[image.labelled.contains(located[:, 1:3])]

    def _paint(self, image: AlignedImage) -> Raster:
        return geometry.PaintedObjects(image.objects, image.size, self._class_of, self._fill(image), image.labelled)

    def _fill(self, image: AlignedImage) -> int:
        """Return the class index of unmarked pixels."""
        is_scribbled = self.settings.coverage == "scribbles" and not image.is_complete
        return IGNORE if is_scribbled or self.schema.background is None else self.schema.background

    def label_digests(self, records: Sequence[Record]) -> list[str]:
        def describe(image: AlignedImage) -> list[tuple[str, bool, Any]]:
            rows = [(entry.annotation.category.name, entry.annotation.crowd, entry.shape) for entry in image.objects]
            rows += [(LABELLED_REGION.name, False, shape) for shape in image.inside]
            return rows + [(IGNORED.name, False, shape) for shape in image.outside]

        def digest(image: AlignedImage) -> str:
            rows = []
            for name, crowd, shape in describe(image):
                runs = np.array(shape.to_rle(image.size), np.int64)
                rows.append((name, bool(crowd), hashlib.sha256(runs.tobytes()).hexdigest()))
            return short_digest(sorted(rows))

        def list_sources(image: AlignedImage) -> list[Path | bytes]:
            return [to_key_bytes((describe(image), image.size))]

        return cached_digests(list(map(self._find, records)), list_sources, digest, "", "Identifying labels")


class PaintedMaskReader(ObjectReader):
    """Reads objects as class indices."""

    counts_pixels = True

    def annotations(self, record: Record) -> Raster:
        return self._paint(self._find(record))

    def _count(self, images: list[SurveyedImage]) -> list[SurveyedImage]:
        classes = len(self.schema.classes)

        def list_sources(image: SurveyedImage) -> list[ImageRef | bytes]:
            aligned = self._find(image.record)
            painted = [
                (entry.shape, entry.annotation.crowd, self._class_of.get(entry.annotation.category.name))
                for entry in aligned.objects
            ]
            return [
                image.record.ref,
                to_key_bytes((image.record.name, painted, aligned.inside, aligned.outside, self._fill(aligned))),
            ]

        def count(image: SurveyedImage) -> ScanResult:
            record = image.record
            pixels = open_raster(record.ref) if image.statistics.sample.may_have_nodata else None
            return count_pixels(pixels, self.annotations(record), record.region, classes, record.name).to_cache()

        counted = []
        for image, scanned in scan_with_cache(images, list_sources, count, str(classes), "Painting labels"):
            if isinstance(scanned, InputError):
                raise scanned
            counted.append(image.with_counts(ClassCounts.from_cache(scanned)))
        return counted
