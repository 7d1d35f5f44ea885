"""Animations, VRTs, OME-Zarr stores, NumPy and MATLAB arrays, and videos."""

import json
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import scipy.io
import zarr
from PIL import Image
from rasterio.vrt import WarpedVRT

from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.axes import UndeclaredAxesError
from anysize.io.ome_zarr import list_label_images
from anysize.io.open import explain_unreadable, is_image, list_images, list_refs, open_raster, open_source, open_stored

STACK = np.random.default_rng(0).integers(0, 256, (5, 40, 56), np.uint8)


def read_planes(path, axes=None):
    return np.stack([open_raster(ref).read()[:, :, 0] for ref in list_refs(path, axes)])


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_each_frame_of_an_animation_is_an_image(tmp_path, suffix):
    path, frames = tmp_path / f"a.{suffix}", [Image.fromarray(frame) for frame in STACK]
    frames[0].save(path, save_all=True, append_images=frames[1:], lossless=True)
    assert [ref.t for ref in list_refs(path)] == [ref.z for ref in list_refs(path, "ZYX")] == list(range(5))
    np.testing.assert_array_equal(open_raster(list_refs(path)[3]).read()[:, :, 0], STACK[3])
    np.testing.assert_array_equal(read_planes(path), STACK)
    with pytest.raises(InputError, match="stack of 5 planes"):
        open_raster(path)


def write_geotiff(path, pixels, left=0):
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(2, 0, 500000 + 2 * left, 0, -2, 4000000)}
    with rasterio.open(path, "w", "GTiff", *pixels.shape[::-1], 1, dtype=pixels.dtype, **place) as file:
        file.write(pixels, 1)
    return path


def write_vrt(path, *names, band="", inside=""):
    sources = "".join(
        f'<SimpleSource><SourceFilename relativeToVRT="1">{name}</SourceFilename><SourceBand>1</SourceBand>'
        f'<SrcRect xOff="0" yOff="0" xSize="56" ySize="40"/><DstRect xOff="{56 * number}" yOff="0" xSize="56" '
        'ySize="40"/></SimpleSource>'
        for number, name in enumerate(names)
    )
    path.write_text(
        f'<VRTDataset rasterXSize="{56 * len(names)}" rasterYSize="40"><SRS>EPSG:32633</SRS>'
        f'<GeoTransform>500000, 2, 0, 4000000, 0, -2</GeoTransform><VRTRasterBand dataType="Byte" band="1" {band}>'
        f"<Description>nir</Description><NoDataValue>7</NoDataValue>{inside}{sources}</VRTRasterBand></VRTDataset>"
    )
    return path


def test_a_mosaic_is_read_by_window_from_many_threads(tmp_path):
    write_geotiff(tmp_path / "a & b.tif", STACK[0])
    Image.fromarray(STACK[1]).save(tmp_path / "b.png")
    write_vrt(tmp_path / "inner.vrt", "b.png")
    path = write_vrt(tmp_path / "a.vrt", "a &amp; b.tif", "inner.vrt")
    raster, expected = open_stored(path).render(), np.hstack(STACK[:2])
    assert (raster.nodata, raster.band_names, raster.spacing.x) == (7, ("nir",), (2, "metre"))
    assert set(open_source(path).list_files()) == set(tmp_path.iterdir())
    windows = [Window(top, left, 9, 30) for top in range(0, 30, 3) for left in range(0, 80, 7)]
    with ThreadPoolExecutor(4) as pool:
        for window, pixels in zip(windows, pool.map(raster.read, windows), strict=True):
            np.testing.assert_array_equal(pixels[:, :, 0], expected[window.slices])


def test_a_warped_vrt_agrees_with_gdal(tmp_path):
    with rasterio.open(write_geotiff(tmp_path / "a.tif", STACK[0])) as file, WarpedVRT(file, crs="EPSG:4326") as warped:
        rasterio.shutil.copy(warped, tmp_path / "a.vrt", "VRT")
    with rasterio.open(tmp_path / "a.vrt") as file:
        np.testing.assert_array_equal(open_raster(tmp_path / "a.vrt").read()[:, :, 0], file.read(1))


