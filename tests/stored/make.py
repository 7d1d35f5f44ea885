"""Writes the models that every later release must open, with what they predict.

Run it once for each new format version, with the release that introduces it, from the repository's root:

    PYTHONPATH=tests python tests/stored/make.py tests/stored/formatN
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

import anysize
from anysize.training.update import SupervisedUpdate
from dots import write_dots
from drawn import discs, write_discs
from maskrcnn_kit import TINY, write_boxes

SMALL = {"model.backbone.widths": [8, 8], "model.head.width": 4, "augment.crop": 32, "train.batch": 4}
SEMANTIC = SMALL | {"train.lr": 0.02, "data.names": ["ground", "dim", "bright"], "inference.tile": 48}
KEYPOINTS = SMALL | {"train.lr": 0.02, "data.scale": 0.5, "inference.tile": 48}
INSTANCE = TINY | {"model.backbone.widths": [4, 8, 8], "model.head.width": 8, "model.head.box_width": 16}
INSTANCE |= {"model.head.box_size": 4, "model.head.mask_width": 8, "model.head.mask_size": 12, "train.lr": 0.01}
INSTANCE |= {"data.scale": 1, "train.batch": 2, "augment.crop": 48, "inference.tile": 64}


def train(task, out, steps, settings, **options):
    name = "maskrcnn-plain" if task == "instance" else "unet-plain"
    settings = settings | {"train.validate_every": steps}
    return anysize.train(task, out=out, model=name, pretrained=False, steps=steps, set=settings, **options)


def keep(run, folder, image, files=("plan.yaml", "weights.safetensors")):
    folder.mkdir(parents=True)
    for name in files:
        shutil.copy(Path(run, name), folder)
    image.save(folder / "input.png")
    return folder / "input.png"


def interrupt_at(last):
    step, calls = SupervisedUpdate.__call__, []

    def counted(*arguments):
        calls.append(1)
        if len(calls) == last:
            signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    return patch.object(SupervisedUpdate, "__call__", counted)


def main(out):
    write_discs(Path("semantic"), size=(36, 40), counts=(4, 1), ending=".png")
    image = Image.fromarray(discs((53, 71), seed=7)[0])
    model = train("semantic", "run1", 120, SEMANTIC)
    result = model.predict(keep("run1", out / "semantic", image), scores=True)
    np.savez_compressed(out / "semantic/expected", labels=result.labels, scores=result.scores[:, ::4, ::4])

    write_dots(Path("keypoints"), [(70 + 3 * step, 101 - step) for step in range(12)])
    write_dots(Path("dots"), [(131, 97)], seed=1)
    model = train("keypoints", "run2", 200, KEYPOINTS)
    model.predict_files(keep("run2", out / "keypoints", Image.open("dots/1.png")), "points")
    shutil.copy("points/keypoints.csv", out / "keypoints/expected.csv")

    write_boxes(Path("instance"), images=12)
    write_boxes(Path("boxes"), size=(60, 90), count=3, images=1)
    model = train("instance", "run3", 300, INSTANCE)
    model.predict_files(keep("run3", out / "instance", Image.open("boxes/val/1.bmp")), "objects")
    objects = json.loads(Path("objects/predictions.json").read_text())["annotations"]
    (out / "instance/expected.json").write_text(json.dumps(objects))

    # Few steps remain after the break: rounding, which differs between machines, then has no time to grow.
    with interrupt_at(20), suppress(KeyboardInterrupt):
        train("semantic", "run4", 24, SEMANTIC | {"train.schedule": "constant"})
    shutil.copytree("run4", out / "interrupted/run", ignore=shutil.ignore_patterns(".*", "events.*"))
    shutil.copytree("semantic", out / "interrupted/data")
    anysize.train("run4", resume=True)
    shutil.copy("run4/last/weights.safetensors", out / "interrupted/expected.safetensors")

    for task in ("semantic", "keypoints", "instance"):
        anysize.export(out / task, out / task / "model.onnx")

    # This data has no validation split, so the run's result also depends on which images were held out.
    write_discs(Path("unsplit"), size=(36, 40), counts=(7, 0), ending=".png")
    with interrupt_at(20), suppress(KeyboardInterrupt):
        train("unsplit", "run5", 24, SEMANTIC | {"train.schedule": "constant"})
    shutil.copytree("run5", out / "unsplit/run", ignore=shutil.ignore_patterns(".*", "events.*"))
    shutil.copytree("unsplit", out / "unsplit/data")
    scored = anysize.train("run5", resume=True).evaluate("unsplit")["per_image"]
    shutil.copy("run5/last/weights.safetensors", out / "unsplit/expected.safetensors")
    (out / "unsplit/held_out.json").write_text(json.dumps(sorted(scored)))


if __name__ == "__main__":
    os.environ["ANYSIZE_CACHE"] = "off"
    destination = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main(destination)
