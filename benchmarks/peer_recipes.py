"""The peers of ten_minutes.py, which runs this: plain recipes, as a tutorial gives them, on a pretrained ResNet-18.

anysize only reads the data here, so that both sides have the same splits and labels.
"""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
import torchvision
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import anysize
from anysize.data.open import open_for_evaluation
from anysize.geometry import Window
from anysize.structures import IGNORE

WEIGHTS = "resnet18.a1_in1k"
CROP, BATCH, SIGMA, MOST_OBJECTS = 256, 4, 4, 300
RNG = np.random.default_rng(0)


class Example(NamedTuple):
    image: Tensor
    """(C, H, W), normalised."""
    labels: Any
    """(H, W) class indices, or Objects, or Keypoints."""


def read(dataset: Any, records: list[Any], spec: Any) -> list[Example]:
    examples = []
    for record in records:
        raster, annotations = dataset.open(record)
        labels = annotations.objects if annotations.keypoints is None else annotations.keypoints
        pixels = (raster.read(record.region) - np.float32(spec.mean)) / np.float32(spec.std)
        if dataset.task == "semantic":
            labels = torch.from_numpy(annotations.semantic.read(record.region)[:, :, 0].copy())
        examples.append(Example(torch.from_numpy(pixels).float().permute(2, 0, 1), labels))
    return examples


def fit(network: nn.Module, loss: Callable[[], Tensor], rate: float, minutes: float) -> int:
    """Train with AdamW and a poly schedule over the time, and return the number of steps."""
    optimiser = torch.optim.AdamW([weight for weight in network.parameters() if weight.requires_grad], rate)
    started, steps = time.monotonic(), 0
    while (done := (time.monotonic() - started) / 60 / minutes) < 1:
        optimiser.param_groups[0]["lr"] = rate * (1 - done) ** 0.9
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        steps += 1
    network.eval().requires_grad_(False)
    return steps


def unet(bands: int, outputs: int) -> nn.Module:
    return smp.Unet(f"tu-{WEIGHTS}", encoder_weights=True, in_channels=bands, classes=outputs)


def whole(network: nn.Module, image: Tensor) -> Tensor:
    height, width = image.shape[1:]
    return network(F.pad(image, (0, -width % 32, 0, -height % 32))[None])[0, :, :height, :width]


def crops(examples: list[Example], draw: Callable[[Example], tuple[Window, Tensor]], turns: bool) -> list[Tensor]:
    """A batch of images and targets, flipped or else turned by quarters."""
    pairs = []
    for index in RNG.integers(len(examples), size=BATCH):
        window, target = draw(examples[index])
        pair, times = (examples[index].image[:, *window.slices], target), int(RNG.integers(4))
        pairs.append([part.rot90(times, (-2, -1)) if turns else part.flip([-1] * (times % 2)) for part in pair])
    return [torch.stack(parts) for parts in zip(*pairs, strict=True)]


def semantic(
    train: list[Example], test: list[Example], classes: int, minutes: float, measure: str
) -> tuple[float, int]:
    network, dice = unet(len(train[0].image), classes), smp.losses.DiceLoss("multiclass", ignore_index=IGNORE)

    def draw(example: Example) -> tuple[Window, Tensor]:
        window = Window(*RNG.integers(np.array(example.labels.shape) - CROP + 1), CROP, CROP)
        return window, example.labels[window.slices].long()

    def loss() -> Tensor:
        images, labels = crops(train, draw, turns=classes == 2)
        logits = network(images)
        return F.cross_entropy(logits, labels, ignore_index=IGNORE) + dice(logits, labels)

    steps, counts = fit(network, loss, 1e-3, minutes), torch.zeros(classes, classes)
    for image, labels in test:
        pairs = (labels.long() * classes + whole(network, image).argmax(0))[labels != IGNORE]
        counts += pairs.bincount(minlength=classes**2).view(classes, classes)
    hits, sizes = counts.diag(), counts.sum(0) + counts.sum(1)
    return 100 * float(2 * hits[-1] / sizes[-1] if measure == "Dice" else (hits / (sizes - hits)).nanmean()), steps


