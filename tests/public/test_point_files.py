"""Landmark tables are read as they are, and anysize asks where the images speak against the usual axes."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image

from scenes import check, draw, mask, photo, refusal, save, warnings

HEIGHT, WIDTH, IMAGES = 60, 100, range(8)


def locate(number):
    return [(20 + number, 10), (80, 18 + number), (50, 12)]


@pytest.fixture
def root(tmp_path):
    for number in IMAGES:
        pixels = np.full((HEIGHT, WIDTH), 30 + number, np.uint8)
        for x, y in locate(number):
            pixels[y - 2 : y + 3, x - 2 : x + 3] = 250
        save(tmp_path / "images" / f"fly{number}.png", pixels)
    return tmp_path


def wide(header, convert=lambda x, y: (x, y)):
    rows = ([f"fly{number}.png", *(v for point in locate(number) for v in convert(*point))] for number in IMAGES)
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)])


def long(header, row):
    points = ((number, name, point) for number in IMAGES for name, point in zip("abc", locate(number), strict=True))
    return "\n".join([header, *(row.format(*point, image=f"fly{number}", name=name) for number, name, point in points)])


NUMBERED = "id,X1,Y1,X2,Y2,X3,Y3"
RECORDS = [{"img_path": f"fly{number}.png", "joints": [[*point, 1] for point in locate(number)]} for number in IMAGES]


@pytest.mark.parametrize(
    ("name", "text", "keypoints"),
    [
        ("a.csv", wide(NUMBERED), "123"),
        ("a.csv", wide(NUMBERED, lambda x, y: (x / WIDTH, y / HEIGHT)), "123"),
        ("a.csv", wide("file,a_y,a_x,a_v,b_y,b_x,b_v,c_y,c_x,c_v", lambda x, y: (y, x, 1)), "abc"),
        ("a.csv", long("image;name;x;y", "{image};{name};{0},0;{1},0"), "abc"),
        ("a.csv", long("", "{name},{0},{1},{image}.png,100,60").strip(), "abc"),
        ("a.csv", "Wing landmarks\n\n" + wide(NUMBERED), "123"),
        ("a.csv", long(" ,Label,X,Y", "1,{image}.png:{name},{0},{1}"), ["point"]),
        ("a.json", json.dumps(RECORDS), "123"),
    ],
    ids=["wide", "normalised", "named", "long", "makesense", "title", "imagej", "records"],
)
def test_tables_of_points(root, capsys, name, text, keypoints):
    save(root / name, text)
    result = check(capsys, root)
    objects = 24 if keypoints == ["point"] else 8
    assert (result["task"], result["objects"], result["keypoints"]) == ("keypoints", objects, list(keypoints))


@pytest.mark.parametrize(("axes", "convert"), [("y-up", lambda x, y: (x, HEIGHT - 1 - y)), ("yx", lambda x, y: (y, x))])
def test_other_axes_are_asked_about(root, capsys, axes, convert):
    save(root / "a.csv", wide(NUMBERED, convert))
    assert f"--set data.point_axes={axes}." in refusal(capsys, root)
    assert check(capsys, root, "--set", f"data.point_axes={axes}")["objects"] == 8


def test_boxes_are_not_points(root, capsys):
    save(root / "a.csv", long("image,x,y,width,height", "{image}.png,{0},{1},9,9"))
    assert "boxes-only" in refusal(capsys, root)


def test_a_table_of_positions_does_not_replace_masks(tmp_path, capsys):
    draw(tmp_path, {"images/{}.png": photo, "masks/{}.png": lambda number: mask(number, 1)})
    save(tmp_path / "tiles.csv", "image,x,y\n" + "".join(f"{number}.png,5,{number}\n" for number in IMAGES))
    result = check(capsys, tmp_path)
    assert (result["task"], warnings(result)) == ("semantic", [])


def test_an_unknown_kind_of_label_file_is_named(root, capsys):
    for number in IMAGES:
        save(root / "outlines" / f"fly{number}_data.xml", "<Document><Shape/></Document>")
    assert "a kind of XML file that anysize does not read" in refusal(capsys, root)


def test_a_table_of_measurements_is_read_as_points_when_asked(root, capsys):
    (root / "a.csv").write_text(long("image,name,x,y,area", "{image},{name},{0},{1},25"))
    assert "--set data.format=points" in refusal(capsys, root)
    assert check(capsys, root, "--set", "data.format=points")["keypoints"] == list("abc")


def test_imagejs_table_on_calibrated_images_is_read_in_pixels_when_asked(root, capsys):
    for path in sorted((root / "images").iterdir()):
        calibration = {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um"}}
        tifffile.imwrite(path.with_suffix(".tif"), np.array(Image.open(path)), **calibration)
        path.unlink()
    (root / "a.csv").write_text(long(" ,Label,X,Y", "1,{image}.tif:{name},{0},{1}"))
    assert "--set data.point_axes=xy" in refusal(capsys, root)
    assert check(capsys, root, "--set", "data.point_axes=xy")["splits"] == {"train": 8}
