"""Writes interrupted runs on labels that later releases read differently. They must resume as they were read.

It was run once, with the release of format 1, from the repository's root:

    PYTHONPATH=tests:tests/stored python tests/stored/make_odd_labels.py tests/stored/format1-release
"""

import os
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

from make import SMALL, interrupt_at, train

import anysize
from labelling import square, write_labelme, write_picture, write_squares

SIZE = (24, 32)


def main(out):
    for name in "abcdefghi":
        image = write_picture(Path(f"labelme/{name}.png"), [square(2, 2, 8), square(20, 12, 8)], SIZE)
        if name < "e":
            shapes = [("cat-0", square(2, 2, 8)), ("cat-1", square(20, 12, 8)), ("ignore", square(12, 0, 6))]
            write_labelme(image, [*shapes, ("crack", [[0, 20], [16, 20]], "line")])
    write_squares(Path("yolo"), "yolo", {name: [square(9, 9)] if name < "d" else None for name in "abcdefg"})
    for name in ("labelme", "yolo"):
        with interrupt_at(20), suppress(KeyboardInterrupt):
            train(name, f"{name}-run", 24, SMALL | {"task": "semantic", "train.lr": 0.02, "train.schedule": "constant"})
        shutil.copytree(f"{name}-run", out / name / "run", ignore=shutil.ignore_patterns(".*", "events.*"))
        shutil.copytree(name, out / name / "data")
        anysize.train(f"{name}-run", resume=True)
        shutil.copy(f"{name}-run/last/weights.safetensors", out / name / "expected.safetensors")


if __name__ == "__main__":
    os.environ["ANYSIZE_CACHE"] = "off"
    destination = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main(destination)