def keypoints(train: list[Example], test: list[Example], names: int, minutes: float) -> tuple[float, int]:
    network, along = unet(len(train[0].image), names), torch.arange(CROP) + 0.5
    # Heatmaps are nearly empty. From logits of 0, a few hundred steps go into learning only that.
    nn.init.constant_(network.segmentation_head[0].bias, -4)

    def draw(example: Example) -> tuple[Window, Tensor]:
        corner = np.nanmean(example.labels.positions, axis=0)[::-1] - RNG.uniform(0.25, 0.75, 2) * CROP
        window = Window(*corner.clip(0, np.array(example.image.shape[1:]) - CROP).astype(int), CROP, CROP)
        x, y = torch.from_numpy(example.labels.positions - (window.left, window.top)).float().T[:, :, None, None]
        return window, torch.exp(-((along - x) ** 2 + (along[:, None] - y) ** 2) / (2 * SIGMA**2)).nan_to_num()

    def loss() -> Tensor:
        images, heatmaps = crops(train, draw, turns=True)
        return F.binary_cross_entropy_with_logits(network(images), heatmaps)

    steps, errors = fit(network, loss, 1e-3, minutes), []
    for image, points in test:
        rows, columns = np.unravel_index(whole(network, image).flatten(1).argmax(1).numpy(), image.shape[1:])
        errors.append(np.linalg.norm(np.stack([columns, rows], axis=1) + 0.5 - points.positions, axis=1))
    return float(np.nanmean(errors)), steps


def object_targets(example: Example, flip: bool = False) -> dict[str, Tensor]:
    masks = np.zeros((len(example.labels), *example.image.shape[1:]), np.uint8)
    for whole_mask, window, mask in zip(masks, example.labels.windows, example.labels.masks, strict=True):
        whole_mask[Window(*window).slices] = mask
    flipped = torch.from_numpy(masks).flip([-1] * flip)
    boxes = torchvision.ops.masks_to_boxes(flipped) + torch.tensor([0, 0, 1, 1])
    return {"masks": flipped, "boxes": boxes, "labels": torch.from_numpy(example.labels.classes) + 1}


def as_coco(images: list[dict[str, Tensor]], classes: int) -> COCO:
    entries: list[dict[str, Any]] = []
    for index, found in enumerate(images):
        for place, mask in enumerate(found["masks"]):
            runs = coco_masks.encode(np.asfortranarray(mask.squeeze(0) > 0.5, np.uint8))
            entry = {
                "id": len(entries) + 1,
                "image_id": index,
                "category_id": int(found["labels"][place]),
                "iscrowd": 0,
            }
            score = float(found["scores"][place]) if "scores" in found else 1
            entries.append(entry | {"segmentation": runs, "area": coco_masks.area(runs), "score": score})
    coco = COCO()
    listed = [{"id": index, "height": 0, "width": 0} for index in range(len(images))]
    coco.dataset = {"images": listed, "annotations": entries, "categories": [{"id": n + 1} for n in range(classes)]}
    coco.createIndex()
    return coco


def instances(train: list[Example], test: list[Example], classes: int, minutes: float) -> tuple[float, int]:
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    backbone.body.load_state_dict(timm.create_model(WEIGHTS, pretrained=True).state_dict(), strict=False)
    sizes = {"min_size": 384, "box_batch_size_per_image": 128, "box_detections_per_img": MOST_OBJECTS}
    network = MaskRCNN(backbone, classes + 1, image_mean=[0.0] * 3, image_std=[1.0] * 3, **sizes)

    def loss() -> Tensor:
        example, flip = train[RNG.integers(len(train))], bool(RNG.integers(2))
        image = example.image.flip([-1] * flip).expand(3, -1, -1)
        return sum(network([image], [object_targets(example, flip)]).values())

    steps = fit(network, loss, 3e-4, minutes)
    found = [network([example.image.expand(3, -1, -1)])[0] for example in test]
    scoring = COCOeval(as_coco([object_targets(example) for example in test], classes), as_coco(found, classes), "segm")
    scoring.params.maxDets = [MOST_OBJECTS]
    scoring.evaluate()
    scoring.accumulate()
    precision = scoring.eval["precision"][..., 0, 0]
    return 100 * float(precision[precision >= 0].mean()), steps


def main() -> None:
    measure, data, test_data, split, minutes, *settings = sys.argv[1:]
    torch.manual_seed(0)
    with contextlib.redirect_stdout(sys.stderr):
        checked = anysize.check(data, pretrained=False, set=settings)
        plan, classes = checked.plan, len(checked.plan.labels.classes)
        at = plan.data.model_copy(update={"path": test_data})
        scored = open_for_evaluation(at, plan.labels, plan.input, split, task=plan.task)
        train = read(checked.dataset, checked.dataset.splits["train"], plan.input)
        test = read(scored, *scored.splits.values(), plan.input)
        if plan.task == "semantic":
            score, steps = semantic(train, test, classes, float(minutes), measure)
        else:
            score, steps = (instances if plan.task == "instance" else keypoints)(train, test, classes, float(minutes))
    print(f"{score:.2f} ({steps} steps)")


if __name__ == "__main__":
    main()
