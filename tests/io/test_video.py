"""Videos as a source. The oracle is plain decoding from the start, and each frame's number drawn into it."""

from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest

from anysize.errors import InputError
from anysize.io import video_decoder
from anysize.io.open import list_images, open_raster, open_source
from anysize.io.source import ImageRef
from anysize.io.video import DamagedFrameError
from videos import damage_packet, read_video, write_video

COUNT = 60
TEXTURE = np.random.default_rng(0).integers(60, 200, (12, 40, 3), np.uint8).repeat(4, 0).repeat(4, 1)
KINDS = {
    "a.mp4": {"g": 12, "bf": 3, "sc_threshold": 0},
    "open.mp4": {"x264-params": "keyint=12:open-gop=1:bframes=3:b-adapt=0:scenecut=0"},
    "a.mkv": {"g": 12, "bf": 3, "sc_threshold": 0},
    "a.avi": {"g": 12, "bf": 3, "sc_threshold": 0},
    "a.mts": {"g": 12, "bf": 3},
    "a.flv": {"g": 12, "bf": 3},
    "xvid.avi": {"codec": "mpeg4", "g": 12, "bf": 2},
    "jpeg.avi": {"codec": "mjpeg", "pixel_format": "yuvj420p"},
    "a.mpg": {"codec": "mpeg2video", "g": 12, "bf": 2},
    "a.wmv": {"codec": "wmv2", "g": 12},
    "a.webm": {"codec": "libvpx", "g": 12, "auto-alt-ref": 1, "lag-in-frames": 8},
}


def draw_frames(count=COUNT):
    frames = [TEXTURE[:, number : number + 64].copy() for number in range(count)]
    for number, frame in enumerate(frames):
        frame[:8] = (255 * (number >> np.arange(8) & 1)).repeat(8)[:, None]
    return frames


def read_number(pixels):
    return int((pixels[4, 4::8, 1] > 127) @ (1 << np.arange(8)))


def read_or_none(path, number):
    try:
        return open_raster(ImageRef(path, t=number)).read()
    except DamagedFrameError:
        return None


@pytest.mark.parametrize("name", KINDS)
def test_any_frame_is_read_by_its_number_from_several_threads(tmp_path, name):
    path = write_video(tmp_path / name, draw_frames(), **KINDS[name])
    expected, _ = read_video(path)
    source = open_source(path)
    assert [ref.t for ref in source.refs()] == list(range(COUNT))
    assert [source.index.get_time(number) for number in range(COUNT)] == pytest.approx(np.arange(COUNT) / 25)
    assert not source.index.missing_seconds
    order = np.random.default_rng(0).permutation(COUNT).tolist()
    with ThreadPoolExecutor(3) as threads:
        for number, pixels in zip(order, threads.map(lambda number: read_or_none(path, number), order), strict=True):
            assert read_number(pixels) == number
            np.testing.assert_array_equal(pixels, expected[number])


