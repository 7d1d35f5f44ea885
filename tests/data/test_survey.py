from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from fixtures_data import SIZE, finding, labels_of, opened, picture, save, truth, truths, values_of, write_set


def test_counts_anchors_widths_and_normalisation(tmp_path):
    dataset = opened(write_set(tmp_path))
    numbers = [int(record.image.stem) for record in dataset.splits["train"]]
    pixels = np.stack([picture(number) for number in numbers]).reshape(-1, 3)
    np.testing.assert_allclose(dataset.survey.input.mean, pixels.mean(axis=0))
    np.testing.assert_allclose(dataset.survey.input.std, pixels.std(axis=0))
    np.testing.assert_array_equal(dataset.survey.class_pixels["train"], np.bincount(truths()[numbers].ravel()))
    assert dataset.survey.class_widths[1] == pytest.approx(11, rel=0.1)  # Twice a disc's area over its outline.
    for record, again, number in zip(dataset.splits["train"], opened(tmp_path).splits["train"], numbers, strict=True):
        for index in range(3):
            assert truth(number)[tuple(record.class_locations[index].T)].tolist() == [index] * 16
            np.testing.assert_array_equal(record.class_locations[index], again.class_locations[index])


def test_a_large_pair_is_surveyed_by_window(tmp_path, monkeypatch):
    monkeypatch.setattr("anysize.io.views.WHOLE_BYTES", 0)
    mask = np.zeros((1100, 4300), np.uint8)
    mask[100:1000, 2000:4200] = 9
    for split in ("train", "val"):
        save(tmp_path / split / "a.tif", mask + (split == "val"), tile=(256, 256))
        save(tmp_path / split / "a_mask.tif", mask, tile=(256, 256))
    dataset = opened(tmp_path)
    (record,) = dataset.splits["train"]
    assert dataset.survey.class_pixels["train"][1] == 900 * 2200
    assert mask[tuple(record.class_locations[1].T)].tolist() == [9] * 48
    assert [dataset.open(record)[0].memory_bytes, dataset.open(record)[1].semantic.memory_bytes] == [0, 0]


def test_threads_share_what_was_decoded(tmp_path):
    dataset = opened(write_set(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        assert len(
            {(image, labels.semantic) for image, labels in pool.map(dataset.open, dataset.splits["train"] * 9)}
        ) == len(dataset.splits["train"])


def test_grey_rgb_and_rgba_are_unified(tmp_path):
    def image(number):
        return (
            np.dstack([picture(0), np.full(SIZE, 255, np.uint8)])
            if number == 0
            else picture(number, bands=3 - number % 2 * 2)
        )

    dataset = opened(write_set(tmp_path, image=image))
    assert {dataset.open(record)[0].read().shape for own in dataset.splits.values() for record in own} == {(*SIZE, 3)}
    assert (len(finding(dataset, "as grey").files), len(finding(dataset, "as RGBA").files)) == (2, 1)
    assert opened(tmp_path, channels=1).survey.input.channels == 1


@pytest.mark.parametrize("bands", [2, 4, 16])
def test_narrow_deep_bands_are_kept(tmp_path, bands):
    write_set(tmp_path, image=lambda number: picture(number, bands=bands) + np.uint16(30_000), image_suffix="tif")
    spec = opened(tmp_path).survey.input
    assert (spec.dtype, spec.channels) == ("uint16", bands)
    np.testing.assert_allclose([spec.mean, spec.std], [[30_127.5] * bands, [73.9] * bands], atol=2)


@pytest.mark.parametrize("gap, dtype", [(np.nan, "f4"), (-9999, "i2")])
def test_gaps_are_left_out(tmp_path, gap, dtype):
    write_set(tmp_path, image_suffix="tif")
    for number in range(5):
        pixels = picture(number).astype(dtype)
        pixels[:10] = gap
        save(tmp_path / "images" / f"{number}.tif", pixels, photometric="rgb", extratags=[(42113, "s", 0, "-9999")])
    dataset = opened(tmp_path)
    np.testing.assert_allclose(dataset.survey.input.mean, 127.5, atol=2)
    assert sum(pixels.sum() for pixels in dataset.survey.class_pixels.values()) == 5 * 50 * 80
    assert len(finding(dataset, "nodata").files) == 5


@pytest.mark.parametrize("view", ["upright", "stored"])
def test_exif_is_settled_by_the_masks_size_and_else_as_the_others_were(tmp_path, view):
    for number, (orientation, turns) in enumerate([(6, 1), (8, -1), (6, 1), (3, 2), (1, 0)]):
        exif = Image.Exif()
        exif[0x0112] = orientation
        save(tmp_path / "images" / f"{number}.jpg", np.rot90(picture(number), turns), exif=exif)
        save(tmp_path / "masks" / f"{number}.png", np.rot90(truth(number), turns * (view == "stored")))
    dataset = opened(tmp_path)
    np.testing.assert_array_equal(labels_of(dataset), truths())
    assert len(finding(dataset, f"fit the {view} view").files) == 3


def test_masks_of_other_sizes_and_damaged_files(tmp_path):
    write_set(tmp_path, count=9)
    save(tmp_path / "masks" / "0.png", truth(0).repeat(3, 0).repeat(3, 1))
    save(tmp_path / "masks" / "5.png", truth(5)[:, :60])
    save(tmp_path / "images" / "6.png", picture(6, bands=5)[:, :, :3])
    (tmp_path / "images" / "6.png").write_bytes((tmp_path / "images" / "6.png").read_bytes()[:900])
    (tmp_path / "masks" / "7.png").write_bytes(b"")
    (tmp_path / "images" / "8.png").unlink()
    save(tmp_path / "images" / "8.tif", picture(8, bands=5))
    dataset = opened(tmp_path)
    np.testing.assert_array_equal(labels_of(dataset), truths())
    assert finding(dataset, "scaled").files == ("images/0.png",)
    assert "60x80" in finding(dataset, "60x60").message
    assert [finding(dataset, name).level for name in ("6.png", "7.png", "8.tif")] == ["error"] * 3


def test_single_pixels_and_strips(tmp_path):
    for number, size in enumerate([(1, 1), (1, 300), (300, 1), (2, 2), (9, 9)]):
        save(tmp_path / "images" / f"{number}.png", Image.fromarray(picture(number, size)))
        save(tmp_path / "masks" / f"{number}.png", Image.fromarray(picture(number, size)[:, :, 0] % 3))
    dataset = opened(tmp_path)
    assert values_of(dataset) == [0, 1, 2]
    assert sum(pixels.sum() for pixels in dataset.survey.class_pixels.values()) == 686


@pytest.mark.parametrize("name, found, dtype", [("membrane", 12, "uint8"), ("buildings", 1, "uint16")])
def test_real_data(shared, name, found, dtype):
    dataset = opened(shared / "data" / name)
    assert (dataset.found, values_of(dataset), dataset.survey.input.dtype) == ({"train": found}, [0, 255], dtype)
