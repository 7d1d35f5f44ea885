import tracemalloc
from itertools import product

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rasterio.errors import NotGeoreferencedWarning

from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.memory import MIN_IO_BYTES, limit_io_memory
from anysize.io.open import open_raster
from anysize.io.source import ImageRef
from anysize.io.spools import Spools
from anysize.io.write import RasterSpec, fits_png, raster_writer
from anysize.io.write_stack import StackWriter
from anysize.structures.raster import Georeference

pytestmark = pytest.mark.filterwarnings("error")


def write_in_strips(path, pixels, height=37, **options):
    with raster_writer(path, pixels.shape[:2], pixels.shape[2], pixels.dtype, **options) as write:
        for left in range(0, pixels.shape[1], 512):
            for top in range(0, len(pixels), height):
                window = Window(top, left, height, 512).intersect(Window.of(pixels.shape[:2]))
                write(window, pixels[window.slices])


def noise(bands, dtype):
    return np.random.default_rng(0).integers(0, 200, (530, 600, bands)).astype(dtype)


@pytest.mark.parametrize("bands, dtype", [(1, "u1"), (1, "u2"), (3, "u1")])
def test_png(tmp_path, bands, dtype):
    write_in_strips(tmp_path / "a.png", noise(bands, dtype))
    np.testing.assert_array_equal(np.atleast_3d(Image.open(tmp_path / "a.png")), noise(bands, dtype))


