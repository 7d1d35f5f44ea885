"""How bands, pixel sizes, units and fill values are read from the training images, and matched in other inputs."""

import re
import shlex
from unittest import mock

import cv2
import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

import anysize
from anysize.cli import main

TINY = {"model.backbone.widths": [8, 16], "model.head.width": 8, "augment.crop": 32, "train.batch": 4}
SETTINGS = TINY | {"train.validate_every": 40, "train.lr": 1e-2}


def draw_discs(seed, side=48, radius=7):
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((side, side))
    return np.any([np.hypot(rows - y, columns - x) < radius for x, y in rng.uniform(0.2, 0.8, (2, 2)) * side], axis=0)


def draw_scene(seed, **shape):
    """Return (3, H, W) 12-bit bands and the mask. Only the last band shows the objects."""
    mask, rng = draw_discs(seed, **shape), np.random.default_rng(seed)
    signal = np.stack([draw_discs(seed + 500, **shape), draw_discs(seed + 900, **shape), mask])
    return (600 + 2400 * signal + rng.normal(0, 60, signal.shape)).astype(np.uint16), mask


def geotiff(path, pixels, names=("red", "green", "nir"), metres=0.5, place=0, scale=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = pixels.shape
    transform = rasterio.Affine(metres, 0, 500_000 + 1000 * place, 0, -metres, 4_000_000)
    with rasterio.open(path, "w", "GTiff", width, height, count, "EPSG:32633", transform, pixels.dtype) as file:
        file.write(pixels)
        if names:
            file.descriptions = names
        if scale:
            file.scales, file.offsets = (scale[0],) * count, (scale[1],) * count
    return path


def save_mask(folder, seed, mask):
    (folder / "masks").mkdir(parents=True, exist_ok=True)
    Image.fromarray(mask.astype(np.uint8)).save(folder / "masks" / f"{seed}.png")


def write_scenes(folder, change=lambda seed, pixels: pixels, **options):
    for seed in range(8):
        pixels, mask = draw_scene(seed)
        geotiff(folder / "images" / f"{seed}.tif", change(seed, pixels), place=seed, **options)
        save_mask(folder, seed, mask)
    return folder


def write_plain(folder, draw, count=8):
    """`draw` takes a mask and a generator, and gives the image."""
    (folder / "images").mkdir(parents=True)
    for seed in range(count):
        mask = draw_discs(seed)
        pixels = draw(mask, np.random.default_rng(seed))
        photometric = "rgb" if pixels.ndim == 3 else "minisblack"
        tifffile.imwrite(folder / "images" / f"{seed}.tif", pixels, photometric=photometric)
        save_mask(folder, seed, mask)
    return folder


def train(data, **options):
    return anysize.train(data, model="unet-plain", out=data.parent / "run", steps=40, set=SETTINGS, **options)


def check(data, **options):
    return anysize.check(data, model="unet-plain", pretrained=False, **options)


def run_command(arguments):
    with mock.patch("sys.argv", ["anysize", *arguments]), pytest.raises(SystemExit) as stopped:
        main()
    return stopped.value.code or 0


def measure_iou(model, image, mask, **options):
    found = model.predict(image, **options).labels == 1
    return (found & mask).sum() / (found | mask).sum()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train(write_scenes(tmp_path_factory.mktemp("scenes") / "data"))


PIXELS, MASK = draw_scene(100)


@pytest.mark.parametrize(
    ("dtype", "factor", "scale"),
    [("u2", 16, None), ("f4", 1 / 4095, None), ("u1", 1 / 16, None), ("u2", 5, (0.2, -200.0))],
    ids=["16 bits", "0 to 1", "8 bits", "declared scale"],
)
def test_absolute_values_in_other_units_give_the_same_result(model, tmp_path, dtype, factor, scale):
    assert model.plan.input.normalisation == "fixed"
    pixels = (PIXELS * float(factor) + (1000 if scale else 0)).astype(dtype)
    assert measure_iou(model, geotiff(tmp_path / "a.tif", pixels, scale=scale), MASK) > 0.9


def test_a_dark_tile_is_not_brightened_and_odd_values_are_reported(model, tmp_path, capsys):
    dark = np.random.default_rng(0).normal(600, 60, PIXELS.shape).astype(np.uint16)
    assert not model.predict(geotiff(tmp_path / "dark.tif", dark)).labels.any()
    assert "dark.tif" not in capsys.readouterr().err
    clouded = np.where(MASK, 12_000, PIXELS).astype(np.uint16)
    model.predict(geotiff(tmp_path / "clouded.tif", clouded))
    assert "divided" not in capsys.readouterr().err
    model.predict(geotiff(tmp_path / "odd.tif", PIXELS + 20_000))
    assert re.search(r"Warning: The values of \S*odd.tif are far from", capsys.readouterr().err)


@pytest.mark.parametrize(("dtype", "fill"), [("f4", -9999), ("f4", -3.4e38), ("i2", -32768), ("u2", 65535)])
@pytest.mark.parametrize("rows", [1, 30], ids=["few", "many"])
def test_an_undeclared_fill_value_is_nodata(model, tmp_path, dtype, fill, rows):
    def add_fill(seed, pixels):
        pixels = pixels.astype(dtype)
        pixels[:, :rows, :32] = fill
        return pixels

    spec = check(write_scenes(tmp_path / "data", add_fill)).plan.input
    assert spec.std == pytest.approx(model.plan.input.std, rel=0.4)
    labels = model.predict(geotiff(tmp_path / "a.tif", add_fill(0, PIXELS))).labels
    is_filled = add_fill(0, PIXELS)[0] != PIXELS[0]
    assert (labels[is_filled] > 1).all()
    assert (labels == MASK)[~is_filled].mean() > 0.97


def test_saturated_objects_are_not_nodata(tmp_path):
    data = write_plain(tmp_path, lambda mask, rng: np.where(mask, 65535, rng.normal(900, 50, mask.shape)).astype("u2"))
    assert check(data).plan.input.mean[0] > 5000


def test_extreme_pixels_do_not_set_the_statistics(model, tmp_path):
    def add_spikes(seed, pixels):
        pixels = pixels.astype(np.float32)
        pixels[:, 5, 5] = 1e9
        return pixels

    assert check(write_scenes(tmp_path, add_spikes)).plan.input.std == pytest.approx(model.plan.input.std, rel=0.2)


def test_training_files_in_other_units_are_converted(model, tmp_path):
    checked = check(write_scenes(tmp_path, lambda seed, pixels: pixels * (16 if seed < 3 else 1)))
    assert checked.plan.input.mean == pytest.approx(model.plan.input.mean, rel=0.05)
    assert [len(finding["files"]) for finding in checked["findings"] if "divided by 16" in finding["message"]] == [3]


def test_a_missing_band_is_refused_by_name_with_a_remedy_that_works(model, tmp_path, capsys):
    image = geotiff(tmp_path / "a.tif", PIXELS[::-1], ("B08", "green", "red"))
    command = ["predict", str(model.folder), str(image), "--out", str(tmp_path / "out")]
    assert run_command(command) == 2
    message = " ".join(capsys.readouterr().err.split())
    assert "no band named nir" in message
    assert run_command(command + shlex.split(re.search(r"--bands [\d,]+", message)[0])) == 0
    assert (tifffile.imread(tmp_path / "out/a.tif") == MASK).mean() > 0.98


def test_generic_names_carry_no_meaning(model, tmp_path):
    assert measure_iou(model, geotiff(tmp_path / "a.tif", PIXELS, ("Band 3", "Band 2", "Band 1")), MASK) > 0.9
    assert (
        check(write_scenes(tmp_path / "data", names=("Channel 1", "Channel 2", "Band 3"))).plan.input.band_names == ()
    )


def test_a_model_of_selected_bands_takes_whole_files_or_only_those_bands(tmp_path):
    data = write_scenes(tmp_path / "data", names=())
    model = train(data, bands="3,1")
    assert model.plan.input.channels == 2
    for pixels, options in ((PIXELS, {}), (PIXELS[[2, 0]], {}), (PIXELS[[0, 2]], {"bands": [2, 1]})):
        assert measure_iou(model, geotiff(tmp_path / "a.tif", pixels, ()), MASK, **options) > 0.9
    assert model.evaluate(data).miou > 90
    reversed_data = write_scenes(tmp_path / "other", lambda seed, pixels: pixels[::-1, ::1] + 1, names=())
    assert model.evaluate(reversed_data, bands="1,3").miou > 90
    with pytest.raises(anysize.InputError, match="no band '4'"):
        model.predict(tmp_path / "a.tif", bands="4,1")


def test_one_colour_file_does_not_decide_the_bands(tmp_path):
    data = write_plain(tmp_path, lambda mask, rng: rng.normal(80 + 90 * mask, 9).astype(np.uint8))
    tifffile.imwrite(data / "images/0.tif", np.dstack([tifffile.imread(data / "images/0.tif")] * 3))
    assert check(data)["channels"] == 1


def test_mixed_pixel_sizes_train_at_the_typical_one(model, tmp_path):
    for seed in range(8):
        factor = 4 if seed < 3 else 1
        pixels, mask = draw_scene(seed, side=48 * factor, radius=7 * factor)
        geotiff(tmp_path / "data/images" / f"{seed}.tif", pixels, metres=0.5 / factor, place=seed)
        save_mask(tmp_path / "data", seed, mask)
    mixed, uniform = check(tmp_path / "data"), check(model.folder.parent / "data")
    assert mixed.plan.input.pixel_size == "0.5m"
    assert mixed.plan.augment.crop == uniform.plan.augment.crop
    assert check(tmp_path / "data", pixel_size="30 cm").plan.input.pixel_size == "0.3m"


def test_rescaling_is_said_once_and_scale_replaces_it(model, tmp_path, capsys):
    fine = np.stack([cv2.resize(band, None, None, 4, 4) for band in PIXELS])
    inputs = [geotiff(tmp_path / f"{name}.tif", fine, metres=0.125) for name in "ab"]
    model.predict_files(inputs, tmp_path / "out")
    assert capsys.readouterr().err.count("rescaled to the model's pixel size, 0.5m") == 1
    assert tifffile.imread(tmp_path / "out/b.tif").shape == fine.shape[1:]

    def get_scores(metres, **options):
        return model.predict(geotiff(tmp_path / "c.tif", fine, metres=metres), scores=True, **options).scores

    np.testing.assert_array_equal(get_scores(0.125), get_scores(0.5, scale=0.25))
    np.testing.assert_array_equal(get_scores(0.125), get_scores(3, pixel_size="12.5cm"))
    np.testing.assert_array_equal(get_scores(0.125, scale=1), get_scores(0.5))
    np.testing.assert_array_equal(get_scores(0.51), get_scores(0.5))


@pytest.mark.parametrize(
    ("metadata", "said"),
    [({}, "No pixel size"), ({"unit": "inch"}, "pixel size"), ({"unit": "um"}, "too far from the model's 0.5m")],
    ids=["none", "placeholder", "microscope"],
)
def test_a_pixel_size_that_cannot_be_used_is_reported_and_ignored(model, tmp_path, capsys, metadata, said):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, imagej=True, resolution=(1, 1), metadata={"axes": "CYX"} | metadata)
    assert measure_iou(model, tmp_path / "a.tif", MASK) > 0.9
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("size", ["0.65", "0um", "3 parsecs", "500km"])
def test_a_wrong_pixel_size_option_is_refused(model, size):
    with pytest.raises(anysize.InputError, match=f"--pixel-size {size}"):
        model.predict(PIXELS, pixel_size=size)


