"""Masks as text, folders of classes, several label files, and findings that many files share."""

import json

import numpy as np
import pytest
from PIL import Image

import anysize


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def draw(top, left, value=255):
    mask = np.zeros((48, 64), np.uint8)
    mask[top : top + 20, left : left + 20] = value
    return mask


def save_images(folder, number=8):
    for n in range(number):
        save(folder / f"s{n}.png", np.random.default_rng(n).integers(0, 255, (48, 64, 3), np.uint8))


def list_messages(result, *levels):
    return [finding["message"] for finding in result.findings if finding["level"] in levels]


def test_via_table_with_an_attribute_that_was_never_set(tmp_path):
    save_images(tmp_path)
    shape = json.dumps({"name": "rect", "x": 4, "y": 4, "width": 20, "height": 20}).replace('"', '""')
    rows = [f's{n}.png,"{shape}","{{""name"":""dent"",""type"":undefined}}"' for n in range(8)]
    (tmp_path / "via.csv").write_text("\n".join(["filename,region_shape_attributes,region_attributes", *rows]))
    result = anysize.check(tmp_path)
    assert "dent" in str(result) and not any("malformed" in text for text in list_messages(result, "warning"))


@pytest.mark.parametrize("kind", ["savetxt", "tabs", "commas", "column"])
def test_masks_as_text(tmp_path, kind):
    save_images(tmp_path)
    options = {
        "savetxt": {},
        "tabs": {"fmt": "%d", "delimiter": "\t", "newline": "\r\n"},
        "commas": {"fmt": "%d", "delimiter": ","},
        "column": {"fmt": "%d", "header": "64 48", "comments": ""},
    }[kind]
    for n in range(8):
        mask = draw(2 * n, 3 * n, 1)
        path = tmp_path / f"s{n}_mask.{'csv' if kind == 'commas' else 'txt'}"
        np.savetxt(path, mask.ravel() if kind == "column" else mask, **options)
    result = anysize.check(tmp_path)
    assert sum(result["splits"].values()) == 8 and not list_messages(result, "error")


@pytest.mark.parametrize("are_rare", [False, True])
def test_folders_of_classes_that_overlap_or_are_mostly_blank(tmp_path, are_rare):
    save_images(tmp_path / "images", 24)
    for n in range(24):
        save(tmp_path / f"masks/rust/s{n}.png", draw(n, n, 0 if are_rare and n != 1 else 255))
        save(tmp_path / f"masks/dent/s{n}.png", draw(n, n + 13, 0 if are_rare and n != 2 else 255))
    text = str(anysize.check(tmp_path))
    assert "rust" in text and "dent" in text and "and not those" not in text


def test_folders_of_two_annotators_stop(tmp_path):
    save_images(tmp_path / "images")
    for n in range(8):
        save(tmp_path / f"masks/alice/s{n}.png", draw(n, 3 * n))
        save(tmp_path / f"masks/bob/s{n}.png", draw(n + 2, 3 * n + 3))
    with pytest.raises(anysize.InputError, match="several masks"):
        anysize.check(tmp_path)


def test_files_with_one_cause_share_a_finding_and_filtered_copies_are_no_bands(tmp_path):
    save_images(tmp_path / "images", 16)
    save_images(tmp_path / "green_filter", 16)
    for n in range(16):
        save(tmp_path / f"masks/s{n}.png", draw(n, n)[: 30 + n if n < 5 else 48])
    result = anysize.check(tmp_path)
    (error,) = list_messages(result, "error")
    assert "5 files" in error and str(tmp_path) not in error and "further bands" not in str(result)


def test_class_numbers_in_an_annotated_folder_win_over_binary_masks(tmp_path):
    save_images(tmp_path / "images", 9)
    for n in range(9):
        save(tmp_path / f"annotated/s{n}.png", draw(n, 3 * n, 1 + n % 3))
        save(tmp_path / f"masks/s{n}.png", draw(n, 3 * n))
    assert len(anysize.check(tmp_path).plan.labels.classes) == 4
