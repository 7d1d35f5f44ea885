"""A file that breaks in the middle of a run is left out, and whatever ends a run leaves it saved."""

import csv
import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from safetensors.torch import load_file

import anysize
import splitting
from splitting import command, page_text, truncate, write_squares

NO_FLIPS = {f"augment.{key}": 0 for key in ("flip", "vertical_flip", "transpose", "rotate")}
"""Training images are read to choose flips and to notice partial labels, and a run then keeps using those copies."""


def tiny(task="semantic", **settings):
    coverage = {} if task == "keypoints" else {"data.coverage": "complete"}
    return splitting.tiny(task, **NO_FLIPS, **coverage, **settings)


@contextmanager
def during_training(run, action, after_step=1):
    """Call `action` once, as a network runs, when the run's log has reached `after_step`."""
    done = []

    def hook(*_):
        if not done and (run / "last/weights.safetensors").exists() and saved_step(run) >= after_step:
            done.append(True)
            action()

    handle = torch.nn.modules.module.register_module_forward_pre_hook(hook)
    try:
        yield
    finally:
        handle.remove()
    assert done


def saved_step(run):
    with (run / "logs/loss.csv").open() as file:
        return int(list(csv.DictReader(file))[-1]["step"])


def left_out(said):
    return re.findall(r"Left out from now on: (\S+):", said)


def resize(path):
    Image.open(path).resize((96, 96), Image.NEAREST).save(path)


@pytest.mark.parametrize(
    ("form", "task"), [("masks", "semantic"), ("coco", "instance"), ("keypoints", "keypoints"), ("yolo", "semantic")]
)
def test_damaged_images_are_left_out_and_named_once(tmp_path, capsys, form, task):
    data, run = write_squares(tmp_path / "data", form, train=16, val=6), tmp_path / "run"
    train, val = (sorted((data / "images" / split).glob("*.png")) for split in ("train", "val"))

    def damage():
        truncate(*train[:3], val[3])
        for path in (*train[3:6], val[4]):
            resize(path)
        val[5].unlink()

    options = tiny(task, augment__class_centred=0, train__validate_every=4, train__batch=2)
    with during_training(run, damage):
        code, _, said = command(capsys, "train", data, "--out", run, "--steps", 8, *options)
    assert code == 0 and saved_step(run) == 8
    named = left_out(said)
    damaged = {path.relative_to(data).as_posix() for path in (*train[:6], *val[3:])}
    # The first step had read two images, and goes on using its copies of them.
    assert len(named) == len(set(named)) >= 7 and set(named) <= damaged
    assert {"images/val/va03.png", "images/val/va04.png", "images/val/va05.png"} <= set(named)
    report = page_text(run / "report.html")
    assert all(name in report for name in named) and "Images 3" in report and str(tmp_path) not in report


