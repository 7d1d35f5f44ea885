"""GeoJSON. Its features are read into the pixels of the rasters that they cover, and written in map coordinates."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from anysize.formats.annotations import AnnotationFile
from anysize.formats.base import Format, Match, write_json
from anysize.formats.export import Destination, EncodedPlane, Exporter, ImageResult, SeriesShape
from anysize.formats.features import make_features
from anysize.formats.index import FileIndex
from anysize.formats.shapes import parse_points
from anysize.formats.vectors import LONGITUDE_LATITUDE, Geometry, Layer, read_layers
from anysize.io.output_record import OUTLINES_ENDING
from anysize.structures.raster import Georeference

_UNKNOWN_SYSTEM = 'LOCAL_CS["Undefined Cartesian SRS",UNIT["unknown",1]]'
"""The system of a raster that names none. Without it, GIS programs take any GeoJSON for longitude and latitude."""


class GeoJsonExporter(Exporter):
    name = "geojson"
    clearance: ClassVar[float | None] = 0.01
    """It is wide enough for the rounding of map coordinates."""

    def endings(self, series: SeriesShape) -> list[str]:
        return [OUTLINES_ENDING]

    def encode(self, result: ImageResult) -> Iterable[Any]:
        georeference = result.image.georeference
        for _, geometry, properties in make_features(result, self.schema, georeference, self.clearance):
            if georeference is not None and properties.get("unit") == "m" and "calibrated_area" in properties:
                properties["area_m2"] = properties["calibrated_area"]
            yield {"type": "Feature", "properties": properties | result.plane.columns, "geometry": geometry}

    def write_series(self, planes: Sequence[EncodedPlane], destination: Destination) -> None:
        members = {"type": "FeatureCollection", **_name_system(destination.series.georeference)}
        features = (feature for plane in planes for feature in plane.entries())
        write_json(destination.path(OUTLINES_ENDING), members, "features", features)


class PixelOutlinesExporter(GeoJsonExporter):
    """Writes the GeoJSON that a large or georeferenced image gets unasked. Its outlines follow the pixels' edges."""

    name = "outlines"
    clearance = None


class GeoJson(Format):
    title = "GeoJSON"
    exporter = GeoJsonExporter
    locates_images = True

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return (Match(index, *found) for found in index.claim_json("Feature", is_geojson))

    def read(self, match: Match) -> list[AnnotationFile]:
        crs = _read_crs(match.content.get("crs")) if isinstance(match.content, dict) else None
        layer = Layer(match.path.stem, crs, [], [])
        for feature in list_features(match.content):
            with match.index.log.skip_malformed(match.path):
                geometry, attributes = parse_geometry(feature["geometry"]), dict(feature.get("properties") or {})
                layer.geometries.append(geometry)
                layer.attributes.append(attributes)
        return read_layers([layer], match, self.title)


def is_geojson(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else content
    return isinstance(first, dict) and first.get("type") in ("FeatureCollection", "Feature")


def list_features(content: Any) -> list[dict[str, Any]]:
    """Return the features of a file that is a collection, a list or a single feature."""
    if isinstance(content, dict):
        return [content] if content["type"] == "Feature" else content["features"]
    return content


def parse_geometry(geometry: dict[str, Any] | None) -> Geometry:
    """Return a GeoJSON geometry without its heights. Rings need not be closed."""
    import shapely

    def parse(positions: list[list[float]], at_least: int) -> np.ndarray:
        # Shapely refuses a shorter ring or line, which should be reported as one that covers no pixel.
        return parse_points([position[:2] for position in positions + positions[-1:] * (at_least - len(positions))])

    if not geometry:
        return shapely.GeometryCollection()
    kind = geometry["type"]
    if kind == "GeometryCollection":
        return shapely.GeometryCollection([parse_geometry(member) for member in geometry["geometries"]])
    coordinates = geometry["coordinates"]
    if not coordinates:
        return shapely.GeometryCollection()
    if kind.startswith("Multi"):
        parts = ({"type": kind.removeprefix("Multi"), "coordinates": part} for part in coordinates)
        return shapely.GeometryCollection([parse_geometry(part) for part in parts])
    if kind == "Polygon":
        rings = [parse(ring, 4) for ring in coordinates if ring]
        return shapely.Polygon(rings[0], rings[1:])
    if kind == "LineString":
        return shapely.LineString(parse(coordinates, 2))
    if kind == "Point":
        return shapely.Point(parse([coordinates], 1)[0])
    raise ValueError(f"'{kind}' is not a kind of geometry")


def _read_crs(crs: dict[str, Any] | None) -> str | None:
    """Return the file's system as AUTHORITY:CODE or as WKT. GDAL gets no other name, since it would follow a URL."""
    if not crs:
        return None
    name = str(crs["properties"].get("name") or f"EPSG:{crs['properties']['code']}").strip()
    if re.match(r"\w+\s*\[", name):
        return name
    if re.search(r"CRS:?84$", name, re.IGNORECASE):
        return LONGITUDE_LATITUDE
    # A version may stand before the code. A compound system names its horizontal part first.
    if match := re.search(r"\b(EPSG|ESRI)\b[^,]*?(\d{4,6})(?:,|$)", name[:200], re.IGNORECASE):
        return f"{match[1].upper()}:{match[2]}"
    raise ValueError(f"its crs '{name[:80]}' is neither an EPSG code nor WKT")


def _name_system(georeference: Georeference | None) -> dict[str, Any]:
    """Return the member that names a file's coordinate system. Longitude and latitude need none."""
    if georeference is None:
        return {}
    import rasterio

    name = georeference.crs or _UNKNOWN_SYSTEM
    with rasterio.Env():  # Otherwise GDAL prints its messages.
        code = rasterio.CRS.from_wkt(name).to_epsg(confidence_threshold=100)
    if f"EPSG:{code}" == LONGITUDE_LATITUDE:
        return {}
    return {"crs": {"type": "name", "properties": {"name": name if code is None else f"urn:ogc:def:crs:EPSG::{code}"}}}
