"""Bands in separate files are one image, whatever the format of its labels."""

from functools import partial

import pytest

from scenes import check, coco, draw, files_in, labelme, mask, photo, refusal, save, values, warnings, yolo


def bands(pattern, marks):
    return {pattern.replace("*", mark): partial(photo, seed=seed) for seed, mark in enumerate(marks)}


@pytest.mark.parametrize(
    ("pattern", "marks", "masks"),
    [
        ("imagesTr/case_{:03}_*.png", ["0000", "0001"], "labelsTr/case_{:03}.png"),
        ("images/scene{}_*.tif", ["B02", "B03", "B04", "B08"], "masks/scene{}.tif"),
        ("scene{}/*.tif", ["B02", "B03"], "scene{}/mask.tif"),
        ("cell{}_*.png", ["red", "green"], "cell{}_mask.png"),
        ("train_*/*_patch_{}.tif", ["red", "green", "blue", "nir"], "train_gt/gt_patch_{}.tif"),
        ("*/{}.png", ["red", "nir"], "masks/{}.png"),
    ],
)
def test_band_files_share_one_mask(tmp_path, capsys, pattern, marks, masks):
    result = check(capsys, draw(tmp_path, bands(pattern, marks) | {masks: mask}))
    assert (result["splits"], result["channels"], values(result)) == ({"train": 8}, len(marks), [0, 255])
    assert not warnings(result)


@pytest.mark.parametrize("form", ["coco names a band", "coco names the scene", "yolo", "labelme"])
def test_band_files_share_their_annotations(tmp_path, capsys, form):
    draw(tmp_path, bands("images/s{}_*.png", ["B02", "B03"]))
    if form == "yolo":
        draw(tmp_path, {"labels/s{}.txt": yolo})
    elif form == "labelme":
        draw(tmp_path, {"images/s{}_B03.json": labelme("s{}_B03.png")})
    else:
        name = "s{}_B03.png" if form == "coco names a band" else "s{}.png"
        save(tmp_path / "labels.json", coco({number: name.format(number) for number in range(8)}))
    result = check(capsys, tmp_path)
    assert (result["splits"], result["channels"], result["objects"]) == ({"train": 8}, 2, 8)


@pytest.mark.parametrize("labels", ["masks/v{}_*.png", "labels/v{}_*.txt"])
def test_files_with_labels_of_their_own_stay_apart(tmp_path, capsys, labels):
    draw(tmp_path / "apart", bands("images/v{}_*.png", ["0000", "0001"]))
    draw(tmp_path / "joined", bands("images/v{}_*.png", ["0000", "0001"]))
    make = mask if labels.startswith("masks") else yolo
    draw(tmp_path / "apart", {labels.replace("*", mark): make for mark in ("0000", "0001")})
    draw(tmp_path / "joined", {labels.replace("_*", ""): make})
    apart, joined = check(capsys, tmp_path / "apart"), check(capsys, tmp_path / "joined")
    assert (apart["splits"], apart["channels"]) == ({"train": 16}, 1)
    assert (joined["splits"], joined["channels"]) == ({"train": 8}, 2)


def test_no_band_is_dropped_in_silence(tmp_path, capsys):
    draw(tmp_path, bands("images/s{}_*.png", ["red", "nir"]) | {"masks/s{}.png": mask})
    (tmp_path / "images" / "s3_nir.png").unlink()
    result = check(capsys, tmp_path)
    assert (result["splits"], result["channels"]) == ({"train": 7}, 2)
    assert any("band nir is missing" in message for message in warnings(result))
    result = check(capsys, tmp_path, "--set", "data.images=_red")
    assert result["channels"] == 1 and "images/s0_nir.png" in files_in(result, "further bands", "warning")


def test_similar_files_that_are_not_named_as_bands_are_asked_about(tmp_path, capsys):
    draw(tmp_path, bands("*/{}.png", ["first", "later"]) | {"masks/{}.png": mask})
    assert "_0000, _0001" in refusal(capsys, tmp_path)
    for band, folder in enumerate(["first", "later"]):
        for path in list((tmp_path / folder).iterdir()):
            path.rename(tmp_path / "first" / f"{path.stem}_{band:04}.png")
    assert check(capsys, tmp_path)["channels"] == 2
