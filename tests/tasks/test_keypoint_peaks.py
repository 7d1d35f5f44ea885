"""The path from heatmaps to points, with a network that makes no mistakes."""

import csv
import json

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rasterio.transform import Affine

from anysize.tiling import sweep
from dots import WHITE, blobs, echo_model, schema_of

DOT = schema_of("dot")


def misplacements(result, truth):
    """Each point's offset from the one true point that is near it."""
    offsets = result.points[:, None] - np.array(truth)
    nearest = np.linalg.norm(offsets, axis=2).argmin(axis=1)
    assert sorted(nearest) == list(range(len(truth))), "a point is lost or doubled"
    return offsets[np.arange(len(truth)), nearest]


def lattice(size, count):
    """Points at uneven fractions of a pixel, the outer ones on the border's pixels."""
    rows, columns = (np.linspace(0, side - 1, count) for side in size)
    return [(x, y) for y in rows for x in columns]


@pytest.mark.parametrize(
    ("plan", "drawn", "tolerance"),
    [
        ({}, 2, 0.01),
        ({"data__scale": 0.5}, 4, 0.1),
        ({"data__resize__long_side": 113}, 4, 0.1),
        ({"data__resize__size": (96, 113)}, 4, 0.1),
        ({"data__scale": 1.5}, 1.5, 0.3),  # enlarging repeats the border, which flattens the blobs on it
    ],
)
def test_points_come_back_in_the_images_own_pixels_once_at_borders_and_seams(
    tmp_path, monkeypatch, plan, drawn, tolerance
):
    for name, value in (("BLOCK_BYTES", 1), ("MAX_BYTES_PER_VIEW", 0), ("STRIPE_STEP", 16)):
        monkeypatch.setattr(sweep, name, value)
    truth = lattice((192, 226), 8)
    result = echo_model(tmp_path, DOT, **plan).predict(blobs((192, 226), [truth], drawn), tile=48, stride=38)
    offsets = misplacements(result, truth)
    assert abs(offsets).max() < tolerance
    assert abs(offsets.mean(axis=0)).max() < 0.02


def test_a_head_at_stride_four_is_not_drawn_to_its_cells(tmp_path):
    truth = lattice((200, 240), 8)
    model = echo_model(tmp_path, DOT, stride=4, keypoints__sigma=3.5)
    assert abs(misplacements(model.predict(blobs((200, 240), [truth], 3.5), tile=64), truth)).max() < 0.3


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0, 1), st.floats(0, 1))
@settings(max_examples=30)
def test_any_size_has_its_point_found(tmp_path_factory, height, width, across, down):
    truth = [(across * (width - 1), down * (height - 1))]
    result = echo_model(tmp_path_factory.getbasetemp(), DOT).predict(blobs((height, width), [truth]))
    assert abs(misplacements(result, truth)).max() < (0.02 if max(height, width) > 2 else 0.51)


@pytest.mark.parametrize("radius", [2, 5, 20])
def test_a_flat_top_on_a_seam_is_one_point(tmp_path, monkeypatch, radius):
    monkeypatch.setattr(sweep, "BLOCK_BYTES", 1)
    rows, columns = np.indices((150, 90))
    image = (np.hypot(rows - 63.5, columns - 40) <= radius) * np.uint16(60_000)
    assert abs(misplacements(echo_model(tmp_path, DOT).predict(image, tile=32), [(40, 63.5)])).max() < 0.01


def test_close_points_stay_two_and_one_beyond_the_frame_is_absent(tmp_path):
    truth = [(20.3, 20), (27.3, 21.6)]
    result = echo_model(tmp_path, DOT).predict(blobs((40, 50), [[*truth, (-2.5, 10)]]))
    assert abs(misplacements(result, truth)).max() < 0.1


def test_thresholds_and_limits(tmp_path):
    model, image = echo_model(tmp_path, DOT), blobs((40, 50), [[(9, 9, 0.5), (30, 9, 0.9), (9, 30, 0.1)]])
    assert model.predict(image).scores.round(2).tolist() == [0.9, 0.5]
    assert len(model.predict(image, set={"keypoints.threshold": 0.05})) == 3
    assert model.predict(image, set={"keypoints.max_points": 1}).points.round(2).tolist() == [[30, 9]]
    assert not len(model.predict(image * 0))


