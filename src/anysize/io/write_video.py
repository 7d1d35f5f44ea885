"""Writing pictures as an H.264 MP4 file, with the frame times of the video that they were drawn from."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np

from anysize.geometry import Size
from anysize.io.atomic import atomic_file, report_write_errors
from anysize.io.video_index import VideoIndex

_ENCODER_OPTIONS = {"preset": "superfast", "crf": "20", "bf": "0", "threads": "1"}
"""Without B-frames, the packets are in the order of their frames. With one thread, the bytes never vary."""
_BT709, _LIMITED_RANGE = 1, 1
_LENGTH = struct.Struct("<Q")


class VideoWriter:
    """Encodes in segments, which wait in `spool` until `finish` joins them. Frames without a picture are black."""

    def __init__(self, path: Path, index: VideoIndex, spool: IO[bytes]) -> None:
        self._path, self._index, self._spool = path, index, spool
        self._size: Size | None = None
        self._count = 0
        self._segment: tuple[io.BytesIO, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        """End the segment, so that the spool has every frame so far."""
        self._end_segment()
        return {"size": self._size, "count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._size, self._count = state["size"] and tuple(state["size"]), state["count"]

    def write(self, frame: int, picture: np.ndarray) -> None:
        """Add the (h, w, 3) uint8 RGB picture of a later frame than any before."""
        self._size = self._size or (picture.shape[0], picture.shape[1])
        if picture.shape[:2] != self._size:  # A resumed job may have another memory limit.
            picture = cv2.resize(picture, self._size[::-1], interpolation=cv2.INTER_AREA)
        self._fill_until(frame)
        self._encode(picture)

    def finish(self) -> None:
        import av

        self._fill_until(len(self._index))
        self._end_segment()
        ticks, time_base = self._index.ticks, self._index.time_base
        with atomic_file(self._path) as file, av.open(file, "w", "mp4") as video:
            stream = None
            for frame, packet in enumerate(self._read_packets()):
                if stream is None:
                    stream = video.add_stream_from_template(packet.stream)
                    stream.time_base = time_base
                packet.stream, packet.time_base, packet.duration = stream, time_base, ticks[frame + 1] - ticks[frame]
                packet.pts = packet.dts = ticks[frame]
                video.mux(packet)

    def close(self) -> None:
        if self._segment is not None:
            self._segment[1].container.close()

    def _fill_until(self, frame: int) -> None:
        assert self._size is not None
        while self._count < frame:
            self._encode(np.zeros((*self._size, 3), np.uint8))

    def _encode(self, picture: np.ndarray) -> None:
        import av

        # Players need colour at half the resolution, and so even sides.
        picture = cv2.copyMakeBorder(picture, 0, picture.shape[0] % 2, 0, picture.shape[1] % 2, cv2.BORDER_REPLICATE)
        if self._segment is None:
            self._segment = self._start_segment(picture.shape[0], picture.shape[1])
        frame = av.VideoFrame.from_numpy_buffer(np.asarray(picture, np.uint8), "rgb24")
        frame = frame.reformat(format="yuv420p", dst_colorspace="itu709", threads=1)
        frame.pts, stream = self._count, self._segment[1]
        stream.container.mux(stream.encode(frame))
        self._count += 1

    def _start_segment(self, height: int, width: int) -> tuple[io.BytesIO, Any]:
        import av

        buffer = io.BytesIO()
        stream = av.open(buffer, "w", "mp4").add_stream("h264", 25, dict(_ENCODER_OPTIONS), width=width, height=height)
        codec, (stored_height, stored_width) = stream.codec_context, self._index.size
        is_rotated = (height - width) * (stored_height - stored_width) < 0
        codec.sample_aspect_ratio = 1 / self._index.pixel_aspect if is_rotated else self._index.pixel_aspect
        codec.pix_fmt, codec.color_range = "yuv420p", _LIMITED_RANGE
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        return buffer, stream

    def _end_segment(self) -> None:
        if self._segment is None:
            return
        (buffer, stream), self._segment = self._segment, None
        with stream.container as container:
            container.mux(stream.encode())
        with report_write_errors(self._path):
            self._spool.write(_LENGTH.pack(buffer.getbuffer().nbytes) + buffer.getvalue())

    def _read_packets(self) -> Iterator[Any]:
        import av

        self._spool.seek(0)
        while header := self._spool.read(_LENGTH.size):
            with av.open(io.BytesIO(self._spool.read(*_LENGTH.unpack(header))), "r", "mp4") as segment:
                yield from (packet for packet in segment.demux() if packet.size)
