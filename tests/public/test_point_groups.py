"""Points are joined into the objects that they belong to, and common layouts of points and outlines are read."""

import numpy as np
import pytest

from scenes import SIDE, check, coco, corners, draw, options_in, photo, refusal, save, warnings

IMAGES = range(8)


@pytest.fixture
def root(tmp_path):
    return draw(tmp_path, {"images/im{}.png": photo})


def read(capsys, root, *options):
    result = check(capsys, root, *options)
    return result["objects"], result["keypoints"]


def save_labelme(root, make, numbers=IMAGES):
    for number in numbers:
        keys = ("label", "shape_type", "points", "group_id")
        shapes = [dict(zip(keys, shape, strict=False)) for shape in make(number)]
        save(root / f"images/im{number}.json", {"shapes": shapes, "imagePath": f"im{number}.png"})


def save_cvat(root, make):
    lists = (";".join(f"{x},{y}" for x, y in make(number)) for number in IMAGES)
    images = (f'<image name="im{n}.png"><points label="lid" points="{text}"/></image>' for n, text in enumerate(lists))
    save(root / "annotations.xml", f"<annotations><version>1.1</version>{''.join(images)}</annotations>")


def save_table(root, header, make, name="a.csv"):
    save(root / name, "\n".join([header, *(f"im{n}.png," + ",".join(map(str, make(n))) for n in IMAGES)]))


NOSES = [("nose", "point", [[5, 5]]), ("nose", "point", [[30, 30]])]
TAILS = [("tail", "point", [[15, 15]]), ("tail", "point", [[40, 40]])]
BOXES = [("fish", "rectangle", [[2, 2], [20, 20]]), ("fish", "rectangle", [[25, 25], [45, 45]])]


@pytest.mark.parametrize(
    ("shapes", "objects"),
    [
        (BOXES + NOSES + TAILS, 16),
        ([NOSES[0], TAILS[0], NOSES[1], TAILS[1]], 16),
        (NOSES + TAILS, 32),
        ([BOXES[0], (*NOSES[0], 2), (*TAILS[0], 1)], 8),
    ],
    ids=["boxes", "in turn", "unrelated", "flags as groups"],
)
def test_single_points_are_grouped(root, capsys, shapes, objects):
    save_labelme(root, lambda _: shapes)
    assert read(capsys, root) == (objects, ["nose", "tail"])


def test_one_repeated_name_does_not_ungroup_the_set(tmp_path, capsys):
    draw(tmp_path, {"images/im{}.png": photo}, range(24))
    save_labelme(tmp_path, lambda number: [TAILS[0], *NOSES[: 1 if number else 2]], range(24))
    result = check(capsys, tmp_path)
    assert result["objects"] == 24 and any("twice" in message for message in warnings(result))


def test_a_fixed_number_of_points_is_ordered(root, capsys):
    save_cvat(root, corners)
    result = check(capsys, root)
    assert (result["objects"], result["keypoints"]) == (8, list("1234"))
    (note,) = (found["message"] for found in result["findings"] if "at a time" in found["message"])
    assert check(capsys, root, *options_in(note)[0])["objects"] == 8


def test_a_varying_number_of_points_is_counted(root, capsys):
    save_cvat(root, lambda number: corners(number)[: 1 + number % 4])
    assert read(capsys, root) == (20, ["lid"])


def test_unnamed_points_in_one_arrangement_are_landmarks(root, capsys):
    save_labelme(root, lambda number: [("p", "point", [point]) for point in corners(number)])
    assert read(capsys, root) == (8, list("1234"))
    scattered = np.random.default_rng(0).integers(1, SIDE, (8, 5, 1, 2)).tolist()
    save_labelme(root, lambda number: [("p", "point", point) for point in scattered[number]])
    assert read(capsys, root) == (40, ["p"])


@pytest.mark.parametrize(
    "convert",
    [
        lambda points: {str(number + 1): points[number] for number in (2, 0, 3, 1)},
        lambda points: [value for point in points for value in point],
        lambda points: [value for point in points for value in (*point, 2)],
        lambda points: [{"x": x, "y": y} for x, y in points],
    ],
    ids=["by name", "flat", "flat with flags", "mappings"],
)
def test_records_of_points(root, capsys, convert):
    sets = ["train"] * 6 + ["val"] * 2
    save(root / "a.json", [{"path": f"im{n}.png", "set": sets[n], "keypoints": convert(corners(n))} for n in IMAGES])
    result = check(capsys, root)
    assert (result["objects"], result["keypoints"], result["splits"]) == (8, list("1234"), {"train": 6, "val": 2})


