"""Files that hold several planes or series: what they declare, what `axes` overrides, and what is asked."""

import pickle
import re

import numpy as np
import pytest
import tifffile

from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.axes import UndeclaredAxesError
from anysize.io.open import list_refs, open_raster, open_source, open_stored, split_array
from anysize.io.source import ImageRef

LENGTHS = {"T": 3, "Z": 4, "C": 2, "Y": 40, "X": 56, "S": 3}
GREY = {"photometric": "minisblack"}


def draw(axes):
    return np.random.default_rng(0).integers(0, 256, [LENGTHS[letter] for letter in axes], np.uint8)


def assert_planes(refs, array, axes):
    """Compare the images with the planes of an array, by time and then by depth."""
    axes = axes.replace("S", "C")
    full = "".join(letter for letter in "TZYXC" if letter not in axes) + axes
    array = array.reshape((1,) * (5 - array.ndim) + array.shape).transpose([full.index(letter) for letter in "TZYXC"])
    times, slices = (range(count) if count > 1 else [None] for count in array.shape[:2])
    assert [(ref.t, ref.z) for ref in refs] == [(t, z) for t in times for z in slices]
    window = Window(3, 5, 9, 7)
    for ref in refs:
        plane = array[ref.t or 0, ref.z or 0]
        np.testing.assert_array_equal(open_raster(ref).read(), plane)
        np.testing.assert_array_equal(open_stored(ref).raster.read(window), plane[window.slices])


@pytest.mark.parametrize("storage", [{}, {"compression": "zlib"}, {"byteorder": ">"}])
@pytest.mark.parametrize("kind", [{"imagej": True}, {"ome": True}, {"ome": True, "tile": (16, 16)}, {}])
@pytest.mark.parametrize("axes", ["TYX", "ZYX", "CYX", "TZCYX", "ZCYX", "TYXS"])
def test_declared_planes_are_planes(tmp_path, axes, kind, storage):
    colour = {"photometric": "rgb"} if "S" in axes else GREY
    tifffile.imwrite(tmp_path / "a.tif", draw(axes), metadata={"axes": axes}, **kind, **storage, **colour)
    assert_planes(list_refs(tmp_path / "a.tif"), draw(axes), axes)


@pytest.mark.parametrize("storage", [{}, {"compression": "zlib"}])
@pytest.mark.parametrize("axes", ["ZYX", "CYX", "YXC", "YXZ", "CZYX", "ZTYX", "TYXC", "ZXY"])
def test_the_given_axes_say_how_to_read_an_undeclared_array(tmp_path, axes, storage):
    tifffile.imwrite(tmp_path / "a.tif", draw(axes), **storage, **GREY)
    assert_planes(list_refs(tmp_path / "a.tif", axes.lower()), draw(axes), axes)


@pytest.mark.parametrize("storage", [{}, {"compression": "zlib"}])
def test_the_given_axes_override_what_a_file_declares(tmp_path, storage):
    tifffile.imwrite(tmp_path / "a.tif", draw("TYX"), imagej=True, metadata={"axes": "TYX"}, **storage)
    assert_planes(list_refs(tmp_path / "a.tif", "CYX"), draw("TYX"), "CYX")
    tifffile.imwrite(tmp_path / "b.tif", draw("TYX"), photometric="rgb", planarconfig="separate", **storage)
    assert_planes(list_refs(tmp_path / "b.tif", "TYX"), draw("TYX"), "TYX")
    tifffile.imwrite(tmp_path / "c.tif", draw("ZYXS"), photometric="rgb", **storage)
    assert_planes(list_refs(tmp_path / "c.tif"), draw("ZYXS"), "TYXS")
    for axes in ("ZYX", "ZYXC"):
        assert_planes(list_refs(tmp_path / "c.tif", axes), draw("ZYXS"), "ZYXS")


def test_axes_that_do_not_fit_are_refused_and_a_single_image_stays_one(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", draw("ZYX"), **GREY)
    for axes, cause in {"TZYX": "4 x 40 x 56", "YX": "does not fit", "ZZX": "not a list of axes"}.items():
        with pytest.raises(InputError, match=cause):
            list_refs(tmp_path / "a.tif", axes)
    tifffile.imwrite(tmp_path / "b.tif", draw("YXS"))
    assert list_refs(tmp_path / "b.tif", "ZYX") == [ImageRef(tmp_path / "b.tif")]


@pytest.mark.parametrize("shape", [(2, 40, 56), (3, 40, 56), (51, 40, 56), (60, 40, 30), (2, 5, 40, 56)])
@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}])
def test_undeclared_pages_are_asked_about_and_each_answer_keeps_every_pixel(tmp_path, shape, options):
    path, array = tmp_path / "a.tif", np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    tifffile.imwrite(path, array, **GREY, **options)
    with pytest.raises(UndeclaredAxesError) as caught:
        list_refs(path)
    error = pickle.loads(pickle.dumps(caught.value))
    assert tuple(re.findall(r"--axes (\w+)", str(error))) == error.choices
    assert error.choices[0] == "TZYX"[-len(shape) :]
    for axes in error.choices:
        assert_planes(list_refs(path, axes), array, axes)
    assert list_refs(path, bands=error.count) == [ImageRef(path)]
    assert open_raster(path).channels == error.count


