"""Masks in array files are read, and data that is not read gets its true cause."""

import numpy as np
import pytest
import scipy.io

from scenes import check, draw, mask, photo, refusal, save, values, warnings


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("clip.mp4", "this is a video"),
        ("scan.nii.gz", "NIfTI"),
        ("data.tar.gz", "Unpack it"),
        ("points.csv", "no rows"),
    ],
)
def test_a_file_that_is_not_read_is_named(tmp_path, capsys, name, cause):
    save(tmp_path / name, "content")
    save(tmp_path / "README.md", "About the data.")
    for data in (tmp_path, tmp_path / name):
        message = refusal(capsys, data)
        assert name in message and cause in message


@pytest.mark.parametrize("suffix", [".npy", ".mat"])
def test_masks_in_array_files(tmp_path, capsys, suffix):
    draw(tmp_path, {"images/{}.png": photo, "labels/{}.npy": lambda number: mask(number, 1)})
    if suffix == ".mat":
        for path in list(tmp_path.glob("labels/*")):
            scipy.io.savemat(path.with_suffix(".mat"), {"mask": np.load(path)})
            path.unlink()
    result = check(capsys, tmp_path)
    assert (result["splits"], values(result)) == ({"train": 8}, [0, 1])


def test_an_image_and_its_mask_in_one_array_file(tmp_path, capsys):
    for number in range(8):
        np.savez(tmp_path / f"case{number}.npz", image=photo(number), label=mask(number, 1))
    result = check(capsys, tmp_path)
    assert (result["splits"], result["channels"], values(result)) == ({"train": 8}, 1, [0, 1])


def test_the_pickles_of_cellpose_are_never_opened(tmp_path, capsys):
    draw(tmp_path, {"cell{}.png": photo, "cell{}_seg.npy": lambda number: np.array({"masks": mask(number, 1)})})
    message = refusal(capsys, tmp_path)
    assert "cell0_seg.npy" in message and "Cellpose" in message
    outputs = {"cell{}_cp_masks.png": lambda number: mask(number + 1, 1), "cell{}_flows.tif": photo}
    result = check(capsys, draw(tmp_path, {"cell{}_masks.png": lambda number: mask(number, 1)} | outputs))
    assert result["splits"] == {"train": 8} and "cell0_masks.png" in result["layout"] and not warnings(result)
