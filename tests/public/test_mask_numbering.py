"""Labels that belong to other images than their names say."""

from functools import partial

import numpy as np
import pytest

from scenes import check, draw, files_in, mask, options_in, photo, refusal, save, warnings, yolo


def test_masks_numbered_from_one_meet_images_numbered_from_zero(tmp_path, capsys):
    draw(tmp_path, {"images/{}.png": photo})
    draw(tmp_path, {"masks/{}.png": lambda number: mask(number - 1)}, range(1, 9))
    result = check(capsys, tmp_path)
    assert result["splits"] == {"train": 8} and "images/0.png with masks/1.png" in result["layout"]
    (message,) = warnings(result)
    (option,) = options_in(message)
    result = check(capsys, tmp_path, *option)
    assert "images/1.png with masks/1.png" in result["layout"] and files_in(result, "far better")


def test_numbers_that_pixels_cannot_settle_are_asked_about(tmp_path, capsys):
    draw(tmp_path, {"images/{}.png": partial(photo, contrast=0)})
    draw(tmp_path, {"masks/{}.png": mask}, range(1, 9))
    shifted, equal = options_in(refusal(capsys, tmp_path))
    assert check(capsys, tmp_path, *shifted)["splits"] == {"train": 8}
    assert check(capsys, tmp_path, *equal)["splits"] == {"train": 7}


@pytest.mark.parametrize(("pattern", "make"), [("masks/{}.png", mask), ("labels/{}.txt", yolo)])
def test_swapped_labels_are_named(tmp_path, capsys, pattern, make):
    draw(tmp_path, {"images/{}.png": photo, pattern: make}, range(30))
    assert not warnings(check(capsys, tmp_path))
    save(tmp_path / pattern.format(11), make(12))
    save(tmp_path / pattern.format(12), make(11))
    assert files_in(check(capsys, tmp_path), "far better", "warning") == {"images/11.png", "images/12.png"}


def test_a_slow_video_is_followed_by_a_pixel_a_frame(tmp_path, capsys):
    def move(make):
        return lambda number: np.roll(make(0), number, axis=1)

    frames = {"images/{}.png": lambda number: photo(number, contrast=0) + move(mask)(number) // 2}
    for name, offset in (("equal", 0), ("shifted", 1)):
        draw(tmp_path / name, frames, range(12))
        draw(tmp_path / name, {"masks/{}.png": lambda number, by=offset: move(mask)(number - by)}, range(1, 13))
        result = check(capsys, tmp_path / name)
        assert result["splits"] == {"train": 11 + offset} and not files_in(result, "far better")
