"""Vector files that outline the labelled region, such as `aoi.geojson`. They hold no class."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from anysize.formats.annotations import LABELLED_REGION, Annotation, AnnotationFile, FindingLog, ImageAnnotations
from anysize.formats.image_finder import find_split
from anysize.formats.masks.names import split_words
from anysize.formats.shapes import Polygons
from anysize.formats.vectors import REGION_NAME, VectorFile, is_region_name
from anysize.io.open import open_raster


def select_regions(files: Sequence[AnnotationFile], root: Path) -> list[VectorFile]:
    """Return the files whose name, or whose name and shapes, show that they outline the labelled region."""
    regions, doubtful = [], []
    for file in files:
        folder = "" if file.path.parent == root else file.path.parent.name
        if not (isinstance(file, VectorFile) and is_region_name(f"{folder} {file.layer}")):
            continue
        if _has_one_class_of_areas(file):
            if any(_is_only_region_name(name, file) for name in (file.layer, folder)):
                regions.append(file)
            elif is_region_name(" ".join(_list_words(file.layer, file))):
                doubtful.append(file)  # `north_aoi` may be a region, and `buildings_aoi` the buildings in one.
    labels: dict[Path | None, list[Annotation]] = defaultdict(list)
    for file in set(files).difference(regions, doubtful) if doubtful else ():
        for image in file.images:
            labels[image.path] += image.annotations
    return regions + [file for file in doubtful if _encloses_labels(file, labels)]


def _has_one_class_of_areas(file: AnnotationFile) -> bool:
    annotations = file.annotations
    are_areas = all(entry.shape and not entry.is_line for entry in annotations)
    return are_areas and len({entry.category for entry in annotations}) == 1


def _list_words(name: str, file: VectorFile) -> list[str]:
    """Return the words of a name without numbers, splits and the words of the images."""
    of_images = {word for image in file.images for word in split_words(Path(image.name).stem)}
    words = split_words(name)
    return [word for word in words if not (word in of_images or word.isdigit() or find_split([word]))]


def _is_only_region_name(name: str, file: VectorFile) -> bool:
    return is_region_name(name) and bool(REGION_NAME.fullmatch(" ".join(_list_words(name, file))))


def _encloses_labels(file: VectorFile, labels: dict[Path | None, list[Annotation]]) -> bool:
    """Whether at least half of the other shapes and points on the file's images begin inside its polygons."""
    import shapely

    inside = total = 0
    for image in file.images:
        shapes = (entry.shape for entry in image.annotations if isinstance(entry.shape, Polygons))
        tree = shapely.STRtree([shapely.Polygon(part[0]) for shape in shapes for part in shape.parts])
        corners = [corner for entry in labels[image.path] for corner in _list_first_corners(entry)]
        inside += len(set(tree.query(shapely.points(np.reshape(corners, (-1, 2))), "intersects")[0]))
        total += len(corners)
    return 0 < total <= 2 * inside


def _list_first_corners(annotation: Annotation) -> list[np.ndarray]:
    if isinstance(annotation.shape, Polygons):
        return [ring[0] for part in annotation.shape.parts[:1] for ring in part[:1] if len(ring)]
    return [] if annotation.points is None else list(annotation.points[:1, :2])


def add_regions(files: Sequence[AnnotationFile], regions: Sequence[VectorFile], log: FindingLog) -> None:
    """Add the regions to the labels of the images that they cover."""
    if not regions:
        return
    by_image: dict[Path | None, list[ImageAnnotations]] = defaultdict(list)
    for region in regions:
        log.add("note", "Only the area inside these outlines is taken to be labelled.", region.path)
        for image in region.images:
            by_image[image.path].append(image)
    # A region that is laid over all rasters limits the layers beside it. Other folders may be wholly labelled.
    limited = {region.path.parent for region in regions if region.is_partial}
    layers = [file for file in files if isinstance(file, VectorFile) and file.is_partial and not file.is_predicted]
    listed = {image.path for file in files for image in file.images}
    for path in by_image.keys() - listed if layers else ():
        layers[0].images.append(replace(by_image[path][0], annotations=[]))
    for file in files:
        is_limited = isinstance(file, VectorFile) and file.path.parent in limited
        for image in file.images:
            if image.path in by_image:
                outlines = (entry for found in by_image[image.path] for entry in found.annotations)
                image.annotations = [*image.annotations, *(_as_region(entry, image) for entry in outlines)]
            elif is_limited:
                image.annotations, image.is_unlabelled = [], True


def _as_region(outline: Annotation, image: ImageAnnotations) -> Annotation:
    shape = outline.shape
    if image.is_normalised and image.path and isinstance(shape, Polygons):
        size = open_raster(image.path).size[::-1]
        shape = replace(shape, parts=[[ring / size for ring in part] for part in shape.parts])
    return Annotation(LABELLED_REGION, shape)