def draw_fluorescence(mask, rng):
    return rng.uniform(0.2, 1) * rng.normal(10 + 200 * mask, 2)


KINDS = {
    "fluorescence": ("image", lambda mask, rng: (16 * draw_fluorescence(mask, rng)).astype("u2")),
    "8-bit fluorescence": ("image", lambda mask, rng: draw_fluorescence(mask, rng).astype("u1")),
    "bright field": ("image", lambda mask, rng: rng.normal(9000 - 5000 * mask, 200).astype("u2")),
    "photograph": ("fixed", lambda mask, rng: rng.normal(120 + 60 * mask, 15).astype("u1")),
    "CT": ("fixed", lambda mask, rng: rng.normal(-800 + 900 * mask, 30).astype("i2")),
    "kelvin": ("fixed", lambda mask, rng: rng.normal(290 + 15 * mask, 1).astype("f4")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_normalisation_suits_the_kind_of_image_and_can_be_set(tmp_path, kind):
    expected, draw = KINDS[kind]
    plan = check(write_plain(tmp_path, draw)).plan
    assert plan.input.normalisation == expected
    assert plan.reasons["input.normalisation"]
    other = "fixed" if expected == "image" else "image"
    assert check(tmp_path, set={"input.normalisation": other}).plan.input.normalisation == other


def test_labels_that_follow_absolute_values_keep_them(tmp_path):
    """The label is whatever is above 30 degrees, and the warmest spot of some images is below that."""
    (tmp_path / "images").mkdir()
    for seed in range(10):
        warmth = cv2.GaussianBlur(1.0 * draw_discs(seed), (0, 0), 3)
        celsius = 5 + 2.5 * seed + 25 * warmth + np.random.default_rng(seed).normal(0, 0.2, warmth.shape)
        tifffile.imwrite(tmp_path / "images" / f"{seed}.tif", celsius.astype(np.float32))
        save_mask(tmp_path, seed, celsius > 30)
    plan = check(tmp_path).plan
    assert plan.input.normalisation == "fixed"
    assert "tell the classes apart" in plan.reasons["input.normalisation"]


def test_an_empty_bright_field_stays_empty(tmp_path):
    draw = KINDS["bright field"][1]
    model, rng = train(write_plain(tmp_path / "data", draw)), np.random.default_rng(0)
    assert measure_iou(model, draw(MASK, rng) * 4, MASK) > 0.9
    assert not model.predict(draw(np.zeros_like(MASK), rng) * 4).labels.any()


@pytest.mark.parametrize(
    ("bits", "background", "is_jittered"), [(8, 10, False), (16, 10, False), (8, 120, True)], ids=str
)
def test_only_photographs_get_colour_jitter(tmp_path, bits, background, is_jittered):
    def draw(mask, rng):
        pixels = rng.normal(background + np.dstack([mask, mask.T, mask[::-1]]) * 100, 2)
        return (pixels * 2 ** (bits - 8)).astype(f"uint{bits}")

    augment = check(write_plain(tmp_path, draw)).plan.augment
    assert (augment.hue > 0, augment.saturation != (1, 1)) == (is_jittered, is_jittered)
