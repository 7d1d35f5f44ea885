"""Which packet of a video holds which frame, and when each frame is shown.

A frame's number is its position in the order of display, counting from 0. The frame rate and the frame count in a
header are often wrong, so the packets are listed, which needs no decoding.
"""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.io.video_gaps import MAX_REORDERED_FRAMES, count_missing, find_holes, insert_lost_frames

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream

_OPEN_OPTIONS = {
    # Playlists and lists to concatenate name other files or URLs, so only containers with their own frames are read.
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,ogg",
    "protocol_whitelist": "none",
    # This makes FFmpeg read an AVI file by its index. It would otherwise number the frames after damage too low.
    "fflags": "+sortdts",
}
_PROBED_PACKETS = 24
_DEFAULT_RATE = 25


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """The frames of a video. Packets are counted in the order of the file."""

    path: Path
    packets: np.ndarray
    """(frames,) the packet of each frame."""
    unusable: np.ndarray
    """The packets that border on lost ones, and those near damage in a file without display times."""
    ticks: np.ndarray
    """(frames + 1,) when each frame is shown and when the last one ends, in `time_base` since the first."""
    time_base: Fraction
    keyframes: np.ndarray
    """(K, 4) for each packet at which decoding can start: its index, byte position, byte size and decoding time."""
    first_frames: np.ndarray
    """(K,) the first frame that decoding from each of `keyframes` gives."""
    size: Size
    """The size of a frame before it is rotated, or (0, 0) if that is unknown."""
    pixel_aspect: Fraction
    """The width of a stored pixel over its height."""
    missing_seconds: float
    """How much longer the header says that the video is."""

    def __len__(self) -> int:
        return len(self.packets)

    def get_time(self, frame: int) -> float:
        """Return the seconds from the first frame to this one, rounded to microseconds."""
        return round(float(int(self.ticks[frame]) * self.time_base), 6)

    def find_frame(self, packet: int) -> int:
        """Return the frame that a packet holds, or -1 if that is unknown or is not shown."""
        return int(self._frames[packet]) if 0 <= packet < len(self._frames) else -1

    @cached_property
    def _frames(self) -> np.ndarray:
        frames = np.full(self.packets.max() + 1, -1)
        frames[self.packets] = np.arange(len(self))
        frames[self.unusable[self.unusable < len(frames)]] = -1
        return frames

    def find_keyframe(self, frame: int) -> int:
        """Return the row of `keyframes` from which a frame is decoded."""
        return max(int(np.searchsorted(self.first_frames, frame, "right")) - 1, 0)


@contextmanager
def open_stream(path: Path) -> Iterator["VideoStream"]:
    """Open the main video stream of a file. FFmpeg is given the open file, and can open nothing else."""
    import av

    with (
        path.open("rb") as file,
        av.open(file, "r", container_options=_OPEN_OPTIONS, metadata_errors="ignore") as media,
    ):
        stream = media.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise InputError("the file has no video that can be decoded", "Export it as an H.264 MP4 file.", path)
        # Decoders otherwise paint over damage without saying so. That of H.264 marks such frames, and with this option
        # it would fail on intact ones after a seek.
        if stream.codec_context.name != "h264":
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        # With several threads, an error would be raised for a later packet than the damaged one.
        stream.codec_context.thread_count = 1
        yield stream


def read_packets(stream: "VideoStream", *, all_streams: bool = False) -> Iterator["Packet"]:
    """Yield the stream's packets that have data, from the present position to the end or to what cannot be read."""
    import av

    media: Any = stream.container
    try:
        yield from (packet for packet in (media.demux() if all_streams else media.demux(stream)) if packet.size)
    except (av.InvalidDataError, av.EOFError):
        return


def decode_packet(stream: "VideoStream", packet: "Packet | None", index: int) -> list["VideoFrame"] | None:
    """Return the frames that are ready after a packet, or None if it is damaged. No packet ends the stream.

    The `pts` of a frame is replaced by the `index` of its packet, since a file's timestamps may be absent or repeated.
    """
    import av

    if packet is not None:
        packet.pts = packet.dts = index
    try:
        return stream.codec_context.decode(packet)
    except av.FFmpegError:
        return None


