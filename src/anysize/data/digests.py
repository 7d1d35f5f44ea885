"""Digests of decoded images and labels. They survive copying, renaming and saving again without loss.

Models store the digests of images, so the way in which those are computed must never change.
"""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from anysize.data.dataset import Record
from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.digest import value_digest
from anysize.io.open import open_raster
from anysize.io.scan_cache import visit_once
from anysize.structures.raster import Raster

T = TypeVar("T")

DIGEST_BYTES = 8
_BLOCK_SIDE = 1024
_MAX_IMAGE_BLOCKS = 64
_CHECKSUM_PIECE_BYTES = 1 << 12
_CHECKSUM_IMAGE_PIECES, _CHECKSUM_LABEL_PIECES = 4, 1 << 14


def short_digest(*values: object) -> str:
    return value_digest(*values)[: 2 * DIGEST_BYTES]


def raster_digest(raster: Raster, max_blocks: int | None = None) -> str:
    """A digest of a raster's size and pixels. With `max_blocks`, a larger raster is sampled in so many blocks."""
    whole = Window.of(raster.size)
    corners = [
        (top, left) for top in range(0, whole.height, _BLOCK_SIDE) for left in range(0, whole.width, _BLOCK_SIDE)
    ]
    if max_blocks is not None and len(corners) > max_blocks:
        corners = [corners[index * (len(corners) - 1) // (max_blocks - 1)] for index in range(max_blocks)]
    digest = hashlib.sha256(f"{whole.height}x{whole.width}".encode())
    for top, left in corners:
        pixels = raster.read(Window(top, left, _BLOCK_SIDE, _BLOCK_SIDE).intersect(whole))
        digest.update(np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("<")).data)
    return digest.hexdigest()[: 2 * DIGEST_BYTES]


def cached_digests(
    items: Sequence[T],
    sources: Callable[[T], Sequence[Path | bytes]],
    digest: Callable[[T], str],
    context: str,
    title: str,
) -> list[str]:
    """The digest of each item, which is computed again only when its `sources` or the `context` change."""
    digests = []
    for _, facts in visit_once(items, sources, lambda item: {"digest": digest(item)}, context, title) if items else ():
        if isinstance(facts, InputError):
            raise facts
        digests.append(facts["digest"])
    return digests


def image_digests(records: Sequence[Record]) -> list[str]:
    """The digest of each record's whole image."""

    def digest(path: Path) -> str:
        return raster_digest(open_raster(path), _MAX_IMAGE_BLOCKS)

    return cached_digests([record.image for record in records], lambda path: [path], digest, "", "Identifying images")


def format1_checksum(path: Path, *, is_label: bool = False) -> tuple[int, int]:
    """A file's size and CRC, as the checkpoints of format 1 hold them."""
    size, pieces = path.stat().st_size, _CHECKSUM_LABEL_PIECES if is_label else _CHECKSUM_IMAGE_PIECES
    with path.open("rb") as file:
        if size <= pieces * _CHECKSUM_PIECE_BYTES:
            return size, zlib.crc32(file.read())
        checksum = 0
        for piece in range(pieces):
            file.seek((size - _CHECKSUM_PIECE_BYTES) * piece // (pieces - 1))
            checksum = zlib.crc32(file.read(_CHECKSUM_PIECE_BYTES), checksum)
        return size, checksum
