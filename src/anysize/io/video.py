"""Videos, as a source with a time axis. `ImageRef(path, t=n)` is frame n in the order of display."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from anysize.errors import InputError
from anysize.io.axes import Axes, Plane
from anysize.io.memory import ByteCache
from anysize.io.source import ImageRef, Source, StoredImage, lazy_property, report_read_errors
from anysize.io.video_decoder import decode_frame
from anysize.io.video_index import VideoIndex, build_index
from anysize.structures.raster import ArrayRaster, Quantity

if TYPE_CHECKING:
    from av import VideoFrame

_MAGIC = (b"\x1a\x45\xdf\xa3", b"\0\0\1\xba", b"\0\0\1\xb3", b"\x30\x26\xb2\x75", b"FLV\1", b"OggS")
"""Matroska, two kinds of MPEG, ASF, Flash and Ogg."""
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_STILL_BRANDS = (b"heic", b"heix", b"mif1", b"avif", b"crx ", b"jp2 ")
_TRANSPORT_PACKETS = ((0, 188), (4, 192))
"""The offset of the first sync byte and the packet size, in an MPEG transport stream and in a camcorder's."""
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
"""The EXIF orientation for the upper left 2x2 entries of a display matrix."""
_indices = ByteCache[VideoIndex](1 << 25, lambda index: 4 * index.packets.nbytes + 2 * index.keyframes.nbytes)


class DamagedFrameError(InputError):
    """One frame of a video cannot be decoded. Others may be intact."""


@dataclass(frozen=True)
class _FrameRefs(Sequence[ImageRef]):
    """A reference to each frame, which takes no memory."""

    path: Path
    frames: range

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: Any) -> Any:
        frames = self.frames[index]
        return _FrameRefs(self.path, frames) if isinstance(frames, range) else ImageRef(self.path, t=frames)


class VideoSource(Source):
    """Frames are 8-bit RGB, or have one band of 8 or 16 bits if the file stores grey."""

    suffixes = frozenset(
        {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".mts", ".m2ts", ".ogv"}
    )
    format_names = ("video",)

    def __init__(self, path: Path, axes: str | None = None, head: bytes = b"") -> None:
        super().__init__(path, None, head)  # The axes of a video are never in doubt.

    @staticmethod
    def detect(path: Path, head: bytes) -> bool:
        is_mp4 = head[4:8] in _FIRST_BOXES and head[8:12] not in _STILL_BRANDS
        is_transport_stream = any(head[first::step].startswith(b"G" * 8) for first, step in _TRANSPORT_PACKETS)
        return is_mp4 or is_transport_stream or head[8:12] == b"AVI " or head.startswith(_MAGIC)

    @lazy_property
    def index(self) -> VideoIndex:
        with report_read_errors(self.path, "video"):
            stat = self.path.stat()
            version = self.path.absolute(), stat.st_ino, stat.st_mtime_ns, stat.st_size
            return _indices.get(version, lambda: build_index(self.path.absolute()))

    @property
    def frame_interval(self) -> Quantity:
        """The mean time between frames."""
        return Quantity(self.index.get_time(len(self.index)) / len(self.index), "s")

    def _read_axes(self) -> Sequence[Axes]:
        return [Axes("TYX", (len(self.index), 1, 1))]

    def _list_planes(self) -> Sequence[ImageRef]:
        return _FrameRefs(self.path, range(len(self.index))) if len(self.index) > 1 else [ImageRef(self.path)]

    def open_stored(self, ref: ImageRef) -> StoredImage:
        return super().open_stored(ref._replace(t=None) if ref.t == 0 and len(self.index) == 1 else ref)

    def _read(self, array: int, plane: Plane) -> StoredImage:
        number = plane.t or 0
        frame = decode_frame(self.index, number)
        if frame is None:
            raise DamagedFrameError(f"frame {number} is damaged", "Copy or export the video again.", self.path)
        height, width = self.index.size
        # Where a stream changes its resolution, players scale the frames to the size that it began with.
        pixels = _convert_frame(frame.reformat(width or None, height or None))
        return StoredImage(ArrayRaster(pixels), None, _read_orientation(frame), lossy=True, is_colour=pixels.ndim == 3)


def _convert_frame(frame: "VideoFrame") -> np.ndarray:
    """Return (H, W, 3) RGB by the frame's own colour matrix and range, or the (H, W) values of a grey frame."""
    layout = frame.format
    if layout.name.startswith("gray") and layout.components[0].bits <= 16 and "f" not in layout.name:
        dtype = np.dtype("u1" if layout.name == "gray" else ">u2" if layout.is_big_endian else "<u2")
        rows = np.frombuffer(bytes(frame.planes[0]), dtype).reshape(frame.height, -1)[:, : frame.width]
        return rows.astype(dtype.newbyteorder("="))
    return np.ascontiguousarray(frame.to_ndarray(format="rgb24", src_color_range=frame.color_range, threads=1))


def _read_orientation(frame: "VideoFrame") -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    entries = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
    a, b, c, d = np.round(entries / max(np.abs(entries).max(), 1)).astype(int).tolist()
    return _ORIENTATIONS.get((a, b, c, d), 1)


def is_video(path: Path) -> bool:
    """Return whether the path has a video's suffix and is not a hidden file left by an operating system."""
    return path.suffix.lower() in VideoSource.suffixes and not path.name.startswith(".")
