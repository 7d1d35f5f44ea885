"""Masks that allow two readings, and files that only look like labels."""

from functools import partial

import numpy as np
import pytest
from PIL import Image

from scenes import check, corners, draw, mask, options_in, photo, refusal, save, values, warnings


def sections(number):
    """Objects of many sizes that keep their ids and places. Each section lacks some of them."""
    ids = np.zeros((160, 160), np.uint8)
    for value in range(1, 61):
        if value % 7 != number:
            (top, left), side = 20 * np.array(divmod(value * 27 % 64, 8)), 3 + 5 * value % 14
            ids[top : top + side, left : left + side] = value
    return ids


def test_dozens_of_single_regions_are_never_classes_in_silence(tmp_path, capsys):
    draw(tmp_path, {"masks/{}.png": sections}, range(6))
    for number in range(6):
        noise = np.random.default_rng(number).integers(0, 40, (160, 160))
        save(tmp_path / f"images/{number}.png", (noise + 150 * (sections(number) > 0)).astype(np.uint8))
    assert "--task instance --set data.ids=objects" in refusal(capsys, tmp_path)
    assert any("data.ids=objects" in text for text in warnings(check(capsys, tmp_path, "--task", "semantic")))
    confirmed = check(capsys, tmp_path, "--task", "semantic", "--set", "data.ids=classes")
    assert len(values(confirmed)) == 61 and not any("data.ids" in text for text in warnings(confirmed))


def specks(number, widths=(1,)):
    pixels = np.zeros((48, 48), np.uint8)
    for index in range(4):
        left = 4 + 11 * index
        pixels[5 + 3 * number + 2 * index, left : left + widths[index % len(widths)]] = 255
    return pixels


def test_dots_in_jpeg_files_are_keypoints(tmp_path, capsys):
    draw(tmp_path, {"images/{}.png": photo})
    (tmp_path / "masks").mkdir()
    for number in range(8):
        red = specks(number)[:, :, None] * np.array([1, 0, 0], np.uint8)
        Image.fromarray(red).save(tmp_path / f"masks/{number}.jpg", quality=95, subsampling=0)
    result = check(capsys, tmp_path)
    assert (result["task"], result["objects"], result["keypoints"]) == ("keypoints", 32, ["point"])


def test_specks_that_may_be_dots_are_warned_about(tmp_path, capsys):
    draw(tmp_path, {"images/{}.png": photo, "masks/{}.png": partial(specks, widths=(3, 4, 5))})
    result = check(capsys, tmp_path)
    assert result["task"] == "semantic" and any("--task keypoints" in text for text in warnings(result))
    assert check(capsys, tmp_path, "--task", "keypoints")["objects"] == 32


def test_a_second_file_for_one_class_is_warned_about(tmp_path, capsys):
    files = {"{}.png": photo, "{}_mask-mass.png": mask}
    files |= {"{}_mask-surface.png": lambda n: mask(n + 1), "{}_mask-surface2.png": lambda n: mask(n + 2)}
    draw(tmp_path, files)
    assert any("--task semantic" in text for text in warnings(check(capsys, tmp_path)))
    assert len(values(check(capsys, tmp_path, "--task", "semantic"))) == 3


@pytest.mark.parametrize("grey", [128, 255])
def test_one_in_some_masks_and_a_grey_in_others_are_one_class(tmp_path, capsys, grey):
    draw(tmp_path, {"images/{}.png": photo, "masks/{}.png": lambda number: mask(number, 1 if number < 5 else grey)})
    result = check(capsys, tmp_path)
    (message,) = warnings(result)
    assert values(result) == [0, 1]
    assert values(check(capsys, tmp_path, *options_in(message)[0])) == [0, 1, grey]


def test_a_list_of_file_names_is_no_class_file(tmp_path, capsys):
    draw(tmp_path, {"images/tile_{}.png": photo, "masks/tile_{}.png": mask})
    save(tmp_path / "names.txt", "".join(f"tile_{number}.png\n" for number in range(8)))
    assert not warnings(check(capsys, tmp_path))


def test_quality_masks_are_labels_only_on_request(tmp_path, capsys):
    draw(tmp_path, {"scene{}_AnalyticMS.tif": photo, "scene{}_AnalyticMS_udm.tif": partial(mask, value=1)})
    message = refusal(capsys, tmp_path)
    assert "quality masks" in message
    assert values(check(capsys, tmp_path, *options_in(message)[0])) == [0, 1]


def test_prose_and_discarded_pairs_are_not_data(tmp_path, capsys):
    files = {"images/{}.png": photo, "masks/{}.png": partial(mask, value=1)}
    draw(tmp_path, files)
    draw(tmp_path / "discards", files, range(8, 11))
    save(tmp_path / "dataset.txt", "1. images: This folder has the images.\n2. masks: This folder has the masks.\n")
    result = check(capsys, tmp_path)
    assert [entry["name"] for entry in result["classes"]] == ["background", "object"]
    assert sum(result["splits"].values()) == 8


def test_outlines_in_many_greys_are_asked_about(tmp_path, capsys):
    def outline(number):
        pixels = mask(number, 31 + 10 * number)
        (left, top), _, (right, bottom), _ = corners(number)
        pixels[top + 1 : bottom - 1, left + 1 : right - 1] = 0
        return pixels

    draw(tmp_path, {"images/{}.png": photo, "masks/{}.png": outline}, range(10))
    assert "thin lines" in refusal(capsys, tmp_path)
    assert len(values(check(capsys, tmp_path, "--task", "semantic", "--set", "data.ids=objects"))) == 2


def test_hundreds_of_folders_with_a_mask_for_each_class(tmp_path, capsys):
    files = {"s{n}/s{n}_RAW.jpg": photo, "s{n}/s{n}_CRACK.png": mask}
    files |= {"s{n}/s{n}_LANE.png": lambda n: mask(n + 1), "s{n}/s{n}_HOLE.png": lambda n: mask(n + 2)}
    result = check(capsys, draw(tmp_path, files, range(260)))
    assert [entry["name"] for entry in result["classes"]] == ["background", "crack", "hole", "lane"]
    assert sum(result["splits"].values()) == 260
