"""Shapefiles and GeoPackages, which GDAL reads through pyogrio."""

import json
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import AnnotationFile
from anysize.formats.base import Format, Match
from anysize.formats.export import Destination, EncodedPlane, SeriesShape
from anysize.formats.geojson import GeoJsonExporter
from anysize.formats.index import FileIndex
from anysize.formats.shapes import MAX_COORDINATE
from anysize.formats.vectors import Layer, read_layers
from anysize.io.atomic import atomic
from anysize.io.text import read_head

_BATCH_CHARACTERS, _CHARACTERS_PER_FIELD = 1 << 23, 40


class _GisFormat(Format):
    locates_images = True
    first_label_rules = 2
    suffix: ClassVar[str]
    signature: ClassVar[bytes]
    """The first bytes. They are checked, since GDAL would open any format, and some name other files or URLs."""

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return (Match(index, path, None) for path in index.files([self.suffix]))

    def read(self, match: Match) -> list[AnnotationFile]:
        import pyogrio
        import shapely

        path = match.path
        if read_head(path, len(self.signature)) != self.signature:
            raise InputError(f"this is not a {self.title}", "Export it again.", path)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # GDAL warns of measures and ring orders, which do not matter here.
                names = [name for name, kind in pyogrio.list_layers(path) if kind is not None]
                layers = [_read_layer(path, name, is_only=len(names) == 1) for name in names]
        except (RuntimeError, shapely.errors.ShapelyError) as error:
            raise InputError(f"this {self.title} is damaged or cut short", "Export it again.", path) from error
        return read_layers(layers, match, self.title)


class GeoPackageExporter(GeoJsonExporter):
    name = "gpkg"

    def endings(self, series: SeriesShape) -> list[str]:
        return [GeoPackage.suffix]

    def write_series(self, planes: Sequence[EncodedPlane], destination: Destination) -> None:
        import pyogrio.raw
        import shapely

        georeference, kind = destination.series.georeference, "Point" if self.task.keypoints else "MultiPolygon"
        fields = _list_fields(feature["properties"] for plane in planes for feature in plane.entries())
        with atomic(destination.path(GeoPackage.suffix)) as path, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # pyogrio warns of a layer in pixels, which has no system.
            for number, batch in enumerate(_split_features(feature for plane in planes for feature in plane.entries())):
                columns = [[properties.get(name) for _, properties in batch] for name in fields]
                pairs = zip(columns, fields.values(), strict=True)
                try:
                    pyogrio.raw.write(
                        path,
                        shapely.to_wkb(shapely.from_geojson(np.array([text for text, _ in batch], object))),
                        [np.array([0 if v is None and t is not object else v for v in c], t) for c, t in pairs],
                        list(fields),
                        field_mask=[np.array([value is None for value in column], bool) for column in columns],
                        layer="features",
                        driver="GPKG",
                        geometry_type=kind,
                        crs=georeference and georeference.crs,
                        promote_to_multi=not self.task.keypoints,
                        append=number > 0,
                        dataset_options={"VERSION": "1.2"},  # Older versions of GDAL warn of any later one.
                    )
                except RuntimeError as error:
                    raise OSError(str(error)) from error


def _list_fields(rows: Iterable[dict[str, Any]]) -> dict[str, type]:
    """Return the NumPy type of each attribute that has a value. GeoPackage takes names in any case for the same."""
    kinds: dict[str, set[type]] = defaultdict(set, {"id": {int}, "class": {str}})
    for row in rows:
        for name, value in row.items():
            if value is not None:
                kinds[name].add(type(value))
    names = {name.lower(): name for name in reversed(kinds)}.values()
    return {
        name: object if str in found else float if float in found else int if int in found else bool
        for name, found in kinds.items()
        if name in names
    }


def _split_features(features: Iterable[dict[str, Any]]) -> Iterator[list[tuple[str, dict[str, Any]]]]:
    """Yield at least one batch of features, each as the text of its geometry and its properties."""
    batch, length = [], 0
    for feature in features:
        batch.append((json.dumps(feature["geometry"]), feature["properties"]))
        length += len(batch[-1][0]) + _CHARACTERS_PER_FIELD * len(feature["properties"])
        if length > _BATCH_CHARACTERS:
            yield batch
            batch, length = [], 0
    yield batch


class GeoPackage(_GisFormat):
    title = "GeoPackage"
    exporter = GeoPackageExporter
    suffix = ".gpkg"
    signature = b"SQLite format 3\0"


class Shapefile(_GisFormat):
    title = "Shapefile"
    suffix = ".shp"
    signature = (9994).to_bytes(4)

    def read(self, match: Match) -> list[AnnotationFile]:
        path = match.path
        for suffix, content in ((".shx", "index"), (".dbf", "attributes")):
            if not any(path.with_suffix(spelling).is_file() for spelling in (suffix, suffix.upper())):
                cause = f"this Shapefile is incomplete: the {suffix} file with its {content} is missing"
                raise InputError(cause, f"Copy all the files named {path.stem}.* into its folder.", path)
        # GDAL reads the shapes of a file that is cut short as empty ones.
        if 2 * int.from_bytes(read_head(path, 28)[24:]) > path.stat().st_size:
            raise InputError("this Shapefile is damaged or cut short", "Export it again.", path)
        return super().read(match)


def _read_layer(path: Path, name: str, is_only: bool) -> Layer:
    import pyogrio.raw
    import shapely

    meta, _, encoded, columns = pyogrio.raw.read(path, layer=name, force_2d=True, datetime_as_string=True)
    geometries = shapely.from_wkb(encoded, on_invalid="ignore")
    is_usable = (np.abs(shapely.bounds(geometries)) <= MAX_COORDINATE).all(axis=1)
    geometries[~is_usable] = shapely.GeometryCollection()
    attributes: list[dict[str, Any]] = [{} for _ in geometries]
    for field, column in zip(meta["fields"], columns, strict=True):
        for row, value in zip(attributes, column.tolist(), strict=True):
            if isinstance(value, str | int) or (isinstance(value, float) and not math.isnan(value)):
                row[field] = value
    crs = None if meta["crs"] is None or "Undefined" in meta["crs"][:40] else meta["crs"]
    return Layer(path.stem if is_only else name, crs, geometries.tolist(), attributes)
