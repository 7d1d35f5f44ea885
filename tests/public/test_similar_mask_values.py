"""Mask values that look alike are not silently separate classes, and the printed names merge them."""

import re

import numpy as np
import pytest
from PIL import Image

import anysize


def write_stripes(root, values):
    """Each value has several stripes in every mask, so none looks like the id of an object."""
    rng = np.random.default_rng(0)
    for kind in ("images", "masks"):
        (root / kind).mkdir()
    for number in range(6):
        indices = np.tile(np.tile(rng.permutation(len(values)), 3).repeat(10), (60, 1))
        Image.fromarray(np.uint8(rng.normal(60 + 30 * indices, 9).clip(0, 255))).save(root / f"images/{number}.png")
        Image.fromarray(np.array(values, np.uint8)[indices]).save(root / f"masks/{number}.png")


def find_warnings(checked):
    return [finding["message"] for finding in checked["findings"] if "look alike, but" in finding["message"]]


@pytest.mark.parametrize("values", [[0, 200, 201], [(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 2, 0)]])
def test_values_that_look_alike_get_a_warning_whose_names_merge_them(tmp_path, values):
    write_stripes(tmp_path, values)
    [warning] = find_warnings(anysize.check(tmp_path, pretrained=False))
    merged = anysize.check(tmp_path, pretrained=False, set=re.findall(r'--set "(.*?)"', warning))
    assert len(merged["classes"]) == 2 and not find_warnings(merged)


@pytest.mark.parametrize("values", [[0, 1, 2], [0, 100, 101, 102], [(0, 0, 0), (1, 0, 0), (2, 0, 0)]])
def test_class_numbers_get_none(tmp_path, values):
    write_stripes(tmp_path, values)
    checked = anysize.check(tmp_path, pretrained=False)
    assert len(checked["classes"]) == len(values) and not find_warnings(checked)
