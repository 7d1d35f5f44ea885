"""Files that were made from the data, or that merely lie beside it, are neither its images nor its labels."""

import cv2
import numpy as np
import pytest

from scenes import check, draw, files_in, mask, photo, refusal, save, values, yolo

PAIRS = {"images/s{}.png": photo, "masks/s{}.png": mask}


def halve(make):
    return lambda number: cv2.resize(make(number), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def distances(number):
    return (20 * cv2.distanceTransform(mask(number), cv2.DIST_L2, 3)).astype(np.uint8)


def outline(number):
    return cv2.morphologyEx(mask(number), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))


def overlay(number):
    return np.dstack([photo(number), photo(number), np.maximum(photo(number), mask(number))])


@pytest.mark.parametrize(
    ("extras", "is_left_out"),
    [
        ({"masks/s{}_dist.png": distances}, "masks/s0_dist.png"),
        ({"masks/s{}_b.png": distances}, "masks/s0_b.png"),
        ({"masks/s{}_border.png": outline}, "masks/s0_border.png"),
        ({"images_24/s{}.png": halve(photo), "masks_24/s{}.png": lambda n: mask(n)[::2, ::2]}, "images_24/s0.png"),
        (
            {
                "tiles/images/s{}_0_0.png": lambda n: photo(n)[:32, :32],
                "tiles/masks/s{}_0_0.png": lambda n: mask(n)[:32, :32],
            },
            "tiles/images/s0_0_0.png",
        ),
    ],
)
def test_the_source_wins(tmp_path, capsys, extras, is_left_out):
    result = check(capsys, draw(tmp_path, PAIRS | extras))
    assert (result["task"], result["splits"], values(result)) == ("semantic", {"train": 8}, [0, 255])
    assert "images/s0.png with masks/s0.png" in result["layout"] and is_left_out in files_in(result)


def test_derived_pictures_never_become_background(tmp_path, capsys):
    extras = {"images/s{}_overlay.png": overlay, "thumbnails/s{}.png": halve(photo), "images/s{}_pred.png": mask}
    draw(tmp_path, PAIRS | extras)
    save(tmp_path / "images" / "s20.png", photo(20, contrast=0))
    result = check(capsys, tmp_path, "--set", "data.unlabelled=background")
    assert (result["splits"], result["channels"]) == ({"train": 9}, 1)


@pytest.mark.parametrize("extra", ["images/s{}_mask.png", "images/s{}_pred.png", "images/s{}.png"])
def test_a_mask_beside_an_annotated_image_is_not_an_image(tmp_path, capsys, extra):
    result = check(capsys, draw(tmp_path, {"images/s{}.tif": photo, "labels/s{}.txt": yolo, extra: mask}))
    assert (result["splits"], result["objects"]) == ({"train": 8}, 8)


@pytest.mark.parametrize("stem", ["overview", "docs/figure1", "defects/result"])
def test_a_figure_saved_twice_is_left_out(tmp_path, capsys, stem):
    draw(tmp_path, {"defects/{}.jpg": photo, "defects/{}.png": mask})
    figure = np.full((128, 128, 3), 255, np.uint8)
    figure[8:60, 8:120], figure[68:120, 8:60], figure[68:120, 68:120] = 0, 34, 0
    save(tmp_path / f"{stem}.jpg", figure)
    save(tmp_path / f"{stem}.png", figure)
    result = check(capsys, tmp_path)
    assert (result["splits"], result["channels"], values(result), result["ignore"]) == ({"train": 8}, 1, [0, 255], [])
    assert {f"{stem}.jpg", f"{stem}.png"} <= files_in(result, level="warning")


def test_good_parts_are_background(tmp_path, capsys):
    draw(tmp_path, {"test/crack/{:03}.png": photo, "ground_truth/crack/{:03}_mask.png": mask})
    draw(tmp_path, {"test/good/{:03}.png": lambda n: photo(n, 1, 0), "train/good/{:03}.png": lambda n: photo(n, 2, 0)})
    assert sum(check(capsys, tmp_path)["splits"].values()) == 24


def test_most_images_without_a_mask_are_asked_about(tmp_path, capsys):
    draw(tmp_path, PAIRS)
    draw(tmp_path, {"images/s{}.png": lambda number: photo(number, contrast=0)}, range(8, 20))
    save(tmp_path / "logo.png", photo(50))
    assert "12 of the 20 images" in refusal(capsys, tmp_path)
    assert check(capsys, tmp_path, "--set", "data.unlabelled=background")["splits"] == {"train": 20}
    assert check(capsys, tmp_path, "--set", "data.unlabelled=skip")["splits"] == {"train": 8}
