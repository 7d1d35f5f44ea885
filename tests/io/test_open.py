import struct
import zlib

import cv2
import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from rasterio.enums import MaskFlags

from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.memory import ByteCache
from anysize.io.open import as_raster, is_image, is_tiff, list_images, open_raster, open_stored


def noise(*shape, dtype=np.uint8):
    top = 1 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max
    return (np.random.default_rng(0).random(shape) * top).astype(dtype)


@pytest.mark.parametrize(
    "name, bands, dtype",
    [
        ("png", 1, "u1"),
        ("png", 3, "u1"),
        ("png", 4, "u1"),
        ("png", 1, "u2"),
        ("png", 3, "u2"),
        ("png", 4, "u2"),
        ("pgm", 1, "u1"),
        ("ppm", 3, "u2"),
        ("bmp", 1, "u1"),
        ("bmp", 3, "u1"),
        ("tif", 3, "u2"),
        ("tif", 1, "f4"),
    ],
)
def test_what_opencv_writes_comes_back_in_rgb_order_at_its_depth(tmp_path, name, bands, dtype):
    pixels = noise(13, 17, bands, dtype=dtype)
    path = tmp_path / f"grün 画像.{name.upper()}"
    path.write_bytes(cv2.imencode(f".{name}", pixels[:, :, [2, 1, 0, 3][:bands] if bands > 1 else [0]])[1])
    raster = open_raster(path)
    assert (raster.size, raster.channels, raster.dtype) == ((13, 17), bands, dtype)
    np.testing.assert_array_equal(raster.read(), pixels)


@pytest.mark.parametrize("suffix", ["png", "bmp", "gif", "tif"])
@pytest.mark.parametrize("colours", [[[9, 0, 0], [0, 80, 0], [1, 2, 3]], [[0, 0, 0], [255, 255, 255]]])
def test_palettes_are_expanded(tmp_path, suffix, colours):
    palette = np.array(colours, np.uint8)
    indices = noise(9, 11) % len(palette)
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    image.save(tmp_path / f"a.{suffix}")
    assert (open_raster(tmp_path / f"a.{suffix}").read() == palette[indices]).all()


@pytest.mark.parametrize("name, options", [("a.png", {}), ("a.bmp", {}), ("a.tif", {"compression": "group4"})])
def test_one_bit_is_black_and_white(tmp_path, name, options):
    bits = noise(9, 21) > 128
    Image.fromarray(bits).save(tmp_path / name, **options)
    np.testing.assert_array_equal(open_raster(tmp_path / name).read()[:, :, 0], bits * 255)


@pytest.mark.parametrize("name, mode", [("a.jpg", "CMYK"), ("a.tif", "CMYK"), ("a.tif", "YCbCr"), ("a.webp", "RGB")])
def test_other_colour_spaces_become_rgb(tmp_path, name, mode):
    Image.new("RGB", (16, 16), (200, 100, 30)).convert(mode).save(tmp_path / name)
    np.testing.assert_allclose(open_raster(tmp_path / name).read()[8, 8], (200, 100, 30), atol=4)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(noise(10, 14, 3)).save(path, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    np.testing.assert_array_equal(open_raster(path).read(), upright)
    np.testing.assert_array_equal(as_raster(Image.open(path)).read(), upright)
    np.testing.assert_array_equal(open_stored(path).render().read(Window(1, 2, 3, 5)), upright[1:4, 2:7])


_CUBE = noise(70, 90, 5, dtype=np.uint16)
_FIRST = _CUBE.transpose(2, 0, 1)
_GREY = {"photometric": "minisblack"}
_TIFFS = {
    "bands last as pages": (_CUBE, {}),
    "bands last as compressed pages": (_CUBE, {"compression": "zlib"}),
    "bands first as pages": (_FIRST, {}),
    "compressed pages": (_FIRST, {"compression": "lzw", "rowsperstrip": 16, "metadata": None}),
    "interleaved tiles": (_CUBE, _GREY | {"planarconfig": "contig", "tile": (32, 48), "compression": "zstd"}),
    "separate tiles": (_FIRST, _GREY | {"planarconfig": "separate", "tile": (16, 16), "bigtiff": True}),
    "big-endian": (_CUBE, _GREY | {"planarconfig": "contig", "byteorder": ">"}),
    "predicted strips": (_FIRST, {"compression": "zlib", "predictor": True, "byteorder": ">", "rowsperstrip": 7}),
    "imagej": (_FIRST, {"imagej": True}),
    "ome": (_FIRST, {"ome": True, "metadata": {"axes": "CYX"}, "compression": "zlib"}),
}


@pytest.fixture(scope="module", params=_TIFFS)
def cube(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("tiff") / "cube.tif"
    tifffile.imwrite(path, _TIFFS[request.param][0], **_TIFFS[request.param][1])
    return open_stored(path).raster


@given(st.integers(0, 69), st.integers(0, 89), st.integers(1, 70), st.integers(1, 90))
def test_any_window_of_any_tiff_layout(cube, top, left, height, width):
    window = Window(top, left, height, width).intersect(Window.of((70, 90)))
    pixels = cube.read(window)
    assert pixels.dtype == cube.dtype == np.uint16
    np.testing.assert_array_equal(pixels, _CUBE[window.slices])


def test_bands_written_one_at_a_time_are_bands_but_a_thumbnail_is_not(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for band in _FIRST:
            tiff.write(band)
        tiff.write(_FIRST[0, ::4, ::4])
    np.testing.assert_array_equal(open_raster(tmp_path / "a.tif").read(), _CUBE)


def test_a_sparse_gigapixel_geotiff_is_read_by_window(tmp_path):
    transform = rasterio.Affine(0.5, 0, 100, 0, -0.5, 900)
    profile = {"height": 40_000, "width": 50_000, "count": 1, "dtype": "int16", "tiled": True, "sparse_ok": True}
    with rasterio.open(tmp_path / "a.tif", "w", crs="EPSG:32633", transform=transform, nodata=-9, **profile) as file:
        file.write(np.full((1, 2, 2), 7, np.int16), window=((30_000, 30_002), (40_000, 40_002)))
    raster = open_raster(tmp_path / "a.tif")
    assert (raster.memory_bytes, raster.nodata, raster.georeference.transform) == (0, -9, tuple(transform)[:6])
    assert rasterio.CRS.from_wkt(raster.georeference.crs).to_epsg() == 32633
    assert raster.valid(raster.read(Window(29_000, 39_000, 1500, 1500))).sum() == 4


def test_pillows_pixel_limit_does_not_apply(tmp_path, monkeypatch):
    Image.fromarray(noise(50, 50)).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert open_raster(tmp_path / "a.png").size == (50, 50)


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "tif", "webp", "gif"])
@pytest.mark.parametrize("share", [0, 0.002, 0.6])
def test_a_file_cut_short_is_named(tmp_path, suffix, share):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(noise(64, 64, 3)).save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"cut.{suffix}"):
        open_raster(path)


