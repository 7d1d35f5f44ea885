"""Peak memory and speed of `anysize predict` on a video, and on the same video ten times over. Linux or macOS.

python benchmarks/video.py [--model RUN] [--video FILE] [--frames N] [-- OPTION...]

Without --model, a very light semantic network has random weights. Without --video, a drawn photograph pans at 256x256.
Options after `--` go to `predict`, as in `-- --track --overlay`.
"""

import argparse
import multiprocessing
import tempfile
from fractions import Fraction
from itertools import islice
from pathlib import Path

from measuring import command

REPEATS = (1, 10)
SIDE, RATE = 256, 25


def write_model(folder: Path) -> None:
    from anysize.models.settings import ModelSettings
    from untrained import write_untrained

    light = {"backbone": {"kind": "plain", "widths": (8, 16)}, "head": {"kind": "fpn", "width": 8}}
    write_untrained(folder, ModelSettings(name="light", **light), 2)


def write_videos(folder: Path, source: Path | None, count: int) -> int:
    """Encode up to `count` frames once, and copy their packets into a video for each of `REPEATS`."""
    import av

    from untrained import photo

    if source is None:
        scene = photo((SIDE, SIDE + count))
        frames = (av.VideoFrame.from_ndarray(scene[:, x : x + SIDE].copy(), "rgb24") for x in range(count))
    else:
        frames = islice(av.open(str(source)).decode(video=0), count)
    with av.open(str(folder / "once.mp4"), "w") as video:
        stream = video.add_stream("h264", RATE, {"preset": "veryfast", "crf": "18"})
        for number, frame in enumerate(frames):
            if number == 0:
                stream.height, stream.width = frame.height, frame.width
            frame.pts, frame.time_base = number, Fraction(1, RATE)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    count = number + 1
    for repeats in REPEATS:
        with av.open(str(folder / f"{repeats}.mp4"), "w") as video:
            for repeat in range(repeats):
                with av.open(str(folder / "once.mp4")) as once:
                    if repeat == 0:
                        stream = video.add_stream_from_template(once.streams.video[0])
                    for packet in (packet for packet in once.demux() if packet.size):
                        shift = int(Fraction(repeat * count, RATE) / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        video.mux(packet)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--video", type=Path)
    parser.add_argument("--frames", type=int, default=1500, help="the most frames in the shorter video")
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            if arguments.model is None:
                pool.apply(write_model, (folder / "model",))
            count = pool.apply(write_videos, (folder, arguments.video, arguments.frames))
        for repeats in REPEATS:
            model, out, frames = arguments.model or folder / "model", folder / f"out{repeats}", repeats * count
            measured = command("predict", model, folder / f"{repeats}.mp4", "--out", out, *arguments.options)
            listed = (out / f"{repeats}.frames.csv").read_text().splitlines()[1:]
            assert len(listed) == frames and all(line.endswith(",0") for line in listed)
            speed = f"{frames / measured.seconds:.1f} frames a second with start-up"
            print(f"{frames:,} frames: peak {measured.peak_gb:.3f} GB, {speed}", flush=True)


if __name__ == "__main__":
    main()
