"""Counting nuclei in z-stacks of mouse embryos, after training with no option but the budget.

    python benchmarks/embryos.py EMBRYOS [--minutes 5 | --steps N] [--development] [--out DIR]

EMBRYOS has `images` and `masks` (3D id masks) from BBBC050. The stacks of embryos 5 and 6 are the test set.
`--development` trains on embryos 1 to 3 and scores embryo 4, so that choices can be tried without the test set.
"""

import argparse
from pathlib import Path

import tifffile

from crowded import copy_pairs, describe_scores
from measuring import add_budget, command, get_budget


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    add_budget(parser, minutes=5)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/embryos"))
    options = parser.parse_args()
    fit, test = (
        copy_pairs(
            options.data, [path.name for path in options.data.glob(f"images/Emb0[{embryos}]_*")], options.out / part
        )
        for part, embryos in zip(("fit", "test"), ("123", "4") if options.development else ("1234", "56"), strict=True)
    )
    run, found = options.out / "run", options.out / "found"
    trained = command("train", fit, *get_budget(options), "--out", run)
    # The files do not declare that their pages are slices. In training, the label stacks show it.
    predicted = command("predict", run, test / "images", "--axes", "ZYX", "--out", found)
    pairs = ((tifffile.imread(path), tifffile.imread(found / path.name)) for path in sorted(test.glob("masks/*")))
    print(f"anysize ({trained.seconds:.0f} s, predicting {predicted.seconds:.0f} s), in 3D: {describe_scores(pairs)}")


if __name__ == "__main__":
    main()
