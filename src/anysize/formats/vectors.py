"""Placing the features of a vector file on the rasters that they cover. GeoJSON, Shapefile and GeoPackage share it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import (
    CLASS_ATTRIBUTES,
    UNNAMED,
    Annotation,
    AnnotationFile,
    Category,
    FindingLog,
    ImageAnnotations,
    choose_class_attribute,
    parse_category,
)
from anysize.formats.base import Match
from anysize.formats.class_attributes import NO_ATTRIBUTE, classify_by_attributes
from anysize.formats.drawn_objects import make_line, make_point, merge_groups
from anysize.formats.image_finder import find_split, has_label_word
from anysize.formats.image_matching import ImageMatcher, has_masks, list_name_words
from anysize.formats.index import FileIndex
from anysize.formats.land_cover import read_land_covers
from anysize.formats.map_rasters import MapRaster, MapRasters, list_numbers, reproject, to_pixels
from anysize.formats.masks.names import split_words
from anysize.formats.shapes import Polygons
from anysize.formats.web_tiles import find_web_tiles
from anysize.geometry import Size
from anysize.io.pictures import PictureSource

Geometry: TypeAlias = Any
"""A Shapely geometry. Shapely is imported only when a vector file is read."""

LONGITUDE_LATITUDE = "EPSG:4326"
REGION_NAME = re.compile(r"\b(aois?|rois?|extents?|(areas?|regions?) of interest|(study|labell?ed) (area|region)s?)\b")
# A Shapefile cuts the names of its fields to ten letters, and ArcGIS calls the number of a class `Classvalue`.
_CLASS_FIELDS = (*CLASS_ATTRIBUTES, "classifica", "category_i", "classvalue", "classtype")
_PREDICTED_FIELDS = {"calibrated_area", "touches_border"}


class Layer(NamedTuple):
    """Features in the coordinates of their file."""

    name: str
    crs: str | None
    """AUTHORITY:CODE or WKT, if the file states its system."""
    geometries: list[Geometry]
    attributes: list[dict[str, Any]]


@dataclass(eq=False)
class VectorFile(AnnotationFile):
    """The annotations of one layer."""

    layer: str = ""
    features: list[tuple[Annotation, dict[str, Any]]] = field(default_factory=list)
    """Each annotation with the attributes of its feature."""


class MasksPreferredError(InputError):
    """A vector file is not read, because the images have masks."""


def read_layers(layers: Sequence[Layer], match: Match, title: str) -> list[AnnotationFile]:
    """Place each layer on the raster that the file is named for, or else on every georeferenced raster."""
    index, path = match.index, match.path
    rasters = index.compute_once(MapRasters)
    paired = rasters.find_for(path)
    if paired is not None and _are_pixels_of_picture(layers, paired):
        paired = paired._replace(georeference=None)
    is_named_for_image = paired is not None and (
        paired.georeference is not None
        or set(list_name_words(paired.path.stem)) <= set(list_name_words(path.stem))
        or list_numbers(path.stem)
    )
    is_shared = not is_named_for_image or len(layers) > 1
    files: list[VectorFile] = []
    for layer in layers:
        features: list[tuple[Annotation, dict[str, Any]]] = []
        # A GeoPackage may have a layer for each tile.
        if len(layers) > 1 and (tile := _find_tile(layer.name, match)):
            images = list(_place(layer, read_categories(layer, None, match, is_final=False), [tile], match, features))
            index.locate(images, path, split_in_name=False)
            files.append(VectorFile(path, title, images, layer=layer.name, features=features))
            continue
        targets = [paired] if paired else rasters.sources
        are_web_tiles = not targets
        if are_web_tiles and index.settings.label_rules > 1 and (crs := _choose_system(layer)):
            targets = find_web_tiles(layer.geometries, crs, path, index)
            # Nothing says which tiles a vector file labels in full, while a mask does.
            if targets and index.task is None and index.compute_once(has_masks):
                cause = "the tiles of the web map have masks, which are read in place of this file"
                raise MasksPreferredError(cause, f"To read it, add --set data.format={title.lower()}.", path)
        # Where several files or layers cover the same rasters, there is commonly one for each class.
        is_class_name = not (list_numbers(layer.name) or has_label_word(layer.name) or find_split([layer.name]))
        categories = read_categories(layer, layer.name if is_shared and is_class_name else None, match, is_final=False)
        images = list(_place(layer, categories, targets, match, features))
        for image in images:
            if are_web_tiles and not image.annotations:
                image.missing_as = "background"
        images = [image for image in images if image.annotations or paired or are_web_tiles]
        index.locate(images, path, split_in_name=False)
        has_scores = bool(layer.attributes) and all("score" in attributes for attributes in layer.attributes)
        # The regions of a semantic model have no scores, but they have its measurements.
        has_scores |= any(attributes.keys() >= _PREDICTED_FIELDS for attributes in layer.attributes[:20])
        files.append(VectorFile(path, title, images, is_partial=is_shared, is_predicted=has_scores, layer=layer.name))
        files[-1].features = features
    has_geometry = any(not geometry.is_empty for layer in layers for geometry in layer.geometries)
    if has_geometry and not any(file.annotations for file in files):
        raise _explain_misplacement(paired, bool(rasters.sources), path)
    return list(files)


def _find_tile(name: str, match: Match) -> MapRaster | None:
    """Return the raster that has exactly this numbered name."""
    image = match.index.compute_once(ImageMatcher).find_same_name(name, match.path) if list_numbers(name) else None
    raster = match.index.compute_once(MapRasters).find_for(match.path.with_name(image.name)) if image else None
    return raster if raster and raster.path == image else None


def _are_pixels_of_picture(layers: Sequence[Layer], raster: MapRaster) -> bool:
    """Whether shapes were drawn in a program that did not read the world file of a PNG or a JPEG."""
    import shapely

    is_picture = raster.georeference is not None and raster.path.suffix.lower() in PictureSource.suffixes
    if not is_picture or any(layer.crs for layer in layers):
        return False
    corners = shapely.get_coordinates([geometry for layer in layers for geometry in layer.geometries])
    if not len(corners) or np.ptp(corners, axis=0).max() < 2 or shapely.intersects_xy(raster.footprint, corners).any():
        return False
    return bool(((corners >= 0) & (corners <= raster.size[::-1])).all(axis=1).mean() > 0.5)


def classify_features(files: Sequence[AnnotationFile], index: FileIndex) -> None:
    """If the layers have given only one class, look for classes in the attributes of all their features together."""
    layers = [file for file in files if isinstance(file, VectorFile) and not is_region_name(file.layer)]
    layers = [file for file in layers if file.features and not file.is_predicted]
    features = [feature for file in layers for feature in file.features]
    if index.settings.class_key is not None or not features:
        return
    rows = [row for _, row in features]
    if choose_class_attribute(rows, _CLASS_FIELDS, None, layers[0].path, FindingLog()) is not None:
        return
    if len({annotation.category for annotation, _ in features}) == 1:
        classify_by_attributes(features, layers[0].path, index.log)
    elif all(annotation.category.name == file.layer for file in layers for annotation, _ in file.features):
        choose_class_attribute(rows, (), None, layers[0].path, index.log)


def combine_layers(files: Sequence[AnnotationFile]) -> None:
    """Let vector files of several formats count as one format, unless they repeat each other's classes."""
    layers = [file for file in files if isinstance(file, VectorFile) and file.is_partial and not file.is_predicted]
    layers = [file for file in layers if not is_region_name(file.layer)]
    classes: dict[str, set[str]] = {}
    for file in layers if len({file.format for file in layers}) > 1 else ():
        classes.setdefault(file.format, set()).update(entry.category.name for entry in file.annotations)
    if classes and sum(map(len, classes.values())) == len(set().union(*classes.values())):
        for file in layers:
            file.format = " and ".join(sorted(classes))


