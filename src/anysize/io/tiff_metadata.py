"""Reading and writing the metadata of a TIFF: georeference, nodata value, band names and pixel size."""

import io
import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape, unescape

import numpy as np
import tifffile

from anysize.structures.raster import Georeference, Quantity, Spacing

_GEOTRANSFORM_TAGS, _CRS_TAGS = (33550, 33922, 34264), (34735, 34736, 34737)
_GDAL_METADATA_TAG, _GDAL_NODATA_TAG = 42112, 42113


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
    if any(tag in page.tags for tag in _GEOTRANSFORM_TAGS) or _find_georeference_files(path):
        import rasterio

        quiet = warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning)
        with quiet, rasterio.open(path.absolute(), driver="GTiff") as file:
            nodata = file.nodata
            if file.crs or not file.transform.is_identity:
                georeference = Georeference(file.crs.to_wkt() if file.crs else None, tuple(file.transform)[:6])
    return georeference, _parse_nodata(page.tags.valueof(_GDAL_NODATA_TAG) if nodata is None else nodata, page.dtype)


def _parse_nodata(text: Any, dtype: np.dtype) -> float | None:
    """Return the declared nodata value, or None if there is none or the dtype cannot represent it."""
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


def read_band_names(tiff: Any, page: Any, pixels: ElementTree.Element | None) -> tuple[str | None, ...]:
    """Read the names of the bands from the image's OME `pixels` element, or from ImageJ or GDAL metadata."""
    names: list[str | None] = []
    if pixels is not None:
        names = [channel.get("Name") for channel in pixels.iterfind("{*}Channel")]
    elif tiff.is_imagej:
        labels = tiff.imagej_metadata.get("Labels", [])
        names = [labels] if isinstance(labels, str) else labels
    elif xml := page.tags.valueof(_GDAL_METADATA_TAG):
        items = ElementTree.fromstring(xml).iterfind("Item[@role='description']")
        # GDAL escapes the text twice.
        by_band = {item.get("sample"): unescape(item.text or "", {"&quot;": '"'}) for item in items}
        names = [by_band.get(str(band)) for band in range(page.samplesperpixel)]
    return tuple(name or None for name in names)


def read_spacing(
    tiff: Any, page: Any, pixels: ElementTree.Element | None, georeference: Georeference | None
) -> Spacing | None:
    """Read the pixel size from the georeference, or from OME, ImageJ or Aperio metadata."""
    if georeference is not None and georeference.crs:
        import rasterio

        x_per_column, x_per_row, _, y_per_column, y_per_row, _ = georeference.transform
        width, height = math.hypot(x_per_column, y_per_column), math.hypot(x_per_row, y_per_row)
        unit = rasterio.CRS.from_wkt(georeference.crs).units_factor[0]
        return Spacing(Quantity(width, unit), Quantity(height, unit))
    x = y = z = t = None
    if pixels is not None:
        keys = [f"PhysicalSize{axis}" for axis in "XYZ"]
        x, y, z = (_parse_quantity(pixels.get(key), pixels.get(f"{key}Unit", "µm")) for key in keys)
        t = _parse_quantity(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
    elif tiff.is_imagej and "XResolution" in page.tags:
        metadata = tiff.imagej_metadata
        unit = metadata.get("unit", "pixel").replace("\\u00B5", "µ")
        # A unit of inches is only the DPI of a photograph, which ImageJ stores as a calibration.
        if unit not in ("pixel", "pixels", "inch") and all(page.resolution):
            x, y = (Quantity(1 / pixels_per_unit, unit) for pixels_per_unit in page.resolution)
            z = _parse_quantity(metadata.get("spacing"), metadata.get("zunit", unit))
            t = _parse_quantity(metadata.get("finterval"), metadata.get("tunit", "s"))
    elif tiff.is_svs and (match := re.search(r"\|\s*MPP = ([\d.]+)", page.description)):
        x = y = _parse_quantity(match[1], "µm")
    return Spacing(x, y, z, t) if x and y else None


def list_ome_pixels(tiff: Any) -> list[ElementTree.Element]:
    """List the OME `Pixels` element of each series, or nothing if the file has no valid OME metadata."""
    try:
        return ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels") if tiff.is_ome else []
    except ElementTree.ParseError:
        return []


def _parse_quantity(value: str | float | None, unit: str) -> Quantity | None:
    return Quantity(float(value), unit) if value and float(value) > 0 else None


def make_georeference_tags(georeference: Georeference | None) -> list[Any]:
    """Return the GeoTIFF tags for tifffile's `extratags`. They are copied from a 1x1 file that GDAL writes."""
    if georeference is None:
        return []
    import rasterio

    profile = {"crs": georeference.crs, "transform": rasterio.Affine(*georeference.transform), "dtype": "uint8"}
    with rasterio.Env(GDAL_PAM_ENABLED="NO"), rasterio.MemoryFile() as memory:
        with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
            memory.open(driver="GTiff", height=1, width=1, count=1, **profile).close()
        with tifffile.TiffFile(io.BytesIO(memory.read())) as tiff:
            return [tag.astuple() for tag in tiff.pages.first.tags if tag.code in _GEOTRANSFORM_TAGS + _CRS_TAGS]


def make_nodata_tags(nodata: float | None) -> list[Any]:
    return [] if nodata is None else [(_GDAL_NODATA_TAG, "s", 0, repr(float(nodata)).removesuffix(".0"), False)]


def make_band_name_tags(names: Sequence[str]) -> list[Any]:
    # GDAL unescapes the text twice.
    items = "".join(
        f'<Item name="DESCRIPTION" sample="{band}" role="description">{escape(escape(name))}</Item>'
        for band, name in enumerate(names)
    )
    text = f"<GDALMetadata>{items}</GDALMetadata>".encode(errors="replace")
    return [(_GDAL_METADATA_TAG, "s", 0, text, False)] if names else []
