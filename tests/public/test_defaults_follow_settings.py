"""An automatic value that depends on another setting follows the value that the user gave to that setting."""

import pytest

import anysize
from dots import write_dots
from drawn import write_discs
from maskrcnn_kit import write_boxes


def plan_of(data, settings=None, model="maskrcnn-plain"):
    return anysize.check(data, model=model, set=settings).plan


@pytest.fixture(scope="module")
def tall_boxes(tmp_path_factory):
    return write_boxes(tmp_path_factory.mktemp("tall"), (256, 256), ((60, 68), (15, 17)), count=30)


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    return write_discs(tmp_path_factory.mktemp("discs"), size=(200, 300), counts=(4, 2))


def test_roi_counts_centring_and_tiles_follow_the_crop(tall_boxes):
    default, small = plan_of(tall_boxes), plan_of(tall_boxes, {"augment.crop": 32})
    assert (default.model.head["regions"], default.augment.class_centred) == (128, 0)
    assert (small.model.head["regions"], small.augment.class_centred) == (64, 0.6)
    assert plan_of(tall_boxes, {"augment.crop": 1280}).inference.tile == (1280, 1280)


def test_queries_follow_the_crop(tall_boxes):
    plans = [plan_of(tall_boxes, {"augment.crop": side}, "mask2former-plain") for side in (32, 256)]
    assert [plan.model.head["queries"] for plan in plans] == [24, 48]


@pytest.mark.parametrize("settings", [{"augment.transpose": 0.5}, {"augment.rotate": 1, "augment.degrees": [-90, 90]}])
def test_anchor_ratios_are_symmetric_if_augmentation_swaps_heights_and_widths(tall_boxes, settings):
    assert list(plan_of(tall_boxes).model.head["anchor_ratios"]) == [4]
    assert list(plan_of(tall_boxes, settings).model.head["anchor_ratios"]) == [0.25, 0.5, 1, 2, 4]


def test_proposals_and_mask_rois_follow_the_roi_count(tall_boxes):
    head = plan_of(tall_boxes, {"model.head.regions": 500}).model.head
    assert (head["train_proposals"], head["mask_regions"]) == (1000, 100)


def test_an_automatic_stride_does_not_replace_the_overlap(tall_boxes):
    inference = plan_of(tall_boxes, {"inference.overlap": 16}).inference
    assert (inference.overlap, inference.stride) == (16, None)


@pytest.mark.parametrize(("name", "flips"), [("cup", (0.5, 0.5)), ("ArrowUp", (0.5, 0)), ("LeftLung", (0, 0))])
def test_an_orientation_in_a_camel_case_name_limits_the_flips(tmp_path, name, flips):
    augment = plan_of(write_boxes(tmp_path, count=4, name=name)).augment
    assert (augment.flip, augment.vertical_flip) == flips


def test_without_horizontal_flips_no_other_mirroring_is_chosen(tmp_path, discs):
    for data, model in ((write_boxes(tmp_path, count=4), "maskrcnn-plain"), (discs, "unet-plain")):
        assert plan_of(data, model=model).augment.transpose == 0.5
        augment = plan_of(data, {"augment.flip": 0}, model).augment
        assert (augment.vertical_flip, augment.transpose) == (0, 0)


def test_tiles_follow_the_cached_views_and_the_context_follows_the_neck(discs):
    plan = plan_of(discs, {"train.steps": 10, "train.cache.size": 192, "model.neck.width": 96}, "linear")
    assert (plan.inference.tile, plan.model.neck["context"]) == ((192, 192), 192)


def test_the_keypoint_model_follows_sigma(tmp_path):
    write_dots(tmp_path, [(96, 96)] * 6)
    assert [plan_of(tmp_path, {"keypoints.sigma": sigma}, None).model.head["kind"] for sigma in (2, 6)] == [
        "unet",
        "fpn",
    ]
