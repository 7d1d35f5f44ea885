"""`--resume` follows the data as it is now."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image

import anysize
from unsplit import TASKS, scored_seeds, train, write

SEEDS = range(10)


def validations(run):
    rows = csv.DictReader((run / "logs/validation.csv").read_text().splitlines())
    return {int(row["step"]): float(row["score"]) for row in rows}


def test_after_labels_change_the_saved_weights_are_the_best_on_the_new_labels(tmp_path):
    data, run = write(tmp_path / "data", "semantic", SEEDS), tmp_path / "run"
    settings = {"train.lr": 0.02, "train.validate_every": 20}
    train(data, run, set=settings, steps=40)
    # Wider outlines and some noise: no weights score as high on these labels as the first did on the old ones.
    rng = np.random.default_rng(0)
    for path in sorted((data / "masks").iterdir()):
        mask = np.asarray(Image.open(path))
        Image.fromarray((1 - mask) ^ (rng.random(mask.shape) < 0.2).astype(np.uint8)).save(path)
    anysize.train(run, resume=True, steps=100)
    scores = validations(run)
    best_since = max(score for step, score in scores.items() if step > 40)
    assert scores[20] > best_since
    assert anysize.evaluate(run, data)["miou"] == pytest.approx(best_since, abs=0.01)


@pytest.mark.parametrize("task", TASKS)
def test_a_finished_run_goes_on_only_if_its_labels_really_changed(task, tmp_path, capsys):
    data, run = write(tmp_path / "data", task, SEEDS), tmp_path / "run"
    train(data, run, task, steps=2)
    saved_again = write(tmp_path / "again", task, SEEDS[::-1], "photo {}", ".bmp")
    train(saved_again, run, task, steps=2, resume=True)
    assert "is finished" in capsys.readouterr().err and max(validations(run)) == 2
    write(data, task, SEEDS, shifted=[3])
    for _ in range(2):
        train(data, run, task, steps=2, resume=True)
        assert max(validations(run)) == 4
    said = capsys.readouterr().err
    assert "have changed: 1 file.\n  images/3.png" in said and "2 more steps" in said


def test_images_keep_their_side_when_others_come_and_go(tmp_path):
    data, run = write(tmp_path / "data", "semantic", SEEDS), tmp_path / "run"
    held_out = scored_seeds(train(data, run).evaluate(data))
    grown = write(tmp_path / "grown", "semantic", sorted({*range(20)} - {min(held_out)}), "new{}")
    scored = scored_seeds(anysize.train(run, data=grown, resume=True).evaluate(grown))
    assert scored & {*SEEDS} == held_out - {min(held_out)}
    assert 0 < len(scored - {*SEEDS}) < 10 and max(validations(run)) == 2


def test_a_video_that_grows_keeps_its_held_out_frames(tmp_path, capsys):
    data, run = write(tmp_path / "data", "semantic", range(60), "frame_{:04d}"), tmp_path / "run"
    held_out = scored_seeds(train(data, run).evaluate(data))
    write(data, "semantic", range(90), "frame_{:04d}")
    for _ in range(2):
        scored = scored_seeds(anysize.train(run, resume=True).evaluate(data))
        assert scored & {*range(60)} == held_out and max(validations(run)) == 2
    assert capsys.readouterr().err.count("is finished") == 1


def test_other_data_is_refused(tmp_path):
    run, other = tmp_path / "run", write(tmp_path / "other", "semantic", range(50, 60))
    train(write(tmp_path / "data", "semantic", SEEDS), run)
    (tmp_path / "other.yaml").write_text("data: {path: other}")
    for source in (other, tmp_path / "other.yaml"):
        with pytest.raises(anysize.InputError, match=r"is not the data that .* --from"):
            anysize.train(source, out=run, resume=True)


def test_a_run_finds_data_that_was_moved_with_it(tmp_path):
    train(write(tmp_path / "old/data", "semantic", SEEDS), tmp_path / "old/runs/first")
    run = shutil.move(tmp_path / "old", tmp_path / "new") / "runs/first"
    anysize.train(run, resume=True, steps=2)
    assert max(validations(run)) == 2
    assert anysize.check(run / "plan.yaml")["splits"] == {"train": 10}
