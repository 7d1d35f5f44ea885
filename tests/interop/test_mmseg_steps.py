"""Losses and pipeline steps, against what `benchmarks/mmseg_steps.py` recorded from mmsegmentation."""

import copy
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import anysize
from anysize.data.augment import AugmentSettings, change_pixels, move
from anysize.errors import InputError
from anysize.geometry import Transform, Window
from anysize.interop.mmseg.augmentation import read_augment
from anysize.interop.mmseg.losses import read_loss
from anysize.interop.section import ConfigSection
from anysize.io.checkpoint import read_checkpoint
from anysize.io.filters import apply_filters
from anysize.models.losses import pixel_losses
from anysize.structures import IGNORE, InputSpec, Labels
from anysize.structures.raster import ArrayRaster

RECORDED = dict(np.load(Path(__file__).with_name("mmseg_steps.npz")))
CASES = json.loads(RECORDED["text"].item())
SPEC = InputSpec(mean=(120, 120, 120), std=(60, 60, 60))


def make_section(values):
    return ConfigSection(values, Path("mine.py"), "")


def read_steps(*steps):
    config = make_section({"pipeline": list(steps)})
    return AugmentSettings(**read_augment(config, config.sections("pipeline"), SPEC)), config.notes


def albu(*steps):
    return {"type": "Albu", "transforms": list(steps)}


@pytest.mark.parametrize("name", CASES["heads"])
def test_losses_and_gradients_equal_mmsegmentations(name):
    head = make_section(CASES["heads"][name])
    settings = read_loss(head)
    logits, labels = torch.tensor(RECORDED["logits"], requires_grad=True), torch.tensor(RECORDED["labels"])
    total = sum(pixel_losses(logits, labels.masked_fill(labels == 255, IGNORE), settings).values())
    total.backward()
    assert not head.notes
    assert total.item() == pytest.approx(RECORDED[f"{name} loss"], rel=1e-5)
    np.testing.assert_allclose(logits.grad, RECORDED[f"{name} gradient"], atol=1e-6)

    # Neither a crop without labels nor a saturated output may spoil the weights.
    for scale, targets in ((1, torch.full_like(labels, IGNORE)), (1e4, labels % 255)):
        total = sum(pixel_losses(scale * logits, targets, settings).values())
        assert torch.autograd.grad(total, logits)[0].isfinite().all()
        assert total == 0 if scale == 1 else total > 0


def test_the_focal_loss_of_one_output_keeps_its_balance():
    head = make_section({"out_channels": 1, "loss_decode": {"type": "FocalLoss", "alpha": 0.8, "gamma": 0.0}})
    logit, labels = torch.tensor([[[0.3, -1.0, 2.0]]]), torch.tensor([[[1, 0, 0]]])
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        logit, labels.float(), torch.tensor([0.8, 0.2, 0.2])
    )
    assert pixel_losses(torch.stack([-logit, logit], 1), labels, read_loss(head))["focal"] == pytest.approx(expected)


@pytest.mark.parametrize("name", [name for name in CASES["steps"] if f"{name} mask" in RECORDED])
def test_geometric_steps_move_labels_as_in_mmsegmentation(name):
    augment, notes = read_steps(CASES["steps"][name])
    transform = move(Transform.identity((30, 40)), Window(0, 0, 30, 40), augment, np.random.default_rng(0))
    if augment.rotate:
        transform = transform.rotate(augment.degrees[0], (20, 15))
    if name.startswith("shear"):  # mmdetection shears about the first pixel, and anysize about the centre.
        transform = transform.warp(np.eye(2), 0.5 - transform.to_canvas(np.array([0.5, 0.5])))
    ours = Labels(ArrayRaster(RECORDED["mask"].astype(np.int16))).warp(transform).restrict_to(transform.valid_mask())
    valid = ours.labelled_mask()
    assert not notes
    assert valid.mean() > 0.6
    assert (ours.class_indices() == RECORDED[f"{name} mask"])[valid].mean() > 0.98


@pytest.mark.parametrize("name", [name for name in CASES["steps"] if f"{name} image" in RECORDED])
def test_other_steps_give_mmsegmentations_pixels(name):
    augment, notes = read_steps(CASES["steps"][name])
    pixels = apply_filters(ArrayRaster(RECORDED["image"]), augment.filters).read().astype(np.float32)
    change_pixels(pixels, np.ones((30, 40), bool), SPEC, augment, np.random.default_rng(0))
    assert not notes
    assert np.abs(pixels - RECORDED[f"{name} image"]).max() <= (0 if augment.filters else 2)


def test_noise_and_holes():
    noise = albu({"type": "GaussNoise", "var_limit": (100, 100), "p": 1})
    holes = {"type": "RandomCutOut", "prob": 1, "n_holes": 1, "cutout_shape": (3, 2), "fill_in": (1, 2, 3)}
    augment, _ = read_steps(noise, holes | {"seg_fill_in": 255})
    pixels, valid = np.full((60, 80, 3), 100, np.float32), np.broadcast_to(np.arange(80) < 50, (60, 80))
    labelled = change_pixels(pixels, valid, SPEC, augment, np.random.default_rng(1))
    rows, columns = np.nonzero(valid & ~labelled)
    assert (len(set(rows)), len(set(columns))) == (2, 3)
    assert (pixels[rows, columns] == (3, 2, 1)).all()
    assert pixels[labelled].std() == pytest.approx(10, rel=0.05)


