import errno
import gc
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import anysize
from anysize.inference import evaluation
from anysize.training import run
from anysize.training.loop import Trainer
from anysize.training.state import RunState
from runs import assert_same_run, train, write_data


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_data(tmp_path_factory.mktemp("data"))
    for path in sorted((folder / "semantic").rglob("10[012]?.bmp")):
        if path.stem > "1001":
            path.unlink()
    return folder


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    return train("semantic", data, tmp_path_factory.mktemp("unbroken") / "run").folder


@pytest.fixture
def at_call(monkeypatch):
    """`at_call(owner, name, number, action)` acts before that call of a function, and returns the list of calls."""

    def patch(owner, name, number, action):
        original, calls = getattr(owner, name), []

        def counted(*arguments, **options):
            calls.append(name)
            if len(calls) == number:
                action()
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)
        return calls

    return patch


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("semantic", {"train.optimizer": "sgd", "train.accumulate": 2}),
        ("semantic", {"train.precision": "fp16"}),
        ("keypoints", {}),
        ("adversarial", {}),
    ],
)
def test_ctrl_c_saves_and_resuming_replays_nothing_and_ends_the_same(data, tmp_path, at_call, kind, more):
    train(kind, data, tmp_path / "unbroken", more)
    steps = at_call(Trainer, "_take_step", 3, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train(kind, data, tmp_path / "broken", more)
    assert run.read_checkpoint(tmp_path / "broken")[2].step == 3
    train(kind, data, tmp_path / "broken", more, resume=True)
    assert len(steps) == 4
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


def test_sigterm_does_not_wait_for_a_validation_and_may_come_twice(data, unbroken, tmp_path, at_call):
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(run.read_checkpoint(tmp_path / "run")[2]))
    try:
        # The sanity check scores its one image twice, as it chooses a threshold.
        images = at_call(evaluation, "score_one", 3, lambda: signal.raise_signal(signal.SIGTERM))
        at_call(run, "write_checkpoint", 2, lambda: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(KeyboardInterrupt):
            train("semantic", data, tmp_path / "run")
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert len(images) == 3 and [(state.step, state.validations) for state in seen] == [(2, [])]
    train("semantic", data, tmp_path / "run", resume=True)
    assert_same_run(unbroken, tmp_path / "run")


def test_a_kill_before_any_file_takes_its_name_loses_nothing(data, unbroken, tmp_path, monkeypatch):
    """A copy of the folder at that moment is what `kill -9` leaves."""
    replace, copies = Path.replace, []

    def copying(source, target):
        if target.suffix != ".csv":
            copies.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(copies))))
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        train("semantic", data, tmp_path / "run")
    assert len(copies) > 10
    for copy in copies:
        train("semantic", data, copy, resume=True)
        assert_same_run(unbroken, copy)
        assert {path.name for path in copy.rglob(".*")} <= {".lock"}


@pytest.mark.parametrize("failing", [2, 3], ids=["the checkpoint", "the best weights"])
def test_a_full_disk_loses_no_earlier_checkpoint(data, unbroken, tmp_path, monkeypatch, failing):
    folder, written = tmp_path / "run", []

    def save_half(tensors, path, metadata):
        written.append(path)
        if len(written) < failing + 2:
            return save(tensors, path, metadata)
        path.write_bytes(b"half a file")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save = anysize.plan.files.save_file
    with monkeypatch.context() as patch, pytest.raises(anysize.InputError, match="Free some space"):
        patch.setattr(anysize.plan.files, "save_file", save_half)
        train("semantic", data, folder)
    assert run.read_checkpoint(folder)[2].step == failing - 1 and load_file(folder / "weights.safetensors")
    assert not list(folder.rglob("*.part*"))
    train("semantic", data, folder, resume=True)
    assert_same_run(unbroken, folder)


