"""The contract that every kind of source keeps. A new entry of `SOURCES` needs only an entry of `WRITERS` here."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
import zarr
from PIL import Image

from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.arrays import ArraySource
from anysize.io.gdal import Jpeg2000Source
from anysize.io.ome_zarr import OmeZarrSource
from anysize.io.open import SOURCES, as_raster, is_image, list_files, open_raster, open_source, open_stored
from anysize.io.pictures import PictureSource
from anysize.io.source import HEAD_BYTES, ImageRef, Spacing, report_read_errors
from anysize.io.tiff import TiffSource
from anysize.io.video import VideoSource, is_video
from anysize.io.vrt import VrtSource
from anysize.io.write import raster_writer
from anysize.structures.raster import Georeference
from videos import write_video

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
BANDS = PIXELS.transpose(2, 0, 1)[:2]


def write_tiff(folder):
    tifffile.imwrite(folder / "a.tif", PIXELS, compression="zlib", resolution=(300, 300), resolutionunit="inch")
    return folder / "a.tif", [PIXELS]


def write_picture(folder):
    Image.fromarray(PIXELS).save(folder / "a.png", dpi=(300, 300))
    return folder / "a.png", [PIXELS]


def write_with_gdal(path, driver, **options):
    with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
        rasterio.shutil.copy(write_tiff(path.parent)[0], path, driver, **options)
    return path, [PIXELS]


def write_zarr(folder):
    group = zarr.open_group(folder / "a.zarr", mode="w", zarr_format=2)
    group.create_array("0", data=np.stack([PIXELS, ~PIXELS]).transpose(0, 3, 1, 2))
    group.attrs["multiscales"] = [{"axes": [{"name": name} for name in "tcyx"], "datasets": [{"path": "0"}]}]
    return folder / "a.zarr", [PIXELS, ~PIXELS]


def write_array(folder):
    np.save(folder / "a.npy", PIXELS)
    return folder / "a.npy", [PIXELS]


WRITERS = {
    TiffSource: write_tiff,
    PictureSource: write_picture,
    Jpeg2000Source: lambda folder: write_with_gdal(folder / "a.jp2", "JP2OpenJPEG", quality=100, reversible=True),
    VrtSource: lambda folder: write_with_gdal(folder / "a.vrt", "VRT"),
    OmeZarrSource: write_zarr,
    ArraySource: write_array,
    VideoSource: lambda folder: (write_video(folder / "a.mkv", [PIXELS, ~PIXELS], "ffv1", "bgr0"), [PIXELS, ~PIXELS]),
}
"""Each writes a file with no physical calibration, and returns its path and the pixels of its images, in order."""


@pytest.fixture(params=SOURCES)
def kind(request):
    return request.param


@pytest.fixture
def written(kind, tmp_path):
    return WRITERS[kind](tmp_path)


def test_a_file_is_listed_by_its_suffix_and_opened_by_its_content(kind, written):
    path, _ = written
    assert path.suffix in kind.suffixes
    is_listed = is_video if kind is VideoSource else is_image
    assert all(is_listed(Path(f"a{suffix.upper()}")) for suffix in kind.suffixes)
    head = path.read_bytes()[:HEAD_BYTES] if path.is_file() else b""
    assert [other for other in SOURCES if other.detect(path, head)] == [kind]
    assert path in list_files(path.parent) and is_listed(path)
    assert all(file.is_file() for file in open_source(path).list_files())
    assert type(open_source(path.rename(path.with_suffix(".jpg")))) is kind


def test_refs_are_distinct_and_stable_keys(written):
    path, images = written
    refs = list(open_source(path).refs())
    assert len(set(refs)) == len(images)
    assert {ref.path for ref in refs} == {path}
    assert pickle.loads(pickle.dumps(refs)) == list(open_source(str(path)).refs())


def test_every_way_to_open_a_ref_gives_its_pixels(written):
    path, images = written
    source, window = open_source(path), Window(3, 5, 20, 17)
    for ref, pixels in zip(source.refs(), images, strict=True):
        for raster in (source.open(ref), open_raster(ref), as_raster(ref), open_stored(ref).raster):
            assert (*raster.size, raster.channels, raster.dtype) == (*pixels.shape, pixels.dtype)
            np.testing.assert_array_equal(raster.read(), pixels)
            np.testing.assert_array_equal(raster.read(window), pixels[window.slices])


def test_nothing_is_declared_that_the_file_does_not_say(written):
    path, images = written
    source = open_source(path)
    assert (source.spacing, source.georeference, source.bands) == (None, None, (None,) * images[0].shape[2])


@pytest.mark.parametrize("index", [{"series": 99}, {"t": 99}, {"z": 99}])
def test_an_image_that_the_file_lacks_is_refused(written, index):
    with pytest.raises(InputError, match="has no image"):
        open_raster(ImageRef(written[0], **index))


def test_a_file_cut_short_is_named(written):
    path, _ = written
    for file in open_source(path).list_files() if path.is_dir() else [path]:
        file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match=path.name):
        source = open_source(path)
        source.open(source.refs()[-1]).read()


def test_what_no_kind_reads_is_refused(tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.png").write_text("no pixels")
    causes = {"empty.png": "is empty", "text.png": "not a TIFF, PNG", "": "not a file", "gone.png": "no such file"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            open_source(tmp_path / name)


def test_a_geotiff_declares_its_position_pixel_size_and_bands(tmp_path):
    place = Georeference(rasterio.CRS.from_epsg(32633).to_wkt(), (0.5, 0, 100, 0, -0.25, 900))
    with raster_writer(tmp_path / "a.tif", (8, 8), 3, "u2", georeference=place, band_names=["R&D", "nir"]):
        pass
    source = open_source(tmp_path / "a.tif")
    assert source.georeference == open_raster(source.path).georeference
    assert source.georeference.transform == place.transform
    assert (source.bands, source.spacing) == (("R&D", "nir", None), Spacing((0.5, "metre"), (0.25, "metre")))


def test_an_ome_tiff_declares_its_spacing_and_bands(tmp_path):
    metadata = {"axes": "CYX", "PhysicalSizeX": 0.2, "PhysicalSizeY": 300, "PhysicalSizeYUnit": "nm"}
    metadata |= {"TimeIncrement": 2, "Channel": {"Name": ["DAPI", "GFP"]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", BANDS, metadata=metadata)
    source = open_source(tmp_path / "a.ome.tif")
    assert (source.bands, source.spacing) == (("DAPI", "GFP"), Spacing((0.2, "µm"), (300, "nm"), t=(2, "s")))


@pytest.mark.parametrize(("unit", "spacing"), [("um", Spacing((0.5, "um"), (0.25, "um"), (3, "um"))), ("inch", None)])
def test_an_imagej_tiff_declares_its_spacing_and_bands(tmp_path, unit, spacing):
    metadata = {"axes": "CYX", "unit": unit, "spacing": 3, "Labels": ["DAPI", "GFP"]}
    tifffile.imwrite(tmp_path / "a.tif", BANDS, imagej=True, resolution=(2, 4), metadata=metadata)
    source = open_source(tmp_path / "a.tif")
    assert (source.bands, source.spacing) == (("DAPI", "GFP"), spacing)


def test_an_aperio_slide_declares_its_pixel_size(tmp_path):
    description = "Aperio Image Library v10\n56x40 (16x16) RAW|AppMag = 20|MPP = 0.4990"
    tifffile.imwrite(tmp_path / "a.svs", PIXELS, tile=(16, 16), description=description, metadata=None)
    assert open_source(tmp_path / "a.svs").spacing == Spacing((0.499, "µm"), (0.499, "µm"))


def test_a_decoder_error_without_a_message_is_reported_by_its_type():
    with pytest.raises(InputError, match=r"\(EOFError\)"), report_read_errors("a.png"):
        raise EOFError