def test_a_vrt_reads_only_local_images_and_runs_no_code(tmp_path):
    write_geotiff(tmp_path / "a.tif", STACK[0])
    url = (tmp_path / "a.tif").as_uri()
    write_vrt(tmp_path / "inner.vrt", url)
    (tmp_path / "service.xml").write_text("<GDAL_WMS/>")
    causes = {
        url: "only local files",
        f"/vsicurl/{url}": "only local files",
        "inner.vrt": "only local files",
        "service.xml": "not a TIFF",
        "gone.tif": "gone.tif, which is missing",
        "a.vrt": "refers to itself",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            open_raster(write_vrt(tmp_path / "a.vrt", name))
    code = "<PixelFunctionType>m.f</PixelFunctionType><pixelfunctionlanguage>Python</pixelfunctionlanguage>"
    with pytest.raises(InputError, match="Python code"):
        open_raster(write_vrt(tmp_path / "a.vrt", "a.tif", band='subClass="VRTDerivedRasterBand"', inside=code))


def write_ome_zarr(path, array, names, version, **attributes):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    axes = [{"name": name} | ({} if name == "c" else {"unit": "micrometer"}) for name in names]
    datasets = []
    for level, step in enumerate((1, 2)):
        group.create_array(str(level), data=array[..., ::step, ::step], chunks=(1,) * (array.ndim - 2) + (16, 16))
        scale = [3] * (array.ndim - 2) + [0.5 * step] * 2
        datasets.append({"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": scale}]})
    attributes["multiscales"] = [{"axes": axes, "datasets": datasets}]
    group.attrs.update(attributes if version == 2 else {"ome": attributes})
    return path


