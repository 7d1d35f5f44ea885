"""The readers that turn annotations into objects, into class indices, or into keypoints."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from anysize.data import annotation_geometry as geometry
from anysize.data import class_matching
from anysize.data.dataset import Record
from anysize.data.history import cached_digests, short_digest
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
from anysize.findings import some
from anysize.formats.annotations import UNNAMED, Annotation, Category, FindingLog
from anysize.formats.masks.class_pixels import ClassCounts, count_pixels
from anysize.formats.rle import RLE
from anysize.formats.shapes import Bitmap, RunCounts
from anysize.geometry import Size, Window
from anysize.io.memory import ByteCache
from anysize.io.open import open_raster
from anysize.io.scan_cache import ScanResult, scan_with_cache, to_key_bytes
from anysize.io.source import ImageRef
from anysize.progress import track
from anysize.structures import IGNORE, Labels
from anysize.structures.keypoints import Keypoints, LabelledObject, names_of
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster

_CACHED_IMAGES = 4096
_DOT_RADIUS_DIVISOR = 200
"""When an image is split by region, keypoints are painted with a radius of its long side divided by this."""


@dataclass(eq=False)
class _AlignedImage:
    """An image's annotations in its upright, continuous coordinates."""

    size: Size
    annotations: list[Annotation]
    objects: list[geometry.MeasuredObject] = field(default_factory=list)


class AnnotationReader(LabelReader):
    """The base of the three readers. Annotations are converted to masks or keypoints only on demand."""

    counts_pixels = False

    @abstractmethod
    def _build_schema(self, images: Mapping[LabelledImage, _AlignedImage]) -> None: ...

    @abstractmethod
    def _make_objects(self, image: _AlignedImage) -> Objects: ...

    @abstractmethod
    def _locate(self, image: _AlignedImage) -> np.ndarray:
        """Return (N, 4) float: the class, row, column and width of each object or point that counts."""

    @abstractmethod
    def _paint(self, image: _AlignedImage) -> Raster:
        """Return the labels as class indices."""

    def survey(self, images: Sequence[LabelledImage]) -> SurveyResults:
        results, _ = survey_images(images, self.root, len(images))
        readable = {image: result for image, result in results.items() if isinstance(result, SurveyedImage)}
        views = {image: _find_view(image, surveyed) for image, surveyed in readable.items()}
        default_view = choose_default_view(self.settings.exif, views.values())
        self._aligned: dict[LabelledImage, _AlignedImage] = {}
        # This is not done in threads: it is many small steps, and they all add to one log.
        for image in track(list(readable), "Fitting labels"):
            try:
                annotations = _align(image, readable[image], views[image], default_view, self.log)
                self._aligned[image] = _AlignedImage(readable[image].record.size, annotations)
            except InputError as error:
                results[image] = error
        return results

    def count_classes(self, images: Mapping[LabelledImage, SurveyedImage]) -> list[SurveyedImage]:
        aligned = {image: self._aligned.pop(image) for image in images}
        self._by_files = {(images[image].record.ref, image.file.path): entry for image, entry in aligned.items()}
        self._objects = ByteCache[Objects](_CACHED_IMAGES, lambda _: 1)
        self._build_schema(aligned)
        self.object_count = sum(map(self._count_objects, aligned.values()))
        return self._count(list(images.values()))

    def _count(self, images: list[SurveyedImage]) -> list[SurveyedImage]:
        return [self.limit_to_region(image, image.record.region) for image in images]

    def _count_objects(self, image: _AlignedImage) -> int:
        return len(self._locate(image))

    def _find(self, record: Record) -> _AlignedImage:
        return self._by_files[record.ref, record.labels]

    def _get_objects(self, image: _AlignedImage) -> Objects:
        return self._objects.get(image, lambda: self._make_objects(image))

    def _locate_in(self, record: Record, region: Window) -> np.ndarray:
        rows = self._locate(self._find(record))
        return rows[((rows[:, 1:3] >= region[:2]) & (rows[:, 1:3] < (region.bottom, region.right))).all(axis=1)]

    def annotations(self, record: Record) -> Any:
        return self._get_objects(self._find(record))

    def make_labels(self, record: Record, semantic: Raster | None) -> Labels:
        return Labels(semantic) if self.counts_pixels else Labels(objects=self._get_objects(self._find(record)))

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
        rows = np.concatenate([self._locate_in(image.record, image.record.region) for image in images])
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
        log.add("warning", f"{cause}; --set data.exif=upright or stored chooses.", name)
    elif view:
        log.add("note", f"Images rotated by EXIF whose labels were drawn on the {view} view: <n>.", name)
    if view != "stored":
        return geometry.fit_to_image(image, size, name, log)
    size = surveyed.stored_size or size
    return geometry.rotate_upright(geometry.fit_to_image(image, size, name, log), size, surveyed.orientation)


