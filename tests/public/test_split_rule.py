"""Every label format gets its splits by the same rule."""

import json

import pytest

from scenes import check, coco, draw, labelme, mask, photo, save, yolo

TRAIN, VAL = range(6), range(6, 9)
BOTH = {"train": 6, "val": 3}


def write(root, form, folders=("a", "b")):
    """Scenes 0 to 5 below the first folder and 6 to 8 below the second, labelled in `form`."""
    for folder, numbers in zip(folders, (TRAIN, VAL), strict=True):
        labels = {
            "masks": {f"masks/{folder}/s{{}}.png": mask},
            "yolo": {f"labels/{folder}/s{{}}.txt": yolo},
            "labelme": {f"images/{folder}/s{{}}.json": labelme("s{}.png")},
        }
        draw(root, {f"images/{folder}/s{{}}.png": photo} | labels.get(form, {}), numbers)
    if form == "coco":
        save(root / "annotations.json", coco({number: f"s{number}.png" for number in range(9)}))
    return root


@pytest.mark.parametrize("name", ["train.json", "pump_validation.json", "train/annotations.json"])
def test_one_coco_file_beside_folders_of_splits(tmp_path, capsys, name):
    draw(tmp_path, {"train_images/s{}.png": photo}, TRAIN)
    draw(tmp_path, {"val_images/s{}.png": photo}, VAL)
    save(tmp_path / name, coco({number: f"s{number}.png" for number in range(9)}))
    assert check(capsys, tmp_path)["splits"] == BOTH


def test_a_coco_file_finds_the_splits_beside_its_folder(tmp_path, capsys):
    draw(tmp_path, {"train_images/s{}.png": photo}, TRAIN)
    draw(tmp_path, {"val_images/s{}.png": photo}, VAL)
    save(tmp_path / "annotations" / "all.json", coco({number: f"s{number}.png" for number in range(9)}))
    assert check(capsys, tmp_path / "annotations" / "all.json")["splits"] == BOTH


@pytest.mark.parametrize("form", ["masks", "coco", "yolo", "labelme"])
def test_the_name_of_a_project_is_no_split(tmp_path, capsys, form):
    write(tmp_path / "one" / "sensor_validation_2024", form)
    assert check(capsys, tmp_path / "one")["splits"] == {"train": 9}
    write(tmp_path / "two" / "test", form, ("all", "val"))
    assert check(capsys, tmp_path / "two")["splits"] == BOTH


def test_the_name_of_an_export_is_no_split(tmp_path, capsys):
    write(tmp_path, "coco")
    (tmp_path / "annotations.json").rename(tmp_path / "project-pump-validation.json")
    assert check(capsys, tmp_path)["splits"] == {"train": 9}
    (tmp_path / "project-pump-validation.json").rename(tmp_path / "instances_val2017.json")
    assert check(capsys, tmp_path)["splits"] == {"val": 9}


def test_a_split_follows_the_name_of_a_project(tmp_path, capsys):
    write(tmp_path, "masks", ("pump_validation_train", "pump_validation_test"))
    assert check(capsys, tmp_path)["splits"] == {"train": 6, "test": 3}


NAMES = {"train": [f"s{number}" for number in TRAIN], "val": [f"s{number}" for number in VAL]}
DECLARATIONS = {
    "folders": {"data.yaml": "path: /elsewhere\ntrain: images/a\nval: images/b\n"},
    "names": {"split.yml": f"splits:\n  training: {NAMES['train']}\n  validation: {NAMES['val']}\n"},
    "json": {"splits_final.json": json.dumps([NAMES])},
    "table": {
        "meta.csv": "# Exported on 3 May\nid,split\n"
        + "".join(f"{n},{split}\n" for split in NAMES for n in NAMES[split])
    },
    "lists": {
        "data.yaml": "train: one.txt\nval: two.txt\n",
        "one.txt": "\n".join(NAMES["train"]),
        "two.txt": "s6\ns7\ns8",
    },
}


@pytest.mark.parametrize(
    ("form", "kind"),
    [*(("masks", kind) for kind in DECLARATIONS), ("coco", "folders"), ("labelme", "names"), ("yolo", "table")],
)
def test_a_file_declares_the_splits(tmp_path, capsys, form, kind):
    write(tmp_path, form)
    for name, text in DECLARATIONS[kind].items():
        save(tmp_path / name, text)
    assert check(capsys, tmp_path)["splits"] == BOTH


@pytest.mark.parametrize("form", ["masks", "coco", "yolo", "labelme"])
def test_lists_divide_the_training_folder(tmp_path, capsys, form):
    write(tmp_path, form, ("train", "test"))
    save(tmp_path / "train.txt", "s0.png\ns1.png\ns2.png\ns3.png\n")
    save(tmp_path / "val.txt", "s4.png\ns5.png\n")
    assert check(capsys, tmp_path)["splits"] == {"train": 4, "val": 2, "test": 3}


def test_many_files_of_one_name_find_their_images(tmp_path, capsys):
    files = {"images/case{}/image.png": photo, "labels/case{}/image.json": labelme("image.png")}
    result = check(capsys, draw(tmp_path, files, range(50)))
    assert (result["splits"], result["objects"]) == ({"train": 50}, 50)
