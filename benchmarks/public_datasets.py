"""How `check` reads public datasets in their owners' layouts, against what each one truly holds.

    python benchmarks/public_datasets.py FOLDER [TEXT ...]

FOLDER contains a clone of each repository, named OWNER+NAME. TEXT limits the run to the paths that contain it.
DRAW=draw3 limits it to one list.
The lists in benchmarks/public_datasets/ state each truth, which was worked out from the files before `check` ran.

A set is `right` with no option, `right with options` if it stops or needs the listed ones, `stopped` if it ends with an
error, `warned` if its reading differs from the truth with a warning or an error among the findings, and else `MISREAD`.
A warning may be about something else, so read the findings of a set that is `warned`. From the sixth draw on,
`first_reading` records the verdict of the first run, after the findings were read; there, a difference that no warning
is about counts as `misread`.
"""

import contextlib
import io
import os
import sys
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

import anysize

LISTS = Path(__file__).with_suffix("")


def find_differences(truth: dict[str, Any], checked: anysize.Check) -> list[str]:
    schema, splits = checked.plan.labels, checked["splits"]
    has_background = checked["task"] == "semantic" and truth.get("background", True)
    found = {
        "images": sum(splits.values()),
        "splits": splits,
        "classes": len(schema.classes) - has_background,
        "ignore": checked["ignore"],
        "objects": checked["objects"],
        "keypoints": len(checked["keypoints"]),
    }
    if checked["task"] == "semantic":
        del found["objects"]
    differences = [f"{key} {value}, not {truth[key]}" for key, value in found.items() if truth.get(key, value) != value]
    for key, value in (("tasks", checked["task"]), ("channels", checked["channels"])):
        if value not in truth.get(key, [value]):
            differences.append(f"{key} {value}, not {truth[key]}")
    return differences


def judge(truth: dict[str, Any], folder: Path, options: dict[str, Any]) -> tuple[str, list[str]]:
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            checked = anysize.check(folder, pretrained=False, **options)
    except anysize.InputError as error:
        return "stopped", [str(error)]
    warnings = [finding["message"] for finding in checked["findings"] if finding["level"] != "note"]
    differences = find_differences(truth, checked)
    verdict = "right" if not differences else "warned" if warnings else "MISREAD"
    return verdict, [*differences, *(f"Warning: {message}" for message in warnings)]


def main(root: str, *texts: str) -> None:
    for path in sorted(LISTS.glob(os.environ.get("DRAW", "*") + ".toml")):
        verdicts: Counter[str] = Counter()
        for truth in tomllib.loads(path.read_text("utf-8"))["dataset"]:
            folder = Path(root, truth["repository"].replace("/", "+"), truth["folder"])
            if not folder.exists() or (texts and not any(text in str(folder) for text in texts)):
                continue
            verdict, lines = judge(truth, folder, {})
            if verdict in ("stopped", "warned") and "options" in truth:
                with_options, more = judge(truth, folder, truth["options"])
                verdict, lines = "right with options" if with_options == "right" else verdict, lines + more
            verdicts[verdict] += 1
            print(f"{verdict}: {truth['repository']} {truth['folder']}", *lines, sep="\n    ", flush=True)
        print(f"{path.stem}: {dict(verdicts)}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
