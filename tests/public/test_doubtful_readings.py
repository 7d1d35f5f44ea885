"""Data with a likely misreading is read rightly, or stops with options that work when they are pasted."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from labelling import class_names, fill, outline, square, write_coco, write_picture, write_squares
from scenes import save
from splitting import command

OPTIONS = re.compile(r"""(?: --(?:set|task) (?:"[^"]*"|\S*[^\s.,;]))+""")


@pytest.fixture
def check(tmp_path, capsys):
    def run(options=""):
        _, output, _ = command(capsys, "check", tmp_path, "--no-pretrained", "--json", *shlex.split(options))
        return json.loads(output)

    return run


def list_messages(result):
    return [finding["message"] for finding in result["findings"]]


def paste_each(check, cause):
    """Return what is read with each choice that the refusal offers."""
    refusal = check()
    assert "classes" not in refusal and cause in list_messages(refusal)[0]
    return [check(options) for options in OPTIONS.findall(list_messages(refusal)[0])]


def write_stripes(root, values, blend=False):
    """Each value has several stripes in every mask, so none looks like the id of an object."""
    rng = np.random.default_rng(0)
    for number in range(6):
        indices = np.tile(np.tile(rng.permutation(len(values)), 3).repeat(10), (40, 1))
        save(root / f"images/{number}.png", np.uint8(rng.normal(60 + 30 * indices, 9).clip(0, 255)))
        mask = np.array(values, float)[indices]
        if blend:
            mask += rng.random((*indices.shape, 1)) * (np.roll(mask, 1, axis=1) - mask)
        save(root / f"masks/{number}.png", np.uint8(mask))


@pytest.mark.parametrize("values", [[0, 254, 255], [(0, 0, 0), (1, 1, 255), (1, 2, 255)]])
def test_a_binary_mask_may_spell_its_object_in_two_ways(tmp_path, check, values):
    write_stripes(tmp_path, values)
    result = check()
    assert class_names(result) == ["background", "object"]
    (option,) = OPTIONS.findall(next(text for text in list_messages(result) if "two classes" in text))
    assert len(check(option)["classes"]) == 3


@pytest.mark.parametrize(
    ("values", "merged"),
    [
        ([0, 200, 201], 2),
        ([0, 100, 254, 255], 3),
        ([(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 2, 0)], 2),
        ([(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 2, 0), (2, 0, 0), (2, 1, 0)], 3),
    ],
)
def test_values_that_look_alike_are_asked_about(tmp_path, check, values, merged):
    write_stripes(tmp_path, values)
    as_one, apart, objects = paste_each(check, "can hardly be told apart")
    assert (len(as_one["classes"]), len(apart["classes"]), objects["task"]) == (merged, len(values), "instance")


@pytest.mark.parametrize(
    ("values", "blend"),
    [
        ([0, 1, 2], False),
        ([0, 100, 101, 102], False),
        ([(0, 0, 0), (1, 0, 0), (2, 0, 0)], False),
        ([(0, 0, 0), (0, 0, 70), (0, 0, 142)], False),
        ([(0, 0, 0), (64, 0, 0), (192, 0, 0), (0, 128, 0)], True),
    ],
)
def test_class_numbers_and_palettes_are_not_asked_about(tmp_path, check, values, blend):
    write_stripes(tmp_path, values, blend)
    assert len(check()["classes"]) == len(values)


def test_one_band_of_a_colour_may_number_objects(tmp_path, check):
    for number, ids in enumerate([(0,), (0, 1), (0, 2), (1, 3), (0, 1, 2), (0, 3)]):
        squares = [square(2 + 20 * ((place + number) % 3), 4 * number + 2) for place in range(len(ids))]
        write_picture(tmp_path / f"images/{number}.png", squares)
        mask = sum(fill([corners])[:, :, None] * (1, id, 0) for corners, id in zip(squares, ids, strict=True))
        save(tmp_path / f"masks/{number}.png", np.uint8(mask))
    result = check()
    assert (result["task"], result["objects"], len(result["classes"])) == ("instance", 12, 1)


def test_shades_of_a_colour_are_asked_about(tmp_path, check):
    write_stripes(tmp_path, [(0, 0, 0), (0, 0, 78), (0, 0, 152), (255, 29, 29)], blend=True)
    for number in range(6):
        save(tmp_path / f"labels/{number}.txt", "0 0.5 0.5 0.2 0.2\n")
    assert [len(result["classes"]) for result in paste_each(check, "shades of one colour")] == [3, 4]


