"""Positions and pixel sizes, with GDAL as the reference."""

import os

import numpy as np
import pytest
import rasterio
import rasterio.warp
import tifffile
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from anysize.errors import InputError
from anysize.io.open import list_refs, open_raster, open_source
from anysize.structures.raster import Quantity

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 56), np.uint8)
UTM = rasterio.CRS.from_epsg(32633)
WORLD = "0.5\n0.1\n0.2\n-0.5\n500000.35\n3999999.8\n"
TRANSFORM = (0.5, 0.2, 500000, 0.1, -0.5, 4000000)


def write(path, driver="GTiff", **options):
    with rasterio.open(path, "w", driver, 56, 40, 1, dtype="uint8", **options) as file:
        file.write(PIXELS, 1)
    return path


@pytest.mark.parametrize("is_old_folder", [False, True])
@pytest.mark.parametrize(
    "name, world",
    [
        ("png", "pgw"),
        ("png", "PNGW"),
        ("JPG", "jgw"),
        ("jpeg", "Jgw"),
        ("tif", "tiffw"),
        ("tiff", "tfw"),
        ("bmp", "WLD"),
    ],
)
def test_a_world_file_and_its_projection_place_any_picture(tmp_path, name, world, is_old_folder):
    path = tmp_path / f"a.b.{name}"
    Image.fromarray(PIXELS).save(path)
    if is_old_folder:
        os.utime(tmp_path, (1000, 1000))
    assert open_raster(path).georeference is None
    (tmp_path / f"a.b.{world}").write_text(WORLD)
    (tmp_path / "a.b.PRJ").write_text(UTM.to_wkt(version="WKT1_ESRI"))
    if is_old_folder:
        os.utime(tmp_path, (2000, 2000))
    raster = open_raster(path)
    assert raster.georeference.transform == pytest.approx(TRANSFORM)
    assert rasterio.CRS.from_wkt(raster.georeference.crs).to_epsg() == 32633
    assert raster.spacing.x == (pytest.approx(np.hypot(0.5, 0.1)), "metre")
    assert set(open_source(path).list_files()) == set(tmp_path.iterdir())
    if world in ("pgw", "jgw", "tfw"):
        with rasterio.open(path) as file:
            assert raster.georeference.transform == pytest.approx(tuple(file.transform)[:6])


def test_a_large_folder_is_not_listed_for_each_image(tmp_path, monkeypatch):
    for number in range(100):
        Image.fromarray(PIXELS).save(tmp_path / f"{number}.png")
    (tmp_path / "7.PGW").write_text(WORLD)
    listed, real = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or real(folder))
    for _ in range(2):
        assert [number for number in range(100) if open_raster(tmp_path / f"{number}.png").georeference] == [7]
        os.utime(tmp_path, (1000, 1000))
    assert len(listed) <= 3


