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
_GEOCENTRIC = "EPSG:4978"
_MAX_AREA_ERROR, _PROBED_PIXELS = 0.01, 10_000
"""A projection's distortion is tested at an image's first pixel, and this far along its diagonal."""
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
    """Return (..., 2, 2) matrices from a step (x, y) in pixels to metres on the ground, at (..., 2) points (x, y).

    Where a projection keeps areas to within 1%, as UTM does, its own units count, and there is one matrix (2, 2).
    """
    assert georeference.crs is not None
    units = _describe_crs(georeference.crs)
    a, b, c, d, e, f = georeference.transform
    steps = np.array([[a, b], [d, e]])
    if not (units.is_geographic or units.is_web_mercator):
        # The corners are rounded so that the many small images of one area share the answer.
        corners = (np.array([c, f]) + np.outer([0, _PROBED_PIXELS], steps.sum(axis=1))).round(-4)
        if not units.factor or all(_keeps_areas(georeference.crs, x, y) for x, y in corners.tolist()):
            return steps * units.factor
        return _measure_map_units(georeference.crs, points @ steps.T + [c, f]) @ steps
    latitude = (d * points[..., 0] + e * points[..., 1] + f) * units.factor
    if units.is_web_mercator:
        latitude = np.arctan(np.sinh(np.where(abs(latitude) < 4 * _EARTH_RADIUS, latitude / _EARTH_RADIUS, 0)))
    flattening = 1 - _ECCENTRICITY_SQUARED * np.sin(latitude) ** 2
    east, north = np.cos(latitude) / flattening**0.5, (1 - _ECCENTRICITY_SQUARED) / flattening**1.5
    scales = (
        [east, north * np.cos(latitude)] if units.is_web_mercator else [_EARTH_RADIUS * east, _EARTH_RADIUS * north]
    )
    return steps * units.factor * np.stack(scales, axis=-1)[..., None]


@lru_cache(1024)
def _keeps_areas(wkt: str, x: float, y: float) -> bool:
    area = abs(np.linalg.det(_measure_map_units(wkt, np.array([x, y]))))
    return math.isclose(area, _describe_crs(wkt).factor ** 2, rel_tol=_MAX_AREA_ERROR)


def _measure_map_units(wkt: str, places: np.ndarray) -> np.ndarray:
    """Return (..., 2, 2) matrices from a step in a projection's units to metres, at (..., 2) places on the map.

    Places that cannot be put on the Earth get the nominal size of the unit.
    """
    import rasterio.warp
    from rasterio._err import CPLE_BaseError

    nominal = np.eye(2) * _describe_crs(wkt).factor
    x, y = (places[..., None, :] + [[0, 0], [1, 0], [0, 1]]).reshape(-1, 2).T
    try:
        with rasterio.Env():  # Otherwise GDAL prints its messages.
            in_space = np.array(rasterio.warp.transform(wkt, _GEOCENTRIC, x, y, np.zeros_like(x))).T.reshape(-1, 3, 3)
    except CPLE_BaseError:
        return np.broadcast_to(nominal, (*places.shape, 2))
    is_known = np.isfinite(in_space).all(axis=(1, 2), keepdims=True)
    in_space = np.where(is_known, in_space, 0)
    # R gives the two steps in their own plane, with the same lengths and the same angle.
    flat = np.linalg.qr((in_space[:, 1:] - in_space[:, :1]).transpose(0, 2, 1), mode="r")
    return np.where(is_known, flat, nominal).reshape(*places.shape, 2)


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
