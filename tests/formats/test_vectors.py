"""Vector files on georeferenced rasters, against GDAL."""

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from rasterio.control import GroundControlPoint
from rasterio.features import rasterize
from rasterio.warp import transform, transform_geom

from annotating import block, labels_of, named_points, opened, records_of, whole_masks, write_image, write_json
from anysize.errors import InputError
from tool_files import ORIGIN, PIXEL, UTM, on_map, write_geotiff, write_layer

ROOF = shapely.box(5, 8, 15, 18)
SUFFIXES = [".geojson", ".shp", ".gpkg"]


def in_system(geometry, crs):
    return shapely.transform(on_map(geometry), lambda points: np.column_stack(transform(UTM, crs, *points.T)))


def class_indices(dataset, name=None):
    return labels_of(dataset, name).read()[:, :, 0]


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
@pytest.mark.parametrize("crs", [UTM, "EPSG:4326", "ESRI:102003", "+proj=laea +lat_0=33 +lon_0=-84 +datum=WGS84"])
def test_any_system_is_reprojected(tmp_path, suffix, crs):
    write_geotiff(tmp_path / "scene.tif")
    crs = rasterio.CRS.from_user_input(crs).to_wkt()
    shapes = [ROOF.difference(shapely.box(7, 10, 9, 12)), shapely.box(30, 20, 40, 30)]
    write_layer(
        tmp_path / f"labels{suffix}", [in_system(shape, crs) for shape in shapes], crs, classification=["a", "b"]
    )
    dataset = opened(tmp_path)
    assert dataset.schema.names == ["a", "b"]
    assert np.array_equal(whole_masks(labels_of(dataset)), [block(5, 8) & ~block(7, 10, 2), block(30, 20)])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_points_and_lines(tmp_path, suffix):
    for name, shape in (("trees", shapely.Point(10.5, 20.5)), ("roads", shapely.LineString([(-9, 20), (99, 20)]))):
        write_geotiff(tmp_path / name / "scene.tif")
        write_layer(tmp_path / name / f"{name}{suffix}", [on_map(shape)])
    assert named_points(opened(tmp_path / "trees")) == [("trees", 10, 20)]
    assert np.array_equal(whole_masks(labels_of(opened(tmp_path / "roads", line_width=4))), [block(0, 18, 60, 4)])


def test_features_outside_the_domain_of_a_projection_are_left_out(tmp_path):
    crs = "+proj=ortho +lat_0=33 +lon_0=-84 +datum=WGS84"
    with rasterio.open(write_geotiff(tmp_path / "scene.tif", crs=crs), "r+") as file:
        file.transform = rasterio.Affine(10, 0, 0, 0, -10, 0)
    near = transform_geom(crs, "EPSG:4326", shapely.box(50, -180, 150, -80))
    write_layer(tmp_path / "roofs.gpkg", [shapely.box(96, -33, 97, -32), shapely.geometry.shape(near)], "EPSG:4326")
    assert np.array_equal(whole_masks(labels_of(opened(tmp_path))), [block(5, 8)])


def test_control_points_place_shapes_as_gdal_does(tmp_path):
    def bend(x, y):
        return ORIGIN[0] + x + 0.01 * y**2, ORIGIN[1] - y + 0.004 * x**2

    gcps = [GroundControlPoint(y, x, *bend(x, y)) for x in (0, 20, 40, 60) for y in (0, 20, 40)]
    write_geotiff(tmp_path / "scene.tif", gcps=gcps)
    write_layer(tmp_path / "roofs.gpkg", [shapely.transform(ROOF, lambda points: np.column_stack(bend(*points.T)))])
    assert np.array_equal(whole_masks(labels_of(opened(tmp_path))), [block(5, 8)])


def test_a_world_file_places_a_picture(tmp_path):
    for name, left in (("west", 0), ("east", 60)):
        write_image(tmp_path / f"{name}.png")
        numbers = PIXEL, 0, 0, -PIXEL, ORIGIN[0] + PIXEL * (left + 0.5), ORIGIN[1] - PIXEL / 2
        (tmp_path / f"{name}.pgw").write_text("\n".join(map(str, numbers)))
    write_layer(tmp_path / "roofs.shp", [on_map(shapely.box(55, 8, 65, 18))])
    assert np.array_equal(whole_masks(labels_of(opened(tmp_path), "east.png")), [block(0, 8, 5, 10)])
    in_pixels = write_json(tmp_path / "west.geojson", {"type": "Feature", "geometry": ROOF.__geo_interface__})
    assert np.array_equal(whole_masks(labels_of(opened(in_pixels))), [block(5, 8)])


def test_files_over_the_only_picture_name_their_classes(tmp_path):
    write_image(tmp_path / "photo.png")
    for name in ("roofs", "water", "aoi"):
        write_layer(tmp_path / f"{name}.shp", [ROOF.buffer(40 * (name == "aoi"))], None)
    assert opened(tmp_path).schema.names == ["roofs", "water"]


