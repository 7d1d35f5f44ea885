"""GeoJSON polygons. They are read into the pixels of the rasters that they cover, and written in map coordinates."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import (
    CLASS_ATTRIBUTES,
    Annotation,
    AnnotationFile,
    Category,
    ImageAnnotations,
    choose_class_attribute,
    parse_category,
)
from anysize.formats.base import Format, ImageResult, Match, write_json
from anysize.formats.image_finder import ImageFinder, find_split, has_label_word
from anysize.formats.index import FileIndex
from anysize.formats.shapes import Polygons, parse_points
from anysize.geometry import Size
from anysize.io.open import is_tiff, open_stored
from anysize.structures import Schema
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from anysize.structures.raster import Georeference

_LONGITUDE_LATITUDE = 4326
_PIXEL_COORDINATES = Georeference(None, (1, 0, 0, 0, 1, 0))

_Feature = tuple[Category, list[list[np.ndarray]]]
"""A category, and polygons as lists of rings in the file's coordinates."""


class GeoJson(Format):
    title = "GeoJSON"
    locates_images = True

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return (Match(index, *found) for found in index.claim_json("Feature", _is_geojson))

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path, content = match.index, match.path, match.content
        entries = content
        if isinstance(content, dict):
            entries = [content] if content["type"] == "Feature" else content["features"]
        properties = [entry.get("properties") or {} for entry in entries]
        key = choose_class_attribute(properties, CLASS_ATTRIBUTES, index.settings.class_key, path, index.log)
        raster = index.compute_once(_Rasters).find_for(path)
        # Where several files cover the same rasters, there is commonly one for each class.
        is_named_for_class = not (
            key or raster or _numbers_in_name(path) or has_label_word(path.stem) or find_split([path.stem])
        )
        features: list[_Feature] = []
        for entry, attributes in zip(entries, properties, strict=True):
            with index.log.skip_malformed(path):
                if parts := list(_read_polygons(entry["geometry"])):
                    features.append((parse_category(path.stem if is_named_for_class else attributes.get(key)), parts))
                else:
                    index.log.add("warning", "Features that are not polygons are left out: <n>.", path)
        images = _place_on_rasters(features, raster, match)
        index.locate(images, path, split_in_name=False)
        has_scores = bool(entries) and all("score" in attributes for attributes in properties)
        return [AnnotationFile(path, self.title, images, is_partial=raster is None, is_predicted=has_scores)]

    def write(self, results: Sequence[ImageResult], schema: Schema, folder: Path) -> None:
        for name, image, labels in results:
            if labels.objects is not None:
                rows = ({"class": schema.classes[index].name} for index in labels.objects.classes)
                write_outlines((folder / name).with_suffix(".geojson"), labels.objects, rows, image.georeference)