class ObjectReader(AnnotationReader):
    """Reads objects with their masks."""

    def survey(self, images: Sequence[LabelledImage]) -> SurveyResults:
        results = super().survey(images)
        if not self.counts_pixels:
            for aligned in self._aligned.values():
                aligned.annotations = [annotation for annotation in aligned.annotations if not annotation.is_stuff]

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
                name = surveyed.record.name
                aligned.objects = geometry.keep_visible(aligned.annotations, scanned["measures"], name, self.log)
                aligned.annotations = []
        return results

    def _build_schema(self, images: Mapping[LabelledImage, _AlignedImage]) -> None:
        annotations = [entry.annotation for image in images.values() for entry in image.objects]
        ids = class_matching.number_categories((entry.category for entry in annotations if entry.shape), self.log)
        # Panoptic labels have no background. The regions of a corrected mask are not objects either, but it has one.
        originals = (aligned for image, aligned in images.items() if image.labels.origin != "corrected")
        has_stuff = any(entry.annotation.is_stuff for aligned in originals for entry in aligned.objects)
        if has_stuff:
            self.log.add("note", "Pixels of no segment are unlabelled, and ignored in loss and scores.")
        if self.model is not None:
            self.schema = self.model
            self._class_of = class_matching.match_classes(ids, self.model, self.settings, self.given, self.log)
            return
        if self.counts_pixels and not has_stuff:
            settings = class_matching.remove_background(self.settings, {entry.category for entry in annotations})
            schema, class_of = class_matching.make_object_schema(ids, settings, self.given)
            self.schema, self._class_of = class_matching.add_background(schema, class_of, self.log)
        else:
            self.schema, self._class_of = class_matching.make_object_schema(ids, self.settings, self.given)
        # Many files may share one list of categories.
        declared = {id(image.file.categories): image.file.categories for image in images}.values()
        if unused := dict.fromkeys(entry.name for entries in declared for entry in entries if entry.name not in ids):
            self.log.add("note", f"Categories without any object are not classes: {some(unused)}.")

    def _make_objects(self, image: _AlignedImage) -> Objects:
        return geometry.make_objects(image.objects, image.size, self._class_of, len(self.schema.classes))

    def _locate(self, image: _AlignedImage) -> np.ndarray:
        rows = []
        for entry in image.objects:
            index = self._class_of.get(entry.annotation.category.name, IGNORE)
            if index != IGNORE and not entry.annotation.crowd:
                rows.append((index, *entry.location, entry.pixels**0.5))
        return np.array(rows, np.float64).reshape(-1, 4)

    def _paint(self, image: _AlignedImage) -> Raster:
        background = IGNORE if self.schema.background is None else self.schema.background
        return geometry.PaintedObjects(image.objects, image.size, self._class_of, background)

    def label_digests(self, records: Sequence[Record]) -> list[str]:
        def describe(image: _AlignedImage) -> list[tuple[str, bool, Any]]:
            return [(entry.annotation.category.name, entry.annotation.crowd, entry.shape) for entry in image.objects]

        def digest(image: _AlignedImage) -> str:
            rows = []
            for name, crowd, shape in describe(image):
                runs = np.array(shape.to_rle(image.size), np.int64)
                rows.append((name, bool(crowd), hashlib.sha256(runs.tobytes()).hexdigest()))
            return short_digest(sorted(rows))

        def list_sources(image: _AlignedImage) -> list[Path | bytes]:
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
            painted = [
                (entry.shape, entry.annotation.crowd, self._class_of.get(entry.annotation.category.name))
                for entry in self._find(image.record).objects
            ]
            return [image.record.ref, to_key_bytes((image.record.name, painted, self.schema.background))]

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