def test_shapes_that_qgis_drew_over_a_plain_picture(tmp_path):
    write_image(tmp_path / "photo.png")
    write_layer(tmp_path / "labels.shp", [shapely.box(5, -18, 15, -8)], "EPSG:4326")
    assert np.array_equal(whole_masks(labels_of(opened(tmp_path))), [block(5, 8)])
    write_layer(tmp_path / "labels.shp", [shapely.box(5.001, 8.001, 5.002, 8.002)], "EPSG:4326")
    with pytest.raises(InputError, match="has no georeference"):
        opened(tmp_path)


@pytest.mark.parametrize("region", ["aoi.geojson", "scene_ROI.shp", "north_aoi.gpkg", "aoi/scene.geojson", "layer"])
def test_only_the_region_is_labelled(tmp_path, region):
    write_geotiff(tmp_path / "scene.tif")
    write_layer(tmp_path / "data.gpkg", [on_map(ROOF)], layer="roofs", kind=["flat"])
    path, layer = ("data.gpkg", "extent") if region == "layer" else (region, None)
    write_layer(tmp_path / path, [on_map(shapely.box(0, 0, 50, 40))], layer=layer)
    dataset = opened(tmp_path, "semantic", class_key="kind" if region != "aoi/scene.geojson" else None)
    assert np.array_equal(class_indices(dataset), np.where(block(0, 0, 50, 40), block(5, 8), -1))


def test_a_region_says_which_tiles_are_background(tmp_path):
    for number, name in enumerate(("full", "half", "empty", "outside")):
        write_geotiff(tmp_path / f"{name}.tif", left=60 * number)
    write_layer(tmp_path / "roofs.shp", [on_map(shapely.box(left, 8, left + 10, 18)) for left in (5, 65, 185)])
    write_layer(tmp_path / "aoi.shp", [on_map(shapely.box(0, 0, 170, 40))])
    assert records_of(opened(tmp_path)).keys() == {"full.tif", "half.tif", "empty.tif"}


@pytest.mark.parametrize("names", [["roi"], ["roofs_aoi", "water"], ["roofs_AOI_2_scene"]])
def test_labels_may_have_the_word_for_a_region_in_their_name(tmp_path, names):
    write_geotiff(tmp_path / "scene.tif")
    for name, shape in zip(names, (ROOF, shapely.box(30, 20, 40, 30)), strict=False):
        write_layer(tmp_path / f"{name}.geojson", [on_map(shape)])
    assert opened(tmp_path).objects == len(names)


def test_copies_of_a_scene_are_left_out_but_other_days_are_not(tmp_path):
    pixels = np.random.default_rng(0).integers(1, 256, (64, 96, 3), np.uint8)
    write_geotiff(tmp_path / "ortho.tif", pixels)
    for left in (0, 48):
        write_geotiff(tmp_path / f"cut/{left}.tif", pixels[:48, left : left + 48], left)
    half = pixels.reshape(32, 2, 48, 2, 3).mean(axis=(1, 3)).astype(np.uint8)
    with rasterio.open(write_geotiff(tmp_path / "half.tif", half), "r+") as file:
        file.transform = rasterio.Affine(2 * PIXEL, 0, ORIGIN[0], 0, -2 * PIXEL, ORIGIN[1])
    write_geotiff(tmp_path / "june.tif")
    write_layer(tmp_path / "roofs.shp", [on_map(ROOF)])
    assert records_of(opened(tmp_path)).keys() == {"ortho.tif", "june.tif"}


@pytest.mark.parametrize(
    ("name", "code"),
    [("urn:ogc:def:crs,crs:EPSG::32616,crs:EPSG::5703", 32616), ("urn:ogc:def:crs:EPSG:6.6:3857", 3857)],
)
def test_codes_are_read_from_longer_names(tmp_path, name, code):
    write_geotiff(tmp_path / "scene.tif")
    feature = {"type": "Feature", "geometry": in_system(ROOF, f"EPSG:{code}").__geo_interface__}
    write_json(tmp_path / "scene.geojson", feature | {"crs": {"type": "name", "properties": {"name": name}}})
    assert np.array_equal(whole_masks(labels_of(opened(tmp_path))), [block(5, 8)])


@pytest.mark.parametrize(
    ("labels", "image"), [("geopackage/train.gpkg", "map_compress.tif"), ("shapefile/australia.shp", "australia.tif")]
)
def test_real_files_equal_gdal(shared, labels, image):
    path = shared / "data/exports" / labels
    with rasterio.open(path.with_name(image)) as file:
        expected = rasterize(shapely.from_wkb(pyogrio.raw.read(path)[2]), file.shape, transform=file.transform)
    assert np.array_equal(
        whole_masks(labels_of(opened(path, unlabelled="background")), expected.shape).any(axis=0), expected
    )


def test_a_region_limits_class_masks(tmp_path):
    write_geotiff(tmp_path / "images/scene.tif")
    write_geotiff(tmp_path / "masks/scene.tif", (block(5, 8) | block(5, 28)).astype(np.uint8))
    write_layer(tmp_path / "aoi.geojson", [on_map(shapely.box(0, 0, 50, 40))])
    assert np.array_equal(
        class_indices(opened(tmp_path)), np.where(block(0, 0, 50, 40), block(5, 8) | block(5, 28), -1)
    )