def _is_geojson(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else content
    return isinstance(first, dict) and first.get("type") in ("FeatureCollection", "Feature")


class _Rasters:
    """The rasters of a dataset. Each is opened once, however many files cover it."""

    def __init__(self, index: FileIndex) -> None:
        self._finder: ImageFinder = index.finder
        self._headers: dict[Path, tuple[Georeference | None, Size]] = {}

    @cached_property
    def _by_numbers(self) -> dict[tuple[str, ...], list[Path]]:
        groups: dict[tuple[str, ...], list[Path]] = {}
        for path in filter(is_tiff, self._finder.images):
            if not self._finder.is_label_folder(path.parent):
                groups.setdefault(_numbers_in_name(path), []).append(path)
        return groups

    def find_for(self, path: Path) -> Path | None:
        """Return the raster that has the file's name, or else the only one with the same numbers in its name."""
        image = ImageAnnotations(f"{path.stem}.tif", split=find_split(path.parts[-3:-1]))
        finder = self._finder if self._finder.images else self._finder.parent_finder
        finder.locate([image], path)
        numbered = self._by_numbers.get(_numbers_in_name(path), []) if _numbers_in_name(path) else []
        return image.path or (numbered[0] if len(numbered) == 1 else None)

    def find_georeferenced(self) -> list[Path]:
        return [path for paths in self._by_numbers.values() for path in paths if self.read_header(path)[0]]

    def read_header(self, path: Path) -> tuple[Georeference | None, Size]:
        if path not in self._headers:
            raster = open_stored(path).raster
            self._headers[path] = raster.georeference, raster.size
        return self._headers[path]


def _place_on_rasters(features: list[_Feature], raster: Path | None, match: Match) -> list[ImageAnnotations]:
    """Convert the features to pixel coordinates of `raster`, or else of each georeferenced raster that they touch."""
    index, path, content = match.index, match.path, match.content
    rasters = index.compute_once(_Rasters)
    corners = np.concatenate([np.empty((0, 2)), *(ring for _, parts in features for part in parts for ring in part)])
    ends = np.cumsum([0, *(sum(len(ring) for part in parts for ring in part) for _, parts in features)])
    code = _read_epsg_code(content.get("crs") if isinstance(content, dict) else None, corners)
    images, projected, is_placed = [], {}, np.zeros(len(features), bool)
    for image in [raster] if raster else rasters.find_georeferenced():
        georeference, size = rasters.read_header(image)
        if georeference is None:
            message = "Images without a georeference, whose GeoJSON is taken to be in pixels: <n>."
            index.log.add("note", message, image)
            pixels = corners
        else:
            if georeference.crs not in projected:
                projected[georeference.crs] = _reproject(corners, code, georeference.crs, path)
            pixels = _to_pixels(projected[georeference.crs], georeference)
        low, high = (extreme.reduceat(pixels, ends[:-1]) for extreme in (np.minimum, np.maximum))
        is_inside = ((high > 0) & (low < size[::-1]) & np.isfinite(high - low)).all(axis=1)
        annotations = []
        for number in np.flatnonzero(is_inside):
            category, parts = features[number]
            ring_ends = np.cumsum([len(ring) for part in parts for ring in part])
            rings = iter(np.split(pixels[ends[number] : ends[number + 1]].copy(), ring_ends))
            shape = Polygons([[next(rings) for _ in part] for part in parts], by_centre=True)
            annotations.append(Annotation(category, shape))
        if annotations or raster:
            images.append(ImageAnnotations(image.name, annotations, path=image))
        is_placed |= is_inside
    if features and not is_placed.any():
        cause = f"none of its polygons lies on {raster or 'a georeferenced TIFF of this folder'}"
        raise InputError(cause, "Check the file's crs, or name the rasters with --set data.images=FOLDER.", path)
    index.log.add("note", "Features that lie outside the rasters are left out: <n>.", path, int((~is_placed).sum()))
    return images


def _numbers_in_name(path: Path) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", path.stem))


def _read_polygons(geometry: dict[str, Any] | None) -> Iterator[list[np.ndarray]]:
    if not geometry:
        return
    if geometry["type"] == "GeometryCollection":
        for member in geometry["geometries"]:
            yield from _read_polygons(member)
    elif geometry["type"] in ("Polygon", "MultiPolygon"):
        for polygon in [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]:
            if rings := [parse_points([position[:2] for position in ring]) for ring in polygon if ring]:
                yield rings


def _read_epsg_code(crs: dict[str, Any] | None, corners: np.ndarray) -> int | None:
    """Return the file's EPSG code, or None for the raster's system. GDAL never gets the name: it would follow a URL."""
    if not crs:
        return _LONGITUDE_LATITUDE if (np.abs(corners) <= (360, 90)).all() else None
    name = str(crs["properties"].get("name") or f"EPSG:{crs['properties']['code']}")
    if re.search(r"CRS:?84$", name, re.IGNORECASE):
        return _LONGITUDE_LATITUDE
    if match := re.search(r"EPSG\b.*?(\d{4,6})$", name[:200], re.IGNORECASE):
        return int(match[1])
    raise ValueError(f"its crs '{name}' is not an EPSG code")


def _reproject(corners: np.ndarray, code: int | None, wkt: str | None, path: Path) -> np.ndarray:
    if code is None or wkt is None or not len(corners):
        return corners
    import rasterio
    from rasterio.warp import transform

    try:
        with rasterio.Env():
            return np.column_stack(transform(rasterio.CRS.from_epsg(code), rasterio.CRS.from_wkt(wkt), *corners.T))
    except Exception as error:  # GDAL's errors have no public base class.
        cause = f"its coordinates cannot be transformed from EPSG:{code} into the raster's system ({error})"
        raise InputError(cause, "Check the file's crs; longitude comes before latitude.", path) from error


def _to_pixels(points: np.ndarray, georeference: Georeference) -> np.ndarray:
    matrix = np.reshape(georeference.transform, (2, 3))
    with np.errstate(invalid="ignore"):
        return (points - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T


def to_map(points: np.ndarray, georeference: Georeference) -> np.ndarray:
    """Return image points (..., 2), as (x, y) with pixel centres at +0.5, in map coordinates."""
    matrix = np.reshape(georeference.transform, (2, 3))
    return points @ matrix[:, :2].T + matrix[:, 2]


def write_features(path: Path, features: Iterable[dict[str, Any]], georeference: Georeference | None) -> Path:
    """Write a feature collection. It names its coordinate system, unless that is longitude and latitude."""
    import rasterio

    members: dict[str, Any] = {"type": "FeatureCollection"}
    with rasterio.Env():  # Otherwise GDAL is set up anew for each feature.
        if georeference is not None and georeference.crs is not None:
            code = rasterio.CRS.from_wkt(georeference.crs).to_epsg(confidence_threshold=100)
            if code != _LONGITUDE_LATITUDE:
                name = georeference.crs if code is None else f"urn:ogc:def:crs:EPSG::{code}"
                members["crs"] = {"type": "name", "properties": {"name": name}}
        return write_json(path, members, "features", features)


def trace_outlines(
    objects: Objects, rows: Iterable[dict[str, Any]], georeference: Georeference | None
) -> Iterator[dict[str, Any]]:
    """Yield each object's outline, with its row as properties. Without a georeference, coordinates are pixels."""
    for row, mask in zip(rows, objects.patches(), strict=True):
        yield {"type": "Feature", "properties": row, "geometry": _trace(mask, georeference or _PIXEL_COORDINATES)}


def write_outlines(
    path: Path, objects: Objects, rows: Iterable[dict[str, Any]], georeference: Georeference | None
) -> Path:
    return write_features(path, trace_outlines(objects, rows, georeference), georeference)


def _trace(mask: CroppedMask, georeference: Georeference) -> dict[str, Any]:
    """Return the outline along the pixels' edges. Outer rings run anticlockwise, and those of holes clockwise."""
    from rasterio.features import shapes

    a, b, _, d, e, _ = georeference.transform
    determinant = a * e - b * d  # It is negative if the transform reverses the direction of a ring.
    polygons = []
    for shape, _ in shapes(mask.mask.astype(np.uint8), mask=mask.mask):
        rings = []
        for index, ring in enumerate(map(np.array, shape["coordinates"])):
            signed_area = (ring[:-1, 0] @ ring[1:, 1] - ring[1:, 0] @ ring[:-1, 1]) * determinant
            points = to_map(ring + np.array([mask.window.left, mask.window.top]), georeference)
            rings.append((points if (signed_area > 0) == (index == 0) else points[::-1]).tolist())
        polygons.append(rings)
    if len(polygons) == 1:
        return {"type": "Polygon", "coordinates": polygons[0]}
    return {"type": "MultiPolygon", "coordinates": polygons}