def _explain_misplacement(paired: MapRaster | None, has_rasters: bool, path: Path) -> InputError:
    if paired is not None and paired.georeference is None:
        cause = f"none of its shapes lies on {paired.path}, which has no georeference"
        return InputError(cause, "Put the image's world file beside it, or use the GeoTIFF that was labelled.", path)
    if paired is None and not has_rasters:
        cause = "no image has its name, and there is no georeferenced image to lay it over"
        return InputError(cause, "Name the folder of the images with --set data.images=FOLDER.", path)
    cause = f"none of its shapes lies on {paired.path if paired else 'a georeferenced image of this folder'}"
    return InputError(cause, "Check its coordinate system, or name the rasters with --set data.images=FOLDER.", path)


def read_categories(layer: Layer, default: str | None, match: Match, is_final: bool = True) -> list[Category]:
    """Return each feature's class, or `default` if no attribute holds classes.

    Without `is_final`, the latter is not reported, since `classify_features` follows.
    """
    rows, asked, log = layer.attributes, match.index.settings.class_key, match.index.log
    if asked == NO_ATTRIBUTE:
        return [parse_category(default)] * len(rows)
    # A layer such as the outline of the labelled area has none of the attributes of the layers beside it.
    if is_region_name(layer.name) and not any((asked or "").lower() in map(str.lower, row) for row in rows):
        asked = None
    if not asked and match.index.settings.label_rules > 1:
        usual = choose_class_attribute(rows, _CLASS_FIELDS, None, match.path, FindingLog())
        if found := read_land_covers(rows, usual):
            choose_class_attribute(rows, found[:1], None, match.path, log)
            return found[1]
        if usual is None and not is_final:
            return [parse_category(default)] * len(rows)
    key = choose_class_attribute(rows, _CLASS_FIELDS, asked, match.path, log)
    if key is None:
        return [parse_category(default)] * len(layer.attributes)
    categories = [UNNAMED] * len(rows)
    for number, row in enumerate(rows):
        with log.skip_malformed(match.path):
            categories[number] = parse_category(row.get(key))
    return categories


