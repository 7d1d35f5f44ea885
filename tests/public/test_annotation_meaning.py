"""Labels are read as their authors meant them, and a file that cannot be used is refused with its true cause."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

import anysize
from labelling import (
    STORED,
    check,
    class_names,
    list_remedies,
    outline,
    square,
    write_coco,
    write_labelme,
    write_picture,
    write_squares,
)
from splitting import command, tiny

PLACES = [square(2, 2), square(24, 28), square(44, 4)]


def write_named(folder, *images):
    """LabelMe files whose squares have these labels."""
    for number, labels in enumerate(images):
        image = write_picture(folder / f"{'abcdefgh'[number]}.png", PLACES[: len(labels)])
        write_labelme(image, list(zip(labels, PLACES, strict=False)))
    return folder


@pytest.mark.parametrize(
    ("images", "classes"),
    [
        ([["cat-0", "cat-1", "cat-2"]] * 4, ["cat"]),
        ([["cell1"], ["cell1", "cell2"], ["cell1", "cell2", "cell3"], ["cell1", "dog1"]], ["cell", "dog"]),
        ([["cow"], ["cow", "cow2"], ["cow", "cow2", "cow3"]], ["cow"]),
        ([[f"fish_{3 * n + k}" for k in range(3)] for n in range(4)], ["fish"]),
    ],
)
def test_labels_that_are_numbered_by_object_are_one_class(tmp_path, images, classes):
    result = check(write_named(tmp_path, *images))
    assert (class_names(result), result["objects"]) == (classes, sum(map(len, images)))


@pytest.mark.parametrize(
    "images",
    [
        [["L1", "L2", "L3"]] * 4,
        [["class_0", "class_1"]] * 4,
        [["grade 1", "grade 2"], ["grade 1"], ["grade 1", "grade 2", "grade 3"]],
        [["tooth_11", "tooth_12"]] * 4,
        [["weed0", "weed0", "weed1"]] * 4,
        [["weed1"], ["weed2"], ["weed1"], ["weed2"]],
    ],
)
def test_numbered_classes_stay_apart_unless_the_user_merges_them(tmp_path, images):
    data = write_named(tmp_path, *images)
    assert class_names(check(data)) == sorted({name for labels in images for name in labels})
    assert len(class_names(check(data, "data.numbered=objects"))) == 1


def test_numbers_that_could_be_either_are_asked_about(tmp_path):
    data = write_named(tmp_path, *[["valve1", "valve2"]] * 4)
    readings = [class_names(check(data, choice)) for choice in list_remedies(check, data)]
    assert readings == [["valve"], ["valve1", "valve2"]]


def test_evaluate_drops_the_numbers_of_a_class_of_the_model(tmp_path):
    scores = anysize.evaluate(STORED / "instance", write_named(tmp_path, ["part_1", "part_2", "part_3"]))
    assert (scores["objects"], scores["recall"]) == (3, 100)


def test_equal_names_merge_in_training_in_saved_settings_and_in_evaluation(tmp_path, capsys):
    data, names = write_named(tmp_path / "data", *[["ant", "bee", "wasp"]] * 4), "data.names=[ant,fly,fly]"
    anysize.check(data, pretrained=False, set=[names], save=tmp_path / "saved.yaml")
    for result in (check(data, names), check(tmp_path / "saved.yaml")):
        assert (class_names(result), result["objects"]) == (["ant", "fly"], 12)
    options = [*tiny(), "--set", names]
    assert command(capsys, "train", data, "--out", tmp_path / "run", "--steps", 1, *options)[0] == 0
    other = write_named(tmp_path / "other", ["wasp", "bee"])
    assert anysize.evaluate(tmp_path / "run", other, split="all")["per_class"]["fly"]["pixels"] == 2 * 16**2


def test_a_region_without_a_class_is_not_a_class(tmp_path):
    few = check(write_named(tmp_path / "few", *[["ant", "bee", ""]] * 3))
    assert (class_names(few), few["objects"]) == (["ant", "bee"], 6)
    most = write_named(tmp_path / "most", *[["ant", "", ""]] * 3)
    assert [class_names(check(most, choice)) for choice in list_remedies(check, most)] == [["ant", "object"], ["ant"]]


def count_pixels(capsys, data, *settings):
    run = data / f"run{len(settings)}"
    options = [part for setting in settings for part in ("--set", setting)]
    assert command(capsys, "train", data, "--out", run, "--steps", 1, *tiny(), *options)[0] == 0
    per_class = anysize.evaluate(run, data, split="all")["per_class"]
    return {name: entry["pixels"] for name, entry in per_class.items()}


def test_lines_are_strokes_and_closed_ones_are_polygons(tmp_path, capsys):
    shapes = [
        ("crack", [[0, 8], [64, 8]], "line"),
        ("seam", [[0, 42], [30, 42], [64, 42]], "linestrip"),
        ("spot", [*square(10, 16), [10, 16]], "linestrip"),
    ]
    for name in "abc":
        write_labelme(write_picture(tmp_path / f"{name}.png"), shapes)
    pixels = count_pixels(capsys, tmp_path, "data.line_width=4")
    assert [pixels[name] for name in ("crack", "seam", "spot")] == [3 * 64 * 4, 3 * 64 * 4, 3 * 16**2]


def write_table(path, rows, parts=("nose", "tongue")):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = [
        ["scorer", *["ann"] * 2 * len(parts)],
        ["bodyparts", *np.repeat(parts, 2)],
        ["coords", *"xy" * len(parts)],
    ]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([*header, *([name, *cells] for name, cells in rows.items())])


def draw_frames(folder, count, seed):
    """A bright nose and a dark tongue. Every other frame has no tongue, but a paler mark in its place."""
    rng, (rows, columns), table = np.random.default_rng(seed), np.mgrid[:32, :32], {}
    folder.mkdir(parents=True)
    for number in range(count):
        nose, tongue = rng.uniform(6, 11, 2), rng.uniform(19, 26, 2)
        spots = [np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 10) for x, y in (nose, tongue)]
        pixels = 128 + 110 * spots[0] - (55 if number % 2 else 110) * spots[1] + rng.normal(0, 3, (32, 32))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"img{number}.png")
        table[f"labeled-data/{folder.name}/img{number}.png"] = [*nose, *(["", ""] if number % 2 else tongue)]
    return table


def test_a_point_that_deeplabcut_leaves_empty_is_not_reported(tmp_path, capsys):
    video = tmp_path / "data" / "labeled-data" / "mouse"
    write_table(video / "CollectedData_ann.csv", draw_frames(video, 30, seed=0))
    options = tiny("keypoints")
    assert command(capsys, "train", tmp_path / "data", "--out", tmp_path / "run", "--steps", 120, *options)[0] == 0
    draw_frames(tmp_path / "new", 20, seed=1)
    anysize.predict(tmp_path / "run", tmp_path / "new", tmp_path / "out")
    rows = csv.DictReader((tmp_path / "out" / "keypoints.csv").read_text().splitlines())
    assert {row["image"] for row in rows if row["name"] == "tongue"} == {f"img{n}.png" for n in range(0, 20, 2)}


def test_the_tables_of_deeplabcut_s_videos_beat_its_merged_and_predicted_ones(tmp_path):
    video = tmp_path / "labeled-data" / "mouse"
    table = draw_frames(video, 6, seed=0)
    write_table(video / "CollectedData_ann.csv", dict(list(table.items())[:4]), ("head", "tail"))
    before = anysize.evaluate(STORED / "keypoints", tmp_path).as_json()
    stale = {name: [1, 1, 30, 2] for name in table}
    for path in ("training-datasets/iteration-0/Set/CollectedData_ann.csv", "labeled-data/mouse/machinelabels.csv"):
        write_table(tmp_path / path, stale, ("head", "tail"))
    assert anysize.evaluate(STORED / "keypoints", tmp_path).as_json() == before
    assert before["points"] == 6


def test_edited_labelme_files_beat_their_old_coco_conversion_and_keep_its_splits(tmp_path):
    data = write_named(tmp_path, *[["part"]] * 5)
    for split, names in (("train", "abc"), ("val", "de")):
        write_coco(data / f"{split}.json", {f"{name}.png": [outline(PLACES[0])] for name in names})
    assert not any("differ" in finding["message"] for finding in check(data)["findings"])
    write_labelme(data / "a.png", [("part", corners) for corners in PLACES])
    (data / "b.json").unlink()
    result = check(data)
    assert (result["objects"], result["splits"]) == (7, {"train": 3, "val": 2})
    assert check(data, "data.format=coco")["objects"] == 5


@pytest.mark.parametrize("stated", [[17, 3], [4, 2], [6, 2]])
def test_a_wrong_kpt_shape_is_named_with_the_right_one(tmp_path, stated):
    (tmp_path / "labels").mkdir()
    for name in "abc":
        write_picture(tmp_path / "images" / f"{name}.png")
        (tmp_path / "labels" / f"{name}.txt").write_text("0 .5 .5 .4 .4 .4 .4 2 .6 .4 2 .6 .6 1 .4 .6 2\n")
    (tmp_path / "data.yaml").write_text(json.dumps({"names": ["valve"], "kpt_shape": stated}))
    with pytest.raises(anysize.InputError, match=r"data\.yaml: kpt_shape .* 4 keypoints .* kpt_shape: \[4, 3\]"):
        check(tmp_path)


def test_a_table_without_rows_is_named(tmp_path):
    write_picture(tmp_path / "a.png")
    write_table(tmp_path / "CollectedData_ann.csv", {})
    with pytest.raises(anysize.InputError, match=r"CollectedData_ann\.csv: the table has a header, but no rows"):
        check(tmp_path)


@pytest.mark.parametrize(
    ("form", "setting"),
    [
        ("coco", "data.reduce_zero_label=true"),
        ("coco", "data.class_key=kind"),
        ("coco", "data.ignore=255"),
        ("coco", "data.ignore=sky"),
        ("yolo", "data.line_width=3"),
        ("labelme", "data.visible_only=true"),
        ("masks", "data.flip_pairs=a=b"),
    ],
)
def test_a_setting_that_would_not_be_used_is_refused(tmp_path, form, setting):
    data = write_squares(tmp_path, form, dict.fromkeys("abc", PLACES))
    with pytest.raises(anysize.InputError, match=setting.partition("=")[0]):
        check(data, setting)


def test_an_unused_setting_is_refused_in_evaluate_but_only_reported_from_a_plan(tmp_path):
    data = write_squares(tmp_path / "data", "coco", dict.fromkeys("abc", PLACES))
    with pytest.raises(anysize.InputError, match=r"data\.snap is not used"):
        anysize.evaluate(STORED / "instance", data, set=["data.snap=false"])
    (tmp_path / "plan.yaml").write_text(json.dumps({"data": {"path": str(data), "snap": False}}))
    assert any("data.snap is not used" in finding["message"] for finding in check(tmp_path / "plan.yaml")["findings"])
