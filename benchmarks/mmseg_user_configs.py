"""Report the share of users' own mmsegmentation configs that convert, and what their notes say is left out.

Check out each repository of mmseg_user_configs.csv at its commit, as FOLDER/OWNER/NAME. None of their code is run.
Some of them inherit from mmsegmentation's own configs without holding a copy, so its files must be on the path:

pip download --no-deps mmsegmentation==1.2.2 && python -m zipfile -e mmsegmentation-1.2.2-*.whl wheel
PYTHONPATH=wheel python benchmarks/mmseg_user_configs.py FOLDER

The configs were drawn by this rule, from GitHub repositories that are named after mmsegmentation or hold a copy of it,
in the order of the SHA-256 of their names. A config counts if it trains on other data than mmsegmentation's
benchmarks, and if mmsegmentation, with mmdetection and mmpretrain, builds its model and losses without the
repository's own code. A repository gives at most two, with different models, in the order of the SHA-256 of their
paths. A config converts if it gives a valid plan, without --model, and its network builds.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

from mmseg_configs import compute_shapes

from anysize.errors import InputError
from anysize.interop.mmseg.config import read_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--notes", action="store_true", help="print every note of each config")
    options = parser.parse_args()
    drawn, converted, complete = Counter(), Counter(), Counter()
    with Path(__file__).with_suffix(".csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        path = options.folder / row["repository"] / row["path"]
        if not path.is_file():
            parser.error(f"{path} is missing. Check out {row['repository']} at {row['commit']}.")
        drawn[row["draw"]] += 1
        try:
            config = read_config(path)
            compute_shapes(config)
        except InputError as error:
            print(f"REFUSED  {row['repository']} {path.name}: {error.cause}")
            continue
        left_out = [note for note in config.notes if " not use " in note]
        converted[row["draw"]] += 1
        complete[row["draw"]] += not left_out
        print(f"converts {row['repository']} {path.name}", *(config.notes if options.notes else left_out), sep="\n    ")
    for draw, total in drawn.items():
        share = f"{converted[draw]} of {total} convert ({converted[draw] / total:.0%})"
        print(f"Draw {draw}: {share}, and training uses all of {complete[draw]}.")


if __name__ == "__main__":
    main()
