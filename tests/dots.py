"""Drawn points at known places, and a model whose heatmaps are its input."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from anysize.api.model import Model
from anysize.models.network import fill_defaults
from anysize.models.settings import ModelSettings
from anysize.plan.files import build_plan_network
from anysize.plan.keys import merge_settings, nest_keys
from anysize.plan.plan import Plan
from anysize.structures import Schema
from anysize.structures.keypoints import PointCategory

WHITE = 65535


def schema_of(*names, channels=None, one_object=False, skeleton=()):
    category = PointCategory(id=7, name="thing", keypoints=names, skeleton=skeleton)
    return Schema.of_keypoints([category], channels, one_object=one_object)


def blobs(size, bands, sigma=2.0):
    """(H, W, bands) uint16 Gaussians. Each band is a list of (x, y) or (x, y, height), pixel centres being whole."""
    image = np.zeros((*size, len(bands)))
    for band, points in enumerate(bands):
        for x, y, *height in points:
            down, across = (
                np.exp(-((np.arange(n) - at) ** 2) / (2 * sigma**2)) for n, at in zip(size, (y, x), strict=True)
            )
            image[:, :, band] = np.maximum(image[:, :, band], np.outer(down, across) * (height or [0.9])[0])
    return (image * WHITE).round().astype(np.uint16)


def echo_model(folder, schema, stride=1, **overrides):
    """Band k of a `blobs` image comes out as heatmap k. Overrides are dotted keys with __ for the dots."""
    count = len(schema.classes)
    model = ModelSettings(name="echo", backbone={"kind": "plain", "widths": (1, 1)}, head={"kind": "unet", "width": 1})
    settings = {
        "task": "keypoints",
        "labels": schema,
        "input": {"dtype": "uint16", "mean": [0] * count, "std": [WHITE] * count},
        "model": fill_defaults(model).model_dump(),
    }
    plan = Plan.model_validate(
        merge_settings(settings, nest_keys({key.replace("__", "."): v for key, v in overrides.items()}))
    )
    network = build_plan_network(plan)
    network.head.stride = stride
    network.head.forward = lambda _, images: torch.logit(F.avg_pool2d(images, stride))
    return Model(plan, network, folder)


def write_dots(folder, sizes, seed=0):
    """Images of one object with a bright head and a dark tail, and their COCO file without boxes or sizes."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for number, size in enumerate(sizes, 1):
        head = rng.uniform(25, np.array(size[::-1]) - 25)
        tail = head + rng.uniform(10, 20, 2) * rng.choice([-1, 1], 2)
        spots = blobs(size, [[head], [tail]], 3) / WHITE
        Image.fromarray((128 + 120 * (spots[:, :, 0] - spots[:, :, 1])).astype(np.uint8)).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png"})
        annotations.append({"id": number, "image_id": number, "category_id": 7, "keypoints": [*head, 2, *tail, 2]})
    categories = [{"id": 7, "name": "thing", "keypoints": ["head", "tail"], "skeleton": [[1, 2]]}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(document))
    return np.array([annotation["keypoints"] for annotation in annotations]).reshape(-1, 2, 3)[:, :, :2]
