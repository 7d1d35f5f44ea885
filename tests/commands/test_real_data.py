"""Public datasets and format samples, as their makers left them."""

from typing import NamedTuple

import pytest

import anysize
from anysize.io.open import list_images, open_raster
from drawn import random_model

COCO_CLASSES = (
    "person, bicycle, car, motorcycle, airplane, bus, truck, traffic light, bird, sheep, umbrella, handbag, suitcase, "
    "skateboard, bottle, cup, knife, spoon, bowl, banana, orange, broccoli, carrot, chair, potted plant, dining table, "
    "tv, keyboard, oven, sink, refrigerator, book"
)
LIMBS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
PERSON = ["nose", *(f"{side}_{limb}" for limb in LIMBS for side in ("left", "right"))]
BOX = [f"box_corner{number}" for number in range(4)] + [f"flap_corner{number}" for number in range(8)]


class RealSet(NamedTuple):
    """What a set holds, by its makers' description or by counting in its files without anysize."""

    name: str
    asked: str | None
    task: str
    classes: list
    """Names, or the raw values of masks whose classes have no names."""
    images: dict[str, int]
    objects: int = 0
    """Crowds and regions to ignore are not counted."""


SETS = [
    RealSet("camvid", None, "semantic", list(range(12)), {"train": 367, "val": 101}),
    RealSet("fundus", None, "semantic", [0, 255], {"train": 4, "val": 2}),
    RealSet("nanoshapes", None, "instance", ["Cube", "Octahedron", "Sphere"], {"train": 93, "test": 4}, 9769 + 230),
    RealSet("openfield", None, "keypoints", ["snout", "leftear", "rightear", "tailbase"], {"train": 116}, 116),
    RealSet("membrane", None, "semantic", [0, 255], {"train": 12}),
    RealSet("buildings", None, "semantic", [0, 255], {"train": 1}),
    RealSet("buildings-geojson", None, "instance", ["object"], {"train": 1}, 43),
    RealSet("nuts", "semantic", "semantic", ["background", "date", "fig", "hazelnut"], {"train": 18}, 165),
    RealSet("potholes", None, "instance", ["Pothole"], {"train": 24, "val": 8}, 66 + 20),
    RealSet("coco", "instance", "instance", COCO_CLASSES.split(", "), {"val": 10}, 137 - 3),
    RealSet("coco", "keypoints", "keypoints", PERSON, {"val": 10}, 18),
    RealSet("labelme", None, "instance", ["bottle", "bus", "car", "chair", "person", "sofa"], {"train": 3}, 12),
    RealSet("box-corners", None, "keypoints", BOX, {"train": 4}, 4),
]
each_set = pytest.mark.parametrize("expected", SETS, ids=lambda expected: f"{expected.name}-{expected.task}")


@each_set
def test_a_set_is_read_as_it_is(shared, tmp_path, expected):
    data = shared / "data" / expected.name
    checked = anysize.check(data, report=tmp_path / "check.html", task=expected.asked, pretrained=False)
    dataset = checked.dataset
    assert (checked.task, dataset.found, dataset.objects) == (expected.task, expected.images, expected.objects)
    are_named = isinstance(expected.classes[0], str)
    assert [entry.name if are_named else entry.value for entry in dataset.schema.classes] == expected.classes
    assert [finding for finding in checked.findings if finding["level"] == "error"] == []
    train, val = dataset.splits["train"], dataset.splits["val"]
    if {"train", "val"} <= expected.images.keys():
        assert (len(train), len(val)) == (expected.images["train"], expected.images["val"])
    used = {record.ref for record in (*train, *val, *dataset.test, *dataset.buffer)}
    assert len(used) == sum(expected.images.values()) and len(dataset.test) == expected.images.get("test", 0)
    regions = {record.ref: record.region for record in train}
    assert not any(record.region.intersect(regions[record.ref]).area for record in val if record.ref in regions)


@each_set
def test_a_set_is_trained_on_and_scored(shared, tmp_path, monkeypatch, expected):
    monkeypatch.setenv("ANYSIZE_CACHE", str(tmp_path / "cache"))
    data, options = shared / "data" / expected.name, {"task": expected.asked, "pretrained": False}
    checked = anysize.check(data, **options)
    quick = {"augment.crop": 96, "train.batch": 2, "data.resize.long_side": 192}
    model = anysize.train(data, out=tmp_path / "run", steps=1, set=quick, **options)
    assert model.plan.labels == checked.plan.labels
    # Training has scored the larger sets once already.
    if len(checked.dataset.splits["val"]) <= 10 and expected.name != "fundus":
        assert anysize.evaluate(model.folder, data).images == len(checked.dataset.splits["val"])


def test_every_format_sample_is_predicted_at_its_own_size(shared, tmp_path):
    for number, path in enumerate(list_images(shared / "data/formats")):
        image = open_raster(path)
        model = random_model(tmp_path, bands=image.channels, input__dtype=image.dtype.name)
        (mask,) = model.predict_files(path, tmp_path / str(number), scale=min(128 / max(image.size), 1))
        assert open_raster(mask).size == image.size, path.name
