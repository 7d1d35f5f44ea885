"""`train`, `check` and `evaluate` take lists of arrays and labels."""

import numpy as np
import pytest
from PIL import Image

import anysize
from drawn_discs import TINY, discs

IMAGES, MASKS = map(list, zip(*(discs((40, 48), seed) for seed in range(10)), strict=True))
OPTIONS = {"model": "unet-plain", "pretrained": False, "device": "cpu"}


def check(images, labels, **options):
    return anysize.check(images, labels, pretrained=False, **options)


def test_arrays_train_as_their_files_do_and_leave_no_copy(tmp_path):
    for split, numbers in (("train", range(8)), ("val", range(8, 10))):
        for kind, arrays in (("images", IMAGES), ("labels", MASKS)):
            (tmp_path / "data" / split / kind).mkdir(parents=True)
            for index, number in enumerate(numbers):
                Image.fromarray(arrays[number]).save(tmp_path / "data" / split / kind / f"{index}.tif")
    options = OPTIONS | {"steps": 60, "set": TINY | {"train.lr": 0.02}}
    expected = anysize.train(tmp_path / "data", out=tmp_path / "files", **options)
    validation = IMAGES[8:], MASKS[8:]
    model = anysize.train(IMAGES[:8], MASKS[:8], validation=validation, out=tmp_path / "run", **options)
    assert np.array_equal(model.predict(IMAGES[9]).labels, expected.predict(IMAGES[9]).labels)
    assert model.evaluate(*validation).miou == expected.evaluate(tmp_path / "data").miou > 70
    assert len(anysize.evaluate(tmp_path / "run", IMAGES, MASKS).excluded) == 8
    assert not list((tmp_path / "run").rglob("*.tif"))


def test_a_run_resumes_with_the_same_arrays(tmp_path, capsys):
    anysize.train(IMAGES, MASKS, out=tmp_path, steps=2, set=TINY, **OPTIONS)
    with pytest.raises(anysize.InputError, match="trained on arrays"):
        anysize.train(tmp_path, resume=True, steps=4)
    anysize.train(IMAGES, MASKS, out=tmp_path, steps=4, resume=True)
    printed = "".join(capsys.readouterr())
    assert "at step 2" in printed
    assert "Since the run was saved" not in printed


@pytest.mark.parametrize(
    ("images", "labels", "axes", "count", "channels"),
    [
        ([Image.fromarray(image).convert("RGB") for image in IMAGES], map(Image.fromarray, MASKS), None, 10, 3),
        (IMAGES, [Image.fromarray(mask).convert("P") for mask in MASKS], None, 10, 1),
        (np.stack(IMAGES) / 255, np.stack(MASKS).astype(np.int64), None, 10, 1),
        ([np.stack([image] * 5).astype(np.uint16) for image in IMAGES], MASKS, None, 10, 5),
        (np.dstack([IMAGES[0]] * 3), MASKS[0], None, 1, 3),
        (np.stack(IMAGES), np.stack(MASKS), "TYX", 10, 1),
        ([np.stack([IMAGES[:3]] * 2), np.stack([IMAGES[3:]] * 2)], [MASKS[:3], MASKS[3:]], "CZYX", 10, 2),
    ],
)
def test_kinds_of_arrays(images, labels, axes, count, channels):
    checked = check(images, labels, axes=axes, task="semantic")
    assert (checked["splits"], checked["channels"]) == ({"train": count}, channels)
    assert [entry["value"] for entry in checked["classes"]] == [0, 1, 2]


def test_id_masks_and_boolean_masks():
    ids = np.zeros((40, 48), np.int64)
    ids[4:14, 4:14], ids[4:14, 14:24], ids[20:30, 30:40] = 1, 2, 3
    assert check(IMAGES, [ids] * 10, task="instance")["objects"] == 30
    assert [entry["value"] for entry in check(IMAGES, [ids > 0] * 10)["classes"]] == [0, 1]


def test_keypoints():
    named = check(IMAGES, [{"head": (5 + n, 7), "tail": (30, np.nan if n else 9)} for n in range(10)], task="keypoints")
    assert (named["keypoints"], named["objects"]) == (["head", "tail"], 10)
    plain = check(IMAGES, [np.array([[[5, 7]], [[30, 20 + n]]]) for n in range(10)], task="keypoints")
    assert (plain["keypoints"], plain["objects"]) == (["point 1"], 20)


@pytest.mark.parametrize(
    ("images", "labels", "options", "message"),
    [
        (IMAGES, None, {}, "the images have no labels"),
        (IMAGES, MASKS[:9], {}, "length 10, and that of their labels 9"),
        (IMAGES, [*MASKS[:9], MASKS[9].T], {}, r"labels\[9\]: the mask has the shape \(48, 40\).*\(40, 48\)"),
        (IMAGES, [mask / 2 for mask in MASKS], {}, r"labels\[0\]: the mask holds fractions"),
        (IMAGES, [mask.astype(str) for mask in MASKS], {}, r"labels\[0\].*array of numbers"),
        ([np.stack(IMAGES)], [np.stack(MASKS)], {}, 'axes="ZYX"'),
        (IMAGES, MASKS, {"axes": "ZYX"}, r"images\[0\]: the axes ZYX do not fit"),
        (IMAGES, [np.ones((4, 2))] * 10, {}, 'task="keypoints"'),
        (IMAGES, MASKS, {"validation": (IMAGES[:1], [MASKS[0][1:]])}, r"validation labels\[0\]"),
        ("data", MASKS, {}, "the first argument is a path"),
    ],
)
def test_arrays_that_do_not_fit_are_named(tmp_path, images, labels, options, message):
    with pytest.raises(anysize.InputError, match=message):
        anysize.train(images, labels, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