def is_region_name(name: str) -> bool:
    """Whether the name has a word for the labelled region, such as `aoi`."""
    return bool(REGION_NAME.search(" ".join(split_words(name))))


def _choose_system(layer: Layer) -> str | None:
    """Return the layer's system. One that states none is in longitude and latitude if it can be."""
    import shapely

    corners = shapely.get_coordinates(np.array(layer.geometries, object))
    return layer.crs or (LONGITUDE_LATITUDE if (np.abs(corners) <= (360, 90)).all() else None)


def _place(
    layer: Layer,
    categories: Sequence[Category],
    rasters: Sequence[MapRaster],
    match: Match,
    features: list[tuple[Annotation, dict[str, Any]]],
) -> Iterator[ImageAnnotations]:
    """Yield the features that touch each raster, in its pixels. Each is also appended to `features`."""
    import shapely

    log = match.index.log
    geometries = np.array(layer.geometries, object)
    if match.index.settings.label_rules == 1:
        geometries[shapely.get_dimensions(geometries) < 2] = shapely.GeometryCollection()
    is_empty = shapely.is_empty(geometries)
    log.add("warning", "Features that have no geometry are left out: <n>.", match.path, int(is_empty.sum()))
    crs = _choose_system(layer)
    trees: dict[str | None, shapely.STRtree] = {}
    is_placed = is_empty.copy()
    for raster in rasters:
        if raster.georeference is None:
            message = "Images without a georeference, whose shapes are taken to be in pixels: <n>."
            log.add("note", message, raster.path)
            numbers, found = _select_in_pixels(geometries, raster, is_geographic=layer.crs is not None)
        else:
            system = raster.georeference.crs
            if system not in trees:
                trees[system] = shapely.STRtree(reproject(geometries, crs, system, match.path))
            numbers = np.sort(trees[system].query(raster.footprint, "intersects"))
            move = partial(to_pixels, georeference=raster.georeference)
            found = shapely.transform(trees[system].geometries[numbers], move)
        is_placed[numbers] = True
        if raster.georeference is not None and match.index.settings.label_rules > 1:
            is_kept = ~_find_slivers(found, raster.size)
            numbers, found = numbers[is_kept], found[is_kept]
        placed = [
            (annotation, layer.attributes[number])
            for number, geometry in zip(numbers.tolist(), found, strict=True)
            for annotation in make_annotations(geometry, categories[number], match)
        ]
        features += placed
        yield from _split_by_plane(placed, raster.path, match)
    log.add("note", "Features that lie outside the rasters are left out: <n>.", match.path, int((~is_placed).sum()))


