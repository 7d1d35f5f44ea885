"""Several animals: SLEAP's and DeepLabCut's projects in, and grouped and tracked keypoints out."""

import csv
import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

import anysize
from anysize.structures import Schema
from anysize.structures.keypoints import PointCategory
from drawn import TINY
from flies import FLY, NAMES, assert_same_poses, draw, fly, list_poses, pose_model
from videos import write_video

sio = pytest.importorskip("sleap_io")

SIZE = (64, 96)
FRAMES = 6


def walk(frame):
    """Two flies that pass each other. The second one's head is hidden."""
    poses = np.array([fly(20 + 8 * frame, 18), fly(75 - 8 * frame, 44, 180)])
    poses[1, 0] = np.nan
    return poses


def paint(frame):
    pixels = np.random.default_rng(frame).integers(0, 60, SIZE, np.uint8)
    x, y = walk(frame)[:, 3].round().astype(int).T
    pixels[y, x] = 255
    return pixels


def make_labels(video, frames=range(FRAMES), predicted=False):
    skeleton = sio.Skeleton(list(NAMES), edges=[("head", "tail")], symmetries=[("tail", "head")])
    tracks, kind = [sio.Track("a"), sio.Track("b")], sio.PredictedInstance if predicted else sio.Instance

    def label(frame):
        return [kind.from_numpy(pose, skeleton, track=track) for pose, track in zip(walk(frame), tracks, strict=True)]

    return sio.Labels([sio.LabeledFrame(video, frame, label(frame)) for frame in frames])