def test_each_position_is_a_series_but_a_label_or_a_pyramid_level_is_not(tmp_path):
    path, stacks = tmp_path / "a.ome.tif", [draw("TYX") // number for number in (1, 2, 3)]
    with tifffile.TiffWriter(path) as tiff:
        for number, stack in enumerate(stacks, 1):
            metadata = {"axes": "TYX", "PhysicalSizeX": number, "PhysicalSizeY": number}
            tiff.write(stack, subifds=1, tile=(16, 16), metadata=metadata, **GREY)
            tiff.write(stack[:, ::2, ::2], subfiletype=1, tile=(16, 16), **GREY)
        tiff.write(draw("YXS"), metadata={"Name": "label image"})
    refs = list_refs(path)
    assert [ref.series for ref in refs] == [0] * 3 + [1] * 3 + [2] * 3
    for series, stack in enumerate(stacks):
        assert_planes(refs[3 * series : 3 * series + 3], stack, "TYX")
        assert open_raster(refs[3 * series]).spacing.x.value == series + 1
    np.testing.assert_array_equal(open_stored(refs[4]).raster.levels[0].read()[:, :, 0], stacks[1][1, ::2, ::2])


def test_an_imagej_stack_with_one_directory_is_read_whole(tmp_path):
    """ImageJ writes a stack of over 4 GB in this way."""
    tifffile.imwrite(tmp_path / "a.tif", draw("TZCYX"), imagej=True, truncate=True)
    assert_planes(list_refs(tmp_path / "a.tif"), draw("TZCYX"), "TZCYX")


def test_a_stack_is_parsed_once_for_all_its_planes(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", draw("TZYX"), imagej=True, metadata={"axes": "TZYX"}, compression="zlib")
    opened, real = [], tifffile.TiffFile
    monkeypatch.setattr(tifffile, "TiffFile", lambda file: opened.append(file) or real(file))
    assert_planes(open_source(tmp_path / "a.tif").refs(), draw("TZYX"), "TZYX")
    assert len(opened) == 1


def test_an_array_in_memory_is_split_by_its_axes():
    planes = split_array(draw("CTYX"), "CTYX")
    assert [(t, z) for t, z, _ in planes] == [(0, None), (1, None), (2, None)]
    np.testing.assert_array_equal(planes[2][2].read(), draw("CTYX")[:, 2].transpose(1, 2, 0))
    with pytest.raises(InputError, match="do not fit"):
        split_array(draw("TYX"), "TZYX")


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True, "compression": "zlib"}, {"compression": "zlib"}])
def test_a_stack_that_is_cut_short_is_not_read_as_a_shorter_one(tmp_path, options):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, draw("ZYX"), metadata={"axes": "ZYX"}, **options, **GREY)
    path.write_bytes(path.read_bytes()[:5500])
    with pytest.raises(InputError, match="cut short"):
        for ref in list_refs(path):
            open_raster(ref)


@pytest.mark.parametrize("axis", "CT")
def test_each_file_of_an_ome_set_gives_only_its_planes_with_all_their_bands(tmp_path, axis):
    stack, files = draw("TYX"), [tmp_path / f"{number}.ome.tif" for number in range(3)]
    parts = "".join(
        f'<TiffData First{axis}="{number}" IFD="0" PlaneCount="1"><UUID FileName="{file.name}">urn:uuid:{number}</UUID>'
        "</TiffData>"
        for number, file in enumerate(files)
    )
    sizes = " ".join(
        f'Size{name}="{size}"' for name, size in ({"X": 56, "Y": 40, "Z": 1, "C": 1, "T": 1} | {axis: 3}).items()
    )
    for number, file in enumerate(files):
        pixels = f'<Pixels DimensionOrder="XYCZT" Type="uint8" {sizes}>{parts}</Pixels>'
        description = f'<?xml version="1.0"?><OME UUID="urn:uuid:{number}"><Image>{pixels}</Image></OME>'
        tifffile.imwrite(file, stack[number], description=description, metadata=None)
    if axis == "T":
        assert_planes(list_refs(files[1]), stack[1], "YX")
    else:
        assert_planes(list_refs(files[1]), stack, "CYX")
        assert_planes(list_refs(files[0], band_files=files), stack, "CYX")


@pytest.mark.parametrize("count", [3, 70])
def test_pages_that_were_written_one_by_one_are_one_stack(tmp_path, count):
    stack = np.random.default_rng(0).integers(0, 256, (count, 16, 20), np.uint8)
    for page in stack:
        tifffile.imwrite(tmp_path / "a.tif", page, append=True)
    with pytest.raises(UndeclaredAxesError):
        list_refs(tmp_path / "a.tif")
    assert_planes(list_refs(tmp_path / "a.tif", "ZYX"), stack, "ZYX")