class KeypointReader(AnnotationReader):
    """Reads objects with their keypoints."""

    def _build_schema(self, images: Mapping[LabelledImage, _AlignedImage]) -> None:
        by_image = [image.annotations for image in images.values()]
        _group_single_points(by_image, self.log)
        all_annotations = (annotation for annotations in by_image for annotation in annotations)
        categories, pairs = class_matching.collect_point_categories(all_annotations, self.given, self.log)
        category_names = {category.name for category in categories}
        one_object = all(
            sum(entry.category.name in category_names for entry in annotations) <= 1 for annotations in by_image
        )
        self.schema = self.model or class_matching.make_point_schema(
            categories, pairs, one_object, self.settings, self.log
        )
        assert self.schema.keypoints is not None
        self._names = self.schema.keypoints
        self._index_of = class_matching.match_point_names(names_of(categories), self._names, self.given, self.log)
        never_labelled = [index for index in range(len(self._names.names)) if index not in self._index_of.values()]
        self._expected = {
            category.name: [self._index_of[name] for name in category.keypoints if name in self._index_of]
            + never_labelled
            for category in categories
        }
        """For each category, the indices of the keypoints that each of its objects has, labelled or not."""

    def _make_objects(self, image: _AlignedImage) -> Objects:
        known = [category.name for category in self._names.categories]
        objects, classes = [], []
        for annotation in image.annotations:
            if annotation.category.name in self._expected and len((entry := self._complete(annotation)).names):
                objects.append(entry)
                classes.append(class_matching.find_name(annotation.category.name, known) or 0)
        points = Keypoints.of(objects, self._names, image.size, visible_only=self.settings.visible_only)
        return Objects.of_keypoints(points, classes)

    def _complete(self, annotation: Annotation) -> LabelledObject:
        """Return the object with every keypoint of its category. Those that the file leaves out are unlabelled."""
        known = [number for number, name in enumerate(annotation.point_names) if name in self._index_of]
        indices = [self._index_of[annotation.point_names[number]] for number in known]
        expected = [] if annotation.is_ungrouped else self._expected[annotation.category.name]
        missing = [index for index in expected if index not in indices]
        rows = np.zeros((0, 3)) if annotation.points is None else annotation.points[known]
        rows = np.concatenate([rows, np.zeros((len(missing), 3))])
        box = None if annotation.box is None else tuple(annotation.box.ravel().tolist())
        return LabelledObject(
            indices + missing, rows[:, :2], np.ceil(rows[:, 2]).astype(np.int64), box, annotation.area
        )

    def _get_points(self, image: _AlignedImage) -> Keypoints:
        points = self._get_objects(image).keypoints
        assert points is not None
        return points

    def _get_counted_points(self, image: _AlignedImage) -> Keypoints:
        points = self._get_points(image)
        return points[points.present & (points.channels >= 0)]

    def annotations(self, record: Record) -> Keypoints:
        return self._get_points(self._find(record))

    def _count_objects(self, image: _AlignedImage) -> int:
        return len(np.unique(self._get_counted_points(image).objects))

    def _locate(self, image: _AlignedImage) -> np.ndarray:
        points = self._get_counted_points(image)
        pixels = np.minimum(np.floor(points.positions[:, ::-1]), np.subtract(image.size, 1))
        return np.column_stack([points.channels, pixels, np.where(points.areas > 0, points.areas**0.5, np.inf)])

    def _paint(self, image: _AlignedImage) -> Raster:
        """Paint each point as a small square of its channel."""
        radius = max(image.size) // _DOT_RADIUS_DIVISOR
        square = np.ones((2 * radius + 1, 2 * radius + 1), bool)
        dots = [
            Annotation(Category(str(channel)), Bitmap(RLE.from_mask(square, row - radius, column - radius)))
            for channel, row, column in self._locate(image)[:, :3].astype(np.int64)
        ]
        measures = geometry.measure_shapes(geometry.list_shapes(dots), image.size)
        class_of = {str(channel): channel for channel in range(len(self.schema.classes))}
        objects = geometry.keep_visible(dots, measures, "", FindingLog())
        return geometry.PaintedObjects(objects, image.size, class_of, IGNORE)

    def label_digests(self, records: Sequence[Record]) -> list[str]:
        digests = []
        for points in map(self.annotations, records):
            by_object: dict[int, list[tuple[float, ...]]] = {}
            # Adding 0.0 turns -0.0 into 0.0.
            rows = np.column_stack([points.names, points.visibility, np.nan_to_num(points.positions).round(2) + 0.0])
            for number, row in zip(points.objects.tolist(), rows.tolist(), strict=True):
                by_object.setdefault(number, []).append(tuple(row))
            digests.append(short_digest(sorted(map(sorted, by_object.values()))))
        return digests


def _group_single_points(images: Sequence[list[Annotation]], log: FindingLog) -> None:
    """Make each image's ungrouped points one object, if some image has several and no image has a name twice."""
    ungrouped = [[annotation for annotation in annotations if annotation.is_ungrouped] for annotations in images]
    repeats_a_name = any(len({point.point_names for point in points}) < len(points) for points in ungrouped)
    if repeats_a_name or all(len(points) < 2 for points in ungrouped):
        return
    log.add("note", "No image has two ungrouped points of one name, so the points of an image are taken as one object.")
    for annotations, points in zip(images, ungrouped, strict=True):
        if points:
            rows = np.concatenate([point.points for point in points if point.points is not None])
            whole = Annotation(UNNAMED, point_names=tuple(point.point_names[0] for point in points), points=rows)
            annotations[:] = [*(annotation for annotation in annotations if not annotation.is_ungrouped), whole]
