"""How many images with spoilt labels are in the top tenth of `suspects`, for a model that was trained on them.

    python benchmarks/suspects.py DATA [nuclei] [camvid] [--minutes 3 | --steps N] [--seed 1] [--set K=V]...

DATA has the folders `nuclei` and `camvid`. The images at even positions in sorted order served to design the ranking
(`--design`). Those at odd positions are ranked for the result. In each half, 5% of the images get one fault:

- missing: a quarter of the nuclei are deleted. In `camvid`, one class is, and the classes around it fill the gap.
- shifted: all labels move in a random direction, by 4 to 8 pixels in `nuclei` and 8 to 16 in `camvid`.
- wrong class: one class gets the value of another. `nuclei` has one class, and so has none of these.

A class can be chosen if it covers at least 1% of the image. With `--single`, only one nucleus, or one connected region
of that size, is spoilt in each of those images. The model trains on both halves, except for its validation images.
"""

import argparse
import json
import math
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from measuring import add_budget, command, evaluation, get_budget

SPOILT_SHARE, MIN_CLASS_SHARE, VOID = 0.05, 0.01, 11


class Source(NamedTuple):
    folders: dict[str, str]
    """The folder of masks for each folder of images."""
    kinds: tuple[str, ...]
    shifts: tuple[int, int]
    options: tuple[str, ...]


SOURCES = {
    "nuclei": Source({"images": "masks"}, ("missing", "shifted"), (4, 8), ()),
    "camvid": Source(
        {"train": "trainannot", "val": "valannot"},
        ("missing", "shifted", "wrong_class"),
        (8, 16),
        ("--set", f"data.ignore={VOID}"),
    ),
}


def draw_offset(source: Source, rng: np.random.Generator) -> tuple[int, int]:
    length, angle = rng.uniform(*source.shifts), rng.uniform(0, 2 * math.pi)
    return round(length * math.sin(angle)), round(length * math.cos(angle))


def spoil_objects(ids: np.ndarray, kind: str, single: bool, rng: np.random.Generator) -> np.ndarray:
    numbers = np.unique(ids[ids > 0])
    count = 1 if single else math.ceil(len(numbers) / 4) if kind == "missing" else len(numbers)
    chosen = np.isin(ids, rng.choice(numbers, count, replace=False))
    rest = np.where(chosen, 0, ids)
    if kind == "missing":
        return rest
    moved = ndimage.shift(ids * chosen, draw_offset(SOURCES["nuclei"], rng), order=0)
    return np.where(moved > 0, moved, rest)


def spoil_classes(values: np.ndarray, kind: str, single: bool, rng: np.random.Generator) -> np.ndarray:
    parts = [values == value for value in range(VOID)]
    if single:
        regions = [ndimage.label(part) for part in parts]
        parts = [labels == number for labels, count in regions for number in range(1, count + 1)]
    parts = [part for part in parts if part.mean() >= MIN_CLASS_SHARE]
    chosen = parts[rng.integers(len(parts))]
    value = int(values[chosen][0])
    if kind == "wrong_class":
        return np.where(chosen, rng.choice(np.delete(np.arange(VOID), value)), values)
    gap = chosen | (values == VOID)
    nearest = tuple(ndimage.distance_transform_edt(gap, return_distances=False, return_indices=True))
    rest = np.where(chosen, values[nearest], values)
    if kind == "missing":
        return rest
    offset = draw_offset(SOURCES["camvid"], rng)
    if single:
        return np.where(ndimage.shift(chosen, offset, order=0), value, rest)
    return ndimage.shift(values, offset, order=0, mode="nearest")


def write_spoilt(data: Path, name: str, folder: Path, seed: int, single: bool) -> list[dict[str, str | None]]:
    """Copy a dataset with some labels spoilt. Return, for each half, the fault of each image by its name."""
    source = SOURCES[name]
    shutil.copytree(data / name, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    images = [path for images in source.folders for path in sorted((folder / images).iterdir())]
    halves = []
    for index, half in enumerate((images[::2], images[1::2])):
        # The faults of the half for design stay the same, whatever the seed.
        rng = np.random.default_rng(seed * index)
        chosen = rng.choice(len(half), round(SPOILT_SHARE * len(half)), replace=False)
        kinds = {half[position]: source.kinds[turn % len(source.kinds)] for turn, position in enumerate(chosen)}
        for image, kind in kinds.items():
            path = folder / source.folders[image.parent.name] / f"{image.stem}.png"
            mask = np.asarray(Image.open(path))
            spoilt = (spoil_objects if name == "nuclei" else spoil_classes)(mask, kind, single, rng)
            Image.fromarray(spoilt.astype(mask.dtype)).save(path)
        halves.append({image.relative_to(folder).as_posix(): kinds.get(image) for image in half})
    return halves


def copy_half(source: Source, data: Path, names: Iterable[str], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for image in map(Path, names):
        for path in (image, Path(source.folders[image.parent.name], f"{image.stem}.png")):
            (folder / path.parent).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(data / path, folder / path)


def describe(faults: dict[str, str | None], suspects: list[dict], per_image: dict[str, float | None]) -> str:
    tenth, totals = len(faults) // 10, Counter(kind for kind in faults.values() if kind)
    top = [suspect for suspect in suspects if suspect["image"] in faults][:tenth]
    found = Counter(kind for suspect in top if (kind := faults[suspect["image"]]))
    named = sum(suspect["kind"] == faults[suspect["image"]] for suspect in top)
    lowest = sorted(faults, key=lambda name: per_image[name] or 0)[:tenth]
    by_kind = ", ".join(f"{kind} {found[kind]} of {total}" for kind, total in totals.items())
    return (
        f"{found.total()} of {totals.total()} spoilt images are among the first {tenth} suspects of {len(faults)} "
        f"images ({by_kind}), {named} with the right kind. "
        f"The {tenth} lowest scores include {sum(faults[name] is not None for name in lowest)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(SOURCES))
    add_budget(parser, 3)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--single", action="store_true")
    parser.add_argument("--design", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--out", type=Path, default=Path("runs/suspects"), help="a model that is there is used again")
    options = parser.parse_args()
    settings = [word for setting in options.set for word in ("--set", setting)]
    for name in options.names:
        data, run = options.out / name / "data", options.out / name / "run"
        design, reported = write_spoilt(options.data, name, data, options.seed, options.single)
        if not run.exists():
            command("train", data, *SOURCES[name].options, *get_budget(options), *settings, "--out", run)
        faults, half = design if options.design else reported, options.out / name / "half"
        copy_half(SOURCES[name], data, faults, half)
        scores = evaluation(run, half, "--split", "all", "--report", options.out / name / "report.html")
        (options.out / name / "scores.json").write_text(json.dumps(scores))
        print(f"{name}: {describe(faults, scores['suspects'], scores['per_image'])}")


if __name__ == "__main__":
    main()
