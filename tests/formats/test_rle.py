"""Masks from polygons and run lengths, against pycocotools and GDAL."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rasterio.features import rasterize

from annotating import listed_runs, packed_runs, reference_mask
from anysize.formats.coco import decode_rle
from anysize.formats.rle import RLE, difference, union
from anysize.formats.shapes import Polygons
from anysize.geometry import Window
from anysize.io.views import ResizedRaster
from anysize.structures.raster import ArrayRaster

seeds = st.integers(0, 1 << 32)


def random_mask(rng, size=None):
    return rng.random(size or tuple(rng.integers(1, 40, 2))) < rng.choice([0, 0.02, 0.5, 0.98, 1])


@pytest.mark.parametrize("decimals", [0, 1, 6])
def test_polygons_give_the_pixels_of_pycocotools(decimals):
    rng = np.random.default_rng(decimals)
    for _ in range(200):
        size = tuple(rng.integers(1, 200, 2).tolist())
        rings = [rng.uniform(-30, 230, (rng.integers(3, 9), 2)).round(decimals) for _ in range(rng.integers(1, 4))]
        expected = reference_mask([ring.ravel().tolist() for ring in rings], size)
        spans = Polygons.from_rings(rings).to_rle(size)
        assert np.array_equal(spans.decode(Window.of(size)), expected)
        assert spans.area == expected.sum()


@given(seeds)
def test_exact_polygons_with_holes_give_the_pixels_of_gdal(seed):
    rng = np.random.default_rng(seed)
    rings = [rng.uniform(-5, 55, (rng.integers(3, 8), 2)) for _ in range(2)]
    shape = {"type": "Polygon", "coordinates": [[*ring.tolist(), ring[0].tolist()] for ring in rings]}
    mask = Polygons([rings], by_centre=True).to_rle((40, 50)).decode(Window.of((40, 50)))
    assert np.array_equal(mask, rasterize([shape], (40, 50)).astype(bool))


def test_a_polygon_on_a_terapixel_image_is_held_in_its_box():
    ring = np.array([[0, 0], [30, 0], [30, 20], [0, 20]]) + 900_000.0
    spans = Polygons.from_rings([ring]).to_rle((1_000_000, 1_000_000))
    assert (spans.window, spans.area, len(spans.columns)) == (Window(900_000, 900_000, 20, 30), 600, 30)


@given(seeds, st.sampled_from([listed_runs, packed_runs]))
def test_run_lengths_read_back(seed, spelling):
    mask = random_mask(np.random.default_rng(seed))
    assert np.array_equal(decode_rle(spelling(mask), None).to_rle(mask.shape).decode(Window.of(mask.shape)), mask)


@given(seeds)
def test_spans_combine_and_stretch_as_pixels_do(seed):
    rng = np.random.default_rng(seed)
    first = random_mask(rng)
    second, size = random_mask(rng, first.shape), tuple(rng.integers(1, 60, 2).tolist())
    own, other, whole = RLE.from_mask(first), RLE.from_mask(second), Window.of(first.shape)
    assert np.array_equal(union([own, other]).decode(whole), first | second)
    assert np.array_equal(difference(own, other).decode(whole), first & ~second)
    stretched = ResizedRaster(ArrayRaster(first), size).read()[:, :, 0]
    assert np.array_equal(own.resize(first.shape, size).decode(Window.of(size)), stretched)
