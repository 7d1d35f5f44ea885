"""Measurements equal scikit-image's on the whole raster, however the blocks cut the objects."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio import CRS
from scipy import ndimage
from skimage.measure import label, regionprops

from anysize.geometry import Window
from anysize.io.georeference import MapMetadata
from anysize.io.memory import limit_io_memory
from anysize.structures import IGNORE, Schema
from anysize.structures.min_area import MinArea
from anysize.structures.raster import ArrayRaster, Georeference, Quantity, Spacing
from anysize.tasks.object_table import VolumeTable, measure_plane, measure_regions
from anysize.tiling.regions import Regions, find_background, make_class_raster, remove_small_regions
from objects import from_masks

CLASSES = [{"name": name, "value": value} for value, name in enumerate(["background", "pore", "grain"])]
SCHEMA = Schema.model_validate({"classes": CLASSES, "background": 0})
SEEDS = st.integers(0, 10**6)


@pytest.fixture(autouse=True, scope="module")
def _small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("anysize.tiling.regions._BLOCK_SIDE", 13)
        patch.setattr("anysize.analysis.measurements._POINTS_AT_ONCE", 150)
        yield


def draw_classes(seed, size=(30, 41)):
    """Return blobs, specks, rings and lines of the values 0 to 2."""
    rng = np.random.default_rng(seed)
    return ndimage.gaussian_filter(rng.normal(size=(3, *size)), (0, *[rng.uniform(0.7, 3)] * len(size))).argmax(0)


def draw_image(size, spacing=None, seed=0):
    image = ArrayRaster(np.random.default_rng(seed).integers(0, 60000, (*size, 2), np.uint16))
    image.band_names = ("DAPI", None)
    image.spacing = spacing and Spacing(*(Quantity(side, "micron") for side in spacing))
    return image


def to_objects(ids, numbers):
    return from_masks(ids == numbers[:, None, None], numbers % 3, scores=np.full(len(numbers), 0.5))


def assert_intensities(row, region):
    for index, band in enumerate(("DAPI", "2")):
        for name in ("mean", "std", "min", "max"):
            assert row[f"{name}_{band}"] == pytest.approx(region[f"intensity_{name}"][index], rel=1e-7, abs=1e-3)


def assert_equals_regionprops(rows, ids, image, width=1.0, height=1.0):
    regions = regionprops(ids, image.read(), spacing=(height, width))
    for row, region in zip(rows, regions, strict=True):
        top, left, bottom, right = region.bbox
        assert [row[name] for name in ("left", "top", "width", "height")] == [left, top, right - left, bottom - top]
        assert (row["id"], row["area"]) == (region.label, region.num_pixels)
        assert row["touches_border"] == (0 in (top, left) or bottom == ids.shape[0] or right == ids.shape[1])
        assert (row["y"], row["x"]) == pytest.approx(np.divide(region.centroid, (height, width)), abs=0.0051)
        names = ["axis_major_length", "axis_minor_length", "feret_diameter_max", "solidity"]
        for name in [*names, "perimeter"] if width == height else names:
            assert row[name] == pytest.approx(region[name], rel=1e-7, abs=1e-5), name
        assert row["calibrated_area"] == pytest.approx(region.area)
        assert_intensities(row, region)


@settings(max_examples=12, deadline=None)
@given(SEEDS, st.sampled_from([(0.65, 0.65), (0.5, 1.25)]))
def test_objects_that_touch_or_have_several_parts_equal_regionprops(seed, spacing):
    ids = label(draw_classes(seed)) % 11
    image, numbers = draw_image(ids.shape, spacing), np.setdiff1d(ids, 0)
    rows = list(measure_plane(to_objects(ids, numbers), numbers, image, SCHEMA).rows())
    assert_equals_regionprops(rows, ids, image, *spacing)
    assert {row["unit"] for row in rows} == {"um"}


@settings(max_examples=12, deadline=None)
@given(SEEDS)
def test_regions_are_joined_across_blocks(seed):
    classes = draw_classes(seed)
    regions, ids, image = Regions(ArrayRaster(classes), 0), np.zeros_like(classes), draw_image(classes.shape)
    for block in regions.blocks():
        ids[block.window.slices] = np.append(0, block.ids)[block.labels]
    expected = label(classes)
    assert len(np.unique(ids[classes > 0] << 16 | expected[classes > 0])) == regions.count == expected.max()
    table = measure_regions(regions, image, SCHEMA)
    assert_equals_regionprops(table.rows(), ids, image)
    assert [row["class"] for row in table.rows()] == [SCHEMA.names[classes[ids == n][0]] for n in np.setdiff1d(ids, 0)]
    summary = table.summarise()
    assert (summary["count"], summary["count_pore"]) == (expected.max(), label(classes == 1).max())
    assert summary["area_share_grain"] == pytest.approx((classes == 2).mean())


def test_the_perimeter_follows_unequal_pixel_sides():
    ids = np.pad(np.ones((11, 21), int), 3)
    (row,) = measure_plane(to_objects(ids, np.array([1])), np.array([1]), draw_image(ids.shape, (2, 5)), SCHEMA).rows()
    assert row["perimeter"] == 2 * (20 * 2 + 10 * 5)


def test_areas_in_degrees_are_square_metres_at_each_latitude():
    image, classes = ArrayRaster(np.zeros((360, 4), np.uint8)), np.ones((360, 4), np.int8)
    MapMetadata(Georeference(CRS.from_epsg(4326).to_wkt(), (90, 0, -180, 0, -0.5, 90))).apply_to(image)
    classes[:47] = 2
    table = measure_regions(Regions(ArrayRaster(classes), 0), image, SCHEMA)
    arctic, rest = table.rows()
    assert arctic["unit"] == "m"
    assert arctic["calibrated_area"] + rest["calibrated_area"] == pytest.approx(510_065_622e6, rel=1e-5)  # WGS 84
    assert table.summarise()["area_share_grain"] == pytest.approx((1 - np.sin(np.radians(66.5))) / 2, rel=0.01)


def test_nodata_is_a_border_and_no_part_of_shares_or_intensities():
    ids, pixels = np.zeros((20, 20), int), np.full((20, 20, 2), 3, np.float32)
    ids[2:5, 5:8], ids[10:13, 10:13], pixels[:, :5] = 1, 2, np.nan
    image = ArrayRaster(pixels[:, :, :1].copy())
    image.original = ArrayRaster(pixels, nodata=-9999)
    pixels[10, 10, 1], pixels[11, 11, 1], pixels[2:5, 5:8, 1] = -9999, np.nan, np.nan
    table = measure_plane(to_objects(ids, np.array([1, 2])), np.array([1, 2]), image, SCHEMA)
    assert [(row["touches_border"], row["mean_2"], row["min_2"]) for row in table.rows()] == [
        (True, None, None),
        (False, 3, 3),
    ]
    assert table.summarise()["area_share"] == 18 / 300


@pytest.mark.parametrize(("dtype", "mean"), [(np.uint16, 9), (np.float32, 9), (np.uint8, 6)])
def test_a_nodata_value_of_zero_in_one_band_is_left_out_unless_it_is_a_colour(dtype, mean):
    ids, pixels = np.ones((3, 3), int), np.full((3, 3, 3), 9, dtype)
    pixels[0, :, 1] = 0
    (row,) = measure_plane(to_objects(ids, np.array([1])), np.array([1]), ArrayRaster(pixels, nodata=0), SCHEMA).rows()
    assert (row["area"], row["mean_1"], row["mean_2"]) == (9, 9, mean)


@pytest.mark.parametrize("spacing", [(0.5, 0.75, 2.0), (0.5, 0.5)])
def test_volumes_equal_regionprops(spacing):
    ids = label(draw_classes(4, (6, 20, 24)) == 1, connectivity=1)
    volumes, images = VolumeTable(SCHEMA), [draw_image(ids.shape[1:], spacing, z) for z in range(len(ids))]
    for z in (0, *range(len(ids))):
        numbers = np.setdiff1d(ids[z], 0)
        volumes.add(to_objects(ids[z], numbers), numbers, images[z], z, {"track": numbers + 100})
    sides = spacing[::-1] if len(spacing) == 3 else (1, 1, 1)
    regions = regionprops(ids, np.stack([image.read() for image in images]), spacing=sides)
    assert len(regions) > 2
    for row, region in zip(volumes.finish().rows(), regions, strict=True):
        assert (row["id"], row["track"], row["area"]) == (region.label, region.label + 100, region.num_pixels)
        assert (row["unit"], row["class"]) == ("um" if len(spacing) == 3 else "px", SCHEMA.names[region.label % 3])
        assert (row["z"], row["y"], row["x"]) == pytest.approx(np.divide(region.centroid, sides), abs=0.0051)
        assert row["calibrated_volume"] == pytest.approx(region.area)
        for name in ("axis_major_length", "axis_minor_length"):
            assert row[name] == pytest.approx(region[name], abs=1e-5)
        assert row["touches_border"] == (0 in region.bbox[:3] or np.equal(region.bbox[3:], ids.shape).any())
        assert_intensities(row, region)


def sieve(classes, limit, schema=SCHEMA):
    whole = Window(0, 0, *classes.shape)
    blocks = remove_small_regions([(whole, classes)], ArrayRaster(classes), whole, schema, MinArea.parse(limit))
    return next(blocks)[1]


@settings(max_examples=15, deadline=None)
@given(SEEDS, st.integers(0, 60))
def test_exactly_the_small_regions_are_removed(seed, limit):
    classes = draw_classes(seed)
    classes[:3, :7] = IGNORE
    result, before = sieve(classes, str(limit)), label(classes.clip(0))
    is_kept = (np.bincount(before.ravel())[before] >= limit) | (classes <= 0)
    assert np.array_equal(result[is_kept], classes[is_kept])
    assert (np.bincount(label(result.clip(0)).ravel())[1:] >= limit).all()
    assert (result[~is_kept] != IGNORE).all()


@pytest.mark.parametrize(("name", "background"), [("background", 0), ("water", None)])
def test_a_small_region_gets_the_class_around_it(name, background):
    schema = Schema.model_validate({"classes": [{"name": name, "value": 0}, *CLASSES[1:]]})
    assert find_background(schema) == background
    classes = np.zeros((30, 30), np.int16)
    classes[:, 10:] = 2
    expected = classes.copy()
    classes[11:15, 10:15], classes[20:22, 2:4] = 1, 2
    assert np.array_equal(sieve(classes, "21px", schema), expected)


def test_a_large_raster_of_classes_is_kept_on_disk():
    values = np.random.default_rng(0).integers(-1, 3, (1500, 1500), np.int8)
    with limit_io_memory(0):
        raster = make_class_raster(values.shape, SCHEMA)
    for window in (Window(0, 0, 700, 1500), Window(700, 900, 800, 600), Window(700, 0, 800, 900)):
        raster.write(window, values[window.slices])
    assert np.array_equal(raster.read(Window(600, 800, 300, 300))[:, :, 0], values[600:900, 800:1100])


@pytest.mark.parametrize(
    ("text", "value", "dimensions"),
    [
        ("50", 50, 0),
        ("7.5 px", 7.5, 0),
        ("20um2", 2e-11, 2),
        ("20 µm²", 2e-11, 2),
        ("0.5ha", 5000, 2),
        ("2mm^3", 2e-9, 3),
    ],
)
def test_minimum_areas_are_read(text, value, dimensions):
    assert MinArea.parse(text)[1:] == (pytest.approx(value, rel=1e-9, abs=0), dimensions)
