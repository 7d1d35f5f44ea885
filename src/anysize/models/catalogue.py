"""The models that `--model HEAD-BACKBONE` can name."""

from dataclasses import dataclass, replace
from typing import Literal

from anysize.errors import InputError, suggest
from anysize.models.settings import ModelSettings, PartSettings

Family = Literal["conv", "swin", "convnext", "vit"]
"""Backbones of one family train well with one recipe."""

_TIMM_FAMILIES: dict[Family, tuple[str, ...]] = {
    "swin": ("swin",),
    "convnext": ("convnext",),
    "vit": ("vit_", "deit", "beit", "eva", "flexivit"),
}


@dataclass(frozen=True)
class BackboneEntry:
    part: PartSettings
    pretrained: str | None
    about: str
    head_width: int = 512
    """For the heads that are `sized`."""
    neck: PartSettings | None = None
    """In place of the one that its family usually gets."""

    @property
    def family(self) -> Family:
        return family_of(self.part)


@dataclass(frozen=True)
class HeadEntry:
    part: PartSettings
    backbone: str
    """The one it takes when none is named."""
    about: str
    sized: bool = False
    """Whether its width follows the backbone's size."""
    auxiliary: bool = False
    """Whether it trains beside an FCN head on the second coarsest map."""
    one_map: bool = False
    """Whether it gathers its context from one map, which must therefore not be too coarse."""


def family_of(backbone: PartSettings) -> Family:
    for family, prefixes in _TIMM_FAMILIES.items():
        kind, name = backbone.get("kind"), str(backbone.get("name", ""))
        if kind == family or (kind == "timm" and name.startswith(prefixes)):
            return family
    return "conv"


def _resnet(depth: int, about: str) -> BackboneEntry:
    part = {"kind": "resnet", "depth": depth}
    return BackboneEntry(part, f"timm/resnet{depth}.a1_in1k", about, 128 if depth < 50 else 512)


def _resnet_v1c(depth: int) -> BackboneEntry:
    part = {"kind": "resnet", "depth": depth, "deep_stem": True}
    about = f"ResNet-{depth} with mmsegmentation's deep stem"
    if depth < 50:
        return BackboneEntry(part, None, f"{about}; the hub has no weights for it", 128)
    return BackboneEntry(part, f"timm/resnet{depth}c.gluon_in1k", about)


