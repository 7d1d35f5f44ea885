"""Reading the metadata of a TIFF: georeference, nodata value, band names and pixel size."""

import math
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from anysize.io.georeference import MapMetadata, add_world_file, open_dataset, parse_nodata, read_metadata
from anysize.io.sidecars import Sidecars
from anysize.structures.raster import Quantity

_MAP_TAGS = frozenset({33550, 33922, 34264, 42112, 50844})
"""The pixel scale, tie points, transformation, GDAL's metadata and RPCs."""
_GDAL_NODATA_TAG = 42113
_BIO_FORMATS_LABEL = re.compile(r"[ctz]:\d+/\d+")
_NO_UNITS = ("", "pixel", "pixels", "px", "unit", "frame", "frames", "reference frame")
_COMMON_DPI = (72, 96, 300)


def read_map_metadata(path: Path, page: Any, sidecars: Sidecars, is_first: bool) -> MapMetadata:
    """Read the position, nodata value, band names and band scales of a tifffile `page`, as GDAL does."""
    metadata = MapMetadata()
    has_tags = not _MAP_TAGS.isdisjoint(page.tags.keys())
    if has_tags or (is_first and (sidecars.pam or sidecars.rpcs)):
        name = path if is_first else f"GTIFF_DIR:off:{page.offset}:{path.absolute()}"
        with open_dataset(name, "GTiff") as dataset:
            metadata = read_metadata(dataset)
    if metadata.nodata is None:
        metadata = metadata._replace(nodata=parse_nodata(page.tags.valueof(_GDAL_NODATA_TAG), page.dtype))
    return add_world_file(metadata, sidecars) if is_first else metadata


def read_band_names(tiff: Any, pixels: ElementTree.Element | None) -> tuple[str | None, ...]:
    """Read the names of the bands from the image's OME `pixels` element, or from ImageJ's labels."""
    if pixels is not None:
        return tuple(channel.get("Name") or None for channel in pixels.iterfind("{*}Channel"))
    metadata = tiff.imagej_metadata or {}
    labels, count = metadata.get("Labels", []), metadata.get("channels", 1)
    labels = [labels] if isinstance(labels, str) else list(labels)
    # ImageJ labels each page. The labels name the bands only if every plane repeats them.
    names = labels[:count]
    if labels != names * (len(labels) // count) or any(_BIO_FORMATS_LABEL.match(name) for name in names):
        return ()
    return tuple(name or None for name in names)


def read_calibration(tiff: Any, page: Any, pixels: ElementTree.Element | None) -> dict[str, Quantity]:
    """Read the step along X, Y, Z and T, where OME, ImageJ, Zeiss or a slide scanner declares it."""
    steps: dict[str, tuple[Any, str]] = {}
    if pixels is not None:
        for axis in "XYZ":
            steps[axis] = pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "µm")
        steps["T"] = _read_ome_interval(pixels)
    elif tiff.is_imagej:
        metadata = tiff.imagej_metadata
        unit = metadata.get("unit", "pixel")
        units = {"X": unit, "Y": metadata.get("yunit", unit)}
        steps = {axis: (1 / count, units[axis]) for axis, count in _read_resolution(page).items()}
        steps["Z"] = metadata.get("spacing"), metadata.get("zunit", unit)
        steps["T"] = metadata.get("finterval"), metadata.get("tunit", "s")
    elif tiff.is_lsm:
        steps = {axis: (tiff.lsm_metadata.get(f"VoxelSize{axis}", 0) * 1e6, "µm") for axis in "XYZ"}
        steps["T"] = tiff.lsm_metadata.get("TimeIntervall"), "s"
    elif tiff.is_svs and (match := re.search(r"\|\s*MPP = ([\d.]+)", page.description)):
        steps = dict.fromkeys("XY", (match[1], "µm"))
    elif (tiff.is_ndpi or tiff.is_qpi or tiff.is_scn) and page.resolutionunit == tifffile.RESUNIT.CENTIMETER:
        steps = {axis: (1e4 / count, "µm") for axis, count in _read_resolution(page).items()}
    quantities = {axis: _parse_quantity(*step) for axis, step in steps.items()}
    found = {axis: quantity for axis, quantity in quantities.items() if quantity is not None}
    if "X" in found and _is_print_resolution(found["X"]):
        del found["X"]
    return found


def _read_resolution(page: Any) -> dict[str, float]:
    """Return the number of pixels in a unit along X and Y."""
    counts = zip("XY", page.resolution, strict=True)
    return {axis: count for axis, count in counts if count} if "XResolution" in page.tags else {}


def _read_ome_interval(pixels: ElementTree.Element) -> tuple[Any, str]:
    if pixels.get("TimeIncrement"):
        return pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s")
    planes = pixels.findall("{*}Plane[@TheC='0'][@TheZ='0'][@DeltaT]")
    times = sorted(time.value if (time := _parse_quantity(plane.get("DeltaT"), "s")) else 0 for plane in planes)
    return (float(np.median(np.diff(times))), planes[0].get("DeltaTUnit", "s")) if len(times) > 1 else (None, "s")


def _is_print_resolution(size: Quantity) -> bool:
    """ImageJ and Bio-Formats turn the DPI of a photograph into a calibration."""
    inches = size.convert("inch")
    return size.unit == "inch" or (inches is not None and any(abs(inches * dpi - 1) < 2e-4 for dpi in _COMMON_DPI))


def list_ome_pixels(tiff: Any) -> list[ElementTree.Element]:
    """List the OME `Pixels` element of each series, or nothing if the file has no valid OME metadata."""
    try:
        return ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels") if tiff.is_ome else []
    except ElementTree.ParseError:
        return []


def _parse_quantity(text: Any, unit: Any) -> Quantity | None:
    try:
        value = float(text)
    except (TypeError, ValueError):
        return None
    # ImageJ escapes characters outside ASCII.
    unit = re.sub(r"\\u([0-9A-Fa-f]{4})", lambda match: chr(int(match[1], 16)), str(unit))
    return Quantity(value, unit) if 0 < value < math.inf and unit.lower() not in _NO_UNITS else None