def test_reading_in_order_decodes_each_packet_once(tmp_path, monkeypatch):
    path, decoded = write_video(tmp_path / "a.mp4", draw_frames(), **KINDS["open.mp4"]), []
    decode = video_decoder.decode_packet
    monkeypatch.setattr(video_decoder, "decode_packet", lambda *args: decoded.append(args[2]) or decode(*args))
    assert [read_number(read_or_none(path, number // 2)) for number in range(2 * COUNT)][::2] == list(range(COUNT))
    assert decoded == list(range(COUNT + 1))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv"])
def test_a_variable_frame_rate_keeps_numbers_and_times(tmp_path, name):
    times = np.cumsum(np.random.default_rng(0).integers(5, 400, COUNT))
    path = write_video(tmp_path / name, draw_frames(), times=times.tolist(), **KINDS[name])
    assert [open_source(path).index.get_time(t) for t in range(COUNT)] == pytest.approx((times - times[0]) / 1000)
    assert [read_number(read_or_none(path, number)) for number in (59, 13, 36, 0)] == [59, 13, 36, 0]


@pytest.mark.parametrize("name", ["a.mp4", "open.mp4", "a.mkv", "a.avi", "xvid.avi", "jpeg.avi"])
@pytest.mark.parametrize("packet", [3, 24])
def test_frames_are_right_or_called_damaged_and_later_ones_keep_their_numbers(tmp_path, name, packet):
    path = write_video(tmp_path / name, draw_frames(), **KINDS[name])
    expected, _ = read_video(path)
    damage_packet(path, packet)
    assert len(open_source(path).refs()) == COUNT
    for order in (range(COUNT), reversed(range(COUNT))):
        frames = {number: read_or_none(path, number) for number in order}
        lost = [number for number, pixels in frames.items() if pixels is None]
        assert lost and packet - (13 if "avi" in name else 4) <= min(lost) and max(lost) < packet + 13
        for number in frames.keys() - lost:
            np.testing.assert_array_equal(frames[number], expected[number])


@pytest.mark.parametrize("name", ["a.mkv", "a.mts", "a.flv", "jpeg.avi", "a.webm", "a.mpg"])
def test_frames_that_the_container_has_lost_are_counted(tmp_path, name):
    noise = np.random.default_rng(0).integers(0, 40, (COUNT, 48, 64, 3), np.uint8) * (np.arange(48) > 15)[:, None, None]
    quality = {"b": 4_000_000} if "codec" in KINDS[name] else {"crf": 8}
    path = write_video(tmp_path / name, draw_frames() + noise, **KINDS[name] | quality)
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) * 6 // 10] = bytes(len(content) * 6 // 10 - len(content) // 2)
    path.write_bytes(content)
    frames = [read_or_none(path, ref.t) for ref in open_source(path).refs()]
    numbers = {number: read_number(pixels) for number, pixels in enumerate(frames) if pixels is not None}
    assert all(number == drawn for number, drawn in numbers.items())
    assert len(frames) == COUNT > len(numbers) > COUNT / 2 and COUNT - 1 in numbers


@pytest.mark.parametrize("name", ["a.mkv", "jpeg.avi"])
def test_a_video_that_is_cut_short_says_by_how_much(tmp_path, name):
    path = write_video(tmp_path / name, draw_frames(), **KINDS[name])
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    index = open_source(path).index
    assert index.missing_seconds == pytest.approx((COUNT - len(index)) / 25) and len(index) < COUNT


@pytest.mark.parametrize("degrees", [90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_rotation_tag_is_applied(tmp_path, degrees, mirrored):
    def tag(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    if not hasattr(av.VideoStream, "set_display_rotation"):
        pytest.skip("This version of PyAV cannot write the tag.")
    path = write_video(tmp_path / "a.mp4", draw_frames(3), prepare=tag)
    rotated = np.rot90(read_video(path)[0][2], degrees // 90)
    np.testing.assert_array_equal(read_or_none(path, 2), rotated[:, ::-1] if mirrored else rotated)


@pytest.mark.parametrize(("colour_range", "luma"), [(1, [16, 126, 235]), (2, [0, 128, 255])])
@pytest.mark.parametrize("codec", ["libx264", "ffv1"])
def test_the_colour_range_is_applied(tmp_path, colour_range, luma, codec):
    planes = np.full((24, 48), 128, np.uint8)
    planes[:16] = np.repeat(luma, 16)
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream(codec, rate=25, options={"qp": "0"}, width=48, height=16)
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        frame.color_range = stream.codec_context.color_range = colour_range
        container.mux(stream.encode(frame) + stream.encode())
    np.testing.assert_allclose(read_or_none(tmp_path / "a.mkv", 0)[8, 8::16].T, [[0, 128, 255]] * 3, atol=1)


@pytest.mark.parametrize(("dtype", "layout"), [(np.uint8, "gray"), (np.uint16, "gray16le")])
def test_a_grey_video_has_one_band_with_its_stored_values(tmp_path, dtype, layout):
    frames = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (2, 21, 37), dtype)
    pixels = read_or_none(write_video(tmp_path / "a.mkv", frames, "ffv1", layout), 1)
    np.testing.assert_array_equal(pixels, frames[1][:, :, None], strict=True)


@pytest.mark.parametrize(
    "text", ["ffconcat version 1.0\nfile other.mp4\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp4\n"]
)
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.mp4", draw_frames(2))
    (tmp_path / "a.mp4").write_text(text)
    with pytest.raises(InputError, match="this is not a"):
        open_source(tmp_path / "a.mp4")
    with pytest.raises(av.FFmpegError), video_decoder.open_stream(tmp_path / "a.mp4"):
        pass


def test_videos_are_not_listed_among_images(tmp_path):
    write_video(tmp_path / "a.mp4", draw_frames(2))
    assert list_images(tmp_path) == []