def test_a_damaged_world_file_or_projection_is_named(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    (tmp_path / "a.pgw").write_text(WORLD[:9])
    with pytest.raises(InputError, match=r"a\.pgw"):
        open_raster(tmp_path / "a.png")
    (tmp_path / "a.pgw").write_text(WORLD.replace(".", ","))
    (tmp_path / "a.prj").write_text("PROJCS[")
    with pytest.raises(InputError, match=r"a\.prj"):
        open_raster(tmp_path / "a.png")


@pytest.mark.parametrize("name, driver", [("a.png", "PNG"), ("a.tif", "GTiff")])
def test_a_crs_without_a_code_is_kept(tmp_path, name, driver):
    crs = rasterio.CRS.from_proj4("+proj=laea +lat_0=47.3 +lon_0=11.7 +ellps=GRS80 +units=m")
    place = open_raster(write(tmp_path / name, driver, crs=crs, transform=rasterio.Affine(*TRANSFORM))).georeference
    assert rasterio.CRS.from_wkt(place.crs) == crs and place.transform == TRANSFORM


@pytest.mark.parametrize(
    "code, step, left, top", [(4326, 1e-5, 10, 60), (3857, 2, 1e6, 8e6), (2263, 3, 1e6, 2e5), (32633, 2, 5e5, 4e6)]
)
def test_pixel_sizes_are_metres_on_the_ground(tmp_path, code, step, left, top):
    transform = rasterio.Affine(step, 0, left, 0, -step, top)
    raster = open_raster(write(tmp_path / "a.tif", crs=f"EPSG:{code}", transform=transform))
    xs, ys = raster.georeference.to_map(np.array([(28, 20), (29, 20), (28, 21)])).T
    (longitude,), (latitude,) = rasterio.warp.transform(f"EPSG:{code}", "EPSG:4326", xs[:1], ys[:1])
    local = f"+proj=aeqd +lon_0={longitude} +lat_0={latitude} +datum=WGS84"
    expected = np.hypot(*rasterio.warp.transform(f"EPSG:{code}", local, xs[1:], ys[1:]))
    assert [raster.spacing.x.convert("m"), raster.spacing.y.convert("m")] == pytest.approx(expected, rel=3e-3)


def make_rpcs():
    one, longitude, latitude = np.eye(20)[:3].tolist()
    offsets = {"lat_off": 45, "long_off": 10, "height_off": 100, "line_off": 20, "samp_off": 28}
    scales = {"lat_scale": -0.001, "long_scale": 0.002, "height_scale": 50, "line_scale": 20, "samp_scale": 28}
    terms = {"line_num_coeff": latitude, "samp_num_coeff": longitude, "line_den_coeff": one, "samp_den_coeff": one}
    return RPC(**offsets, **scales, **terms)


@pytest.mark.parametrize("kind", ["gcps", "rpcs"])
def test_control_points_and_rpcs_can_be_copied_and_applied(tmp_path, kind):
    corners = [(row, column) for row in (0, 40) for column in (0, 56)]
    gcps = [GroundControlPoint(row, column, 5e5 + 2 * column, 4e6 - 3 * row, 0) for row, column in corners]
    options = {"gcps": gcps, "crs": UTM} if kind == "gcps" else {"rpcs": make_rpcs()}
    place = open_raster(write(tmp_path / "a.tif", **options)).georeference
    point, expected = ((10, 5), (500020, 3999985)) if kind == "gcps" else ((28.5, 30.5), (10, 44.9995))
    assert place.is_fitted
    np.testing.assert_allclose(place.to_map(np.array([point])), [expected], atol=1e-6, rtol=0)
    np.testing.assert_allclose(np.reshape(place.transform, (2, 3)) @ (*point, 1), expected, atol=1e-6, rtol=0)
    assert open_raster(write(tmp_path / "b.tif", **place.to_rasterio())).georeference == place


def test_band_scales_and_deep_white_is_zero_are_declared_beside_the_stored_values(tmp_path):
    with rasterio.open(write(tmp_path / "a.tif"), "r+") as file:
        file.scales, file.offsets = [0.01], [-1]
    tifffile.imwrite(tmp_path / "b.tif", PIXELS.astype(np.uint16), photometric="miniswhite")
    for name, pair in {"a.tif": (0.01, -1), "b.tif": (-1, 65535)}.items():
        assert open_raster(tmp_path / name).value_scale == (pair,)
        np.testing.assert_array_equal(open_raster(tmp_path / name).read()[:, :, 0], PIXELS)


def test_a_hyperstack_keeps_its_calibration_and_channel_names(tmp_path):
    stack, path = np.zeros((2, 3, 2, 8, 8), np.uint8), tmp_path / "a.tif"
    metadata = {"unit": "\\u00B5m", "spacing": 3, "finterval": 5, "tunit": "min", "Labels": ["DAPI", "GFP"] * 6}
    tifffile.imwrite(path, stack, imagej=True, resolution=(2, 4), metadata=metadata)
    raster = open_raster(list_refs(path)[-1])
    assert raster.spacing == ((0.5, "µm"), (0.25, "µm"), (3, "µm"), (5, "min"))
    assert raster.band_names == ("DAPI", "GFP")
    tifffile.imwrite(tmp_path / "b.tif", stack, imagej=True, metadata={"finterval": 5})
    assert (open_source(tmp_path / "b.tif").spacing, open_source(tmp_path / "b.tif").frame_interval) == (None, (5, "s"))


def test_a_dpi_that_was_copied_into_a_calibration_is_no_pixel_size(tmp_path):
    metadata = {"PhysicalSizeX": 352.7778, "PhysicalSizeY": 352.7778}
    tifffile.imwrite(tmp_path / "a.ome.tif", PIXELS, metadata=metadata)
    assert open_raster(tmp_path / "a.ome.tif").spacing is None


def test_units_convert_in_any_spelling():
    for unit in ("um", "µm", "\N{GREEK SMALL LETTER MU}m", "microns", "Micrometer"):
        assert Quantity(2, unit).convert("nm") == pytest.approx(2000)
    assert Quantity(2, "min").convert("seconds") == 120
    assert Quantity(2, "ms").convert("m") is None and Quantity(2, "pixel").convert("m") is None