def save(labels, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    sio.save_slp(labels, str(path), verbose=False, **options)


def read_poses(checked):
    """The labelled poses and the pixels of each image, in order."""
    dataset = checked.dataset
    for record in sorted((record for part in dataset.splits.values() for record in part), key=lambda r: r.name):
        image, labels = dataset.open(record)
        poses = np.full((len(labels.objects), 4, 2), np.nan)
        poses[labels.keypoints.objects, labels.keypoints.names] = labels.keypoints.positions - 0.5
        yield record, poses, labels, image


@pytest.fixture
def project(tmp_path):
    (tmp_path / "videos").mkdir()
    write_video(tmp_path / "videos" / "day1.avi", [paint(frame % 7) for frame in range(20)], "ffv1", "gray")
    return tmp_path, sio.Video("D:\\moved away\\day1.avi", open_backend=False)


@pytest.mark.parametrize("embed", [False, True])
def test_sleap_labels_land_on_their_frames(project, embed):
    folder, video = project
    if embed:
        for frame in range(FRAMES):
            Image.fromarray(paint(frame)).save(folder / f"{frame}.png")
        video = sio.Video.from_filename([str(folder / f"{frame}.png") for frame in range(FRAMES)])
        folder = folder / "package"
    save(make_labels(video), folder / "labels.slp", embed=embed)
    checked = anysize.check(folder, set={"data.group": "none"})
    found = list(read_poses(checked))
    assert len(found) == FRAMES
    for frame, (record, poses, labels, image) in enumerate(found):
        np.testing.assert_allclose(poses, walk(frame))
        np.testing.assert_array_equal(image.read(record.region)[:, :, 0], paint(frame))
        assert len(labels.keypoints) == 7, "a hidden point is absent, and not unlabelled"
        assert labels.objects.track_ids.tolist() == [0, 1]
    assert checked.plan.keypoints.grouped
    assert checked.plan.labels.keypoints.flip_pairs == (("head", "tail"),)


def test_only_the_latest_hand_made_labels_of_a_sleap_project_are_read(project):
    folder, video = project
    save(make_labels(video, range(7)), folder / "labels.v001.slp")
    save(make_labels(video, range(5)), folder / "labels.v002.slp")
    save(make_labels(video, range(7), predicted=True), folder / "predictions" / "day1.predictions.slp")
    save(make_labels(video, [6]), folder / "models" / "run" / "labels_gt.val.slp")
    (folder / "models" / "run" / "training_config.json").write_text("{}")
    assert anysize.check(folder).dataset.found == {"train": 5}
    asked = anysize.check(folder / "predictions" / "day1.predictions.slp", set={"data.images": "../videos"})
    assert asked.dataset.found == {"train": 7}


def test_a_missing_video_is_named(tmp_path):
    save(make_labels(sio.Video("/elsewhere/day1.mp4", open_backend=False)), tmp_path / "labels.slp")
    with pytest.raises(anysize.InputError, match=r"day1\.mp4"):
        anysize.check(tmp_path)


def write_deeplabcut(folder, animals):
    columns = [(who, part) for who in animals for part in NAMES] + [("single", "door"), ("single", "well")]
    rows = [["scorer", *["me"] * 2 * len(columns)]]
    rows += [[title, *np.repeat(cells, 2)] for title, cells in zip(("individuals", "bodyparts"), zip(*columns))]  # noqa: B905
    rows.append(["coords", *["x", "y"] * len(columns)])
    for frame in range(FRAMES):
        Image.fromarray(paint(frame)).save(folder / f"img{frame}.png")
        rows.append([f"img{frame}.png", *walk(frame)[: len(animals)].ravel(), 2, 3, 90, 60])
    with (folder / "CollectedData_me.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder


def test_deeplabcuts_individuals_are_grouped_and_its_unique_parts_are_not_measured(tmp_path):
    settings = anysize.check(write_deeplabcut(tmp_path, ["ann", "bob"])).plan.keypoints
    assert (settings.grouped, settings.unique_categories) == (True, ("single",))
    assert 18 <= settings.object_size <= 30
    assert not anysize.check(tmp_path, set={"data.keypoints": "left_wing=right_wing:tail"}).plan.keypoints.grouped
    assert not anysize.check(write_deeplabcut(tmp_path, ["ann"])).plan.keypoints.grouped


def test_animals_that_rest_in_the_labelled_frames_are_rotated_by_any_angle(project):
    folder, video = project
    labels = make_labels(video)
    for frame in labels:
        for instance, y in zip(frame, (18, 44), strict=True):
            instance.points["xy"], instance.points["visible"] = fly(40, y), True
    save(labels, folder / "labels.slp")
    assert anysize.check(folder).plan.augment.degrees == (-180, 180)


def test_a_large_video_is_shrunk_for_a_cpu_unless_precision_is_asked_for(tmp_path):
    frames = [np.kron(paint(frame), np.ones((8, 8), np.uint8)) for frame in range(FRAMES)]
    labels = make_labels(sio.Video(str(write_video(tmp_path / "a.avi", frames, "ffv1", "gray")), open_backend=False))
    for instance in labels.instances:
        instance.points["xy"] *= 8
    save(labels, tmp_path / "labels.slp")
    assert anysize.check(tmp_path, set=["train.device=cpu"]).plan.data.scale == 0.625
    assert anysize.check(tmp_path, set=["train.device=cpu", "data.scale=1"]).plan.data.scale == 1


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    """A time stack in which both flies are missing from frame 3, and its outputs."""
    folder = tmp_path_factory.mktemp("tracked")
    truth = np.array([walk(frame) for frame in range(FRAMES)])
    truth[3] = np.nan
    pixels = np.array([draw(SIZE, poses) for poses in truth]).transpose(0, 3, 1, 2)
    tifffile.imwrite(folder / "walk.tif", pixels, imagej=True, metadata={"axes": "TCYX"})
    model = pose_model(folder / "model")
    model.predict_files(folder / "walk.tif", folder / "out", track=True, animals=2, format=["dlc", "sleap"])
    return folder / "out", truth


def test_each_animal_keeps_its_track_in_every_table(tracked):
    out, truth = tracked
    header, *rows = read_rows(out / "keypoints.csv")
    assert header == ["image", "name", "x", "y", "score", "object", "frame", "track"]
    found = np.full_like(truth, np.nan)
    for _, name, x, y, _, _, frame, track in rows:
        found[int(frame), int(track) - 1, NAMES.index(name)] = float(x), float(y)
    order = [0, 1] if found[0, 0, 3, 1] < 30 else [1, 0]
    np.testing.assert_allclose(found[:, order], truth, atol=0.03)
    assert len({(row[5], row[6]) for row in rows}) == len({tuple(row[5:]) for row in rows}) == 10

    annotations = json.loads((out / "predictions.json").read_text())["annotations"]
    assert {(entry["track_id"], entry["num_keypoints"]) for entry in annotations} == {
        (order[0] + 1, 4),
        (order[1] + 1, 3),
    }

    labels = sio.load_slp(str(out / "walk.slp"), open_videos=False)
    np.testing.assert_allclose(labels.numpy(), found, atol=1e-4)
    assert (out / labels.video.filename).resolve() == out.parent / "walk.tif"
    assert labels.skeleton.symmetry_inds == [(1, 2)]

    table = read_rows(out / "walk.dlc.csv")
    assert [row[0] for row in table] == ["scorer", "individuals", "bodyparts", "coords", *map(str, range(FRAMES))]
    cells = np.array([[float(cell or "nan") for cell in row[1:]] for row in table[4:]])
    np.testing.assert_array_equal(cells.reshape(FRAMES, 2, 4, 3)[..., :2], found)


def test_evaluate_scores_poses_and_tracks(tracked, tmp_path):
    stack = shutil.copy(tracked[0].parent / "walk.tif", tmp_path)
    labels = make_labels(sio.Video(stack, open_backend=False), range(3))
    save(labels, tmp_path / "labels.slp")
    model = pose_model(tmp_path / "model")
    scores = anysize.evaluate(model, tmp_path / "labels.slp", split="all").as_json()
    assert (scores["oks_ap"], scores["idf1"], scores["id_switches"]) == (100, 100, 0)
    first, second = labels[2]
    first.track, second.track = second.track, first.track
    save(labels, tmp_path / "labels.slp")
    assert anysize.evaluate(model, tmp_path / "labels.slp", split="all").as_json()["id_switches"] == 2


def test_a_grouping_model_trains_and_runs_in_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    (tmp_path / "data").mkdir()
    data = write_deeplabcut(tmp_path / "data", ["ann", "bob"])
    settings = TINY | {"keypoints.threshold": 0.001, "keypoints.min_object_score": 0, "keypoints.max_points": 3}
    model = anysize.train(data, model="unet-plain", steps=2, out=tmp_path / "run", set=settings)
    path = anysize.export(model, tmp_path / "flies.onnx", tile="64x96")
    expected, actual = (each.predict(paint(0), tile="64x96", device="cpu") for each in (model, anysize.load(path)))
    assert 1 < expected.object_ids.max() < len(expected)
    assert_same_poses(list_poses(actual), list_poses(expected), 0.05)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    heatmaps, offsets = session.run(["heatmaps", "offsets"], {"image": paint(0)[None, None].astype(np.float32)})
    assert (heatmaps.shape, offsets.shape) == ((1, 6, *SIZE), (1, 12, *SIZE))


@pytest.mark.parametrize(("name", "software"), [("walk.dlc.csv", "DeepLabCut"), ("walk.slp", "SLEAP")])
def test_movement_loads_the_exports(tracked, name, software):
    out, truth = tracked
    poses = pytest.importorskip("movement.io").load_dataset(out / name, software)
    positions = poses.position.transpose("time", "individuals", "keypoints", "space").values
    np.testing.assert_allclose(np.sort(positions, axis=1), np.sort(truth, axis=1), atol=0.03)


def test_still_images_share_one_file_of_each_format(tmp_path):
    (tmp_path / "in").mkdir()
    for frame in range(2):
        tifffile.imwrite(tmp_path / "in" / f"{frame}.tif", draw(SIZE, walk(frame)), planarconfig="contig")
    pose_model(tmp_path / "model").predict_files(tmp_path / "in", tmp_path / "out", format=["dlc", "sleap"])
    assert read_rows(tmp_path / "out" / "keypoints.csv")[0] == ["image", "name", "x", "y", "score", "object"]
    assert [row[0] for row in read_rows(tmp_path / "out" / "dlc.csv")[4:]] == ["0.tif", "1.tif"]
    labels = sio.load_slp(str(tmp_path / "out" / "predictions.slp"), open_videos=False)
    assert labels.video.filename == ["0.tif", "1.tif"]
    for frame in labels:
        assert_same_poses(frame.numpy(), walk(frame.frame_idx), 0.03)


def test_unique_points_do_not_count_as_an_animal(tmp_path):
    schema = Schema.of_keypoints([FLY, PointCategory(id=2, name="single", keypoints=("door",))])
    poses = np.full((3, 5, 2), np.nan)
    poses[:2, :4], poses[2, 4] = walk(0), (90, 5)
    tifffile.imwrite(
        tmp_path / "a.tif", np.array([draw(SIZE, poses).transpose(2, 0, 1)] * 2), imagej=True, metadata={"axes": "TCYX"}
    )
    model = pose_model(tmp_path / "model", schema, keypoints__unique_categories=["single"])
    assert_same_poses(list_poses(model.predict(draw(SIZE, poses))), poses, 0.03)
    model.predict_files(tmp_path / "a.tif", tmp_path / "out", track=True, animals=2, format="dlc")
    rows = read_rows(tmp_path / "out" / "keypoints.csv")[1:]
    assert (len(rows), {row[-1] for row in rows if row[1] == "door"}, {row[-1] for row in rows}) == (
        16,
        {""},
        {"", "1", "2"},
    )
    assert set(read_rows(tmp_path / "out" / "a.dlc.csv")[1][1:]) == {"individual1", "individual2", "single"}
