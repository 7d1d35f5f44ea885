"""Class attributes of any name, nodata in masks, and the layouts of well-known map datasets."""

import json

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image

import anysize
from tool_files import ORIGIN, PIXEL, UTM, on_map, write_geotiff, write_layer

SHAPES = [on_map(shapely.box(left, top, left + 4, top + 4)) for top in (2, 18, 34) for left in (2, 20, 38, 54)]


def check(data, **settings):
    return anysize.check(data, pretrained=False, set={f"data.{key}": value for key, value in settings.items()})


def list_names(checked):
    return sorted(entry["name"] for entry in checked["classes"])


def join_warnings(checked):
    return " ".join(finding["message"] for finding in checked["findings"] if finding["level"] != "note")


def write_pair(image, mask, seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 256, (32, 32, 3), np.uint8)
    for path, values in ((image, pixels), (mask, np.pad(np.full((8, 8), 255, np.uint8), (4 + seed, 20 - seed)))):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(path)


def write_scene(folder, **columns):
    write_geotiff(folder / "scene.tif")
    write_layer(folder / "lake_2017.gpkg", SHAPES, id=list(range(12)), **columns)


def test_an_attribute_that_speaks_of_classes_gives_them(tmp_path):
    write_scene(tmp_path, Troisclasses=["1", "2", "3"] * 4, Niveau=["toit", "quai", "pont"] * 4)
    checked = check(tmp_path)
    assert list_names(checked) == ["pont", "quai", "toit"] and not join_warnings(checked)


def test_class_attributes_that_disagree_are_asked_about(tmp_path):
    write_scene(tmp_path, Klasse_1=["a", "b"] * 6, Klasse_2=["x", "y", "z"] * 4)
    with pytest.raises(anysize.InputError, match=r"class_key=Klasse_1.*class_key=Klasse_2"):
        check(tmp_path)
    assert list_names(check(tmp_path, class_key="Klasse_2")) == ["x", "y", "z"]


def test_any_attribute_that_groups_the_shapes_is_warned_of(tmp_path):
    write_scene(tmp_path, puulaji=["kuusi", "koivu"] * 6, source=["survey", "map", "photo"] * 4)
    warnings = join_warnings(check(tmp_path))
    assert "class_key=puulaji" in warnings and "class_key=none" in warnings and "source" not in warnings
    checked = check(tmp_path, class_key="none")
    assert list_names(checked) == ["object"] and not join_warnings(checked)


def write_maps(folder, classes, rows):
    """Write masks that declare 0 as nodata, with a block of each class in their first `rows` rows."""
    (folder / "masks").mkdir()
    for number in range(4):
        write_geotiff(folder / f"images/{number}.tif")
        mask = np.zeros((1, 40, 60), np.uint8)
        mask[0, :rows] = np.roll(np.repeat(classes * 2, 30 // len(classes)), number)
        transform = rasterio.Affine(PIXEL, 0, ORIGIN[0], 0, -PIXEL, ORIGIN[1])
        with rasterio.open(folder / f"masks/{number}.tif", "w", "GTiff", 60, 40, 1, UTM, transform, "uint8", 0) as file:
            file.write(mask)


@pytest.mark.parametrize(
    ("classes", "rows", "count", "ignored"), [([1, 2, 3], 32, 3, [0]), ([1], 8, 2, []), ([255], 30, 2, [])]
)
def test_nodata_zero_is_unlabelled_only_beside_several_classes(tmp_path, classes, rows, count, ignored):
    write_maps(tmp_path, classes, rows)
    checked = check(tmp_path)
    assert (len(checked["classes"]), checked["ignore"]) == (count, ignored)


def test_nodata_zero_around_sparse_classes_is_asked_about(tmp_path):
    write_maps(tmp_path, [1, 2, 3], 8)
    with pytest.raises(anysize.InputError, match=r"data\.ignore=0.*data\.ignore=\[\]"):
        check(tmp_path)
    assert anysize.check(tmp_path, pretrained=False, set=["data.ignore=0"])["ignore"] == [0]
    assert [len(check(tmp_path, ignore=ignore)["classes"]) for ignore in (0, [])] == [3, 4]


def test_the_masks_of_web_tiles_are_read_before_a_vector_file(tmp_path):
    for seed in range(4):
        write_pair(*(tmp_path / f"{kind}/18/{131072 + 2 * seed}/131071.png" for kind in ("images", "labels")), seed)
    geometry = shapely.geometry.mapping(shapely.box(0.0002, 0.0002, 0.0008, 0.0008))
    features = [{"type": "Feature", "properties": {}, "geometry": geometry}]
    (tmp_path / "features.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    checked = check(tmp_path)
    assert (checked["task"], checked["splits"], join_warnings(checked)) == ("semantic", {"train": 4}, "")
    assert check(tmp_path, format="geojson")["task"] == "instance"


def test_a_copy_of_the_data_in_another_format_counts_once(tmp_path):
    for kind in ("png", "tiff"):
        for seed in range(5):
            write_pair(*(tmp_path / f"{kind}/{role}/a{seed}.{kind}" for role in ("train", "train_labels")), seed)
    assert check(tmp_path)["splits"] == {"train": 5}


def test_lists_of_tiles_that_are_not_cut_yet_lose_no_split(tmp_path):
    for seed in range(5):
        write_pair(tmp_path / f"images/M-{seed}.tif", tmp_path / f"masks/M-{seed}.tif", seed)
    for tile, split in enumerate(("train", "val")):
        (tmp_path / f"{split}.txt").write_text("".join(f"M-{seed}_{tile}\n" for seed in range(5)))
    checked = check(tmp_path)
    assert checked["splits"] == {"train": 5} and "val.txt" in join_warnings(checked)


def test_a_table_of_boxes_is_named_as_such(tmp_path):
    for name in ("plot_a", "plot_b"):
        write_geotiff(tmp_path / f"{name}.tif")
    rows = "".join(f"plot_{name}.tif,{left},2,{left + 5},9,Tree\n" for name in "ab" for left in (1, 20))
    (tmp_path / "trees.csv").write_text(f"image_path,xmin,ymin,xmax,ymax,label\n{rows}")
    with pytest.raises(anysize.InputError, match="boxes-only"):
        check(tmp_path)


def test_samples_that_lie_close_together_are_in_both_splits(tmp_path):
    write_geotiff(tmp_path / "scene.tif")
    corners = {"forest": [(0, 0), (56, 36)], "urban": [(20, 4), (24, 4)], "soil": [(8, 9), (44, 9)]}
    boxes = [on_map(shapely.box(x, y, x + 3, y + 3)) for places in corners.values() for x, y in places]
    write_layer(tmp_path / "samples.gpkg", boxes, label=[name for name in corners for _ in range(2)])
    assert not join_warnings(check(tmp_path))
