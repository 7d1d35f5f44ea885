"""Writing small videos, and reading them back without anysize."""

from fractions import Fraction

import av
import numpy as np


def write_video(path, frames, codec="libx264", pixel_format="yuv420p", *, times=None, prepare=None, **options):
    """Write RGB or grey frames at 25 a second, or at `times` in milliseconds. `prepare` may change the stream."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=25, options={key: str(value) for key, value in options.items()})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.codec_context.thread_count = pixel_format, 1
        if times is not None:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(frames):
            layout = "rgb24" if pixels.ndim == 3 else "gray" if pixels.dtype == np.uint8 else "gray16le"
            frame = av.VideoFrame.from_ndarray(pixels, layout)
            frame.pts = number if times is None else times[number]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_video(path):
    """Return the RGB frames and their times in seconds, by decoding from the start."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    return [frame.to_ndarray(format="rgb24") for frame in frames], [frame.time for frame in frames]


def damage_packet(path, index):
    """Overwrite all but the start of one packet with noise."""
    with av.open(str(path)) as container:
        packet = bytes(list(container.demux(video=0))[index])
    content = path.read_bytes()
    assert content.count(packet) == 1
    path.write_bytes(content.replace(packet, packet[:2] + np.random.default_rng(0).bytes(len(packet) - 2)))
