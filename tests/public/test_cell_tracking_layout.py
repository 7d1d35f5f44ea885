"""The layout of the Cell Tracking Challenge."""

import json
import shutil

import numpy as np
import pytest

from scenes import SIDE, check, draw, files_in, options_in, refusal, save
from splitting import command, tiny


def cells(frame, ids=(3, 7, 255), side=10):
    """Three cells that drift, with the same track ids in every frame."""
    labels = np.zeros((SIDE, SIDE), np.uint16)
    for place, value in enumerate(ids):
        labels[4 + 2 * frame :, 3 + 15 * place :][:side, :side] = value
    return labels


def frame(number, seed=0):
    noise = np.random.default_rng([seed, number]).integers(30, 90, (SIDE, SIDE))
    return (noise + 120 * (cells(number) > 0)).astype(np.uint8)


@pytest.fixture
def data(tmp_path):
    files = {
        "/t{:03}.tif": frame,
        "_ST/SEG/man_seg{:03}.tif": cells,
        "_GT/TRA/man_track{:03}.tif": lambda number: cells(number, side=3),
        "_ERR_SEG/mask{:03}.tif": lambda number: cells(number, (1,)),
        "_RES/mask{:03}.tif": lambda number: cells(number, (1, 2)),
    }
    for sequence, turn in (("01", np.asarray), ("02", np.rot90)):
        for number in range(6):
            for pattern, make in files.items():
                save(tmp_path / "data" / (sequence + pattern.format(number)), turn(make(number)))
        for number, labels in ((1, cells(1)), (2, cells(2)), (4, cells(4, (1,)))):
            save(tmp_path / "data" / f"{sequence}_GT/SEG/man_seg{number:03}.tif", turn(labels))
    return tmp_path / "data"


def test_the_complete_masks_are_read_as_objects(data, capsys):
    result = check(capsys, data)
    assert (result["task"], result["splits"], result["objects"]) == ("instance", {"train": 12}, 36)
    assert len(result["classes"]) == 1
    assert len(check(capsys, data, "--task", "semantic")["classes"]) == 2


def test_gold_masks_that_lack_cells_are_left_out(data, capsys):
    (note,) = (found["message"] for found in check(capsys, data)["findings"] if "GT/SEG" in found["message"])
    result = check(capsys, data, *options_in(note)[0])
    assert (result["task"], result["splits"], result["objects"]) == ("instance", {"train": 4}, 12)
    assert files_in(result, "cells are missing") == {"01_GT/SEG/man_seg004.tif", "02_GT/SEG/man_seg004.tif"}


def test_markers_are_not_masks(data, capsys):
    for folder in [*data.glob("*/SEG")]:
        shutil.rmtree(folder)
    assert "do not outline" in refusal(capsys, data)


def test_a_mask_of_one_slice_labels_that_slice(tmp_path, capsys):
    draw(tmp_path, {"01/t{:03}.tif": lambda t: np.stack([frame(z, t) for z in range(7)])}, range(5))
    draw(tmp_path, {"01_GT/SEG/man_seg_{:03}_002.tif": lambda _: cells(2)}, range(5))
    draw(tmp_path, {"01_GT/SEG/man_seg_{:03}_005.tif": lambda _: cells(5)}, range(2))
    result = check(capsys, tmp_path)
    assert (result["splits"], result["channels"], result["objects"]) == ({"train": 7}, 1, 21)


def test_a_sequence_stays_in_one_split(data, tmp_path, capsys):
    assert command(capsys, "train", data, "--out", tmp_path / "run", "--steps", 1, *tiny())[0] == 0
    scored = json.loads(command(capsys, "evaluate", tmp_path / "run", data, "--json")[1])
    names = list(scored["per_image"])
    assert len(names) == 6 and len({name.split("/")[0] for name in names}) == 1
