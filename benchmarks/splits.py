"""Copies of the data sets that come without a split, with fixed test images."""

import csv
import json
import shutil
from pathlib import Path

NUTS_TEST = ("0.jpg", "2.jpg", "7.jpg", "13.jpg")
_HEADER_ROWS = 3


def split_nuts(source: Path, folder: Path) -> Path:
    """A copy of the unsplit data, with the test images as `val`."""
    content = json.loads((source / "trainval.json").read_text("utf-8"))
    for split in ("train", "val"):
        images = [image for image in content["images"] if (image["file_name"] in NUTS_TEST) == (split == "val")]
        ids = {image["id"] for image in images}
        annotations = [entry for entry in content["annotations"] if entry["image_id"] in ids]
        (folder / split).mkdir(parents=True, exist_ok=True)
        for image in images:
            shutil.copyfile(source / "images" / image["file_name"], folder / split / image["file_name"])
        part = content | {"images": images, "annotations": annotations}
        (folder / split / "annotations.json").write_text(json.dumps(part), "utf-8")
    return folder


def split_deeplabcut(project: Path, scratch: Path) -> None:
    """Copy the project into `scratch` as two: `test` has every fifth row, from the first, and `fit` the rest."""
    (labels,) = project.rglob("CollectedData*.csv")
    with labels.open(newline="") as file:
        rows = list(csv.reader(file))
    header, rows = rows[:_HEADER_ROWS], rows[_HEADER_ROWS:]
    for name, kept in (("test", rows[::5]), ("fit", [row for index, row in enumerate(rows) if index % 5])):
        target = scratch / name / labels.relative_to(project)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("w", newline="") as file:
            csv.writer(file).writerows(header + kept)
        for row in kept:
            (scratch / name / row[0]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(project / row[0], scratch / name / row[0])
