"""Images whose bands are separate files: recognising them by name, and stacking them."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile

from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.band_groups import group_band_files, name_bands
from anysize.io.open import list_refs, open_raster, open_stored

PIXELS = np.random.default_rng(0).integers(1, 9999, (3, 40, 56), np.uint16)


def group(names, **options):
    groups = group_band_files([Path(name) for name in names.split()], **options)
    return {found.path.as_posix(): " ".join(file.as_posix() for file in found.files) for found in groups}


@pytest.mark.parametrize(
    "image, files, bands",
    [
        ("s.tif", "s_B02.tif s_B08.tif s_B8A.tif s_B11.tif", "B02 B08 B8A B11"),
        ("s.jp2", "s_B02_10m.jp2 s_B05_20m.jp2", "B02 B05"),
        ("scene/scene.tif", "scene/B2.tif scene/B10.tif", "B2 B10"),
        ("a.png", "a_red.png a_green.png a_blue.png a_yellow.png", "red green blue yellow"),
        ("r1c2_t3.tif", "r1c2_ch1_t3.tif r1c2_ch2_t3.tif", "ch1 ch2"),
        ("p_B02_s1.tif", "p_B02_s1_w1DAPI.tif p_B02_s1_w2GFP.tif", "w1DAPI w2GFP"),
        ("p_s1.tif", "p_s1_w1A1B2C3D4-11.tif p_s1_w29F8E7D6C-22.tif", "w1 w2"),
        ("x/a.tif", "x/red/a.tif x/nir/a.tif", "red nir"),
        ("a.tif", "B02/a.tif B03/a.tif", "B02 B03"),
        ("a.tif", "a_t1.tif a_t1ce.tif a_t2.tif a_flair.tif", "t1 t1ce t2 flair"),
        ("cell.tif", "C1-cell.tif C2-cell.tif", "C1 C2"),
        ("train/p1.TIF", "train_red/red_p1.TIF train_nir/nir_p1.TIF", "red nir"),
    ],
)
def test_band_files_are_grouped_in_band_order(image, files, bands):
    assert group(" ".join(reversed(files.split()))) == {image: files}
    assert name_bands([Path(name) for name in files.split()]) == bands.split()


@pytest.mark.parametrize(
    "names",
    [
        "frame_0000.png frame_0001.png frame_0002.png",
        "img_0000.png img_0001.png",
        "a_frame_0000.png a_frame_0001.png b_frame_0000.png b_frame_0001.png",
        "a_0000.png a_0001.png b_0000.png b_0001.png c_0000.png c_0001.png c_0002.png",
        "s_r0_c0.png s_r0_c1.png s_r1_c0.png s_r1_c1.png",
        "plate_A01.tif plate_B01.tif plate_B02.tif",
        "A01/a.tif B01/a.tif B02/a.tif",
        "a_t1.tif a_t2.tif a_t3.tif",
        "eye_R.png eye_L.png part_A.png part_B.png part_G.png",
        "patch1.png patch2.png batch_1.png batch_2.png",
        "a_ch1.tif b_ch1.tif c_ch2.tif",
    ],
)
def test_frames_tiles_and_wells_are_not_bands(names):
    assert group(names) == {}


def test_the_models_band_count_decides_what_names_leave_open():
    assert group("a_0000.png a_0001.png", bands=2) == {"a.png": "a_0000.png a_0001.png"}
    assert group("a_0000.png a_0001.png a_0002.png", bands=3) == {}
    assert group("a_ch1.png a_ch2.png", bands=1) == {}


def test_an_image_that_lacks_a_band_is_refused():
    *whole, partial = group_band_files(map(Path, ["a_w1.tif", "a_w2.tif", "b_w1.tif", "b_w2.tif", "c_w1.tif"]))
    assert [found.missing for found in whole] == [(), ()]
    with pytest.raises(InputError, match="band w2 is missing"):
        partial.check_complete()


def test_a_dataset_file_declares_and_names_the_bands(tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T1", "1": "T2"}}))
    files = tuple(tmp_path / "imagesTr" / f"slice_{band:04}.png" for band in range(2))
    assert group_band_files(files) == [(tmp_path / "imagesTr" / "slice.png", files, True, (), False)]
    assert name_bands(files) == ["T1", "T2"]
    assert group_band_files(files[:1])[0].missing == ()


def write(path, pixels, step, left=0, **options):
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(step, 0, 500000 + left, 0, -step, 4000000)}
    with rasterio.open(path, "w", "GTiff", *pixels.shape[::-1], 1, dtype=pixels.dtype, **place, **options) as file:
        file.write(pixels, 1)
    return path


def test_coarser_bands_are_resampled_to_the_finest_grid(tmp_path):
    files = [write(tmp_path / "s_B01.tif", PIXELS[0, :20, :28], 20), write(tmp_path / "s_B02.tif", PIXELS[1], 10)]
    (ref,) = list_refs(files[0], band_files=files)
    with rasterio.open(files[0]) as file:
        expected = np.dstack([file.read(1, out_shape=(40, 56)), PIXELS[1]])
    raster = open_raster(ref)
    assert (raster.band_names, raster.spacing.x.value, raster.dtype) == (("B01", "B02"), 10, np.uint16)
    np.testing.assert_array_equal(raster.read(), expected)
    np.testing.assert_array_equal(open_stored(ref).raster.read(Window(3, 5, 9, 8)), expected[3:12, 5:13])


def test_ground_that_a_band_does_not_cover_is_nodata(tmp_path):
    files = [write(tmp_path / "s_B1.tif", PIXELS[0], 10), write(tmp_path / "s_B2.tif", PIXELS[1], 10, left=60)]
    raster = open_raster(list_refs(files[0], band_files=files)[0])
    assert raster.valid(raster.read()).all(axis=0).tolist() == [False] * 6 + [True] * 50
    np.testing.assert_array_equal(raster.read()[:, 6:, 1], PIXELS[1, :, :50])


def test_stacks_of_one_channel_each_are_joined_plane_by_plane(tmp_path):
    files = [tmp_path / "a_w1.tif", tmp_path / "a_w2.tif"]
    for file, stack in zip(files, (PIXELS, PIXELS + 1), strict=True):
        tifffile.imwrite(file, stack, photometric="minisblack")
    refs = list_refs(files[0], "ZYX", files)
    assert [ref.z for ref in refs] == [0, 1, 2]
    np.testing.assert_array_equal(open_raster(refs[2]).read(), np.dstack([PIXELS[2], PIXELS[2] + 1]))
    tifffile.imwrite(files[1], PIXELS[:2], photometric="minisblack")
    with pytest.raises(InputError, match="another number of planes"):
        list_refs(files[0], "ZYX", files)
