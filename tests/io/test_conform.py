import numpy as np
import pytest

from anysize.errors import InputError
from anysize.io.conversion import conform
from anysize.io.open import as_raster
from anysize.structures import InputSpec
from anysize.structures.raster import ArrayRaster, Georeference

RGB = InputSpec(mean=(120,) * 3, std=(60,) * 3)
GREY = InputSpec(mean=(120,), std=(60,))
NARROW = InputSpec(dtype="uint16", mean=(500,), std=(250,))
PICTURE = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


def conformed(pixels, spec):
    return conform(as_raster(pixels), spec, "scan.tif").read()


def test_an_image_that_fits_is_left_alone():
    raster = as_raster(PICTURE)
    assert conform(raster, RGB, "a") is raster


def test_grey_rgb_and_alpha_are_converted():
    np.testing.assert_array_equal(conformed(PICTURE[:, :, 0], RGB), PICTURE[:, :, [0, 0, 0]])
    np.testing.assert_array_equal(conformed(PICTURE[:, :, [0, 0, 0]], GREY), PICTURE[:, :, :1])
    np.testing.assert_array_equal(conformed(PICTURE[:, :, [0, 1, 2, 0]], RGB), PICTURE)
    np.testing.assert_array_equal(conformed(PICTURE[:, :, :2], GREY), PICTURE[:, :, :1])
    assert conformed(np.array([[[255, 0, 0]]], np.uint8), GREY).item() == 76


@pytest.mark.parametrize("dtype, factor", [("u2", 257), ("u2", 1), ("f4", 1 / 255), ("f8", 1), ("i8", 1)])
def test_usual_ranges_become_eight_bit(dtype, factor):
    np.testing.assert_allclose(conformed(PICTURE.astype(dtype) * factor, RGB), PICTURE, atol=1e-3)


def test_other_depths_are_given_the_models_units():
    grey = PICTURE[:, :, :1]
    np.testing.assert_allclose(conformed(grey, InputSpec(dtype="float32", mean=(0.5,), std=(0.2,))), grey / 255, 1e-6)
    np.testing.assert_allclose(conformed(grey, InputSpec(dtype="uint16", mean=(3e4,), std=(1e4,))), grey * 257.0)
    np.testing.assert_allclose(conformed(grey * 4.0, NARROW), grey * 4.0)


@pytest.mark.parametrize(
    "pixels, spec",
    [
        (PICTURE.astype("u2") * 16, RGB),
        (PICTURE[:, :, 0], NARROW),
        (PICTURE[:, :, 0] / 255, NARROW),
        (PICTURE / 60 - 2, RGB),
        (PICTURE[:, :, [0, 1, 2, 0, 1]], RGB),
        (PICTURE, InputSpec(mean=(1,) * 4, std=(1,) * 4)),
    ],
)
def test_what_is_not_certain_is_refused(pixels, spec):
    with pytest.raises(InputError, match=r"scan\.tif"):
        conformed(pixels, spec)


@pytest.mark.parametrize("spec", [RGB, GREY])
@pytest.mark.parametrize("dtype, factor", [("u1", 1), ("u2", 257)])
def test_gaps_and_georeference_are_kept(spec, dtype, factor):
    place = Georeference(None, (1, 0, 0, 0, -1, 0))
    pixels = np.array([[[0, 0, 0], [1, 0, 0], [200, 200, 200]]], dtype) * factor
    view = conform(ArrayRaster(pixels, place, nodata=0), spec, "a")
    assert view.georeference == place and view.may_have_nodata
    assert view.valid(view.read()).tolist() == [[False, True, True]]
    assert view.read()[0, 2, 0] == pytest.approx(200)
