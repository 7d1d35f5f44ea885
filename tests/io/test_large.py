"""Small files under a tiny memory_limit take the paths of huge ones."""

import gc
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import imagecodecs
import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from anysize.data.warp import warp_image
from anysize.drawing.pictures import overlay_size, render_image
from anysize.errors import InputError
from anysize.geometry import Transform, Window
from anysize.io import disk_copy, memory, pictures, streams, tiff_pixels
from anysize.io.disk_copy import DiskCopy, spill_to_disk
from anysize.io.open import list_images, open_raster, open_stored
from anysize.structures.raster import ArrayRaster

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
SIZE = 203, 171


@pytest.fixture
def tight(monkeypatch):
    monkeypatch.setattr(memory, "_limit", 24 * 1500)


def texture(bands=3, dtype="u1", size=SIZE):
    """Smooth, flat and noisy parts, so that an encoder uses all its filters and runs."""
    rng = np.random.default_rng(bands)
    pixels = np.dstack([cv2.resize(rng.random((9, 9)), size[::-1]) for _ in range(bands)])
    pixels[20:50], pixels[90:130] = 0.5, rng.random((40, size[1], bands))
    return (pixels * (1 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max)).astype(dtype)


def swept(raster):
    """Read in stripes, each from top to bottom."""
    pixels, whole = np.empty((*raster.size, raster.channels), raster.dtype), Window.of(raster.size)
    for left in range(0, whole.width, 64):
        for top in range(0, whole.height, 37):
            window = Window(top, left, 37, 64).intersect(whole)
            pixels[window.slices] = raster.read(window)
    return pixels


def streamed(path):
    assert isinstance(open_stored(path).raster, DiskCopy)
    return swept(open_raster(path))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("bands", [1, 2, 3, 4])
def test_png(tmp_path, tight, bands, dtype):
    (tmp_path / "größe.png").write_bytes(imagecodecs.png_encode(texture(bands, dtype), filter=248))
    np.testing.assert_array_equal(streamed(tmp_path / "größe.png"), texture(bands, dtype))
    assert open_raster(tmp_path / "größe.png").has_alpha == (bands in (2, 4))


@pytest.mark.parametrize("colours", [2, 4, 16, 200])
def test_png_with_a_palette(tmp_path, tight, colours):
    image = Image.fromarray(texture()).quantize(colours)
    image.save(tmp_path / "a.png", transparency=1)
    np.testing.assert_array_equal(streamed(tmp_path / "a.png"), image.convert("RGB"))
    np.testing.assert_array_equal(open_stored(tmp_path / "a.png").raster.read()[:, :, 0], image)


