"""The position and scale of a written raster: GeoTIFF tags, ImageJ's calibration, and the files beside a picture."""

import io
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import tifffile

from anysize.geometry import Size
from anysize.structures.raster import Georeference, Quantity, Spacing

AUXILIARY_ENDING = ".aux.xml"
"""GDAL keeps in this file what a raster's format cannot store."""
_WORLD_FILE_SUFFIXES = {".png": ".pgw", ".jpg": ".jgw"}
_GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_GDAL_METADATA_TAG, _GDAL_NODATA_TAG = 42112, 42113


@lru_cache(8)
def _write_with_gdal(georeference: Georeference, driver: str) -> tuple[bytes, bytes]:
    """Let GDAL write an image of one pixel. Return the file and its `.aux.xml`, which is empty if it needs none."""
    import rasterio

    profile: dict[str, Any] = {"driver": driver, "height": 1, "width": 1, "count": 1, "dtype": "uint8"}
    quiet = warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning)
    with quiet, rasterio.Env(GDAL_PAM_ENABLED="YES"), tempfile.TemporaryDirectory() as folder:
        image, auxiliary = Path(folder, "image"), Path(folder, f"image{AUXILIARY_ENDING}")
        rasterio.open(image, "w", **profile, **georeference.to_rasterio()).close()
        return image.read_bytes(), auxiliary.read_bytes() if auxiliary.exists() else b""


def make_georeference_tags(georeference: Georeference | None) -> list[Any]:
    """Return the GeoTIFF tags for tifffile's `extratags`."""
    if georeference is None:
        return []
    with tifffile.TiffFile(io.BytesIO(_write_with_gdal(georeference, "GTiff")[0])) as tiff:
        return [tag.astuple() for tag in tiff.pages.first.tags if tag.code in _GEOTIFF_TAGS]


def make_sidecars(name: str, georeference: Georeference | None) -> dict[str, bytes]:
    """Return the files that put the raster `name` on the map, by name. `name` may also be only an ending.

    A PNG or JPEG gets a world file and an `.aux.xml`. A TIFF needs the latter only if GeoTIFF cannot store its CRS.
    """
    base, dot, extension = name.rpartition(".")
    suffix = dot + extension
    if georeference is None or suffix not in (".tif", *_WORLD_FILE_SUFFIXES):
        return {}
    files = {name + AUXILIARY_ENDING: _write_with_gdal(georeference, "GTiff" if suffix == ".tif" else "PNG")[1]}
    if suffix in _WORLD_FILE_SUFFIXES and not georeference.is_fitted:
        a, b, c, d, e, f = georeference.transform
        # A world file gives the centre of the first pixel, and not its corner.
        numbers = a, d, b, e, c + (a + b) / 2, f + (d + e) / 2
        files[base + _WORLD_FILE_SUFFIXES[suffix]] = "".join(f"{float(number)!r}\n" for number in numbers).encode()
    return {file: content for file, content in files.items() if content}


def resize_georeference(georeference: Georeference | None, size: Size, new_size: Size) -> Georeference | None:
    """Return the georeference of an image of `size` after it is resized to `new_size`."""
    if georeference is None or size == new_size:
        return georeference
    rows, columns = size[0] / new_size[0], size[1] / new_size[1]
    a, b, c, d, e, f = georeference.transform
    points = tuple((row / rows, column / columns, x, y, z) for row, column, x, y, z in georeference.control_points)
    rpcs = dict(georeference.rpcs)
    if rpcs:
        for axis, factor in (("LINE", rows), ("SAMP", columns)):
            # RPCs put pixel centres at whole numbers. A value may be followed by its unit.
            rpcs[f"{axis}_OFF"] = repr((float(rpcs[f"{axis}_OFF"].split()[0]) + 0.5) / factor - 0.5)
            rpcs[f"{axis}_SCALE"] = repr(float(rpcs[f"{axis}_SCALE"].split()[0]) / factor)
    transform = a * columns, b * rows, c, d * columns, e * rows, f
    return Georeference(georeference.crs, transform, points, tuple(rpcs.items()), georeference.is_fitted)


def resize_spacing(spacing: Spacing | None, size: Size, new_size: Size) -> Spacing | None:
    """Return the spacing of an image of `size` after it is resized to `new_size`."""
    if spacing is None:
        return None
    x = Quantity(spacing.x.value * size[1] / new_size[1], spacing.x.unit)
    return spacing._replace(x=x, y=Quantity(spacing.y.value * size[0] / new_size[0], spacing.y.unit))


def make_imagej_options(
    spacing: Spacing | None, counts: Mapping[str, int], frame_interval: Quantity | None = None
) -> dict[str, Any]:
    """Return the options with which tifffile writes a calibration and the axes of a stack, as ImageJ does.

    `counts` has the number of `images` in the file, and of its `channels`, `slices` and `frames` where it has such.
    """
    fields: dict[str, Any] = {"ImageJ": "1.11a", **counts}
    options: dict[str, Any] = {}
    if len(counts) > 1:
        fields["hyperstack"] = "true"
    if "channels" in counts:
        fields["mode"] = "grayscale"
    if spacing is not None:
        unit = spacing.x.unit
        height = spacing.y.convert(unit) or spacing.y.value
        options = {"resolution": (1 / spacing.x.value, 1 / height), "resolutionunit": tifffile.RESUNIT.NONE}
        fields["unit"] = _spell_unit(unit)
        if spacing.z is not None:
            # Most readers take the slice step to be in the unit of the pixels.
            step = spacing.z.convert(unit)
            fields |= {"spacing": step} if step else {"spacing": spacing.z.value, "zunit": _spell_unit(spacing.z.unit)}
        frame_interval = spacing.t or frame_interval
    if frame_interval is not None:
        fields["finterval"] = frame_interval.value
        if frame_interval.unit not in ("s", "sec"):
            fields["tunit"] = _spell_unit(frame_interval.unit)
    return options | {"description": "".join(f"{key}={value}\n" for key, value in fields.items())}


def _spell_unit(unit: str) -> str:
    """Spell a unit in ASCII, as a TIFF's description must be. ImageJ reads `um` as micrometres."""
    unit = unit.replace("\N{MICRO SIGN}", "u").replace("\N{GREEK SMALL LETTER MU}", "u")
    return "".join(letter if " " <= letter <= "~" else f"\\u{ord(letter):04X}" for letter in unit)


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