def test_lit_surfaces_are_asked_about(tmp_path, check):
    rows, columns = np.mgrid[:96, :128]
    for number in range(6):
        depth = np.clip(1 - ((rows - 40 - number) ** 2 + (columns - 40 - 8 * number) ** 2) / 30**2, 0, None)
        light = np.where(depth > 0, 0.3 + 0.7 * depth, 0)
        save(tmp_path / f"images/{number}.png", np.uint8(np.random.default_rng(number).normal(60 + 99 * light, 9)))
        save(tmp_path / f"masks/{number}.png", np.uint8(light[:, :, None] * (250, 90, 40)))
    assert class_names(paste_each(check, "shaded rendering")[0]) == ["background", "object"]


def test_a_mask_whose_image_is_missing_takes_no_namesake(tmp_path, check):
    write_squares(tmp_path, "masks", {str(number): [square(4 * number, 9)] for number in range(8)})
    for number in range(8):
        write_picture(tmp_path / f"images_IR/{number}.png")
    (tmp_path / "images/3.png").unlink()
    result = check()
    assert result["splits"] == {"train": 7}
    assert ["masks/3.png"] in [finding["files"] for finding in result["findings"] if "no image" in finding["message"]]


def write_via(path, classes):
    regions = [
        {
            "shape_attributes": {"name": "rect", "x": 4 + 20 * place, "y": 9, "width": 16, "height": 16},
            "region_attributes": {"name": name},
        }
        for place, name in enumerate(classes)
    ]
    names = [write_picture(path.parent / f"{path.parent.name}{number}.png").name for number in range(3)]
    save(path, {name: {"filename": name, "regions": regions} for name in names})


def test_two_sets_of_labels_on_the_same_images_are_asked_about(tmp_path, check):
    for split in ("train", "val"):
        write_via(tmp_path / split / "via_region_data.json", ["damage"])
        write_via(tmp_path / split / f"{split}_multiclass.json", ["door", "hood"])
    results = paste_each(check, "label the same images with different classes")
    assert [sorted(class_names(each)) for each in results] == [["door", "hood"], ["damage"], ["damage", "door", "hood"]]
    assert all(result["splits"] == {"train": 3, "val": 3} for result in results)


def test_splits_that_share_no_class_are_asked_about(tmp_path, check):
    write_via(tmp_path / "train/labels.json", ["dent", "scratch"])
    write_via(tmp_path / "val/labels.json", ["damage"])
    (merged,) = paste_each(check, "no score could be measured")
    assert (class_names(merged), merged["objects"]) == (["object"], 9)


def test_a_test_split_of_placeholders_is_left_out(tmp_path, check):
    for split in ("train", "val", "test"):
        for number in range(3):
            name = f"{split}/ulm/ulm_{len(split) + ord(split[0]):06}_{number:06}"
            write_picture(tmp_path / f"leftImg8bit/{name}_leftImg8bit.png", [square(9 * number, 9)])
            mask = np.where(fill([square(9 * number, 9)]), *((1, 0) if split == "test" else (26, 7)))
            save(tmp_path / f"gtFine/{name}_gtFine_labelIds.png", np.uint8(mask))
    assert check()["splits"] == {"train": 3, "val": 3}


def test_findings_name_damaged_label_files_relative_to_the_data(tmp_path, check):
    write_squares(tmp_path, "labelme", {number: [square(4 * number, 9)] for number in range(8)})
    damaged = tmp_path / "images/3.json"
    damaged.write_text(damaged.read_text()[:-9])
    findings = json.dumps(check()["findings"])
    assert "images/3.json" in findings and tmp_path.name not in findings


def write_points(root, points, draw):
    """`points` gives the (x, y) rows of each image, which is 60 by 100 pixels."""
    rows = [f"{number}.png,{','.join(map(str, np.ravel(row)))}" for number, row in enumerate(points)]
    save(root / "points.csv", "\n".join(["image,a_x,a_y,b_x,b_y", *rows]))
    for number in range(len(points)):
        save(root / f"{number}.png", np.uint8(draw(number)))


def test_points_that_count_from_one_are_asked_about(tmp_path, check):
    points = [[(100, 9 + number), (1 + number, 60)] for number in range(8)]
    write_points(tmp_path, points, lambda number: np.full((60, 100), number))
    assert "--set data.point_axes=xy-from-1" in list_messages(check())[0]
    from_one, _ = paste_each(check, "no coordinate is 0")
    assert from_one["objects"] == 8 and not any("outside" in text for text in list_messages(from_one))


