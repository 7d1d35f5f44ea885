import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anysize.data import warp
from anysize.data.augment import AugmentSettings, jitter
from anysize.data.open import open_dataset
from anysize.data.sampling import Sampler
from anysize.data.warp import warp_image
from anysize.formats.settings import DataSettings
from anysize.geometry import Transform, Window
from anysize.structures import IGNORE, InputSpec
from anysize.structures.raster import ArrayRaster
from drawn import noise, write_discs


def coordinates(size):
    """An image whose two bands are each pixel's own centre, (x, y)."""
    return ArrayRaster(np.stack(np.indices(size)[::-1], axis=-1).astype(np.float32) + 0.5)


@given(st.integers(20, 300), st.integers(20, 300), st.floats(-180, 180), st.booleans())
def test_a_warped_pixel_comes_from_where_the_frame_says(height, width, degrees, flip):
    frame = Transform.identity((131, 157)).resize((height, width)).rotate(degrees, (width / 2, height / 2))
    frame = (frame.flip() if flip else frame).crop(Window(3, -2, 40, 50))
    pixels, valid = warp_image(coordinates((131, 157)), frame)
    expected = frame.to_source(np.stack(np.indices(frame.canvas)[::-1], axis=-1) + 0.5)
    inner = valid & (expected > 16).all(axis=-1) & (expected < (141, 115)).all(axis=-1)
    np.testing.assert_allclose(pixels[inner], expected[inner], atol=0.15)


@pytest.mark.parametrize("size", [(33, 41), (17, 70), (200, 190)])
def test_tiles_get_the_pixels_of_the_whole(size, monkeypatch):
    image, frame = ArrayRaster(noise(100, 123, 5)), Transform.identity((100, 123)).resize(size)
    whole, _ = warp_image(image, frame)
    window = Window(5, 9, 11, 30)
    np.testing.assert_allclose(warp_image(image, frame.crop(window))[0], whole[window.slices], atol=8)
    monkeypatch.setattr(warp, "_OPENCV_SIDE_LIMIT", 25)
    monkeypatch.setattr(warp, "buffer_bytes", lambda: 1200)
    np.testing.assert_allclose(warp_image(image, frame)[0], whole, atol=8)


@pytest.mark.parametrize("bands", [2, 3, 6])
def test_a_band_is_warped_alike_however_many_others_there_are(bands):
    pixels, frame = noise(40, 50, bands), Transform.identity((40, 50)).resize((53, 71))
    alone = [warp_image(ArrayRaster(pixels[:, :, band]), frame)[0] for band in range(bands)]
    np.testing.assert_allclose(warp_image(ArrayRaster(pixels), frame)[0], np.dstack(alone), atol=1e-3)


def test_shrinking_averages():
    stripes = np.tile(np.array([[0, 0, 0, 200]], np.uint8), (16, 8))
    pixels, _ = warp_image(ArrayRaster(stripes), Transform.identity((16, 32)).resize((4, 8)))
    np.testing.assert_allclose(pixels, 50)


def test_nodata_does_not_bleed():
    pixels = np.full((20, 20), 5, np.float32)
    pixels[:, 10:] = -9999
    pixels[0, 0] = np.nan
    warped, valid = warp_image(ArrayRaster(pixels, nodata=-9999), Transform.identity((20, 20)).resize((30, 30)))
    assert valid[5:, :15].all() and not valid[:, 15:].any()
    np.testing.assert_allclose(warped[valid], 5, atol=1e-3)


def test_jitter_stays_near_narrow_16_bit_data():
    spec = InputSpec(dtype="uint16", mean=(30000,), std=(10,))
    settings = AugmentSettings(brightness=0.5, contrast=(0.5, 1.5))
    results = [jitter(np.full((2, 2, 1), 30010.0), spec, settings, np.random.default_rng(seed)) for seed in range(30)]
    assert 30000 <= np.min(results) < np.max(results) <= 30020


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    data = DataSettings(path=str(write_discs(tmp_path_factory.mktemp("discs"), size=(90, 120))))
    dataset = open_dataset(data)

    def make(seed=0, scale=1.0, **augment):
        settings = data.model_copy(update={"scale": scale})
        return Sampler(dataset, settings, AugmentSettings(**augment), dataset.survey.input, seed)

    make.spec = dataset.survey.input
    return make


@pytest.mark.parametrize("scale", [0.4, 1.0, 1.7])
def test_labels_stay_on_their_pixels(sampler, scale):
    draw = sampler(scale=scale, crop="48x64", scale_range=(0.7, 1.4), vertical_flip=0.5, transpose=0.5, rotate=0.5)
    for counter in range(12):
        sample = draw.sample(counter)
        labels = sample.labels.class_indices()
        assert sample.image.shape == (1, 48, 64)
        np.testing.assert_array_equal(labels == IGNORE, ~sample.valid)
        assert not sample.image[:, ~sample.valid].any()
        seen = np.digitize(sample.image[0] * sampler.spec.std[0] + sampler.spec.mean[0], (75, 170))
        assert (seen == labels)[sample.valid].mean() > 0.93


def test_a_sample_depends_only_on_seed_and_counter(sampler):
    first, second = (sampler(crop=32, brightness=0.5, class_centred=0.5) for _ in range(2))
    first.sample(3)
    np.testing.assert_array_equal(first.sample(700).image, second.sample(700).image)
    assert not np.array_equal(first.sample(700).image, sampler(seed=1, crop=32).sample(700).image)


@pytest.mark.parametrize("balance", [{"class_centred": 1}, {"max_class_share": 0.75}])
def test_balanced_crops_hold_less_background(sampler, balance):
    def background(draw):
        return np.mean([draw.sample(counter).labels.class_indices() == 0 for counter in range(60)])

    assert background(sampler(crop=16, **balance)) < background(sampler(crop=16)) - 0.15


def test_extra_changes_keep_labels_on_their_pixels_and_may_empty_the_crop(sampler):
    ranges = {
        "shear_x": (-40, 40),
        "shear_y": (-40, 40),
        "zoom": (0.6, 1.5),
        "shift_x": (-0.4, 0.4),
        "blur": (0.2, 0.4),
    }
    draw = sampler(crop="48x64", extra=[{"probability": 1, **ranges}])
    for counter in range(8):
        sample = draw.sample(counter)
        labels = sample.labels.class_indices()
        brightness = [np.median(sample.image[0][labels == label]) for label in np.unique(labels[sample.valid])]
        nearest = np.abs(sample.image[0, :, :, None] - brightness).argmin(axis=2)
        assert (np.unique(labels[sample.valid])[nearest] == labels)[sample.valid].mean() > 0.93
        assert np.array_equal(sample.image, draw.sample(counter).image)
    gone = sampler(crop=128, extra=[{"probability": 1, "shift_x": (1, 1), "clahe": (2, 2)}]).sample(0)
    assert not gone.valid.any()
    assert not gone.labels.labelled_mask().any()


def test_filters_apply_to_the_whole_image_before_it_is_cropped(sampler):
    plain = sampler(crop="90x120", flip=0).sample(0)
    image = (plain.image[0] * sampler.spec.std[0] + sampler.spec.mean[0]).round().astype(np.uint8)
    draw = sampler(crop="90x120", flip=0, filters=[{"clahe": 2}])
    record, transform, rng = draw.place(0)
    window = Window(20, 30, 40, 50)
    crop = draw.render(record, transform.crop(window), rng).image[0] * sampler.spec.std[0] + sampler.spec.mean[0]
    np.testing.assert_allclose(crop, cv2.createCLAHE(2).apply(image)[window.slices], atol=0.01)
