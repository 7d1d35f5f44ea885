"""A model that finds nothing is called a failure, by `train`, its report and `evaluate`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import anysize
from anysize.report.diagnosis import diagnose_run
from anysize.training.validation import RunScores
from splitting import command, page_text, tiny, write_squares


@pytest.mark.parametrize(("form", "task"), [("masks", "semantic"), ("coco", "instance"), ("keypoints", "keypoints")])
def test_the_last_line_and_the_report_say_that_training_failed(tmp_path, capsys, form, task):
    data, run = write_squares(tmp_path / "data", form, side=3), tmp_path / "run"
    code, _, said = command(capsys, "train", data, "--out", run, "--steps", 2, *tiny(task, train__lr=1e-9))
    last = said.splitlines()[-1]
    assert code == 0 and "(best)" not in said
    assert last.startswith("Training failed") and "only 2 steps" in last and "--steps 1000" in last
    if task != "keypoints":
        assert "pixels wide" in last and "data.scale=" in last
    if task == "semantic":
        assert "only 0.39% of the pixels" in last
    assert last in page_text(run / "report.html")[: len(last) + 200]

    code, printed, _ = command(capsys, "evaluate", run, data, "--report", tmp_path / "scores.html")
    assert code == 0 and printed.splitlines()[-1].startswith("The model failed on this data")
    assert "The model failed on this data" in page_text(tmp_path / "scores.html")[:200]
    assert "failed" in json.loads(command(capsys, "evaluate", run, data, "--json")[1])["failure"]


def test_a_working_model_is_best_and_a_class_that_it_never_predicts_is_named(tmp_path, capsys):
    data, run = write_squares(tmp_path / "data"), tmp_path / "run"
    for path in (data / "masks/val/va00.png", data / "masks/train/tr00.png"):
        mask = np.array(Image.open(path))
        mask[:2, -2:] = 2
        Image.fromarray(mask).save(path)
    options = tiny(data__names="ground,square,speck", augment__class_centred=0, data__snap=False)
    code, _, said = command(capsys, "train", data, "--out", run, "--steps", 40, *options)
    assert code == 0 and "(best)" in said and "failed" not in said
    assert "never predicted: 'speck'." in said and "never predicted: 'speck'." in page_text(run / "report.html")
    scores = anysize.evaluate(run, data)
    assert scores.failure is None and scores.missed_classes == ["speck"] and "never predicted: 'speck'" in repr(scores)


def test_empty_labels_and_ignored_values_are_named_as_causes(tmp_path, capsys):
    data = write_squares(tmp_path / "data")
    for path in sorted((data / "masks/train").iterdir())[:4]:
        Image.fromarray(np.zeros((48, 48), np.uint8)).save(path)
    said = command(capsys, "train", data, "--out", tmp_path / "a", "--steps", 1, *tiny(train__lr=1e-9))[2]
    assert "4 of 6 training images have no foreground" in said.splitlines()[-1]
    data = write_squares(tmp_path / "other")
    for path in (data / "masks").rglob("*.png"):
        mask = np.array(Image.open(path))
        mask[:2, :8] = 2
        Image.fromarray(mask).save(path)
    options = tiny(data__ignore=1, train__lr=1e-9)
    said = command(capsys, "train", data, "--out", tmp_path / "b", "--steps", 1, *options)[2]
    assert "failed" in said.splitlines()[-1] and "mask value 1 are not learnt (data.ignore)" in said.splitlines()[-1]


class Collapsing(torch.nn.Module):
    """For two steps it marks every pixel above the mean brightness. Then it answers background everywhere."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, images):
        self.steps += self.training and torch.is_grad_enabled()
        brightness = images.mean(dim=1, keepdim=True)
        foreground = (brightness > 0) * 2.0 - 1 if self.steps <= 2 else -torch.ones_like(brightness)
        return torch.cat([torch.zeros_like(foreground), foreground], dim=1) + 0 * self.unused


def test_weights_that_find_something_are_kept_over_all_background_ones_that_score_higher(tmp_path):
    data = write_squares(tmp_path / "data", side=6)
    settings = {"augment.crop": 32, "data.scale": 1, "train.validate_every": 2}
    model = anysize.train(data, out=tmp_path / "run", model=Collapsing(), steps=4, set=settings)
    _, first, last = (tmp_path / "run/logs/validation.csv").read_text().split()
    assert float(first.split(",")[2]) < float(last.split(",")[2])
    assert model.evaluate(data).mrecall > 60


@pytest.mark.parametrize(
    ("part", "words"), [(None, "the validation labels have no foreground"), (0.5, "that there was time for has no")]
)
def test_a_validation_without_foreground_blames_the_labels_only_if_all_of_it_was_scored(part, words):
    validation = SimpleNamespace(failure=lambda: None, foreground_score=lambda: None)
    assert words in diagnose_run(RunScores(validation), None, None, SimpleNamespace(validation_part=part))
