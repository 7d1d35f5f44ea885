"""`--target-recall`, `--save`, and the threshold and minimum area that validation stores."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import anysize


class Brightness(torch.nn.Module):
    """A pixel is likelier to be a defect the brighter it is."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(1.0))

    def forward(self, images):
        logit = self.gain * (images[:, :1] - 1.5) / 2
        return torch.cat([torch.zeros_like(logit), logit], 1)


def write_parts(folder, counts):
    """Every second part has a bright defect. All have a bright speck and a faint stain."""
    rng = np.random.default_rng(len(counts))
    for split, count in counts.items():
        for index in range(count):
            image, mask = rng.integers(20, 40, (48, 64), np.uint8), np.zeros((48, 64), np.uint8)
            defect, speck, stain = rng.integers(2, 50, 3)
            image[40:42, speck : speck + 2], image[22:32, stain : stain + 10] = 255, 115
            if index % 2:
                image[4:14, defect : defect + 10], mask[4:14, defect : defect + 10] = rng.integers(170, 250), 255
            for kind, pixels in (("images", image), ("masks", mask)):
                (folder / kind / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / kind / split / f"{'abcdefghijkl'[index]}.png")
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("parts"), {"train": 4, "val": 12, "test": 8})


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    settings = {"data.scale": 1, "train.batch": 2, "train.lr": 1e-6, "input.normalisation": "fixed"}
    return anysize.train(data, model=Brightness(), steps=1, out=tmp_path_factory.mktemp("runs") / "run", set=settings)


def count_flagged(model, data, split, out, **options):
    """Return how many good and defective parts have a region in the masks that `predict` writes."""
    flagged = [0, 0]
    for path in model.predict_files(data / "images" / split, out, **options):
        if path.suffix == ".png":
            is_defective = np.any(Image.open(data / "masks" / split / path.name))
            flagged[int(is_defective)] += ndimage.label(Image.open(path))[1] > 0
    return flagged


def test_predict_uses_what_validation_chose(model, data, tmp_path):
    loaded = anysize.load(model.folder, module=Brightness())
    assert count_flagged(loaded, data, "test", tmp_path / "chosen") == [0, 4]
    assert len((tmp_path / "chosen/objects.csv").read_text().splitlines()) == 1 + 4
    assert count_flagged(loaded, data, "test", tmp_path / "specks", min_area=0) == [4, 4]
    assert count_flagged(loaded, data, "test", tmp_path / "stains", threshold=0.5) == [4, 4]
    level = loaded.evaluate(data, split="test").image_level
    assert (level["false_alarms"], level["found"], level["false_alarm_rate"], level["recall"]) == (0, 4, 0, 100)


def test_the_chosen_minimum_area_follows_the_size_of_the_objects(model, data):
    enlarged = np.kron(Image.open(data / "images/test/a.png"), np.ones((4, 4), np.uint8))
    assert model.predict(enlarged).labels.any()
    assert not model.predict(enlarged, scale=0.25).labels.any()


def test_evaluate_says_when_the_images_chose_the_threshold(model, data):
    assert "threshold was chosen on these images" in str(model.evaluate(data))
    assert not model.evaluate(data, split="test").threshold_chosen_here
    assert not model.evaluate(data, threshold=0.6, min_area=3).threshold_chosen_here


def test_a_threshold_from_a_target_recall_can_be_stored(model, data, tmp_path):
    copy = anysize.load(shutil.copytree(model.folder, tmp_path / "copy"), module=Brightness())
    chosen = copy.evaluate(data, split="test", target_recall=0.5, save=copy.folder)
    assert chosen.image_level["recall"] == 50 and "chosen on these same images" in str(chosen)
    saved = anysize.load(copy.folder, module=Brightness())
    assert count_flagged(saved, data, "test", tmp_path / "out") == [0, 2]
    again = saved.evaluate(data, split="test")
    assert (again.threshold, again.miou, again.threshold_chosen_here) == (chosen.threshold, chosen.miou, True)
    assert not saved.evaluate(data).threshold_chosen_here


def test_options_that_cannot_work_are_refused(model, data):
    for options, message in [
        ({"target_recall": 95}, "such as 0.95"),
        ({"target_recall": 0.9, "threshold": 0.5}, "Leave one of them out"),
        ({"save": data}, "is not this model"),
    ]:
        with pytest.raises(anysize.InputError, match=message):
            model.evaluate(data, **options)
