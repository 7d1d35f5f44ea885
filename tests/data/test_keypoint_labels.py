"""COCO keypoints and DeepLabCut, with channels, visibility and flip pairs."""

import numpy as np
import pytest

from annotating import labels_of, named_points, opened, records_of, said, square, write_coco, write_image, write_rows
from anysize.data.open import open_for_evaluation
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from anysize.structures.keypoints import OCCLUDED, OUTSIDE, UNLABELLED, VISIBLE

NAMES = ["nose", "left_ear", "right_ear"]
MOUSE = [{"id": 4, "name": "mouse", "keypoints": NAMES, "skeleton": [[1, 2], [1, 3]]}]
SEEN = {"category_id": 4, "keypoints": [10, 20, 2, 30.25, 5.5, 1, 0, 0, 0]}


def test_a_point_is_the_centre_of_its_pixel(tmp_path):
    dataset = opened(write_coco(tmp_path, [SEEN], MOUSE, count=4).parent)
    points = labels_of(dataset)
    assert (dataset.task, dataset.objects, dataset.schema.names) == ("keypoints", 4, NAMES)
    assert np.array_equal(points.positions, [[10.5, 20.5], [30.75, 6], [np.nan, np.nan]], equal_nan=True)
    assert points.visibility.tolist() == [VISIBLE, OCCLUDED, UNLABELLED]
    (category,) = dataset.schema.keypoints.categories
    assert (category.id, category.skeleton, dataset.schema.keypoints.one_object) == (4, ((0, 1), (0, 2)), True)
    assert {key: own.tolist() for key, own in records_of(dataset)["0.png"].class_locations.items()} == {
        0: [[20, 10]],
        1: [[6, 30]],
    }


def test_points_outside_are_absent_and_those_on_the_border_are_not(tmp_path):
    points = labels_of(opened(write_coco(tmp_path, [SEEN | {"keypoints": [0, 0, 2, 59, 39, 2, 63, -4, 2]}], MOUSE)))
    assert points.visibility.tolist() == [VISIBLE, VISIBLE, OUTSIDE]
    assert points.positions[2].tolist() == [63.5, -3.5]


def test_visible_only(tmp_path):
    assert named_points(opened(write_coco(tmp_path, [SEEN], MOUSE), visible_only=True)) == [("nose", 10, 20)]


def test_channels_merge_and_choose(tmp_path):
    path = write_coco(tmp_path, [SEEN | {"keypoints": [1, 1, 2] * 3}] * 2, MOUSE)
    dataset = opened(path, keypoints=" left_ear = right_ear : nose")
    assert dataset.schema.names == ["left_ear=right_ear", "nose"]
    assert sum(dataset.survey.class_pixels.values()).tolist() == [12, 6]
    assert not dataset.schema.keypoints.one_object
    with pytest.raises(InputError, match=r"'tail'.*nose, left_ear, right_ear"):
        opened(path, keypoints="nose:tail")


def test_flip_pairs_are_inferred_or_set_or_said_to_be_missing(tmp_path):
    assert opened(write_coco(tmp_path, [SEEN], MOUSE)).schema.keypoints.flip_pairs == (("left_ear", "right_ear"),)
    path = write_coco(tmp_path, [SEEN], [MOUSE[0] | {"keypoints": ["nose", "left_ear", "other"]}])
    assert "left_ear" in said(opened(path), "not flipped").message
    assert opened(path, flip_pairs="left_ear=other").schema.keypoints.flip_pairs == (("left_ear", "other"),)


def test_several_categories_and_an_object_without_points(tmp_path):
    categories = [*MOUSE, {"id": 9, "name": "box", "keypoints": ["corner"]}, {"id": 2, "name": "wall"}]
    others = [
        {"category_id": 9, "keypoints": [3, 4, 2]},
        {"category_id": 4, "bbox": [40, 20, 10, 10]},
        {"category_id": 2},
    ]
    dataset = opened(write_coco(tmp_path, [SEEN, *others], categories))
    points = labels_of(dataset)
    assert named_points(dataset) == [("nose", 10, 20), ("left_ear", 30.25, 5.5), ("corner", 3, 4)]
    assert points.visibility[points.objects == 2].tolist() == [UNLABELLED] * 3
    assert dataset.objects == 6


def test_data_for_several_tasks_says_which_is_taken(tmp_path):
    write_coco(tmp_path, [SEEN | {"segmentation": [square(5, 5)]}], MOUSE, "person_keypoints.json")
    assert "--task instance" in said(opened(tmp_path), "read for the task keypoints").message
    assert len(labels_of(opened(tmp_path, "instance"))) == 1
    write_coco(tmp_path, [{"segmentation": [square(5, 5)]}] * 2, name="instances.json")
    assert "--task keypoints" in said(opened(tmp_path), "read for the task instance").message
    assert opened(tmp_path, "keypoints").schema.names == NAMES
    with pytest.raises(InputError, match="--task instance"):
        opened(tmp_path / "instances.json", "keypoints")


