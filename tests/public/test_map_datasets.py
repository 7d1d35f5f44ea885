"""Data as map users have it: samples of land cover, web-map tiles, pairs of dates, and a scene's several products."""

import json
import math

import numpy as np
import pytest
import shapely
from PIL import Image

import anysize
from tool_files import ORIGIN, PIXEL, UTM, on_map, write_geotiff, write_layer

BOXES = [shapely.box(left, top, left + 4, top + 4) for top in (2, 18, 34) for left in (2, 20, 38, 54)]
SHAPES = [on_map(box) for box in BOXES]
COVERS = ["forest", "water", "urban"] * 4


def check(data, **options):
    return anysize.check(data, pretrained=False, **options)


def list_names(checked):
    return [entry["name"] for entry in checked["classes"]]


def list_warnings(checked):
    return [finding["message"] for finding in checked["findings"] if finding["level"] != "note"]


def count_images(checked):
    return sum(checked["splits"].values())


def write_noise(path, size=(32, 32), bands=3):
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(f"{path.parent.name}{path.name}".encode()))
    Image.fromarray(rng.integers(0, 256, (*size, bands), np.uint8).squeeze()).save(path)


def write_mask(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.pad(np.full((8, 8), 255, np.uint8), 12)).save(path)


def write_band(path, step=1, bands=1):
    """Write noise on the ground of `write_geotiff`, with pixels that are `step` times as large."""
    import rasterio

    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(list(path.name.encode())).integers(1, 999, (bands, 40 // step, 60 // step), "u2")
    transform = rasterio.Affine(PIXEL * step, 0, ORIGIN[0], 0, -PIXEL * step, ORIGIN[1])
    with rasterio.open(path, "w", "GTiff", 60 // step, 40 // step, bands, UTM, transform, "uint16") as file:
        file.write(pixels)


def test_ground_between_samples_of_land_cover_is_unlabelled(tmp_path):
    for band in (10, 20, 30, 40):
        write_band(tmp_path / f"lsat7_2000_{band}.tif")
    write_geotiff(tmp_path / "elsewhere.tif", left=900)
    write_layer(tmp_path / "polygons.shp", SHAPES, Class=[3, 1, 2] * 4, Type=COVERS)
    write_layer(tmp_path / "points.shp", [shape.centroid for shape in SHAPES * 2], label=COVERS * 2)
    checked = check(tmp_path)
    assert (checked["task"], checked["channels"], count_images(checked)) == ("semantic", 4, 1)
    assert list_names(checked) == ["water", "urban", "forest"] and not list_warnings(checked)


def test_samples_with_numbers_for_classes_are_asked_about(tmp_path):
    write_geotiff(tmp_path / "scene.tif")
    write_layer(tmp_path / "training_data.gpkg", SHAPES, label=[1, 2, 3] * 4)
    with pytest.raises(anysize.InputError, match=r"data\.unlabelled=skip"):
        check(tmp_path)
    assert check(tmp_path, set={"data.unlabelled": "skip"})["task"] == "semantic"
    assert check(tmp_path, set={"data.unlabelled": "background"})["task"] == "instance"


def test_dates_of_one_place_are_split_by_region(tmp_path):
    for month in range(1, 9):
        write_geotiff(tmp_path / f"2020-0{month}.tif")
    write_layer(tmp_path / "roofs.geojson", SHAPES)
    assert any("a strip of each" in finding["message"] for finding in check(tmp_path)["findings"])


@pytest.mark.parametrize("name", ["predictions.geojson", "predicted_vectors/scene.geojson", "y_hat.shp"])
def test_predictions_of_other_programs_are_not_labels(tmp_path, name):
    write_geotiff(tmp_path / "scene.tif")
    write_layer(tmp_path / "labels.geojson", SHAPES[:8])
    write_layer(tmp_path / name, SHAPES)
    assert check(tmp_path)["objects"] == 8


def test_a_layer_for_each_tile_labels_only_that_tile(tmp_path):
    for name, left in (("R0C0", 0), ("R0C1", 30)):
        write_geotiff(tmp_path / f"{name}.tif", left=left)
        write_layer(tmp_path / "vectors.gpkg", SHAPES[2::4], layer=name)
    assert check(tmp_path)["objects"] == 6


@pytest.mark.parametrize("pattern", ["OAM-{x}-{y}-18.png", "tiles/18/{x}/{y}.png", "18_{x}_{south}.png"])
def test_web_map_tiles_are_placed_by_their_numbers(tmp_path, pattern):
    shapes = []
    for x, y in ((x, y) for x in (140000, 140001, 140002) for y in (90000, 90001)):
        write_noise(tmp_path / pattern.format(x=x, y=y, south=2**18 - 1 - y))
        latitude = math.degrees(math.atan(math.sinh(math.pi * (1 - (y + 0.5) / 2**17))))
        shapes.append(shapely.Point((x + 0.5) / 2**18 * 360 - 180, latitude).buffer(2e-4))
    write_layer(tmp_path / "labels.geojson", shapes[1:], crs="EPSG:4326")
    checked = check(tmp_path)
    assert checked["objects"] in (4, 5) and count_images(checked) == 6 and not list_warnings(checked)


@pytest.mark.parametrize(
    "dates", [("A/{}", "B/{}"), ("t1/{}", "t2/{}"), ("im1/{}", "im2/{}"), ("x/{}_pre", "x/{}_post")]
)
def test_two_dates_are_one_input(tmp_path, dates):
    for number in range(6):
        write_mask(tmp_path / f"label/{number}.png")
        for date in dates:
            write_noise(tmp_path / f"{date.format(number)}.png")
    checked = check(tmp_path)
    assert (checked["channels"], count_images(checked)) == (6, 6)


def test_two_sites_with_masks_of_their_own_are_not_two_dates(tmp_path):
    for name in (f"{site}/{number}.png" for site in "AB" for number in range(3)):
        write_noise(tmp_path / "images" / name)
        write_mask(tmp_path / "masks" / name)
    checked = check(tmp_path)
    assert (checked["channels"], count_images(checked)) == (3, 6)


def test_one_product_of_a_scene_is_its_image(tmp_path):
    for product, step, bands in (("PAN", 1, 1), ("MUL", 4, 8), ("RGB-PanSharpen", 1, 3)):
        write_band(tmp_path / product / f"{product}_AOI_2_Vegas_img1.tif", step, bands)
    write_layer(tmp_path / "geojson/buildings/buildings_AOI_2_Vegas_img1.geojson", SHAPES)
    checked = check(tmp_path)
    assert (checked["channels"], count_images(checked), checked["objects"]) == (3, 1, 12)
    assert list_names(checked) == ["object"]


def test_shapes_lie_on_the_grid_of_the_finest_band(tmp_path):
    for band, step in (("B01", 4), ("B02", 1), ("B03", 1), ("B05", 2)):
        write_band(tmp_path / f"GRANULE/IMG_DATA/T31_{band}.tif", step)
    write_layer(tmp_path / "roofs.geojson", [on_map(shapely.box(x, y, x + 1, y + 1)) for x in (4, 56) for y in (4, 36)])
    checked = check(tmp_path)
    assert (checked["channels"], checked["objects"]) == (4, 4)


@pytest.mark.parametrize("form", ["xbd", "pixels", "map", "layer"])
def test_well_known_text_is_read(tmp_path, form):
    write_geotiff(tmp_path / "images/RGB_img1.tif")
    if form == "xbd":
        features = [{"properties": {"feature_type": "building"}, "wkt": box.wkt} for box in BOXES]
        (tmp_path / "a.json").write_text(
            json.dumps({"features": {"xy": features}, "metadata": {"img_name": "RGB_img1.png"}})
        )
    else:
        header = {"pixels": "ImageId,PolygonWKT_Pix", "map": "ImageId,geometry", "layer": "note,WKT"}[form]
        rows = [f'img1,"{shape.wkt}"' for shape in (BOXES if form == "pixels" else SHAPES)]
        (tmp_path / "labels.csv").write_text("\n".join([header, *rows]))
    assert check(tmp_path)["objects"] == 12


def test_grades_of_damage_become_classes_when_asked(tmp_path):
    write_geotiff(tmp_path / "images/RGB_img1.tif")
    features = [
        {"properties": {"feature_type": "building", "subtype": ("destroyed", "no-damage")[index % 2]}, "wkt": box.wkt}
        for index, box in enumerate(BOXES)
    ]
    content = {"features": {"xy": features}, "metadata": {"img_name": "RGB_img1.png"}}
    (tmp_path / "a.json").write_text(json.dumps(content))
    assert "--set data.class_key=subtype" in str(check(tmp_path))
    checked = check(tmp_path, set=["data.class_key=subtype"])
    assert (list_names(checked), checked["objects"]) == (["destroyed", "no-damage"], 12)


def test_points_of_land_covers_are_samples(tmp_path):
    write_geotiff(tmp_path / "scene.tif")
    write_layer(tmp_path / "points.shp", [shape.centroid for shape in SHAPES], label=COVERS)
    checked = check(tmp_path)
    assert checked["task"] == "semantic" and list_names(checked) == ["forest", "urban", "water"]
    assert check(tmp_path, task="keypoints")["objects"] == 12


def test_points_that_may_be_trees_are_asked_about(tmp_path):
    write_geotiff(tmp_path / "scene.tif")
    write_layer(tmp_path / "points.shp", [shape.centroid for shape in SHAPES], label=["conifer", "deciduous"] * 6)
    with pytest.raises(anysize.InputError, match=r"--task semantic.*--task keypoints"):
        check(tmp_path)
    assert list_names(check(tmp_path, task="semantic")) == ["conifer", "deciduous"]
