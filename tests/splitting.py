"""One small dataset with train, val and test splits, written in each label format, and the command line."""

import html
import json
import re
import sys
from unittest import mock

import numpy as np
from PIL import Image

from anysize.cli import main

SIDE = 48
_HEAD = {"width": 16, "box_width": 32, "mask_width": 16, "mask_convs": 1, "proposals": 30, "regions": 16}
_UNET = {"model.backbone.widths": [8, 16], "model.head.width": 8, "augment.crop": 32, "train.batch": 4, "data.scale": 1}
_MASKRCNN = {"model.backbone.widths": [8, 16, 16], "train.batch": 2, "data.scale": 1, "augment.crop": SIDE}
_MASKRCNN |= {f"model.head.{key}": value for key, value in _HEAD.items()}


def tiny(task="semantic", **more):
    """The arguments of `train` for a tiny network. `more` are keys of the plan, with __ for the dots."""
    model, settings = ("maskrcnn-plain", _MASKRCNN) if task == "instance" else ("unet-plain", _UNET)
    settings = settings | {key.replace("__", "."): value for key, value in more.items()}
    pairs = [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
    return ["--task", task, "--model", model, "--no-pretrained", *pairs]


def command(capsys, *arguments):
    """The exit code, the standard output and the standard error of `anysize ARGUMENTS`."""
    capsys.readouterr()
    with mock.patch.object(sys, "argv", ["anysize", *map(str, arguments)]):
        try:
            main()
        except SystemExit as stop:
            code = stop.code
    return code, *capsys.readouterr()


def page_text(path):
    """What a reader sees of a report."""
    body = path.read_text(encoding="utf-8").partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def truncate(*paths):
    for path in paths:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


def write_squares(root, form="masks", side=14, **counts):
    """Images `images/SPLIT/SPLIT_INITIAL + NUMBER.png` of one bright square, labelled in `form`.

    The forms are masks, coco, keypoints (COCO's), yolo and labelme. `counts` are the images of each split.
    """
    rng = np.random.default_rng(0)
    for split, count in (counts or {"train": 6, "val": 4}).items():
        images, annotations = [], []
        for number in range(count):
            name = f"{split[:2]}{number:02}"
            top, left = rng.integers(2, SIDE - side - 2, 2).tolist()
            mask = np.zeros((SIDE, SIDE), np.uint8)
            mask[top : top + side, left : left + side] = 1
            pixels = (rng.integers(20, 60, (SIDE, SIDE, 3)) + 150 * mask[:, :, None]).astype(np.uint8)
            _write(root / "images" / split / f"{name}.png", pixels)
            corners = [[left, top], [left + side, top], [left + side, top + side], [left, top + side]]
            if form == "masks":
                _write(root / "masks" / split / f"{name}.png", mask)
            elif form == "yolo":
                row = " ".join(f"{value / SIDE:.5f}" for corner in corners for value in corner)
                _write(root / "labels" / split / f"{name}.txt", f"0 {row}\n")
            elif form == "labelme":
                shapes = [{"label": "square", "shape_type": "polygon", "points": corners}]
                content = {"shapes": shapes, "imagePath": f"{name}.png", "imageHeight": SIDE, "imageWidth": SIDE}
                _write(root / "images" / split / f"{name}.json", content)
            images.append({"id": number, "file_name": f"{name}.png", "height": SIDE, "width": SIDE})
            labels = {"segmentation": [[value for corner in corners for value in corner]]}
            if form == "keypoints":
                labels = {"keypoints": [left + side / 2, top + side / 2, 2]}
            annotations.append({"id": number + 1, "image_id": number, "category_id": 1} | labels)
        if form in ("coco", "keypoints"):
            category = {"id": 1, "name": "square"} | ({"keypoints": ["centre"]} if form == "keypoints" else {})
            content = {"images": images, "annotations": annotations, "categories": [category]}
            _write(root / "annotations" / f"instances_{split}.json", content)
    return root
