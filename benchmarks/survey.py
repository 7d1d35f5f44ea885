"""Time `anysize check` on drawn pairs of 512x512: JPEG images and PNG masks of eight classes.

python benchmarks/survey.py FOLDER [PAIRS]

To time another revision, put its `src` on PYTHONPATH.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from measuring import command


def draw(folder: Path, pairs: int) -> None:
    random = np.random.default_rng(0)
    colours = random.integers(30, 200, (8, 3), np.uint8)
    grain = random.integers(0, 24, (1024, 512, 3), np.uint8)
    for side in ("images", "masks"):
        (folder / side).mkdir(parents=True)
    for number in range(pairs):
        mask = np.zeros((512, 512), np.uint8)
        for x, y, radius, index in random.integers((0, 0, 8, 1), (512, 512, 90, 8), (20, 4)).tolist():
            cv2.circle(mask, (x, y), radius, (index,), -1)
        cv2.imwrite(str(folder / "masks" / f"{number}.png"), mask)
        image = colours.take(mask, axis=0) + grain[number % 512 :][:512]
        cv2.imwrite(str(folder / "images" / f"{number}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, 90])
    # Files are cached only once they have lain still for two seconds.
    time.sleep(2)


def main() -> None:
    pairs = int(sys.argv[2]) if len(sys.argv) > 2 else 10_000
    folder = Path(sys.argv[1]) / f"{pairs}-pairs"
    if not folder.exists():
        draw(folder, pairs)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ANYSIZE_CACHE"] = cache
        for state in ("first", "cached"):
            measured = command("check", folder, "--json")
            times = f"{measured.seconds:.1f} s, {measured.cpu_seconds:.1f} s of CPU"
            print(f"{pairs} pairs, {state}: {times}, {measured.peak_gb:.2f} GB")


if __name__ == "__main__":
    main()
