"""A few minutes that show whether a change altered plans, scores, speed or memory. Linux or macOS.

    python benchmarks/short_runs.py DATA --save before.json      # on the commit before
    python benchmarks/short_runs.py DATA --against before.json   # on the change

DATA holds the folders that docs/explanation/benchmarks.md lists. Only the command line is used, so PYTHONPATH can point
at any commit. The budgets are in steps, so on one machine the scores of an unchanged method are equal to the last
digit.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from measuring import Measured, command, evaluation

CHECKED = ("camvid", "nanoshapes", "nuclei", "potholes", "coco", "labelme", "buildings-geojson")
TRAINED = {
    "membrane": ("miou", "--steps 60"),
    "nuts": ("mask_ap", "--steps 60"),
    "openfield": ("mean_error", "--steps 60"),
}


def cost(measured: Measured) -> dict[str, float]:
    return {"seconds": round(measured.seconds, 1), "peak GB": round(measured.peak_gb, 2)}


def measure(data: Path, scratch: Path) -> dict[str, dict[str, Any]]:
    results = {}
    for name in CHECKED:
        checked = command("check", data / name, "--no-pretrained", "--json")
        found = json.loads(checked.output)
        plan = {key: value for key, value in found["plan"].items() if key not in ("reasons", "notes", "automatic")}
        results[f"check {name}"] = cost(checked) | {"splits": found["splits"], "objects": found["objects"], **plan}
    for name, (score, options) in TRAINED.items():
        run = scratch / name
        trained = command("train", data / name, "--out", run, "--set", "train.validate_every=1000", *options.split())
        results[f"train {name}"] = cost(trained) | {score: evaluation(run, data / name)[score]}
    predicted = command("predict", scratch / "openfield", data / "openfield", "--out", scratch / "predicted")
    results["predict openfield"] = cost(predicted)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--save", type=Path)
    parser.add_argument("--against", type=Path)
    options = parser.parse_args()
    os.environ["ANYSIZE_CACHE"] = "off"
    with tempfile.TemporaryDirectory() as scratch:
        results = measure(options.data, Path(scratch))
    if options.save:
        options.save.write_text(json.dumps(results, indent=1))
    before = json.loads(options.against.read_text()) if options.against else results
    for case, result in results.items():
        # Plans are long, so only what has changed in them is shown.
        shown = [key for key, value in result.items() if isinstance(value, float) or value != before[case].get(key)]
        changes = (f"{key} {before[case].get(key)} -> {result[key]}" for key in shown)
        print(f"{case}: {', '.join(changes if options.against else (f'{key} {result[key]}' for key in shown))}")


if __name__ == "__main__":
    main()
