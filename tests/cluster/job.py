"""A user's script, with no main guard, that torchrun starts twice. Each process writes what its calls returned."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from torch import nn

import anysize
from anysize.inference.runner import Runner
from anysize.training.run import read_checkpoint
from anysize.training.stepper import Stepper
from runs import KINDS, PREDICTING, train

data, out = map(Path, sys.argv[1:])
rank, told = int(os.environ["RANK"]), {}
step, run = Stepper.step, Runner.run


def stopping_step(self, number, *rest):
    """Only the follower is signalled. The leader must have heard of it before it orders the next step."""
    if number == 2 and rank == 1:
        signal.raise_signal(signal.SIGTERM)
    while number == 2 and not self._team.group._pulse.signalled:
        time.sleep(0.01)
    return step(self, number, *rest)


def counting_run(self, reader, windows):
    tiles.append(len(windows))
    return run(self, reader, windows)


Runner.run, tiles = counting_run, []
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

Stepper.step = stopping_step
with suppress(KeyboardInterrupt, anysize.InputError):
    train("adversarial", data, out / "stopped")
Stepper.step = step
if rank == 0:
    told["stopped at"] = read_checkpoint(out / "stopped")[2].step
train("adversarial", data, out / "stopped", resume=True)

try:
    model.evaluate(data / "absent")
except anysize.InputError as error:
    told["error"] = str(error)
told["alone"] = len(model.predict_files(data / f"adversarial-inputs/{rank}.png", out / f"alone{rank}"))
(out / f"{rank}.json").write_text(json.dumps(told))
