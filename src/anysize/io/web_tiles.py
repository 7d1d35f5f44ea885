"""The place of a web map's tile, which follows from its zoom, column and row."""

import math
import re
from functools import cache
from pathlib import Path

from anysize.geometry import Size
from anysize.structures.raster import Georeference

WEB_MERCATOR = "EPSG:3857"
_HALF_WORLD = math.pi * 6378137
_MAX_ZOOM = 26
_OPEN_AERIAL_MAP = re.compile(r"OAM-(\d{1,9})-(\d{1,9})-(\d\d?)\.\w+")


def locate_tile(zoom: int, column: int, row: int) -> tuple[float, float, float, float] | None:
    """Return (west, south, east, north) in Web Mercator, or None if there is no such tile. Row 0 is in the north."""
    if not (0 <= zoom <= _MAX_ZOOM and 0 <= min(column, row) <= max(column, row) < 1 << zoom):
        return None
    side = 2 * _HALF_WORLD / (1 << zoom)
    west, north = column * side - _HALF_WORLD, _HALF_WORLD - row * side
    return west, north - side, west + side, north


def georeference_tile(bounds: tuple[float, float, float, float], size: Size) -> Georeference:
    west, south, east, north = bounds
    return Georeference(_describe_system(), ((east - west) / size[1], 0, west, 0, (south - north) / size[0], north))


def georeference_by_name(path: Path, size: Size) -> Georeference | None:
    """Place a tile named `OAM-x-y-zoom`, as OpenAerialMap's are. Other names with three numbers prove too little."""
    if (match := _OPEN_AERIAL_MAP.fullmatch(path.name)) is None or size[0] != size[1]:
        return None
    bounds = locate_tile(int(match[3]), int(match[1]), int(match[2]))
    return None if bounds is None else georeference_tile(bounds, size)


@cache
def _describe_system() -> str:
    import rasterio

    return rasterio.CRS.from_epsg(3857).to_wkt()
