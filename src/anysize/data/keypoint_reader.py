"""The reader that turns annotations into objects with keypoints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from anysize.data import annotation_geometry as geometry
from anysize.data import class_matching
from anysize.data.annotation_readers import AlignedImage, AnnotationReader
from anysize.data.dataset import Record
from anysize.data.history import short_digest
from anysize.data.point_groups import group_points
from anysize.data.selection import LabelledImage
from anysize.formats.annotations import IGNORED, Annotation, Category, FindingLog, list_track_ids
from anysize.formats.rle import RLE
from anysize.formats.shapes import Bitmap
from anysize.structures import IGNORE
from anysize.structures.keypoints import OUTSIDE, Keypoints, LabelledObject, names_of
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster

_DOT_RADIUS_DIVISOR = 200
"""When an image is split by region, keypoints are painted with a radius of its long side divided by this."""


class KeypointReader(AnnotationReader):
    """Reads objects with their keypoints."""

    def _build_schema(self, images: Mapping[LabelledImage, AlignedImage]) -> None:
        used = {entry.category for image in images.values() for entry in image.annotations}
        self._check_ignored_ids(images, {entry.name: entry.id for entry in used if entry.id is not None})
        for image in images.values() if self.settings.label_rules > 1 else ():
            ignored = [entry for entry in image.annotations if self._is_ignored(entry)]
            image.outside = list(filter(None, geometry.list_shapes(ignored)))
            image.annotations = [entry for entry in image.annotations if not self._is_ignored(entry)]
        by_image = [image.annotations for image in images.values()]
        group_points(dict(zip(images, by_image, strict=True)), self.settings.label_rules, self.log)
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

    def _is_ignored(self, annotation: Annotation) -> bool:
        return annotation.category is IGNORED or annotation.category.id in (self.settings.ignore or ())

    def _make_objects(self, image: AlignedImage) -> Objects:
        known = [category.name for category in self._names.categories]
        objects, classes, kept = [], [], []
        for annotation in image.annotations:
            if annotation.category.name in self._expected and len((entry := self._complete(annotation)).names):
                objects.append(entry)
                kept.append(annotation)
                classes.append(class_matching.find_name(annotation.category.name, known) or 0)
        points = Keypoints.of(objects, self._names, image.size, visible_only=self.settings.visible_only)
        if image.labelled is not None:
            present, visibility = np.flatnonzero(points.present), points.visibility.copy()
            visibility[present[~image.labelled.contains(_find_pixels(points[present], image))]] = OUTSIDE
            points = replace(points, visibility=visibility)
        return replace(Objects.of_keypoints(points, classes), track_ids=list_track_ids(kept))

    def _complete(self, annotation: Annotation) -> LabelledObject:
        """Return the object with its category's keypoints, less the absent ones. Those not given are unlabelled."""
        names = self._index_of.keys() - annotation.absent_points
        absent = [self._index_of[name] for name in annotation.absent_points if name in self._index_of]
        known = [number for number, name in enumerate(annotation.point_names) if name in names]
        indices = [self._index_of[annotation.point_names[number]] for number in known]
        expected = [] if annotation.is_ungrouped else self._expected[annotation.category.name]
        missing = [index for index in expected if index not in indices + absent]
        rows = np.zeros((0, 3)) if annotation.points is None else annotation.points[known]
        rows = np.concatenate([rows, np.zeros((len(missing), 3))])
        box = None if annotation.box is None else tuple(annotation.box.ravel().tolist())
        return LabelledObject(
            indices + missing, rows[:, :2], np.ceil(rows[:, 2]).astype(np.int64), box, annotation.area
        )

    def _get_points(self, image: AlignedImage) -> Keypoints:
        points = self._get_objects(image).keypoints
        assert points is not None
        return points

    def _get_counted_points(self, image: AlignedImage) -> Keypoints:
        points = self._get_points(image)
        return points[points.present & (points.channels >= 0)]

    def annotations(self, record: Record) -> Keypoints:
        return self._get_points(self._find(record))

    def _count_objects(self, image: AlignedImage) -> int:
        return len(np.unique(self._get_counted_points(image).objects))

    def _locate(self, image: AlignedImage) -> np.ndarray:
        points = self._get_counted_points(image)
        pixels = _find_pixels(points, image)
        return np.column_stack([points.channels, pixels, np.where(points.areas > 0, points.areas**0.5, np.inf)])

    def _paint(self, image: AlignedImage) -> Raster:
        """Paint each point as a small square of its channel."""
        radius = max(image.size) // _DOT_RADIUS_DIVISOR
        square = np.ones((2 * radius + 1, 2 * radius + 1), bool)
        dots = [
            Annotation(Category(str(channel)), Bitmap(RLE.from_mask(square, row - radius, column - radius)))
            for channel, row, column in self._locate(image)[:, :3].astype(np.int64)
        ]
        measures = geometry.measure_shapes(geometry.list_shapes(dots), image.size)
        class_of = {str(channel): channel for channel in range(len(self.schema.classes))}
        objects = geometry.keep_visible(dots, measures, image.size, "", FindingLog())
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


def _find_pixels(points: Keypoints, image: AlignedImage) -> np.ndarray:
    """Return the (P, 2) pixels, as (row, column), of points that are in the image."""
    return np.minimum(np.floor(points.positions[:, ::-1]), np.subtract(image.size, 1))
