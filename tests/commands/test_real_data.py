"""Public datasets and format samples, as their makers left them."""

import pytest

import anysize
from anysize.io.open import list_images, open_raster
from drawn import random_model

SETS = [
    ("camvid", None, "semantic"),
    ("fundus", None, "semantic"),
    ("nanoshapes", None, "instance"),
    ("openfield", None, "keypoints"),
    ("membrane", None, "semantic"),
    ("buildings", None, "semantic"),
    ("buildings-geojson", None, "instance"),
    ("nuts", "semantic", "semantic"),
    ("potholes", None, "instance"),
    ("coco", "instance", "instance"),
    ("coco", "keypoints", "keypoints"),
    ("labelme", None, "instance"),
    ("box-corners", None, "keypoints"),
]


@pytest.mark.parametrize(("name", "asked", "task"), SETS)
def test_a_set_is_checked_trained_on_and_scored(shared, tmp_path, monkeypatch, name, asked, task):
    monkeypatch.setenv("ANYSIZE_CACHE", str(tmp_path / "cache"))
    data, options = shared / "data" / name, {"task": asked, "pretrained": False}
    checked = anysize.check(data, report=tmp_path / "check.html", **options)
    assert checked.task == task
    assert [finding for finding in checked.findings if finding["level"] == "error"] == []
    quick = {"augment.crop": 96, "train.batch": 2, "data.resize.long_side": 192}
    model = anysize.train(data, out=tmp_path / "run", steps=1, set=quick, **options)
    assert model.plan.labels == checked.plan.labels
    # Training has scored the larger sets once already.
    if len(checked.dataset.splits["val"]) <= 10 and name != "fundus":
        assert anysize.evaluate(model.folder, data).images == len(checked.dataset.splits["val"])


def test_every_format_sample_is_predicted_at_its_own_size(shared, tmp_path):
    for path in list_images(shared / "data/formats"):
        image = open_raster(path)
        model = random_model(tmp_path, bands=image.channels, input__dtype=image.dtype.name)
        (mask,) = model.predict_files(path, tmp_path / "out", scale=min(128 / max(image.size), 1))
        assert open_raster(mask).size == image.size, path.name