def test_limits_are_refused_before_decoding(tmp_path):
    Image.new("RGB", (1, 1)).save(tmp_path / "a.png")
    data = bytearray((tmp_path / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", 500_000, 500_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(InputError, match="tiled TIFF"):
        open_raster(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((1025, 8, 8), np.uint8), metadata=None)
    with pytest.raises(InputError, match="1025 bands"):
        open_raster(tmp_path / "a.tif")
    tifffile.imwrite(tmp_path / "b.tif", np.zeros((5, 8, 8, 3), np.uint8))
    with pytest.raises(InputError, match="stack of 5 planes"):
        open_raster(tmp_path / "b.tif")


@pytest.mark.parametrize(
    "shape, read",
    [
        ((5, 7), (5, 7, 1)),
        ((1, 1, 3), (1, 1, 3)),
        ((3, 3, 3), (3, 3, 3)),
        ((3, 40, 50), (40, 50, 3)),
        ((3, 50, 40), (50, 40, 3)),
        ((2, 500, 8), (2, 500, 8)),
        ((45, 45, 60), (45, 45, 60)),
        ((3, 1, 90), (1, 90, 3)),
    ],
)
def test_arrays_have_their_bands_last(shape, read):
    assert as_raster(noise(*shape)).read().shape == read


@pytest.mark.parametrize("source", [np.zeros(5), np.zeros((2, 3, 8, 8)), np.zeros((0, 4)), np.array([["a"]]), None])
def test_what_is_no_image_is_refused(source):
    with pytest.raises(InputError):
        as_raster(source)


def test_listing_skips_junk_and_survives_loops(tmp_path):
    for name in ["b/2.JPG", "a.tif", "._a.tif", "__MACOSX/b/2.jpg", ".cache/3.png", "Thumbs.db"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    try:
        (tmp_path / "b" / "up").symlink_to(tmp_path, target_is_directory=True)
        (tmp_path / "self").symlink_to(tmp_path / "self")
    except OSError:
        pytest.skip("links cannot be made here")
    assert list_images(tmp_path) == [tmp_path / "a.tif", tmp_path / "b" / "2.JPG"]
    assert is_tiff(tmp_path / "x.SVS") and not is_image(tmp_path / "._a.tif")


def test_the_cache_drops_what_was_used_longest_ago():
    cache, made = ByteCache(10, len), []
    for key in "abacab":
        cache.get(key, lambda key=key: made.append(key) or key * 4)
    assert (made, cache.memory_bytes) == (list("abcb"), 8)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_sample_files_agree_with_other_decoders(shared):
    folder = shared / "data" / "formats"
    for path in list_images(folder):
        raster = open_raster(path)
        pixels, tolerance = raster.read().astype(float), 0
        if is_tiff(path):
            with rasterio.open(path) as file:
                expected, tolerance = file.read().transpose(1, 2, 0), 1 if file.compression else 0
                if MaskFlags.per_dataset in file.mask_flag_enums[0] and not raster.has_alpha:
                    np.testing.assert_array_equal(raster.valid(pixels), file.dataset_mask() > 0)
                    expected = expected * raster.valid(pixels)[:, :, None]
                else:
                    assert raster.nodata == pytest.approx(file.nodata, nan_ok=True), path
        else:
            # OpenCV does not scale bit fields; these files hold the picture of rgb24.bmp.
            fields = path.stem.startswith(("rgb16", "rgb32bf"))
            flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR
            expected = cv2.imread(str(folder / "bmp" / "rgb24.bmp" if fields else path), flags)[:, :, ::-1]
            pixels, tolerance = pixels[:, :, : raster.channels - raster.has_alpha], 3 * fields
        assert pixels.shape[:2] == expected.shape[:2], path
        assert np.nanmean(np.abs(pixels - expected)) <= tolerance, path