@pytest.mark.parametrize("how", ["one process", "two processes", "cached features"])
def test_damaged_masks_are_left_out(tmp_path, capsys, how):
    data, run = write_squares(tmp_path / "data", train=16, val=6), tmp_path / "run"
    masks = [*sorted((data / "masks/train").iterdir())[:7], *sorted((data / "masks/val").iterdir())[3:]]
    options = tiny(augment__class_centred=0, train__batch=2)
    if how == "two processes":
        options += ["--devices", 2]
    elif how == "cached features":
        backbone = {"width": 16, "heads": 2, "depth": 2, "out_indices": [0, 1], "grid": [4, 4]}
        settings = {f"model.backbone.{key}": value for key, value in backbone.items()}
        settings |= {"train.backbone_lr": 0, "train.cache.views": 16, "train.cache.size": 48, "augment.crop": 32}
        settings |= {"train.batch": 2, "augment.class_centred": 0, "data.scale": 1} | NO_FLIPS
        options = ["--model", "linear-dinov2-s-detail", "--no-pretrained"]
        options += [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
    with during_training(run, lambda: truncate(*masks)):
        code, _, said = command(capsys, "train", data, "--out", run, "--steps", 8, *options)
    assert code == 0, said
    named = left_out(said)
    assert len(named) == len(set(named)) >= 6 and set(named) <= {path.relative_to(data).as_posix() for path in masks}
    assert {"masks/val/va03.png", "masks/val/va04.png", "masks/val/va05.png"} <= set(named)
    assert saved_step(run) == 8 and all(name in page_text(run / "report.html") for name in named)


def test_the_best_weights_are_scored_again_when_a_large_validation_image_is_replaced(tmp_path, capsys):
    data, run = write_squares(tmp_path / "data", train=4, val=2), tmp_path / "run"
    large = data / "images/val/large.tif"
    # An image of this size is not kept in memory, so each validation reads the file.
    tifffile.imwrite(large, np.full((4800, 4800, 3), 40, np.uint8), photometric="rgb")
    Image.fromarray(np.zeros((4800, 4800), np.uint8)).save(data / "masks/val/large.png")

    def replace():
        tifffile.imwrite(large, np.full((4900, 4900, 3), 40, np.uint8), photometric="rgb")

    options = tiny(train__validate_every=10, data__scale=0.25, augment__crop=16)
    with during_training(run, replace, after_step=10):
        code, _, said = command(capsys, "train", data, "--out", run, "--steps", 20, *options)
    assert code == 0 and left_out(said) == ["images/val/large.tif"]
    large.unlink()
    assert f"Validation mIoU {anysize.evaluate(run, data).miou:.2f}." in said


def test_an_unplugged_disk_saves_the_run_and_resuming_ends_as_if_unbroken(tmp_path, capsys):
    data, run = write_squares(tmp_path / "data", train=30, val=2), tmp_path / "run"
    arguments = ["train", data, "--steps", 6, *tiny(augment__class_centred=0)]
    assert command(capsys, *arguments, "--out", tmp_path / "unbroken")[0] == 0
    with during_training(run, lambda: shutil.move(data, tmp_path / "away")):
        code, _, said = command(capsys, *arguments, "--out", run)
    error = said.splitlines()[-1]
    assert code == 2 and "30 of the 30 images of the train split" in error and "--resume" in error
    assert saved_step(run) == 2
    shutil.move(tmp_path / "away", data)
    assert command(capsys, *arguments, "--out", run, "--resume")[0] == 0
    assert_same_last_weights(run, tmp_path / "unbroken")


def test_losing_most_of_the_validation_split_saves_the_run(tmp_path, capsys):
    data, run = write_squares(tmp_path / "data", train=4, val=5), tmp_path / "run"
    with during_training(run, lambda: truncate(*(data / "images/val").iterdir())):
        code, _, said = command(capsys, "train", data, "--out", run, "--steps", 5, *tiny(train__validate_every=5))
    assert code == 2 and "4 of the 5 images of the val split" in said.splitlines()[-1]
    assert saved_step(run) == 5
    write_squares(tmp_path / "copy", train=4, val=5)
    shutil.copy(tmp_path / "copy/images/val/va00.png", data / "images/val")
    code, _, said = command(capsys, "train", run, "--resume")
    assert code == 2 and said.rstrip().endswith("add --set data.skip_unusable=true.")
    assert command(capsys, "train", run, "--resume", "--set", "data.skip_unusable=true")[0] == 0


def test_a_crash_inside_a_step_saves_the_step_before(tmp_path, capsys):
    data, run = write_squares(tmp_path / "data", train=4, val=1), tmp_path / "run"
    arguments = ["train", data, "--steps", 6, *tiny(train__validate_every=6)]
    assert command(capsys, *arguments, "--out", tmp_path / "unbroken")[0] == 0
    calls = {}

    def crash(module, *_):
        """After a BatchNorm layer has taken in the fifth batch."""
        if isinstance(module, torch.nn.BatchNorm2d) and module.training:
            calls[module] = calls.get(module, 0) + 1
            if calls[module] == 5:
                raise RuntimeError("the device fell off the bus")

    handle = torch.nn.modules.module.register_module_forward_hook(crash)
    try:
        with pytest.raises(RuntimeError, match="fell off"):
            command(capsys, *arguments, "--out", run)
    finally:
        handle.remove()
    assert saved_step(run) == 4
    assert command(capsys, *arguments, "--out", run, "--resume")[0] == 0
    assert_same_last_weights(run, tmp_path / "unbroken")


def assert_same_last_weights(*runs):
    torch.testing.assert_close(*(load_file(run / "last/weights.safetensors") for run in runs), rtol=0, atol=0)
