"""Report the share of users' own mmsegmentation configs that convert, and what their notes say is left out.

Check out each repository of mmseg_user_configs.csv at its commit, as FOLDER/OWNER/NAME. None of their code is run.
Some of them inherit from mmsegmentation's own configs without holding a copy, and need those on the path:

pip install --no-deps --target new mmsegmentation==1.2.2 && pip install --no-deps --target old mmsegmentation==0.30.0
PYTHONPATH=new:old python benchmarks/mmseg_user_configs.py FOLDER

The configs were drawn by this rule, from GitHub repositories that are named after mmsegmentation or hold a copy of it,
in the order of the SHA-256 of their names. A config counts if it trains on other data than mmsegmentation's
benchmarks, and if mmsegmentation, with mmdetection and mmpretrain, builds its model and losses without the
repository's own code. A repository gives at most two, with different models, in the order of the SHA-256 of their
paths. A config converts if `check`, without --model, makes a plan from it for some made-up images, and that plan's
network builds. One that is refused is tried again with the --model that the refusal names.
"""

import argparse
import csv
import re
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import anysize
from anysize.models.network import build_network


def write_data(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for part in ("images", "masks"):
        (folder / part).mkdir()
    for index in range(6):
        mask = rng.integers(3, size=(6, 8), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
        Image.fromarray(mask).save(folder / "masks" / f"{index}.png")
        image = 80 * mask[:, :, None] + rng.integers(90, size=(*mask.shape, 3), dtype=np.uint8)
        Image.fromarray(image).save(folder / "images" / f"{index}.png")


def convert(config: Path, data: Path, model: str | None = None) -> tuple[str, ...]:
    """Make the plan and build its network, and return the plan's notes."""
    plan = anysize.check(config, data=data, model=model, pretrained=False).plan
    with torch.device("meta"):
        build_network(plan.model, plan.input.channels, len(plan.labels.classes))
    return plan.notes


def report(config: Path, data: Path, *, all_notes: bool) -> list[str]:
    """Print what happens to one config, and return the names of the counts that it adds to."""
    try:
        notes = convert(config, data)
    except anysize.InputError as error:
        print(f"    REFUSED: {error.cause}")
        if nearest := re.search(r"--model (\S+)", error.remedy):
            convert(config, data, nearest[1])
            print(f"    It converts with --model {nearest[1]}.")
        return ["convert only with --model"] if nearest else []
    left_out = [note for note in notes if " not use " in note]
    for note in notes if all_notes else left_out:
        print(f"    {note}")
    return ["convert"] if left_out else ["convert", "have no step or option left out"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--draw", help="only the configs of this draw")
    parser.add_argument("--notes", action="store_true", help="print every note of each config")
    options = parser.parse_args()
    with Path(__file__).with_suffix(".csv").open() as file:
        rows = [row for row in csv.DictReader(file) if options.draw in (None, row["draw"])]
    counts = Counter()
    with tempfile.TemporaryDirectory() as data:
        write_data(Path(data))
        for row in rows:
            config = options.folder / row["repository"] / row["path"]
            if not config.is_file():
                parser.error(f"{config} is missing. Check out {row['repository']} at {row['commit']}.")
            print(row["repository"], config.name)
            counts.update((row["draw"], name) for name in report(config, Path(data), all_notes=options.notes))
    totals = Counter(row["draw"] for row in rows)
    for (draw, name), count in sorted(counts.items()):
        print(f"Draw {draw}: {count} of {totals[draw]} ({count / totals[draw]:.0%}) {name}.")


if __name__ == "__main__":
    main()