def test_groups_and_repeated_steps_keep_their_probabilities():
    group = {"type": "OneOf", "p": 0.8, "transforms": [{"type": "Blur", "p": 3}, {"type": "Superpixels", "p": 1}]}
    flips = {"type": "RandomFlip", "prob": 0.5}, albu({"type": "HorizontalFlip", "p": 0.3}, {"type": "VerticalFlip"})
    rotations = ({"type": "RandomRotate", "prob": 0.2, "degree": degree} for degree in (10, 90))
    augment, notes = read_steps(albu(group), *flips, *rotations)
    assert (augment.flip, augment.vertical_flip, augment.degrees) == (0.5, 0.5, (-10, 10))
    assert [change.model_dump() for change in augment.extra] == [
        {"probability": 0.6, "box_blur": (3, 7)},
        {"probability": 0.2, "rotate": (-90, 90)},
    ]
    assert notes == ["Training does not use the step Superpixels of Albu."]


def test_resizing_after_the_crop_scales_the_crop():
    steps = {"type": "RandomCrop", "crop_size": (400, 800)}, {"type": "Resize", "scale": (200, 100)}
    augment, notes = read_steps(*steps)
    assert (augment.crop, augment.scale_range, augment.resize.apply((999, 999))) == (
        (100, 200),
        (0.25, 0.25),
        (999, 999),
    )
    assert not notes


def test_options_are_followed_noted_or_refused():
    _, notes = read_steps({"type": "ShearX", "seg_ignore_label": 0}, albu({"type": "Rotate", "crop_border": True}))
    assert ["seg_ignore_label = 0" in notes[0], "crop_border" in notes[1]] == [True, True]
    with pytest.raises(InputError, match=r"mine\.py: pipeline\[0\] cannot be used.*shear_x"):
        read_steps({"type": "ShearX", "max_mag": 90})


@pytest.mark.parametrize("after_resize", [False, True])
def test_an_imported_model_applies_the_clahe_of_its_test_pipeline(tmp_path, after_resize):
    case = Path(__file__).with_name("mmseg_cases") / "mask2former_beit"
    steps = [{"type": "CLAHE", "clip_limit": 3.0, "tile_grid_size": (2, 3)}, {"type": "Resize", "scale": (70, 50)}]
    loaders = {"type": "LoadImageFromFile"}, {"type": "LoadMyAnnotations"}
    text = read_checkpoint(case / "checkpoint.pth")["meta"]["cfg"]
    for name, pipeline in {"filtered": steps[::-1] if after_resize else steps, "plain": []}.items():
        (tmp_path / f"{name}.py").write_text(f"{text}\ntest_pipeline = {[*loaders, *pipeline]}")
        anysize.convert(tmp_path / f"{name}.py", case / "checkpoint.pth", out=tmp_path / name)

    def equalise(image):
        return np.dstack([cv2.createCLAHE(3.0, (2, 3)).apply(band) for band in cv2.split(image)])

    image = np.asarray(Image.open(case / "input.png"))
    prepared = equalise(cv2.resize(image, (70, 50))) if after_resize else cv2.resize(equalise(image), (70, 50))
    inputs = []
    for name, pixels in (("filtered", image), ("plain", prepared)):
        model, seen = anysize.load(tmp_path / name), []
        model.network.backbone.register_forward_pre_hook(lambda _, given, seen=seen: seen.append(given[0].clone()))
        model.predict(pixels, device="cpu")
        inputs.append(seen[-1])
    assert torch.equal(*inputs)


@pytest.mark.parametrize("wrong", [None, 0, -1, 0.5, 1e9, "x", [], [0], [3, -1], {}, True, [{}], [[1, 2]]], ids=str)
def test_no_wrong_option_gives_a_traceback(wrong):
    holes = {"type": "RandomCutOut", "prob": 1, "n_holes": 2, "cutout_ratio": (0.1, 0.2), "fill_in": 0}
    others = [
        albu({"type": "OneOf", "transforms": [{"type": "CLAHE", "clip_limit": 2, "tile_grid_size": (2, 2), "p": 1}]}),
        albu({"type": "CoarseDropout", "p": 1, "max_holes": 2, "min_height": 2, "fill_value": 0}),
        albu({"type": "ColorJitter", "p": 1, "brightness": 0.1, "hue": 0.1}),
        albu({"type": "GaussNoise", "p": 1, "var_limit": 9}),
    ]
    refusals = 0
    for step in (*CASES["steps"].values(), holes, *others):
        step = copy.deepcopy(step)
        options = step
        while "transforms" in options:
            options = options["transforms"][0]
        for name, value in list(options.items()):
            options[name] = wrong
            try:
                augment, _ = read_steps(step)
            except InputError:
                refusals += 1
            else:
                rng, pixels = np.random.default_rng(0), RECORDED["image"].astype(np.float32)
                move(Transform.identity((30, 40)), Window(0, 0, 30, 40), augment, rng)
                change_pixels(pixels, np.ones((30, 40), bool), SPEC, augment, rng)
                assert np.isfinite(pixels).all()
            options[name] = value
    assert refusals
