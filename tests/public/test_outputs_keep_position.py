"""Every output opens in its input's place and at its scale. GDAL and tifffile are the judges."""

import shutil

import numpy as np
import pyogrio
import pytest
import rasterio
import rasterio.shutil
import shapely
import tifffile
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from predicting import MEASURED, STORED, contents, read_rows, save
from splitting import command

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

UTM = rasterio.CRS.from_epsg(32633)
TRANSFORM = rasterio.Affine(0.5, 0.125, 500_000, 0.25, -0.5, 5_000_000)


def to_map(x, y):
    return rasterio.transform.xy(TRANSFORM, y, x, offset="ul")


PLACES = {
    "no EPSG code": {"crs": "+proj=tmerc +lon_0=13.3 +x_0=1000 +ellps=GRS80", "transform": TRANSFORM},
    "not for GeoTIFF keys": {"crs": "+proj=eqearth +lon_0=11 +datum=WGS84", "transform": TRANSFORM},
    "control points": {
        "crs": UTM,
        "gcps": [GroundControlPoint(row, column, *to_map(column, row)) for row in (0, 40) for column in (0, 30)],
    },
    "RPCs": {
        "rpcs": RPC(
            **{"height_off": 100, "height_scale": 500, "lat_off": 45, "lat_scale": 0.001, "long_off": 15},
            **{"long_scale": 0.001, "line_off": 20, "line_scale": 20, "samp_off": 24, "samp_scale": 24},
            line_num_coeff=[0, 0, -1] + [0] * 17,
            samp_num_coeff=[0, 1] + [0] * 18,
            line_den_coeff=[1] + [0] * 19,
            samp_den_coeff=[1] + [0] * 19,
        )
    },
}


def load_input(task):
    return np.asarray(Image.open(STORED / task / "input.png"))


def write_map(path, pixels, driver="GTiff", **place):
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    path.parent.mkdir(exist_ok=True)
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with rasterio.open(path, "w", driver=driver, dtype="uint8", **shape, **place) as file:
        file.write(bands)
    return path


def locate(path, x, y):
    """The CRS, and the map position that GDAL gives to a point whose pixel centres are at +0.5."""
    with rasterio.open(path) as file:
        if file.rpcs:
            position = rasterio.transform.xy(file.rpcs, y, x, zs=file.rpcs.height_off, offset="ul")
            return rasterio.CRS.from_epsg(4326), position
        points, crs = file.gcps
        return crs or file.crs, rasterio.transform.xy(points or file.transform, y, x, offset="ul")


def assert_same_place(found, expected):
    assert found[0] == expected[0] and np.allclose(found[1], expected[1], rtol=0, atol=1e-6)


@pytest.fixture
def predict(capsys):
    """Runs `anysize predict` with the stored model of a task, and gives the exit code."""

    def predict(task, *arguments):
        code, _, predict.message = command(capsys, "predict", STORED / task, *arguments)
        return code

    return predict


@pytest.mark.parametrize("place", PLACES)
def test_masks_scores_and_overlays_lie_on_their_input(tmp_path, predict, place):
    image = write_map(tmp_path / "a.tif", load_input("semantic"), **PLACES[place])
    assert predict("semantic", image, "--out", tmp_path / "out", "--scores", "--overlay") == 0
    for name in ("a.tif", "a.scores.tif", "a.overlay.jpg"):
        assert_same_place(locate(tmp_path / "out" / name, 7, 19), locate(image, 7, 19))


@pytest.mark.parametrize("place", PLACES)
def test_ids_outlines_and_map_columns_lie_on_their_input(tmp_path, predict, place):
    image = write_map(tmp_path / "a.tif", load_input("instance"), **PLACES[place])
    assert predict("instance", image, "--out", tmp_path / "out") == 0
    assert_same_place(locate(tmp_path / "out/a.tif", 7, 19), locate(image, 7, 19))
    meta, _, outlines, _ = pyogrio.raw.read(tmp_path / "out/a.geojson")
    rows, ids = read_rows(tmp_path / "out/objects.csv"), tifffile.imread(tmp_path / "out/a.tif")
    assert len(rows) == len(outlines) > 0
    for row, outline in zip(rows, shapely.from_wkb(outlines), strict=True):
        y, x = np.argwhere(ids == int(row["id"])).mean(axis=0) + 0.5
        expected = locate(image, x, y)
        assert_same_place((rasterio.CRS.from_user_input(meta["crs"]), outline.centroid.coords[0]), expected)
        assert np.allclose([float(row["map_x"]), float(row["map_y"])], expected[1], rtol=0, atol=1e-6)


def test_a_vrt_gets_a_geotiff_and_never_replaces_its_tiles(tmp_path, predict):
    tile = write_map(tmp_path / "tiles/a.tif", load_input("semantic"), crs=UTM, transform=TRANSFORM)
    before = tile.read_bytes()
    rasterio.shutil.copy(tile, tmp_path / "a.vrt", driver="VRT")
    assert predict("semantic", tmp_path / "a.vrt", "--out", tile.parent, "--overwrite") == 0
    assert tile.read_bytes() == before
    assert_same_place(locate(tile.parent / "a.vrt.tif", 7, 19), (UTM, to_map(7, 19)))