def _swin(size: str, width: int, blocks: int, window: int) -> BackboneEntry:
    heads = tuple(width // 32 << stage for stage in range(4))
    part = {"kind": "swin", "width": width, "depths": (2, 2, blocks, 2), "heads": heads, "window": window}
    weights = f"timm/swin_{size}_patch4_window{window}_{32 * window}.{'ms_in1k' if window == 7 else 'ms_in22k'}"
    return BackboneEntry(part | {"drop_path": 0.3}, weights, f"Swin transformer, {size}, window {window}")


def _convnext(size: str, width: int, blocks: int) -> BackboneEntry:
    part = {"kind": "convnext", "widths": tuple(width << stage for stage in range(4)), "depths": (3, 3, blocks, 3)}
    return BackboneEntry(part | {"drop_path": 0.3}, f"timm/convnext_{size}.fb_in22k", f"ConvNeXt, {size}")


def _vit(size: str, options: PartSettings, weights: str, about: str) -> BackboneEntry:
    width = {"small": 384, "base": 768, "large": 1024}[size]
    layers = {"depth": 24, "out_indices": (7, 11, 15, 23), "drop_path": 0.2} if size == "large" else {}
    part = {"kind": "vit", "width": width, "heads": width // 64, **layers, **options}
    return BackboneEntry(part, weights, about, 256 if size == "small" else width)


def _mae(size: str) -> BackboneEntry:
    options = {"relative": True, "layer_scale": 1.0}
    return _vit(size, options, f"timm/vit_{size}_patch16_224.mae", f"MAE, {size}; its weights are non-commercial")


def _beit(size: str) -> BackboneEntry:
    options = {"absolute": False, "relative": True, "qkv_bias": "qv", "layer_scale": 0.1}
    return _vit(size, options, f"timm/beit_{size}_patch16_224.in22k_ft_in22k", f"BEiT, {size}")


def _dinov2(size: str) -> BackboneEntry:
    # Its patch of 14 pixels is resampled to 16 on loading, so that the pyramid has whole strides.
    options = {"grid": (37, 37), "layer_scale": 1.0, "final_norm": "all"}
    return _vit(size, options, f"facebook/dinov2-{size}", f"DINOv2, {size}; strong with few labels")


def _with_detail(size: str) -> BackboneEntry:
    entry = _dinov2(size)
    layers = {"out_indices": (11, 23) if size == "large" else (5, 11)}
    about = f"DINOv2, {size}, with a branch for outlines; trains frozen and cached on a CPU"
    return replace(entry, part=entry.part | layers, about=about, head_width=128, neck={"kind": "detail"})


BACKBONES = {
    "plain": BackboneEntry({"kind": "plain"}, None, "a small encoder that needs no download", 64),
    "dilated": BackboneEntry({"kind": "dilated"}, None, "never downsamples; for keypoints, as unet-dilated", 64),
    "resnet18": _resnet(18, "fast on a CPU"),
    **{f"resnet{depth}": _resnet(depth, f"ResNet-{depth}") for depth in (34, 50, 101, 152)},
    **{f"resnetv1c-{depth}": _resnet_v1c(depth) for depth in (18, 50, 101)},
    "convnext-t": _convnext("tiny", 96, 9),
    "convnext-s": _convnext("small", 96, 27),
    "convnext-b": _convnext("base", 128, 27),
    "convnext-l": _convnext("large", 192, 27),
    "swin-t": _swin("tiny", 96, 6, 7),
    "swin-s": _swin("small", 96, 18, 7),
    "swin-b": _swin("base", 128, 18, 12),
    "swin-l": _swin("large", 192, 18, 12),
    **{f"mae-{size[0]}": _mae(size) for size in ("base", "large")},
    **{f"beit-{size[0]}": _beit(size) for size in ("base", "large")},
    **{f"dinov2-{size[0]}": _dinov2(size) for size in ("small", "base", "large")},
    **{f"dinov2-{size[0]}-detail": _with_detail(size) for size in ("small", "base", "large")},
}

_CONTEXT = {"sized": True, "auxiliary": True, "one_map": True}
HEADS = {
    "unet": HeadEntry({"kind": "unet"}, "resnet18", "decodes to full resolution; for thin structures"),
    "fpn": HeadEntry({"kind": "fpn"}, "resnet18", "a light pyramid head at stride 4"),
    "linear": HeadEntry({"kind": "linear"}, "dinov2-s-detail", "classifies the finest map; the most in minutes"),
    "upernet": HeadEntry({"kind": "upernet"}, "swin-t", "a wide pyramid with pooled context", True, True),
    "mask2former": HeadEntry({"kind": "mask2former"}, "swin-t", "predicts whole masks from queries; wants a GPU"),
    "maskrcnn": HeadEntry({"kind": "maskrcnn"}, "resnet18", "Mask R-CNN: a box and a mask for each object"),
    "fcn": HeadEntry({"kind": "fcn"}, "resnet50", "a few convolutions on one map", sized=True, one_map=True),
    "psp": HeadEntry({"kind": "psp"}, "resnet50", "PSPNet's pyramid pooling", **_CONTEXT),
    "deeplabv3": HeadEntry({"kind": "deeplabv3"}, "resnet50", "dilated convolutions side by side", **_CONTEXT),
    "deeplabv3plus": HeadEntry({"kind": "deeplabv3plus"}, "resnet50", "DeepLabV3 with finer edges", **_CONTEXT),
}


def named_model(name: str) -> ModelSettings:
    """The parts and pretrained weights of `HEAD` or `HEAD-BACKBONE`; a backbone `timm/NAME` is any of timm's."""
    head_name, _, backbone_name = name.strip().partition("-")
    head_name = head_name.lower()
    if head_name not in HEADS:
        raise InputError(f"--model {name}: there is no head '{head_name}'", suggest(head_name, HEADS))
    head = HEADS[head_name]
    backbone_name = backbone_name or head.backbone
    if backbone_name.startswith("timm/"):
        backbone = BackboneEntry({"kind": "timm", "name": backbone_name.removeprefix("timm/")}, backbone_name, "", 256)
    elif backbone_name.lower() in BACKBONES:
        backbone = BACKBONES[backbone_name.lower()]
    else:
        remedy = f"{suggest(backbone_name, BACKBONES)} For any of timm's, write {head_name}-timm/NAME."
        raise InputError(f"--model {name}: there is no backbone '{backbone_name}'", remedy)
    return _assemble(f"{head_name}-{backbone_name}", head, backbone)


def _assemble(name: str, head_entry: HeadEntry, entry: BackboneEntry) -> ModelSettings:
    """Fits a head and a backbone to each other."""
    head, backbone = dict(head_entry.part), dict(entry.part)
    neck = {"kind": "pyramid"} if entry.family == "vit" else None
    adds_detail = head["kind"] == "deeplabv3plus"
    if head_entry.sized:
        head["width"] = entry.head_width
    if backbone["kind"] == "resnet" and head["kind"] == "unet":
        backbone["stem_output"] = True
    elif backbone["kind"] == "resnet" and head_entry.one_map:
        backbone |= {"strides": (1, 2, 1, 1), "dilations": (1, 1, 2, 4), "contract_dilation": True}
        if head["kind"].startswith("deeplab"):
            head["dilations"] = (1, 12, 24, 36)
    elif entry.neck is not None:
        neck = dict(entry.neck)
    elif head_entry.one_map and neck and adds_detail:
        head["level"] = (-3, -2, -1) if backbone["kind"] == "vit" else (-2, -1)
    elif head_entry.one_map and neck:
        neck = None  # The last layer is at stride 16 already, and a pyramid would only make that coarser.
    elif head_entry.one_map:
        head["level"] = (-2, -1)
        if backbone["kind"] in ("swin", "convnext"):
            # An output that no head reads would have a norm that never learns.
            backbone["out_indices"] = (0, 2, 3) if adds_detail else (2, 3)
    auxiliary = {"kind": "fcn", "level": -2, "num_convs": 1, "concat_input": False, "loss_weight": 0.4}
    return ModelSettings(
        name=name,
        backbone=backbone,
        neck=neck,
        head=head,
        auxiliary=({**auxiliary, "width": min(entry.head_width // 2, 256)},) if head_entry.auxiliary else (),
        pretrained=entry.pretrained,
    )