@pytest.mark.parametrize(("column", "text"), [("tail_x", "'tail_x' is not read"), ("nose_score", "predictions")])
def test_doubtful_columns_are_reported(root, capsys, column, text):
    save_table(root, f"image,nose_x,nose_y,{column}", lambda number: [*corners(number)[0], 1])
    assert any(text in message for message in warnings(check(capsys, root)))


def test_measurements_and_corners_are_not_points(root, capsys):
    save_table(root, "image,centroid_x,centroid_y,area", lambda number: [*corners(number)[0], 144])
    assert read(capsys, root, *options_in(refusal(capsys, root))[0]) == (8, ["centroid"])
    save_table(root, "image,tl_x,tl_y,br_x,br_y", lambda number: [*corners(number)[0], *corners(number)[2]])
    assert "boxes-only" in refusal(capsys, root)


def test_points_from_smaller_images_are_asked_about(root, capsys):
    save_table(root, "image,x1,y1,x2,y2,x3,y3,x4,y4", lambda number: np.ravel(corners(number)) / 3)
    assert "one corner" in refusal(capsys, root)


def test_yolo_poses_beside_boxes_are_not_polygons(root, capsys):
    draw(root, {"labels/im{}.txt": lambda _: "0 .5 .5 .4 .4 .4 .4 2 .6 .6 2\n0 .1 .1 .1 .1\n"})
    assert read(capsys, root) == (8, ["0", "1"])


@pytest.mark.parametrize("group", [None, 1])
def test_a_rectangle_around_a_polygon_is_no_object(root, capsys, group):
    triangle = ("a", "polygon", [[4, 4], [40, 4], [4, 40]], group)
    save_labelme(root, lambda _: [triangle])
    expected = check(capsys, root, "--task", "semantic")["classes"]
    save_labelme(root, lambda _: [("a", "rectangle", [[3, 3], [41, 41]], group), triangle])
    assert check(capsys, root)["objects"] == 8
    assert check(capsys, root, "--task", "semantic")["classes"] == expected


def test_isat_groups_are_objects(root, capsys):
    def make(number):
        parts = [{"category": "a", "group": 1 + at // 2, "segmentation": corners(number + at)} for at in range(3)]
        return {"info": {"description": "ISAT", "width": SIDE, "height": SIDE}, "objects": parts}

    assert check(capsys, draw(root, {"images/im{}.json": make}))["objects"] == 16


def test_via_points_are_named_and_grouped_by_attributes(root, capsys):
    def make(number):
        shapes = ({"name": "point", "cx": x, "cy": y} for x, y in corners(number))
        attributes = ({"keypoint": name, "object_id": group} for name, group in ("a0", "a1", "b0", "b1"))
        pairs = zip(shapes, attributes, strict=True)
        regions = [{"shape_attributes": shape, "region_attributes": values} for shape, values in pairs]
        return {"filename": f"im{number}.png", "regions": regions}

    save(root / "via.json", {number: make(number) for number in IMAGES})
    assert read(capsys, root) == (16, ["a", "b"])


def test_a_file_of_keypoints_for_each_image(root, capsys):
    draw(root, {"annotations/im{}.json": lambda number: {"keypoints": [corners(number)[:2], corners(number)[2:]]}})
    assert read(capsys, root) == (16, ["1", "2"])


def test_animal_pose(root, capsys):
    entries = [{"image_id": n, "bbox": [1, 1, 47, 47], "keypoints": [[*corners(n)[0], 1]]} for n in IMAGES]
    categories = [{"id": 1, "name": "dog", "keypoints": ["nose"]}]
    images = {number: f"im{number}.png" for number in IMAGES}
    save(root / "keypoints.json", {"images": images, "annotations": entries, "categories": categories})
    assert read(capsys, root) == (8, ["nose"])


def test_only_the_first_fold_is_used(root, capsys):
    for fold, held_out in ((1, {0, 1}), (2, {2, 3})):
        for split, numbers in (("train", set(IMAGES) - held_out), ("val", held_out)):
            save(root / f"annotations/{split}-split{fold}.json", coco({n: f"im{n}.png" for n in numbers}))
    result = check(capsys, root)
    assert (result["splits"], warnings(result)) == ({"train": 6, "val": 2}, [])


@pytest.mark.parametrize(("points", "names"), [(".4 .4", ["0"]), (".4 .4 .6 .6", ["0", "1"])])
def test_short_yolo_poses_are_not_polygons(root, capsys, points, names):
    draw(root, {"labels/im{}.txt": lambda _: f"0 .5 .5 .3 .3 {points}\n"})
    assert read(capsys, root) == (8, names)