@pytest.mark.parametrize("bands, dtype", [(1, "u1"), (3, "u1"), (4, "u1"), (1, "i4"), (5, "f4")])
def test_tiff_is_tiled_and_no_larger_for_thin_strips(tmp_path, bands, dtype):
    write_in_strips(tmp_path / "thin.tif", noise(bands, dtype))
    write_in_strips(tmp_path / "tall.tif", noise(bands, dtype), height=300)
    with tifffile.TiffFile(tmp_path / "thin.tif") as tiff:
        assert tiff.pages[0].tilewidth == 256
        np.testing.assert_array_equal(np.atleast_3d(tiff.asarray()), noise(bands, dtype))
    assert len({path.stat().st_size for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("name", ["a.png", "ü.tif"])
def test_palette(tmp_path, name):
    write_in_strips(tmp_path / name, noise(1, "u1"), palette=np.array([[1, 2, 3], [250, 0, 9]], np.uint8))
    with Image.open(tmp_path / name) as image:
        assert image.getpalette()[:6] == [1, 2, 3, 250, 0, 9]
        np.testing.assert_array_equal(np.atleast_3d(image), noise(1, "u1"))


def test_georeference_nodata_and_names_are_in_the_one_file(tmp_path):
    place = Georeference(rasterio.CRS.from_epsg(32633).to_wkt(), (0.5, 0.1, 100, 0.1, -0.5, 900))
    write_in_strips(tmp_path / "a.tif", noise(2, "u1"), georeference=place, nodata=255, band_names=("sky", "Bär"))
    with rasterio.open(tmp_path / "a.tif") as file:
        assert (file.crs.to_epsg(), tuple(file.transform)[:6]) == (32633, place.transform)
        assert (file.nodata, file.descriptions) == (255, ("sky", "Bär"))
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_a_failure_leaves_no_file(tmp_path, name):
    with pytest.raises(KeyError), raster_writer(tmp_path / name, (5, 5), 1, "u1"):
        raise KeyError
    assert not list(tmp_path.iterdir())


def test_what_png_cannot_hold(tmp_path):
    assert fits_png((3648, 5472), "u2") and not fits_png((40_000, 40_000), "u1")
    with pytest.raises(InputError, match=r"\.tif"):
        write_in_strips(tmp_path / "a.png", noise(1, "i4"))


@pytest.mark.parametrize("bands, dtype", [(1, "u1"), (9, "f4")])
def test_overviews_take_the_nearest_pixel(tmp_path, bands, dtype):
    pixels = noise(bands, dtype)[:529]
    write_in_strips(tmp_path / "a.tif", pixels, nodata=7, band_names=["a & <b>"])
    for level, step in enumerate((2, 4)):
        with pytest.warns(NotGeoreferencedWarning), rasterio.open(tmp_path / "a.tif", overview_level=level) as file:
            np.testing.assert_array_equal(file.read().transpose(1, 2, 0), pixels[::step, ::step])
    with pytest.warns(NotGeoreferencedWarning), rasterio.open(tmp_path / "a.tif") as file:
        assert (file.overviews(1), file.nodata, file.descriptions[0]) == ([2, 4], 7, "a & <b>")
    np.testing.assert_array_equal(open_raster(tmp_path / "a.tif").read(), pixels)


@settings(max_examples=12)
@given(st.integers(20, 600), st.integers(20, 600), st.randoms(), st.sampled_from(["a.tif", "a.png"]))
def test_windows_may_come_in_any_order_or_not_at_all(tmp_path_factory, height, width, random, name):
    path, pixels = tmp_path_factory.mktemp("order") / name, noise(1, "u2")
    corners = product(range(0, 530, height), range(0, 600, width))
    windows = [Window(*corner, height, width).intersect(Window(0, 0, 530, 600)) for corner in corners]
    random.shuffle(windows)
    pixels[windows.pop().slices] = 999
    with raster_writer(path, (530, 600), 1, "u2", nodata=999) as write:
        for window in windows:
            write(window, pixels[window.slices])
    with Image.open(path) as image:
        np.testing.assert_array_equal(image, pixels[:, :, 0])


def test_wide_scores_keep_to_the_allowance(tmp_path):
    strip = np.ones((4, 8192, 8), np.float32)
    tracemalloc.start()
    with limit_io_memory(0), raster_writer(tmp_path / "a.tif", (256, 8192), 8, "f4") as write:
        for top in range(0, 256, 4):
            write(Window(top, 0, 4, 8192), strip)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # One row of tiles is 67 MB.
    assert peak < MIN_IO_BYTES // 2


def test_bigtiff(tmp_path, monkeypatch):
    monkeypatch.setattr("anysize.io.write.MAX_CLASSIC_TIFF_BYTES", 1000)
    write_in_strips(tmp_path / "a.tif", noise(1, "u1"), georeference=Georeference(None, (2, 0, 5, 0, -2, 9)))
    with rasterio.open(tmp_path / "a.tif") as file:
        np.testing.assert_array_equal(file.read(1), noise(1, "u1")[:, :, 0])
        assert (tmp_path.joinpath("a.tif").read_bytes()[:3], file.transform.c) == (b"II+", 5)


def test_a_crs_without_a_code_is_kept(tmp_path):
    crs = rasterio.CRS.from_proj4("+proj=laea +lat_0=51.5 +lon_0=9.25 +ellps=GRS80 +units=m")
    write_in_strips(tmp_path / "a.tif", noise(1, "u1"), georeference=Georeference(crs.to_wkt(), (2, 0, 5, 0, -2, 9)))
    with rasterio.open(tmp_path / "a.tif") as file:
        assert (file.crs, tuple(file.transform)[:6]) == (crs, (2, 0, 5, 0, -2, 9))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("room", [1000, 400_000])
def test_a_full_disk_is_told_and_leaves_the_earlier_file(tmp_path, name, room):
    resource = pytest.importorskip("resource")
    (tmp_path / name).write_bytes(b"earlier")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        with pytest.raises(InputError, match=f"{name}: cannot be written"):
            write_in_strips(tmp_path / name, noise(3, "u1"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_a_stack_gets_the_widest_type_of_its_planes_and_the_last_attempt_at_each(tmp_path):
    expected = np.zeros((2, 300, 5), np.uint32)
    expected[0, 0], expected[1, 299], expected[:, 7] = 3, 70_000, np.iinfo(np.uint32).max
    with Spools(tmp_path / "a") as spools:
        stack = StackWriter(tmp_path / "a.tif", spools, 2, 1)
        for index, dtype, pixels in ((0, "u2", expected[1]), (0, "u2", expected[0]), (1, "u4", expected[1])):
            with stack.open_plane(index, RasterSpec((300, 5), 1, dtype, nodata=np.iinfo(dtype).max)) as write:
                write(Window.of((300, 5)), pixels.astype(dtype))
        stack.finish()
    assert np.array_equal(tifffile.imread(tmp_path / "a.tif"), expected)
    assert open_raster(ImageRef(tmp_path / "a.tif", t=0)).nodata == np.iinfo(np.uint32).max


@pytest.mark.parametrize(("channels", "palette"), [(3, None), (1, [[0, 0, 0], [9, 8, 7]])])
def test_a_stack_keeps_colours_and_palettes(tmp_path, channels, palette):
    pixels = np.random.default_rng(0).integers(2, size=(2, 6, 7, channels), dtype=np.uint8)
    with Spools(tmp_path / "a") as spools:
        stack = StackWriter(tmp_path / "a.tif", spools, 1, 2)
        for index, plane in enumerate(pixels):
            with stack.open_plane(index, RasterSpec((6, 7), channels, "u1", palette=palette)) as write:
                write(Window.of((6, 7)), plane)
        stack.finish()
    assert np.array_equal(tifffile.imread(tmp_path / "a.tif"), pixels.squeeze())
    shown = pixels[1] if palette is None else np.take(palette, pixels[1, :, :, 0], axis=0)
    assert np.array_equal(open_raster(ImageRef(tmp_path / "a.tif", z=1)).read(), shown)
