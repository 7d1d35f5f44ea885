"""Outlines are valid, exact and without gaps, and the files for maps open in the right place in GDAL."""

import json

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from rasterio.features import rasterize
from rasterio.warp import transform_geom
from scipy import ndimage

from annotating import opened, records_of, reference_mask
from anysize.formats import gis, outlines
from anysize.formats.outlines import COCO_CLEARANCE, join_rings, trace_outlines
from anysize.structures import Schema
from anysize.structures.raster import ArrayRaster
from anysize.tiling import regions
from exporting import awkward_ids, export, make_result, to_objects

SIZE = (45, 70)
SCHEMA = Schema(classes=[{"name": name, "value": value} for value, name in enumerate(["water", "wood", "field"])])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(outlines, "_BLOCK_SIDE", 16)
    monkeypatch.setattr(regions, "_BLOCK_SIDE", 16)


def trace(labels, size, clearance):
    found = list(
        trace_outlines(make_result(labels, SCHEMA, ArrayRaster(np.zeros(size, np.uint8))), clearance, rows=True)
    )
    return found, np.array([shapely.MultiPolygon([(p[0], p[1:]) for p in entry.parts]) for entry in found])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("clearance", [None, 0.01])
def test_regions_are_valid_exact_and_without_gaps(seed, clearance):
    indices = awkward_ids(SIZE, seed) % 3
    found, polygons = trace(indices, SIZE, clearance)
    assert len(found) == sum(ndimage.label(indices == index, np.ones((3, 3)))[1] for index in range(3))
    assert shapely.is_valid(polygons).all()
    assert shapely.area(polygons).tolist() == [entry.row["area"] for entry in found]
    assert shapely.union_all(polygons).equals(shapely.box(0, 0, *SIZE[::-1]))
    assert np.array_equal(rasterize(zip(polygons, (entry.class_index for entry in found), strict=True), SIZE), indices)
    if clearance and hasattr(shapely, "coverage_is_valid"):
        assert shapely.coverage_is_valid(polygons)


def test_simplifying_removes_steps_and_keeps_corners(monkeypatch):
    monkeypatch.setattr(outlines, "_BLOCK_SIDE", 1024)
    rows, columns = np.indices((200, 300))
    ids = (np.hypot(rows - 100, columns - 100) < 80).astype(int)
    ids[10:190, 200:290] = 2
    steps, simple = (shapely.get_num_coordinates(trace(to_objects(ids), ids.shape, at)[1]) for at in (None, 0.01))
    assert simple[0] < steps[0] / 3 and simple[1] == steps[1] == 5


def test_pycocotools_fills_simplified_polygons_of_any_slope_exactly(monkeypatch):
    monkeypatch.setattr(outlines, "_BLOCK_SIDE", 1024)
    size, rng = (160, 160), np.random.default_rng(0)
    for corners in rng.uniform(-40, 200, (60, 3, 2)):
        mask = rasterize([shapely.Polygon(corners)], size)
        for entry in trace(to_objects(mask), size, COCO_CLEARANCE)[0]:
            ring = join_rings([ring for rings in entry.parts for ring in rings])
            assert np.array_equal(reference_mask([ring.ravel().tolist()], size), mask)


def test_a_region_with_too_many_corners_is_cut_and_measured_once(monkeypatch):
    monkeypatch.setattr(outlines, "MAX_CORNERS", 40)
    indices = awkward_ids(SIZE, 1) % 2
    found, polygons = trace(indices, SIZE, 0.01)
    assert len(found) > len({entry.id for entry in found}) and shapely.is_valid(polygons).all()
    assert sum(entry.row.get("area", 0) for entry in found) == shapely.area(polygons).sum() == indices.size
    assert np.array_equal(rasterize(zip(polygons, (entry.class_index for entry in found), strict=True), SIZE), indices)