def build_index(path: Path) -> VideoIndex:
    """List the packets of a video, and work out the order and the times of its frames."""
    rows, payload, last_duration = array("d"), 0, 0
    with open_stream(path) as stream:
        for packet in read_packets(stream, all_streams=True):
            if packet.stream_index == stream.index:
                pts, dts, position = (
                    np.nan if value is None else value for value in (packet.pts, packet.dts, packet.pos)
                )
                rows.extend((pts, dts, position, packet.size, payload, packet.is_keyframe, packet.is_discard))
                last_duration = packet.duration or 0
            payload += packet.size
        codec, container = stream.codec_context, stream.container.format.name
        # AVI and ASF store no display times, and VP8 has packets that are never shown.
        may_differ = (codec.has_b_frames and container in ("avi", "asf")) or codec.name == "vp8"
        time_base = stream.time_base or Fraction(1, _DEFAULT_RATE)
        step = float(1 / (stream.guessed_rate or stream.average_rate or _DEFAULT_RATE) / time_base)
        size, pixel_aspect = (codec.height, codec.width), stream.sample_aspect_ratio or Fraction(1)
        declared = _read_duration(stream, time_base)
    times, decoding_times, positions, sizes, payloads, is_keyframe, is_cut = np.reshape(rows, (-1, 7)).T
    # Packets that an edit list has cut are not shown, but later frames may depend on them.
    shown, starts = np.flatnonzero(is_cut == 0), np.union1d(np.flatnonzero(is_keyframe), [0])
    packets = shown[np.argsort(times[shown], kind="stable")]
    unusable = packets[:0]
    if may_differ or not (np.diff(times[packets]) > 0).all() or not _is_decoded_in_order(path, packets):
        packets, unusable = _find_order_by_decoding(path, shown, starts)
    if not len(packets):
        raise InputError("the video has no frames that can be decoded", "Copy or export it again, or remove it.", path)
    ticks, positions = _make_ticks(times[packets], step, last_duration), np.nan_to_num(positions, nan=-1)
    missing = declared - ticks[-1] - (np.nanmin(times) if container.startswith("matroska") else 0)
    missing_seconds = float(missing * time_base) if missing > 3 * step else 0.0
    if container.startswith(("mov", "avi")):
        holes = packets[:0]  # They are read by their tables of packets, which damage among the packets does not affect.
    elif container == "mpeg":
        holes = packets[1:][count_missing(ticks)[:-1] > 0]  # Its positions are too coarse, but its rate never varies.
    else:
        holes = find_holes(positions, payloads)
    packets, ticks, cut_short = insert_lost_frames(
        packets, ticks, np.r_[holes, len(times)] if missing_seconds else holes
    )
    seek_times = np.nan_to_num(np.where(np.isnan(decoding_times), times, decoding_times))
    keyframes = np.column_stack([starts, positions[starts], sizes[starts], seek_times[starts]]).astype(np.int64)
    first_frames, unusable = _find_first_frames(packets, starts), np.union1d(unusable, cut_short)
    return VideoIndex(
        path, packets, unusable, ticks, time_base, keyframes, first_frames, size, pixel_aspect, missing_seconds
    )


def _read_duration(stream: "VideoStream", time_base: Fraction) -> float:
    """Return the length that the header declares for the stream, in `time_base`, or 0."""
    media: Any = stream.container
    if media.format.name == "avi":
        return stream.frames
    if media.format.name.startswith("matroska") and len(media.streams) == 1:
        return float(Fraction(media.duration or 0, 1_000_000) / time_base)
    return stream.duration or 0


def _decode_from_start(path: Path, limit: int | None = None) -> Iterator[tuple[int, bool]]:
    """Yield the packet of each frame in the order of display, and each damaged packet, with whether it is damaged."""
    with open_stream(path) as stream:
        for index, packet in enumerate(islice(read_packets(stream), limit)):
            frames = decode_packet(stream, packet, index)
            yield from [(index, True)] if frames is None else [(frame.pts or 0, frame.is_corrupt) for frame in frames]
        yield from ((frame.pts or 0, frame.is_corrupt) for frame in decode_packet(stream, None, 0) or ())


def _is_decoded_in_order(path: Path, packets: np.ndarray) -> bool:
    """Return whether the first packets give one frame each, in the order that their timestamps say."""
    decoded = list(_decode_from_start(path, _PROBED_PACKETS))
    # Damage says nothing against the timestamps.
    is_damaged = any(is_damaged for _, is_damaged in decoded)
    return is_damaged or [packet for packet, _ in decoded] == packets[packets < _PROBED_PACKETS].tolist()


def _find_order_by_decoding(path: Path, shown: np.ndarray, keyframes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the packet of each frame, and the packets between the keyframes around damage. Each counts as a frame."""

    def find_groups(packets: np.ndarray) -> np.ndarray:
        return np.searchsorted(keyframes, packets, "right")

    decoded, is_damaged = np.fromiter(_decode_from_start(path), np.dtype((np.int64, 2))).T
    damaged, incomplete = find_groups(decoded[is_damaged > 0]), find_groups(np.setdiff1d(shown, decoded))
    damaged = np.union1d(damaged, np.intersect1d(incomplete, np.r_[damaged - 1, damaged + 1]))
    unordered = shown[np.isin(find_groups(shown), damaged)]
    packets = np.r_[decoded[~np.isin(find_groups(decoded), damaged)], unordered]
    packets = packets[np.sort(np.unique(packets, return_index=True)[1])]
    return packets[np.argsort(find_groups(packets), kind="stable")], unordered


def _make_ticks(times: np.ndarray, step: float, last_duration: int) -> np.ndarray:
    """Return increasing times from 0, with the end of the last frame. `step` is the declared time between frames."""
    steps = np.diff(times)
    if not (steps > 0).all():
        ordered = np.diff(np.sort(times))
        if (ordered > 0).all() and np.abs(times - np.sort(times)).max() <= MAX_REORDERED_FRAMES * ordered.max():
            steps = ordered  # The times are those of decoding.
        elif (steps > 0).mean() > 0.9:
            steps = np.where(steps > 0, steps, step)  # A few are missing, or the clock was reset.
        else:
            steps = np.full(len(steps), step)
    last = last_duration if last_duration > 1 else steps[-1] if len(steps) else step
    return np.cumsum(np.maximum(np.r_[1, steps, last], 1)).round().astype(np.int64) - 1


def _find_first_frames(packets: np.ndarray, keyframes: np.ndarray) -> np.ndarray:
    # The frames that are stored after a keyframe but shown before it need the previous keyframe.
    order = np.argsort(packets, kind="stable")
    following = np.searchsorted(packets[order], keyframes)
    return np.maximum.accumulate(np.append(order, len(packets))[following])