def test_evaluation_matches_keypoints_by_name(tmp_path):
    trained = opened(write_coco(tmp_path / "a", [SEEN], MOUSE))
    other = [{"id": 1, "name": "rat", "keypoints": ["right_ear", "tail", "Nose"]}]
    settings = DataSettings(path=str(write_coco(tmp_path / "b", [{"keypoints": [1, 2, 2, 3, 4, 2, 5, 6, 2]}], other)))
    dataset = open_for_evaluation(settings, trained.schema, trained.survey.input, None, task="keypoints")
    assert named_points(dataset) == [("right_ear", 1, 2), ("nose", 5, 6)]
    assert labels_of(dataset).visibility[-1] == UNLABELLED
    assert "tail" in said(dataset, "does not know").message


def write_video(folder, video, rows, index_columns=1, owners=None, **options):
    header = [["scorer", *["me"] * 4], ["bodyparts", "snout", "snout", "tail", "tail"], ["coords", *"xyxy"]]
    if owners:
        header = [[row[0], *row[1:] * len(owners)] for row in header]
        header.insert(1, ["individuals", *(owner for owner in owners for _ in range(4))])
    table = [[row[0], *[""] * (index_columns - 1), *row[1:]] for row in header]
    for number, row in enumerate(rows):
        parts = ["labeled-data", video, f"img{number}.png"]
        write_image(folder.joinpath(*parts))
        table.append([*(parts if index_columns == 3 else ["\\".join(parts)]), *row])
    return write_rows(folder / "labeled-data" / video / "CollectedData_me.csv", table, **options)


@pytest.mark.parametrize("index_columns", [1, 3])
def test_deeplabcut_videos_with_the_same_frame_names(tmp_path, index_columns):
    write_video(tmp_path, "test_day1", [[1.5, 2, 3, 4], [5, 6, "", ""], ["", "", "", ""]], index_columns)
    write_video(tmp_path, "day2", [[7, 8, "NaN", "NaN"], [1, 1, 1, 1]], index_columns)
    (tmp_path / "labeled-data/day2/img1.png").unlink()
    (tmp_path / "config.yaml").write_text("bodyparts: [snout, tail]\nskeleton:\n- [tail, snout]\n- [tail, gone]\n")
    for given in (tmp_path, tmp_path / "config.yaml"):
        dataset = opened(given)
        assert {name.removeprefix("labeled-data/"): named_points(dataset, name) for name in records_of(dataset)} == {
            "test_day1/img0.png": [("snout", 1.5, 2), ("tail", 3, 4)],
            "test_day1/img1.png": [("snout", 5, 6)],
            "day2/img0.png": [("snout", 7, 8)],
        }
        assert dataset.found == {"train": 4}
        assert dataset.schema.keypoints.categories[0].skeleton == ((1, 0),)


def test_deeplabcut_with_several_animals(tmp_path):
    rows = [[1, 2, 3, 4, 5, 6, "", ""], ["", "", "", "", 9, 9, 8, 8]]
    dataset = opened(write_video(tmp_path, "v", rows, 3, ["m1", "m2"]))
    assert labels_of(dataset, "img0.png").objects.tolist() == [0, 0, 1]
    assert named_points(dataset, "img1.png") == [("snout", 9, 9), ("tail", 8, 8)]
    assert (dataset.objects, dataset.schema.keypoints.one_object) == (3, False)


def test_deeplabcut_as_a_european_spreadsheet_saves_it(tmp_path):
    path = write_video(tmp_path, "v", [["1,5", "2,25", 3, 4]] * 2, delimiter=";")
    path.write_text(f"{path.read_text()};;;;\n", encoding="utf-16")
    assert named_points(opened(tmp_path)) == [("snout", 1.5, 2.25), ("tail", 3, 4)]


def test_a_cell_that_is_no_number_is_named(tmp_path):
    with pytest.raises(InputError, match=r"'1\.234\.567' in the row of .*img0"):
        opened(write_video(tmp_path, "v", [["1.234.567", 2, 3, 4]] * 2))


def test_deeplabcut_split_into_two_files(tmp_path):
    path = write_video(tmp_path, "v", [[number, 2, 3, 4] for number in range(5)])
    lines = path.read_text().splitlines()
    path.unlink()
    (tmp_path / "train.csv").write_text("\n".join(lines[:3] + lines[4:]))
    (tmp_path / "val.csv").write_text("\n".join(lines[:4]))
    assert [record.name for record in opened(tmp_path).splits["val"]] == ["labeled-data/v/img0.png"]


def test_a_deeplabcut_table_without_its_csv_is_named(tmp_path):
    write_image(tmp_path / "labeled-data/video/img0.png")
    (tmp_path / "labeled-data/video/CollectedData_me.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(InputError, match=r"CollectedData_me\.h5.*to_csv"):
        opened(tmp_path)
