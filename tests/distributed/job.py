"""A user's script, with no main guard, that torchrun starts twice. Each process writes what its calls returned."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import anysize
from anysize.distributed.launch import join_job
from anysize.inference.predictor import TileRunner
from anysize.training.loop import Trainer
from anysize.training.run import read_checkpoint
from anysize.training.update import SupervisedUpdate
from runs import KINDS, MINING, PREDICTING, train

data, out = map(Path, sys.argv[1:])
rank, told = int(os.environ["RANK"]), {}
take_step, run = Trainer._take_step, TileRunner.run


def stopping_step(self):
    """Only rank 1 is signalled, in the third step."""
    if self._state.step == 2 and rank == 1:
        signal.raise_signal(signal.SIGTERM)
    return take_step(self)


def failing_step(self):
    if self._state.step == 3 and rank == 1:
        raise anysize.InputError("rank 1 has a problem", "Solve it.")
    return take_step(self)


def spoil_second_step(self, images, *rest):
    spoilt.append(len(spoilt) == 1 and rank == 1)
    return losses(self, images * torch.nan if spoilt[-1] else images, *rest)


def counting_run(self, reader, windows):
    tiles.append(len(windows))
    return run(self, reader, windows)


TileRunner.run, tiles = counting_run, []
for kind in KINDS:
    model = train(kind, data, out / kind / "run")
    scores = model.evaluate(data / kind, split="all", **PREDICTING)
    files = model.predict_files(data / f"{kind}-inputs", out / kind / "files", **PREDICTING)
    tiles.clear()
    model.predict_files(data / f"{kind}-inputs/large.png", out / kind / "large", **PREDICTING)
    told[kind] = {"scores": scores.as_json(), "files": [path.name for path in files], "tiles": sum(tiles)}

own = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1))
wrapped = anysize.train(data / "semantic", model=own, out=out / "own", steps=2, set={"augment.crop": 32})
told["own"] = {"miou": wrapped.evaluate(data / "semantic").miou, "weights": own[1].running_mean.tolist()}

Trainer._take_step = stopping_step
with suppress(KeyboardInterrupt, anysize.InputError):
    train("adversarial", data, out / "stopped")
Trainer._take_step = failing_step
try:
    train("semantic", data, out / "failed")
except anysize.InputError as error:
    told["failure"] = str(error)
Trainer._take_step = take_step
if rank == 0:
    told["stopped at"] = read_checkpoint(out / "stopped")[2].step
    told["failed at"] = read_checkpoint(out / "failed")[2].step
train("semantic", data, out / "failed", resume=True)
train("adversarial", data, out / "stopped", resume=True)

train("adversarial", data, out / "accumulated", {"train.accumulate": 2, "train.checkpointing": True}, steps=2)
train("semantic", data, out / "mining", MINING, steps=9)
train("semantic", data, out / "minutes", steps=None, minutes=0.05)
frozen = {"width": 16, "heads": 2, "depth": 2, "out_indices": [0, 1], "grid": [4, 4]}
cached = {"model.backbone": frozen, "train.backbone_lr": 0, "train.cache": {"views": 4, "size": 48}, "augment.crop": 32}
anysize.train(
    data / "semantic", out=out / "cached", model="linear-dinov2-s-detail", pretrained=False, steps=3, set=cached
)

losses, spoilt = SupervisedUpdate.losses, []
SupervisedUpdate.losses = spoil_second_step
told["spoilt"] = {
    name: value.tolist() for name, value in train("semantic", data, out / "spoilt").network.state_dict().items()
}

try:
    model.evaluate(data / "absent")
except anysize.InputError as error:
    told["error"] = str(error)

# Gloo stands in for NCCL, whose group must be aborted if a rank fails, and only then.
new_group, told["aborts"] = dist.new_group, []
dist.new_group = lambda backend, timeout: new_group(backend="gloo", timeout=timeout)
dist.is_nccl_available = lambda: True
dist.ProcessGroup.abort = lambda _: told["aborts"].append(fails)
for fails in (False, True):
    with suppress(anysize.InputError), join_job(None, None, print) as world:
        world.tensor_group(torch.device("cuda"))
        world.barrier()
        if fails and rank == 1:
            raise anysize.InputError("rank 1 has a problem")

told["alone"] = len(model.predict_files(data / f"adversarial-inputs/{rank}.png", out / f"alone{rank}"))
(out / f"{rank}.json").write_text(json.dumps(told))
