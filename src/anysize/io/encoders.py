"""Finished pixels as a TIFF or a PNG, neither of which is ever whole in memory."""

import io
import struct
import warnings
import zlib
from collections.abc import Sequence
from typing import IO, Any
from xml.sax.saxutils import escape

import numpy as np
import tifffile

from anysize.geometry import Window
from anysize.io.allowance import buffer_bytes
from anysize.io.spool import TILE, TileSpool
from anysize.structures.raster import Georeference, Raster

_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)
_METADATA_TAG, _NODATA_TAG = 42112, 42113
_MOST_CLASSIC_BYTES = 7 << 29
"""Of tiles in a classic TIFF, whose offsets end at 4 GB."""
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_PNG_INDEXED, _PNG_UP_FILTER = 3, 2


def encode_tiff(
    file: IO[bytes], spool: TileSpool, place: Georeference | None, palette: np.ndarray | None, names: Sequence[str]
) -> None:
    """Tiled and compressed, with overviews down to one tile that take the nearest pixel, as labels need."""
    levels = [spool]
    while max(levels[-1].size) > TILE:
        levels.append(levels[-1].halved())
    options: dict[str, Any] = {"tile": (spool.side, spool.side), "compression": "zlib", "dtype": spool.dtype}
    options |= {"metadata": None, "software": "anysize", **_colours(spool, palette)}
    nodata = (
        [] if spool.nodata is None else [(_NODATA_TAG, "s", 0, repr(float(spool.nodata)).removesuffix(".0"), False)]
    )
    described = [*_placing_tags(place), *_naming_tags(names)]
    big = sum(level.compressed_bytes for level in levels) > _MOST_CLASSIC_BYTES
    with tifffile.TiffWriter(file, bigtiff=big) as tiff:
        for level in levels:
            shape = level.size if spool.channels == 1 else (*level.size, spool.channels)
            tags, reduced = nodata + described * (level is spool), int(level is not spool)
            tiff.write(level.compressed_tiles(), shape=shape, subfiletype=reduced, extratags=tags, **options)


def _colours(raster: Raster, palette: np.ndarray | None) -> dict[str, Any]:
    if raster.channels > 1:
        is_rgb = raster.channels == 3 and raster.dtype == np.uint8
        return {"photometric": "rgb" if is_rgb else "minisblack", "planarconfig": "contig"}
    if palette is None or raster.dtype not in (np.uint8, np.uint16):
        return {"photometric": "minisblack"}
    table = np.zeros((1 << 8 * raster.dtype.itemsize, 3), np.uint16)
    table[: len(palette)] = np.asarray(palette, np.uint16)[: len(table)] * 257
    return {"photometric": "palette", "colormap": table.T}


def _placing_tags(place: Georeference | None) -> list[Any]:
    """GDAL spells out the place for an image of one pixel, and its tags hold for any size."""
    if place is None:
        return []
    import rasterio

    profile = {"crs": place.crs, "transform": rasterio.Affine(*place.transform), "dtype": "uint8"}
    with rasterio.Env(GDAL_PAM_ENABLED="NO"), rasterio.MemoryFile() as memory:
        with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
            memory.open(driver="GTiff", height=1, width=1, count=1, **profile).close()
        with tifffile.TiffFile(io.BytesIO(memory.read())) as tiff:
            return [tag.astuple() for tag in tiff.pages.first.tags if tag.code in _GEO_TAGS]


def _naming_tags(names: Sequence[str]) -> list[Any]:
    # GDAL unescapes these twice.
    items = "".join(
        f'<Item name="DESCRIPTION" sample="{band}" role="description">{escape(escape(name))}</Item>'
        for band, name in enumerate(names)
    )
    text = f"<GDALMetadata>{items}</GDALMetadata>".encode(errors="replace")
    return [(_METADATA_TAG, "s", 0, text, False)] if names else []


def png_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def encode_png(file: IO[bytes], raster: Raster, palette: np.ndarray | None) -> None:
    def chunk(kind: bytes, data: bytes) -> None:
        file.write(png_chunk(kind, data))

    height, width = raster.size
    indexed = palette is not None and raster.channels == 1 and raster.dtype == np.uint8
    colour_type = _PNG_INDEXED if indexed else _PNG_COLOUR_TYPES[raster.channels]
    file.write(b"\x89PNG\r\n\x1a\n")
    chunk(b"IHDR", struct.pack(">IIBBxxx", width, height, 8 * raster.dtype.itemsize, colour_type))
    if indexed:
        # All 256 entries, since a value beyond the palette is an error to some readers.
        chunk(b"PLTE", np.asarray(palette, np.uint8).tobytes()[:768].ljust(768, b"\0"))
    above = np.zeros((1, width * raster.channels * raster.dtype.itemsize), np.uint8)
    step = min(max(buffer_bytes() // above.size, 1), TILE)
    deflate = zlib.compressobj(3)
    for top in range(0, height, step):
        pixels = raster.read(Window(top, 0, min(step, height - top), width))
        rows = pixels.astype(raster.dtype.newbyteorder(">"), copy=False).reshape(len(pixels), -1).view(np.uint8)
        filtered = np.insert(np.diff(rows, axis=0, prepend=above), 0, _PNG_UP_FILTER, axis=1)
        above = rows[-1:]
        if data := deflate.compress(filtered.data):
            chunk(b"IDAT", data)
    chunk(b"IDAT", deflate.flush())
    chunk(b"IEND", b"")