def test_png_whose_exif_follows_its_pixels(tmp_path, tight):
    exif = Image.Exif()
    exif[0x0112] = 6
    body, data = b"eXIf" + exif.tobytes()[6:], imagecodecs.png_encode(texture())
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    (tmp_path / "a.png").write_bytes(data[:-12] + chunk + data[-12:])
    np.testing.assert_array_equal(streamed(tmp_path / "a.png"), np.rot90(texture(), -1))


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {"subsampling": 0}),
        ("RGB", {"subsampling": 1, "restart_marker_rows": 1}),
        ("RGB", {"subsampling": 2, "icc_profile": bytes(70_000)}),
        ("RGB", {"keep_rgb": True}),
        ("RGB", {"progressive": True}),
        ("L", {}),
        ("CMYK", {}),
    ],
)
@pytest.mark.parametrize("orientation", [1, 6])
def test_jpeg_has_pillows_very_pixels(tmp_path, tight, mode, options, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(texture()).convert(mode).save(tmp_path / "ü.jpg", exif=exif, **options)
    with Image.open(tmp_path / "ü.jpg") as image:
        expected = np.atleast_3d(ImageOps.exif_transpose(image).convert("L" if mode == "L" else "RGB"))
    np.testing.assert_array_equal(streamed(tmp_path / "ü.jpg"), expected)
    # What must be decoded in one piece says so before it is read.
    assert (open_raster(tmp_path / "ü.jpg").decode_bytes > 0) == (mode == "CMYK" or "progressive" in options)


def test_a_jpeg_is_decoded_in_one_piece_if_pillow_cannot_stream_it(tmp_path, tight, monkeypatch):
    assert pictures.CAN_STREAM_JPEG
    Image.fromarray(texture()).save(tmp_path / "a.jpg")
    expected = streamed(tmp_path / "a.jpg")
    monkeypatch.setattr(pictures, "CAN_STREAM_JPEG", False)
    assert open_raster(tmp_path / "a.jpg").decode_bytes > 0
    np.testing.assert_array_equal(streamed(tmp_path / "a.jpg"), expected)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_picture_cut_short_fails_each_time_that_its_end_is_read(tmp_path, tight, name):
    Image.fromarray(texture()).save(tmp_path / name)
    (tmp_path / name).write_bytes((data := (tmp_path / name).read_bytes())[: len(data) * 2 // 3])
    raster = open_raster(tmp_path / name)
    for _ in range(2):
        with pytest.raises(InputError, match=f"{name}.*cut short"):
            raster.read()


def test_threads_and_stripes_decode_a_picture_once(tmp_path, tight, monkeypatch):
    Image.fromarray(texture()).save(tmp_path / "a.png")
    calls, decode = [], pictures.stream_png
    monkeypatch.setattr(pictures, "stream_png", lambda *arguments: calls.append(1) or decode(*arguments))
    with ThreadPoolExecutor(3) as pool:
        for pixels in pool.map(swept, [open_raster(tmp_path / "a.png")] * 3):
            np.testing.assert_array_equal(pixels, texture())
    assert len(calls) == 1


def test_sample_files_read_the_same_as_large_ones(shared, monkeypatch):
    for path in list_images(shared / "data" / "formats"):
        small = open_raster(path)
        with monkeypatch.context() as patch:
            patch.setattr(memory, "_limit", max(small.nbytes // 8, 24))
            large = open_raster(path)
            np.testing.assert_array_equal(large.read(), small.read(), err_msg=str(path))
        assert (large.dtype, large.has_alpha, large.georeference) == (small.dtype, small.has_alpha, small.georeference)


@pytest.mark.parametrize("compression", ["zlib", "lzw", "packbits", "zstd"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("u1", {}),
        ("u2", {"predictor": True, "byteorder": ">"}),
        ("f4", {"predictor": True, "rowsperstrip": 120}),
        ("i2", {"planarconfig": "separate"}),
    ],
)
def test_a_tiff_of_huge_strips(tmp_path, tight, compression, dtype, options):
    pixels, options = texture(3, dtype), {"rowsperstrip": SIZE[0]} | options
    if compression == "packbits":
        options.pop("predictor", None)
    stored = pixels.transpose(2, 0, 1) if "planarconfig" in options else pixels
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", compression=compression, **options)
    np.testing.assert_array_equal(streamed(tmp_path / "a.tif"), pixels)
    assert (open_raster(tmp_path / "a.tif").decode_bytes > 0) == (compression == "zstd")


@pytest.mark.parametrize("mode", ["RGB", "1"])
@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits", "tiff_adobe_deflate"])
def test_a_single_strip_from_libtiff(tmp_path, tight, compression, mode):
    image = Image.fromarray(texture()).convert(mode)
    image.save(tmp_path / "a.tif", compression=compression, strip_size=1 << 30)
    expected = np.atleast_3d(image.convert("L" if mode == "1" else mode))
    np.testing.assert_array_equal(swept(open_raster(tmp_path / "a.tif")), expected)
    assert not open_raster(tmp_path / "a.tif").decode_bytes


@given(st.integers(1, 30_000), st.sampled_from([1, 2, 256]), st.integers(1, 9000))
def test_streams_can_be_cut_anywhere(length, values, piece):
    data = np.random.default_rng(length).integers(0, values, length, np.uint8).tobytes()
    for encode, expand in (
        (imagecodecs.lzw_encode, streams.decompress_lzw),
        (imagecodecs.packbits_encode, streams.decompress_packbits),
        (zlib.compress, streams.decompress_deflate),
    ):
        packed = bytes(encode(data))
        assert b"".join(expand(packed[at : at + piece] for at in range(0, len(packed), piece))) == data


def test_the_strips_of_a_wide_tiff_are_decoded_once_and_only_where_read(tmp_path, tight, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", texture(), compression="zlib", rowsperstrip=2)
    strips, decode = [], tiff_pixels._decode_segment
    monkeypatch.setattr(tiff_pixels, "_decode_segment", lambda *given: strips.append(given[2]) or decode(*given))
    raster = open_raster(tmp_path / "a.tif")
    raster.read(Window(100, 5, 4, 9))
    assert strips == [50, 51]
    np.testing.assert_array_equal(swept(raster), texture())
    assert sorted(strips) == list(range(102))


def test_without_room_on_disk_images_are_read_all_the_same(tmp_path, tight, monkeypatch):
    gc.collect()
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    Image.fromarray(texture()).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tif", texture(), compression="zlib", rowsperstrip=SIZE[0])
    for name in ("a.png", "a.tif"):
        assert not isinstance(open_stored(tmp_path / name).raster, DiskCopy)
        np.testing.assert_array_equal(swept(open_raster(tmp_path / name)), texture())


def test_spilled_images_share_a_bounded_file_that_has_no_name(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_copy, "_scratch_files", {})
    monkeypatch.setenv("ANYSIZE_CACHE", str(tmp_path))
    images = [np.random.default_rng(seed).integers(0, 9, (1100, 1000, 2), np.int16) for seed in range(3)]
    monkeypatch.setattr(disk_copy, "_MAX_SCRATCH_BYTES", 2 * images[0].nbytes)
    first, second, third = (spill_to_disk(ArrayRaster(pixels, nodata=3)) for pixels in images)
    assert (first.memory_bytes, second.memory_bytes, third.memory_bytes) == (0, 0, images[2].nbytes)
    del first
    third = spill_to_disk(third)
    assert (third.memory_bytes, third.nodata) == (0, 3)
    for raster, pixels in ((second, images[1]), (third, images[2])):
        np.testing.assert_array_equal(raster.read(Window(1000, 7, 100, 90)), pixels[1000:, 7:97])


@pytest.mark.parametrize("internal", [True, False])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_a_mask_band_makes_gaps_and_black_stays_data(tmp_path, dtype, internal):
    pixels, mask = texture(3, dtype), texture(1)[:, :, 0] > 100
    pixels[::9] = 0
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal),
        rasterio.open(tmp_path / "a.tif", "w", "GTiff", *SIZE[::-1], 3, dtype=pixels.dtype, tiled=True) as file,
    ):
        file.write(pixels.transpose(2, 0, 1))
        file.build_overviews([2, 4])
        file.write_mask(mask)
    raster = open_raster(tmp_path / "a.tif")
    assert raster.dtype == pixels.dtype
    np.testing.assert_array_equal(raster.valid(raster.read()), mask)
    np.testing.assert_allclose(raster.read()[mask], pixels[mask], atol=dtype == "u1")


def test_a_saturated_band_beside_a_mask_band_is_not_nodata(tmp_path):
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 2, 1, 3, dtype="uint16") as file:
        file.write(np.array([[[65535, 9]], [[7, 9]], [[8, 9]]], np.uint16))
        file.write_mask(np.array([[True, False]]))
    raster = open_raster(tmp_path / "a.tif")
    assert raster.nodata == 65535 and raster.read().tolist() == [[[65534, 7, 8], [65535] * 3]]


def test_an_ome_tiff_with_a_file_for_each_band(tmp_path):
    pixels = texture(2, "u2")
    plane = '<TiffData FirstC="{0}" IFD="0" PlaneCount="1"><UUID FileName="{0}.ome.tif">urn:{0}</UUID></TiffData>'
    planes = plane.format(0) + plane.format(1)
    for band in range(2):
        description = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:{band}">'
            f'<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" SizeX="{SIZE[1]}" '
            f'SizeY="{SIZE[0]}" SizeC="2" SizeZ="1" SizeT="1">{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(tmp_path / f"{band}.ome.tif", pixels[:, :, band], description=description, metadata=None)
    for band in range(2):
        np.testing.assert_array_equal(open_raster(tmp_path / f"{band}.ome.tif").read(), pixels)
    (tmp_path / "1.ome.tif").unlink()
    with pytest.raises(InputError, match="other files"):
        open_raster(tmp_path / "0.ome.tif")


def test_a_slide_of_jpeg_2000_tiles(tmp_path, tight):
    options = {"tile": (64, 64), "compression": "jpeg2000", "compressionargs": {"reversible": True}, "bigtiff": True}
    tifffile.imwrite(tmp_path / "a.qptiff", texture(), **options)
    np.testing.assert_array_equal(swept(open_raster(*list_images(tmp_path))), texture())


def test_a_pyramid_serves_pictures_but_not_the_network(tmp_path, tight):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(np.full((256, 512, 3), 10, np.uint8), tile=(64, 64), subifds=2, compression="zlib")
        for level in (1, 2):
            tiff.write(np.full((256 >> level, 512 >> level, 3), 10 + level, np.uint8), tile=(64, 64), subfiletype=1)
    raster = open_raster(tmp_path / "a.ome.tif")
    shown = [
        np.unique(render_image(raster, Window.of(raster.size), (side, 2 * side))).item() for side in (200, 100, 20)
    ]
    assert shown == [10, 11, 12]
    assert (warp_image(raster, Transform.identity(raster.size).resize((20, 40)))[0] == 10).all()


def test_shrinking_does_not_depend_on_the_memory_limit(monkeypatch):
    raster, frame = ArrayRaster(texture(), nodata=127), Transform.identity(SIZE).resize((41, 55))
    expected = warp_image(raster, frame)
    monkeypatch.setattr(memory, "_limit", 24 * 1500)
    for own, other in zip(warp_image(raster, frame), expected, strict=True):
        np.testing.assert_allclose(own, other, atol=1e-3)


def test_an_overlay_keeps_to_the_memory_limit():
    assert overlay_size((40_000, 40_000)) == (8192, 8192)
    with memory.limit_io_memory(48 << 20):
        assert overlay_size((40_000, 10_000)) == (4096, 1024)
        assert overlay_size((300, 200)) == (300, 200)
