"""Writing the same drawn squares in several label formats, and reading them with the public API."""

import json
import re
import shlex
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import anysize

STORED = Path(__file__).parent / "stored" / "format1"
SIZE = (48, 64)


def square(left, top, side=16):
    return [[left, top], [left + side, top], [left + side, top + side], [left, top + side]]


def fill(squares, size=SIZE):
    mask = np.zeros(size, bool)
    for (left, top), _, (right, bottom), _ in squares:
        mask[top:bottom, left:right] = True
    return mask


def write_picture(path, squares=(), size=SIZE):
    """Bright squares on noise, as the stored instance model was trained on."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(zlib.crc32("/".join(path.parts[-2:]).encode()))
    pixels = rng.integers(20, 40, (*size, 3), np.uint8) + np.uint8(100) * fill(squares, size)[:, :, None]
    Image.fromarray(pixels).save(path)
    return path


def write_labelme(image, shapes):
    """Each shape is a label, its points, and perhaps its kind."""
    entries = [{"label": label, "points": points, "shape_type": "".join(kind)} for label, points, *kind in shapes]
    width, height = Image.open(image).size
    content = {"shapes": entries, "imagePath": image.name, "imageHeight": height, "imageWidth": width}
    image.with_suffix(".json").write_text(json.dumps(content))


def write_coco(path, annotations, categories=("part",), size=SIZE):
    """`annotations` are the entries of each image, by its name."""
    entries = [{"image_id": n, "category_id": 1} | entry for n, row in enumerate(annotations.values()) for entry in row]
    content = {
        "images": [
            {"id": n, "file_name": name, "height": size[0], "width": size[1]} for n, name in enumerate(annotations)
        ],
        "annotations": [{"id": n, "iscrowd": 0} | entry for n, entry in enumerate(entries, 1)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(categories, 1)],
    }
    path.write_text(json.dumps(content))
    return path


def outline(corners, **more):
    (left, top), _, (right, bottom), _ = corners
    box = [left, top, right - left, bottom - top]
    return {"segmentation": [np.ravel(corners).tolist()], "bbox": box, "area": box[2] * box[3]} | more


def write_squares(folder, form, images):
    """`images` gives the squares of each image name. None writes no label, and [] an empty one."""
    for name, squares in images.items():
        image = write_picture(folder / "images" / f"{name}.png", squares or ())
        if squares is None:
            continue
        if form == "labelme":
            write_labelme(image, [("part", corners) for corners in squares])
        elif form in ("yolo", "masks"):
            path = folder / ("labels" if form == "yolo" else "masks") / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if form == "yolo":
                rows = (np.divide(corners, SIZE[::-1]).ravel() for corners in squares)
                path.with_suffix(".txt").write_text("".join(f"0 {' '.join(map(str, row))}\n" for row in rows))
            else:
                Image.fromarray(np.uint8(255) * fill(squares)).save(path.with_suffix(".png"))
    if form == "coco":
        entries = {f"images/{name}.png": list(map(outline, squares or ())) for name, squares in images.items()}
        write_coco(folder / "labels.json", entries)
    return folder


def check(data, *settings, task=None):
    model = "maskrcnn-plain" if task == "instance" else None
    return anysize.check(data, task=task, model=model, pretrained=False, set=list(settings)).as_json()


def class_names(result):
    return [entry["name"] for entry in result["classes"]]


def list_remedies(function, *arguments, **options):
    """The settings that the refusal offers, as a shell would pass them."""
    with pytest.raises(anysize.InputError) as refusal:
        function(*arguments, **options)
    offered = re.findall(r'--set ("[^"]*"|\S+)', str(refusal.value))
    return [shlex.split(option.rstrip(".,"))[0] for option in offered]
