"""Copies, other spellings and broken shapes in annotation files change neither the classes nor the counts."""

import json

import pytest

from scenes import check, draw, photo, refusal, save, warnings

SQUARE = [4, 4, 20, 4, 20, 20, 4, 20]


def coco(numbers, category, **fields):
    return {
        "images": [{"id": number, "file_name": f"{number}.png"} for number in numbers],
        "annotations": [{"image_id": number, "category_id": 1, **fields} for number in numbers],
        "categories": [{"id": 1, **category}],
    }


def write(root, **files):
    draw(root, {"images/{}.png": photo})
    for name, content in files.items():
        save(root / f"{name}.json", json.dumps(content))


def test_a_class_that_two_files_spell_differently_is_one(tmp_path, capsys):
    train, val = (
        coco(numbers, {"name": name}, segmentation=[SQUARE])
        for numbers, name in ((range(6), "oil_drum"), ((6, 7), "Oil drum"))
    )
    write(tmp_path, train=train, val=val)
    assert "'Oil drum' as 'oil_drum'" in str(check(capsys, tmp_path)["findings"])


@pytest.mark.parametrize(("other", "count"), [("left_sholder", 3), ("right_shoulder", 4)])
def test_a_typing_error_in_a_keypoint_list(tmp_path, capsys, other, count):
    train, val = (
        coco(numbers, {"name": "cat", "keypoints": ["nose", "tail", name]}, keypoints=[4, 4, 2, 9, 9, 2, 20, 9, 2])
        for numbers, name in ((range(6), "left_shoulder"), ((6, 7), other))
    )
    write(tmp_path, train=train, val=val)
    assert len(check(capsys, tmp_path)["keypoints"]) == count


@pytest.mark.parametrize("shift", [0, 3])
def test_a_second_file_warns_only_if_it_differs(tmp_path, capsys, shift):
    first, second = (coco(range(8), {"name": "cat"}, segmentation=[[v + by for v in SQUARE]]) for by in (0, shift))
    write(tmp_path, a=first, b=second)
    result = check(capsys, tmp_path)
    assert (result["objects"], "labelled twice" in str(warnings(result))) == (8, bool(shift))


def test_a_file_that_lists_everything_twice(tmp_path, capsys):
    write(tmp_path, a=coco([*range(8)] * 2, {"name": "cat"}, segmentation=[SQUARE]))
    assert check(capsys, tmp_path)["objects"] == 8


def test_each_folder_that_fits_has_its_option(tmp_path, capsys):
    draw(tmp_path, {"day/{}.png": photo, "night/{}.png": photo})
    save(tmp_path / "a.json", json.dumps(coco(range(8), {"name": "cat"}, segmentation=[SQUARE])))
    assert "--set data.images=day or --set data.images=night" in refusal(capsys, tmp_path)
    assert check(capsys, tmp_path, "--set", "data.images=night")["objects"] == 8
