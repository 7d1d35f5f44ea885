"""TIFFs whose strips are too large to decode in one piece, such as those that are a single strip."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from tifffile import COMPRESSION, PREDICTOR, TIFF

from anysize.io.allowance import band_bytes
from anysize.io.disk_copy import Bands
from anysize.io.streams import Pieces, in_rows, inflated, pieces, samples, unpacked, unzipped_lzw

Plane = tuple[Path, Any, int]
"""A file, a page of it, and the index of the plane's first strip or tile."""

_EXPANDERS: dict[int, Callable[[Pieces], Pieces]] = {
    COMPRESSION.NONE: iter,
    COMPRESSION.ADOBE_DEFLATE: inflated,
    COMPRESSION.DEFLATE: inflated,
    COMPRESSION.LZW: unzipped_lzw,
    COMPRESSION.PACKBITS: unpacked,
}


def can_stream(planes: Sequence[Plane]) -> bool:
    return all(_can_stream(*plane) for plane in planes)


def _can_stream(path: Path, page: Any, start: int) -> bool:
    key = page.keyframe
    if key.compression == COMPRESSION.LZW:
        with path.open("rb") as file:
            file.seek(page.dataoffsets[start])
            # The oldest files have their bits the other way round.
            if file.read(1) != b"\x80":
                return False
    plain = key.fillorder == 1 and key.bitspersample in (1, 2, 4, 8 * key.dtype.itemsize) and not key.is_subsampled
    return key.compression in _EXPANDERS and plain and not key.is_tiled and all(page.databytecounts)


def strip_bands(planes: Sequence[Plane]) -> Bands:
    key = planes[0][1].keyframe
    step = max(band_bytes() // (len(planes) * key.imagewidth * key.shaped[4] * key.dtype.itemsize), 1)
    with ExitStack() as stack:
        files = {path: stack.enter_context(path.open("rb")) for path in {path for path, _, _ in planes}}
        for parts in zip(*(_plane_bands(files[path], page, start, step) for path, page, start in planes), strict=True):
            yield np.concatenate(parts, axis=2)


def _plane_bands(file: IO[bytes], page: Any, start: int, step: int) -> Iterator[np.ndarray]:
    key = page.keyframe
    _, _, height, width, count = key.shaped
    row_bytes = (width * count * key.bitspersample + 7) // 8
    # The predictor for floats orders the bytes itself.
    stored = key.dtype if key.predictor >= PREDICTOR.FLOATINGPOINT else key.dtype.newbyteorder(key.parent.byteorder)
    for index, top in enumerate(range(0, height, key.rowsperstrip), start):
        data = _EXPANDERS[key.compression](pieces(file, page.dataoffsets[index], page.databytecounts[index]))
        for rows in in_rows(data, row_bytes, min(key.rowsperstrip, height - top), step):
            values = samples(rows, key.bitspersample, width * count) if key.bitspersample < 8 else rows.view(stored)
            yield TIFF.UNPREDICTORS[key.predictor](values.astype(key.dtype).reshape(-1, width, count), axis=-2)
