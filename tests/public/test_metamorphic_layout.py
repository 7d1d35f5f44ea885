"""Changes that say nothing about the data change neither its classes nor its splits."""

import random

import numpy as np
import pytest

from scenes import check, coco, labelme, mask, photo, save, yolo

LAYOUTS = {
    "two folders": {"images/{split}/{name}.png": photo, "masks/{split}/{name}.png": mask},
    "one folder": {"parts/{name}.jpg": photo, "parts/{name}.png": mask},
    "bands": {
        "{split}/{name}_B02.png": photo,
        "{split}/{name}_B03.png": lambda number: photo(number, 1),
        "{split}/{name}_mask.png": mask,
    },
    "coco": {"{split}_images/{name}.png": photo},
    "yolo": {"{name}.png": photo, "{name}.txt": yolo},
    "labelme with a list": {"{name}.png": photo, "{name}.json": labelme("old{}.png")},
}
FIGURE = np.kron(np.array([[255, 34], [0, 255]], np.uint8), np.ones((40, 50), np.uint8))
UNRELATED = {
    "overview.png": FIGURE,
    "docs/figure.jpg": FIGURE,
    "docs/figure.png": FIGURE,
    "test_notes.txt": "Looked at on 3 May.\n",
    "config.yaml": "train:\n  epochs: 3\n  optimiser: adam\nval:\n  every: 1\n",
    "validation_log.csv": "epoch,loss\n1,0.5\n2,0.4\n",
}


def write(root, layout, numbers=range(1, 13)):
    """Twelve scenes, of which the last four are for validation. `numbers` are those in their names."""
    scenes = [(scene, f"s{number}", "train" if scene < 8 else "val") for scene, number in enumerate(numbers)]
    for scene, name, split in sorted(scenes, key=lambda entry: entry[1]):
        for pattern, make in LAYOUTS[layout].items():
            save(root / pattern.format(split=split, name=name), make(scene))
    if layout == "coco":
        save(root / "train.json", coco({scene: f"{name}.png" for scene, name, _ in scenes}))
    if layout == "labelme with a list":
        save(root / "val.txt", "\n".join(name for _, name, split in scenes if split == "val"))
    return root


def reading(capsys, root):
    result = check(capsys, root)
    return {key: result[key] for key in ("task", "splits", "channels", "classes", "ignore", "objects")}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_reading_is_stable(tmp_path, capsys, layout):
    root = write(tmp_path / "data", layout)
    expected = reading(capsys, root)
    assert expected["splits"] == ({"train": 12} if layout in ("one folder", "yolo") else {"train": 8, "val": 4})
    for name in ("validation", "masks", "test"):
        root = root.rename(tmp_path / name)
        assert reading(capsys, root) == expected, name
    for name, content in UNRELATED.items():
        save(root / name, content)
    assert reading(capsys, root) == expected
    numbers = random.Random(0).sample(range(200), 12)
    assert reading(capsys, write(tmp_path / "renumbered", layout, numbers)) == expected
