import numpy as np
import pytest
import rasterio
from PIL import Image

import anysize
from drawn import noise, random_model


def save(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(20, 30, 3, seed=seed)).save(path)
    return path


def names(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".anysize" not in path.parts)
    return sorted(path.relative_to(folder).as_posix() for path in files if path.suffix != ".csv")


def test_folders_keep_their_structure_and_no_output_replaces_another(tmp_path):
    model = random_model(tmp_path)
    for seed, name in enumerate(["a.jpg", "a.png", "sub/b.v2.bmp", "sub/größe.tif"]):
        save(tmp_path / "in" / name, seed)
    model.predict_files(tmp_path / "in", tmp_path / "out")
    assert names(tmp_path / "out") == ["a.jpg.png", "a.png.png", "sub/b.v2.png", "sub/größe.tif"]
    for name in ("a.jpg", "a.png"):
        written = np.asarray(Image.open(tmp_path / "out" / f"{name}.png"))
        np.testing.assert_array_equal(written, model.predict(tmp_path / "in" / name).labels)


def test_a_pattern_and_an_output_folder_inside_the_input(tmp_path):
    model = random_model(tmp_path)
    save(tmp_path / "in/x/a.png"), save(tmp_path / "in/y/a.png"), save(tmp_path / "in/y/b.jpg")
    for _ in range(2):
        model.predict_files(str(tmp_path / "in/**/*.png"), tmp_path / "in/out")
        assert names(tmp_path / "in/out") == ["x/a.png", "y/a.png"]


def test_a_file_beside_the_inputs_makes_the_output_take_the_whole_name(tmp_path):
    files = [save(tmp_path / "a.jpg"), save(tmp_path / "a.png")]
    before = [path.read_bytes() for path in files]
    for source in files * 2:
        assert random_model(tmp_path).predict_files(source, tmp_path) == [tmp_path / f"{source.name}.png"]
    assert [path.read_bytes() for path in files] == before


def test_inputs_of_one_name_are_told_apart_by_their_folders(tmp_path):
    inputs = [save(tmp_path / name) for name in ("x/in/a.png", "y/in/a.png", "z/a.png", "z/b.png")]
    random_model(tmp_path).predict_files(inputs, tmp_path / "out")
    assert names(tmp_path / "out") == ["b.png", "x/in/a.png", "y/in/a.png", "z/a.png"]


def test_a_damaged_input_is_reported_after_the_rest_are_done(tmp_path):
    save(tmp_path / "in/b.png")
    (tmp_path / "in/a.png").write_bytes((tmp_path / "in/b.png").read_bytes()[:200])
    with pytest.raises(anysize.InputError, match=r"1 of 2 inputs.*a\.png"):
        random_model(tmp_path).predict_files(tmp_path / "in", tmp_path / "out")
    assert names(tmp_path / "out") == ["b.png"]


@pytest.mark.parametrize(
    ("values", "encoding", "mode"),
    [
        ((0, 300, 60000), "values", "I;16"),
        (((0, 0, 0), (255, 0, 0), (9, 9, 200)), "colours", "RGB"),
        ((0, 4, 9), "palette", "P"),
    ],
)
def test_masks_hold_the_datasets_own_values(tmp_path, values, encoding, mode):
    model = random_model(tmp_path, values, labels__encoding=encoding)
    (mask,) = model.predict_files(save(tmp_path / "a.png"), tmp_path / "out")
    with Image.open(mask) as written:
        assert written.mode == mode
        np.testing.assert_array_equal(written, np.array(values)[model.predict(tmp_path / "a.png").indices])


def test_a_geotiff_keeps_its_place_and_its_gaps(tmp_path):
    pixels = np.maximum(noise(3, 40, 50), 1)
    pixels[:, :10] = 0
    place = {"crs": "EPSG:32616", "transform": rasterio.Affine(0.5, 0, 7e5, 0, -0.5, 3e6)}
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 50, 40, 3, dtype="uint8", nodata=0, **place) as file:
        file.write(pixels)
    model = random_model(tmp_path, (0, 255))
    mask, scores, overlay = model.predict_files(tmp_path / "a.tif", tmp_path / "out", overlay=True, scores=True)
    with rasterio.open(mask) as file:
        assert (file.crs, file.transform) == (place["crs"], place["transform"])
        labels = file.read(1, masked=True)
    assert labels.mask[:10].all() and not labels.mask[10:].any()
    assert set(np.unique(labels.data[10:])) == {0, 255}
    with rasterio.open(scores) as file:
        shares = file.read()
    assert np.isnan(shares[:, :10]).all()
    np.testing.assert_allclose(shares[:, 10:].sum(axis=0), 1, atol=1e-5)
    np.testing.assert_array_equal(255 * shares[:, 10:].argmax(axis=0), labels.data[10:])
    assert Image.open(overlay).size == (50, 40)


def test_an_overlay_tints_all_but_the_background(tmp_path):
    image = noise(20, 30, 3)
    result = random_model(tmp_path, labels__background=0).predict(image)
    np.testing.assert_array_equal((result.overlay() == image).all(axis=2), result.labels == 0)
