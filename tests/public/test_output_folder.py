"""`predict` never loses a person's file, adds batches up, and never mixes two models."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.features import rasterize

import anysize
from anysize.cli import main
from predicting import MEASURED, STORED, contents, other_model, paint, read_json, read_rows, save, write_input

SEMANTIC, INSTANCE = STORED / "semantic", STORED / "instance"
TABLES = {"instance": "objects.csv", "keypoints": "keypoints.csv"}
REFUSED = r"--skip-existing.*--overwrite"


def write_inputs(task, folder, names=("a.png", "b.png", "c.png"), first_seed=0):
    for seed, name in enumerate(names, first_seed):
        write_input(task, folder / name, seed)
    return folder


def write_geotiff(path, pixels):
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    place = {"crs": "EPSG:32617", "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 4e6), "dtype": "uint8"}
    with rasterio.open(path, "w", "GTiff", bands.shape[2], bands.shape[1], len(bands), **place) as file:
        file.write(bands)
    return path


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["anysize", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr().err

    return run


def test_a_hand_drawn_mask_stops_the_job_before_the_first_image(tmp_path, command):
    images, masks = write_inputs("semantic", tmp_path / "images"), tmp_path / "masks"
    drawn = save(masks / "c.png", np.full((53, 71), 100, np.uint8)).read_bytes()
    code, message = command("predict", SEMANTIC, images, "--out", masks)
    assert code == 2 and "c.png" in message and "--skip-existing" in message and "--overwrite" in message
    assert [path.name for path in masks.iterdir()] == ["c.png"]

    assert command("predict", SEMANTIC, images, "--out", masks, "--skip-existing")[0] == 0
    assert list(contents(masks)) == ["a.png", "b.png", "c.png", *MEASURED] and contents(masks)["c.png"] == drawn

    code, message = command("predict", SEMANTIC, images, "--out", masks, "--overwrite")
    (backup,) = masks.glob(".anysize/replaced/*/c.png")
    assert code == 0 and backup.read_bytes() == drawn and str(backup.parent) in message
    assert np.array_equal(Image.open(masks / "c.png"), anysize.load(SEMANTIC).predict(images / "c.png").labels)
    assert command("predict", SEMANTIC, images, "--out", masks, "--overwrite", "--skip-existing")[0] == 2


@pytest.mark.parametrize("name", ["a.geojson", "a.tif", "objects.csv", "predictions.json"])
def test_no_file_of_a_person_is_replaced(tmp_path, name):
    image = write_geotiff(tmp_path / "a.tif", np.asarray(Image.open(INSTANCE / "input.png")))
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("by hand")
    with pytest.raises(anysize.InputError, match=f"{name}.*{REFUSED}"):
        anysize.predict(INSTANCE, image, tmp_path / "out")
    assert contents(tmp_path / "out") == {name: b"by hand"}
    anysize.predict(INSTANCE, image, tmp_path / "out", skip_existing=True)
    assert contents(tmp_path / "out")[name] == b"by hand"


def test_inputs_survive_even_overwrite(tmp_path):
    before = contents(write_inputs("semantic", tmp_path))
    for _ in range(2):
        anysize.predict(SEMANTIC, tmp_path, tmp_path, overlay=True, overwrite=True)
    assert contents(tmp_path).items() >= before.items() and len(contents(tmp_path)) == 9 + len(MEASURED)


def test_a_corrected_mask_is_kept(tmp_path):
    images, out = write_inputs("semantic", tmp_path / "images"), tmp_path / "out"
    anysize.predict(SEMANTIC, images, out)
    anysize.predict(SEMANTIC, images, out)
    corrected = paint(out / "b.png", 200)
    with pytest.raises(anysize.InputError, match=f"b.png: was edited.*{REFUSED}"):
        anysize.predict(SEMANTIC, images, out)
    write_input("semantic", images / "d.png", 3)
    for model in (SEMANTIC, other_model("semantic", tmp_path / "other")):
        anysize.predict(model, images, out, resume=True)
        assert contents(out)["b.png"] == corrected and len(contents(out)) == 4 + len(MEASURED)


def test_an_edited_table_is_kept_and_the_new_one_goes_beside_it(tmp_path):
    images, out = write_inputs("instance", tmp_path / "images", ["a.png"]), tmp_path / "out"
    anysize.predict(INSTANCE, images, out)
    (out / "objects.csv").write_text(edited := (out / "objects.csv").read_text() + "my own row\n")
    write_input("instance", images / "b.png", 1)
    with pytest.raises(anysize.InputError, match=f"objects.csv: was edited.*{REFUSED}"):
        anysize.predict(INSTANCE, images, out)
    anysize.predict(INSTANCE, images, out, skip_existing=True)
    assert (out / "objects.csv").read_text() == edited
    assert {row["image"] for row in read_rows(out / "objects.2.csv")} == {"a.png", "b.png"}


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("task", TABLES)
def test_batches_add_up(tmp_path, task, at_once):
    batches = [write_inputs(task, tmp_path / str(n), [f"{n}{letter}.png" for letter in "abc"], 3 * n) for n in range(2)]
    models = [anysize.load(STORED / task) for _ in batches]
    models[0].predict_files([path for batch in batches for path in sorted(batch.iterdir())], tmp_path / "together")
    with ThreadPoolExecutor(2 if at_once else 1) as pool:
        list(pool.map(lambda model, batch: model.predict_files(batch, tmp_path / "out"), models, batches))
    rows, expected = (read_rows(tmp_path / out / TABLES[task]) for out in ("out", "together"))
    assert sorted(rows, key=lambda row: row["image"]) == expected and len({row["image"] for row in rows}) == 6
    coco = read_json(tmp_path / "out/predictions.json")
    assert {entry["image_id"] for entry in coco["annotations"]} == {entry["id"] for entry in coco["images"]}
    assert len(coco["images"]) == 6


@pytest.mark.parametrize("task", ["semantic", "instance"])
def test_another_image_of_the_same_name_is_refused(tmp_path, task):
    first, second = (write_inputs(task, tmp_path / str(seed), ["IMG_1.png"], seed) for seed in (0, 1))
    anysize.predict(STORED / task, first, tmp_path / "out")
    before = contents(tmp_path / "out")
    with pytest.raises(anysize.InputError, match=f"IMG_1.png: has the same name.*{REFUSED}"):
        anysize.predict(STORED / task, second, tmp_path / "out")
    anysize.predict(STORED / task, first.rename(tmp_path / "moved"), tmp_path / "out")
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("task", ["semantic", "instance"])
def test_what_a_person_deleted_is_forgotten(tmp_path, task):
    anysize.predict(STORED / task, write_inputs(task, tmp_path / "first"), tmp_path / "out")
    for name in contents(tmp_path / "out"):
        (tmp_path / "out" / name).unlink()
    second = write_inputs(task, tmp_path / "second", ["a.png"], 5)
    for out in ("out", "fresh"):
        anysize.predict(STORED / task, second, tmp_path / out)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_another_model_leaves_nothing_of_the_first(tmp_path):
    images, out = write_inputs("semantic", tmp_path / "images"), tmp_path / "out"
    anysize.predict(SEMANTIC, images, out, overlay=True, scores=True)
    (images / "a.png").write_bytes(b"damaged")
    with pytest.raises(anysize.InputError, match="1 of 3 inputs"):
        anysize.predict(other_model("semantic", tmp_path / "other"), images, out)
    assert list(contents(out)) == ["b.png", "c.png", *MEASURED]


@pytest.mark.parametrize("other", ["weights", "threshold"])
def test_another_model_may_not_add_to_a_folder(tmp_path, other):
    images, out = write_inputs("instance", tmp_path / "images"), tmp_path / "out"
    model = other_model("instance", tmp_path / "other") if other == "weights" else INSTANCE
    settings = {"instance.score_threshold": 0.11} if other == "threshold" else None
    anysize.predict(INSTANCE, images, out, ids=True)
    before, corrected = contents(out), paint(out / "b.png", 9)
    for skip_existing in (False, True):
        with pytest.raises(anysize.InputError, match=r"never mixes two models.*--overwrite"):
            anysize.predict(model, images / "a.png", out, set=settings, skip_existing=skip_existing)
    assert contents(out) == before | {"b.png": corrected}
    for folder in (out, tmp_path / "fresh"):
        anysize.predict(model, images / "a.png", folder, set=settings, overwrite=True)
    assert contents(out) == contents(tmp_path / "fresh") | {"b.png": corrected}


def test_outputs_are_recognised_where_they_were_copied(tmp_path):
    images = write_inputs("semantic", tmp_path / "images")
    anysize.predict(SEMANTIC, images, tmp_path / "out", overlay=True, scores=True)
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy", ignore=shutil.ignore_patterns(".*", *MEASURED))
    anysize.predict(SEMANTIC, images, copy, overlay=True, scores=True)
    assert contents(copy) == contents(tmp_path / "out")
    shutil.copytree(copy, images / "results", ignore=shutil.ignore_patterns(".*"))
    assert [path.name for path in anysize.predict(SEMANTIC, images, tmp_path / "again")] == ["a.png", "b.png", "c.png"]


def test_a_killed_job_resumes_to_the_same_files(tmp_path):
    images = write_inputs("instance", tmp_path / "images", [f"{number:02}.png" for number in range(25)])
    arguments = ["predict", INSTANCE, images, "--out", tmp_path / "out", "--ids"]
    with subprocess.Popen([sys.executable, "-m", "anysize", *arguments], stderr=subprocess.DEVNULL) as job:
        while job.poll() is None and not (tmp_path / "out/02.png").exists():
            time.sleep(0.002)
        job.kill()
    corrected = paint(tmp_path / "out/00.png", 9)
    for out in ("out", "whole"):
        anysize.predict(INSTANCE, images, tmp_path / out, ids=True, resume=True)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole") | {"00.png": corrected}
    assert not list(tmp_path.glob("out/.anysize/staging*"))


def test_the_coco_file_states_its_threshold_and_weaker_candidates_are_no_labels(tmp_path):
    images = write_inputs("instance", tmp_path / "data")
    candidates = anysize.load(INSTANCE).predict(images / "a.png").candidates
    threshold = float(np.sort(candidates.scores)[:2].mean())
    anysize.predict(INSTANCE, images, images, set={"instance.score_threshold": threshold})
    coco, counted = read_json(images / "predictions.json"), len(read_rows(images / "objects.csv"))
    assert coco["info"]["score_threshold"] == threshold
    assert sum(entry["score"] >= threshold for entry in coco["annotations"]) == counted < len(coco["annotations"])
    assert sum(entry["counted"] for entry in coco["annotations"]) == counted
    assert anysize.check(images / "predictions.json", pretrained=False)["objects"] == counted


def test_the_table_the_raster_and_the_outlines_agree_where_masks_overlap(tmp_path):
    image = write_geotiff(tmp_path / "a.tif", np.asarray(Image.open(INSTANCE / "input.png")))
    everything = {f"instance.{key}": 1 for key in ("duplicate_iou", "duplicate_cover")}
    everything |= {"instance.min_score": 0, "instance.score_threshold": 0}
    model = shutil.copytree(INSTANCE, tmp_path / "model")
    plan = (model / "plan.yaml").read_text()
    (model / "plan.yaml").write_text(plan.replace("min_score: 0.05", "min_score: 0.0"))
    result = anysize.load(model).predict(image, set=everything)
    assert result.candidates.pixel_counts().sum() > np.count_nonzero(result.ids), "the masks must overlap"
    anysize.predict(model, image, tmp_path / "out", set=everything)
    with rasterio.open(tmp_path / "out/a.tif") as file:
        ids, transform = file.read(1), file.transform
    areas = [int(row["area"]) for row in read_rows(tmp_path / "out/objects.csv")]
    assert areas == np.bincount(ids.ravel())[1:].tolist() == result.areas.tolist()
    for feature in json.loads((tmp_path / "out/a.geojson").read_text())["features"]:
        outline = rasterize([feature["geometry"]], ids.shape, transform=transform)
        assert np.array_equal(outline, ids == feature["properties"]["id"])


def test_centres_are_pixel_indices_as_keypoints_are(tmp_path):
    anysize.predict(INSTANCE, INSTANCE / "input.png", tmp_path, ids=True)
    ids = np.asarray(Image.open(tmp_path / "input.png"))
    expected = [np.argwhere(ids == number).mean(axis=0)[::-1] for number in range(1, ids.max() + 1)]
    table = [[float(row["x"]), float(row["y"])] for row in read_rows(tmp_path / "objects.csv")]
    np.testing.assert_allclose(table, expected, atol=0.006)
    np.testing.assert_allclose(anysize.load(INSTANCE).predict(INSTANCE / "input.png").centres, expected)
