"""What nobody labelled, or labelled with a broken shape, is neither trained on as background nor scored."""

import json

import numpy as np
import pytest
import rasterio
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import anysize
from labelling import STORED, check, class_names, fill, outline, square, write_coco, write_labelme, write_picture
from splitting import command, tiny

SIZE = (64, 128)
LEFT, RIGHT = [square(8, 6), square(34, 38)], [square(74, 8), square(100, 40)]
LEFT_HALF, RIGHT_HALF = square(0, 0, 64), square(64, 0, 64)


def write_half_labelled(folder, region, count=1):
    for number in range(count):
        image = write_picture(folder / f"{number}.png", LEFT + RIGHT, SIZE)
        write_labelme(image, [*(("part", corners) for corners in LEFT), *region])
    return folder


def evaluate(data, *settings, task="instance"):
    return anysize.evaluate(STORED / task, data, device="cpu", set=list(settings)).as_json()


@pytest.mark.parametrize(
    ("region", "settings"),
    [
        (("ignore", RIGHT_HALF), []),
        (("Unlabelled", RIGHT_HALF), []),
        (("void", RIGHT_HALF), []),
        (("blurred", RIGHT_HALF), ["data.ignore=blurred"]),
        (("aoi", LEFT_HALF), []),
    ],
)
def test_objects_in_the_unlabelled_half_are_not_false(tmp_path, region, settings):
    data = write_half_labelled(tmp_path, [region], 3)
    assert class_names(check(data, *settings)) == ["part"]
    scores = evaluate(data, *settings)
    assert (scores["found"], scores["precision"], scores["recall"]) == (6, 100, 100)


def test_void_is_a_class_if_nothing_else_is_labelled_or_the_user_says_so(tmp_path):
    data = write_half_labelled(tmp_path / "both", [("void", RIGHT[0])], 3)
    assert [class_names(check(data, *given)) for given in ([], ["data.ignore=[]"])] == [["part"], ["part", "void"]]
    for image in data.glob("*.png"):
        write_labelme(image, [("void", LEFT[0])])
    assert class_names(check(data)) == ["void"]


@pytest.mark.parametrize(
    "broken",
    [[[74, 8, 90, 8, 90]], [[74, 8, 90, 24]], [["x"]], {"size": [64, 128], "counts": "~~~"}],
    ids=["odd", "two corners", "text", "runs"],
)
def test_a_broken_mask_and_an_ignored_region_score_as_crowds_do_in_pycocotools(tmp_path, broken):
    write_picture(tmp_path / "data" / "a.png", LEFT + RIGHT, SIZE)
    sound, missed = [outline(corners) for corners in LEFT], outline(square(40, 4))
    entries = [*sound, missed, outline(RIGHT[0], segmentation=broken), outline(square(96, 32, 30), category_id=2)]
    write_coco(tmp_path / "data" / "labels.json", {"a.png": entries}, ["part", "ignore"], SIZE)
    scores = evaluate(tmp_path / "data")

    crowds = [outline(RIGHT[0], iscrowd=1), outline(square(96, 32, 30), iscrowd=1)]
    truth = COCO(write_coco(tmp_path / "truth.json", {"a.png": [*sound, missed, *crowds]}, size=SIZE))
    truth.dataset["info"] = {}
    anysize.predict(STORED / "instance", tmp_path / "data" / "a.png", tmp_path / "out", device="cpu")
    found = json.loads((tmp_path / "out" / "predictions.json").read_text())["annotations"]
    for kind, key in (("segm", "mask_ap"), ("bbox", "box_ap")):
        reference = COCOeval(truth, truth.loadRes([entry | {"image_id": 0} for entry in found]), kind)
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
        assert scores[key] == pytest.approx(100 * reference.stats[0])
    assert (scores["found"], scores["precision"]) == (2, 100)


