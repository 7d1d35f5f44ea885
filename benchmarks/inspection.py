"""Finding defective magnetic tiles, scored on parts that neither training nor validation has seen.

    python benchmarks/inspection.py TILES [--minutes 10 | --steps N] [--seed 0] [--third 0|1|2] [--tune] [--set K=V]...

TILES has `images` and `masks`, each with `train` and `val`; good tiles have no mask. A part was photographed at up to
six exposures, and those splits share parts. Every third defective part and every third good one is therefore taken out
for the test, and the rest stay in their splits. With --tune the test parts are left out altogether, and every third of
the other parts is scored, which is how defaults are chosen. The only option that training gets is the budget.
"""

import argparse
import json
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.sparse.csgraph import connected_components

from measuring import add_budget, command, get_budget

MAX_NUMBER_GAP = 300
"""The photographs of one part have numbers within about 150 of each other."""


def group_by_part(files: list[Path]) -> list[list[Path]]:
    """Group files named KIND_expE_num_N. Some photographs are filed twice, and have the same exposure and size."""
    files = sorted(files, key=lambda file: int(file.stem.split("_")[-1]))
    numbers = [int(file.stem.split("_")[-1]) for file in files]
    looks = [(file.stem.split("_")[:2], Image.open(file).size) for file in files]
    is_linked = np.zeros((len(files), len(files)), bool)
    for first, second in combinations(range(len(files)), 2):
        is_linked[first, second] = numbers[second] - numbers[first] <= MAX_NUMBER_GAP or looks[first] == looks[second]
    count, parts = connected_components(is_linked, directed=False)
    return [[file for file, part in zip(files, parts, strict=True) if part == index] for index in range(count)]


def find_mask(image: Path) -> Path | None:
    mask = image.parents[2] / "masks" / image.parent.name / f"{image.stem}.png"
    return mask if mask.exists() else None


def take_every_third(parts: list[list[Path]], first: int) -> tuple[list[list[Path]], list[list[Path]]]:
    """Return the parts that remain and those that are taken, of the defective and of the good ones alike."""
    defective = [part for part in parts if any(map(find_mask, part))]
    taken = defective[first::3] + [part for part in parts if part not in defective][first::3]
    return [part for part in parts if part not in taken], taken


def copy_parts(parts: list[list[Path]], folder: Path, split: str | None = None) -> None:
    for image in (image for part in parts for image in part):
        for kind, file in (("images", image), ("masks", find_mask(image))):
            target = folder / kind / (split or image.parent.name)
            target.mkdir(parents=True, exist_ok=True)
            if file is not None:
                shutil.copyfile(file, target / file.name)


def read_foreground(mask: Path | None) -> np.ndarray:
    return np.zeros((1, 1), bool) if mask is None else np.asarray(Image.open(mask).convert("L")) > 127


def count_from_masks(parts: list[list[Path]], predicted: Path) -> dict[str, float]:
    """Print the counts, and return `evaluate`'s image-level scores without using any of its code."""
    rows = []
    for number, part in enumerate(parts):
        for image in part:
            truth, found = read_foreground(find_mask(image)), read_foreground(predicted / f"{image.stem}.png")
            rows.append((number, truth.any(), found.any(), (truth & found).any()))
    numbers, *columns = np.array(rows).T
    defective, flagged, located = (column.astype(bool) for column in columns)
    print(f"Defective images flagged: {flagged[defective].sum()} of {defective.sum()}, {located.sum()} on the defect")
    print(f"Good images flagged: {flagged[~defective].sum()} of {(~defective).sum()}")
    for name, chosen in (("Defective", defective), ("Good", ~defective)):
        any_flagged, total = len(set(numbers[chosen & flagged])), len(set(numbers[chosen]))
        print(f"{name} parts with any of their photographs flagged: {any_flagged} of {total}")
    return {
        "recall": 100 * flagged[defective].mean(),
        "false_alarm_rate": 100 * flagged[~defective].mean(),
        "precision": 100 * defective[flagged].mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    add_budget(parser, minutes=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--third", type=int, choices=range(3), default=1, help="which third of the parts is scored")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--out", type=Path, default=Path("runs/inspection"))
    options = parser.parse_args()
    fitted, scored = take_every_third(group_by_part(list(options.data.glob("images/*/*.jpg"))), options.third)
    if options.tune:
        fitted, scored = take_every_third(fitted, 1)
    fit, test, run, predicted = (options.out / name for name in ("fit", "test", "run", "predicted"))
    copy_parts(fitted, fit)
    copy_parts(scored, test, "test")
    flags = [word for setting in options.set for word in ("--set", setting)]
    trained = command("train", fit, *get_budget(options), "--seed", options.seed, *flags, "--out", run)
    print(f"Training took {trained.seconds:.0f} s.")
    command("predict", run, test / "images" / "test", "--out", predicted)
    counted = count_from_masks(scored, predicted)
    evaluated = json.loads(command("evaluate", run, test, "--split", "test", "--json").output)["image_level"]
    for name, value in counted.items():
        print(f"{name}: {value:.2f} from the masks, {evaluated[name]:.2f} from evaluate")
    if any(abs(value - evaluated[name]) > 0.01 for name, value in counted.items()):
        raise SystemExit("The count from the masks differs from evaluate's.")


if __name__ == "__main__":
    main()
