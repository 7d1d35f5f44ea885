"""Real processes on loopback. Each takes seconds to import torch, so each job proves several things."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import anysize
from anysize.inference.sharing import split_by_cost
from anysize.plan.files import write_plan
from anysize.training import run
from anysize.training.loop import Trainer
from runs import KINDS, MINING, PREDICTING, assert_same_run, train, write_data

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
PATIENCE = 600


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_data(tmp_path_factory.mktemp("data"))
    for kind in KINDS:
        (inputs := folder / f"{kind}-inputs").mkdir()
        pixels = np.asarray(Image.open(min(path for path in (folder / kind).rglob("1.*") if "annot" not in str(path))))
        for number in range(3):
            Image.fromarray(np.roll(pixels, 9 * number, 1)).save(inputs / f"{number}.png")
        large = np.tile(pixels, (3, 4, 1)[: pixels.ndim])[:112, :176]
        Image.fromarray(large).save(inputs / "large.png", compress_level=0)
    return folder


def master():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}


@pytest.fixture(scope="module")
def start():
    started = []

    def start(*arguments, **variables):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
        command = [sys.executable, "-m", *map(str, arguments)]
        started.append(subprocess.Popen(command, env=environment, stdout=-1, stderr=-1, text=True))
        return started[-1]

    yield start
    for process in started:
        process.terminate()


@pytest.fixture(scope="module")
def job(data, start, tmp_path_factory):
    """The folder into which `job.py` has worked under torchrun, and what each process's calls returned."""
    out, (address, port) = tmp_path_factory.mktemp("job"), master().values()
    options = ["--nproc-per-node", 2, "--master-addr", address, "--master-port", port]
    process = start("torch.distributed.run", *options, Path(__file__).with_name("job.py"), data, out)
    said = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0 and "find_unused_parameters" not in said, said[-6000:]
    return out, [json.loads((out / f"{rank}.json").read_text()) for rank in range(2)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


@pytest.mark.parametrize("kind", KINDS)
def test_under_torchrun_scores_and_files_are_those_of_one_process(data, job, tmp_path, kind):
    out, told = job
    model = anysize.load(out / kind / "run")
    assert model.plan.train.devices == 2
    assert told[0][kind]["scores"] == told[1][kind]["scores"]
    assert told[0][kind]["scores"] == model.evaluate(data / kind, split="all", **PREDICTING).as_json()
    files = model.predict_files(data / f"{kind}-inputs", tmp_path / "files", **PREDICTING)
    model.predict_files(data / f"{kind}-inputs/large.png", tmp_path / "large", **PREDICTING)
    assert told[0][kind]["files"] == told[1][kind]["files"] == [path.name for path in files]
    for name in ("files", "large"):
        assert contents(out / kind / name) == contents(tmp_path / name)
    assert told[0][kind]["tiles"] + told[1][kind]["tiles"] == 15 and told[1][kind]["tiles"] >= 5
    if kind != "semantic":
        assert json.loads((tmp_path / "large/predictions.json").read_text())["annotations"]


def test_validation_is_shared_and_counts_each_image_once(data, job):
    state = run.read_checkpoint(job[0] / "semantic/run")[2]
    assert state.validations[-1].value == anysize.evaluate(job[0] / "semantic/run/last", data / "semantic").miou


def test_a_users_own_module_is_trained_in_every_process_that_builds_it(job):
    out, told = job
    assert told[0]["own"] == told[1]["own"] and any(told[1]["own"]["weights"])
    assert told[0]["own"]["miou"] == run.read_checkpoint(out / "own")[2].best.value


def test_a_signal_to_another_rank_saves_and_both_resume_to_the_same_weights(job):
    out, told = job
    assert told[0]["stopped at"] == 3
    assert_same_run(out / "adversarial/run", out / "stopped")
    tensors, _, state = run.read_checkpoint(out / "stopped")
    assert state.skipped_steps == 0 and any(name.startswith("discriminators/optimiser/") for name in tensors)


def test_bad_input_is_raised_in_every_process_and_other_commands_run_alone(job):
    out, told = job
    assert told[0]["error"] == told[1]["error"] and "absent" in told[0]["error"]
    for rank in range(2):
        images = json.loads((out / f"alone{rank}/predictions.json").read_text())["images"]
        assert [image["file_name"] for image in images] == [f"{rank}.png"]


def test_an_error_in_another_rank_saves_the_run_and_is_raised_in_both(job):
    out, told = job
    assert told[0]["failure"] == told[1]["failure"] == "rank 1 has a problem. Solve it." and told[0]["failed at"] == 3
    assert_same_run(out / "semantic/run", out / "failed")


def test_a_wait_on_gpus_is_aborted_only_when_a_rank_fails(job):
    assert [told["aborts"] for told in job[1]] == [[True], [True]]


@pytest.mark.parametrize("name", ["accumulated", "minutes", "cached"])
def test_accumulation_a_budget_in_minutes_and_cached_features_run_to_the_end(job, name):
    _, plan, state = run.read_checkpoint(job[0] / name)
    assert plan.train.devices == 2 and state.finished and state.step > 0 and state.skipped_steps == 0


def test_a_step_that_is_not_finite_in_one_rank_is_skipped_in_both(job):
    out, told = job
    tensors, _, state = run.read_checkpoint(out / "spoilt")
    assert state.skipped_steps == 1 and all(tensor.isfinite().all() for tensor in tensors.values())
    assert told[0]["spoilt"] == told[1]["spoilt"]


def test_two_processes_find_the_hard_negatives_of_one_that_accumulates(data, job, tmp_path):
    train("semantic", data, tmp_path, MINING | {"train.accumulate": 2}, steps=9)
    together, alone = (run.read_checkpoint(folder)[2] for folder in (job[0] / "mining", tmp_path))
    for name, count in (("hard_negatives", 20), ("false_alarms", 16)):
        first, second = ({alarm[1:] for alarm in getattr(state, name)} for state in (together, alone))
        # Rounding may swap two places with nearly the same score.
        assert len(first & second) > max(count, 0.9 * len(second))


def test_two_processes_learn_as_one_that_accumulates_their_batches(data, tmp_path):
    """The running statistics differ, since they come from rank 0's batches alone."""
    plain = {"train.optimizer": "sgd", "train.lr": 0.1, "train.validate_every": 4}
    together = train("semantic", data, tmp_path / "two", plain | {"train.accumulate": 2}, devices=2)
    alone = train("semantic", data, tmp_path / "one", plain | {"train.accumulate": 4})
    weights = [dict(model.network.named_parameters()) for model in (together, alone)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_under_slurm_one_object_is_printed_and_21_images_count_as_21(data, job, start):
    slurm = {"SLURM_NTASKS": "2", "SLURM_NNODES": "1", "SLURM_NODEID": "0", "SLURM_JOB_NAME": "test"}
    slurm |= {"SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": master()["MASTER_PORT"]}
    command = ["anysize", "evaluate", job[0] / "semantic/run", data / "semantic", "--json"]
    tasks = [start(*command, **slurm, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "01"]
    printed = json.loads("".join(task.communicate(timeout=PATIENCE)[0] for task in tasks))
    assert [task.returncode for task in tasks] == [0, 0]
    assert printed["images"] == 21 and printed == anysize.evaluate(*command[2:4]).as_json()


@pytest.mark.slow
def test_two_nodes_end_with_a_message_when_one_is_killed_and_resume_on_one_machine(data, job, start, tmp_path):
    plan, folder, place = anysize.load(job[0] / "semantic/run").plan, tmp_path / "run", master()
    write_plan(tmp_path, plan)
    command = ["anysize", "train", tmp_path / "plan.yaml", "--out", folder, "--devices", 1, "--nodes", 2]
    nodes = [start(*command, "--data", plan.data.path, **place, NODE_RANK=rank) for rank in "01"]
    while not (folder / run.CHECKPOINT_FILE).exists():
        assert nodes[0].poll() is None, nodes[0].communicate()[1]
        time.sleep(0.002)
    nodes[0].kill()
    said = nodes[1].communicate(timeout=PATIENCE)[1]
    assert nodes[1].returncode == 2 and "another process of this job has ended" in said and "Traceback" not in said
    assert not run.read_checkpoint(folder)[2].finished
    anysize.train(folder, resume=True, devices=2, nodes=1)
    assert_same_run(job[0] / "semantic/run", folder)


def test_a_child_that_dies_is_named(data, job, tmp_path, monkeypatch):
    folder, step = shutil.copytree(job[0] / "semantic/run", tmp_path / "run"), Trainer._take_step
    others, addresses = set(psutil.Process().children()), set()

    def killing(*arguments):
        (child,) = set(psutil.Process().children()) - others
        addresses.update(link.laddr.ip for process in (child, psutil.Process()) for link in process.net_connections())
        child.kill()
        return step(*arguments)

    monkeypatch.setattr(Trainer, "_take_step", killing)
    with pytest.raises(anysize.InputError, match=r"process 1 was killed by signal 9.*--resume"):
        anysize.train(folder, resume=True, steps=8)
    assert run.read_checkpoint(folder)[2].step == 4
    assert addresses == {"127.0.0.1"} and set(psutil.Process().children()) <= others


@pytest.mark.parametrize(
    ("costs", "expected"),
    [([9], ([], [0])), ([5, 6, 5], ([1, 0, 2], [])), ([1, 90, 1, 20], ([0, 2], [1, 3])), ([], ([], []))],
)
def test_only_an_image_that_would_keep_others_waiting_is_shared_by_tiles(costs, expected):
    assert split_by_cost(range(len(costs)), costs, 2) == expected
