"""`data.group=image` gives the splits of version 0.1.0, which its stored runs were trained on."""

import numpy as np
import pytest
from PIL import Image

import anysize

NAMES = {
    "photos": [f"IMG_{number:04}" for number in range(23)],
    "videos": [f"video{video}/frame_{frame:04}" for video in range(3) for frame in range(7)],
    "copies": [f"s{source}_jpg.rf.{source}f{copy}" for source in range(8) for copy in range(3)],
    "two tiled": [f"{scene}_tile_{tile}" for scene in "ab" for tile in range(9)],
    "marks": [f"{source}{mark}" for source in "abcdef" for mark in ("", " (2)", "_flip", "_x0_y256")],
}
RECORDED = {
    "photos": [4, 9, 13, 16, 17, 20],
    "videos": [0, 4, 8, 10, 11],
    "copies": [0, 1, 2, 9, 10, 11, 21, 22, 23],
    "two tiled": [4, 5, 10, 17],
    "marks": [1, 0, 2, 3, 9, 8, 10, 11, 21, 20, 22, 23],
}


def write(root, names):
    """Every eleventh image repeats the first, and class 2 is rare."""
    for number, name in enumerate(names):
        pixels = np.random.default_rng(number if number % 11 else 0).integers(0, 256, (32, 32, 3), np.uint8)
        mask = np.zeros((32, 32), np.uint8)
        mask[8:20, 8:20] = 2 if number % 7 == 3 else 1
        for folder, content in (("images", pixels), ("masks", mask)):
            path = root / folder / f"{name}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(content).save(path)
    return root


def held_out(root):
    findings = anysize.check(root, pretrained=False, set={"data.group": "image"}).as_json()["findings"]
    (files,) = (finding["files"] for finding in findings if "held out" in finding["message"])
    return [name.removeprefix("images/").removesuffix(".png") for name in files]


@pytest.mark.parametrize("kind", NAMES)
def test_the_split_by_image_is_the_recorded_one(tmp_path, kind):
    assert held_out(write(tmp_path, NAMES[kind])) == [NAMES[kind][index] for index in RECORDED[kind]]