def test_augmentation_swaps_the_pairs_back(tmp_path):
    model = echo_model(tmp_path, schema_of("left", "right"))
    echo = model.network.head.forward

    def by_side(features, images):
        """Calls whichever blob is further left `left`, as a real network would."""
        middles = images[0].sum(1).argmax(1)
        return echo(features, images)[:, middles.argsort()]

    model.network.head.forward = by_side
    result = model.predict(blobs((48, 80), [[(15.3, 20.6)], [(55.8, 30.1)]]), tta=True)
    assert result.names == ["left", "right"]
    np.testing.assert_allclose(result.points, [(15.3, 20.6), (55.8, 30.1)], atol=0.05)
    assert result.scores.min() > 0.75


def test_one_object_is_one_annotation_in_the_files(tmp_path):
    schema = schema_of("head", "=tail", "foot", one_object=True, skeleton=[(0, 1)], channels=None)
    image = blobs((40, 50), [[(10, 20), (40, 5, 0.6)], [(30.25, 20)], []])
    (tmp_path / "in" / "day").mkdir(parents=True)
    tifffile.imwrite(tmp_path / "in" / "day" / "é.tif", image, photometric="rgb")
    echo_model(tmp_path, schema).predict_files(tmp_path / "in", tmp_path / "out", overlay=True, scores=True)
    document = json.loads((tmp_path / "out" / "predictions.json").read_text())
    assert document["images"] == [{"id": 1, "file_name": "day/é.tif", "height": 40, "width": 50}]
    assert document["categories"] == [
        {"id": 7, "name": "thing", "keypoints": ["head", "=tail", "foot"], "skeleton": [[1, 2]]}
    ]
    (annotation,) = document["annotations"]
    assert (annotation["category_id"], annotation["keypoints"]) == (7, [10, 20, 2, 30.25, 20, 2, 0, 0, 0])
    rows = list(csv.reader((tmp_path / "out" / "keypoints.csv").read_text("utf-8").splitlines()))
    assert rows[0] == ["image", "name", "x", "y", "score"]
    assert [row[:4] for row in rows[1:]] == [["é.tif", "head", "10.0", "20.0"], ["é.tif", "'=tail", "30.25", "20.0"]]
    np.testing.assert_allclose(tifffile.imread(tmp_path / "out" / "day" / "é.scores.tif"), image / WHITE, atol=1e-5)
    assert np.array(Image.open(tmp_path / "out" / "day" / "é.overlay.jpg"))[20, 20].min() > 150


def test_inputs_of_one_name_are_told_apart_and_merged_points_get_an_annotation_each(tmp_path):
    for folder in "ab":
        (tmp_path / "in" / folder).mkdir(parents=True)
        Image.fromarray(blobs((30, 30), [[(5, 5), (20, 20)]])[:, :, 0]).save(tmp_path / "in" / folder / "x.png")
    echo_model(tmp_path, schema_of("p", "q", channels="p=q")).predict_files(tmp_path / "in", tmp_path / "out")
    rows = list(csv.DictReader((tmp_path / "out" / "keypoints.csv").read_text().splitlines()))
    assert [(row["image"], row["name"]) for row in rows] == [("a/x.png", "p=q")] * 2 + [("b/x.png", "p=q")] * 2
    annotations = json.loads((tmp_path / "out" / "predictions.json").read_text())["annotations"]
    assert [(entry["image_id"], entry["num_keypoints"]) for entry in annotations] == [(1, 1), (1, 1), (2, 1), (2, 1)]


def test_a_georeferenced_input_gets_map_points_and_none_on_nodata(tmp_path):
    image = blobs((40, 50), [[(10, 20), (40, 20)]])[:, :, 0]
    image[:, 30:] = WHITE
    profile = {"height": 40, "width": 50, "count": 1, "dtype": "uint16", "crs": "EPSG:32633", "nodata": WHITE}
    with rasterio.open(tmp_path / "map.tif", "w", transform=Affine(2, 0, 1000, 0, -2, 5000), **profile) as file:
        file.write(image, 1)
        expected = file.xy(20, 10)
    echo_model(tmp_path, DOT).predict_files(tmp_path / "map.tif", tmp_path / "out")
    (feature,) = json.loads((tmp_path / "out" / "map.geojson").read_text())["features"]
    assert feature["geometry"]["coordinates"] == pytest.approx(expected, abs=0.01)
