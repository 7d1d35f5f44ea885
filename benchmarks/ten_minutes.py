"""What `anysize train` reaches with no option but the budget, beside a tutorial's recipe for a peer.

    python benchmarks/ten_minutes.py DATA [NAME...] [--minutes 10] [--only anysize|peer] [--baseline SRC] [--out DIR]

DATA holds the folders that docs/explanation/benchmarks.md lists. anysize's minutes are the whole command's; a peer's
are for its training steps alone. The last weights are scored, so the scored images choose nothing. Runs are kept under
--out. With --baseline, the peer is the anysize in another source folder.

The sets named by `design` are for choosing defaults. Those named by `report` must never guide a choice.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any
from unittest.mock import patch

from measuring import command, evaluation
from splits import split_deeplabcut, split_nuts


@dataclass(frozen=True)
class Row:
    folder: str
    measure: str
    score: Callable[[dict[str, Any]], float]
    """From what `evaluate --json` prints."""
    settings: tuple[str, ...] = ()
    split: str = "val"


def _foreground_dice(scores: dict[str, Any]) -> float:
    return list(scores["per_class"].values())[-1]["dice"]


DESIGN = {
    "camvid": Row("camvid", "mIoU", itemgetter("miou"), ("data.ignore=11",)),
    "fundus": Row("fundus", "Dice", _foreground_dice),
    "membrane": Row("membrane", "mIoU", itemgetter("miou"), ("data.group=image",)),
    "buildings": Row("buildings-geojson", "mIoU", itemgetter("miou"), ("task=semantic",)),
    "nuts": Row("nuts", "mask AP", itemgetter("mask_ap")),
    "animals": Row("animals", "mask AP", itemgetter("mask_ap"), split="test"),
    "openfield": Row("openfield", "mean error", itemgetter("mean_error"), split="all"),
}
REPORT = {
    "coffee": Row("coffee", "mIoU", itemgetter("miou"), split="test"),
    "steel": Row("steel", "mIoU", itemgetter("miou"), split="test"),
    "butterflies": Row("butterflies", "mask AP", itemgetter("mask_ap")),
    "mushrooms": Row("mushrooms", "mask AP", itemgetter("mask_ap"), split="test"),
    "nanoshapes": Row("nanoshapes", "mask AP", itemgetter("mask_ap"), split="test"),
    "mirror-mouse": Row("mirror-mouse", "mean error", itemgetter("mean_error"), split="all"),
}
ROWS = DESIGN | REPORT
GROUPS = {"design": DESIGN, "report": REPORT}


def folders(name: str, data: Path, out: Path) -> tuple[Path, Path]:
    """The data to train on, and the data to score."""
    source, scratch = data / ROWS[name].folder, out / f"{name}-data"
    if ROWS[name].split == "all":
        split_deeplabcut(source, scratch)
        return scratch / "fit", scratch / "test"
    source = split_nuts(source, scratch) if name == "nuts" else source
    return source, source


def ours(row: Row, fit: Path, test: Path, minutes: float, run: Path) -> str:
    settings = [word for setting in row.settings for word in ("--set", setting)]
    trained = command("train", fit, "--minutes", minutes, "--out", run, *settings)
    score = row.score(evaluation(run / "last", test, "--split", row.split))
    return f"{score:.2f} ({trained.seconds:.0f} s, {trained.peak_gb:.1f} GB)"


def peers(row: Row, fit: Path, test: Path, minutes: float) -> str:
    script = Path(__file__).with_name("peer_recipes.py")
    arguments = [sys.executable, script, row.measure, fit, test, row.split, minutes, *row.settings]
    return (
        "peer "
        + subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join([*ROWS, *GROUPS])}; by default all")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--only", choices=("anysize", "peer"))
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/ten-minutes"))
    options = parser.parse_intermixed_args()
    for name in (name for given in options.names or ROWS for name in GROUPS.get(given, [given])):
        row, (fit, test) = ROWS[name], folders(name, options.data, options.out)
        results, run = [], f"{name}-{options.minutes:g}"
        if options.only != "peer":
            results.append(f"anysize {ours(row, fit, test, options.minutes, options.out / run)}")
        if options.only != "anysize" and options.baseline:
            with patch.dict(os.environ, PYTHONPATH=str(options.baseline.resolve())):
                results.append(f"baseline {ours(row, fit, test, options.minutes, options.out / f'{run}-baseline')}")
        elif options.only != "anysize":
            results.append(peers(row, fit, test, options.minutes))
        print(f"{name}, {row.measure}, {options.minutes:g} minutes: {'; '.join(results)}", flush=True)


if __name__ == "__main__":
    main()
