"""A mask GeoTIFF on another grid than its image is laid on the image by its position on the map."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import rasterio
from rasterio.transform import Affine
from rasterio.warp import calculate_default_transform, reproject

import anysize

UTM = "EPSG:32633"
SCENES = 4
MODELS = Path(__file__).parents[1] / "stored" / "format1"

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning", "ignore:Use `@` matmul")


def write(path, pixels, transform, crs=UTM):
    path.parent.mkdir(parents=True, exist_ok=True)
    bands = pixels.reshape(-1, *pixels.shape[-2:])
    count, height, width = bands.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, crs=crs, transform=transform, dtype=pixels.dtype
    ) as file:
        file.write(bands)


def draw(root, place, task="semantic"):
    """Draw squares that the stored model of the task finds. `place` turns their ids and transform into the mask's."""
    for number in range(SCENES):
        ids = np.zeros((64, 64), np.uint8)
        ids[8 + 2 * number : 24 + 2 * number, 20:36], ids[40:56, 40:56] = 1, 2
        transform = Affine(1, 0, 500_000 + 1000 * number, 0, -1, 5_000_000)
        noise = np.random.default_rng(number).integers(20, 40, (3, 64, 64))
        image = noise + 100 * (ids > 0) if task == "instance" else noise[0] + 95 * ids.astype(int)
        write(root / "images" / f"s{number}.tif", image.astype(np.uint8), transform)
        write(root / "masks" / f"s{number}.tif", *place(ids if task == "instance" else 100 * ids, transform))
    return root


def same(ids, transform):
    return ids, transform


def shifted(ids, transform):
    return np.pad(ids[:, 10:], ((0, 0), (0, 10))), transform * Affine.translation(10, 0)


def cropped(ids, transform):
    return ids[4:, 10:], transform * Affine.translation(10, 4)


def larger_and_finer(ids, transform):
    return np.pad(ids, ((7, 0), (3, 30))).repeat(3, 0).repeat(3, 1), transform * Affine(1 / 3, 0, -3, 0, 1 / 3, -7)


def coarser(ids, transform):
    return ids[::2, 10::2], transform * Affine(2, 0, 10, 0, 2, 0)


def south_up(ids, transform):
    return ids[::-1], transform * Affine(1, 0, 0, 0, -1, 64)


def without_crs(ids, transform):
    return *shifted(ids, transform), None


def identity(ids, transform):
    return ids, Affine.identity()


def in_degrees(ids, transform):
    bounds = rasterio.transform.array_bounds(64, 64, transform)
    target, width, height = calculate_default_transform(UTM, "EPSG:4326", 64, 64, *bounds, resolution=2e-6)
    warped = np.zeros((height, width), np.uint8)
    reproject(ids, warped, src_transform=transform, src_crs=UTM, dst_transform=target, dst_crs="EPSG:4326")
    return warped, target, "EPSG:4326"


def score(root, task="semantic", **options):
    return anysize.evaluate(MODELS / task, root, split="all", device="cpu", **options)


@pytest.mark.parametrize(
    ("place", "top", "left"),
    [
        (shifted, 0, 10),
        (cropped, 4, 10),
        (larger_and_finer, 0, 0),
        (coarser, 0, 10),
        (south_up, 0, 0),
        (without_crs, 0, 10),
        (in_degrees, 0, 0),
    ],
)
def test_a_class_mask_scores_as_one_on_the_grid_of_its_image_with_other_ground_ignored(tmp_path, place, top, left):
    def on_grid(values, transform):
        return np.pad(values[top:, left:], ((top, 0), (left, 0)), constant_values=255), transform

    expected = score(draw(tmp_path / "on-grid", on_grid), set={"data.ignore": 255})
    found = score(draw(tmp_path / "placed", place))
    assert expected.miou > 70
    assert (found.miou, found.per_class) == (expected.miou, expected.per_class)


def test_the_identity_transform_is_no_position(tmp_path):
    def mixed(values, transform):
        return shifted(values, transform) if transform.c == 500_000 else identity(values, transform)

    found, expected = score(draw(tmp_path / "mixed", mixed)), score(draw(tmp_path / "same", same))
    assert found.images == SCENES
    assert found.miou == pytest.approx(expected.miou, abs=0.5)


def test_an_area_of_interest_limits_class_masks(tmp_path):
    def lower_part_ignored(values, transform):
        return np.pad(values[:36], ((0, 28), (0, 0)), constant_values=255), transform

    ring = [
        [499_000, 5_000_100],
        [510_000, 5_000_100],
        [510_000, 4_999_964],
        [499_000, 4_999_964],
        [499_000, 5_000_100],
    ]
    feature = {"type": "Feature", "properties": {}, "geometry": {"type": "Polygon", "coordinates": [ring]}}
    content = {"type": "FeatureCollection", "crs": {"type": "name", "properties": {"name": UTM}}, "features": [feature]}
    (draw(tmp_path / "aoi", shifted) / "aoi.geojson").write_text(json.dumps(content))
    ignored = draw(tmp_path / "ignored", lambda *mask: shifted(*lower_part_ignored(*mask)))
    assert score(tmp_path / "aoi").per_class == score(ignored, set={"data.ignore": 255}).per_class


def test_validation_is_taken_from_the_part_of_a_scene_that_its_mask_covers(tmp_path):
    objects = (np.indices((400, 400)) % 20 < 8).all(axis=0).astype(np.uint8)
    transform = Affine(1, 0, 500_000, 0, -1, 5_000_000)
    write(tmp_path / "images" / "scene.tif", 200 * objects, transform)
    write(tmp_path / "masks" / "scene.tif", objects[160:260, 160:260], transform * Affine.translation(160, 160))
    printed = str(anysize.check(tmp_path, pretrained=False))
    assert "placed by its georeference" in printed
    assert re.search(r"object +1 +16% +16%", printed)


@pytest.mark.parametrize("task", ["semantic", "instance"])
def test_a_mask_elsewhere_on_the_map_is_reported_with_both_positions(tmp_path, task):
    def one_elsewhere(ids, transform):
        return ids, transform * Affine.translation(198_000 if transform.c == 502_000 else 0, 0)

    findings = anysize.check(draw(tmp_path, one_elsewhere, task), task=task, pretrained=False)["findings"]
    (error,) = [finding["message"] for finding in findings if finding["level"] == "error"]
    assert "s2.tif do not overlap on the map" in error
    assert "(700032, 4999968)" in error
    assert "(502032, 4999968)" in error


@pytest.mark.parametrize("place", [shifted, larger_and_finer, in_degrees])
def test_an_id_mask_scores_as_one_on_the_grid_of_its_image(tmp_path, place):
    expected = score(draw(tmp_path / "same", same, "instance"), "instance")
    assert expected.mask_ap > 30
    assert score(draw(tmp_path / "placed", place, "instance"), "instance").mask_ap == expected.mask_ap


def test_objects_outside_an_id_mask_are_not_false_alarms(tmp_path):
    def upper_part(ids, transform):
        return ids[:36], transform

    def lower_part_ignored(ids, transform):
        return np.pad(ids[:36], ((0, 28), (0, 0)), constant_values=255), transform

    expected = score(draw(tmp_path / "ignored", lower_part_ignored, "instance"), "instance")
    assert expected.mask_ap > 30
    assert score(draw(tmp_path / "part", upper_part, "instance"), "instance").mask_ap == expected.mask_ap
