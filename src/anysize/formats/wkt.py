"""Shapes as well-known text: tables such as SpaceNet's and those that QGIS exports, and the JSON files of xBD."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import AnnotationFile, ImageAnnotations, parse_category
from anysize.formats.base import Format, Match
from anysize.formats.index import FileIndex
from anysize.formats.map_rasters import MapRaster, MapRasters, reproject, to_pixels
from anysize.formats.shapes import MAX_COORDINATE
from anysize.formats.vectors import (
    LONGITUDE_LATITUDE,
    Geometry,
    Layer,
    VectorFile,
    make_annotations,
    read_categories,
    read_layers,
)

_SHAPE = re.compile(r"(?:MULTI)?(?:POLYGON|LINESTRING) ?(?:Z ?)?(?:\( ?[-(\d]|EMPTY)", re.IGNORECASE)
_IMAGE_COLUMN = re.compile(r"(image|img|file|tile|chip)[ _]?(id|name|path)?", re.IGNORECASE)
_CATALOGUE_COLUMN = re.compile(r"footprint|bounds|bbox|extent|cloud", re.IGNORECASE)


class Wkt(Format):
    title = "WKT"
    locates_images = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterable[Match]:
        yield from (Match(index, *found) for found in index.claim_json("wkt", _is_xbd))
        # SpaceNet repeats its vector files in a table.
        if not index.files((".geojson", ".shp", ".gpkg")) or index.settings.format == "wkt":
            yield from (Match(index, *found) for found in index.claim_tables(_is_table_of_shapes))

    def read(self, match: Match) -> list[AnnotationFile]:
        return self._read_xbd(match) if isinstance(match.content, dict) else self._read_table(match)

    def _read_xbd(self, match: Match) -> list[AnnotationFile]:
        image = ImageAnnotations(match.content.get("metadata", {}).get("img_name") or f"{match.path.stem}.png")
        for feature in match.content["features"]["xy"]:
            with match.index.log.skip_malformed(match.path):
                properties = feature["properties"]
                key = match.index.settings.class_key or "feature_type"
                category = parse_category(properties.get(key) or properties["feature_type"])
                image.annotations += make_annotations(_parse_shape(feature["wkt"]), category, match)
                if key == "feature_type" and "subtype" in properties:
                    message = "The grades of damage are not classes; --set data.class_key=subtype makes them classes."
                    match.index.log.add("note", message, match.path)
        match.index.locate([image], match.path, split_in_name=False)
        return [AnnotationFile(match.path, self.title, [image])]

    def _read_table(self, match: Match) -> list[AnnotationFile]:
        rows = [row for row in match.content if any(row)]
        first = next(number for number, row in enumerate(rows) if any(map(_SHAPE.match, row)))
        # A title may stand above the header, and rows without a shape below it.
        header = max(rows[:first], key=lambda row: sum(map(bool, row)))
        rows = [row for row in rows[rows.index(header) :] if row != header and len(row) >= min(len(header), 2)]
        columns = [
            name for row in rows[: first + 100] for name, cell in zip(header, row, strict=False) if _SHAPE.match(cell)
        ]
        shape_column = next((name for name in columns if "pix" in name.lower()), columns[0])
        image_column = next(filter(_IMAGE_COLUMN.fullmatch, header), None)
        layer, names = Layer(match.path.stem, None, [], []), []
        for row in rows:
            cells = dict(zip(header, row, strict=False))
            layer.geometries.append(_parse_shape(cells.get(shape_column, "")))
            names.append(cells.pop(image_column or "", ""))
            layer.attributes.append({name: cell for name, cell in cells.items() if name not in columns})
        if image_column is None:
            return read_layers([layer], match, self.title)
        by_image: dict[str, list[int]] = defaultdict(list)
        for number, name in enumerate(names):
            by_image[name].append(number)
        categories, images = read_categories(layer, None, match), []
        rasters = match.index.compute_once(MapRasters)
        for name, numbers in by_image.items():
            raster = rasters.find_for(match.path.parent / f"{Path(name).name}.csv")
            image = ImageAnnotations(name, path=raster.path if raster else None)
            for number in numbers:
                geometry = layer.geometries[number]
                if raster and "pix" not in shape_column.lower():
                    geometry = _move_to_pixels(geometry, raster, match.path)
                image.annotations += make_annotations(geometry, categories[number], match)
            images.append(image)
        match.index.locate(images, match.path)
        return [VectorFile(match.path, self.title, images, layer=layer.name)]


def _move_to_pixels(geometry: Geometry, raster: MapRaster, file: Path) -> Geometry:
    """Convert a shape that lies on the raster in map coordinates or in degrees. Any other is in pixels already."""
    import shapely

    if (place := raster.georeference) is None:
        return geometry
    candidates = [geometry]
    if not geometry.is_empty and (np.abs(shapely.get_coordinates(geometry)) <= (180, 90)).all():
        with suppress(InputError):
            candidates += list(reproject(np.array([geometry], object), LONGITUDE_LATITUDE, place.crs, file))
    for candidate in candidates:
        if shapely.intersects(candidate, raster.footprint):
            return shapely.transform(candidate, lambda points: to_pixels(points, place))
    return geometry


def _is_xbd(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("features"), dict) and "xy" in content["features"]


def _is_table_of_shapes(text: str) -> bool:
    """A catalogue of scenes also has polygons, but they are the scenes' outlines."""
    header, _, rows = text[:4096].partition("\n")
    return bool(_SHAPE.search(rows)) and not _CATALOGUE_COLUMN.search(header)


def _parse_shape(text: str) -> Geometry:
    import shapely

    geometry = shapely.from_wkt(text or "POLYGON EMPTY", on_invalid="ignore")
    if geometry is None or not (abs(shapely.get_coordinates(geometry)) <= MAX_COORDINATE).all():
        raise ValueError(f"'{text[:40]}' is not a shape")
    return shapely.force_2d(geometry)
