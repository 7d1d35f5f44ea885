"""Tracking HeLa cells through divisions, after training on another sequence with no option but the budget.

    python benchmarks/cell_tracking.py HELA [--train 01|02] [--minutes 10 | --steps N] [--out DIR]

HELA is DIC-C2DH-HeLa of the Cell Tracking Challenge. The model is trained on one sequence and run on the other, whose
exported tracks are scored by traccuracy.
"""

import argparse
import shutil
from pathlib import Path

from measuring import add_budget, command, get_budget


def score(truth: Path, found: Path) -> dict[str, float]:
    from traccuracy.loaders import load_ctc_data
    from traccuracy.matchers import CTCMatcher
    from traccuracy.metrics import CTCMetrics

    matched = CTCMatcher().compute_mapping(load_ctc_data(str(truth)), load_ctc_data(str(found)))
    return CTCMetrics().compute(matched).results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--train", choices=("01", "02"), default="01", help="the sequence to train on")
    add_budget(parser, minutes=10)
    parser.add_argument("--out", type=Path, default=Path("runs/cell-tracking"))
    options = parser.parse_args()
    fit, run, found = (options.out / name for name in ("fit", "run", "found"))
    other = "02" if options.train == "01" else "01"
    for name in (options.train, f"{options.train}_GT", f"{options.train}_ST"):
        shutil.copytree(options.data / name, fit / name, copy_function=shutil.copyfile)
    trained = command("train", fit, *get_budget(options), "--out", run)
    predicted = command("predict", run, options.data / other, "--track", "--format", "ctc", "--out", found)
    scores = score(options.data / f"{other}_GT" / "TRA", found / "ctc" / "RES")
    figures = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
    print(f"anysize ({trained.seconds:.0f} s, predicting {predicted.seconds:.0f} s): {figures}")


if __name__ == "__main__":
    main()
