"""Videos and sequences of files, through `predict`. The oracle is predicting their frames one by one."""

import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

import anysize
from anysize.inference import jobs, memory, predictor, series
from predicting import STORED, contents, read_json, read_rows, save
from videos import damage_packet, read_video, write_video

COUNT = 14
TIMES = np.cumsum([0, *np.random.default_rng(0).integers(10, 200, COUNT - 1)])
TABLES = {"instance": "objects.csv", "keypoints": "keypoints.csv"}


@pytest.fixture(autouse=True)
def frequent_checkpoints(monkeypatch):
    for module in (jobs, series):
        monkeypatch.setattr(module, "PLANES_BETWEEN_CHECKPOINTS", 4)


@pytest.fixture(scope="module", params=["semantic", "instance", "keypoints"])
def model(request):
    return anysize.load(STORED / request.param)


def draw_frames(model):
    """Frames with odd sides, in which the stored model finds something that moves."""
    pixels = np.asarray(Image.open(STORED / model.plan.task / "input.png").convert("RGB"))
    pixels = pixels[: pixels.shape[0] - 1 + pixels.shape[0] % 2, : pixels.shape[1] - 1 + pixels.shape[1] % 2]
    return [np.roll(pixels, frame, axis=1) for frame in range(COUNT)]


def write_clip(model, folder):
    options = {"g": 4, "bf": 2, "sc_threshold": 0, "crf": 5, "times": TIMES.tolist()}
    return write_video(folder / "clip.mp4", draw_frames(model), pixel_format="yuv444p", **options)


def interrupt(monkeypatch, model, after, *arguments, **options):
    """Run a job that stops once it has written `after` planes. Return the frames that it wrote."""
    frames, spool = {}, series._spool_lines

    def count(files, plane, lines):
        spool(files, plane, lines)
        frames[files.name, plane.t] = None
        if len(frames) == after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(series, "_spool_lines", count)
        try:
            model.predict_files(*arguments, **options)
        except KeyboardInterrupt:
            assert after is not None
    return [frame for _, frame in frames]


def test_a_video_gives_what_its_intact_frames_give_as_images(tmp_path, model, capsys):
    clip, out = write_clip(model, tmp_path), tmp_path / "out"
    intact = [frame for frame in range(COUNT) if not 5 <= frame < 8]
    for frame, pixels in enumerate(read_video(clip)[0]):
        if frame in intact:
            save(tmp_path / f"frames/{frame:02}.png", pixels)
    damage_packet(clip, 5)
    model.predict_files(tmp_path / "frames", tmp_path / "stills")
    model.predict_files(clip, out, overlay=True)
    assert "3 of its 14 frames have no prediction: 5 to 7." in " ".join(capsys.readouterr().err.split())
    listed = [(int(row["frame"]), float(row["time"]), row["damaged"]) for row in read_rows(out / "clip.frames.csv")]
    assert listed == [(frame, TIMES[frame] / 1000, "0" if frame in intact else "1") for frame in range(COUNT)]
    if table := TABLES.get(model.plan.task):
        rows, expected = read_rows(out / table), read_rows(tmp_path / "stills" / table)
        assert len(rows) == len(expected) > 0
        for row, still in zip(rows, expected, strict=True):
            frame = int(still["image"][:2])
            assert (row["image"], int(row["frame"]), float(row["time"])) == ("clip.mp4", frame, TIMES[frame] / 1000)
            assert [row[key] for key in ("x", "y", "score")] == [still[key] for key in ("x", "y", "score")]
        assert [image["frame"] for image in read_json(out / "predictions.json")["images"]] == intact
    else:
        masks = tifffile.imread(out / "clip.tif")
        assert len(masks) == COUNT and not masks[5:8].any()
        np.testing.assert_array_equal(masks[intact], [Image.open(tmp_path / f"stills/{t:02}.png") for t in intact])
    pictures, times = read_video(out / "clip.overlay.mp4")
    assert times == pytest.approx(TIMES / 1000)
    height, width = draw_frames(model)[0].shape[:2]
    assert pictures[0].shape == (height + 1, width + 1, 3)
    assert [frame for frame, picture in enumerate(pictures) if picture.max() > 9] == intact


def test_a_video_is_resumed_from_its_last_checkpoint(tmp_path, model, monkeypatch):
    clip, out, options = write_clip(model, tmp_path), tmp_path / "out", {"overlay": True, "track": True}
    model.predict_files(clip, tmp_path / "whole", **options)
    assert interrupt(monkeypatch, model, 7, clip, out, **options) == list(range(7))
    # A job that is killed leaves its staging folder behind.
    (unfinished,) = (out / ".anysize").glob("unfinished-*")
    (out / ".anysize/staging-0123456789ab").mkdir()
    shutil.move(unfinished, out / ".anysize/staging-0123456789ab")
    assert interrupt(monkeypatch, model, 6, clip, out, resume=True, **options) == list(range(4, 10))
    assert interrupt(monkeypatch, model, None, clip, out, resume=True, **options) == list(range(8, COUNT))
    assert contents(out) == contents(tmp_path / "whole")
    assert not [path for path in (out / ".anysize").iterdir() if path.is_dir()]
    assert interrupt(monkeypatch, model, None, clip, out, resume=True, **options) == []


