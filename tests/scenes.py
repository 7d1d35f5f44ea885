"""Drawn scenes of bright squares, their labels in several formats, and `anysize check` on them."""

import json
import re
import shlex

import numpy as np
import tifffile
from PIL import Image

from splitting import command

SIDE, SQUARE = 48, 12


def corners(number):
    """The outline of scene `number`'s square. Squares of neighbouring numbers do not overlap."""
    left, top = 2 + 13 * number % 33, 2 + (7 * number + number // 5) % 33
    return [[left, top], [left + SQUARE, top], [left + SQUARE, top + SQUARE], [left, top + SQUARE]]


def mask(number, value=255):
    (left, top), _, (right, bottom), _ = corners(number)
    pixels = np.zeros((SIDE, SIDE), np.uint8)
    pixels[top:bottom, left:right] = value
    return pixels


def photo(number, seed=0, contrast=120):
    noise = np.random.default_rng([number, seed]).integers(30, 90, (SIDE, SIDE))
    return (noise + mask(number, contrast)).astype(np.uint8)


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, np.ndarray):
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    elif path.suffix == ".npy":
        np.save(path, content)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, content, photometric="minisblack", metadata=None)
    else:
        Image.fromarray(content).save(path)


def draw(root, files, numbers=range(8)):
    """Write each path pattern of `files`, such as `images/{}.png`, with what its function gives for each number."""
    for number in numbers:
        for pattern, make in files.items():
            save(root / pattern.format(number, n=number), make(number))
    return root


def coco(names):
    """A COCO file for the scenes that `names` maps to their file names."""
    images = [{"id": number, "file_name": name, "height": SIDE, "width": SIDE} for number, name in names.items()]
    annotations = [
        {"id": number + 1, "image_id": number, "category_id": 1, "segmentation": [np.ravel(corners(number)).tolist()]}
        for number in names
    ]
    return {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "square"}]}


def labelme(name):
    """A function that gives a scene's LabelMe file. `name` is the pattern of its image's name."""

    def make(number):
        shapes = [{"label": "square", "shape_type": "polygon", "points": corners(number)}]
        return {"shapes": shapes, "imagePath": name.format(number), "imageHeight": SIDE, "imageWidth": SIDE}

    return make


def yolo(number):
    return "0 " + " ".join(f"{value / SIDE:.5f}" for value in np.ravel(corners(number))) + "\n"


def check(capsys, data, *options):
    code, output, errors = command(capsys, "check", data, "--json", *options)
    assert code == 0, errors
    return json.loads(output)


def refusal(capsys, data, *options):
    """The message of a `check` that stops with exit code 2."""
    code, _, errors = command(capsys, "check", data, *options)
    assert code == 2
    return " ".join(errors.split())


def options_in(message):
    """Each `--set KEY=VALUE` that a message offers, as arguments."""
    return [shlex.split(found.rstrip(".,;")) for found in re.findall(r"--set \S+", message)]


def values(result):
    return [entry["value"] for entry in result["classes"]]


def files_in(result, text="", level=None):
    """The files of the findings that hold the text, and have the level if one is given."""
    findings = (found for found in result["findings"] if text in found["message"] and level in (None, found["level"]))
    return {name for found in findings for name in found["files"]}


def warnings(result):
    return [found["message"] for found in result["findings"] if found["level"] != "note"]
