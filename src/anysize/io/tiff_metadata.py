"""What a TIFF declares about its pixels: georeference, nodata value, band names and pixel size."""

import html
import math
import re
import warnings
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from anysize.io.source import Quantity, Spacing
from anysize.structures.raster import Georeference

GEOTRANSFORM_TAGS = (33550, 33922, 34264)
GDAL_METADATA_TAG, GDAL_NODATA_TAG = 42112, 42113


def find_mask_file(path: Path) -> Path | None:
    """Return the file in which GDAL keeps the mask band of a TIFF, if it exists."""
    return next((other for other in (Path(f"{path}.msk"), Path(f"{path}.MSK")) if other.is_file()), None)


def _find_georeference_files(path: Path) -> list[Path]:
    world_files = [path.with_suffix(suffix) for suffix in (".tfw", ".TFW", ".tifw", ".wld")]
    return [other for other in (*world_files, Path(f"{path}.aux.xml")) if other.is_file()]


def find_sidecars(path: Path) -> list[Path]:
    """List the files beside a TIFF that change how it is read: world files, `.aux.xml` and the mask file."""
    mask = find_mask_file(path)
    return _find_georeference_files(path) + ([] if mask is None else [mask])


def read_georeference_and_nodata(path: Path, page: Any) -> tuple[Georeference | None, float | None]:
    """Read both as GDAL does, from the tags of the tifffile `page` or from sidecar files."""
    georeference, nodata = None, None
    if any(tag in page.tags for tag in GEOTRANSFORM_TAGS) or _find_georeference_files(path):
        import rasterio

        quiet = warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning)
        with quiet, rasterio.open(path.absolute(), driver="GTiff") as file:
            nodata = file.nodata
            if file.crs or not file.transform.is_identity:
                georeference = Georeference(file.crs.to_wkt() if file.crs else None, tuple(file.transform)[:6])
    return georeference, _parse_nodata(page.tags.valueof(GDAL_NODATA_TAG) if nodata is None else nodata, page.dtype)


def _parse_nodata(text: Any, dtype: np.dtype) -> float | None:
    """Return the declared nodata value, or None if there is none or the pixel type cannot hold it."""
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


def read_band_names(tiff: Any, page: Any, count: int) -> tuple[str | None, ...]:
    """Read the names of `count` bands from OME, ImageJ or GDAL metadata."""
    names: list[str | None] = []
    if tiff.is_ome:
        names = [channel.get("Name") for channel in _find_ome_pixels(tiff).iterfind("{*}Channel")]
    elif tiff.is_imagej:
        labels = tiff.imagej_metadata.get("Labels", [])
        names = [labels] if isinstance(labels, str) else labels
    elif xml := page.tags.valueof(GDAL_METADATA_TAG):
        items = ElementTree.fromstring(xml).iterfind("Item[@role='description']")
        # GDAL escapes the text twice.
        by_band = {item.get("sample"): html.unescape(item.text or "") for item in items}
        names = [by_band.get(str(band)) for band in range(count)]
    return tuple(name or None for name in names) if len(names) == count else (None,) * count


def read_spacing(tiff: Any, page: Any, georeference: Georeference | None) -> Spacing | None:
    """Read the pixel size from the georeference, or from OME, ImageJ or Aperio metadata."""
    if georeference is not None and georeference.crs:
        import rasterio

        a, b, _, d, e, _ = georeference.transform
        unit = rasterio.CRS.from_wkt(georeference.crs).units_factor[0]
        return Spacing(Quantity(math.hypot(a, d), unit), Quantity(math.hypot(b, e), unit))
    x = y = z = t = None
    if tiff.is_ome:
        pixels = _find_ome_pixels(tiff)
        keys = [f"PhysicalSize{axis}" for axis in "XYZ"]
        x, y, z = (_parse_quantity(pixels.get(key), pixels.get(f"{key}Unit", "µm")) for key in keys)
        t = _parse_quantity(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
    elif tiff.is_imagej and "XResolution" in page.tags:
        metadata = tiff.imagej_metadata
        unit = metadata.get("unit", "pixel").replace("\\u00B5", "µ")
        # ImageJ keeps the DPI of a photograph that it has opened as a calibration in inches.
        if unit not in ("pixel", "pixels", "inch") and all(page.resolution):
            x, y = (Quantity(1 / pixels_per_unit, unit) for pixels_per_unit in page.resolution)
            z = _parse_quantity(metadata.get("spacing"), metadata.get("zunit", unit))
            t = _parse_quantity(metadata.get("finterval"), metadata.get("tunit", "s"))
    elif tiff.is_svs and (match := re.search(r"\|\s*MPP = ([\d.]+)", page.description)):
        x = y = _parse_quantity(match[1], "µm")
    return Spacing(x, y, z, t) if x and y else None


def _find_ome_pixels(tiff: Any) -> ElementTree.Element:
    return next(ElementTree.fromstring(tiff.ome_metadata).iterfind("{*}Image/{*}Pixels"), ElementTree.Element("Pixels"))


def _parse_quantity(value: str | float | None, unit: str) -> Quantity | None:
    return Quantity(float(value), unit) if value and float(value) > 0 else None