@pytest.mark.parametrize("version", [2, 3])
def test_an_ome_zarr_store_is_one_image_with_its_labels(tmp_path, version):
    channels = {"channels": [{"label": "DAPI"}, {"label": "GFP"}]}
    path = write_ome_zarr(tmp_path / "a.ome.zarr", np.stack([STACK, ~STACK]), "czyx", version, omero=channels)
    labels = write_ome_zarr(path / "labels" / "cells", STACK // 64, "zyx", version)
    assert list_images(tmp_path) == list_images(path) == [path] and list_label_images(path) == [labels]
    np.testing.assert_array_equal(read_planes(path), STACK)
    np.testing.assert_array_equal(read_planes(labels), STACK // 64)
    raster = open_stored(list_refs(path)[2]).render()
    assert raster.band_names == ("DAPI", "GFP")
    assert [step and step.convert("um") for step in raster.spacing] == [0.5, 0.5, 3, None]
    np.testing.assert_array_equal(raster.pick_level((10, 10)).read()[:, :, 1], ~STACK[2, ::2, ::2])
    assert not set(open_source(path).list_files()) & set(open_source(labels).list_files())


def test_the_fields_of_a_plate_are_series(tmp_path):
    plate = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    plate.attrs["plate"] = {"wells": [{"path": "A/1"}, {"path": "B/1"}]}
    for number, well in enumerate(("A/1", "B/1")):
        plate.create_group(well).attrs["well"] = {"images": [{"path": "0"}]}
        write_ome_zarr(tmp_path / "a.zarr" / well / "0", STACK[number], "yx", 2)
    assert [ref.series for ref in list_refs(tmp_path / "a.zarr")] == [0, 1]
    np.testing.assert_array_equal(read_planes(tmp_path / "a.zarr"), STACK[:2])


def test_pickled_chunks_are_refused(tmp_path):
    file = write_ome_zarr(tmp_path / "a.zarr", STACK, "zyx", 2) / "0" / ".zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(InputError, match="pickled"):
        list_refs(tmp_path / "a.zarr")


def test_published_stores_agree_with_zarr(shared):
    for store, level in (("tubhiswt4D_sub.zarr", "0"), ("6001240_labels_v0.5.zarr", "2")):
        path = shared / "data" / "exports" / "ome-zarr" / store
        for image in (path, *list_label_images(path)):
            array, refs = zarr.open_array(image / level, mode="r"), list_refs(image)
            assert len(refs) == len(list_refs(path))
            np.testing.assert_array_equal(open_raster(refs[-1]).read()[:, :, -1], array[(-1,) * (array.ndim - 2)])


def save_hdf5_mat(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in variables.items():
            file[name] = array.T
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


SAVERS = {
    "a.npz": lambda path, variables: np.savez_compressed(path, **variables),
    "a.mat": scipy.io.savemat,
    "hdf5.mat": save_hdf5_mat,
}


@pytest.mark.parametrize("name", SAVERS)
def test_variables_of_one_size_are_named_bands_and_tables_are_passed_over(tmp_path, name):
    tables = {"inst_centroid": np.zeros((9000, 2)), "count": np.ones((1, 1))}
    SAVERS[name](tmp_path / name, {"inst_map": STACK[0].astype(float), "type_map": STACK[1]} | tables)
    raster = open_stored(tmp_path / name).raster
    assert raster.band_names == ("inst_map", "type_map")
    np.testing.assert_array_equal(raster.read(Window(3, 4, 9, 7)), STACK[:2, 3:12, 4:11].transpose(1, 2, 0))


@pytest.mark.parametrize("name", SAVERS)
def test_a_label_beside_its_image_never_becomes_a_band_of_it(tmp_path, name):
    SAVERS[name](tmp_path / name, {"label": STACK[3], "image": STACK[:3].transpose(1, 2, 0)})
    np.testing.assert_array_equal(open_raster(tmp_path / name).read(), STACK[:3].transpose(1, 2, 0))
    np.testing.assert_array_equal(open_stored(tmp_path / name).raster.read()[:, :, 0], STACK[3])


@pytest.mark.parametrize("name", [*SAVERS, "a.npy"])
def test_an_array_of_three_axes_is_asked_about(tmp_path, name):
    axes, array = ("YXZ", STACK.transpose(1, 2, 0)) if name.endswith("mat") else ("ZYX", STACK)
    SAVERS.get(name, lambda path, _: np.save(path, np.asfortranarray(array)))(tmp_path / name, {"a": array})
    with pytest.raises(UndeclaredAxesError, match=f"--axes {axes} for 5 slices"):
        list_refs(tmp_path / name)
    np.testing.assert_array_equal(read_planes(tmp_path / name, axes), STACK)


def test_the_array_in_a_struct_is_found(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"GTinst": {"Segmentation": STACK[0], "Categories": [1, 2], "name": "x"}})
    np.testing.assert_array_equal(open_raster(tmp_path / "a.mat").read()[:, :, 0], STACK[0])


def test_files_without_an_image_are_not_listed_and_a_pickle_is_explained(tmp_path):
    np.save(tmp_path / "mean.npy", np.zeros(3))
    np.save(tmp_path / "a_seg.npy", {"masks": STACK[0]})
    scipy.io.savemat(tmp_path / "camera.mat", {"K": np.eye(3)})
    (tmp_path / "material.mat").write_text("shader: 1")
    np.save(tmp_path / "mask.npy", STACK[0] > 99)
    assert [path.name for path in tmp_path.iterdir() if is_image(path)] == ["mask.npy"]
    np.testing.assert_array_equal(open_raster(tmp_path / "mask.npy").read()[:, :, 0], (STACK[0] > 99) * 255)
    assert "Cellpose" in str(explain_unreadable(tmp_path / "a_seg.npy"))
    assert explain_unreadable(tmp_path / "mean.npy") is None


@pytest.mark.parametrize("head", [b"\0\0\0\x20ftypisom", b"RIFF\0\0\0\0AVI LIST", b"\x1a\x45\xdf\xa3"])
def test_a_damaged_video_is_called_a_video(tmp_path, head):
    (tmp_path / "a.png").write_bytes(head + bytes(99))
    with pytest.raises(InputError, match="the video is damaged"):
        open_raster(tmp_path / "a.png")