def _split_by_plane(
    placed: Sequence[tuple[Annotation, dict[str, Any]]], image: Path, match: Match
) -> Iterator[ImageAnnotations]:
    """In a stack, the attributes `series`, `frame` and `z` say which plane a feature labels, as `predict` writes."""
    by_plane: dict[tuple[Any, ...], list[Annotation]] = defaultdict(list)
    for annotation, attributes in placed:
        indices = (attributes.get(name) for name in ("series", "frame", "z"))
        by_plane[tuple(index if isinstance(index, int) else None for index in indices)].append(annotation)
    names_planes = any(index is not None for indices in by_plane for index in indices)
    if not names_planes or not match.index.compute_once(MapRasters).list_stack(image):
        yield ImageAnnotations(image.name, [annotation for annotation, _ in placed], path=image)
        return
    for (series, t, z), annotations in by_plane.items():
        yield ImageAnnotations(image.name, annotations, path=image, series=series or 0, t=t, z=z)


def _find_slivers(geometries: np.ndarray, size: Size) -> np.ndarray:
    """Return (N,) bools for the polygons, in pixels, that lie beside an image and reach none of its pixel centres."""
    import shapely

    centres = shapely.box(0.5, 0.5, size[1] - 0.5, size[0] - 0.5)
    return (shapely.get_dimensions(geometries) == 2) & ~shapely.intersects(geometries, centres)


def _select_in_pixels(geometries: np.ndarray, raster: MapRaster, is_geographic: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the geometries that lie on an image without a georeference, and those geometries."""
    import shapely

    corners = shapely.get_coordinates(geometries)
    if len(corners) > 1 and is_geographic and np.ptp(corners, axis=0).max() < 1:
        return np.empty(0, int), geometries[:0]  # These are degrees, however well they fit on the image.
    if len(corners) and np.median(corners[:, 1]) < 0:
        # QGIS and ArcGIS show such an image below the origin.
        geometries = shapely.transform(geometries, lambda points: points * (1, -1))
    numbers = np.sort(shapely.STRtree(geometries).query(shapely.box(0, 0, *raster.size[::-1])))
    return numbers, geometries[numbers]


def make_annotations(geometry: Geometry, category: Category, match: Match) -> list[Annotation]:
    """Return one object for the polygons and lines of a geometry in pixels, and a keypoint for each of its points."""
    import shapely

    parts, lines, points, pending = [], [], [], [geometry]
    while pending:
        member = pending.pop()
        if isinstance(member, shapely.geometry.base.BaseMultipartGeometry):
            pending += shapely.get_parts(member)[::-1].tolist()
        elif member.is_empty:
            continue
        elif isinstance(member, shapely.Polygon):
            parts.append([shapely.get_coordinates(ring) for ring in shapely.get_rings(member)])
        elif isinstance(member, shapely.Point):
            # An annotation's keypoints have pixel centres at whole numbers.
            points.append(make_point(category, shapely.get_coordinates(member)[0] - 0.5))
        else:
            lines.append(make_line(category, shapely.get_coordinates(member), match))
    areas = [Annotation(category, Polygons(parts, by_centre=True))] if parts else []
    return merge_groups((0, annotation) for annotation in areas + lines) + points
