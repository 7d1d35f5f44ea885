"""Default optimiser, crop and tile settings for each kind of model and device."""

import math

from anysize.geometry import Size, round_up
from anysize.models.parts import FeatureSpec
from anysize.plan.rules.base import Choice

_TRANSFORMERS = ("swin", "vit")
_LOCAL_HEADS = ("unet", "fpn", "fcn", "linear")
_MOST_IN_BATCH = 16
_LARGE_TILE = 1024
_OVERLAPS = {"resnet": 256, "plain": 128, "dilated": 128, "unet": 128}


def choose_optimiser(head: str, family: str, *, pretrained: bool, on_gpu: bool) -> dict[str, Choice]:
    choices = {}
    if head == "mask2former":
        published = "as Mask2Former was published"
        choices["train.lr"] = Choice(1e-4, published) if on_gpu else Choice(4e-4, "a CPU takes few steps")
        choices["train.warmup"] = Choice(0.1, "its attention layers need a gentle start")
        choices["train.clip"] = Choice(0.01, published)
    elif family != "conv" and not pretrained:
        choices["train.lr"] = Choice(5e-4, "this backbone is unstable from scratch at a higher rate")
    else:
        choices["train.lr"] = Choice(1e-3 if pretrained else 2e-3, "a usual AdamW rate for a new convolutional head")
    if family != "conv" or head == "mask2former":
        choices["train.weight_decay"] = Choice(0.05, "as these models were published")
        choices.setdefault("train.clip", Choice(1.0, "it guards against early spikes"))
    if pretrained:
        slower = 0.5 if family == "conv" else 0.1
        choices["train.backbone_lr"] = Choice(slower, "pretrained weights need smaller steps than the new head")
    if pretrained and family == "vit":
        choices["train.layer_decay"] = Choice(0.9, "a plain transformer's early layers should change least")
    return choices


def choose_crop(sizes: list[Size], spec: FeatureSpec, *, on_gpu: bool, hurried: bool, frozen: bool = False) -> Choice:
    """`sizes` are the working sizes of the training images."""
    usual, reason = (512, "a GPU has room for context") if on_gpu else (256, "small crops give a CPU more steps")
    if frozen and not on_gpu:
        usual, reason = 192, "the features already hold the context, so small crops do"
    elif hurried:
        usual, reason = 160, "in a few minutes on a CPU, many small steps learn more than a few large ones"
    usual = max(round(usual / spec.multiple), 1) * spec.multiple
    largest = (max(size[axis] for size in sizes) for axis in (0, 1))
    crop = tuple(min(usual, round_up(max(side, spec.minimum), spec.multiple)) for side in largest)
    return Choice(crop, reason if crop == (usual, usual) else "the images are no larger")


def choose_batch(crop: Size, head: str, *, on_gpu: bool, hurried: bool, frozen: bool = False) -> Choice:
    on_cpu = 192 * 192 * 8 if frozen else 160 * 160 * 4 if hurried else 256 * 256 * 4
    pixels = 512 * 512 * 8 if on_gpu else on_cpu
    batch = min(max(round(pixels / (1 if head in _LOCAL_HEADS else 2) / math.prod(crop)), 2), _MOST_IN_BATCH)
    return Choice(
        batch, f"about {batch * math.prod(crop) / 1e6:.2f} megapixels a step on a {'GPU' if on_gpu else 'CPU'}"
    )


def choose_tile(crop: Size, head: str, family: str) -> Choice:
    if head in _LOCAL_HEADS and family not in _TRANSFORMERS:
        tile = tuple(max(side, 512) for side in crop)
        return Choice(tile, "a convolutional network does not depend on the size, and larger tiles overlap less")
    return Choice(crop, "this model looks at the whole tile, so it predicts at the size that it trained on")


def choose_large_tiles(crop: Size, head: str, backbone: str) -> dict[str, Choice]:
    """For networks that are known to look no further than their kernels. Some of timm's pool the whole tile."""
    if head not in _LOCAL_HEADS or backbone not in _OVERLAPS:
        return {}
    tile = tuple(max(side, _LARGE_TILE) for side in crop)
    return {
        "inference.tile": Choice(
            tile, "a convolutional network does not depend on the size, and large tiles waste less"
        ),
        "inference.overlap": Choice(_OVERLAPS[backbone], "with this much, tiles agree with one whole pass"),
    }


def choose_augmentation(bands: int) -> dict[str, Choice]:
    mild = "mild, since a class may be told by its brightness or colour"
    choices = {
        "augment.scale_range": Choice((0.8, 1.25), "mild, since a class may be told by its size"),
        "augment.brightness": Choice(0.2, mild),
        "augment.contrast": Choice((0.85, 1.15), mild),
    }
    if bands == 3:
        choices |= {"augment.saturation": Choice((0.8, 1.2), mild), "augment.hue": Choice(5.0, mild)}
    return choices
