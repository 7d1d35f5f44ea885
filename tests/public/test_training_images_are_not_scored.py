"""A model knows its training images by their content, wherever they lie and whatever they are called."""

import json
import shutil
from pathlib import Path

import pytest

import anysize
from unsplit import TASKS, scored_seeds, train, write

SEEDS = range(10)
STORED = next(Path(__file__).parents[1].glob("stored/format1*/unsplit"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For a task: the two files of a model that was trained on `SEEDS`, and the seeds that it held out."""
    made = {}

    def run(task="semantic"):
        if task not in made:
            folder = tmp_path_factory.mktemp(task)
            model = train(write(folder / "data", task, SEEDS), folder / "run", task)
            (folder / "shared").mkdir()
            for name in ("plan.yaml", "weights.safetensors"):
                shutil.copy(folder / "run" / name, folder / "shared")
            made[task] = folder / "shared", scored_seeds(model.evaluate(folder / "data"))
            assert 0 < len(made[task][1]) < 5
        return made[task]

    return run


@pytest.mark.parametrize("task", TASKS)
def test_a_renamed_and_converted_copy_is_scored_on_the_held_out_images(runs, task, tmp_path):
    model, held_out = runs(task)
    evaluation = anysize.evaluate(model, write(tmp_path / "a/b", task, SEEDS, "photo {}", ".bmp"))
    assert scored_seeds(evaluation) == held_out
    assert evaluation["split"] == "val" and len(evaluation["excluded"]) == len(SEEDS) - len(held_out)


def test_no_training_image_replaces_a_deleted_validation_image(runs, tmp_path):
    model, held_out = runs()
    kept = {*SEEDS, 20, 21} - {min(held_out)}
    for folder in (model.parent / "run/last", model):
        evaluation = anysize.evaluate(folder, write(tmp_path, "semantic", sorted(kept)), split="val")
        assert scored_seeds(evaluation) == kept & (held_out | {20, 21})


def test_training_images_in_the_val_folder_of_other_data_are_left_out(runs, tmp_path, capsys):
    model, held_out = runs()
    trained = min({*SEEDS} - held_out)
    write(tmp_path / "train", "semantic", [30, 31])
    write(tmp_path / "val", "semantic", [trained, 32])
    assert scored_seeds(anysize.evaluate(model, tmp_path)) == {32}
    assert f"which are not scored. --split all scores them too.\n  val/images/{trained}.png" in capsys.readouterr().err


def test_training_images_are_scored_only_when_asked_for(runs, tmp_path, capsys):
    model, held_out = runs()
    trained = {*SEEDS} - held_out
    with pytest.raises(anysize.InputError, match=r"trained on every image.*--split all"):
        anysize.evaluate(model, write(tmp_path / "trained", "semantic", sorted(trained)))
    write(tmp_path / "whole", "semantic", SEEDS)
    for split, expected in (("train", trained), ("all", {*SEEDS})):
        assert scored_seeds(anysize.evaluate(model, tmp_path / "whole", split=split)) == expected
        assert "so the scores are higher than on new images" in capsys.readouterr().err


def test_an_image_that_was_split_by_region_keeps_its_region(tmp_path):
    model = train(write(tmp_path / "data", "semantic", [0], size=(96, 96)), tmp_path / "run", steps=5)
    expected = model.evaluate(tmp_path / "data")["per_image"]["images/0.png"]
    grown = write(tmp_path / "grown", "semantic", range(5), size=(96, 96))
    assert model.evaluate(grown)["per_image"]["images/0.png"] == expected
    assert model.evaluate(grown, split="all")["per_image"]["images/0.png"] != expected


def test_a_fine_tuned_model_inherits_the_training_images(runs, tmp_path):
    model, held_out = runs()
    grown = write(tmp_path / "grown", "semantic", range(16), "new{}")
    tuned = train(grown, tmp_path / "tuned", start_from=model)
    scored = scored_seeds(tuned.evaluate(grown))
    assert held_out <= scored and not scored & ({*SEEDS} - held_out)
    other = train(write(tmp_path / "other", "semantic", range(40, 46)), tmp_path / "far", start_from=model)
    assert scored_seeds(other.evaluate(model.parent / "data")) == held_out


def test_the_settings_that_locate_the_labels_apply_to_a_moved_copy(tmp_path):
    data = write(tmp_path / "data", "semantic", SEEDS)
    (data / "masks").rename(data / "second")
    shutil.copytree(write(tmp_path / "draft", "semantic", SEEDS, shifted=SEEDS) / "masks", data / "masks")
    model = train(data, tmp_path / "run", set={"data.masks": "second/", "data.images": "images/"}, steps=5)
    expected = model.evaluate(data)["per_image"]
    assert anysize.evaluate(tmp_path / "run", data.rename(tmp_path / "moved"))["per_image"] == expected


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_model_of_format_1_knows_a_copy_of_its_data(tmp_path, has_checkpoint):
    folder = shutil.copytree(STORED, tmp_path / "copy")
    held_out = json.loads((folder / "held_out.json").read_text())
    if has_checkpoint:
        for kind in ("images", "annotations"):
            (folder / "data" / kind / "training").rename(folder / "data" / kind / "renamed")
        held_out = [name.replace("training", "renamed") for name in held_out]
    else:
        (folder / "run/checkpoint.safetensors").unlink()
    assert sorted(anysize.evaluate(folder / "run", folder / "data")["per_image"]) == held_out
