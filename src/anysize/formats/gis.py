"""Shapefiles and GeoPackages, which GDAL reads through pyogrio."""

import math
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import AnnotationFile
from anysize.formats.base import Format, Match
from anysize.formats.index import FileIndex
from anysize.formats.shapes import MAX_COORDINATE
from anysize.formats.vectors import Layer, read_layers
from anysize.io.text import read_head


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


class GeoPackage(_GisFormat):
    title = "GeoPackage"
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
