"""Record what mmsegmentation's losses and pipeline steps give, for tests/interop/test_mmseg_steps.py.

python benchmarks/mmseg_steps.py tests/interop/mmseg_steps.npz

Run it where mmsegmentation 1.2.2, mmdetection and Albumentations 1.3 are installed.
"""

import copy
import json
import sys

import mmdet.datasets.transforms  # noqa: F401 (It registers ShearX and the like.)
import numpy as np
import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from mmseg.registry import MODELS, TRANSFORMS
from mmseg.structures import SegDataSample
from mmseg.utils import register_all_modules

WEIGHTS = [0.5, 2.0, 1.0, 3.0]
HEADS = {
    "sigmoid": {"loss_decode": {"type": "CrossEntropyLoss", "use_sigmoid": True}},
    "sigmoid, labelled": {"loss_decode": {"type": "CrossEntropyLoss", "use_sigmoid": True, "avg_non_ignore": True}},
    "focal": {"loss_decode": {"type": "FocalLoss", "gamma": 1.5, "alpha": 0.8, "class_weight": WEIGHTS}},
    "focal by class": {"loss_decode": {"type": "FocalLoss", "alpha": [0.2, 0.4, 0.6, 0.9], "loss_weight": 2.0}},
    "lovasz": {"loss_decode": {"type": "LovaszLoss", "reduction": "none", "class_weight": WEIGHTS}},
    "tversky": {"loss_decode": {"type": "TverskyLoss", "alpha": 0.25, "beta": 0.75, "class_weight": WEIGHTS}},
    "ohem": {"loss_decode": {"type": "OhemCrossEntropy", "thres": 0.1, "min_kept": 90, "class_weight": WEIGHTS}},
    "ohem by threshold": {"loss_decode": {"type": "OhemCrossEntropy", "thres": 0.6, "min_kept": 5}},
    "sampler": {"sampler": {"type": "OHEMPixelSampler", "thresh": 0.1, "min_kept": 40}},
    "sampler by rank": {"sampler": {"type": "OHEMPixelSampler", "min_kept": 40}},
    "sum": {
        "loss_decode": [
            {"type": "CrossEntropyLoss", "loss_weight": 0.7, "avg_non_ignore": True},
            {"type": "LovaszLoss", "reduction": "none", "loss_weight": 0.3},
        ]
    },
}
FIXED = {"level": 10, "reversal_prob": 1.0}


def albu(kind: str, **options: object) -> dict:
    return {"type": "Albu", "transforms": [{"type": kind, "p": 1.0, **options}]}


STEPS = {
    "shear x": {"type": "mmdet.ShearX", "max_mag": 20.0, **FIXED},
    "shear y": {"type": "mmdet.ShearY", "max_mag": 10.0, **FIXED, "reversal_prob": 0.0},
    "translate x": {"type": "mmdet.TranslateX", "max_mag": 0.2, **FIXED},
    "translate y": {"type": "mmdet.TranslateY", **FIXED},
    "rotate": {"type": "mmdet.Rotate", **FIXED},
    "random rotate": {"type": "RandomRotate", "prob": 1.0, "degree": (25, 25)},
    "albu rotate": albu("Rotate", limit=(25, 25)),
    "albu shift": albu("ShiftScaleRotate", shift_limit=(0.1, 0.1), scale_limit=(0.2, 0.2), rotate_limit=(9, 9)),
    "albu affine": albu("Affine", scale=1.2, translate_percent={"x": 0.1, "y": -0.1}, rotate=15),
    "albu shear x": albu("Affine", shear={"x": 15, "y": 0}),
    "albu shear y": albu("Affine", shear={"x": 0, "y": 15}),
    "clahe": {"type": "CLAHE", "clip_limit": 3.0, "tile_grid_size": (2, 3)},
    "gamma": {"type": "AdjustGamma", "gamma": 1.6},
    "albu gamma": albu("RandomGamma", gamma_limit=(130, 130)),
    "albu contrast": albu("RandomBrightnessContrast", brightness_limit=(0.1, 0.1), contrast_limit=(-0.2, -0.2)),
    "albu blur": albu("Blur", blur_limit=(5, 5)),
    "albu gaussian": albu("GaussianBlur", blur_limit=(5, 5)),
}


def compute_loss(options: dict, logits: torch.Tensor, labels: torch.Tensor) -> tuple[float, np.ndarray]:
    """Return a head's total loss and its gradient."""
    head = MODELS.build({"type": "FCNHead", "in_channels": 4, "channels": 4, "num_classes": 4, **options})
    logits = logits.clone().requires_grad_()
    if "FocalLoss" in str(options):  # On a CPU it picks the wrong targets from labels, so it is given its GPU's.
        from mmseg.models.losses.focal_loss import py_sigmoid_focal_loss

        loss, flat = head.loss_decode, labels.flatten()
        arguments = {name: getattr(loss, name) for name in ("gamma", "alpha", "class_weight")}
        scores, targets = logits.permute(0, 2, 3, 1).flatten(0, 2), F.one_hot(flat % 255, 4)
        total = loss.loss_weight * py_sigmoid_focal_loss(scores, targets, valid_mask=flat[:, None] != 255, **arguments)
    else:
        samples = [SegDataSample(gt_sem_seg=PixelData(data=plane[None])) for plane in labels]
        if "Ohem" in str(options):  # It does not take the arguments that an ordinary head passes.
            total = head.loss_decode(logits, labels)
        else:
            total = sum(value for name, value in head.loss_by_feat(logits, samples).items() if "loss" in name)
    total.backward()
    return total.item(), logits.grad.numpy()


def main(out: str) -> None:
    register_all_modules()
    rng = np.random.default_rng(0)
    logits = torch.from_numpy(rng.normal(0, 2, (2, 4, 9, 8)).astype(np.float32))
    labels = torch.from_numpy(rng.choice([0, 0, 0, 1, 3, 255], (2, 9, 8)))
    arrays = {"logits": logits.numpy(), "labels": labels.numpy()}
    for name, options in HEADS.items():
        arrays[f"{name} loss"], arrays[f"{name} gradient"] = compute_loss(copy.deepcopy(options), logits, labels)

    rows, columns = np.mgrid[:30, :40]
    arrays["mask"] = (rows // 10 * 4 + columns // 10).astype(np.uint8)
    arrays["image"] = np.dstack([4 * rows + 30, 3 * columns, 20 * arrays["mask"]]).astype(np.uint8)
    for name, step in STEPS.items():
        sample = {"img": arrays["image"][:, :, ::-1].copy(), "gt_seg_map": arrays["mask"].copy()}
        result = TRANSFORMS.build(copy.deepcopy(step))(sample | {"img_shape": (30, 40), "seg_fields": ["gt_seg_map"]})
        if (result["gt_seg_map"] == arrays["mask"]).all():
            arrays[f"{name} image"] = result["img"][:, :, ::-1]
        else:
            arrays[f"{name} mask"] = result["gt_seg_map"]
    np.savez_compressed(out, text=json.dumps({"heads": HEADS, "steps": STEPS}).encode(), **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
