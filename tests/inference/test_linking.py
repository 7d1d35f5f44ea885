"""Volumes and tracks in files, in memory and in scores. The images are ids, which an oracle returns as objects."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tifffile

import anysize
from anysize.inference import series
from anysize.inference.predictor import Predictor
from anysize.metrics.tracks import FrameMatches, count_errors, summarise
from moving import draw_balls, draw_division, is_same_partition, to_objects
from objects import prediction, view
from predicting import STORED, contents, read_json

WEAK = 9
"""The oracle gives objects of this value a low score."""


@pytest.fixture
def model(monkeypatch):
    def merge(self, image, views):
        objects = to_objects(image.read()[:, :, 0])
        objects = replace(objects, scores=np.where(objects.track_ids == WEAK, 0.3, 0.9), track_ids=None)
        settings = self.plan.instance.model_dump()
        return prediction(image, view(image.size, lambda _: objects), schema=self.plan.labels, **settings)

    monkeypatch.setattr(Predictor, "merge", merge)
    model = anysize.load(STORED / "instance")
    settings = model.plan.instance.model_copy(update={"score_threshold": 0.5})
    model.plan = model.plan.model_copy(update={"instance": settings})
    return model


def write(path, ids, axes="YX"):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, ids.astype(np.uint8), imagej=True, metadata={"axes": axes})
    return path


def draw_volume(shift=0):
    return draw_balls((20, 24, 40), [(5, 10, 10 + shift, 5), (14, 10, 11 + shift, 4.9), (9, 14, 28, 6)])


def write_challenge(folder, images, truth, lineage):
    for t, (image, ids) in enumerate(zip(images, truth, strict=True)):
        write(folder / "01" / f"t{t:03}.tif", image)
        write(folder / "01_ST" / "SEG" / f"man_seg{t:03}.tif", ids)
        write(folder / "01_GT" / "TRA" / f"man_track{t:03}.tif", ids)
    (folder / "01_GT" / "TRA" / "man_track.txt").write_text(lineage)


def test_a_z_stack_is_counted_and_measured_in_3d(tmp_path, model):
    truth = draw_volume()
    image = truth.copy()
    image[3, :3, :3] = 4  # A speck.
    image[15:19, 20:, :5] = WEAK
    image[4][image[4] == 3] = WEAK  # The faint end of an object that counts.
    model.predict_files(write(tmp_path / "a.tif", image, "ZYX"), tmp_path / "out")
    ids, rows = tifffile.imread(tmp_path / "out" / "a.tif"), pd.read_csv(tmp_path / "out" / "objects.csv")
    assert is_same_partition(truth, ids)
    assert rows["id"].tolist() == [1, 2, 3] and rows["area"].tolist() == np.bincount(ids.ravel())[1:].tolist()
    assert rows["z"].tolist() == pytest.approx([np.nonzero(ids == n)[0].mean() for n in (1, 2, 3)], abs=0.01)
    annotations = read_json(tmp_path / "out" / "predictions.json")["annotations"]
    assert {(entry["counted"], entry.get("track_id")) for entry in annotations} == {
        (False, None),
        *((True, n) for n in (1, 2, 3)),
    }
    result = model.predict(tmp_path / "a.tif")
    assert np.array_equal(result.ids, ids) and result.summary()["count"].tolist() == [3]
    assert result.table()[["id", "area", "z"]].equals(rows[["id", "area", "z"]])
    assert model.predict(tmp_path / "a.tif", min_area=700).ids.max() == 1


@pytest.mark.parametrize("track", [False, True])
def test_volumes_keep_their_ids_through_time_only_if_tracked(tmp_path, model, track):
    truth = np.array([draw_volume(shift) for shift in range(4)])
    model.predict_files(write(tmp_path / "a.tif", truth, "TZYX"), tmp_path / "out", track=track)
    ids, rows = tifffile.imread(tmp_path / "out" / "a.tif"), pd.read_csv(tmp_path / "out" / "objects.csv")
    expected = truth if track else truth + 3 * np.arange(4).reshape(4, 1, 1, 1) * (truth > 0)
    assert is_same_partition(expected, ids)
    assert rows["frame"].tolist() == np.repeat(range(4), 3).tolist() and ("track" in rows) == track
    assert np.array_equal(model.predict(tmp_path / "a.tif", track=track).ids, ids)


def test_a_folder_a_time_stack_and_a_list_give_the_same_tracks(tmp_path, model):
    truth = draw_division(12)
    truth[6:9][truth[6:9] == 2] = 0
    frames = [write(tmp_path / "frames" / f"{t}.tif", ids) for t, ids in enumerate(truth)]
    model.predict_files(tmp_path / "frames", tmp_path / "folder", track=True)
    model.predict_files(write(tmp_path / "a.tif", truth, "TYX"), tmp_path / "stack", track=True)
    result, ids = model.predict(frames, track=True), tifffile.imread(tmp_path / "stack" / "a.tif")
    assert is_same_partition(truth, ids) and np.array_equal(result.ids, ids)
    assert np.array_equal([tifffile.imread(tmp_path / "folder" / path.name) for path in frames], ids)
    for out in ("folder", "stack", None):
        rows = pd.read_csv(tmp_path / out / "objects.csv") if out else result.table()
        daughters = rows[rows["parent_track"].notna()]
        assert set(daughters["parent_track"]) == set(ids[truth == 1]) and daughters["frame"].min() == 4
        assert set(daughters["track"]) == set(ids[truth > 2]) and rows["id"].equals(rows["track"])
        doubts = pd.read_csv(tmp_path / out / "track_doubts.csv") if out else result.doubts()
        assert doubts[["frame", "track", "reason"]].values.tolist() == [[9, ids[truth == 2][0], "found again"]]


def test_a_weak_mask_continues_a_track_but_starts_none(model):
    truth = draw_division()
    image = truth.astype(np.uint8)
    image[2:6][truth[2:6] == 2] = WEAK
    image[6:, :5, :5] = WEAK
    result = model.predict(image, axes="TYX", track=True)
    assert is_same_partition(truth, result.ids)
    assert [plane.candidates.columns["counted"].tolist() for plane in result[5:7]] == [[True] * 3, [True] * 3 + [False]]


def test_inputs_that_cannot_be_tracked_are_refused(tmp_path, model):
    with pytest.raises(anysize.InputError, match="--axes TYX"):
        model.predict_files(write(tmp_path / "in" / "0.tif", draw_volume(), "ZYX"), tmp_path / "out", track=True)
    write(tmp_path / "in" / "1.tif", draw_volume()[:5], "ZYX")
    with pytest.raises(anysize.InputError, match="5 slices"):
        model.predict_files(tmp_path / "in", tmp_path / "out", track=True)
    with pytest.raises(anysize.InputError, match="not joined through Z"):
        anysize.predict(STORED / "keypoints", tmp_path / "in", tmp_path / "out", track=True)
    with pytest.raises(anysize.InputError, match="several time points"):
        model.predict(draw_volume().astype(np.uint8), axes="ZYX", track=True)


@pytest.mark.parametrize("axes", ["TYX", "TZYX"])
def test_a_resumed_job_continues_the_tracks(tmp_path, model, monkeypatch, axes):
    truth = draw_division(14)
    stack = write(tmp_path / "a.tif", truth if axes == "TYX" else np.repeat(truth[:, None], 2, axis=1), axes)
    monkeypatch.setattr(series, "PLANES_BETWEEN_CHECKPOINTS", 2)
    monkeypatch.setattr("anysize.inference.jobs.PLANES_BETWEEN_CHECKPOINTS", 2)
    model.predict_files(stack, tmp_path / "whole", track=True)
    calls, oracle = [], Predictor.merge

    def merge(self, image, views):
        calls.append(image)
        if len(calls) == 12:
            raise KeyboardInterrupt
        return oracle(self, image, views)

    monkeypatch.setattr(Predictor, "merge", merge)
    with pytest.raises(KeyboardInterrupt):
        model.predict_files(stack, tmp_path / "out", track=True)
    model.predict_files(stack, tmp_path / "out", track=True, resume=True)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert len(calls) - 12 < 14 * (len(axes) - 2)


def test_stacks_are_scored_in_3d_if_their_labels_keep_their_ids(tmp_path, model):
    truth = draw_volume()
    image = np.where(truth == 3, 0, truth)
    image[2:8, 18:, :6] = 4
    write(tmp_path / "3d" / "images" / "a.tif", image, "ZYX")
    write(tmp_path / "3d" / "masks" / "a.tif", truth, "ZYX")
    scores = model.evaluate(tmp_path / "3d", split="all", set={"data.ids": "objects"})
    assert (scores.volumes, scores.objects, scores.found) == (1, 3, 3)
    assert (scores.precision, scores.recall) == pytest.approx((200 / 3, 200 / 3))
    write(tmp_path / "2d" / "images" / "a.tif", image, "ZYX")
    write(tmp_path / "2d" / "masks" / "a.tif", truth + 3 * np.arange(20).reshape(20, 1, 1) * (truth > 0), "ZYX")
    scores = model.evaluate(tmp_path / "2d", split="all", set={"data.ids": "objects"})
    assert (scores.volumes, scores.objects) == (0, sum(len(np.unique(plane)) - 1 for plane in truth))


def test_tracks_are_scored_where_a_time_stack_has_them(tmp_path, model):
    image = np.array([draw_balls((30, 60), [(15, 10 + t, 6), (15, 40 + t, 6)]) for t in range(10)])
    truth = np.concatenate([image[:7], np.where(image[7:] == 2, 3, image[7:])])
    image[:, :3] = 0
    write(tmp_path / "images" / "a.tif", image, "TYX")
    write(tmp_path / "masks" / "a.tif", truth, "TYX")
    scores = model.evaluate(tmp_path, split="all", set={"data.ids": "objects"})
    assert (scores.idf1, scores.id_switches, scores.tracked_frames) == (85, 0, 10)
    assert scores.tra == pytest.approx(100 * (1 - 1 / (10 * 20 + 1.5 * 17)))


def test_an_exchange_of_identities_is_two_switches():
    pairs = [[(1, 7, 1), (2, 8, 1)]] * 3 + [[(1, 8, 1), (2, 7, 1)]]
    scores = summarise(count_errors([FrameMatches([1, 2], [7, 8], frame) for frame in pairs], {}, {}))
    assert (scores["id_switches"], scores["idf1"]) == (2, 75)
    assert scores["tra"] == pytest.approx(100 * (1 - (2 * 1 + 2 * 1.5) / (10 * 8 + 1.5 * 6)))


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_traccuracy_loads_the_ctc_export_and_agrees_on_tra(tmp_path, model, seed):
    truth = draw_division(9)
    images, rng = truth.copy(), np.random.default_rng(seed)
    if seed is not None:
        for t, value in zip(rng.integers(9, size=4), rng.integers(1, 5, 4), strict=True):
            images[t][images[t] == value] = 0
        images[rng.integers(9), :4, :4] = 5
        images[7 - 2 * seed][truth[7 - 2 * seed] == 4] = 3
    write_challenge(tmp_path / "data", images, truth, "1 0 3 0\n2 0 8 0\n3 4 8 1\n4 4 8 1\n")
    scores = model.evaluate(tmp_path / "data", split="all", set={"data.ids": "objects"})
    model.predict_files(tmp_path / "data" / "01", tmp_path / "out", track=True, format="ctc")
    results = tmp_path / "out" / "ctc" / "RES"
    assert (scores.tra == 100) == (seed is None) and scores.divisions == 1
    if seed is None:
        assert (scores.divisions_found, scores.divisions_correct) == (1, 1)
        assert (results / "res_track.txt").read_text() == "1 0 3 0\n2 0 8 0\n3 4 8 1\n4 4 8 1\n"

    loaders = pytest.importorskip("traccuracy.loaders")
    from traccuracy.matchers import CTCMatcher
    from traccuracy.metrics import CTCMetrics

    graphs = (loaders.load_ctc_data(str(folder)) for folder in (tmp_path / "data" / "01_GT" / "TRA", results))
    assert scores.tra == pytest.approx(100 * CTCMetrics().compute(CTCMatcher().compute_mapping(*graphs)).results["TRA"])


def test_the_ctc_export_of_volumes_has_a_new_label_after_a_gap_and_leaves_no_old_frames(tmp_path, model):
    truth = np.array([draw_volume()] * 5)
    truth[1][truth[1] == 1] = 0
    with pytest.raises(anysize.InputError, match="Add --track"):
        model.predict_files(write(tmp_path / "a.tif", truth, "TZYX"), tmp_path / "out", format="ctc")
    for frames in (5, 3):
        model.predict_files(
            write(tmp_path / "a.tif", truth[:frames], "TZYX"), tmp_path / "out", track=True, format="ctc"
        )
    results = tmp_path / "out" / "ctc" / "a_RES"
    masks = np.array([tifffile.imread(path) for path in sorted(results.glob("*.tif"))])
    assert (results / "res_track.txt").read_text() == "1 0 0 0\n2 0 2 0\n3 0 2 0\n4 2 2 1\n"
    truth[2][truth[2] == 1] = 4
    assert is_same_partition(truth[:3], masks)


def test_a_cell_that_has_a_marker_but_no_mask_is_not_background(tmp_path, model):
    truth = draw_division()
    write_challenge(tmp_path, truth, truth, "")
    write(tmp_path / "01_ST" / "SEG" / "man_seg002.tif", truth[2] == 1)
    scores = model.evaluate(tmp_path, split="all")
    assert (scores.objects, scores.found, scores.precision) == (19, 19, 100)
