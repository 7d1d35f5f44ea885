"""Counting nuclei after training on ten labelled nuclei in each of three images.

    python benchmarks/few_labels.py NUCLEI [--minutes 5 | --steps N] [--seed 0] [--strokes] [--tune] [--set K=V]...

NUCLEI and its test images are those of crowded.py. Every tenth image, from the second, is kept for choosing defaults,
and --tune scores on those. The three images and their nuclei are drawn at random from the rest. With --strokes, each
of the nuclei has a stroke in place of its outline. The only option besides the budget answers the question of `check`.
"""

import argparse
import csv
import shutil
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from crowded import describe_scores, list_names
from measuring import add_budget, command, get_budget

IMAGES, OBJECTS = 3, 10


def draw_stroke(mask: np.ndarray) -> np.ndarray:
    """Return a line along the middle two thirds of an object's long axis."""
    points = np.argwhere(mask)[:, ::-1]
    centre, axis = points.mean(axis=0), np.linalg.eigh(np.cov(points.T, bias=True))[1][:, 1]
    extent = (points - centre) @ axis
    start, end = (
        (centre + 2 / 3 * reach * axis).round().astype(int).tolist() for reach in (extent.min(), extent.max())
    )
    return cv2.line(np.zeros(mask.shape, np.uint8), start, end, 1).astype(bool)


def write_few_labels(source: Path, names: list[str], folder: Path, seed: int, *, strokes: bool) -> None:
    rng, written = np.random.default_rng(seed), 0
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    for name in rng.permutation(names):
        ids = np.asarray(Image.open(source / "masks" / name))
        if written == IMAGES:
            return
        if len(numbers := np.unique(ids[ids > 0])) > OBJECTS:
            few = np.zeros(ids.shape, np.uint8)
            for number, chosen in enumerate(rng.choice(numbers, OBJECTS, replace=False), 1):
                few[draw_stroke(ids == chosen) if strokes else ids == chosen] = number
            shutil.copyfile(source / "images" / name, folder / "images" / name)
            Image.fromarray(few).save(folder / "masks" / name)
            print(f"{name}: {OBJECTS} of {len(numbers)} nuclei")
            written += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    add_budget(parser, minutes=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strokes", action="store_true")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--out", type=Path, default=Path("runs/few_labels"))
    options = parser.parse_args()
    others, test = list_names(options.data)
    tuning = sorted(others + test)[1::10]
    pool = [name for name in others if name not in tuning]
    write_few_labels(options.data, pool, options.out / "fit", options.seed, strokes=options.strokes)
    settings = [f"data.coverage={'scribbles' if options.strokes else 'partial'}", *options.set]
    flags = [word for setting in settings for word in ("--set", setting)]
    trained = command("train", options.out / "fit", *get_budget(options), *flags, "--out", options.out / "run")
    scored = tuning if options.tune else test
    predicted = options.out / "predicted"
    command(
        "predict",
        options.out / "run",
        *(options.data / "images" / name for name in scored),
        "--ids",
        "--out",
        predicted,
    )
    with (predicted / "summary.csv").open(newline="") as file:
        ranked = [row["image"] for row in sorted(csv.DictReader(file), key=lambda row: int(row["rank"]))]
    pairs = [
        (np.asarray(Image.open(options.data / "masks" / name)), np.asarray(Image.open(predicted / name)))
        for name in ranked
    ]
    print(f"anysize ({trained.seconds:.0f} s): {describe_scores(pairs)}")
    print(f"The ten images that are ranked first: {describe_scores(pairs[:10])}")


if __name__ == "__main__":
    main()
