"""A tiny Mask R-CNN, and drawn objects for it."""

import json

import numpy as np
import torch
from PIL import Image

from anysize.models.network import build_network
from anysize.models.settings import ModelSettings
from anysize.models.targets import InstanceTargets
from objects import box, disc, from_masks

HEAD = {
    "width": 16,
    "box_width": 32,
    "mask_width": 16,
    "mask_convs": 1,
    "anchor_sizes": (16, 32),
    "train_proposals": 16,
    "regions": 16,
    "object_share": 0.5,
    "mask_regions": 4,
    "proposals": 30,
}
TINY = {"model.backbone.widths": [8, 16, 16]} | {f"model.head.{name}": value for name, value in HEAD.items()}
"""Overrides that make `maskrcnn-plain` quick."""


def model_settings(**options):
    head = {"kind": "maskrcnn"} | HEAD | options
    return ModelSettings(name="tiny", backbone={"kind": "plain", "widths": (8, 16, 16)}, head=head)


def network(bands=3, **options):
    torch.manual_seed(0)
    return build_network(model_settings(**options), bands, 2)


def example(size=(48, 64)):
    """An image (1, 3, H, W) with a bright disc and a dark bar, their masks, and its targets."""
    masks = [disc(size, 17, 20, 11), box(size, 12, 40, 27, 14)]
    image = torch.from_numpy(1.0 * masks[0] - masks[1]).float().expand(1, 3, -1, -1)
    return image, masks, [InstanceTargets.of(from_masks(masks, [0, 1]), size)]


def nothing(size=(48, 64)):
    return [InstanceTargets.of(from_masks([]), size)]


def write_boxes(folder, size=(48, 64), sides=((14, 20), (14, 20)), count=2, images=4, empty=(), name="part"):
    """COCO polygons of one class in train/ and val/. `sides` are the ranges of the heights and the widths."""
    rng = np.random.default_rng(0)
    for split, numbers in (("train", range(images)), ("val", [images])):
        (folder / split).mkdir(parents=True)
        content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": name}]}
        for number in numbers:
            pixels = rng.integers(20, 40, (*size, 3), dtype=np.uint8)
            for _ in range(0 if number in empty else count):
                height, width = (int(rng.integers(*span)) for span in sides)
                top, left = int(rng.integers(size[0] - height)), int(rng.integers(size[1] - width))
                pixels[top : top + height, left : left + width] += 100
                outline = [left, top, left + width, top, left + width, top + height, left, top + height]
                entry = {"image_id": number, "category_id": 1, "segmentation": [outline], "iscrowd": 0}
                content["annotations"].append(entry | {"id": len(content["annotations"]) + 1})
            Image.fromarray(pixels).save(folder / split / f"{number}.bmp")
            content["images"].append({"id": number, "file_name": f"{number}.bmp", "height": size[0], "width": size[1]})
        (folder / split / "annotations.json").write_text(json.dumps(content))
    return folder


CONFIG = """\
MODEL:
  META_ARCHITECTURE: "GeneralizedRCNN"
  WEIGHT: "catalog://ImageNetPretrained/MSRA/R-101"
  MASK_ON: True
  BACKBONE:
    CONV_BODY: "R-101-FPN"
  RESNETS:
    BACKBONE_OUT_CHANNELS: 256
  RPN:
    USE_FPN: True
    ANCHOR_STRIDE: (4, 8, 16, 32, 64)
    PRE_NMS_TOP_N_TEST: 1000
    FPN_POST_NMS_TOP_N_TEST: 1000
  ROI_BOX_HEAD:
    NUM_CLASSES: 2
    POOLER_RESOLUTION: 7
    POOLER_SCALES: (0.25, 0.125, 0.0625, 0.03125)
  ROI_MASK_HEAD:
    POOLER_RESOLUTION: 14
    RESOLUTION: 28
DATASETS:
  TRAIN: ("parts_train",)
  TEST: ("parts_val",)
INPUT:
  MIN_SIZE_TRAIN: (400,)
  MIN_SIZE_TEST: 400
SOLVER:
  BASE_LR: 0.01
  WEIGHT_DECAY: 1e-4
  STEPS: (36000, 48000)
  MAX_ITER: 54000
  IMS_PER_BATCH: 8
"""
"""As maskrcnn-benchmark's are written."""
