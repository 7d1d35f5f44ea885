"""Decoding any frame of a video by its number. Open decoders are kept, so that reading in order never seeks."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from anysize.io.video_gaps import MAX_REORDERED_FRAMES
from anysize.io.video_index import VideoIndex, decode_packet, open_stream, read_packets

if TYPE_CHECKING:
    from av import Packet, VideoFrame

_MAX_IDLE_DECODERS = 4
_SEEK_ATTEMPTS = 3

_Numbered = tuple[int, "VideoFrame | None"]


class _Decoder(ExitStack):
    """A position in a video. One thread uses it at a time."""

    def __init__(self, index: VideoIndex) -> None:
        super().__init__()
        self.index = index
        self._frames: Iterator[_Numbered] = iter(())
        self._number: int | None = None
        self._frame: VideoFrame | None = None

    def count_frames_to(self, number: int) -> int | None:
        """Return how many frames lie ahead until `number`, or None if seeking is needed or quicker."""
        first = self.index.first_frames[self.index.find_keyframe(number)]
        return number - self._number if self._number is not None and first - 1 <= self._number <= number else None

    def read(self, number: int) -> "VideoFrame | None":
        if self.count_frames_to(number) is None:
            keyframe = self.index.find_keyframe(number)
            self._frames = _drop_dependants(self.index, self._decode(keyframe, self._seek(keyframe)))
            self._number = None
        while self._number is None or self._number < number:
            self._number, self._frame = next(self._frames, (number, None))
        return self._frame

    def _seek(self, wanted: int) -> Iterator["Packet"]:
        """Return the packets from row `wanted` of the index's keyframes on.

        Where a seek ends differs between containers, so the keyframe is recognised by its position in the file.
        """
        import av

        keyframes = self.index.keyframes
        for attempt in range(_SEEK_ATTEMPTS):
            if (target := wanted - attempt**2) <= 0:
                break
            if self._number is None and attempt == 0:
                self._open(is_primed=True)
            try:
                self._stream.container.seek(int(keyframes[target, 3]), stream=self._stream)  # type: ignore[attr-defined]
            except av.FFmpegError:
                break
            packets = read_packets(self._stream)
            for packet in packets:
                if (packet.pos or 0) > keyframes[wanted, 1]:
                    break
                if packet.is_keyframe and (packet.pos, packet.size) == tuple(keyframes[wanted, 1:3]):
                    return chain([packet], packets)
        self._open(is_primed=wanted > 0)
        packets = read_packets(self._stream)
        for _ in range(1, keyframes[wanted, 0]):
            next(packets, None)
        return packets

    def _open(self, *, is_primed: bool) -> None:
        self.close()
        self._stream = self.enter_context(open_stream(self.index.path))
        if is_primed:
            # Only the first packet may have the stream's headers, or name an encoder whose faults must be allowed for.
            decode_packet(self._stream, next(read_packets(self._stream), None), 0)
            self._stream.codec_context.flush_buffers()

    def _decode(self, keyframe: int, packets: Iterator["Packet"]) -> Iterator[_Numbered]:
        """Yield every frame from a keyframe on, with None for one that the decoder drops or finds damaged."""
        index, number, damaged = self.index, int(self.index.first_frames[keyframe]), set()
        for position, packet in enumerate(chain(packets, [None]), index.keyframes[keyframe, 0]):
            frames = decode_packet(self._stream, packet, position)
            if frames is None or (packet is not None and packet.is_corrupt):
                damaged.add(position)
            for frame in frames or ():
                source = frame.pts or 0
                if (found := index.find_frame(source)) >= number:
                    yield from ((lost, None) for lost in range(number, found))
                    yield found, None if frame.is_corrupt or source in damaged else frame
                    number = found + 1
        yield from ((lost, None) for lost in range(number, len(index)))


def _drop_dependants(index: VideoIndex, frames: Iterator[_Numbered]) -> Iterator[_Numbered]:
    """Also replace the frames that may be predicted from a damaged one: those stored after it, up to a keyframe."""
    waiting: deque[_Numbered] = deque()
    first_damaged: dict[int, int] = {}
    for number, frame in frames:
        waiting.append((number, frame))
        if frame is None:
            keyframe, packet = index.find_keyframe(number), index.packets[number]
            first_damaged[keyframe] = min(first_damaged.get(keyframe, packet), packet)
        # A frame waits for those that are stored before it but shown after it.
        to_come = index.packets[number + 1 : number + 1 + MAX_REORDERED_FRAMES].min(initial=np.iinfo(np.int64).max)
        while waiting and index.packets[waiting[0][0]] < to_come:
            ready, picture = waiting.popleft()
            is_intact = index.packets[ready] < first_damaged.get(index.find_keyframe(ready), np.inf)
            yield ready, picture if is_intact else None


_idle: list[_Decoder] = []
_lock = threading.Lock()


def decode_frame(index: VideoIndex, number: int) -> "VideoFrame | None":
    """Return a frame, or None if it is damaged or depends on a damaged one. Several threads may call this at once."""
    with _lock:
        decoders = [decoder for decoder in _idle if decoder.index is index]
        ahead = [decoder for decoder in decoders if decoder.count_frames_to(number) is not None]
        decoder = min(ahead, key=lambda decoder: decoder.count_frames_to(number) or 0, default=None)
        if decoder is None:
            # A second decoder is opened, so that a look at another frame does not move one that reads in order.
            decoder = decoders[0] if len(decoders) > 1 else _Decoder(index)
        if decoder in _idle:
            _idle.remove(decoder)
    with ExitStack() as on_error:
        on_error.push(decoder)
        frame = decoder.read(number)
        on_error.pop_all()
    with _lock:
        _idle.append(decoder)
        if len(_idle) > _MAX_IDLE_DECODERS:
            _idle.pop(0).close()
    return frame


def close_decoders() -> None:
    """Free the memory and the files of the decoders that are not in use."""
    with _lock:
        while _idle:
            _idle.pop().close()


def _reset_lock() -> None:
    global _lock
    _lock = threading.Lock()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    # A forked process would share the position in each open file with its parent.
    os.register_at_fork(before=close_decoders, after_in_child=_reset_lock)
