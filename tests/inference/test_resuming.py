import json
import os
import pickle
import re
import shutil
from contextlib import nullcontext

import pytest
import torch
from PIL import Image

import anysize
from anysize import progress
from anysize.api.model import Model
from anysize.inference import files
from anysize.inference.files import predict_one
from anysize.models.network import fill_defaults
from anysize.plan.files import build_plan_network
from anysize.plan.plan import Plan
from dots import blobs, echo_model, schema_of
from drawn import noise, random_model
from maskrcnn_kit import model_settings

NAMES = ["a.png", "sub/a.png", "sub/ü.tif", "z.png"]


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def prepared(task, folder):
    """A model, with its inputs in folder/in."""
    for seed, name in enumerate(NAMES):
        spots = blobs((40, 50), [[(10 + seed, 12), (30, 20 + seed)]])[:, :, 0]
        save(folder / "in" / name, spots if task == "keypoints" else noise(40, 50, 3, seed=seed))
    if task != "instance":
        return random_model(folder) if task == "semantic" else echo_model(folder, schema_of("dot"))
    settings = {
        "task": "instance",
        "labels": {"classes": [{"name": "=cell", "value": 4}]},
        "input": {"mean": [128] * 3, "std": [64] * 3},
        "model": fill_defaults(model_settings(min_score=0.0)).model_dump(),
        "instance": {"min_score": 0, "score_threshold": 0},
    }
    torch.manual_seed(0)
    network = build_plan_network(plan := Plan.model_validate(settings))
    # Untrained, every mask would be empty.
    torch.nn.init.constant_(network.head.mask_branch.predictor.bias, 5)
    return Model(plan, network, folder)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".anysize" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a job, which is interrupted before the input numbered `stop`, and gives the names that it predicted."""

    def run(model, out="out", stop=None, **options):
        seen = []

        def counted(predictor, writer, job, *rest):
            if len(seen) == stop:
                raise KeyboardInterrupt
            seen.append(job.name)
            return predict_one(predictor, writer, job, *rest)

        monkeypatch.setattr(files, "predict_one", counted)
        with pytest.raises(KeyboardInterrupt) if stop is not None else nullcontext():
            run.written = model.predict_files(tmp_path / "in", tmp_path / out, **options)
        return seen

    return run


@pytest.mark.parametrize("task", ["semantic", "instance", "keypoints"])
def test_a_resumed_job_writes_what_an_unbroken_one_does(tmp_path, run, task):
    model, options = prepared(task, tmp_path), {"overlay": True, "ids": True, "scores": True}
    run(model, "whole", **options)
    expected = [path.relative_to(tmp_path / "whole") for path in run.written]
    assert run(model, stop=2, **options) == NAMES[:2]
    assert not (tmp_path / "out/predictions.json").exists()
    assert run(model, stop=1, resume=True, **options) == NAMES[2:3]
    assert run(model, resume=True, **options) == NAMES[3:]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert [path.relative_to(tmp_path / "out") for path in run.written] == expected
    if task != "semantic":
        assert len(json.loads((tmp_path / "out/predictions.json").read_text())["annotations"]) >= len(NAMES)
        (tmp_path / "out/predictions.json").unlink()
    assert run(model, resume=True, **options) == []
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_what_a_killed_job_leaves_is_used_and_cleared_away(tmp_path, run):
    model = prepared("keypoints", tmp_path)
    run(model, "whole")
    run(model, stop=3)
    (abandoned := tmp_path / "out/.anysize/staging-0123456789ab").mkdir()
    (abandoned / "0.png").write_bytes(b"half")
    assert run(model, resume=True) == NAMES[3:]
    assert not list((tmp_path / "out/.anysize").glob("staging*"))
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_only_the_same_work_counts_as_done(tmp_path, run):
    model = prepared("semantic", tmp_path)
    run(model)
    assert run(model) == NAMES
    assert run(model, resume=True, memory="20GB") == []
    # The same length and the same time.
    was = (changed := tmp_path / "in/sub/ü.tif").stat()
    save(changed, noise(40, 50, 3, seed=9))
    os.utime(changed, ns=(was.st_atime_ns, was.st_mtime_ns))
    (tmp_path / "out/a.png").unlink()
    (tmp_path / "out/z.png").write_bytes(b"edited")
    assert run(model, resume=True) == ["a.png", "sub/ü.tif"]
    assert run(model, resume=True, overwrite=True) == ["z.png"]
    changed.with_suffix(".tfw").write_text("2\n0\n0\n-2\n10\n20\n")
    assert run(model, resume=True) == ["sub/ü.tif"]
    for options in ({"overlay": True}, {}, {"tta": True}, {}):
        assert run(model, resume=True, **options) == NAMES
    with torch.no_grad():
        model.network.head.classifier.bias[0] += 1e-3
    assert run(model, resume=True) == NAMES


def test_outputs_beside_their_inputs_are_not_taken_for_inputs(tmp_path, run):
    model = prepared("semantic", tmp_path)
    run(model, "in", stop=2)
    assert run(model, "in", resume=True) == NAMES[2:]
    assert len([name for name in contents(tmp_path / "in") if not name.endswith(".csv")]) == 2 * len(NAMES)


def test_a_mended_input_is_added_to_the_shared_files(tmp_path, run):
    model = prepared("keypoints", tmp_path)
    run(model, "whole")
    shutil.move(tmp_path / "in/a.png", tmp_path)
    (tmp_path / "in/a.png").write_bytes(b"")
    with pytest.raises(anysize.InputError, match="1 of 4 inputs"):
        run(model)
    shutil.move(tmp_path / "a.png", tmp_path / "in/a.png")
    assert run(model, resume=True) == ["a.png"]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_inputs_may_be_done_elsewhere_in_any_order(tmp_path, run, monkeypatch):
    model, out = prepared("keypoints", tmp_path), tmp_path / "out"
    run(model, "whole")

    def run_jobs(world, predictor, writer, jobs):
        for job in reversed(jobs):
            yield from pickle.loads(pickle.dumps(list(files._run_in_order(predictor, writer, [job]))))

    monkeypatch.setattr(files, "_run_jobs", run_jobs)
    model.predict_files(tmp_path / "in", out)
    assert contents(out) == contents(tmp_path / "whole")


def test_a_job_that_does_nothing_leaves_nothing(tmp_path):
    (tmp_path / "a.png").write_bytes(b"")
    with pytest.raises(anysize.InputError, match="empty"):
        random_model(tmp_path).predict_files(tmp_path / "a.png", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("task", "option"), [("instance", "scores"), ("semantic", "ids"), ("keypoints", "ids")])
def test_an_option_that_does_not_apply_is_named(tmp_path, capsys, task, option):
    prepared(task, tmp_path).predict_files(tmp_path / "in/a.png", tmp_path / "out", **{option: True})
    assert f"--{option} is left out" in capsys.readouterr().err


def test_one_bar_rises_through_all_inputs_and_passes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_AN_ESTIMATE", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOG_LINES", 0)
    prepared("keypoints", tmp_path).predict_files(tmp_path / "in", tmp_path / "out", scores=True)
    shares = [int(share) for share in re.findall(r"(\d+)% +\d+:\d\d left", capsys.readouterr().err)]
    assert shares == sorted(shares) and shares[-1] == 100 and len(set(shares)) >= 2 * len(NAMES)
