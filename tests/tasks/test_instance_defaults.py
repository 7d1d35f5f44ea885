import pytest

import anysize
from maskrcnn_kit import write_boxes


def plan_for(folder, set=None, **drawing):
    return anysize.check(write_boxes(folder, **drawing), set={"train.device": "cpu"} | (set or {})).plan


def test_large_upright_objects_are_shrunk_never_turned_and_fit_crop_and_overlap(tmp_path):
    plan = plan_for(tmp_path, size=(600, 800), sides=((380, 460), (100, 130)), count=3)
    longest = 460 * plan.data.scale
    assert 0.5 <= plan.data.scale < 1 and min(plan.augment.crop) >= longest
    assert plan.inference.tile[0] - plan.inference.stride[0] >= longest
    assert (plan.augment.flip, plan.augment.vertical_flip, plan.augment.transpose) == (0.5, 0, 0)
    assert plan.model.head["anchor_ratios"] == (4,)
    assert 190 < plan.model.head["anchor_sizes"][0] / plan.data.scale < 250


def test_many_tiny_objects_are_enlarged_turned_and_not_capped(tmp_path):
    plan = plan_for(tmp_path, size=(128, 128), sides=((7, 10), (7, 10)), count=150, images=1)
    head = plan.model.head
    assert plan.data.scale >= 2 and plan.augment.transpose == 0.5
    assert head["proposals"] > head["max_objects"] > 150 * head["limits_side"] ** 2 / (128 * plan.data.scale) ** 2
    assert {"data.scale", "model.head.max_objects", "model.head.anchor_sizes"} <= plan.reasons.keys()


@pytest.mark.parametrize(("name", "flip"), [("arrow_up", 0.5), ("left hand", 0)])
def test_a_class_that_is_named_by_its_direction_keeps_it(tmp_path, name, flip):
    augment = plan_for(tmp_path, count=6, name=name).augment
    assert (augment.flip, augment.vertical_flip, augment.rotate) == (flip, 0, 0)


def test_rare_objects_draw_the_crops_to_them(tmp_path):
    assert plan_for(tmp_path, size=(900, 900), count=1, images=2).augment.class_centred > 0.5


def test_random_weights_are_not_frozen(tmp_path):
    data = write_boxes(tmp_path)
    for settings, frozen in (({}, 1), ({"model.pretrained": None}, -1)):
        assert anysize.check(data, set=settings).plan.model.backbone["frozen_stages"] == frozen
