"""Adversarial training of Mask R-CNN beside plain training on nuts, at equal steps over several seeds.

    python benchmarks/adversarial.py DATA [--steps N] [--seeds N] [--set KEY=VALUE]... [--out DIR]

Boundary IoU (Cheng et al., 2021) is the mean over the labelled objects, each with the counted object that overlaps
it most, of the IoU of the bands inside their outlines. A band is 0.5% of the image's diagonal wide.
"""

import argparse
import math
import time
from pathlib import Path

import cv2
import numpy as np

import anysize
from anysize.data.open import open_dataset
from anysize.structures.masks import CroppedMask
from splits import split_nuts


def band(patch: CroppedMask, width: int) -> CroppedMask:
    kernel = np.ones((3, 3), np.uint8)
    core = cv2.erode(patch.mask.astype(np.uint8), kernel, iterations=width, borderValue=0)
    return CroppedMask(patch.window, patch.mask & (core == 0))


def iou(first: CroppedMask, second: CroppedMask) -> float:
    shared = first.shared_area(second)
    return shared / (first.area + second.area - shared)


def boundary_iou(model: anysize.Model) -> float:
    dataset, scores = open_dataset(model.plan.data), []
    for record in dataset.splits["val"]:
        found, width = list(model.predict(record.image).objects.patches()), round(0.005 * math.hypot(*record.size))
        for true in dataset.annotations(record).patches():
            best = max(found, key=lambda patch: iou(true, patch), default=None)
            scores.append(0 if best is None else iou(band(true, width), band(best, width)))
    return 100 * float(np.mean(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to train")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    data = split_nuts(options.data / "nuts", options.out / "nuts-data")
    # With one validation, at the end, the scored images cannot choose the weights.
    settings = [*options.set, f"train.validate_every={options.steps}"]
    for seed in range(options.seeds):
        for kind in ("plain", "adversarial"):
            run, started = options.out / f"nuts-{kind}-{seed}", time.process_time()
            flags = {"steps": options.steps, "seed": seed, "adversarial": kind != "plain"}
            model = anysize.train(data, out=run, model="maskrcnn-resnet18", set=settings, **flags)
            seconds = time.process_time() - started
            scores = f"mask AP {model.evaluate(data).mask_ap:.1f}, boundary IoU {boundary_iou(model):.1f}"
            print(f"{kind}, seed {seed}: {scores}, {seconds:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
