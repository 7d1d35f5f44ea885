"""The size at which an instance model sees images of different sizes."""

import numpy as np
import pytest
from PIL import Image

import anysize
from annotating import coco_content, square, write_json

SIDES = np.geomspace(200, 800, 14).astype(int).tolist()
TINY = {"train.steps": 1, "model.head": {"width": 16, "box_width": 16, "mask_width": 16}}


def write_photographs(folder, measure):
    """Each image has one square, whose side is `measure` of the image's."""
    content = coco_content({f"{side}.png": [{"segmentation": [square(20, 20, measure(side))]}] for side in SIDES})
    for entry, side in zip(content["images"], SIDES, strict=True):
        entry.update(height=side, width=side)
        pixels = np.random.default_rng(side).integers(255, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((side, side)).save(folder / entry["file_name"])
    write_json(folder / "labels.json", content)
    return folder


@pytest.fixture(scope="module")
def close_ups(tmp_path_factory):
    return write_photographs(tmp_path_factory.mktemp("photographs"), lambda side: side // 2)


def test_objects_that_grow_with_their_images_get_one_working_size(close_ups):
    plan = anysize.check(close_ups, set={"train.steps": 100}).plan
    assert plan.model.name == "maskrcnn-dinov2-s-detail"
    assert plan.data.working_size((200, 300)) == plan.data.working_size((3000, 4500))
    assert 128 <= plan.data.working_size((200, 200))[0] / 2 <= 176


@pytest.mark.parametrize("given", [{"data.scale": 0.5}, {"data.pixel_size": "1mm"}])
def test_a_given_scale_or_pixel_size_keeps_one_scale_for_all(close_ups, given):
    assert anysize.check(close_ups, model="maskrcnn-plain", set=TINY | given).plan.data.resize.short_side is None


def test_objects_of_one_size_keep_one_scale_whatever_the_images_size(tmp_path):
    plan = anysize.check(write_photographs(tmp_path, lambda side: 40 + side % 7), set={"train.steps": 100}).plan
    assert (plan.model.name, plan.data.resize.short_side, plan.data.scale) == ("maskrcnn-resnet18", None, 1)


def test_prediction_says_that_it_shrinks_a_large_image_unless_a_scale_is_given(close_ups, tmp_path, capsys):
    model = anysize.train(close_ups, model="maskrcnn-plain", set=TINY, out=tmp_path / "run")
    for options, is_said in (({}, True), ({"scale": 0.1}, False)):
        capsys.readouterr()
        model.predict(np.zeros((1000, 1000, 3), np.uint8), **options)
        assert ("give --scale" in capsys.readouterr().err) == is_said
