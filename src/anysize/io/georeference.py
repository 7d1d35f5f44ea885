"""Reading what GDAL and sidecar files say about an image: its position, pixel size on the ground, nodata and bands."""

import math
import threading
import warnings
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.io.sidecars import Sidecars
from anysize.io.text import read_text
from anysize.structures.raster import Georeference, Quantity, Raster, Spacing

_EARTH_RADIUS, _ECCENTRICITY_SQUARED = 6378137.0, 0.00669437999014
"""Of WGS 84."""
_MAX_SIDECAR_BYTES = 1 << 20
_warnings_lock = threading.Lock()


class MapMetadata(NamedTuple):
    """What GDAL and sidecar files declare about an image."""

    georeference: Georeference | None = None
    nodata: float | None = None
    band_names: tuple[str | None, ...] = ()
    value_scale: tuple[tuple[float, float], ...] = ()

    def apply_to(self, raster: Raster) -> None:
        """Give a newly opened raster these properties, and the pixel size that follows from its position."""
        raster.georeference, raster.spacing = self.georeference, measure_spacing(self.georeference, raster.size)
        raster.nodata = parse_nodata(self.nodata, raster.dtype)
        raster.band_names = self.band_names if len(self.band_names) == raster.channels else ()
        raster.value_scale = self.value_scale if len(self.value_scale) == raster.channels else ()


def open_dataset(name: str | Path, driver: str) -> Any:
    """Open a rasterio dataset with one driver, without a warning if it has no georeference."""
    import rasterio

    # Warning filters are shared by all threads.
    with _warnings_lock, warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
        return rasterio.open(name.absolute() if isinstance(name, Path) else name, driver=driver)


def read_metadata(dataset: Any) -> MapMetadata:
    """Read the metadata of an open rasterio dataset."""
    scales = tuple(zip(dataset.scales, dataset.offsets, strict=True))
    is_scaled = any(pair != (1, 0) for pair in scales) and all(scale for scale, _ in scales)
    names = tuple(name or None for name in dataset.descriptions)
    return MapMetadata(_read_georeference(dataset), dataset.nodata, names, scales if is_scaled else ())


def _read_georeference(dataset: Any) -> Georeference | None:
    import rasterio

    crs = dataset.crs.to_wkt() if dataset.crs else None
    rpcs = tuple(sorted(dataset.rpcs.to_gdal().items())) if dataset.rpcs else ()
    exact = Georeference(crs, tuple(dataset.transform)[:6], rpcs=rpcs)
    gcps, gcp_crs = dataset.gcps
    if not dataset.transform.is_identity:
        return exact
    if len(gcps) >= 3:
        points = tuple((point.row, point.col, point.x, point.y, point.z or 0.0) for point in gcps)
        transform = _fit_transform(np.array(points)[:, 1::-1], np.array(points)[:, 2:4])
        return Georeference(gcp_crs.to_wkt() if gcp_crs else None, transform, points, rpcs, is_fitted=True)
    if rpcs:
        model = replace(exact, crs=rasterio.CRS.from_epsg(4326).to_wkt(), is_fitted=True)
        grid = np.array([(x * dataset.width / 2, y * dataset.height / 2) for x in range(3) for y in range(3)])
        places = model.to_map(grid)
        known = np.isfinite(places).all(axis=1)
        return replace(model, transform=_fit_transform(grid[known], places[known]))
    return exact if crs else None


def _fit_transform(pixels: np.ndarray, places: np.ndarray) -> Any:
    """Return the six numbers of the affine map that best takes (N, 2) pixel coordinates (x, y) to (N, 2) places."""
    solution = np.linalg.lstsq(np.column_stack([pixels, np.ones(len(pixels))]), places, rcond=None)[0]
    return tuple(solution.T.ravel().tolist())


def add_world_file(metadata: MapMetadata, sidecars: Sidecars) -> MapMetadata:
    """Take the transform from the world file, and the CRS from the `.prj`, where `metadata` has none."""
    place = metadata.georeference
    if sidecars.world is not None and (place is None or place.transform == (1, 0, 0, 0, 1, 0)):
        place = Georeference(None if place is None else place.crs, _read_world_file(sidecars.world))
    if place is not None and place.crs is None and sidecars.projection is not None:
        crs = _read_projection(sidecars.projection)
        # A .prj in degrees beside coordinates in metres belongs to a Shapefile of the same name.
        if crs is not None and not (_describe_crs(crs).is_geographic and abs(place.transform[5]) > 91):
            place = replace(place, crs=crs)
    return metadata._replace(georeference=place)


