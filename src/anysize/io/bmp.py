"""The uncompressed BMPs that Pillow refuses or misreads."""

import struct
from pathlib import Path

import numpy as np

from anysize.io.limits import check_fits, check_shape
from anysize.io.source import StoredImage
from anysize.structures.raster import ArrayRaster

_PLAIN, _BIT_FIELDS = 0, 3


def read_unusual_bmp(path: Path) -> StoredImage | None:
    """Read what Pillow cannot, or else give None.

    Pillow knows only the common bit fields, and it takes any palette of black and white for one bit a pixel.
    """
    with path.open("rb") as file:
        head = file.read(160).ljust(160, b"\0")
        offset, header, width, height, _, bits, compression, _, _, _, colours = struct.unpack_from(
            "<IIiiHHIIiiI", head, 10
        )
        fields = struct.unpack_from("<III", head, 54)
        two_colours = compression == _PLAIN and bits in (4, 8) and colours == 2
        odd_fields = compression == _BIT_FIELDS and bits in (16, 32) and fields != (0xFF0000, 0xFF00, 0xFF)
        if not 40 <= header <= 124 or not (two_colours or odd_fields):
            return None
        check_shape((abs(height), width), 3, path)
        check_fits(abs(height) * width * 8, path)
        stride = (width * bits + 31) // 32 * 4
        file.seek(offset)
        rows = np.frombuffer(file.read(stride * abs(height)), np.uint8).reshape(abs(height), stride)
    # Rows run from the bottom unless the height is negative.
    rows = np.ascontiguousarray(rows[:: -1 if height > 0 else 1])
    if two_colours:
        indices = rows if bits == 8 else np.stack([rows >> 4, rows & 15], axis=2).reshape(len(rows), -1)
        palette = np.frombuffer(head, np.uint8, 8, 14 + header).reshape(2, 4)[:, 2::-1]
        return StoredImage(ArrayRaster(indices[:, :width].copy()), palette.copy())
    packed = rows.view(f"<u{bits // 8}")[:, :width]
    bands = [np.rint((packed & field) * np.float32(255 / field)).astype(np.uint8) for field in fields]
    return StoredImage(ArrayRaster(np.stack(bands, axis=2)))