def write_picture(folder, name="a.png", world_file="a.pgw", crs=UTM):
    path = save(folder / name, load_input("semantic"))
    x, y = to_map(0.5, 0.5)
    (folder / world_file).write_text(f"0.5\n0.25\n0.125\n-0.5\n{x}\n{y}\n")
    if crs:
        (folder / "a.prj").write_text(crs.to_wkt(version="WKT1_ESRI"))
    return path


@pytest.mark.parametrize(("name", "world_file"), [("a.png", "a.pgw"), ("a.jpg", "a.jgw"), ("a.bmp", "a.WLD")])
def test_the_mask_of_a_picture_with_a_world_file_lies_on_it(tmp_path, predict, name, world_file):
    image = write_picture(tmp_path / "in", name, world_file)
    assert predict("semantic", image, "--out", tmp_path / "out", "--scores", "--overlay") == 0
    for output in ("a.png", "a.scores.tif", "a.overlay.jpg"):
        assert_same_place(locate(tmp_path / "out" / output, 7, 19), (UTM, to_map(7, 19)))
    # Programs that do not read an .aux.xml rely on the world file.
    (tmp_path / "out/a.png.aux.xml").unlink()
    assert_same_place(locate(tmp_path / "out/a.png", 7, 19), (None, to_map(7, 19)))


def test_world_files_follow_the_rules_of_the_output_folder(tmp_path, predict):
    image, out = write_picture(tmp_path / "in"), tmp_path / "out"
    assert predict("semantic", image, "--out", out, "--overlay") == 0
    first = contents(out)
    # A GIS stores statistics beside each raster that it displays. That is no edit.
    for name in ("a.png", "a.overlay.jpg"):
        with rasterio.open(out / name) as file:
            file.stats()
    assert contents(out) != first
    assert predict("semantic", image, "--out", out, "--overlay") == 0 and contents(out) == first
    (out / "a.pgw").write_text("1\n0\n0\n-1\n5\n5\n")
    assert predict("semantic", image, "--out", out) == 2
    shutil.rmtree(out)
    assert predict("semantic", image, "--out", out) == 0
    for name in ("a.pgw", "a.prj"):
        (tmp_path / "in" / name).unlink()
    assert predict("semantic", image, "--out", out, "--resume") == 0 and set(contents(out)) == {"a.png", *MEASURED}


def test_predicting_beside_a_picture_keeps_its_world_file(tmp_path, predict):
    image = write_picture(tmp_path)
    before = contents(tmp_path)
    assert predict("semantic", image, "--out", tmp_path) == 0
    assert contents(tmp_path).items() > before.items()
    assert_same_place(locate(tmp_path / "a.png.png", 7, 19), (UTM, to_map(7, 19)))


@pytest.mark.parametrize("place", ["no EPSG code", "control points", "RPCs"])
def test_a_shrunken_overlay_covers_its_input(tmp_path, predict, place):
    image = write_map(tmp_path / "a.tif", np.zeros((8, 2 * 8192), np.uint8), nodata=0, **PLACES[place])
    assert predict("semantic", image, "--out", tmp_path / "out", "--overlay", "--tile", "8x2048") == 0
    assert Image.open(tmp_path / "out/a.overlay.jpg").size == (8192, 4)
    assert_same_place(locate(tmp_path / "out/a.overlay.jpg", 10, 3), locate(image, 20, 6))


@pytest.mark.parametrize("source", ["imagej", "ome", "option"])
def test_the_outputs_of_a_micrograph_keep_its_pixel_size(tmp_path, predict, source):
    pixels = np.tile(load_input("semantic"), (1, 8))
    options = {
        "imagej": {"imagej": True, "resolution": (1 / 0.65, 1 / 0.65), "metadata": {"unit": "um"}},
        "ome": {"ome": True, "metadata": {"PhysicalSizeX": 0.65, "PhysicalSizeY": 0.65}},
        "option": {},
    }
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options[source])
    given = ["--pixel-size", "0.65um"] if source == "option" else []
    assert predict("semantic", tmp_path / "a.tif", "--out", tmp_path / "out", "--scores", *given) == 0
    for name in ("a.tif", "a.scores.tif"):
        with tifffile.TiffFile(tmp_path / "out" / name) as tiff:
            assert tiff.imagej_metadata["unit"] == "um" and tiff.asarray().shape[:2] == pixels.shape
            assert tiff.pages.first.resolution == pytest.approx((1 / 0.65, 1 / 0.65))


def test_a_given_pixel_size_calibrates_a_png(tmp_path, predict):
    assert predict("semantic", STORED / "semantic/input.png", "--out", tmp_path, "--pixel-size", "0.5um") == 0
    assert Image.open(tmp_path / "input.png").info["dpi"] == pytest.approx((25_400 / 0.5, 25_400 / 0.5))
