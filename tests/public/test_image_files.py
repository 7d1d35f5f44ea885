"""The same pixels give the same result from every kind of image or mask file."""

import json

import numpy as np
import pytest
import rasterio
import scipy.io
import tifffile
import zarr
from PIL import Image

import anysize
from predicting import STORED, save
from splitting import command

MODEL = STORED / "semantic"
IMAGE = np.asarray(Image.open(MODEL / "input.png"))
FRAMES = np.stack([np.roll(IMAGE, 5 * number, axis=1) for number in range(3)])


@pytest.fixture(scope="module")
def expected():
    model = anysize.load(MODEL)
    return np.stack([model.predict(frame).labels for frame in FRAMES])


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_every_frame_of_an_animation_is_predicted(tmp_path, capsys, expected, suffix):
    first, *rest = map(Image.fromarray, FRAMES)
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=rest, lossless=True)
    assert command(capsys, "predict", MODEL, tmp_path / f"a.{suffix}", "--out", tmp_path / "out")[0] == 0
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/a.tif"), expected)


def test_a_vrt_is_predicted_in_its_place(tmp_path, capsys, expected):
    save(tmp_path / "tile.png", IMAGE)
    (tmp_path / "a.vrt").write_text(
        f'<VRTDataset rasterXSize="{IMAGE.shape[1]}" rasterYSize="{IMAGE.shape[0]}"><SRS>EPSG:32633</SRS>'
        '<GeoTransform>500000, 2, 0, 4000000, 0, -2</GeoTransform><VRTRasterBand dataType="Byte" band="1">'
        '<SimpleSource><SourceFilename relativeToVRT="1">tile.png</SourceFilename></SimpleSource>'
        "</VRTRasterBand></VRTDataset>"
    )
    assert command(capsys, "predict", MODEL, tmp_path / "a.vrt", "--out", tmp_path / "out")[0] == 0
    (output,) = (path for path in (tmp_path / "out").iterdir() if path.name in ("a.tif", "a.png"))
    with rasterio.open(output) as file:
        assert (file.crs.to_epsg(), tuple(file.transform)[:6]) == (32633, (2, 0, 500000, 0, -2, 4000000))
        np.testing.assert_array_equal(file.read(1), expected[0])


@pytest.mark.parametrize("suffix", ["npy", "npz", "mat"])
def test_masks_may_be_arrays_beside_files_that_are_no_images(tmp_path, capsys, expected, suffix):
    (tmp_path / "masks").mkdir()
    for number, (frame, mask) in enumerate(zip(FRAMES, expected, strict=True)):
        save(tmp_path / f"images/{number}.png", frame)
        path = tmp_path / f"masks/{number}.{suffix}"
        if suffix == "npy":
            np.save(path, mask)
        elif suffix == "npz":
            np.savez(path, mask=mask, centres=np.zeros((50, 2)))
        else:
            scipy.io.savemat(path, {"truth": {"Segmentation": mask.astype(float), "Categories": [1, 2]}})
    np.save(tmp_path / "mean.npy", np.zeros(3))
    np.save(tmp_path / "features.npy", np.random.default_rng(0).random((30, 512)))
    scipy.io.savemat(tmp_path / "images/camera.mat", {"K": np.eye(3)})
    code, output, _ = command(capsys, "evaluate", MODEL, tmp_path, "--json")
    assert (code, json.loads(output)["images"], json.loads(output)["miou"]) == (0, 3, 100)


def write_ome_zarr(path, array):
    group = zarr.open_group(path, mode="w", zarr_format=3)
    group.create_array("0", data=array)
    multiscale = {"axes": [{"name": name} for name in "tyx"], "datasets": [{"path": "0"}]}
    group.attrs["ome"] = {"version": "0.5", "multiscales": [multiscale]}


def test_an_ome_zarr_store_is_scored_against_its_labels(tmp_path, capsys, expected):
    write_ome_zarr(tmp_path / "a.zarr", FRAMES)
    write_ome_zarr(tmp_path / "a.zarr/labels/regions", expected)
    code, output, _ = command(capsys, "evaluate", MODEL, tmp_path, "--json")
    assert (code, json.loads(output)["images"], json.loads(output)["miou"]) == (0, 3, 100)


def test_a_pickled_mask_is_explained(tmp_path, capsys):
    for number, frame in enumerate(FRAMES):
        save(tmp_path / f"cell{number}.png", frame)
        np.save(tmp_path / f"cell{number}_seg.npy", {"masks": frame // 100})
    code, output, message = command(capsys, "check", tmp_path)
    assert code == 2 and "Cellpose" in output + message


@pytest.mark.parametrize("given", ["videos/a.mp4", "videos"])
def test_a_damaged_video_is_called_a_video(tmp_path, capsys, given):
    (tmp_path / "videos").mkdir()
    (tmp_path / "videos/a.mp4").write_bytes(b"\0\0\0\x20ftypisom" + bytes(99))
    code, _, message = command(capsys, "predict", MODEL, tmp_path / given, "--out", tmp_path / "out")
    assert code == 2 and "the video is damaged" in " ".join(message.split())
