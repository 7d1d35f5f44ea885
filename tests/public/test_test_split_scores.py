"""`train` ends by scoring the test split, and says which score chose the weights."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

import anysize
from splitting import command, page_text, tiny, truncate, write_squares


@pytest.mark.parametrize(
    ("form", "task", "name", "key"),
    [
        ("masks", "semantic", "mIoU", "miou"),
        ("yolo", "instance", "mask AP", "mask_ap"),
        ("keypoints", "keypoints", "weighted AP", "weighted_ap"),
    ],
)
def test_both_scores_are_those_of_evaluate(tmp_path, capsys, form, task, name, key):
    data, run = write_squares(tmp_path / "data", form, train=6, val=2, test=3), tmp_path / "run"
    code, _, said = command(capsys, "train", data, "--out", run, "--steps", 30, *tiny(task, train__validate_every=15))
    val, test = (anysize.evaluate(run, data, split=split) for split in ("val", "test"))
    assert code == 0 and val[key] != test[key]
    for text in (said, page_text(run / "report.html")):
        assert f"Validation {name} {val[key]:.2f}. This split was used to choose the weights" in text
        assert f"Test {name} {test[key]:.2f}. This score is independent" in text
    # The whole table is the same, so the threshold is the one that was stored.
    table = repr(test).partition("\n\n")[2].partition("  Images")[0]
    assert f"Test split:\n{table}" in said


@pytest.mark.parametrize("fault", ["absent", "unlabelled", "damaged", "truncated file", "empty", "a copy of val"])
def test_a_useless_test_split_costs_nothing_but_its_score(tmp_path, capsys, fault):
    form = "coco" if fault == "truncated file" else "masks"
    data, run = write_squares(tmp_path / "data", form, train=4, val=2, test=3), tmp_path / "run"
    if fault in ("absent", "unlabelled", "a copy of val"):
        shutil.rmtree(data / "masks/test")
    if fault in ("absent", "a copy of val"):
        shutil.rmtree(data / "images/test")
    if fault == "a copy of val":
        for kind in ("images", "masks"):
            shutil.copytree(data / kind / "val", data / kind / "test")
    elif fault == "damaged":
        truncate(*sorted((data / "images/test").iterdir())[:2])
    elif fault == "truncated file":
        truncate(data / "annotations/instances_test.json")
    elif fault == "empty":
        for path in (data / "masks/test").iterdir():
            Image.fromarray(np.zeros((48, 48), np.uint8)).save(path)
    code, _, said = command(capsys, "train", data, "--out", run, "--steps", 1, *tiny())
    assert code == 0
    for text in (said, page_text(run / "report.html")):
        assert (
            "This split was used to choose the weights" in text
            and "There is no test score" in text
            and "Test mIoU" not in text
        )
        assert fault in ("absent", "unlabelled") or "test split" in text.replace("There is no test", "")


def test_a_test_split_that_is_too_large_for_the_minutes_is_scored_in_part(tmp_path, capsys):
    data = write_squares(tmp_path / "data", train=4, val=2, test=200)
    settings = {"model.backbone.widths": [8, 16], "model.head.width": 8, "augment.crop": 32, "data.scale": 8}
    # The first run pays for imports, which would use up so small a budget.
    anysize.train(data, out=tmp_path / "warm", model="unet-plain", pretrained=False, minutes=0.001, set=settings)
    capsys.readouterr()
    anysize.train(data, out=tmp_path / "run", model="unet-plain", pretrained=False, minutes=0.04, set=settings)
    said = capsys.readouterr().err
    assert re.search(r"Test mIoU .*only a part of it was scored", said)
    assert 1 <= int(re.findall(r"Images +(\d+)", said)[-1]) < 100