@pytest.mark.parametrize("format", ["geojson", "gpkg"])
@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:32633", (0.5, 0, 500_000, 0, -0.5, 5_000_000)),
        ("EPSG:4326", (1e-5, 0, 15, 0, -1e-5, 62)),
        ("EPSG:2263", (2, 0.5, 1_000_000, 0.5, -2, 200_000)),
        ("+proj=laea +lat_0=50 +lon_0=9 +ellps=GRS80", (3, 0, 1000, 0, 3, 2000)),
        ("EPSG:3857", (2, 0, 1_000_000, 0, -2, 100_000)),
        ("EPSG:3395", (2, 0, 1_000_000, 0, -2, 8_000_000)),
        ("EPSG:3413", (30, 0, 100_000, 0, -30, -900_000)),
        ("EPSG:3034", (10, 0, 4_000_000, 0, -10, 2_600_000)),
    ],
)
def test_gdal_finds_the_polygons_in_place_with_their_square_metres(format, crs, transform, tmp_path, monkeypatch):
    monkeypatch.setattr(gis, "_BATCH_CHARACTERS", 4000)
    indices, transform = awkward_ids(SIZE, 2) % 3, rasterio.Affine(*transform)
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", *SIZE[::-1], 1, crs, transform, "uint8") as file:
        file.write(np.ones((1, *SIZE), np.uint8))
    export(format, "semantic", SCHEMA, {tmp_path / "a.tif": [indices]})
    meta, _, encoded, columns = pyogrio.raw.read(tmp_path / f"a.{format}")
    polygons, fields = shapely.from_wkb(encoded), dict(zip(meta["fields"], columns, strict=True))
    assert rasterio.CRS.from_user_input(meta["crs"]) == rasterio.CRS.from_user_input(crs)
    assert shapely.is_valid(polygons).all() and all(part.exterior.is_ccw for part in shapely.get_parts(polygons))
    classes = map(SCHEMA.names.index, fields["class"])
    assert np.array_equal(rasterize(zip(polygons, classes, strict=True), SIZE, transform=transform), indices)
    equal_area = [shapely.geometry.shape(transform_geom(crs, "EPSG:6933", polygon)) for polygon in polygons]
    assert fields["area_m2"] == pytest.approx(shapely.area(equal_area), rel=2e-3)


@pytest.mark.parametrize("format", ["geojson", "gpkg"])
def test_predicted_land_covers_are_not_taken_for_samples(format, tmp_path):
    names = ["background", "water", "forest"]
    schema = Schema(classes=[{"name": name, "value": value} for value, name in enumerate(names)], background=0)
    indices, transform = np.zeros(SIZE, int), rasterio.Affine(1e-4, 0, 15, 0, -1e-4, 62)
    indices[:20, :20] = awkward_ids((20, 20), 1) % 3
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", *SIZE[::-1], 3, "EPSG:4326", transform, "uint8") as file:
        file.write(np.random.default_rng(0).integers(0, 255, (3, *SIZE), np.uint8))
    export(format, "semantic", schema, {tmp_path / "a.tif": [indices]})
    dataset = opened(tmp_path, "semantic")
    found = dataset.open(records_of(dataset)["a.tif"])[1].class_indices()
    assert found.min() >= 0 and np.array_equal(np.array(dataset.schema.names)[found], np.array(names)[indices])


def test_a_map_without_objects_is_an_empty_layer(tmp_path):
    transform = rasterio.Affine(1, 0, 500_000, 0, -1, 5_000_000)
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 8, 8, 1, "EPSG:32633", transform, "uint8") as file:
        file.write(np.ones((1, 8, 8), np.uint8))
    for format in ("geojson", "gpkg"):
        export(format, "instance", SCHEMA, {tmp_path / "a.tif": [to_objects(np.zeros((8, 8), int))]})
    assert json.loads((tmp_path / "a.geojson").read_text())["features"] == []
    assert [pyogrio.read_info(tmp_path / "a.gpkg")[key] for key in ("features", "crs")] == [0, "EPSG:32633"]
