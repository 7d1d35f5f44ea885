"""Vector labels lie on the right rasters, and the GeoJSON that `predict` writes lies in its input's place."""

import json
import shutil

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from rasterio.control import GroundControlPoint

import anysize
from predicting import STORED
from tool_files import ORIGIN, PIXEL, UTM, on_map, write_geotiff, write_layer

ROOFS = [on_map(shapely.box(left, top, left + 8, top + 8)) for left in (4, 24, 44) for top in (4, 28)]
ALBERS = "+proj=aea +lat_1=29 +lat_2=45 +lat_0=23 +lon_0=-91 +ellps=GRS80 +units=m"
"""A system that has no EPSG code."""


def check(data, **options):
    return anysize.check(data, pretrained=False, **options)


def summarise(checked):
    return [entry["name"] for entry in checked["classes"]], checked["objects"], sum(checked["splits"].values())


@pytest.mark.parametrize("second", ["layer", "water.shp", "water.geojson"])
def test_layers_and_files_name_their_classes(tmp_path, second):
    write_geotiff(tmp_path / "scene.tif")
    write_layer(tmp_path / ("survey.gpkg" if second == "layer" else "roofs.gpkg"), ROOFS[:4], layer="roofs")
    write_layer(tmp_path / ("survey.gpkg" if second == "layer" else second), ROOFS[4:], layer="water")
    assert summarise(check(tmp_path)) == (["roofs", "water"], 6, 1)


@pytest.mark.parametrize("suffix", [".geojson", ".shp"])
def test_what_was_derived_from_a_scene_is_neither_an_image_nor_a_class(tmp_path, suffix):
    write_geotiff(tmp_path / "scene.tif")
    write_layer(tmp_path / f"roofs{suffix}", ROOFS)
    write_layer(tmp_path / f"roi{suffix}", [on_map(shapely.box(0, 0, 58, 40))])
    mask = np.zeros((40, 60), np.uint8)
    mask[4:12, 4:12] = 255
    write_geotiff(tmp_path / "roofs.tif", mask)
    write_geotiff(tmp_path / "unet_v2.tif", np.dstack([mask, 0 * mask, 0 * mask]))
    write_geotiff(tmp_path / "out.tif", np.random.default_rng(0).random((40, 60), np.float32))
    checked = check(tmp_path)
    assert summarise(checked) == (["roofs"], 6, 1) and checked["channels"] == 3


@pytest.mark.parametrize(("lost", "cause"), [("dbf", "incomplete"), ("shx", "incomplete"), ("half", "cut short")])
def test_a_broken_shapefile_is_named_by_its_main_file(tmp_path, lost, cause):
    write_geotiff(tmp_path / "scene.tif")
    path = write_layer(tmp_path / "roofs.shp", ROOFS)
    if lost == "half":
        path.write_bytes(path.read_bytes()[:400])
    else:
        path.with_suffix(f".{lost}").unlink()
    with pytest.raises(anysize.InputError, match=cause) as raised:
        check(tmp_path)
    assert raised.value.path == path


def test_no_code_is_read_from_the_digits_of_a_wkt(tmp_path):
    write_geotiff(tmp_path / "scene.tif", crs=ALBERS)
    # It names EPSG and ends with digits, but it is neither a code nor complete.
    name = rasterio.CRS.from_proj4(ALBERS).to_wkt().partition('"]]')[0]
    assert "EPSG" in name and name[-4:].isdigit()
    feature = {"type": "Feature", "geometry": ROOFS[0].__geo_interface__, "crs": {"properties": {"name": name}}}
    (tmp_path / "scene.geojson").write_text(json.dumps(feature))
    with pytest.raises(anysize.InputError, match="from its own system"):
        check(tmp_path)


@pytest.mark.parametrize("kind", ["no code", "no system", "control points"])
def test_predicted_outlines_open_in_place_and_read_back(tmp_path, kind):
    pixels = np.full((48, 64, 3), 30, np.uint8)
    pixels[5:19, 5:19] = pixels[26:40, 40:54] = 130
    options = {"crs": {"no code": ALBERS, "no system": None, "control points": UTM}[kind]}
    if kind == "control points":
        corners = [(0, 0), (0, 64), (48, 0), (48, 64)]
        options["gcps"] = [GroundControlPoint(y, x, ORIGIN[0] + PIXEL * x, ORIGIN[1] - PIXEL * y) for y, x in corners]
    image = write_geotiff(tmp_path / "data/scene.tif", pixels, **options)
    anysize.load(STORED / "instance").predict_files(image, tmp_path / "out")
    meta, _, outlines, _ = pyogrio.raw.read(tmp_path / "out/scene.geojson")
    crs = rasterio.CRS.from_user_input(meta["crs"])
    if kind == "no system":
        assert not crs.is_geographic
    else:
        assert crs == rasterio.CRS.from_user_input(options["crs"])
    assert (
        len(outlines) and shapely.covers(on_map(shapely.box(-0.1, -0.1, 64.1, 48.1)), shapely.from_wkb(outlines)).all()
    )
    shutil.copy(tmp_path / "out/scene.geojson", tmp_path / "data")
    assert check(tmp_path / "data/scene.geojson", set={"data.predictions": True})["objects"] == len(outlines)
