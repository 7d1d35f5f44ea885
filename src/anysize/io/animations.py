"""The frames of an animated GIF, PNG or WebP. Each frame depends on those before it, so all are decoded to disk."""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.disk_copy import PixelLayout, RowChunks, stream_to_disk
from anysize.io.source import StoredImage, check_fits, check_shape

_WEBP_FLAGS_OFFSET, _WEBP_ANIMATION_FLAG = 20, 2


def may_be_animated(head: bytes) -> bool:
    """Return whether a picture can have several frames, judging by its first bytes."""
    if head.startswith(b"\x89PNG"):
        position = 8
        while position + 8 <= len(head):
            length, kind = struct.unpack_from(">I4s", head, position)
            if kind in (b"acTL", b"IDAT"):
                return kind == b"acTL"
            position += length + 12
        return True
    if head[8:16] == b"WEBPVP8X":
        return bool(head[_WEBP_FLAGS_OFFSET] & _WEBP_ANIMATION_FLAG)
    return head.startswith(b"GIF8")


class Animation:
    """A (frames, H, W, bands) array that is read with NumPy's slices."""

    def __init__(self, path: Path, plugin: Callable[[Any], Any], convert: Callable[[Image.Image], StoredImage]) -> None:
        self._path, self._plugin, self._convert = path, plugin, convert
        with path.open("rb") as file:
            image = plugin(file)
            check_shape((image.height, image.width), 1, path)
            check_fits(4 * image.height * image.width, path)
            # A PNG may begin with a still image for viewers that cannot animate.
            self._frames = range(1 if getattr(image, "default_image", False) else 0, image.n_frames)
            first = self._decode_frame(image, self._frames[0])
        self.palette, self.has_alpha, self.dtype = first.palette, first.raster.has_alpha, first.raster.dtype
        self.shape = len(self._frames), *first.raster.size, first.raster.channels
        layout = PixelLayout((self.shape[0] * self.shape[1], self.shape[2]), self.shape[3], self.dtype)
        rows = stream_to_disk(layout, path, self._stream_frames)
        if rows is None:
            raise InputError("the disk is too full to hold its frames", "Free some space.", path)
        self._rows, self.nbytes = rows, layout.nbytes

    def _decode_frame(self, image: Any, number: int) -> StoredImage:
        image.seek(number)
        # Each frame of a GIF may have a palette of its own.
        return self._convert(image.convert("RGB") if image.format == "GIF" else image)

    def _stream_frames(self) -> RowChunks:
        with self._path.open("rb") as file:
            image = self._plugin(file)
            for number in self._frames:
                yield self._decode_frame(image, number).raster.read()

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        height, width = self.shape[1:3]
        frames = np.arange(self.shape[0])[index[0]]
        parts = [self._rows.read(Window(int(frame) * height, 0, height, width))[index[1:]] for frame in frames.ravel()]
        return np.stack(parts) if frames.ndim else parts[0]
