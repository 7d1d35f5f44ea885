"""Predictions in the data folder are labels only once a person has corrected them."""

import json
import shutil

import numpy as np
import pytest
import rasterio
from PIL import Image

import anysize
from drawn import TINY, discs
from maskrcnn_kit import TINY as TINY_MASKRCNN
from predicting import STORED, paint, read_json, save, write_input

LABELLED, NEW, CORRECTED = range(8), range(8, 38), range(10, 15)
SQUARES = [(3, 3), (3, 25), (25, 3), (25, 25), (3, 47)]


SKIP = {"data.unlabelled": "skip"}


def check(data, **options):
    return anysize.check(data, pretrained=False, **options)


def labels_of(checked):
    return sum(checked["splits"].values())


def squares(number):
    """An image with three to five squares, and its id mask."""
    ids = np.zeros((48, 64), np.uint8)
    for index, (top, left) in enumerate(SQUARES[: 3 + number % 3], 1):
        ids[top + number % 5 :, left:][:14, :14] = index
    noise = np.random.default_rng(number).integers(20, 40, (48, 64, 3))
    return (noise + 100 * (ids[:, :, None] > 0)).astype(np.uint8), ids


def draw(task, number):
    if task == "instance":
        return squares(number)
    image, indices = discs((45, 58), number)
    return image, indices * np.uint8(100)


def write_data(task, data, masks="masks", new=NEW):
    for number in (*LABELLED, *new):
        image, mask = draw(task, number)
        save(data / f"images/{number}.jpg", image)
        if number in LABELLED and masks:
            save(data / f"{masks}/{number}.png", mask)
    return data