def write_map(folder, squares, labelled, area, size):
    """A GeoTIFF, the outlines of its `labelled` squares, and the `area` in which they were drawn."""
    place = rasterio.Affine(1, 0, 500_000, 0, -1, 4_000_000)
    picture = write_picture(folder / "scene.png", squares, size)
    pixels = np.asarray(Image.open(picture)).transpose(2, 0, 1)
    picture.unlink()
    with rasterio.open(folder / "scene.tif", "w", "GTiff", size[1], size[0], 3, "EPSG:32617", place, "uint8") as file:
        file.write(pixels)
    for name, shapes, properties in (("labels", labelled, {"class": "part"}), ("aoi", [area], {})):
        rings = [
            [rasterio.transform.xy(place, corner[1], corner[0], offset="ul") for corner in [*corners, corners[0]]]
            for corners in shapes
        ]
        features = [
            {"type": "Feature", "properties": properties, "geometry": {"type": "Polygon", "coordinates": [ring]}}
            for ring in rings
        ]
        crs = {"type": "name", "properties": {"name": "EPSG:32617"}}
        content = {"type": "FeatureCollection", "crs": crs, "features": features}
        (folder / f"{name}.geojson").write_text(json.dumps(content))
    return folder


def test_an_object_that_the_area_cuts_is_compared_inside_it(tmp_path):
    cut = [[52, 20], [64, 20], [64, 36], [52, 36]]
    data = write_map(tmp_path / "aoi", [LEFT[0], square(52, 20), *RIGHT], [LEFT[0], cut], LEFT_HALF, SIZE)
    scores = evaluate(data)
    assert (scores["found"], scores["precision"], scores["recall"]) == (2, 100, 100)
    assert scores["mask_ap75"] == pytest.approx(100)


def test_a_small_labelled_area_of_one_scene_is_trained_and_validated_on(tmp_path, capsys):
    squares = [square(x, y, 12) for x in range(6, 620, 32) for y in range(10, 620, 32)]
    labelled = [corners for corners in squares if all(256 <= value < 384 for value in corners[0])]
    data = write_map(tmp_path / "data", squares, labelled, square(256, 256, 128), (640, 640))
    options = tiny(augment__class_centred=0)
    assert command(capsys, "train", data, "--out", tmp_path / "run", "--steps", 60, *options)[0] == 0
    held_out, whole = (anysize.evaluate(tmp_path / "run", data, split=split).as_json() for split in (None, "all"))
    pixels = [sum(entry["pixels"] for entry in scores["per_class"].values()) for scores in (held_out, whole)]
    assert pixels == [pytest.approx(0.2 * 128**2, rel=0.1), 128**2]
    found = anysize.load(tmp_path / "run").predict(data / "scene.tif").labels > 0
    truth = fill(squares, (640, 640))
    assert (found & truth).sum() / (found | truth).sum() > 0.85


def test_points_in_an_ignored_region_are_neither_background_nor_false(tmp_path, capsys):
    rng, (rows, columns) = np.random.default_rng(0), np.mgrid[:32, :96]
    (tmp_path / "data").mkdir()
    for number in range(8):
        points = rng.uniform(8, 24, (3, 2)) + np.array([[0, 0], [32, 0], [64, 0]])
        pixels = sum(200 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 12) for x, y in points)
        image = tmp_path / "data" / f"{'abcdefgh'[number]}.png"
        Image.fromarray((pixels + rng.uniform(0, 20, pixels.shape)).astype(np.uint8)).save(image)
        write_labelme(image, [("dot", [points[0].tolist()], "point"), ("ignore", [[32, 0], [96, 32]], "rectangle")])
    options = [*tiny("keypoints")[2:], "--set", "keypoints.one_object=false"]
    assert command(capsys, "train", tmp_path / "data", "--out", tmp_path / "run", "--steps", 80, *options)[0] == 0
    scores = anysize.evaluate(tmp_path / "run", tmp_path / "data", split="all").as_json()
    assert (scores["points"], scores["missed"], scores["false"]) == (8, 0, 0)
    anysize.predict(tmp_path / "run", image, tmp_path / "out")
    found = [float(row.split(",")[4]) for row in (tmp_path / "out" / "keypoints.csv").read_text().splitlines()[1:]]
    assert len(found) == 3
    assert min(found) > 0.6
