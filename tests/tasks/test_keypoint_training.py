"""From label files to predictions."""

import csv
import json

import numpy as np
import pytest

import anysize
from anysize.methods.settings import KeypointSettings
from dots import write_dots
from drawn import TINY

QUICK = TINY | {"model.head.width": 4, "train.lr": 0.02}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    write_dots(folder, [(1242, 2208)] * 5)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 0.5])
def test_1242x2208_trains_evaluates_and_predicts(large, tmp_path, scale):
    settings = {"model.backbone.widths": [2, 2, 2], "model.head.width": 1, "data.scale": scale, "augment.crop": 32}
    model = anysize.train(large, out=tmp_path / "run", steps=2, pretrained=False, set=settings)
    scores = anysize.evaluate(tmp_path / "run", large)
    assert (scores["images"], scores["points"]) == (1, 2)
    assert np.isfinite(scores["mean_error"])
    model.predict_files(large / "1.png", tmp_path / "out", set={"keypoints.threshold": 0})
    document = json.loads((tmp_path / "out" / "predictions.json").read_text())
    assert (document["images"][0]["height"], document["images"][0]["width"]) == (1242, 2208)
    assert len(document["annotations"]) == 1


def test_mixed_sizes_are_learnt_at_half_scale_and_come_back_in_their_own_pixels(tmp_path):
    write_dots(tmp_path / "data", [(70 + 3 * step, 101 - step) for step in range(12)])
    truth = write_dots(tmp_path / "new", [(131, 97)], seed=1)[0]
    settings = QUICK | {"data.scale": 0.5, "train.validate_every": 150}
    model = anysize.train(tmp_path / "data", out=tmp_path / "run", steps=150, pretrained=False, set=settings)
    assert anysize.load(tmp_path / "run").plan.keypoints.effective_threshold != KeypointSettings().effective_threshold
    assert "Prediction" in (tmp_path / "run" / "report.html").read_text("utf-8")
    model.predict_files(tmp_path / "new" / "1.png", tmp_path / "out")
    rows = list(csv.DictReader((tmp_path / "out" / "keypoints.csv").read_text().splitlines()))
    assert [row["name"] for row in rows] == ["head", "tail"]
    np.testing.assert_allclose([[float(row["x"]), float(row["y"])] for row in rows], truth, atol=0.7)


def planned(folder, names, objects, size=(200, 200), **options):
    """The plan for four images that each hold these objects, given as (x, y) for each name."""
    write_dots(folder, [size] * 4)
    document = json.loads((folder / "labels.json").read_text())
    document["categories"] = [{"id": 1, "name": "thing", "keypoints": names}]
    document["annotations"] = [
        {"image_id": image, "category_id": 1, "keypoints": [number for x, y in places for number in (x, y, 2)]}
        for image in range(1, 5)
        for places in objects
    ]
    (folder / "labels.json").write_text(json.dumps(document))
    return anysize.check(folder, **options).plan


@pytest.mark.parametrize(
    ("names", "channels", "flips"),
    [
        (["nose", "left_ear", "right_ear"], None, True),
        (["nose", "left_ear", "tail"], None, False),
        (["corner0", "corner1", "corner2"], None, False),
        (["corner0", "corner1", "corner2"], "corner0=corner1=corner2", True),
    ],
)
def test_images_are_flipped_only_where_no_name_can_go_wrong(tmp_path, names, channels, flips):
    plan = planned(tmp_path, names, [[(50, 90), (30, 40), (70, 40)]], set={"data.keypoints": channels})
    assert (plan.augment.flip > 0, plan.inference.tta_flip) == (flips, flips)
    assert plan.augment.vertical_flip == plan.augment.transpose == 0
    assert plan.reasons["augment.flip"]


def test_upright_objects_turn_little_and_others_any_way(tmp_path):
    upright = [[(30, 20), (30, 60)], [(90, 20), (95, 60)], [(150, 20), (145, 60)]]
    assert planned(tmp_path / "a", ["a", "b"], upright).augment.degrees == (-25, 25)
    assert planned(tmp_path / "b", ["a", "b"], [*upright, [(90, 180), (90, 140)]]).augment.degrees == (-180, 180)


def test_scale_and_sigma_follow_the_objects(tmp_path):
    wide = planned(tmp_path / "a", ["a", "b"], [[(20, 20), (620, 20)]], size=(60, 700))
    assert (wide.data.scale, wide.keypoints.sigma, wide.model.head["kind"]) == (0.5, 8, "fpn")
    dense = planned(tmp_path / "b", ["a"], [[(x, 50)] for x in range(10, 190, 6)])
    assert (dense.data.scale, dense.keypoints.sigma, dense.model.head["kind"]) == (1, 1.5, "unet")