def write_coco(data, names=("part",)):
    images = [{"id": number, "file_name": f"{number}.jpg"} for number in LABELLED]
    annotations = [
        {"image_id": number, "category_id": 1 + index % len(names), "segmentation": [[x, y, x + 14, y, x, y + 14]]}
        for number in LABELLED
        for index, (y, x) in enumerate(SQUARES[:2])
    ]
    categories = [{"id": index, "name": name} for index, name in enumerate(names, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (data / "labels.json").write_text(json.dumps(content))


def train(data, out, task, **settings):
    model, tiny = ("maskrcnn-plain", TINY_MASKRCNN) if task == "instance" else ("unet-plain", TINY)
    return anysize.train(data, task=task, out=out, model=model, pretrained=False, steps=2, set=tiny | settings)


def correct(task, folder, numbers=CORRECTED):
    for number in numbers:
        save(folder / f"{number}.png", draw(task, number)[1])
        paint(folder / f"{number}.png", 6 if task == "instance" else 200, corner=39)


@pytest.mark.parametrize("task", ["semantic", "instance"])
def test_label_8_predict_30_and_correct_5_trains_on_13(tmp_path, task):
    data = write_data(task, tmp_path / "data")
    first = train(data, tmp_path / "first", task, **SKIP)
    first.predict_files(data / "images", data / "masks", ids=task == "instance", overlay=True, skip_existing=True)
    assert len(list(data.glob("masks/*.png"))) == 38
    assert labels_of(check(data, task=task)) == 8
    correct(task, data / "masks")
    scored = train(data, tmp_path / "second", task).evaluate(data, split="all")
    assert set(scored["per_image"]) == {f"images/{number}.jpg" for number in (*LABELLED, *CORRECTED)}
    checked = check(data)
    assert (checked["task"], labels_of(checked)) == (task, 13)
    if task == "instance":
        assert checked["objects"] == sum(3 + number % 3 for number in (*LABELLED, *CORRECTED)) + 5


@pytest.mark.parametrize("out", ["predicted_masks", "segmentations", "images", "results/round 1", "."])
@pytest.mark.parametrize("task", ["semantic", pytest.param("instance", marks=pytest.mark.slow)])
def test_wherever_predictions_lie_only_the_corrected_count(tmp_path, task, out):
    data = write_data(task, tmp_path / "data", new=range(8, 18))
    before = check(data, task=task, set=SKIP)
    options = {"ids": True} if task == "instance" else {"scores": True}
    anysize.predict(STORED / task, data / "images", data / out, overlay=True, **options)
    after = check(data, task=task)
    assert [after[key] for key in ("layout", "splits", "classes", "objects")] == [
        before[key] for key in ("layout", "splits", "classes", "objects")
    ]
    correct(task, data / out)
    checked = check(data.rename(tmp_path / "moved"), task=task)
    assert (labels_of(checked), checked["classes"]) == (13, before["classes"])


def test_copies_and_files_that_were_only_saved_again_are_still_predictions(tmp_path):
    data = write_data("semantic", tmp_path / "data", new=range(8, 16))
    anysize.predict(STORED / "semantic", [data / f"images/{number}.jpg" for number in range(8, 12)], tmp_path / "out")
    for mask in tmp_path.glob("out/*.png"):
        shutil.copyfile(mask, data / "masks" / mask.name)
    for mask in anysize.predict(STORED / "semantic", data / "images", data / "masks", skip_existing=True)[:2]:
        save(mask, np.array(Image.open(mask)))
    assert labels_of(check(data)) == 8
    assert labels_of(check(data, set={"data.predictions": True})) == 16


def test_a_correction_wins_over_an_older_mask(tmp_path):
    data = write_data("semantic", tmp_path / "data", new=())
    anysize.predict(STORED / "semantic", data / "images", data / "predicted")
    save(data / "predicted/3.png", np.full((45, 58), 200, np.uint8))
    pixels = anysize.evaluate(STORED / "semantic", data, split="all")["per_class"]["bright"]["pixels"]
    assert pixels == 45 * 58 + sum((draw("semantic", number)[1] == 200).sum() for number in LABELLED if number != 3)


def test_predictions_alone_are_labels_only_when_asked_for(tmp_path):
    data = write_data("semantic", tmp_path / "data", masks=None, new=())
    anysize.predict(STORED / "semantic", data / "images", data / "masks")
    with pytest.raises(anysize.InputError, match=r"only labels are predictions.*data.predictions=true"):
        check(data)
    for asking in ({"data.predictions": True}, {"data.masks": "masks/"}):
        assert labels_of(check(data, set=asking)) == 8
    correct("semantic", data / "masks", range(5))
    assert labels_of(check(data)) == 5


@pytest.mark.parametrize("labels", ["coco", "ids"])
@pytest.mark.parametrize("kept", ["all", "only the scores"])
def test_corrected_coco_predictions_add_to_other_labels(tmp_path, labels, kept):
    data = write_data("instance", tmp_path / "data", masks="masks" if labels == "ids" else None, new=range(8, 12))
    if labels == "coco":
        write_coco(data)
    before = check(data, task="instance")
    anysize.predict(STORED / "instance", data / "images", data / "predicted")
    coco = read_json(data / "predicted/predictions.json")
    (number,) = (entry["id"] for entry in coco["images"] if entry["file_name"] == "9.jpg")
    drawn = {"image_id": number, "category_id": 1, "score": 0.99, "segmentation": [[5, 5, 20, 5, 20, 20]]}
    coco["annotations"] = [entry for entry in coco["annotations"] if entry["image_id"] != number] + [drawn]
    if kept != "all":
        images = [entry for entry in coco["images"] if entry["id"] == number]
        coco = {"images": images, "annotations": [drawn], "categories": coco["categories"]}
    (data / "predicted/predictions.json").write_text(json.dumps(coco, indent=2))
    checked = check(data, task="instance")
    assert (labels_of(checked), checked["objects"], checked["classes"]) == (9, before["objects"] + 1, before["classes"])


def test_corrected_id_rasters_add_to_coco_labels_with_the_predicted_classes(tmp_path):
    data = write_data("instance", tmp_path / "data", masks=None, new=[9])
    write_coco(data, ["other", "part"])
    slowly = {"train.lr": 1e-6, "train.batch": 1, "augment.crop": 48, "data.scale": 1}
    model = anysize.train(data, out=tmp_path / "run", start_from=STORED / "instance", steps=1, set=slowly)
    found = model.predict(data / "images/9.jpg")
    model.predict_files(data / "images/9.jpg", data / "out", ids=True)
    # Two objects are kept under other numbers, and a third is drawn where no class was predicted.
    kept = np.flatnonzero(np.array(found.names) == "part")[:2]
    save(data / "out/9.png", np.select([found.ids == index + 1 for index in kept], [7, 3]).astype(np.uint8))
    paint(data / "out/9.png", 1, corner=42)
    scores = model.evaluate(data, split="all")["per_class"]
    assert (scores["other"]["objects"], scores["part"]["objects"]) == (8, 10)
    assert any("have no class" in entry["message"] for entry in check(data)["findings"])


def test_corrected_class_masks_add_to_coco_labels(tmp_path):
    data = write_data("instance", tmp_path / "data", masks=None, new=[9, 10])
    write_coco(data)
    model = train(data, tmp_path / "run", "semantic")
    before = model.evaluate(data, split="all")["per_class"]["part"]["pixels"]
    model.predict_files(data / "images", data / "masks")
    save(data / "masks/9.png", (squares(9)[1] > 0).astype(np.uint8))
    scored = model.evaluate(data, split="all")
    assert (scored["images"], scored["per_class"]["part"]["pixels"]) == (9, before + 3 * 14 * 14)


def test_a_corrected_geojson_counts_and_unedited_ones_do_not(tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(6):
        place = {"crs": "EPSG:32617", "transform": rasterio.Affine(1, 0, 5e5 + 1000 * number, 0, -1, 4e6)}
        with rasterio.open(tmp_path / f"images/{number}.tif", "w", "GTiff", 64, 48, 3, dtype="uint8", **place) as file:
            file.write(squares(number)[0].transpose(2, 0, 1))
        if number < 4:
            save(tmp_path / f"masks/{number}.png", squares(number)[1])
    before = check(tmp_path, task="instance")["objects"]
    anysize.predict(STORED / "instance", tmp_path / "images", tmp_path / "out")
    layer = read_json(tmp_path / "out/5.geojson")
    (tmp_path / "out/5.geojson").write_text(json.dumps(layer | {"features": layer["features"][:1]}))
    checked = check(tmp_path, task="instance")
    assert (labels_of(checked), checked["objects"]) == (5, before + 1)


def test_corrected_keypoints_count_and_an_edited_table_is_named(tmp_path):
    for number in range(6):
        write_input("keypoints", tmp_path / f"{number}.png", number)
    anysize.predict(STORED / "keypoints", tmp_path, tmp_path / "out")
    coco = read_json(tmp_path / "out/predictions.json")
    for entry in coco["annotations"][:4]:
        entry["keypoints"][0] += 1
    (tmp_path / "out/predictions.json").write_text(json.dumps(coco))
    (tmp_path / "out/keypoints.csv").write_text("image,name,x,y,score\n")
    checked = check(tmp_path)
    assert (checked["task"], labels_of(checked)) == ("keypoints", 4)
    assert ["out/keypoints.csv"] in [entry["files"] for entry in checked["findings"] if entry["level"] == "warning"]