@pytest.mark.parametrize("change", ["no resume", "option", "input", "spool"])
def test_a_checkpoint_of_other_work_is_not_used(tmp_path, monkeypatch, change):
    model, out = anysize.load(STORED / "semantic"), tmp_path / "out"
    clip = write_clip(model, tmp_path)
    interrupt(monkeypatch, model, 7, clip, out)
    if change == "input":
        write_video(clip, draw_frames(model), pixel_format="yuv444p")
    elif change == "spool":
        next(out.rglob("*.strips.spool")).write_bytes(b"")
    assert interrupt(monkeypatch, model, 1, clip, out, resume=change != "no resume", scores=change == "option") == [0]


def test_with_tracking_a_folder_is_one_sequence_in_natural_order(tmp_path, monkeypatch):
    model, frames, out = anysize.load(STORED / "instance"), tmp_path / "frames", tmp_path / "out"
    for frame, pixels in enumerate(draw_frames(model)):
        save(frames / f"t{frame}.png", pixels)
    model.predict_files(frames, tmp_path / "whole", track=True)
    images = read_json(tmp_path / "whole/predictions.json")["images"]
    assert [(image["file_name"], image["frame"]) for image in images] == [(f"t{t}.png", t) for t in range(COUNT)]
    interrupt(monkeypatch, model, 11, frames, out, track=True)
    assert interrupt(monkeypatch, model, None, frames, out, track=True, resume=True) == list(range(8, COUNT))
    assert contents(out) == contents(tmp_path / "whole")
    shutil.copy(out / "predictions.json", frames)
    assert sum(anysize.check(frames, set={"data.predictions": True}).as_json()["splits"].values()) == COUNT
    (frames / "t0.png").unlink()
    assert interrupt(monkeypatch, model, 1, frames, out, track=True, resume=True) == [0]


def test_an_overlay_beside_its_video_is_not_taken_for_an_input(tmp_path):
    model = anysize.load(STORED / "semantic")
    write_clip(model, tmp_path)
    for _ in range(2):
        written = model.predict_files(tmp_path, tmp_path, overlay=True)
        assert sorted(path.name for path in written if path.suffix != ".csv") == ["clip.overlay.mp4", "clip.tif"]


def test_batches_shrink_to_fit_the_memory_limit(tmp_path, monkeypatch):
    model = anysize.load(STORED / "semantic")
    clip = write_clip(model, tmp_path)
    monkeypatch.setattr(jobs, "MIN_BATCHED_IMAGES", COUNT)
    monkeypatch.setattr(memory, "resident_bytes", lambda: 500 << 20)
    monkeypatch.setattr(memory.MemoryPlanner, "_pass_bytes", lambda *_: 100 << 20)
    sizes, decode = [], predictor._decode
    monkeypatch.setattr(predictor, "_decode", lambda *args: sizes.append(len(args[-1])) or decode(*args))
    model.predict_files(clip, tmp_path / "out", whole=True, memory="1500MiB")
    assert 1 < max(sizes) <= (1500 - 500) / 100


def describe(result):
    return result.points if hasattr(result, "points") else result.ids if hasattr(result, "ids") else result.labels


def test_in_python_frames_are_predicted_as_they_are_read(tmp_path, model):
    clip = write_clip(model, tmp_path)
    expected = [describe(model.predict(pixels)) for pixels in read_video(clip)[0]]
    damage_packet(clip, 5)
    video = model.predict(clip)
    assert len(video) == COUNT and video.times == pytest.approx(TIMES / 1000)
    results = list(video)
    assert [frame for frame, result in enumerate(results) if result is None] == [5, 6, 7]
    for frame, result in [*enumerate(results), (-1, video[-1]), (10, video[8:12:2][1])]:
        if result is not None:
            np.testing.assert_array_equal(describe(result), expected[frame])
    with pytest.raises(anysize.InputError, match="frame 5 is damaged"):
        video[3:6]


def test_small_images_are_batched_and_a_resumed_job_gives_the_same_bytes(tmp_path, model, monkeypatch):
    for frame, pixels in enumerate(draw_frames(model)):
        save(tmp_path / f"in/{frame:02}.png", pixels if frame < COUNT - 1 else pixels[:20, :20])
    arguments = {"inputs": tmp_path / "in", "scores": True, "whole": True}
    model.predict_files(out=tmp_path / "single", **arguments)
    monkeypatch.setattr(jobs, "MIN_BATCHED_IMAGES", COUNT)
    monkeypatch.setattr(memory, "_MAX_BATCHED_IMAGES", 4)
    sizes, decode = [], predictor._decode
    monkeypatch.setattr(predictor, "_decode", lambda *args: sizes.append(len(args[-1])) or decode(*args))
    model.predict_files(out=tmp_path / "whole", **arguments)
    assert sizes.count(4) == 4
    for single in (tmp_path / "single").glob("*.scores.tif"):
        np.testing.assert_allclose(
            tifffile.imread(tmp_path / "whole" / single.name), tifffile.imread(single), atol=1e-5
        )
    if table := TABLES.get(model.plan.task):
        found, expected = (read_rows(tmp_path / out / table) for out in ("whole", "single"))
        assert [row["image"] for row in found] == [row["image"] for row in expected]
        assert [float(row["x"]) for row in found] == pytest.approx([float(row["x"]) for row in expected], abs=0.011)
    interrupt(monkeypatch, model, 6, out=tmp_path / "out", **arguments)
    model.predict_files(out=tmp_path / "out", resume=True, **arguments)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