def _read_world_file(path: Path) -> Any:
    try:
        a, d, b, e, x, y = (float(word.replace(",", ".")) for word in read_text(path, _MAX_SIDECAR_BYTES).split()[:6])
    except ValueError:
        a = b = d = e = x = y = math.nan
    if not math.isfinite(a + b + d + e + x + y) or a * e == b * d:
        cause = "this world file does not hold the six numbers that place its image on a map"
        raise InputError(cause, "Export it again, or remove it to use the image without a position.", path)
    # A world file gives the centre of the first pixel, and a transform gives its corner.
    return a, b, x - (a + b) / 2, d, e, y - (d + e) / 2


def _read_projection(path: Path) -> str | None:
    text = read_text(path, _MAX_SIDECAR_BYTES).strip()
    try:
        return _parse_crs(text) if text else None
    except ValueError as error:
        remedy = "Save the coordinate system in it as WKT, or remove it to use the image without one."
        raise InputError("the coordinate system in this file cannot be read", remedy, path) from error


@lru_cache(64)
def _parse_crs(text: str) -> str:
    import rasterio

    # `CRS.from_user_input` would also accept a URL, and fetch it.
    with rasterio.Env():
        if text.upper().startswith("EPSG:"):
            return rasterio.CRS.from_epsg(int(text[5:])).to_wkt()
        crs = rasterio.CRS.from_proj4(text) if text.startswith("+") else rasterio.CRS.from_wkt(text)
        # ESRI's dialect has no EPSG codes, which other programs need.
        code = crs.to_epsg(confidence_threshold=100)
        return (crs if code is None else rasterio.CRS.from_epsg(code)).to_wkt()


class _CrsUnits(NamedTuple):
    is_geographic: bool
    is_web_mercator: bool
    factor: float
    """The size of a unit, in radians if the CRS is geographic and otherwise in metres. It is 0 if it is unknown."""


@lru_cache(64)
def _describe_crs(wkt: str) -> _CrsUnits:
    import rasterio

    crs = rasterio.CRS.from_wkt(wkt)
    # GDAL makes up a local CRS in metres for a GeoTIFF that names none.
    factor = crs.units_factor[1] if crs.is_geographic or crs.is_projected else 0
    is_web_mercator = any(name in wkt for name in ("Pseudo-Mercator", "Pseudo Mercator", "Mercator_Auxiliary_Sphere"))
    return _CrsUnits(crs.is_geographic, is_web_mercator, factor)


def measure_spacing(georeference: Georeference | None, size: tuple[int, int]) -> Spacing | None:
    """Return the size on the ground, in metres, of the pixel in the middle of an image. None if it has no CRS."""
    if georeference is None or not georeference.crs or georeference.transform == (1, 0, 0, 0, 1, 0):
        return None
    width, height = map(math.hypot, *measure_ground_steps(georeference, np.array(size[::-1]) / 2).tolist())
    return Spacing(Quantity(width, "metre"), Quantity(height, "metre")) if width > 0 and height > 0 else None


def measure_ground_steps(georeference: Georeference, points: np.ndarray) -> np.ndarray:
    """Return (..., 2, 2) matrices from a step (x, y) in pixels to metres (east, north), at (..., 2) points (x, y).

    If the CRS's units are the same everywhere, there is only one matrix (2, 2).
    """
    units = _describe_crs(georeference.crs)
    a, b, _, d, e, f = georeference.transform
    steps = np.array([[a, b], [d, e]]) * units.factor
    if not (units.is_geographic or units.is_web_mercator):
        return steps
    northing = (d * points[..., 0] + e * points[..., 1] + f) * units.factor
    if units.is_geographic:
        flattening = 1 - _ECCENTRICITY_SQUARED * np.sin(northing) ** 2
        east = _EARTH_RADIUS * np.cos(northing) / flattening**0.5
        north = _EARTH_RADIUS * (1 - _ECCENTRICITY_SQUARED) / flattening**1.5
    else:
        # Its metres are true only at the equator: at 60 degrees, one covers half a metre of ground.
        east = north = 1 / np.cosh(np.where(abs(northing) < 4 * _EARTH_RADIUS, northing / _EARTH_RADIUS, 0))
    return steps * np.stack([east, north], axis=-1)[..., None]


def parse_nodata(text: Any, dtype: np.dtype) -> float | None:
    """Return the declared nodata value, or None if there is none or the dtype cannot represent it."""
    if text is None:
        return None
    try:
        value = float(str(text).replace(",", "."))
    except ValueError:
        return None
    if dtype.kind == "f":
        # The lowest float32 is often written with too few digits.
        largest = float(np.finfo(dtype).max)
        return math.copysign(largest, value) if abs(value) > largest * (1 - 1e-5) else value
    fits = dtype.kind != "b" and value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    return value if fits else None