def test_a_finished_run_is_kept_unless_it_is_given_more_to_do(data, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    with pytest.raises(anysize.InputError, match="--resume"):
        train("semantic", data, folder)
    with pytest.raises(anysize.InputError, match=r"train\.lr"):
        train("semantic", data, folder, {"train.lr": 1}, resume=True)
    with pytest.raises(anysize.InputError, match=r"train\.accumulate"):
        train("semantic", data, folder, devices=2, steps=6, resume=True)
    train("semantic", data, folder, resume=True)
    assert_same_run(unbroken, folder)
    anysize.train(folder, steps=6, resume=True)
    curves = EventAccumulator(str(folder / run.LOG_FOLDER)).Reload()
    assert [event.step for event in curves.Scalars("val/mIoU")] == [2, 4, 6]


def test_two_runs_never_share_a_folder(data, unbroken, tmp_path, monkeypatch, at_call):
    monkeypatch.chdir(tmp_path)
    with run.lock_folder(Path("runs/semantic")):
        with pytest.raises(anysize.InputError, match="in use"):
            train("semantic", data, "runs/semantic")
        assert train("semantic", data, None, steps=1).folder == Path("runs/semantic-2")
    at_call(run, "lock_folder", 1, lambda: shutil.copytree(unbroken, tmp_path / "late"))
    with pytest.raises(anysize.InputError, match="already holds a run"):
        train("semantic", data, tmp_path / "late", steps=1)
    assert_same_run(unbroken, tmp_path / "late")


def test_resuming_without_a_folder_takes_the_last_begun_even_if_it_never_saved(unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(unbroken, "runs/data")
    assert run.default_folder("data", resume=True) == Path("runs/data")
    Path("runs/data-2").mkdir()
    Path("runs/data-2/.lock").touch()
    assert run.default_folder("data", resume=True) == run.default_folder("data", resume=False) == Path("runs/data-2")


def test_changed_data_is_named_and_a_copy_is_not(data, unbroken, tmp_path, capsys):
    folder, moved = shutil.copytree(unbroken, tmp_path / "run"), tmp_path / "moved"
    shutil.copytree(data / "semantic", moved / "semantic", copy_function=shutil.copyfile)
    (moved / "semantic/images/training/3.bmp").unlink()
    mask = moved / "semantic/annotations/training/5.bmp"
    Image.fromarray(np.flipud(Image.open(mask))).save(mask)
    train("semantic", moved, folder, steps=5, resume=True)
    said = capsys.readouterr().err
    assert "images were removed: 1 file.\n  images/training/3.bmp" in said
    assert "have changed: 1 file.\n  images/training/5.bmp" in said
    for mask in (moved / "semantic/annotations").rglob("*.bmp"):
        Image.fromarray(np.asarray(Image.open(mask)) // 100).save(mask)
    with pytest.raises(anysize.InputError, match="mask values"):
        train("semantic", moved, folder, steps=6, resume=True)


def test_a_checkpoint_without_the_newer_fields_resumes(data, tmp_path, at_call, unbroken):
    at_call(Trainer, "_take_step", 3, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train("semantic", data, tmp_path / "run")
    tensors, plan, state = run.read_checkpoint(tmp_path / "run")
    del vars(state)["images"], vars(plan.train)["sync_norms"], vars(plan.train)["nodes"]
    run.write_checkpoint(tmp_path / "run", tensors, plan, state)
    train("semantic", data, tmp_path / "run", resume=True)
    assert_same_run(unbroken, tmp_path / "run")


def test_memory_stays_flat(data, tmp_path, monkeypatch):
    step, marks = Trainer._take_step, {}

    def watched(self):
        number = self._state.step
        if number in (21, 51):
            gc.collect()
            marks[number] = np.array(
                [sys.getallocatedblocks(), sum(type(own) is torch.Tensor for own in gc.get_objects())]
            )
        return step(self)

    monkeypatch.setattr(Trainer, "_take_step", watched)
    train("semantic", data, tmp_path / "run", {"train.validate_every": 10, "train.batch": 2}, steps=52)
    blocks, tensors = marks[51] - marks[21]
    assert blocks < 30 * 20 and tensors <= 0  # the loss curve gains a point of a few blocks with each step


def test_the_loss_curve_is_thinned_and_keeps_its_mean():
    state = RunState()
    for state.step in range(1, 16_001):
        state.add_loss(state.step)
    assert len(state.losses) < 2001
    assert np.mean([point.value for point in state.losses]) == pytest.approx(8000.5)
