"""What a second process gains in training and prediction.

torchrun --nproc-per-node 2 benchmarks/scaling.py SCRATCH_FOLDER

Each process has one thread. The images are noise and the weights random, which costs the same as real ones.
Times are rank 0's: on the clock, and of the CPU.
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import anysize
from anysize.progress import console
from anysize.training.update import SupervisedUpdate

ALONE: dict[str, Any] = {"devices": 1, "nodes": 1}
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def draw(folder: Path, crop: int, side: int) -> None:
    rng = np.random.default_rng(0)
    inputs = ("pair", 2, side // 4), ("files", 16, side // 4), ("large", 1, side)  # the pair shows the fixed cost
    for name, count, size in (("data/images", 5, crop), *inputs):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            Image.fromarray(rng.integers(0, 256, (size, size, 3), np.uint8)).save(folder / name / f"{number}.tif")
    (folder / "data/masks").mkdir()
    for number in range(5):
        Image.fromarray(np.tri(crop, dtype=np.uint8)).save(folder / f"data/masks/{number}.png")


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def text(seconds: np.ndarray) -> str:
    return "{:.3f} s (CPU {:.3f})".format(*seconds)


def timed(function: Callable[..., Any], seconds: list[np.ndarray]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        started = clocks()
        result = function(*arguments, **options)
        seconds.append(clocks() - started)
        return result

    return call


def main(folder: Path, name: str, crop: int, side: int, steps: int) -> None:
    console.quiet = True
    stepping: list[np.ndarray] = []
    SupervisedUpdate.__call__ = timed(SupervisedUpdate.__call__, stepping)  # type: ignore[method-assign]

    def train(title: str, out: str, **counts: Any) -> anysize.Model:
        settings = {"augment.crop": crop, "train.batch": 4, "data.scale": 1}
        model = anysize.train(
            folder / "data", out=folder / out, model=name, pretrained=False, steps=steps, set=settings, **counts
        )
        if RANK == 0:
            print(f"{title}: {text(np.median(stepping[1 - steps :], axis=0))} a step", flush=True)
        return model

    if RANK == 0:
        draw(folder, crop, side)
        train("One process", "one", **ALONE)
    model = train(f"{SIZE} processes", "together")
    model.predict(np.zeros((side // 4, side // 4, 3), np.uint8))  # one-off costs
    for inputs in ("pair", "files", "large"):
        seconds: list[np.ndarray] = []
        if RANK == 0:
            timed(model.predict_files, seconds)(folder / inputs, folder / f"{inputs}-one", **ALONE)
        timed(model.predict_files, seconds)(folder / inputs, folder / f"{inputs}-all")
        if RANK == 0:
            print(f"Predicting {inputs}: {text(seconds[0])} in one process, {text(seconds[1])} in {SIZE}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It must not exist.")
    parser.add_argument("--model", dest="name", default="unet-resnet18")
    parser.add_argument("--crop", type=int, default=128)
    parser.add_argument("--side", type=int, default=1280, help="Of the large image. 16 files have as many pixels.")
    parser.add_argument("--steps", type=int, default=5)
    main(**vars(parser.parse_args()))
