"""Drawn data without a validation split for each task, and a quick run on it, through the public interface alone."""

import json

import numpy as np
from PIL import Image

import anysize

TASKS = ("semantic", "instance", "keypoints")
_SMALL = {"model.backbone.widths": [8, 8], "model.head.width": 4, "augment.crop": 32, "train.batch": 2, "data.scale": 1}
_MASK_RCNN = {"model.backbone.widths": [4, 8, 8], "model.head.width": 8, "model.head.box_width": 16}
_MASK_RCNN |= {"model.head.box_size": 4, "model.head.mask_width": 8, "model.head.max_objects": 4}


def draw(seed, size=(40, 48)):
    """A noisy image with four bright squares, one in each quarter, and their (left, top, right, bottom)."""
    rng = np.random.default_rng(seed)
    pixels, boxes = rng.integers(20, 60, size, dtype=np.uint8), []
    for row, column in np.ndindex(2, 2):
        top = row * size[0] // 2 + int(rng.integers(1, size[0] // 2 - 10))
        left = column * size[1] // 2 + int(rng.integers(1, size[1] // 2 - 10))
        pixels[top : top + 10, left : left + 10] += 150
        boxes.append((left, top, left + 10, top + 10))
    return pixels, boxes


def write(folder, task, seeds, name="{}", ending=".png", size=(40, 48), shifted=()):
    """Write the images of `seeds` and their labels. The labels of those in `shifted` are a pixel off."""
    for inner in ("images", "masks") if task == "semantic" else ("images",):
        (folder / inner).mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for number, seed in enumerate(seeds):
        pixels, boxes = draw(seed, size)
        file, mask = name.format(seed) + ending, np.zeros(size, np.uint8)
        Image.fromarray(pixels).save(folder / "images" / file)
        images.append({"id": number, "file_name": f"images/{file}", "height": size[0], "width": size[1]})
        for left, top, right, bottom in (np.array(boxes) - (seed in shifted)).tolist():
            mask[top:bottom, left:right] = 1
            outline = {"segmentation": [[left, top, right, top, right, bottom, left, bottom]]}
            label = {"keypoints": [left + 5, top + 5, 2]} if task == "keypoints" else outline
            annotations.append({"id": len(annotations) + 1, "image_id": number, "category_id": 1} | label)
        if task == "semantic":
            Image.fromarray(mask).save(folder / "masks" / file)
    if task != "semantic":
        category = {"id": 1, "name": "square"} | ({"keypoints": ["centre"]} if task == "keypoints" else {})
        document = {"images": images, "annotations": annotations, "categories": [category]}
        (folder / "labels.json").write_text(json.dumps(document))
    return folder


def train(data, out, task="semantic", set=None, **options):
    settings = _SMALL | (_MASK_RCNN if task == "instance" else {}) | (set or {})
    model = "maskrcnn-plain" if task == "instance" else "unet-plain"
    options = {"steps": 1, "pretrained": False} | options
    return anysize.train(data, out=out, task=task, model=model, set=settings, device="cpu", **options)


def scored_seeds(evaluation):
    """The seeds of the images that were scored: the last number in each name."""
    return {int("".join(filter(str.isdigit, name.rsplit("/", 1)[-1]))) for name in evaluation["per_image"]}