def test_mirrored_points_are_noticed_in_unevenly_lit_images(tmp_path, check):
    def draw(number):
        pixels = np.repeat(np.linspace(20, 230, 100)[None], 60, axis=0)
        pixels[10 + number : 12 + number, [10, 11, 90, 91]] += (24, -18, 24, -18)
        return pixels

    write_points(tmp_path, [[(10, 49 - number), (90, 49 - number)] for number in range(8)], draw)
    assert "counts from the bottom" in list_messages(check())[0]


def test_via_regions_without_a_class_belong_to_the_only_one(tmp_path, check):
    write_via(tmp_path / "train/labels.json", ["crater", "crater", ""])
    result = check()
    assert (class_names(result), result["objects"]) == (["crater"], 9)
    (option,) = OPTIONS.findall(next(text for text in list_messages(result) if "the only class" in text))
    assert len(check(option)["classes"]) == 2


def test_cut_outs_beside_the_masks_are_not_the_labels(tmp_path, check):
    write_squares(tmp_path, "masks", {str(number): [square(4 * number, 9, 30)] for number in range(6)})
    for number in range(6):
        pixels = np.array(Image.open(tmp_path / f"images/{number}.png").resize((640, 480), Image.Resampling.BICUBIC))
        inside = fill([square(4 * number, 9, 30)]).repeat(10, 0).repeat(10, 1)
        texture = np.random.default_rng(number).integers(0, 60, pixels.shape, np.uint8)
        save(tmp_path / f"masks_raw/{number}.png", (pixels + texture) * inside[:, :, None])
    result = check()
    assert class_names(result) == ["background", "object"] and "masks/0.png" in result["layout"]


def test_a_soft_brush_leaves_no_classes(tmp_path, check):
    write_squares(tmp_path, "masks", {str(number): [square(4 * number, 9)] for number in range(6)})
    for number in range(6):
        edge = (np.arange(480)[:, None] + 0.37 * np.arange(640) - 300 - number) * 40
        mask = np.uint8(edge.clip(0, 255))
        mask[400:406, 20:26] = 150 + 9 * number
        save(tmp_path / f"masks/{number}.png", mask)
    assert class_names(check()) == ["background", "object"]


def test_the_folder_from_which_the_splits_were_copied_is_left_out(tmp_path, check):
    write_squares(tmp_path / "tiles", "masks", {str(number): [square(4 * number, 9)] for number in range(8)})
    for path in sorted(tmp_path.glob("tiles/*/*.png")):
        folder = tmp_path / ("train" if int(path.stem) < 6 else "val") / path.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    assert check()["splits"] == {"train": 6, "val": 2}


def test_a_void_that_may_be_the_background_is_asked_about(tmp_path, check):
    write_stripes(tmp_path, [(0, 0, 0), (0, 0, 0), (128, 0, 0), (0, 128, 0)])
    save(tmp_path / "class_dict.csv", "name,r,g,b\ncloud,128,0,0\nshadow,0,128,0\nvoid,0,0,0\n")
    assert [len(result["classes"]) for result in paste_each(check, "named void")] == [3, 2]


def test_each_offered_version_of_the_images_has_all_splits(tmp_path, check):
    for version in ("true", "false"):
        for number in range(6):
            write_picture(tmp_path / f"images_{version}/{'train' if number < 4 else 'valid'}/{number}.png")
    write_coco(tmp_path / "labels.json", {f"{number}.png": [outline(square(4 * number, 9))] for number in range(6)})
    assert [result["splits"] for result in paste_each(check, "could be")] == [{"train": 4, "val": 2}] * 2


def test_annotated_originals_of_the_splits_are_left_out(tmp_path, check):
    write_squares(tmp_path / "raw", "labelme", {str(number): [square(4 * number, 9)] for number in range(8)})
    for path in sorted(tmp_path.glob("raw/images/*")):
        folder = tmp_path / ("train" if int(path.stem) < 6 else "val")
        folder.mkdir(exist_ok=True)
        shutil.copy(path, folder)
    result = check()
    assert (result["splits"], result["objects"]) == ({"train": 6, "val": 2}, 8)
    assert all(finding["level"] == "note" for finding in result["findings"] if "left out" in finding["message"].lower())
