import cv2
import numpy as np
import pytest

from anysize.geometry import Window
from anysize.io import filters
from anysize.io.filters import apply_filters
from anysize.structures.raster import ArrayRaster
from anysize.structures.schema import ImageFilter


@pytest.mark.parametrize("seed", range(24))
def test_clahe_equals_opencvs_in_any_window(seed, monkeypatch):
    monkeypatch.setattr(filters, "_BLOCK_SIDE", 37)
    rng = np.random.default_rng(seed)
    grid = rng.integers(1, 9, 2)
    # The grid divides both sides, one side, or by chance.
    size = np.where([seed % 3 < 2, seed % 3 < 1], grid * rng.integers(1, 12, 2), rng.integers(1, 90, 2))
    image = rng.normal(100, rng.uniform(1, 60), (*size, 2)).clip(0, 255).astype(np.uint8)
    limit = float(rng.choice([0.5, 2, 4, 40]))
    expected = np.dstack([cv2.createCLAHE(limit, grid[::-1].tolist()).apply(band) for band in cv2.split(image)])
    result = apply_filters(ArrayRaster(image), [ImageFilter(clahe=limit, grid=grid.tolist())])
    window = Window.between(*rng.integers(size).tolist(), *size.tolist())
    assert np.array_equal(result.read(), expected)
    assert np.array_equal(result.read(window), expected[window.slices])


@pytest.mark.parametrize("nodata", [255, None])
def test_no_pixel_becomes_nodata_or_stops_being_it(nodata):
    pixels = np.random.default_rng(0).integers(200, 256, (20, 20, 1), np.uint8)
    image = ArrayRaster(pixels if nodata else np.where(pixels == 255, np.float32("nan"), pixels), nodata=nodata)
    result = apply_filters(image, [ImageFilter(clahe=40, grid=2)])
    assert np.array_equal(result.valid(result.read()), pixels[:, :, 0] < 255)
    assert np.nanmin(result.read()) < 50
